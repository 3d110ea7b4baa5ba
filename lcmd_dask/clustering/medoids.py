"""Exact k-medoids in one dimension, on a histogram.

Hash row blocks, sum their bucket histograms, and solve each column's medoids.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from lcmd_dask.clustering.lsh import HashBuckets, RandomProjector, cache_sized_batches
from lcmd_dask.clustering.points import MultiViewVectors
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.runtime.executor import Runner

_COLUMN_TASKS = 4


@kernel
def _run_costs(places: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the run of buckets first…last: its cost and its weighted median, at [last, first]."""
    n = len(places)
    mass, moment = np.zeros(n + 1, np.int64), np.zeros(n + 1, np.int64)
    for i in range(n):
        mass[i + 1] = mass[i] + weights[i]
        moment[i + 1] = moment[i] + weights[i] * places[i]
    costs, medians = np.zeros((n, n), np.int64), np.zeros((n, n), np.int64)
    for first in range(n):
        m = first
        for last in range(first, n):
            while 2 * mass[m + 1] < mass[first] + mass[last + 1]:
                m += 1
            below = places[m] * (mass[m] - mass[first]) - (moment[m] - moment[first])
            above = moment[last + 1] - moment[m] - places[m] * (mass[last + 1] - mass[m])
            costs[last, first], medians[last, first] = below + above, places[m]
    return costs, medians


@kernel
def column_medoids(histograms: np.ndarray, groups: int) -> np.ndarray:
    """For each histogram, the buckets with the least summed distance from its items, ascending.

    An optimal group is a run of buckets, so dynamic programming finds the optimum that PAM
    searches for. With too few occupied buckets, the rest of the medoids follow the last one.
    """
    medoids = np.empty((len(histograms), groups), np.int32)
    for column in range(len(histograms)):
        places = np.flatnonzero(histograms[column])
        costs, medians = _run_costs(places, histograms[column][places])
        n, used = len(places), min(groups, len(places))
        best, starts = np.zeros((used, n), np.int64), np.zeros((used, n), np.int64)
        for last in range(n):
            best[0, last] = costs[last, 0]
        for group in range(1, used):
            for last in range(group, n):
                for first in range(group, last + 1):
                    cost = best[group - 1, first - 1] + costs[last, first]
                    if first == group or cost < best[group, last]:
                        best[group, last], starts[group, last] = cost, first
        last = n - 1
        for group in range(used - 1, -1, -1):
            medoids[column, group] = medians[last, starts[group, last]]
            last = starts[group, last] - 1
        for group in range(used, groups):
            medoids[column, group] = medoids[column, group - 1] + 1
    return medoids


@kernel
def _places(projected: np.ndarray, knots: np.ndarray) -> np.ndarray:
    places = np.empty(projected.shape, np.float32)
    zero, half, one = np.float32(0), np.float32(0.5), np.float32(1)
    slopes = one / (knots[1:] - knots[:-1])
    first, last = knots[0], knots[-1]
    mean_slope = np.float32(len(slopes)) / (last - first)
    for i in range(len(projected)):
        row, place = projected[i], places[i]
        for j in range(len(row)):
            beyond = (min(row[j] - first[j], zero) + max(row[j] - last[j], zero)) * mean_slope[j]
            place[j] = half * beyond / (one + abs(beyond))
        for group in range(len(slopes)):
            knot, slope = knots[group], slopes[group]
            for j in range(len(row)):
                place[j] += min(max((row[j] - knot[j]) * slope[j], zero), one)
    return places


@dataclass(frozen=True)
class PartitionEnsemble:
    """One partition for each projection: an item belongs to the medoid nearest to its bucket."""

    buckets: HashBuckets
    medoids: np.ndarray

    @classmethod
    def fit(cls, buckets: HashBuckets, projected: np.ndarray, groups: int) -> "PartitionEnsemble":
        histograms = buckets.histograms(cache_sized_batches(projected)).astype(np.int64)
        return cls(buckets, column_medoids(histograms, groups))

    def assign_groups(self, projected: np.ndarray) -> np.ndarray:
        """Each item's group in each partition."""
        gaps = np.abs(np.arange(self.buckets.count)[:, None] - self.medoids[:, None, :])
        return gaps.argmin(axis=2)[np.arange(len(self.medoids)), self.buckets.quantise(projected)]

    def soft_groups(self, projected: np.ndarray) -> np.ndarray:
        """Soft group numbers: g at medoid g, linear between medoids, and bounded beyond them.

        Unlike `groups`, these keep distinct points distinct however few dimensions they have.
        """
        knots = self.buckets.origins + (self.medoids.T + 0.5) * self.buckets.widths
        return _places(projected, np.ascontiguousarray(knots, np.float32))

    def embed(self, projected: Iterator[np.ndarray], axes: np.ndarray) -> np.ndarray:
        return np.concatenate([self.soft_groups(piece) @ axes for piece in projected])


def _histograms(
    projector: RandomProjector, buckets: HashBuckets, share: float, values: np.ndarray
) -> np.ndarray:
    if share < 1:
        values = values[np.random.default_rng(0).permutation(len(values)) < share * len(values)]
        values.flags.writeable = False
    return buckets.histograms(map(projector.project, cache_sized_batches(values)))


def _medoids(groups: int, histograms: np.ndarray) -> np.ndarray:
    """A kernel that is itself sent to a worker would be compiled there anew, past its cache."""
    return column_medoids(histograms, groups)


def fit_ensemble(
    runner: Runner,
    vectors: MultiViewVectors,
    projector: RandomProjector,
    buckets: HashBuckets,
    groups: int,
    share: float = 1,
) -> PartitionEnsemble:
    """Steps 2 and 3: hash the vectors, and split each projection column into `groups`.

    Tasks over rows return histograms of shape (columns, buckets), counting a `share` of their
    rows. Tasks over columns then give the medoids, of shape (columns, groups).
    """
    parts = vectors.map(runner, "hash", partial(_histograms, projector, buckets, share))
    histograms = sum(parts, np.zeros(parts[0].shape, np.int64))
    columns = np.array_split(histograms, min(_COLUMN_TASKS, len(histograms)))
    medoids = runner.map("medoids", partial(_medoids, groups), columns)
    return PartitionEnsemble(buckets, np.concatenate(medoids))
