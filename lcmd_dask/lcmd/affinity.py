"""Gaussian affinities, and the transition matrices made of them.

The formulas of the `auto` preset: edges from neighbour lists, and walks as unit vectors.

The graph that the `auto` preset walks on, from a block's lists and those one hop away.
"""

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.lcmd.parameters import WalkParams
from lcmd_dask.lcmd.reverse_distance import find_reverse_ranks
from lcmd_dask.lcmd.san import NeighbourhoodSizes
from lcmd_dask.runtime.blocks import gather_values, iter_halo_batches
from lcmd_dask.store import ListTable, TableLike

# Stands in for a zero width: copies then have affinity 1, and all else next to none.
_NARROWEST = 1e-30
_SCALE_NEIGHBOURS = 20
_SMALLEST_RATIO = np.float32(1e-3)
# A near copy would trap the walk, so below this ratio it weighs as an ordinary neighbour.
_COPY_RATIO = 1 / 3
# Keeps an outlier's edges above zero in float32.
_LARGEST_EXPONENT = 60
# Hubs and outliers make the edges that are not returned.
_ONE_WAY_SHARE = np.float32(0.3)
_NEGLIGIBLE_EDGE = 1e-7


def log_affinity(
    distances: np.ndarray, own_radii: np.ndarray, their_radii: np.ndarray, alpha: float
) -> np.ndarray:
    """−d²/σ², with σ = α · the mean of the two radii. In float64, which cannot overflow here."""
    exponents = np.add(own_radii[:, None], their_radii, dtype=np.float64)
    exponents *= alpha / 2
    np.maximum(exponents, _NARROWEST, out=exponents)
    np.divide(distances, exponents, out=exponents)
    np.square(exponents, out=exponents)
    return np.negative(exponents, out=exponents)


def softmax_rows(logarithms: np.ndarray) -> np.ndarray:
    """exp of each row, scaled to sum to 1. An outlier's row does not underflow to nothing."""
    weights = np.exp(logarithms - logarithms.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights.astype(np.float32)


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


def read_distance_ratios(
    lists: ListTable, scales: TableLike, rows: range, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """The first `width` neighbours of each row, and the ratios of their distances."""
    listed, distances = lists.read(rows)
    listed = listed[:, :width]
    return listed, distance_ratios(distances, scales.read(rows), gather_values(scales, listed))


def compute_graph_block(
    lists: ListTable,
    scales: TableLike,
    sizes: NeighbourhoodSizes,
    params: WalkParams,
    halo_bytes: int,
    rows: range,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For the paper's step 2: edges and weights, of shape (rows, most_edges), and degrees."""
    listed, ratios = read_distance_ratios(lists, scales, rows, params.max_edges)
    returned = np.empty(listed.shape, bool)
    for part, halo, slots in iter_halo_batches(listed, halo_bytes // lists.row_bytes):
        theirs = np.ascontiguousarray(lists.rows.take(halo)[:, : params.max_edges])
        places = find_reverse_ranks(np.asarray(rows[part]), slots, theirs)
        returned[part] = places < sizes.take(halo)[slots]
    return listed, *compute_edge_weights(
        ratios, sizes.take(np.asarray(rows)), returned, params.alpha, params.leak
    )
