"""Answer queries from an open generation."""

import threading
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.ingest.opening import open_queries
from lcmd_dask.ingest.readers import reader_of
from lcmd_dask.inputs.collection import Collection
from lcmd_dask.lcmd.blending import WalkScorer
from lcmd_dask.lcmd.diffused_vectors import DiffusedVectors
from lcmd_dask.lcmd.presets import preset_of
from lcmd_dask.lcmd.scoring import Found, batches
from lcmd_dask.limits import check_memory, whole_number
from lcmd_dask.neighbours.cell_index import CellIndex
from lcmd_dask.plan import list_width
from lcmd_dask.settings import MOST_TOP
from lcmd_dask.store import Cached, Snapshot, schema

_CACHE_BYTES = 256 << 20


class _Queries(NamedTuple):
    """`given` has the distances to the items under each measure that is a matrix."""

    ids: np.ndarray
    features: np.ndarray
    given: dict[str, np.ndarray]
    skipped: int


def _read_queries(
    snapshot: Snapshot, collection: Collection
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The usable queries' ids, and their rows under each measure; NaN for one that they lack."""
    ids, rows = collection.all_ids(), dict[str, np.ndarray]()
    ids = np.arange(collection.count).astype(str).astype(object) if ids is None else ids
    for each in collection.inputs:
        rows |= reader_of(each).query_rows(snapshot)
    if (unusable := np.isnan([values[:, 0] for values in rows.values()]).all(axis=0)).any():
        ids, rows = ids[~unusable], {name: values[~unusable] for name, values in rows.items()}
    for measure in snapshot.measures:
        if measure.name not in rows:
            width = snapshot.items if measure.is_matrix else measure.width
            rows[measure.name] = np.full((len(ids), width), np.nan, np.float32)
    return ids, rows


class Searcher:
    """Keeps the chunks that queries read. Threads may share it, and then take turns."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._turn = snapshot, threading.Lock()
        self._search = CellIndex(snapshot, _CACHE_BYTES).of_query
        self._scorer = preset_of(snapshot.settings).scorer(snapshot, _CACHE_BYTES)
        self._ids = Cached(snapshot[schema.IDS], _CACHE_BYTES // 32)

    def _read(self, inputs: Any, ids: Any, result_bytes: int) -> _Queries:
        snapshot = self._snapshot
        collection = open_queries(snapshot, inputs, ids)
        # A query's vectors in float64 and float32, its id, and its results.
        each = sum(12 * measure.width for measure in collection.measures) + 64 + result_bytes
        check_memory(collection.origin, collection.count, each, "query in smaller batches")
        names, rows = _read_queries(snapshot, collection)
        described = [rows.pop(m.name) for m in snapshot.measures if m.has_features]
        features = np.hstack([np.empty((len(names), 0), np.float32), *described])
        return _Queries(names, features, rows, collection.count - len(names))

    def _found(self, queries: _Queries, batch: slice, width: int) -> Found:
        _, features, given, _ = queries
        nearest = [
            self._search(features[n, None], width, {name: rows[n] for name, rows in given.items()})
            for n in range(len(features))[batch]
        ]
        listed, distances = map(np.stack, zip(*nearest, strict=True))
        return Found(listed, distances, features[batch])

    def query(self, inputs: Any, ids: Any, top: int | None) -> tuple[np.ndarray, ...]:
        """The queries' ids (q,), and their best items' ids and scores, of shape (q, top)."""
        snapshot, items = self._snapshot, self._snapshot.items
        top = snapshot.settings.top if top is None else whole_number("--top", top, 1)
        top = whole_number("--top", min(top, items), 1, MOST_TOP)
        width = list_width(max(top, snapshot.plan.n_neighbours), items)
        queries = self._read(inputs, ids, 12 * top)
        found = np.empty((len(queries.ids), top), object)
        scores = np.empty(found.shape, np.float32)
        for batch in batches(len(found), width):
            with self._turn:
                scored = self._scorer.scores(self._found(queries, batch, width))
                best, scores[batch] = scored.best(top)
                found[batch] = self._ids.take(best)
        return queries.ids, found, scores

    @cached_property
    def _diffused(self) -> DiffusedVectors:
        return DiffusedVectors(self._snapshot, _CACHE_BYTES // 2)

    def embed(self, inputs: Any, ids: Any, every: bool) -> tuple[np.ndarray, np.ndarray]:
        """The queries' ids (q,), and their diffused vectors; for `every` one, or the usable."""
        diffused, snapshot = self._diffused, self._snapshot
        assert isinstance(self._scorer, WalkScorer)
        queries = self._read(inputs, ids, 4 * diffused.width)
        if every and queries.skipped:
            raise LcmdError(
                f"{queries.skipped:,} of the images cannot be used, so the rows would not match "
                "them: leave those out, or use `lcmd embed`, which names each row"
            )
        width = list_width(snapshot.plan.n_neighbours, snapshot.items)
        vectors = np.empty((len(queries.ids), diffused.width), np.float32)
        for batch in batches(len(vectors), width):
            with self._turn:
                visited, weights, _ = self._scorer.walks(self._found(queries, batch, width))
                vectors[batch] = diffused.of_walks(visited, weights)
        return queries.ids, vectors
