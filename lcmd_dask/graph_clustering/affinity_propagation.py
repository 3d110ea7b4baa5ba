"""Affinity propagation on a store, in rounds: each later one runs on the last one's exemplars."""

import logging
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, shortest_path

from lcmd_dask.compute.runner import Runner
from lcmd_dask.errors import LcmdError
from lcmd_dask.kernels.clustering.affinity_propagation import (
    MAX_PROPAGATION_ITERATIONS,
    ExemplarAssignment,
    SparseSimilarities,
)
from lcmd_dask.kernels.clustering.graphs import contract_graph
from lcmd_dask.kernels.clustering.paris import ParisHierarchy
from lcmd_dask.spans import split_batches
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.tuning import TUNING

log = logging.getLogger(__name__)

_LONGEST_LIST = 100
# An early round's preference, in median similarities: low, for few exemplars.
_EARLY_PREFERENCE = 20
# An early round leaves the next at least this many exemplars for each wanted cluster.
_SPARE = 2
_BRIDGE_WEIGHT = 1e-6


def _costs(sources: np.ndarray, targets: np.ndarray, scores: np.ndarray, size: int) -> coo_array:
    """The logarithm of how far each score falls short of its item's best."""
    best = np.zeros(size, scores.dtype)
    np.maximum.at(best, sources, scores)
    return coo_array((np.log(best[sources]) - np.log(scores), (sources, targets)), (size, size))


def _dense_costs(snapshot: Snapshot, rows: np.ndarray) -> coo_array:
    scores = snapshot[schema.DIFFUSED].take(rows)[:, rows]
    np.fill_diagonal(scores, 0)
    sources, targets = np.nonzero(scores > 0)
    return _costs(sources, targets, scores[sources, targets], len(rows))


def _listed_costs(snapshot: Snapshot, rows: np.ndarray) -> coo_array:
    """Among `rows`, which ascend. Store order keeps most of a list within such a block."""
    span = range(rows[0], rows[-1] + 1)
    head = range(min(snapshot[schema.RANKS.rows].shape[1], _LONGEST_LIST))
    lists = snapshot[schema.RANKS.rows].read(span, head)[rows - span.start]
    scores = snapshot[schema.RANKS.values].read(span, head)[rows - span.start]
    targets = np.searchsorted(rows, lists).clip(max=len(rows) - 1)
    kept = (rows[targets] == lists) & (scores > 0)
    return _costs(np.nonzero(kept)[0], targets[kept], scores[kept], len(rows))


def _early_round(similarities: SparseSimilarities, least: int) -> ExemplarAssignment:
    outcome = similarities.propagate(_EARLY_PREFERENCE * similarities.median)
    return outcome if outcome.count >= least else similarities.search_preference(least)


def _block_round(
    snapshot: Snapshot, share: float, seed: int, rows: np.ndarray
) -> ExemplarAssignment:
    similarities = SparseSimilarities.from_costs(_listed_costs(snapshot, rows), seed)
    return _early_round(similarities, int(np.ceil(share * len(rows))))


@dataclass(frozen=True)
class _Groups:
    """The nodes grouped by exemplar, and the length of each edge between two groups."""

    exemplars: np.ndarray
    of_node: np.ndarray
    lengths: coo_array

    @classmethod
    def of(cls, hierarchy: ParisHierarchy, outcome: ExemplarAssignment) -> "_Groups":
        exemplars, groups = np.unique(outcome.exemplars, return_inverse=True)
        links = contract_graph(hierarchy.graph, groups)
        if connected_components(links)[0] > 1:
            links = links + _BRIDGE_WEIGHT * hierarchy.bridge(groups)
        links = links.tocoo()
        volumes = links.sum(axis=1)
        links.data = 1e-3 - np.log(links.data / np.sqrt(volumes[links.row] * volumes[links.col]))
        return cls(exemplars, groups, links)

    def similarities(self, dense: bool, seed: int) -> SparseSimilarities:
        """Each exemplar speaks for its group, so its row is weighted by the group's size."""
        costs = self.lengths
        if dense:
            paths = shortest_path(costs.tocsr(), "D")
            costs = coo_array(np.minimum(paths, 2 * paths[np.isfinite(paths)].max() + 1))
        sizes = np.bincount(self.of_node)
        weighted = costs.data * sizes[costs.row] / sizes.mean()
        return SparseSimilarities.from_costs(coo_array((weighted, costs.coords), costs.shape), seed)


def _later_round(
    hierarchy: ParisHierarchy, earlier: ExemplarAssignment, clusters: int, seed: int
) -> ExemplarAssignment:
    groups = _Groups.of(hierarchy, earlier)
    dense = earlier.count <= TUNING.max_dense_propagation_nodes
    similarities = groups.similarities(dense, seed)
    if dense or _SPARE * clusters >= earlier.count:
        outcome = similarities.search_preference(clusters)
    else:
        outcome = _early_round(similarities, clusters)
    if dense and outcome.count > clusters:
        outcome = similarities.add_exemplars(None, clusters)
    exemplars = groups.exemplars[outcome.exemplars][groups.of_node]
    return ExemplarAssignment(exemplars, earlier.converged and outcome.converged)


def _first_round(
    runner: Runner, snapshot: Snapshot, rows: np.ndarray, clusters: int, seed: int
) -> ExemplarAssignment:
    if schema.DIFFUSED in snapshot and len(rows) <= TUNING.max_dense_propagation_nodes:
        return SparseSimilarities.from_costs(_dense_costs(snapshot, rows), seed).search_preference(
            clusters
        )
    blocks = split_batches(np.argsort(rows), TUNING.propagation_block_rows)
    block_round = partial(_block_round, snapshot, _SPARE * clusters / len(rows), seed)
    found = runner.map("propagate", block_round, [rows[block] for block in blocks])
    exemplars = np.empty(len(rows), np.int64)
    for block, part in zip(blocks, found, strict=True):
        exemplars[block] = block[part.exemplars]
    return ExemplarAssignment(exemplars, all(part.converged for part in found))


def find_exemplars(
    runner: Runner,
    snapshot: Snapshot,
    rows: np.ndarray,
    hierarchy: ParisHierarchy,
    clusters: int,
    seed: int,
) -> ExemplarAssignment:
    """Each node's exemplar. `rows` has each node's row in the store."""
    outcome = _first_round(runner, snapshot, rows, clusters, seed)
    while (count := outcome.count) > clusters:
        log.info("affinity propagation again, on %s exemplars", f"{count:,}")
        outcome = _later_round(hierarchy, outcome, clusters, seed)
        if outcome.count == count:
            raise LcmdError(
                f"the lists fall into {count:,} unconnected groups, which affinity propagation "
                f"cannot join into {clusters:,} clusters: use --method elsc"
            )
    if not outcome.converged:
        log.warning(
            "affinity propagation did not converge in %d iterations: every item has an exemplar, "
            "but they may be poor ones; --method elsc always finishes",
            MAX_PROPAGATION_ITERATIONS,
        )
    return outcome
