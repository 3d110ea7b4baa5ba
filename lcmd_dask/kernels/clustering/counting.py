"""Suggest how many clusters a graph has."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from lcmd_dask.kernels.clustering.paris import Hierarchy
from lcmd_dask.kernels.clustering.refining import LEAST_SHARE
from lcmd_dask.kernels.clustering.validity import Vote, vote

_MOST_SUGGESTED = 200
_PROBES = 1500
_STEPS = 512
_DIMENSIONS = 64
# Kaufman and Rousseeuw's threshold for a "reasonable structure".
_CLEAR_SILHOUETTE = 0.5

# The vectors of some nodes.
Points = Callable[[np.ndarray], np.ndarray]


def diffusion_embedding(graph: csr_array, rng: np.random.Generator) -> np.ndarray:
    """Unit vectors that are close where lazy random walks from two nodes end up alike."""
    degrees = graph.sum(axis=1)[:, None]
    step = (graph / degrees).tocsr().astype(np.float32)
    points = (rng.standard_normal((len(degrees), _DIMENSIONS)) / np.sqrt(degrees)).astype("f4")
    for _ in range(_STEPS):
        points += step @ points
        points /= 2
    points = points - np.average(points, axis=0, weights=degrees[:, 0])
    return points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-30)


def suggest(hierarchy: Hierarchy, seed: int, points: Points | None = None) -> Vote:
    """The three indices' vote on the hierarchy's levels.

    They judge by the `points` themselves if those form clear, compact clusters. Images rarely
    do, and are judged in the diffusion embedding.
    """
    rng = np.random.default_rng(seed)
    probes = rng.permutation(len(hierarchy))[:_PROBES]
    most = max(min(len(hierarchy) // 3, _MOST_SUGGESTED), 2)
    levels = [(count, hierarchy.level(count)[probes]) for count in range(2, most + 1)]
    # Fewer clusters than components would only say which of them lie closer together.
    volumes = np.bincount(connected_components(hierarchy.graph)[1], hierarchy.volumes)
    shares = np.sort(volumes)[::-1] / volumes.sum()
    large = np.flatnonzero(shares * np.arange(1, len(shares) + 1) >= LEAST_SHARE)[-1] + 1
    levels = levels[max(min(large, most) - 2, 0) :]
    if (
        points is not None
        and (plain := vote(points(probes), levels)).silhouette > _CLEAR_SILHOUETTE
    ):
        return plain
    return vote(diffusion_embedding(hierarchy.graph, rng)[probes], levels)
