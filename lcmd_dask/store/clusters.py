"""The clusters that a generation may hold."""

from dataclasses import asdict, dataclass, replace

import numpy as np

from lcmd_dask.store import schema
from lcmd_dask.store.array import StoreArray
from lcmd_dask.store.snapshot import Snapshot
from lcmd_dask.store.table import StoreTable
from lcmd_dask.store.transaction import Draft

REMOVED_MARKER = UNCLUSTERED = -1
_TABLES = schema.CLUSTERS, schema.EXEMPLARS
_SHARD = 1 << 18


@dataclass(frozen=True)
class ClusterSummary:
    """How the clusters were made.

    `method` was asked for, and `ran` is the one that ran. `suggested` says that no count was asked
    for; the fields of a `ClusterCountSuggestion` then say more. Clusters under `min_size` are shown as none.
    """

    method: str
    count: int
    suggested: bool
    seed: int
    ran: str
    choices: dict[str, int] | None = None
    converged: bool = True
    min_size: int = 1
    confidence: float | None = None
    coarser: int | None = None
    finer: int | None = None


@dataclass(frozen=True)
class StoredClusters:
    """`labels` has a number for each row of the store, which means nothing for a removed row.

    `exemplars` has the row of each cluster's representative; format 1 has them only under affinity
    propagation. One that an update has removed is a removed row or `REMOVED_MARKER`, and a whole cluster
    may be gone. Updates may also have added clusters to the count that was `asked` for, if one was.
    """

    summary: ClusterSummary
    labels: np.ndarray
    requested_count: int | None
    exemplars: np.ndarray | None = None

    @classmethod
    def read(cls, snapshot: Snapshot) -> "StoredClusters | None":
        if "clustering" not in snapshot.record:
            return None
        exemplars = snapshot[schema.EXEMPLARS].read() if schema.EXEMPLARS in snapshot else None
        summary = ClusterSummary(**snapshot.record["clustering"])
        asked = snapshot.record["clusters_asked"]
        return cls(summary, snapshot[schema.CLUSTERS].read(), asked, exemplars)

    def _unchanged(
        self, snapshot: Snapshot, name: str, values: np.ndarray
    ) -> tuple[StoreArray, ...]:
        """The parts of one of the snapshot's tables, if an update has only added to its values."""
        if name not in snapshot or len(snapshot[schema.CLUSTERS]) == snapshot.n_rows:
            return ()
        if len(old := snapshot[name].read()) > len(values):
            return ()
        differing = np.flatnonzero(old != values[: len(old)])
        if name == schema.EXEMPLARS:
            stale = (values[differing] != REMOVED_MARKER) | snapshot.is_live(old[differing])
        else:
            stale = snapshot.is_live(differing)
        return () if stale.any() else snapshot[name].parts

    def write(self, draft: Draft, snapshot: Snapshot) -> Snapshot:
        """The snapshot with these clusters in place of any others."""
        tables = {}
        for name, values in zip(_TABLES, (self.labels, self.exemplars), strict=True):
            if values is not None:
                shared = self._unchanged(snapshot, name, values)
                if len(new := values[sum(map(len, shared)) :]):
                    (array := draft.create_array(name, new.shape, "int32", _SHARD)).write(0, new)
                    shared = (*shared, array)
                tables[name] = StoreTable.stack(*shared)
        return without_clusters(snapshot).with_changes(
            tables, clustering=asdict(self.summary), clusters_asked=self.requested_count
        )


def without_clusters(snapshot: Snapshot) -> Snapshot:
    record = snapshot.record.copy()
    record.pop("clustering", None)
    record.pop("clusters_asked", None)
    return replace(snapshot, record=record).without_tables(lambda name: name in _TABLES)
