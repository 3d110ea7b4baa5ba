"""The registry of file formats, which maps each suffix to the functions that read it.

A format is one of four kinds, by what its files hold: a table, named arrays, a document such as
JSON, or an archive of other files. vectors.py and columns.py look a file up here, and dispatch on
that kind.

To add a format, write a module with its reader, and add an entry to `FORMATS`.
"""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder, Location, list_folder
from lcmd_dask.io import binary, csv, hdf5, json, matlab, npy, parquet, tar, xlsx, zarr, zip
from lcmd_dask.io.files import NotTextError
from lcmd_dask.io.sources import LazyFileArray
from lcmd_dask.io.tables import InputTable


@dataclass(frozen=True)
class TableFormat:
    """A format whose files hold a table: rows under column headings.

    `open(location, wanted, numbers)` returns the table. `wanted` has the headings that the caller
    looks for, and `numbers` is true if the caller expects vectors. A `plain_text` file is never
    taken for a manifest, which is a table that lists image files.
    """

    open: Callable[[Location, Sequence[str], bool], InputTable]
    plain_text: bool = False


@dataclass(frozen=True)
class ArrayFormat:
    """A format whose files hold arrays.

    `open(location)` is a context manager that yields the arrays by name. If the format has only one
    array in a file, that array is named "".
    """

    open: Callable[[Location], AbstractContextManager[dict[str, LazyFileArray]]]


@dataclass(frozen=True)
class DocumentFormat:
    """A format whose files hold lists and mappings, such as JSON.

    `load(location)` returns them as Python objects, which are read as if the user had passed them.
    """

    load: Callable[[Location], Any]


@dataclass(frozen=True)
class ArchiveFormat:
    """A format whose files hold other files, called members.

    `list(file, is_wanted)` lists the members whose names pass a test, and `read(file, address)`
    returns the bytes of the member that was listed with that address. A `sequential` archive is
    slow to read in any order but that of its listing.
    """

    list: Callable[[str, Callable[[str], bool]], list[tar.ArchiveMember]]
    read: Callable[[str, tuple[int, ...]], bytes]
    sequential: bool = False


def _open_plain_text(location: Location, wanted: Sequence[str], numbers: bool) -> InputTable:
    """Open a text file as a table.

    A file that is not text is reported as an unknown format, because suffixes such as .dat are also
    used for binary files of every kind.
    """
    try:
        return csv.CsvTable(csv.NO_SEPARATOR, location, wanted, numbers)
    except NotTextError:
        if file_suffix(location) == ".txt":
            raise
        raise unknown_format_error(location) from None


FileFormat = TableFormat | ArrayFormat | DocumentFormat | ArchiveFormat

NPY_FORMAT = ArrayFormat(npy.open_npy)
ZARR_FORMAT = ArrayFormat(zarr.open_zarr)
HDF5_FORMAT = ArrayFormat(hdf5.open_hdf5)
PARQUET_FORMAT = TableFormat(parquet.ParquetTable)
CSV_FORMAT = TableFormat(partial(csv.CsvTable, ","))
TEXT_FORMAT = TableFormat(_open_plain_text, plain_text=True)
# The first argument of `list_tar` and `read_tar` is `gzipped`.
_GZIPPED_TAR = ArchiveFormat(
    partial(tar.list_tar, True), partial(tar.read_tar, True), sequential=True
)

# Shards are files in a folder that together form one input. Besides .npy and Parquet, they may have
# these formats.
_OTHER_SHARD_FORMATS: dict[str, FileFormat] = {
    ".fvecs": ArrayFormat(partial(binary.open_vecs, "<f4")),
    ".ivecs": ArrayFormat(partial(binary.open_vecs, "<i4")),
    ".bvecs": ArrayFormat(partial(binary.open_vecs, "u1")),
    ".fbin": ArrayFormat(partial(binary.open_bin, "<f4")),
    ".ibin": ArrayFormat(partial(binary.open_bin, "<i4")),
    ".u8bin": ArrayFormat(partial(binary.open_bin, "u1")),
    ".i8bin": ArrayFormat(partial(binary.open_bin, "i1")),
    ".safetensors": ArrayFormat(binary.open_safetensors),
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), HDF5_FORMAT),
}
FORMATS: dict[str, FileFormat] = {
    ".npy": NPY_FORMAT,
    ".npz": ArrayFormat(npy.open_npz),
    ".mat": ArrayFormat(matlab.open_mat),
    **_OTHER_SHARD_FORMATS,
    **dict.fromkeys((".parquet", ".pq"), PARQUET_FORMAT),
    ".csv": CSV_FORMAT,
    ".tsv": TableFormat(partial(csv.CsvTable, "\t")),
    **dict.fromkeys((".txt", ".tab", ".dat", ".rk"), TEXT_FORMAT),
    ".xlsx": TableFormat(xlsx.WorkbookTable),
    **dict.fromkeys((".jsonl", ".ndjson"), TableFormat(json.open_json_lines)),
    ".json": DocumentFormat(json.load_json),
    ".tar": ArchiveFormat(partial(tar.list_tar, False), partial(tar.read_tar, False)),
    **dict.fromkeys((".tar.gz", ".tgz"), _GZIPPED_TAR),
    ".zip": ArchiveFormat(zip.list_zip, zip.read_zip),
}
ARCHIVE_FORMATS = tuple(entry for entry in FORMATS.values() if isinstance(entry, ArchiveFormat))
# A folder's shards are its files in the first group of formats, or else those in the second.
SHARD_GROUPS = (NPY_FORMAT, PARQUET_FORMAT), tuple(_OTHER_SHARD_FORMATS.values())

# Formats that are recognised but not read, and what to tell the user.
_UNSUPPORTED_FORMAT_ADVICE = {
    **dict.fromkeys(
        (".pkl", ".pickle", ".joblib", ".pt", ".pth"),
        "pickles are never loaded, as they can run code: save the array with numpy.save",
    ),
    **dict.fromkeys((".gz", ".bz2", ".xz", ".zst"), "decompress it first"),
    **dict.fromkeys((".xls", ".ods"), "save the sheet as .xlsx or as CSV"),
}

_RAW = "dng cr2 cr3 crw nef nrw arw sr2 srf orf rw2 raf srw pef x3f 3fr iiq rwl erf kdc mrw raw"
_CAMERA_RAW_SUFFIXES = [f".{extension}" for extension in _RAW.split()]
# These images are not decoded. They are listed as skipped, with these reasons.
UNSUPPORTED_IMAGE_REASONS = {
    **dict.fromkeys(_CAMERA_RAW_SUFFIXES, "camera raw files are not read: export it as JPEG"),
    **dict.fromkeys(
        (".jxl", ".jp2", ".j2k", ".jxr", ".psd", ".exr", ".tga", ".dcm"),
        "its format is not read: convert it to JPEG or PNG",
    ),
}
_IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".gif", ".bmp", ".tif", ".tiff", ".webp"}
    | {".pbm", ".pgm", ".ppm", ".pnm", ".avif", ".mpo", ".apng", ".dib", ".heic", ".heif", ".hif"}
    | UNSUPPORTED_IMAGE_REASONS.keys()
)
# The member of a WebDataset archive that has the class of the image of the same name.
CLASS_SUFFIX = ".cls"


def file_suffix(location: Location) -> str:
    """Return a file's suffix in lower case. That of `a.tar.gz` is `.tar.gz`."""
    path = PurePath(location)
    double = "".join(path.suffixes[-2:]).lower()
    return double if double in FORMATS else path.suffix.lower()


def without_suffix(name: str) -> str:
    """Return a file's name without its `file_suffix`."""
    return name[: len(name) - len(file_suffix(name))]


def candidate_file_names(file_format: FileFormat, stem: str) -> list[str]:
    """Return the names that a file of this format could have."""
    return [f"{stem}{suffix}" for suffix, entry in FORMATS.items() if entry is file_format]


def format_of(location: Location) -> FileFormat | None:
    """Return the format that a file's name stands for."""
    return FORMATS.get(file_suffix(location))


def is_image_name(location: Location) -> bool:
    """Return whether a name has the suffix of an image, even of one that cannot be decoded."""
    return PurePath(location).suffix.lower() in _IMAGE_SUFFIXES


def split_file_and_name(location: Location) -> tuple[str, str | None]:
    """Split FILE:NAME or FOLDER:NAME into the path and the column or array that it selects.

    The name is None if there is none. A path that exists with its colon is left whole.
    """
    text = os.fspath(location)
    if ":" not in text.rpartition("://")[2] or os.path.lexists(text):
        return text, None
    for colon in reversed([match.start() for match in re.finditer(":", text)]):
        file, name = text[:colon], text[colon + 1 :]
        file_format = format_of(file)
        # Only the name of a dataset in HDF5 has slashes.
        if name and file_format and (file_format is HDF5_FORMAT or "/" not in name):
            return file, name.removeprefix("/")
    folder, _, name = text.rpartition(":")
    is_split = name and "/" not in name and folder and list_folder(folder)
    return (folder, name) if is_split else (text, None)


def is_unsupported_format(location: Location) -> bool:
    """Return whether a file's format is recognised but not read, as a pickle's is."""
    return file_suffix(location) in _UNSUPPORTED_FORMAT_ADVICE


def unknown_format_error(location: Location) -> LcmdError:
    """Return the error for a file that is missing, or is of a kind that is not read."""
    folder, key = Folder.parent_and_key(location)
    if not Folder.at(location).is_file() and key not in folder.list_names():
        return LcmdError(f"{location}: no such file")
    default_advice = f"give {', '.join(FORMATS)}, zarr, or a folder of images or shards"
    advice = _UNSUPPORTED_FORMAT_ADVICE.get(file_suffix(location), default_advice)
    return LcmdError(f"{location}: not a kind of file that is read: {advice}")
