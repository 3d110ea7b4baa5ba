"""The clusters that a generation may hold."""

from dataclasses import asdict, dataclass, replace

import numpy as np

from lcmd_dask.store import schema
from lcmd_dask.store.arrays import Array
from lcmd_dask.store.draft import Draft
from lcmd_dask.store.snapshot import Snapshot
from lcmd_dask.store.tables import Table

REMOVED = -1
_TABLES = schema.CLUSTERS, schema.EXEMPLARS
_SHARD = 1 << 18


@dataclass(frozen=True)
class ClusterSummary:
    """How the clusters were made.

    `suggested` says that no count was asked for, and `choices` has each index's choice if they
    voted on it.
    """

    method: str
    count: int
    suggested: bool
    seed: int
    choices: dict[str, int] | None = None
    converged: bool = True


@dataclass(frozen=True)
class Clusters:
    """`labels` has a number for each row of the store, which means nothing for a removed row.

    Under affinity propagation, `exemplars` has the row of each cluster's exemplar. One that an
    update has removed is a removed row or `REMOVED`, and a whole cluster may be gone. Updates
    may also have added clusters to the count that was `asked` for, if one was.
    """

    summary: ClusterSummary
    labels: np.ndarray
    asked: int | None
    exemplars: np.ndarray | None = None

    @classmethod
    def read(cls, snapshot: Snapshot) -> "Clusters | None":
        if "clustering" not in snapshot.record:
            return None
        exemplars = snapshot[schema.EXEMPLARS].read() if schema.EXEMPLARS in snapshot else None
        summary = ClusterSummary(**snapshot.record["clustering"])
        asked = snapshot.record.get("clusters_asked", None if summary.suggested else summary.count)
        return cls(summary, snapshot[schema.CLUSTERS].read(), asked, exemplars)

    def _unchanged(self, snapshot: Snapshot) -> tuple[Array, ...]:
        """The parts of the snapshot's labels, if an update has only added to them."""
        if (
            schema.CLUSTERS not in snapshot
            or len(old := snapshot[schema.CLUSTERS]) == snapshot.rows
        ):
            return ()
        differing = np.flatnonzero(old.read() != self.labels[: len(old)])
        return () if snapshot.is_live(differing).any() else old.parts

    def written(self, draft: Draft, snapshot: Snapshot) -> Snapshot:
        """The snapshot with these clusters in place of any others."""
        tables = {}
        for name, values in zip(_TABLES, (self.labels, self.exemplars), strict=True):
            if values is not None:
                shared = self._unchanged(snapshot) if name == schema.CLUSTERS else ()
                if len(new := values[sum(map(len, shared)) :]):
                    (array := draft.array(name, new.shape, "int32", _SHARD)).write(0, new)
                    shared = (*shared, array)
                tables[name] = Table.of(*shared)
        return without_clusters(snapshot).replacing(
            tables, clustering=asdict(self.summary), clusters_asked=self.asked
        )


def without_clusters(snapshot: Snapshot) -> Snapshot:
    record = snapshot.record.copy()
    record.pop("clustering", None)
    record.pop("clusters_asked", None)
    return replace(snapshot, record=record).without(lambda name: name in _TABLES)
