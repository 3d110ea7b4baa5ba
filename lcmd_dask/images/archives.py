"""Images inside archives and Parquet files, which are listed and read without unpacking.

The path of such an image is FILE#ADDRESS/NAME. The address is a few numbers that say where its
bytes are, so that reading one image needs no listing.

Ids for the images in archives, which stay the same as other archives come and go.

A member that a store knows keeps the id that it has there. A new member gets its own name if that
is free, and otherwise its name after that of its archive, such as `00001.tar/7.jpg`.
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
from lcmd_dask.io import formats
from lcmd_dask.io.arrow_types import ColumnKind, column_kind, to_plain_array
from lcmd_dask.io.column_mapping import ColumnChooser, ReadOptions
from lcmd_dask.io.files import DamagedFileError
from lcmd_dask.io.formats import PARQUET_FORMAT, ArchiveFormat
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
    for suffix, file_format in formats.FORMATS.items()
    if file_format in (PARQUET_FORMAT, *formats.ARCHIVE_FORMATS)
)
_PATH = re.compile(rf"(.*(?:{_CONTAINER_SUFFIXES}))#([\d,]*)/(.*)", re.I | re.S)
_IMAGE_HEADINGS = ("image", "img", "photo", "picture", "jpg", "jpeg", "png", "webp", "imagebytes")
_ROWS_PER_BATCH = 16


class PackedPath(NamedTuple):
    file: str
    address: str
    name: str


def parse_packed_path(path: str) -> PackedPath | None:
    """Return the parts of a packed image's path, or None for the path of a plain file."""
    match = _PATH.fullmatch(path)
    return PackedPath(*match.groups()) if match else None


def containing_file(path: str) -> str:
    """Return the file that holds an image."""
    packed = parse_packed_path(path)
    return packed.file if packed else path


def archive_format(file: str) -> ArchiveFormat:
    file_format = formats.format_of(file)
    assert isinstance(file_format, ArchiveFormat)
    return file_format


def _file_state(url: str) -> str:
    folder, key = Folder.parent_and_key(url)
    info = folder.info(key)
    return f"{info.size}-{info.stamp}"


def list_archive_images(
    file: str, is_image: Callable[[str], bool], known: list[tuple[str, str]]
) -> list[tuple[str, str]]:
    """Return the path and the stamp of each image in an archive.

    A member without a checksum is stamped with the state of its whole archive, and the number of
    images in it. If the `known` paths and stamps are that many, and current, nothing is read.
    """
    url, file_format = absolute_url(file), archive_format(file)
    state = _file_state(url)
    if known and all(stamp.endswith(f":{state}:{len(known)}") for _, stamp in known):
        return sorted(known) if file_format.sequential else known
    members = file_format.list(file, is_image)
    # Readers sort paths to find a quick order, so positions in a stream must sort as text.
    digits = 14 if file_format.sequential else 1
    listed = []
    for member in members:
        address = ",".join(f"{number:0{digits}d}" for number in member.address)
        version = f"{state}:{len(members)}" if member.checksum is None else member.checksum
        listed.append((f"{url}#{address}/{member.name}", f"{member.size}:{version}"))
    return listed


def find_image_column(table: ParquetTable, name: str | None = None) -> int | None:
    """Return the column that has images: bytes, or as at Hugging Face, bytes with their paths."""

    def holds_images(position: int) -> bool:
        dtype = table.types[position]
        if pa.types.is_struct(dtype):
            return "bytes" in dtype.names
        is_named = bool(name) or normalise_heading(table.names[position]) in _IMAGE_HEADINGS
        return is_named and column_kind(dtype) is ColumnKind.BYTES

    candidates = [table.find(name)] if name else list(range(len(table.names)))
    found = [n for n in candidates if n is not None and holds_images(n)]
    if len(found) > 1:
        names, file = [table.names[position] for position in found], table.origin
        raise LcmdError(
            f"{file}: has images in {quote_names(names)}: pick one, as {file}:{names[0]}"
        )
    return found[0] if found else None


def read_parquet_image_names(
    table: ParquetTable, position: int, id_column: str | None
) -> tuple[list[str], str | None]:
    """Return a name for each image in a column, and the column that the names come from."""
    chooser = ColumnChooser(table, ReadOptions(id_column))
    key = chooser.choose_id_column(
        [column for column in chooser.columns if column.position == position]
    )
    # A caption is often the only text, and is no name for an image that has a path.
    if key and (id_column or key.is_metadata or is_key_heading(key.heading)):
        return table.ids(key.position).to_pylist(), key.name
    dtype, field = table.types[position], f"{table.fields[position]}.path"
    if pa.types.is_struct(dtype) and "path" in dtype.names:
        with parquet_file(table.origin) as file:
            paths = to_plain_array(file.read([field])[0]).field("path")
        if not paths.null_count and len(paths.unique()) == len(table):
            return paths.to_pylist(), field
    return [f"{PurePath(table.origin).name}/{row}" for row in range(len(table))], None


def list_parquet_images(
    table: ParquetTable, position: int, names: list[str]
) -> list[tuple[str, str]]:
    """Return the path and the stamp of each image in a column."""
    url = absolute_url(table.origin)
    stamp = f"0:{_file_state(url)}"
    return [(f"{url}#{position},{row:010d}/{name}", stamp) for row, name in enumerate(names)]


class _ParquetCursor(threading.local):
    """Where this thread last read in a Parquet file. A row group is decoded only from its start."""

    identity: tuple[Any, ...] = ()
    rows = range(0)

    def _start_group(self, file: str, column: int, row: int) -> None:
        parquet = open_parquet_file(file)
        starts = group_starts(parquet)
        if row >= starts[-1] or column >= len(parquet.schema_arrow):
            raise MissingFileError(f"{file}: has changed")
        group = int(np.searchsorted(starts, row, "right")) - 1
        name = parquet.schema_arrow[column].name
        self.batches: Iterator[pa.RecordBatch] = parquet.iter_batches(
            _ROWS_PER_BATCH, [group], [name], use_threads=False
        )
        self.rows, self.group_end = range(starts[group], starts[group]), starts[group + 1]

    def read(self, file: str, stamp: str, column: int, row: int) -> Any:
        previous, self.identity = self.identity, ()  # Until the read has succeeded.
        with parquet_errors(file):
            if previous != (file, stamp, column) or not self.rows.start <= row < self.group_end:
                self._start_group(file, column, row)
            while row not in self.rows:
                self.batch = next(self.batches).column(0)
                self.rows = range(self.rows.stop, self.rows.stop + len(self.batch))
        self.identity = file, stamp, column
        return self.batch[row - self.rows.start].as_py()


_cursor = _ParquetCursor()


def read_packed_image(path: PackedPath, stamp: str | None) -> bytes:
    if not path.address:
        raise UnusableImageError("it is a link to a file that its archive lacks, or a special file")
    address = tuple(map(int, path.address.split(",")))
    if formats.format_of(path.file) is PARQUET_FORMAT:
        value = _cursor.read(path.file, stamp or _file_state(path.file), *address)
        data = value.get("bytes") if isinstance(value, dict) else value
        if not data:
            raise UnusableImageError("the row has no image")
        return data
    try:
        return archive_format(path.file).read(path.file, address)
    except DamagedFileError as error:
        raise UnusableImageError(
            f"its archive is damaged or has changed ({error.__cause__})"
        ) from None


class ImageFile(NamedTuple):
    id: str
    path: str
    stamp: str


def _parts(path: str) -> PackedPath:
    return parse_packed_path(path) or PackedPath(path, "", "")


class KnownImages:
    """The images that a store has. They are read only if an input has archives.

    Parameters
    ----------
    read
        Returns the id, the path and the stamp of each.
    adding
        Whether they all stay, because the input has only additions. New members avoid their ids.
    relist
        Whether to list an archive again even if it has not changed.
    """

    def __init__(
        self,
        read: Callable[[], Iterable[tuple[str, str, str]]] = tuple,
        adding: bool = False,
        relist: bool = False,
    ) -> None:
        self._read, self.is_addition, self.relist = read, adding, relist
        self._reserved: list[IdList] = []

    @cached_property
    def _by_archive(self) -> tuple[dict[str, range], list[TextSpool]]:
        """The ids, paths and stamps sorted by archive, and the range that each archive has."""
        parts = ((parse_packed_path(file[1]), file) for file in self._read())
        rows = ((packed.file, packed.name, *file) for packed, file in parts if packed)
        urls, *_ = columns = [TextSpool() for _ in range(5)]
        TextSpool.fill_columns(columns, sort_rows_on_disk(rows, 5))
        ranges, start = {}, 0
        for url, count in Counter(urls).items():
            ranges[url] = range(start, start + count)
            start += count
        return ranges, columns[2:]

    def files_in_archive(self, url: str) -> list[ImageFile]:
        ranges, columns = self._by_archive
        rows = np.array(ranges.get(url, ()), int)
        return list(map(ImageFile, *(column.take(rows) for column in columns)))

    def stored_archive_urls(self, origin: str, files: Sequence[str]) -> list[str]:
        """Return the URL under which each archive is known. Its folder may have moved since."""
        urls, known = [absolute_url(file) for file in files], self._by_archive[0]
        vanished = defaultdict(list)
        for url in () if self.is_addition else known.keys() - set(urls):
            vanished[PurePath(url).name].append(url)

        def earlier(file: str, url: str) -> str:
            tail = f"/{_relative_name(origin, file)}"
            moved = [each for each in vanished[PurePath(url).name] if each.endswith(tail)]
            return moved[0] if url not in known and len(moved) == 1 else url

        return list(map(earlier, files, urls))

    def reserve_ids(self, ids: IdList) -> None:
        """Keep new members from these ids, which another input of the same update has."""
        self._reserved.append(ids)

    def taken_names(self) -> Iterator[str]:
        """Yield the ids and the member names that a new member may not use as its id."""
        for item, path, _ in self._read() if self.is_addition else ():
            yield from {item, _parts(path).name or item}
        yield from chain.from_iterable(self._reserved)


def _relative_name(origin: str, file: str) -> str:
    return file.removeprefix(origin).lstrip("/") or PurePath(file).name


def _kept_ids(paths: Sequence[str], known: Sequence[ImageFile]) -> list[str]:
    """Return the id that each member of one archive has in the store, or "" for a new member."""
    ids: dict[str, dict[str, str]] = defaultdict(dict)
    for file in known:
        _, address, name = _parts(file.path)
        ids[utf8_name(name)].setdefault(address, file.id)
    members = [(ids[utf8_name(name)], address) for _, address, name in map(_parts, paths)]
    # Of several members with one name, those that have not moved have the first claim.
    kept = [by_address.pop(address, "") for by_address, address in members]
    for number, (by_address, _) in enumerate(members):
        if by_address and not kept[number]:
            kept[number] = by_address.pop(next(iter(by_address)))
    return kept


def _qualified(
    origin: str, file: str, names: list[str], is_taken: Callable[..., bool]
) -> list[str]:
    """Put the archive's name before the names, with as many of its folders as make them unique."""
    parts = absolute_url(file).strip("/").split("/")
    shortest = len(_relative_name(origin, file).split("/"))
    prefixes = ["/".join(parts[-depth:]) for depth in range(shortest, len(parts) + 1)]
    for prefix in chain(prefixes, (f"{prefixes[0]}~{copy}" for copy in itertools.count(2))):
        seen: Counter[str] = Counter()
        ids = []
        for name in names:
            seen[name] += 1
            ids.append(f"{prefix}/{name}" if seen[name] == 1 else f"{prefix}/{seen[name]}/{name}")
        if not is_taken(ids):
            break
    return ids


def assign_member_ids(
    origin: str,
    files: Sequence[str],
    listings: Iterable[list[tuple[str, str]]],
    known: KnownImages,
    names_are_ids: bool = False,
) -> tuple[IdList, TextSpool, TextSpool]:
    """Return the ids, paths and stamps of the members of some archives.

    `listings` has the paths and stamps in each of the `files`. Names that `are_keys` were chosen
    as ids by the user, so in an addition they stand for the store's items of those ids.
    """
    counts: list[int] = []

    def rows() -> Iterator[tuple[str, str, str, str]]:
        for url, listing in zip(known.stored_archive_urls(origin, files), listings, strict=True):
            counts.append(len(listing))
            kept = _kept_ids([path for path, _ in listing], known.files_in_archive(url))
            for item, (path, stamp) in zip(kept, listing, strict=True):
                yield item, _parts(path).name, path, stamp

    kept, names, paths, stamps = TextSpool(), IdList((), origin), TextSpool(), TextSpool()
    TextSpool.fill_columns([kept, names, paths, stamps], rows())
    name_index = names.build_index()
    shared = set(names[name_index.possible_duplicates()])
    reserved = () if names_are_ids else known.taken_names()
    taken = IdList(chain(filter(None, kept), reserved)).build_index()
    # Of the names that several members have, these are in use, or belong to a known member.
    used = {name for name, item in zip(names, kept, strict=True) if item and name in shared}

    def is_taken(ids: list[str]) -> bool:
        return bool((taken.find(ids) >= 0).any() or (name_index.find(ids) >= 0).any())

    def ids() -> Iterator[str]:
        all_kept, all_names = iter(kept), iter(names)
        for file, count in zip(files, counts, strict=True):
            own, own_names = list(islice(all_kept, count)), list(islice(all_names, count))
            # A key that one table repeats is a mistake, and is left to be refused.
            clashing, earlier = [], used.intersection(own_names) if names_are_ids else used
            for number, is_free in enumerate(taken.find(own_names) < 0):
                name = own_names[number]
                if not own[number] and is_free and name not in earlier:
                    own[number] = name
                    if name in shared:
                        used.add(name)
                elif not own[number]:
                    clashing.append(number)
            longer = _qualified(origin, file, [own_names[n] for n in clashing], is_taken)
            for number, item in zip(clashing, longer, strict=True):
                own[number] = item
            yield from own

    return IdList(ids(), origin), paths, stamps
