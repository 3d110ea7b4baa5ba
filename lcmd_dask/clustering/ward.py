"""Merges, as rows of (absorbed node, absorbing node), and the groups that they leave.

Ward's agglomeration (1963): the groups merge whose union adds the least squared error.
"""

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.ranges import split_batches

_CELLS_A_PRODUCT = 1 << 20
_LEAST_ROWS_A_PRODUCT = 128
# A product of float32 cannot tell a smaller squared distance from 0, relative to the squares.
_ROUNDING = np.float32(1e-6)


def apply_merges(size: int, merges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nodes that no merge absorbs, and for each node which of them it ends up in."""
    roots = np.arange(size)
    roots[merges[:, 0]] = merges[:, 1]
    kept = roots == np.arange(size)
    while not kept[roots].all():
        roots = roots[roots]
    return np.flatnonzero(kept), (np.cumsum(kept) - 1)[roots]


def find_merge_targets(closest: np.ndarray, strongest: int, tied: np.ndarray) -> np.ndarray:
    """What each node merges into in one round, or else itself: the mutually closest pairs merge.

    A node that is `tied` for the closest of a pair joins it at once; a hub would otherwise take a
    round for each of its leaves.
    """
    nodes, closest = np.arange(len(closest)), closest.copy()
    # Rounding can turn a tie into a cycle that has no mutual pair.
    closest[closest[strongest]] = strongest
    paired = closest[closest] == nodes
    into = np.where(paired, np.minimum(nodes, closest), nodes)
    joining = tied & ~paired & paired[closest]
    into[joining] = into[closest[joining]]
    return into


@kernel
def leaf_order(merges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All nodes, so that every group is a run; and which merge joins each one to the next."""
    size = len(merges) + 1
    last, following, joins = np.arange(size), np.zeros(size, np.int64), np.zeros(size, np.int64)
    for number in range(len(merges)):
        absorbed, absorbing = merges[number, 0], merges[number, 1]
        following[last[absorbing]], joins[last[absorbing]] = absorbed, number
        last[absorbing] = last[absorbed]
    order = np.full(size, merges[-1, 1])
    for place in range(1, size):
        order[place] = following[order[place - 1]]
    return order, joins[order[:-1]]


@kernel
def _to_costs(
    products: np.ndarray, rows: np.ndarray, squares: np.ndarray, shares: np.ndarray
) -> None:
    """In place. `shares` is 1 over each group's size."""
    for i in range(len(rows)):
        square, share = squares[rows[i]], shares[rows[i]]
        for j in range(len(squares)):
            both = square + squares[j]
            gap = both - np.float32(2) * products[i, j] - _ROUNDING * both
            products[i, j] = max(gap, np.float32(0)) / (share + shares[j])
        products[i, rows[i]] = np.inf


@kernel
def _pool(means: np.ndarray, sizes: np.ndarray, absorbed: np.ndarray, into: np.ndarray) -> None:
    for node in absorbed:
        other = into[node]
        sizes[other] += sizes[node]
        share = np.float32(sizes[node] / sizes[other])
        for j in range(means.shape[1]):
            means[other, j] += share * (means[node, j] - means[other, j])


def ward_linkage(
    points: np.ndarray, sizes: np.ndarray | None = None, until: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """The merges, cheapest first, and their costs, `until` at most so many groups are left.

    Each point is the mean of `sizes` items.

    A merge never makes a third group closer. So each round merges all mutually closest pairs,
    and only the groups whose closest has changed search again.
    """
    count = len(points)
    means = (points - points.mean(axis=0)).astype(np.float32)
    sizes = np.ones(count) if sizes is None else sizes.astype(np.float64)
    names, stale, closest = np.arange(count), np.arange(count), np.zeros(count, np.int64)
    costs, floors = np.zeros(count, np.float32), np.zeros(count, np.float32)
    merges, heights = [np.empty((0, 2), np.int64)], [np.empty(0, np.float32)]
    while len(names) > until:
        squares, shares = np.einsum("ij,ij->i", means, means), (1 / sizes).astype(np.float32)
        for rows in split_batches(
            stale, max(_CELLS_A_PRODUCT // len(names), _LEAST_ROWS_A_PRODUCT)
        ):
            _to_costs(table := means[rows] @ means.T, rows, squares, shares)
            closest[rows] = table.argmin(axis=1)
            costs[rows] = table[np.arange(len(rows)), closest[rows]]
        into = find_merge_targets(closest, int(costs.argmin()), costs == 0)
        absorbed = np.flatnonzero(changed := into != np.arange(len(into)))
        kept, others = ~changed, into[absorbed]
        # A group's merges must sort after those that made it, whatever the rounding.
        height = np.maximum(costs[absorbed], np.maximum(floors[absorbed], floors[others]))
        np.maximum.at(floors, others, height)
        merges.append(np.column_stack([names[absorbed], names[others]]))
        heights.append(height)
        _pool(means, sizes, absorbed, into)
        changed[others] = True
        stale = np.flatnonzero((changed | changed[closest])[kept])
        closest = (np.cumsum(kept) - 1)[closest[kept]]
        means, sizes, names, costs, floors = (a[kept] for a in (means, sizes, names, costs, floors))
    order = np.argsort(all_heights := np.concatenate(heights), kind="stable")
    return np.concatenate(merges)[order], all_heights[order]
