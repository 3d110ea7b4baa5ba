"""Descriptors against the words of a dictionary."""

import numpy as np

from lcmd_dask.kernels.kmeans import centroid_scores, group_sums, lloyd_kmeans, nearest_centroids
from lcmd_dask.kernels.selection import argsort_smallest
from lcmd_dask.spans import split_slices

_CELLS_A_PRODUCT = 1 << 19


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
