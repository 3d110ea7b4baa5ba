"""Cluster a store by its diffused lists."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.sparse import coo_array, csr_array, eye_array
from scipy.sparse.csgraph import connected_components

from lcmd_dask.clustering.params import ClusterParams
from lcmd_dask.compute.runner import Runner
from lcmd_dask.elsc.vectors import HASHED_METRICS
from lcmd_dask.errors import LcmdError
from lcmd_dask.graph_clustering.affinity_propagation import exemplars_of
from lcmd_dask.kernels.clustering.counting import suggest
from lcmd_dask.kernels.clustering.graphs import contract, ranked_weights, undirected
from lcmd_dask.kernels.clustering.paris import Hierarchy, by_size
from lcmd_dask.kernels.clustering.validity import Vote
from lcmd_dask.spans import power_of_two, spans
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.store.clusters import REMOVED, Clusters, ClusterSummary

_NEIGHBOURS = 20
_PAIRS_A_TASK = 1 << 21
_NODES_VOTED_ON = 8192
# A node whose neighbours were all removed still needs a degree.
_LOOP = 1e-9


def _heads(snapshot: Snapshot, rows: range) -> tuple[np.ndarray, ...]:
    """The best few of each list with their scores, and a copy of each item, or else itself."""
    lists, scores = snapshot.lists(schema.RANKS).read(rows)
    nearest, distances = snapshot.lists(schema.NEIGHBOURS).read(rows)
    width, copies = lists.shape[1], (distances[:, : snapshot.top] == 0).sum(axis=1)
    # Copies come first in a list, and say nothing of where their group belongs.
    best = (copies[:, None] + np.arange(min(_NEIGHBOURS, width))).clip(max=width - 1)
    lists, scores = (np.take_along_axis(values, best, axis=1) for values in (lists, scores))
    return lists, scores, np.where(copies, nearest[:, 0], rows)


def _between(
    nodes: np.ndarray, rows: np.ndarray, lists: np.ndarray, weights: np.ndarray
) -> csr_array:
    """The lists' edges, summed between the nodes that their rows belong to."""
    sources, targets = np.broadcast_arrays(nodes[rows, None], nodes[lists])
    kept, count = (sources != REMOVED) & (targets != REMOVED), nodes.max() + 1
    weights = np.broadcast_to(weights, kept.shape)[kept].astype(np.float64)
    return csr_array((weights, (sources[kept], targets[kept])), shape=(count, count))


def _graph(runner: Runner, snapshot: Snapshot) -> tuple[np.ndarray, csr_array]:
    """Each row's node, which its copies share, and the graph of the nodes."""
    block = power_of_two(_PAIRS_A_TASK / snapshot[schema.RANKS.rows].shape[1], 1, 1 << 15)
    parts = runner.map("link", partial(_heads, snapshot), spans(snapshot.rows, block))
    lists, scores, copies = map(np.concatenate, zip(*parts, strict=True))
    rows, live = np.arange(snapshot.rows), snapshot.live()
    same = coo_array((np.ones(len(rows)), (rows, copies)), shape=(len(rows), len(rows)))
    nodes = np.full(len(rows), REMOVED, np.int32)
    nodes[live] = np.unique(connected_components(same)[1][live], return_inverse=True)[1]
    graph = undirected(_between(nodes, rows, lists, ranked_weights(scores)))
    return nodes, graph + _LOOP * eye_array(graph.shape[0])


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


def _vote(snapshot: Snapshot, hierarchy: Hierarchy, rows: np.ndarray, seed: int) -> Vote:
    """`rows` has a row of each node."""
    if len(hierarchy) > _NODES_VOTED_ON:
        groups = hierarchy.level(_NODES_VOTED_ON // 2)
        coarse = contract(hierarchy.graph, groups)
        coarse.setdiag(_LOOP)
        hierarchy = Hierarchy.of(coarse, lambda parts: csr_array((parts.max() + 1,) * 2))
        rows = rows[np.unique(groups, return_index=True)[1]]
    measures = snapshot.record["measures"]
    if schema.FEATURES in snapshot and all(
        measure["metric"] in HASHED_METRICS and not measure["missing"] for measure in measures
    ):
        return suggest(hierarchy, seed, partial(_features, snapshot, rows))
    return suggest(hierarchy, seed)


def cluster_store(
    runner: Runner, snapshot: Snapshot, params: ClusterParams, origin: str | None = None
) -> Clusters:
    """Clusters numbered from the largest. Messages call the items `origin`, or else the store."""
    origin, count = origin or snapshot.folder.url, params.clusters
    nodes, graph = _graph(runner, snapshot)
    distinct, live = graph.shape[0], nodes != REMOVED
    if distinct == 1:
        raise LcmdError(f"{origin}: all its items are equal, so it has no clusters")
    if count and count > distinct:
        raise LcmdError(
            f"{origin}: has only {distinct} distinct points, too few for {count} clusters"
        )
    rows = np.flatnonzero(live)[np.unique(nodes[live], return_index=True)[1]]
    hierarchy, choices = Hierarchy.of(graph, partial(_bridge, snapshot, nodes)), None
    if count is None:
        vote = _vote(snapshot, hierarchy, rows, params.seed)
        count, choices = vote.count, vote.choices
    summary = ClusterSummary(params.method, count, params.clusters is None, params.seed, choices)
    labels = np.full(len(nodes), REMOVED, np.int32)
    if params.method == "elsc":
        labels[live] = by_size(hierarchy.cut(count)[0][nodes[live]])
        return Clusters(summary, labels, params.clusters)
    outcome = exemplars_of(runner, snapshot, rows, hierarchy, count, params.seed)
    exemplars, groups = np.unique(outcome.exemplars, return_inverse=True)
    labels[live] = by_size(groups[nodes[live]])
    exemplars = rows[exemplars][labels[rows[exemplars]].argsort()].astype(np.int32)
    return Clusters(
        replace(summary, converged=outcome.converged), labels, params.clusters, exemplars
    )
