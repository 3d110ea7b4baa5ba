"""Inputs that are in the store, and their rows side by side as the items' features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.compute.sorting import Columns, sort_rows, write_columns
from lcmd_dask.ids import IdList
from lcmd_dask.measures.measure import Measure
from lcmd_dask.store import Array, Snapshot, schema
from lcmd_dask.texts import Texts


class Takeable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    def take(self, rows: np.ndarray) -> np.ndarray: ...


class Column(Protocol):
    """A value for each item, which any worker can read."""

    def read(self, rows: range) -> np.ndarray: ...


@dataclass(frozen=True)
class Numbers:
    """Each item's number, as a value of some type."""

    dtype: str

    def read(self, rows: range) -> np.ndarray:
        return np.arange(rows.start, rows.stop).astype(self.dtype)


@dataclass(frozen=True)
class Prepared:
    """A measure's rows in the store, and each item's row among them or −1, unless in order."""

    measure: Measure
    array: Takeable
    item_rows: np.ndarray | None = None


@dataclass(frozen=True)
class Items:
    """What is ranked. `columns` are tables, by name, that go along into store order.

    `snapshot` has the tables and the record that do not depend on the ranking.
    """

    count: int
    snapshot: Snapshot
    inputs: Sequence[Prepared]
    columns: Mapping[str, Column]


@dataclass(frozen=True)
class Ingested:
    """Items as the readers leave them, with `columns` in this process."""

    count: int
    snapshot: Snapshot
    inputs: tuple[Prepared, ...] = ()
    columns: Mapping[str, np.ndarray | Texts] = field(default_factory=dict)

    def adding(self, *inputs: Prepared, **columns: np.ndarray | Texts) -> "Ingested":
        return replace(self, inputs=(*self.inputs, *inputs), columns={**self.columns, **columns})

    def usable(self) -> np.ndarray:
        """Marks the items that have at least one measure."""
        rows = [each.item_rows for each in self.inputs]
        whole = any(own is None for own in rows)
        return np.ones(self.count, bool) if whole else np.max(np.array(rows), axis=0) >= 0

    def only(self, items: np.ndarray) -> "Ingested":
        inputs = tuple(
            replace(each, item_rows=items if each.item_rows is None else each.item_rows[items])
            for each in self.inputs
        )
        columns = {name: values[items] for name, values in self.columns.items()}
        return Ingested(len(items), self.snapshot, inputs, columns)

    def stored(self, context: BuildContext, ids: IdList | None) -> Items:
        """With all columns in the draft. Without `ids`, an item's id is its number."""
        columns: dict[str, Column] = {
            schema.INPUT_ROWS: Numbers("int32"),
            schema.IDS: Numbers("U10"),
        }
        if ids is not None:
            columns[schema.IDS] = context.filled("item_ids", ids)
        columns |= context.columns("item", self.columns)
        return Items(self.count, self.snapshot, self.inputs, columns)


@dataclass(frozen=True)
class Aligned:
    """The items' features, side by side from one array for each measure."""

    arrays: Sequence[Takeable]

    @property
    def shape(self) -> tuple[int, int]:
        return self.arrays[0].shape[0], sum(array.shape[1] for array in self.arrays)

    def take(self, items: np.ndarray) -> np.ndarray:
        parts = [array.take(items) for array in self.arrays]
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def read(self, rows: range) -> np.ndarray:
        return self.take(np.arange(rows.start, rows.stop))


def _picked(source: Takeable, picks: Array, rows: range) -> tuple[np.ndarray, Columns]:
    places, wanted = picks.read(rows).T
    values = np.full((len(rows), source.shape[1]), np.nan, np.float32)
    values[wanted >= 0] = source.take(wanted[wanted >= 0])
    return places.astype(float), {schema.FEATURES: values}


def gather(context: BuildContext, name: str, source: Takeable, rows: np.ndarray) -> Array:
    """source[rows], with NaN for −1. The source is read in its own order, and so only once."""
    context, width = replace(context, count=len(rows)), source.shape[1]
    order = np.argsort(rows, kind="stable")
    picks = context.filled(
        f"{name}_picks", np.stack([order, rows[order]], 1, dtype=np.int32), "int32"
    )
    out = {schema.FEATURES: context.array(name, width, "float32")}
    layout, produce = {schema.FEATURES: (width, "float32")}, partial(_picked, source, picks)
    sort_rows(context, name, layout, produce, partial(write_columns, out))
    return out[schema.FEATURES]


def align(context: BuildContext, inputs: Sequence[Prepared], name: str = "aligned") -> Aligned:
    return Aligned(
        [
            each.array
            if each.item_rows is None
            else gather(context, f"{name}-{number}", each.array, each.item_rows)
            for number, each in enumerate(inputs)
        ]
    )


def _copy_columns(columns: Mapping[str, Column], out: Mapping[str, Array], rows: range) -> None:
    write_columns(out, rows, {name: column.read(rows) for name, column in columns.items()})


def in_input_order(
    context: BuildContext, columns: Mapping[str, Column], features: Aligned | None = None
) -> dict[str, Array]:
    """The tables of items that are not shuffled."""
    out = {name: context.array(name) for name in columns}
    if features:
        columns = {**columns, schema.FEATURES: features}
        out[schema.FEATURES] = context.array(schema.FEATURES, features.shape[1])
    context.each_block("arrange", _copy_columns, columns, out, part="columns")
    return out


def of_items(rows: np.ndarray, item_rows: np.ndarray | None) -> np.ndarray:
    """Each item's row; NaN for an item that has none."""
    if item_rows is None:
        return rows
    return np.where(item_rows[:, None] >= 0, rows[item_rows], np.float32("nan"))
