"""Files of several named arrays: .npz, .mat, HDF5 and safetensors. FILE:NAME picks one."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Location, absolute
from lcmd_dask.inputs.files import on_disk, picked, suffix
from lcmd_dask.inputs.hdf5 import HDF5_SUFFIXES, Hdf5Source, datasets_in, hdf5_file
from lcmd_dask.inputs.headings import ITEM_HEADINGS, is_key, plain
from lcmd_dask.inputs.raw_arrays import RawSource, npy_header, tensors_in
from lcmd_dask.inputs.reading import ANY, UNRECORDED, Reading, Wanted
from lcmd_dask.inputs.sources import (
    ArraySource,
    Source,
    check_layout,
    check_shape,
    chunk_stride,
    spooled,
    table_shape,
    wrap_array,
)
from lcmd_dask.limits import check_memory
from lcmd_dask.spans import spans

ARCHIVE_SUFFIXES = (".npz", ".mat", ".safetensors", *HDF5_SUFFIXES)
_CELLS_AT_ONCE = 1 << 22
_BYTES_A_TEXT = 128


@dataclass(frozen=True)
class _Member:
    """An array that has not been loaded yet. One that can be read in blocks has a `source`."""

    shape: tuple[int, ...]
    kind: str
    load: Callable[[], Any]
    source: Callable[[], Source] | None = None

    @classmethod
    def of(cls, array: Any) -> "_Member":
        return cls(array.shape, array.dtype.kind, lambda: array)

    @property
    def is_vector(self) -> bool:
        return sum(length > 1 for length in self.shape) == 1

    @property
    def is_table(self) -> bool:
        return self.kind in "biuf" and len(table_shape(self.shape)) == 2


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


def _matlab_members(file: Any) -> dict[str, _Member]:
    """Version 7.3 is HDF5, with every array transposed."""
    return {
        name: _Member(found.shape[::-1], found.dtype.kind, partial(_transposed, found))
        for name, found in datasets_in(file).items()
        if found.ndim == 2
        and "/" not in name
        and found.attrs.get("MATLAB_class") not in (b"char", b"cell")
    }


def _hdf5_member(location: Location, name: str, dataset: Any) -> _Member:
    def source() -> Source:
        shape = check_layout(str(location), dataset.shape, dataset.dtype)
        return Hdf5Source(str(location), shape, absolute(location), name, chunk_stride(dataset))

    def load() -> np.ndarray:
        return (dataset.asstr() if dataset.dtype.hasobject else dataset)[()]

    return _Member(dataset.shape, dataset.dtype.kind, load, source)


def _tensor_member(tensor: RawSource) -> _Member:
    def source(shape: tuple[int, ...] = tensor.shape) -> Source:
        shape = check_layout(tensor.origin, shape, tensor.dtype)
        return replace(tensor, shape=shape).whole(tensor.folder.size(tensor.key))

    def load() -> np.ndarray:
        return source((count := prod(tensor.shape), 1)).read(range(count)).reshape(tensor.shape)

    return _Member(tensor.shape, tensor.dtype.kind, load, source)


@contextmanager
def _opened(location: Location) -> Iterator[dict[str, _Member]]:
    from scipy.io.matlab import matfile_version

    if (kind := suffix(location)) == ".safetensors":
        yield {name: _tensor_member(each) for name, each in tensors_in(location).items()}
    elif kind in HDF5_SUFFIXES:
        with hdf5_file(location) as file:
            yield {n: _hdf5_member(location, n, each) for n, each in datasets_in(file).items()}
    else:
        with on_disk(location) as path:
            if kind == ".npz":
                with zipfile.ZipFile(path) as archive:
                    yield _npz_members(archive, path, str(location))
            elif matfile_version(str(path), appendmat=False)[0] < 2:
                yield _mat_members(path)
            else:
                with hdf5_file(path) as file:
                    yield _matlab_members(file)


@contextmanager
def _members(location: Location) -> Iterator[dict[str, _Member]]:
    from scipy.io.matlab import MatReadError

    damage = (zipfile.BadZipFile, zlib.error, MatReadError, OSError, EOFError, ValueError)
    try:
        with _opened(location) as members:
            yield members
    except LcmdError:
        raise
    except (*damage, TypeError, KeyError, IndexError, RecursionError) as error:
        raise LcmdError(
            f"{location}: not readable as a {suffix(location)} file: {error}".splitlines()[0]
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


@dataclass(frozen=True)
class _Named(Source):
    """Another source's rows, under ids. A task is not sent those."""

    rows: Source
    names: np.ndarray | None = field(repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"names": None}

    @property
    def stride(self) -> int:
        return self.rows.stride

    def read(self, rows: range) -> np.ndarray:
        return self.rows.read(rows)

    def blocks(self, rows: range, size: int) -> Iterator[np.ndarray]:
        return self.rows.blocks(rows, size)

    def ids(self) -> np.ndarray | None:
        return self.names


def _ids_among(members: dict[str, _Member], count: int, wanted: Wanted) -> str | None:
    names = [n for n, each in members.items() if each.is_vector and max(each.shape) == count]
    stems = [name.rpartition("/")[2].removesuffix("s") for name in names]
    headed = (n for n, stem in zip(names, stems, strict=True) if plain(stem) in ITEM_HEADINGS)
    keys = (n for n, stem in zip(names, stems, strict=True) if is_key(stem))
    asked = (n for n in names if n == (wanted.id_column or (wanted.like and wanted.like.ids)))
    return next(chain(asked, headed, () if wanted.like is UNRECORDED else keys), None)


def open_archive(file: Location, wanted: Wanted = ANY, most: int = 1) -> list[Source]:
    """The array that is picked, or else all the tables of numbers, if there are at `most` so many.

    A vector called ids, names, paths or the like gives their ids.
    """
    origin = f"{file}:{wanted.vector}" if wanted.vector else str(file)
    with _members(file) as members:
        tables = {name: table_shape(m.shape) for name, m in members.items() if m.is_table}
        fit = [name for name, shape in tables.items() if min(shape) > 1] or list(tables)
        chosen = _picked(str(file), wanted.vector, members, fit)
        if len(chosen) > most:
            raise LcmdError(
                f"{file}: holds the arrays {', '.join(chosen)}: pick one, as {file}:{chosen[0]}, "
                "or use --metric neighbours for ids with distances"
            )
        for name in chosen:
            check_shape(origin, table_shape(members[name].shape))
        sources = [
            own.source() if own.source else wrap_array(own.load(), origin)
            for own in map(members.__getitem__, chosen)
        ]
        key = _ids_among(members, sources[0].shape[0], wanted)
        ids = _texts(members[key].load()) if key else None
    reading = Reading(key, chosen, [name for name in members if name not in (key, *chosen)])
    return [
        replace(source, names=ids, reading=reading)
        if isinstance(source, ArraySource)
        else _Named(origin, source.shape, source, ids, reading=reading)
        for source in sources
    ]


def holds_vector(location: Location) -> bool:
    """Whether `read_vector` is the reader for it."""
    return suffix(picked(location)[0]) in (".npy", *ARCHIVE_SUFFIXES)


def read_vector(location: Location) -> np.ndarray:
    """Ids or labels from a .npy file or an archive, as `str` objects."""
    origin = str(location)
    if suffix((parts := picked(location))[0]) == ".npy":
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
