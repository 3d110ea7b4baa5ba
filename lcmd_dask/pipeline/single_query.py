"""The fast path for the commonest queries: search and scoring in one compiled call.

The general path in query.py returns to Python between its steps, and for a lone query that takes
four times as long as the steps themselves. This module runs the same steps in one kernel: it scans
the cells (groups of similar items) nearest to the query, finds the distances to the nearest items
under the learnt metric (a whitening of the vectors), and calls the scorer of lcmd/scores.py.

It serves stores with one measure of vectors under the `auto` preset, and queries without a filter.
It never reads from the store. It uses the rows that the general path has cached, and leaves a query
to that path if a row is missing. The two paths must give the same answers, to the bit.
"""

from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np

from lcmd_dask.kernels.distances import EUCLIDEAN, PREFETCH_ROWS, paired_distances, row_distance
from lcmd_dask.kernels.hashtable import CacheView, locate_cached_rows
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.projection import apply_whitening
from lcmd_dask.kernels.simd import prefetch
from lcmd_dask.kernels.topk import (
    MAX_SORT_KEY,
    ascending_key,
    partition_smallest,
    sort_and_unpack_keys,
)
from lcmd_dask.kernels.vector_metrics import VECTOR_METRICS
from lcmd_dask.lcmd.parameters import WalkParams
from lcmd_dask.lcmd.scores import Scorer, ScorerCache, WalkScorer, rank_from_cache
from lcmd_dask.measures.fusion import MAX_UNSKETCHED_WIDTH
from lcmd_dask.neighbours.ivf import ScanRanges
from lcmd_dask.neighbours.search import FeatureSearch
from lcmd_dask.store import Snapshot

# A scan collects this many times the candidates that it needs, before it discards the farther ones.
_KEY_BUFFER_FACTOR = 3
# Prefetch up to this many values of a row, a cache line at a time.
_MAX_PREFETCHED_VALUES = 256
_VALUES_PER_CACHE_LINE = 16
# Stands in for the rows that updates have added, in a store that has none.
_NO_ADDED_ROWS = ScanRanges(np.empty((0, 3), np.int64))


class _Vectors(NamedTuple):
    """Cached vectors, whose distance is `factor` times the `row_distance` of this `kind`."""

    cache: CacheView
    kind: int
    factor: np.float32


class _Whitening(NamedTuple):
    """The learnt metric, as the arguments of `apply_whitening`. `width` is 0 if there is none."""

    panels: np.ndarray
    width: int
    unit_length: bool


class _CachedStore(NamedTuple):
    """All that the kernel knows of a store.

    The learnt metric compares the `whitened` vectors of a query's first `list_length` neighbours.
    """

    features: _Vectors
    whitened: _Vectors
    whitening: _Whitening
    list_length: int
    scorer: ScorerCache


class FastPath:
    """The compiled path for one store. It shares the caches of `search` and `scorer`.

    Attributes
    ----------
    max_width : int
        The largest `width` to give to `answer`. Above it, the general path scores more candidates.
    """

    def __init__(self, snapshot: Snapshot, search: FeatureSearch, scorer: WalkScorer) -> None:
        assert search.cells is not None
        self._cells = search.cells
        self._metric = snapshot.fused_metric
        self._compiled: Callable[..., bool] | None = None
        self.max_width = scorer.max_direct_width

        (measure,) = self._metric.measures
        features = _Vectors(
            search.features.kernel_view(),
            VECTOR_METRICS[measure.metric].kind,
            np.float32(measure.weight / measure.scale),
        )
        whitened = features
        whitening = _Whitening(np.empty((0, 0, 0), np.float32), width=0, unit_length=False)
        if snapshot.record["whitened"]:
            (learnt,) = snapshot.whitened_metric.fused.measures
            factor = np.float32(learnt.weight / learnt.scale)
            whitened = _Vectors(scorer.whitened_vectors.kernel_view(), EUCLIDEAN, factor)
            whitening = _Whitening(
                *snapshot.whitened_metric.whitenings[measure.name].kernel_arguments
            )
        list_length = WalkParams.from_snapshot(snapshot).list_length
        self._store = _CachedStore(
            features, whitened, whitening, list_length, scorer.kernel_cache()
        )

    @classmethod
    def create_if_supported(
        cls, snapshot: Snapshot, search: FeatureSearch, scorer: Scorer
    ) -> "FastPath | None":
        """Return the fast path, or None if the store needs the general one for all queries."""
        if not isinstance(scorer, WalkScorer) or snapshot.settings.reverse:
            return None
        if len(snapshot.measures) > 1 or search.cells is None:
            return None
        (measure,) = snapshot.measures
        if measure.metric not in VECTOR_METRICS or measure.width > MAX_UNSKETCHED_WIDTH:
            return None
        return cls(snapshot, search, scorer)

    def answer(self, features: np.ndarray, width: int, out: tuple[np.ndarray, ...]) -> bool:
        """Rank the queries from their `width` nearest items, and return whether all were answered.

        `out` must come from `RankedLists.allocate`, and receives the rows, scores and distances.
        The list of a query that was not answered begins with row −1.
        """
        queries = np.arange(len(features))
        scans = self._cells.plan_query_scan(self._metric.embed(features), queries, factor=1)
        built = scans[0]
        added = scans[1] if len(scans) > 1 else _NO_ADDED_ROWS
        arguments = (
            np.ascontiguousarray(features, np.float32),
            np.ascontiguousarray(built.ranges, np.int64),
            np.ascontiguousarray(added.ranges, np.int64),
            np.ascontiguousarray(added.members, np.int32),
            self._store,
            int(width),
            *out,
        )
        # Numba would spend 5% of a lone query on recognising the named tuples, so the machine code
        # is looked up once. That code checks no types, so the arguments are converted above.
        if self._compiled is None:
            signature = tuple(map(numba.typeof, arguments))
            self._compiled = _answer_from_cache.compile(signature)  # type: ignore[attr-defined]
        return self._compiled(*arguments)


@kernel
def _answer_from_cache(
    features: np.ndarray,
    built_ranges: np.ndarray,
    added_ranges: np.ndarray,
    added_rows: np.ndarray,
    store: _CachedStore,
    width: int,
    out_rows: np.ndarray,
    out_scores: np.ndarray,
    out_distances: np.ndarray,
) -> bool:
    """Do the work of `FastPath.answer`. The ranges to scan are described in `_scan_cells`."""
    panels, whitened_width, unit_length = store.whitening
    is_live = store.scorer.is_live
    top = out_rows.shape[1]
    length = min(width, store.list_length)
    keys = np.empty(_KEY_BUFFER_FACTOR * width, np.uint64)
    out_rows[:, 0] = -1
    n_answered = 0
    # Take the queries in the order of their first cells, because near ones read the same rows.
    ranges_per_query = len(built_ranges) // len(features)
    for query in np.argsort(built_ranges[::ranges_per_query, 1].copy()):
        n_scanned = _scan_cells(
            features, query, built_ranges, added_ranges, added_rows, store.features, is_live, keys
        )
        # A row is not cached, or the cells hold too few rows.
        if n_scanned <= width:
            continue
        nearest, distances = sort_and_unpack_keys(keys[:width], width, False)

        graph_distances = distances[0, :length].reshape(1, -1)
        if whitened_width:
            whitened = apply_whitening(
                features[query : query + 1], panels, whitened_width, unit_length
            )
            graph_distances, is_cached = _cached_distances(
                whitened, 0, store.whitened, nearest[0, :length]
            )
            if not is_cached:
                continue

        rows, scores, is_cached = rank_from_cache(
            nearest, distances, graph_distances, store.scorer, top
        )
        if not is_cached:
            continue
        distances, is_cached = _cached_distances(features, query, store.features, rows[0])
        if not is_cached:
            continue
        for j in range(top):
            out_rows[query, j] = rows[0, j]
            out_scores[query, j] = scores[0, j]
            out_distances[query, j] = distances[0, j]
        n_answered += 1
    return n_answered == len(features)


@kernel
def _scan_cells(
    features: np.ndarray,
    query: int,
    built_ranges: np.ndarray,
    added_ranges: np.ndarray,
    added_rows: np.ndarray,
    vectors: _Vectors,
    is_live: np.ndarray,
    keys: np.ndarray,
) -> int:
    """Compare a query with its cells' rows, and put the nearest in the first third of `keys`.

    Return the number of rows that were compared, or 0 if one of them is not in memory.

    Parameters
    ----------
    built_ranges : ndarray of shape (ranges, 3)
        A query, a start and a stop for each run of rows from the last build, sorted by query.
    added_ranges : ndarray of shape (ranges, 3)
        The same for the rows that updates have added, as runs of positions in `added_rows`.
    is_live : ndarray
        Marks the rows that have not been removed. It is empty if no row has been removed.
    keys : ndarray of uint64
        Receives sort keys, each of which packs a distance and a row.
    """
    cache, kind, factor = vectors
    (chunk_slots, chunk_height, last_used), cached_rows = cache
    n_wanted = len(keys) // _KEY_BUFFER_FACTOR
    n_scanned = 0
    n_keys = np.uint64(0)
    key_bound = MAX_SORT_KEY
    # A row from `chunk_start` to `chunk_stop` is found at `cached_rows[row + offset]`.
    chunk_start = chunk_stop = offset = np.int64(0)
    n_prefetched = min(cached_rows.shape[1], _MAX_PREFETCHED_VALUES)
    for is_added, ranges in enumerate((built_ranges, added_ranges)):
        for run in range(np.searchsorted(ranges[:, 0], query), len(ranges)):
            if ranges[run, 0] != query:
                break
            for position in range(ranges[run, 1], ranges[run, 2]):
                row = np.int64(added_rows[position] if is_added else position)
                if not chunk_start <= row < chunk_stop:
                    chunk = row // chunk_height
                    slot = chunk_slots[chunk]
                    if not slot:
                        return 0
                    # Stamp the slot with the cache's clock, `last_used[0]`, to delay its eviction.
                    last_used[slot] = last_used[0]
                    chunk_start = chunk * chunk_height
                    chunk_stop = chunk_start + chunk_height
                    offset = (slot - 1) * chunk_height - chunk_start
                for column in range(0, n_prefetched, _VALUES_PER_CACHE_LINE):
                    prefetch(cached_rows, row + offset + PREFETCH_ROWS, column)
                if not len(is_live) or is_live[np.uint64(row)]:
                    unscaled = row_distance(kind, features, query, cached_rows, row + offset)
                    distance = np.float32(unscaled * factor)
                    key = ascending_key(distance.view(np.uint32), row)
                    # Append the key if it is within the bound, without a branch.
                    keys[n_keys] = key
                    n_keys += np.uint64(key < key_bound)
                    n_scanned += 1
                    if n_keys == len(keys):
                        partition_smallest(keys, len(keys), n_wanted)
                        n_keys = np.uint64(n_wanted)
                        key_bound = keys[n_wanted - 1]
    if n_keys > n_wanted:
        partition_smallest(keys, np.int64(n_keys), n_wanted)
    return n_scanned


@kernel
def _cached_distances(
    points: np.ndarray, query: int, vectors: _Vectors, rows: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Return the distances from points[query] to `rows`, and whether all rows are in memory.

    The distances have shape (1, len(rows)).
    """
    directory, cached_rows = vectors.cache
    slots, is_cached = locate_cached_rows(rows, directory)
    if not is_cached:
        return np.empty((1, 0), np.float32), False
    queries = np.full(len(rows), query)
    distances = paired_distances(vectors.kind, points, cached_rows, queries, slots)
    distances *= vectors.factor
    return distances.reshape(1, -1), True
