"""Other clustering methods, with which the benchmarks compare ours.

Each takes a data set's views, their metric, a number of clusters and a seed, and returns labels.
The views are arrays of vectors, or distance matrices if the metric is "precomputed".
"""

import numpy as np
from scipy.sparse.linalg import eigsh
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans, SpectralClustering, kmeans_plusplus
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

from lcmd_dask.clustering.consensus import (
    MAX_CONSENSUS_ROWS,
    consensus_labels,
    select_best_consensus,
)


def k_means(views, metric, count, seed):
    """Run scikit-learn's k-means with 10 starts, on the views side by side."""
    return KMeans(count, n_init=10, random_state=seed).fit_predict(np.hstack(views))


def _lloyd(points, count, seed, metric, average):
    """Run Lloyd's algorithm under any metric, with `average` giving each cluster's centre."""
    centres, _ = kmeans_plusplus(points, count, random_state=seed)
    labels = None
    for _ in range(30):
        earlier = labels
        labels = cdist(points, centres, metric).argmin(axis=1)
        if np.array_equal(earlier, labels):
            break
        for group in np.unique(labels):
            centres[group] = average(points[labels == group], axis=0)
    return labels


def ek_means(views, metric, count, seed):
    """Run Gao et al.'s baseline, Ek-Means: the consensus of k-means under four distances."""
    points = np.hstack(views)
    centred = points - points.mean(axis=1, keepdims=True)
    runs = [
        KMeans(count, n_init=1, random_state=seed).fit_predict(points),
        _lloyd(points, count, seed, "cityblock", np.median),
        _lloyd(normalize(points), count, seed, "cosine", np.mean),
        _lloyd(normalize(centred), count, seed, "cosine", np.mean),
    ]
    names = ["cspa", "hgpa", "mcla"] if len(points) <= MAX_CONSENSUS_ROWS["cspa"] else ["mcla"]
    results = {name: consensus_labels(np.column_stack(runs), count, name, seed) for name in names}
    return results[select_best_consensus(results)]


def spectral(views, metric, count, seed):
    """Run scikit-learn's spectral clustering on its default graph of 10 neighbours."""
    joined = sum(views) if metric == "precomputed" else np.hstack(views)
    graph = kneighbors_graph(joined, 10, metric=metric, include_self=True)
    # The default solver factorises the graph, which takes too long on large sets.
    solver = "lobpcg" if len(joined) > 10_000 else None
    method = SpectralClustering(
        count, affinity="precomputed", eigen_solver=solver, random_state=seed
    )
    return method.fit_predict((graph + graph.T) / 2)


def _leading_vectors(affinity, count, seed):
    """Return the `count` leading eigenvectors of the symmetrically normalised affinities."""
    scale = 1 / np.sqrt(affinity.sum(axis=1))
    start = np.random.default_rng(seed).random(len(scale), np.float32)
    return eigsh(affinity * scale * scale[:, None], count, which="LA", v0=start, tol=1e-4)[1]


def co_trained(views, metric, count, seed, rounds=5):
    """Run co-trained spectral clustering (Kumar and Daumé, 2011).

    In each round, each view's affinities are projected on the other views' eigenvectors.
    """
    distances = (pairwise_distances(view, metric=metric) for view in views)
    kernels = [np.exp(-((d / np.median(d)) ** 2) / 2).astype(np.float32) for d in distances]
    bases = [_leading_vectors(kernel, count, seed) for kernel in kernels]
    for _ in range(rounds):
        earlier = bases
        bases = []
        for view, kernel in enumerate(kernels):
            others = np.hstack(earlier[:view] + earlier[view + 1 :])
            affinity = others @ (others.T @ kernel)
            affinity += affinity.T
            bases.append(_leading_vectors(affinity - min(affinity.min(), 0), count, seed))
    return k_means([normalize(basis) for basis in bases], "euclidean", count, seed)
