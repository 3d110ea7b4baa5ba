"""A tree of visual words, and the distance between sparse histograms of its leaves."""

import numpy as np

from lcmd_dask.kernels.jit import kernel


@kernel
def descend_vocabulary_tree(
    points: np.ndarray, centres: np.ndarray, first_child: np.ndarray, children: np.ndarray
) -> np.ndarray:
    """The leaf that each point reaches from node 0, by taking the nearest child."""
    leaves = np.zeros(len(points), np.int64)
    for i in range(len(points)):
        point, node = points[i], 0
        while children[node]:
            first, count, least = first_child[node], children[node], np.float32(np.inf)
            for child in range(first, first + count):
                centre, total = centres[child], np.float32(0)
                for j in range(len(point)):
                    gap = point[j] - centre[j]
                    total += gap * gap
                if total < least or child == first:
                    node, least = child, total
        leaves[i] = node
    return leaves


@kernel
def overlap_distances(
    a: np.ndarray, b: np.ndarray, rows_a: np.ndarray, rows_b: np.ndarray, words: int
) -> np.ndarray:
    """Half the L1 distance between rows of word numbers followed by as many weights.

    Unused places come last, with weight 0. Word numbers are below `words`, a power of two.
    """
    half = a.shape[1] // 2
    distances = np.empty(len(rows_a), np.float32)
    dense, spread, own_total = np.zeros(words, np.float32), -1, np.float32(0)
    for i in range(len(rows_a)):
        if rows_a[i] != spread:
            if spread >= 0:
                for j in range(half):
                    dense[int(a[spread, j]) & (words - 1)] = 0
            spread, own_total = rows_a[i], np.float32(0)
            for j in range(half):
                dense[int(a[spread, j]) & (words - 1)] += a[spread, half + j]
                own_total += a[spread, half + j]
        row, total = b[rows_b[i]], own_total
        for j in range(half):
            weight = row[half + j]
            if weight == 0:
                break
            total += weight - np.float32(2) * min(weight, dense[int(row[j]) & (words - 1)])
        distances[i] = total / 2
    return distances
