"""Turn distances into affinities: step 2 of LCMD (Luo et al., 2012), for both presets.

An affinity is a weight that falls with the distance between two items. It falls faster where the
data are dense, as measured by each item's mean distance to its nearest neighbours.

- `paper` calls that mean the item's radius, and uses a Gaussian. mixing.py adds the affinities of
  the measures and normalises the rows.
- `auto` calls that mean the item's scale. A *distance ratio* is a distance divided by the mean of
  the two items' scales. There is only one joint distance, so this module gives the finished graph:
  the edges of each item, with weights that sum to 1.
"""

from typing import NamedTuple

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.lcmd.parameters import WalkParams
from lcmd_dask.lcmd.reverse_distance import find_reverse_positions
from lcmd_dask.lcmd.san import NeighbourhoodSizes
from lcmd_dask.runtime.blocks import BuildContext, gather_values, iter_halo_batches
from lcmd_dask.store import ListTable, StoreArray, TableLike

# Replaces a Gaussian width of zero. Exact copies then have affinity 1, and other items almost 0.
_MIN_WIDTH = 1e-30
# A scale from fewer neighbours is noisy, and one from more reaches past small classes.
_SCALE_NEIGHBOURS = 20
# An edge to a near copy would take nearly all of its row's weight and trap the diffusion, so a
# distance ratio below this counts as 1.
_COPY_RATIO = 1 / 3
# The factor on the weight of an edge from i to j if j has no edge to i. It weakens the edges to
# hubs, which are seldom mutual. A factor of 0 would strand outliers.
_ONE_WAY_SHARE = np.float32(0.3)
# The exponent is capped at this, so that an outlier's edge weights stay above zero in float32.
_MAX_EXPONENT = 60
# Normalised weights below this are set to zero.
_NEGLIGIBLE_WEIGHT = 1e-7
# Among exact copies both scales are zero, so a scale is raised to this fraction of the distance.
_MIN_SCALE_PER_DISTANCE = np.float32(1e-3)


# The `paper` preset


def compute_radii(context: BuildContext, name: str, lists: ListTable, count: int) -> StoreArray:
    """Compute each item's radius: its mean distance to its `count` nearest (k̄ in the paper)."""
    radii = context.create_array(f"{name}_radii", None, "float32")
    context.map_blocks("graph", _write_radii, lists, count, radii, part=name)
    return radii


def _write_radii(lists: ListTable, count: int, out: StoreArray, rows: range) -> None:
    out.write(rows.start, lists.values.read(rows)[:, :count].mean(axis=1, dtype=np.float64))


def log_affinity(
    distances: np.ndarray, radii: np.ndarray, neighbour_radii: np.ndarray, alpha: float
) -> np.ndarray:
    """Return log wᵢⱼ = −dᵢⱼ²/σᵢⱼ², where σᵢⱼ is α times the mean of the two items' radii.

    `distances` has shape (n, k), `radii` (n,), and `neighbour_radii` (n, k) or (k,). The result is
    float64, in which it cannot overflow.
    """
    exponents = np.add(radii[:, None], neighbour_radii, dtype=np.float64)
    exponents *= alpha / 2
    np.maximum(exponents, _MIN_WIDTH, out=exponents)
    np.divide(distances, exponents, out=exponents)
    np.square(exponents, out=exponents)
    return np.negative(exponents, out=exponents)


def softmax_rows(log_weights: np.ndarray) -> np.ndarray:
    """Exponentiate each row and scale it to sum to 1. An outlier's row does not underflow."""
    weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights.astype(np.float32)


# The `auto` preset


@kernel
def local_scales(distances: np.ndarray) -> np.ndarray:
    """Return each item's scale: the mean of the first 20 columns of `distances`, shape (n, k)."""
    scales = np.empty(len(distances), np.float32)
    count = min(distances.shape[1], _SCALE_NEIGHBOURS)
    for i in range(len(distances)):
        total = 0.0
        for j in range(count):
            total += distances[i, j]
        scales[i] = total / count
    return scales


@kernel
def distance_ratios(
    distances: np.ndarray, scales: np.ndarray, neighbour_scales: np.ndarray
) -> np.ndarray:
    """Return rᵢⱼ = dᵢⱼ / ((sᵢ + sⱼ) / 2), each distance over the mean scale at its two ends.

    `scales` has shape (n,). `neighbour_scales` and the result have shape (n, k), and any further
    columns of `distances` are ignored. A copy has ratio 0.
    """
    ratios = np.empty(neighbour_scales.shape, np.float32)
    for i in range(len(ratios)):
        for j in range(neighbour_scales.shape[1]):
            scale = (scales[i] + neighbour_scales[i, j]) / np.float32(2)
            distance = distances[i, j]
            floor = distance * _MIN_SCALE_PER_DISTANCE
            ratios[i, j] = distance / max(scale, floor, np.float32(1e-35))
    return ratios


def read_distance_ratios(
    lists: ListTable, scales: TableLike, rows: range, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Read the first `width` neighbours of each row, and return them with their distance ratios."""
    neighbours, distances = lists.read(rows)
    neighbours = neighbours[:, :width]
    ratios = distance_ratios(distances, scales.read(rows), gather_values(scales, neighbours))
    return neighbours, ratios


class EdgeParams(NamedTuple):
    """The constants of `edge_weights_kernel`, passed in so that benchmarks can vary them."""

    alpha: float
    leak: float
    copy_ratio: float
    one_way_share: float


def edge_params(alpha: float, leak: float) -> EdgeParams:
    """Return the constants as Python floats, so that the kernel is compiled only once."""
    return EdgeParams(float(alpha), float(leak), float(_COPY_RATIO), float(_ONE_WAY_SHARE))


@kernel
def edge_weights_kernel(
    ratios: np.ndarray, sizes: np.ndarray, is_mutual: np.ndarray, params: EdgeParams
) -> tuple[np.ndarray, np.ndarray]:
    """Do the work of `compute_edge_weights`, in a form that other kernels can call."""
    alpha, leak, copy_ratio, one_way_share = params
    transitions = np.zeros(is_mutual.shape, np.float32)
    degrees = np.empty(len(ratios), np.float32)
    weights = np.empty(is_mutual.shape[1])
    factors = np.empty(is_mutual.shape[1])
    for i in range(len(ratios)):
        size = min(sizes[i], len(weights))
        degree = 0.0
        factor_sum = 0.0
        for j in range(size):
            scaled = (1 if ratios[i, j] < copy_ratio else ratios[i, j]) / alpha
            factors[j] = 1 if is_mutual[i, j] else one_way_share
            # The cube keeps the weight flat among the very nearest items, and steep after them.
            weights[j] = factors[j] * np.exp(-min(scaled * scaled * scaled, _MAX_EXPONENT))
            degree += weights[j]
            factor_sum += factors[j]
        for j in range(size):
            weight = weights[j] / degree * (1 - leak) + factors[j] * (leak / factor_sum)
            transitions[i, j] = weight * (weight >= _NEGLIGIBLE_WEIGHT)
        degrees[i] = degree
    return transitions, degrees


def compute_edge_weights(
    ratios: np.ndarray, sizes: np.ndarray, is_mutual: np.ndarray, alpha: float, leak: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Compute rows of the transition matrix K, and the items' degrees.

    An edge weighs wᵢⱼ = fᵢⱼ exp(−(rᵢⱼ/α)³), where f is 1 for a mutual edge and 0.3 otherwise. Then
    Kᵢⱼ = (1 − leak) wᵢⱼ / Σⱼ wᵢⱼ + leak fᵢⱼ / Σⱼ fᵢⱼ.

    Parameters
    ----------
    ratios : ndarray of shape (n, k) or wider
        The distance ratios r to each item's nearest neighbours.
    sizes : ndarray of shape (n,)
        How many of those neighbours each item has an edge to.
    is_mutual : ndarray of shape (n, k)
        Whether the neighbour has an edge back to the item.
    leak : float
        The fraction of each row that is spread over its edges regardless of their length.

    Returns
    -------
    transitions : ndarray of shape (n, k)
        The rows of K, each of which sums to 1.
    degrees : ndarray of shape (n,)
        The sums Σⱼ wᵢⱼ.
    """
    sizes = sizes.astype(np.int32, copy=False)
    return edge_weights_kernel(ratios, sizes, is_mutual, edge_params(alpha, leak))


def compute_graph_block(
    lists: ListTable,
    scales: TableLike,
    sizes: NeighbourhoodSizes,
    params: WalkParams,
    halo_bytes: int,
    rows: range,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a block's edges and their weights, of shape (rows, max_edges), and its degrees.

    Finding the mutual edges needs the lists of the block's neighbours (its halo), which are read
    `halo_bytes` at a time.
    """
    edges, ratios = read_distance_ratios(lists, scales, rows, params.max_edges)
    is_mutual = np.empty(edges.shape, bool)
    for part, halo, slots in iter_halo_batches(edges, halo_bytes // lists.row_bytes):
        halo_edges = np.ascontiguousarray(lists.rows.take(halo)[:, : params.max_edges])
        reverse_ranks = find_reverse_positions(np.asarray(rows[part]), slots, halo_edges)
        is_mutual[part] = reverse_ranks < sizes.take(halo)[slots]
    weights, degrees = compute_edge_weights(
        ratios, sizes.take(np.asarray(rows)), is_mutual, params.alpha, params.leak
    )
    return edges, weights, degrees
