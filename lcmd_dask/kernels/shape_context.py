"""Log-polar histograms of where the other points of a contour lie (Belongie et al. 2002)."""

import numpy as np

from lcmd_dask.kernels.jit import kernel


@kernel
def log_polar_histograms(
    rings: np.ndarray, turns: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """For each point i, a rings × sectors histogram of (rings[i, j], turns[i, j]) over j ≠ i.

    Ring r spans r…r + 1, the last without end; a whole turn is 1. A point is shared between
    the nearest bins, so that a small move makes a small change.
    """
    n, (ring_count, sectors) = len(rings), shape
    counts = np.zeros((n, ring_count + 1, sectors))
    for i in range(n):
        for j in range(n):
            if i == j:
                continue
            radial = min(max(rings[i, j] - 0.5, 0.0), ring_count - 1.0)
            angular = (turns[i, j] + 2.0) * sectors - 0.5
            ring, sector = int(radial), int(angular)
            outer, later = radial - ring, angular - sector
            sector, following = sector % sectors, (sector + 1) % sectors
            counts[i, ring, sector] += (1 - outer) * (1 - later)
            counts[i, ring, following] += (1 - outer) * later
            counts[i, ring + 1, sector] += outer * (1 - later)
            counts[i, ring + 1, following] += outer * later
    return counts[:, :ring_count]
