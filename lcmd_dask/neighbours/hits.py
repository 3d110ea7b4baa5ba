"""Nearest items where there is nothing to search by: a query's hits, and then their neighbours."""

import numpy as np

from lcmd_dask.kernels.lists import first_mentions
from lcmd_dask.kernels.selection import ascending, marked_first, picked
from lcmd_dask.neighbours.imported import FAR, STEPPING_STONES
from lcmd_dask.neighbours.queries import Listed, Passing, Points, listed_distances
from lcmd_dask.spans import slices
from lcmd_dask.store import CachedLists, Snapshot, schema

_PAIRS_AT_ONCE = 1 << 20
_FARTHEST = np.float32(1e18)


class HitSearch:
    """As `QuerySearch`, for points that have `hits`."""

    def __init__(self, snapshot: Snapshot, budget: int) -> None:
        self._snapshot, self._all = snapshot, Passing.of(snapshot.live())
        self._lists = CachedLists(snapshot.lists(schema.NEIGHBOURS), budget)

    def _neighbours(self, rows: np.ndarray) -> Listed:
        slots, listed, distances = self._lists.locate(rows)
        return listed[slots], np.minimum(distances[slots], _FARTHEST)

    def items(self, rows: np.ndarray) -> Points:
        return Points(np.empty((len(rows), 0), np.float32), {}, rows, self._neighbours(rows))

    def _exact(self, points: Points) -> np.ndarray | None:
        """The distances to all rows, which exact mode keeps for its items."""
        if points.own_rows is None or schema.DISTANCE not in self._snapshot:
            return None
        return self._snapshot[schema.DISTANCE].take(points.own_rows)

    def _reached(self, points: Points, width: int, members: np.ndarray) -> Listed:
        """With repeats, and with at least `width` of the `members`."""
        if (exact := self._exact(points)) is not None:
            return np.tile(members, (len(exact), 1)), exact[:, members]
        assert points.hits
        rows, distances = points.hits
        theirs, steps = self._neighbours(rows[:, :STEPPING_STONES])
        # As for imported lists: two steps are at right angles, and what is not reached is far.
        steps = np.hypot(distances[:, :STEPPING_STONES, None], steps).reshape(len(rows), -1)
        steps = np.maximum(steps, np.where(distances < _FARTHEST, distances, 0).max(1)[:, None])
        # Consecutive rows are near each other.
        around = np.searchsorted(members, rows[:, :1]) - width // 2 + np.arange(width + 1)
        last = steps.max(axis=1, where=steps < _FARTHEST, initial=1, keepdims=True)
        far = np.broadcast_to(FAR * last, around.shape)
        reached = [rows, theirs.reshape(len(rows), -1), members[around % len(members)]]
        return np.hstack(reached), np.hstack([distances, steps, far], dtype=np.float32)

    def nearest(self, points: Points, width: int, passing: Passing | None = None) -> Listed:
        (marks, members), count = passing or self._all, len(points.features)
        found = np.empty((count, width), np.int32), np.empty((count, width), np.float32)
        dense = len(members) * (schema.DISTANCE in self._snapshot)
        size = _PAIRS_AT_ONCE // (STEPPING_STONES * self._lists.width + width + dense) + 1
        for batch in slices(count, size):
            rows, distances = self._reached(some := points.only(batch), width, members)
            order, distances = ascending(distances)
            wanted = first_mentions(rows := picked(rows, order)) & marks[rows]
            if some.own_rows is not None:
                wanted &= rows != some.own_rows[:, None]
            places = marked_first(wanted, width)
            found[0][batch], found[1][batch] = picked(rows, places), picked(distances, places)
        return found

    def distances(
        self, points: Points, rows: np.ndarray, known: Listed | None = None
    ) -> np.ndarray:
        """NaN for a row that is not among the hits."""
        if (exact := self._exact(points)) is not None:
            return picked(exact, rows)
        assert points.hits
        return listed_distances(points.hits, rows)
