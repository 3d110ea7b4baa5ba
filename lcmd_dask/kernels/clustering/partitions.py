"""A cluster for each item, and a member that represents each cluster."""

from dataclasses import dataclass, replace

import numpy as np

from lcmd_dask.kernels.clustering.suggestion import ClusterCountSuggestion


def cluster_numbers_by_size(labels: np.ndarray, count: int = 0) -> np.ndarray:
    """A new number for each cluster: the largest is 0."""
    sizes = np.bincount(labels, minlength=count)
    np.minimum.at(firsts := np.full(len(sizes), len(labels)), labels, np.arange(len(labels)))
    return np.argsort(np.lexsort([firsts, -sizes])).astype(np.int32)


def select_representatives(labels: np.ndarray, misfits: np.ndarray, count: int) -> np.ndarray:
    """For each cluster, the first of its items with the least misfit, or −1 if it is empty."""
    least, members = np.full(count, np.inf, misfits.dtype), np.full(count, -1, np.int32)
    np.minimum.at(least, labels, misfits)
    best = np.flatnonzero(misfits == least[labels])
    numbers, firsts = np.unique(labels[best], return_index=True)
    members[numbers] = best[firsts]
    return members


@dataclass(frozen=True)
class Partition:
    """`representatives` has an item for each cluster. A given count has no `suggestion`."""

    labels: np.ndarray
    representatives: np.ndarray
    suggestion: ClusterCountSuggestion | None = None
    converged: bool = True

    def renumber(self, numbers: np.ndarray) -> "Partition":
        members = self.representatives[np.argsort(numbers)]
        return replace(self, labels=numbers[self.labels], representatives=members)
