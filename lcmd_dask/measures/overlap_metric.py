"""The distance between sparse histograms over very many words."""

import numpy as np

from lcmd_dask.kernels.sparse_words import overlap_distances

MAX_SPARSE_WORDS = 1 << 17
MAX_WORDS_PER_IMAGE = 1024
SPARSE_HISTOGRAM_WIDTH = 2 * MAX_WORDS_PER_IMAGE
_EMBEDDING_WIDTH = 1024
# Sums of multiples of this are exact in float32, so equal rows are at exactly zero.
_QUANTUM = 2.0**-22
_PAIRS_AT_ONCE = 1 << 20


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
