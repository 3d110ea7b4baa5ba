"""A user's file on this machine's disk, and the rows of cells that its text holds."""

import csv
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path, PurePath
from typing import TextIO

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, Location, names_in

# A space stands for any run of spaces and tabs.
SEPARATORS = "\t;|, "
HEAD_LINES = 64
_GLIMPSE = 2000
# Only the name of a dataset in HDF5 has slashes.
_PICKED = re.compile(
    r"(.*\.(?:npz|mat|safetensors|parquet|pq|csv|tsv|txt|tab|dat)):([^/]+)"
    r"|(.*\.(?:h5|hdf5|hdf)):/?(.+)",
    re.I | re.S,
)
_LONGEST_LINE = 16 << 20

# A line's number, and its cells up to the last that is not empty.
Row = tuple[int, list[str]]


class EmptyError(LcmdError):
    """A file has no rows, which is a fault unless it lists changes."""


def suffix(location: Location) -> str:
    return PurePath(location).suffix.lower()


def picked(location: Location) -> tuple[str, str | None]:
    """FILE:NAME or FOLDER:NAME in its two parts. A name that exists as it is picks nothing."""
    text = os.fspath(location)
    if ":" not in text.rpartition("://")[2] or os.path.lexists(text):
        return text, None
    if match := _PICKED.fullmatch(text):
        return match[1] or match[3], match[2] or match[4]
    folder, _, name = text.rpartition(":")
    is_pick = name and "/" not in name and folder and names_in(folder)
    return (folder, name) if is_pick else (text, None)


@contextmanager
def on_disk(location: Location) -> Iterator[Path]:
    """The file itself, or for a URL a temporary copy."""
    folder, key = Folder.holding(location)
    if not folder.size(key):
        raise EmptyError(f"{location}: the file is empty")
    with folder.explaining("read", key):
        if folder.local:
            yield folder.local / key
            return
        with tempfile.TemporaryDirectory(prefix="lcmd-") as scratch:
            with Path(scratch, "copy").open("wb") as copy:
                shutil.copyfileobj(folder.open(key), copy, 8 << 20)
            yield Path(copy.name)


class Text:
    """A UTF-8 file that can be read any number of times, one reading after another."""

    def __init__(self, file: TextIO, origin: str) -> None:
        self._file, self.origin = file, origin

    def whole(self) -> str:
        self._file.seek(0)
        return self._file.read()

    def lines(self) -> Iterator[str]:
        self._file.seek(0)
        for number, line in enumerate(iter(partial(self._file.readline, _LONGEST_LINE), ""), 1):
            if len(line) == _LONGEST_LINE:
                raise LcmdError(
                    f"{self.origin}: line {number} is longer than the limit of "
                    f"{_LONGEST_LINE:,} characters"
                )
            yield line

    def rows(self, separator: str) -> Iterator[Row]:
        """Blank rows are left out."""
        return self._split(self.lines(), separator)

    def glimpses(self, separators: str = SEPARATORS) -> dict[str, list[list[str]]]:
        """The start of each of the first lines, as each separator would split it."""
        head = [line[:_GLIMPSE] for line in islice(self.lines(), HEAD_LINES)]
        return {
            separator: [cells for line in head for _, cells in self._split(iter([line]), separator)]
            for separator in separators
        }

    def _split(self, lines: Iterator[str], separator: str) -> Iterator[Row]:
        if separator == " ":
            lines = (line.replace("\t", " ") for line in lines)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        number = 1
        try:
            for cells in reader:
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells:
                    yield number, cells
                number = reader.line_num + 1
        except csv.Error as error:
            raise LcmdError(f"{self.origin}: line {number} is not readable: {error}") from error


@contextmanager
def open_text(location: Location) -> Iterator[Text]:
    with on_disk(location) as path, path.open(encoding="utf-8-sig") as file:
        try:
            yield Text(file, str(location))
        except UnicodeDecodeError:
            raise LcmdError(f"{location}: not UTF-8 text: save it as CSV UTF-8") from None
