"""The clusters that a generation keeps: the last one's, extended, or new ones.

The numerics are imported where they are used, so that a store without clusters never loads them.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace

import numpy as np

from lcmd_dask.clustering.params import ClusterParams
from lcmd_dask.compute.runner import Runner
from lcmd_dask.errors import LcmdError, TransientError
from lcmd_dask.store import Draft, Snapshot
from lcmd_dask.store.clusters import REMOVED_MARKER, StoredClusters, without_clusters
from lcmd_dask.store.draft import open_draft

log = logging.getLogger(__name__)


def _params_of(clusters: StoredClusters) -> ClusterParams:
    made = clusters.summary
    return ClusterParams(
        clusters.requested_count, made.method, seed=made.seed, min_size=made.min_size
    )


def _numbered_like(clusters: StoredClusters, earlier: np.ndarray) -> StoredClusters:
    from lcmd_dask.kernels.clustering.scores import match_cluster_numbers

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
        from lcmd_dask.clustering.extending import extend_clusters
        from lcmd_dask.clustering.predecessors import find_predecessors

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
