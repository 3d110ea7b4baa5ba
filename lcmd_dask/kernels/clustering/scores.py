"""How well two partitions of the same items agree."""

import numpy as np
from scipy.sparse import coo_array, csr_array, eye_array, hstack
from scipy.sparse.csgraph import min_weight_full_bipartite_matching


def contingency(a: np.ndarray, b: np.ndarray) -> csr_array:
    """How many items have each pair of labels, which are numbers from 0."""
    return coo_array((np.ones(len(a)), (a, b))).tocsr()


def best_matching(table: csr_array) -> np.ndarray:
    """For each row, its column in the heaviest one-to-one matching, or −1 if it has none."""
    rows, columns = table.shape
    # Each row gets a spare column of its own, so that a full matching exists.
    spared = hstack([table, eye_array(rows) / (2 * rows)], format="csr")
    matched = min_weight_full_bipartite_matching(spared, maximize=True)[1]
    return np.where(matched < columns, matched, -1)


def matching_numbers(labels: np.ndarray, earlier: np.ndarray, count: int) -> np.ndarray:
    """A number below `count` for each cluster, under which most items keep their earlier one."""
    known = (earlier >= 0) & (earlier < count)
    if not known.any():
        return np.arange(count, dtype=np.int32)
    table = contingency(labels[known], earlier[known])
    table.resize(count, count)
    numbers = best_matching(table)
    numbers[numbers < 0] = np.setdiff1d(np.arange(count), numbers)
    return numbers.astype(np.int32)


def _entropy(counts: np.ndarray) -> float:
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def nmi(table: csr_array) -> float:
    """Mutual information over the arithmetic mean of the two entropies."""
    both = _entropy(table.sum(axis=0)) + _entropy(table.sum(axis=1))
    return max(2 * (both - _entropy(table.data)) / both, 0.0) if both else 1.0


def _pairs(counts: np.ndarray) -> float:
    return float((counts * (counts - 1)).sum() / 2)


def clustering_scores(classes: np.ndarray, clusters: np.ndarray) -> dict[str, float]:
    table, n = contingency(classes, clusters), len(classes)
    agreed = _pairs(table.data)
    same_class, same_cluster = _pairs(table.sum(axis=1)), _pairs(table.sum(axis=0))
    mean, chance = (
        (same_class + same_cluster) / 2,
        same_class * same_cluster / max(n * (n - 1) / 2, 1),
    )
    return {
        "nmi": nmi(table),
        "ari": (agreed - chance) / (mean - chance) if mean > chance else 1.0,
        "f_score": agreed / mean if mean else 1.0,
        "accuracy": float((best_matching(table)[classes] == clusters).mean()),
    }
