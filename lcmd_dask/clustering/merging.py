"""Average points over their neighbour graph, which draws each class together.

Step 4 of the `auto` preset: merge a sample's many partitions into one, of any size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.sparse import csr_array

from lcmd_dask.clustering import validity
from lcmd_dask.clustering.lsh import principal_axes
from lcmd_dask.clustering.medoids import PartitionEnsemble
from lcmd_dask.clustering.model import brute_force_neighbours
from lcmd_dask.clustering.paris import (
    ParisHierarchy,
    gaussian_knn_graph,
    graph_from_lists,
    refine_normalised_cut,
)
from lcmd_dask.clustering.partition import ClusterCountSuggestion
from lcmd_dask.clustering.validity import ValidityVote, best_gamma_level, hubert_gammas
from lcmd_dask.clustering.ward import apply_merges, ward_linkage
from lcmd_dask.kernels.kmeans import group_means, lloyd_kmeans, nearest_centroids
from lcmd_dask.kernels.projection import l2_normalise
from lcmd_dask.kernels.simd import LANES
from lcmd_dask.kernels.sparse_rows import weighted_sums
from lcmd_dask.lcmd.affinity import compute_edge_weights, distance_ratios, local_scales
from lcmd_dask.lcmd.reverse_distance import find_reverse_ranks
from lcmd_dask.lcmd.whitening import effective_dimension, fit_whitening_matrix, scatter_matrix
from lcmd_dask.ranges import split_range, split_slices
from lcmd_dask.runtime.executor import Runner

# As a store's walks have it.
_LEAK = 0.02

_GRAPH_DIMENSIONS, _WARD_DIMENSIONS = 64, 128
_NEIGHBOURS = 10
_QUERIES_A_TASK = 512
_ROWS_SURVEYED = 4096
_FEW_DIMENSIONS, _THIN_DIMENSIONS = 8, 3.5
_WHITENED_EDGES = 5
_EDGES = 20
# The widths of the kernels. That of the smoothing grows where clusters are large.
_WALKED_ALPHA, _WALKED_STEPS, _SMOOTHING_ALPHA, _LARGE_CLUSTER = 0.45, 80, 0.75, 400
_NEAR_ALPHA = 0.55
# Smoothing takes these steps for each item of a mean cluster, beyond the first few.
_STEPS_AN_ITEM, _UNSMOOTHED_ITEMS, _MOST_STEPS = 2, 8, 150
# Smoothing would leave nothing to tell apart the items of a group that has no way out.
_UNSMOOTHED = np.float32(0.05)
_LLOYD_ROUNDS = 15
# Smoothed clusters are tight, so a part of a large one shows it as well.
_LEAST_MERGED, _MERGED_A_CLUSTER = 4096, 256


def centred_unit_vectors(points: np.ndarray) -> np.ndarray:
    """Unit vectors from the points' mean."""
    return l2_normalise(points - points.mean(axis=0))


@dataclass(frozen=True)
class TransitionMatrix:
    """A random walk's step: from point i to targets[i], with the chances shares[i]."""

    targets: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def from_neighbours(
        cls, targets: np.ndarray, distances: np.ndarray, alpha: float
    ) -> "TransitionMatrix":
        """Along each point's list, under a kernel of the width `alpha`."""
        scales, width = local_scales(distances), targets.shape[1]
        ratios = distance_ratios(distances, scales, scales[targets])
        returned = find_reverse_ranks(np.arange(len(targets)), targets, targets) < width
        return cls(
            targets,
            compute_edge_weights(ratios, np.full(len(targets), width), returned, alpha, _LEAK)[0],
        )

    def diffuse(self, points: np.ndarray, steps: int) -> np.ndarray:
        """The mean of what each walk visits, its start included."""
        total = points.copy()
        for _ in range(steps):
            total += (points := weighted_sums(self.targets, self.probabilities, points))
        return total / (steps + 1)

    def smooth(self, points: np.ndarray, steps: int) -> np.ndarray:
        """The mean of where a lazy walk ends."""
        targets = np.column_stack([np.arange(len(points), dtype=np.int32), self.targets])
        shares = np.column_stack([np.ones(len(points), np.float32), self.probabilities]) / 2
        for _ in range(steps):
            points = weighted_sums(targets, shares, points)
        return points


def _lists(runner: Runner, points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    search = partial(brute_force_neighbours, points, min(count, len(points) - 1))
    parts = runner.map("link", search, split_range(len(points), _QUERIES_A_TASK), in_process=True)
    targets, distances = map(np.concatenate, zip(*parts, strict=True))
    return targets, distances


def _by_columns(
    runner: Runner, spread: Callable[[np.ndarray, int], np.ndarray], points: np.ndarray, steps: int
) -> np.ndarray:
    """A walk treats each column alone, and a panel of them stays in the processor's cache."""
    panels = [points[:, part].copy() for part in split_slices(points.shape[1], LANES)]
    return np.hstack(runner.map("smooth", lambda own: spread(own, steps), panels, in_process=True))


def _bridge(runner: Runner, points: np.ndarray, components: np.ndarray) -> csr_array:
    """Link the graph's components so that those with the nearest centres merge first."""
    sizes = np.bincount(components)
    targets, distances = _lists(runner, group_means(points, components), _NEIGHBOURS)
    weights = sizes[:, None] * sizes[targets] / (distances + 1e-30)
    links = graph_from_lists(targets, weights)
    return links.maximum(links.T)


def _edge_scatter(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Of the steps from the first points to their nearest few."""
    steps = points[targets[:, :_WHITENED_EDGES]] - points[: len(targets), None]
    steps = steps.reshape(-1, points.shape[1])
    return scatter_matrix(steps, np.full(len(steps), 1 / len(steps), np.float32))


def _is_thin(distances: np.ndarray) -> bool:
    """In d dimensions, distance grows as rank^(1/d). In tight groups it jumps at one rank only."""

    def grows_fast(near: int, far: int) -> bool:
        factor = (far / near) ** (1 / _THIN_DIMENSIONS)
        return bool(np.mean(distances[:, far - 1] > factor * distances[:, near - 1]) > 0.5)

    return distances.shape[1] == _NEIGHBOURS and grows_fast(2, 5) and grows_fast(5, _NEIGHBOURS)


def embed_sample(
    ensemble: PartitionEnsemble, projected: np.ndarray, dimensions: int = _GRAPH_DIMENSIONS
) -> tuple[np.ndarray, np.ndarray]:
    """The principal axes of a sample's places in the partitions, and the sample on them."""
    places = ensemble.soft_groups(projected)
    axes = principal_axes(places, dimensions)
    return axes, places @ axes


@dataclass(frozen=True)
class GraphCut:
    """For clusters that lie well apart or in few dimensions, whatever their shapes and sizes.

    `points` is the sample on the `axes`. A cut's cost is its normalised cut.
    """

    axes: np.ndarray
    points: np.ndarray
    targets: np.ndarray
    distances: np.ndarray
    hierarchy: ParisHierarchy
    # A grown model keeps its clusters unless a new cut costs this share of theirs.
    replacement_cost_ratio = 0.5

    @classmethod
    def fit(cls, runner: Runner, ensemble: PartitionEnsemble, projected: np.ndarray) -> "GraphCut":
        axes, points = embed_sample(ensemble, projected)
        targets, distances = _lists(runner, points, _NEIGHBOURS)
        graph = gaussian_knn_graph(targets, distances)
        hierarchy = ParisHierarchy.build(graph, partial(_bridge, runner, points))
        return cls(axes, points, targets, distances, hierarchy)

    def cut(self, count: int) -> tuple[np.ndarray, float]:
        return self.hierarchy.cut(count)

    def refine(self, labels: np.ndarray) -> tuple[np.ndarray, float]:
        return refine_normalised_cut(self.hierarchy.graph, labels)


@dataclass(frozen=True)
class WardCut:
    """For classes that overlap in many dimensions. A cut's cost is its squared error.

    `units` are the sample's diffused vectors. The larger the clusters that are asked for, the
    further they are smoothed: over the `lists` of the undiffused sample, or over their own.
    """

    runner: Runner
    axes: np.ndarray
    points: np.ndarray
    unit_vectors: np.ndarray
    neighbour_lists: tuple[np.ndarray, np.ndarray] | None = None
    replacement_cost_ratio = 0.9

    @classmethod
    def fit(cls, runner: Runner, ensemble: PartitionEnsemble, projected: np.ndarray) -> "WardCut":
        """Whiten and diffuse the sample, as a store does its items."""
        axes, points = embed_sample(ensemble, projected, _WARD_DIMENSIONS)
        first = points[: 2 * _ROWS_SURVEYED]
        scattered = _edge_scatter(first, _lists(runner, first, _WHITENED_EDGES)[0])
        matrix, unit = fit_whitening_matrix(scattered, len(first))
        axes, points = axes @ matrix, points @ matrix
        centred = centred_unit_vectors(points) if unit else points - points.mean(axis=0)
        targets, distances = _lists(runner, centred, _EDGES)
        walk = TransitionMatrix.from_neighbours(targets, distances, _WALKED_ALPHA)
        units = _by_columns(runner, walk.diffuse, centred, _WALKED_STEPS)
        near = targets[:, :_NEIGHBOURS].copy(), distances
        return cls(runner, axes, points, centred_unit_vectors(units), near)

    @classmethod
    def from_diffused(
        cls, runner: Runner, ensemble: PartitionEnsemble, projected: np.ndarray
    ) -> "WardCut":
        axes, points = embed_sample(ensemble, projected, _WARD_DIMENSIONS)
        return cls(runner, axes, points, centred_unit_vectors(points))

    @cached_property
    def _merges(self) -> np.ndarray:
        return ward_linkage(self.unit_vectors)[0]

    @cached_property
    def gammas(self) -> list[np.ndarray]:
        """Γ and the pairs that are joined, from 2 clusters on."""
        return [
            own[min(1, len(self.unit_vectors) - 2) :]
            for own in hubert_gammas(self.unit_vectors, self._merges)
        ]

    def suggest_count(self, choices: dict[str, int]) -> ClusterCountSuggestion:
        count, scores = best_gamma_level(self.gammas[0])
        return ClusterCountSuggestion.from_scores(
            count, np.arange(len(scores)) + 2, scores, choices, self.gammas[1]
        )

    def _smoothed(self, count: int) -> np.ndarray:
        size = len(self.unit_vectors) / count
        if (steps := int(_STEPS_AN_ITEM * (size - _UNSMOOTHED_ITEMS))) <= 0:
            return self.unit_vectors
        alpha = (_NEAR_ALPHA if self.neighbour_lists else _SMOOTHING_ALPHA) * max(
            size / _LARGE_CLUSTER, 1
        ) ** 0.5
        walk = TransitionMatrix.from_neighbours(
            *(self.neighbour_lists or _lists(self.runner, self.unit_vectors, _EDGES)), alpha
        )
        smoothed = _by_columns(self.runner, walk.smooth, self.unit_vectors, min(steps, _MOST_STEPS))
        return centred_unit_vectors(smoothed) + _UNSMOOTHED * self.unit_vectors

    def cut(self, count: int) -> tuple[np.ndarray, float]:
        points = self._smoothed(count)
        first = points[: max(_LEAST_MERGED, _MERGED_A_CLUSTER * count)]
        merges = self._merges if points is self.unit_vectors else ward_linkage(first)[0]
        labels = apply_merges(len(first), merges[: len(first) - count])[1]
        others = nearest_centroids(points[len(first) :], group_means(first, labels))
        return _polished(points, np.concatenate([labels, others]))

    def refine(self, labels: np.ndarray) -> tuple[np.ndarray, float]:
        return _polished(self._smoothed(labels.max() + 1), labels)


def _polished(points: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """The labels after Lloyd's rounds, unless those empty a cluster; and their squared error."""
    count = labels.max() + 1
    if rounds := min(len(points) // count // 2, _LLOYD_ROUNDS):
        moved = lloyd_kmeans(points, group_means(points, labels), rounds)[1]
        labels = moved if len(np.unique(moved)) == count else labels
    return labels, float(np.square(points - group_means(points, labels)[labels]).sum())


@dataclass(frozen=True)
class SampleStructure:
    """What the first rows of a sample show. It is *plain* if its own graph is the one to cut."""

    graph_cut: GraphCut
    vote: ValidityVote
    is_separable: bool

    @classmethod
    def analyse(
        cls,
        runner: Runner,
        ensemble: PartitionEnsemble,
        projected: np.ndarray,
        count: int | None,
        seed: int,
    ) -> "SampleStructure":
        graph = GraphCut.fit(runner, ensemble, first := projected[:_ROWS_SURVEYED])
        level = count and min(count, len(first))
        vote = validity.vote_on_hierarchy(
            graph.hierarchy, seed, partial(np.take, first, axis=0), level
        )
        few = effective_dimension(_edge_scatter(first, graph.targets)) < _FEW_DIMENSIONS
        return cls(graph, vote, few or validity.has_clear_clusters(vote))

    def choose_cut(
        self, runner: Runner, ensemble: PartitionEnsemble, projected: np.ndarray
    ) -> GraphCut | WardCut:
        """For the whole sample. Thin data, like views of a turning object, suit the graph."""
        by_graph = self.is_separable or _is_thin(self.graph_cut.distances)
        if by_graph and len(projected) == len(self.graph_cut.points):
            return self.graph_cut
        return (GraphCut if by_graph else WardCut).fit(runner, ensemble, projected)

    def suggest_count(self, merging: GraphCut | WardCut, seed: int) -> ClusterCountSuggestion:
        if isinstance(merging, WardCut):
            return merging.suggest_count(self.vote.choices)
        return validity.suggest_cluster_count(self.graph_cut.hierarchy, seed, self.vote)
