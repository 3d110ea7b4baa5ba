"""Files that hold their numbers as they lie in memory: .npy, .fvecs and safetensors."""

import io
import json
from dataclasses import dataclass
from typing import IO

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, Location
from lcmd_dask.inputs.files import suffix
from lcmd_dask.inputs.sources import Source, check_layout

VECS_TYPES = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
_TENSOR_TYPES = {
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{"BF16": "<u2", "BOOL": "?"},
}
# The format's own limit.
_LONGEST_HEADER = 100_000_000
_BYTES_A_RUN = 32 << 20


@dataclass(frozen=True)
class RawSource(Source):
    """Rows from an `offset` on. In the vecs formats, each is `led` by its width."""

    folder: Folder
    key: str
    dtype: np.dtype
    offset: int
    fortran_order: bool = False
    led: bool = False
    bfloat: bool = False

    @property
    def row_bytes(self) -> int:
        return self.shape[1] * self.dtype.itemsize + 4 * self.led

    @property
    def stride(self) -> int:
        # Each column of a run is a request.
        return (
            _BYTES_A_RUN // self.row_bytes + 1 if self.fortran_order and self.folder.remote else 1
        )

    def read(self, rows: range) -> np.ndarray:
        (count, width), size = self.shape, self.dtype.itemsize
        if self.fortran_order:
            starts = self.offset + (np.arange(width) * count + rows.start) * size
            spans = [range(start, start + len(rows) * size) for start in starts.tolist()]
            data = b"".join(self.folder.get_spans(self.key, spans if rows else []))
            return np.frombuffer(data, self.dtype).reshape(width, len(rows)).T
        start = self.offset + rows.start * self.row_bytes
        data = self.folder.get_ranges(self.key, [start], len(rows) * self.row_bytes)
        if self.led:
            records = np.frombuffer(data, [("width", "<i4"), ("row", self.dtype, (width,))])
            for row in np.flatnonzero(records["width"] != width)[:1]:
                raise LcmdError(f"{self.origin}: row {rows[row]} is not as wide as row 0")
            return records["row"]
        values = np.frombuffer(data, self.dtype).reshape(len(rows), width)
        return (values.astype(np.uint32) << 16).view(np.float32) if self.bfloat else values

    def whole(self, size: int) -> "RawSource":
        """Itself, unless a file of that `size` is too short for it."""
        if (rows := max(size - self.offset, 0) // self.row_bytes) < self.shape[0]:
            raise LcmdError(
                f"{self.origin}: truncated: it has data for {rows} of {self.shape[0]} rows"
            )
        return self


def npy_header(file: IO[bytes], origin: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether the order is Fortran's, and the type."""
    formats = np.lib.format
    try:
        first_version = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if first_version else formats.read_array_header_2_0
        return read(file)
    except (ValueError, RecursionError) as error:
        raise LcmdError(f"{origin}: not a .npy file: {str(error).splitlines()[0]}") from error


def open_npy(location: Location) -> RawSource:
    origin, (folder, key) = str(location), Folder.holding(location)
    size = folder.size(key)
    header = io.BytesIO(folder.get_ranges(key, [0], min(size, 1 << 14)))
    shape, fortran_order, dtype = npy_header(header, origin)
    shape = check_layout(origin, shape, dtype)
    return RawSource(origin, shape, folder, key, dtype, header.tell(), fortran_order).whole(size)


def open_vecs(location: Location) -> RawSource:
    origin, (folder, key) = str(location), Folder.holding(location)
    size, dtype = folder.size(key), np.dtype(VECS_TYPES[suffix(location)])
    width = int.from_bytes(folder.get_ranges(key, [0], min(size, 4)), "little", signed=True)
    if width < 1 or size % (row_bytes := 4 + width * dtype.itemsize):
        raise LcmdError(f"{origin}: truncated, or not a {suffix(location)} file")
    shape = check_layout(origin, (size // row_bytes, width), dtype)
    return RawSource(origin, shape, folder, key, dtype, 0, led=True)


def tensors_in(location: Location) -> dict[str, RawSource]:
    """Those of a safetensors file that NumPy can hold, with their own shapes and unchecked."""
    origin, (folder, key), found = str(location), Folder.holding(location), {}
    size = folder.size(key)
    length = int.from_bytes(folder.get_ranges(key, [0], min(size, 8)), "little")
    if not 0 < length <= min(size - 8, _LONGEST_HEADER):
        raise ValueError("it has no header")
    for name, own in dict(json.loads(folder.get_ranges(key, [8], length))).items():
        if name != "__metadata__" and own["dtype"] in _TENSOR_TYPES:
            shape, dtype = tuple(map(int, own["shape"])), np.dtype(_TENSOR_TYPES[own["dtype"]])
            if min(start := int(own["data_offsets"][0]), *shape, 0) < 0:
                raise ValueError(f"{name} has a negative size")
            found[name] = RawSource(
                origin, shape, folder, key, dtype, 8 + length + start, bfloat=own["dtype"] == "BF16"
            )
    return found
