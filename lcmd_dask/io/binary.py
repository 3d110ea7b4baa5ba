"""Read formats that hold raw rows of numbers: .fvecs, .fbin, safetensors and their relatives.

Each opener parses a file's header and describes its rows as a `BinarySource`, from which a worker
reads any block as a range of bytes. npy.py uses `BinarySource` too.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder, Location
from lcmd_dask.io.files import translate_damage_errors
from lcmd_dask.io.sources import LazyFileArray, Source, check_matrix_shape

# NumPy's type for each type of safetensors. NumPy has no bfloat16, so that is read as raw bits.
_TENSOR_TYPES = {
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{"BF16": "<u2", "BOOL": "?"},
}
# The limit that the safetensors format sets.
_MAX_HEADER_BYTES = 100_000_000
# How much of a remote array in Fortran order is fetched at once.
_BYTES_PER_READ = 32 << 20


@dataclass(frozen=True)
class BinarySource(Source):
    """Rows of equal length that start `offset` bytes into a file.

    With `fortran_order`, the file holds one column after another. With `width_prefix`, each row
    begins with its width as an int32. With `bfloat16`, `dtype` is uint16, and rows are widened to
    float32.
    """

    folder: Folder
    key: str
    dtype: np.dtype
    offset: int
    fortran_order: bool = False
    width_prefix: bool = False
    bfloat16: bool = False

    @property
    def row_bytes(self) -> int:
        """The bytes that one row takes in the file."""
        prefix_bytes = 4 if self.width_prefix else 0
        return prefix_bytes + self.shape[1] * self.dtype.itemsize

    @property
    def stride(self) -> int:
        # In a remote Fortran-order file each column takes a request, so read many rows at once.
        by_column = self.fortran_order and self.folder.is_remote
        return _BYTES_PER_READ // self.row_bytes + 1 if by_column else 1

    def read(self, rows: range) -> np.ndarray:
        count, width = self.shape
        size = self.dtype.itemsize
        if self.fortran_order:
            starts = self.offset + (np.arange(width) * count + rows.start) * size
            spans = [range(start, start + len(rows) * size) for start in starts.tolist()]
            data = b"".join(self.folder.get_spans(self.key, spans if rows else []))
            return np.frombuffer(data, self.dtype).reshape(width, len(rows)).T
        start = self.offset + rows.start * self.row_bytes
        data = self.folder.get_ranges(self.key, [start], len(rows) * self.row_bytes)
        if self.width_prefix:
            records = np.frombuffer(data, [("width", "<i4"), ("row", self.dtype, (width,))])
            wrong = np.flatnonzero(records["width"] != width)
            if len(wrong):
                raise LcmdError(f"{self.origin}: row {rows[wrong[0]]} is not as wide as row 0")
            return records["row"]
        values = np.frombuffer(data, self.dtype).reshape(len(rows), width)
        return (values.astype(np.uint32) << 16).view(np.float32) if self.bfloat16 else values

    def _as_matrix(self, shape: tuple[int, ...]) -> "BinarySource":
        """Return this source with a two-dimensional `shape`, refusing a file that is too short."""
        source = replace(self, shape=check_matrix_shape(self.origin, shape, self.dtype))
        rows = max(self.folder.size(self.key) - self.offset, 0) // source.row_bytes
        if rows < shape[0]:
            raise LcmdError(f"{self.origin}: truncated: it has data for {rows} of {shape[0]} rows")
        return source

    def as_stored_array(self) -> LazyFileArray:
        """Wrap this source as a `LazyFileArray`, deferring the check of its shape until use."""

        def load() -> np.ndarray:
            if len(self.shape) == 2:
                return self._as_matrix(self.shape).read(range(self.shape[0]))
            count = prod(self.shape)
            return self._as_matrix((count, 1)).read(range(count)).reshape(self.shape)

        return LazyFileArray(self.shape, self.dtype.kind, load, lambda: self._as_matrix(self.shape))


def _read_header(location: Location, length: int) -> tuple[Folder, str, int, bytes]:
    """Return a file's folder, key and size, and its first bytes, padded to `length`."""
    folder, key = Folder.parent_and_key(location)
    size = folder.size(key)
    return folder, key, size, folder.get_ranges(key, [0], min(size, length)).ljust(length, b"\0")


@contextmanager
def open_vecs(dtype: str, location: Location) -> Iterator[dict[str, LazyFileArray]]:
    """Open a TEXMEX file such as .fvecs: each row is its width as an int32, then its values."""
    folder, key, size, header = _read_header(location, 4)
    width = int.from_bytes(header, "little", signed=True)
    row_bytes = 4 + width * np.dtype(dtype).itemsize
    if width < 1 or size % row_bytes:
        raise LcmdError(f"{location}: truncated, or its rows do not begin with their width")
    shape = size // row_bytes, width
    source = BinarySource(
        str(location), shape, folder, key, np.dtype(dtype), offset=0, width_prefix=True
    )
    yield {"": source.as_stored_array()}


@contextmanager
def open_bin(dtype: str, location: Location) -> Iterator[dict[str, LazyFileArray]]:
    """Open a big-ann file such as .fbin: the count and the width as uint32, and then the rows."""
    folder, key, size, header = _read_header(location, 8)
    count, width = np.frombuffer(header, "<u4").tolist()
    data_bytes = count * width * np.dtype(dtype).itemsize
    # An .ibin file of ground truth is twice as long, as distances follow the row numbers.
    sizes = (data_bytes, 2 * data_bytes) if dtype == "<i4" else (data_bytes,)
    if size - 8 not in sizes:
        raise LcmdError(
            f"{location}: truncated, or its header is wrong: that gives {count:,} rows of "
            f"{width:,} values, and the file has {size:,} bytes"
        )
    source = BinarySource(str(location), (count, width), folder, key, np.dtype(dtype), offset=8)
    yield {"": source.as_stored_array()}


@contextmanager
def open_safetensors(location: Location) -> Iterator[dict[str, LazyFileArray]]:
    """Open the tensors of a safetensors file, skipping those whose type NumPy cannot hold."""
    folder, key, size, header = _read_header(location, 8)
    length = int.from_bytes(header, "little")
    tensors = {}
    with translate_damage_errors(location, "safetensors", TypeError, KeyError, IndexError):
        if not 0 < length <= min(size - 8, _MAX_HEADER_BYTES):
            raise ValueError("it has no header")
        for name, entry in dict(json.loads(folder.get_ranges(key, [8], length))).items():
            if name == "__metadata__" or entry["dtype"] not in _TENSOR_TYPES:
                continue
            shape, start = tuple(map(int, entry["shape"])), int(entry["data_offsets"][0])
            if min(start, *shape, 0) < 0:
                raise ValueError(f"{name} has a negative size")
            dtype = np.dtype(_TENSOR_TYPES[entry["dtype"]])
            source = BinarySource(str(location), shape, folder, key, dtype, 8 + length + start)
            tensors[name] = replace(source, bfloat16=entry["dtype"] == "BF16").as_stored_array()
    yield tensors
