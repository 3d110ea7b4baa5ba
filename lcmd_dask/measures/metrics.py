"""The interface between a way of comparing items and the stages.

Metrics on vectors.

The distance between sparse histograms over very many words.

A tree of visual words, and the distance between sparse histograms of its leaves.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lcmd_dask.kernels import distances
from lcmd_dask.kernels.jit import kernel

_WIDEST_EMBEDDING = 1024

MAX_SPARSE_WORDS = 1 << 17
MAX_WORDS_PER_IMAGE = 1024
SPARSE_HISTOGRAM_WIDTH = 2 * MAX_WORDS_PER_IMAGE
_EMBEDDING_WIDTH = 1024
# Sums of multiples of this are exact in float32, so equal rows are at exactly zero.
_QUANTUM = 2.0**-22
_PAIRS_AT_ONCE = 1 << 20


class Metric(Protocol):
    """Distances between items that are described by float32 rows of one width."""

    @property
    def is_expensive(self) -> bool:
        """Whether a search should shortlist by `embed` and compare only the shortlist."""

    def pairwise_distances(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """All distances, float32 of shape (len(a), len(b)). Equal rows give exactly 0."""

    def paired_distances(
        self, a: np.ndarray, b: np.ndarray, rows_a: np.ndarray, rows_b: np.ndarray
    ) -> np.ndarray:
        """The distance from a[rows_a[i]] to b[rows_b[i]] for each i. `rows_a` comes in runs."""

    def embed(self, a: np.ndarray) -> np.ndarray:
        """Float32 vectors whose Euclidean neighbours are about this metric's neighbours."""


@dataclass(frozen=True)
class VectorMetric:
    kind: int
    is_expensive = False

    def pairwise_distances(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return distances.compute_pairwise_distances(self.kind, a, b)

    def paired_distances(
        self, a: np.ndarray, b: np.ndarray, rows_a: np.ndarray, rows_b: np.ndarray
    ) -> np.ndarray:
        return distances.paired_distances(self.kind, a, b, rows_a, rows_b)

    def embed(self, a: np.ndarray) -> np.ndarray:
        # The Hellinger distance is within a factor of two of χ².
        return count_sketch(np.sqrt(a) if self.kind == distances.CHI_SQUARED else a)


def count_sketch(vectors: np.ndarray, widest: int = _WIDEST_EMBEDDING) -> np.ndarray:
    """Narrow very wide vectors by a count sketch, which about keeps their distances."""
    width = vectors.shape[1]
    if width <= widest:
        return vectors
    # Stored cells depend on these signs, and only the legacy generator promises its stream.
    signs = np.random.RandomState(0).choice(np.array([-1, 1], np.float32), width)
    folded = np.zeros((len(vectors), widest // 2), np.float32)
    for start in range(0, width, folded.shape[1]):
        columns = slice(start, start + folded.shape[1])
        folded[:, : len(signs[columns])] += vectors[:, columns] * signs[columns]
    return folded


EUCLIDEAN_METRIC = VectorMetric(distances.EUCLIDEAN)

# Between unit vectors, half the squared distance is 1 − cos.
VECTOR_METRICS = {
    "euclidean": EUCLIDEAN_METRIC,
    "cosine": VectorMetric(distances.HALF_SQUARED),
    "correlation": VectorMetric(distances.HALF_SQUARED),
    "cityblock": VectorMetric(distances.CITYBLOCK),
    # Between rows of bits, the squared distance is the Hamming distance.
    "hamming": VectorMetric(distances.HALF_SQUARED),
    "chi2": VectorMetric(distances.CHI_SQUARED),
}


def pack_sparse_histogram(words: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The heaviest of the distinct words, then their weights, which sum to 1."""
    kept = np.argsort(-weights, kind="stable")[:MAX_WORDS_PER_IMAGE]
    row = np.zeros((2, MAX_WORDS_PER_IMAGE), np.float32)
    shares = np.rint(weights[kept] / weights[kept].sum() / _QUANTUM) * _QUANTUM
    row[:, : len(kept)] = words[kept], shares
    return row.ravel()


class OverlapMetric:
    """1 − Σ min(p, q), which is half the L1 distance."""

    is_expensive = False

    def pairwise_distances(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        distances = np.empty((len(a), len(b)), np.float32)
        step = max(_PAIRS_AT_ONCE // max(len(b), 1), 1)
        for start in range(0, len(a), step):
            band = distances[start : start + step]
            rows, columns = np.indices(band.shape).reshape(2, -1)
            band[:] = self.paired_distances(a, b, rows + start, columns).reshape(band.shape)
        return distances

    def paired_distances(
        self, a: np.ndarray, b: np.ndarray, rows_a: np.ndarray, rows_b: np.ndarray
    ) -> np.ndarray:
        rows_a, rows_b = (np.ascontiguousarray(rows, np.intp) for rows in (rows_a, rows_b))
        return overlap_distances(a, b, rows_a, rows_b, MAX_SPARSE_WORDS)

    def embed(self, a: np.ndarray) -> np.ndarray:
        """A count sketch of the weights' roots."""
        # Multiplicative hashing: the top bit gives the sign, and the bits below it the column.
        hashed = a[:, :MAX_WORDS_PER_IMAGE].astype(np.uint32) * np.uint32(2654435761)
        signed = np.where(hashed >> 31, 1, -1) * np.sqrt(a[:, MAX_WORDS_PER_IMAGE:])
        bins = np.arange(len(a))[:, None] * _EMBEDDING_WIDTH + (hashed >> 21) % _EMBEDDING_WIDTH
        sums = np.bincount(bins.ravel(), signed.ravel(), len(a) * _EMBEDDING_WIDTH)
        return sums.reshape(len(a), _EMBEDDING_WIDTH).astype(np.float32)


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
