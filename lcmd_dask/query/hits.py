"""Another engine's results, as queries of a store that was made from its neighbour lists."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.io.columns import load_argument
from lcmd_dask.io.headings import QUERY_HEADINGS, ColumnRole
from lcmd_dask.io.list_tables import read_pairs
from lcmd_dask.io.matching import find_ids
from lcmd_dask.io.objects import has_columns, is_location
from lcmd_dask.io.ranked_lists import MAX_LIST_VALUE, distances_from_ranks, is_integer_valued
from lcmd_dask.io.sources import to_array
from lcmd_dask.io.tables import Column, InputTable
from lcmd_dask.kernels.selection import sort_by_distance
from lcmd_dask.neighbours.queries import RowsAndValues
from lcmd_dask.store import Snapshot

_FORMS = "give (ids, distances), a mapping from ids to distances, or a table of query and item"
# How surely some numbers are distances and not ids.
_SORTED_INTEGERS, _WHOLE_FLOATS, _FRACTIONS = 1, 2, 3


class _Hits(NamedTuple):
    """An entry for each hit, in order of the queries, which are numbered from 0."""

    origin: str
    query_ids: np.ndarray | None
    queries: np.ndarray
    items: np.ndarray
    values: np.ndarray | None


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (hasattr(value, "__array__") and np.ndim(value) > 0)


def _entries(lists: Any) -> tuple[np.ndarray, np.ndarray]:
    """Of one list or of several, which may differ in length: each entry's list, and the entry."""
    if not _is_list(lists) or not len(lists):
        raise LcmdError(f"the store was made from neighbour lists, so a query is hits: {_FORMS}")
    lists = lists if all(map(_is_list, lists)) else [lists]
    lengths = list(map(len, lists))
    for number in np.flatnonzero(np.equal(lengths, 0))[:1]:
        raise LcmdError(f"query {number} has no hits")
    return np.arange(len(lists)).repeat(lengths), to_array(
        list(chain.from_iterable(lists)), "the hits"
    )


def _likeness_to_values(queries: np.ndarray, entries: np.ndarray) -> int:
    """Tell distances from ids. Hamming distances are integers too, but are sorted in each list."""
    if entries.dtype.kind == "f":
        return _FRACTIONS if not is_integer_valued(entries) else _WHOLE_FLOATS
    if entries.dtype.kind not in "iu":
        return 0
    steps = np.diff(entries.astype(np.int64))[np.diff(queries) == 0]
    return _SORTED_INTEGERS if (steps >= 0).all() or (steps <= 0).all() else 0


def _ids(entries: np.ndarray) -> np.ndarray:
    return (
        Column.from_values(entries, "the hits").names().fill_null("").to_numpy(zero_copy_only=False)
    )


def _opened(inputs: Any, ranks_only: bool) -> _Hits:
    if isinstance(inputs, list) and len(inputs) == 1 and is_location(inputs[0]):
        inputs = inputs[0]
    if is_location(inputs) or has_columns(inputs):
        table = load_argument(inputs, "the hits", ColumnRole("hit", QUERY_HEADINGS)).data
        if not isinstance(table, InputTable):
            raise LcmdError(f"{inputs}: is not a table of hits: {_FORMS}")
        pairs = read_pairs(table)
        names, items = (ids.to_numpy(False) for ids in (pairs.query_ids, pairs.item_ids))
        return _Hits(table.origin, names, pairs.queries, items[pairs.items], pairs.values)
    if isinstance(inputs, Mapping):
        inputs = list(inputs), list(inputs.values())
    if _is_list(inputs) and len(inputs) == 2 and all(map(_is_list, inputs)):
        first, second = map(_entries, inputs)
        likeness = [_likeness_to_values(*each) for each in (first, second)]
        # Without distances in the store, two lists of integers are two queries.
        if max(likeness) > ranks_only * _SORTED_INTEGERS and min(likeness) < _FRACTIONS:
            if likeness[0] > likeness[1]:
                first, second = second, first
            if not np.array_equal(first[0], second[0]):
                raise LcmdError("the hits' ids and their distances differ in shape")
            return _Hits("the hits", None, first[0], _ids(first[1]), second[1])
    queries, items = _entries(inputs)
    if items.dtype.kind == "f":
        raise LcmdError(f"the store was made from neighbour lists, and has no vectors: {_FORMS}")
    return _Hits("the hits", None, queries, _ids(items), None)


def _distances(snapshot: Snapshot, hits: _Hits, places: np.ndarray, ranks_only: bool) -> np.ndarray:
    """In the store's unit, from values of the kind that its lists had."""
    (measure,) = snapshot.measures
    if ranks_only:
        return distances_from_ranks(places + 1) / measure.scale
    if hits.values is None:
        raise LcmdError(f"{hits.origin}: the store's lists had distances, so hits need them too")
    distances = measure.centre + measure.unit * hits.values.astype(np.float64)
    steps = np.diff(distances)[places[1:] > 0]
    if (steps < 0).sum() > 9 * (steps > 0).sum() or np.median(distances) < -1e-3 * measure.scale:
        kind = "distances, the smallest first" if measure.unit > 0 else "similarities, best first"
        raise LcmdError(
            f"{hits.origin}: the store expects {kind}; if its lists had values like these, "
            "index them again"
        )
    return distances.clip(0) / measure.scale


def read_hits(
    snapshot: Snapshot, inputs: Any, ranks_only: bool
) -> tuple[np.ndarray | None, RowsAndValues]:
    """The queries' own ids, if any, and their lists. A short one repeats its last hit."""
    hits = _opened(inputs, ranks_only)
    rows, count = find_ids(hits.items, snapshot.ids_to_rows), hits.queries[-1] + 1
    known = rows >= 0
    if hits.values is not None:
        known &= np.abs(hits.values) < MAX_LIST_VALUE
    lengths = np.bincount(hits.queries[known], minlength=count)
    for number in np.flatnonzero(lengths == 0)[:1]:
        first = hits.items[hits.queries == number].tolist()[0]
        raise LcmdError(
            f"{hits.origin}: no hit of query {number}, such as {first!r}, is an item of the store, "
            f"whose ids are like {snapshot.rows_to_ids(np.zeros(1, int))[0]!r}"
        )
    starts, values = lengths.cumsum() - lengths, hits.values
    hits = hits._replace(values=None if values is None else values[known])
    places = np.arange(known.sum()) - starts.repeat(lengths)
    distances = _distances(snapshot, hits, places, ranks_only)
    entries = starts[:, None] + np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
    return hits.query_ids, sort_by_distance(
        rows[known][entries], distances.astype(np.float32)[entries]
    )
