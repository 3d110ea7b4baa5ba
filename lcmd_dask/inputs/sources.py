"""Two-dimensional arrays of numbers, in files or in memory, read a block of rows at a time."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from os import PathLike
from typing import Any

import numpy as np
from obstore.exceptions import BaseError

from lcmd_dask import s3
from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, Location, error_kind, names_in
from lcmd_dask.inputs.held import without_torch
from lcmd_dask.inputs.reading import Reading
from lcmd_dask.inputs.stamps import Stamp
from lcmd_dask.inputs.zarr_arrays import check_zarr
from lcmd_dask.limits import check_memory, check_rows
from lcmd_dask.settings import MOST_DIMENSIONS
from lcmd_dask.spans import parts, spans

_BYTES_A_SPARSE_ROW = 64
_BYTES_A_RUN = 64 << 20


@dataclass(frozen=True)
class Source:
    """Rows of numbers. `origin` is how messages name them, and `stamps` are their files'."""

    origin: str
    shape: tuple[int, ...]
    stamps: tuple[Stamp, ...] = field(default=(), kw_only=True)
    reading: Reading = field(default_factory=Reading, kw_only=True, repr=False)

    def read(self, rows: range) -> np.ndarray:
        raise NotImplementedError

    def blocks(self, rows: range, size: int) -> Iterator[np.ndarray]:
        """The same rows as `read`, `size` at a time."""
        runs = map(self.read, spans(rows, -(-self.stride // size) * size))
        return (block for run in runs for block in parts(run, size))

    @property
    def stride(self) -> int:
        """How many rows one task should read, where starting in the middle is costly."""
        return 1

    @property
    def in_memory(self) -> bool:
        """Whether only this process can reach the values."""
        return False

    @property
    def metric(self) -> str | None:
        """The metric that the rows are meant for, if the kind of input settles it."""
        return None

    def ids(self) -> Iterable[str] | None:
        """The rows' own ids, which may be read only as they are iterated."""
        return None

    def column(self, name: str) -> np.ndarray | None:
        """One of the columns that were set apart when it was opened, if it has it, as text."""
        return None


@dataclass(frozen=True)
class ArraySource(Source):
    """A NumPy, zarr or Dask array."""

    array: Any = field(repr=False)
    names: np.ndarray | None = field(default=None, repr=False)
    columns: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)

    def ids(self) -> np.ndarray | None:
        return self.names

    def column(self, name: str) -> np.ndarray | None:
        return self.columns.get(name)

    @property
    def in_memory(self) -> bool:
        store = type(getattr(self.array, "store", None)).__name__
        return isinstance(self.array, np.ndarray) or store == "MemoryStore"

    @property
    def stride(self) -> int:
        return chunk_stride(self.array) if hasattr(self.array, "metadata") else 1

    @property
    def lazy(self) -> bool:
        return hasattr(self.array, "__dask_graph__")

    def read(self, rows: range) -> np.ndarray:
        try:
            return np.asarray(self.array[rows.start : rows.stop]).reshape(-1, self.shape[1])
        except (OSError, ValueError, RuntimeError, BaseError) as error:
            message = f"{self.origin}: cannot read row {rows.start} on: {s3.cause(error)}"
            raise error_kind(error)(message) from error


@dataclass(frozen=True)
class SparseSource(ArraySource):
    """A SciPy matrix in CSR form. As vectors, its missing entries are zeros."""

    @property
    def in_memory(self) -> bool:
        return True

    def read(self, rows: range) -> np.ndarray:
        return self.array[rows.start : rows.stop].toarray()


def chunk_stride(array: Any) -> int:
    """The height of a chunk, which is decoded whole; or less, where many lie side by side."""
    chunks, size = array.chunks or (1,), array.dtype.itemsize
    most = max(_BYTES_A_RUN, prod(chunks) * size) // (prod(array.shape[1:]) * size)
    return max(min(chunks[0], most), 1)


def table_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Without the axes of length 1 that a network leaves around each vector."""
    fits = len(shape) > 2 and prod(shape[1:]) == max(shape[1:])
    return (shape[0], max(shape[1:])) if fits else shape


def check_layout(origin: str, shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    """Returns the shape as a table."""
    shape = table_shape(shape)
    if dtype.hasobject:
        raise LcmdError(f"{origin}: holds Python objects, not numbers; pickles are never loaded")
    if dtype.kind not in "biuf":
        raise LcmdError(f"{origin}: holds {dtype} values, not real numbers")
    if len(shape) != 2 or shape[1] == 0:
        raise LcmdError(f"{origin}: has shape {shape}, but must have one row of numbers an item")
    check_rows(origin, shape[0])
    return shape


def check_shape(origin: str, shape: tuple[int, ...]) -> None:
    """For readers that would otherwise unpack a whole file before the limits are looked at."""
    check_rows(origin, max(shape[:1], default=0))
    if len(shape) == 2 and shape[0] != shape[1] > MOST_DIMENSIONS:
        raise LcmdError(f"{origin}: has {shape[1]:,} dimensions; the limit is {MOST_DIMENSIONS:,}")


def spooled(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Blocks of rows as one array, which lies in a temporary file and so takes no memory."""
    with tempfile.TemporaryFile() as file:
        for block in blocks:
            file.write(np.ascontiguousarray(block).data)
        file.flush()
        return np.memmap(file, block.dtype, "r").reshape(-1, block.shape[1])


def open_zarr(location: Location) -> Source:
    import zarr

    folder = Folder.at(location)
    store = folder.local or zarr.storage.ObjectStore(folder.objects, read_only=True)
    try:
        with folder.explaining("read", ""):
            return wrap_array(zarr.open_array(store, mode="r"), str(location))
    except LcmdError:
        raise
    except (ValueError, TypeError, KeyError, ArithmeticError, RecursionError) as error:
        raise LcmdError(f"{location}: not a zarr array: {str(error).splitlines()[0]}") from error


def _wrap_sparse(matrix: Any, origin: str) -> ArraySource:
    check_layout(origin, matrix.shape, matrix.dtype)
    check_memory(origin, matrix.shape[0], _BYTES_A_SPARSE_ROW, "is its shape right?")
    try:
        # SciPy trusts the indices, and would read past the end of its arrays.
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
    except ValueError as error:
        raise LcmdError(f"{origin}: the sparse matrix is damaged: {error}") from error
    return SparseSource(origin, matrix.shape, matrix.tocsr())


def _wrap_xarray(array: Any, origin: str) -> ArraySource:
    """The coordinates of its first dimension are the ids."""
    source = wrap_array(array.data, origin)
    if (name := array.dims[0]) not in array.indexes:
        return source
    ids = np.array(list(map(str, array.indexes[name])), object)
    return replace(source, names=ids, reading=Reading(str(name)))


def wrap_array(array: Any, origin: str) -> ArraySource:
    if hasattr(array, "dims") and hasattr(array, "indexes"):
        return _wrap_xarray(array, origin)
    array = without_torch(array)
    if hasattr(array, "tocsr"):
        return _wrap_sparse(array, origin)
    if not hasattr(array, "shape") or not isinstance(getattr(array, "dtype", None), np.dtype):
        try:
            array = np.asarray(array)
        except ValueError as error:
            raise LcmdError(f"{origin}: not an array: {error}") from error
    shape = check_layout(origin, array.shape, array.dtype)
    if np.isnan(array.shape).any():
        raise LcmdError(f"{origin}: its shape is unknown: call compute_chunk_sizes() on it first")
    if hasattr(array, "metadata"):
        check_zarr(array, origin)
    elif shape != array.shape and hasattr(array, "reshape"):
        array = array.reshape(shape)
    return ArraySource(origin, shape, array)


def is_location(value: Any) -> bool:
    return isinstance(value, str | PathLike)


def is_zarr(location: Location) -> bool:
    return bool({"zarr.json", ".zarray", ".zgroup"} & set(names_in(location)))
