"""Cluster a store by its diffused lists."""

from functools import partial

import numpy as np
from scipy.sparse import csr_array, eye_array

from lcmd_dask.clustering.params import ClusterParams
from lcmd_dask.compute.runner import Runner
from lcmd_dask.elsc.vectors import HASHED_METRICS
from lcmd_dask.graph_clustering.affinity_propagation import exemplars_of
from lcmd_dask.kernels.clustering.counting import plain_vote, suggest
from lcmd_dask.kernels.clustering.graphs import contract, ranked_weights, undirected
from lcmd_dask.kernels.clustering.paris import Hierarchy
from lcmd_dask.kernels.clustering.partitions import Partition, best_members
from lcmd_dask.kernels.clustering.suggestion import Suggestion
from lcmd_dask.spans import power_of_two, spans
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.store.clusters import REMOVED
from lcmd_dask.tuning import TUNING

_NEIGHBOURS = 20
_PAIRS_A_TASK = 1 << 21
# A node whose neighbours were all removed still needs a degree.
_LOOP = 1e-9


def _heads(snapshot: Snapshot, rows: range) -> tuple[np.ndarray, ...]:
    """The best few of each list, and their scores."""
    lists, scores = snapshot.lists(schema.RANKS).read(rows)
    distances = snapshot[schema.NEIGHBOURS.values].read(rows)
    width, copies = lists.shape[1], (distances[:, : snapshot.top] == 0).sum(axis=1)
    # Copies come first in a list, and say nothing of where their group belongs.
    best = (copies[:, None] + np.arange(min(_NEIGHBOURS, width))).clip(max=width - 1)
    return tuple(np.take_along_axis(values, best, axis=1) for values in (lists, scores))


def _between(
    nodes: np.ndarray, rows: np.ndarray, lists: np.ndarray, weights: np.ndarray
) -> csr_array:
    """The lists' edges, summed between the nodes that their rows belong to."""
    sources, targets = np.broadcast_arrays(nodes[rows, None], nodes[lists])
    kept, count = (sources != REMOVED) & (targets != REMOVED), nodes.max() + 1
    weights = np.broadcast_to(weights, kept.shape)[kept].astype(np.float64)
    return csr_array((weights, (sources[kept], targets[kept])), shape=(count, count))


def _graph(runner: Runner, snapshot: Snapshot, nodes: np.ndarray) -> csr_array:
    block = power_of_two(_PAIRS_A_TASK / snapshot[schema.RANKS.rows].shape[1], 1, 1 << 15)
    parts = runner.map("link", partial(_heads, snapshot), spans(snapshot.rows, block))
    lists, scores = map(np.concatenate, zip(*parts, strict=True))
    graph = undirected(_between(nodes, np.arange(snapshot.rows), lists, ranked_weights(scores)))
    return graph + _LOOP * eye_array(graph.shape[0])


def _bridge(snapshot: Snapshot, nodes: np.ndarray, components: np.ndarray) -> csr_array:
    """Link components by the whole of the input's lists, which reach where diffusion did not."""
    groups = np.where(nodes == REMOVED, REMOVED, components[nodes])
    links = csr_array((components.max() + 1,) * 2)
    for rows, lists, _ in snapshot.list_blocks(schema.NEIGHBOURS):
        crossing = (groups[lists] != groups[rows, None]).any(axis=1)
        weights = 1 / np.arange(1, lists.shape[1] + 1)
        links += _between(groups, rows[crossing], lists[crossing], weights)
    return links + links.T


def _features(snapshot: Snapshot, rows: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    return snapshot[schema.FEATURES].take(rows[nodes])


def _suggest(snapshot: Snapshot, hierarchy: Hierarchy, rows: np.ndarray, seed: int) -> Suggestion:
    """`rows` has a row of each node."""
    if len(hierarchy) > TUNING.max_paris_vote_nodes:
        groups = hierarchy.level(TUNING.max_paris_vote_nodes // 2)
        coarse = contract(hierarchy.graph, groups)
        coarse.setdiag(_LOOP)
        hierarchy = Hierarchy.of(coarse, lambda parts: csr_array((parts.max() + 1,) * 2))
        rows = rows[np.unique(groups, return_index=True)[1]]
    measures = snapshot.record["measures"]
    if schema.FEATURES in snapshot and all(
        measure["metric"] in HASHED_METRICS and not measure["missing"] for measure in measures
    ):
        return suggest(
            hierarchy, seed, plain_vote(hierarchy, seed, partial(_features, snapshot, rows))
        )
    return suggest(hierarchy, seed)


def cut_store(
    runner: Runner, snapshot: Snapshot, nodes: np.ndarray, rows: np.ndarray, params: ClusterParams
) -> Partition:
    """Clusters of the nodes, by their graph, which this process holds.

    `nodes` has each row's node, which its copies share, and `rows` a row of each node.
    """
    graph, count, suggestion = _graph(runner, snapshot, nodes), params.clusters, None
    hierarchy = Hierarchy.of(graph, partial(_bridge, snapshot, nodes))
    if count is None:
        count = (suggestion := _suggest(snapshot, hierarchy, rows, params.seed)).count
    if params.method == "affinity":
        outcome = exemplars_of(runner, snapshot, rows, hierarchy, count, params.seed)
        exemplars, labels = np.unique(outcome.exemplars, return_inverse=True)
        return Partition(labels, exemplars, suggestion, outcome.converged)
    labels = hierarchy.cut(count)[0]
    inside = labels.repeat(np.diff(graph.indptr)) == labels[graph.indices]
    degrees = np.add.reduceat(graph.data * inside, graph.indptr[:-1])
    return Partition(labels, best_members(labels, -degrees, count), suggestion)
