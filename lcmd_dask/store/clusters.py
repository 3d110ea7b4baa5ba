"""Define the result of a clustering, and read and write it as part of a store.

Every clustering method returns this one type, whether it ran on vectors or on a store. A generation
(one version of a store) keeps the labels and the representatives as two tables, and the summary in
its record (its JSON metadata).
"""

from dataclasses import asdict, dataclass, replace

import numpy as np

from lcmd_dask.store import schema
from lcmd_dask.store.array import StoreArray
from lcmd_dask.store.snapshot import Snapshot
from lcmd_dask.store.table import StoreTable
from lcmd_dask.store.transaction import Draft

# The label of a removed row, and the row of a removed representative.
REMOVED_MARKER = -1
# The label that users see for an item whose cluster is smaller than `min_size`.
UNCLUSTERED = -1
# The tables that hold the labels and the representatives.
_TABLES = (schema.CLUSTERS, schema.EXEMPLARS)
_ROWS_PER_SHARD = 1 << 18


@dataclass(frozen=True)
class ClusterSummary:
    """How a clustering was made. The field names are keys in a store's record."""

    # The method that was requested.
    method: str
    # The number of cluster labels. Updates can add clusters, or remove all members of one.
    count: int
    # Whether the count was suggested, because none was requested.
    suggested: bool
    seed: int
    # The method that ran. ELSC falls back to "graph" on a store without diffused vectors.
    ran: str
    # For a suggested count: the count that each validity index prefers.
    choices: dict[str, int] | None = None
    # False if affinity propagation stopped before its exemplars had settled.
    converged: bool = True
    # Clusters below this size keep their labels, but users see their items as `UNCLUSTERED`.
    min_size: int = 1
    # How well the data support a suggested count, from 0 to 1.
    confidence: float | None = None
    # The best alternatives to a suggested count: one at most half as large, one at least double.
    coarser: int | None = None
    finer: int | None = None


@dataclass(frozen=True)
class ClusterResult:
    """The result of a clustering: a label for each row, and a typical row for each cluster."""

    # In a store, the label of a removed row means nothing.
    labels: np.ndarray
    # If an update has removed a representative, its entry is the removed row or `REMOVED_MARKER`.
    # Stores of format 1 have representatives only under affinity propagation.
    representatives: np.ndarray | None
    summary: ClusterSummary
    # None if the count was suggested. Updates may since have added more clusters.
    requested_count: int | None

    def renumber(self, numbers: np.ndarray) -> "ClusterResult":
        """Return these clusters with cluster c renamed numbers[c]."""
        labels = numbers[self.labels]
        labels[self.labels == REMOVED_MARKER] = REMOVED_MARKER
        representatives = self.representatives
        if representatives is not None:
            representatives = representatives[np.argsort(numbers)]
        return replace(self, labels=labels, representatives=representatives)

    @classmethod
    def read(cls, snapshot: Snapshot) -> "ClusterResult | None":
        """Read a generation's clusters, or return None if it has none."""
        if "clustering" not in snapshot.record:
            return None
        has_representatives = schema.EXEMPLARS in snapshot
        return cls(
            labels=snapshot[schema.CLUSTERS].read(),
            representatives=snapshot[schema.EXEMPLARS].read() if has_representatives else None,
            summary=ClusterSummary(**snapshot.record["clustering"]),
            requested_count=snapshot.record["clusters_asked"],
        )

    def write(self, draft: Draft, snapshot: Snapshot) -> Snapshot:
        """Write these clusters into the draft, and return the snapshot with only these clusters."""
        tables = {}
        for name, values in zip(_TABLES, (self.labels, self.representatives), strict=True):
            if values is None:
                continue
            parts = _reusable_parts(snapshot, name, values)
            new_values = values[sum(map(len, parts)) :]
            if len(new_values):
                array = draft.create_array(name, new_values.shape, "int32", _ROWS_PER_SHARD)
                array.write(0, new_values)
                parts = (*parts, array)
            tables[name] = StoreTable.stack(*parts)
        return without_clusters(snapshot).with_changes(
            tables, clustering=asdict(self.summary), clusters_asked=self.requested_count
        )


def without_clusters(snapshot: Snapshot) -> Snapshot:
    """Return the snapshot without the tables and record entries of its clusters."""
    record = snapshot.record.copy()
    record.pop("clustering", None)
    record.pop("clusters_asked", None)
    return replace(snapshot, record=record).without_tables(lambda name: name in _TABLES)


def _reusable_parts(snapshot: Snapshot, name: str, values: np.ndarray) -> tuple[StoreArray, ...]:
    """Return the arrays of an existing table if an update has only appended to it, or else ().

    Differences that only concern removed rows do not count.
    """
    if name not in snapshot:
        return ()
    # During an update, the snapshot has the new rows but still the old labels.
    has_added_rows = len(snapshot[schema.CLUSTERS]) != snapshot.n_rows
    if not has_added_rows:
        return ()
    old_values = snapshot[name].read()
    if len(old_values) > len(values):
        return ()
    differing = np.flatnonzero(old_values != values[: len(old_values)])
    if name == schema.EXEMPLARS:
        is_stale = (values[differing] != REMOVED_MARKER) | snapshot.is_live(old_values[differing])
    else:
        is_stale = snapshot.is_live(differing)
    return () if is_stale.any() else snapshot[name].parts
