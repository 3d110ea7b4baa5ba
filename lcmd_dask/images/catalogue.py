"""Image files in a folder or a manifest, with stamps that show when they change."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pyarrow as pa

from lcmd_dask import s3
from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import (
    FileInfo,
    Folder,
    Location,
    MissingError,
    RefusedError,
    absolute,
    names_in,
)
from lcmd_dask.ids import IdList
from lcmd_dask.images import packed
from lcmd_dask.images.member_ids import KnownImages, name_members
from lcmd_dask.io import formats
from lcmd_dask.io.arrow_types import Kind, kind_of
from lcmd_dask.io.column_mapping import ColumnChooser
from lcmd_dask.io.files import EmptyError
from lcmd_dask.io.formats import PARQUET, TableFormat, format_of, is_image_name, split_name
from lcmd_dask.io.headings import PATH_HEADINGS, normalise, quoted
from lcmd_dask.io.objects import MAX_FILE_BYTES, is_location
from lcmd_dask.io.parquet import ParquetTable
from lcmd_dask.io.shards import ShardedTable, files_under, shard_files
from lcmd_dask.io.tables import Table
from lcmd_dask.io.zarr import is_zarr
from lcmd_dask.measures.describer import UnusableImage
from lcmd_dask.spans import parts
from lcmd_dask.texts import Texts, sorted_rows
from lcmd_dask.threads import at_once

# Systems keep deleted files and previews in these.
_BINS = re.compile(
    r"#recycle|#snapshot|@eadir|@recycle|@recently-snapshot|\.?@__thumb|\$recycle\.bin|recycler"
    r"|__macosx|system volume information|.*\.lrdata|\.trash.*|\.thumbnails",
    re.I,
)
_ID_HEADINGS = ("id", "item", "imageid", "itemid", "name")
# What a column of paths may hold. A column of bytes has the images themselves.
_PATH_KINDS = Kind.TEXT, Kind.INTEGER, Kind.OTHER
_ARCHIVES_AT_ONCE = 32

# What stands in for the stamp of a file that cannot be read, and is the reason for skipping it.
_MISSING = "no such file"
_FORBIDDEN = "permission denied"
_BINNED = "in a bin"
_MISNAMED = "the name is not UTF-8"
_ODD_KEY = "the key has an empty part (//), a . or .. part, or a control character"
_UNREADABLE = (_MISSING, _FORBIDDEN, _MISNAMED, _ODD_KEY)
_ARCHIVED = "the object is archived"
# Reasons that a file's stamp does not show, and that can end while it stays the same.
PASSING_REASONS = (_MISSING, _FORBIDDEN, _ARCHIVED)


@dataclass(frozen=True)
class ImageFiles:
    """Each file's id, its absolute path or URL, and its stamp.

    A stamp is the size, a colon, and the modification time in nanoseconds or the ETag.
    `folder` is the one that the ids are paths in, if there is one, and `table` has a row
    for each. `account` says where the ids come from. Reading is quickest in runs of `stride`.
    """

    origin: str
    ids: IdList
    paths: Texts
    stamps: Texts
    folder: str = ""
    account: str = "ids are their paths"
    table: Table | None = None
    stride: int = 1

    @classmethod
    def of(cls, origin: str, rows: Iterable[Sequence[str]], folder: str = "") -> "ImageFiles":
        columns = IdList((), origin), Texts((), origin), Texts((), origin)
        Texts.fill(columns, rows)
        return cls(origin, *columns, folder)

    def __len__(self) -> int:
        return len(self.ids)

    def rows(self) -> Iterator[tuple[str, str, str]]:
        return zip(self.ids, self.paths, self.stamps, strict=True)

    def __getitem__(self, chosen: np.ndarray) -> "ImageFiles":
        """Those that are marked, or at the places. Place −1 gives empty texts."""
        return replace(
            self, ids=self.ids[chosen], paths=self.paths[chosen], stamps=self.stamps[chosen]
        )

    def readable(self) -> Iterator[str]:
        """The paths of the files that are there to be read."""
        return (path for _, path, stamp in self.rows() if stamp not in _UNREADABLE)


def _located(path: str) -> tuple[Folder, str]:
    scheme, found, rest = path.partition("://")
    if not found or "/" in scheme:
        return Folder.holding(path)
    # The key stays out of the URL, where `#` and `%` would mean something else.
    bucket, _, key = rest.partition("/")
    return Folder(f"{scheme}://{bucket}"), key


@contextmanager
def _own_faults() -> Iterator[None]:
    """What is wrong with one file skips it. Wrong credentials, which fail them all, do not."""
    try:
        yield
    except MissingError:
        raise UnusableImage(_MISSING) from None
    except RefusedError as error:
        if str(error).endswith("(InvalidObjectState)"):
            raise UnusableImage(_ARCHIVED) from None
        if isinstance(error.__cause__, PermissionError) or str(error).endswith("(AccessDenied)"):
            raise UnusableImage(_FORBIDDEN) from None
        raise


def _can_be_read(path: str) -> bool:
    folder, key = _located(packed.file_of(path))
    with suppress(UnusableImage), _own_faults():
        folder.get_ranges(key, [0], 1)
        return True
    return False


def can_be_read(paths: np.ndarray) -> np.ndarray:
    """Whether each file's first byte is to be had."""
    return np.array(at_once(_can_be_read, zip(paths)), bool)


def read_image(path: str, stamp: str | None = None) -> bytes:
    """A file's bytes. A fault of the disk or the service is an error, not a reason to skip."""
    if stamp in _UNREADABLE:
        raise UnusableImage(stamp)
    if formats.suffix(path) in formats.UNREAD_IMAGES:
        raise UnusableImage(formats.UNREAD_IMAGES[formats.suffix(path)])
    if stamp and int(stamp.partition(":")[0]) > MAX_FILE_BYTES:
        raise UnusableImage(f"the file is larger than {MAX_FILE_BYTES >> 30} GiB")
    folder, key = _located(path)
    with _own_faults():
        member = packed.split_path(path)
        return packed.read_packed(member, stamp) if member else bytes(folder.get(key))


def refuse_skipped(path: str, reason: str) -> LcmdError:
    return LcmdError(f"{path}: {reason} (without --strict it would be skipped)")


def _stamp_of(info: FileInfo) -> str:
    return f"{info.size}:{info.stamp}"


def _stamp(path: str) -> str:
    folder, key = _located(path)
    if folder.local:
        with folder.explaining("read", key):
            try:
                if not Path(path).is_file():
                    return _MISSING
            except PermissionError:
                return _FORBIDDEN
        if not os.access(path, os.R_OK):
            return _FORBIDDEN
    elif not s3.is_addressable(key):
        return _ODD_KEY
    try:
        return _stamp_of(folder.info(key))
    except MissingError:
        return _MISSING
    except RefusedError:
        # The answer to a look has no words. That to a read tells this file from the credentials.
        if _can_be_read(path):
            raise
        return _FORBIDDEN


def _walk(root: str, within: str, ancestors: frozenset[Path]) -> Iterator[tuple[str, str]]:
    """Ids and stamps. Links are followed, unless they lead back to a folder on the way here."""
    here = Path(root, within)
    if (real := here.resolve()) in ancestors:
        return
    if within and not os.access(here, os.R_OK | os.X_OK):
        yield within, _FORBIDDEN
        return
    with Folder(root).explaining("list", within), os.scandir(here) as listing:
        names = [e.name for e in listing if _BINS.fullmatch(e.name) or not e.name.startswith(".")]
    for name in names:
        # Unlike `Path`'s, this is false for a link that leads nowhere, whatever the cause.
        if os.path.isdir(f"{here}/{name}"):  # noqa: PTH112
            if _BINS.fullmatch(name):
                yield f"{within}{name}/", _BINNED
            else:
                yield from _walk(root, f"{within}{name}/", ancestors | {real})
        elif is_image_name(name):
            yield within + name, _stamp(f"{here}/{name}")


def _bin_of(item: str) -> str | None:
    folders = item.split("/")[:-1]
    ends = (n + 1 for n, name in enumerate(folders) if _BINS.fullmatch(name))
    return next(("/".join(folders[:end]) + "/" for end in ends), None)


def _objects(root: str) -> Iterator[tuple[str, str]]:
    bucket, prefix = _located(root)
    for info in bucket.files(prefix):
        item = info.key.removeprefix(f"{prefix}/")
        if binned := _bin_of(item):
            yield binned, _BINNED
        elif is_image_name(item) and not re.search(r"/\.(?!\.?/)", f"/{item}"):
            yield item, _stamp_of(info) if s3.is_addressable(item) else _ODD_KEY


def _found(root: Folder) -> Iterator[tuple[str, str]]:
    return _walk(root.url, "", frozenset()) if root.local else _objects(root.url)


def _in_folder(location: Location) -> ImageFiles:
    root, bins = Folder.at(location), set()

    def named() -> Iterator[tuple[str, str]]:
        for item, stamp in _found(root):
            if stamp == _BINNED:
                bins.add(item)
                continue
            text = item.encode(errors="surrogateescape").decode(errors="backslashreplace")
            yield text, stamp if text == item else _MISNAMED

    rows = ((item, f"{root.url}/{item}", stamp) for item, stamp in sorted_rows(named(), 2))
    files = ImageFiles.of(str(location), rows, root.url)
    passed = f"; passed over {len(bins):,} bins and thumbnail folders: {quoted(sorted(bins))}"
    return replace(files, account=files.account + passed * bool(bins))


def _listed_path(location: Location, beside: str, path: str) -> str:
    relative = "://" not in path and not path.startswith(("/", "~/"))
    if relative and "\\" in path and _stamp(f"{beside}/{path}") == _MISSING:
        path = path.replace("\\", "/")  # As Windows writes it.
    try:
        return absolute(f"{beside}/{path.removeprefix('./')}" if relative else path)
    except LcmdError as error:
        raise LcmdError(f"{location}: {error}") from None


def _open_manifest(location: Location, id_column: str | None = None) -> Table:
    file_format = format_of(location)
    assert isinstance(file_format, TableFormat)
    return file_format.open(location, [*filter(None, [id_column])], True)


def _in_manifest(location: Location, id_column: str | None) -> ImageFiles:
    table, beside = _open_manifest(location, id_column), Folder.holding(location)[0].url
    path_position = _path_position(table)
    id_position = table.find(id_column) if id_column else table.find(*_ID_HEADINGS)
    assert path_position is not None
    if id_column and id_position is None:
        raise LcmdError(f"--id-column {id_column}: {location} has no such column")

    def rows(listed: pa.Array, ids: pa.Array) -> Iterable[tuple[str, str, str]]:
        paths = [_listed_path(location, beside, path) for path in listed.to_pylist()]
        stamps = at_once(_stamp, zip(paths), any("://" in path for path in paths))
        return zip(ids.to_pylist(), paths, stamps, strict=True)

    listed = table.id_batches(path_position, "path")
    ids = table.id_batches(path_position if id_position is None else id_position)
    files = ImageFiles.of(str(location), chain.from_iterable(map(rows, listed, ids)))
    if not len(files):
        raise EmptyError(f"{location}: has no rows")
    account = "ids are their paths" if id_position is None else "ids from its id column"
    return replace(files, account=account, table=table)


def _is_folder(location: Location) -> bool:
    folder = Folder.at(location)
    return folder.is_local_folder() if folder.local else bool(names_in(location))


def is_table(location: Location) -> bool:
    """Whether a file is of a format that a manifest may have."""
    file_format = format_of(location)
    return isinstance(file_format, TableFormat) and not file_format.plain_text


def _path_position(table: Table) -> int | None:
    positions = (table.find(heading) for heading in PATH_HEADINGS)
    return next(
        (n for n in positions if n is not None and kind_of(table.types[n]) in _PATH_KINDS), None
    )


def is_manifest(location: Location) -> bool:
    """Whether a table lists files: it has a path column, and nothing that looks like vectors."""
    if not is_table(location):
        return False
    table = _open_manifest(location)
    return _path_position(table) is not None and not ColumnChooser(table).holds_vectors()


def _is_member(name: str) -> bool:
    return is_image_name(name) and not (re.search(r"(^|/)\.(?!\.?/)", name) or _bin_of(name))


def containers(location: Location) -> list[str]:
    """List the archives or Parquet files that hold an input's images, if they lie in such."""
    file, name = split_name(location)
    if _is_folder(file):
        archives, shards = files_under(file, formats.ARCHIVES), shard_files(file)
    else:
        archives, shards = ([file], []) if format_of(file) in formats.ARCHIVES else ([], [file])
    if any(format_of(shard) is not PARQUET for shard in shards):
        return []
    # img2dataset puts a table beside each archive.
    if set(map(formats.without_suffix, shards)) <= set(map(formats.without_suffix, archives)):
        return archives
    table = ParquetTable(shards[0])
    if not name and ColumnChooser(table).holds_vectors(series_only=True):
        return []
    return [] if packed.image_column(table, name) is None else shards


def _in_archives(origin: str, files: list[str], known: KnownImages) -> ImageFiles:
    longest = 1

    def listings() -> Iterator[list[tuple[str, str]]]:
        nonlocal longest
        for batch in parts(files, _ARCHIVES_AT_ONCE):
            earlier = ([] if known.relist else known.in_archive(absolute(file)) for file in batch)
            calls = [
                (file, _is_member, [f[1:] for f in own])
                for file, own in zip(batch, earlier, strict=True)
            ]
            for file, listing in zip(
                batch, at_once(packed.list_archive, calls, "://" in origin), strict=True
            ):
                if packed.archive_format(file).sequential:
                    longest = max(longest, len(listing))
                yield listing

    columns = name_members(origin, files, listings(), known)
    return ImageFiles(
        origin, *columns, account="ids are their names in the archives", stride=longest
    )


def _in_parquet(
    location: Location, files: list[str], id_column: str | None, known: KnownImages
) -> ImageFiles:
    origin, name = split_name(location)
    tables = [ParquetTable(file) for file in files]

    def image_column(table: ParquetTable) -> int:
        position = packed.image_column(table, name)
        if position is None:
            raise LcmdError(f"{table.origin}: has no images, and other files in its folder have")
        return position

    def listing(table: ParquetTable) -> list[tuple[str, str]]:
        position = image_column(table)
        return packed.list_parquet(
            table, position, packed.image_names(table, position, id_column)[0]
        )

    first, position = tables[0], image_column(tables[0])
    key = packed.image_names(first, position, id_column)[1]
    if id_column and normalise(key or "") != normalise(id_column):
        raise LcmdError(f"--id-column {id_column}: {origin} has no such column")
    columns = name_members(origin, files, map(listing, tables), known, are_keys=key in first.names)
    left_out = [each for each in first.names if each not in (first.names[position], key)]
    account = [
        f"ids from {key!r}" if key else "ids are file/row",
        f"pixels from {first.names[position]!r}",
    ]
    if left_out:
        account.append(f"left out {quoted(left_out)}")
    height = max(int(np.diff(table.group_starts).max(initial=1)) for table in tables)
    table = ShardedTable.of_parquet(origin, files)
    return ImageFiles(origin, *columns, account="; ".join(account), table=table, stride=height)


def has_loose_images(location: Location) -> bool:
    """Whether a location is a folder with image files in it, at any depth."""
    return _is_folder(location) and any(
        is_image_name(item) for item, _ in _found(Folder.at(location))
    )


def is_images(value: Any) -> bool:
    """Whether an input is a folder of images, a manifest, files that hold some, or one image."""
    if not is_location(value):
        return False
    file, name = split_name(value)
    if is_zarr(file):
        return False
    if not _is_folder(file):
        return is_image_name(value) or (not name and is_manifest(file)) or bool(containers(value))
    if not name and (has_loose_images(file) or not shard_files(file)):
        return True
    return bool(containers(value))


def open_images(
    location: Location, id_column: str | None = None, known: KnownImages | None = None
) -> ImageFiles:
    """List an input for which `is_images` holds. A folder's files come in order of their ids."""
    known = known or KnownImages()
    loose = _in_folder(location) if _is_folder(location) else None
    files = [] if loose else containers(location)
    if files and format_of(files[0]) is PARQUET:
        return _in_parquet(location, files, id_column, known)
    if not files and loose is None and not is_image_name(location):
        if not is_manifest(location):
            raise LcmdError(f"{location}: is not an image, a folder of them or a manifest")
        return _in_manifest(location, id_column)
    if id_column:
        raise LcmdError(f"--id-column {id_column}: {location} has no columns")
    if files:
        return _in_archives(split_name(location)[0], files, known)
    if loose is not None:
        return loose
    path = absolute(location)
    stamp = _stamp(path)
    if stamp == _MISSING:
        raise LcmdError(f"{location}: {_MISSING}")
    return ImageFiles.of(str(location), [(PurePath(path).name, path, stamp)])
