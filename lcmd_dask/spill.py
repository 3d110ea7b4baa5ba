"""Columns of text of any length, without a Python string for each entry in memory.

Arrays that are too long for memory, in temporary files.
"""

import hashlib
import json
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from tempfile import SpooledTemporaryFile, TemporaryFile
from typing import Any, Self, overload

import numpy as np
from numpy.typing import DTypeLike

from lcmd_dask.errors import LcmdError
from lcmd_dask.ranges import batched, split_batches, split_range
from lcmd_dask.tuning import TUNING

# Entries picked in one pass over the file.
_PICKED_AT_ONCE = 1 << 20

# Reading so many records costs no more than passing over them.
_GAP = 16


def sort_rows_on_disk(rows: Iterable[Sequence[str]], width: int) -> Iterator[tuple[str, ...]]:
    """As `sorted`, but what does not fit in a few megabytes is sorted in a temporary file."""
    import sqlite3

    columns = ", ".join(f"c{number}" for number in range(width))
    try:
        with closing(sqlite3.connect("")) as database:
            database.execute(f"CREATE TABLE rows ({columns})")
            database.executemany(f"INSERT INTO rows VALUES ({', '.join('?' * width)})", rows)
            yield from database.execute(f"SELECT * FROM rows ORDER BY {columns}")
    except sqlite3.OperationalError as error:
        raise LcmdError(f"cannot sort in the temporary folder: {error}; set TMPDIR") from error


class TextSpool:
    """Past a few megabytes they lie in a temporary file. `origin` is for messages."""

    noun = "text"

    def __init__(self, values: Iterable[Any] = (), origin: str = "ids") -> None:
        self.origin, self._count, self._ends = origin, 0, [0]
        self._file = SpooledTemporaryFile(TUNING.max_text_bytes_in_memory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._turn, self._digest = threading.Lock(), hashlib.sha256()
        self._last = -1, np.empty(0, object)
        for batch in batched(map(str, values), TUNING.text_batch_size):
            self._append(batch)

    @staticmethod
    def fill_columns(columns: Sequence["TextSpool"], rows: Iterable[Sequence[str]]) -> None:
        """Give each of the empty columns its entry of every row."""
        for batch in batched(rows, TUNING.text_batch_size):
            for column, values in zip(columns, zip(*batch, strict=True), strict=True):
                column._append(values)

    def _append(self, batch: Sequence[str]) -> None:
        try:
            data = json.dumps(batch, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            bad = next(item for item in batch if error.object[error.start] in item)
            raise LcmdError(
                f"{self.origin}: the {self.noun} {bad!r} is not valid Unicode"
            ) from None
        self._digest.update(data)
        self._ends.append(self._ends[-1] + self._file.write(data))
        self._count += len(batch)

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    def __len__(self) -> int:
        return self._count

    def _batch(self, number: int) -> np.ndarray:
        with self._turn:
            self._file.seek(self._ends[number])
            data = self._file.read(self._ends[number + 1] - self._ends[number])
        return np.array(json.loads(data), object)

    def batches(self) -> Iterator[np.ndarray]:
        return map(self._batch, range(len(self._ends) - 1))

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self.batches())

    def read(self) -> np.ndarray:
        return np.concatenate([np.empty(0, object), *self.batches()])

    def take(self, places: np.ndarray) -> np.ndarray:
        """Place −1 gives an empty text."""
        if places.max(initial=-1) >= len(self):
            raise IndexError(f"{self.origin}: has no entry {places.max()}")
        values, order = np.full(len(places), "", object), np.argsort(places)
        numbers, firsts = np.unique(places[order] // TUNING.text_batch_size, return_index=True)
        for number, own in zip(numbers, np.split(order, firsts[1:]), strict=False):
            if number >= 0:
                if (last := self._last)[0] != number:
                    self._last = last = number, self._batch(number)
                values[own] = last[1][places[own] % TUNING.text_batch_size]
        return values

    @overload
    def __getitem__(self, chosen: int | np.integer) -> str: ...
    @overload
    def __getitem__(self, chosen: np.ndarray) -> Self: ...
    def __getitem__(self, chosen: Any) -> Any:
        """One text, or the column of those that are marked, or at the places."""
        if not np.ndim(chosen):
            return self.take(np.array([chosen]))[0]
        places = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        if len(places) == len(self) and (places == np.arange(len(self))).all():
            return self
        size = TUNING.text_batch_size if (places[1:] >= places[:-1]).all() else _PICKED_AT_ONCE
        return type(self)(
            chain.from_iterable(map(self.take, split_batches(places, size))), self.origin
        )


def _runs(ascending: np.ndarray, gap: int) -> Iterator[slice]:
    """Stretches of places with at most `gap` between them, none beyond its batch."""
    breaks = (np.diff(ascending) > gap + 1) | (np.diff(ascending // TUNING.spool_batch_size) > 0)
    ends = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(ascending)]
    return map(slice, ends[:-1], ends[1:]) if len(ascending) else iter(())


class RecordSpool:
    """Records of one type, for one thread. A memory map would count all it touched as in use."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype, self._count = np.dtype(dtype), 0
        self._file = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._count

    def _write(self, start: int, records: np.ndarray) -> None:
        try:
            self._file.seek(start * self._dtype.itemsize)
            self._file.write(records.astype(self._dtype.base, copy=False).tobytes())
            self._file.flush()
        except OSError as error:
            raise LcmdError(f"cannot write in the temporary folder: {error}; set TMPDIR") from error
        self._count = max(self._count, start + len(records))

    def append(self, records: np.ndarray) -> None:
        self._write(self._count, records)

    def put(self, ascending: np.ndarray, records: np.ndarray) -> None:
        for run in _runs(ascending, 0):
            self._write(int(ascending[run.start]), records[run])

    def read(self, span: range) -> np.ndarray:
        self._file.seek(span.start * self._dtype.itemsize)
        data = self._file.read(len(span) * self._dtype.itemsize)
        return np.frombuffer(data, self._dtype, len(span))

    def batches(self, size: int | None = None) -> Iterator[np.ndarray]:
        return map(self.read, split_range(self._count, size or TUNING.spool_batch_size))

    def take(self, places: np.ndarray) -> np.ndarray:
        order, records = np.argsort(places), np.empty(len(places), self._dtype)
        for run in _runs(ascending := places[order].astype(np.int64), _GAP):
            own = ascending[run]
            records[order[run]] = self.read(range(own[0], own[-1] + 1))[own - own[0]]
        return records

    def column(self, field: str) -> np.ndarray:
        values = np.empty(self._count, self._dtype[field])
        for span in split_range(self._count, TUNING.spool_batch_size):
            values[span.start : span.stop] = self.read(span)[field]
        return values
