"""Fit each measure's scale and weight, without labels, from a sample of the items.

A measure is one source of distances between the items. The joint distance is the sum of
weight × distance / scale over the measures, where a scale is the measure's typical distance. The
`paper` preset weighs all measures equally. The `auto` preset learns the weights, so that one weak
measure cannot ruin the result:

1. Measures that are copies of each other share one weight.
2. Two measures agree if each ranks the other's nearest neighbours clearly better than chance.
3. Noise is dropped. Of the other groups of agreeing measures, only the first is kept.
4. Within it, a measure weighs more the better the others rank its neighbours. The mean rank that
   they give is its *distrust*.
5. If a trusted measure separates clusters, it is the *leader*. The other weights are reduced until
   the joint distance separates clusters too.

A sample of many small classes may hold no two items that are alike, so that even good measures
seem to disagree. Step 2 then searches the whole collection for the nearest items of some sampled
items, called *seeds*. It reads the collection in *bands*: a band holds each measure's distances
from the seeds to one block of items.

Each measure's *spread* is fitted too. That is the typical Euclidean distance between its
embeddings, the vectors that stand for the items in the approximate neighbour search.

`fit_measures` runs all this as a stage of a build. `learn_measure_weights` is the method itself.
"""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from lcmd_dask.kernels.distances import typical_distance, without_outliers
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.measures.fusion import FusedMetric
from lcmd_dask.measures.measure import Measure
from lcmd_dask.measures.metrics import EUCLIDEAN_METRIC
from lcmd_dask.neighbours.items import MAX_FIT_SAMPLE_BYTES, AlignedFeatures, sample_rows
from lcmd_dask.ranges import split_batches, split_range
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.store import StoreArray
from lcmd_dask.tuning import TUNING

log = logging.getLogger(__name__)

# The sample is smaller if a metric is expensive, as contour matching is.
_EXPENSIVE_SAMPLE_SIZE = 400
# Under `auto`, a single measure needs only a rough scale, because its scale changes no ranking.
_LONE_MEASURE_SAMPLE_SIZE = 512
_SPREAD_SAMPLE_SIZE = 256
# Every fourth item of the sample is a seed.
_SEEDS = slice(None, None, 4)

_MATRIX_ROWS_PER_READ = 256
_MAX_BAND_TASKS = 128

# With fewer items, real measures often look like noise, so none is dropped.
_MIN_ITEMS_TO_DROP = 15
# With fewer items, the measures that are kept have equal weights.
_MIN_ITEMS_TO_WEIGH = 20
# A sample of fewer items is small. Its neighbour lists say too little, so step 2 compares all its
# pairs, and step 5 is skipped.
_SMALL_SAMPLE_SIZE = 200
# A statistic is significant if it is this many standard errors above what chance gives.
_SIGNIFICANT = 3.0
# Real measures of many small classes barely correlate in a very small sample. So the z-score that
# they need grows with its size: it is 0 at the first of these sizes, and full at the second. Views
# of 100 classes had at least 2.8 on 100 items, and 6.2 on 150.
_Z_SCORE_SIZES = (60, 150)
_FULL_Z_SCORE = 4.5
# The test for noise looks at no more items than this.
_NOISE_SAMPLE_SIZE = 1024
# Noise has an anisotropy of 1. The real measures that were tried had at least 1.14 on 50 items.
_MAX_NOISE_ANISOTROPY = 1.1
# In a very small sample it may exceed 1 by this many standard errors instead.
_ANISOTROPY_ERRORS = 2.0
# Tails are heavy if squared lengths have this many times the variance that they have in a Gaussian.
_HEAVY_TAILS = 1.5
# Heavy tails explain a skew if E[cos³] / E[cos²] is below this share of the relative variance of
# the squared lengths. Exponential and log-normal noise had at most 0.52.
_MAX_TAIL_SKEW = 0.6
# Noise has more if it is sparse (up to 1.2), or under chi-squared (1.15) or Manhattan (1.55).
_MAX_SPARSE_ANISOTROPY = 1.25
_MAX_SQUARED_ANISOTROPY = 1.18
_MAX_MANHATTAN_ANISOTROPY = 1.65
# Points of fewer dimensions have tied distances because they lie on a grid, not from sparsity.
_MIN_SPARSE_DIMENSIONS = 5
# A cloud of d dimensions has a closure below this over √d, with neighbour lists of these lengths.
_MAX_CLOUD_CLOSURE = 1.3
_CLOSURE_NEIGHBOURS = (8, 32)
# A measure is named in a warning if its weight is below this share of the largest.
_NEGLIGIBLE_WEIGHT = 0.05
# The length of the neighbour lists within the sample.
_NEIGHBOURS = 20
# About this many sampled items are probes. A distance from an item is ranked among that item's
# distances to the probes. Step 5 starts this many random walks.
_PROBES = 128
# Two measures are copies if their lists overlap by more than this.
_COPY_OVERLAP = 0.95
# Two measures agree if the mean rank that they give to each other's neighbours is below this.
# Ranks run from 0 (nearest) to 1. Chance gives 0.5, and a measure that is right for a fifth of the
# items gets 0.48. Real measures got 0.33 or less, even with only two items in a class.
_MAX_AGREEING_RANK = 0.43
# This is added to the distrust, because differences between ranks this close to 0 mean nothing.
_RANK_FLOOR = 0.05
# A cluster is a group that a random walk of this many steps does not leave.
_WALK_STEPS = 32
# A measure can lead if it separates this many clusters, and if its distrust is within this factor
# of the lowest.
_MIN_LEADER_CLUSTERS = 3.0
_MAX_LEADER_DISTRUST = 1.1
# The factors that step 5 tries on the other weights. They stop short of 0, because an item that
# lacks the leading measure must still be compared by the others.
_SHRINK_FACTORS = (1.0, 0.5, 0.25, 0.1, 0.001)
# Two estimates count as equal if their relative difference is within this.
_TOLERANCE = 0.03
# The choice of a leader allows more, because cluster counts compare only roughly between measures.
_LEADER_TOLERANCE = 0.25

# In each band, every measure has an array of shape (seeds, items of the block).
_Bands = Iterable[Sequence[np.ndarray]]


# The stage of a build


def fit_measures(
    context: BuildContext,
    measures: Sequence[Measure],
    data: AlignedFeatures | Sequence[StoreArray],
    learn: bool,
) -> tuple[tuple[Measure, ...], list[float]]:
    """Return the measures with their scales, spreads and weights set.

    Also return each measure's largest distance in the sample, in units of its scale.

    Parameters
    ----------
    data : AlignedFeatures or sequence of StoreArray
        The items' features, or an n × n distance matrix for each measure.
    learn : bool
        If true, ignore outliers when fitting the scales, and learn the weights unless the user gave
        any. If false, follow the paper.
    """
    user_weights = context.settings.weights
    is_lone = len(measures) == 1
    size = _LONE_MEASURE_SAMPLE_SIZE if learn and is_lone else TUNING.fusion_sample_size
    is_expensive = False
    sample: _Sample
    if isinstance(data, AlignedFeatures):
        metric = FusedMetric(tuple(measures))
        is_expensive = metric.is_expensive
        if is_expensive:
            size = min(size, _EXPENSIVE_SAMPLE_SIZE)
        row_bytes = 4 * data.shape[1]
        size = min(size, MAX_FIT_SAMPLE_BYTES // row_bytes)
        sample = _FeatureSample(
            metric, data, sample_rows(context.n_rows, size, context.settings.seed)
        )
    else:
        sample = _MatrixSample(data, sample_rows(context.n_rows, size, context.settings.seed))

    # Fit without bands first, because reading them takes a pass over the whole collection.
    learn_weights = learn and not user_weights and not is_lone
    fit = partial(_fit_sample, sample, learn, learn_weights)
    no_bands: _Bands = ()
    (result,) = context.map("fit", fit, [no_bands])
    if result["needs_bands"] and context.n_rows > size and not is_expensive:
        band = _search_collection(context, sample, len(measures))
        (result,) = context.map("fit", fit, [[band]], part="again")

    weights = np.array(result["weights"] or [user_weights.get(m.name, 1.0) for m in measures])
    fitted = tuple(
        replace(measure, scale=scale, spread=spread, weight=float(weight))
        for measure, scale, spread, weight in zip(
            measures, result["scales"], result["spreads"], weights / weights.sum(), strict=True
        )
    )
    if learn_weights:
        _warn_of_dropped(fitted)
    return fitted, np.divide(result["largest"], result["scales"]).tolist()


def _warn_of_dropped(measures: Sequence[Measure]) -> None:
    """Name each measure whose learnt weight is 0 or negligible."""
    heaviest = max(measures, key=lambda measure: measure.weight)
    for measure in measures:
        if measure.weight >= _NEGLIGIBLE_WEIGHT * heaviest.weight:
            continue
        if measure.weight:
            verdict = f"has a weight of only {measure.weight:.1g}, because it is weaker than"
        else:
            verdict = "is not used, because it seems unrelated to"
        log.warning(
            "the measure %r %s %r. To override this, give `weights=%r`",
            measure.name,
            verdict,
            heaviest.name,
            {measure.name: 1},
        )


@dataclass(frozen=True)
class _MatrixSample:
    """Some `rows` of a collection that has a distance matrix for each measure."""

    matrices: Sequence[StoreArray]
    rows: np.ndarray

    def distances_and_spreads(self) -> tuple[list[np.ndarray], list[float]]:
        """Return each measure's distances among the sample, and 1 for each spread."""
        batches = split_batches(self.rows, _MATRIX_ROWS_PER_READ)
        distances = [
            np.vstack([matrix.take(batch)[:, self.rows] for batch in batches])
            for matrix in self.matrices
        ]
        return distances, [1.0] * len(distances)

    def iter_bands(self, rows: range) -> _Bands:
        """Yield the distances from the seeds to `rows`."""
        # The matrices are symmetric, and a block of rows is cheaper to read than one of columns.
        for block in split_range(rows, _MATRIX_ROWS_PER_READ):
            yield [matrix.read(block)[:, self.rows[_SEEDS]].T for matrix in self.matrices]


@dataclass(frozen=True)
class _FeatureSample:
    """Some `rows` of a collection whose distances are computed from features."""

    metric: FusedMetric
    features: AlignedFeatures
    rows: np.ndarray

    def distances_and_spreads(self) -> tuple[list[np.ndarray], list[float]]:
        """Return each measure's distances among the sample, and its spread."""
        features = self.features.take(self.rows)
        distances = self._distances(features, features)
        subsample = features[:: math.ceil(len(features) / _SPREAD_SAMPLE_SIZE)]
        spreads = []
        for measure in self.metric.measures:
            points = self.metric.embed_measure(measure, subsample)
            spreads.append(typical_distance(EUCLIDEAN_METRIC.pairwise_distances(points, points)))
        return distances, spreads

    def iter_bands(self, rows: range) -> _Bands:
        """Yield the distances from the seeds to `rows`."""
        seeds = self.features.take(self.rows[_SEEDS])
        for block in split_range(rows, len(seeds)):
            yield self._distances(seeds, self.features.read(block))

    def _distances(self, a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
        return [self.metric.measure_pairwise_distances(m, a, b) for m in self.metric.measures]


_Sample = _MatrixSample | _FeatureSample


def _fit_sample(
    sample: _Sample, robust: bool, learn_weights: bool, bands: _Bands
) -> dict[str, Any]:
    """Return each measure's fitted values, and whether learning the weights asked for bands.

    The list of weights is empty unless `learn_weights` is true.
    """
    distances, spreads = sample.distances_and_spreads()
    needs_bands = False

    def watch_bands() -> _Bands:
        nonlocal needs_bands
        needs_bands = True
        yield from bands

    scales = [typical_distance(matrix, robust=robust) for matrix in distances]
    max_distances = [float(np.nan_to_num(matrix).max()) for matrix in distances]
    weights = learn_measure_weights(distances, watch_bands()).tolist() if learn_weights else []
    return {
        "scales": scales,
        "largest": max_distances,
        "weights": weights,
        "spreads": spreads,
        "needs_bands": needs_bands,
    }


def _search_collection(context: BuildContext, sample: _Sample, n_measures: int) -> np.ndarray:
    """Search the whole collection in parallel, and return the band of the seeds' nearest items."""
    rows_per_task = max(math.ceil(context.n_rows / _MAX_BAND_TASKS), 2 * context.block_size)
    tasks = split_range(context.n_rows, rows_per_task)
    bands = context.map("fit", partial(_search_rows, sample, n_measures), tasks, part="bands")
    return _nearest_band(bands, n_measures, len(sample.rows[_SEEDS]))


def _search_rows(sample: _Sample, n_measures: int, rows: range) -> list[Any]:
    """Return the band of the seeds' nearest among `rows`, as nested lists."""
    return _nearest_band(sample.iter_bands(rows), n_measures, len(sample.rows[_SEEDS])).tolist()


def _nearest_band(bands: _Bands, n_measures: int, n_seeds: int) -> np.ndarray:
    """Reduce bands to one that keeps only each seed's nearest item under each measure.

    Entry [b, s, a] is the distance under measure b from seed s to its nearest item under measure a,
    or NaN if none was found. Items at distance zero, such as the seed itself, do not count.
    """
    nearest = np.full((n_measures, n_seeds, n_measures), np.nan, np.float32)
    for band in map(np.array, bands):
        for a, distances in enumerate(band):
            columns = np.where(distances > 0, distances, np.inf).argmin(axis=1)
            candidates = band[:, np.arange(n_seeds), columns]
            # Unlike `<`, the negated `>=` is true for NaN, where nothing has been found yet.
            is_nearer = (candidates[a] > 0) & ~(candidates[a] >= nearest[a, :, a])
            nearest[:, is_nearer, a] = candidates[:, is_nearer]
    return nearest


# The method


def learn_measure_weights(samples: Sequence[np.ndarray], bands: _Bands = ()) -> np.ndarray:
    """Return a weight for each measure. The weights sum to 1.

    Of unrelated measures that are not noise, the first is kept, because nothing can tell which one
    is right.

    Parameters
    ----------
    samples : sequence of ndarray of shape (m, m)
        Each measure's distances among the same items. An item's row and column are NaN under a
        measure that it lacks.
    bands : iterable
        The distances from the seeds to the whole collection. They are read only if the measures
        seem to disagree on the sample.
    """
    equal_weights = np.full(len(samples), 1 / len(samples))
    distances = _drop_repeated_items(samples)
    n_items = len(distances[0])
    if n_items < _MIN_ITEMS_TO_DROP:
        return equal_weights
    views, copies = _merge_copies(distances)
    if not views:
        return equal_weights

    if n_items < _SMALL_SAMPLE_SIZE:
        z_scores = _rank_correlations(views)
        low, high = _Z_SCORE_SIZES
        may_agree = z_scores >= _FULL_Z_SCORE * min((n_items - low) / (high - low), 1)
        agree = may_agree & (z_scores >= _SIGNIFICANT)
    else:
        ranks = _cross_ranks(views, [view.neighbours[:, :1] for view in views])
        # Measures with no items in common have a rank of NaN. The negated `>` lets them agree.
        agree = ~(ranks + ranks.T > 2 * _MAX_AGREEING_RANK)
        if not _connected_groups(agree).all():
            originals = [numbers[0] for numbers in copies]
            ranks = _cross_ranks_in_collection(samples, bands)[np.ix_(originals, originals)]
            agree |= ranks + ranks.T < 2 * _MAX_AGREEING_RANK
        may_agree = agree
    chosen = _choose_measures(views, agree, may_agree)

    weights = np.zeros(len(samples))
    for index, weight in zip(chosen, _weigh_group([views[i] for i in chosen]), strict=True):
        weights[copies[index]] = weight / len(copies[index])
    return weights / weights.sum()


def _drop_repeated_items(samples: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Drop each item that is identical to an earlier one.

    Every measure ranks such a pair first, which would make even noise agree with a real measure.
    """
    # Only earlier items can make an item a repeat, so the upper triangle counts as different.
    differs = np.triu(np.ones(samples[0].shape, bool))
    coincides = np.zeros_like(differs)
    for distances in samples:
        differs |= distances > 0
        coincides |= distances == 0
    distinct = np.flatnonzero((differs | ~coincides).all(axis=1))
    if len(distinct) < len(differs):
        samples = [distances.take(distinct, 0).take(distinct, 1) for distances in samples]
    return [np.ascontiguousarray(distances, np.float32) for distances in samples]


@dataclass(frozen=True)
class _View:
    """The sample of m items, as one measure sees it.

    Attributes
    ----------
    distances : ndarray of shape (m, m)
    neighbours : ndarray of shape (m, k)
        Each item's nearest, padded with −1.
    probe_distances : ndarray of shape (m, probes)
        Each item's distances to a few others, against which any distance from it can be ranked.
    scale, variation : float
        The mean of the distances, and their coefficient of variation.
    """

    distances: np.ndarray
    neighbours: np.ndarray
    probe_distances: np.ndarray
    scale: float
    variation: float

    @classmethod
    def from_distances(cls, distances: np.ndarray) -> "_View | None":
        """Return the view, or None for a measure that tells no two items apart."""
        probe_distances = _probe_distances(distances)
        values = probe_distances[np.isfinite(probe_distances)].clip(0).astype(np.float64)
        if not values.size or values.min() == values.max():
            return None
        values = without_outliers(values)
        scale = values.mean()
        neighbours = _nearest_neighbours(distances, min(_NEIGHBOURS, len(distances) // 5))
        return cls(distances, neighbours, probe_distances, scale, values.std() / scale)

    @property
    def close_neighbours(self) -> np.ndarray:
        """The nearer half of each list, which other measures judge and walks follow."""
        return self.neighbours[:, : self.neighbours.shape[1] // 2].copy()

    def mean_rank(self, lists: np.ndarray) -> float:
        """Return the mean rank, from 0 to 1, that this measure gives to another's neighbours."""
        distances = np.where(lists < 0, np.nan, np.take_along_axis(self.distances, lists, axis=1))
        return _mean_rank(distances, self.probe_distances)


def _probe_distances(distances: np.ndarray) -> np.ndarray:
    """Return each item's distances to the probes. A probe's distance to itself is NaN."""
    has_measure = np.flatnonzero(~np.isnan(np.diagonal(distances)))
    probes = has_measure[:: max(1, len(has_measure) // _PROBES)]
    probe_distances = np.ascontiguousarray(distances[:, probes], np.float32)
    probe_distances[probes, np.arange(len(probes))] = np.nan
    return probe_distances


@kernel
def _nearest_neighbours(distances: np.ndarray, count: int) -> np.ndarray:
    """Return each item's `count` nearest others, padded with −1, from an m × m matrix.

    A symmetric hash of the pair breaks ties, because row order would turn the first rows into hubs.
    """
    neighbours = np.full((len(distances), count), -1, np.int64)
    keys = np.empty(count)
    for i in range(len(distances)):
        keys[:] = np.inf
        for j in range(len(distances)):
            if j == i or not distances[i, j] <= keys[-1]:  # This skips NaN too.
                continue
            jitter = ((i + 1) * (j + 1) * 2654435761) % 1048573 / 1048573
            key = distances[i, j] + (abs(distances[i, j]) + 1e-40) * 1e-9 * jitter
            if key < keys[-1]:
                position = count - 1
                while position and keys[position - 1] > key:
                    keys[position] = keys[position - 1]
                    neighbours[i, position] = neighbours[i, position - 1]
                    position -= 1
                keys[position] = key
                neighbours[i, position] = j
    return neighbours


def _nearly_best(values: np.ndarray, tolerance: float = _TOLERANCE) -> np.ndarray:
    """Mark the values that are within a share `tolerance` of the largest."""
    return values >= (1 - tolerance) * values.max()


# Step 1: copies


def _merge_copies(samples: list[np.ndarray]) -> tuple[list[_View], list[list[int]]]:
    """Return a view of each distinct measure, and the indices of the measures that it stands for.

    A constant measure has no view, and so gets no weight.
    """
    views: list[_View] = []
    copies: list[list[int]] = []
    for index, view in enumerate(map(_View.from_distances, samples)):
        if view is None:
            continue
        original = next((n for n, other in enumerate(views) if _is_copy(view, other)), None)
        if original is None:
            views.append(view)
            copies.append([index])
        else:
            copies[original].append(index)
    return views, copies


def _is_copy(a: _View, b: _View) -> bool:
    is_listed = (a.neighbours >= 0) | (b.neighbours >= 0)
    is_shared = (a.neighbours[:, :, None] == b.neighbours[:, None, :]).any(axis=2)
    return bool(is_shared[is_listed].mean() > _COPY_OVERLAP)


# Step 2: agreement


def _cross_ranks(views: list[_View], lists: list[np.ndarray]) -> np.ndarray:
    """Return, at [a, b], the mean rank that measure b gives to lists[a]. The diagonal is NaN."""
    ranks = np.array([[view.mean_rank(neighbours) for view in views] for neighbours in lists])
    np.fill_diagonal(ranks, np.nan)
    return ranks


def _cross_ranks_in_collection(samples: Sequence[np.ndarray], bands: _Bands) -> np.ndarray:
    """Return, at [a, b], the mean rank that measure b gives to the seeds' nearest under a."""
    probe_distances = [_probe_distances(sample)[_SEEDS].copy() for sample in samples]
    n_measures = len(samples)
    nearest = _nearest_band(bands, n_measures, len(probe_distances[0]))
    ranks = np.empty((n_measures, n_measures))
    for a, b in np.ndindex(ranks.shape):
        ranks[a, b] = _mean_rank(nearest[b, :, a : a + 1].copy(), probe_distances[b])
    return ranks


def _rank_correlations(views: list[_View]) -> np.ndarray:
    """Return, at [a, b], the z-score of the correlation between two measures' ranks of all pairs.

    It is infinite on the diagonal, and for measures with too little in common to be compared.
    """
    z_scores = np.full((len(views), len(views)), np.inf)
    for a, b in combinations(range(len(views)), 2):
        pair = views[a].distances, views[b].distances
        common = np.flatnonzero(~np.isnan(np.diagonal(pair[0]) + np.diagonal(pair[1])))
        if len(common) < _MIN_ITEMS_TO_DROP:
            continue
        x, y = (_log_ranks(distances[np.ix_(common, common)]) for distances in pair)
        degrees_of_freedom = len(common) * (len(common) - 3) / 2
        standard_error = np.linalg.norm(x) * np.linalg.norm(y) / math.sqrt(degrees_of_freedom)
        if standard_error:
            z_scores[a, b] = z_scores[b, a] = (x * y).sum() / standard_error
    return z_scores


def _log_ranks(distances: np.ndarray) -> np.ndarray:
    """Return the centred logarithms of the items' ranks in each other's lists. Ties share a rank.

    The logarithm stresses the near pairs, which are all that some real measures agree on.
    """
    ranks = np.empty(distances.shape)
    for i, row in enumerate(distances):
        ordered = np.sort(row)
        ranks[i] = (ordered.searchsorted(row, "left") + ordered.searchsorted(row, "right")) / 2
    logarithms = np.log(ranks)
    return _u_centre(logarithms + logarithms.T)


def _u_centre(matrix: np.ndarray) -> np.ndarray:
    """Return a symmetric matrix less the effects of its rows and columns, with a zero diagonal.

    This is the U-centring of Székely and Rizzo (2014), in which the diagonal plays no part.
    """
    n_items = len(matrix)
    sums = matrix.sum(axis=1) - np.diagonal(matrix)
    effects = (sums - sums.sum() / (2 * n_items - 2)) / (n_items - 2)
    centred = matrix - effects[:, None] - effects
    np.fill_diagonal(centred, 0)
    return centred


@kernel
def _mean_rank(distances: np.ndarray, probe_distances: np.ndarray) -> float:
    """Return the mean share of probe_distances[i] that lie below each of distances[i].

    The arrays have shapes (m, k) and (m, probes). A tie counts half, and NaN is skipped. The result
    is NaN if nothing can be compared.
    """
    total = 0.0
    n_ranked = 0
    for i in range(len(distances)):
        probes = probe_distances[i]
        n_known = probes.size - np.isnan(probes).sum()
        for distance in distances[i]:
            if not n_known or np.isnan(distance):
                continue
            halves = np.float32(0)
            for j in range(probes.size):
                halves += np.float32(probes[j] < distance) + np.float32(probes[j] <= distance)
            total += halves / (2 * n_known)
            n_ranked += 1
    return total / n_ranked if n_ranked else np.nan


# Step 3: noise and unrelated measures


def _connected_groups(agree: np.ndarray) -> np.ndarray:
    """Return a matrix whose row a marks the measures that agree with a, directly or via others."""
    return np.linalg.matrix_power(agree, len(agree))


class _Evidence(IntEnum):
    """How surely a measure is more than a cloud of independent random numbers."""

    NONE = 0
    WEAK = 1
    CLEAR = 2


def _choose_measures(views: list[_View], agree: np.ndarray, may_agree: np.ndarray) -> np.ndarray:
    """Return the first measure that is least like noise, and those that agree with it.

    Measures that `agree` are not noise. For those that are not noise, `may_agree` is enough. A
    later group never wins by its size or its clusters, because the place and the postcode of a shop
    have both, and say nothing about what it sells.
    """
    evidence = np.array(
        [
            _Evidence.CLEAR if n_agreeing > 1 else _evidence_of_structure(view.distances)
            for view, n_agreeing in zip(views, agree.sum(axis=1), strict=True)
        ]
    )
    best = np.flatnonzero(evidence == evidence.max())
    return best[_connected_groups(may_agree[np.ix_(best, best)])[0]]


def _evidence_of_structure(distances: np.ndarray) -> _Evidence:
    """Judge from a measure's m × m distances how far it differs from noise.

    Real data have gaps between clumps, or are *skewed*: some items are much more alike than any two
    are opposite. No symmetric cloud is skewed, whatever its width and its columns' scales. Random
    columns with one heavy tail are, but unlike most real data they are isotropic. Sparse
    columns, and metrics that are not Euclidean, skew noise too, so each has a test of its own.
    """
    is_small = len(distances) < _SMALL_SAMPLE_SIZE
    distances = _typical_items(distances)
    n_items = len(distances)
    # A few distinct values, or equal distances between all values, are categories.
    is_categorical = n_items < _MIN_ITEMS_TO_DROP or np.ptp(distances[distances > 0]) == 0
    if is_categorical:
        return _Evidence.CLEAR

    is_euclidean = _is_euclidean(distances)
    # Distances that no points can have are taken to be squared already, as cosine distances are.
    products = _inner_products(np.square(distances) if is_euclidean else distances)
    squared_lengths = np.diagonal(products).clip(1e-6 * np.diagonal(products).mean())
    lengths = np.sqrt(squared_lengths)
    cosines = products / lengths[:, None] / lengths
    n_pairs = n_items * (n_items - 1)
    cosines -= (cosines.sum() - np.trace(cosines)) / n_pairs
    np.fill_diagonal(cosines, 0)

    if not is_small and _is_sparse_noise(distances, cosines):
        return _Evidence.WEAK
    if _has_gaps(distances):
        return _Evidence.CLEAR
    if not is_small and not is_euclidean and _is_bent_cloud(distances, cosines):
        return _Evidence.WEAK

    is_isotropic = _is_isotropic(cosines)
    cubes = cosines * cosines * cosines
    if cubes.sum() > _SIGNIFICANT * math.sqrt(2 * np.square(cubes).sum()):
        gaussian_variance = 2 * np.square(_u_centre(products)).sum() / n_pairs
        has_heavy_tails = squared_lengths.var() > _HEAVY_TAILS * gaussian_variance
        tail_skew = cosines.var() * squared_lengths.var() / squared_lengths.mean() ** 2
        tails_explain_skew = has_heavy_tails and cubes.mean() < _MAX_TAIL_SKEW * tail_skew
        return _Evidence.WEAK if tails_explain_skew and is_isotropic else _Evidence.CLEAR
    if is_isotropic:
        return _Evidence.NONE
    # A small sample may not show the skew of real data, but it does show their anisotropy.
    return _Evidence.CLEAR if n_items < _SMALL_SAMPLE_SIZE else _Evidence.WEAK


def _typical_items(distances: np.ndarray) -> np.ndarray:
    """Return the distances among some distinct items that have the measure and are not outliers."""
    rows = np.flatnonzero(~np.isnan(np.diagonal(distances)))
    rows = rows[:: math.ceil(len(rows) / _NOISE_SAMPLE_SIZE)]
    (distances,) = _drop_repeated_items([np.nan_to_num(distances[np.ix_(rows, rows)]).clip(0)])
    np.fill_diagonal(distances, 0)
    if len(distances) == 1:
        return distances
    limit = without_outliers(distances).max()
    rows = np.flatnonzero(np.median(distances, axis=1) <= limit)
    return distances[np.ix_(rows, rows)] / limit


def _has_gaps(distances: np.ndarray) -> bool:
    """Return whether the distance to the kth nearest item jumps, as it does at the edge of a clump.

    Within one cloud, its logarithm grows at least as fast with log k for large k as for small k.
    """
    n_items = len(distances)
    ranks = np.unique(np.geomspace(1, n_items // 2, int(math.log2(n_items))).round().astype(int))
    log_radii = np.log(np.sort(distances, axis=1)[:, ranks] + 1e-3 * distances.mean()).mean(axis=0)
    # log(k − ½) is about the expected logarithm of the volume that holds k random items.
    slopes = np.diff(log_radii) / np.diff(np.log(ranks - 0.5))
    # Noise stays below this factor, which allows for the chance gaps in a small sample.
    return bool(slopes.max() > (1.2 + 3.5 / math.sqrt(n_items)) * slopes[-1])


def _inner_products(squares: np.ndarray) -> np.ndarray:
    """Return the inner products of centred points with these squared distances."""
    means = squares.mean(axis=1)
    return (means[:, None] + means - means.mean() - squares) / 2


def _is_euclidean(distances: np.ndarray) -> bool:
    """Return whether any points can have these distances."""
    eigenvalues = np.linalg.eigvalsh(_inner_products(np.square(distances[:_PROBES, :_PROBES])))
    return bool(eigenvalues[0] > -_TOLERANCE * eigenvalues.mean())


def _is_sparse_noise(distances: np.ndarray, cosines: np.ndarray) -> bool:
    """Return whether most distances tie, among points that spread equally in many directions.

    Sparse columns give ties. In real data they occur together, which makes the points anisotropic.
    """
    return bool(
        (np.diff(np.sort(distances, axis=1)) == 0).mean() > 0.5
        and cosines.var() < 1 / _MIN_SPARSE_DIMENSIONS
        and _is_isotropic(cosines, _MAX_SPARSE_ANISOTROPY)
    )


def _is_bent_cloud(distances: np.ndarray, cosines: np.ndarray) -> bool:
    """Return whether points have no more structure than a metric such as Manhattan gives to noise.

    Such a metric adds skew and some anisotropy, but closes no more triangles of neighbours than any
    cloud of as many dimensions.
    """
    # Unlike Manhattan distances, squared ones such as cosine are often longer than a detour.
    some = distances[:_PROBES, :_PROBES]
    has_detours = (some > (1 + _TOLERANCE) * (some[:, :, None] + some).min(axis=1)).any()
    limit = _MAX_SQUARED_ANISOTROPY if has_detours else _MAX_MANHATTAN_ANISOTROPY
    if not _is_isotropic(cosines, limit):
        return False
    # In d dimensions, tr C³ / tr C² is 1 / d. See `_is_isotropic`.
    share = (cosines @ cosines * cosines).sum() / np.square(cosines).sum() / len(cosines)
    return all(
        _closure(cosines, count) < _MAX_CLOUD_CLOSURE * math.sqrt(max(share, 0))
        for count in _CLOSURE_NEIGHBOURS
        if 2 * count < len(cosines)
    )


def _closure(cosines: np.ndarray, count: int) -> float:
    """Return the share of the neighbours' neighbours that are neighbours too, beyond chance."""
    neighbours = _nearest_neighbours(np.ascontiguousarray(-cosines, np.float32), count)
    is_listed = np.zeros(cosines.shape, bool)
    np.put_along_axis(is_listed, neighbours, True, axis=1)
    ends = neighbours[neighbours].reshape(len(neighbours), -1)
    share = np.take_along_axis(is_listed, ends, axis=1).mean() * count / (count - 1)
    chance = count / len(neighbours)
    return float((share - chance) / (1 - chance))


def _is_isotropic(cosines: np.ndarray, limit: float = _MAX_NOISE_ANISOTROPY) -> bool:
    """Return whether points spread equally in all their directions, given their centred cosines.

    For a covariance C of unit trace, the anisotropy tr C³ / (tr C²)² is 1 if they do, and more if
    they do not. The traces are the mean products of the cosines around pairs and around triangles.
    """
    n_items = len(cosines)
    n_pairs = n_items * (n_items - 2)
    second = np.square(cosines).sum() / n_pairs
    third = (cosines @ cosines * cosines).sum() / (n_pairs * (n_items - 3))
    standard_error = math.sqrt(6 * second**3 / n_items**3)
    chance_limit = second**2 + _ANISOTROPY_ERRORS * standard_error
    return bool(third < max(limit * second**2, chance_limit))


# Step 4: trust


def _weigh_group(views: list[_View]) -> np.ndarray:
    """Return weights, not yet normalised, for distinct measures that agree with each other."""
    if len(views[0].distances) < _MIN_ITEMS_TO_WEIGH:
        return np.ones(len(views))
    distrust = _distrust(views)
    # A measure whose distances vary widely would otherwise decide the sum alone.
    weights = 1 / (distrust * np.sqrt(np.maximum([view.variation for view in views], 0.01)))
    if len(views) > 1 and len(views[0].neighbours) >= _SMALL_SAMPLE_SIZE:
        return _protect_leader(views, distrust, weights)
    return weights


def _distrust(views: list[_View]) -> np.ndarray:
    """Return the mean rank that the other measures give to each one's neighbours, plus a floor.

    A measure that no other can judge gets the rank of chance.
    """
    ranks = _cross_ranks(views, [view.close_neighbours for view in views])
    n_judges = (~np.isnan(ranks)).sum(axis=1)
    mean_ranks = np.nansum(ranks, axis=1) / np.maximum(n_judges, 1)
    return np.where(n_judges > 0, mean_ranks, 0.5) + _RANK_FLOOR


# Step 5: a strong leader


def _protect_leader(views: list[_View], distrust: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Shrink the other weights just enough to keep the clusters of a strong measure apart."""
    # Only a trusted measure may lead: a poor one of few dimensions also splits into many groups.
    trusted = np.flatnonzero(distrust <= _MAX_LEADER_DISTRUST * distrust.min())
    cluster_counts = np.array([_count_clusters(views[i].close_neighbours) for i in trusted])
    if cluster_counts.max() < _MIN_LEADER_CLUSTERS:
        return weights
    leader_index = trusted[_nearly_best(cluster_counts, _LEADER_TOLERANCE).argmax()]
    leader = views[leader_index]
    is_follower = np.arange(len(views)) != leader_index

    # `rest` becomes the weighted mean of the other measures' scaled distances.
    first, *others = np.flatnonzero(is_follower)
    rest = views[first].distances
    rest_scale = views[first].scale
    rest_weight = weights[first]
    for i in others:
        rest_weight += weights[i]
        share = weights[i] / rest_weight
        rest = _mix_distances(rest, views[i].distances, rest_scale, views[i].scale, share)
        rest_scale = 1.0

    joint_counts = []
    for factor in _SHRINK_FACTORS:
        share = factor * rest_weight / (factor * rest_weight + weights[leader_index])
        joint = _mix_distances(leader.distances, rest, leader.scale, rest_scale, share)
        neighbours = _nearest_neighbours(joint, leader.close_neighbours.shape[1])
        joint_counts.append(_count_clusters(neighbours))
    mildest_factor = _SHRINK_FACTORS[_nearly_best(np.array(joint_counts)).argmax()]
    return weights * np.where(is_follower, mildest_factor, 1)


@kernel
def _mix_distances(
    a: np.ndarray, b: np.ndarray, a_scale: float, b_scale: float, b_share: float
) -> np.ndarray:
    """Return (1 − b_share) a / a_scale + b_share b / b_scale, for two m × m matrices.

    Where one is NaN, the other counts in full.
    """
    mixed = np.empty_like(a)
    a_factor = np.float32(1 / a_scale)
    b_factor = np.float32(1 / b_scale)
    share = np.float32(b_share)
    for i in range(len(a)):
        for j in range(len(a)):
            x = a[i, j] * a_factor
            y = b[i, j] * b_factor
            if np.isnan(x):
                value = y
            elif np.isnan(y):
                value = x
            else:
                value = x + share * (y - x)
            mixed[i, j] = value
    return mixed


@kernel
def _count_clusters(neighbours: np.ndarray) -> float:
    """Estimate how many groups a long random walk cannot leave, given lists of shape (m, k).

    Each such group gives the normalised adjacency matrix an eigenvalue near 1, so the count is the
    trace of a high power of that matrix. It is estimated from walks that start at the probes.
    """
    n_items = len(neighbours)
    degrees = np.zeros(n_items, np.float32)
    for i in range(n_items):
        for j in neighbours[i][neighbours[i] >= 0]:
            degrees[i] += 1
            degrees[j] += 1
    items_per_probe = (n_items + _PROBES - 1) // _PROBES
    starts = np.flatnonzero(degrees)[::items_per_probe]
    walks = np.zeros((n_items, len(starts)), np.float32)
    for column, start in enumerate(starts):
        walks[start, column] = 1
    for _ in range(_WALK_STEPS):
        moved = np.zeros_like(walks)
        for i in range(n_items):
            for j in neighbours[i]:
                if j < 0:
                    break
                weight = np.float32(1) / np.sqrt(degrees[i] * degrees[j])
                for column in range(len(starts)):
                    moved[i, column] += weight * walks[j, column]
                for column in range(len(starts)):
                    moved[j, column] += weight * walks[i, column]
        walks = moved
    # For a symmetric matrix A, the squared norm of a walk of t steps is a diagonal entry of A^(2t).
    return (walks * walks).sum() * np.count_nonzero(degrees) / max(len(starts), 1)
