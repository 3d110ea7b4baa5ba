"""Find the nearest items for queries, among all items or among those that pass a filter.

This is the first step of a query, and it runs in the calling process. Each query scans the cells of
the IVF index that are nearest to it (see neighbours/ivf.py), or every item if the store has no
cells. Distances are computed pair by pair. BLAS is not used, because its rounding depends on the
shape of a product, and an answer must not depend on the other queries of its batch.

An *embedding* is a point whose Euclidean neighbours are roughly those under the store's metric. If
that metric is expensive, the scan compares embeddings, and the metric only sorts a shortlist.
"""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from math import ceil
from typing import NamedTuple

import numpy as np

from lcmd_dask.kernels.sparse_rows import look_up_values, mark_first_occurrences
from lcmd_dask.kernels.topk import KnnAccumulator, sort_by_distance, take_along_rows
from lcmd_dask.measures.fusion import fuse_distances
from lcmd_dask.measures.metrics import EUCLIDEAN_METRIC
from lcmd_dask.neighbours.ivf import ROWS_PER_CELL, IvfCells, ScanRanges, expand_scan_ranges
from lcmd_dask.ranges import split_batches
from lcmd_dask.store import CachedTable, Snapshot, schema

# A shortlist is this many times as long as the result.
SHORTLIST_FACTOR = 1.5

# Limits on one step of a scan: pairs that are compared, and bytes of features that are read.
_PAIRS_PER_BATCH = 1 << 16
_BYTES_PER_READ = 8 << 20
# Probed cells, summed over the queries, that are planned at a time.
_PROBES_PER_BATCH = 1 << 15

# All items that pass a filter are scanned if that costs at most this many usual searches.
_MAX_EXHAUSTIVE_COST = 3
# Testing a row against a filter is this many times quicker than computing its distance.
_FILTER_TESTS_PER_DISTANCE = 16
# If a query has scanned too few rows, its number of cells is multiplied by this for another try.
_RETRY_FACTOR = 3

_NO_MASK = np.empty(0, bool)

# Lists of rows and of their distances or scores, both of shape (queries, width).
RowsAndValues = tuple[np.ndarray, np.ndarray]
# A function of (queries, rows) that returns the distance from each query, by number, to its row.
_PairDistances = Callable[[np.ndarray, np.ndarray], np.ndarray]


class QueryBatch(NamedTuple):
    """A batch of queries, in the form that a search takes.

    Attributes
    ----------
    features
        One row for each query, as the store would hold it. It has no columns if the store has no
        features.
    precomputed
        For each measure that is a matrix, the queries' distances to the items in input order.
    own_rows
        The queries' rows in the store, if they are items. A query never lists itself.
    hits
        The queries' nearest rows and distances, if another search engine has supplied them.
    is_text
        Whether the queries are embedded texts.
    """

    features: np.ndarray
    precomputed: Mapping[str, np.ndarray] = {}
    own_rows: np.ndarray | None = None
    hits: RowsAndValues | None = None
    is_text: bool = False

    def select(self, chosen: np.ndarray | slice) -> "QueryBatch":
        """Return the batch of some of the queries."""
        precomputed = {name: values[chosen] for name, values in self.precomputed.items()}
        own_rows = None if self.own_rows is None else self.own_rows[chosen]
        hits = None if self.hits is None else (self.hits[0][chosen], self.hits[1][chosen])
        return QueryBatch(self.features[chosen], precomputed, own_rows, hits, self.is_text)


class RowFilter(NamedTuple):
    """The items that pass a filter, both as a mask over all rows and as ascending row numbers."""

    mask: np.ndarray
    rows: np.ndarray

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> "RowFilter":
        """Return the filter that passes the rows marked in `mask`."""
        return cls(mask, np.flatnonzero(mask).astype(np.int32))


class _Effort(NamedTuple):
    """A multiplier for the usual number of probed cells, and the fewest rows a query must scan."""

    factor: int
    min_scanned: int


def look_up_distances(lists: RowsAndValues, rows: np.ndarray) -> np.ndarray:
    """Return the distance that list i gives for rows[i, j], or NaN if it does not have that row."""
    list_rows, distances = lists
    # Look up each row's rank in its list. Ranks start at 1, because an absent row gives 0. Only a
    # row's first occurrence has a rank, because the lookup adds up the values of repeats.
    all_ranks = np.arange(1, list_rows.shape[1] + 1, dtype=np.float32)
    ranks = look_up_values(list_rows, all_ranks * mark_first_occurrences(list_rows), rows)
    columns = ranks.astype(np.int32) - 1
    return np.where(columns >= 0, take_along_rows(distances, columns.clip(0)), np.float32("nan"))


class FeatureSearch:
    """The search for queries' nearest items by their features, or by precomputed distances.

    It caches up to `budget` bytes of the store's features, and is not thread-safe.
    """

    def __init__(self, snapshot: Snapshot, budget: int) -> None:
        self._snapshot = snapshot
        self._metric = snapshot.fused_metric.allow_missing()
        self._budget = budget
        self.cells = IvfCells(snapshot) if schema.CELL_CENTROIDS in snapshot else None
        self._uses_shortlists = self._metric.is_expensive and self.cells is not None
        self._rows_per_read = _PAIRS_PER_BATCH
        if schema.FEATURES in snapshot:
            features = snapshot[schema.FEATURES]
            # With shortlists, the embeddings take the other half of the budget.
            self.features = CachedTable(features, budget // 2 if self._uses_shortlists else budget)
            self._rows_per_read = max(_BYTES_PER_READ // features.row_bytes, 1)

    @cached_property
    def _embeddings(self) -> CachedTable:
        return CachedTable(self._snapshot[schema.FEATURES], self._budget // 2, self._metric.embed)

    @cached_property
    def _live_rows(self) -> np.ndarray:
        return np.flatnonzero(self._snapshot.live_mask()).astype(np.int32)

    @cached_property
    def _input_positions(self) -> np.ndarray:
        return self._snapshot.input_positions()

    def queries_from_rows(self, rows: np.ndarray) -> QueryBatch:
        """Return some of the store's items as queries."""
        return QueryBatch(self.features.take(rows), {}, rows)

    def nearest(
        self, batch: QueryBatch, width: int, row_filter: RowFilter | None = None
    ) -> RowsAndValues:
        """Return each query's `width` nearest rows and their distances, nearest first.

        At least `width` items, besides the query itself, must exist and pass the filter.
        """
        if not self._uses_shortlists:
            return self._search(batch, width, row_filter, self._choose_effort(row_filter, width))
        n_available = self._snapshot.n_items if row_filter is None else len(row_filter.rows)
        if batch.own_rows is not None:
            n_available -= 1
        length = max(min(int(width * SHORTLIST_FACTOR), n_available), width)
        rows, _ = self._search(batch, length, row_filter, self._choose_effort(row_filter, length))
        return sort_by_distance(rows, self.distances(batch, rows), width)

    def distances(
        self, batch: QueryBatch, rows: np.ndarray, known: RowsAndValues | None = None
    ) -> np.ndarray:
        """Return the distance from query i to rows[i, j].

        Under an expensive metric, distances in the `known` lists are not computed again.
        """
        pair_queries = np.arange(len(rows)).repeat(rows.shape[1])
        pair_rows = rows.ravel()
        if known and self._metric.is_expensive:
            distances = look_up_distances(known, rows).ravel()
        else:
            distances = np.full(rows.size, np.nan, np.float32)
        unknown = np.flatnonzero(np.isnan(distances))
        if len(unknown) > self._rows_per_read:
            # In the store's order, so that no chunk is read twice.
            unknown = unknown[pair_rows[unknown].argsort()]
        for pairs in split_batches(unknown, self._rows_per_read):
            distances[pairs] = self._joint_distances(batch, pair_queries[pairs], pair_rows[pairs])
        return distances.reshape(rows.shape)

    def _choose_effort(self, row_filter: RowFilter | None, width: int) -> _Effort | None:
        """Return the effort of a search in the cells, or None if all items should be scanned.

        Under a filter, more cells are probed, so that as many rows pass as a usual search scans.
        """
        if self.cells is None:
            return None
        if row_filter is None:
            return _Effort(1, width + 1)
        usual_rows = self.cells.probes * ROWS_PER_CELL
        n_passing = len(row_filter.rows)
        factor = ceil(self._snapshot.n_items / n_passing)
        filtering_cost = factor / _FILTER_TESTS_PER_DISTANCE
        if n_passing <= max(usual_rows, width) * (_MAX_EXHAUSTIVE_COST + filtering_cost):
            return None
        return _Effort(factor, max(width + 1, usual_rows // 2))

    def _search(
        self, batch: QueryBatch, width: int, row_filter: RowFilter | None, effort: _Effort | None
    ) -> RowsAndValues:
        """Return the nearest of the scanned rows. With shortlists, distances are of embeddings."""
        cells = self.cells
        n_queries = len(batch.features)
        own_rows = np.full(n_queries, -1, np.int32) if batch.own_rows is None else batch.own_rows
        accumulator = KnnAccumulator(own_rows, width)
        n_scanned = np.zeros(n_queries, np.int64)
        compare: _PairDistances = partial(self._joint_distances, batch)
        if cells is not None:
            points = self._metric.embed(batch.features)
            if self._uses_shortlists:
                compare = partial(self._embedding_distances, points)

        if cells is None or effort is None:
            members = self._live_rows if row_filter is None else row_filter.rows
            queries_per_batch = _PROBES_PER_BATCH * ROWS_PER_CELL // len(members) + 1
            for queries in split_batches(np.arange(n_queries), queries_per_batch):
                scan = ScanRanges.exhaustive(members, queries)
                self._scan(accumulator, compare, scan, _NO_MASK, n_scanned)
            return accumulator.result()

        mask = _NO_MASK if row_filter is None else row_filter.mask
        probes = cells.probes * effort.factor
        for queries in split_batches(np.arange(n_queries), _PROBES_PER_BATCH // probes + 1):
            query_points = points[queries[0] : queries[-1] + 1]
            for scan in cells.plan_query_scan(query_points, queries, effort.factor):
                self._scan(accumulator, compare, scan, mask, n_scanned)
        rows, distances = accumulator.result()
        if n_scanned.min() < effort.min_scanned and probes < len(cells.centroids):
            retried = n_scanned < effort.min_scanned
            more_effort = effort._replace(factor=_RETRY_FACTOR * effort.factor)
            rows[retried], distances[retried] = self._search(
                batch.select(retried), width, row_filter, more_effort
            )
        return rows, distances

    def _scan(
        self,
        accumulator: KnnAccumulator,
        compare: _PairDistances,
        scan: ScanRanges,
        mask: np.ndarray,
        n_scanned: np.ndarray,
    ) -> None:
        """Compare each query with the rows in its ranges, and push the pairs to `accumulator`.

        Removed rows and those that `mask` excludes are skipped. The rest add to `n_scanned`.
        """
        ranges, members = scan
        if len(n_scanned) > 1:
            # Sort the ranges by their start, so that each cell is fetched once for all its queries.
            ranges = ranges[ranges[:, 1].argsort(kind="stable")]
        while len(ranges):
            queries, rows, n_expanded = expand_scan_ranges(
                ranges, members, mask, _PAIRS_PER_BATCH, self._rows_per_read, n_scanned
            )
            # A mask and a list of members already exclude the removed rows.
            if not (len(mask) or len(members)) and len(self._snapshot.removed_rows):
                is_live = self._snapshot.is_live(rows)
                n_scanned -= np.bincount(queries[~is_live], minlength=len(n_scanned))
                queries, rows = queries[is_live], rows[is_live]
            accumulator.push_pairs(queries, rows, compare(queries, rows))
            ranges = ranges[n_expanded:]

    def _joint_distances(
        self, batch: QueryBatch, queries: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """Return the distance over all measures from query number queries[i] to rows[i]."""
        fused = self._metric
        # Queries have no features only if every measure is a matrix.
        if batch.features.size:
            table, positions = fused.compact_rows(*self.features.locate(rows))
        by_measure = (
            batch.precomputed[measure.name][queries, self._input_positions[rows]]
            if measure.is_matrix
            else fused.measure_paired_distances(measure, batch.features, table, queries, positions)
            for measure in fused.active_measures
        )
        return fuse_distances(fused.active_measures, by_measure)

    def _embedding_distances(
        self, points: np.ndarray, queries: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """Return the Euclidean distance from points[queries[i]] to the embedding of rows[i]."""
        table, positions = self._embeddings.locate(rows)
        return EUCLIDEAN_METRIC.paired_distances(points, table, queries, positions)
