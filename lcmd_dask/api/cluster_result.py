"""A cluster for each item: written to a table, or scored against labels."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Location
from lcmd_dask.ranges import split_range
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.store.clusters import REMOVED_MARKER, UNCLUSTERED, StoredClusters

if TYPE_CHECKING:
    import pyarrow

    from lcmd_dask.clustering.partition import Partition
    from lcmd_dask.pipeline.collection import Collection


_ROWS_A_BATCH = 1 << 18


@dataclass(frozen=True)
class Clustering:
    """A cluster for each item.

    Attributes
    ----------
    labels
        Cluster numbers from 0, in input order; −1 for an item whose cluster is under `min_size`.
    method
        The one that ran: elsc, graph or affinity.
    confidence
        Where the number of clusters was suggested: from 0 to 1, how clearly the numbers within a
        factor of 1.5 of it beat all others.
    coarser, finer
        Then also the best number that is at most half, and at least twice, as large; or None.
    choices
        Then also the number that each of three classic validity indices prefers, up to 200.
    exemplars
        Under affinity propagation, each cluster's exemplar, as a position in `ids`, or −1 if an
        update has removed it.
    converged
        False if affinity propagation stopped before its exemplars had settled.
    """

    labels: np.ndarray
    _ids: np.ndarray | None = field(default=None, repr=False)
    exemplars: np.ndarray | None = None
    choices: dict[str, int] | None = None
    converged: bool = True
    method: str = "elsc"
    confidence: float | None = None
    coarser: int | None = None
    finer: int | None = None
    _representatives: np.ndarray | None = field(default=None, repr=False)
    # The store that was clustered, if it has images: it knows the ids of those in archives.
    _snapshot: Snapshot | None = field(default=None, repr=False)
    # If the items came from a sorted or filtered DataFrame, a digest of its index.
    _frame_index: str | None = field(default=None, repr=False)

    @classmethod
    def from_partition(
        cls, found: "Partition", collection: "Collection", min_size: int = 1
    ) -> "Clustering":
        said = asdict(found.suggestion) if found.suggestion else {}
        said.pop("count", None)
        labels = _without_small(found.labels, min_size)
        return cls(
            labels,
            collection.read_ids(),
            _representatives=found.representatives,
            _frame_index=collection.frame_index,
            **said,
        )

    @classmethod
    def from_store(
        cls, snapshot: Snapshot, clusters: StoredClusters, persistent: bool = True
    ) -> "Clustering":
        """A store that is not `lasting` is about to be deleted."""
        order, members, made = snapshot.input_order(), clusters.exemplars, clusters.summary
        if members is not None:
            positions = np.full(snapshot.n_rows, REMOVED_MARKER, np.int32)
            positions[order] = np.arange(len(order))
            members = np.where(members == REMOVED_MARKER, REMOVED_MARKER, positions[members])
        return cls(
            _without_small(clusters.labels[order], made.min_size),
            snapshot.rows_to_ids(order),
            members if made.ran == "affinity" else None,
            made.choices,
            made.converged,
            made.ran,
            made.confidence,
            made.coarser,
            made.finer,
            members,
            snapshot if persistent and schema.IMAGE_PATHS in snapshot else None,
            snapshot.record["frame_index"],
        )

    @classmethod
    def read_stored(cls, snapshot: Snapshot) -> "Clustering | None":
        clusters = StoredClusters.read(snapshot)
        return cls.from_store(snapshot, clusters) if clusters else None

    @property
    def ids(self) -> np.ndarray:
        """The items' ids as text, in input order."""
        if self._ids is None:
            return np.arange(len(self.labels)).astype(str).astype(object)
        return self._ids

    @property
    def count(self) -> int:
        """How many clusters have items."""
        return int(np.count_nonzero(np.bincount(self.labels + 1)[1:]))

    @property
    def representatives(self) -> np.ndarray:
        """For each cluster number, a typical member as a position in `ids`; −1 if it has none.

        Where an update has removed the one that was chosen, it is the first member.
        """
        numbers, firsts = np.unique(self.labels, return_index=True)
        members = np.full(numbers[-1] + 2, -1)
        members[numbers] = firsts
        if (chosen := self._representatives) is not None:
            holds = np.flatnonzero((chosen >= 0) & (self.labels[chosen] == np.arange(len(chosen))))
            members[holds] = chosen[holds]
        return members[:-1]

    def evaluate(self, labels: Any) -> dict[str, Any]:
        """NMI, ARI, pairwise F-score and accuracy against labels, given as to `Index.evaluate`.

        An item in no cluster counts as a cluster of its own.
        """
        return _evaluate(self.ids, self.labels, labels, self._snapshot, self._frame_index)

    def _batches(self) -> Iterator["pyarrow.Table"]:
        import pyarrow as pa

        for rows in split_range(max(len(self.labels), 1), _ROWS_A_BATCH):
            part = np.arange(rows.start, min(rows.stop, len(self.labels)))
            ids = pa.array(part if self._ids is None else self._ids[part]).cast(pa.string())
            yield pa.table({"item": ids, "cluster": pa.array(self.labels[part], pa.int32())})

    def table(self) -> "pyarrow.Table":
        """The columns item and cluster."""
        import pyarrow as pa

        return pa.concat_tables(self._batches())

    def export(self, file: Location) -> None:
        """Write that table to a .parquet or .csv file."""
        from lcmd_dask.io.writers import write_table

        write_table(file, next(self._batches()).schema, self._batches())


def _without_small(labels: np.ndarray, least: int) -> np.ndarray:
    if least == 1:
        return labels
    return np.where(np.bincount(labels)[labels] < least, UNCLUSTERED, labels)


def _evaluate(
    ids: np.ndarray,
    clusters: np.ndarray,
    labels: Any,
    snapshot: Snapshot | None = None,
    frame_index: str | None = None,
) -> dict[str, Any]:
    from lcmd_dask.clustering.partition import clustering_scores
    from lcmd_dask.images.annotations import resolve_packed_labels
    from lcmd_dask.images.archives import KnownImages
    from lcmd_dask.io.labels import UNLABELLED, read_labels

    images = None if snapshot is None else KnownImages(snapshot.iter_image_files)
    classes = read_labels(resolve_packed_labels(labels, images), ids, frame_index)[0]
    known, alone = classes != UNLABELLED, clusters == UNCLUSTERED
    apart = np.where(alone, clusters.max() + alone.cumsum(), clusters)
    return {
        "items": len(ids),
        "labelled": int(known.sum()),
        "clusters": len(np.unique(clusters[~alone])),
        "classes": len(np.unique(classes[known])),
        **clustering_scores(classes[known], apart[known]),
    }


def evaluate_clusters_file(file: Location, labels: Any) -> dict[str, Any]:
    """Score a table with the columns item and cluster, whichever tool wrote it."""
    from lcmd_dask.ids import IdList
    from lcmd_dask.io.columns import load_argument
    from lcmd_dask.io.headings import ColumnRole
    from lcmd_dask.io.tables import InputTable

    table = load_argument(file, "clusters", ColumnRole("cluster", ["cluster"])).data
    positions = (
        (table.find_ids(), table.find("cluster")) if isinstance(table, InputTable) else (None, None)
    )
    if None in positions:
        raise LcmdError(f"{file}: needs a header with the columns item and cluster")
    ids, names = (
        table.ids(position, noun).to_numpy(zero_copy_only=False)
        for position, noun in zip(positions, ("item", "cluster"), strict=True)
    )
    if not len(ids):
        raise LcmdError(f"{file}: has no rows")
    IdList(ids, str(file)).require_unique()
    numbers = np.unique(names.astype(str), return_inverse=True)[1]
    return _evaluate(ids, np.where(names == "-1", UNCLUSTERED, numbers), labels)
