"""Read HDF5 files, with the optional h5py.

Each dataset is offered as an array under its path in the file. A matrix can also be opened as an
`Hdf5Source`, so that each worker opens the file itself and reads only its own rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder, Location, absolute_url
from lcmd_dask.io.files import translate_damage_errors
from lcmd_dask.io.sources import (
    LazyFileArray,
    Source,
    check_matrix_shape,
    chunk_stride,
    round_up_to_blocks,
)
from lcmd_dask.ranges import split_batches, split_range


@contextmanager
def hdf5_file(location: Location) -> Iterator[Any]:
    """Open a local or remote file as an `h5py.File`. Damage is reported as `LcmdError`."""
    try:
        import h5py
    except ImportError:
        raise LcmdError(f"{location}: HDF5 needs h5py: pip install 'lcmd-dask[hdf5]'") from None
    folder, key = Folder.parent_and_key(location)
    with (
        translate_damage_errors(location, "HDF5", KeyError, TypeError, RuntimeError),
        folder.open(key) as data,
        h5py.File(data, "r") as file,
    ):
        yield file


def list_hdf5_datasets(file: Any) -> dict[str, Any]:
    """Return the datasets at any depth, except scalars and those stored in other files."""
    datasets = {}

    def visit(name: str, node: Any) -> None:
        if getattr(node, "shape", None) and not (node.is_virtual or node.external):
            datasets[name] = node

    file.visititems(visit)
    return datasets


@dataclass(frozen=True)
class Hdf5Source(Source):
    """The rows of one `dataset` in the HDF5 file at `url`, best read `chunk_rows` at a time."""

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
            for run in split_range(rows, round_up_to_blocks(self.stride, size)):
                values = file[self.dataset][run.start : run.stop]
                yield from split_batches(values.reshape(len(run), -1), size)


def _lazy_array(location: Location, name: str, dataset: Any) -> LazyFileArray:
    def open_source() -> Source:
        shape = check_matrix_shape(str(location), dataset.shape, dataset.dtype)
        return Hdf5Source(str(location), shape, absolute_url(location), name, chunk_stride(dataset))

    return LazyFileArray(dataset.shape, dataset.dtype.kind, lambda: dataset[()], open_source)


@contextmanager
def open_hdf5(location: Location) -> Iterator[dict[str, LazyFileArray]]:
    """Yield the datasets of an HDF5 file as lazy arrays, keyed by their paths."""
    with hdf5_file(location) as file:
        yield {
            name: _lazy_array(location, name, dataset)
            for name, dataset in list_hdf5_datasets(file).items()
        }
