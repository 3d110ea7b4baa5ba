"""An open store."""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lcmd_dask.api.matches import Matches
from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, Location
from lcmd_dask.limits import whole_number
from lcmd_dask.store import Snapshot, Table, schema

if TYPE_CHECKING:
    import dask.array
    import pyarrow

    from lcmd_dask.api.partition import Clustering
    from lcmd_dask.compute.resources import ClientLike
    from lcmd_dask.query import Searcher


def _read_tile(table: Table, block_info: dict[Any, Any]) -> np.ndarray:
    return table.read(*(range(*ends) for ends in block_info[None]["array-location"]))


_NOT_SHOWN = ("tables", "spared", "compacted")


class Index:
    """One generation of a store: the newest, unless another is asked for by number.

    Opening reads only the generation's record. The index goes on showing that generation
    while jobs publish later ones.
    """

    def __init__(self, store: Location, *, generation: int | None = None) -> None:
        self._snapshot = Snapshot.open(Folder.at(store), generation)

    def __len__(self) -> int:
        return self._snapshot.items

    def __repr__(self) -> str:
        snapshot = self._snapshot
        return f"<Index {snapshot.folder.url!r}: {len(self):,} items, generation {snapshot.number}>"

    def _repr_html_(self) -> str:
        from lcmd_dask.api.notebook import index_html

        return index_html(self._snapshot)

    def info(self) -> dict[str, Any]:
        """The settings, the measures with their weights, the neighbourhoods and the costs."""
        record: dict[str, Any] = {
            k: v for k, v in self._snapshot.record.items() if k not in _NOT_SHOWN
        }
        record["patches"] = self._snapshot.patches
        shown = ("name", "metric", "width", "weight", "missing", "model")
        record["measures"] = [{key: m[key] for key in shown} for m in record["measures"]]
        return {"store": self._snapshot.folder.url, "generation": self._snapshot.number, **record}

    @cached_property
    def ids(self) -> np.ndarray:
        """The items' ids as text, in input order."""
        return self._snapshot.ids_of(self._snapshot.input_order())

    def ranks(self) -> tuple[np.ndarray, np.ndarray]:
        """All lists in memory, as two (items, top) arrays: positions in `ids`, and scores."""
        positions, shape = self._snapshot.input_positions(), (len(self), self._snapshot.top)
        items, scores = np.empty(shape, np.int32), np.empty(shape, np.float32)
        for queries, lists, values in self._snapshot.list_blocks(schema.RANKS):
            items[positions[queries]], scores[positions[queries]] = positions[lists], values
        return items, scores

    @cached_property
    def _searcher(self) -> "Searcher":
        from lcmd_dask.query import Searcher

        return Searcher(self._snapshot)

    def query(self, inputs: Any, *, ids: Any = None, top: int | None = None) -> Matches:
        """Rank the collection for items that are not in it.

        `inputs` is as for `index`: vectors for each measure, or images. For a measure that is a
        matrix, a query is a row of its distances to the items, in the order of `ids`. The first
        query reads the search cells, and up to 650 MiB of chunks are kept for later ones.
        """
        return Matches(*self._searcher.query(inputs, ids, top))

    def embeddings(self, inputs: Any = None) -> np.ndarray:
        """Diffused vectors, whose plain cosine has most of the lists' gain: float32 unit rows.

        There is a row for each of `ids`, or else for each of the `inputs`, which are as for
        `query`. Vectors can be compared until the store is rebuilt.
        """
        from lcmd_dask.api.embedding import in_input_order

        if inputs is None:
            return in_input_order(self._snapshot)
        return self._searcher.embed(inputs, None, every=True)[1]

    def lookup(self, ids: Iterable[Any] | str | int, *, top: int | None = None) -> Matches:
        """The stored lists of indexed items."""
        snapshot = self._snapshot
        if top is not None:
            whole_number("--top", top, 1)
        wanted = [ids] if isinstance(ids, str) or not isinstance(ids, Iterable) else ids
        queries = np.array([str(item) for item in wanted], object)
        rows = snapshot.rows_of(queries)
        if (rows < 0).any():
            raise LcmdError(f"{snapshot.folder.url}: has no item {queries[rows < 0][0]!r}")
        cut = np.s_[:, : min(top or snapshot.top, snapshot.top)]
        lists, scores = (snapshot[name].take(rows)[cut] for name in schema.RANKS)
        return Matches(queries, snapshot.ids_of(lists), scores)

    def clusters(self) -> "Clustering | None":
        """The clusters that `cluster` has kept in the store, if any."""
        from lcmd_dask.api.partition import Clustering

        return Clustering.kept_in(self._snapshot)

    def skipped(self) -> dict[str, str]:
        """The ids of the images that could not be used, each with the reason."""
        if schema.SKIPPED_IDS not in self._snapshot:
            return {}
        ids, reasons = self._snapshot[schema.SKIPPED_IDS], self._snapshot[schema.SKIPPED_REASONS]
        return dict(zip(ids.read(), reasons.read(), strict=True))

    def duplicates(
        self,
        file: Location | None = None,
        *,
        threshold: float | None = None,
        client: "ClientLike" = None,
    ) -> "pyarrow.Table":
        """Groups of near-duplicates: item, group and ratio. Also written to `file`, if given.

        `ratio` is the distance to the item's nearest copy over that to its 50th neighbour. By
        default images are compared pixel by pixel, and other items need a ratio that is unlikely
        by chance; a `threshold` on the ratio takes the place of both.
        """
        from lcmd_dask.api.curation import duplicates

        return duplicates(self._snapshot, file, threshold, client)

    def outliers(
        self, file: Location | None = None, *, top: int | None = None, client: "ClientLike" = None
    ) -> "pyarrow.Table":
        """The items that belong nowhere: item and score. Also written to `file`, if given.

        `score` is 0 for an ordinary item, and 1 for one whose 10th neighbour is about as far as
        any item. The table has the items above 1, or else the `top` highest, the farthest first.
        """
        from lcmd_dask.api.curation import outliers

        return outliers(self._snapshot, file, top, client)

    def report(self, file: Location, *, labels: Any = None, client: "ClientLike" = None) -> None:
        """Write one HTML file, which works offline, for looking through the results."""
        from lcmd_dask.report.page import write_report

        write_report(self._snapshot, file, labels, client)

    def matrix(self, name: str = "diffused") -> "dask.array.Array":
        """The n × n `distance`, `affinity` or `diffused` matrix of exact mode, in input order."""
        import dask.array

        if name not in schema.MATRICES:
            raise LcmdError(f"no matrix is called {name!r}; there are {', '.join(schema.MATRICES)}")
        if name not in self._snapshot:
            raise LcmdError(
                f"{self._snapshot.folder.url}: only a build in exact mode has n × n matrices"
            )
        table = self._snapshot[name]
        side = 8 * table.parts[0].chunks[0]
        chunks = dask.array.core.normalize_chunks(side, table.shape)
        meta = np.empty((0, 0), np.float32)
        return dask.array.map_blocks(partial(_read_tile, table), chunks=chunks, meta=meta)

    def evaluate(self, labels: Any) -> dict[str, Any]:
        """Retrieval figures of the `input`'s lists and of the `reranked` ones.

        `labels` is a CSV or Parquet file with the columns item and label, a mapping from id
        to label, or one label for each of `ids`. Unlabelled items are not used as queries.
        """
        from lcmd_dask.api.evaluation import evaluate

        return evaluate(self._snapshot, labels)

    def export(self, file: Location) -> None:
        """Stream the lists to a .parquet or .csv file: query, rank, item, score."""
        import pyarrow as pa

        from lcmd_dask.outputs.tables import RANKS, ranks_table, write_table

        def tables() -> Iterator["pyarrow.Table"]:
            ids = pa.array(self._snapshot[schema.IDS].read(), pa.string())
            for queries, lists, scores in self._snapshot.list_blocks(schema.RANKS):
                yield ranks_table(ids.take(queries), ids.take(lists.ravel()), scores)

        write_table(file, RANKS, tables())

    def export_udlf(self, folder: Location, *, labels: Any = None) -> list[str]:
        """Write the text files that the UDLF framework reads, and return their names."""
        from lcmd_dask.outputs.udlf import export_udlf

        return export_udlf(self._snapshot, folder, labels)
