"""Arrays that are too long for memory, in temporary files."""

import weakref
from collections.abc import Iterator
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import DTypeLike

from lcmd_dask.errors import LcmdError
from lcmd_dask.spans import split_range
from lcmd_dask.tuning import TUNING

# Reading so many records costs no more than passing over them.
_GAP = 16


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
