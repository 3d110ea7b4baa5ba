"""How well two partitions of the same items agree."""

import numpy as np
from scipy.sparse import coo_array, csr_array, eye_array, hstack
from scipy.sparse.csgraph import min_weight_full_bipartite_matching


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
