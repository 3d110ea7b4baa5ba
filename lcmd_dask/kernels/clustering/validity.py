"""Three indices of how well a partition fits its points, and their vote on the cluster count."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lcmd_dask.kernels.clustering.suggestion import ClusterCountSuggestion
from lcmd_dask.kernels.kmeans import group_sums


@dataclass(frozen=True)
class ValidityVote:
    """Each index's choice of a cluster count, and the silhouette of each of the `counts`."""

    choices: dict[str, int]
    counts: np.ndarray
    silhouettes: np.ndarray

    @property
    def count(self) -> int:
        return sorted(self.choices.values())[1]

    @property
    def suggestion(self) -> ClusterCountSuggestion:
        return ClusterCountSuggestion.from_scores(
            self.count, self.counts, self.silhouettes, self.choices
        )


def _distances(points: np.ndarray) -> np.ndarray:
    norms = np.einsum("ij,ij->i", points, points)
    squares = norms[:, None] + norms - 2 * points @ points.T
    np.fill_diagonal(squares, 0)
    return np.sqrt(np.maximum(squares, 0))


def silhouette_index(distances: np.ndarray, labels: np.ndarray, sizes: np.ndarray) -> float:
    sums, items = group_sums(distances, labels, len(sizes)), np.arange(len(labels))
    own = sums[labels, items] / np.maximum(sizes[labels] - 1, 1)
    sums[labels, items] = np.inf
    other = (sums / sizes[:, None]).min(axis=0)
    widths = (other - own) / np.maximum(np.maximum(own, other), 1e-30)
    return float(np.where(sizes[labels] > 1, widths, 0).mean())


def davies_bouldin_index(points: np.ndarray, labels: np.ndarray, sizes: np.ndarray) -> float:
    centres = group_sums(points, labels, len(sizes)) / sizes[:, None]
    spreads = np.bincount(labels, np.linalg.norm(points - centres[labels], axis=1)) / sizes
    ratios = (spreads[:, None] + spreads) / np.maximum(_distances(centres), 1e-30)
    np.fill_diagonal(ratios, 0)
    return float(ratios.max(axis=1).mean())


def weighted_inter_intra_index(
    similarities: np.ndarray, labels: np.ndarray, sizes: np.ndarray
) -> float:
    """Strehl's weighted inter-intra index, with its penalty on the number of clusters."""
    n, count = len(labels), len(sizes)
    to_items = group_sums(similarities, labels, count)
    own = np.bincount(labels, to_items[labels, np.arange(n)])
    inter = ((to_items.sum(axis=1) - own) / (n - sizes)).sum()
    # An item's similarity to itself, 1, is not a pair.
    intra = ((own - sizes) / np.maximum(sizes - 1, 1)).sum()
    return float((1 - 2 * count / n) * (1 - inter / max(intra, 1e-30)))


def vote_on_cluster_count(
    points: np.ndarray, partitions: Iterable[tuple[int, np.ndarray]]
) -> ValidityVote:
    """Score each partition, given with its cluster count. Holds two n × n matrices."""
    points = points.astype(np.float64)
    distances = _distances(points).astype(np.float32)
    similarities = np.exp(-((distances / max(float(np.median(distances)), 1e-15)) ** 2))
    counts, scores = [], []
    for count, partition in partitions:
        _, labels, sizes = np.unique(partition, return_inverse=True, return_counts=True)
        counts.append(count)
        scores.append(
            (
                silhouette_index(distances, labels, sizes),
                -davies_bouldin_index(points, labels, sizes),
                weighted_inter_intra_index(similarities, labels, sizes),
            )
            if len(sizes) > 1
            else (-1, -np.inf, -np.inf)
        )
    winners = np.array(counts)[np.argmax(scores, axis=0)].tolist()
    choices = dict(zip(("silhouette", "davies_bouldin", "wint"), winners, strict=True))
    return ValidityVote(choices, np.array(counts), np.array(scores)[:, 0])
