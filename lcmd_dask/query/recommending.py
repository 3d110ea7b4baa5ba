"""One list for several examples: each is a source of the diffusion, or if unwanted a sink."""

from collections.abc import Sequence

import numpy as np

from lcmd_dask.neighbours.queries import QueryBatch, RowFilter
from lcmd_dask.query.searcher import RankedLists, Searcher

# A source's weight is halved at this rank. Otherwise one in a tight group would fill the list.
_HALF_RANK = 20
# Scores count in full down to this rank. The very best may be a copy's, and dwarf the rest.
_FULL_RANK = 5
# Keeps the order of items that only their distance ranks.
_FLOOR = 1e-6
_SHORTEST = 100
# A sink's list is so many times longer, to cover what the sources reach of its kind.
_SINK_REACH = 4


def _shares(
    searcher: Searcher, examples: Sequence[QueryBatch], top: int, passing: RowFilter | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each entry of each example's list: its row, its share of a full score, and its rank."""
    found = [(np.empty(0, np.int32), np.empty(0), np.empty(0, int))]
    for points in examples:
        rows, scores, _ = searcher.rank(points, top, passing)
        full = np.fmin.reduce(scores[:, :_FULL_RANK], axis=1, keepdims=True, initial=np.inf)
        shares = _FLOOR + np.minimum(scores, full) / np.maximum(full, np.float32(1e-35))
        found.append((rows[rows >= 0], shares[rows >= 0], (rows >= 0).nonzero()[1]))
    rows, shares, ranks = map(np.concatenate, zip(*found, strict=True))
    return rows, shares, ranks


def recommend_from_examples(
    searcher: Searcher,
    like: Sequence[QueryBatch],
    unlike: Sequence[QueryBatch],
    top: int,
    passing: RowFilter | None,
) -> RankedLists:
    """The examples themselves are left out. A distance is to the nearest one that is liked."""
    own = [points.own_rows for points in (*like, *unlike) if points.own_rows is not None]
    length = max(top + sum(map(len, own)), _SHORTEST) * (1 + bool(unlike))
    rows, shares, ranks = _shares(searcher, like, length, passing)
    sunk, losses, _ = _shares(searcher, unlike, _SINK_REACH * length, passing)
    reached, places = np.unique(np.concatenate([rows, sunk]), return_inverse=True)
    totals = np.bincount(places, np.concatenate([shares / (1 + ranks / _HALF_RANK), -losses]))
    wanted = np.isin(reached, rows) & ~np.isin(reached, np.concatenate([rows[:0], *own]))
    best = np.flatnonzero(wanted)[np.argsort(-totals[wanted], kind="stable")[:top]]
    if not len(best):
        return RankedLists.empty(1, 0)
    distances = [
        searcher.distances(points, np.tile(reached[best], (len(points.features), 1)))
        for points in like
    ]
    nearest = np.fmin.reduce(np.vstack(distances))
    return RankedLists(reached[None, best], totals[None, best].astype(np.float32), nearest[None])
