"""Lower a partition's normalised cut by moving one node at a time."""

import numpy as np
from scipy.sparse import csr_array

from lcmd_dask.kernels.clustering.graphs import csr_edge_arrays
from lcmd_dask.kernels.jit import kernel

# A group below this share of the mean cluster is a *crumb*. Large collections are full of tight
# little groups that are cheaper to cut off than any class, and they would use up the clusters.
MIN_RELATIVE_CLUSTER_SIZE = 1 / 50
_SWEEPS = 20


@kernel
def _move_nodes(
    starts: np.ndarray, targets: np.ndarray, weights: np.ndarray, labels: np.ndarray, count: int
) -> float:
    """Move single nodes, in place, while that lowers the normalised cut; return the cut."""
    degrees, sizes = np.zeros(len(labels)), np.zeros(count, np.int64)
    volumes, inside, towards = np.zeros(count), np.zeros(count), np.zeros(count)
    for node in range(len(labels)):
        for edge in range(starts[node], starts[node + 1]):
            degrees[node] += weights[edge]
            inside[labels[node]] += weights[edge] * (labels[targets[edge]] == labels[node])
        volumes[labels[node]] += degrees[node]
        sizes[labels[node]] += 1
    least = MIN_RELATIVE_CLUSTER_SIZE * volumes.mean()
    for _ in range(_SWEEPS):
        moved = False
        for node in range(len(labels)):
            old, degree, loop = labels[node], degrees[node], 0.0
            if sizes[old] == 1 or volumes[old] - degree < least:
                continue
            for edge in range(starts[node], starts[node + 1]):
                if targets[edge] == node:
                    loop += weights[edge]
                else:
                    towards[labels[targets[edge]]] += weights[edge]
            left = inside[old] - 2 * towards[old] - loop
            leaving = left / (volumes[old] - degree) - inside[old] / volumes[old]
            new, joined, most = old, 0.0, 1e-9
            for edge in range(starts[node], starts[node + 1]):
                label = labels[targets[edge]]
                if label != old and towards[label] > 0:
                    grown = inside[label] + 2 * towards[label] + loop
                    joining = grown / (volumes[label] + degree) - inside[label] / volumes[label]
                    if leaving + joining > most:
                        new, joined, most = label, grown, leaving + joining
                towards[label] = 0
            if new != old:
                inside[old], inside[new], labels[node], moved = left, joined, new, True
                volumes[old] -= degree
                volumes[new] += degree
                sizes[old] -= 1
                sizes[new] += 1
        if not moved:
            break
    return count - (inside / volumes).sum()


def refine_normalised_cut(graph: csr_array, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Labels that no single move improves, and their normalised cut. None shrinks to a crumb."""
    labels = labels.astype(np.int64)
    return labels, _move_nodes(*csr_edge_arrays(graph), labels, int(labels.max()) + 1)
