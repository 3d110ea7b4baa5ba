"""Cut a graph into any number of parts: agglomerate it once, then refine a level.

Groups merge by the edge weight between them over the product of their volumes (Bonald,
Charpentier, Galland and Hollocou's Paris). Unlike a spectral method, this needs no
eigenvectors, gives every cluster count at once and is exact on a disconnected graph.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from lcmd_dask.kernels.clustering.dendrogram import apply_merges, find_merge_targets
from lcmd_dask.kernels.clustering.graphs import contract_edges, contract_graph, csr_edge_arrays
from lcmd_dask.kernels.clustering.refining import MIN_RELATIVE_CLUSTER_SIZE, refine_normalised_cut
from lcmd_dask.kernels.jit import kernel

# Given each node's group, a symmetric graph that links groups more widely; it may have no edges.
BridgeFunction = Callable[[np.ndarray], csr_array]

_TIE = 0.99
_GROWTH = 3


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
