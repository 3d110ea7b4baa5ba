"""Access to the bytes and the text of users' files, and a check that they have not changed."""

import hashlib
import io
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from lcmd_dask.errors import LcmdError, TransientError
from lcmd_dask.folders import Folder, Location, MissingError, absolute
from lcmd_dask.threads import at_once


class EmptyError(LcmdError):
    """A file has no rows. That is a fault, unless the file is a list of changes."""


class NotTextError(LcmdError):
    """A file that should be text is not UTF-8."""


class DamagedFileError(LcmdError):
    """A file is truncated, or is not of the format that its name says."""


class ChangedError(TransientError):
    """An input was replaced or written to between two reads."""

    @classmethod
    def of(cls, origin: str) -> "ChangedError":
        return cls(f"{origin}: changed while it was being read: run again once it is complete")


def _locate_nonempty(location: Location) -> tuple[Folder, str]:
    folder, key = Folder.holding(location)
    if not folder.size(key):
        raise EmptyError(f"{location}: the file is empty")
    return folder, key


@contextmanager
def local_path(location: Location) -> Iterator[Path]:
    """Yield the path of a file. An object in a bucket is copied to a temporary file first."""
    folder, key = _locate_nonempty(location)
    with folder.explaining("read", key):
        if folder.local:
            yield folder.local / key
            return
        with tempfile.TemporaryDirectory(prefix="lcmd-") as scratch:
            path = Path(scratch, "copy")
            with path.open("wb") as copy:
                shutil.copyfileobj(folder.open(key), copy, 8 << 20)
            yield path


@contextmanager
def open_text(location: Location) -> Iterator[TextIO]:
    """Open a UTF-8 file, with or without a byte-order mark, and with any line ends."""
    folder, key = _locate_nonempty(location)
    with folder.explaining("read", key), io.TextIOWrapper(folder.open(key), "utf-8-sig") as file:
        try:
            yield file
        except UnicodeDecodeError:
            raise NotTextError(f"{location}: not UTF-8 text: save it as UTF-8") from None


@contextmanager
def reporting_damage(location: Location, kind: str, *errors: type[Exception]) -> Iterator[None]:
    """Turn the `errors` that a library raises for a damaged file into a `DamagedFileError`."""
    damage: tuple[type[Exception], ...] = (OSError, EOFError, ValueError, RecursionError, *errors)
    try:
        yield
    except LcmdError:
        raise
    except damage as error:
        message = f"{location}: truncated, or not readable as {kind}: {error}"
        raise DamagedFileError(message.splitlines()[0]) from error


@dataclass(frozen=True)
class Stamp:
    """A digest of the size and time of a file, or of all the files in a folder.

    Take it before the file is opened.
    """

    origin: str
    url: str
    state: str


def _state(url: str) -> str:
    folder = Folder(url)
    try:
        if folder.is_file():
            parent, key = Folder.holding(url)
            files = [parent.info(key)]
        else:
            # Hidden files come and go and hold no rows, except for zarr's own.
            files = [f for f in folder.files() if "/." not in f"/{f.key}" or ".zarray" in f.key]
        # A copy that keeps the time is still another file, and a link may lead to a new folder.
        inode = Path(url).stat().st_ino if folder.local else 0
    except (MissingError, FileNotFoundError, NotADirectoryError):
        return ""
    return hashlib.sha256(repr([inode, sorted(files)]).encode()).hexdigest()


def stamps_of(locations: Sequence[Location]) -> tuple[Stamp, ...]:
    urls = [absolute(location) for location in locations]
    return tuple(map(Stamp, map(str, locations), urls, at_once(_state, zip(urls))))


def outdated(stamps: Sequence[Stamp]) -> list[Stamp]:
    """Return the stamps whose files have changed since they were taken."""
    states = at_once(_state, zip(stamp.url for stamp in stamps))
    return [stamp for stamp, state in zip(stamps, states, strict=True) if state != stamp.state]


def _require_unchanged(stamps: Sequence[Stamp]) -> None:
    changed = outdated(stamps)
    if changed:
        raise ChangedError.of(changed[0].origin)


@contextmanager
def unchanged(stamps: Sequence[Stamp]) -> Iterator[None]:
    """Raise `ChangedError` after the block if a file has changed.

    It also replaces any error from the block, because the change is then the likely cause.
    """
    try:
        yield
    except TransientError:
        raise
    except Exception:
        _require_unchanged(stamps)
        raise
    _require_unchanged(stamps)
