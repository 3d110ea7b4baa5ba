"""Read a retrieval benchmark's ground truth: which items are relevant to each query.

It may be a table with a row for each pair of query and item, a list of items for each query, or the
`gnd` structs of the Oxford and Paris benchmarks. Every form becomes a `GroundTruth` with one entry
for each judged pair, against which ranked lists are evaluated.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcmd_dask.errors import LcmdError
from lcmd_dask.io import formats
from lcmd_dask.io.arrow_types import ARROW_TEXT, all_match, is_list_type
from lcmd_dask.io.columns import LoadedArgument, load_argument, to_column
from lcmd_dask.io.headers import is_number_cell
from lcmd_dask.io.headings import QUERY_HEADINGS, ColumnRole, normalise_heading, quote_names
from lcmd_dask.io.list_tables import RESULT_HEADINGS, explode_list_columns
from lcmd_dask.io.matching import row_number_ids
from lcmd_dask.io.objects import is_location
from lcmd_dask.io.sheets import Sheet
from lcmd_dask.io.tables import Column, InputTable
from lcmd_dask.io.text_values import is_printed_lists, parse_lists


class RelevanceGrade(IntEnum):
    """How relevant an item is to a query. Ignored items count neither for nor against a result."""

    IGNORED = -1
    IRRELEVANT = 0
    RELEVANT = 1
    # The two kinds of relevant item in revisited Oxford and Paris.
    EASY = 2
    HARD = 3


# The words that files use for grades.
_GRADES = {
    **dict.fromkeys(("relevant", "positive", "good", "ok", "yes", "true"), RelevanceGrade.RELEVANT),
    **dict.fromkeys(("irrelevant", "negative", "no", "false"), RelevanceGrade.IRRELEVANT),
    **dict.fromkeys(("ignored", "ignore", "junk", "unclear"), RelevanceGrade.IGNORED),
    "easy": RelevanceGrade.EASY,
    "hard": RelevanceGrade.HARD,
}
_GRADE_HEADINGS = ("relevance", "relevant", "rel", "grade", "judgement", "judgment", "label")
# Numbers that suggest grades, in a column whose heading does not say so.
_SMALL_GRADES = {f"{number}{ending}" for number in range(-1, 5) for ending in ("", ".0")}
# The names under which the ground truth is looked for among a file's arrays or columns.
_TRUTH_ROLE = ColumnRole("item", ("gnd", "neighbors", "neighbours", *QUERY_HEADINGS))
# The revisited benchmarks keep each query's bounding box in this field, which is not a grade.
_CROP_FIELD = "bbx"


@dataclass(frozen=True)
class GroundTruth:
    """An entry for each judged pair: its query's id, its item's id and its `RelevanceGrade`.

    Where a file numbers its queries and items and also names them, the ids are the numbers, and
    `query_names` and `item_names` have the name of each number.
    """

    origin: str
    queries: pa.Array
    items: pa.Array
    grades: np.ndarray
    query_names: pa.Array | None = None
    item_names: pa.Array | None = None

    def in_terms_of(self, queries: pa.Array, items: pa.Array) -> tuple[pa.Array, pa.Array]:
        """Return the entries' queries and items, as the same kind of id as the results have.

        `queries` and `items` are the ids in the results that are being evaluated. Names are used
        if the file has them, unless those ids are all numbers.
        """

        def respell(ids: pa.Array, names: pa.Array | None, result_ids: pa.Array) -> pa.Array:
            if names is None or all_match(result_ids, r"^(0|-?[1-9]\d*|)$"):
                return ids
            return names.take(ids.cast(pa.int64()))

        query_ids = respell(self.queries, self.query_names, queries)
        item_ids = respell(self.items, self.item_names, items)
        return query_ids, item_ids


def _parse_grade(text: str | None, origin: str) -> RelevanceGrade:
    """Return the grade that a word stands for. Of a number, only the sign counts."""
    word = (text or "").strip().lower()
    if word in _GRADES:
        return _GRADES[word]
    if is_number_cell(word) and word != "nan":
        return RelevanceGrade(int(np.sign(float(word.replace(",", ".")))))
    raise LcmdError(f"{origin}: the relevance {text or ''!r} is not relevant, ignored or a number")


def _item_lists(column: Column, grade: str) -> pa.Array:
    """Return a column as lists of items, parsing any that are printed as text."""
    values = column.values
    if values.type == ARROW_TEXT and column.untyped and is_printed_lists(values):
        return parse_lists(values)
    if values.type == pa.null():
        return pa.nulls(len(values), pa.list_(ARROW_TEXT))
    if not is_list_type(values.type):
        raise LcmdError(f"{column.origin}: the {grade} items of a query are not a list")
    return values


# The columns `query`, `item` and `grade` of some judged pairs, all as text.
_Entries = dict[str, pa.Array]


def _list_entries(queries: pa.Array, column: Column, grade: str) -> _Entries:
    """Return an entry with this grade for each item in each query's list."""
    lists = _item_lists(column, grade)
    entries = explode_list_columns({"query": queries, "item": lists}, column.origin)
    items = Column.from_values(entries["item"], column.origin).names()
    widths = pc.unique(pc.list_value_length(lists)).to_pylist()
    if len(widths) == 1 and (widths[0] or 0) > 2 and all_match(items, "^(0|1|False|True)$"):
        # These are not lists of items, but a 0/1 matrix with a column for each item.
        marked = np.flatnonzero(pc.match_substring_regex(items, "1|True").fill_null(False))
        entries["query"] = entries["query"].take(marked)
        items = pa.array(marked % widths[0]).cast(ARROW_TEXT)
    return {
        "query": entries["query"],
        "item": items,
        "grade": pa.repeat(pa.scalar(grade, ARROW_TEXT), len(items)),
    }


def _grade_position(table: InputTable, chosen: str | None, used: tuple[int, int]) -> int | None:
    """Return the position of the column of grades, or None if every pair is relevant.

    `chosen` is the heading that the user has picked, if any. `used` has the positions of the query
    and item columns. If no heading is recognised, a column whose values look like a mix of relevant
    and other grades is used if it is headed "score", and is otherwise an error.
    """
    position = table.find(chosen) if chosen else table.find(*_GRADE_HEADINGS)
    if position is not None:
        return position
    if chosen:
        raise LcmdError(
            f"{table.origin}: has no column {chosen!r}; it has {quote_names(table.names)}"
        )
    for position, heading in enumerate(table.names):
        has_other_role = (
            position in used or table.is_index(position) or normalise_heading(heading) == "rank"
        )
        if has_other_role or pa.types.is_nested(table.types[position]):
            continue
        words = pc.utf8_lower(pc.unique(table.read(position).values).cast(ARROW_TEXT)).to_pylist()
        if all(word in _GRADES or word in _SMALL_GRADES for word in words):
            if len({_parse_grade(word, table.origin) > 0 for word in words}) == 1:
                continue
            if normalise_heading(heading) == "score":
                return position
            raise LcmdError(
                f"{table.origin}: its column {heading!r} could say which items are relevant: "
                "head it relevance, or delete it"
            )
    return None


def _table_entries(table: InputTable, grade_heading: str | None) -> Iterator[_Entries]:
    """Yield a table's entries. Its rows are pairs, or queries with a list for each grade."""
    if isinstance(table, Sheet):
        table.require_rows()
    query_at = table.find(*QUERY_HEADINGS)
    item_at = table.find(*RESULT_HEADINGS, "items", "corpusid")
    if query_at is not None and item_at is not None:
        queries = table.ids(query_at, "query")
        items = table.read(item_at)
        if is_list_type(items.values.type) or (items.untyped and is_printed_lists(items.values)):
            yield _list_entries(queries, items, "relevant")
            return
        grade_at = _grade_position(table, grade_heading, (query_at, item_at))
        if grade_at is None:
            grades = pa.repeat("relevant", len(queries))
        else:
            grades = table.read(grade_at).values
        yield {
            "query": queries,
            "item": table.ids(item_at, "item"),
            "grade": Column.from_values(grades, table.origin).names(),
        }
        return
    query_at = table.find_ids() if query_at is None else query_at
    graded = [n for n, name in enumerate(table.names) if normalise_heading(name) in _GRADES]
    if not graded:
        raise LcmdError(f"{table.origin}: needs a header with the columns query and item")
    for position in graded:
        column = table.read(position)
        queries = row_number_ids(len(column)) if query_at is None else table.ids(query_at, "query")
        yield _list_entries(queries, column, normalise_heading(table.names[position]))


def _column_entries(loaded: LoadedArgument) -> Iterator[_Entries]:
    """Yield the entries when each query has a list of relevant items, or a list for each grade."""
    data, origin = loaded.data, loaded.origin
    if isinstance(data, Mapping | list | tuple):
        by_query = data if isinstance(data, Mapping) else dict(enumerate(data))
        data = {
            query: lists if isinstance(lists, Mapping) else {"relevant": lists}
            for query, lists in by_query.items()
        }
    # Each row of a matrix is a list. Bypass `to_column`, which flattens a single row or column.
    is_matrix = len(getattr(data, "shape", ())) == 2
    column = (
        Column.from_values(data, origin)
        if is_matrix
        else to_column(LoadedArgument(origin, data, index=loaded.index), _TRUTH_ROLE)
    )
    queries = row_number_ids(len(column)) if column.keys is None else column.keys
    if not pa.types.is_struct(column.values.type):
        yield _list_entries(queries, column, "relevant")
        return
    for grade, values in zip(column.values.type.names, column.values.flatten(), strict=True):
        if grade != _CROP_FIELD:
            _parse_grade(grade, origin)  # Refuse a field that is not a grade.
            yield _list_entries(queries, Column(origin, values), grade)


def _from_matlab(structs: np.ndarray, origin: str) -> list[dict[str, np.ndarray]]:
    """Convert the `gnd` of Oxford and Paris, whose lists count the images from 1."""
    grades = [name for name in structs.dtype.names or () if name != _CROP_FIELD]
    try:
        return [
            {grade: query[grade].ravel().astype(np.int64) - 1 for grade in grades}
            for query in structs.ravel()
        ]
    except (ValueError, TypeError, AttributeError) as error:
        raise LcmdError(f"{origin}: its fields are not lists of numbers") from error


def _matlab_names(location: Any, name: str, count: int) -> pa.Array | None:
    """Return the text array `name` of a MATLAB file, if it has at least `count` entries."""
    file = formats.split_file_and_name(location)[0]
    file_format = formats.format_of(file)
    if not isinstance(file_format, formats.ArrayFormat):
        return None
    with file_format.open(file) as arrays:
        if name not in arrays:
            return None
        names = Column.from_values(arrays[name].load().ravel(), file).names()
    return names if len(names) >= count else None


def read_ground_truth(truth: Any) -> GroundTruth:
    """Read a table of query, item and relevance, or a list of items for each query.

    Queries without ids are numbered from 0. In a list, −1 is padding.
    """
    loaded = load_argument(truth, "truth", _TRUTH_ROLE)
    origin = loaded.origin
    is_matlab = isinstance(loaded.data, np.ndarray) and bool(loaded.data.dtype.names)
    if is_matlab:
        loaded = LoadedArgument(origin, _from_matlab(loaded.data, origin))
    if isinstance(loaded.data, InputTable):
        parts = _table_entries(loaded.data, loaded.name)
    else:
        parts = _column_entries(loaded)
    empty = dict.fromkeys(("query", "item", "grade"), pa.array([], ARROW_TEXT))
    entries = pa.concat_tables([pa.table(part) for part in (empty, *parts)])
    entries = entries.filter(pc.not_equal(entries["item"], "-1"))
    queries, items, words = (column.combine_chunks() for column in entries.columns)
    coded = words.dictionary_encode(null_encoding="encode")
    grade_of_word = np.array(
        [_parse_grade(word, origin) for word in coded.dictionary.to_pylist()], np.int8
    )
    grades = grade_of_word[coded.indices.to_numpy()]
    if not (grades > 0).any():
        raise LcmdError(f"{origin}: no query has a relevant item")
    if not (is_matlab and is_location(truth)):
        return GroundTruth(origin, queries, items, grades)
    # Oxford and Paris list the names of their queries and images beside `gnd`.
    names = (
        _matlab_names(truth, name, pc.max(ids.cast(pa.int64())).as_py() + 1)
        for name, ids in (("qimlist", queries), ("imlist", items))
    )
    return GroundTruth(origin, queries, items, grades, *names)
