"""Lloyd's k-means on matrix products."""

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.spans import split_slices

_CELLS_PER_PRODUCT = 1 << 20


def centroid_scores(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """For each point, a number for each centre that grows with the distance to it."""
    scores = points @ (-2 * centres).T
    scores += np.einsum("ij,ij->i", centres, centres)
    return scores


def nearest_centroids(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    nearest = np.empty(len(points), np.int32)
    for part in split_slices(len(points), max(_CELLS_PER_PRODUCT // len(centres), 1)):
        nearest[part] = centroid_scores(points[part], centres).argmin(axis=1)
    return nearest


@kernel
def group_sums(points: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    sums = np.zeros((count, points.shape[1]), np.float64)
    for i in range(len(points)):
        total, point = sums[groups[i]], points[i]
        for j in range(len(point)):
            total[j] += point[j]
    return sums


def group_means(points: np.ndarray, groups: np.ndarray) -> np.ndarray:
    sizes = np.bincount(groups)
    return (group_sums(points, groups, len(sizes)) / sizes.clip(1)[:, None]).astype(np.float32)


def lloyd_kmeans(
    points: np.ndarray, centres: np.ndarray, rounds: int
) -> tuple[np.ndarray, np.ndarray]:
    """Improve the centres; also return each point's group. An empty group keeps its centre."""
    centres = centres.copy()
    for _ in range(rounds):
        groups = nearest_centroids(points, centres)
        sizes = np.bincount(groups, minlength=len(centres))
        used = sizes > 0
        centres[used] = group_sums(points, groups, len(centres))[used] / sizes[used, None]
    return centres, groups
