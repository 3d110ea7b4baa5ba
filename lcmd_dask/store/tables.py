"""Tables: rows that lie in one array or in several."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from lcmd_dask.folders import Folder
from lcmd_dask.spans import split_range
from lcmd_dask.store.arrays import StoreArray
from lcmd_dask.threads import thread_map

_STREAMED_AT_ONCE = 1 << 16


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
