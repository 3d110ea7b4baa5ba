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
from lcmd_dask.errors import LcmdError, UnusableImageError
from lcmd_dask.filesystem import (
    AccessDeniedError,
    FileInfo,
    Folder,
    Location,
    MissingFileError,
    absolute_url,
    list_folder,
    thread_map,
)
from lcmd_dask.ids import IdList
from lcmd_dask.images import archives
from lcmd_dask.images import archives as packed
from lcmd_dask.images.archives import KnownImages, assign_member_ids
from lcmd_dask.io import formats
from lcmd_dask.io.arrow_types import ColumnKind, column_kind
from lcmd_dask.io.column_mapping import ColumnChooser
from lcmd_dask.io.files import EmptyInputError
from lcmd_dask.io.formats import (
    PARQUET_FORMAT,
    TableFormat,
    format_of,
    is_image_name,
    split_file_and_name,
)
from lcmd_dask.io.headings import PATH_HEADINGS, normalise_heading, quote_names
from lcmd_dask.io.objects import MAX_FILE_BYTES, is_location
from lcmd_dask.io.parquet import ParquetTable
from lcmd_dask.io.shards import ShardedTable, list_files_under, shard_files
from lcmd_dask.io.tables import InputTable
from lcmd_dask.io.zarr import is_zarr
from lcmd_dask.ranges import split_batches
from lcmd_dask.spill import TextSpool, sort_rows_on_disk

# Systems keep deleted files and previews in these.
_BINS = re.compile(
    r"#recycle|#snapshot|@eadir|@recycle|@recently-snapshot|\.?@__thumb|\$recycle\.bin|recycler"
    r"|__macosx|system volume information|.*\.lrdata|\.trash.*|\.thumbnails",
    re.I,
)
_ID_HEADINGS = ("id", "item", "imageid", "itemid", "name")
# What a column of paths may hold. A column of bytes has the images themselves.
_PATH_KINDS = ColumnKind.TEXT, ColumnKind.INTEGER, ColumnKind.OTHER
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
TRANSIENT_SKIP_REASONS = (_MISSING, _FORBIDDEN, _ARCHIVED)


@dataclass(frozen=True)
class ImageFiles:
    """Each file's id, its absolute path or URL, and its stamp.

    A stamp is the size, a colon, and the modification time in nanoseconds or the ETag.
    `folder` is the one that the ids are paths in, if there is one, and `table` has a row
    for each. `account` says where the ids come from. Reading is quickest in runs of `stride`.
    """

    origin: str
    ids: IdList
    paths: TextSpool
    stamps: TextSpool
    folder: str = ""
    summary: str = "ids are their paths"
    table: InputTable | None = None
    stride: int = 1

    @classmethod
    def from_rows(
        cls, origin: str, rows: Iterable[Sequence[str]], folder: str = ""
    ) -> "ImageFiles":
        columns = IdList((), origin), TextSpool((), origin), TextSpool((), origin)
        TextSpool.fill_columns(columns, rows)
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

    def readable_paths(self) -> Iterator[str]:
        """The paths of the files that are there to be read."""
        return (path for _, path, stamp in self.rows() if stamp not in _UNREADABLE)


def _located(path: str) -> tuple[Folder, str]:
    scheme, found, rest = path.partition("://")
    if not found or "/" in scheme:
        return Folder.parent_and_key(path)
    # The key stays out of the URL, where `#` and `%` would mean something else.
    bucket, _, key = rest.partition("/")
    return Folder(f"{scheme}://{bucket}"), key


@contextmanager
def _own_faults() -> Iterator[None]:
    """What is wrong with one file skips it. Wrong credentials, which fail them all, do not."""
    try:
        yield
    except MissingFileError:
        raise UnusableImageError(_MISSING) from None
    except AccessDeniedError as error:
        if str(error).endswith("(InvalidObjectState)"):
            raise UnusableImageError(_ARCHIVED) from None
        if isinstance(error.__cause__, PermissionError) or str(error).endswith("(AccessDenied)"):
            raise UnusableImageError(_FORBIDDEN) from None
        raise


def _can_be_read(path: str) -> bool:
    folder, key = _located(archives.containing_file(path))
    with suppress(UnusableImageError), _own_faults():
        folder.get_ranges(key, [0], 1)
        return True
    return False


def probe_readable(paths: np.ndarray) -> np.ndarray:
    """Whether each file's first byte is to be had."""
    return np.array(thread_map(_can_be_read, zip(paths)), bool)


def read_image_bytes(path: str, stamp: str | None = None) -> bytes:
    """A file's bytes. A fault of the disk or the service is an error, not a reason to skip."""
    if stamp in _UNREADABLE:
        raise UnusableImageError(stamp)
    if formats.file_suffix(path) in formats.UNSUPPORTED_IMAGE_REASONS:
        raise UnusableImageError(formats.UNSUPPORTED_IMAGE_REASONS[formats.file_suffix(path)])
    if stamp and int(stamp.partition(":")[0]) > MAX_FILE_BYTES:
        raise UnusableImageError(f"the file is larger than {MAX_FILE_BYTES >> 30} GiB")
    folder, key = _located(path)
    with _own_faults():
        member = archives.parse_packed_path(path)
        return archives.read_packed_image(member, stamp) if member else bytes(folder.get(key))


def strict_skip_error(path: str, reason: str) -> LcmdError:
    return LcmdError(f"{path}: {reason} (without `strict=True` it would be skipped)")


def _stamp_of(info: FileInfo) -> str:
    return f"{info.size}:{info.stamp}"


def _stamp(path: str) -> str:
    folder, key = _located(path)
    if folder.local_path:
        with folder.translate_errors("read", key):
            try:
                if not Path(path).is_file():
                    return _MISSING
            except PermissionError:
                return _FORBIDDEN
        if not os.access(path, os.R_OK):
            return _FORBIDDEN
    elif not s3.is_addressable_key(key):
        return _ODD_KEY
    try:
        return _stamp_of(folder.info(key))
    except MissingFileError:
        return _MISSING
    except AccessDeniedError:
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
    with Folder(root).translate_errors("list", within), os.scandir(here) as listing:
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
    for info in bucket.list_files(prefix):
        item = info.key.removeprefix(f"{prefix}/")
        if binned := _bin_of(item):
            yield binned, _BINNED
        elif is_image_name(item) and not re.search(r"/\.(?!\.?/)", f"/{item}"):
            yield item, _stamp_of(info) if s3.is_addressable_key(item) else _ODD_KEY


def _found(root: Folder) -> Iterator[tuple[str, str]]:
    return _walk(root.url, "", frozenset()) if root.local_path else _objects(root.url)


def _in_folder(location: Location) -> ImageFiles:
    root, bins = Folder.at(location), set()

    def named() -> Iterator[tuple[str, str]]:
        for item, stamp in _found(root):
            if stamp == _BINNED:
                bins.add(item)
                continue
            text = item.encode(errors="surrogateescape").decode(errors="backslashreplace")
            yield text, stamp if text == item else _MISNAMED

    rows = ((item, f"{root.url}/{item}", stamp) for item, stamp in sort_rows_on_disk(named(), 2))
    files = ImageFiles.from_rows(str(location), rows, root.url)
    passed = f"; passed over {len(bins):,} bins and thumbnail folders: {quote_names(sorted(bins))}"
    return replace(files, summary=files.summary + passed * bool(bins))


def _listed_path(location: Location, beside: str, path: str) -> str:
    relative = "://" not in path and not path.startswith(("/", "~/"))
    if relative and "\\" in path and _stamp(f"{beside}/{path}") == _MISSING:
        path = path.replace("\\", "/")  # As Windows writes it.
    try:
        return absolute_url(f"{beside}/{path.removeprefix('./')}" if relative else path)
    except LcmdError as error:
        raise LcmdError(f"{location}: {error}") from None


def _open_manifest(location: Location, id_column: str | None = None) -> InputTable:
    file_format = format_of(location)
    assert isinstance(file_format, TableFormat)
    return file_format.open(location, [*filter(None, [id_column])], True)


def _in_manifest(location: Location, id_column: str | None) -> ImageFiles:
    table, beside = _open_manifest(location, id_column), Folder.parent_and_key(location)[0].url
    path_position = _path_position(table)
    id_position = table.find(id_column) if id_column else table.find(*_ID_HEADINGS)
    assert path_position is not None
    if id_column and id_position is None:
        raise LcmdError(f"`id_column={id_column!r}`: {location} has no such column")

    def rows(listed: pa.Array, ids: pa.Array) -> Iterable[tuple[str, str, str]]:
        paths = [_listed_path(location, beside, path) for path in listed.to_pylist()]
        stamps = thread_map(_stamp, zip(paths), any("://" in path for path in paths))
        return zip(ids.to_pylist(), paths, stamps, strict=True)

    listed = table.id_batches(path_position, "path")
    ids = table.id_batches(path_position if id_position is None else id_position)
    files = ImageFiles.from_rows(str(location), chain.from_iterable(map(rows, listed, ids)))
    if not len(files):
        raise EmptyInputError(f"{location}: has no rows")
    account = "ids are their paths" if id_position is None else "ids from its id column"
    return replace(files, summary=account, table=table)


def _is_folder(location: Location) -> bool:
    folder = Folder.at(location)
    return folder.is_local_folder() if folder.local_path else bool(list_folder(location))


def has_manifest_format(location: Location) -> bool:
    """Whether a file is of a format that a manifest may have."""
    file_format = format_of(location)
    return isinstance(file_format, TableFormat) and not file_format.plain_text


def _path_position(table: InputTable) -> int | None:
    positions = (table.find(heading) for heading in PATH_HEADINGS)
    return next(
        (n for n in positions if n is not None and column_kind(table.types[n]) in _PATH_KINDS), None
    )


def is_manifest(location: Location) -> bool:
    """Whether a table lists files: it has a path column, and nothing that looks like vectors."""
    if not has_manifest_format(location):
        return False
    table = _open_manifest(location)
    return _path_position(table) is not None and not ColumnChooser(table).holds_vectors()


def _is_member(name: str) -> bool:
    return is_image_name(name) and not (re.search(r"(^|/)\.(?!\.?/)", name) or _bin_of(name))


def list_image_containers(location: Location) -> list[str]:
    """List the archives or Parquet files that hold an input's images, if they lie in such."""
    file, name = split_file_and_name(location)
    if _is_folder(file):
        archives, shards = list_files_under(file, formats.ARCHIVE_FORMATS), shard_files(file)
    else:
        archives, shards = (
            ([file], []) if format_of(file) in formats.ARCHIVE_FORMATS else ([], [file])
        )
    if any(format_of(shard) is not PARQUET_FORMAT for shard in shards):
        return []
    # img2dataset puts a table beside each archive.
    if set(map(formats.without_suffix, shards)) <= set(map(formats.without_suffix, archives)):
        return archives
    table = ParquetTable(shards[0])
    if not name and ColumnChooser(table).holds_vectors(series_only=True):
        return []
    return [] if packed.find_image_column(table, name) is None else shards


def _in_archives(origin: str, files: list[str], known: KnownImages) -> ImageFiles:
    longest = 1

    def listings() -> Iterator[list[tuple[str, str]]]:
        nonlocal longest
        for batch in split_batches(files, _ARCHIVES_AT_ONCE):
            earlier = (
                [] if known.relist else known.files_in_archive(absolute_url(file)) for file in batch
            )
            calls = [
                (file, _is_member, [f[1:] for f in own])
                for file, own in zip(batch, earlier, strict=True)
            ]
            for file, listing in zip(
                batch, thread_map(archives.list_archive_images, calls, "://" in origin), strict=True
            ):
                if archives.archive_format(file).sequential:
                    longest = max(longest, len(listing))
                yield listing

    columns = assign_member_ids(origin, files, listings(), known)
    return ImageFiles(
        origin, *columns, summary="ids are their names in the archives", stride=longest
    )


def _in_parquet(
    location: Location, files: list[str], id_column: str | None, known: KnownImages
) -> ImageFiles:
    origin, name = split_file_and_name(location)
    tables = [ParquetTable(file) for file in files]

    def image_column(table: ParquetTable) -> int:
        position = archives.find_image_column(table, name)
        if position is None:
            raise LcmdError(f"{table.origin}: has no images, and other files in its folder have")
        return position

    def listing(table: ParquetTable) -> list[tuple[str, str]]:
        position = image_column(table)
        return archives.list_parquet_images(
            table, position, archives.read_parquet_image_names(table, position, id_column)[0]
        )

    first, position = tables[0], image_column(tables[0])
    key = archives.read_parquet_image_names(first, position, id_column)[1]
    if id_column and normalise_heading(key or "") != normalise_heading(id_column):
        raise LcmdError(f"`id_column={id_column!r}`: {origin} has no such column")
    columns = assign_member_ids(
        origin, files, map(listing, tables), known, names_are_ids=key in first.names
    )
    left_out = [each for each in first.names if each not in (first.names[position], key)]
    account = [
        f"ids from {key!r}" if key else "ids are file/row",
        f"pixels from {first.names[position]!r}",
    ]
    if left_out:
        account.append(f"left out {quote_names(left_out)}")
    height = max(int(np.diff(table.group_starts).max(initial=1)) for table in tables)
    table = ShardedTable.from_parquet(origin, files)
    return ImageFiles(origin, *columns, summary="; ".join(account), table=table, stride=height)


def has_loose_images(location: Location) -> bool:
    """Whether a location is a folder with image files in it, at any depth."""
    return _is_folder(location) and any(
        is_image_name(item) for item, _ in _found(Folder.at(location))
    )


def is_image_input(value: Any) -> bool:
    """Whether an input is a folder of images, a manifest, files that hold some, or one image."""
    if not is_location(value):
        return False
    file, name = split_file_and_name(value)
    if is_zarr(file):
        return False
    if not _is_folder(file):
        return (
            is_image_name(value)
            or (not name and is_manifest(file))
            or bool(list_image_containers(value))
        )
    if not name and (has_loose_images(file) or not shard_files(file)):
        return True
    return bool(list_image_containers(value))


def open_images(
    location: Location, id_column: str | None = None, known: KnownImages | None = None
) -> ImageFiles:
    """List an input for which `is_image_input` holds. A folder's files come in order of their ids."""
    known = known or KnownImages()
    loose = _in_folder(location) if _is_folder(location) else None
    files = [] if loose else list_image_containers(location)
    if files and format_of(files[0]) is PARQUET_FORMAT:
        return _in_parquet(location, files, id_column, known)
    if not files and loose is None and not is_image_name(location):
        if not is_manifest(location):
            raise LcmdError(f"{location}: is not an image, a folder of them or a manifest")
        return _in_manifest(location, id_column)
    if id_column:
        raise LcmdError(f"`id_column={id_column!r}`: {location} has no columns")
    if files:
        return _in_archives(split_file_and_name(location)[0], files, known)
    if loose is not None:
        return loose
    path = absolute_url(location)
    stamp = _stamp(path)
    if stamp == _MISSING:
        raise LcmdError(f"{location}: {_MISSING}")
    return ImageFiles.from_rows(str(location), [(PurePath(path).name, path, stamp)])
