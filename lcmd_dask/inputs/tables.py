"""Named columns, such as labels, from Parquet or as people save them in CSV."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Location
from lcmd_dask.inputs.archives import holds_vector, read_vector
from lcmd_dask.inputs.files import HEAD_LINES, SEPARATORS, EmptyError, Row, Text, open_text, suffix
from lcmd_dask.inputs.headings import ITEM_HEADINGS, plain
from lcmd_dask.inputs.parquet import PARQUET_SUFFIXES, as_text, is_list, is_number, parquet_file

# For each column that a reader wants, the headings that it may have, as `plain` gives them.
Headings = Mapping[str, Sequence[str]]

NUMBER = re.compile(r"\s*[+-]?((\d+(\.\d*|,\d+)?|[.,]\d+)(e[+-]?\d+)?|nan|inf(inity)?)\s*", re.I)
PATH_HEADINGS = ("path", "url", "filepath", "imagepath", "file", "filename", "image")
_DEFUSED_FORMULA = r"^'('*[=+\-@\t\r])"
_ROWS_A_BATCH = 1 << 17
_FEWEST_DIMENSIONS = 8


def restored(cells: Sequence[str]) -> pa.Array:
    """Cells as ids: trimmed, and without the apostrophe that keeps a formula from running."""
    trimmed = pc.utf8_trim_whitespace(pa.array(cells, pa.large_string()))
    return pc.replace_substring_regex(trimmed, _DEFUSED_FORMULA, r"\1")


def composed(text: Any) -> str:
    """One spelling to match by: macOS names files with é as two characters, and people type one."""
    return unicodedata.normalize("NFC", str(text))


def _places(cells: Sequence[str], headings: Headings) -> dict[str, int]:
    names = [plain(cell) for cell in cells]
    found = {what: [names.index(h) for h in hs if h in names] for what, hs in headings.items()}
    return {what: places[0] for what, places in found.items() if places}


def _find_header(text: Text, headings: Headings) -> tuple[list[str], Iterator[Row]] | None:
    """The header and the rows below it. A title may hold the words too, so spaces come last."""
    for separator, glimpse in text.glimpses(SEPARATORS).items():
        if any(len(_places(cells, headings)) == len(headings) for cells in glimpse):
            rows = text.rows(separator)
            for _, cells in islice(rows, HEAD_LINES):
                if len(_places(cells, headings)) == len(headings) and (
                    separator != " " or len(headings) > 1
                ):
                    return cells, rows
    return None


def has_columns(location: Location, headings: Headings) -> bool:
    if suffix(location) in PARQUET_SUFFIXES:
        with parquet_file(location) as file:
            return len(_places(file.schema_arrow.names, headings)) == len(headings)
    with open_text(location) as text:
        return _find_header(text, headings) is not None


def _no_header(location: Location, headings: Headings) -> LcmdError:
    return LcmdError(f"{location}: needs a header with the columns {' and '.join(headings)}")


def _text_batches(location: Location, headings: Headings, optional: Headings) -> Iterator[pa.Table]:
    with open_text(location) as text:
        if (found := _find_header(text, headings)) is None:
            raise _no_header(location, headings)
        header, rows = found
        places = _places(header, {**headings, **optional})
        while batch := list(islice(rows, _ROWS_A_BATCH)):
            batch = [(line, cells) for line, cells in batch if cells != header]
            for line, cells in batch:
                if len(cells) > len(header):
                    raise LcmdError(
                        f"{location}: line {line} has more cells than the header: quote its text"
                    )
                cells += [""] * (len(header) - len(cells))
            columns = {
                what: restored([cells[place] for _, cells in batch])
                for what, place in places.items()
            }
            for what in headings:
                if (row := pc.index(columns[what], "").as_py()) >= 0:
                    raise LcmdError(f"{location}: line {batch[row][0]} has no {what}")
            yield pa.table(columns)


def column_batches(
    location: Location, headings: Headings, optional: Headings | None = None
) -> Iterator[pa.Table]:
    """The wanted columns under the reader's names for them, some rows at a time.

    The header may follow a title, in any letter case. Cells stay text, so `007` is not 7; only
    Parquet's lists and `optional` columns keep their types. An `optional` column may have
    empty cells, or be absent.
    """
    if suffix(location) not in PARQUET_SUFFIXES:
        yield from _text_batches(location, headings, optional or {})
        return
    with parquet_file(location) as file:
        names = file.schema_arrow.names
        if len(_places(names, headings)) < len(headings):
            raise _no_header(location, headings)
        places, first = _places(names, {**headings, **(optional or {})}), 0
        for batch in file.iter_batches(_ROWS_A_BATCH, columns=[names[p] for p in places.values()]):
            columns = {what: batch[names[place]] for what, place in places.items()}
            for what in headings:
                if not is_list(columns[what].type):
                    columns[what] = as_text(columns[what], str(location), what, first)
            first += len(batch)
            yield pa.table(columns)


def _text_columns(
    location: Location, headings: Headings, optional: Headings | None = None
) -> Iterator[dict[str, np.ndarray]]:
    table = None
    for table in column_batches(location, headings, optional):
        try:
            columns = {what: table[what].cast(pa.large_string()) for what in table.column_names}
        except pa.ArrowException as error:
            raise LcmdError(f"{location}: a column does not hold text: {error}") from error
        yield {what: column.fill_null("").to_numpy() for what, column in columns.items()}
    if table is None:
        raise EmptyError(f"{location}: has no rows")


def read_columns(
    location: Location, headings: Headings, optional: Headings | None = None
) -> list[Any]:
    """Whole columns as arrays of `str` objects; None for an `optional` one that is absent."""
    batches = list(_text_columns(location, headings, optional))
    return [
        np.concatenate([batch[what] for batch in batches]) if what in batches[0] else None
        for what in (*headings, *(optional or {}))
    ]


def _id_batches(location: Location) -> Iterator[Iterable[Any]]:
    headings = {"id": ITEM_HEADINGS}
    if holds_vector(location):
        yield read_vector(location)
    elif suffix(location) in PARQUET_SUFFIXES or has_columns(location, headings):
        yield from (batch["id"] for batch in _text_columns(location, headings))
    else:
        with open_text(location) as text:
            if suffix(location) not in (".csv", ".tsv"):
                lines = filter(None, map(str.strip, text.lines()))
                yield from iter(lambda: list(islice(lines, _ROWS_A_BATCH)), [])
                return
            rows = text.rows("\t" if suffix(location) == ".tsv" else ",")
            while batch := [cells for _, cells in islice(rows, _ROWS_A_BATCH)]:
                if any(len(cells) > 1 for cells in batch):
                    raise _no_header(location, headings)
                yield restored([cells[0] for cells in batch]).to_numpy(zero_copy_only=False)


def read_ids(location: Location) -> Iterator[Any]:
    """Names for an input's rows: a table's id column, an array, or else one name a line."""
    return chain.from_iterable(_id_batches(location))


def listed_ids(location: Location) -> list[Any]:
    """The same for a file that may be empty."""
    try:
        return list(read_ids(location))
    except EmptyError:
        return []


def is_manifest(location: Location) -> bool:
    """Whether a table lists files: it has a path column, and nothing that looks like vectors."""
    headings = {"path": PATH_HEADINGS}
    if suffix(location) in PARQUET_SUFFIXES:
        with parquet_file(location) as file:
            schema = file.schema_arrow
        if not _places(schema.names, headings):
            return False
        if any(is_list(kind) and is_number(kind.value_type) for kind in schema.types):
            return False
        return sum(map(is_number, schema.types)) < _FEWEST_DIMENSIONS
    with open_text(location) as text:
        if (found := _find_header(text, headings)) is None:
            return False
        cells = [cell for _, row in islice(found[1], 1) for cell in row]
    return sum(bool(NUMBER.fullmatch(cell)) for cell in cells) < _FEWEST_DIMENSIONS
