"""Merges, as rows of (absorbed node, absorbing node), and the groups that they leave."""

import numpy as np

from lcmd_dask.kernels.jit import kernel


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
