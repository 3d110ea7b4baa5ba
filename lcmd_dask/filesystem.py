"""Many requests to a disk or a service at a time.

Bytes under a local folder or a bucket's prefix, behind one interface.
"""

import errno
import io
import json
import os
import re
import shutil
import uuid
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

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
from lcmd_dask.ranges import split_batches

T = TypeVar("T")
_AT_ONCE = 32

Location = str | os.PathLike[str]

# Begins the names of short-lived files that tell whether workers share a folder.
PROBE_PREFIX = ".probe-"

# By how their credentials' variables begin. These are only read from.
_OTHER_CLOUDS = {"gs://": "GOOGLE_", "az://": "AZURE_"}
_SCHEMES = ("s3://", *_OTHER_CLOUDS)
_TEMPORARY = re.compile(r"#[0-9a-f]{32}$")
_READ_AHEAD = 1 << 20
_CANNOT_FLUSH = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM)
# What a shared disk answers while its server is away.
_OUTAGES = (errno.ESTALE, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENOTCONN)


def thread_map(function: Callable[..., T], calls: Iterable[tuple], waits: bool = True) -> list[T]:
    """`function(*call)` for each call; on threads, if a call `waits` for more than a cache."""
    calls = list(calls)
    if not waits or len(calls) < 2:
        return [function(*call) for call in calls]
    results: list[T] = []
    context = copy_context()
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        # In batches, so that Ctrl-C does not wait for them all.
        for batch in split_batches(calls, 16 * _AT_ONCE):
            results += pool.map(lambda call: context.copy().run(function, *call), batch)
    return results


class MissingFileError(LcmdError):
    """There is no such file or object."""


class AccessDeniedError(LcmdError):
    """The file may be there, but this job is not given it."""


class WriteConflictError(LcmdError):
    """A conditional write found its key taken or changed."""


class FileInfo(NamedTuple):
    """`stamp` changes when the file does: it is the time of the last write, or the ETag."""

    key: str
    size: int
    stamp: str


def absolute_url(location: Location) -> str:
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
        raise LcmdError(f"{url}: {s3.storage_error_message(error)}") from error


def check_writable_url(url: str) -> None:
    if url.startswith(tuple(_OTHER_CLOUDS)):
        raise LcmdError(f"{url}: {url[:5]} is only for inputs: write to a disk or to s3://")


def list_folder(location: Location) -> list[str]:
    """What a folder holds; nothing, for a file."""
    folder = Folder.at(location)
    return [] if folder.is_file() else folder.list_names()


def is_temporary_file(key: str) -> bool:
    """Whether a write that is under way, or was killed, made this file."""
    return bool(_TEMPORARY.search(key))


@dataclass(frozen=True)
class Folder:
    """A place that holds keys. Every `put` is atomic: a reader sees all of it or none."""

    url: str

    @classmethod
    def at(cls, location: Location) -> "Folder":
        return cls(absolute_url(location))

    @classmethod
    def parent_and_key(cls, location: Location) -> tuple["Folder", str]:
        """The folder of a file, and the file's key in it."""
        parent, key = os.path.split(absolute_url(location))
        if f"{parent}//" in _SCHEMES:
            raise LcmdError(f"{location}: is a bucket, not a file in one")
        return cls(parent), key

    @cached_property
    def local_path(self) -> Path | None:
        return None if self.is_remote else Path(self.url)

    @property
    def object_store(self) -> Any:
        """The client of a folder that is not local."""
        return (
            s3.get_s3_client(self.url) if self.url.startswith("s3://") else _other_cloud(self.url)
        )

    @contextmanager
    def translate_errors(self, action: str, key: str) -> Iterator[None]:
        """Turn a failure of the disk or the service into one line."""
        if action in ("write", "delete"):
            check_writable_url(self.url)
        try:
            yield
        except (BaseError, OSError) as error:
            name, cause = f"{self.url}/{key}".rstrip("/"), s3.storage_error_message(error)
            if isinstance(error, FileExistsError | AlreadyExistsError | PreconditionError):
                raise WriteConflictError(f"{name}: exists already") from error
            absent = isinstance(error, FileNotFoundError) and "NoSuchBucket" not in cause
            if absent and action == "read":
                raise MissingFileError(f"{name}: no such file") from error
            cause = getattr(error, "strerror", None) or cause
            raise classify_storage_error(error)(f"{name}: cannot {action}: {cause}") from error

    def is_file(self) -> bool:
        """Whether the URL names a file and not a folder. Telling needs no right to list."""
        if self.local_path:
            with self.translate_errors("read", ""):
                return self.local_path.is_file()
        if not s3.is_addressable_key(self.url.partition("://")[2].partition("/")[2]):
            return False
        try:
            folder, key = Folder.parent_and_key(self.url)
            # Some tools mark a folder with an empty object of its name.
            return folder.size(key) > 0
        except (MissingFileError, AccessDeniedError):
            return False

    def is_local_folder(self) -> bool:
        with self.translate_errors("read", ""):
            return bool(self.local_path and self.local_path.is_dir())

    def get(self, key: str) -> memoryview:
        with self.translate_errors("read", key):
            if self.local_path:
                with open(f"{self.url}/{key}", "rb", buffering=0) as file:  # noqa: PTH123
                    return memoryview(file.read())
            return memoryview(self.object_store.get(key).bytes())

    def get_ranges(self, key: str, starts: Sequence[int], length: int) -> bytes:
        """`length` bytes from each start, joined. A range ends early at the end of the file."""
        with self.translate_errors("read", key):
            if self.local_path:
                with (self.local_path / key).open("rb") as file:
                    return b"".join(os.pread(file.fileno(), length, start) for start in starts)
            if not length:
                return b""
            lengths = [length] * len(starts)
            return b"".join(self.object_store.get_ranges(key, starts=starts, lengths=lengths))

    def get_spans(self, key: str, spans: Sequence[range]) -> list[memoryview]:
        """As `get_ranges`, but of any lengths, and with no byte fetched that lies between them."""

        def fetch(span: range) -> memoryview:
            try:
                return memoryview(self.object_store.get_range(key, start=span.start, end=span.stop))
            except BaseError as error:
                if s3.is_range_past_end(error):
                    return memoryview(b"")
                raise

        with self.translate_errors("read", key):
            if not self.local_path:
                return thread_map(fetch, zip(spans))
            with open(f"{self.url}/{key}", "rb", buffering=0) as file:  # noqa: PTH123
                return [memoryview(os.pread(file.fileno(), len(s), s.start)) for s in spans]

    def open(self, key: str) -> Any:
        """A seekable binary file, for libraries that read on their own."""
        with self.translate_errors("read", key):
            if self.local_path:
                return (self.local_path / key).open("rb")
            return io.BufferedReader(_ObjectFile(self, key), _READ_AHEAD)

    def info(self, key: str) -> FileInfo:
        with self.translate_errors("read", key):
            if self.local_path:
                return _file_info(key, (self.local_path / key).stat())
            return _object_info(self.object_store.head(key))

    def size(self, key: str) -> int:
        return self.info(key).size

    def put(self, key: str, data: Any, *, exclusive: bool = False, durable: bool = False) -> None:
        """A local folder must exist: a worker that lacks the mount must not make its own.

        A durable write reaches the disk before it shows, as an exclusive one does.
        """
        with self.translate_errors("write", key):
            if not self.local_path:
                mode: Any = "create" if exclusive else "overwrite"
                self.object_store.put(key, data, mode=mode, use_multipart=False)
                return
            with self._replacing(key, exclusive, durable or exclusive) as temporary:
                temporary.write_bytes(data)

    def put_file(self, key: str, source: Path) -> None:
        """Copy a file of any size."""
        with self.translate_errors("write", key):
            if not self.local_path:
                self.object_store.put(key, source)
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
                self.fsync(map(str, Path(key).parents))
        finally:
            temporary.unlink(missing_ok=True)

    @property
    def is_remote(self) -> bool:
        return self.url.startswith(_SCHEMES)

    def fsync(self, keys: Iterable[str]) -> None:
        """Make local files, and the entries of folders, survive a power cut."""
        if self.local_path:
            # Together, so that the file system commits them in a few batches.
            with self.translate_errors("write", ""):
                thread_map(_flush, zip(f"{self.url}/{key}" for key in keys))

    def get_json(self, key: str) -> Any:
        data = bytes(self.get(key))
        try:
            return json.loads(data)
        except (ValueError, RecursionError) as error:
            raise LcmdError(f"{self.url}/{key}: damaged: {error}") from error

    def put_json(self, key: str, value: Any, **how: bool) -> None:
        self.put(key, json.dumps(value, indent=1, allow_nan=False).encode(), **how)

    def list_names(self, prefix: str = "") -> list[str]:
        """The files and folders directly under a prefix."""
        with self.translate_errors("list", prefix):
            if self.local_path:
                try:
                    return sorted(os.listdir(self.local_path / prefix))  # noqa: PTH208
                except (FileNotFoundError, NotADirectoryError):
                    return []
            try:
                listing = self.object_store.list_with_delimiter(prefix or None)
                paths = [
                    *listing["common_prefixes"],
                    *(each["path"] for each in listing["objects"]),
                ]
            except InvalidPathError:
                paths = [file.key for file in self.list_files(prefix)]
            # The console's folders are keys too, which are listed under the folder's own path.
            inside = (path[len(prefix) :].lstrip("/") for path in paths)
            return sorted({path.partition("/")[0] for path in inside if path})

    def list_files(self, prefix: str = "") -> Iterator[FileInfo]:
        """Every file at any depth under a prefix, in no set order. Keys include the prefix."""
        with self.translate_errors("list", prefix):
            if not self.local_path:
                yield from (file for file in self._objects_under(prefix) if file.key != prefix)
                return
            for parent, _, names in os.walk(self.local_path / prefix, onerror=_raise_unless_gone):
                for path in (Path(parent, name) for name in names):
                    with suppress(FileNotFoundError):
                        yield _file_info(path.relative_to(self.url).as_posix(), path.stat())

    def _objects_under(self, prefix: str) -> Iterator[FileInfo]:
        hashes = array("q")
        try:
            for page in self.object_store.list(prefix or None, chunk_size=1000):
                hashes.extend(hash(item["path"]) for item in page)
                yield from map(_object_info, page)
        except InvalidPathError:
            listed, seen = (
                map(_object_info, s3.list_keys_with_botocore(self.url, prefix)),
                set(hashes),
            )
            yield from (file for file in listed if hash(file.key) not in seen)

    def delete_files(self, *keys: str) -> None:
        """Delete files, if they are there."""
        with self.translate_errors("delete", keys[0] if len(keys) == 1 else ""):
            if self.local_path:
                for key in keys:
                    (self.local_path / key).unlink(missing_ok=True)
            elif keys:
                self.object_store.delete(keys)

    def delete_prefix(self, prefix: str) -> None:
        """Remove everything under a prefix."""
        with self.translate_errors("delete", prefix):
            if not self.local_path:
                for page in self.object_store.list(prefix, chunk_size=1000):
                    self.object_store.delete([item["path"] for item in page])
            elif (self.local_path / prefix).exists():
                shutil.rmtree(self.local_path / prefix)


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


def classify_storage_error(error: Exception) -> type[LcmdError]:
    """What to raise for a failure of the disk or the service."""
    if isinstance(error, PermissionError | PermissionDeniedError):
        return AccessDeniedError
    passing = error.errno in _OUTAGES if isinstance(error, OSError) else False
    return TransientError if passing or s3.is_transient_s3_error(error) else LcmdError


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
