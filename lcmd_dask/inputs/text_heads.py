"""The start of a table of numbers in text: its separator, its header, and its columns' types."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

import pyarrow as pa

from lcmd_dask.errors import LcmdError
from lcmd_dask.inputs.arrow_types import is_printed_vector
from lcmd_dask.inputs.columns import Table
from lcmd_dask.inputs.files import HEAD_LINES, SEPARATORS, EmptyError, Row, Text
from lcmd_dask.inputs.headings import ITEM_HEADINGS, is_key, plain
from lcmd_dask.inputs.reading import ANY, Wanted
from lcmd_dask.settings import MOST_DIMENSIONS

NUMBER = re.compile(r"\s*[+-]?((\d+(\.\d*|,\d+)?|[.,]\d+)(e[+-]?\d+)?|nan|inf(inity)?)\s*", re.I)
# What belongs in a column of numbers even if it cannot be read: it is refused, not passed over.
_MEANT_AS_NUMBER = re.compile(
    r"\W*\d[\W\de]*|\s*(#?n/?a|null|none|[+-]?(nan|inf)|#\S+[!?])\s*", re.I
)
_WHOLE = re.compile(r"\s*\d+\s*")
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[/.]\d\d?[/.]\d{4}")
_CELLS_AT_ONCE = 1 << 18
_ROWS_TO_DOUBT = 8
_FEWEST_NUMBERED = 4


def is_number(cell: str) -> bool:
    return NUMBER.fullmatch(cell) is not None


def numbers_in(cells: Sequence[str]) -> int:
    return sum(bool(_MEANT_AS_NUMBER.fullmatch(c) or is_printed_vector(c)) for c in cells)


def _has_vector(cells: list[str]) -> bool:
    """A lone cell needs brackets: without, it is a line that another separator would split."""
    vectors = (cell.strip() for cell in cells if is_printed_vector(cell))
    return any(cell[-1] in "]})" or (len(cells) > 1 and cell[0] not in "[{") for cell in vectors)


def _separator(text: Text) -> str:
    """One that leaves whole vectors in cells, or else the most numbers and the least else."""
    splits = {}
    for separator in SEPARATORS.strip(" "):
        with suppress(LcmdError):
            rows = [cells for _, cells in islice(text.rows(separator), _ROWS_TO_DOUBT)]
            if rows and _has_vector(rows[-1]):
                splits[separator] = len(rows[-1])
    if splits:
        return max(splits, key=splits.__getitem__)

    def merit(rows: list[list[str]]) -> tuple[int, int]:
        counts = [(sum(map(is_number, cells)), sum(map(bool, cells))) for cells in rows]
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
    return any(list(cells) == [str(n + first) for n in range(len(cells))] for first in (0, 1))


def _heads_columns(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row of numbers is a header after all, as pandas writes it or a matrix has it."""
    if not below or not all(_WHOLE.fullmatch(cell) for cell in cells if is_number(cell)):
        return False
    if any(plain(cell) in ITEM_HEADINGS for cell in cells) or (not cells[0] and below[0][0]):
        return True
    numbers = [cell.strip() for cell in cells if is_number(cell)]
    beneath = [other for cell, other in zip(cells, below[0], strict=False) if is_number(cell)]
    fractions = not all(map(_WHOLE.fullmatch, beneath))
    if fractions and len(numbers) >= _FEWEST_NUMBERED:
        return _counts_up(sorted(numbers, key=int))
    if len(numbers) < 2 or not _counts_up(numbers):
        return False
    if fractions:
        return len(numbers) == len(cells)
    # The distances among points on a line begin like this too, but their diagonal is zero.
    return len(numbers) >= _ROWS_TO_DOUBT and beneath[1:2] != ["0"]


def _is_word2vec(head: list[Row]) -> bool:
    """Whether the first line is the count and the width of the named vectors below."""
    (_, first), *others = head
    numbers = len(first) == 2 and all(map(_WHOLE.fullmatch, first)) and int(first[1]) > 1
    return bool(numbers and others) and all(len(c) == int(first[1]) + 1 for _, c in others)


def _split_header(head: list[Row], origin: str) -> tuple[list[str], list[Row]]:
    """The header, which is empty if there is none, and the rows below it and any title."""
    counts = [numbers_in(cells) for _, cells in head]
    if not any(counts):
        # Without numbers, the separator is not known.
        rows = (re.split(r"[;|,]", ",".join(cells)) for _, cells in head)
        only_headings = all(any(plain(cell) in ITEM_HEADINGS for cell in row) for row in rows)
        raise (EmptyError if only_headings else LcmdError)(f"{origin}: has no rows of numbers")
    if _is_word2vec(head):
        return ["id", *[""] * int(head[0][1][1])], head[1:]
    usual = max(Counter(filter(None, counts)).items(), key=lambda pair: pair[::-1])[0]
    # An id may be a number in some rows only.
    full = next(n for n, count in enumerate(counts) if count >= max(usual - 1, 1, min(usual, 2)))
    for n in range(max(full - 1, 0), full + 1):
        could = n == full or (counts[n] and len(head[n][1]) >= usual)
        if could and _heads_columns(head[n][1], [cells for _, cells in head[n + 1 :]]):
            return head[n][1], head[n + 1 :]
    words = [n for n in range(full) if not counts[n]]
    wide = [n for n in range(full) if len(head[n][1]) >= usual and 2 * counts[n] < usual]
    named = [n for n in wide if any(plain(cell) in ITEM_HEADINGS for cell in head[n][1])]
    if not wide:
        return [], head[words[-1] + 1 if words else 0 :]
    place = (named or wide)[-1]
    header = head[place][1]
    return header[header[0] == "#" and len(header) > len(head[full][1]) :], head[place + 1 :]


def _typed(cells: Sequence[str], heading: str, first: bool) -> pa.Array:
    """A column's first cells. Only a key's values matter, so those of fractions are left out."""
    if not (filled := [text for cell in cells if (text := cell.strip())]):
        return pa.nulls(len(cells))
    if (named := is_key(heading)) or first:
        numbers = sum(map(is_number, filled))
        numeric = numbers == len(filled) if named else 2 * numbers > len(filled)
        numeric &= not any(re.fullmatch(r"0\d+", cell) for cell in filled)
    else:
        numeric = 2 * numbers_in(filled) >= len(filled) and not _DATE.match(filled[0])
    if not numeric or is_printed_vector(filled[0]):
        return pa.array([cell.strip() or None for cell in cells], pa.string())
    if all(re.fullmatch(r"-?\d{1,37}", cell) for cell in filled):
        return pa.array(list(map(int, filled)), pa.decimal128(38, 0))
    return pa.nulls(len(cells), pa.float64())


class TextHead:
    """`header` has a heading, perhaps empty, for every column. `rows` are all those below it."""

    def __init__(self, text: Text) -> None:
        self.origin, self.separator = text.origin, _separator(text)
        rows = text.rows(self.separator)
        header, head = _split_header(_head(rows, text.origin), text.origin)
        self.rows, self._first = chain(head, rows), [cells for _, cells in head]
        width = Counter(map(len, self._first)).most_common(1)[0][0]
        if header and len(header) == width - 1 and not is_number(self._first[0][0]):
            header = ["", *header]  # R gives its row names no heading.
        self.header = header + [""] * (width - len(header))

    def table(self, wanted: Wanted = ANY) -> Table:
        width = len(self.header)
        rows = (cells for cells in self._first if cells != self.header or numbers_in(cells))
        columns = list(zip(*((cells + [""] * width)[:width] for cells in rows), strict=True))
        first = next((place for place, cells in enumerate(columns) if any(cells)), 0)
        typed = [_typed(cells, self.header[n], n == first) for n, cells in enumerate(columns)]
        schema = pa.schema(zip(self.header, (column.type for column in typed), strict=True))
        return Table(self.origin, schema, typed.__getitem__, wanted, text=True)
