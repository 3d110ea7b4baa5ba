"""The interface between a way of comparing items and the stages."""

from typing import Protocol

import numpy as np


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
