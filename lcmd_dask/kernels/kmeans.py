"""Lloyd's k-means on matrix products.

Descriptors against the words of a dictionary.
"""

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.topk import argsort_smallest
from lcmd_dask.ranges import split_slices

_CELLS_PER_PRODUCT = 1 << 20

_CELLS_A_PRODUCT = 1 << 19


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


def nearest_words(
    descriptors: np.ndarray, words: np.ndarray, count: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Each descriptor's `count` nearest words (int32), nearest first, and the distances."""
    # Centred, so that an offset common to all costs the product no digits.
    centre = np.median(words[:64], axis=0)
    words = words - centre
    numbers = np.empty((len(descriptors), count), np.int32)
    distances = np.empty(numbers.shape, np.float32)
    for part in split_slices(len(descriptors), max(_CELLS_A_PRODUCT // len(words), 1)):
        points = (descriptors[part] - centre).astype(np.float32, copy=False)
        scores = centroid_scores(points, words)
        numbers[part] = (
            scores.argmin(axis=1)[:, None] if count == 1 else argsort_smallest(scores, count)
        )
        squares = np.take_along_axis(scores, numbers[part], axis=1)
        squares += np.einsum("ij,ij->i", points, points)[:, None]
        distances[part] = np.sqrt(np.maximum(squares, 0))
    return numbers, distances


def sum_by_nearest_word(points: np.ndarray, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sum and the number of the points nearest to each word."""
    nearest = nearest_centroids(points, words)
    sums = group_sums(points, nearest, len(words)).astype(np.float32)
    return sums, np.bincount(nearest, minlength=len(words))


def _spread_seeds(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Rows to start words at: k-means++, drawn a batch at a time to use matrix products."""
    norms, squares = np.einsum("ij,ij->i", points, points), np.full(len(points), np.inf)
    chosen = batch = np.array([0])
    while len(chosen) < count:
        squares = np.minimum(squares, centroid_scores(points, points[batch]).min(axis=1) + norms)
        # The smallest of these exponential variates are a weighted draw without replacement.
        keys = rng.exponential(size=len(points)) / np.maximum(squares, 1e-30)
        keys[chosen] = np.inf
        batch = np.argsort(keys)[: min(-(-len(chosen) // 8), 64, count - len(chosen))]
        chosen = np.concatenate([chosen, batch])
    return chosen


def initialise_words(
    descriptors: np.ndarray, embedded: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """The means of the descriptors that k-means groups together in their embedding."""
    embedded = embedded - embedded.mean(axis=0)
    seeds = _spread_seeds(embedded, count, rng)
    groups = lloyd_kmeans(embedded, embedded[seeds], 3)[1]
    sizes = np.bincount(groups, minlength=count)[:, None]
    means = group_sums(descriptors, groups, count) / sizes.clip(1)
    return np.where(sizes > 0, means, descriptors[seeds]).astype(np.float32)
