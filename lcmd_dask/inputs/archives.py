"""Files of several named arrays: NumPy's .npz and MATLAB's .mat. FILE:NAME picks one."""

import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Location
from lcmd_dask.inputs.files import on_disk, suffix
from lcmd_dask.inputs.headings import ITEM_HEADINGS, plain
from lcmd_dask.inputs.sources import ArraySource, check_shape, npy_header, spooled, wrap_array
from lcmd_dask.limits import check_memory
from lcmd_dask.spans import spans

_ARCHIVE = re.compile(r"(.*\.(?:npz|mat))(?::([^/]+))?", re.I | re.S)
_CELLS_AT_ONCE = 1 << 22
_BYTES_A_TEXT = 128


@dataclass(frozen=True)
class _Member:
    """An array that has not been loaded yet."""

    shape: tuple[int, ...]
    kind: str
    load: Callable[[], Any]

    @classmethod
    def of(cls, array: Any) -> "_Member":
        return cls(array.shape, array.dtype.kind, lambda: array)

    @property
    def is_vector(self) -> bool:
        return sum(length > 1 for length in self.shape) == 1

    @property
    def is_table(self) -> bool:
        return self.kind in "biuf" and len(self.shape) == 2


def archive_parts(location: Location) -> tuple[str, str | None] | None:
    """An archive's file, and the array that is picked; None for any other location."""
    match = _ARCHIVE.fullmatch(os.fspath(location))
    return (match[1], match[2]) if match else None


def _extract(archive: zipfile.ZipFile, entry: str, origin: str) -> np.ndarray:
    """Unpacked into a temporary file, so that it takes no memory."""
    with archive.open(entry) as packed, tempfile.TemporaryFile() as file:
        shape, fortran_order, dtype = npy_header(packed, origin)
        _refuse_pickle(dtype, origin)
        shutil.copyfileobj(packed, file, 8 << 20)
        file.flush()
        return np.memmap(file, dtype, "r", shape=shape, order="F" if fortran_order else "C")


def _refuse_pickle(dtype: np.dtype, origin: str) -> None:
    if dtype.hasobject:
        raise LcmdError(
            f"{origin}: holds Python objects, and pickles are never loaded: save text with "
            "dtype=str"
        )


def _npz_members(archive: zipfile.ZipFile, path: Path, origin: str) -> dict[str, _Member]:
    entries = [entry for entry in archive.namelist() if entry.endswith(".npy")]
    if {"format.npy", "shape.npy", "data.npy"} <= set(entries):
        from scipy.sparse import load_npz

        return {"matrix": _Member.of(load_npz(path))}
    members = {}
    for entry in entries:
        name = entry.removesuffix(".npy")
        with archive.open(entry) as packed:
            shape, _, dtype = npy_header(packed, f"{origin}:{name}")
        load = partial(_extract, archive, entry, f"{origin}:{name}")
        members[name] = _Member(shape, dtype.kind, load)
    return members


def _mat_members(path: Path) -> dict[str, _Member]:
    """A cell array of text is a vector; any other has a member for each cell, as X{1}."""
    from scipy.io import loadmat

    members = {}
    for name, value in loadmat(path, appendmat=False).items():
        if name.startswith("__"):
            continue
        cells = list(value.ravel()) if value.dtype == object else []
        if not cells:
            members[name] = _Member.of(value)
        elif all(cell.dtype.kind == "U" for cell in cells):
            members[name] = _Member.of(np.array(["".join(cell) for cell in cells]))
        else:
            members |= {f"{name}{{{n}}}": _Member.of(cell) for n, cell in enumerate(cells, 1)}
    return members


def _transposed(dataset: Any) -> np.ndarray:
    width, count = dataset.shape
    parts = spans(count, max(_CELLS_AT_ONCE // width, 1))
    return spooled(dataset[:, rows.start : rows.stop].T for rows in parts)


@contextmanager
def _hdf5_members(path: Path, origin: str) -> Iterator[dict[str, _Member]]:
    try:
        import h5py
    except ImportError:
        raise LcmdError(
            f"{origin}: MATLAB's version 7.3 needs h5py: install the matlab extra, or save with -v7"
        ) from None
    with h5py.File(path, "r") as file:
        yield {
            name: _Member(found.shape[::-1], found.dtype.kind, partial(_transposed, found))
            for name, found in file.items()
            if isinstance(found, h5py.Dataset)
            and found.ndim == 2
            and found.attrs.get("MATLAB_class") not in (b"char", b"cell")
        }


@contextmanager
def _members(location: Location) -> Iterator[dict[str, _Member]]:
    from scipy.io.matlab import MatReadError, matfile_version

    origin = str(location)
    damage = (zipfile.BadZipFile, zlib.error, MatReadError, OSError, EOFError, ValueError)
    with on_disk(location) as path:
        try:
            if suffix(location) == ".npz":
                with zipfile.ZipFile(path) as archive:
                    yield _npz_members(archive, path, origin)
            elif matfile_version(str(path), appendmat=False)[0] < 2:
                yield _mat_members(path)
            else:
                with _hdf5_members(path, origin) as members:
                    yield members
        except LcmdError:
            raise
        except (*damage, TypeError, KeyError, IndexError) as error:
            raise LcmdError(
                f"{origin}: not readable as a {suffix(location)} file: {error}".splitlines()[0]
            ) from error


def _picked(file: str, name: str | None, members: dict[str, _Member], fit: list[str]) -> list[str]:
    if name is None and fit:
        return fit
    if name in members:
        return [str(name)]
    held = ", ".join(f"{each} {member.shape}" for each, member in members.items()) or "nothing"
    lacking = f"no array called {name!r}" if name else "no array of the right shape"
    raise LcmdError(f"{file}: has {lacking}; it holds {held}")


def _check_texts(origin: str, shape: tuple[int, ...]) -> None:
    check_memory(origin, prod(shape), _BYTES_A_TEXT, "is its shape right?")


def _texts(values: np.ndarray) -> np.ndarray:
    values = np.asarray(values).ravel()
    if values.dtype.kind == "f" and (values == np.rint(values)).all():
        values = values.astype(np.int64)  # MATLAB's whole numbers are doubles.
    if values.dtype.kind == "S":
        values = np.strings.decode(values, "utf-8", "replace")
    # The rows of a MATLAB char matrix are padded with spaces.
    return np.strings.rstrip(values.astype(str)).astype(object)


def open_archive(location: Location, most: int = 1) -> list[ArraySource]:
    """The array that is picked, or else all the tables of numbers, if there are at `most` so many.

    A vector called ids, names, paths or the like gives their ids.
    """
    file, name = archive_parts(location) or ("", None)
    with _members(file) as members:
        fit = [each for each, m in members.items() if m.is_table and min(m.shape) > 1]
        fit = fit or [each for each, member in members.items() if member.is_table]
        chosen = _picked(file, name, members, fit)
        if len(chosen) > most:
            raise LcmdError(
                f"{file}: holds the arrays {', '.join(chosen)}: pick one, as {file}:{chosen[0]}, "
                "or use --metric neighbours for ids with distances"
            )
        for each in chosen:
            check_shape(str(location), members[each].shape)
        sources = [wrap_array(members[each].load(), str(location)) for each in chosen]
        for each, member in members.items():
            named = plain(each).removesuffix("s") in ITEM_HEADINGS
            if named and member.is_vector and max(member.shape) == sources[0].shape[0]:
                ids = _texts(member.load())
                return [replace(source, names=ids) for source in sources]
    return sources


def holds_vector(location: Location) -> bool:
    """Whether `read_vector` is the reader for it."""
    return suffix(location) == ".npy" or archive_parts(location) is not None


def read_vector(location: Location) -> np.ndarray:
    """Ids or labels from a .npy file or an archive, as `str` objects."""
    origin = str(location)
    if (parts := archive_parts(location)) is None:
        with on_disk(location) as path, path.open("rb") as file:
            shape, _, dtype = npy_header(file, origin)
            _refuse_pickle(dtype, origin)
            _check_texts(origin, shape)
            try:
                values = np.load(path, mmap_mode="r", allow_pickle=False)
            except ValueError as error:
                raise LcmdError(f"{origin}: truncated: {error}") from error
    else:
        with _members(parts[0]) as members:
            first, *others = _picked(*parts, members, [n for n in members if members[n].is_vector])
            if others:
                raise LcmdError(
                    f"{origin}: holds {', '.join([first, *others])}: pick one, as {origin}:{first}"
                )
            _check_texts(origin, members[first].shape)
            values = members[first].load()
    if values.size > 1 and not _Member.of(values).is_vector:
        raise LcmdError(f"{origin}: has shape {values.shape}, but must have one value an item")
    return _texts(values)
