"""Nearest items for queries: each by itself, and among all items or those that pass a filter.

BLAS is not used: it rounds by the shape of a product, so an answer would depend on its batch.
"""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from lcmd_dask.kernels.sparse_rows import look_up_values, mark_first_occurrences
from lcmd_dask.kernels.topk import KnnAccumulator, sort_by_distance, take_along_rows
from lcmd_dask.measures.fusion import fuse_distances
from lcmd_dask.measures.metrics import EUCLIDEAN_METRIC
from lcmd_dask.neighbours.ivf import ROWS_PER_CELL, IvfCells, ScanRanges, expand_scan_ranges
from lcmd_dask.ranges import split_batches
from lcmd_dask.store import CachedTable, Snapshot, schema

SHORTLIST_FACTOR = 1.5
_PAIRS_AT_ONCE = 1 << 16
_READ_BYTES = 8 << 20
# Probed cells that are looked up at once.
_CELLS_AT_ONCE = 1 << 15
# All that pass a filter are scanned if that is at most so many usual scans.
_SCANS_FOR_EXACT = 3
# Testing a row against a filter is so many times quicker than comparing it.
_TESTS_A_DISTANCE = 16
_NO_MARKS = np.empty(0, bool)

# The distance from each query, by its position, to each row.
_Compare = Callable[[np.ndarray, np.ndarray], np.ndarray]
# Some rows for each query, and their distances.
RowsAndValues = tuple[np.ndarray, np.ndarray]


def look_up_distances(lists: RowsAndValues, rows: np.ndarray) -> np.ndarray:
    """The distance of rows[i, j] in list i; NaN where it is absent."""
    listed, distances = lists
    numbers = np.arange(1, listed.shape[1] + 1, dtype=np.float32) * mark_first_occurrences(listed)
    places = look_up_values(listed, numbers, rows).astype(np.int32)
    return np.where(places > 0, take_along_rows(distances, (places - 1).clip(0)), np.float32("nan"))


class QueryBatch(NamedTuple):
    """Queries' `features`, and under each measure that is a matrix, their `given` distances.

    Those are to the items in input order. A query that is an item has one of the `own_rows`.
    Where there is nothing to search by, a query is its `hits`: some rows and their distances.
    """

    features: np.ndarray
    precomputed: Mapping[str, np.ndarray] = {}
    own_rows: np.ndarray | None = None
    hits: RowsAndValues | None = None
    is_text: bool = False

    def select(self, chosen: np.ndarray | slice) -> "QueryBatch":
        given = {name: values[chosen] for name, values in self.precomputed.items()}
        own_rows = None if self.own_rows is None else self.own_rows[chosen]
        hits = self.hits and (self.hits[0][chosen], self.hits[1][chosen])
        return QueryBatch(self.features[chosen], given, own_rows, hits, self.is_text)


class RowFilter(NamedTuple):
    """The items that pass a filter: `marks` for all rows, and the marked `rows`."""

    mask: np.ndarray
    rows: np.ndarray

    @classmethod
    def from_mask(cls, marks: np.ndarray) -> "RowFilter":
        return cls(marks, np.flatnonzero(marks).astype(np.int32))


class FeatureSearch:
    """Holds up to `budget` bytes of features. A store without cells is scanned whole."""

    def __init__(self, snapshot: Snapshot, budget: int) -> None:
        self._snapshot, self._metric, self._budget = (
            snapshot,
            snapshot.fused_metric.allow_missing(),
            budget,
        )
        self.cells = IvfCells(snapshot) if schema.CELL_CENTROIDS in snapshot else None
        self._shortlists = self._metric.is_expensive and self.cells is not None
        self._most_rows = _PAIRS_AT_ONCE
        if schema.FEATURES in snapshot:
            features = snapshot[schema.FEATURES]
            self.features = CachedTable(features, budget // (1 + self._shortlists))
            self._most_rows = max(_READ_BYTES // features.row_bytes, 1)

    @cached_property
    def _embeddings(self) -> CachedTable:
        return CachedTable(self._snapshot[schema.FEATURES], self._budget // 2, self._metric.embed)

    @cached_property
    def _items(self) -> np.ndarray:
        return np.flatnonzero(self._snapshot.live_mask()).astype(np.int32)

    @cached_property
    def _positions(self) -> np.ndarray:
        return self._snapshot.input_positions()

    def queries_from_rows(self, rows: np.ndarray) -> QueryBatch:
        return QueryBatch(self.features.take(rows), {}, rows)

    def _paired(self, points: QueryBatch, askers: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """From query askers[i] to rows[i]."""
        fused, features = self._metric, points.features
        kept, places = (
            fused.compact_rows(*self.features.locate(rows)) if features.size else (features,) * 2
        )
        each = (
            points.precomputed[m.name][askers, self._positions[rows]]
            if m.is_matrix
            else fused.measure_paired_distances(m, features, kept, askers, places)
            for m in fused.active_measures
        )
        return fuse_distances(fused.active_measures, each)

    def distances(
        self, points: QueryBatch, rows: np.ndarray, known: RowsAndValues | None = None
    ) -> np.ndarray:
        """From query i to each of rows[i]. A costly metric spares those that are `known`."""
        askers, wanted = np.arange(len(rows)).repeat(rows.shape[1]), rows.ravel()
        found = np.full(rows.size, np.nan, np.float32)
        if known and self._metric.is_expensive:
            found = look_up_distances(known, rows).ravel()
        unknown = np.flatnonzero(np.isnan(found))
        if len(unknown) > self._most_rows:
            # In the store's order, so that no chunk is read twice.
            unknown = unknown[wanted[unknown].argsort()]
        pairs = (
            split_batches(askers[unknown], self._most_rows),
            split_batches(wanted[unknown], self._most_rows),
        )
        if pieces := list(map(partial(self._paired, points), *pairs)):
            found[unknown] = np.concatenate(pieces)
        return found.reshape(rows.shape)

    def _gaps(self, embedded: np.ndarray, askers: np.ndarray, rows: np.ndarray) -> np.ndarray:
        kept, places = self._embeddings.locate(rows)
        return EUCLIDEAN_METRIC.paired_distances(embedded, kept, askers, places)

    def _scan(
        self,
        nearest: KnnAccumulator,
        compare: _Compare,
        scanned: ScanRanges,
        marks: np.ndarray,
        seen: np.ndarray,
    ) -> None:
        """Cell by cell, so that each is fetched once for all its queries."""
        runs, members = scanned
        if len(seen) > 1:
            runs = runs[runs[:, 1].argsort(kind="stable")]
        while len(runs):
            limits = _PAIRS_AT_ONCE, self._most_rows
            askers, rows, used = expand_scan_ranges(runs, members, marks, *limits, seen)
            if not (len(marks) or len(members)) and len(self._snapshot.removed_rows):
                live = self._snapshot.is_live(rows)
                seen -= np.bincount(askers[~live], minlength=len(seen))
                askers, rows = askers[live], rows[live]
            nearest.push_pairs(askers, rows, compare(askers, rows))
            runs = runs[used:]

    def _effort(self, passing: RowFilter | None, width: int) -> tuple[int, int]:
        """So many times the usual cells, or 0 to scan all items; and the fewest rows to see."""
        if self.cells is None:
            return 0, 0
        if passing is None:
            return 1, width + 1
        usual, count = self.cells.probes * ROWS_PER_CELL, len(passing.rows)
        factor = -(-self._snapshot.n_items // count)
        if count <= max(usual, width) * (_SCANS_FOR_EXACT + factor / _TESTS_A_DISTANCE):
            return 0, 0
        return factor, max(width + 1, usual // 2)

    def _search(
        self, points: QueryBatch, width: int, passing: RowFilter | None, factor: int, fewest: int
    ) -> tuple[np.ndarray, np.ndarray]:
        count, cells, own_rows = len(points.features), self.cells, points.own_rows
        nearest = KnnAccumulator(
            np.full(count, -1, np.int32) if own_rows is None else own_rows, width
        )
        seen, queries = np.zeros(count, np.int64), np.arange(count)
        compare: _Compare = partial(self._paired, points)
        if cells:
            embedded = self._metric.embed(points.features)
            compare = partial(self._gaps, embedded) if self._shortlists else compare
        if not (cells and factor):
            members = self._items if passing is None else passing.rows
            for some in split_batches(queries, _CELLS_AT_ONCE * ROWS_PER_CELL // len(members) + 1):
                self._scan(nearest, compare, ScanRanges.exhaustive(members, some), _NO_MARKS, seen)
            return nearest.result()
        marks = _NO_MARKS if passing is None else passing.mask
        for some in split_batches(queries, _CELLS_AT_ONCE // (cells.probes * factor) + 1):
            for runs in cells.plan_scan(embedded[some[0] : some[-1] + 1], some, factor):
                self._scan(nearest, compare, runs, marks, seen)
        listed, distances = nearest.result()
        if seen.min() < fewest and cells.probes * factor < len(cells.centroids):
            short = seen < fewest
            more = self._search(points.select(short), width, passing, 3 * factor, fewest)
            listed[short], distances[short] = more
        return listed, distances

    def nearest(
        self, points: QueryBatch, width: int, passing: RowFilter | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rows and distances, of shape (queries, width). There must be so many other items."""
        listed = width
        if self._shortlists:
            others = self._snapshot.n_items if passing is None else len(passing.rows)
            listed = min(int(width * SHORTLIST_FACTOR), others - (points.own_rows is not None))
            listed = max(listed, width)
        rows, distances = self._search(points, listed, passing, *self._effort(passing, listed))
        if not self._shortlists:
            return rows, distances
        return sort_by_distance(rows, self.distances(points, rows), width)
