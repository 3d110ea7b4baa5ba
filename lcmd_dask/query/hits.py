"""Another engine's results, as queries of a store that was made from its neighbour lists."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.inputs.list_files import read_pairs
from lcmd_dask.inputs.lists import LARGEST_VALUE, rank_distances
from lcmd_dask.inputs.sources import is_location
from lcmd_dask.kernels.selection import sorted_by
from lcmd_dask.neighbours.queries import Listed
from lcmd_dask.store import Snapshot

_FORMS = "give (ids, distances), a mapping from ids to distances, or a table of query and item"


class _Hits(NamedTuple):
    """An entry for each hit, in order of the queries, which are numbered from 0."""

    origin: str
    query_ids: np.ndarray | None
    queries: np.ndarray
    items: np.ndarray
    values: np.ndarray | None


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))


def _entries(lists: Any) -> tuple[np.ndarray, np.ndarray]:
    """Of one list or of several, which may differ in length: each entry's list, and the entry."""
    if not _is_list(lists) or not len(lists):
        raise LcmdError(f"the store was made from neighbour lists, so a query is hits: {_FORMS}")
    lists = lists if all(map(_is_list, lists)) else [lists]
    lengths = list(map(len, lists))
    for number in np.flatnonzero(np.equal(lengths, 0))[:1]:
        raise LcmdError(f"query {number} has no hits")
    return np.arange(len(lists)).repeat(lengths), np.array(list(chain.from_iterable(lists)))


def _opened(inputs: Any) -> _Hits:
    if isinstance(inputs, list) and len(inputs) == 1 and is_location(inputs[0]):
        inputs = inputs[0]
    if is_location(inputs):
        pairs = read_pairs([inputs], str(inputs))
        names, items = (ids.to_numpy(False) for ids in (pairs.query_ids, pairs.item_ids))
        return _Hits(str(inputs), names, pairs.queries, items[pairs.items], pairs.values)
    if isinstance(inputs, Mapping):
        inputs = list(inputs), list(map(float, inputs.values()))
    if _is_list(inputs) and len(inputs) == 2 and all(map(_is_list, inputs)):
        (queries, items), (others, values) = sorted(
            map(_entries, inputs), key=lambda each: each[1].dtype.kind == "f"
        )
        if values.dtype.kind == "f" and items.dtype.kind != "f":
            if not np.array_equal(queries, others):
                raise LcmdError("the hits' ids and their distances differ in shape")
            return _Hits("the hits", None, queries, items, values)
    queries, items = _entries(inputs)
    if items.dtype.kind == "f":
        raise LcmdError(f"the store was made from neighbour lists, and has no vectors: {_FORMS}")
    return _Hits("the hits", None, queries, items, None)


def _distances(snapshot: Snapshot, hits: _Hits, places: np.ndarray, ranks_only: bool) -> np.ndarray:
    """In the store's unit, from values of the kind that its lists had."""
    (measure,) = snapshot.measures
    if ranks_only:
        return rank_distances(places + 1) / measure.scale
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
) -> tuple[np.ndarray | None, Listed]:
    """The queries' own ids, if any, and their lists. A short one repeats its last hit."""
    hits = _opened(inputs)
    rows, count = snapshot.rows_of(hits.items.astype(str).astype(object)), hits.queries[-1] + 1
    known = rows >= 0
    if hits.values is not None:
        known &= np.abs(hits.values) < LARGEST_VALUE
    lengths = np.bincount(hits.queries[known], minlength=count)
    for number in np.flatnonzero(lengths == 0)[:1]:
        first = hits.items[hits.queries == number].tolist()[0]
        raise LcmdError(
            f"{hits.origin}: no hit of query {number}, such as {first!r}, is an item of the store, "
            f"whose ids are like {snapshot.ids_of(np.zeros(1, int))[0]!r}"
        )
    starts, values = lengths.cumsum() - lengths, hits.values
    hits = hits._replace(values=None if values is None else values[known])
    places = np.arange(known.sum()) - starts.repeat(lengths)
    distances = _distances(snapshot, hits, places, ranks_only)
    entries = starts[:, None] + np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
    return hits.query_ids, sorted_by(rows[known][entries], distances.astype(np.float32)[entries])
