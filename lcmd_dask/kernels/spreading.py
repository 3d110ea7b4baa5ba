"""Labels as beliefs: for each item its few likeliest classes, and the mass that each has."""

import numpy as np

from lcmd_dask.kernels.jit import kernel

MAX_BELIEF_CLASSES = 8


@kernel
def propagate_beliefs(
    slots: np.ndarray, weights: np.ndarray, classes: np.ndarray, masses: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each list, the weighted sum of its entries' beliefs, cut to the heaviest, best first."""
    kept = classes.shape[1]
    best, heaviest = (
        np.zeros((len(slots), kept), np.int32),
        np.zeros((len(slots), kept), np.float32),
    )
    sums, met = np.zeros(count), np.empty(slots.shape[1] * kept, np.int32)
    for i in range(len(slots)):
        seen = 0
        for entry in range(slots.shape[1]):
            for j in range(kept):
                mass = np.float64(weights[i, entry]) * masses[slots[i, entry], j]
                if not mass > 0:
                    break
                label = classes[slots[i, entry], j]
                if sums[label] == 0:
                    met[seen], seen = label, seen + 1
                sums[label] += mass
        for label in met[:seen]:
            at = kept
            while at and heaviest[i, at - 1] < sums[label]:
                if at < kept:
                    best[i, at], heaviest[i, at] = best[i, at - 1], heaviest[i, at - 1]
                at -= 1
            if at < kept:
                best[i, at], heaviest[i, at] = label, sums[label]
            sums[label] = 0
    return best, heaviest
