"""Distances between float32 vectors."""

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.lanes import prefetch
from lcmd_dask.kernels.row_distance import CHI_SQUARED, CITYBLOCK, EUCLIDEAN, row_distance

# Below this share of the squared norms, |a|² + |b|² − 2ab has lost too many digits.
_CANCELLATION = np.float32(1e-2)
_ROWS_IN_CACHE = 64
PREFETCH_ROWS = 8


@kernel
def paired_distances(
    kind: int, a: np.ndarray, b: np.ndarray, rows_a: np.ndarray, rows_b: np.ndarray
) -> np.ndarray:
    distances = np.empty(len(rows_a), np.float32)
    for i in range(len(rows_a)):
        ahead = rows_b[min(i + PREFETCH_ROWS, len(rows_b) - 1)]
        for column in range(0, min(b.shape[1], 256), 16):
            prefetch(b, ahead, column)
        distances[i] = row_distance(kind, a, rows_a[i], b, rows_b[i])
    return distances


@kernel
def direct_pairwise_distances(kind: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    distances = np.empty((len(a), len(b)), np.float32)
    for start in range(0, len(b), _ROWS_IN_CACHE):
        for i in range(len(a)):
            for j in range(start, min(start + _ROWS_IN_CACHE, len(b))):
                distances[i, j] = row_distance(kind, a, i, b, j)
    return distances


@kernel
def _squared_norms(a: np.ndarray) -> np.ndarray:
    norms = np.empty(len(a), np.float32)
    for i in range(len(a)):
        row, total = a[i], np.float32(0)
        for j in range(len(row)):
            total += row[j] * row[j]
        norms[i] = total
    return norms


@kernel
def _products_to_distances(kind: int, products: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    norms_a, norms_b = _squared_norms(a), _squared_norms(b)
    for i in range(len(a)):
        row, norm, doubtful = products[i], norms_a[i], False
        for j in range(len(row)):
            norms = norm + norms_b[j]
            squared = norms - np.float32(2) * row[j]
            lost = squared < _CANCELLATION * norms
            doubtful |= lost
            distance = np.sqrt(abs(squared)) if kind == EUCLIDEAN else squared * np.float32(0.5)
            row[j] = np.float32(-1) if lost else distance
        if doubtful:
            for j in range(len(row)):
                if row[j] < 0:
                    row[j] = row_distance(kind, a, i, b, j)


def compute_pairwise_distances(kind: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The (len(a), len(b)) distances. Equal rows are at exactly zero."""
    if kind in (CITYBLOCK, CHI_SQUARED):
        return direct_pairwise_distances(kind, a, b)
    products = a @ b.T
    _products_to_distances(kind, products, a, b)
    return products
