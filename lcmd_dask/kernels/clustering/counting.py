"""Suggest how many clusters a graph has."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from lcmd_dask.kernels.clustering.paris import ParisHierarchy
from lcmd_dask.kernels.clustering.refining import MIN_RELATIVE_CLUSTER_SIZE
from lcmd_dask.kernels.clustering.suggestion import ClusterCountSuggestion
from lcmd_dask.kernels.clustering.validity import ValidityVote, vote_on_cluster_count

_MOST_SUGGESTED = 200
_PROBES = 1500
_STEPS = 512
_DIMENSIONS = 64
# Kaufman and Rousseeuw's threshold for a "reasonable structure".
_CLEAR_SILHOUETTE = 0.5

# The vectors of some nodes.
NodeVectorReader = Callable[[np.ndarray], np.ndarray]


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


def _levels(hierarchy: ParisHierarchy, probes: np.ndarray) -> list[tuple[int, np.ndarray]]:
    most = max(min(len(hierarchy) // 3, _MOST_SUGGESTED), 2)
    # Fewer clusters than components would only say which of them lie closer together.
    volumes = np.bincount(connected_components(hierarchy.graph)[1], hierarchy.volumes)
    shares = np.sort(volumes)[::-1] / volumes.sum()
    large = (
        np.flatnonzero(shares * np.arange(1, len(shares) + 1) >= MIN_RELATIVE_CLUSTER_SIZE)[-1] + 1
    )
    counts = range(max(min(large, most), 2), most + 1)
    return [(count, hierarchy.level(count)[probes]) for count in counts]


def vote_on_hierarchy(
    hierarchy: ParisHierarchy, seed: int, points: NodeVectorReader, count: int | None = None
) -> ValidityVote:
    """The three indices' vote on the hierarchy's levels, or on that of a `count`."""
    probes = np.random.default_rng(seed).permutation(len(hierarchy))[:_PROBES]
    levels = [(count, hierarchy.level(count)[probes])] if count else _levels(hierarchy, probes)
    return vote_on_cluster_count(points(probes), levels)


def has_clear_clusters(plain: ValidityVote) -> bool:
    """Whether the points form compact clusters that lie well apart. Images rarely do."""
    return bool(plain.silhouettes.max() > _CLEAR_SILHOUETTE)


def suggest_cluster_count(
    hierarchy: ParisHierarchy, seed: int, plain: ValidityVote | None = None
) -> ClusterCountSuggestion:
    """By the `plain` vote if that is clear, and otherwise by one in the diffusion embedding."""
    if plain and has_clear_clusters(plain):
        return plain.suggestion
    rng = np.random.default_rng(seed)
    probes = rng.permutation(len(hierarchy))[:_PROBES]
    points = diffusion_embedding(hierarchy.graph, rng)[probes]
    return vote_on_cluster_count(points, _levels(hierarchy, probes)).suggestion
