"""Inputs that are in the store, and their rows side by side as the items' features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import numpy as np

from lcmd_dask.ids import IdList
from lcmd_dask.measures.measure import Measure
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.runtime.sort import SortColumns, sort_rows, write_columns
from lcmd_dask.spill import TextSpool
from lcmd_dask.store import Snapshot, StoreArray, schema

MAX_FIT_SAMPLE_BYTES = 64 << 20


class RowGatherable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    def take(self, rows: np.ndarray) -> np.ndarray: ...


class ItemColumn(Protocol):
    """A value for each item, which any worker can read."""

    def read(self, rows: range) -> np.ndarray: ...


@dataclass(frozen=True)
class RowNumberColumn:
    """Each item's number, as a value of some type."""

    dtype: str

    def read(self, rows: range) -> np.ndarray:
        return np.arange(rows.start, rows.stop).astype(self.dtype)


@dataclass(frozen=True)
class IngestedMeasure:
    """A measure's rows in the store, and each item's row among them or −1, unless in order."""

    measure: Measure
    array: RowGatherable
    item_rows: np.ndarray | None = None


@dataclass(frozen=True)
class IngestedItems:
    """What is ranked. `columns` are tables, by name, that go along into store order.

    `snapshot` has the tables and the record that do not depend on the ranking.
    """

    count: int
    snapshot: Snapshot
    inputs: Sequence[IngestedMeasure]
    columns: Mapping[str, ItemColumn]


@dataclass(frozen=True)
class PendingItems:
    """Items as the readers leave them, with `columns` in this process."""

    count: int
    snapshot: Snapshot
    inputs: tuple[IngestedMeasure, ...] = ()
    columns: Mapping[str, np.ndarray | TextSpool] = field(default_factory=dict)

    def with_inputs(
        self, *inputs: IngestedMeasure, **columns: np.ndarray | TextSpool
    ) -> "PendingItems":
        return replace(self, inputs=(*self.inputs, *inputs), columns={**self.columns, **columns})

    def usable_mask(self) -> np.ndarray:
        """Marks the items that have at least one measure."""
        rows = [each.item_rows for each in self.inputs]
        whole = any(own is None for own in rows)
        return np.ones(self.count, bool) if whole else np.max(np.array(rows), axis=0) >= 0

    def select(self, items: np.ndarray) -> "PendingItems":
        inputs = tuple(
            replace(each, item_rows=items if each.item_rows is None else each.item_rows[items])
            for each in self.inputs
        )
        columns = {name: values[items] for name, values in self.columns.items()}
        return PendingItems(len(items), self.snapshot, inputs, columns)

    def write_to_draft(self, context: BuildContext, ids: IdList | None) -> IngestedItems:
        """With all columns in the draft. Without `ids`, an item's id is its number."""
        columns: dict[str, ItemColumn] = {
            schema.INPUT_ROWS: RowNumberColumn("int32"),
            schema.IDS: RowNumberColumn("U10"),
        }
        if ids is not None:
            columns[schema.IDS] = context.write_array("item_ids", ids)
        columns |= context.write_tables("item", self.columns)
        return IngestedItems(self.count, self.snapshot, self.inputs, columns)


@dataclass(frozen=True)
class AlignedFeatures:
    """The items' features, side by side from one array for each measure."""

    arrays: Sequence[RowGatherable]

    @property
    def shape(self) -> tuple[int, int]:
        return self.arrays[0].shape[0], sum(array.shape[1] for array in self.arrays)

    def take(self, items: np.ndarray) -> np.ndarray:
        parts = [array.take(items) for array in self.arrays]
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def read(self, rows: range) -> np.ndarray:
        return self.take(np.arange(rows.start, rows.stop))


def _picked(
    source: RowGatherable, picks: StoreArray, rows: range
) -> tuple[np.ndarray, SortColumns]:
    places, wanted = picks.read(rows).T
    values = np.full((len(rows), source.shape[1]), np.nan, np.float32)
    values[wanted >= 0] = source.take(wanted[wanted >= 0])
    return places.astype(float), {schema.FEATURES: values}


def gather_to_array(
    context: BuildContext, name: str, source: RowGatherable, rows: np.ndarray
) -> StoreArray:
    """source[rows], with NaN for −1. The source is read in its own order, and so only once."""
    context, width = replace(context, n_rows=len(rows)), source.shape[1]
    order = np.argsort(rows, kind="stable")
    picks = context.write_array(
        f"{name}_picks", np.stack([order, rows[order]], 1, dtype=np.int32), "int32"
    )
    out = {schema.FEATURES: context.create_array(name, width, "float32")}
    layout, produce = {schema.FEATURES: (width, "float32")}, partial(_picked, source, picks)
    sort_rows(context, name, layout, produce, partial(write_columns, out))
    return out[schema.FEATURES]


def align_features(
    context: BuildContext, inputs: Sequence[IngestedMeasure], name: str = "aligned"
) -> AlignedFeatures:
    return AlignedFeatures(
        [
            each.array
            if each.item_rows is None
            else gather_to_array(context, f"{name}-{number}", each.array, each.item_rows)
            for number, each in enumerate(inputs)
        ]
    )


def _copy_columns(
    columns: Mapping[str, ItemColumn], out: Mapping[str, StoreArray], rows: range
) -> None:
    write_columns(out, rows, {name: column.read(rows) for name, column in columns.items()})


def write_in_input_order(
    context: BuildContext,
    columns: Mapping[str, ItemColumn],
    features: AlignedFeatures | None = None,
) -> dict[str, StoreArray]:
    """The tables of items that are not shuffled."""
    out = {name: context.create_array(name) for name in columns}
    if features:
        columns = {**columns, schema.FEATURES: features}
        out[schema.FEATURES] = context.create_array(schema.FEATURES, features.shape[1])
    context.map_blocks("arrange", _copy_columns, columns, out, part="columns")
    return out


def take_item_rows(rows: np.ndarray, item_rows: np.ndarray | None) -> np.ndarray:
    """Each item's row; NaN for an item that has none."""
    if item_rows is None:
        return rows
    return np.where(item_rows[:, None] >= 0, rows[item_rows], np.float32("nan"))


def sample_rows(count: int, size: int, seed: int) -> np.ndarray:
    return np.sort(np.random.default_rng(seed).choice(count, min(size, count), replace=False))
