"""Choose the number of clusters: step 1 of ensemble locality-sensitive clustering (ELSC).

Gao et al. (2013) let three validity indices vote: the silhouette, Davies-Bouldin, and Strehl's
weighted inter-intra index (Wint). The same vote chooses among the *levels* of a graph's hierarchy
(paris.py), which has one partition for each count of clusters. A level of Ward's dendrogram is
chosen by Hubert's Γ instead, because unlike the silhouette it does not penalise items that rightly
stand alone. Each method ends in a `ClusterCountSuggestion`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from lcmd_dask.clustering.paris import MIN_RELATIVE_CLUSTER_SIZE, ParisHierarchy
from lcmd_dask.clustering.ward import leaf_order
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.kmeans import group_sums
from lcmd_dask.ranges import split_batches

# In the confidence, a level has weight 1/e if its score is this fraction below the best score.
_TEMPERATURE = 0.05
# A level supports the suggestion if its cluster size is within this factor of the suggested size.
_SIMILAR_SIZE_FACTOR = 1.5
# The coarser and finer alternatives differ from the suggested count by at least this factor.
_ALTERNATIVE_FACTOR = 2

# Kaufman and Rousseeuw's threshold for a "reasonable structure".
_CLEAR_SILHOUETTE = 0.5
# The vote on a graph's hierarchy scores the levels up to this count, on this many random nodes.
_MAX_VOTED_CLUSTERS = 200
_VOTED_NODES = 1500
# The length of the walks, and the dimensions, of a graph's diffusion embedding.
_EMBEDDING_STEPS = 512
_EMBEDDING_DIMENSIONS = 64

# Γ is estimated from the pairs that include one of this many points, the probes.
_GAMMA_PROBES = 1024
# How many probes are compared with all points in one matrix product.
_PROBES_PER_PRODUCT = 64
# Γ's similarities are the cosine to the powers 2, 4 and 8. Tight classes show under a high power.
_N_POWERS = 3
# When no level fits well, coarse clusters are arbitrary. This exponent then favours more clusters,
# because splitting a class does less harm than mixing two.
_FINE_LEVEL_BIAS = 0.4
# If two powers choose counts within this factor, they see the same clusters, and the lower power is
# used. That does not apply if the mean cluster has at most `_TINY_CLUSTER_SIZE` items.
_SAME_SCALE_FACTOR = 2.5
_TINY_CLUSTER_SIZE = 16
# Splitting off a few strays hardly changes Γ, so the coarsest level with this share of the best
# score is taken.
_NEAR_BEST_SHARE = 0.998

# Takes node numbers of a graph, and returns a vector for each.
NodeVectorReader = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class ClusterCountSuggestion:
    """A suggested number of clusters, with its confidence and alternatives."""

    count: int
    # From 0 to 1. It is low if the fit is poor, or if clusters of another size fit equally well.
    confidence: float
    # The best counts that are at most half and at least twice `count`, if any were scored.
    coarser: int | None
    finer: int | None
    # The count that each of the three validity indices prefers.
    choices: dict[str, int]

    @classmethod
    def from_scores(
        cls,
        count: int,
        counts: np.ndarray,
        scores: np.ndarray,
        choices: dict[str, int],
        pairs: np.ndarray | None = None,
    ) -> "ClusterCountSuggestion":
        """Suggest `count`, given the `scores` of the levels that have `counts` clusters.

        The confidence is the best score, times the share of the well-scoring levels whose clusters
        have the suggested size within a factor of 1.5. A level's cluster size is judged by `pairs`,
        its number of pairs within clusters. By default, its clusters are taken to be equally large.
        """
        best = scores.max()
        log_sizes = -np.log(counts) if pairs is None else np.log1p(pairs)
        # Weight the levels so that each halving of the cluster size counts the same.
        spacings = 1e-9 - np.gradient(log_sizes) if len(log_sizes) > 1 else 1
        weights = np.exp((scores - best) / max(_TEMPERATURE * abs(best), 1e-9)) * spacings
        suggested_log_size = np.interp(count, counts, log_sizes)
        is_similar = abs(log_sizes - suggested_log_size) <= np.log(_SIMILAR_SIZE_FACTOR)
        confidence = np.clip(best, 0, 1) * weights[is_similar].sum() / weights.sum()

        def best_count(mask: np.ndarray) -> int | None:
            return int(counts[mask][scores[mask].argmax()]) if mask.any() else None

        coarser = best_count(counts * _ALTERNATIVE_FACTOR <= count)
        finer = best_count(counts >= count * _ALTERNATIVE_FACTOR)
        return cls(count, round(float(confidence), 2), coarser, finer, choices)


# --- The paper's three indices


@dataclass(frozen=True)
class ValidityVote:
    """The count that each validity index chooses, and the silhouette at each of the `counts`."""

    choices: dict[str, int]
    counts: np.ndarray
    silhouettes: np.ndarray

    @property
    def suggestion(self) -> ClusterCountSuggestion:
        """The median of the three choices, with a confidence based on the silhouettes."""
        median = sorted(self.choices.values())[1]
        return ClusterCountSuggestion.from_scores(
            median, self.counts, self.silhouettes, self.choices
        )

    @property
    def has_clear_clusters(self) -> bool:
        """Whether the points form compact clusters that lie well apart. Images rarely do."""
        return bool(self.silhouettes.max() > _CLEAR_SILHOUETTE)


def vote_on_cluster_count(
    points: np.ndarray, partitions: Iterable[tuple[int, np.ndarray]]
) -> ValidityVote:
    """Score (count, labels) partitions of n points by the three indices. Holds two n × n arrays."""
    points = points.astype(np.float64)
    distances = _pairwise_distances(points).astype(np.float32)
    similarities = np.exp(-((distances / max(float(np.median(distances)), 1e-15)) ** 2))
    counts = []
    # One row per partition and one column per index, signed so that higher is better.
    scores = []
    for count, partition in partitions:
        _, labels, sizes = np.unique(partition, return_inverse=True, return_counts=True)
        counts.append(count)
        if len(sizes) > 1:
            silhouette = silhouette_index(distances, labels, sizes)
            davies_bouldin = davies_bouldin_index(points, labels, sizes)
            wint = weighted_inter_intra_index(similarities, labels, sizes)
            scores.append((silhouette, -davies_bouldin, wint))
        else:
            scores.append((-1, -np.inf, -np.inf))
    winners = np.array(counts)[np.argmax(scores, axis=0)].tolist()
    choices = dict(zip(("silhouette", "davies_bouldin", "wint"), winners, strict=True))
    return ValidityVote(choices, np.array(counts), np.array(scores)[:, 0])


def silhouette_index(distances: np.ndarray, labels: np.ndarray, sizes: np.ndarray) -> float:
    """Compute the mean of (b − a) / max(a, b) over the items. Higher is better.

    a is an item's mean distance to the rest of its cluster, and b is its lowest mean distance to
    another cluster. An item that is alone in its cluster scores 0.
    """
    items = np.arange(len(labels))
    sums = group_sums(distances, labels, len(sizes))
    within = sums[labels, items] / np.maximum(sizes[labels] - 1, 1)
    sums[labels, items] = np.inf
    between = (sums / sizes[:, None]).min(axis=0)
    widths = (between - within) / np.maximum(np.maximum(within, between), 1e-30)
    return float(np.where(sizes[labels] > 1, widths, 0).mean())


def davies_bouldin_index(points: np.ndarray, labels: np.ndarray, sizes: np.ndarray) -> float:
    """Compute the mean over clusters i of maxⱼ (sᵢ + sⱼ) / |cᵢ − cⱼ|. Lower is better.

    sᵢ is the mean distance of cluster i's points from their centroid cᵢ.
    """
    centroids = group_sums(points, labels, len(sizes)) / sizes[:, None]
    spreads = np.bincount(labels, np.linalg.norm(points - centroids[labels], axis=1)) / sizes
    ratios = (spreads[:, None] + spreads) / np.maximum(_pairwise_distances(centroids), 1e-30)
    np.fill_diagonal(ratios, 0)
    return float(ratios.max(axis=1).mean())


def weighted_inter_intra_index(
    similarities: np.ndarray, labels: np.ndarray, sizes: np.ndarray
) -> float:
    """Compute Wint, (1 − 2k/n) (1 − inter / intra), for k clusters of n items. Higher is better.

    inter and intra are the mean similarities between and within clusters, weighted by their sizes.
    """
    n = len(labels)
    count = len(sizes)
    cluster_to_item = group_sums(similarities, labels, count)
    within = np.bincount(labels, cluster_to_item[labels, np.arange(n)])
    inter = ((cluster_to_item.sum(axis=1) - within) / (n - sizes)).sum()
    # Leave out each item's similarity to itself, which is 1.
    intra = ((within - sizes) / np.maximum(sizes - 1, 1)).sum()
    return float((1 - 2 * count / n) * (1 - inter / max(intra, 1e-30)))


def _pairwise_distances(points: np.ndarray) -> np.ndarray:
    squared_norms = np.einsum("ij,ij->i", points, points)
    squares = squared_norms[:, None] + squared_norms - 2 * points @ points.T
    np.fill_diagonal(squares, 0)
    return np.sqrt(np.maximum(squares, 0))


# --- The vote on a graph's hierarchy


def suggest_cluster_count(
    hierarchy: ParisHierarchy, seed: int, vector_vote: ValidityVote | None = None
) -> ClusterCountSuggestion:
    """Suggest how many clusters a graph has.

    `vector_vote` is a vote on the nodes' own vectors, which decides if it shows clear clusters.
    Otherwise the indices vote again, in the graph's diffusion embedding.
    """
    if vector_vote and vector_vote.has_clear_clusters:
        return vector_vote.suggestion
    rng = np.random.default_rng(seed)
    nodes = rng.permutation(len(hierarchy))[:_VOTED_NODES]
    points = _diffusion_embedding(hierarchy.graph, rng)[nodes]
    return vote_on_cluster_count(points, _candidate_levels(hierarchy, nodes)).suggestion


def vote_on_hierarchy(
    hierarchy: ParisHierarchy, seed: int, read_vectors: NodeVectorReader, count: int | None = None
) -> ValidityVote:
    """Score a hierarchy's levels on its nodes' vectors, or only the level with `count` clusters."""
    nodes = np.random.default_rng(seed).permutation(len(hierarchy))[:_VOTED_NODES]
    if count:
        levels = [(count, hierarchy.level(count)[nodes])]
    else:
        levels = _candidate_levels(hierarchy, nodes)
    return vote_on_cluster_count(read_vectors(nodes), levels)


def _candidate_levels(hierarchy: ParisHierarchy, nodes: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Return each plausible count of clusters, with the labels of `nodes` at that level."""
    max_count = max(min(len(hierarchy) // 3, _MAX_VOTED_CLUSTERS), 2)
    # Require a cluster for each connected component that is not a fragment (see paris.py). Coarser
    # levels would only say which components lie closer together.
    _, components = connected_components(hierarchy.graph)
    volumes = np.bincount(components, hierarchy.volumes)
    shares = np.sort(volumes)[::-1] / volumes.sum()
    is_large = shares * np.arange(1, len(shares) + 1) >= MIN_RELATIVE_CLUSTER_SIZE
    n_large = np.flatnonzero(is_large)[-1] + 1
    min_count = max(min(n_large, max_count), 2)
    return [(count, hierarchy.level(count)[nodes]) for count in range(min_count, max_count + 1)]


def _diffusion_embedding(graph: csr_array, rng: np.random.Generator) -> np.ndarray:
    """Embed nodes as unit vectors that are close if lazy random walks from them end up alike."""
    degrees = graph.sum(axis=1)[:, None]
    transitions = (graph / degrees).tocsr().astype(np.float32)
    shape = (len(degrees), _EMBEDDING_DIMENSIONS)
    points = (rng.standard_normal(shape) / np.sqrt(degrees)).astype(np.float32)
    for _ in range(_EMBEDDING_STEPS):
        points += transitions @ points
        points /= 2
    points = points - np.average(points, axis=0, weights=degrees[:, 0])
    return points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-30)


# --- Hubert's Γ on a dendrogram


class GammaTable(NamedTuple):
    """Hubert's Γ for the levels of a dendrogram, from the coarsest."""

    # Shape (levels, 3), with a column for each power of the cosine.
    gammas: np.ndarray
    # Shape (levels,). How many of the sampled pairs lie within one cluster.
    pairs: np.ndarray


def hubert_gammas(unit_vectors: np.ndarray, merges: np.ndarray) -> GammaTable:
    """Estimate Γ for 1, 2, … n − 1 clusters of n unit vectors, which must be in random order.

    Γ says how well clusters agree with similarities. It is the cosine between two n × n matrices:
    the similarities, and the matrix with 1 for each pair within one cluster. The first
    `_GAMMA_PROBES` vectors serve as the random sample.
    """
    order, joins = leaf_order(merges)
    ordered = unit_vectors[order]
    sums = np.zeros((len(merges), _N_POWERS + 1))
    squared_totals = np.zeros(_N_POWERS)
    for probes in split_batches(np.flatnonzero(order < _GAMMA_PROBES), _PROBES_PER_PRODUCT):
        _accumulate_pairs(ordered[probes] @ ordered.T, probes, joins, sums, squared_totals)
    within = sums.cumsum(axis=0)[::-1]
    gammas = within[:, :-1] / np.sqrt(within[:, -1:] * squared_totals + 1e-300)
    return GammaTable(gammas, within[:, -1])


@kernel
def _accumulate_pairs(
    cosines: np.ndarray,
    probes: np.ndarray,
    joins: np.ndarray,
    sums: np.ndarray,
    squared_totals: np.ndarray,
) -> None:
    """Add each pair's similarities, and 1, to the row of `sums` for the merge that joins the pair.

    `cosines` (probes, n), `probes` and `joins` (n − 1,) refer to positions in the leaf order, where
    two leaves are joined by the latest merge between them. `sums` has shape (n − 1, powers + 1).
    `squared_totals` (powers,) receives the squared similarities of all pairs.
    """
    for i in range(len(probes)):
        for step in (-1, 1):
            stop = -1 if step < 0 else len(joins) + 1
            merge = 0
            for position in range(probes[i] + step, stop, step):
                merge = max(merge, joins[position - max(step, 0)])
                similarity = max(np.float64(cosines[i, position]), 0.0)
                for power in range(_N_POWERS):
                    similarity *= similarity
                    sums[merge, power] += similarity
                    squared_totals[power] += similarity * similarity
                sums[merge, _N_POWERS] += 1


def best_gamma_level(gammas: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the best count and every count's score, given Γ for 2, 3, … clusters.

    The score is Γ · count^(0.4 (1 − best Γ)²), under the power of the cosine that scores highest.
    """
    counts = np.arange(len(gammas)) + 2
    scores = gammas * counts[:, None] ** (_FINE_LEVEL_BIAS * (1 - gammas.max()) ** 2)
    best_counts = counts[(scores >= _NEAR_BEST_SHARE * scores.max(axis=0)).argmax(axis=0)]
    power = scores.max(axis=0).argmax()
    if power > 0:
        # Use the next lower power if this one only splits the same clusters.
        are_tiny = _TINY_CLUSTER_SIZE * best_counts[power] >= len(gammas)
        if not are_tiny and _SAME_SCALE_FACTOR * best_counts[power - 1] >= best_counts[power]:
            power -= 1
    return int(best_counts[power]), scores.max(axis=1)
