"""What carries cluster numbers from one state of a collection to the next.

A label of −1 marks an item that has none yet.

Which row of the last generation each row of the next one continues.

An id alone does not say. Row numbers shift when a row is deleted, and a vector that was computed
again differs a little from what it was, or altogether.

Extend a store's clusters to its next generation, so that old items keep their numbers.

The clusters that a generation keeps: the last one's, extended, or new ones.

The numerics are imported where they are used, so that a store without clusters never loads them.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from lcmd_dask.clustering.paris import MIN_RELATIVE_CLUSTER_SIZE
from lcmd_dask.errors import LcmdError, TransientError
from lcmd_dask.kernels.sparse_rows import weighted_majority_vote
from lcmd_dask.measures.measure import Measure
from lcmd_dask.ranges import split_batches, split_range
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.settings import ClusterParams
from lcmd_dask.store import Draft, Snapshot, schema
from lcmd_dask.store.clusters import REMOVED_MARKER, StoredClusters, without_clusters
from lcmd_dask.store.transaction import open_draft

# Random projections: enough to tell rows apart, and few enough for a k-d tree.
_DIMENSIONS = 8
_SAMPLE = 128
_YARDSTICK_RANK = 10
# A vector that moved by less than this share of the way to its neighbours is the same one.
_SAME = 0.1

_VOTERS = 10
_ROWS_AT_ONCE = 4096
# With fewer items that have a number, a vote would spread a handful over everything.
_LEAST_LABELLED = 0.01

log = logging.getLogger(__name__)


def match_points(
    points: np.ndarray, others: np.ndarray, guesses: np.ndarray, within: float
) -> np.ndarray:
    """For each point, one of the others that lies `within` so far, or −1. Its guess goes first."""
    found = np.where(np.linalg.norm(points - others[guesses], axis=1) <= within, guesses, -1)
    if len(rest := np.flatnonzero(found < 0)):
        # A tree cannot split copies, and would compare each query with them all.
        distinct, firsts = np.unique(others, axis=0, return_index=True)
        nearest = KDTree(distinct).query(points[rest], distance_upper_bound=within + 1e-30)[1]
        found[rest] = np.append(firsts, -1)[nearest]
    return found


def distance_to_kth_labelled(
    nearest: np.ndarray, distances: np.ndarray, labelled: np.ndarray, rank: int
) -> np.ndarray:
    """For each list, the distance to its `rank`-th labelled item, or to its last entry."""
    places = (labelled[nearest].cumsum(axis=1) < rank).sum(axis=1).clip(max=nearest.shape[1] - 1)
    return distances[np.arange(len(distances)), places]


def find_closed_groups(targets: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """The groups among the nodes `inside` that keep to themselves; −1 for all other nodes.

    targets[i] are node i's neighbours, or −1 for one that is no node. A node stays as long as
    most of its neighbours do.
    """
    inside, before = np.append(inside, False), -1
    while before != (before := inside.sum()):
        inside[:-1] &= 2 * inside[targets].sum(axis=1) > targets.shape[1]
    sources, places = np.nonzero(inside[targets] & inside[:-1, None])
    links = csr_array(
        (np.ones(len(sources)), (sources, targets[sources, places])), (len(targets),) * 2
    )
    return np.where(inside[:-1], connected_components(links, directed=False)[1], -1)


def _sketch(snapshot: Snapshot, like: tuple[Measure, ...], rows: np.ndarray) -> np.ndarray:
    """Projections of the features, in the units of the measures `like`."""
    features, fused = snapshot[schema.FEATURES].take(rows), snapshot.fused_metric
    sketch, rng = np.zeros((len(rows), _DIMENSIONS)), np.random.default_rng(0)
    for own, other in zip(snapshot.measures, like, strict=True):
        values = fused.measure_features(own, features).astype(np.float64) * own.unit
        values += np.subtract(own.centre, other.centre)
        directions = rng.standard_normal((own.width, _DIMENSIONS))
        sketch += np.nan_to_num(values, copy=False) @ directions / (other.unit * other.spread)
    return sketch


def _sketches(runner: Runner, snapshot: Snapshot, base: Snapshot, rows: np.ndarray) -> np.ndarray:
    blocks = split_batches(rows, snapshot.plan.block)
    return np.vstack(runner.map("compare", partial(_sketch, snapshot, base.measures), blocks))


def _yardstick(base: Snapshot) -> float:
    """The usual distance between the sketches of two neighbours."""
    rows = np.flatnonzero(base.live_mask())
    rows = rows[:: -(-len(rows) // _SAMPLE)]
    others = base[schema.NEIGHBOURS.rows].take(rows)[:, :_YARDSTICK_RANK][:, -1]
    gaps = np.linalg.norm(
        np.subtract(*(_sketch(base, base.measures, r) for r in (rows, others))), axis=1
    )
    return float(np.median(gaps[gaps > 0])) if gaps.any() else 0.0


def _comparable(base: Snapshot, snapshot: Snapshot) -> bool:
    old, new = ([(m.metric, m.width, m.model) for m in each.measures] for each in (base, snapshot))
    return base.has_features and old == new


def find_predecessors(
    runner: Runner, base: Snapshot, snapshot: Snapshot, dropped: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's row in `base`, or −1; and marks for those that share only their id with it.

    `dropped` are the rows of `base`, ascending, whose items were removed or may have changed.
    """
    live = snapshot.live_mask()
    # An update leaves the old rows where they are.
    ids = snapshot[schema.IDS]
    same = base.n_rows if ids.parts[0] == base[schema.IDS].parts[0] else 0
    moved = (
        base.ids_to_rows(ids.read(span)) for span in split_range(range(same, len(ids)), 1 << 17)
    )
    old_rows = np.where(live, np.concatenate([np.arange(same, dtype=np.int32), *moved]), -1)
    by_id_alone = np.isin(old_rows, dropped)
    arrived = np.flatnonzero(live & (by_id_alone | (old_rows < 0)))
    if len(arrived) and len(dropped) and _comparable(base, snapshot):
        found = match_points(
            _sketches(runner, snapshot, base, arrived),
            _sketches(runner, base, base, dropped),
            np.searchsorted(dropped, old_rows[arrived]),
            _SAME * _yardstick(base),
        )
        arrived, found = arrived[found >= 0], dropped[found[found >= 0]]
        # An id whose vector has gone to another one names a new item.
        old_rows[by_id_alone & np.isin(old_rows, found)] = -1
        old_rows[arrived], by_id_alone[arrived] = found, False
    return old_rows, by_id_alone & (old_rows >= 0)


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


def _params_of(clusters: StoredClusters) -> ClusterParams:
    made = clusters.summary
    return ClusterParams(
        clusters.requested_count, made.method, seed=made.seed, min_size=made.min_size
    )


def _numbered_like(clusters: StoredClusters, earlier: np.ndarray) -> StoredClusters:
    from lcmd_dask.clustering.partition import match_cluster_numbers

    live, exemplars = clusters.labels != REMOVED_MARKER, clusters.exemplars
    numbers = match_cluster_numbers(clusters.labels[live], earlier[live], clusters.summary.count)
    return replace(
        clusters,
        labels=np.where(live, numbers[clusters.labels], REMOVED_MARKER).astype(np.int32),
        exemplars=None if exemplars is None else exemplars[np.argsort(numbers)],
    )


def _warn_of_losses(clusters: StoredClusters, earlier: np.ndarray) -> None:
    old = earlier != REMOVED_MARKER
    if lost := np.count_nonzero(clusters.labels[old] != earlier[old]):
        log.warning(f"{lost:,} of {old.sum():,} earlier items have another cluster number now")


def _warn_of_new(clusters: StoredClusters, first: int) -> None:
    if added := clusters.summary.count - first:
        asked = (
            f", though {clusters.requested_count:,} were asked for"
            if clusters.requested_count
            else ""
        )
        log.warning(
            f"{np.count_nonzero(clusters.labels >= first):,} items fit no cluster and make "
            f"{added:,} more, from number {first}: there are {clusters.summary.count:,} now{asked}"
        )


@dataclass
class ClusterUpdater:
    """Gives the generation after `base` its clusters: as `asked`, or else as `base` has them.

    Clustering afresh must not cost the index, so its error is only noted, as the `failure`.
    """

    runner: Runner
    base: Snapshot | None
    requested_params: ClusterParams | None = None
    error: Exception | None = field(default=None, init=False)

    def attach_clusters(
        self, draft: Draft, snapshot: Snapshot, dropped: np.ndarray | None = None
    ) -> Snapshot:
        """`dropped` are the rows of `base` that were removed or changed; by default any may be."""
        clusters = self._clusters(draft, without_clusters(snapshot), dropped)
        return clusters.write(draft, snapshot) if clusters else without_clusters(snapshot)

    def _clusters(
        self, draft: Draft, snapshot: Snapshot, dropped: np.ndarray | None
    ) -> StoredClusters | None:
        base = self.base
        if not (base and (kept := StoredClusters.read(base))):
            return (
                self._afresh(draft, snapshot, self.requested_params)
                if self.requested_params
                else None
            )

        dropped = np.flatnonzero(base.live_mask()) if dropped is None else np.sort(dropped)
        old_rows, by_id_alone = find_predecessors(self.runner, base, snapshot, dropped)
        earlier = np.where(old_rows >= 0, kept.labels[old_rows], REMOVED_MARKER)
        clusters = extend_clusters(base, kept, snapshot, old_rows, by_id_alone)
        params = self.requested_params or _params_of(kept)
        if clusters and params == replace(_params_of(kept), min_size=params.min_size):
            clusters = replace(
                clusters, summary=replace(clusters.summary, min_size=params.min_size)
            )
            _warn_of_new(clusters, kept.summary.count)
        elif fresh := self._afresh(draft, snapshot, params):
            why = "other clusters are asked for" if clusters else "too few items are as they were"
            log.warning(f"the store is clustered afresh, because {why}")
            clusters = _numbered_like(fresh, earlier)
        if clusters:
            _warn_of_losses(clusters, earlier)
        return clusters

    def _afresh(
        self, draft: Draft, snapshot: Snapshot, params: ClusterParams
    ) -> StoredClusters | None:
        from lcmd_dask.clustering.methods import cluster_store

        try:
            return cluster_store(self.runner, snapshot, params, draft)
        except Exception as error:
            self.error = error
            return None

    def publish_if_requested(self) -> int:
        """For an index that has not changed. Returns the number of the generation to use."""
        assert self.base
        if not self.requested_params:
            return self.base.number
        kept = StoredClusters.read(self.base)
        if not kept or _params_of(kept) != self.requested_params:
            with _drafting(self.base, self.requested_params) as draft:
                clusters = self._clusters(draft, self.base, np.empty(0, np.int32))
                if clusters and not self.error:
                    return _publish(draft, self.base, clusters)
                if not isinstance(self.error, TransientError):
                    draft.abandon()
        return self.base.number


@contextmanager
def _drafting(base: Snapshot, params: ClusterParams) -> Iterator[Draft]:
    identity = ["cluster", asdict(params), without_clusters(base).record["tables"]]
    with open_draft(base.folder, identity, base.number, keep_unfinished=True) as draft:
        try:
            yield draft
        except LcmdError as error:
            if not isinstance(error, TransientError):
                draft.abandon()
            raise


def _publish(draft: Draft, base: Snapshot, clusters: StoredClusters) -> int:
    snapshot = clusters.write(draft, base)
    return draft.publish(snapshot.record, snapshot.tables).number


def _holds(snapshot: Snapshot, clusters: StoredClusters) -> bool:
    kept = StoredClusters.read(snapshot)
    return (
        kept is not None
        and (kept.summary, kept.requested_count) == (clusters.summary, clusters.requested_count)
        and np.array_equal(*(each.labels[snapshot.live_mask()] for each in (kept, clusters)))
        and np.array_equal(kept.exemplars, clusters.exemplars)  # type: ignore[arg-type]
    )


def cluster_and_publish(
    runner: Runner, snapshot: Snapshot, newest: Snapshot, params: ClusterParams
) -> StoredClusters:
    """Cluster a generation, and publish that over the `newest` if it has the same index.

    A store that is busy or read-only is left as it is: the clusters are of use all the same.
    """
    from lcmd_dask.clustering.methods import cluster_store

    draft, refusal = None, f"{newest.folder.url}: has changed since generation {snapshot.number}"
    with ExitStack() as stack:
        if same := without_clusters(newest).tables == without_clusters(snapshot).tables:
            try:
                draft = stack.enter_context(_drafting(newest, params))
            except LcmdError as error:
                refusal = str(error)
        clusters = cluster_store(runner, snapshot, params, draft)
        if same and _holds(newest, clusters):
            if draft:
                draft.abandon()
            return clusters
        try:
            if not draft:
                raise LcmdError(refusal)
            _publish(draft, newest, clusters)
        except LcmdError as error:
            log.warning("the clusters are not kept in the store: %s", error)
    return clusters
