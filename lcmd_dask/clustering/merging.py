"""Merge a sample's many partitions into one clustering: step 4 of ELSC's `auto` preset.

In each of 256 partitions, a sampled item has a *soft group number*: its position among the groups,
interpolated between their medoids (medoids.py). The principal components of those numbers are the
sample's *embedding*, which is clustered in one of two ways:

- `GraphCut` cuts the embedding's nearest-neighbour graph. This suits clusters that lie well apart,
  in few dimensions, or along curves and surfaces.
- `WardCut` diffuses the embedding over that graph, which draws each cluster together, and applies
  Ward's method. This suits clusters that overlap in many dimensions.

`SampleStructure` selects between them. Both build a hierarchy that can be cut at any count.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.sparse import csr_array

from lcmd_dask.clustering.medoids import PartitionEnsemble
from lcmd_dask.clustering.paris import (
    ParisHierarchy,
    gaussian_knn_graph,
    graph_from_lists,
    refine_normalised_cut,
)
from lcmd_dask.clustering.validity import (
    ClusterCountSuggestion,
    GammaTable,
    ValidityVote,
    best_gamma_level,
    hubert_gammas,
    suggest_cluster_count,
    vote_on_hierarchy,
)
from lcmd_dask.clustering.ward import cut_dendrogram, ward_linkage
from lcmd_dask.kernels.kmeans import group_means, lloyd_kmeans, nearest_centroids
from lcmd_dask.kernels.projection import l2_normalise
from lcmd_dask.kernels.simd import LANES
from lcmd_dask.kernels.sparse_rows import weighted_sums
from lcmd_dask.kernels.topk import KnnAccumulator
from lcmd_dask.lcmd.affinity import compute_edge_weights, distance_ratios, local_scales
from lcmd_dask.lcmd.reverse_distance import find_reverse_positions
from lcmd_dask.lcmd.whitening import effective_dimension, fit_whitening_matrix, scatter_matrix
from lcmd_dask.ranges import split_range, split_slices
from lcmd_dask.runtime.executor import Runner

# Principal components that each way of merging uses.
_GRAPH_DIMENSIONS = 64
_WARD_DIMENSIONS = 128
# Neighbours per point: in the graph that is cut, in diffusion, and in learning the whitening.
_GRAPH_NEIGHBOURS = 10
_DIFFUSION_NEIGHBOURS = 20
_WHITENING_NEIGHBOURS = 5
# One matrix product of the neighbour search compares a task's queries with a batch of points.
_QUERIES_PER_TASK = 512
_POINTS_PER_PRODUCT = 1024

# Rows of a sample whose structure is analysed, and rows from which the whitening is learnt.
_ANALYSED_ROWS = 4096
_WHITENING_ROWS = 8192
# The graph cut is used if all the offsets to neighbours span fewer dimensions than this.
_FEW_DIMENSIONS = 8
# It is also used if the data lie locally on a manifold of fewer dimensions than this.
_THIN_DIMENSIONS = 3.5

# The probability that a step of a random walk ignores edge lengths (see `compute_edge_weights`).
_LEAK = 0.02
# The kernel width and the length of the walks that diffuse a sample of vectors.
_DIFFUSION_ALPHA = 0.45
_DIFFUSION_STEPS = 80
# The kernel width of smoothing, over the graph of undiffused or of diffused vectors.
_UNDIFFUSED_SMOOTHING_ALPHA = 0.55
_DIFFUSED_SMOOTHING_ALPHA = 0.75
# Above this mean cluster size, that width grows as the square root of the size.
_LARGE_CLUSTER_SIZE = 400
# Smoothing takes this many steps for each item by which the mean cluster exceeds a minimum size.
_SMOOTHING_STEPS_PER_ITEM = 2
_MIN_SMOOTHED_CLUSTER_SIZE = 8
_MAX_SMOOTHING_STEPS = 150
# The unsmoothed vectors are added back with this weight, because smoothing alone would make the
# items of an isolated group identical.
_UNSMOOTHED_WEIGHT = np.float32(0.05)
# Smoothed clusters are tight, so Ward's method needs only some of the points of a large one.
_MIN_WARD_POINTS = 4096
_WARD_POINTS_PER_CLUSTER = 256
# Rounds of Lloyd's algorithm that refine the clusters' borders.
_MAX_LLOYD_ROUNDS = 15


@dataclass(frozen=True)
class GraphCut:
    """A hierarchy (paris.py) on a sample's neighbour graph, which finds clusters of any shape.

    `points` is the sample's embedding on `axes`. `targets` and `distances` are the points'
    neighbour lists. The cost of a clustering is its normalised cut.
    """

    axes: np.ndarray
    points: np.ndarray
    targets: np.ndarray
    distances: np.ndarray
    hierarchy: ParisHierarchy
    # `partial_fit` replaces a model's clusters if the new cost over the old is below this ratio.
    replacement_cost_ratio = 0.5

    @classmethod
    def fit(cls, runner: Runner, ensemble: PartitionEnsemble, projected: np.ndarray) -> "GraphCut":
        """Embed a projected sample, link each point to its neighbours, and build the hierarchy."""
        axes, points = embed_sample(ensemble, projected)
        targets, distances = _find_neighbours(runner, points, _GRAPH_NEIGHBOURS)
        graph = gaussian_knn_graph(targets, distances)
        hierarchy = ParisHierarchy.build(graph, partial(_bridge_by_centroids, runner, points))
        return cls(axes, points, targets, distances, hierarchy)

    def cut(self, count: int) -> tuple[np.ndarray, float]:
        """Split the sample into `count` clusters, and return the labels and their cost."""
        return self.hierarchy.cut(count)

    def refine(self, labels: np.ndarray) -> tuple[np.ndarray, float]:
        """Improve the borders of existing clusters, and return the labels and their cost."""
        return refine_normalised_cut(self.hierarchy.graph, labels)


@dataclass(frozen=True)
class WardCut:
    """Ward's method on a diffused sample, which separates clusters that overlap.

    `points` is the sample's embedding on `axes`, and `unit_vectors` is the same after diffusion.
    Before a cut, the unit vectors are smoothed over a neighbour graph, and larger clusters get more
    smoothing. The graph is `undiffused_lists` (neighbours and distances) if given, and is otherwise
    built from the unit vectors. The cost of a clustering is its squared error.
    """

    runner: Runner
    axes: np.ndarray
    points: np.ndarray
    unit_vectors: np.ndarray
    undiffused_lists: tuple[np.ndarray, np.ndarray] | None = None
    # `partial_fit` replaces a model's clusters if the new cost over the old is below this ratio.
    replacement_cost_ratio = 0.9

    @classmethod
    def fit(cls, runner: Runner, ensemble: PartitionEnsemble, projected: np.ndarray) -> "WardCut":
        """Embed a projected sample, and then whiten and diffuse it much as an index build does."""
        axes, points = embed_sample(ensemble, projected, _WARD_DIMENSIONS)
        training = points[:_WHITENING_ROWS]
        nearest, _ = _find_neighbours(runner, training, _WHITENING_NEIGHBOURS)
        scatter = _neighbour_scatter(training, nearest)
        whitening, needs_unit_length = fit_whitening_matrix(scatter, len(training))
        axes = axes @ whitening
        points = points @ whitening
        centred = points - points.mean(axis=0)
        if needs_unit_length:
            centred = l2_normalise(centred)

        targets, distances = _find_neighbours(runner, centred, _DIFFUSION_NEIGHBOURS)
        walk = TransitionMatrix.from_neighbours(targets, distances, _DIFFUSION_ALPHA)
        diffused = _walk_by_columns(runner, walk.diffuse, centred, _DIFFUSION_STEPS)
        # Smoothing follows fewer edges. Keep all the distances, which set each point's scale.
        lists = (targets[:, :_GRAPH_NEIGHBOURS].copy(), distances)
        return cls(runner, axes, points, centred_unit_vectors(diffused), lists)

    @classmethod
    def from_diffused(
        cls, runner: Runner, ensemble: PartitionEnsemble, projected: np.ndarray
    ) -> "WardCut":
        """Embed a projected sample of a store's vectors, which are diffused already."""
        axes, points = embed_sample(ensemble, projected, _WARD_DIMENSIONS)
        return cls(runner, axes, points, centred_unit_vectors(points))

    @cached_property
    def _unsmoothed_merges(self) -> np.ndarray:
        return ward_linkage(self.unit_vectors)[0]

    @cached_property
    def gamma_table(self) -> GammaTable:
        """Hubert's Γ (validity.py) for 2, 3, … clusters, or for 1 if the sample has two points."""
        table = hubert_gammas(self.unit_vectors, self._unsmoothed_merges)
        first = min(1, len(self.unit_vectors) - 2)
        return GammaTable(table.gammas[first:], table.pairs[first:])

    def suggest_count(self, choices: dict[str, int]) -> ClusterCountSuggestion:
        """Suggest the count with the best Γ. The validity indices' `choices` are only recorded."""
        count, scores = best_gamma_level(self.gamma_table.gammas)
        counts = np.arange(len(scores)) + 2
        return ClusterCountSuggestion.from_scores(
            count, counts, scores, choices, self.gamma_table.pairs
        )

    def cut(self, count: int) -> tuple[np.ndarray, float]:
        """Split the sample into `count` clusters, and return the labels and their cost."""
        points = self._smooth_for(count)
        subset = points[: max(_MIN_WARD_POINTS, _WARD_POINTS_PER_CLUSTER * count)]
        is_unsmoothed = points is self.unit_vectors
        merges = self._unsmoothed_merges if is_unsmoothed else ward_linkage(subset)[0]
        labels = cut_dendrogram(len(subset), merges, count)
        other_labels = nearest_centroids(points[len(subset) :], group_means(subset, labels))
        return _refine_by_lloyd(points, np.concatenate([labels, other_labels]))

    def refine(self, labels: np.ndarray) -> tuple[np.ndarray, float]:
        """Improve the borders of existing clusters, and return the labels and their cost."""
        return _refine_by_lloyd(self._smooth_for(labels.max() + 1), labels)

    def _smooth_for(self, count: int) -> np.ndarray:
        """Return the unit vectors, smoothed as far as suits `count` clusters."""
        cluster_size = len(self.unit_vectors) / count
        steps = int(_SMOOTHING_STEPS_PER_ITEM * (cluster_size - _MIN_SMOOTHED_CLUSTER_SIZE))
        if steps <= 0:
            return self.unit_vectors
        if self.undiffused_lists:
            targets, distances = self.undiffused_lists
            alpha = _UNDIFFUSED_SMOOTHING_ALPHA
        else:
            targets, distances = _find_neighbours(
                self.runner, self.unit_vectors, _DIFFUSION_NEIGHBOURS
            )
            alpha = _DIFFUSED_SMOOTHING_ALPHA
        alpha *= max(cluster_size / _LARGE_CLUSTER_SIZE, 1) ** 0.5
        walk = TransitionMatrix.from_neighbours(targets, distances, alpha)
        steps = min(steps, _MAX_SMOOTHING_STEPS)
        smoothed = _walk_by_columns(self.runner, walk.smooth, self.unit_vectors, steps)
        return centred_unit_vectors(smoothed) + _UNSMOOTHED_WEIGHT * self.unit_vectors


SampleCut = GraphCut | WardCut


@dataclass(frozen=True)
class SampleStructure:
    """An analysis of a sample's first rows, which decides how the sample is clustered.

    `graph_cut` is fitted to those rows, and `vote` is the validity indices' vote on it. The sample
    `is_separable` if it has clear clusters or few dimensions.
    """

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
        """Judge how well a projected sample splits into `count` clusters, or into any number."""
        rows = projected[:_ANALYSED_ROWS]
        graph_cut = GraphCut.fit(runner, ensemble, rows)
        level = None if count is None else min(count, len(rows))
        vote = vote_on_hierarchy(graph_cut.hierarchy, seed, partial(np.take, rows, axis=0), level)
        dimension = effective_dimension(_neighbour_scatter(rows, graph_cut.targets))
        return cls(graph_cut, vote, dimension < _FEW_DIMENSIONS or vote.has_clear_clusters)

    def choose_cut(
        self, runner: Runner, ensemble: PartitionEnsemble, projected: np.ndarray
    ) -> SampleCut:
        """Fit whichever way of merging suits this structure to the whole sample."""
        if not self.is_separable and not _is_thin(self.graph_cut.distances):
            return WardCut.fit(runner, ensemble, projected)
        if len(projected) == len(self.graph_cut.points):
            return self.graph_cut
        return GraphCut.fit(runner, ensemble, projected)

    def suggest_count(self, cut: SampleCut, seed: int) -> ClusterCountSuggestion:
        """Suggest a cluster count: by Γ for Ward's method, and by a vote for the graph cut."""
        if isinstance(cut, WardCut):
            return cut.suggest_count(self.vote.choices)
        return suggest_cluster_count(self.graph_cut.hierarchy, seed, self.vote)


def _is_thin(distances: np.ndarray) -> bool:
    """Return whether points lie along curves or surfaces, like photos of a turning object.

    In d dimensions, the distance to a neighbour grows as rank^(1/d). Two ranges of ranks must
    both show fast growth, because small tight groups also cause a jump, but at a single rank.
    """

    def grows_fast(near: int, far: int) -> bool:
        factor = (far / near) ** (1 / _THIN_DIMENSIONS)
        return bool(np.mean(distances[:, far - 1] > factor * distances[:, near - 1]) > 0.5)

    if distances.shape[1] != _GRAPH_NEIGHBOURS:
        return False
    return grows_fast(2, 5) and grows_fast(5, _GRAPH_NEIGHBOURS)


def _refine_by_lloyd(points: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Apply Lloyd's algorithm unless it empties a cluster. Return labels and squared error."""
    count = labels.max() + 1
    rounds = min(len(points) // count // 2, _MAX_LLOYD_ROUNDS)
    if rounds:
        _, refined = lloyd_kmeans(points, group_means(points, labels), rounds)
        if len(np.unique(refined)) == count:
            labels = refined
    return labels, float(np.square(points - group_means(points, labels)[labels]).sum())


# --- The embedding


def embed_sample(
    ensemble: PartitionEnsemble, projected: np.ndarray, dimensions: int = _GRAPH_DIMENSIONS
) -> tuple[np.ndarray, np.ndarray]:
    """Return the principal axes of a sample's soft group numbers, and the sample on those axes."""
    soft_groups = ensemble.soft_groups(projected)
    axes = _principal_axes(soft_groups, dimensions)
    return axes, soft_groups @ axes


def _principal_axes(points: np.ndarray, count: int) -> np.ndarray:
    centred = points - points.mean(axis=0)
    _, eigenvectors = np.linalg.eigh(centred.T @ centred)
    return np.ascontiguousarray(eigenvectors[:, : -count - 1 : -1])


def centred_unit_vectors(points: np.ndarray) -> np.ndarray:
    """Subtract the points' mean, and scale each point to unit length."""
    return l2_normalise(points - points.mean(axis=0))


def _neighbour_scatter(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Compute the scatter matrix of the offsets from each point to its few nearest `targets`."""
    offsets = points[targets[:, :_WHITENING_NEIGHBOURS]] - points[: len(targets), None]
    offsets = offsets.reshape(-1, points.shape[1])
    return scatter_matrix(offsets, np.full(len(offsets), 1 / len(offsets), np.float32))


# --- The neighbour graph


def _find_neighbours(
    runner: Runner, points: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `count` nearest other points of every point, and the distances to them."""
    search = partial(brute_force_neighbours, points, min(count, len(points) - 1))
    tasks = split_range(len(points), _QUERIES_PER_TASK)
    parts = runner.map("link", search, tasks, in_process=True)
    targets, distances = map(np.concatenate, zip(*parts, strict=True))
    return targets, distances


def brute_force_neighbours(
    points: np.ndarray, count: int, rows: range
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `count` other points nearest to each of `rows`, and the distances to them."""
    queries = points[rows.start : rows.stop]
    nearest = KnnAccumulator(np.asarray(rows), count)
    # With two more columns, one product gives the whole of |q|² − 2 q·p + |p|².
    left = np.column_stack([-2 * queries, np.ones(len(rows), np.float32), _squared_norms(queries)])
    for part in split_range(len(points), _POINTS_PER_PRODUCT):
        others = points[part.start : part.stop]
        right = np.column_stack([others, _squared_norms(others), np.ones(len(part), np.float32)])
        nearest.push(np.arange(part.start, part.stop), left @ right.T)
    targets = nearest.result()[0]
    # That product loses small distances to rounding, so compute them again from differences.
    return targets, np.sqrt(_squared_norms(points[targets] - queries[:, None]))


def _squared_norms(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", vectors, vectors)


def _bridge_by_centroids(runner: Runner, points: np.ndarray, components: np.ndarray) -> csr_array:
    """Link a graph's components so that those with the nearest centroids merge first."""
    sizes = np.bincount(components)
    centroids = group_means(points, components)
    targets, distances = _find_neighbours(runner, centroids, _GRAPH_NEIGHBOURS)
    weights = sizes[:, None] * sizes[targets] / (distances + 1e-30)
    links = graph_from_lists(targets, weights)
    return links.maximum(links.T)


@dataclass(frozen=True)
class TransitionMatrix:
    """A sparse matrix P that moves a walk from i to targets[i, e] with probabilities[i, e]."""

    targets: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def from_neighbours(
        cls, targets: np.ndarray, distances: np.ndarray, alpha: float
    ) -> "TransitionMatrix":
        """Weight the edges of neighbour lists as an index does, with kernel width `alpha`."""
        n_points, width = targets.shape
        scales = local_scales(distances)
        ratios = distance_ratios(distances, scales, scales[targets])
        is_mutual = find_reverse_positions(np.arange(n_points), targets, targets) < width
        sizes = np.full(n_points, width)
        return cls(targets, compute_edge_weights(ratios, sizes, is_mutual, alpha, _LEAK)[0])

    def diffuse(self, points: np.ndarray, steps: int) -> np.ndarray:
        """Compute the mean of Pᵗ X over t = 0…steps: the mean point that each walk visits."""
        total = points.copy()
        for _ in range(steps):
            points = weighted_sums(self.targets, self.probabilities, points)
            total += points
        return total / (steps + 1)

    def smooth(self, points: np.ndarray, steps: int) -> np.ndarray:
        """Compute ((I + P) / 2)^steps X: the mean point at which each lazy walk ends."""
        targets = np.column_stack([np.arange(len(points), dtype=np.int32), self.targets])
        weights = np.column_stack([np.ones(len(points), np.float32), self.probabilities]) / 2
        for _ in range(steps):
            points = weighted_sums(targets, weights, points)
        return points


def _walk_by_columns(
    runner: Runner, walk: Callable[[np.ndarray, int], np.ndarray], points: np.ndarray, steps: int
) -> np.ndarray:
    """Apply `walk` to a few columns at a time, which then stay in the processor's cache."""
    strips = [points[:, columns].copy() for columns in split_slices(points.shape[1], LANES)]
    return np.hstack(
        runner.map("smooth", lambda strip: walk(strip, steps), strips, in_process=True)
    )
