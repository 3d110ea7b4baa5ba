"""Vectors and matrices in text, as programs write them and spreadsheets save them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Location
from lcmd_dask.inputs.arrow_types import as_rows, as_values
from lcmd_dask.inputs.columns import Layout, matrix_order
from lcmd_dask.inputs.files import HEAD_LINES, Row, open_text
from lcmd_dask.inputs.headings import plain
from lcmd_dask.inputs.reading import ANY, Wanted
from lcmd_dask.inputs.sources import ArraySource, spooled
from lcmd_dask.inputs.tables import restored
from lcmd_dask.inputs.text_heads import TextHead, is_number, numbers_in
from lcmd_dask.spans import batched, spans

_SUMMARIES = ("total", "totals", "grandtotal", "sum", "average", "mean")
_CELLS_AT_ONCE = 1 << 18


@dataclass
class _Reader:
    """Turns rows into numbers, and keeps their ids and what it learns of the decimal mark."""

    origin: str
    header: list[str]
    layout: Layout
    # The mark that this file's separator makes likelier to group thousands than to end them.
    doubtful: str
    ids: list[str] = field(default_factory=list)
    columns: dict[str, list[str]] = field(default_factory=dict)
    marks: dict[str, str] = field(default_factory=dict)
    settled: bool = False
    count: int = 0

    def blocks(self, rows: Iterator[Row]) -> Iterator[np.ndarray]:
        header, size = self.header, _CELLS_AT_ONCE // (len(self.header) + self.layout.width) + 1
        rows = (row for row in rows if row[1] != header or numbers_in(header))
        for batch in batched(rows, size):
            yield self._block(batch)
            self.count += len(batch)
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
        row, column = divmod(number, len(self.layout.vector))
        (line, cells), place = batch[row], self.layout.vector[column]
        shown = repr(cell) if (cell := cells[place].strip()) else "the cell"
        return f"{shown} (line {line}, column {self.header[place].strip() or place + 1!r})"

    def _block(self, batch: list[Row]) -> np.ndarray:
        layout, width = self.layout, len(self.header)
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
        if layout.packed:
            vectors = pa.array([cells[layout.vector[0]] for _, cells in batch], pa.large_string())
            return as_rows([vectors], layout.width, self.origin, self.count)
        texts = np.array([cells for _, cells in batch], object)[:, layout.vector].ravel().tolist()
        joined = "\n".join(texts)
        numbers = [text.replace(",", ".") for text in texts] if "," in joined else texts
        try:
            values = np.array(numbers, np.float64)
        except ValueError:
            values = np.array([text if is_number(text) else "nan" for text in numbers], np.float64)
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
    if (order := matrix_order(list(headings), ids)) is None:
        return values, ids
    parts = spans(len(values), HEAD_LINES)
    return spooled(values[rows.start : rows.stop, order] for rows in parts), ids


def open_number_table(location: Location, wanted: Wanted = ANY) -> ArraySource:
    """Read the file once, into a temporary one that blocks of rows can be taken from."""
    origin = str(location)
    with open_text(location) as text:
        layout = (head := TextHead(text)).table(wanted).layout()
        reader = _Reader(origin, head.header, layout, "." if head.separator == ";" else ",")
        values = spooled(reader.blocks(head.rows))
    ids = restored(reader.ids).to_numpy(zero_copy_only=False) if reader.ids else None
    if len(values) == len(layout.vector):
        headings = restored([head.header[place] for place in layout.vector])
        values, ids = _as_matrix(values, ids, headings.to_numpy(zero_copy_only=False))
    columns = {name: as_values(restored(own), origin) for name, own in reader.columns.items()}
    return ArraySource(origin, values.shape, values, ids, columns, reading=layout.reading)
