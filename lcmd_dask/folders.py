"""Bytes under a local folder or a bucket's prefix, behind one interface."""

import errno
import io
import json
import os
import re
import shutil
import uuid
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from obstore.exceptions import (
    AlreadyExistsError,
    BaseError,
    InvalidPathError,
    PermissionDeniedError,
    PreconditionError,
)
from obstore.store import from_url

from lcmd_dask import s3
from lcmd_dask.errors import LcmdError, TransientError
from lcmd_dask.threads import at_once

Location = str | os.PathLike[str]

# Begins the names of short-lived files that tell whether workers share a folder.
PROBE = ".probe-"

# By how their credentials' variables begin. These are only read from.
_OTHER_CLOUDS = {"gs://": "GOOGLE_", "az://": "AZURE_"}
_SCHEMES = ("s3://", *_OTHER_CLOUDS)
_TEMPORARY = re.compile(r"#[0-9a-f]{32}$")
_READ_AHEAD = 1 << 20
_CANNOT_FLUSH = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM)
# What a shared disk answers while its server is away.
_OUTAGES = (errno.ESTALE, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENOTCONN)


class MissingError(LcmdError):
    """There is no such file or object."""


class RefusedError(LcmdError):
    """The file may be there, but this job is not given it."""


class ExistsError(LcmdError):
    """A conditional write found its key taken or changed."""


class FileInfo(NamedTuple):
    """`stamp` changes when the file does: it is the time of the last write, or the ETag."""

    key: str
    size: int
    stamp: str


def absolute(location: Location) -> str:
    """A name for the location that means the same in a worker with another working folder."""
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str) or "\0" in text:
        raise LcmdError(f"{location!r}: is not a path or a URL")
    if "://" not in text:
        return str(Path(text).expanduser().absolute())
    if not text.startswith(_SCHEMES):
        raise LcmdError(f"{text}: only local paths and {', '.join(_SCHEMES)} URLs are supported")
    if not text.partition("://")[2].strip("/"):
        raise LcmdError(f"{text}: names no bucket")
    return text.rstrip("/")


@lru_cache(maxsize=64)
def _other_cloud(url: str) -> Any:
    # Without any, the client would ask the cloud's metadata address, and hang off the cloud.
    if not any(name.startswith(_OTHER_CLOUDS[url[:5]]) for name in os.environ):
        raise LcmdError(f"{url}: no credentials: set the {_OTHER_CLOUDS[url[:5]]}* variables")
    try:
        return from_url(url)
    except (BaseError, ValueError) as error:
        raise LcmdError(f"{url}: {s3.cause(error)}") from error


def check_writable(url: str) -> None:
    if url.startswith(tuple(_OTHER_CLOUDS)):
        raise LcmdError(f"{url}: {url[:5]} is only for inputs: write to a disk or to s3://")


def names_in(location: Location) -> list[str]:
    """What a folder holds; nothing, for a file."""
    folder = Folder.at(location)
    return [] if folder.is_file() else folder.names()


def is_temporary(key: str) -> bool:
    """Whether a write that is under way, or was killed, made this file."""
    return bool(_TEMPORARY.search(key))


@dataclass(frozen=True)
class Folder:
    """A place that holds keys. Every `put` is atomic: a reader sees all of it or none."""

    url: str

    @classmethod
    def at(cls, location: Location) -> "Folder":
        return cls(absolute(location))

    @classmethod
    def holding(cls, location: Location) -> tuple["Folder", str]:
        """The folder of a file, and the file's key in it."""
        parent, key = os.path.split(absolute(location))
        if f"{parent}//" in _SCHEMES:
            raise LcmdError(f"{location}: is a bucket, not a file in one")
        return cls(parent), key

    @cached_property
    def local(self) -> Path | None:
        return None if self.remote else Path(self.url)

    @property
    def objects(self) -> Any:
        """The client of a folder that is not local."""
        return s3.client(self.url) if self.url.startswith("s3://") else _other_cloud(self.url)

    @contextmanager
    def explaining(self, action: str, key: str) -> Iterator[None]:
        """Turn a failure of the disk or the service into one line."""
        if action in ("write", "delete"):
            check_writable(self.url)
        try:
            yield
        except (BaseError, OSError) as error:
            name, cause = f"{self.url}/{key}".rstrip("/"), s3.cause(error)
            if isinstance(error, FileExistsError | AlreadyExistsError | PreconditionError):
                raise ExistsError(f"{name}: exists already") from error
            absent = isinstance(error, FileNotFoundError) and "NoSuchBucket" not in cause
            if absent and action == "read":
                raise MissingError(f"{name}: no such file") from error
            cause = getattr(error, "strerror", None) or cause
            raise error_kind(error)(f"{name}: cannot {action}: {cause}") from error

    def is_file(self) -> bool:
        """Whether the URL names a file and not a folder. Telling needs no right to list."""
        if self.local:
            with self.explaining("read", ""):
                return self.local.is_file()
        if not s3.is_addressable(self.url.partition("://")[2].partition("/")[2]):
            return False
        try:
            folder, key = Folder.holding(self.url)
            # Some tools mark a folder with an empty object of its name.
            return folder.size(key) > 0
        except (MissingError, RefusedError):
            return False

    def is_local_folder(self) -> bool:
        with self.explaining("read", ""):
            return bool(self.local and self.local.is_dir())

    def get(self, key: str) -> memoryview:
        with self.explaining("read", key):
            if self.local:
                with open(f"{self.url}/{key}", "rb", buffering=0) as file:  # noqa: PTH123
                    return memoryview(file.read())
            return memoryview(self.objects.get(key).bytes())

    def get_ranges(self, key: str, starts: Sequence[int], length: int) -> bytes:
        """`length` bytes from each start, joined. A range ends early at the end of the file."""
        with self.explaining("read", key):
            if self.local:
                with (self.local / key).open("rb") as file:
                    return b"".join(os.pread(file.fileno(), length, start) for start in starts)
            if not length:
                return b""
            lengths = [length] * len(starts)
            return b"".join(self.objects.get_ranges(key, starts=starts, lengths=lengths))

    def get_spans(self, key: str, spans: Sequence[range]) -> list[memoryview]:
        """As `get_ranges`, but of any lengths, and with no byte fetched that lies between them."""

        def fetch(span: range) -> memoryview:
            try:
                return memoryview(self.objects.get_range(key, start=span.start, end=span.stop))
            except BaseError as error:
                if s3.is_past_the_end(error):
                    return memoryview(b"")
                raise

        with self.explaining("read", key):
            if not self.local:
                return at_once(fetch, zip(spans))
            with open(f"{self.url}/{key}", "rb", buffering=0) as file:  # noqa: PTH123
                return [memoryview(os.pread(file.fileno(), len(s), s.start)) for s in spans]

    def open(self, key: str) -> Any:
        """A seekable binary file, for libraries that read on their own."""
        with self.explaining("read", key):
            if self.local:
                return (self.local / key).open("rb")
            return io.BufferedReader(_ObjectFile(self, key), _READ_AHEAD)

    def info(self, key: str) -> FileInfo:
        with self.explaining("read", key):
            if self.local:
                return _file_info(key, (self.local / key).stat())
            return _object_info(self.objects.head(key))

    def size(self, key: str) -> int:
        return self.info(key).size

    def put(self, key: str, data: Any, *, exclusive: bool = False, durable: bool = False) -> None:
        """A local folder must exist: a worker that lacks the mount must not make its own.

        A durable write reaches the disk before it shows, as an exclusive one does.
        """
        with self.explaining("write", key):
            if not self.local:
                mode: Any = "create" if exclusive else "overwrite"
                self.objects.put(key, data, mode=mode, use_multipart=False)
                return
            with self._replacing(key, exclusive, durable or exclusive) as temporary:
                temporary.write_bytes(data)

    def put_file(self, key: str, source: Path) -> None:
        """Copy a file of any size."""
        with self.explaining("write", key):
            if not self.local:
                self.objects.put(key, source)
                return
            with self._replacing(key) as temporary:
                shutil.copyfile(source, temporary)

    @contextmanager
    def _replacing(
        self, key: str, exclusive: bool = False, durable: bool = False
    ) -> Iterator[Path]:
        path = Path(self.url, key)
        if not path.parent.is_dir():
            for parent in Path(key).parents[-2::-1]:
                Path(self.url, parent).mkdir(exist_ok=True)
        temporary = Path(f"{path}#{uuid.uuid4().hex}")
        try:
            yield temporary
            if durable:
                _flush(temporary)
            if exclusive:
                _create(path, temporary)
            else:
                temporary.replace(path)
            if durable:
                self.flush(map(str, Path(key).parents))
        finally:
            temporary.unlink(missing_ok=True)

    @property
    def remote(self) -> bool:
        return self.url.startswith(_SCHEMES)

    def flush(self, keys: Iterable[str]) -> None:
        """Make local files, and the entries of folders, survive a power cut."""
        if self.local:
            # Together, so that the file system commits them in a few batches.
            with self.explaining("write", ""):
                at_once(_flush, zip(f"{self.url}/{key}" for key in keys))

    def get_json(self, key: str) -> Any:
        data = bytes(self.get(key))
        try:
            return json.loads(data)
        except (ValueError, RecursionError) as error:
            raise LcmdError(f"{self.url}/{key}: damaged: {error}") from error

    def put_json(self, key: str, value: Any, **how: bool) -> None:
        self.put(key, json.dumps(value, indent=1, allow_nan=False).encode(), **how)

    def names(self, prefix: str = "") -> list[str]:
        """The files and folders directly under a prefix."""
        with self.explaining("list", prefix):
            if self.local:
                try:
                    return sorted(os.listdir(self.local / prefix))  # noqa: PTH208
                except (FileNotFoundError, NotADirectoryError):
                    return []
            try:
                listing = self.objects.list_with_delimiter(prefix or None)
                paths = [
                    *listing["common_prefixes"],
                    *(each["path"] for each in listing["objects"]),
                ]
            except InvalidPathError:
                paths = [file.key for file in self.files(prefix)]
            # The console's folders are keys too, which are listed under the folder's own path.
            inside = (path[len(prefix) :].lstrip("/") for path in paths)
            return sorted({path.partition("/")[0] for path in inside if path})

    def files(self, prefix: str = "") -> Iterator[FileInfo]:
        """Every file at any depth under a prefix, in no set order. Keys include the prefix."""
        with self.explaining("list", prefix):
            if not self.local:
                yield from (file for file in self._objects_under(prefix) if file.key != prefix)
                return
            for parent, _, names in os.walk(self.local / prefix, onerror=_raise_unless_gone):
                for path in (Path(parent, name) for name in names):
                    with suppress(FileNotFoundError):
                        yield _file_info(path.relative_to(self.url).as_posix(), path.stat())

    def _objects_under(self, prefix: str) -> Iterator[FileInfo]:
        hashes = array("q")
        try:
            for page in self.objects.list(prefix or None, chunk_size=1000):
                hashes.extend(hash(item["path"]) for item in page)
                yield from map(_object_info, page)
        except InvalidPathError:
            listed, seen = map(_object_info, s3.list_any_keys(self.url, prefix)), set(hashes)
            yield from (file for file in listed if hash(file.key) not in seen)

    def remove(self, *keys: str) -> None:
        """Delete files, if they are there."""
        with self.explaining("delete", keys[0] if len(keys) == 1 else ""):
            if self.local:
                for key in keys:
                    (self.local / key).unlink(missing_ok=True)
            elif keys:
                self.objects.delete(keys)

    def delete(self, prefix: str) -> None:
        """Remove everything under a prefix."""
        with self.explaining("delete", prefix):
            if not self.local:
                for page in self.objects.list(prefix, chunk_size=1000):
                    self.objects.delete([item["path"] for item in page])
            elif (self.local / prefix).exists():
                shutil.rmtree(self.local / prefix)


class _ObjectFile(io.RawIOBase):
    """obstore's own reader is not enough of a file for Arrow."""

    def __init__(self, folder: Folder, key: str) -> None:
        self._folder, self._key, self._size, self._position = folder, key, folder.size(key), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = (0, self._position, self._size)[whence] + offset
        if position < 0:
            raise OSError(errno.EINVAL, "cannot seek to before the start")
        self._position = position
        return position

    def _take(self, most: int) -> bytes:
        length = max(min(most, self._size - self._position), 0)
        data = self._folder.get_ranges(self._key, [self._position], length)
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self._take(self._size)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def error_kind(error: Exception) -> type[LcmdError]:
    """What to raise for a failure of the disk or the service."""
    if isinstance(error, PermissionError | PermissionDeniedError):
        return RefusedError
    passing = error.errno in _OUTAGES if isinstance(error, OSError) else False
    return TransientError if passing or s3.may_pass(error) else LcmdError


def _file_info(key: str, status: os.stat_result) -> FileInfo:
    return FileInfo(key, status.st_size, str(status.st_mtime_ns))


def _object_info(item: Any) -> FileInfo:
    return FileInfo(item["path"], item["size"], str(item["e_tag"]).strip('"'))


def _raise_unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _create(path: Path, temporary: Path) -> None:
    try:
        path.hardlink_to(temporary)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        # exFAT and some shares have no hard links. There the store's lock alone keeps order.
        if path.exists():
            raise FileExistsError(path) from None
        temporary.replace(path)


def _flush(path: Location) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # SMB, FUSE and virtual machines' shares flush files only.
        if error.errno not in _CANNOT_FLUSH or not Path(path).is_dir():
            raise
    finally:
        os.close(descriptor)
