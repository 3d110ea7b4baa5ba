"""Images inside tar, zip and Parquet files, listed and read without unpacking.

Such an image's path is FILE#NUMBERS/NAME. The numbers say where its bytes are, so that reading
one needs no listing.
"""

import re
import struct
import tarfile
import threading
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from lzma import LZMAError
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, MissingError, absolute
from lcmd_dask.inputs.arrow_types import Kind, as_text, kind_of, unwrapped
from lcmd_dask.inputs.headings import is_key, places_of, plain
from lcmd_dask.inputs.parquet import group_starts, parquet_errors, parquet_file, streamed, table_of
from lcmd_dask.inputs.reading import Wanted, quoted
from lcmd_dask.measures.describer import UnusableImage
from lcmd_dask.texts import Texts, sorted_rows

ARCHIVES = (".tar", ".zip")
_PACKED = re.compile(r"(.*\.(tar|zip|parquet|pq))#(\d+(?:,\d+)*)/(.*)", re.I | re.S)
_IMAGE_HEADINGS = ("image", "img", "photo", "picture", "jpg", "jpeg", "png", "webp", "imagebytes")
_ZIP_HEADER = struct.Struct("<4s22x2H")
_ROWS_A_BATCH = 16


class Member(NamedTuple):
    name: str
    path: str
    stamp: str


def file_of(path: str) -> str:
    """The file that holds an image."""
    return match[1] if (match := _PACKED.fullmatch(path)) else path


class KnownMembers:
    """The members that a store has from each archive, given its paths with their stamps."""

    def __init__(self, files: Iterable[tuple[str, str]] = ()) -> None:
        matches = ((_PACKED.fullmatch(path), stamp) for path, stamp in files)
        rows = ((match[1], match[4], match[0], stamp) for match, stamp in matches if match)
        archives, *self._columns = columns = [Texts() for _ in range(4)]
        Texts.fill(columns, sorted_rows(rows, 4))
        self._places, start = dict[str, range](), 0
        for url, count in Counter(archives).items():
            self._places[url] = range(start, start := start + count)

    def of(self, url: str) -> list[Member]:
        places = np.array(self._places.get(url, ()), int)
        return list(map(Member, *(column.take(places) for column in self._columns)))


# It is called only if an input has a tar file.
Known = Callable[[], KnownMembers]


@contextmanager
def _archive(file: str) -> Iterator[Any]:
    folder, key = Folder.holding(file)
    try:
        with folder.open(key) as data:
            yield data
    except (tarfile.TarError, zipfile.BadZipFile, NotImplementedError, OSError) as error:
        advice = "; a compressed tar file must be decompressed" * file.lower().endswith(".tar")
        raise LcmdError(f"{file}: truncated, or not readable: {error}{advice}") from error


def _text(name: str) -> str:
    return (
        name.encode(errors="surrogateescape").decode(errors="backslashreplace").removeprefix("./")
    )


def tar_members(
    file: str, is_image: Callable[[str], bool], known: Sequence[Member]
) -> list[Member]:
    """A stamp ends in the file's own and its count of images, so those `known` may be all."""
    folder, key = Folder.holding(url := absolute(file))
    state = "{0.size}-{0.stamp}".format(folder.info(key))
    if known and all(member.stamp.endswith(f":{state}:{len(known)}") for member in known):
        return list(known)
    with _archive(file) as data, tarfile.open(fileobj=data, mode="r:") as archive:
        # A name that was appended again replaces the earlier one.
        found = {_text(e.name): e for e in archive if e.isreg() and is_image(_text(e.name))}
        data.seek(archive.offset)
        if data.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no end")
    return [
        Member(name, f"{url}#{e.offset_data},{e.size}/{name}", f"{e.size}:{state}:{len(found)}")
        for name, e in sorted(found.items())
    ]


def zip_members(file: str, is_image: Callable[[str], bool]) -> list[Member]:
    with _archive(file) as data, zipfile.ZipFile(data) as archive:
        found = {
            e.filename: e for e in archive.infolist() if is_image(e.filename) and not e.is_dir()
        }
    if any(entry.flag_bits & 1 for entry in found.values()):
        raise LcmdError(f"{file}: is encrypted: unpack it first")
    url = absolute(file)
    return [
        Member(
            name,
            f"{url}#{e.header_offset},{e.file_size},{e.compress_size},{e.compress_type},{e.CRC}/{name}",
            f"{e.file_size}:{e.CRC}",
        )
        for name, e in sorted(found.items())
    ]


def image_column(file: str, asked: str | None = None) -> str | None:
    """The one that holds images' bytes, alone or as Hugging Face keeps them, beside their paths."""
    with parquet_file(file) as opened:
        schema = opened.schema_arrow
    fields = [schema[n] for n in places_of([asked], schema.names).values()] if asked else schema
    found = [
        field.name
        for field in fields
        if (pa.types.is_struct(field.type) and "bytes" in field.type.names)
        or (kind_of(field.type) is Kind.BYTES and (asked or plain(field.name) in _IMAGE_HEADINGS))
    ]
    if len(found) > 1:
        raise LcmdError(f"{file}: has images in {quoted(found)}: pick one, as {file}:{found[0]}")
    return found[0] if found else None


def parquet_members(
    file: str, column: str, wanted: Wanted
) -> tuple[list[Member], str | None, list[str], int]:
    """Also the column of ids, those that are left out, and the height of the row groups."""
    folder, key = Folder.holding(url := absolute(file))
    stamp = "0:{0.size}-{0.stamp}".format(folder.info(key))
    with parquet_file(file) as opened:
        schema, count = opened.schema_arrow, opened.metadata.num_rows
        table = table_of(opened, file, wanted)
        own = table.columns[place := schema.names.index(column)]
        # A caption is often the only text, and is no name for an image that has a path.
        found, names = table.key([own]), None
        kind, source = own.kind is Kind.NESTED and schema[place].type, None
        if found and (wanted.id_column or found.is_bookkeeping or is_key(found.heading)):
            source, names = found.name, as_text(opened.read([found.heading])[0], file, "id")
        elif kind and "path" in kind.names:
            paths = unwrapped(opened.read([f"{column}.path"])[0]).field("path")
            if not paths.null_count and len(paths.unique()) == count:
                source, names = f"{column}.path", paths
        height = int(np.diff(group_starts(opened)).max(initial=1))
    listed = names.to_pylist() if names else [f"{PurePath(file).name}/{n}" for n in range(count)]
    members = [Member(n, f"{url}#{place},{row:010d}/{n}", stamp) for row, n in enumerate(listed)]
    return members, source, [name for name in schema.names if name not in (column, source)], height


class _Cursor(threading.local):
    """Where this thread last read in a Parquet file. A row group is decoded only from its start."""

    opened: tuple[Any, ...] = ()
    rows = range(0)

    def _begin(self, file: str, column: int, row: int) -> None:
        parquet = streamed(file)
        starts = group_starts(parquet)
        if row >= starts[-1] or column >= len(parquet.schema_arrow):
            raise MissingError(f"{file}: has changed")
        group, name = (
            int(np.searchsorted(starts, row, "right")) - 1,
            parquet.schema_arrow[column].name,
        )
        self.batches = parquet.iter_batches(_ROWS_A_BATCH, [group], [name], use_threads=False)
        self.rows, self.end = range(starts[group], starts[group]), starts[group + 1]

    def read(self, file: str, stamp: str, column: int, row: int) -> Any:
        opened, self.opened = self.opened, ()
        with parquet_errors(file):
            if opened != (file, stamp, column) or not self.rows.start <= row < self.end:
                self._begin(file, column, row)
            while row not in self.rows:
                self.batch = next(self.batches).column(0)
                self.rows = range(self.rows.stop, self.rows.stop + len(self.batch))
        self.opened = file, stamp, column
        return self.batch[row - self.rows.start].as_py()


_cursor = _Cursor()


def _of_tar(folder: Folder, key: str, start: int, size: int) -> bytes:
    data = folder.get_ranges(key, [max(start - tarfile.BLOCKSIZE, 0)], tarfile.BLOCKSIZE + size)
    header = tarfile.TarInfo.frombuf(data[: tarfile.BLOCKSIZE], "utf-8", "replace")
    if header.size != size:
        raise tarfile.ReadError("another file lies in its place")
    return data[tarfile.BLOCKSIZE :]


def _of_zip(folder: Folder, key: str, start: int, *numbers: int) -> bytes:
    entry = zipfile.ZipInfo(key)
    entry.file_size, entry.compress_size, entry.compress_type, entry.CRC = numbers
    _, name, extra = _ZIP_HEADER.unpack(folder.get_ranges(key, [start], _ZIP_HEADER.size))
    data = folder.get_ranges(key, [start + _ZIP_HEADER.size + name + extra], entry.compress_size)
    # In one bounded read, whatever the data would unpack to.
    return zipfile.ZipExtFile(BytesIO(data), "r", entry).read(entry.file_size + 1)


def read_packed(path: str, stamp: str | None) -> bytes | None:
    """None for the path of a plain file."""
    if not (match := _PACKED.fullmatch(path)):
        return None
    file, kind, numbers = match[1], match[2].lower(), map(int, match[3].split(","))
    folder, key = Folder.holding(file)
    if kind in ("parquet", "pq"):
        value = _cursor.read(file, stamp or folder.info(key).stamp, *numbers)
        if not (value := value.get("bytes") if isinstance(value, dict) else value):
            raise UnusableImage("the row has no image")
        return value
    damage = zlib.error, LZMAError, OSError, EOFError, NotImplementedError, struct.error
    try:
        return (_of_tar if kind == "tar" else _of_zip)(folder, key, *numbers)
    except (tarfile.TarError, zipfile.BadZipFile, *damage) as error:
        raise UnusableImage(f"its archive is damaged or has changed ({error})") from None
