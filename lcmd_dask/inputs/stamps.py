"""Proof that an input's files are still the ones that were opened."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lcmd_dask.errors import TransientError
from lcmd_dask.folders import Folder, Location, MissingError, absolute
from lcmd_dask.threads import at_once


class ChangedError(TransientError):
    """An input was replaced or written to between two reads."""

    @classmethod
    def of(cls, origin: str) -> "ChangedError":
        return cls(f"{origin}: changed while it was being read: run again once it is complete")


def _state(url: str) -> str:
    """Hidden files come and go, and hold no rows; `.zarray` does."""
    folder = Folder(url)
    try:
        if folder.is_file():
            parent, key = Folder.holding(url)
            files = [parent.info(key)]
        else:
            files = [f for f in folder.files() if "/." not in f"/{f.key}" or ".zarray" in f.key]
        # A copy that keeps the time is still another file, and a link may lead to a new folder.
        inode = Path(url).stat().st_ino if folder.local else 0
    except (MissingError, FileNotFoundError, NotADirectoryError):
        return ""
    return hashlib.sha256(repr([inode, sorted(files)]).encode()).hexdigest()


@dataclass(frozen=True)
class Stamp:
    """The state of a file, or of all in a folder. Take it before the file is opened."""

    origin: str
    url: str
    state: str


def stamps_of(locations: Sequence[Location]) -> tuple[Stamp, ...]:
    urls = list(map(absolute, locations))
    return tuple(map(Stamp, map(str, locations), urls, at_once(_state, zip(urls))))


def outdated(stamps: Sequence[Stamp]) -> list[Stamp]:
    states = at_once(_state, zip(stamp.url for stamp in stamps))
    return [stamp for stamp, state in zip(stamps, states, strict=True) if state != stamp.state]


def _confirm(stamps: Sequence[Stamp]) -> None:
    for stamp in outdated(stamps):
        raise ChangedError.of(stamp.origin)


@contextmanager
def unchanged(stamps: Sequence[Stamp]) -> Iterator[None]:
    """Refuse what the block has read if a file has changed, which also explains any error in it."""
    try:
        yield
    except TransientError:
        raise
    except Exception:
        _confirm(stamps)
        raise
    _confirm(stamps)
