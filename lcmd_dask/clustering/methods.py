"""Cluster a store, by the method that is asked for."""

from dataclasses import asdict

import numpy as np

from lcmd_dask.clustering.hashing import cluster_store_by_elsc
from lcmd_dask.clustering.nodes import ResumableRunner, find_distinct_items
from lcmd_dask.clustering.params import ClusterParams
from lcmd_dask.compute.runner import Runner
from lcmd_dask.errors import LcmdError
from lcmd_dask.graph_clustering.paris import cluster_store_by_graph
from lcmd_dask.kernels.clustering.partitions import cluster_numbers_by_size
from lcmd_dask.lcmd.diffused_vectors import no_embeddings_reason
from lcmd_dask.store import Draft, Snapshot
from lcmd_dask.store.clusters import REMOVED_MARKER, ClusterSummary, StoredClusters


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
