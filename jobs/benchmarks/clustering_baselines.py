"""Other clustering methods. Each takes a set's views, a count and a seed, and gives labels.

Views are vectors, or with `precomputed` distance matrices.
"""

import numpy as np
from scipy.sparse.linalg import eigsh
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans, SpectralClustering, kmeans_plusplus
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

from lcmd_dask.clustering import consensus
from lcmd_dask.clustering.elsc_paper import MAX_CONSENSUS_ROWS


def k_means(views, metric, count, seed):
    return KMeans(count, n_init=10, random_state=seed).fit_predict(np.hstack(views))


def _lloyd(points, count, seed, metric, middle):
    centres, labels = kmeans_plusplus(points, count, random_state=seed)[0], None
    for _ in range(30):
        earlier, labels = labels, cdist(points, centres, metric).argmin(axis=1)
        if np.array_equal(earlier, labels):
            break
        for group in np.unique(labels):
            centres[group] = middle(points[labels == group], axis=0)
    return labels


def ek_means(views, metric, count, seed):
    """Gao et al.'s baseline: the consensus of k-means under four distances."""
    points = np.hstack(views)
    centred = points - points.mean(axis=1, keepdims=True)
    runs = [
        KMeans(count, n_init=1, random_state=seed).fit_predict(points),
        _lloyd(points, count, seed, "cityblock", np.median),
        _lloyd(normalize(points), count, seed, "cosine", np.mean),
        _lloyd(normalize(centred), count, seed, "cosine", np.mean),
    ]
    names = ["cspa", "hgpa", "mcla"] if len(points) <= MAX_CONSENSUS_ROWS["cspa"] else ["mcla"]
    results = {
        name: consensus.consensus_labels(np.column_stack(runs), count, name, seed) for name in names
    }
    return results[consensus.select_best_consensus(results)]


def spectral(views, metric, count, seed):
    """scikit-learn's, on its default graph of 10 neighbours."""
    joined = sum(views) if metric == "precomputed" else np.hstack(views)
    graph = kneighbors_graph(joined, 10, metric=metric, include_self=True)
    # The default solver factorises the graph, which takes too long on large sets.
    solver = "lobpcg" if len(joined) > 10_000 else None
    method = SpectralClustering(
        count, affinity="precomputed", eigen_solver=solver, random_state=seed
    )
    return method.fit_predict((graph + graph.T) / 2)


def _leading_vectors(affinity, count, seed):
    scale = 1 / np.sqrt(affinity.sum(axis=1))
    start = np.random.default_rng(seed).random(len(scale), np.float32)
    return eigsh(affinity * scale * scale[:, None], count, which="LA", v0=start, tol=1e-4)[1]


def co_trained(views, metric, count, seed, rounds=5):
    """Kumar and Daumé (2011): each view's affinities are projected on the others' eigenvectors."""
    distances = (pairwise_distances(view, metric=metric) for view in views)
    kernels = [np.exp(-((d / np.median(d)) ** 2) / 2).astype(np.float32) for d in distances]
    bases = [_leading_vectors(kernel, count, seed) for kernel in kernels]
    for _ in range(rounds):
        earlier, bases = bases, []
        for own, kernel in enumerate(kernels):
            others = np.hstack(earlier[:own] + earlier[own + 1 :])
            affinity = others @ (others.T @ kernel)
            affinity += affinity.T
            bases.append(_leading_vectors(affinity - min(affinity.min(), 0), count, seed))
    return k_means([normalize(basis) for basis in bases], "euclidean", count, seed)
