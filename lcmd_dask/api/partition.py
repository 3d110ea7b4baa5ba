"""A cluster for each item: written to a table, or scored against labels."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Location
from lcmd_dask.spans import spans
from lcmd_dask.store import Snapshot
from lcmd_dask.store.clusters import REMOVED, Clusters

if TYPE_CHECKING:
    import pyarrow

_ROWS_A_BATCH = 1 << 18


@dataclass(frozen=True)
class Clustering:
    """A cluster for each item.

    Attributes
    ----------
    labels
        Cluster numbers from 0, in input order.
    exemplars
        Under affinity propagation, each cluster's exemplar, as a position in `ids`, or −1 if an
        update has removed it.
    choices
        Where the number of clusters was put to the vote, each index's choice.
    converged
        False if affinity propagation stopped before its exemplars had settled.
    """

    labels: np.ndarray
    _ids: np.ndarray | None = field(default=None, repr=False)
    exemplars: np.ndarray | None = None
    choices: dict[str, int] | None = None
    converged: bool = True

    @classmethod
    def of_store(cls, snapshot: Snapshot, clusters: Clusters) -> "Clustering":
        order, exemplars = snapshot.input_order(), clusters.exemplars
        if exemplars is not None:
            positions = np.full(snapshot.rows, REMOVED)
            positions[order] = np.arange(len(order))
            exemplars = np.where(exemplars == REMOVED, REMOVED, positions[exemplars])
        ids, summary = snapshot.ids_of(order), clusters.summary
        return cls(clusters.labels[order], ids, exemplars, summary.choices, summary.converged)

    @classmethod
    def kept_in(cls, snapshot: Snapshot) -> "Clustering | None":
        clusters = Clusters.read(snapshot)
        return cls.of_store(snapshot, clusters) if clusters else None

    @property
    def ids(self) -> np.ndarray:
        """The items' ids as text, in input order."""
        if self._ids is None:
            return np.arange(len(self.labels)).astype(str).astype(object)
        return self._ids

    def evaluate(self, labels: Any) -> dict[str, Any]:
        """NMI, ARI, pairwise F-score and accuracy against labels, given as to `Index.evaluate`."""
        return _evaluate(self.ids, self.labels, labels)

    def export(self, file: Location) -> None:
        """Write a .parquet or .csv file: item, cluster."""
        import pyarrow as pa

        from lcmd_dask.outputs.tables import write_table

        schema = pa.schema({"item": pa.string(), "cluster": pa.int32()})

        def batch(rows: range) -> "pyarrow.Table":
            part = np.arange(rows.start, rows.stop)
            ids = pa.array(part if self._ids is None else self._ids[part]).cast(pa.string())
            return pa.table([ids, self.labels[part]], schema=schema)

        write_table(file, schema, map(batch, spans(len(self.labels), _ROWS_A_BATCH)))


def _evaluate(ids: np.ndarray, clusters: np.ndarray, labels: Any) -> dict[str, Any]:
    from lcmd_dask.inputs.labels import UNLABELLED, class_numbers
    from lcmd_dask.kernels.clustering.scores import clustering_scores

    classes = class_numbers(labels, ids)
    known = classes != UNLABELLED
    return {
        "items": len(ids),
        "labelled": int(known.sum()),
        "clusters": len(np.unique(clusters)),
        "classes": len(np.unique(classes[known])),
        **clustering_scores(classes[known], clusters[known]),
    }


def evaluate_file(file: Location, labels: Any) -> dict[str, Any]:
    """Score a table with the columns item and cluster, whichever tool wrote it."""
    from lcmd_dask.ids import IdList
    from lcmd_dask.inputs.headings import ITEM_HEADINGS
    from lcmd_dask.inputs.tables import read_columns

    ids, names = read_columns(file, {"item": ITEM_HEADINGS, "cluster": ("cluster",)})
    if not len(ids):
        raise LcmdError(f"{file}: has no rows")
    IdList(ids, str(file)).distinct()
    return _evaluate(ids, np.unique(names.astype(str), return_inverse=True)[1], labels)
