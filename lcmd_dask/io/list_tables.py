"""Read ranked neighbour lists from tables and text files.

Two layouts are known. A table of pairs has a row for each query and neighbour, perhaps with a rank
and a distance or score, as `lcmd export` writes it. A file of ranked lines has one line for each
query, with its neighbours in order. Both become a `ListSource` (see `ranked_lists`), from which an
index is built. Evaluation uses `read_pairs` too.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcmd_dask.errors import LcmdError
from lcmd_dask.io.arrow_types import (
    ARROW_TEXT,
    ColumnKind,
    all_match,
    clean_array,
    first_true,
    is_list_type,
    to_plain_array,
)
from lcmd_dask.io.column_mapping import ColumnChooser, ReadOptions
from lcmd_dask.io.csv import CsvTable
from lcmd_dask.io.headers import NumberedRow, is_number_cell, is_row_counter
from lcmd_dask.io.headings import ID_HEADINGS, QUERY_HEADINGS, normalise_heading
from lcmd_dask.io.ranked_lists import (
    ABSENT_NEIGHBOUR,
    ListSource,
    has_self_first,
    lists_from_pairs,
    open_lists,
)
from lcmd_dask.io.sheets import CELLS_PER_BLOCK, HEAD_LINES, restore_cells
from lcmd_dask.io.sources import ArraySource
from lcmd_dask.io.tables import Column, InputTable
from lcmd_dask.io.text_values import nullify_words
from lcmd_dask.ranges import batched

_NEIGHBOUR_HEADINGS = tuple(
    f"{word}{ending}" for word in ("neighbour", "neighbor") for ending in ("", "s", "id", "ids")
)
# Headings for the item that a query has found.
RESULT_HEADINGS = (*_NEIGHBOUR_HEADINGS, "target", "itemid", "docid", *ID_HEADINGS)
_DISTANCE_HEADINGS = ("distance", "distances", "dist")
_SCORE_HEADINGS = ("score", "scores", "similarity", "similarities")
_VALUE_HEADINGS = (*_DISTANCE_HEADINGS, *_SCORE_HEADINGS, "weight")
# Headings for the two ends of an edge. As they could also name the dimensions of vectors, they
# count only if the table has one of `_VALUE_HEADINGS` too.
_EDGE_ENDS = (
    *(("from", "to"), ("src", "dst"), ("i", "j"), ("u", "v"), ("a", "b"), ("left", "right")),
    *(("row", "col"), ("row", "column"), ("fromid", "toid"), ("sourceid", "targetid")),
    *((f"{word}1", f"{word}2") for word in (*ID_HEADINGS, "node")),
    *((f"{word}a", f"{word}b") for word in ID_HEADINGS),
)
PAIR_HEADINGS = (*QUERY_HEADINGS, *RESULT_HEADINGS, "rank", *_VALUE_HEADINGS, *chain(*_EDGE_ENDS))
# What search engines write in the place of a neighbour when they have found too few.
_PADDING = ("", "-1", "None", "null", "NA", "nan")
# An integer that has no leading zeros and fits in an int64.
_INTEGER = r"-?(0|[1-9]\d{0,17})"
# A table with ranks or distances needs this many other columns of numbers to count as vectors.
_MIN_DIMENSIONS = 8
# The most lines that titles and a header may take above ranked lines.
_MAX_TITLE_LINES = 8


@dataclass(frozen=True)
class RankedPairs:
    """The entries of ranked lists, sorted by query, and then by rank or else in the table's order.

    `queries` are positions in `query_ids`, and `items` in `item_ids`. An item's id is empty where
    an engine has found too few. `values` are the distances, or the scores if `similarities` is
    true, or None if the table has neither.
    """

    query_ids: pa.Array
    item_ids: pa.Array
    queries: np.ndarray
    items: np.ndarray
    values: np.ndarray | None
    similarities: bool


def pair_columns(table: InputTable) -> dict[str, int] | None:
    """Return the positions of `query`, `item` and any `rank`, `distance` and `score` columns.

    Return None if the headings are not those of a table of pairs.
    """
    positions: dict[str, int] = {}
    for position, name in enumerate(table.names):
        positions.setdefault(normalise_heading(name), position)

    def find(names: Sequence[str]) -> int | None:
        return next((positions[name] for name in names if name in positions), None)

    layouts = [
        (QUERY_HEADINGS, RESULT_HEADINGS, _SCORE_HEADINGS),
        (ID_HEADINGS, _NEIGHBOUR_HEADINGS, _SCORE_HEADINGS),
    ]
    if find(_VALUE_HEADINGS) is not None:
        layouts += [((a,), (b,), (*_SCORE_HEADINGS, "weight")) for a, b in _EDGE_ENDS]  # type: ignore[misc]
    for queries, items, scores in layouts:
        names = {"query": queries, "item": items, "rank": ["rank"], "distance": _DISTANCE_HEADINGS}
        by_role = {role: find(aliases) for role, aliases in {**names, "score": scores}.items()}
        if by_role["query"] is not None and by_role["item"] is not None:
            return {role: position for role, position in by_role.items() if position is not None}
    return None


def has_item_vectors(table: InputTable) -> bool:
    """Return whether a table that is headed like pairs really holds a vector for each item."""
    columns = ColumnChooser(table).columns
    others = [
        column
        for column in columns
        if normalise_heading(column.heading) not in PAIR_HEADINGS and not column.is_index
    ]
    if any(column.has_vectors for column in others):
        return True
    number_count = sum(column.kind in (ColumnKind.FLOAT, ColumnKind.INTEGER) for column in others)
    return number_count >= (2 if table.find("rank", *_VALUE_HEADINGS) is None else _MIN_DIMENSIONS)


def explode_list_columns(columns: dict[str, pa.Array], origin: str) -> dict[str, pa.Array]:
    """Make a row for each pair, where a table has a row for each query with a list of items."""
    columns = {role: to_plain_array(column) for role, column in columns.items()}
    if not is_list_type(columns["item"].type):
        return columns
    parents = pc.list_parent_indices(columns["item"])
    for role, column in columns.items():
        if is_list_type(column.type) and not pc.list_parent_indices(column).equals(parents):
            raise LcmdError(f"{origin}: its lists of items and of {role}s differ in length")
    return {
        role: column.flatten() if is_list_type(column.type) else column.take(parents)
        for role, column in columns.items()
    }


def _to_floats(column: pa.Array, origin: str, role: str) -> np.ndarray:
    if column.type == ARROW_TEXT:
        column = pc.replace_substring(nullify_words(column), ",", ".")
    try:
        return column.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowException as error:
        raise LcmdError(f"{origin}: a {role} is not a number: {error}") from error


def _unify_dictionaries(chunks: Sequence[pa.Array]) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct texts of dictionary-encoded chunks, and each entry's position in them."""
    whole = pa.chunked_array(chunks).unify_dictionaries().combine_chunks()
    return whole.dictionary, whole.indices.to_numpy()


def _encode_ids(chunks: Sequence[pa.Array], table: InputTable) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct ids in dictionary-encoded chunks, and each entry's position in them."""
    distinct, positions = _unify_dictionaries(chunks)
    names = Column(table.origin, nullify_words(distinct, ("",)), untyped=table.untyped).names()
    coded = names.fill_null("").dictionary_encode()
    return coded.dictionary, coded.indices.to_numpy()[positions]


def _read_pair_chunks(table: InputTable, positions: dict[str, int]) -> dict[str, list[Any]]:
    """Read the `pair_columns` in chunks: ids as dictionary-encoded text, and the rest as floats."""
    origin = table.origin
    chunks: dict[str, list[Any]] = defaultdict(list)
    for batch in table.batches(list(positions.values())):
        columns = dict(zip(positions, batch, strict=True))
        for role, values in explode_list_columns(columns, origin).items():
            if role in ("query", "item"):
                names = Column(origin, clean_array(values)).names()
                chunks[role].append(names.fill_null("").dictionary_encode())
            else:
                chunks[role].append(_to_floats(clean_array(values), origin, role))
    return chunks


def read_pairs(table: InputTable, best_first: bool = False) -> RankedPairs:
    """Read a table of pairs.

    With `best_first`, a table without ranks is sorted by distance or score. Scores that never fall
    along a list are taken for distances under another name, so their order is kept.
    """
    origin = table.origin
    positions = pair_columns(table)
    if positions is None:
        raise LcmdError(f"{origin}: needs a header with the columns query and item")
    chunks = _read_pair_chunks(table, positions)
    if not sum(map(len, chunks["query"])):
        raise LcmdError(f"{origin}: has no rows")
    query_ids, queries = _encode_ids(chunks.pop("query"), table)
    item_ids, items = _encode_ids(chunks.pop("item"), table)
    if first_true(pc.equal(query_ids, "")) is not None:
        table.ids(positions["query"], "query")  # Raises an error that names the row.
    numbers = {role: np.concatenate(chunks.pop(role)) for role in list(chunks)}
    order = np.lexsort([numbers["rank"], queries] if "rank" in numbers else [queries])
    has_item = pc.not_equal(item_ids, "").to_numpy(zero_copy_only=False)[items]
    lengths = np.bincount(queries, weights=has_item)
    if not lengths.all():
        query = query_ids[lengths.argmin()].as_py()
        raise LcmdError(f"{origin}: {query!r} stands as a query, with no item")
    values = numbers.get("distance", numbers.get("score"))
    if values is None or np.isnan(values).all():
        return RankedPairs(
            query_ids, item_ids, queries[order], items[order], values=None, similarities=False
        )
    is_minus_one = pc.equal(item_ids, "-1").to_numpy(zero_copy_only=False)[items]
    lacks_value = np.isnan(values) & has_item & ~is_minus_one
    if lacks_value.any():
        row = lacks_value.argmax()
        pair = f"{query_ids[queries[row]].as_py()!r} and {item_ids[items[row]].as_py()!r}"
        raise LcmdError(f"{origin}: the row of {pair} has no distance or score")
    similarities = "distance" not in numbers
    if best_first and "rank" not in numbers:
        steps = np.diff(values[order])[np.diff(queries[order]) == 0]
        if (steps < 0).any():
            order = np.lexsort([-values if similarities else values, queries])
    return RankedPairs(
        query_ids, item_ids, queries[order], items[order], values[order], similarities
    )


def _rows_of(texts: pa.Array, ids: pa.Array) -> np.ndarray:
    """Return each text's position in `ids`, or else `ABSENT_NEIGHBOUR` if the text is padding.

    Any other text gives `len(ids) + 1`, which `open_lists` counts as an unknown neighbour.
    """
    rows = pc.index_in(texts, ids).fill_null(len(ids) + 1).to_numpy().copy()
    padding = pc.is_in(texts, pa.array(_PADDING, texts.type)).to_numpy(zero_copy_only=False)
    rows[padding & (rows > len(ids))] = ABSENT_NEIGHBOUR
    return rows


def open_pair_table(table: InputTable) -> ListSource:
    """Open a table of pairs as neighbour lists.

    The collection's items are the queries: in numerical order if they are numbers, and else in
    their order of appearance.
    """
    pairs = read_pairs(table)
    ids = pairs.query_ids
    if all_match(ids, f"^{_INTEGER}$"):
        ids = ids.take(pc.sort_indices(ids.cast(pa.int64())))
    queries = _rows_of(pairs.query_ids, ids)[pairs.queries]
    order = np.argsort(queries, kind="stable")
    items = _rows_of(pairs.item_ids, ids)[pairs.items[order]]
    values = None if pairs.values is None else pairs.values[order]
    entries = queries[order], items, values
    return lists_from_pairs(table.origin, len(ids), entries, pairs.similarities).with_ids(ids)


def has_ranked_lines(table: CsvTable) -> bool:
    """Return whether a text file can only be ranked lines, and not vectors.

    That is so if its cells are all non-numeric and separated by spaces, or if they are all integers
    and most lines begin with their own row number.
    """
    rows = table.first_rows
    width = min(map(len, rows), default=0)
    cells = [cell for row in rows for cell in row[: min(width, HEAD_LINES)]]
    if width < 3 or len(rows) < 3:
        return False
    if not any(table.names) and all(re.fullmatch(_INTEGER, cell) for cell in cells):
        return has_self_first(np.array(cells, np.float64).reshape(len(rows), -1))
    return table.separator == " " and not any(map(is_number_cell, cells))


def _is_header_of_pandas(head: list[NumberedRow]) -> bool:
    """Return whether the first line is pandas' header 0, 1, 2, and not the list of item 0."""
    first, *others = (cells for _, cells in head)
    self_first_count = sum(cells[0].strip() == str(row) for row, cells in enumerate(others, 1))
    return (
        len(first) > 2
        and first[0] == "0"
        and is_row_counter(first)
        and 2 * self_first_count < len(others)
    )


def _lines_above_lists(head: list[NumberedRow]) -> tuple[int, bool]:
    """Return how many rows are titles or a header, and whether the last of them is a header.

    pandas' default header is skipped like a title, because it does not suggest a column of queries.
    """
    if _is_header_of_pandas(head):
        return 1, False
    body = [cell for _, cells in head[-max(len(head) // 2, 1) :] for cell in cells]
    body_is_numeric = all(map(is_number_cell, body))
    count = 0
    is_header = False
    for position, (_, (first, *others)) in enumerate(head[: min(_MAX_TITLE_LINES, len(head) - 1)]):
        is_text_above_numbers = body_is_numeric and not is_number_cell(first)
        numbered = [re.sub(r"^\D*", "", cell.strip()) for cell in others]
        # Recognise a header such as `image, nn1, nn2`: consecutive numbers after a cell with none.
        has_ranks = len(others) > 1 and is_row_counter(numbered) and not re.search(r"\d", first)
        if normalise_heading(first) in ("", *QUERY_HEADINGS, *ID_HEADINGS) or has_ranks:
            count = position + 1
            is_header = True
        elif is_text_above_numbers:
            count = position + 1
            is_header = len(others) + 1 == len(head[position + 1][1])
    return count, is_header


def _query_names(starts: list[NumberedRow], origin: str) -> pa.Array:
    """Return the query of each line, which is its first name that is not an earlier line's query.

    That need not be the first cell, because an exact copy of the query may be ranked before it.
    """
    names: dict[str, None] = {}
    for line, cells in starts:
        name = next((cell.strip() for cell in cells if cell.strip() not in names), None)
        if name is None:
            raise LcmdError(f"{origin}: line {line} must begin with its query, and repeats another")
        names[name] = None
    return restore_cells(pa.array(list(names), ARROW_TEXT)).fill_null("")


def _in_query_order(lists: np.ndarray) -> np.ndarray:
    """Sort the lists by their first entries, if those are consecutive row numbers in any order."""
    firsts = np.sort(lists[:, 0])
    if len(lists) > HEAD_LINES and np.array_equal(firsts - firsts[0], np.arange(len(lists))):
        return lists[np.argsort(lists[:, 0])]
    return lists


def open_ranked_lines(table: CsvTable, options: ReadOptions) -> ListSource:
    """Open a text file with a line of neighbours for each query.

    If the neighbours are row numbers, line i belongs to item i. If they are names, each line begins
    with its query.
    """
    origin = table.origin
    rows = table.rows()
    head = list(islice(rows, HEAD_LINES))
    if not head:
        raise LcmdError(f"{origin}: has no rows")
    skipped, has_header = _lines_above_lists(head)
    chunks, lengths, line_starts = [], [], []
    size = CELLS_PER_BLOCK // max(len(cells) for _, cells in head) + 1
    for batch in batched(chain(head[skipped:], rows), size):
        cells = pc.utf8_trim_whitespace(
            pa.array([cell for _, row in batch for cell in row], ARROW_TEXT)
        )
        chunks.append(restore_cells(cells).fill_null("").dictionary_encode())
        lengths += [len(row) for _, row in batch]
        line_starts += [(line, row[:4]) for line, row in batch]
    texts, entries = _unify_dictionaries(chunks)
    count = len(lengths)
    names = Column(origin, texts, untyped=True).names()
    if all_match(names, f"^{_INTEGER}$"):
        numbers = names.cast(pa.int64()).to_numpy()[entries]
        # Under a header, a first column without repeats holds the queries' ids.
        has_queries = has_header and len({row[0] for _, row in line_starts}) == count
        # The numbers are row numbers, and not ids, if at least half of them are small enough.
        if not has_queries and np.mean(numbers <= count) >= 0.5:
            lists = np.full((count, max(lengths)), ABSENT_NEIGHBOUR, np.int64)
            lists[np.arange(max(lengths)) < np.array(lengths)[:, None]] = numbers
            lists = _in_query_order(lists)
            return open_lists(ArraySource(origin, lists.shape, lists), None, options)
    ids = _query_names(line_starts, origin)
    pairs = np.repeat(np.arange(count), lengths), _rows_of(texts, ids)[entries], None
    return lists_from_pairs(origin, count, pairs).with_ids(ids)
