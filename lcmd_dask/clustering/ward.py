"""Cluster points hierarchically by Ward's method (1963), and work with the resulting dendrogram.

Ward's method repeatedly merges the two groups whose union adds the least squared error. Unlike
SciPy's, this version takes weighted points, can stop early, and holds no n × n matrix.

A dendrogram is an array of *merges* of shape (m, 2), here and in paris.py. Each row names the
absorbed group and then the absorbing one. The leaves are called *nodes*, and a group is named by
the index of one of its nodes.
"""

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.ranges import split_batches

# The size of the matrix products in which groups search for their closest one.
_VALUES_PER_PRODUCT = 1 << 20
_MIN_ROWS_PER_PRODUCT = 128
# In float32, a squared distance below this fraction of the two squared norms cannot be told from 0.
# That much is subtracted, so that duplicates cost exactly 0.
_ROUNDING_ERROR = np.float32(1e-6)


def ward_linkage(
    points: np.ndarray, sizes: np.ndarray | None = None, until: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Merge until at most `until` groups are left. Return the merges and costs, cheapest first.

    points[i] is the mean of sizes[i] items. By default, all sizes are 1.

    The union of a mutually closest pair is no closer to a third group than the nearer of the two.
    So each round can merge all such pairs, and a group must search again only if it or its closest
    group has changed.
    """
    n = len(points)
    # These arrays have one entry for each group that is left.
    means = (points - points.mean(axis=0)).astype(np.float32)
    sizes = np.ones(n) if sizes is None else sizes.astype(np.float64)
    names = np.arange(n)
    closest = np.zeros(n, np.int64)
    costs = np.zeros(n, np.float32)
    heights = np.zeros(n, np.float32)  # The cost of the group's latest merge.

    stale = np.arange(n)
    merges = [np.empty((0, 2), np.int64)]
    merge_costs = [np.empty(0, np.float32)]
    while len(names) > until:
        _update_closest(means, sizes, stale, closest, costs)
        targets = find_merge_targets(closest, int(costs.argmin()), costs == 0)
        survives = targets == np.arange(len(targets))
        absorbed = np.flatnonzero(~survives)
        absorbing = targets[absorbed]
        # A group's merge must sort after those that made the group, whatever the rounding.
        round_costs = np.maximum(costs[absorbed], np.maximum(heights[absorbed], heights[absorbing]))
        np.maximum.at(heights, absorbing, round_costs)
        merges.append(np.column_stack([names[absorbed], names[absorbing]]))
        merge_costs.append(round_costs)
        _pool_means(means, sizes, absorbed, targets)

        changed = ~survives
        changed[absorbing] = True
        stale = np.flatnonzero((changed | changed[closest])[survives])
        closest = (np.cumsum(survives) - 1)[closest[survives]]
        means, sizes, names, costs, heights = (
            array[survives] for array in (means, sizes, names, costs, heights)
        )
    all_costs = np.concatenate(merge_costs)
    order = np.argsort(all_costs, kind="stable")
    return np.concatenate(merges)[order], all_costs[order]


def _update_closest(
    means: np.ndarray, sizes: np.ndarray, stale: np.ndarray, closest: np.ndarray, costs: np.ndarray
) -> None:
    """Find the cheapest merge of each `stale` group, and write it to `closest` and `costs`."""
    squared_norms = np.einsum("ij,ij->i", means, means)
    inverse_sizes = (1 / sizes).astype(np.float32)
    batch_size = max(_VALUES_PER_PRODUCT // len(means), _MIN_ROWS_PER_PRODUCT)
    for rows in split_batches(stale, batch_size):
        table = means[rows] @ means.T
        _products_to_costs(table, rows, squared_norms, inverse_sizes)
        closest[rows] = table.argmin(axis=1)
        costs[rows] = table[np.arange(len(rows)), closest[rows]]


@kernel
def _products_to_costs(
    products: np.ndarray, rows: np.ndarray, squared_norms: np.ndarray, inverse_sizes: np.ndarray
) -> None:
    """Turn dot products a·b of means into Ward's costs |a − b|² / (1/n_a + 1/n_b), in place.

    `products` has shape (len(rows), groups). A group's cost with itself becomes infinite.
    """
    for i in range(len(rows)):
        squared_norm = squared_norms[rows[i]]
        inverse_size = inverse_sizes[rows[i]]
        for j in range(len(squared_norms)):
            norm_sum = squared_norm + squared_norms[j]
            square = norm_sum - np.float32(2) * products[i, j] - _ROUNDING_ERROR * norm_sum
            products[i, j] = max(square, np.float32(0)) / (inverse_size + inverse_sizes[j])
        products[i, rows[i]] = np.inf


@kernel
def _pool_means(
    means: np.ndarray, sizes: np.ndarray, absorbed: np.ndarray, targets: np.ndarray
) -> None:
    """Fold each absorbed group g into targets[g], updating `means` (groups, d) and `sizes`."""
    for group in absorbed:
        target = targets[group]
        sizes[target] += sizes[group]
        weight = np.float32(sizes[group] / sizes[target])
        for j in range(means.shape[1]):
            means[target, j] += weight * (means[group, j] - means[target, j])


def find_merge_targets(closest: np.ndarray, strongest: int, is_tied: np.ndarray) -> np.ndarray:
    """Return the group that each group merges into in one round, or the group itself.

    closest[g] is the group closest to g, and `strongest` is the group with the best merge of all.
    Mutually closest pairs merge. A third group joins such a pair at once if it `is_tied`: as close
    to one of the two as they are to each other. Otherwise k duplicates would take about k rounds.
    """
    groups = np.arange(len(closest))
    closest = closest.copy()
    # Rounding can turn a tie into a cycle without a mutual pair, so force one pair.
    closest[closest[strongest]] = strongest
    is_paired = closest[closest] == groups
    targets = np.where(is_paired, np.minimum(groups, closest), groups)
    joins_pair = is_tied & ~is_paired & is_paired[closest]
    targets[joins_pair] = targets[closest[joins_pair]]
    return targets


def apply_merges(n_nodes: int, merges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the names of the groups that the merges leave, and each node's index among them."""
    roots = np.arange(n_nodes)
    roots[merges[:, 0]] = merges[:, 1]
    is_root = roots == np.arange(n_nodes)
    while not is_root[roots].all():
        roots = roots[roots]
    return np.flatnonzero(is_root), (np.cumsum(is_root) - 1)[roots]


def cut_dendrogram(n_nodes: int, merges: np.ndarray, count: int) -> np.ndarray:
    """Return each node's label after as many merges as leave `count` groups."""
    return apply_merges(n_nodes, merges[: n_nodes - count])[1]


@kernel
def leaf_order(merges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Order the n nodes of a whole dendrogram so that every group, at any level, is contiguous.

    Return that order, of shape (n,), and for each two adjacent nodes the index of the merge that
    joins them, of shape (n − 1,).
    """
    n_nodes = len(merges) + 1
    # Each group is a linked list, which begins at the node that names it.
    last = np.arange(n_nodes)
    following = np.zeros(n_nodes, np.int64)
    joins = np.zeros(n_nodes, np.int64)
    for number in range(len(merges)):
        absorbed = merges[number, 0]
        absorbing = merges[number, 1]
        following[last[absorbing]] = absorbed
        joins[last[absorbing]] = number
        last[absorbing] = last[absorbed]
    order = np.full(n_nodes, merges[-1, 1])
    for position in range(1, n_nodes):
        order[position] = following[order[position - 1]]
    return order, joins[order[:-1]]
