"""Ranked lists in files: a row for each pair as `lcmd export` writes, or a line for each query."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Location
from lcmd_dask.inputs.arrow_types import Kind, is_list
from lcmd_dask.inputs.files import HEAD_LINES, Text, open_text
from lcmd_dask.inputs.headings import ITEM_HEADINGS, plain
from lcmd_dask.inputs.lists import (
    ABSENT,
    ListSource,
    lead_with_themselves,
    lists_of_pairs,
    open_lists,
)
from lcmd_dask.inputs.sources import ArraySource
from lcmd_dask.inputs.tables import Headings, column_batches, first_layout, looking_at, restored
from lcmd_dask.inputs.text_heads import NUMBER
from lcmd_dask.spans import batched

log = logging.getLogger(__name__)

QUERY_HEADINGS = ("query", "queryid", "qid", "source")
_NEIGHBOUR_HEADINGS = tuple(
    f"{word}{ending}" for word in ("neighbour", "neighbor") for ending in ("", "s", "id", "ids")
)
RESULT_HEADINGS = (*_NEIGHBOUR_HEADINGS, "target", "itemid", "docid", *ITEM_HEADINGS)
_DISTANCES = ("distance", "distances", "dist")
_SCORES = ("score", "scores", "similarity", "similarities")
# Other names for the ends of an edge, which could as well be those of dimensions.
_ENDS = (
    *(("from", "to"), ("src", "dst"), ("i", "j"), ("u", "v"), ("a", "b"), ("left", "right")),
    *(("row", "col"), ("row", "column"), ("fromid", "toid"), ("sourceid", "targetid")),
    *((f"{word}1", f"{word}2") for word in (*ITEM_HEADINGS, "node")),
    *((f"{word}a", f"{word}b") for word in ITEM_HEADINGS),
)
_MEASURED = {"value": (*_DISTANCES, *_SCORES, "weight")}
_LAYOUTS: tuple[Headings, ...] = (
    {"query": QUERY_HEADINGS, "item": RESULT_HEADINGS},
    {"query": ITEM_HEADINGS, "item": _NEIGHBOUR_HEADINGS},
    *({"query": (first,), "item": (second,), **_MEASURED} for first, second in _ENDS),
)
_VALUES = {
    "item": RESULT_HEADINGS,
    "rank": ("rank",),
    "distance": _DISTANCES,
    "score": _SCORES,
}
_INTEGER = r"-?(0|[1-9]\d{0,17})"
_CELLS_AT_ONCE = 1 << 18
_FEWEST_DIMENSIONS = 8


@dataclass(frozen=True)
class Pairs:
    """Entries sorted by query, in the order of their ranks or else of the file.

    `queries` are places in `query_ids`, and `items` in `item_ids`.
    """

    query_ids: pa.Array
    item_ids: pa.Array
    queries: np.ndarray
    items: np.ndarray
    values: np.ndarray | None
    similarities: bool


def pair_layout(location: Location) -> Headings | None:
    """The headings under which a table has queries and their results, if it does."""
    return first_layout(location, _LAYOUTS)


def has_vectors_too(location: Location) -> bool:
    """Whether a table with such headings describes items: a row for each, with their numbers."""
    known = {name for own in (*_LAYOUTS, _VALUES) for names in own.values() for name in names}
    with looking_at(location) as table:
        if table is None:
            return False
        others = [c for c in table.columns if plain(c.heading) not in known and not c.is_index]
        if any(column.has_vectors for column in others):
            return True
        numbers = sum(column.kind in (Kind.FLOAT, Kind.WHOLE) for column in others)
        ranked = {plain(c.heading) for c in table.columns} & {"rank", *_MEASURED["value"]}
        return numbers >= (_FEWEST_DIMENSIONS if ranked else 2)


def _flattened(batch: pa.Table, origin: str) -> dict[str, Any]:
    """A row for each pair, where a Parquet file has lists in a row for each query."""
    columns = {name: batch[name].combine_chunks() for name in batch.column_names}
    if not is_list(columns["item"].type):
        return columns
    parents = pc.list_parent_indices(columns["item"])
    for name, column in columns.items():
        if is_list(column.type) and not pc.list_parent_indices(column).equals(parents):
            raise LcmdError(f"{origin}: its lists of items and of {name}s differ in length")
    return {n: c.flatten() if is_list(c.type) else c.take(parents) for n, c in columns.items()}


def _numbers(column: pa.Array, origin: str, what: str) -> np.ndarray:
    if pa.types.is_large_string(column.type) or pa.types.is_string(column.type):
        column = pc.if_else(pc.equal(column, ""), None, pc.replace_substring(column, ",", "."))
    try:
        return column.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowException as error:
        raise LcmdError(f"{origin}: a {what} is not a number: {error}") from error


def _numbered(chunks: Sequence[pa.Array]) -> tuple[pa.Array, np.ndarray]:
    """The distinct texts of dictionary-encoded chunks in order of appearance, and each's place."""
    whole = pa.chunked_array(chunks).unify_dictionaries().combine_chunks()
    return whole.dictionary, whole.indices.to_numpy()


def _encoded(texts: pa.Array) -> pa.Array:
    return texts.cast(pa.large_string()).fill_null("").dictionary_encode()


def read_pairs(files: Sequence[Location], origin: str) -> Pairs:
    """The columns query and item, with rank and with distance or score where there are such."""
    if (layout := pair_layout(files[0])) is None:
        raise LcmdError(f"{origin}: needs a header with the columns query and item")
    parts: dict[str, list[Any]] = {}
    # An item may be empty, where an engine found too few.
    required, optional = {"query": layout["query"]}, {**_VALUES, "item": layout["item"]}
    if "value" in layout:
        optional["score"] = (*_SCORES, "weight")
    for batch in chain.from_iterable(column_batches(f, required, optional) for f in files):
        for name, column in _flattened(batch, origin).items():
            is_id = name in ("query", "item")
            part = _encoded(column) if is_id else _numbers(column, origin, name)
            parts.setdefault(name, []).append(part)
    if not parts:
        raise LcmdError(f"{origin}: has no rows")
    query_ids, queries = _numbered(parts.pop("query"))
    item_ids, items = _numbered(parts.pop("item"))
    numbers = {name: np.concatenate(parts.pop(name)) for name in list(parts)}
    order = np.lexsort([numbers["rank"], queries] if "rank" in numbers else [queries])
    named = pc.not_equal(item_ids, "").to_numpy(False)[items]
    for query in np.flatnonzero(np.bincount(queries, named) == 0)[:1]:
        raise LcmdError(f"{origin}: {query_ids[query].as_py()!r} stands as a query, with no item")
    values = numbers.get("distance", numbers.get("score"))
    if values is not None and np.isnan(values).all():
        values = None
    elif values is not None:
        named &= pc.not_equal(item_ids, "-1").to_numpy(False)[items]
        for row in np.flatnonzero(np.isnan(values) & named)[:1]:
            pair = f"{query_ids[queries[row]].as_py()!r} and {item_ids[items[row]].as_py()!r}"
            raise LcmdError(f"{origin}: the row of {pair} has no distance or score")
        values = values[order]
    is_score = "distance" not in numbers
    return Pairs(query_ids, item_ids, queries[order], items[order], values, is_score)


def _rows_of(texts: pa.Array, names: pa.Array) -> np.ndarray:
    """Each text's row. One that has none gets a row past the end, or `ABSENT` if it is padding."""
    rows = pc.index_in(texts, names).fill_null(len(names) + 1).to_numpy().copy()
    padding = pc.is_in(texts, pa.array(["", "-1", "None", "null", "NA", "nan"], texts.type))
    rows[padding.to_numpy(False) & (rows > len(names))] = ABSENT
    return rows


def _all_integers(texts: pa.Array) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts, f"^{_INTEGER}$")).as_py())


def open_pair_table(files: Sequence[Location], origin: str) -> ListSource:
    """The items are the queries: in numerical order if they are numbers, else as they come."""
    pairs = read_pairs(files, origin)
    names = pairs.query_ids
    if _all_integers(names):
        names = names.take(pc.sort_indices(names.cast(pa.int64())))
    queries = _rows_of(pairs.query_ids, names)[pairs.queries]
    order = np.argsort(queries, kind="stable")
    items = _rows_of(pairs.item_ids, names)[pairs.items[order]]
    found = (queries[order], items, None if pairs.values is None else pairs.values[order])
    ids = names.to_numpy(zero_copy_only=False)
    return lists_of_pairs(origin, len(ids), found, ids, similarities=pairs.similarities)


def _separator(text: Text) -> tuple[str, list[list[str]]]:
    glimpses = text.glimpses()
    for separator, rows in glimpses.items():
        if 2 * sum(len(cells) > 1 for cells in rows) > len(rows):
            return separator, rows
    return " ", glimpses[" "]


def has_ranked_lines(location: Location) -> bool:
    """Whether a text file can only be ranked lists: of names, or of row numbers from their own."""
    with open_text(location) as text:
        separator, rows = _separator(text)
    width = min(map(len, rows), default=0) - 1  # A glimpse may end within a cell.
    cells = [cell for row in rows for cell in row[:width]]
    if width < 2 or len(rows) < 3:
        return False
    if all(re.fullmatch(_INTEGER, cell) for cell in cells):
        return lead_with_themselves(np.array(cells, np.float64).reshape(len(rows), -1))
    return separator == " " and not any(map(NUMBER.fullmatch, cells))


def _queries_by_name(firsts: list[list[str]], lines: list[int], origin: str) -> pa.Array:
    """Each line's first name. Copies may tie with the query, so a name that is taken is passed."""
    names: dict[str, None] = {}
    for line, cells in zip(lines, firsts, strict=True):
        if (name := next((cell for cell in cells if cell not in names), None)) is None:
            raise LcmdError(f"{origin}: line {line} must begin with its query, and repeats another")
        names[name] = None
    return restored(list(names))


def open_ranked_lines(location: Location) -> ListSource:
    """A line for each query. Of row numbers, line i is item i's; of names, the query is first."""
    origin = str(location)
    chunks, lengths, lines, firsts = [], [], [], []
    with open_text(location) as text:
        rows = text.rows(_separator(text)[0])
        head = list(islice(rows, HEAD_LINES))
        headers = [
            place + 1
            for place, (_, cells) in enumerate(head[:8])
            if plain(cells[0]) in ("", *QUERY_HEADINGS, *ITEM_HEADINGS)
        ]
        rows = chain(head[max(headers, default=0) :], rows)
        size = _CELLS_AT_ONCE // max((len(cells) for _, cells in head), default=1) + 1
        for batch in batched(rows, size):
            chunks.append(_encoded(restored([cell for _, cells in batch for cell in cells])))
            lengths += [len(cells) for _, cells in batch]
            lines += [line for line, _ in batch]
            firsts += [cells[:4] for _, cells in batch]
    if not lengths:
        raise LcmdError(f"{origin}: has no rows")
    texts, places = _numbered(chunks)
    count = len(lengths)
    if _all_integers(texts) and not headers:
        numbers = texts.cast(pa.int64()).to_numpy()
        if np.mean(numbers[places] <= count) >= 0.5:
            table = np.full((count, max(lengths)), ABSENT, np.int64)
            table[np.arange(max(lengths)) < np.array(lengths)[:, None]] = numbers[places]
            return open_lists(_in_query_order(table, origin))
    names = _queries_by_name(firsts, lines, origin)
    found = (np.repeat(np.arange(count), lengths), _rows_of(texts, names)[places], None)
    ids = names.to_numpy(zero_copy_only=False)
    return lists_of_pairs(origin, count, found, ids, similarities=False)


def _in_query_order(table: np.ndarray, origin: str) -> ArraySource:
    """Lines that were sorted some other way still begin with every query once."""
    firsts = np.sort(table[:, 0])
    if len(table) > HEAD_LINES and np.array_equal(firsts - firsts[0], np.arange(len(table))):
        table = table[np.argsort(table[:, 0])]
    return ArraySource(origin, table.shape, table)
