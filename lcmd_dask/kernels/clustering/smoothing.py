"""Average points over their neighbour graph, which draws each class together."""

from dataclasses import dataclass

import numpy as np

from lcmd_dask.kernels.affinity import find_reverse_ranks
from lcmd_dask.kernels.lists import weighted_sums
from lcmd_dask.kernels.walks import compute_edge_weights, distance_ratios, local_scales
from lcmd_dask.kernels.whitening import l2_normalise

# As a store's walks have it.
_LEAK = 0.02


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
