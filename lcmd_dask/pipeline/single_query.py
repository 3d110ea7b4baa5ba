"""A whole query in one call: the steps of `FeatureSearch` and `WalkScorer`, on rows in memory.

Between those steps Python takes four times as long as they do. A table is given as `Cached.held`
gives it. Tuples are plain, because numba is slow to recognise named ones.

The commonest queries in one kernel: vectors of one measure, under `auto`, without a filter.
"""

import numpy as np

from lcmd_dask.kernels.distances import EUCLIDEAN, PREFETCH_ROWS, paired_distances, row_distance
from lcmd_dask.kernels.hashtable import CacheView, locate_cached_rows
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.projection import apply_whitening
from lcmd_dask.kernels.simd import prefetch
from lcmd_dask.kernels.sparse_rows import blend_lists, mark_first_occurrences, sparse_dot_products
from lcmd_dask.kernels.topk import (
    MAX_SORT_KEY,
    ascending_key,
    pack_keys,
    partition_smallest,
    sort_and_unpack_keys,
    take_along_rows,
)
from lcmd_dask.lcmd.affinity import distance_ratios, edge_weights_kernel, local_scales
from lcmd_dask.lcmd.diffusion import ENTRIES_PER_WALK, sqrt_normalise
from lcmd_dask.lcmd.parameters import WalkParams
from lcmd_dask.lcmd.ranking import promote_copies, promote_to_ranks
from lcmd_dask.lcmd.scores import Scorer, WalkScorer, closeness_boosts
from lcmd_dask.measures.fusion import MAX_UNSKETCHED_WIDTH
from lcmd_dask.measures.metrics import VECTOR_METRICS
from lcmd_dask.neighbours.ivf import IvfCells, ScanRanges
from lcmd_dask.neighbours.search import FeatureSearch
from lcmd_dask.store import Snapshot

_Pair = tuple[np.ndarray, np.ndarray]

# Beyond this, `WalkScorer` scores more items.
MAX_FAST_PATH_WIDTH = 2 * ENTRIES_PER_WALK
_NO_RUNS = ScanRanges(np.empty((0, 3), np.int64))
_NO_WHITENING = np.empty((0, 0, 0), np.float32), 0, False


@kernel
def _scan(
    points: np.ndarray,
    query: int,
    metric: tuple,
    scanned: tuple,
    table: CacheView,
    keys: np.ndarray,
) -> int:
    """Put the keys of the nearest third in front. Returns how many rows it saw; 0 if one is out."""
    (kind, factor), (built, added, members, live) = metric, scanned
    (slots, height, used), kept = table
    wanted, seen, count, bound = len(keys) // 3, 0, np.uint64(0), MAX_SORT_KEY
    low = high = offset = np.int64(0)
    for listed, runs in enumerate((built, added)):
        for run in range(np.searchsorted(runs[:, 0], query), len(runs)):
            if runs[run, 0] != query:
                break
            for place in range(runs[run, 1], runs[run, 2]):
                row = np.int64(members[place] if listed else place)
                if not low <= row < high:
                    band = row // height
                    if not slots[band]:
                        return 0
                    low, high, used[slots[band]] = band * height, (band + 1) * height, used[0]
                    offset = (slots[band] - 1) * height - low
                for column in range(0, min(kept.shape[1], 256), 16):
                    prefetch(kept, row + offset + PREFETCH_ROWS, column)
                if not len(live) or live[np.uint64(row)]:
                    gap = np.float32(row_distance(kind, points, query, kept, row + offset) * factor)
                    keys[count] = key = ascending_key(gap.view(np.uint32), row)
                    seen, count = seen + 1, count + np.uint64(key < bound)
                    if count == len(keys):
                        partition_smallest(keys, len(keys), wanted)
                        count, bound = np.uint64(wanted), keys[wanted - 1]
    if count > wanted:
        partition_smallest(keys, np.int64(count), wanted)
    return seen


@kernel
def _measure(
    points: np.ndarray, query: int, metric: tuple, table: CacheView, rows: np.ndarray
) -> tuple[np.ndarray, bool]:
    places, whole = locate_cached_rows(rows, table[0])
    if not whole:
        return np.empty((1, 0), np.float32), False
    found = paired_distances(metric[0], points, table[1], np.full(len(rows), query), places)
    found *= metric[1]
    return found.reshape(1, -1), True


@kernel
def _in_order(values: np.ndarray, count: int, falling: bool) -> _Pair:
    return sort_and_unpack_keys(pack_keys(values, falling)[0], count, falling)


@kernel
def _score(
    nearest: _Pair, effective: _Pair, live: np.ndarray, tables: tuple, walking: tuple, top: int
) -> tuple[np.ndarray, np.ndarray, bool]:
    """As `WalkScorer.scores` and `Scores.best`; and whether all that they read was there."""
    (listed, distances), (order, learnt), (scales, walks, values) = nearest, effective, tables
    size, most_edges, entries, constants, first_page = walking
    near, items = take_along_rows(listed, order), walks[1]
    places, whole = locate_cached_rows(near[0], scales[0])
    starts, known = locate_cached_rows(near[0, :most_edges], walks[0])
    if not (whole and known):
        return listed, distances, False
    ratios = distance_ratios(learnt, local_scales(learnt), scales[1][places].reshape(1, -1))
    returned = np.ones((1, len(starts)), np.bool_)
    shares, _ = edge_weights_kernel(ratios, np.full(1, size, np.int32), returned, constants)
    visited, masses = blend_lists(starts.reshape(1, -1), shares, items, values, True, entries)
    heaviest, masses = _in_order(masses, entries, True)
    visited = take_along_rows(visited, heaviest)
    rows = np.concatenate((listed[0], visited[0, : items.shape[1]])).reshape(1, -1)
    counted = mark_first_occurrences(rows)
    for column in range(rows.shape[1] if len(live) else 0):
        counted[0, column] &= live[rows[0, column]]
    places, whole = locate_cached_rows(rows[0], walks[0])
    if not whole:
        return listed, distances, False
    places = places.reshape(1, -1)
    scores = sparse_dot_products(visited, sqrt_normalise(masses), counted, places, items, values)
    for column, boost in enumerate(closeness_boosts(ratios)[0]):
        scores[0, order[0, column]] *= boost
    promote_to_ranks(scores, first_page)
    promote_copies(scores, (distances[0, :top] == 0).reshape(1, -1))
    best, scores = _in_order(scores, top, True)
    return take_along_rows(rows, best), scores, True


@kernel
def answer_from_cache(
    features: np.ndarray,
    whitening: tuple,
    metrics: tuple,
    scanned: tuple,
    tables: tuple,
    walking: tuple,
    widths: tuple[int, int],
    out: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> int:
    """Write each query's rows, scores and distances. Returns how many are left with row −1.

    The first two `tables`, and the `metrics`, each a kind and a factor, are of features and of
    whitened rows. `whitening` may have no panels. `scanned` is the runs of built rows and of
    added ones, query by query; the added rows; and marks for the live rows, if any are not.
    `widths` are those of the nearest, and of the part of them that the graph would use.
    """
    (width, length), (rows, scores, distances) = widths, out
    keys, left, firsts = np.empty(3 * width, np.uint64), len(features), scanned[0][:, 1]
    rows[:, 0] = -1
    # Queries that lie together read the same rows.
    for query in np.argsort(firsts[:: len(firsts) // len(features)].copy()):
        if _scan(features, query, metrics[0], scanned, tables[0], keys) <= width:
            continue
        nearest = listed, own = sort_and_unpack_keys(keys[:width], width, False)
        own, whole = own[0, :length].reshape(1, -1), True
        if len(whitening[0]):
            whitened = apply_whitening(features[query : query + 1], *whitening)
            own, whole = _measure(whitened, 0, metrics[1], tables[1], listed[0, :length])
        if whole:
            effective, top = _in_order(own, length, False), rows.shape[1]
            best, found, whole = _score(nearest, effective, scanned[3], tables[2], walking, top)
            if whole:
                own, whole = _measure(features, query, metrics[0], tables[0], best[0])
        if whole:
            for j in range(rows.shape[1]):
                rows[query, j], scores[query, j] = best[0, j], found[0, j]
                distances[query, j] = own[0, j]
            left -= 1
    return left


class FastPath:
    """Gives what the search and the scorer give, to the bit, but only from what they have read."""

    def __init__(self, snapshot: Snapshot, cells: IvfCells, tables: tuple, walking: tuple) -> None:
        self._cells, self._tables, self._walking = cells, tables, walking
        self._fused, self._length = (
            snapshot.fused_metric,
            WalkParams.from_snapshot(snapshot).list_length,
        )
        self._live = snapshot.live_mask() if len(snapshot.removed_rows) else np.empty(0, bool)
        own = learnt = self._fused.measures[0]
        self._whitening = _NO_WHITENING
        if snapshot.record["whitened"]:
            self._whitening = snapshot.whitened_metric.whitenings[own.name].kernel_arguments
            learnt = snapshot.whitened_metric.fused.measures[0]
        self._metrics = (
            (VECTOR_METRICS[own.metric].kind, np.float32(own.weight / own.scale)),
            (EUCLIDEAN, np.float32(learnt.weight / learnt.scale)),
        )

    @classmethod
    def create_if_supported(
        cls, snapshot: Snapshot, search: FeatureSearch, scorer: Scorer
    ) -> "FastPath | None":
        first, *others = snapshot.measures
        plain = first.metric in VECTOR_METRICS and first.width <= MAX_UNSKETCHED_WIDTH
        if others or not plain or search.cells is None:
            return None
        if not (isinstance(scorer, WalkScorer) and (compiled := scorer.fast_path_arguments())):
            return None
        learnt, tables, walking = compiled
        return cls(snapshot, search.cells, (search.features.kernel_view(), learnt, tables), walking)

    def answer(self, features: np.ndarray, width: int, out: tuple[np.ndarray, ...]) -> bool:
        """Write rows, scores and distances. False if it left some lists, which begin with −1."""
        queries, embedded = np.arange(len(features)), self._fused.embed(features)
        built, added, *_ = *self._cells.plan_scan(embedded, queries, 1), _NO_RUNS
        scanned, widths = (built.ranges, *added, self._live), (width, min(width, self._length))
        given = self._metrics, scanned, self._tables, self._walking, widths
        return not answer_from_cache(features, self._whitening, *given, tuple(out))
