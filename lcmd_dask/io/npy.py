"""Read NumPy's formats, .npy and .npz.

Workers read blocks of a .npy file directly. An array in a .npz file may be compressed, so it is
first unpacked to a temporary file. Arrays of Python objects are pickles, and are refused.
"""

import io
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from tokenize import TokenError
from typing import IO

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder, Location
from lcmd_dask.io.binary import BinarySource
from lcmd_dask.io.files import local_path, translate_damage_errors
from lcmd_dask.io.sources import LazyFileArray

_MAX_HEADER_BYTES = 1 << 14
_COPY_BUFFER_BYTES = 8 << 20


def _read_header(file: IO[bytes], origin: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, whether the order is Fortran's, and the type."""
    formats = np.lib.format
    try:
        if formats.read_magic(file) == (1, 0):
            return formats.read_array_header_1_0(file)
        return formats.read_array_header_2_0(file)
    except (ValueError, RecursionError, SyntaxError, TokenError) as error:
        raise LcmdError(f"{origin}: not a .npy file: {str(error).splitlines()[0]}") from error


def _unpack(file: IO[bytes], origin: str) -> np.ndarray:
    """Return the array of a .npy stream, memory-mapped from a temporary copy. Close the stream."""
    with file, tempfile.TemporaryFile() as copy, translate_damage_errors(origin, "an array"):
        shape, fortran_order, dtype = _read_header(file, origin)
        if dtype.hasobject:
            raise LcmdError(
                f"{origin}: holds Python objects, and pickles are never loaded: save text with "
                "dtype=str"
            )
        if 0 in shape:
            return np.empty(shape, dtype)
        shutil.copyfileobj(file, copy, _COPY_BUFFER_BYTES)
        copy.flush()
        return np.memmap(copy, dtype, "r", shape=shape, order="F" if fortran_order else "C")


@contextmanager
def open_npy(location: Location) -> Iterator[dict[str, LazyFileArray]]:
    """Open the one array of a .npy file, under an empty name."""
    origin = str(location)
    folder, key = Folder.parent_and_key(location)
    header = io.BytesIO(folder.get_ranges(key, [0], min(folder.size(key), _MAX_HEADER_BYTES)))
    shape, fortran_order, dtype = _read_header(header, origin)
    source = BinarySource(origin, shape, folder, key, dtype, header.tell(), fortran_order)
    yield {"": replace(source.as_stored_array(), load=lambda: _unpack(folder.open(key), origin))}


@contextmanager
def open_npz(location: Location) -> Iterator[dict[str, LazyFileArray]]:
    """Open the arrays of a .npz file, or the sparse matrix that SciPy has saved in it."""
    damage_errors = zipfile.BadZipFile, zlib.error, TypeError, KeyError, NotImplementedError
    with (
        local_path(location) as path,
        translate_damage_errors(location, "a .npz file", *damage_errors),
        zipfile.ZipFile(path) as archive,
    ):
        entries = [entry for entry in archive.namelist() if entry.endswith(".npy")]
        if {"format.npy", "shape.npy", "data.npy"} <= set(entries):
            from scipy.sparse import load_npz

            yield {"matrix": LazyFileArray.from_array(load_npz(path))}
            return

        def load(entry: str, origin: str) -> np.ndarray:
            return _unpack(archive.open(entry), origin)

        arrays = {}
        for entry in entries:
            name = entry.removesuffix(".npy")
            origin = f"{location}:{name}"
            with archive.open(entry) as file:
                shape, _, dtype = _read_header(file, origin)
            arrays[name] = LazyFileArray(shape, dtype.kind, partial(load, entry, origin))
        yield arrays
