"""Extend a store's clusters to its next generation, so that old items keep their numbers."""

from dataclasses import replace

import numpy as np

from lcmd_dask.kernels.clustering.carrying import distance_to_kth_labelled, find_closed_groups
from lcmd_dask.kernels.clustering.refining import MIN_RELATIVE_CLUSTER_SIZE
from lcmd_dask.kernels.lists import weighted_majority_vote
from lcmd_dask.spans import split_batches
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.store.clusters import REMOVED_MARKER, StoredClusters

_VOTERS = 10
_ROWS_AT_ONCE = 4096
# With fewer items that have a number, a vote would spread a handful over everything.
_LEAST_LABELLED = 0.01


def _voters(snapshot: Snapshot, rows: np.ndarray) -> np.ndarray:
    ranks = snapshot[schema.RANKS.rows]
    return np.vstack(
        [ranks.take(some)[:, :_VOTERS].copy() for some in split_batches(rows, _ROWS_AT_ONCE)]
    )


def _support(snapshot: Snapshot, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The share of each row's labelled voters that have its label."""
    theirs = labels[_voters(snapshot, rows)]
    return (theirs == labels[rows, None]).sum(axis=1) / (theirs >= 0).sum(axis=1).clip(1)


def _unfounded(
    base: Snapshot,
    old: np.ndarray,
    snapshot: Snapshot,
    new: np.ndarray,
    old_rows: np.ndarray,
    rows: np.ndarray,
) -> np.ndarray:
    """Marks the rows that have their labels by id, but whose neighbours no longer share them.

    If the labels fit little better than chance, the ids name other items now, and all are marked.
    """
    before, after = _support(base, old, old_rows[rows]), _support(snapshot, new, rows)
    chance = (np.bincount(new[new >= 0]) / np.count_nonzero(new >= 0))[new[rows]].mean()
    if 2 * (after.mean() - chance) < before.mean() - chance:
        return np.ones(len(rows), bool)
    return (after == 0) & (before > 0)


def _strangers(snapshot: Snapshot, labelled: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Marks the rows that are farther from their nearest labelled item than its own voters are."""
    lists, marks = snapshot.lists(schema.NEIGHBOURS), []
    for some in split_batches(rows, _ROWS_AT_ONCE):
        nearest, distances = lists.take(some)
        first = np.arange(len(some)), labelled[nearest].argmax(axis=1)
        radii = distance_to_kth_labelled(*lists.take(nearest[first]), labelled, _VOTERS)
        marks.append(~labelled[nearest[first]] | (distances[first] > radii))
    return np.concatenate(marks)


def _groups_among(snapshot: Snapshot, rows: np.ndarray, inside: np.ndarray) -> np.ndarray:
    nodes = np.full(snapshot.n_rows, -1, np.int32)
    nodes[rows] = np.arange(len(rows))
    return find_closed_groups(nodes[_voters(snapshot, rows)], inside)


def _found_clusters(snapshot: Snapshot, labels: np.ndarray, rows: np.ndarray, count: int) -> int:
    """Give new numbers, from `count`, to the groups of strangers that are large enough."""
    groups = _groups_among(snapshot, rows, _strangers(snapshot, labels >= 0, rows))
    items, sizes = snapshot.n_items, np.bincount(groups + 1)[1:]
    # Where few items have labels, there are stretches without any by chance.
    least = max(_VOTERS * items / (items - len(rows)), MIN_RELATIVE_CLUSTER_SIZE * items / count)
    large = np.flatnonzero(sizes >= least)
    chosen = np.isin(groups, large)
    labels[rows[chosen]] = count + np.searchsorted(large, groups[chosen])
    return count + len(large)


def _hold_votes(snapshot: Snapshot, labels: np.ndarray, waiting: np.ndarray) -> np.ndarray:
    """Label what leads to a labelled item, through others too. Returns the rows that do not."""
    ranks, before = snapshot.lists(schema.RANKS), -1
    while len(waiting) not in (0, before):
        known, before = labels.copy(), len(waiting)
        for rows in split_batches(waiting, _ROWS_AT_ONCE):
            items, scores = ranks.take(rows)
            labels[rows] = weighted_majority_vote(known[items], scores, _VOTERS)
        waiting = waiting[labels[waiting] < 0]
    return waiting


def extend_clusters(
    base: Snapshot,
    clusters: StoredClusters,
    snapshot: Snapshot,
    old_rows: np.ndarray,
    by_id_alone: np.ndarray,
) -> StoredClusters | None:
    """The clusters for `snapshot`, or None if too few items have a number to go by.

    Row i continues old_rows[i], or is new where that is −1. A new item takes the cluster that its
    list votes for, unless it is one of a group that lies apart, which becomes a cluster.
    """
    labels = np.where(old_rows >= 0, clusters.labels[old_rows], REMOVED_MARKER).astype(np.int32)
    if len(rows := np.flatnonzero(by_id_alone)):
        labels[rows[_unfounded(base, clusters.labels, snapshot, labels, old_rows, rows)]] = (
            REMOVED_MARKER
        )
    kept, count = np.count_nonzero(labels >= 0), clusters.summary.count
    if kept < max(np.count_nonzero(old_rows >= 0) / 2, _LEAST_LABELLED * snapshot.n_items):
        return None
    moved = np.full(len(clusters.labels) + 1, REMOVED_MARKER, np.int32)
    moved[old_rows[labels >= 0]] = np.flatnonzero(labels >= 0)
    if len(waiting := np.flatnonzero(snapshot.live_mask() & (labels < 0))):
        count = _found_clusters(snapshot, labels, waiting, count)
        if len(lost := _hold_votes(snapshot, labels, waiting[labels[waiting] < 0])):
            labels[lost], count = count, count + 1
    exemplars = clusters.exemplars
    if exemplars is not None:
        numbers, firsts = np.unique(labels, return_index=True)
        added = firsts[numbers >= clusters.summary.count]
        exemplars = np.concatenate([moved[exemplars], added], dtype=np.int32)
    return replace(
        clusters, summary=replace(clusters.summary, count=count), labels=labels, exemplars=exemplars
    )
