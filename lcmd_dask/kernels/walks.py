"""The formulas of the `auto` preset: edges from neighbour lists, and walks as unit vectors."""

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.lanes import array_sum
from lcmd_dask.kernels.selection import top_k_per_column
from lcmd_dask.kernels.spmm import CsrMatrix, sum_walk_steps, transpose_csr

ENTRIES_PER_WALK = 128
_SCALE_NEIGHBOURS = 20
_SMALLEST_RATIO = np.float32(1e-3)
# A near copy would trap the walk, so below this ratio it weighs as an ordinary neighbour.
_COPY_RATIO = 1 / 3
# Keeps an outlier's edges above zero in float32.
_LARGEST_EXPONENT = 60
# Hubs and outliers make the edges that are not returned.
_ONE_WAY_SHARE = np.float32(0.3)
_NEGLIGIBLE_EDGE = 1e-7
_DEGREE_FLOOR = np.float32(0.03)
_FARTHEST_RANK = 100
_REVERSE_STRETCH = 0.25


def stretch_by_reverse_rank(distances: np.ndarray, mutual_ranks: np.ndarray) -> np.ndarray:
    """Stretch the distances to hubs, whose own lists put the query far down."""
    return distances * (1 + _REVERSE_STRETCH * np.minimum(mutual_ranks / _FARTHEST_RANK, 1))


@kernel
def local_scales(distances: np.ndarray) -> np.ndarray:
    """The usual distance from each item to its neighbours."""
    scales, count = np.empty(len(distances), np.float32), min(distances.shape[1], _SCALE_NEIGHBOURS)
    for i in range(len(distances)):
        total = 0.0
        for j in range(count):
            total += distances[i, j]
        scales[i] = total / count
    return scales


@kernel
def distance_ratios(
    distances: np.ndarray, own_scales: np.ndarray, their_scales: np.ndarray
) -> np.ndarray:
    """Each distance over the mean of the scales at its two ends; 0 for a copy.

    The distances are cut to the shape of `their_scales`.
    """
    ratios = np.empty(their_scales.shape, np.float32)
    for i in range(len(ratios)):
        for j in range(their_scales.shape[1]):
            usual, distance = (own_scales[i] + their_scales[i, j]) / np.float32(2), distances[i, j]
            ratios[i, j] = distance / max(usual, distance * _SMALLEST_RATIO, np.float32(1e-35))
    return ratios


@kernel
def edge_weights_kernel(
    ratios: np.ndarray, sizes: np.ndarray, returned: np.ndarray, constants: tuple[float, ...]
) -> tuple[np.ndarray, np.ndarray]:
    alpha, leak, copy_ratio, one_way = constants
    shares, degrees = np.zeros(returned.shape, np.float32), np.empty(len(ratios), np.float32)
    weights, even = np.empty(returned.shape[1]), np.empty(returned.shape[1])
    for i in range(len(ratios)):
        size, degree, spread = min(sizes[i], len(weights)), 0.0, 0.0
        for j in range(size):
            width = (1 if ratios[i, j] < copy_ratio else ratios[i, j]) / alpha
            even[j] = 1 if returned[i, j] else one_way
            weights[j] = even[j] * np.exp(-min(width * width * width, _LARGEST_EXPONENT))
            degree, spread = degree + weights[j], spread + even[j]
        for j in range(size):
            share = weights[j] / degree * (1 - leak) + even[j] * (leak / spread)
            shares[i, j] = share * (share >= _NEGLIGIBLE_EDGE)
        degrees[i] = degree
    return shares, degrees


def edge_weight_constants(alpha: float, leak: float) -> tuple[float, ...]:
    return float(alpha), float(leak), float(_COPY_RATIO), float(_ONE_WAY_SHARE)


def compute_edge_weights(
    ratios: np.ndarray, sizes: np.ndarray, returned: np.ndarray, alpha: float, leak: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The weights of each row's first `sizes` edges, scaled to sum to 1, and their sum before.

    The ratios are cut to the shape of `returned`.
    """
    constants = edge_weight_constants(alpha, leak)
    return edge_weights_kernel(ratios, sizes.astype(np.int32, copy=False), returned, constants)


@kernel
def _most_visited(
    visits: np.ndarray, factors: np.ndarray, queries: int, entries: int
) -> tuple[np.ndarray, np.ndarray]:
    for i in range(len(visits)):
        row, factor = visits[i], factors[i]
        for lane in range(len(row)):
            row[lane] = max(row[lane], np.float32(0)) * factor
    return top_k_per_column(visits, queries, entries)


def compute_walk_vectors(
    graph: CsrMatrix, starts: np.ndarray, degrees: np.ndarray, steps: int, entries: int
) -> tuple[np.ndarray, np.ndarray]:
    """The walk from each start as `entries` places and weights: a vector of unit length."""
    visits = sum_walk_steps(transpose_csr(graph), starts, steps)
    # Well-connected items collect visits from everywhere, which says little about the start.
    factors = 1 / np.sqrt(degrees + _DEGREE_FLOOR)
    places, masses = _most_visited(visits, factors, len(starts), entries)
    return places, sqrt_normalise(masses)


@kernel
def sqrt_normalise(masses: np.ndarray) -> np.ndarray:
    roots = np.empty(masses.shape, np.float32)
    for i in range(len(masses)):
        total = max(array_sum(masses[i]), np.float32(1e-35))
        for j in range(masses.shape[1]):
            roots[i, j] = np.sqrt(masses[i, j] / total)
    return roots


@kernel
def closeness_boosts(ratios: np.ndarray) -> np.ndarray:
    """Walks cannot tell apart the very nearest items, so unusually close ones are raised."""
    return np.float32(1) / np.minimum(np.maximum(ratios, _SMALLEST_RATIO), np.float32(1))


@kernel
def apply_boosts(panel: np.ndarray, places: np.ndarray, boosts: np.ndarray) -> None:
    """Multiply column i by boosts[i], at places[i]."""
    for lane in range(len(boosts)):
        for j in range(boosts.shape[1]):
            panel[places[lane, j], lane] *= boosts[lane, j]
