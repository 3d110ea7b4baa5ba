"""Cluster a store by its diffused lists.

Cluster a store, by the method that is asked for.
"""

from dataclasses import asdict
from functools import partial

import numpy as np
from scipy.sparse import csr_array, eye_array

from lcmd_dask.clustering.affinity_propagation import find_exemplars
from lcmd_dask.clustering.elsc_store import cluster_store_by_elsc
from lcmd_dask.clustering.paris import (
    ParisHierarchy,
    contract_graph,
    edge_weights_from_scores,
    symmetrise_graph,
)
from lcmd_dask.clustering.partition import (
    ClusterCountSuggestion,
    Partition,
    cluster_numbers_by_size,
    select_representatives,
)
from lcmd_dask.clustering.points import HASHABLE_METRICS, ResumableRunner, find_distinct_items
from lcmd_dask.clustering.validity import suggest_cluster_count, vote_on_hierarchy
from lcmd_dask.errors import LcmdError
from lcmd_dask.lcmd.embedding import no_embeddings_reason
from lcmd_dask.ranges import floor_power_of_two, split_range
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.settings import ClusterParams
from lcmd_dask.store import Draft, Snapshot, schema
from lcmd_dask.store.clusters import REMOVED_MARKER, ClusterSummary, StoredClusters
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
    kept, count = (sources != REMOVED_MARKER) & (targets != REMOVED_MARKER), nodes.max() + 1
    weights = np.broadcast_to(weights, kept.shape)[kept].astype(np.float64)
    return csr_array((weights, (sources[kept], targets[kept])), shape=(count, count))


def _graph(runner: Runner, snapshot: Snapshot, nodes: np.ndarray) -> csr_array:
    block = floor_power_of_two(_PAIRS_A_TASK / snapshot[schema.RANKS.rows].shape[1], 1, 1 << 15)
    parts = runner.map("link", partial(_heads, snapshot), split_range(snapshot.n_rows, block))
    lists, scores = map(np.concatenate, zip(*parts, strict=True))
    graph = symmetrise_graph(
        _between(nodes, np.arange(snapshot.n_rows), lists, edge_weights_from_scores(scores))
    )
    return graph + _LOOP * eye_array(graph.shape[0])


def _bridge(snapshot: Snapshot, nodes: np.ndarray, components: np.ndarray) -> csr_array:
    """Link components by the whole of the input's lists, which reach where diffusion did not."""
    groups = np.where(nodes == REMOVED_MARKER, REMOVED_MARKER, components[nodes])
    links = csr_array((components.max() + 1,) * 2)
    for rows, lists, _ in snapshot.iter_list_blocks(schema.NEIGHBOURS):
        crossing = (groups[lists] != groups[rows, None]).any(axis=1)
        weights = 1 / np.arange(1, lists.shape[1] + 1)
        links += _between(groups, rows[crossing], lists[crossing], weights)
    return links + links.T


def _features(snapshot: Snapshot, rows: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    return snapshot[schema.FEATURES].take(rows[nodes])


def _suggest(
    snapshot: Snapshot, hierarchy: ParisHierarchy, rows: np.ndarray, seed: int
) -> ClusterCountSuggestion:
    """`rows` has a row of each node."""
    if len(hierarchy) > TUNING.max_paris_vote_nodes:
        groups = hierarchy.level(TUNING.max_paris_vote_nodes // 2)
        coarse = contract_graph(hierarchy.graph, groups)
        coarse.setdiag(_LOOP)
        hierarchy = ParisHierarchy.build(coarse, lambda parts: csr_array((parts.max() + 1,) * 2))
        rows = rows[np.unique(groups, return_index=True)[1]]
    measures = snapshot.record["measures"]
    if schema.FEATURES in snapshot and all(
        measure["metric"] in HASHABLE_METRICS and not measure["missing"] for measure in measures
    ):
        return suggest_cluster_count(
            hierarchy, seed, vote_on_hierarchy(hierarchy, seed, partial(_features, snapshot, rows))
        )
    return suggest_cluster_count(hierarchy, seed)


def cluster_store_by_graph(
    runner: Runner, snapshot: Snapshot, nodes: np.ndarray, rows: np.ndarray, params: ClusterParams
) -> Partition:
    """Clusters of the nodes, by their graph, which this process holds.

    `nodes` has each row's node, which its copies share, and `rows` a row of each node.
    """
    graph, count, suggestion = _graph(runner, snapshot, nodes), params.clusters, None
    hierarchy = ParisHierarchy.build(graph, partial(_bridge, snapshot, nodes))
    if count is None:
        count = (suggestion := _suggest(snapshot, hierarchy, rows, params.seed)).count
    if params.method == "affinity":
        outcome = find_exemplars(runner, snapshot, rows, hierarchy, count, params.seed)
        exemplars, labels = np.unique(outcome.exemplars, return_inverse=True)
        return Partition(labels, exemplars, suggestion, outcome.converged)
    labels = hierarchy.cut(count)[0]
    inside = labels.repeat(np.diff(graph.indptr)) == labels[graph.indices]
    degrees = np.add.reduceat(graph.data * inside, graph.indptr[:-1])
    return Partition(labels, select_representatives(labels, -degrees, count), suggestion)


def cluster_store(
    runner: Runner,
    snapshot: Snapshot,
    params: ClusterParams,
    draft: Draft | None = None,
    origin: str | None = None,
) -> StoredClusters:
    """Clusters numbered from the largest. Messages call the items `origin`, or else the store.

    The `draft` keeps the journal, from which a rerun goes on.
    """
    origin, asked, stages = (
        origin or snapshot.folder.url,
        params.clusters,
        ResumableRunner(runner, draft),
    )
    nodes, rows = find_distinct_items(stages, snapshot)
    if len(rows) == 1:
        raise LcmdError(f"{origin}: all its items are equal, so it has no clusters")
    if asked and asked > len(rows):
        raise LcmdError(
            f"{origin}: has only {len(rows)} distinct points, too few for {asked} clusters"
        )
    ran = "graph" if params.method == "elsc" and no_embeddings_reason(snapshot) else params.method
    if ran == "elsc":
        found = cluster_store_by_elsc(stages, snapshot, nodes, rows, params)
    else:
        found = cluster_store_by_graph(runner, snapshot, nodes, rows, params)
    found = found.renumber(cluster_numbers_by_size(found.labels[nodes[nodes != REMOVED_MARKER]]))
    suggestion = asdict(found.suggestion) if found.suggestion else {"count": asked}
    summary = ClusterSummary(
        params.method,
        suggested=asked is None,
        seed=params.seed,
        converged=found.converged,
        ran=ran,
        min_size=params.min_size,
        **suggestion,
    )
    labels = np.where(nodes == REMOVED_MARKER, REMOVED_MARKER, found.labels[nodes]).astype(np.int32)
    return StoredClusters(summary, labels, asked, rows[found.representatives])
