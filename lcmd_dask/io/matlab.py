"""Read MATLAB's .mat files, as arrays by their variables' names.

Files before version 7.3 are loaded whole by SciPy. Version 7.3 is HDF5, and each array is copied to
a temporary file when it is needed.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lcmd_dask.filesystem import Location
from lcmd_dask.io.files import local_path, translate_damage_errors
from lcmd_dask.io.hdf5 import hdf5_file, list_hdf5_datasets
from lcmd_dask.io.sources import LazyFileArray, spool_blocks
from lcmd_dask.ranges import split_range

_VALUES_PER_READ = 1 << 22


def _arrays_before_7_3(path: Path) -> dict[str, LazyFileArray]:
    """Load the variables of a file from before version 7.3.

    A cell array of text becomes one vector. Any other cell array X is split into arrays with the
    names X{1}, X{2} and so on.
    """
    from scipy.io import loadmat

    arrays = {}
    for name, value in loadmat(path, appendmat=False).items():
        if name.startswith("__"):
            continue
        cells = list(value.ravel()) if value.dtype == object else []
        if value.dtype.kind == "U":
            # The rows of a character matrix are padded with spaces.
            arrays[name] = np.strings.rstrip(value)
        elif not cells:
            arrays[name] = value
        elif all(cell.dtype.kind == "U" for cell in cells):
            arrays[name] = np.array(["".join(cell) for cell in cells])
        else:
            arrays |= {f"{name}{{{number}}}": cell for number, cell in enumerate(cells, 1)}
    return {name: LazyFileArray.from_array(array) for name, array in arrays.items()}


def _transposed(dataset: Any) -> np.ndarray:
    """Copy the transpose of an HDF5 dataset to a temporary file, a block at a time."""
    width, count = dataset.shape
    blocks = split_range(count, max(_VALUES_PER_READ // width, 1))
    return spool_blocks(dataset[:, rows.start : rows.stop].T for rows in blocks)


@contextmanager
def open_mat(location: Location) -> Iterator[dict[str, LazyFileArray]]:
    """Open the arrays of a .mat file of any version."""
    from scipy.io.matlab import MatReadError, matfile_version

    damage = MatReadError, zlib.error, TypeError, KeyError, IndexError
    with local_path(location) as path, translate_damage_errors(location, "a .mat file", *damage):
        is_before_7_3 = matfile_version(str(path), appendmat=False)[0] < 2
        if is_before_7_3:
            yield _arrays_before_7_3(path)
            return
        # HDF5 holds every array transposed. Text, cell arrays and nested datasets are skipped.
        with hdf5_file(path) as file:
            yield {
                name: LazyFileArray(data.shape[::-1], data.dtype.kind, partial(_transposed, data))
                for name, data in list_hdf5_datasets(file).items()
                if data.ndim == 2
                and "/" not in name
                and data.attrs.get("MATLAB_class") not in (b"char", b"cell")
            }
