"""A number of clusters that is suggested, and how sure that is.

A cluster for each item, and a member that represents each cluster.

How well two partitions of the same items agree.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import coo_array, csr_array, eye_array, hstack
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

# A level that scores this share below the best counts 1/e as much.
_TEMPERATURE = 0.05
_NEAR = 1.5
_APART = 2


@dataclass(frozen=True)
class ClusterCountSuggestion:
    """`coarser` and `finer` are the best counts that are at most half and at least twice as many.

    `confidence` is the best score, times the share of the well-scoring levels whose clusters have
    the chosen size within a factor of 1.5. `choices` has the count that each of three validity
    indices prefers.
    """

    count: int
    confidence: float
    coarser: int | None
    finer: int | None
    choices: dict[str, int]

    @classmethod
    def from_scores(
        cls,
        count: int,
        counts: np.ndarray,
        scores: np.ndarray,
        choices: dict[str, int],
        pairs: np.ndarray | None = None,
    ) -> "ClusterCountSuggestion":
        """From the scores of the levels that have `counts` clusters, and so many `pairs` in them.

        Without the pairs, the clusters are taken to be of one size.
        """
        best, sizes = scores.max(), -np.log(counts) if pairs is None else np.log1p(pairs)
        # Each halving of the size weighs the same.
        widths = 1e-9 - np.gradient(sizes) if len(sizes) > 1 else 1
        weights = np.exp((scores - best) / max(_TEMPERATURE * abs(best), 1e-9)) * widths
        near = abs(sizes - np.interp(count, counts, sizes)) <= np.log(_NEAR)
        coarser, finer = (
            int(counts[side][scores[side].argmax()]) if side.any() else None
            for side in (counts * _APART <= count, counts >= count * _APART)
        )
        confidence = round(float(np.clip(best, 0, 1) * weights[near].sum() / weights.sum()), 2)
        return cls(count, confidence, coarser, finer, choices)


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


def contingency_table(a: np.ndarray, b: np.ndarray) -> csr_array:
    """How many items have each pair of labels, which are numbers from 0."""
    return coo_array((np.ones(len(a)), (a, b))).tocsr()


def max_weight_matching(table: csr_array) -> np.ndarray:
    """For each row, its column in the heaviest one-to-one matching, or −1 if it has none."""
    rows, columns = table.shape
    # Each row gets a spare column of its own, so that a full matching exists.
    spared = hstack([table, eye_array(rows) / (2 * rows)], format="csr")
    matched = min_weight_full_bipartite_matching(spared, maximize=True)[1]
    return np.where(matched < columns, matched, -1)


def match_cluster_numbers(labels: np.ndarray, earlier: np.ndarray, count: int) -> np.ndarray:
    """A number below `count` for each cluster, under which most items keep their earlier one."""
    known = (earlier >= 0) & (earlier < count)
    if not known.any():
        return np.arange(count, dtype=np.int32)
    table = contingency_table(labels[known], earlier[known])
    table.resize(count, count)
    numbers = max_weight_matching(table)
    numbers[numbers < 0] = np.setdiff1d(np.arange(count), numbers)
    return numbers.astype(np.int32)


def clustering_scores(classes: np.ndarray, clusters: np.ndarray) -> dict[str, float]:
    # Imported here, as it takes longer than most clusterings.
    from sklearn import metrics

    (_, merged), (split, agreed) = metrics.pair_confusion_matrix(classes, clusters)
    matched = max_weight_matching(contingency_table(classes, clusters))
    return {
        "nmi": float(metrics.normalized_mutual_info_score(classes, clusters)),
        "ari": float(metrics.adjusted_rand_score(classes, clusters)),
        "f_score": float(agreed / (agreed + (merged + split) / 2)) if merged + split else 1.0,
        "accuracy": float((matched[classes] == clusters).mean()),
    }
