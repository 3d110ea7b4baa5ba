"""Summarise, renumber, match and score partitions, whichever method made them.

A partition is an array of *labels*, which gives each item a cluster number from 0. A renumbering
is an array of `numbers`, in which cluster c becomes numbers[c].
"""

from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import coo_array, csr_array, eye_array, hstack
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from lcmd_dask.settings import ClusterParams
from lcmd_dask.store.clusters import ClusterResult, ClusterSummary

if TYPE_CHECKING:
    from lcmd_dask.clustering.validity import ClusterCountSuggestion


def make_result(
    params: ClusterParams,
    labels: np.ndarray,
    representatives: np.ndarray,
    suggestion: "ClusterCountSuggestion | None",
    *,
    ran: str = "elsc",
    converged: bool = True,
) -> ClusterResult:
    """Combine a partition with a summary of how it was made.

    `ran` is the method that was used, which differs from `params.method` after a fallback.
    `suggestion` is None unless the number of clusters was suggested automatically.
    """
    summary = ClusterSummary(
        method=params.method,
        count=len(representatives),
        suggested=suggestion is not None,
        seed=params.seed,
        ran=ran,
        converged=converged,
        min_size=params.min_size,
        choices=suggestion.choices if suggestion else None,
        confidence=suggestion.confidence if suggestion else None,
        coarser=suggestion.coarser if suggestion else None,
        finer=suggestion.finer if suggestion else None,
    )
    return ClusterResult(labels, representatives, summary, params.clusters)


def select_representatives(labels: np.ndarray, misfits: np.ndarray, count: int) -> np.ndarray:
    """Return each cluster's item with the lowest misfit, or −1 if the cluster is empty.

    A misfit is any measure of how atypical an item is. Ties go to the first item.
    """
    lowest = np.full(count, np.inf, misfits.dtype)
    np.minimum.at(lowest, labels, misfits)
    candidates = np.flatnonzero(misfits == lowest[labels])
    clusters, firsts = np.unique(labels[candidates], return_index=True)
    representatives = np.full(count, -1, np.int32)
    representatives[clusters] = candidates[firsts]
    return representatives


def cluster_numbers_by_size(labels: np.ndarray, count: int = 0) -> np.ndarray:
    """Return the renumbering that puts larger clusters first, breaking ties by their first items.

    It covers at least `count` clusters, even if some are empty.
    """
    sizes = np.bincount(labels, minlength=count)
    first_items = np.full(len(sizes), len(labels))
    np.minimum.at(first_items, labels, np.arange(len(labels)))
    return np.argsort(np.lexsort([first_items, -sizes])).astype(np.int32)


def match_cluster_numbers(labels: np.ndarray, earlier: np.ndarray, count: int) -> np.ndarray:
    """Return the renumbering of `count` clusters that keeps as many earlier labels as possible.

    Earlier labels outside 0…count − 1 are ignored.
    """
    known = (earlier >= 0) & (earlier < count)
    if not known.any():
        return np.arange(count, dtype=np.int32)
    table = contingency_table(labels[known], earlier[known])
    table.resize(count, count)
    numbers = _max_weight_matching(table)
    numbers[numbers < 0] = np.setdiff1d(np.arange(count), numbers)
    return numbers.astype(np.int32)


def clustering_scores(classes: np.ndarray, clusters: np.ndarray) -> dict[str, float]:
    """Score clusters against true classes by NMI, ARI, pairwise F-score and accuracy.

    Accuracy is that of the best one-to-one matching of classes with clusters.
    """
    # Importing scikit-learn takes longer than most clusterings do.
    from sklearn import metrics

    # These count pairs of items: wrongly together, wrongly apart and rightly together.
    (_, merged), (split, agreed) = metrics.pair_confusion_matrix(classes, clusters)
    cluster_of_class = _max_weight_matching(contingency_table(classes, clusters))
    return {
        "nmi": float(metrics.normalized_mutual_info_score(classes, clusters)),
        "ari": float(metrics.adjusted_rand_score(classes, clusters)),
        "f_score": float(agreed / (agreed + (merged + split) / 2)) if merged + split else 1.0,
        "accuracy": float((cluster_of_class[classes] == clusters).mean()),
    }


def contingency_table(a: np.ndarray, b: np.ndarray) -> csr_array:
    """Count the items that have label i in `a` and label j in `b`, as entry (i, j)."""
    return coo_array((np.ones(len(a)), (a, b))).tocsr()


def _max_weight_matching(table: csr_array) -> np.ndarray:
    """Return each row's column in the heaviest one-to-one matching, or −1 if it has none."""
    n_rows, n_columns = table.shape
    # Each row gets a spare column of its own, so that a full matching exists. Together the spare
    # columns weigh less than one item, so they cannot change which matching is best.
    padded = hstack([table, eye_array(n_rows) / (2 * n_rows)], format="csr")
    _, columns = min_weight_full_bipartite_matching(padded, maximize=True)
    return np.where(columns < n_columns, columns, -1)
