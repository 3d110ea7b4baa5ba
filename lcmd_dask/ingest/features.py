"""Inputs that are in the store, and their rows side by side as the items' features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.measures.measure import Measure
from lcmd_dask.store import Array, Snapshot


class Takeable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    def take(self, rows: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Prepared:
    """A measure's rows in the store, and each item's row among them or −1, unless in order."""

    measure: Measure
    array: Takeable
    item_rows: np.ndarray | None = None


@dataclass(frozen=True)
class Ingested:
    """Items that are ready to be ranked. Without `ids`, an item's id is its number.

    `columns` has a value for each item, for the table of that name. `snapshot` has the tables and
    the record that do not depend on the ranking.
    """

    count: int
    ids: np.ndarray | None
    snapshot: Snapshot
    inputs: tuple[Prepared, ...] = ()
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)

    def adding(self, *inputs: Prepared, **columns: np.ndarray) -> "Ingested":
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
        ids = None if self.ids is None else self.ids[items]
        columns = {name: values[items] for name, values in self.columns.items()}
        return Ingested(len(items), ids, self.snapshot, inputs, columns)


@dataclass(frozen=True)
class Aligned:
    """The features of the items, in input order, gathered from one array for each measure.

    A lookup gives each item's row in its array, or −1; None where they are in order already.
    """

    arrays: Sequence[Takeable]
    lookups: Sequence[Array | None]

    @property
    def width(self) -> int:
        return sum(array.shape[1] for array in self.arrays)

    def take(self, items: np.ndarray) -> np.ndarray:
        parts = []
        for array, lookup in zip(self.arrays, self.lookups, strict=True):
            rows = lookup.take(items) if lookup else items
            parts.append(array.take(np.maximum(rows, 0)))
            parts[-1][rows < 0] = np.nan
        return np.hstack(parts)


def align(context: BuildContext, inputs: Sequence[Prepared], name: str = "lookup") -> Aligned:
    lookups = [
        None if rows is None else context.filled(f"{name}-{number}", rows, "int32")
        for number, rows in enumerate(each.item_rows for each in inputs)
    ]
    return Aligned([each.array for each in inputs], lookups)


def _collect(aligned: Aligned, picks: Array | None, out: Array, rows: range) -> None:
    out.write(rows.start, aligned.take(picks.read(rows) if picks else np.asarray(rows)))


def collect_features(
    context: BuildContext, name: str, aligned: Aligned, picks: Array | None = None
) -> Array:
    """The features in one array of shape (count, width): in input order, or as in `picks`."""
    features = context.array(name, aligned.width, "float32")
    context.each_block("arrange", _collect, aligned, picks, features, part=name)
    return features


def of_items(rows: np.ndarray, item_rows: np.ndarray | None) -> np.ndarray:
    """Each item's row; NaN for an item that has none."""
    if item_rows is None:
        return rows
    return np.where(item_rows[:, None] >= 0, rows[item_rows], np.float32("nan"))
