"""An open store."""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lcmd_dask.api.matches import Matches
from lcmd_dask.errors import LcmdError
from lcmd_dask.limits import whole_number
from lcmd_dask.storage import Folder, Location
from lcmd_dask.store.arrays import Table
from lcmd_dask.store.contents import MATRICES, Contents

if TYPE_CHECKING:
    import dask.array
    import pyarrow
    from distributed import Client

    from lcmd_dask.api.partition import Clustering
    from lcmd_dask.api.querying import Searcher


def _read_tile(table: Table, block_info: dict[Any, Any]) -> np.ndarray:
    return table.read(*(range(*ends) for ends in block_info[None]["array-location"]))


class Index:
    """One generation of a store: the newest, unless another is asked for by number.

    Opening reads only the generation's record. The index goes on showing that generation
    while jobs publish later ones.
    """

    def __init__(self, store: Location, *, generation: int | None = None) -> None:
        self._contents = Contents.open(Folder.at(store), generation)

    def __len__(self) -> int:
        return self._contents.record["items"]

    def __repr__(self) -> str:
        contents = self._contents
        return f"<Index {contents.folder.url!r}: {len(self):,} items, generation {contents.number}>"

    def _repr_html_(self) -> str:
        from lcmd_dask.api.notebook import index_html

        return index_html(self._contents)

    def info(self) -> dict[str, Any]:
        """The settings, the measures with their weights, the neighbourhoods and the costs."""
        record = {k: v for k, v in self._contents.record.items() if k not in ("tables", "spared")}
        shown = ("name", "metric", "width", "weight", "missing", "model")
        record["measures"] = [{key: m[key] for key in shown} for m in record["measures"]]
        return {"store": self._contents.folder.url, "generation": self._contents.number, **record}

    @cached_property
    def ids(self) -> np.ndarray:
        """The items' ids as text, in input order."""
        return self._contents["ids"].take(self._contents.input_order())

    def ranks(self) -> tuple[np.ndarray, np.ndarray]:
        """All lists in memory, as two (items, top) arrays: positions in `ids`, and scores."""
        order = self._contents.input_order()
        positions = np.empty(self._contents.rows, np.int32)
        positions[order] = np.arange(len(order))
        shape = (len(order), self._contents.top)
        items, scores = np.empty(shape, np.int32), np.empty(shape, np.float32)
        for queries, lists, values in self._contents.lists("rank"):
            items[positions[queries]], scores[positions[queries]] = positions[lists], values
        return items, scores

    @cached_property
    def _searcher(self) -> "Searcher":
        from lcmd_dask.api.querying import Searcher

        return Searcher(self._contents)

    def query(self, inputs: Any, *, ids: Any = None, top: int | None = None) -> Matches:
        """Rank the collection for items that are not in it.

        `inputs` is as for `index`: vectors for each measure, or images. For a measure that is a
        matrix, a query is a row of its distances to the items, in the order of `ids`. The first
        query reads the search cells, and up to 600 MiB of chunks are kept for later ones.
        """
        return Matches(*self._searcher.query(inputs, ids, top))

    def lookup(self, ids: Iterable[Any] | str | int, *, top: int | None = None) -> Matches:
        """The stored lists of indexed items."""
        contents = self._contents
        if top is not None:
            whole_number("--top", top, 1)
        wanted = [ids] if isinstance(ids, str) or not isinstance(ids, Iterable) else ids
        queries = np.array([str(item) for item in wanted], object)
        rows = contents.rows_of(queries)
        if (rows < 0).any():
            raise LcmdError(f"{contents.folder.url}: has no item {queries[rows < 0][0]!r}")
        cut = np.s_[:, : min(top or contents.top, contents.top)]
        lists, scores = (contents[name].take(rows)[cut] for name in ("rank_rows", "rank_scores"))
        return Matches(queries, contents["ids"].take(lists.ravel()).reshape(lists.shape), scores)

    def clusters(self) -> "Clustering | None":
        """The clusters that `cluster` has kept in the store, if any."""
        from lcmd_dask.api.partition import Clustering

        return Clustering.kept_in(self._contents)

    def skipped(self) -> dict[str, str]:
        """The ids of the images that could not be used, each with the reason."""
        if "skipped_ids" not in self._contents:
            return {}
        ids, reasons = (self._contents[f"skipped_{name}"].read() for name in ("ids", "reasons"))
        return dict(zip(ids, reasons, strict=True))

    def duplicates(
        self,
        file: Location | None = None,
        *,
        threshold: float | None = None,
        client: "Client | str | None" = None,
    ) -> "pyarrow.Table":
        """Groups of near-duplicates: item, group and ratio. Also written to `file`, if given."""
        from lcmd_dask.api.curation import duplicates

        return duplicates(self._contents, file, threshold, client)

    def outliers(
        self,
        file: Location | None = None,
        *,
        top: int | None = None,
        client: "Client | str | None" = None,
    ) -> "pyarrow.Table":
        """The items that belong nowhere: item and score. Also written to `file`, if given."""
        from lcmd_dask.api.curation import outliers

        return outliers(self._contents, file, top, client)

    def report(
        self, file: Location, *, labels: Any = None, client: "Client | str | None" = None
    ) -> None:
        """Write one HTML file, which works offline, for looking through the results."""
        from lcmd_dask.report.page import write_report

        write_report(self._contents, file, labels, client)

    def matrix(self, name: str = "diffused") -> "dask.array.Array":
        """The n × n `distance`, `affinity` or `diffused` matrix of exact mode, in input order."""
        import dask.array

        if name not in MATRICES:
            raise LcmdError(f"no matrix is called {name!r}; there are {', '.join(MATRICES)}")
        if name not in self._contents:
            raise LcmdError(
                f"{self._contents.folder.url}: only a build in exact mode has n × n matrices"
            )
        table = self._contents[name]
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

        return evaluate(self._contents, labels)

    def export(self, file: Location) -> None:
        """Stream the lists to a .parquet or .csv file: query, rank, item, score."""
        import pyarrow as pa

        from lcmd_dask.inputs.writing import RANKS, ranks_table, write_table

        def tables() -> Iterator["pyarrow.Table"]:
            ids = pa.array(self._contents["ids"].read(), pa.string())
            for queries, lists, scores in self._contents.lists("rank"):
                yield ranks_table(ids.take(queries), ids.take(lists.ravel()), scores)

        write_table(file, RANKS, tables())

    def export_udlf(self, folder: Location, *, labels: Any = None) -> list[str]:
        """Write the text files that the UDLF framework reads, and return their names."""
        from lcmd_dask.api.udlf import export_udlf

        return export_udlf(self._contents, folder, labels)
