"""Cut a weighted graph into any number of clusters, by the Paris hierarchy and local refinement.

Paris (Bonald, Charpentier, Galland and Hollocou, 2018) repeatedly merges the two groups with the
strongest link: the edge weight between them, over the product of their volumes. A group's *volume*
is the sum of its nodes' edge weights. Unlike a spectral method, Paris needs no eigenvectors, gives
every cluster count at once, and is exact on a disconnected graph. A level of the hierarchy is then
refined by moves that lower the *normalised cut*, the sum over clusters of (weight that leaves the
cluster) / (its volume).

Kernels take a graph as CSR arrays: node i's edges are starts[i] to starts[i + 1] in `targets` and
`weights`. A *merge* is a pair (absorbed group, absorbing group), each named by one of its nodes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from lcmd_dask.clustering.ward import apply_merges, cut_dendrogram, find_merge_targets
from lcmd_dask.kernels.jit import kernel

# A group below this share of the mean cluster's volume is a *fragment*, and joins a neighbour.
# Large collections are full of tight little groups of near-copies. Those are cheaper to cut off
# than any class, and would otherwise use up the clusters.
MIN_RELATIVE_CLUSTER_SIZE = 1 / 50
# Added to every edge, because an outlier's weights would underflow and every node needs a degree.
_MIN_EDGE_WEIGHT = 1e-6
# A link with at least this share of another's strength counts as tied with it.
_TIE_RATIO = 0.99
# Each stage of refinement divides the nodes into this many times more groups than the last did.
_REFINEMENT_FACTOR = 3
# The most passes over the nodes in one stage.
_MAX_SWEEPS = 20

# Takes each node's group, and returns a symmetric graph on the groups. This *bridge* links a
# graph's components by other evidence, such as their centroids. It is empty if there is none.
BridgeFunction = Callable[[np.ndarray], csr_array]


@dataclass(frozen=True)
class ParisHierarchy:
    """A symmetric graph in which every node has an edge, and the merges that make it one group."""

    graph: csr_array
    volumes: np.ndarray
    merges: np.ndarray
    bridge: BridgeFunction

    @classmethod
    def build(cls, graph: csr_array, bridge: BridgeFunction) -> "ParisHierarchy":
        """Merge the nodes along the graph's edges, and then its components along `bridge`."""
        n_nodes = graph.shape[0]
        volumes = graph.sum(axis=1)
        merges = _agglomerate(graph, volumes)
        while len(merges) < n_nodes - 1:
            names, components = apply_merges(n_nodes, merges)
            sizes = np.bincount(components).astype(np.float64)
            component_merges = _agglomerate(bridge(components), sizes)
            if not len(component_merges):
                # The bridge is empty, so pool the components from the smallest to the largest.
                order = np.argsort(sizes, kind="stable")
                component_merges = np.column_stack([order[:-1], order[1:]])
            merges = np.concatenate([merges, names[component_merges]])
        return cls(graph, volumes, merges, bridge)

    def __len__(self) -> int:
        return len(self.volumes)

    def raw_level(self, count: int) -> np.ndarray:
        """Return each node's label at the level with `count` groups, fragments included."""
        return cut_dendrogram(len(self), self.merges, count)

    def level(self, count: int, bridged: bool = False) -> np.ndarray:
        """Return each node's label among `count` clusters, avoiding fragments where possible.

        A fragment joins the cluster to which it has the most weight: in the graph, or else, if
        `bridged`, in the bridge. Without any link, it joins the largest cluster.
        """
        groups, labels = self._find_large_groups(count)
        if len(labels) > count:
            _attach_unlabelled(labels, contract_graph(self.graph, groups))
        if bridged and labels.min() < 0:
            _attach_unlabelled(labels, (self.bridge(groups) / np.bincount(groups)).tocsr())
        return labels.clip(0)[groups]

    def cut(self, count: int) -> tuple[np.ndarray, float]:
        """Refine a level by moving ever smaller groups. Return its labels and normalised cut."""
        labels = self.level(count, bridged=True)
        n_groups = count * _REFINEMENT_FACTOR
        while n_groups < len(self):
            # Split the finer level's groups where they cross clusters, by pairing the two labels.
            pairs, groups = np.unique(
                self.raw_level(n_groups) * count + labels, return_inverse=True
            )
            labels, _ = refine_normalised_cut(contract_graph(self.graph, groups), pairs % count)
            labels = labels[groups]
            n_groups *= _REFINEMENT_FACTOR
        return refine_normalised_cut(self.graph, labels)

    def _find_large_groups(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Find the coarsest level with `count` groups that are not fragments.

        Return each node's group, and each group's label. The `count` largest groups are labelled
        from 0, and the others −1. If there is no such level, smaller groups are accepted.
        """
        min_volume = MIN_RELATIVE_CLUSTER_SIZE * self.volumes.mean() * len(self) / count
        while True:
            has_enough = _count_large_groups(self.merges, self.volumes, min_volume) >= count
            if has_enough.any():
                break
            min_volume /= 4
        n_merges = np.flatnonzero(has_enough)[-1]
        groups = self.raw_level(len(self) - n_merges)
        largest = np.argsort(-np.bincount(groups, self.volumes), kind="stable")[:count]
        labels = np.full(groups.max() + 1, -1)
        labels[largest] = range(count)
        return groups, labels


def _agglomerate(graph: csr_array, volumes: np.ndarray) -> np.ndarray:
    """Merge groups until no edge joins two of them, and return the merges, strongest first.

    A merge never brings a third group closer, so each round can merge all mutually closest pairs.
    """
    edges = _csr_arrays(graph)
    names = np.arange(len(volumes))
    # A merge must sort after the merges that made its groups, so their strengths cap its own.
    ceilings = np.full(len(volumes), np.inf)
    merges = [np.empty((0, 2), np.int64)]
    strengths = [np.empty(0)]
    while True:
        closest, links = _strongest_links(*edges, volumes)
        if not links.any():
            return np.concatenate(merges)[np.argsort(-np.concatenate(strengths), kind="stable")]
        is_tied = links >= _TIE_RATIO * links[closest]
        targets = find_merge_targets(closest, int(links.argmax()), is_tied)
        survives = targets == np.arange(len(targets))
        absorbed = ~survives
        groups = (np.cumsum(survives) - 1)[targets]
        links = np.minimum(links, np.minimum(ceilings, ceilings[targets]))
        merges.append(np.column_stack([names[absorbed], names[targets[absorbed]]]))
        strengths.append(links[absorbed])

        names = names[survives]
        ceilings = ceilings[survives]
        np.minimum.at(ceilings, groups[absorbed], links[absorbed])
        volumes = np.bincount(groups, volumes)
        edges = _contract_edges(*edges, groups, len(names))


@kernel
def _strongest_links(
    starts: np.ndarray, targets: np.ndarray, weights: np.ndarray, volumes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return for each node i the other node j with the largest wᵢⱼ / (vᵢ vⱼ), and that value.

    A node without an edge to another gets itself and 0.
    """
    closest = np.arange(len(volumes))
    links = np.zeros(len(volumes))
    for node in range(len(volumes)):
        for edge in range(starts[node], starts[node + 1]):
            link = weights[edge] / (volumes[node] * volumes[targets[edge]])
            if link > links[node] and targets[edge] != node:
                closest[node] = targets[edge]
                links[node] = link
    return closest, links


@kernel
def _count_large_groups(merges: np.ndarray, volumes: np.ndarray, min_volume: float) -> np.ndarray:
    """Count the groups of at least `min_volume` after 0, 1, … len(merges) merges."""
    volumes = volumes.copy()
    counts = np.empty(len(merges) + 1, np.int64)
    counts[0] = (volumes >= min_volume).sum()
    for number in range(len(merges)):
        absorbed = merges[number, 0]
        absorbing = merges[number, 1]
        before = int(volumes[absorbed] >= min_volume) + int(volumes[absorbing] >= min_volume)
        volumes[absorbing] += volumes[absorbed]
        counts[number + 1] = counts[number] - before + int(volumes[absorbing] >= min_volume)
    return counts


def _attach_unlabelled(labels: np.ndarray, graph: csr_array) -> None:
    """Give each node labelled −1 the label to which it has the most weight, in place.

    Labels spread outwards in rounds. A node that cannot reach any label keeps −1.
    """
    while labels.min() < 0:
        unlabelled = np.flatnonzero(labels < 0)
        labelled = np.flatnonzero(labels >= 0)
        members = csr_array(
            (np.ones(len(labelled)), (labelled, labels[labelled])), (len(labels), labels.max() + 1)
        )
        weights = graph[unlabelled] @ members
        linked = np.flatnonzero(np.diff(weights.indptr))
        if not len(linked):
            return
        labels[unlabelled[linked]] = weights[linked].argmax(axis=1)


# --- Refinement


def refine_normalised_cut(graph: csr_array, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Move single nodes while that lowers the normalised cut. Return the labels and that cut.

    No cluster is emptied or shrunk to a fragment.
    """
    labels = labels.astype(np.int64)
    return labels, _move_nodes(*_csr_arrays(graph), labels, int(labels.max()) + 1)


@kernel
def _move_nodes(
    starts: np.ndarray, targets: np.ndarray, weights: np.ndarray, labels: np.ndarray, count: int
) -> float:
    """Move each node in turn to its best cluster, changing `labels` (nodes,) in place.

    Return the normalised cut, count − Σ inside / volume, where `inside` is the weight of the edges
    within a cluster. A move's gain is the change of that sum.
    """
    degrees = np.zeros(len(labels))
    sizes = np.zeros(count, np.int64)
    volumes = np.zeros(count)
    inside = np.zeros(count)
    # The weight from the current node to each cluster.
    towards = np.zeros(count)
    for node in range(len(labels)):
        for edge in range(starts[node], starts[node + 1]):
            degrees[node] += weights[edge]
            inside[labels[node]] += weights[edge] * (labels[targets[edge]] == labels[node])
        volumes[labels[node]] += degrees[node]
        sizes[labels[node]] += 1
    min_volume = MIN_RELATIVE_CLUSTER_SIZE * volumes.mean()

    for _ in range(_MAX_SWEEPS):
        moved = False
        for node in range(len(labels)):
            old = labels[node]
            degree = degrees[node]
            if sizes[old] == 1 or volumes[old] - degree < min_volume:
                continue
            loop = 0.0
            for edge in range(starts[node], starts[node + 1]):
                if targets[edge] == node:
                    loop += weights[edge]
                else:
                    towards[labels[targets[edge]]] += weights[edge]
            old_inside = inside[old] - 2 * towards[old] - loop
            leaving_gain = old_inside / (volumes[old] - degree) - inside[old] / volumes[old]

            new = old
            new_inside = 0.0
            best_gain = 1e-9
            for edge in range(starts[node], starts[node + 1]):
                label = labels[targets[edge]]
                if label != old and towards[label] > 0:
                    grown = inside[label] + 2 * towards[label] + loop
                    gain = grown / (volumes[label] + degree) - inside[label] / volumes[label]
                    if leaving_gain + gain > best_gain:
                        new = label
                        new_inside = grown
                        best_gain = leaving_gain + gain
                towards[label] = 0

            if new != old:
                labels[node] = new
                inside[old] = old_inside
                inside[new] = new_inside
                volumes[old] -= degree
                volumes[new] += degree
                sizes[old] -= 1
                sizes[new] += 1
                moved = True
        if not moved:
            break
    return count - (inside / volumes).sum()


# --- Building and contracting graphs


def graph_from_lists(targets: np.ndarray, weights: np.ndarray) -> csr_array:
    """Build a directed graph from neighbour lists and their weights, both of shape (n, width)."""
    n, width = targets.shape
    starts = np.arange(n + 1) * width
    return csr_array((weights.astype(np.float64).ravel(), targets.ravel(), starts), shape=(n, n))


def symmetrise_graph(graph: csr_array) -> csr_array:
    """Make a graph symmetric. An edge that goes only one way keeps a quarter of its weight."""
    reverse = graph.T.tocsr()
    return (graph + reverse) / 4 + graph.minimum(reverse) / 2


def gaussian_knn_graph(targets: np.ndarray, distances: np.ndarray) -> csr_array:
    """Build a symmetric graph from neighbour lists, with the weights exp(−3 (d / s)²).

    s is the average of the mean neighbour distances at the two ends of the edge.
    """
    scales = distances.mean(axis=1, dtype=np.float64)
    ratios = distances / np.maximum((scales[:, None] + scales[targets]) / 2, 1e-30)
    return symmetrise_graph(graph_from_lists(targets, np.exp(-3 * ratios**2) + _MIN_EDGE_WEIGHT))


def edge_weights_from_scores(scores: np.ndarray) -> np.ndarray:
    """Turn the scores of re-ranked lists into edge weights, (score / the list's first score)²."""
    return (scores / np.maximum(scores[:, :1], 1e-30)) ** 2 + _MIN_EDGE_WEIGHT


def contract_graph(graph: csr_array, groups: np.ndarray) -> csr_array:
    """Make each group one node, summing the edges. Those within a group become a self-loop."""
    count = int(groups.max()) + 1
    starts, targets, weights = _contract_edges(*_csr_arrays(graph), groups.astype(np.int64), count)
    return csr_array((weights, targets, starts), shape=(count, count))


@kernel
def _contract_edges(
    starts: np.ndarray, targets: np.ndarray, weights: np.ndarray, groups: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the CSR arrays of Hᵀ W H, where H marks each node's group among `count` groups."""
    # Chain each group's nodes in a linked list.
    first = np.full(count, -1)
    following = np.empty(len(groups), np.int64)
    for node in range(len(groups)):
        following[node] = first[groups[node]]
        first[groups[node]] = node

    new_starts = np.zeros(count + 1, starts.dtype)
    new_targets = np.empty_like(targets)
    new_weights = np.empty_like(weights)
    # The position of the latest edge to each group. Positions before the current row are stale.
    slots = np.full(count, -1)
    n_edges = 0
    for group in range(count):
        node = first[group]
        while node >= 0:
            for edge in range(starts[node], starts[node + 1]):
                other = groups[targets[edge]]
                if slots[other] < new_starts[group]:
                    slots[other] = n_edges
                    new_targets[n_edges] = other
                    new_weights[n_edges] = 0
                    n_edges += 1
                new_weights[slots[other]] += weights[edge]
            node = following[node]
        new_starts[group + 1] = n_edges
    return new_starts, new_targets[:n_edges], new_weights[:n_edges]


def _csr_arrays(graph: csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a graph's starts, targets and weights in fixed dtypes, so kernels compile once."""
    return graph.indptr.astype(np.int64), graph.indices.astype(np.int32, copy=False), graph.data
