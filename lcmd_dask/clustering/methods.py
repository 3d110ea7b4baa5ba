"""Cluster a store by the requested method: ELSC, a graph cut, or affinity propagation.

`cluster_store` makes one *node* of each item and its exact copies (nodes.py), clusters the nodes,
and gives each row the cluster of its node. ELSC runs on the store's vectors (elsc_inputs.py). The
other two methods run on a graph of the store's *re-ranked lists*, which are its neighbour lists
after diffusion. That graph is held in this process's memory.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.sparse import csr_array, eye_array

from lcmd_dask.clustering.affinity_propagation import find_exemplars
from lcmd_dask.clustering.elsc_inputs import cluster_store_by_elsc
from lcmd_dask.clustering.nodes import ResumableRunner, StoreNodes
from lcmd_dask.clustering.paris import (
    ParisHierarchy,
    contract_graph,
    edge_weights_from_scores,
    symmetrise_graph,
)
from lcmd_dask.clustering.partition import (
    cluster_numbers_by_size,
    make_result,
    select_representatives,
)
from lcmd_dask.clustering.points import HASHABLE_METRICS
from lcmd_dask.clustering.validity import (
    ClusterCountSuggestion,
    suggest_cluster_count,
    vote_on_hierarchy,
)
from lcmd_dask.errors import LcmdError
from lcmd_dask.lcmd.embedding import no_embeddings_reason
from lcmd_dask.ranges import floor_power_of_two, split_range
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.settings import ClusterParams
from lcmd_dask.store import Draft, Snapshot, schema
from lcmd_dask.store.clusters import REMOVED_MARKER, ClusterResult
from lcmd_dask.tuning import TUNING

# Entries of each re-ranked list that become edges of the graph.
_EDGES_PER_ITEM = 20
# List entries that one task reads.
_ENTRIES_PER_TASK = 1 << 21
# Every node gets a self-loop, so that it has a degree even if all its neighbours were removed.
_SELF_LOOP_WEIGHT = 1e-9


def cluster_store(
    runner: Runner,
    snapshot: Snapshot,
    params: ClusterParams,
    draft: Draft | None = None,
    origin: str | None = None,
) -> ClusterResult:
    """Cluster one generation of a store, and number the clusters by decreasing size.

    Nothing is published. If a `draft` is given, finished tasks are recorded in it, so that a rerun
    can resume. `origin` names the input in error messages, and is the store's URL by default.
    """
    origin = origin or snapshot.folder.url
    nodes = StoreNodes.find(ResumableRunner(runner, draft), snapshot)
    if len(nodes) == 1:
        raise LcmdError(f"{origin}: all its items are equal, so it has no clusters")
    if params.clusters and params.clusters > len(nodes):
        raise LcmdError(
            f"{origin}: has only {len(nodes)} distinct points, "
            f"too few for {params.clusters} clusters"
        )

    # ELSC needs diffused vectors. A store without them gets the graph cut instead.
    if params.method == "elsc" and not no_embeddings_reason(snapshot):
        by_node = cluster_store_by_elsc(nodes, params)
    else:
        by_node = _cluster_store_by_graph(nodes, params)

    assert by_node.representatives is not None
    by_row = replace(
        by_node,
        labels=nodes.labels_by_row(by_node.labels).astype(np.int32),
        representatives=nodes.rows[by_node.representatives],
    )
    return by_row.renumber(cluster_numbers_by_size(by_row.labels[by_row.labels != REMOVED_MARKER]))


def _cluster_store_by_graph(nodes: StoreNodes, params: ClusterParams) -> ClusterResult:
    """Cluster the nodes by affinity propagation if that is requested, and else by a graph cut."""
    graph = _build_graph(nodes)
    hierarchy = ParisHierarchy.build(graph, partial(_bridge_by_input_lists, nodes))
    count = params.clusters
    suggestion = None
    if count is None:
        suggestion = _suggest_count(nodes, hierarchy, params.seed)
        count = suggestion.count

    if params.method == "affinity":
        assignment = find_exemplars(nodes, hierarchy, count, params.seed)
        exemplars, labels = np.unique(assignment.exemplars, return_inverse=True)
        return make_result(
            params, labels, exemplars, suggestion, ran="affinity", converged=assignment.converged
        )

    labels, _ = hierarchy.cut(count)
    # A cluster is represented by the node with the most edge weight inside it.
    is_inside = labels.repeat(np.diff(graph.indptr)) == labels[graph.indices]
    inside_degrees = np.add.reduceat(graph.data * is_inside, graph.indptr[:-1])
    representatives = select_representatives(labels, -inside_degrees, count)
    return make_result(params, labels, representatives, suggestion, ran="graph")


def _build_graph(nodes: StoreNodes) -> csr_array:
    """Build a symmetric graph on the nodes, from the best entries of the re-ranked lists."""
    snapshot = nodes.snapshot
    list_length = snapshot[schema.RANKS.rows].shape[1]
    block_rows = floor_power_of_two(_ENTRIES_PER_TASK / list_length, low=1, high=1 << 15)
    blocks = split_range(snapshot.n_rows, block_rows)
    parts = nodes.stages.runner.map("link", partial(_read_best_entries, snapshot), blocks)
    lists, scores = map(np.concatenate, zip(*parts, strict=True))
    graph = _sum_edges_by_group(
        nodes.node_of_row, np.arange(snapshot.n_rows), lists, edge_weights_from_scores(scores)
    )
    graph = symmetrise_graph(graph)
    return graph + _SELF_LOOP_WEIGHT * eye_array(graph.shape[0])


def _read_best_entries(snapshot: Snapshot, rows: range) -> tuple[np.ndarray, np.ndarray]:
    """Return the best entries of each re-ranked list, other than copies, and their scores."""
    lists, scores = snapshot.lists(schema.RANKS).read(rows)
    distances = snapshot[schema.NEIGHBOURS.values].read(rows)
    width = lists.shape[1]
    # Copies come first in a list, and say nothing about the cluster to which they all belong.
    n_copies = (distances[:, : snapshot.top] == 0).sum(axis=1)
    columns = (n_copies[:, None] + np.arange(min(_EDGES_PER_ITEM, width))).clip(max=width - 1)
    return np.take_along_axis(lists, columns, axis=1), np.take_along_axis(scores, columns, axis=1)


def _sum_edges_by_group(
    group_of_row: np.ndarray, rows: np.ndarray, lists: np.ndarray, weights: np.ndarray
) -> csr_array:
    """Sum the edges from `rows` to their `lists` into a graph on groups, skipping removed rows."""
    sources, targets = np.broadcast_arrays(group_of_row[rows, None], group_of_row[lists])
    is_live = (sources != REMOVED_MARKER) & (targets != REMOVED_MARKER)
    n_groups = group_of_row.max() + 1
    weights = np.broadcast_to(weights, is_live.shape)[is_live].astype(np.float64)
    return csr_array((weights, (sources[is_live], targets[is_live])), shape=(n_groups, n_groups))


def _bridge_by_input_lists(nodes: StoreNodes, components: np.ndarray) -> csr_array:
    """Link the graph's components by the full neighbour lists from before diffusion."""
    component_of_row = nodes.labels_by_row(components)
    links = _empty_bridge(components)
    for rows, lists, _ in nodes.snapshot.iter_list_blocks(schema.NEIGHBOURS):
        crosses = (component_of_row[lists] != component_of_row[rows, None]).any(axis=1)
        weights = 1 / np.arange(1, lists.shape[1] + 1)
        links += _sum_edges_by_group(component_of_row, rows[crosses], lists[crosses], weights)
    return links + links.T


def _empty_bridge(components: np.ndarray) -> csr_array:
    n_components = components.max() + 1
    return csr_array((n_components, n_components))


def _suggest_count(
    nodes: StoreNodes, hierarchy: ParisHierarchy, seed: int
) -> ClusterCountSuggestion:
    """Suggest a cluster count by the validity indices' vote. A large graph is coarsened first."""
    snapshot = nodes.snapshot
    rows = nodes.rows
    if len(hierarchy) > TUNING.max_paris_vote_nodes:
        groups = hierarchy.level(TUNING.max_paris_vote_nodes // 2)
        coarse_graph = contract_graph(hierarchy.graph, groups)
        coarse_graph.setdiag(_SELF_LOOP_WEIGHT)
        hierarchy = ParisHierarchy.build(coarse_graph, _empty_bridge)
        _, first_nodes = np.unique(groups, return_index=True)
        rows = rows[first_nodes]

    def read_features(voted_nodes: np.ndarray) -> np.ndarray:
        return snapshot[schema.FEATURES].take(rows[voted_nodes])

    has_euclidean_features = schema.FEATURES in snapshot and all(
        measure["metric"] in HASHABLE_METRICS and not measure["missing"]
        for measure in snapshot.record["measures"]
    )
    vote = vote_on_hierarchy(hierarchy, seed, read_features) if has_euclidean_features else None
    return suggest_cluster_count(hierarchy, seed, vote)
