"""Datasets of an HDF5 file, which the workers read in blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, Location
from lcmd_dask.inputs.sources import Source
from lcmd_dask.spans import parts, spans

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")


@contextmanager
def hdf5_file(location: Location) -> Iterator[Any]:
    try:
        import h5py
    except ImportError:
        raise LcmdError(f"{location}: HDF5 needs h5py: pip install 'lcmd-dask[hdf5]'") from None
    folder, key = Folder.holding(location)
    with folder.open(key) as data, h5py.File(data, "r") as file:
        yield file


def datasets_in(file: Any) -> dict[str, Any]:
    """At any depth. Those whose values lie in other files are passed over."""
    found = {}

    def note(name: str, each: Any) -> None:
        if getattr(each, "shape", None) and not (each.is_virtual or each.external):
            found[name] = each

    file.visititems(note)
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
        try:
            with hdf5_file(self.url) as file:
                for run in spans(rows, -(-self.stride // size) * size):
                    values = file[self.dataset][run.start : run.stop]
                    yield from parts(values.reshape(len(run), -1), size)
        except (OSError, KeyError) as error:
            raise LcmdError(f"{self.origin}: cannot read row {rows.start} on: {error}") from error
