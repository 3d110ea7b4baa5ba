"""Learn how much each measure counts, without labels.

1. Copies of a measure share one weight.
2. Measures that agree with each other form a group, and only the best group is kept.
3. Within it, a measure counts for more the better the others rank its neighbours.
4. The others give way to a strong leader where they blur its clusters.

Each measure's scale and weight, from a seeded sample of the items.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lcmd_dask.kernels.distances import _ordinary, typical_distance
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.measures.fusion import FusedMetric
from lcmd_dask.measures.measure import Measure
from lcmd_dask.measures.metrics import EUCLIDEAN_METRIC
from lcmd_dask.neighbours.items import MAX_FIT_SAMPLE_BYTES, AlignedFeatures, sample_rows
from lcmd_dask.ranges import split_batches, split_range
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.store import StoreArray
from lcmd_dask.tuning import TUNING

SEED_ITEMS = slice(
    None, None, 4
)  # the sample's items whose nearest in the collection may be sought

_NEIGHBOURS = 20  # the nearer half of them are judged by other measures, and walked along
_FEWEST_TO_WEIGH = 20
_FEWEST_TO_DROP = 200  # on fewer items, noise can look as structured as real data
_PROBES = 128  # items that stand in for all when ranks and walks are estimated
_COPY_OVERLAP = 0.95
# Ranks run from 0 to 1. Chance is 0.5, and a measure that is right for a fifth of the items gets
# 0.48. Real measures reach 0.33, even with two items a class.
_AGREEING_RANK = 0.43
_RANK_FLOOR = 0.05  # differences among ranks this good mean nothing
_WALK_STEPS = 32
_STRONG_CLUSTERS = 3.0
_RETREATS = (1.0, 0.5, 0.25, 0.1, 0.001)  # never 0: an item may lack the leader
_TOLERANCE = 0.03  # estimates on the same items that differ by less are equal
_LEADER_TOLERANCE = 0.25  # cluster counts of different measures are rougher

DistanceBands = Iterable[Sequence[np.ndarray]]

_COSTLY_SAMPLE = 400
_LONE_SAMPLE = 512
_ROWS_FOR_SPREAD = 256
_BAND_TASKS = 128


@kernel
def _nearest(distance: np.ndarray, count: int) -> np.ndarray:
    """Each row's nearest others, padded with -1. A symmetric hash breaks ties: no false hubs."""
    ids = np.full((len(distance), count), -1, np.int64)
    keys = np.empty(count)
    for i in range(len(distance)):
        keys[:] = np.inf
        for j in range(len(distance)):
            if j == i or not distance[i, j] <= keys[-1]:
                continue
            toss = ((i + 1) * (j + 1) * 2654435761) % 1048573 / 1048573
            key = distance[i, j] + (abs(distance[i, j]) + 1e-40) * 1e-9 * toss
            if key < keys[-1]:
                place = count - 1
                while place and keys[place - 1] > key:
                    keys[place], ids[i, place] = keys[place - 1], ids[i, place - 1]
                    place -= 1
                keys[place], ids[i, place] = key, j
    return ids


@kernel
def _mean_rank(found: np.ndarray, probes: np.ndarray) -> float:
    """Where the distances found[i] stand among probes[i], from 0 to 1; NaN if none is known."""
    total, pairs = 0.0, 0
    for i in range(len(found)):
        row = probes[i]
        known = row.size - np.isnan(row).sum()
        for own in found[i]:
            if not known or np.isnan(own):
                continue
            halves = np.float32(0)
            for probe in range(row.size):
                halves += np.float32(row[probe] < own) + np.float32(row[probe] <= own)
            total += halves / (2 * known)
            pairs += 1
    return total / pairs if pairs else np.nan


@kernel
def _closure(ids: np.ndarray) -> tuple[float, float]:
    """The share of edges that are returned, and of two-step paths that end no farther away."""
    listed_by = np.full(len(ids) + 1, -1)
    edges = returned = closed = 0
    for i in range(len(ids)):
        neighbours = ids[i][ids[i] >= 0]
        listed_by[neighbours] = i
        for j in neighbours:
            edges += 1
            for onward in ids[j]:
                returned += onward == i
                closed += listed_by[onward] == i
    return returned / max(edges, 1), (closed + returned) / max(edges * ids.shape[1], 1)


@kernel
def _cluster_count(ids: np.ndarray) -> float:
    """About how many groups a long walk cannot leave: the trace of a high power of the graph."""
    degrees = np.zeros(len(ids), np.float32)
    for i in range(len(ids)):
        for j in ids[i][ids[i] >= 0]:
            degrees[i] += 1
            degrees[j] += 1
    starts = np.flatnonzero(degrees)[:: -(-len(ids) // _PROBES)]
    walks = np.zeros((len(ids), len(starts)), np.float32)
    for column, start in enumerate(starts):
        walks[start, column] = 1
    for _ in range(_WALK_STEPS):
        moved = np.zeros_like(walks)
        for i in range(len(ids)):
            for j in ids[i]:
                if j < 0:
                    break
                weight = np.float32(1) / np.sqrt(degrees[i] * degrees[j])
                for column in range(len(starts)):
                    moved[i, column] += weight * walks[j, column]
                for column in range(len(starts)):
                    moved[j, column] += weight * walks[i, column]
        walks = moved
    return (walks * walks).sum() * np.count_nonzero(degrees) / max(len(starts), 1)


@dataclass(frozen=True)
class _View:
    """What is known of one measure."""

    distance: np.ndarray
    ids: np.ndarray
    probes: np.ndarray
    scale: float
    contrast: float

    @property
    def near(self) -> np.ndarray:
        return self.ids[:, : self.ids.shape[1] // 2].copy()

    def distances_to(self, ids: np.ndarray) -> np.ndarray:
        return np.where(ids < 0, np.nan, np.take_along_axis(self.distance, ids, axis=1))


def _probes(distance: np.ndarray) -> np.ndarray:
    """Each item's distances to a few others."""
    present = np.flatnonzero(~np.isnan(np.diagonal(distance)))
    columns = present[:: max(1, len(present) // _PROBES)]
    probes = np.ascontiguousarray(distance[:, columns], np.float32)
    probes[columns, np.arange(len(columns))] = np.nan
    return probes


def _view(distance: np.ndarray) -> _View | None:
    """None for a measure that tells no two items apart."""
    probes = _probes(distance)
    values = probes[np.isfinite(probes)].clip(0).astype(np.float64)
    if not values.size or values.min() == values.max():
        return None
    values = _ordinary(values)
    ids = _nearest(distance, min(_NEIGHBOURS, len(distance) // 5))
    return _View(distance, ids, probes, values.mean(), values.std() / values.mean())


def _distinct_items(distances: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Without repeated items, on which even noise would agree with a real measure."""
    apart = np.triu(np.ones(distances[0].shape, bool))
    shared = np.zeros_like(apart)
    for distance in distances:
        apart |= distance > 0
        shared |= distance == 0
    keep = np.flatnonzero((apart | ~shared).all(axis=1))
    whole = len(keep) == len(apart)
    return [
        np.ascontiguousarray(
            distance if whole else distance.take(keep, 0).take(keep, 1), np.float32
        )
        for distance in distances
    ]


def _is_copy(a: _View, b: _View) -> bool:
    listed = (a.ids >= 0) | (b.ids >= 0)
    shared = (a.ids[:, :, None] == b.ids[:, None, :]).any(axis=2)
    return bool(shared[listed].mean() > _COPY_OVERLAP)


def _ranks(views: list[_View], lists: list[np.ndarray]) -> np.ndarray:
    """At [a, b], the mean rank that measure b gives to the neighbours lists[a]."""
    ranks = np.array([[_mean_rank(b.distances_to(ids), b.probes) for b in views] for ids in lists])
    np.fill_diagonal(ranks, np.nan)
    return ranks


def reduce_bands_to_nearest(bands: DistanceBands, measures: int, seeds: int) -> np.ndarray:
    """One band that stands for all: its column a is each seed's nearest item under measure a."""
    found = np.full((measures, seeds, measures), np.nan, np.float32)
    for band in map(np.array, bands):
        for a, own in enumerate(band):
            distances = band[:, np.arange(seeds), np.where(own > 0, own, np.inf).argmin(axis=1)]
            nearer = (distances[a] > 0) & ~(distances[a] >= found[a, :, a])
            found[:, nearer, a] = distances[:, nearer]
    return found


def _ranks_in_collection(samples: Sequence[np.ndarray], bands: DistanceBands) -> np.ndarray:
    """At [a, b], the mean rank that measure b gives to the seeds' nearest items under a."""
    probes = [_probes(sample)[SEED_ITEMS].copy() for sample in samples]
    nearest = reduce_bands_to_nearest(bands, len(samples), len(probes[0]))
    found = np.ascontiguousarray(nearest.transpose(2, 0, 1))[..., None]
    return np.array(
        [[_mean_rank(*pair) for pair in zip(row, probes, strict=True)] for row in found]
    )


def _groups(agreeing: np.ndarray) -> np.ndarray:
    """Row a marks the measures that agree with a, directly or through others."""
    return np.linalg.matrix_power(agreeing, len(agreeing))


def _nearly_best(values: np.ndarray, tolerance: float = _TOLERANCE) -> np.ndarray:
    return values >= (1 - tolerance) * values.max()


def _best_group(views: list[_View], groups: np.ndarray) -> np.ndarray:
    """The largest group that agrees, then the least like noise, then the first given."""
    count = int(np.clip(len(views[0].ids) // 40, 5, _NEIGHBOURS))
    returned, closed = np.array([_closure(view.ids[:, :count].copy()) for view in views]).T
    # Noise of few dimensions has a ratio under 1, and noise of many a closure under 0.25.
    # The real measures that were tried reach 1.02 and 0.3.
    ratio = closed / np.maximum(returned, 1e-3) ** 2
    structure = np.minimum(ratio, 1.15) * np.minimum(closed / 0.3, 1)
    eligible = groups.sum(axis=1) == groups.sum(axis=1).max()
    eligible &= _nearly_best(structure * eligible)
    eligible &= _nearly_best(closed * eligible)
    return np.flatnonzero(groups[eligible.argmax()])


@kernel
def _mix(a: np.ndarray, b: np.ndarray, a_scale: float, b_scale: float, share: float) -> np.ndarray:
    """`share` of b and the rest of a, each over its scale; either alone where the other is NaN."""
    mixed = np.empty_like(a)
    a_unit, b_unit, part = np.float32(1 / a_scale), np.float32(1 / b_scale), np.float32(share)
    for i in range(len(a)):
        for j in range(len(a)):
            x, y = a[i, j] * a_unit, b[i, j] * b_unit
            mixed[i, j] = y if np.isnan(x) else x if np.isnan(y) else x + part * (y - x)
    return mixed


def _distrust(views: list[_View]) -> np.ndarray:
    """How far down the other measures put each one's neighbours; as if by chance if none can."""
    ranks = _ranks(views, [view.near for view in views])
    judges = (~np.isnan(ranks)).sum(axis=1)
    mean = np.nansum(ranks, axis=1) / np.maximum(judges, 1)
    return np.where(judges > 0, mean, 0.5) + _RANK_FLOOR


def _give_way(views: list[_View], distrust: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Shrink the others' weights as little as keeps a strong leader's clusters apart."""
    # Only a trusted measure may lead: a poor one of few dimensions also splits into many groups.
    trusted = np.flatnonzero(distrust <= 1.1 * distrust.min())
    alone = np.array([_cluster_count(views[index].near) for index in trusted])
    if alone.max() < _STRONG_CLUSTERS:
        return weights
    leader = trusted[_nearly_best(alone, _LEADER_TOLERANCE).argmax()]
    follows = np.arange(len(views)) != leader
    first, *others = np.flatnonzero(follows)
    rest, scale, weight = views[first].distance, views[first].scale, weights[first]
    for index in others:
        weight += weights[index]
        view = views[index]
        rest, scale = _mix(rest, view.distance, scale, view.scale, weights[index] / weight), 1.0
    lead, clusters = views[leader], []
    for retreat in _RETREATS:
        share = retreat * weight / (retreat * weight + weights[leader])
        joint = _mix(lead.distance, rest, lead.scale, scale, share)
        clusters.append(_cluster_count(_nearest(joint, lead.near.shape[1])))
    return weights * np.where(follows, _RETREATS[_nearly_best(np.array(clusters)).argmax()], 1)


def _weigh(views: list[_View]) -> np.ndarray:
    """Weights, of any sum, for measures that agree and are not copies of each other."""
    distrust = _distrust(views)
    # A measure whose distances vary widely would otherwise decide the sum alone.
    weights = 1 / (distrust * np.sqrt(np.maximum([view.contrast for view in views], 0.01)))
    enough = len(views) > 1 and len(views[0].ids) >= _FEWEST_TO_DROP
    return _give_way(views, distrust, weights) if enough else weights


def _without_copies(distances: list[np.ndarray]) -> tuple[list[_View], list[list[int]]]:
    """The distinct measures, and the numbers of the given ones that each stands for."""
    views: list[_View] = []
    owners: list[list[int]] = []
    for index, view in enumerate(map(_view, distances)):
        if view is None:
            continue
        same = next((n for n, other in enumerate(views) if _is_copy(view, other)), None)
        if same is None:
            views.append(view)
            owners.append([index])
        else:
            owners[same].append(index)
    return views, owners


def learn_measure_weights(samples: Sequence[np.ndarray], bands: DistanceBands = ()) -> np.ndarray:
    """Weights that sum to 1, from each measure's m × m distances on the same sample of items.

    An item's row and column are NaN under a measure that it lacks. Of two equally good measures
    that contradict each other, the first is kept: nothing can tell which one is right.

    A sample of many small classes holds no two items that are alike, so that even good measures
    seem to disagree. Only then is `bands` read: for each block of the whole collection, every
    measure's distances to it from the sample's SEEDS.
    """
    equal = np.full(len(samples), 1 / len(samples))
    distances = _distinct_items(samples)
    if len(distances[0]) < _FEWEST_TO_WEIGH:
        return equal
    views, owners = _without_copies(distances)
    if not views:
        return equal
    kept = np.arange(len(views))
    if len(distances[0]) >= _FEWEST_TO_DROP:
        ranks = _ranks(views, [view.ids[:, :1] for view in views])
        agreeing = ~(ranks + ranks.T > 2 * _AGREEING_RANK)  # with no items in common, too
        if not _groups(agreeing).all():
            firsts = [copies[0] for copies in owners]
            ranks = _ranks_in_collection(samples, bands)[np.ix_(firsts, firsts)]
            agreeing |= ranks + ranks.T < 2 * _AGREEING_RANK
        kept = _best_group(views, _groups(agreeing))
    weights = np.zeros(len(samples))
    for index, weight in zip(kept, _weigh([views[index] for index in kept]), strict=True):
        weights[owners[index]] = weight / len(owners[index])
    return weights / weights.sum()


@dataclass(frozen=True)
class _OfMatrices:
    matrices: Sequence[StoreArray]
    sample: np.ndarray

    def distances(self) -> tuple[list[np.ndarray], list[float]]:
        """The distances among the sample under each measure, and each embedding's spread."""
        some = split_batches(self.sample, 256)
        found = [
            np.vstack([each.take(rows)[:, self.sample] for rows in some]) for each in self.matrices
        ]
        return found, [1.0] * len(found)

    def bands(self, rows: range) -> DistanceBands:
        # The matrices are symmetric, and a block of rows is cheaper to read than one of columns.
        for span in split_range(rows, 256):
            yield [matrix.read(span)[:, self.sample[SEED_ITEMS]].T for matrix in self.matrices]


@dataclass(frozen=True)
class _OfFeatures:
    fused: FusedMetric
    aligned: AlignedFeatures
    sample: np.ndarray

    def distances(self) -> tuple[list[np.ndarray], list[float]]:
        fused, features = self.fused, self.aligned.take(self.sample)
        few = features[:: -(-len(features) // _ROWS_FOR_SPREAD)]
        embeddings = (fused.embed_measure(measure, few) for measure in fused.measures)
        return (
            [
                fused.measure_pairwise_distances(measure, features, features)
                for measure in fused.measures
            ],
            [
                typical_distance(EUCLIDEAN_METRIC.pairwise_distances(points, points))
                for points in embeddings
            ],
        )

    def bands(self, rows: range) -> DistanceBands:
        seeds = self.aligned.take(self.sample[SEED_ITEMS])
        for block in map(self.aligned.read, split_range(rows, len(seeds))):
            yield [
                self.fused.measure_pairwise_distances(measure, seeds, block)
                for measure in self.fused.measures
            ]


_Sampled = _OfMatrices | _OfFeatures


def _nearest_band(sampled: _Sampled, measures: int, rows: range) -> list[Any]:
    return reduce_bands_to_nearest(
        sampled.bands(rows), measures, len(sampled.sample[SEED_ITEMS])
    ).tolist()


def _constants(
    sampled: _Sampled, robust: bool, learn: bool, bands: DistanceBands
) -> dict[str, Any]:
    (distances, spreads), asked = sampled.distances(), []

    def noting() -> DistanceBands:
        asked.append(True)
        yield from bands

    return {
        "scales": [typical_distance(each, robust=robust) for each in distances],
        "largest": [float(np.nan_to_num(each).max()) for each in distances],
        "weights": learn_measure_weights(distances, noting()).tolist() if learn else [],
        "spreads": spreads,
        "needs_bands": bool(asked),
    }


def fit_measures(
    context: BuildContext,
    measures: Sequence[Measure],
    rows: AlignedFeatures | Sequence[StoreArray],
    learn: bool,
) -> tuple[tuple[Measure, ...], list[float]]:
    """The fitted measures, and the largest distance seen under each, over its scale.

    `rows` are the features, or a matrix for each measure. With `learn`, scales are robust and
    weights that are not given are learnt; otherwise both are as in the paper.
    """
    given, lone, count = context.settings.weights, len(measures) == 1, context.n_rows
    # The robust scale of a lone measure changes no ranking.
    size = _LONE_SAMPLE if learn and lone else TUNING.fusion_sample_size
    seed = context.settings.seed
    sampled: _Sampled
    if isinstance(rows, AlignedFeatures):
        costly = (fused := FusedMetric(tuple(measures))).is_expensive
        size = min(
            size, _COSTLY_SAMPLE if costly else size, MAX_FIT_SAMPLE_BYTES // (4 * rows.shape[1])
        )
        sampled = _OfFeatures(fused, rows, sample_rows(count, size, seed))
    else:
        costly, sampled = False, _OfMatrices(rows, sample_rows(count, size, seed))
    fit = partial(_constants, sampled, learn, learn and not (given or lone))
    (found,) = context.map("fit", fit, [()])
    if found["needs_bands"] and count > size and not costly:
        runs = split_range(count, max(-(-count // _BAND_TASKS), 2 * context.block_size))
        bands = context.map("fit", partial(_nearest_band, sampled, len(measures)), runs, "bands")
        nearest = reduce_bands_to_nearest(bands, len(measures), len(sampled.sample[SEED_ITEMS]))
        (found,) = context.map("fit", fit, [[nearest]], "again")
    weights = np.array(found["weights"] or [given.get(m.name, 1.0) for m in measures])
    fitted = tuple(
        replace(measure, scale=scale, spread=spread, weight=float(weight))
        for measure, scale, spread, weight in zip(
            measures, found["scales"], found["spreads"], weights / weights.sum(), strict=True
        )
    )
    return fitted, np.divide(found["largest"], found["scales"]).tolist()
