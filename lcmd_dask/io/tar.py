"""List and read the members of tar files, plain or gzipped, without unpacking them.

A tar file has no index, so the Dask client reads it through, and records where each member lies. A
worker then reads a member of a plain file as one range of bytes. A gzipped file can only be read
from its start, so each thread keeps open the gzipped file that it last read.
"""

import gzip
import posixpath
import tarfile
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from lcmd_dask.filesystem import Folder
from lcmd_dask.io.files import translate_damage_errors

_BLOCK_BYTES = tarfile.BLOCKSIZE
_MAX_LINKS_FOLLOWED = 8


class ArchiveMember(NamedTuple):
    """A file in a tar or zip archive.

    `address` locates the member without another listing: for tar it is (offset, size). It is empty
    for a member that cannot be read. `checksum` is None if the format keeps none.
    """

    name: str
    address: tuple[int, ...]
    size: int
    checksum: int | None = None


def _member_name(entry: tarfile.TarInfo) -> str:
    """Return an entry's name without a leading ./, escaping any bytes that are not UTF-8."""
    raw = entry.name.encode(errors="surrogateescape")
    return raw.decode(errors="backslashreplace").removeprefix("./")


def _archives_in(data: Any) -> Iterator[list[tarfile.TarInfo]]:
    """Yield the entries of each archive in a stream, which may be several tar files joined."""
    block = b"first"
    while block:
        with tarfile.open(fileobj=data, mode="r:") as archive:
            yield archive.getmembers()
            # `tarfile` stops silently at damage, so check that the closing block of zeros follows.
            data.seek(archive.offset)
        block = data.read(_BLOCK_BYTES)
        if block != bytes(_BLOCK_BYTES):
            raise tarfile.ReadError("it has no end")
        while block and not any(block):
            block = data.read(_BLOCK_BYTES)
        data.seek(data.tell() - len(block))


def _link_target(entry: tarfile.TarInfo, by_name: dict[str, tarfile.TarInfo]) -> tarfile.TarInfo:
    """Return the entry that has a link's bytes. If the archive lacks it, return the link."""
    for _ in range(_MAX_LINKS_FOLLOWED):
        if entry.islnk() or entry.issym():
            folder = posixpath.dirname(entry.name) if entry.issym() else ""
            entry = by_name.get(posixpath.normpath(posixpath.join(folder, entry.linkname)), entry)
    return entry


def _open(file: str, gzipped: bool) -> IO[bytes] | gzip.GzipFile:
    """Open a tar file as a seekable stream of its uncompressed bytes."""
    folder, key = Folder.parent_and_key(file)
    data = folder.open(key)
    if not gzipped:
        return data
    unzipped = gzip.GzipFile(fileobj=data)
    unzipped.myfileobj = data  # So that closing one closes both.
    return unzipped


def list_tar(gzipped: bool, file: str, is_wanted: Callable[[str], bool]) -> list[ArchiveMember]:
    """List the wanted members, sorted by name, or in file order if `gzipped`, to avoid rewinds."""
    members = []
    with (
        translate_damage_errors(file, "a tar file", tarfile.TarError, zlib.error),
        _open(file, gzipped) as data,
    ):
        for entries in _archives_in(data):
            by_name = {posixpath.normpath(entry.name): entry for entry in entries}
            for entry in entries:
                if is_wanted(_member_name(entry)) and not entry.isdir():
                    target = _link_target(entry, by_name)
                    readable = target.isreg() and not target.issparse()
                    address = (target.offset_data, target.size) if readable else ()
                    members.append(ArchiveMember(_member_name(entry), address, target.size))
    return members if gzipped else sorted(members)


class _GzipCursor(threading.local):
    """The gzipped file that this thread last read. Going back in it means starting again."""

    identity: Any = None
    data: Any = None

    def read(self, file: str, start: int, length: int) -> bytes:
        """Return a range of a file's uncompressed bytes, reusing the open stream if possible."""
        folder, key = Folder.parent_and_key(file)
        identity = file, folder.info(key)
        previous = self.identity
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
    """Return the bytes of the member at an `address` from `list_tar`.

    Its header is read too, to check that the archive has not changed since it was listed.
    """
    start = max(address[0] - _BLOCK_BYTES, 0)
    size = address[1]
    with translate_damage_errors(file, "a tar file", tarfile.TarError, zlib.error):
        if gzipped:
            data = _cursor.read(file, start, _BLOCK_BYTES + size)
        else:
            folder, key = Folder.parent_and_key(file)
            data = folder.get_ranges(key, [start], _BLOCK_BYTES + size)
        if tarfile.TarInfo.frombuf(data[:_BLOCK_BYTES], "utf-8", "replace").size != size:
            raise tarfile.ReadError("another file lies in its place")
    return data[_BLOCK_BYTES:]
