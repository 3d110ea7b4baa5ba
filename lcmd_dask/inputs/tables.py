"""Named columns, such as labels, from Parquet or as people save them in CSV."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Location
from lcmd_dask.inputs.archives import holds_vector, read_vector
from lcmd_dask.inputs.arrow_types import as_text, is_list
from lcmd_dask.inputs.columns import Table
from lcmd_dask.inputs.files import HEAD_LINES, EmptyError, Row, Text, open_text, picked, suffix
from lcmd_dask.inputs.headings import ITEM_HEADINGS, KEY_HEADINGS, is_index, is_key, plain
from lcmd_dask.inputs.parquet import PARQUET_SUFFIXES, parquet_file, table_of
from lcmd_dask.inputs.shard_files import files_under
from lcmd_dask.inputs.text_heads import TextHead
from lcmd_dask.spans import batched

# For each column that a reader wants, the headings that it may have, as `plain` gives them.
Headings = Mapping[str, Sequence[str]]

PATH_HEADINGS = ("path", "url", "filepath", "imagepath", "file", "filename", "image")
_DEFUSED_FORMULA = r"^'('*[=+\-@\t\r])"
_ROWS_A_BATCH = 1 << 17


def restored(cells: Sequence[str]) -> pa.Array:
    """Cells as ids: trimmed, and without the apostrophe that keeps a formula from running."""
    trimmed = pc.utf8_trim_whitespace(pa.array(cells, pa.large_string()))
    return pc.replace_substring_regex(trimmed, _DEFUSED_FORMULA, r"\1")


def composed(text: Any) -> str:
    """One spelling to match by: macOS names files with é as two characters, and people type one."""
    return unicodedata.normalize("NFC", str(text))


def _other_keys(cells: Sequence[str]) -> list[int]:
    """Where no heading is a usual one for ids: one of a key, or else pandas' index."""
    names = [plain(cell) for cell in cells]
    if keys := [names.index(heading) for heading in KEY_HEADINGS if heading in names]:
        return keys
    if len(cells) < 2:
        return []
    keys = [place for place, cell in enumerate(cells) if is_key(cell)]
    return keys if len(keys) == 1 else [n for n, cell in enumerate(cells) if is_index(cell)]


def _places(cells: Sequence[str], headings: Headings) -> dict[str, int]:
    names = [plain(cell) for cell in cells]
    found = {
        what: [names.index(h) for h in own if h in names]
        or (_other_keys(cells) if own is ITEM_HEADINGS else [])
        for what, own in headings.items()
    }
    return {what: own[0] for what, own in found.items() if own}


def _has_all(cells: Sequence[str], headings: Headings) -> bool:
    return len({*_places(cells, headings).values()}) == len(headings)


def _separator(glimpses: Mapping[str, list[list[str]]], headings: Headings) -> str | None:
    """A title may hold the words too, so spaces come last, and never for one heading."""
    for separator, rows in glimpses.items():
        if (separator != " " or len(headings) > 1) and any(_has_all(r, headings) for r in rows):
            return separator
    return None


def _find_header(text: Text, headings: Headings) -> tuple[list[str], Iterator[Row]] | None:
    """The header and the rows below it."""
    rows = (
        text.rows(separator) if (separator := _separator(text.glimpses(), headings)) else iter(())
    )
    return next(((c, rows) for _, c in islice(rows, HEAD_LINES) if _has_all(c, headings)), None)


def parquet_files(location: Location) -> list[str]:
    """The file itself, or a folder's; none for any other location."""
    own = [str(location)] if suffix(location) in PARQUET_SUFFIXES else []
    return files_under(location, PARQUET_SUFFIXES) or own


def _names(schema: pa.Schema) -> list[str]:
    """With none for a column that holds images, unless it has their paths and they are needed."""
    keyed = any(is_key(f.name) and not pa.types.is_nested(f.type) for f in schema)
    return ["?" if keyed and pa.types.is_struct(f.type) else f.name for f in schema]


def first_layout(location: Location, layouts: Iterable[Headings]) -> Headings | None:
    """The first of several sets of headings that a table has all of."""
    if files := parquet_files(location):
        with parquet_file(files[0]) as file:
            glimpses = {",": [_names(file.schema_arrow)]}
    else:
        with open_text(location) as text:
            glimpses = text.glimpses()
    return next((headings for headings in layouts if _separator(glimpses, headings)), None)


def has_columns(location: Location, headings: Headings) -> bool:
    return first_layout(location, [headings]) is not None


@contextmanager
def looking_at(location: Location) -> Iterator[Table | None]:
    """A table's columns and first rows. None for text in which no table of numbers is seen."""
    if suffix(location) in PARQUET_SUFFIXES:
        with parquet_file(location) as file:
            yield table_of(file, str(location))
        return
    with open_text(location) as text:
        try:
            table = TextHead(text).table()
        except LcmdError:
            table = None
    yield table


def _no_header(location: Location, headings: Headings) -> LcmdError:
    return LcmdError(f"{location}: needs a header with the columns {' and '.join(headings)}")


def _text_batches(location: Location, headings: Headings, optional: Headings) -> Iterator[pa.Table]:
    with open_text(location) as text:
        if (found := _find_header(text, headings)) is None:
            raise _no_header(location, headings)
        header, rows = found
        places = _places(header, {**headings, **optional})
        for batch in batched(rows, _ROWS_A_BATCH):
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
    if not (files := parquet_files(location)):
        yield from _text_batches(location, headings, optional or {})
    for file in files:
        yield from _parquet_batches(file, headings, optional)


def _parquet_batches(
    location: Location, headings: Headings, optional: Headings | None
) -> Iterator[pa.Table]:
    with parquet_file(location) as file:
        names = _names(file.schema_arrow)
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


def text_columns(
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
    batches = list(text_columns(location, headings, optional))
    return [
        np.concatenate([batch[what] for batch in batches]) if what in batches[0] else None
        for what in (*headings, *(optional or {}))
    ]


def _id_batches(location: Location) -> Iterator[Iterable[Any]]:
    (file, name), headings = picked(location), {"id": ITEM_HEADINGS}
    if holds_vector(location):
        yield read_vector(location)
    elif name:
        yield from (batch[name] for batch in text_columns(file, {name: [plain(name)]}))
    elif parquet_files(location) or has_columns(location, headings):
        yield from (batch["id"] for batch in text_columns(location, headings))
    else:
        with open_text(location) as text:
            if suffix(location) not in (".csv", ".tsv"):
                lines = filter(None, map(str.strip, text.lines()))
                yield from batched(lines, _ROWS_A_BATCH)
                return
            rows = text.rows("\t" if suffix(location) == ".tsv" else ",")
            for batch in batched((cells for _, cells in rows), _ROWS_A_BATCH):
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
    if not has_columns(location, {"path": PATH_HEADINGS}):
        return False
    with looking_at(location) as table:
        return not (table and table.holds_vectors())
