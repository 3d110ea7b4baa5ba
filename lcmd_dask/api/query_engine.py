"""One open generation's answers, from what users ask in to the ids that they get."""

import threading
from collections.abc import Iterator, Mapping
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from lcmd_dask.api.matches import Matches, concatenate_matches
from lcmd_dask.errors import LcmdError
from lcmd_dask.images.in_memory import is_in_memory_image
from lcmd_dask.io.columns import id_array, read_id_set
from lcmd_dask.io.matching import find_ids
from lcmd_dask.io.objects import materialise
from lcmd_dask.io.sources import to_array
from lcmd_dask.limits import check_memory, validate_integer
from lcmd_dask.neighbours.list_distances import lacks_distances, typical_neighbour_distance
from lcmd_dask.neighbours.search import QueryBatch, RowFilter
from lcmd_dask.pipeline.filters import FilterEvaluator
from lcmd_dask.pipeline.query import RankedLists, Searcher, recommend_from_examples
from lcmd_dask.pipeline.query_input import QueryStream, read_queries
from lcmd_dask.settings import MAX_TOP
from lcmd_dask.store import CachedTable, Snapshot, schema

# An id, a score, a distance and a ratio, twice over while blocks are joined.
_BYTES_A_MATCH = 40
_MOST_EXAMPLES = 1000


def _is_id(value: Any) -> bool:
    return isinstance(value, str | Integral)


class QueryEngine:
    """Threads may share it."""

    def __init__(self, snapshot: Snapshot, budget: int | None) -> None:
        self._snapshot, self._turn = snapshot, threading.Lock()
        self.searcher, self.filters = Searcher(snapshot, budget), FilterEvaluator(snapshot)
        # An id takes about ten times its pointer.
        self._ids = CachedTable(snapshot[schema.IDS], self.searcher.budget // 200)

    @cached_property
    def _ranks_only(self) -> bool:
        return lacks_distances(self._snapshot)

    @cached_property
    def _units(self) -> tuple[np.float32, np.float32]:
        """What turns a distance in the store into the input's, and into a ratio."""
        snapshot, (first, *others) = self._snapshot, self._snapshot.fused_metric.active_measures
        if self._ranks_only:
            return np.float32("nan"), np.float32("nan")
        return np.float32(1 if others else first.input_unit), np.float32(
            1 / typical_neighbour_distance(snapshot)
        )

    def _matches(self, queries: np.ndarray, ranked: RankedLists) -> Matches:
        rows, scores, distances = ranked
        with self._turn:
            if not np.count_nonzero(rows[:, -1:] < 0):
                items = self._ids.take(rows)
            else:
                items = np.where(rows < 0, None, self._ids.take(rows.clip(0)))  # type: ignore[call-overload]
        unit, usual = self._units
        return Matches(queries, items, scores, distances * unit, distances * usual)

    def _top(self, top: int | None, default: int) -> int:
        top = default if top is None else validate_integer("top", top, 1)
        return validate_integer("top", min(top, self._snapshot.n_items), 1, MAX_TOP)

    def read_queries(self, inputs: Any, ids: Any = None, text: Any = None) -> QueryStream:
        return read_queries(self._snapshot, inputs, ids, text, self._ranks_only)

    def query_blocks(
        self, queries: QueryStream, top: int | None, passing: RowFilter | None
    ) -> Iterator[Matches]:
        top = self._top(top, self._snapshot.settings.top)
        for ids, points in queries.blocks(self.searcher.block_size(top)):
            yield self._matches(ids, self.searcher.rank_queries(points, top, passing))

    def query(self, queries: QueryStream, top: int | None, passing: RowFilter | None) -> Matches:
        top = self._top(top, self._snapshot.settings.top)
        remedy = "query in smaller batches, or write the results to a file with the command `lcmd query` and `out`"
        check_memory(queries.origin, queries.count, 64 + _BYTES_A_MATCH * top, remedy)
        if blocks := list(self.query_blocks(queries, top, passing)):
            return concatenate_matches(blocks)
        empty = RankedLists.empty(0, self.searcher.count_available(top, passing))
        return self._matches(np.empty(0, object), empty)

    def _rows(self, ids: Any, skip_unknown: bool = False) -> tuple[np.ndarray, np.ndarray]:
        ids = [ids] if isinstance(ids, str) else ids
        if not (isinstance(ids, list) and all(isinstance(item, str) for item in ids)):
            ids = id_array(read_id_set(ids, "ids"))
        ids = np.array(ids, object)
        rows = find_ids(ids, self._snapshot.ids_to_rows)
        if (rows < 0).any() and not skip_unknown:
            raise LcmdError(f"{self._snapshot.folder.url}: has no item {ids[rows < 0][0]!r}")
        return ids[rows >= 0], rows[rows >= 0]

    def has_item(self, item: Any) -> bool:
        """Whether the store has an item of this id. What cannot be an id is not in it."""
        if isinstance(item, str):
            return bool(len(self._rows(item, skip_unknown=True)[0]))
        try:
            ids = id_array(read_id_set([item], "the id"))
        except LcmdError:
            return False
        return len(ids) == 1 and self.has_item(ids[0])

    def lookup(self, ids: Any, top: int | None, passing: RowFilter | None, skip: bool) -> Matches:
        top, (ids, rows) = self._top(top, self._snapshot.top), self._rows(ids, skip)
        check_memory("the lookup", len(ids), _BYTES_A_MATCH * top, "use `lcmd export`")
        return self._matches(ids, self.searcher.rank_items(rows, top, passing))

    def _examples(self, given: Any) -> list[QueryBatch]:
        """Text and whole numbers are ids, never the names of files."""
        one = (
            isinstance(given, str | Mapping)
            or is_in_memory_image(given)
            or getattr(given, "ndim", 1) != 1
        )
        given = given.to_pylist() if not one and hasattr(given, "to_pylist") else given
        listed = materialise(list(given)) if np.iterable(given) and not one else [given]
        if any(isinstance(value, float | np.floating) for value in listed):
            listed = [to_array(listed, "the example")]
        rows = self._rows([value for value in listed if _is_id(value)])[1]
        opened = [self.read_queries(value) for value in listed if not _is_id(value)]
        if (count := len(rows) + sum(each.count for each in opened)) > _MOST_EXAMPLES:
            raise LcmdError(f"{count:,} examples were given; the limit is {_MOST_EXAMPLES:,}")
        found = [points for each in opened for _, points in each.blocks(_MOST_EXAMPLES)]
        return [*found, self.searcher.queries_from_rows(np.unique(rows))] if len(rows) else found

    def recommend(self, like: Any, unlike: Any, top: int, passing: RowFilter | None) -> Matches:
        if not (liked := self._examples(like)):
            raise LcmdError("give at least one example to be like")
        found = recommend_from_examples(
            self.searcher, liked, self._examples(unlike), self._top(top, 1), passing
        )
        return self._matches(np.array(["like"], object), found)

    def embeddings(self, queries: QueryStream) -> np.ndarray:
        width = self.searcher.embedder.width
        check_memory(queries.origin, queries.count, 4 * width, "use `lcmd embed`")
        vectors, end = np.empty((queries.count, width), np.float32), 0
        for _, block in self.searcher.embed(queries):
            vectors[end : (end := end + len(block))] = block
        if end < len(vectors):
            raise LcmdError(
                f"{len(vectors) - end:,} of the images cannot be used, so the rows would not "
                "match them: leave those out, or use `lcmd embed`, which names each row"
            )
        return vectors
