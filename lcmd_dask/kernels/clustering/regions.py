"""Regions: sets of groups that are few enough to compare in pairs, and hold their likely merges."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lcmd_dask.kernels.jit import kernel


@kernel
def most_linked_groups(heads: np.ndarray, groups: np.ndarray, members: np.ndarray) -> np.ndarray:
    """For each group, the other that its members list most, by rank and for its size; or itself.

    heads[i] are the first nodes of node i's list, or −1. `members` are the nodes, group by group.
    """
    sizes = np.bincount(groups)
    best, links, start = np.arange(len(sizes)), np.zeros(len(sizes)), 0
    for group in range(len(sizes)):
        own, most = members[start : start + sizes[group]], 0.0
        start += sizes[group]
        for node in own:
            for rank in range(heads.shape[1]):
                if heads[node, rank] >= 0 and groups[heads[node, rank]] != group:
                    other = groups[heads[node, rank]]
                    links[other] += 1 / ((rank + 1) * np.sqrt(sizes[other]))
                    if links[other] > most:
                        best[group], most = other, links[other]
        for node in own:
            for head in heads[node]:
                links[groups[head]] = 0
    return best


def order_groups_by_region(best: np.ndarray, shift: float) -> np.ndarray:
    """The groups, each close to its `best` and otherwise about as they are numbered.

    The order begins at the share `shift`, so that another round's regions have other borders.
    """
    own = np.arange(len(best))
    trees = connected_components(coo_array((np.ones(len(own)), (own, best)), (len(own),) * 2))[1]
    # A tree goes where the member lies that most others point to.
    hubs = np.zeros(trees.max() + 1, np.int64)
    np.maximum.at(hubs, trees, np.bincount(best, minlength=len(own)) * len(own) + own)
    return np.roll(np.argsort(hubs[trees] % len(own), kind="stable"), int(shift * len(own)))
