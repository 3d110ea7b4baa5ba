"""What carries cluster numbers from one state of a collection to the next.

A label of −1 marks an item that has none yet.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree


def match_points(
    points: np.ndarray, others: np.ndarray, guesses: np.ndarray, within: float
) -> np.ndarray:
    """For each point, one of the others that lies `within` so far, or −1. Its guess goes first."""
    found = np.where(np.linalg.norm(points - others[guesses], axis=1) <= within, guesses, -1)
    if len(rest := np.flatnonzero(found < 0)):
        # A tree cannot split copies, and would compare each query with them all.
        distinct, firsts = np.unique(others, axis=0, return_index=True)
        nearest = KDTree(distinct).query(points[rest], distance_upper_bound=within + 1e-30)[1]
        found[rest] = np.append(firsts, -1)[nearest]
    return found


def distance_to_kth_labelled(
    nearest: np.ndarray, distances: np.ndarray, labelled: np.ndarray, rank: int
) -> np.ndarray:
    """For each list, the distance to its `rank`-th labelled item, or to its last entry."""
    places = (labelled[nearest].cumsum(axis=1) < rank).sum(axis=1).clip(max=nearest.shape[1] - 1)
    return distances[np.arange(len(distances)), places]


def find_closed_groups(targets: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """The groups among the nodes `inside` that keep to themselves; −1 for all other nodes.

    targets[i] are node i's neighbours, or −1 for one that is no node. A node stays as long as
    most of its neighbours do.
    """
    inside, before = np.append(inside, False), -1
    while before != (before := inside.sum()):
        inside[:-1] &= 2 * inside[targets].sum(axis=1) > targets.shape[1]
    sources, places = np.nonzero(inside[targets] & inside[:-1, None])
    links = csr_array(
        (np.ones(len(sources)), (sources, targets[sources, places])), (len(targets),) * 2
    )
    return np.where(inside[:-1], connected_components(links, directed=False)[1], -1)
