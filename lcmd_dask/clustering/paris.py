"""Weighted graphs made from neighbour lists, and their contraction to groups of nodes.

Lower a partition's normalised cut by moving one node at a time.

Cut a graph into any number of parts: agglomerate it once, then refine a level.

Groups merge by the edge weight between them over the product of their volumes (Bonald,
Charpentier, Galland and Hollocou's Paris). Unlike a spectral method, this needs no
eigenvectors, gives every cluster count at once and is exact on a disconnected graph.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from lcmd_dask.clustering.ward import apply_merges, find_merge_targets
from lcmd_dask.kernels.jit import kernel

# An outlier's edges would underflow, and every node needs a degree.
_WEAKEST = 1e-6

# A group below this share of the mean cluster is a *crumb*. Large collections are full of tight
# little groups that are cheaper to cut off than any class, and they would use up the clusters.
MIN_RELATIVE_CLUSTER_SIZE = 1 / 50
_SWEEPS = 20

# Given each node's group, a symmetric graph that links groups more widely; it may have no edges.
BridgeFunction = Callable[[np.ndarray], csr_array]

_TIE = 0.99
_GROWTH = 3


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


@kernel
def _closest(
    starts: np.ndarray, targets: np.ndarray, weights: np.ndarray, volumes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    closest, links = np.arange(len(volumes)), np.zeros(len(volumes))
    for node in range(len(volumes)):
        for edge in range(starts[node], starts[node + 1]):
            link = weights[edge] / (volumes[node] * volumes[targets[edge]])
            if link > links[node] and targets[edge] != node:
                closest[node], links[node] = targets[edge], link
    return closest, links


def _agglomerate(graph: csr_array, volumes: np.ndarray) -> np.ndarray:
    """Merges as rows of (absorbed node, absorbing node), strongest first.

    A merge never makes a third group closer, so each round can merge all mutually closest pairs.
    """
    edges = csr_edge_arrays(graph)
    names, ceilings = np.arange(len(volumes)), np.full(len(volumes), np.inf)
    merges, strengths = [np.empty((0, 2), np.int64)], [np.empty(0)]
    while True:
        closest, links = _closest(*edges, volumes)
        if not links.any():
            return np.concatenate(merges)[np.argsort(-np.concatenate(strengths), kind="stable")]
        into = find_merge_targets(closest, int(links.argmax()), links >= _TIE * links[closest])
        kept = into == np.arange(len(into))
        groups = (np.cumsum(kept) - 1)[into]
        links = np.minimum(links, np.minimum(ceilings, ceilings[into]))
        merges.append(np.column_stack([names[~kept], names[into[~kept]]]))
        strengths.append(links[~kept])
        names, ceilings, volumes = names[kept], ceilings[kept], np.bincount(groups, volumes)
        np.minimum.at(ceilings, groups[~kept], links[~kept])
        edges = contract_edges(*edges, groups, len(names))


@kernel
def _large_counts(merges: np.ndarray, volumes: np.ndarray, least: float) -> np.ndarray:
    """How many groups have at least that volume, at first and after each merge."""
    volumes, counts = volumes.copy(), np.empty(len(merges) + 1, np.int64)
    counts[0] = (volumes >= least).sum()
    for done in range(len(merges)):
        absorbed, absorbing = merges[done, 0], merges[done, 1]
        before = int(volumes[absorbed] >= least) + int(volumes[absorbing] >= least)
        volumes[absorbing] += volumes[absorbed]
        counts[done + 1] = counts[done] - before + int(volumes[absorbing] >= least)
    return counts


def _attach(labels: np.ndarray, links: csr_array) -> None:
    """Give each node labelled −1 the label that it has most weight to, if it can reach one."""
    while len(loose := np.flatnonzero(labels < 0)):
        known = np.flatnonzero(labels >= 0)
        members = csr_array(
            (np.ones(len(known)), (known, labels[known])), (len(labels), labels.max() + 1)
        )
        weights = links[loose] @ members
        if not (linked := np.flatnonzero(np.diff(weights.indptr))).size:
            return
        labels[loose[linked]] = weights[linked].argmax(axis=1)


@dataclass(frozen=True)
class ParisHierarchy:
    """A symmetric graph whose every node has an edge, and the merges that make it one group."""

    graph: csr_array
    volumes: np.ndarray
    merges: np.ndarray
    bridge: BridgeFunction

    @classmethod
    def build(cls, graph: csr_array, bridge: BridgeFunction) -> "ParisHierarchy":
        size, volumes = graph.shape[0], graph.sum(axis=1)
        merges = _agglomerate(graph, volumes)
        while len(merges) < size - 1:
            names, groups = apply_merges(size, merges)
            sizes = np.bincount(groups).astype(np.float64)
            more = _agglomerate(bridge(groups), sizes)
            if not len(more):
                # Nothing relates them, so the smallest are pooled and the largest stay whole.
                order = np.argsort(sizes, kind="stable")
                more = np.column_stack([order[:-1], order[1:]])
            merges = np.concatenate([merges, names[more]])
        return cls(graph, volumes, merges, bridge)

    def __len__(self) -> int:
        return len(self.volumes)

    def raw_level(self, count: int) -> np.ndarray:
        """Labels 0…count − 1, as merged."""
        return apply_merges(len(self), self.merges[: len(self) - count])[1]

    def _with_crumbs(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The fewest groups of which `count` are no crumbs, and a label or −1 for each group."""
        least = MIN_RELATIVE_CLUSTER_SIZE * self.volumes.mean() * len(self) / count
        while not (enough := _large_counts(self.merges, self.volumes, least) >= count).any():
            least /= 4
        groups = self.raw_level(len(self) - np.flatnonzero(enough)[-1])
        labels = np.full(groups.max() + 1, -1)
        labels[np.argsort(-np.bincount(groups, self.volumes), kind="stable")[:count]] = range(count)
        return groups, labels

    def level(self, count: int, bridged: bool = False) -> np.ndarray:
        """That many clusters. A crumb joins the one that it is linked to, or else the largest."""
        groups, labels = self._with_crumbs(count)
        if len(labels) > count:
            _attach(labels, contract_graph(self.graph, groups))
        if bridged and labels.min() < 0:
            _attach(labels, (self.bridge(groups) / np.bincount(groups)).tocsr())
        return labels.clip(0)[groups]

    def cut(self, count: int) -> tuple[np.ndarray, float]:
        """That level, refined by moving ever smaller groups; and its normalised cut."""
        labels, parts = self.level(count, bridged=True), count
        while (parts := parts * _GROWTH) < len(self):
            pairs, groups = np.unique(self.raw_level(parts) * count + labels, return_inverse=True)
            labels = refine_normalised_cut(contract_graph(self.graph, groups), pairs % count)[0][
                groups
            ]
        return refine_normalised_cut(self.graph, labels)
