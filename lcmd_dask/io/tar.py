"""Tar files, plain or gzipped, whose members are listed and read without unpacking."""

import gzip
import posixpath
import tarfile
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from lcmd_dask.filesystem import Folder
from lcmd_dask.io.files import translate_damage_errors

_BLOCK = tarfile.BLOCKSIZE
_MAX_LINKS_FOLLOWED = 8


class ArchiveMember(NamedTuple):
    """A file in an archive.

    `address` has the numbers that its format needs to read it, so that no listing is needed then.
    It is empty for a member that cannot be read. `checksum` is None if the format keeps none.
    """

    name: str
    address: tuple[int, ...]
    size: int
    checksum: int | None = None


def _name(entry: tarfile.TarInfo) -> str:
    raw = entry.name.encode(errors="surrogateescape")
    return raw.decode(errors="backslashreplace").removeprefix("./")


def _archives_in(data: Any) -> Iterator[list[tarfile.TarInfo]]:
    """Yield the entries of each archive in a stream. `cat a.tar b.tar` makes two."""
    block = b"first"
    while block:
        with tarfile.open(fileobj=data, mode="r:") as archive:
            yield archive.getmembers()
            # The library stops silently at a damaged header, or at the end of the data.
            data.seek(archive.offset)
        block = data.read(_BLOCK)
        if block != bytes(_BLOCK):
            raise tarfile.ReadError("it has no end")
        while block and not any(block):
            block = data.read(_BLOCK)
        data.seek(data.tell() - len(block))


def _link_target(entry: tarfile.TarInfo, by_name: dict[str, tarfile.TarInfo]) -> tarfile.TarInfo:
    """Return the entry that has a link's bytes. If the archive lacks it, return the link."""
    for _ in range(_MAX_LINKS_FOLLOWED):
        if entry.islnk() or entry.issym():
            folder = posixpath.dirname(entry.name) if entry.issym() else ""
            entry = by_name.get(posixpath.normpath(posixpath.join(folder, entry.linkname)), entry)
    return entry


def _open(file: str, gzipped: bool) -> IO[bytes] | gzip.GzipFile:
    folder, key = Folder.parent_and_key(file)
    data = folder.open(key)
    if not gzipped:
        return data
    unzipped = gzip.GzipFile(fileobj=data)
    unzipped.myfileobj = data  # So that closing one closes both.
    return unzipped


def list_tar(gzipped: bool, file: str, is_wanted: Callable[[str], bool]) -> list[ArchiveMember]:
    """List members by name, or in a gzipped file by position, which is quickest to read in."""
    members = []
    with (
        translate_damage_errors(file, "a tar file", tarfile.TarError, zlib.error),
        _open(file, gzipped) as data,
    ):
        for entries in _archives_in(data):
            by_name = {posixpath.normpath(entry.name): entry for entry in entries}
            for entry in entries:
                if is_wanted(_name(entry)) and not entry.isdir():
                    target = _link_target(entry, by_name)
                    readable = target.isreg() and not target.issparse()
                    address = (target.offset_data, target.size) if readable else ()
                    members.append(ArchiveMember(_name(entry), address, target.size))
    return members if gzipped else sorted(members)


class _GzipCursor(threading.local):
    """The gzipped file that this thread last read. Going back in it means starting again."""

    identity: Any = None
    data: Any = None

    def read(self, file: str, start: int, length: int) -> bytes:
        folder, key = Folder.parent_and_key(file)
        identity, previous = (file, folder.info(key)), self.identity
        self.identity = None  # Until the read has succeeded.
        if identity != previous:
            if self.data:
                self.data.close()
            self.data = _open(file, gzipped=True)
        self.data.seek(start)
        data = self.data.read(length)
        self.identity = identity
        return data


_cursor = _GzipCursor()


def read_tar(gzipped: bool, file: str, address: tuple[int, ...]) -> bytes:
    start, size = max(address[0] - _BLOCK, 0), address[1]
    with translate_damage_errors(file, "a tar file", tarfile.TarError, zlib.error):
        if gzipped:
            data = _cursor.read(file, start, _BLOCK + size)
        else:
            folder, key = Folder.parent_and_key(file)
            data = folder.get_ranges(key, [start], _BLOCK + size)
        if tarfile.TarInfo.frombuf(data[:_BLOCK], "utf-8", "replace").size != size:
            raise tarfile.ReadError("another file lies in its place")
    return data[_BLOCK:]
