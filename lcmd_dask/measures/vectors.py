"""Metrics on vectors."""

from dataclasses import dataclass

import numpy as np

from lcmd_dask.kernels import distances, row_distance

_WIDEST_EMBEDDING = 1024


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
        return count_sketch(np.sqrt(a) if self.kind == row_distance.CHI_SQUARED else a)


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


EUCLIDEAN_METRIC = VectorMetric(row_distance.EUCLIDEAN)

# Between unit vectors, half the squared distance is 1 − cos.
VECTOR_METRICS = {
    "euclidean": EUCLIDEAN_METRIC,
    "cosine": VectorMetric(row_distance.HALF_SQUARED),
    "correlation": VectorMetric(row_distance.HALF_SQUARED),
    "cityblock": VectorMetric(row_distance.CITYBLOCK),
    # Between rows of bits, the squared distance is the Hamming distance.
    "hamming": VectorMetric(row_distance.HALF_SQUARED),
    "chi2": VectorMetric(row_distance.CHI_SQUARED),
}
