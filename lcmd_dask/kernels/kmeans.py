"""k-means by Lloyd's algorithm, with distances from matrix products.

It partitions the items for the neighbour search, refines clusterings, and learns visual
dictionaries. A dictionary's centres are called *words*, and its points are image *descriptors*.
"""

from math import ceil

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.topk import argsort_smallest
from lcmd_dask.ranges import split_slices

# Entries of the (points, centres) matrix that are computed at a time, for centres and for words.
_CENTRE_SCORES_PER_BATCH = 1 << 20
_WORD_SCORES_PER_BATCH = 1 << 19
# `nearest_words` centres all vectors on the median of this many words.
_WORDS_FOR_MEDIAN = 64
# Each batch of k-means++ seeds adds an eighth to the seeds drawn so far, but at most 64.
_SEED_BATCH_DIVISOR = 8
_MAX_SEEDS_PER_BATCH = 64
# Rounds of Lloyd's algorithm that place a dictionary's initial words.
_INITIAL_ROUNDS = 3


def centroid_scores(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return |c|² − 2 p·c, of shape (points, centres), which orders a point's centres by distance.

    It is the squared distance less the point's own squared norm.
    """
    scores = points @ (-2 * centres).T
    scores += np.einsum("ij,ij->i", centres, centres)
    return scores


def nearest_centroids(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return the number of each point's nearest centre, as int32."""
    nearest = np.empty(len(points), np.int32)
    for batch in split_slices(len(points), max(_CENTRE_SCORES_PER_BATCH // len(centres), 1)):
        nearest[batch] = centroid_scores(points[batch], centres).argmin(axis=1)
    return nearest


@kernel
def group_sums(points: np.ndarray, groups: np.ndarray, n_groups: int) -> np.ndarray:
    """Return the float64 sum of each group's points, of shape (n_groups, dimensions)."""
    sums = np.zeros((n_groups, points.shape[1]), np.float64)
    for i in range(len(points)):
        total = sums[groups[i]]
        point = points[i]
        for j in range(len(point)):
            total[j] += point[j]
    return sums


def group_means(points: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the float32 mean of each group's points, or zeros for an empty group."""
    sizes = np.bincount(groups)
    return (group_sums(points, groups, len(sizes)) / sizes.clip(1)[:, None]).astype(np.float32)


def lloyd_kmeans(
    points: np.ndarray, centres: np.ndarray, rounds: int
) -> tuple[np.ndarray, np.ndarray]:
    """Run Lloyd's algorithm from `centres`, and return the new centres and each point's group.

    The groups are those that the last round averaged. An empty group keeps its centre.
    """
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
    """Return the numbers of each descriptor's `count` nearest words, and the distances to them.

    Both have shape (descriptors, count), with the nearest word first.
    """
    # Centre the vectors, because a large common offset would make the scores lose precision.
    origin = np.median(words[:_WORDS_FOR_MEDIAN], axis=0)
    words = words - origin
    nearest = np.empty((len(descriptors), count), np.int32)
    distances = np.empty(nearest.shape, np.float32)
    for batch in split_slices(len(descriptors), max(_WORD_SCORES_PER_BATCH // len(words), 1)):
        points = (descriptors[batch] - origin).astype(np.float32, copy=False)
        scores = centroid_scores(points, words)
        if count == 1:
            nearest[batch, 0] = scores.argmin(axis=1)
        else:
            nearest[batch] = argsort_smallest(scores, count)
        squares = np.take_along_axis(scores, nearest[batch], axis=1)
        squares += np.einsum("ij,ij->i", points, points)[:, None]
        distances[batch] = np.sqrt(np.maximum(squares, 0))
    return nearest, distances


def sum_by_nearest_word(points: np.ndarray, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum and the number of the points that are nearest to each word."""
    nearest = nearest_centroids(points, words)
    sums = group_sums(points, nearest, len(words)).astype(np.float32)
    return sums, np.bincount(nearest, minlength=len(words))


def initialise_words(
    descriptors: np.ndarray, embedded: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return `count` initial words: the mean descriptors of k-means groups.

    k-means runs on `embedded`, which has a low-dimensional embedding of each descriptor.
    """
    embedded = embedded - embedded.mean(axis=0)
    seeds = _kmeans_plus_plus(embedded, count, rng)
    groups = lloyd_kmeans(embedded, embedded[seeds], _INITIAL_ROUNDS)[1]
    sizes = np.bincount(groups, minlength=count)[:, None]
    means = group_sums(descriptors, groups, count) / sizes.clip(1)
    return np.where(sizes > 0, means, descriptors[seeds]).astype(np.float32)


def _kmeans_plus_plus(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the rows of `count` k-means++ seeds: row 0, and others drawn in batches for speed."""
    norms = np.einsum("ij,ij->i", points, points)
    # Each point's squared distance to its nearest seed.
    squares = np.full(len(points), np.inf)
    seeds = batch = np.array([0])
    while len(seeds) < count:
        squares = np.minimum(squares, centroid_scores(points, points[batch]).min(axis=1) + norms)
        # The smallest of these exponential variates are a weighted draw without replacement.
        keys = rng.exponential(size=len(points)) / np.maximum(squares, 1e-30)
        keys[seeds] = np.inf
        size = min(ceil(len(seeds) / _SEED_BATCH_DIVISOR), _MAX_SEEDS_PER_BATCH, count - len(seeds))
        batch = np.argsort(keys)[:size]
        seeds = np.concatenate([seeds, batch])
    return seeds
