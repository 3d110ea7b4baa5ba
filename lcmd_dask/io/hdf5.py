"""HDF5 files, whose datasets the workers read in blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, Location, absolute
from lcmd_dask.io.files import reporting_damage
from lcmd_dask.io.sources import Source, StoredArray, checked_shape, chunk_stride
from lcmd_dask.spans import parts, spans


@contextmanager
def hdf5_file(location: Location) -> Iterator[Any]:
    try:
        import h5py
    except ImportError:
        raise LcmdError(f"{location}: HDF5 needs h5py: pip install 'lcmd-dask[hdf5]'") from None
    folder, key = Folder.holding(location)
    with (
        reporting_damage(location, "HDF5", KeyError, TypeError, RuntimeError),
        folder.open(key) as data,
        h5py.File(data, "r") as file,
    ):
        yield file


def datasets_in(file: Any) -> dict[str, Any]:
    """Return the datasets at any depth, except those whose values lie in other files."""
    found = {}

    def visit(name: str, node: Any) -> None:
        if getattr(node, "shape", None) and not (node.is_virtual or node.external):
            found[name] = node

    file.visititems(visit)
    return found


@dataclass(frozen=True)
class Hdf5Source(Source):
    url: str
    dataset: str
    chunk_rows: int

    @property
    def stride(self) -> int:
        return self.chunk_rows

    def read(self, rows: range) -> np.ndarray:
        return next(self.blocks(rows, len(rows)))

    def blocks(self, rows: range, size: int) -> Iterator[np.ndarray]:
        with hdf5_file(self.url) as file:
            for run in spans(rows, -(-self.stride // size) * size):
                values = file[self.dataset][run.start : run.stop]
                yield from parts(values.reshape(len(run), -1), size)


def _stored_array(location: Location, name: str, dataset: Any) -> StoredArray:
    def open_source() -> Source:
        shape = checked_shape(str(location), dataset.shape, dataset.dtype)
        return Hdf5Source(str(location), shape, absolute(location), name, chunk_stride(dataset))

    return StoredArray(dataset.shape, dataset.dtype.kind, lambda: dataset[()], open_source)


@contextmanager
def open_hdf5(location: Location) -> Iterator[dict[str, StoredArray]]:
    with hdf5_file(location) as file:
        yield {name: _stored_array(location, name, d) for name, d in datasets_in(file).items()}
