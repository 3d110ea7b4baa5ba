"""Answer queries from an open generation."""

import threading
from typing import Any

import numpy as np

from lcmd_dask.api.arrivals import open_queries
from lcmd_dask.limits import check_memory, whole_number
from lcmd_dask.plan import list_width
from lcmd_dask.settings import MOST_TOP
from lcmd_dask.stages.living.arriving import read_queries
from lcmd_dask.stages.living.finder import Finder
from lcmd_dask.stages.living.scorer import batches, scorer_for
from lcmd_dask.store.cache import Cached
from lcmd_dask.store.contents import Contents

_CACHE_BYTES = 256 << 20


class Searcher:
    """Keeps the chunks that queries read. Threads may share it, and then take turns."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._turn = contents, threading.Lock()
        self._finder = Finder(contents, _CACHE_BYTES)
        self._scorer = scorer_for(contents, self._finder.live, _CACHE_BYTES)
        self._ids = Cached(contents["ids"], _CACHE_BYTES // 32)

    def query(self, inputs: Any, ids: Any, top: int | None) -> tuple[np.ndarray, ...]:
        """The queries' ids, and a row of items' ids and of scores for each."""
        contents, items = self._contents, self._contents.record["items"]
        top = contents.settings.top if top is None else whole_number("--top", top, 1)
        top = whole_number("--top", min(top, items), 1, MOST_TOP)
        width = list_width(max(top, contents.record["plan"]["checked"]), items)
        collection = open_queries(contents, inputs, ids)
        # A query's vectors in float64 and float32, its id, and its results.
        query_bytes = sum(12 * measure.width for measure in collection.measures) + 64 + 12 * top
        check_memory(collection.origin, collection.count, query_bytes, "query in smaller batches")
        queries = read_queries(contents, collection)
        found = np.empty((len(queries.ids), top), object)
        scores = np.empty(found.shape, np.float32)
        for batch in batches(len(found), width):
            with self._turn:
                nearest = [
                    self._finder.nearest(
                        queries.features[number, None],
                        width,
                        given={name: rows[number] for name, rows in queries.distances.items()},
                    )
                    for number in range(len(found))[batch]
                ]
                listed, distances = map(np.stack, zip(*nearest, strict=True))
                rows, scores[batch] = self._scorer.scores(listed, distances).best(top)
                found[batch] = self._ids.take(rows)
        return queries.ids, found, scores
