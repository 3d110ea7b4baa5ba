"""Put points in an order that keeps neighbours together."""

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.kmeans import lloyd_kmeans

_POWER_STEPS = 4
_LLOYD_ROUNDS = 8


def bisection_order(points: np.ndarray, leaf: int = 1) -> np.ndarray:
    """Halve the points along their principal axis, again and again, at multiples of `leaf`."""
    order = np.arange(len(points))
    pending = [order]
    while pending:
        part = pending.pop()
        if len(part) <= max(leaf, 2):
            continue
        centred = points[part] - points[part].mean(axis=0)
        # Pointing from the first to the last keeps the direction of the enclosing split.
        axis = centred[-1] - centred[0]
        for _ in range(_POWER_STEPS):
            axis = _unit(_unit(centred @ _unit(axis)) @ centred)
        part[:] = part[np.argsort(centred @ axis, kind="stable")]
        half = -(-len(part) // (2 * leaf)) * leaf
        pending += [part[:half], part[half:]]
    return order


@kernel
def average_neighbours(points: np.ndarray, first: int, edges: np.ndarray) -> np.ndarray:
    """For each point from the `first`, the mean of it and those that its edges lead to."""
    means = points[first : first + len(edges)].copy()
    for i in range(len(edges)):
        mean = means[i]
        for e in range(edges.shape[1]):
            other = points[np.uint32(edges[i, e])]
            for j in range(len(mean)):
                mean[j] += other[j]
        for j in range(len(mean)):
            mean[j] /= edges.shape[1] + 1
    return means


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(np.abs(vector).max(), np.float32(1e-30))


def fit_ordered_centroids(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """K-means centres, in an order that keeps near ones together."""
    starts = points[rng.choice(len(points), count, replace=False)]
    centres, _ = lloyd_kmeans(points, starts, _LLOYD_ROUNDS)
    return centres[bisection_order(centres)]


def locality_sort_keys(points: np.ndarray, groups: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """A sort key: the group, plus a fraction that grows from the previous centre to the next.

    A run of sorted points is then compact even where it begins or ends inside a group.
    """
    ahead = np.vstack([centres[1:], centres[-1:]]) - np.vstack([centres[:1], centres[:-1]])
    along = np.einsum("ij,ij->i", points - centres[groups], ahead[groups]).astype(np.float64)
    return groups + 0.5 + np.arctan(along) / 4
