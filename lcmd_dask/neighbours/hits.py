"""Nearest items where there is nothing to search by: a query's hits, and then their neighbours."""

import numpy as np

from lcmd_dask.kernels.lists import mark_first_occurrences
from lcmd_dask.kernels.selection import first_true_columns, sort_ascending, take_along_rows
from lcmd_dask.neighbours.imported import MAX_EXPANDED_NEIGHBOURS, PADDING_DISTANCE_FACTOR
from lcmd_dask.neighbours.queries import QueryBatch, RowFilter, RowsAndValues, look_up_distances
from lcmd_dask.spans import split_slices
from lcmd_dask.store import CachedListTable, Snapshot, schema

_PAIRS_AT_ONCE = 1 << 20
_FARTHEST = np.float32(1e18)


class HitSearch:
    """As `FeatureSearch`, for points that have `hits`."""

    def __init__(self, snapshot: Snapshot, budget: int) -> None:
        self._snapshot, self._all = snapshot, RowFilter.from_mask(snapshot.live_mask())
        self._lists = CachedListTable(snapshot.lists(schema.NEIGHBOURS), budget)

    def _neighbours(self, rows: np.ndarray) -> RowsAndValues:
        slots, listed, distances = self._lists.locate(rows)
        return listed[slots], np.minimum(distances[slots], _FARTHEST)

    def queries_from_rows(self, rows: np.ndarray) -> QueryBatch:
        return QueryBatch(np.empty((len(rows), 0), np.float32), {}, rows, self._neighbours(rows))

    def _exact(self, points: QueryBatch) -> np.ndarray | None:
        """The distances to all rows, which exact mode keeps for its items."""
        if points.own_rows is None or schema.DISTANCE not in self._snapshot:
            return None
        return self._snapshot[schema.DISTANCE].take(points.own_rows)

    def _reached(self, points: QueryBatch, width: int, members: np.ndarray) -> RowsAndValues:
        """With repeats, and with at least `width` of the `members`."""
        if (exact := self._exact(points)) is not None:
            return np.tile(members, (len(exact), 1)), exact[:, members]
        assert points.hits
        rows, distances = points.hits
        theirs, steps = self._neighbours(rows[:, :MAX_EXPANDED_NEIGHBOURS])
        # As for imported lists: two steps are at right angles, and what is not reached is far.
        steps = np.hypot(distances[:, :MAX_EXPANDED_NEIGHBOURS, None], steps).reshape(len(rows), -1)
        steps = np.maximum(steps, np.where(distances < _FARTHEST, distances, 0).max(1)[:, None])
        # Consecutive rows are near each other.
        around = np.searchsorted(members, rows[:, :1]) - width // 2 + np.arange(width + 1)
        last = steps.max(axis=1, where=steps < _FARTHEST, initial=1, keepdims=True)
        far = np.broadcast_to(PADDING_DISTANCE_FACTOR * last, around.shape)
        reached = [rows, theirs.reshape(len(rows), -1), members[around % len(members)]]
        return np.hstack(reached), np.hstack([distances, steps, far], dtype=np.float32)

    def nearest(
        self, points: QueryBatch, width: int, passing: RowFilter | None = None
    ) -> RowsAndValues:
        (marks, members), count = passing or self._all, len(points.features)
        found = np.empty((count, width), np.int32), np.empty((count, width), np.float32)
        dense = len(members) * (schema.DISTANCE in self._snapshot)
        size = _PAIRS_AT_ONCE // (MAX_EXPANDED_NEIGHBOURS * self._lists.width + width + dense) + 1
        for batch in split_slices(count, size):
            rows, distances = self._reached(some := points.select(batch), width, members)
            order, distances = sort_ascending(distances)
            wanted = mark_first_occurrences(rows := take_along_rows(rows, order)) & marks[rows]
            if some.own_rows is not None:
                wanted &= rows != some.own_rows[:, None]
            places = first_true_columns(wanted, width)
            found[0][batch], found[1][batch] = (
                take_along_rows(rows, places),
                take_along_rows(distances, places),
            )
        return found

    def distances(
        self, points: QueryBatch, rows: np.ndarray, known: RowsAndValues | None = None
    ) -> np.ndarray:
        """NaN for a row that is not among the hits."""
        if (exact := self._exact(points)) is not None:
            return take_along_rows(exact, rows)
        assert points.hits
        return look_up_distances(points.hits, rows)
