"""Weighted graphs made from neighbour lists, and their contraction to groups of nodes."""

import numpy as np
from scipy.sparse import csr_array

from lcmd_dask.kernels.jit import kernel

# An outlier's edges would underflow, and every node needs a degree.
_WEAKEST = 1e-6


def graph_from_lists(targets: np.ndarray, weights: np.ndarray) -> csr_array:
    """A directed graph with the same number of edges from each node."""
    n, width = targets.shape
    starts = np.arange(n + 1) * width
    return csr_array((weights.astype(np.float64).ravel(), targets.ravel(), starts), shape=(n, n))


def symmetrise_graph(graph: csr_array) -> csr_array:
    """Make a graph symmetric. An edge that goes only one way keeps a quarter of its weight."""
    reverse = graph.T.tocsr()
    return (graph + reverse) / 4 + graph.minimum(reverse) / 2


def gaussian_knn_graph(targets: np.ndarray, distances: np.ndarray) -> csr_array:
    """Gaussian weights, each on the scale of its two ends' mean neighbour distance."""
    scales = distances.mean(axis=1, dtype=np.float64)
    ratios = distances / np.maximum((scales[:, None] + scales[targets]) / 2, 1e-30)
    return symmetrise_graph(graph_from_lists(targets, np.exp(-3 * ratios**2) + _WEAKEST))


@kernel
def contract_edges(
    starts: np.ndarray, targets: np.ndarray, weights: np.ndarray, groups: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sum the edges between each pair of groups; those within a group become a loop."""
    first, following = np.full(count, -1), np.empty(len(groups), np.int64)
    for node in range(len(groups)):
        following[node], first[groups[node]] = first[groups[node]], node
    new_starts, slots = np.zeros(count + 1, starts.dtype), np.full(count, -1)
    new_targets, new_weights = np.empty_like(targets), np.empty_like(weights)
    edges = 0
    for group in range(count):
        node = first[group]
        while node >= 0:
            for edge in range(starts[node], starts[node + 1]):
                other = groups[targets[edge]]
                if slots[other] < new_starts[group]:
                    slots[other], new_targets[edges], new_weights[edges] = edges, other, 0
                    edges += 1
                new_weights[slots[other]] += weights[edge]
            node = following[node]
        new_starts[group + 1] = edges
    return new_starts, new_targets[:edges], new_weights[:edges]


def csr_edge_arrays(graph: csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Row starts, targets and weights, always of the same types, so a kernel compiles once."""
    starts, targets = graph.indptr.astype(np.int64), graph.indices.astype(np.int32, copy=False)
    return starts, targets, graph.data


def contract_graph(graph: csr_array, groups: np.ndarray) -> csr_array:
    count = int(groups.max()) + 1
    starts, targets, weights = contract_edges(
        *csr_edge_arrays(graph), groups.astype(np.int64), count
    )
    return csr_array((weights, targets, starts), shape=(count, count))


def edge_weights_from_scores(scores: np.ndarray) -> np.ndarray:
    """Edge weights for re-ranked lists."""
    return (scores / np.maximum(scores[:, :1], 1e-30)) ** 2 + _WEAKEST
