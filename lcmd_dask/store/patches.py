"""Lists as they are once their patches are applied: without removed items, and with new ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lcmd_dask.kernels.hashtable import RowHashMap
from lcmd_dask.kernels.sparse_rows import drop_from_lists, insert_into_lists
from lcmd_dask.ranges import expand_ranges, split_batches
from lcmd_dask.store.schema import PatchSpec
from lcmd_dask.store.table import ListTable, StoreTable

_RUNS_AT_ONCE = 256


@dataclass(frozen=True)
class Patch:
    """All that is pending for the `stored` lists of one kind.

    An entry is a list's row, a row for that list, and the bits of its value. Consecutive entries
    make a run, of which the lowest and highest list and the length are noted.
    """

    unpatched: ListTable
    spec: PatchSpec
    entries: StoreTable | None
    runs: StoreTable | None
    is_live: Callable[[np.ndarray], np.ndarray]

    @cached_property
    def _runs(self) -> np.ndarray:
        """Each run's lowest and highest list, and where it starts and stops."""
        lowest, highest, lengths = (self.runs.read() if self.runs else np.empty((0, 3), int)).T
        stops = lengths.cumsum(dtype=np.int64)
        return np.stack([lowest, highest, stops - lengths, stops])

    def apply(self, owners: np.ndarray, items: np.ndarray, values: np.ndarray) -> None:
        """Change the stored lists of the ascending, distinct `owners` in place."""
        owners, (lowest, highest, starts, stops) = owners.astype(np.int32), self._runs
        drop_from_lists(owners, items, values, ~self.is_live(items), float(self.spec.fill_value))
        met = np.searchsorted(owners, lowest) < np.searchsorted(owners, highest, side="right")
        places = RowHashMap(owners)
        for runs in split_batches(np.flatnonzero(met), _RUNS_AT_ONCE):
            assert self.entries
            entries = self.entries.take(expand_ranges(starts[runs], stops[runs]))
            lists = places.lookup(entries[:, 0])
            used = (lists >= 0) & self.is_live(entries[:, 1])
            new = lists[used], entries[used, 1], entries[used, 2].view(np.float32)
            insert_into_lists(owners, items, values, *new, float(self.spec.sign))

    def read(self, rows: range) -> tuple[np.ndarray, np.ndarray]:
        items, values = self.unpatched.read(rows)
        self.apply(np.arange(len(items)) + rows.start, items, values)
        return items, values

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        owners, places = np.unique(rows, return_inverse=True)
        items, values = self.unpatched.take(owners)
        self.apply(owners, items, values)
        return items[places], values[places]


@dataclass(frozen=True)
class PatchedTable(StoreTable):
    """One `half` of patched lists: 0 for their rows, 1 for their values. `parts` are unpatched."""

    patch: Patch = field(compare=False)
    component: int

    def read(self, rows: range | None = None, columns: range | None = None) -> np.ndarray:
        values = self.patch.read(range(len(self)) if rows is None else rows)[self.component]
        return values if columns is None else values[:, columns.start : columns.stop].copy()

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.patch.take(rows)[self.component]


@dataclass(frozen=True)
class PatchedListTable(ListTable):
    """Applies the patch once for both halves."""

    patch: Patch

    def read(self, span: range) -> tuple[np.ndarray, np.ndarray]:
        return self.patch.read(span)

    def take(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.patch.take(items)
