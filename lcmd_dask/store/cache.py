"""Tables that keep the chunks that they have read, for many small reads."""

from collections.abc import Callable, Sequence

import numpy as np

from lcmd_dask.kernels.places import CacheView, locate_cached_rows
from lcmd_dask.spans import split_batches
from lcmd_dask.store.tables import TableLike

_LOADED_AT_ONCE = 8 << 20
# Finding the bands that were used longest ago takes a pass over all, so many go at a time.
_FREED_SHARE = 16


class CachedTables:
    """Tables of one length, read a band of rows at a time, with up to `budget` bytes in memory.

    Rows are kept as `convert` leaves them. Not for two threads at once.
    """

    def __init__(
        self,
        tables: Sequence[TableLike],
        budget: int,
        convert: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        self._tables, self._convert, self._height = tables, convert, tables[0].chunks[0]
        rows = [convert(table.read(range(1))) for table in tables]
        bands, band_bytes = (
            -(-len(tables[0]) // self._height),
            self._height * sum(row.nbytes for row in rows),
        )
        room = min(max(budget // band_bytes, 1), bands)
        # Pages that are never written take no memory. Slots count from 1.
        self._slots = np.zeros(bands, np.int32)
        self._kept = [np.empty((room * self._height, *row.shape[1:]), row.dtype) for row in rows]
        self._bands, self._free = np.empty(room, np.int64), np.arange(room)
        self._used = np.zeros(room + 1, np.int64)

    def kernel_view(self, table: int = 0) -> CacheView:
        """For kernels. The arrays stay the same objects, whatever is loaded later."""
        return (self._slots, self._height, self._used), self._kept[table]

    def _locate(self, rows: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """The rows' places in an array for each table, which holds them until the next call."""
        flat, (bands, _) = np.ascontiguousarray(rows, np.int32).ravel(), self.kernel_view()
        self._used[0] += 1
        places, whole = locate_cached_rows(flat, bands)
        if not whole:
            missing = np.unique(flat[places < 0] // self._height)
            if not self._make_room(len(missing)):
                wanted, places = np.unique(rows, return_inverse=True)
                taken = [self._convert(table.take(wanted)) for table in self._tables]
                return places.reshape(rows.shape), taken
            most = _LOADED_AT_ONCE // (self._height * self._tables[0].row_bytes) + 1
            for some in split_batches(missing, most):
                self._load(some)
            places, _ = locate_cached_rows(flat, bands)
        return places.reshape(rows.shape), self._kept

    def _make_room(self, count: int) -> bool:
        """Free the slots that were used longest ago. False if this call needs too many."""
        if count > len(self._free):
            used = self._used[1:]
            idle = np.flatnonzero((used > 0) & (used < self._used[0]))
            if count > len(self._free) + len(idle):
                return False
            oldest = idle[np.argsort(used[idle], kind="stable")]
            freed = oldest[: max(count - len(self._free), len(used) // _FREED_SHARE)]
            self._slots[self._bands[freed]], used[freed] = 0, 0
            self._free = np.concatenate([self._free, freed])
        return True

    def _load(self, bands: np.ndarray) -> None:
        height, slots = self._height, self._free[: len(bands)]
        rows = (bands[:, None] * np.int64(height) + np.arange(height)).ravel()
        rows = rows[: np.searchsorted(rows, len(self._tables[0]))]
        whole, rest = divmod(len(rows), height)
        for table, kept in zip(self._tables, self._kept, strict=True):
            values, shape = self._convert(table.take(rows)), (-1, height, *kept.shape[1:])
            kept.reshape(shape)[slots[:whole]] = values[: whole * height].reshape(shape)
            if rest:
                kept.reshape(shape)[slots[-1], :rest] = values[-rest:]
        self._slots[bands], self._bands[slots] = slots + 1, bands
        self._used[slots + 1], self._free = self._used[0], self._free[len(bands) :]


class CachedTable(CachedTables):
    """One table."""

    def __init__(
        self,
        table: TableLike,
        budget: int,
        convert: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        super().__init__([table], budget, convert)

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An array that holds the rows until the next call, and their places in it."""
        places, (kept,) = self._locate(rows)
        return kept, places

    def take(self, rows: np.ndarray) -> np.ndarray:
        kept, places = self.locate(rows)
        return kept.take(places, axis=0)
