"""Three indices of how well a partition fits its points, and their vote on the cluster count.

Hubert's Γ of every level of a dendrogram: how well its clusters agree with the similarities.

Γ is the cosine between two n × n matrices: the similarities, and 1 for each pair in one cluster.
Unlike the silhouette, it takes an item that stands alone as it comes.

Suggest how many clusters a graph has.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from lcmd_dask.clustering.paris import MIN_RELATIVE_CLUSTER_SIZE, ParisHierarchy
from lcmd_dask.clustering.partition import ClusterCountSuggestion
from lcmd_dask.clustering.ward import leaf_order
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.kmeans import group_sums
from lcmd_dask.ranges import split_batches

_PROBES = 1024
_PROBES_A_PRODUCT = 64
# Similarities are the cosine to the powers 2, 4 and 8. Tight classes show under a high one.
_POWERS = 3
# Where no level fits well, coarse clusters are arbitrary, and finer ones are at least pure.
_TILT = 0.4
# Two powers whose counts are within this factor see the same clusters, unless those are tiny.
_SAME_SCALE, _TINY = 2.5, 16
# Splitting off a few strays hardly changes Γ, so the coarsest level that is as good is taken.
_AS_GOOD = 0.998

_MOST_SUGGESTED = 200
_PROBES_COUNTING = 1500
_STEPS = 512
_DIMENSIONS = 64
# Kaufman and Rousseeuw's threshold for a "reasonable structure".
_CLEAR_SILHOUETTE = 0.5

# The vectors of some nodes.
NodeVectorReader = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class ValidityVote:
    """Each index's choice of a cluster count, and the silhouette of each of the `counts`."""

    choices: dict[str, int]
    counts: np.ndarray
    silhouettes: np.ndarray

    @property
    def count(self) -> int:
        return sorted(self.choices.values())[1]

    @property
    def suggestion(self) -> ClusterCountSuggestion:
        return ClusterCountSuggestion.from_scores(
            self.count, self.counts, self.silhouettes, self.choices
        )


def _distances(points: np.ndarray) -> np.ndarray:
    norms = np.einsum("ij,ij->i", points, points)
    squares = norms[:, None] + norms - 2 * points @ points.T
    np.fill_diagonal(squares, 0)
    return np.sqrt(np.maximum(squares, 0))


def silhouette_index(distances: np.ndarray, labels: np.ndarray, sizes: np.ndarray) -> float:
    sums, items = group_sums(distances, labels, len(sizes)), np.arange(len(labels))
    own = sums[labels, items] / np.maximum(sizes[labels] - 1, 1)
    sums[labels, items] = np.inf
    other = (sums / sizes[:, None]).min(axis=0)
    widths = (other - own) / np.maximum(np.maximum(own, other), 1e-30)
    return float(np.where(sizes[labels] > 1, widths, 0).mean())


def davies_bouldin_index(points: np.ndarray, labels: np.ndarray, sizes: np.ndarray) -> float:
    centres = group_sums(points, labels, len(sizes)) / sizes[:, None]
    spreads = np.bincount(labels, np.linalg.norm(points - centres[labels], axis=1)) / sizes
    ratios = (spreads[:, None] + spreads) / np.maximum(_distances(centres), 1e-30)
    np.fill_diagonal(ratios, 0)
    return float(ratios.max(axis=1).mean())


def weighted_inter_intra_index(
    similarities: np.ndarray, labels: np.ndarray, sizes: np.ndarray
) -> float:
    """Strehl's weighted inter-intra index, with its penalty on the number of clusters."""
    n, count = len(labels), len(sizes)
    to_items = group_sums(similarities, labels, count)
    own = np.bincount(labels, to_items[labels, np.arange(n)])
    inter = ((to_items.sum(axis=1) - own) / (n - sizes)).sum()
    # An item's similarity to itself, 1, is not a pair.
    intra = ((own - sizes) / np.maximum(sizes - 1, 1)).sum()
    return float((1 - 2 * count / n) * (1 - inter / max(intra, 1e-30)))


def vote_on_cluster_count(
    points: np.ndarray, partitions: Iterable[tuple[int, np.ndarray]]
) -> ValidityVote:
    """Score each partition, given with its cluster count. Holds two n × n matrices."""
    points = points.astype(np.float64)
    distances = _distances(points).astype(np.float32)
    similarities = np.exp(-((distances / max(float(np.median(distances)), 1e-15)) ** 2))
    counts, scores = [], []
    for count, partition in partitions:
        _, labels, sizes = np.unique(partition, return_inverse=True, return_counts=True)
        counts.append(count)
        scores.append(
            (
                silhouette_index(distances, labels, sizes),
                -davies_bouldin_index(points, labels, sizes),
                weighted_inter_intra_index(similarities, labels, sizes),
            )
            if len(sizes) > 1
            else (-1, -np.inf, -np.inf)
        )
    winners = np.array(counts)[np.argmax(scores, axis=0)].tolist()
    choices = dict(zip(("silhouette", "davies_bouldin", "wint"), winners, strict=True))
    return ValidityVote(choices, np.array(counts), np.array(scores)[:, 0])


@kernel
def _add_pairs(
    cosines: np.ndarray, probes: np.ndarray, joins: np.ndarray, sums: np.ndarray, totals: np.ndarray
) -> None:
    """To the row of the merge that joins a pair, add its similarities and 1."""
    for i in range(len(probes)):
        for step in (-1, 1):
            join = 0
            for place in range(probes[i] + step, -1 if step < 0 else len(joins) + 1, step):
                join = max(join, joins[place - max(step, 0)])
                similarity = max(np.float64(cosines[i, place]), 0.0)
                for power in range(_POWERS):
                    similarity *= similarity
                    sums[join, power] += similarity
                    totals[power] += similarity * similarity
                sums[join, _POWERS] += 1


def hubert_gammas(units: np.ndarray, merges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Γ for 1, 2, … n − 1 clusters of unit vectors in random order: a column for each power.

    It is estimated from the pairs of the first vectors. Also how many of those each level joins.
    """
    order, joins = leaf_order(merges)
    ordered, sums, totals = units[order], np.zeros((len(merges), _POWERS + 1)), np.zeros(_POWERS)
    for probes in split_batches(np.flatnonzero(order < _PROBES), _PROBES_A_PRODUCT):
        _add_pairs(ordered[probes] @ ordered.T, probes, joins, sums, totals)
    inside = sums.cumsum(axis=0)[::-1]
    return inside[:, :-1] / np.sqrt(inside[:, -1:] * totals + 1e-300), inside[:, -1]


def best_gamma_level(table: np.ndarray) -> tuple[int, np.ndarray]:
    """From Γ for 2, 3, … clusters: the best count, and a score for each."""
    counts = np.arange(len(table)) + 2
    scores = table * counts[:, None] ** (_TILT * (1 - table.max()) ** 2)
    peaks = counts[(scores >= _AS_GOOD * scores.max(axis=0)).argmax(axis=0)]
    power = scores.max(axis=0).argmax()
    # The higher power then only splits them.
    if (
        power
        and _TINY * peaks[power] < len(table)
        and _SAME_SCALE * peaks[power - 1] >= peaks[power]
    ):
        power -= 1
    return int(peaks[power]), scores.max(axis=1)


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
    probes = np.random.default_rng(seed).permutation(len(hierarchy))[:_PROBES_COUNTING]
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
    probes = rng.permutation(len(hierarchy))[:_PROBES_COUNTING]
    points = diffusion_embedding(hierarchy.graph, rng)[probes]
    return vote_on_cluster_count(points, _levels(hierarchy, probes)).suggestion
