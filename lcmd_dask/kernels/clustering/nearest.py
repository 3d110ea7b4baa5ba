"""Nearest neighbours among a sample that fits in memory."""

from dataclasses import dataclass

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.kmeans import centroid_scores, lloyd_kmeans, nearest_centroids
from lcmd_dask.kernels.selection import KnnAccumulator, argsort_smallest
from lcmd_dask.spans import split_range

_POINTS_A_PRODUCT = 1024
_VOTERS = 5
_ANCHORS_A_CELL = 64
_CELLS_AN_ANCHOR = 3


def _squares(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", vectors, vectors)


def brute_force_neighbours(
    points: np.ndarray, count: int, rows: range
) -> tuple[np.ndarray, np.ndarray]:
    """The `count` other points nearest to each of `rows`, and the distances to them."""
    queries, nearest = points[rows.start : rows.stop], KnnAccumulator(np.asarray(rows), count)
    # With two more columns, one product gives whole squared distances.
    left = np.column_stack([-2 * queries, np.ones(len(rows), np.float32), _squares(queries)])
    for part in split_range(len(points), _POINTS_A_PRODUCT):
        others = points[part.start : part.stop]
        right = np.column_stack([others, _squares(others), np.ones(len(part), np.float32)])
        nearest.push(np.arange(part.start, part.stop), left @ right.T)
    found = nearest.result()[0]
    # That product loses small distances to rounding.
    return found, np.sqrt(_squares(points[found] - queries[:, None]))


@kernel
def _vote(
    queries: np.ndarray, voters: np.ndarray, points: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    chosen, totals = np.empty(len(queries), np.int32), np.zeros(labels.max() + 1)
    for i in range(len(queries)):
        chosen[i] = labels[voters[i, 0]]
        for voter in voters[i]:
            square = np.float32(0)
            for j in range(queries.shape[1]):
                square += (queries[i, j] - points[voter, j]) ** 2
            totals[labels[voter]] += 1 / (square + 1e-30)
            if totals[labels[voter]] > totals[chosen[i]]:
                chosen[i] = labels[voter]
        for voter in voters[i]:
            totals[labels[voter]] = 0
    return chosen


@dataclass(frozen=True)
class AnchorIndex:
    """Labelled points, listed under their nearest few k-means cells."""

    points: np.ndarray
    labels: np.ndarray
    centres: np.ndarray
    starts: np.ndarray
    members: np.ndarray

    @classmethod
    def build(cls, points: np.ndarray, labels: np.ndarray) -> "AnchorIndex":
        """`points` must be in random order."""
        centres, _ = lloyd_kmeans(points, points[: -(-len(points) // _ANCHORS_A_CELL)], 3)
        listed = argsort_smallest(
            centroid_scores(points, centres), min(_CELLS_AN_ANCHOR, len(centres))
        )
        used, sizes = np.unique(listed, return_counts=True)
        members = np.argsort(listed.ravel(), kind="stable") // listed.shape[1]
        starts = np.concatenate([[0], np.cumsum(sizes)])
        return cls(points, labels.astype(np.int32), centres[used], starts, members.astype(np.int32))

    def predict(self, queries: np.ndarray) -> np.ndarray:
        """The label of each query's nearest anchors, weighted so that an equal one decides."""
        cells = nearest_centroids(queries, self.centres)
        chosen = np.empty(len(queries), np.int32)
        for cell in np.unique(cells):
            asking = np.flatnonzero(cells == cell)
            members = self.members[self.starts[cell] : self.starts[cell + 1]]
            labels, centre = self.labels[members], self.centres[cell]
            if (labels == labels[0]).all():
                chosen[asking] = labels[0]
                continue
            near, points = queries[asking] - centre, self.points[members] - centre
            voters = argsort_smallest(centroid_scores(near, points), min(_VOTERS, len(members)))
            chosen[asking] = _vote(near, voters, points, labels)
        return chosen
