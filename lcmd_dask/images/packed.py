"""Images inside archives and Parquet files, which are listed and read without unpacking.

The path of such an image is FILE#ADDRESS/NAME. The address is a few numbers that say where its
bytes are, so that reading one image needs no listing.
"""

import re
import threading
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, MissingFileError, absolute_url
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
from lcmd_dask.measures.describer import UnusableImageError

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
