"""Average points over their neighbour graph, which draws each class together."""

from dataclasses import dataclass

import numpy as np

from lcmd_dask.kernels.affinity import places_in_their_lists
from lcmd_dask.kernels.lists import weighted_sums
from lcmd_dask.kernels.walks import distance_ratios, edges, local_scales
from lcmd_dask.kernels.whitening import unit_rows

# As a store's walks have it.
_LEAK = 0.02


def directions(points: np.ndarray) -> np.ndarray:
    """Unit vectors from the points' mean."""
    return unit_rows(points - points.mean(axis=0))


@dataclass(frozen=True)
class Transitions:
    """A random walk's step: from point i to targets[i], with the chances shares[i]."""

    targets: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(cls, targets: np.ndarray, distances: np.ndarray, alpha: float) -> "Transitions":
        """Along each point's list, under a kernel of the width `alpha`."""
        scales, width = local_scales(distances), targets.shape[1]
        ratios = distance_ratios(distances, scales, scales[targets])
        returned = places_in_their_lists(np.arange(len(targets)), targets, targets) < width
        return cls(targets, edges(ratios, np.full(len(targets), width), returned, alpha, _LEAK)[0])

    def diffused(self, points: np.ndarray, steps: int) -> np.ndarray:
        """The mean of what each walk visits, its start included."""
        total = points.copy()
        for _ in range(steps):
            total += (points := weighted_sums(self.targets, self.shares, points))
        return total / (steps + 1)

    def smoothed(self, points: np.ndarray, steps: int) -> np.ndarray:
        """The mean of where a lazy walk ends."""
        targets = np.column_stack([np.arange(len(points), dtype=np.int32), self.targets])
        shares = np.column_stack([np.ones(len(points), np.float32), self.shares]) / 2
        for _ in range(steps):
            points = weighted_sums(targets, shares, points)
        return points
