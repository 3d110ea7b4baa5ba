"""All that an `Index` holds of one generation, so that moving to another is one assignment.

How a notebook shows an index.

An open store.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from html import escape
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from lcmd_dask.api.arguments import validate_arguments
from lcmd_dask.api.matches import Matches
from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder, Location
from lcmd_dask.io.objects import materialise
from lcmd_dask.limits import parse_size
from lcmd_dask.store import Snapshot, StoreTable, schema
from lcmd_dask.store.array import CorruptStoreError
from lcmd_dask.store.generations import list_generations

if TYPE_CHECKING:
    import dask.array
    import pyarrow

    from lcmd_dask.api.cluster_result import Clustering
    from lcmd_dask.api.query_engine import QueryEngine
    from lcmd_dask.runtime.workers import ClientLike


_LISTS_SHOWN = 5
_ITEMS_SHOWN = 6

log = logging.getLogger(__name__)

T = TypeVar("T")
_refreshing = threading.Lock()


_NOT_SHOWN = ("tables", "spared", "compacted", "shards")


class OpenGeneration:
    """Queries may keep `budget` bytes; None leaves that to the size of the store."""

    def __init__(self, snapshot: Snapshot, budget: int | None) -> None:
        self.snapshot, self.cache_bytes = snapshot, budget

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process is sent nothing that was read."""
        return OpenGeneration, (self.snapshot, self.cache_bytes)

    @cached_property
    def ids(self) -> np.ndarray:
        return self.snapshot.rows_to_ids(self.snapshot.input_order())

    @cached_property
    def engine(self) -> "QueryEngine":
        from lcmd_dask.api.query_engine import QueryEngine

        return QueryEngine(self.snapshot, self.cache_bytes)

    @cached_property
    def attribute_types(self) -> dict[str, str]:
        """The name of each attribute's Arrow type."""
        if not self.snapshot.attribute_tables:
            return {}
        from lcmd_dask.pipeline.item_attributes import stored_attribute_types

        return {
            name: str(own and own.dtype)
            for name, own in stored_attribute_types(self.snapshot).items()
        }

    def open_newest(self) -> "OpenGeneration":
        """Itself, if there is nothing newer. A store that was made anew counts from 1 again."""
        snapshot = Snapshot.open(self.snapshot.folder)
        if (snapshot.number, snapshot.record) == (self.snapshot.number, self.snapshot.record):
            return self
        if self.snapshot.has_id_index:
            # Now, so that no lookup has to wait for it.
            snapshot.ids_to_rows([""])
        return OpenGeneration(snapshot, self.cache_bytes)

    def is_pruned(self) -> bool:
        folder, number = self.snapshot.folder, self.snapshot.number
        if number not in list_generations(folder):
            return True
        return Snapshot.read(folder, number).record != self.snapshot.record


def _table(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    def line(tag: str, cells: Iterable[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"


def render_index_html(snapshot: Snapshot) -> str:
    """The settings, the measures, and the start of a few lists from across the store."""
    record, live = snapshot.record, np.flatnonzero(snapshot.live_mask())
    facts = [
        f"{record['items']:,} items",
        f"lists of {snapshot.top:,}",
        f"preset {snapshot.settings.preset}",
        f"{record['plan']['mode']} mode",
        f"generation {snapshot.number}",
    ]
    if skipped := record.get("skipped", {}).get("count"):
        facts.append(f"{skipped:,} files skipped")
    measures = ([m.name, m.metric, f"{m.weight:.3f}", m.missing] for m in snapshot.measures)
    rows = live[:: -(-len(live) // _LISTS_SHOWN)]
    shown = min(_ITEMS_SHOWN, snapshot.top)
    lists = np.column_stack([rows, snapshot[schema.RANKS.rows].take(rows)[:, :shown]])
    names = snapshot.rows_to_ids(lists)
    return (
        f"<div><b>Index</b> <code>{escape(snapshot.folder.url)}</code><p>{', '.join(facts)}</p>"
        + _table(["measure", "metric", "weight", "missing"], measures)
        + _table(["query", *map(str, range(1, shown + 1))], names)
        + "</div>"
    )


def _read_tile(table: StoreTable, block_info: dict[Any, Any]) -> np.ndarray:
    return table.read(*(range(*ends) for ends in block_info[None]["array-location"]))


class Index:
    """One generation of a store: the newest, unless another is asked for by number.

    Opening reads only the generation's record. The index goes on showing that generation while
    jobs publish later ones, until `refresh`. Threads may share it. Queries keep up to
    `memory_limit` of what they read: by default 224 MiB, or for a large store 2.2 kB an item, up
    to a quarter of the machine's memory.
    """

    @validate_arguments
    def __init__(
        self,
        store: Location,
        *,
        generation: int | None = None,
        memory_limit: int | str | None = None,
    ) -> None:
        budget = None if memory_limit is None else parse_size("memory_limit", memory_limit)
        self._opened = OpenGeneration(Snapshot.open(Folder.at(store), generation), budget)
        self._pinned = generation is not None

    @property
    def _snapshot(self) -> Snapshot:
        return self._opened.snapshot

    def refresh(self) -> bool:
        """Move to the store's newest generation, and say whether that is another one.

        Other threads may go on querying: each call is answered by one generation or the other.
        """
        with _refreshing:
            before = self._opened
            self._opened, self._pinned = before.open_newest(), False
            return self._opened is not before

    def _recovering(self, ask: Callable[[OpenGeneration], T]) -> T:
        """For calls that speak in ids, and so mean the same in a later generation."""
        while True:
            try:
                return ask(opened := self._opened)
            except CorruptStoreError as error:
                if not opened.is_pruned():
                    raise
                url, number = opened.snapshot.folder.url, opened.snapshot.number
                # A query's row of a matrix is in the order of the old generation's ids.
                if self._pinned or any(measure.is_matrix for measure in opened.snapshot.measures):
                    raise CorruptStoreError(
                        f"{url}: generation {number} was pruned: call refresh(), or open it again"
                    ) from error
                if self._opened is opened and self.refresh():
                    log.warning(f"{url}: generation {number} was pruned, so the newest answers")

    def __len__(self) -> int:
        return self._snapshot.n_items

    def __contains__(self, item: Any) -> bool:
        return self._recovering(lambda opened: opened.engine.has_item(item))

    def __repr__(self) -> str:
        snapshot = self._snapshot
        return f"<Index {snapshot.folder.url!r}: {len(self):,} items, generation {snapshot.number}>"

    def _repr_html_(self) -> str:

        return render_index_html(self._snapshot)

    def info(self) -> dict[str, Any]:
        """The settings, the measures with their weights, the neighbourhoods and the costs."""
        snapshot = self._snapshot
        record: dict[str, Any] = {k: v for k, v in snapshot.record.items() if k not in _NOT_SHOWN}
        record["patches"], record["attributes"] = (
            snapshot.n_patches,
            list(snapshot.attribute_tables),
        )
        record["attribute_types"] = self._opened.attribute_types
        shown = ("name", "metric", "width", "weight", "missing", "model")
        record["measures"] = [{key: m[key] for key in shown} for m in record["measures"]]
        return {"store": snapshot.folder.url, "generation": snapshot.number, **record}

    @property
    def ids(self) -> np.ndarray:
        """The items' ids as text, in input order."""
        return self._opened.ids

    def ranks(self) -> tuple[np.ndarray, np.ndarray]:
        """All lists in memory, as two (items, top) arrays: positions in `ids`, and scores."""
        snapshot = self._snapshot
        positions, shape = snapshot.input_positions(), (snapshot.n_items, snapshot.top)
        items, scores = np.empty(shape, np.int32), np.empty(shape, np.float32)
        for queries, lists, values in snapshot.iter_list_blocks(schema.RANKS):
            items[positions[queries]], scores[positions[queries]] = positions[lists], values
        return items, scores

    @validate_arguments
    def query(
        self,
        inputs: Any = None,
        *,
        text: str | Iterable[str] | None = None,
        ids: Any = None,
        id_column: str | None = None,
        top: int | None = None,
        where: Mapping[str, Any] | None = None,
        allowed: Iterable[Any] | None = None,
    ) -> Matches:
        """Rank the collection for items that are not in it.

        Parameters
        ----------
        inputs
            As for `index`: vectors for each measure, or images. An image may also be bytes, an
            open file, a Pillow image, an array of pixels, or its network's embedding. For a
            measure that is a matrix, give distances to the items, in the order of `ids`; for a
            store made from neighbour lists, the engine's hits as (ids, distances).
        text
            Instead of `inputs`, for a store of images whose network has a text side.
        ids
            A name for each query. By default its own, or its number.
        id_column
            The column that has those names.
        top
            The length of each list. By default the store's.
        where, allowed
            Only items that pass both are listed: by attribute, a value, a list of values or
            bounds such as ``{">=": 10, "<": 50}``; and ids.
        """
        inputs, text, where, allowed = map(materialise, (inputs, text, where, allowed))
        if id_column is not None:
            from lcmd_dask.pipeline.collection import combine_id_arguments

            ids = combine_id_arguments(ids, id_column)

        def ask(opened: OpenGeneration) -> Matches:
            passing = opened.engine.filters.evaluate(where, allowed)
            return opened.engine.query(opened.engine.read_queries(inputs, ids, text), top, passing)

        return self._recovering(ask)

    @validate_arguments
    def lookup(
        self,
        ids: Iterable[Any] | str | int,
        *,
        top: int | None = None,
        where: Mapping[str, Any] | None = None,
        allowed: Iterable[Any] | None = None,
        skip_unknown: bool = False,
    ) -> Matches:
        """The lists of indexed items: the stored ones, filtered and lengthened as need be.

        `top`, `where` and `allowed` are as for `query`. An id that the store lacks is an error,
        or with `skip_unknown` is left out of the result's `queries`.
        """
        ids, where, allowed = map(materialise, (ids, where, allowed))

        def ask(opened: OpenGeneration) -> Matches:
            passing = opened.engine.filters.evaluate(where, allowed)
            return opened.engine.lookup(ids, top, passing, skip_unknown)

        return self._recovering(ask)

    @validate_arguments
    def recommend(
        self,
        like: Any,
        unlike: Any = (),
        top: int = 20,
        *,
        where: Mapping[str, Any] | None = None,
        allowed: Iterable[Any] | None = None,
    ) -> Matches:
        """One list for several examples: items `like` any of some, and `unlike` others.

        An example is an id, or an input as for `query`; give a file as a `pathlib.Path`. The
        examples are not listed. `where` and `allowed` are as for `query`.
        """
        like, unlike, where, allowed = map(materialise, (like, unlike, where, allowed))

        def ask(opened: OpenGeneration) -> Matches:
            passing = opened.engine.filters.evaluate(where, allowed)
            return opened.engine.recommend(like, unlike, top, passing)

        return self._recovering(ask)

    @validate_arguments
    def embeddings(self, inputs: Any = None) -> np.ndarray:
        """Diffused vectors, whose plain cosine has most of the lists' gain: float32 unit rows.

        There is a row for each of `ids`, or else for each of the `inputs`, which are as for
        `query`. Vectors can be compared until the store is rebuilt.
        """
        from lcmd_dask.api.exports import embed_all_items

        if inputs is None:
            return embed_all_items(self._snapshot)
        answers = self._opened.engine
        return answers.embeddings(answers.read_queries(materialise(inputs)))

    def clusters(self) -> "Clustering | None":
        """The clusters that `cluster` has kept in the store, if any."""
        from lcmd_dask.api.cluster_result import Clustering

        return Clustering.read_stored(self._snapshot)

    def skipped(self) -> dict[str, str]:
        """The ids of the images that could not be used, each with the reason."""
        if schema.SKIPPED_IDS not in (snapshot := self._snapshot):
            return {}
        ids, reasons = snapshot[schema.SKIPPED_IDS], snapshot[schema.SKIPPED_REASONS]
        return dict(zip(ids.read(), reasons.read(), strict=True))

    @validate_arguments
    def duplicates(
        self,
        file: Location | None = None,
        *,
        threshold: float | None = None,
        against: "Index | Location | None" = None,
        details: bool = False,
        client: "ClientLike" = None,
    ) -> "pyarrow.Table":
        """Groups of near-duplicates: item, group and ratio. Also written to `file`, if given.

        `ratio` is the distance to the item's nearest copy over that to its 50th neighbour. Images
        are confirmed pixel by pixel, and other items need a ratio that is unlikely by chance. A
        `threshold` is the largest ratio instead. `details` adds keep, width, height, bytes and
        reason. `against` another store, the columns are item and its copy there.
        """
        from lcmd_dask.api.curation import build_duplicates_table, build_leaks_table

        if against is None:
            return build_duplicates_table(self._snapshot, file, threshold, details, client)
        if details:
            raise LcmdError("`details=True` says which copy to keep, and is not for `against`")
        other = against if isinstance(against, Index) else Index(against)
        return build_leaks_table(self._snapshot, other._snapshot, file, threshold, client)

    @validate_arguments
    def label(
        self, labels: Any, file: Location | None = None, *, client: "ClientLike" = None
    ) -> "pyarrow.Table":
        """From labels for a few items or all: item, given, suggested, confidence and doubt.

        `labels` are as for `evaluate`. An item's own label has no vote on its suggestion. The
        higher its `doubt`, the likelier the given label is wrong. Also written to `file`, if given.
        """
        from lcmd_dask.api.curation import build_labels_table

        return build_labels_table(self._snapshot, labels, file, client)

    @validate_arguments
    def outliers(
        self, file: Location | None = None, *, top: int | None = None, client: "ClientLike" = None
    ) -> "pyarrow.Table":
        """The items that belong nowhere: item and score. Also written to `file`, if given.

        `score` is 0 for an ordinary item, and 1 for one whose 10th neighbour is about as far as
        any item. The table has the items above 1, or else the `top` highest, the farthest first.
        """
        from lcmd_dask.api.curation import build_outliers_table

        return build_outliers_table(self._snapshot, file, top, client)

    @validate_arguments
    def report(self, file: Location, *, labels: Any = None, client: "ClientLike" = None) -> None:
        """Write one HTML file, which works offline, for looking through the results."""
        from lcmd_dask.analysis.report import write_report

        write_report(self._snapshot, file, labels, client)

    @validate_arguments
    def matrix(self, name: str = "diffused") -> "dask.array.Array":
        """The n × n `distance`, `affinity` or `diffused` matrix of exact mode, in input order."""
        import dask.array

        if name not in schema.MATRIX_TABLES:
            raise LcmdError(
                f"no matrix is called {name!r}; there are {', '.join(schema.MATRIX_TABLES)}"
            )
        if name not in self._snapshot:
            raise LcmdError(
                f"{self._snapshot.folder.url}: only a build in exact mode has n × n matrices"
            )
        table = self._snapshot[name]
        side = 8 * table.parts[0].chunks[0]
        chunks = dask.array.core.normalize_chunks(side, table.shape)
        meta = np.empty((0, 0), np.float32)
        return dask.array.map_blocks(partial(_read_tile, table), chunks=chunks, meta=meta)

    @validate_arguments
    def evaluate(self, labels: Any = None, *, cameras: Any = None) -> dict[str, Any]:
        """Retrieval figures of the `input`'s lists and of the `reranked` ones.

        `labels` is a CSV or Parquet file with the columns item and label, a mapping from id
        to label, or one label for each of `ids`. Unlabelled items are not used as queries.
        With `cameras`, in the same forms, items of a query's own label and camera are ignored.

        Without labels, it gives the share of each list that is `kept` from the `input` and from
        the `previous` generation. That says how much has changed, and is not accuracy.
        """
        from lcmd_dask.analysis.evaluation import evaluate_store, measure_list_changes

        if labels is None and cameras is not None:
            raise LcmdError("cameras need labels")
        if labels is None:
            return measure_list_changes(self._snapshot)
        return evaluate_store(self._snapshot, labels, cameras)

    @validate_arguments
    def export(self, file: Location) -> None:
        """Stream the lists to a .parquet or .csv file: query, rank, item, score."""
        import pyarrow as pa

        from lcmd_dask.io.writers import RANKS_SCHEMA, ranks_table, write_table

        def tables(snapshot: Snapshot) -> Iterator["pyarrow.Table"]:
            ids = pa.array(snapshot[schema.IDS].read(), pa.string())
            for queries, lists, scores in snapshot.iter_list_blocks(schema.RANKS):
                yield ranks_table(ids.take(queries), ids.take(lists.ravel()), scores)

        write_table(file, RANKS_SCHEMA, tables(self._snapshot))

    @validate_arguments
    def export_udlf(self, folder: Location, *, labels: Any = None) -> list[str]:
        """Write the text files that the UDLF framework reads, and return their names."""
        from lcmd_dask.api.exports import export_udlf

        return export_udlf(self._snapshot, folder, labels)


def open_published_index(store: Location, number: int) -> Index:
    """The generation that a job has just made, as if it had been opened as the newest."""
    index = Index(store, generation=number)
    index._pinned = False
    return index
