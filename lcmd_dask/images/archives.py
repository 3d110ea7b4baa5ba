"""List, read and name the images inside tar, zip and Parquet files, without unpacking them.

Such a *packed* image is a *member* of its file, and has the path FILE#ADDRESS/NAME. The address is
a few numbers that locate its bytes, so that reading one image needs no listing. A member also has
a *stamp*, a string that changes when its content may have changed (see catalogue.py).

The second half of the module assigns ids, and treats a Parquet file as one more kind of archive. A
member that is already in the store keeps its id, whichever archives are added or removed. A new
member takes its own name if that is free, and otherwise ARCHIVE/NAME, such as `00001.tar/7.jpg`.
"""

import itertools
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lcmd_dask.errors import LcmdError, UnusableImageError
from lcmd_dask.filesystem import Folder, MissingFileError, absolute_url
from lcmd_dask.ids import IdList
from lcmd_dask.io.arrow_types import ColumnKind, column_kind, to_plain_array
from lcmd_dask.io.column_mapping import ColumnChooser, ReadOptions
from lcmd_dask.io.files import DamagedFileError
from lcmd_dask.io.formats import ARCHIVE_FORMATS, FORMATS, PARQUET_FORMAT, ArchiveFormat, format_of
from lcmd_dask.io.headings import is_key_heading, normalise_heading, quote_names
from lcmd_dask.io.parquet import (
    ParquetTable,
    group_starts,
    open_parquet_file,
    parquet_errors,
    parquet_file,
)
from lcmd_dask.io.zip import utf8_name
from lcmd_dask.spill import TextSpool, sort_rows_on_disk

_CONTAINER_SUFFIXES = "|".join(
    re.escape(suffix)
    for suffix, file_format in FORMATS.items()
    if file_format in (PARQUET_FORMAT, *ARCHIVE_FORMATS)
)
# FILE#ADDRESS/NAME
_PACKED_PATH = re.compile(rf"(.*(?:{_CONTAINER_SUFFIXES}))#([\d,]*)/(.*)", re.I | re.S)
# A Parquet column of bytes is taken for images if it has one of these headings.
_IMAGE_HEADINGS = ("image", "img", "photo", "picture", "jpg", "jpeg", "png", "webp", "imagebytes")
# Only this many Parquet rows are decoded at a time, because each holds a whole image file.
_ROWS_PER_BATCH = 16


# --- Paths


class PackedPath(NamedTuple):
    """The parts of a packed image's path. The address is empty if the member cannot be read."""

    file: str
    address: str
    name: str


def parse_packed_path(path: str) -> PackedPath | None:
    """Return the parts of a packed image's path, or None for the path of a plain file."""
    match = _PACKED_PATH.fullmatch(path)
    return PackedPath(*match.groups()) if match else None


def _path_parts(path: str) -> PackedPath:
    """Return the parts of any image's path. A plain file has an empty address and name."""
    return parse_packed_path(path) or PackedPath(path, "", "")


def containing_file(path: str) -> str:
    """Return the file that holds a packed image, or the path itself for a plain file."""
    return _path_parts(path).file


def archive_format(file: str) -> ArchiveFormat:
    """Return the format of a file that is known to be an archive."""
    file_format = format_of(file)
    assert isinstance(file_format, ArchiveFormat)
    return file_format


# --- Listing


def _file_version(url: str) -> str:
    """Return a string made of a file's size and its modification time or ETag."""
    folder, key = Folder.parent_and_key(url)
    info = folder.info(key)
    return f"{info.size}-{info.stamp}"


def list_archive_images(
    file: str, is_image: Callable[[str], bool], stored_listing: list[tuple[str, str]]
) -> list[tuple[str, str]]:
    """Return the path and the stamp of each image in a tar or zip file.

    A stamp is SIZE:CHECKSUM, or SIZE:VERSION:COUNT if the format keeps no checksums, where VERSION
    is the archive's `_file_version` and COUNT its number of images. `stored_listing` is the store's
    earlier result. If its stamps all have the current VERSION and its own length as COUNT, it is
    returned without reading the archive.
    """
    url = absolute_url(file)
    file_format = archive_format(file)
    archive_version = _file_version(url)
    current_suffix = f":{archive_version}:{len(stored_listing)}"
    if stored_listing and all(stamp.endswith(current_suffix) for _, stamp in stored_listing):
        return sorted(stored_listing) if file_format.sequential else stored_listing
    members = file_format.list(file, is_image)
    # Images are read in the order of their paths, so pad with zeros to make the offsets of a
    # sequential archive sort as text.
    digits = 14 if file_format.sequential else 1
    listing = []
    for member in members:
        address = ",".join(f"{number:0{digits}d}" for number in member.address)
        version = (
            f"{archive_version}:{len(members)}" if member.checksum is None else member.checksum
        )
        listing.append((f"{url}#{address}/{member.name}", f"{member.size}:{version}"))
    return listing


def find_image_column(table: ParquetTable, name: str | None = None) -> int | None:
    """Return the position of the column of images, or None. With `name`, try only that column.

    The column holds either bytes, or Hugging Face's struct of `bytes` and `path`.
    """

    def holds_images(position: int) -> bool:
        dtype = table.types[position]
        if pa.types.is_struct(dtype):
            return "bytes" in dtype.names
        is_named = bool(name) or normalise_heading(table.names[position]) in _IMAGE_HEADINGS
        return is_named and column_kind(dtype) is ColumnKind.BYTES

    candidates = [table.find(name)] if name else list(range(len(table.names)))
    positions = [n for n in candidates if n is not None and holds_images(n)]
    if len(positions) > 1:
        file = table.origin
        names = [table.names[position] for position in positions]
        raise LcmdError(
            f"{file}: has images in {quote_names(names)}: pick one, as {file}:{names[0]}"
        )
    return positions[0] if positions else None


def read_parquet_image_names(
    table: ParquetTable, position: int, id_column: str | None
) -> tuple[list[str], str | None]:
    """Return a name for each image in the column at `position`, and the source of the names.

    The source is the table's id column, or else the images' `path` field if that is complete and
    unique. Failing both, the names are FILE/ROW and the source is None.
    """
    chooser = ColumnChooser(table, ReadOptions(id_column))
    image_columns = [column for column in chooser.columns if column.position == position]
    key = chooser.choose_id_column(image_columns)
    # Accept the column only if the user or its heading says so, as it may otherwise be a caption.
    if key and (id_column or key.is_metadata or is_key_heading(key.heading)):
        return table.ids(key.position).to_pylist(), key.name
    dtype = table.types[position]
    if pa.types.is_struct(dtype) and "path" in dtype.names:
        path_field = f"{table.fields[position]}.path"
        with parquet_file(table.origin) as file:
            paths = to_plain_array(file.read([path_field])[0]).field("path")
        if not paths.null_count and len(paths.unique()) == len(table):
            return paths.to_pylist(), path_field
    return [f"{PurePath(table.origin).name}/{row}" for row in range(len(table))], None


def list_parquet_images(
    table: ParquetTable, position: int, names: list[str]
) -> list[tuple[str, str]]:
    """Return the path and the stamp of each image in the column at `position`."""
    url = absolute_url(table.origin)
    # The size of an image is unknown until it is read, so the stamp gives it as 0.
    stamp = f"0:{_file_version(url)}"
    return [(f"{url}#{position},{row:010d}/{name}", stamp) for row, name in enumerate(names)]


# --- Reading


class _ParquetCursor(threading.local):
    """A thread's reading position in a Parquet column.

    A row group can only be decoded from its start. Keeping the position lets consecutive reads
    decode each group once.
    """

    # The file, its stamp and the column that are open, or () if there are none.
    _source: tuple[Any, ...] = ()
    # The rows of the batch that was decoded last.
    _batch_rows = range(0)

    def read(self, file: str, stamp: str, column: int, row: int) -> Any:
        """Return the value of one cell."""
        source = (file, stamp, column)
        can_continue = self._source == source and self._batch_rows.start <= row < self._group_end
        # If this read fails, the next one must start afresh.
        self._source = ()
        with parquet_errors(file):
            if not can_continue:
                self._open_row_group(file, column, row)
            while row not in self._batch_rows:
                self._batch = next(self._batches).column(0)
                start = self._batch_rows.stop
                self._batch_rows = range(start, start + len(self._batch))
        self._source = source
        return self._batch[row - self._batch_rows.start].as_py()

    def _open_row_group(self, file: str, column: int, row: int) -> None:
        """Move to the start of the row group that contains `row`."""
        parquet = open_parquet_file(file)
        starts = group_starts(parquet)
        if row >= starts[-1] or column >= len(parquet.schema_arrow):
            raise MissingFileError(f"{file}: has changed")
        group = int(np.searchsorted(starts, row, "right")) - 1
        name = parquet.schema_arrow[column].name
        self._batches: Iterator[pa.RecordBatch] = parquet.iter_batches(
            _ROWS_PER_BATCH, row_groups=[group], columns=[name], use_threads=False
        )
        self._batch_rows = range(starts[group], starts[group])
        self._group_end: int = starts[group + 1]


_parquet_cursor = _ParquetCursor()


def read_packed_image(path: PackedPath, stamp: str | None) -> bytes:
    """Return the bytes of a packed image, or raise `UnusableImageError`."""
    if not path.address:
        raise UnusableImageError("it is a link to a file that its archive lacks, or a special file")
    address = tuple(map(int, path.address.split(",")))
    if format_of(path.file) is PARQUET_FORMAT:
        cell = _parquet_cursor.read(path.file, stamp or _file_version(path.file), *address)
        data = cell.get("bytes") if isinstance(cell, dict) else cell
        if not data:
            raise UnusableImageError("the row has no image")
        return data
    try:
        return archive_format(path.file).read(path.file, address)
    except DamagedFileError as error:
        raise UnusableImageError(
            f"its archive is damaged or has changed ({error.__cause__})"
        ) from None


# --- Stable ids


class ImageFile(NamedTuple):
    """What a store records about one image."""

    id: str
    path: str
    stamp: str


class _ArchiveIndex(NamedTuple):
    """Columns of ids, paths and stamps, sorted by archive, with each archive's range of rows."""

    rows_by_url: dict[str, range]
    columns: list[TextSpool]


class KnownImages:
    """The images that a store already has. They are read lazily, only if an input has archives.

    Parameters
    ----------
    read
        A function that yields the id, the path and the stamp of each image. By default there are
        no images.
    adding
        Whether the input adds to the store's images instead of replacing them. New members must
        then avoid the ids of all known images.
    relist
        Whether to list an archive again even if it has not changed.
    """

    def __init__(
        self,
        read: Callable[[], Iterable[tuple[str, str, str]]] = tuple,
        adding: bool = False,
        relist: bool = False,
    ) -> None:
        self._read = read
        self.is_addition = adding
        self.relist = relist
        self._reserved_ids: list[IdList] = []

    @cached_property
    def _index(self) -> _ArchiveIndex:
        def sortable_rows() -> Iterator[tuple[str, ...]]:
            for item, path, stamp in self._read():
                packed = parse_packed_path(path)
                if packed:
                    yield packed.file, packed.name, item, path, stamp

        columns = [TextSpool() for _ in range(5)]
        TextSpool.fill_columns(columns, sort_rows_on_disk(sortable_rows(), len(columns)))
        urls, _, ids, paths, stamps = columns
        rows_by_url = {}
        start = 0
        for url, count in Counter(urls).items():
            rows_by_url[url] = range(start, start + count)
            start += count
        return _ArchiveIndex(rows_by_url, [ids, paths, stamps])

    def files_in_archive(self, url: str) -> list[ImageFile]:
        """Return the known images that came from one archive, sorted by name."""
        rows = np.array(self._index.rows_by_url.get(url, ()), int)
        return list(map(ImageFile, *(column.take(rows) for column in self._index.columns)))

    def stored_archive_urls(self, origin: str, files: Sequence[str]) -> list[str]:
        """Return the URL that the store has for each archive of the input at `origin`.

        That is the archive's own URL, unless its folder has moved. An unknown archive counts as
        moved if exactly one archive that is no longer in the input had the same relative path.
        """
        urls = [absolute_url(file) for file in files]
        known_urls = self._index.rows_by_url.keys()
        vanished_by_name = defaultdict(list)
        if not self.is_addition:
            for url in known_urls - set(urls):
                vanished_by_name[PurePath(url).name].append(url)

        def stored_url(file: str, url: str) -> str:
            tail = f"/{_relative_path(origin, file)}"
            matches = [old for old in vanished_by_name[PurePath(url).name] if old.endswith(tail)]
            return matches[0] if url not in known_urls and len(matches) == 1 else url

        return list(map(stored_url, files, urls))

    def reserve_ids(self, ids: IdList) -> None:
        """Stop new members from taking these ids, which another input of the same update uses."""
        self._reserved_ids.append(ids)

    def taken_names(self) -> Iterator[str]:
        """Yield the ids and the member names that a new member may not use as its id."""
        if self.is_addition:
            for item, path, _ in self._read():
                yield from {item, _path_parts(path).name or item}
        yield from chain.from_iterable(self._reserved_ids)


def assign_member_ids(
    origin: str,
    files: Sequence[str],
    listings: Iterable[list[tuple[str, str]]],
    known: KnownImages,
    names_are_ids: bool = False,
) -> tuple[IdList, TextSpool, TextSpool]:
    """Return the ids, paths and stamps of all the members of some archives.

    Parameters
    ----------
    origin
        The location of the input: the only archive, or the folder that holds them.
    files, listings
        The archives, and for each one the paths and stamps of its members.
    known
        The store's images, which keep their ids.
    names_are_ids
        Whether the members' names come from the user's id column. If so, an added member whose
        name is already an id in the store replaces that item.
    """
    member_counts: list[int] = []

    def member_rows() -> Iterator[tuple[str, str, str, str]]:
        for url, listing in zip(known.stored_archive_urls(origin, files), listings, strict=True):
            member_counts.append(len(listing))
            ids = _find_stored_ids([path for path, _ in listing], known.files_in_archive(url))
            for item, (path, stamp) in zip(ids, listing, strict=True):
                yield item, _path_parts(path).name, path, stamp

    stored_ids, paths, stamps = TextSpool(), TextSpool(), TextSpool()
    names = IdList((), origin)
    TextSpool.fill_columns([stored_ids, names, paths, stamps], member_rows())
    chooser = _IdChooser(origin, stored_ids, names, known, names_are_ids)

    def all_ids() -> Iterator[str]:
        remaining_ids, remaining_names = iter(stored_ids), iter(names)
        for file, count in zip(files, member_counts, strict=True):
            yield from chooser.complete_ids(
                file, list(islice(remaining_ids, count)), list(islice(remaining_names, count))
            )

    return IdList(all_ids(), origin), paths, stamps


def _relative_path(origin: str, file: str) -> str:
    """Return an archive's path within the input, or its file name if it is the whole input."""
    return file.removeprefix(origin).lstrip("/") or PurePath(file).name


def _find_stored_ids(paths: Sequence[str], stored_files: Sequence[ImageFile]) -> list[str]:
    """Return the id that each member of one archive has in the store, or "" for a new member."""
    # Members are matched by name. An archive may repeat a name, so keep a name's ids by address.
    unclaimed: dict[str, dict[str, str]] = defaultdict(dict)
    for file in stored_files:
        _, address, name = _path_parts(file.path)
        unclaimed[utf8_name(name)].setdefault(address, file.id)
    members = [
        (unclaimed[utf8_name(name)], address) for _, address, name in map(_path_parts, paths)
    ]
    # Members that are still at their old address claim their ids first. The rest follow in order.
    ids = [ids_by_address.pop(address, "") for ids_by_address, address in members]
    for position, (ids_by_address, _) in enumerate(members):
        if ids_by_address and not ids[position]:
            first_address = next(iter(ids_by_address))
            ids[position] = ids_by_address.pop(first_address)
    return ids


class _IdChooser:
    """The state for choosing unique ids for new members, one archive after another.

    `stored_ids` and `names` have an entry for every member of the input. A stored id is "" if the
    member is new.
    """

    def __init__(
        self,
        origin: str,
        stored_ids: TextSpool,
        names: IdList,
        known: KnownImages,
        names_are_ids: bool,
    ) -> None:
        self._origin = origin
        self._names_are_ids = names_are_ids
        self._name_index = names.build_index()
        self._repeated_names = set(names[self._name_index.possible_duplicates()])
        reserved = () if names_are_ids else known.taken_names()
        self._taken_index = IdList(chain(filter(None, stored_ids), reserved)).build_index()
        # The repeated names that belong to a stored member, or that a new member has taken.
        self._claimed_names = {
            name
            for name, item in zip(names, stored_ids, strict=True)
            if item and name in self._repeated_names
        }

    def complete_ids(self, file: str, ids: list[str], names: list[str]) -> list[str]:
        """Fill in the empty `ids` of one archive's members, in place, and return them."""
        claimed = self._claimed_names
        if self._names_are_ids:
            # An id that one table repeats is a mistake, which a later check reports. Use a copy of
            # the claims so far, so that the loop below does not hide the repeat with a prefix.
            claimed = claimed.intersection(names)
        is_free = self._taken_index.find(names) < 0
        clashing = []
        for position, name in enumerate(names):
            if ids[position]:
                continue
            if is_free[position] and name not in claimed:
                ids[position] = name
                if name in self._repeated_names:
                    self._claimed_names.add(name)
            else:
                clashing.append(position)
        prefixed_ids = self._add_archive_prefix(file, [names[position] for position in clashing])
        for position, item in zip(clashing, prefixed_ids, strict=True):
            ids[position] = item
        return ids

    def _add_archive_prefix(self, file: str, names: list[str]) -> list[str]:
        """Make ids of the form ARCHIVE/NAME, with the shortest prefix that leaves them all free.

        The prefix starts as the archive's path within the input, and grows by one parent folder
        at a time. If no such prefix is free, it gets a counter instead: `a.tar~2`, `a.tar~3`, ...
        """
        parts = absolute_url(file).strip("/").split("/")
        min_depth = len(_relative_path(self._origin, file).split("/"))
        path_prefixes = ["/".join(parts[-depth:]) for depth in range(min_depth, len(parts) + 1)]
        numbered_prefixes = (f"{path_prefixes[0]}~{number}" for number in itertools.count(2))
        for prefix in chain(path_prefixes, numbered_prefixes):
            ids = _prefix_names(prefix, names)
            if not self._any_taken(ids):
                break
        return ids

    def _any_taken(self, ids: list[str]) -> bool:
        indexes = (self._taken_index, self._name_index)
        return any((index.find(ids) >= 0).any() for index in indexes)


def _prefix_names(prefix: str, names: list[str]) -> list[str]:
    """Return PREFIX/NAME for each name, or PREFIX/K/NAME for its K-th occurrence if K > 1."""
    occurrences: Counter[str] = Counter()
    ids = []
    for name in names:
        occurrences[name] += 1
        count = occurrences[name]
        ids.append(f"{prefix}/{name}" if count == 1 else f"{prefix}/{count}/{name}")
    return ids
