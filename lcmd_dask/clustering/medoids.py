"""Partition items by k-medoids: step 3 of ensemble locality-sensitive clustering (elsc.py).

Step 2 (lsh.py) projects the items onto random *directions*, and counts them in buckets along each.
Dynamic programming on such a histogram finds the optimal medoids, which the paper's PAM algorithm
only approximates. The items nearest to one medoid form a *group*, and the partitions of all
directions form the *ensemble* that step 4 merges into clusters.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from lcmd_dask.clustering.lsh import HashBuckets, RandomProjector, cache_sized_batches
from lcmd_dask.clustering.points import MultiViewVectors
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.runtime.executor import Runner

# The directions are divided among this many tasks, which find their medoids.
_MEDOID_TASKS = 4


@dataclass(frozen=True)
class PartitionEnsemble:
    """One partition per direction, in which an item belongs to the medoid nearest to its bucket.

    `medoids` holds ascending bucket numbers, and has shape (directions, groups). The field names
    are keys in saved models.
    """

    buckets: HashBuckets
    medoids: np.ndarray

    @classmethod
    def fit(cls, buckets: HashBuckets, projected: np.ndarray, n_groups: int) -> "PartitionEnsemble":
        """Find `n_groups` medoids per direction for projected rows that are in memory."""
        histograms = buckets.histograms(cache_sized_batches(projected)).astype(np.int64)
        return cls(buckets, column_medoids(histograms, n_groups))

    def assign_groups(self, projected: np.ndarray) -> np.ndarray:
        """Return each item's group in each partition, in an array of shape (n, directions)."""
        gaps = np.abs(np.arange(self.buckets.count)[:, None] - self.medoids[:, None, :])
        group_of_bucket = gaps.argmin(axis=2)
        return group_of_bucket[np.arange(len(self.medoids)), self.buckets.quantise(projected)]

    def soft_groups(self, projected: np.ndarray) -> np.ndarray:
        """Return soft group numbers, which are g at medoid g and are interpolated between medoids.

        Unlike whole group numbers, these keep distinct points distinct, even in few dimensions.
        """
        knots = self.buckets.origins + (self.medoids.T + 0.5) * self.buckets.widths
        return _interpolate_groups(projected, np.ascontiguousarray(knots, np.float32))

    def embed(self, batches: Iterator[np.ndarray], axes: np.ndarray) -> np.ndarray:
        """Return the soft group numbers of batches of projected rows, multiplied by `axes`."""
        return np.concatenate([self.soft_groups(projected) @ axes for projected in batches])


def fit_ensemble(
    runner: Runner,
    vectors: MultiViewVectors,
    projector: RandomProjector,
    buckets: HashBuckets,
    n_groups: int,
    share: float = 1,
) -> PartitionEnsemble:
    """Hash the vectors block by block, and find `n_groups` medoids per direction.

    Each block's task counts a random `share` of its rows into histograms. A second stage of tasks,
    over the directions, finds the medoids of the summed histograms.
    """
    parts = vectors.map(runner, "hash", partial(_count_block, projector, buckets, share))
    histograms = sum(parts, np.zeros(parts[0].shape, np.int64))
    tasks = np.array_split(histograms, min(_MEDOID_TASKS, len(histograms)))
    medoids = runner.map("medoids", partial(_find_medoids, n_groups), tasks)
    return PartitionEnsemble(buckets, np.concatenate(medoids))


def _count_block(
    projector: RandomProjector, buckets: HashBuckets, share: float, values: np.ndarray
) -> np.ndarray:
    if share < 1:
        values = values[np.random.default_rng(0).permutation(len(values)) < share * len(values)]
        # Keep the block read-only, so that the kernels are not compiled for a second array type.
        values.flags.writeable = False
    return buckets.histograms(projector.project_batches(values))


def _find_medoids(n_groups: int, histograms: np.ndarray) -> np.ndarray:
    """Wrap the kernel, because a pickled kernel loses its disk cache and is compiled again."""
    return column_medoids(histograms, n_groups)


@kernel
def column_medoids(histograms: np.ndarray, n_groups: int) -> np.ndarray:
    """Find the buckets that minimise the summed distance from each item to the nearest of them.

    `histograms` has shape (directions, buckets). The result has shape (directions, n_groups), and
    each row ascends. If too few buckets are occupied, spare medoids take the next bucket numbers.

    An optimal group is a run of buckets. So the least cost of splitting buckets 0…last into groups
    0…g is best[g, last] = min over first of best[g − 1, first − 1] + cost(first…last).
    """
    medoids = np.empty((len(histograms), n_groups), np.int32)
    for direction in range(len(histograms)):
        occupied = np.flatnonzero(histograms[direction])
        costs, medians = _run_costs(occupied, histograms[direction][occupied])
        n = len(occupied)
        n_used = min(n_groups, n)
        best = np.zeros((n_used, n), np.int64)
        starts = np.zeros((n_used, n), np.int64)
        for last in range(n):
            best[0, last] = costs[last, 0]
        for group in range(1, n_used):
            for last in range(group, n):
                for first in range(group, last + 1):
                    cost = best[group - 1, first - 1] + costs[last, first]
                    if first == group or cost < best[group, last]:
                        best[group, last] = cost
                        starts[group, last] = first
        last = n - 1
        for group in range(n_used - 1, -1, -1):
            medoids[direction, group] = medians[last, starts[group, last]]
            last = starts[group, last] - 1
        for group in range(n_used, n_groups):
            medoids[direction, group] = medoids[direction, group - 1] + 1
    return medoids


@kernel
def _run_costs(positions: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the cost Σ weight · |position − median| and the weighted median of every run.

    The inputs have shape (n,). The results have shape (n, n), with run first…last at [last, first].
    """
    n = len(positions)
    mass = np.zeros(n + 1, np.int64)
    moment = np.zeros(n + 1, np.int64)
    for i in range(n):
        mass[i + 1] = mass[i] + weights[i]
        moment[i + 1] = moment[i] + weights[i] * positions[i]
    costs = np.zeros((n, n), np.int64)
    medians = np.zeros((n, n), np.int64)
    for first in range(n):
        m = first  # The index of the median, which only moves up as the run grows.
        for last in range(first, n):
            while 2 * mass[m + 1] < mass[first] + mass[last + 1]:
                m += 1
            below = positions[m] * (mass[m] - mass[first]) - (moment[m] - moment[first])
            above = moment[last + 1] - moment[m] - positions[m] * (mass[last + 1] - mass[m])
            costs[last, first] = below + above
            medians[last, first] = positions[m]
    return costs, medians


@kernel
def _interpolate_groups(projected: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Map each value to g at knots[g], and linearly in between.

    `projected` and the result have shape (n, directions), and `knots` (groups, directions). Beyond
    an end knot, the result is that knot's number plus t / (2 (1 + |t|)), where t is the signed
    distance from the knot in units of the mean gap between knots.
    """
    result = np.empty(projected.shape, np.float32)
    zero = np.float32(0)
    half = np.float32(0.5)
    one = np.float32(1)
    slopes = one / (knots[1:] - knots[:-1])
    first = knots[0]
    last = knots[-1]
    mean_slope = np.float32(len(slopes)) / (last - first)
    for i in range(len(projected)):
        row = projected[i]
        soft = result[i]
        for j in range(len(row)):
            beyond = (min(row[j] - first[j], zero) + max(row[j] - last[j], zero)) * mean_slope[j]
            soft[j] = half * beyond / (one + abs(beyond))
        for group in range(len(slopes)):
            knot = knots[group]
            slope = slopes[group]
            for j in range(len(row)):
                soft[j] += min(max((row[j] - knot[j]) * slope[j], zero), one)
    return result
