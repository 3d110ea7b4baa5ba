"""Small versions of two re-rankers for unit vectors. Each gives the first `count` rows' lists."""

import numpy as np
from baselines import sparse_rows
from embedding_sets import LIST_LENGTH
from sklearn.preprocessing import normalize


def _nearest(vectors: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Cosines and rows; an item is its own first neighbour."""
    import faiss

    return faiss.knn(vectors, vectors, k, faiss.METRIC_INNER_PRODUCT)


def query_expansion(vectors: np.ndarray, count: int) -> np.ndarray:
    """α-weighted, with 10 neighbours, α = 3, and all rows expanded."""
    cosines, rows = _nearest(vectors, 10)
    expanded = normalize(sparse_rows(rows, cosines.clip(0) ** 3) @ vectors)
    return np.argsort(-expanded[:count] @ expanded.T, axis=1)


def gnn(vectors: np.ndarray, count: int) -> np.ndarray:
    """GNN re-ranking (Zhang and others 2020), with k₁ = 26, k₂ = 7 and two layers."""
    cosines, rows = _nearest(vectors, 26)
    codes = sparse_rows(rows, np.ones_like(cosines))
    messages = sparse_rows(rows[:, :7], cosines[:, :7] ** 2)
    for _ in range(2):
        codes = normalize(messages @ (codes + codes.T))
    keys = (-vectors[:count] @ vectors.T, -(codes[:count] @ codes.T).toarray())
    return np.lexsort(keys, axis=1)[:, :LIST_LENGTH]


PEERS = {"query expansion": query_expansion, "GNN re-ranking": gnn}
