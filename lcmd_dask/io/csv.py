"""Read tables in text files, such as CSV and TSV, with any of the usual separators.

The separator is chosen once, from the first lines. `pyarrow.csv` then parses the file a chunk at a
time. It needs every row to have the same number of cells, so a chunk with short rows, blank rows or
runs of spaces goes to the standard library's slower parser, which gives the same cells.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pa_csv

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Location
from lcmd_dask.io.arrow_types import ARROW_TEXT
from lcmd_dask.io.files import NotTextError, open_text
from lcmd_dask.io.headers import NumberedRow, find_named_header, is_number_cell, modal_row_width
from lcmd_dask.io.sheets import HEAD_LINES, Sheet, SheetBlock
from lcmd_dask.io.vector_cells import is_printed_vector
from lcmd_dask.tuning import TUNING

# In order of preference. A space stands for any run of spaces and tabs.
_SEPARATORS = "\t;|, "
# The separator of a file whose every line is one cell.
NO_SEPARATOR = ""
# A longer line is refused, so that a file without line ends cannot fill the memory.
_MAX_LINE_CHARACTERS = 16 << 20
# A chunk is extended by at most this many characters to close a quote.
_MAX_QUOTED_CELL = 1 << 20
# How much of each early line is used to choose the separator.
_CHARACTERS_SNIFFED = 2000
_ROWS_CHECKED_FOR_VECTORS = 8
# A Unicode noncharacter, which is fed to the parser after the last line.
_END_MARKER = "\ufffe"


def _read_lines(file: TextIO, origin: str, first_line: int = 1) -> Iterator[str]:
    """Yield a file's lines, refusing one that is too long or is not text."""
    lines = iter(lambda: file.readline(_MAX_LINE_CHARACTERS), "")
    for number, line in enumerate(lines, first_line):
        if len(line) == _MAX_LINE_CHARACTERS:
            raise LcmdError(
                f"{origin}: line {number} is longer than the limit of "
                f"{_MAX_LINE_CHARACTERS:,} characters"
            )
        if "\0" in line:
            raise NotTextError(f"{origin}: not UTF-8 text: save it as UTF-8")
        yield line


def _split_lines(
    lines: Iterable[str], separator: str, origin: str, first_line: int = 1
) -> Iterator[NumberedRow]:
    """Split lines into cells, leaving out blank rows and the empty cells that end a row."""
    if separator == NO_SEPARATOR:
        yield from ((n, [line.strip()]) for n, line in enumerate(lines, first_line) if line.strip())
        return
    if separator == " ":
        lines = (line.replace("\t", " ") for line in lines)
    # The parser accepts an unclosed quote. The end marker reveals one, by landing in its cell.
    reader = csv.reader(chain(lines, [_END_MARKER]), delimiter=separator, skipinitialspace=True)
    line = first_line
    try:
        for cells in reader:
            if cells == [_END_MARKER]:
                return
            if cells and cells[-1].endswith(_END_MARKER):
                raise csv.Error("it opens a quote that is never closed")
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise LcmdError(f"{origin}: line {line} is not readable: {error}") from error


def _split_loosely(lines: Sequence[str], separator: str) -> list[NumberedRow]:
    """Split each line on its own, and tolerate anything, as the separator may be the wrong one."""
    rows: list[NumberedRow] = []
    for number, line in enumerate(lines, 1):
        with_quote_closed = [line, '"'] if line.count('"') % 2 else [line]
        with suppress(LcmdError):
            rows += _split_lines(with_quote_closed, separator, origin="", first_line=number)
    return rows


def _has_whole_vector(cells: list[str]) -> bool:
    """Return whether any cell of a row holds a whole vector, such as `[0.1, 0.2]`.

    If the row has one cell, the vector needs brackets. A bare list of numbers is an unsplit row.
    """
    vectors = (cell.strip() for cell in cells if is_printed_vector(cell))
    return any(cell[-1] in "]})" or (len(cells) > 1 and cell[0] not in "[{") for cell in vectors)


def _vector_row_width(location: Location, separator: str) -> int:
    """Return the width of an early row if this separator leaves a vector in one cell, or else 0."""
    with suppress(LcmdError), open_text(location) as file:
        rows = _split_lines(_read_lines(file, origin=""), separator, origin="")
        early = [cells for _, cells in islice(rows, _ROWS_CHECKED_FOR_VECTORS)]
        if early and separator != " " and _has_whole_vector(early[-1]):
            return len(early[-1])
    return 0


def _choose_separator(
    location: Location, default: str, wanted: Sequence[str], numbers: bool
) -> str:
    """Choose the separator that shows a header, or else the one that shows the most numbers.

    `wanted` has the headings to look for, and `numbers` says that vectors are expected. With no
    header and no `numbers`, take the first separator that splits most lines, or else `default`. In
    that case, a `default` of NO_SEPARATOR is always kept.
    """
    with open_text(location) as file:
        lines = islice(_read_lines(file, str(location)), HEAD_LINES)
        starts = [line[:_CHARACTERS_SNIFFED] for line in lines]
    splits = {separator: _split_loosely(starts, separator) for separator in _SEPARATORS}

    def shows_header(separator: str) -> bool:
        rows = splits[separator]
        position = find_named_header(rows, wanted)
        if position is None or len(rows[position][1]) < 2:
            return False
        if separator != " ":
            return True
        # A heading such as `File name` is one heading.
        is_one_heading = find_named_header([(1, [" ".join(rows[position][1])])], wanted) == 0
        return not is_one_heading and modal_row_width(rows[position + 1 :]) > 1

    def splits_most_lines(separator: str) -> bool:
        return 2 * sum(len(cells) > 1 for _, cells in splits[separator]) > len(splits[separator])

    def evidence(separator: str) -> tuple[int, ...]:
        """Return a separator's sort key. Its entries are in order of importance."""
        counts = [(sum(map(is_number_cell, c)), sum(map(bool, c))) for _, c in splits[separator]]
        return (
            _vector_row_width(location, separator),
            # By how much numbers outnumber other cells, in the rows where they do.
            sum(max(2 * numeric - filled, 0) for numeric, filled in counts),
            sum(numeric for numeric, _ in counts),
            splits_most_lines(separator),
        )

    headed = [separator for separator in _SEPARATORS if shows_header(separator)]
    if len(headed) == 1:
        return headed[0]
    if headed or numbers:
        best = max(
            [candidate for candidate in headed if candidate != " "] or _SEPARATORS, key=evidence
        )
        # Under a single heading, spaces that do not separate numbers are parts of names.
        is_one_column = best == " " and not evidence(best)[1]
        whole_lines = _split_loosely(starts, NO_SEPARATOR)
        if is_one_column and find_named_header(whole_lines, wanted) is not None:
            return default
        return best
    if default == NO_SEPARATOR:
        return default
    return next(filter(splits_most_lines, _SEPARATORS.strip(" ")), default)


def _decimal_mark(rows: Sequence[list[str]], separator: str) -> str:
    """Return the decimal mark of the first unambiguous number, or else the separator's usual one.

    A number such as 1,200 is ambiguous, because its mark could separate thousands.
    """
    unambiguous = re.compile(r"\s*-?(\d+([.,])(\d\d?|\d{4,})|0([.,])\d+)\s*")
    for match in filter(None, map(unambiguous.fullmatch, chain.from_iterable(rows))):
        if separator != "," or "." in match[0]:
            return match[2] or match[4]
    return "," if separator == ";" else "."


class CsvTable(Sheet):
    """A table in UTF-8 text. `default` is the separator that its suffix stands for."""

    def __init__(
        self, default: str, location: Location, wanted: Sequence[str], numbers: bool
    ) -> None:
        self.separator = _choose_separator(location, default, wanted, numbers)
        super().__init__(str(location), wanted, numbers)
        self.decimal_mark = _decimal_mark(self.first_rows, self.separator)

    def rows(self) -> Iterator[NumberedRow]:
        with open_text(self.origin) as file:
            yield from _split_lines(_read_lines(file, self.origin), self.separator, self.origin)

    def _chunks(self, first_line: int) -> Iterator[tuple[int, str]]:
        """Yield chunks of whole lines, each as its first line's number and its text."""
        with open_text(self.origin) as file:
            for _ in range(first_line - 1):
                file.readline()
            for start in iter(lambda: file.read(TUNING.csv_chunk_characters), ""):
                pieces = [start]
                quotes = start.count('"')
                size = 0
                # Finish the line, and any quoted cell that goes on over more lines.
                for line in _read_lines(file, self.origin, first_line + start.count("\n")):
                    pieces.append(line)
                    quotes += line.count('"')
                    size += len(line)
                    if quotes % 2 == 0 or size > _MAX_QUOTED_CELL:
                        break
                text = "".join(pieces)
                yield first_line, text
                first_line += text.count("\n")

    def blocks(self) -> Iterator[SheetBlock]:
        if self.first_line is None:
            return
        for first_line, text in self._chunks(self.first_line):
            block = self._parse_with_arrow(text, first_line)
            if block:
                yield block
            else:
                yield from self.group_into_blocks(self._split_chunk(text, first_line))

    def _split_chunk(self, text: str, first_line: int) -> Iterator[NumberedRow]:
        lines = (f"{line}\n" for line in text.split("\n"))
        return _split_lines(lines, self.separator, self.origin, first_line)

    def _parse_with_arrow(self, text: str, first_line: int) -> SheetBlock | None:
        """Parse a chunk quickly, or return None if it needs the slower parser.

        Every row must have exactly one cell for each column, and must not repeat the header.
        """
        width = len(self.names)
        # A line that is one cell has no quoting. It is split at a character that text never has.
        quote = False if self.separator == NO_SEPARATOR else '"'
        has_irregular_quotes = quote and (text.count('"') % 2 or ' "' in text)
        if width > TUNING.max_arrow_csv_columns or has_irregular_quotes:
            return None
        if self.separator == " " and any(gap in f"\n{text}" for gap in ("  ", "\t", "\n ")):
            return None
        data = text.encode()
        names = [str(position) for position in range(width)]
        try:
            table = pa_csv.read_csv(
                pa.BufferReader(data),
                pa_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
                pa_csv.ParseOptions(
                    delimiter=self.separator or "\x1f", quote_char=quote, newlines_in_values=True
                ),
                pa_csv.ConvertOptions(
                    column_types=dict.fromkeys(names, ARROW_TEXT), check_utf8=False
                ),
            )
        except pa.ArrowInvalid:
            return None
        chunks = [chunk for column in table.columns for chunk in column.chunks]
        cells = pc.utf8_trim_whitespace(pa.chunked_array(chunks, ARROW_TEXT).combine_chunks())
        grid = np.arange(len(cells), dtype=np.int32).reshape(width, -1).T
        has_text = pc.binary_length(cells).to_numpy().reshape(width, -1).any(axis=0)
        heading = max(self.names, key=len)
        under_heading = cells.take(grid[:, self.names.index(heading)])
        may_repeat_header = heading and pc.any(pc.ends_with(under_heading, heading)).as_py()
        if not len(grid) or not has_text.all() or may_repeat_header:
            return None
        return SheetBlock(cells, grid, lambda: [n for n, _ in self._split_chunk(text, first_line)])
