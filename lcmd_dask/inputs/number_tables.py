"""Vectors and matrices in text, as programs write them and spreadsheets save them."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Location
from lcmd_dask.inputs.files import HEAD_LINES, EmptyError, Row, Text, open_text
from lcmd_dask.inputs.headings import ITEM_HEADINGS, id_column, is_bookkeeping, places_of, plain
from lcmd_dask.inputs.parquet import as_values
from lcmd_dask.inputs.sources import ArraySource, spooled
from lcmd_dask.inputs.tables import NUMBER, restored
from lcmd_dask.settings import MOST_DIMENSIONS
from lcmd_dask.spans import spans

log = logging.getLogger(__name__)

# What belongs in a column of numbers even if it cannot be read: it is refused, not passed over.
_MEANT_AS_NUMBER = re.compile(
    r"\W*\d[\W\de]*|\s*(#?n/?a|null|none|[+-]?(nan|inf)|#\S+[!?])\s*", re.I
)
_WHOLE = re.compile(r"\s*\d+\s*")
_SUMMARIES = ("total", "totals", "grandtotal", "sum", "average", "mean")
_CELLS_AT_ONCE = 1 << 18
_ROWS_TO_DOUBT = 8


def _is_number(cell: str) -> bool:
    return NUMBER.fullmatch(cell) is not None


def _numbers_in(cells: Sequence[str]) -> int:
    return sum(_MEANT_AS_NUMBER.fullmatch(cell) is not None for cell in cells)


def _separator(text: Text) -> str:
    """The one that leaves the most numbers and the least else."""

    def merit(rows: list[list[str]]) -> tuple[int, int]:
        counts = [(sum(map(_is_number, cells)), sum(map(bool, cells))) for cells in rows]
        return sum(max(2 * good - all_, 0) for good, all_ in counts), sum(g for g, _ in counts)

    glimpses = text.glimpses()
    return max(glimpses, key=lambda separator: merit(glimpses[separator]))


def _head(rows: Iterator[Row], origin: str) -> list[Row]:
    head: list[Row] = []
    for line, cells in islice(rows, HEAD_LINES):
        if len(cells) > MOST_DIMENSIONS + HEAD_LINES:
            raise LcmdError(
                f"{origin}: line {line} has {len(cells):,} cells; the limit is "
                f"{MOST_DIMENSIONS:,} dimensions"
            )
        head.append((line, cells))
        if len(head) >= _ROWS_TO_DOUBT and len(head) * len(cells) > _CELLS_AT_ONCE:
            break
    return head


def _counts_up(cells: Sequence[str]) -> bool:
    """Whether the cells are 0, 1, 2… or 1, 2, 3…"""
    texts = [cell.strip() for cell in cells]
    return any(texts == [str(n + first) for n in range(len(texts))] for first in (0, 1))


def _heads_columns(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row of numbers is a header after all, as pandas writes it or a matrix has it."""
    if not below or not all(_WHOLE.fullmatch(cell) for cell in cells if _is_number(cell)):
        return False
    if any(plain(cell) in ITEM_HEADINGS for cell in cells) or (not cells[0] and below[0][0]):
        return True
    if len(cells) < 2 or not _counts_up(cells):
        return False
    if not all(map(_WHOLE.fullmatch, below[0])):
        return True
    # The distances among points on a line begin like this too, but their diagonal is zero.
    return len(cells) >= _ROWS_TO_DOUBT and below[0][1:2] != ["0"]


def _split_header(head: list[Row], origin: str) -> tuple[list[str], list[Row]]:
    """The header, which is empty if there is none, and the rows below it and any title."""
    counts = [_numbers_in(cells) for _, cells in head]
    if not any(counts):
        # Without numbers, the separator is not known.
        rows = (re.split(r"[;|,]", ",".join(cells)) for _, cells in head)
        only_headings = all(any(plain(cell) in ITEM_HEADINGS for cell in row) for row in rows)
        raise (EmptyError if only_headings else LcmdError)(f"{origin}: has no rows of numbers")
    usual = max(Counter(filter(None, counts)).items(), key=lambda pair: pair[::-1])[0]
    # An id may be a number in some rows only.
    full = next(n for n, count in enumerate(counts) if count >= max(usual - 1, 1, min(usual, 2)))
    if _heads_columns(head[full][1], [cells for _, cells in head[full + 1 :]]):
        return head[full][1], head[full + 1 :]
    words = [n for n in range(full) if not counts[n]]
    wide = [n for n in range(full) if len(head[n][1]) >= usual and 2 * counts[n] < usual]
    named = [n for n in wide if any(plain(cell) in ITEM_HEADINGS for cell in head[n][1])]
    if not wide:
        return [], head[words[-1] + 1 if words else 0 :]
    place = (named or wide)[-1]
    header = head[place][1]
    return header[header[0] == "#" and len(header) > len(head[full][1]) :], head[place + 1 :]


def _unnamed_ids(first: list[str], others: list[str], origin: str) -> bool:
    """Whether a first column that no heading explains holds ids. `others` is a row's rest."""
    if 2 * sum(map(_is_number, first)) <= len(first):
        return True
    if any(re.fullmatch(r"0\d+", cell.strip()) for cell in first):
        return True
    if not others or not all(map(_WHOLE.fullmatch, first)) or len(set(first)) < len(first):
        return False
    fractions = not all(re.fullmatch(r"\s*-?\d+\s*", cell) for cell in others)
    if _counts_up(first) and len(first) > 1 and (fractions or len(first) >= _ROWS_TO_DOUBT):
        return not _counts_up([first[0], *others])
    if fractions and len(first) >= _ROWS_TO_DOUBT:
        raise LcmdError(
            f"{origin}: the first column could hold ids or values: give it the heading 'id', "
            "or write its values with decimals"
        )
    return False


@dataclass(frozen=True)
class _Layout:
    """`header` has a heading, perhaps empty, for every column; `values` are the numbers' places."""

    header: list[str]
    ids: int | None
    values: list[int]
    apart: dict[str, int]

    @classmethod
    def of(
        cls, header: list[str], rows: list[list[str]], names: Iterable[str], origin: str
    ) -> "_Layout":
        width = Counter(map(len, rows)).most_common(1)[0][0]
        if header and len(header) == width - 1 and not _is_number(rows[0][0]):
            header = ["", *header]  # R gives its row names no heading.
        width = max(width, len(header))
        headed, header = bool(header), (header + [""] * width)[:width]
        columns = [[cell for cell in column if cell.strip()] for column in _columns(rows, width)]
        apart = places_of(names, header)
        filled = [p for p in range(width) if columns[p] and p not in apart.values()] or [0]
        numeric = [p for p in filled if 2 * _numbers_in(columns[p]) >= len(columns[p])]
        ids, first = id_column(header, origin), filled[0]
        if ids is None and not is_bookkeeping(header[first]):
            others = [columns[place][0] for place in numeric if place != first]
            if (headed and not header[first]) or _unnamed_ids(columns[first], others, origin):
                ids = first
                log.info(f"{origin}: its first column is read as ids")
        values = [p for p in numeric if p != ids and not is_bookkeeping(header[p])]
        layout = cls(header, ids, values, apart)
        if not values:
            raise LcmdError(f"{origin}: has no columns of numbers")
        spare = set(range(width)) - {ids, *values, *apart.values()}
        if left := [layout.name(p) for p in sorted(spare) if header[p] or columns[p]]:
            log.warning(f"{origin}: left out {', '.join(left)}: labels, text or no values")
        return layout

    def name(self, place: int) -> str:
        heading = self.header[place].strip()
        return f"column {heading!r}" if heading else f"column {place + 1}"


def _columns(rows: list[list[str]], width: int) -> Iterator[tuple[str, ...]]:
    return zip(*((cells + [""] * width)[:width] for cells in rows), strict=True)


@dataclass
class _Reader:
    """Turns rows into numbers, and keeps their ids and what it learns of the decimal mark."""

    origin: str
    layout: _Layout
    # The mark that this file's separator makes likelier to group thousands than to end them.
    doubtful: str
    ids: list[str] = field(default_factory=list)
    columns: dict[str, list[str]] = field(default_factory=dict)
    marks: dict[str, str] = field(default_factory=dict)
    settled: bool = False

    def blocks(self, rows: Iterator[Row]) -> Iterator[np.ndarray]:
        header = self.layout.header
        rows = (row for row in rows if row[1] != header or _numbers_in(header))
        while batch := list(islice(rows, _CELLS_AT_ONCE // len(header) + 1)):
            yield self._block(batch)
            line, last = batch[-1]
        if any(plain(cell) in _SUMMARIES for cell in last):
            raise LcmdError(
                f"{self.origin}: line {line} is a row of totals, not an item: delete it"
            )
        if self.doubtful in self.marks and not self.settled:
            raise LcmdError(
                f"{self.origin}: {self.marks[self.doubtful]} could have decimals or thousands: "
                "save it without thousands separators, or with more decimals"
            )

    def _where(self, batch: list[Row], number: int) -> str:
        row, column = divmod(number, len(self.layout.values))
        (line, cells), place = batch[row], self.layout.values[column]
        shown = repr(cell) if (cell := cells[place].strip()) else "the cell"
        return f"{shown} (line {line}, {self.layout.name(place)})"

    def _block(self, batch: list[Row]) -> np.ndarray:
        layout, width = self.layout, len(self.layout.header)
        for line, cells in batch:
            if len(cells) > width:
                raise LcmdError(
                    f"{self.origin}: line {line} has {len(cells)} cells, and the table has "
                    f"{width} columns"
                )
            cells += [""] * (width - len(cells))
            if layout.ids is not None:
                if not cells[layout.ids].strip():
                    raise LcmdError(f"{self.origin}: line {line} has no id")
                self.ids.append(cells[layout.ids])
        for name, place in layout.apart.items():
            self.columns.setdefault(name, []).extend(cells[place] for _, cells in batch)
        texts = np.array([cells for _, cells in batch], object)[:, layout.values].ravel().tolist()
        joined = "\n".join(texts)
        numbers = [text.replace(",", ".") for text in texts] if "," in joined else texts
        try:
            values = np.array(numbers, np.float64)
        except ValueError:
            values = np.array([text if _is_number(text) else "nan" for text in numbers], np.float64)
        for number in np.flatnonzero(~np.isfinite(values))[:1]:
            cause = "is not a finite, plain number" if texts[number].strip() else "is empty"
            raise LcmdError(f"{self.origin}: {self._where(batch, number)} {cause}")
        self._note_marks(batch, texts, joined)
        return values.reshape(len(batch), -1)

    def _note_marks(self, batch: list[Row], texts: list[str], joined: str) -> None:
        for mark in ".,":
            if mark not in self.marks and mark in joined:
                first = next(number for number, text in enumerate(texts) if mark in text)
                self.marks[mark] = self._where(batch, first)
        if len(self.marks) == 2:
            raise LcmdError(
                f"{self.origin}: has both {' and '.join(self.marks.values())}: save it with one "
                "decimal mark and without thousands separators"
            )
        if not self.settled and self.doubtful in joined:
            grouped = re.compile(rf"\s*[+-]?[1-9]\d?\d?[{self.doubtful}]\d\d\d\s*")
            self.settled = any(self.doubtful in t and not grouped.fullmatch(t) for t in texts)


def _as_matrix(values: np.ndarray, ids: np.ndarray | None, headings: np.ndarray) -> tuple:
    """A square table's headings name its rows too, and its columns follow the rows' order."""
    if ids is None:
        peaks = values[:HEAD_LINES].argmax(axis=1) == np.arange(min(len(values), HEAD_LINES))
        is_matrix = peaks.all() or not values.diagonal().any()
        return values, headings if is_matrix and all(headings) else None
    places = {heading: place for place, heading in enumerate(headings)}
    if np.array_equal(ids, headings) or set(ids) != set(places):
        return values, ids
    order, parts = [places[item] for item in ids], spans(len(values), HEAD_LINES)
    return spooled(values[rows.start : rows.stop, order] for rows in parts), ids


def open_number_table(location: Location, apart: Iterable[str] = ()) -> ArraySource:
    """Read the file once, into a temporary one that blocks of rows can be taken from."""
    origin = str(location)
    with open_text(location) as text:
        separator = _separator(text)
        rows = text.rows(separator)
        header, head = _split_header(_head(rows, origin), origin)
        layout = _Layout.of(header, [cells for _, cells in head], apart, origin)
        reader = _Reader(origin, layout, "." if separator == ";" else ",")
        values = spooled(reader.blocks(chain(head, rows)))
    ids = restored(reader.ids).to_numpy(zero_copy_only=False) if reader.ids else None
    if values.shape[0] == values.shape[1]:
        headings = restored([layout.header[place] for place in layout.values])
        values, ids = _as_matrix(values, ids, headings.to_numpy(zero_copy_only=False))
    columns = {name: as_values(restored(own), origin) for name, own in reader.columns.items()}
    return ArraySource(origin, values.shape, values, ids, columns)
