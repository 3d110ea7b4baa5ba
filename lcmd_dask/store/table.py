"""Tables: rows that lie in one array or in several.

Tables that keep the chunks that they have read, for many small reads.

Pairs of tables that hold a list for each item.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from lcmd_dask.filesystem import Folder, thread_map
from lcmd_dask.kernels.hashtable import CacheView, locate_cached_rows
from lcmd_dask.ranges import split_batches, split_range
from lcmd_dask.store.array import StoreArray
from lcmd_dask.store.schema import ListTableNames

_STREAMED_AT_ONCE = 1 << 16

_LOADED_AT_ONCE = 8 << 20
# Finding the bands that were used longest ago takes a pass over all, so many go at a time.
_FREED_SHARE = 16


@dataclass(frozen=True)
class StoreTable:
    """Arrays stacked by rows, so that generations can share the rows that they have in common."""

    parts: tuple[StoreArray, ...]

    @classmethod
    def stack(cls, *stacked: "StoreArray | StoreTable") -> "StoreTable":
        """The rows of all in turn. Windows that meet become one."""
        parts: list[StoreArray] = []
        for part in (p for each in stacked for p in getattr(each, "parts", [each])):
            if parts and parts[-1].path == part.path and parts[-1].rows.stop == part.rows.start:
                part = replace(part, window=range(parts.pop().rows.start, part.rows.stop))
            parts.append(part)
        return cls(tuple(parts))

    @classmethod
    def from_layout(cls, folder: Folder, layout: Sequence[dict[str, Any]]) -> "StoreTable":
        return cls(tuple(StoreArray.from_layout(folder, part) for part in layout))

    def to_layout(self) -> list[dict[str, Any]]:
        return [part.to_layout() for part in self.parts]

    @cached_property
    def offsets(self) -> np.ndarray:
        """Where each part begins, and the last ends."""
        return np.cumsum([0, *map(len, self.parts)])

    def __len__(self) -> int:
        return int(self.offsets[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.parts[0].shape[1:])

    @property
    def dtype(self) -> str:
        return self.parts[0].dtype

    @property
    def row_bytes(self) -> int:
        return self.parts[0].row_bytes

    @property
    def chunks(self) -> tuple[int, ...]:
        return self.parts[0].chunks

    def slice_rows(self, rows: range) -> "StoreTable":
        first, last = np.searchsorted(self.offsets[1:-1], [rows.start, rows.stop], side="right")
        cuts = [
            part.slice_rows(range(max(rows.start - at, 0), max(rows.stop - at, 0)))
            for at, part in zip(
                self.offsets[first : last + 1].tolist(), self.parts[first:], strict=False
            )
        ]
        return StoreTable(tuple(filter(len, cuts)) or (cuts[0],))

    def read(self, rows: range | None = None, columns: range | None = None) -> np.ndarray:
        parts = (self if rows is None else self.slice_rows(rows)).parts
        read = thread_map(
            StoreArray.read, ((part, None, columns) for part in parts), parts[0].folder.is_remote
        )
        return read[0] if len(read) == 1 else np.concatenate(read)

    def iter_rows(self) -> Iterator[Any]:
        """Each row in turn, with few in memory."""
        return chain.from_iterable(map(self.read, split_range(len(self), _STREAMED_AT_ONCE)))

    def take(self, rows: np.ndarray) -> np.ndarray:
        if len(self.parts) == 1 or rows.max(initial=0) < self.offsets[1]:
            return self.parts[0].take(rows)
        values = np.empty((len(rows), *self.shape[1:]), self.parts[0].numpy_dtype)
        owners = np.searchsorted(self.offsets[1:-1], rows, side="right")
        order = np.argsort(owners, kind="stable")
        used, firsts = np.unique(owners[order], return_index=True)

        def take_part(owner: int, places: np.ndarray) -> None:
            values[places] = self.parts[owner].take(rows[places] - self.offsets[owner])

        calls = zip(used, np.split(order, firsts[1:]), strict=False)
        thread_map(take_part, calls, self.parts[0].folder.is_remote)
        return values


TableLike = StoreArray | StoreTable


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


@dataclass(frozen=True)
class ListTable:
    """A fixed number of (row, value) pairs for each item: neighbours, edges, walks or ranks."""

    rows: TableLike
    values: TableLike

    def as_tables(self, names: ListTableNames) -> dict[str, TableLike]:
        return {names.rows: self.rows, names.values: self.values}

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    @property
    def row_bytes(self) -> int:
        return self.rows.row_bytes + self.values.row_bytes

    def read(self, span: range) -> tuple[np.ndarray, np.ndarray]:
        return self.rows.read(span), self.values.read(span)

    def take(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.rows.take(items), self.values.take(items)

    def write(self, start: int, rows: np.ndarray, values: np.ndarray) -> None:
        assert isinstance(self.rows, StoreArray) and isinstance(self.values, StoreArray)
        self.rows.write(start, rows)
        self.values.write(start, values)


class CachedListTable(CachedTables):
    """Lists whose chunks are read only once, as long as they fit in `budget` bytes."""

    def __init__(self, lists: ListTable, budget: int) -> None:
        super().__init__([lists.rows, lists.values], budget)
        self.width = lists.width

    def locate(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The slots of the items' lists in the two arrays that follow, until the next call."""
        slots, (rows, values) = self._locate(items)
        return slots, rows, values
