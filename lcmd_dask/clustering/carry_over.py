"""Carry a store's cluster numbers over to its next generation, and place the new items.

A generation is one published version of a store, and `base` is always the previous one. First,
`find_predecessors` finds for each row the row of `base` that held the same item. It uses both ids
and vectors, because ids that are row numbers shift when a row is deleted, and a recomputed vector
may differ slightly or completely. Then `extend_clusters` gives each row its predecessor's label.
The other rows are labelled by a vote among the first ten labelled entries of their re-ranked lists.
A label of −1 (`REMOVED_MARKER`) means that a row is removed or has no label yet.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from lcmd_dask.clustering.paris import MIN_RELATIVE_CLUSTER_SIZE
from lcmd_dask.kernels.sparse_rows import weighted_majority_vote
from lcmd_dask.measures.measure import Measure
from lcmd_dask.ranges import split_batches, split_range
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.store.clusters import REMOVED_MARKER, ClusterResult

# Vectors are compared by a *sketch* of this many random projections: enough to tell rows apart,
# and few enough for a k-d tree.
_SKETCH_DIMENSIONS = 8
# The usual distance between neighbours is measured at this rank, on this many rows.
_NEIGHBOUR_RANK = 10
_NEIGHBOUR_SAMPLE_SIZE = 128
# A vector that has moved by less than this fraction of that distance is still the same item.
_MAX_RELATIVE_MOVE = 0.1

# A row's *voters* are this many entries at the start of its re-ranked list.
_VOTERS = 10
# If a smaller share of the items keeps a label, the clusters are not carried over, because voting
# would spread those few labels over everything.
_MIN_LABELLED_SHARE = 0.01
# The numbers of lists and of ids that are read at a time.
_LISTS_PER_BATCH = 4096
_IDS_PER_BATCH = 1 << 17


class Predecessors(NamedTuple):
    """For each row of a generation, the row of the previous one that held the same item."""

    # The previous row, or −1 if the item is new or removed.
    rows: np.ndarray
    # Marks the rows that have their predecessor's id, but whose vector was not matched with it.
    by_id_only: np.ndarray

    def carry_labels(self, old_labels: np.ndarray) -> np.ndarray:
        """Give each row the label of its predecessor, or −1."""
        return np.where(self.rows >= 0, old_labels[self.rows], REMOVED_MARKER)


def find_predecessors(
    runner: Runner, base: Snapshot, snapshot: Snapshot, dropped: np.ndarray
) -> Predecessors:
    """Match the rows of `snapshot` with those of `base`, by vector if possible and else by id.

    `dropped` holds, in ascending order, the rows of `base` that were removed or may have changed.
    """
    live = snapshot.live_mask()
    old_rows = np.where(live, _match_ids(base, snapshot), -1)
    by_id_only = np.isin(old_rows, dropped)
    new_or_changed = np.flatnonzero(live & (by_id_only | (old_rows < 0)))
    if len(new_or_changed) and len(dropped) and _have_comparable_features(base, snapshot):
        matches = match_points(
            _sketch_in_blocks(runner, snapshot, base, new_or_changed),
            _sketch_in_blocks(runner, base, base, dropped),
            guesses=np.searchsorted(dropped, old_rows[new_or_changed]),
            radius=_MAX_RELATIVE_MOVE * _usual_neighbour_distance(base),
        )
        matched = new_or_changed[matches >= 0]
        matched_old_rows = dropped[matches[matches >= 0]]
        # An old row that was matched by vector cannot also be a predecessor by id alone.
        old_rows[by_id_only & np.isin(old_rows, matched_old_rows)] = -1
        old_rows[matched] = matched_old_rows
        by_id_only[matched] = False
    return Predecessors(old_rows, by_id_only & (old_rows >= 0))


def _match_ids(base: Snapshot, snapshot: Snapshot) -> np.ndarray:
    """Return the row of `base` that has each row's id, or −1."""
    ids = snapshot[schema.IDS]
    # An update, unlike a rebuild, leaves the old rows where they are.
    n_unmoved = base.n_rows if ids.parts[0] == base[schema.IDS].parts[0] else 0
    batches = split_range(range(n_unmoved, len(ids)), _IDS_PER_BATCH)
    looked_up = [base.ids_to_rows(ids.read(batch)) for batch in batches]
    return np.concatenate([np.arange(n_unmoved, dtype=np.int32), *looked_up])


def _have_comparable_features(base: Snapshot, snapshot: Snapshot) -> bool:
    old = [(measure.metric, measure.width, measure.model) for measure in base.measures]
    new = [(measure.metric, measure.width, measure.model) for measure in snapshot.measures]
    return base.has_features and old == new


def _sketch_in_blocks(
    runner: Runner, snapshot: Snapshot, base: Snapshot, rows: np.ndarray
) -> np.ndarray:
    blocks = split_batches(rows, snapshot.plan.block)
    return np.vstack(runner.map("compare", partial(_sketch, snapshot, base.measures), blocks))


def _sketch(snapshot: Snapshot, base_measures: tuple[Measure, ...], rows: np.ndarray) -> np.ndarray:
    """Project the features of `rows` randomly, centred and scaled as in the base generation."""
    features = snapshot[schema.FEATURES].take(rows)
    metric = snapshot.fused_metric
    rng = np.random.default_rng(0)
    sketch = np.zeros((len(rows), _SKETCH_DIMENSIONS))
    for measure, base_measure in zip(snapshot.measures, base_measures, strict=True):
        values = metric.measure_features(measure, features).astype(np.float64) * measure.unit
        values += np.subtract(measure.centre, base_measure.centre)
        directions = rng.standard_normal((measure.width, _SKETCH_DIMENSIONS))
        base_scale = base_measure.unit * base_measure.spread
        sketch += np.nan_to_num(values, copy=False) @ directions / base_scale
    return sketch


def _usual_neighbour_distance(base: Snapshot) -> float:
    """Estimate the median distance between the sketches of an item and of its 10th neighbour."""
    rows = np.flatnonzero(base.live_mask())
    rows = rows[:: math.ceil(len(rows) / _NEIGHBOUR_SAMPLE_SIZE)]
    neighbours = base[schema.NEIGHBOURS.rows].take(rows)[:, :_NEIGHBOUR_RANK][:, -1]
    differences = _sketch(base, base.measures, rows) - _sketch(base, base.measures, neighbours)
    distances = np.linalg.norm(differences, axis=1)
    return float(np.median(distances[distances > 0])) if distances.any() else 0.0


def match_points(
    points: np.ndarray, candidates: np.ndarray, guesses: np.ndarray, radius: float
) -> np.ndarray:
    """Return for each point the index of a candidate within `radius`, or −1.

    Point i gets guesses[i] if that candidate is near enough, and otherwise the nearest one.
    """
    is_guess_near = np.linalg.norm(points - candidates[guesses], axis=1) <= radius
    matches = np.where(is_guess_near, guesses, -1)
    unmatched = np.flatnonzero(matches < 0)
    if len(unmatched):
        # Drop duplicates, because a tree cannot split them and would compare a query with them all.
        distinct, firsts = np.unique(candidates, axis=0, return_index=True)
        # The bound is exclusive, and the radius may be 0.
        _, nearest = KDTree(distinct).query(points[unmatched], distance_upper_bound=radius + 1e-30)
        # The tree reports "none" as one past the last index.
        matches[unmatched] = np.append(firsts, -1)[nearest]
    return matches


def extend_clusters(
    base: Snapshot, clusters: ClusterResult, snapshot: Snapshot, predecessors: Predecessors
) -> ClusterResult | None:
    """Extend the clusters of `base` to `snapshot`, or return None if too few items keep a label.

    A new item takes the cluster that its list votes for. A large enough group of new items that
    lies apart from the old ones becomes a new cluster instead.
    """
    old_rows = predecessors.rows
    labels = predecessors.carry_labels(clusters.labels).astype(np.int32)
    changed = np.flatnonzero(predecessors.by_id_only)
    if len(changed):
        old_support = _voter_support(base, clusters.labels, old_rows[changed])
        labels[changed[_have_lost_support(snapshot, labels, changed, old_support)]] = REMOVED_MARKER
    min_labelled = max(np.count_nonzero(old_rows >= 0) / 2, _MIN_LABELLED_SHARE * snapshot.n_items)
    if np.count_nonzero(labels >= 0) < min_labelled:
        return None
    # The extra last entry maps `REMOVED_MARKER` to itself.
    new_row_of_old = np.full(len(clusters.labels) + 1, REMOVED_MARKER, np.int32)
    new_row_of_old[old_rows[labels >= 0]] = np.flatnonzero(labels >= 0)

    count = _label_new_rows(snapshot, labels, clusters.summary.count)

    representatives = clusters.representatives
    if representatives is not None:
        # A new cluster is represented by its first row.
        numbers, first_rows = np.unique(labels, return_index=True)
        added = first_rows[numbers >= clusters.summary.count]
        representatives = np.concatenate([new_row_of_old[representatives], added], dtype=np.int32)
    summary = replace(clusters.summary, count=count)
    return replace(clusters, labels=labels, representatives=representatives, summary=summary)


def _read_voters(snapshot: Snapshot, rows: np.ndarray) -> np.ndarray:
    lists = snapshot[schema.RANKS.rows]
    batches = split_batches(rows, _LISTS_PER_BATCH)
    return np.vstack([lists.take(batch)[:, :_VOTERS].copy() for batch in batches])


def _voter_support(snapshot: Snapshot, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the share of each row's labelled voters that have the row's own label."""
    voter_labels = labels[_read_voters(snapshot, rows)]
    n_agreeing = (voter_labels == labels[rows, None]).sum(axis=1)
    return n_agreeing / (voter_labels >= 0).sum(axis=1).clip(1)


def _have_lost_support(
    snapshot: Snapshot, labels: np.ndarray, rows: np.ndarray, old_support: np.ndarray
) -> np.ndarray:
    """Mark the `rows`, labelled by id alone, whose voters no longer share their label.

    If the mean support has lost over half of its lead over chance, the ids probably name other
    items now, so mark all the rows.
    """
    support = _voter_support(snapshot, labels, rows)
    cluster_shares = np.bincount(labels[labels >= 0]) / np.count_nonzero(labels >= 0)
    chance = cluster_shares[labels[rows]].mean()
    if 2 * (support.mean() - chance) < old_support.mean() - chance:
        return np.ones(len(rows), bool)
    return (support == 0) & (old_support > 0)


def _label_new_rows(snapshot: Snapshot, labels: np.ndarray, count: int) -> int:
    """Label every live row that has no label, in place, and return the new `count` of clusters.

    The rows that no vote reaches form one more cluster.
    """
    rows = np.flatnonzero(snapshot.live_mask() & (labels < 0))
    if not len(rows):
        return count
    count = _add_novel_clusters(snapshot, labels, rows, count)
    unreached = _spread_labels(snapshot, labels, rows[labels[rows] < 0])
    if len(unreached):
        labels[unreached] = count
        count += 1
    return count


def _add_novel_clusters(
    snapshot: Snapshot, labels: np.ndarray, rows: np.ndarray, count: int
) -> int:
    """Make a cluster of each large group of novel `rows` that mostly list each other.

    `_are_novel` says which rows are novel. Return the new `count` of clusters.
    """
    is_novel = _are_novel(snapshot, labels >= 0, rows)
    position_of_row = np.full(snapshot.n_rows, -1, np.int32)
    position_of_row[rows] = np.arange(len(rows))
    groups = find_closed_groups(position_of_row[_read_voters(snapshot, rows)], is_novel)
    sizes = np.bincount(groups + 1)[1:]
    n_items = snapshot.n_items
    # The fewer items have labels, the larger an unlabelled group can be by chance.
    size_by_chance = _VOTERS * n_items / (n_items - len(rows))
    min_size = max(size_by_chance, MIN_RELATIVE_CLUSTER_SIZE * n_items / count)
    large_groups = np.flatnonzero(sizes >= min_size)
    in_large_group = np.isin(groups, large_groups)
    labels[rows[in_large_group]] = count + np.searchsorted(large_groups, groups[in_large_group])
    return count + len(large_groups)


def _are_novel(snapshot: Snapshot, is_labelled: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Mark the rows that lie outside the neighbourhood of their nearest labelled item.

    That neighbourhood reaches the item's 10th labelled neighbour. A row that lists no labelled item
    is novel too.
    """
    lists = snapshot.lists(schema.NEIGHBOURS)
    masks = []
    for batch in split_batches(rows, _LISTS_PER_BATCH):
        neighbours, distances = lists.take(batch)
        first_labelled = (np.arange(len(batch)), is_labelled[neighbours].argmax(axis=1))
        nearest = neighbours[first_labelled]
        radii = _neighbourhood_radii(*lists.take(nearest), is_labelled)
        masks.append(~is_labelled[nearest] | (distances[first_labelled] > radii))
    return np.concatenate(masks)


def _neighbourhood_radii(
    neighbours: np.ndarray, distances: np.ndarray, is_labelled: np.ndarray
) -> np.ndarray:
    """Return each list's distance to its 10th labelled entry, or else to its last entry."""
    columns = (is_labelled[neighbours].cumsum(axis=1) < _VOTERS).sum(axis=1)
    return distances[np.arange(len(distances)), columns.clip(max=neighbours.shape[1] - 1)]


def find_closed_groups(targets: np.ndarray, is_candidate: np.ndarray) -> np.ndarray:
    """Find the groups of candidate nodes that mostly list each other. Other nodes get −1.

    targets[i] holds node i's neighbours, with −1 for any that is not a node. Candidates are dropped
    until most neighbours of each remaining one remain too. The groups are the connected components
    of what is left.
    """
    # The extra last entry is the one that a target of −1 selects.
    remains = np.append(is_candidate, False)
    previous_count = -1
    while remains.sum() != previous_count:
        previous_count = remains.sum()
        remains[:-1] &= 2 * remains[targets].sum(axis=1) > targets.shape[1]
    sources, columns = np.nonzero(remains[targets] & remains[:-1, None])
    n = len(targets)
    links = csr_array((np.ones(len(sources)), (sources, targets[sources, columns])), (n, n))
    _, components = connected_components(links, directed=False)
    return np.where(remains[:-1], components, -1)


def _spread_labels(snapshot: Snapshot, labels: np.ndarray, unlabelled: np.ndarray) -> np.ndarray:
    """Label rows in place by rounds of votes, and return the rows that no label reaches."""
    lists = snapshot.lists(schema.RANKS)
    while len(unlabelled):
        previous_labels = labels.copy()
        for batch in split_batches(unlabelled, _LISTS_PER_BATCH):
            neighbours, scores = lists.take(batch)
            labels[batch] = weighted_majority_vote(previous_labels[neighbours], scores, _VOTERS)
        is_unlabelled = labels[unlabelled] < 0
        if is_unlabelled.all():
            break
        unlabelled = unlabelled[is_unlabelled]
    return unlabelled
