"""Neighbours for a build or an update: each item scans the cells nearest to it."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from lcmd_dask.compute.blocks import iter_halo_batches
from lcmd_dask.kernels.selection import KnnAccumulator, sort_by_distance
from lcmd_dask.measures.fused import FusedMetric, isolate_measure
from lcmd_dask.measures.metric import Metric
from lcmd_dask.measures.vectors import EUCLIDEAN_METRIC
from lcmd_dask.neighbours.cells import ROWS_PER_CELL, IvfCells
from lcmd_dask.neighbours.queries import SHORTLIST_FACTOR, FeatureSearch, QueryBatch
from lcmd_dask.spans import split_batches, split_range
from lcmd_dask.store import Snapshot, StoreTable, schema

_READ_BYTES = 8 << 20
_DISTANCES_AT_ONCE = 1 << 17
_ROWS_AT_ONCE = 512

# Rows to scan, and the groups of queries that are each compared with them in one product.
_Tile = tuple[np.ndarray, list[np.ndarray]]


@dataclass(frozen=True)
class IvfIndex:
    """Neighbours among a snapshot's features, under all its measures or `only` one, by number.

    Holds up to `budget` bytes of them. A store without cells is scanned whole.
    """

    snapshot: Snapshot
    budget: int
    measure_index: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Tasks are sent nothing that was read."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def features(self) -> StoreTable:
        return self.snapshot[schema.FEATURES]

    @cached_property
    def cells(self) -> IvfCells:
        return IvfCells(self.snapshot, self._columns)

    @cached_property
    def metric(self) -> FusedMetric:
        measures = self.snapshot.measures
        return FusedMetric(
            measures
            if self.measure_index is None
            else isolate_measure(measures, measures[self.measure_index])
        )

    @cached_property
    def _columns(self) -> slice:
        if self.measure_index is None:
            return np.s_[:]
        fused, row = self.snapshot.fused_metric, self.features.read(range(1))
        return fused.embedding_columns(row)[
            fused.active_measures.index(fused.measures[self.measure_index])
        ]

    def embed(self, features: np.ndarray) -> np.ndarray:
        """The points that the cells were cut in."""
        return np.ascontiguousarray(self.snapshot.fused_metric.embed(features)[:, self._columns])

    def to_scan_space(self, features: np.ndarray) -> np.ndarray:
        """What a scan compares: the embedding where the metric is too costly to scan with."""
        return self.embed(features) if self.metric.is_expensive else features

    @property
    def scan_metric(self) -> Metric:
        return EUCLIDEAN_METRIC if self.metric.is_expensive else self.metric

    def search_block(self, rows: range, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The neighbours of a block of a build: rows and distances, of shape (block, width)."""
        own, costly = self.features.read(rows), self.metric.is_expensive
        listed = min(int(width * SHORTLIST_FACTOR) if costly else width, len(self.features) - 1)
        nearest, queries = KnnAccumulator(np.asarray(rows), listed), self.to_scan_space(own)
        # The closest cells go first: the bound that they set turns most later rows away.
        for pairs in self.cells.block_probe_pairs(rows, self.embed(own), listed + 1):
            tiles = [
                (cell, split_batches(asking, max(_DISTANCES_AT_ONCE // len(cell), 64)))
                for cell, asking in self.cells.group_queries_by_cell(pairs)
            ]
            self._scan(nearest, queries, tiles)
        found, distances = nearest.result()
        return self._rescore(own, found, width) if costly else (found, distances)

    def search_rows(self, rows: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The same for any rows, in a store that may have had updates."""
        own, nearest = self.features.take(rows), KnnAccumulator(rows, width)
        if schema.CELL_CENTROIDS in self.snapshot and not self.metric.is_expensive:
            cells, queries, points = self.cells, np.arange(len(rows)), self.embed(own)
            probed = cells.centroids.nearest_cells(points, cells.probes)
            found = cells.group_queries_by_cell(probed << 32 | queries[:, None])
            found += [
                (cells.added_rows_near(points[asking]), asking)
                for asking in split_batches(queries, ROWS_PER_CELL)
            ]
            tiles = [
                (some, [asking])
                for near, asking in found
                for some in split_batches(near[self.snapshot.is_live(near)], _ROWS_AT_ONCE)
            ]
            self._scan(nearest, own, tiles)
        listed, distances = nearest.result()
        if (short := listed[:, -1] < 0).any():
            search = FeatureSearch(self.snapshot, self.budget)
            listed[short], distances[short] = search.nearest(
                QueryBatch(own, {}, rows).select(short), width
            )
        return listed, distances

    def _scan(self, nearest: KnnAccumulator, queries: np.ndarray, tiles: list[_Tile]) -> None:
        """Offer each tile's rows to its queries, with a few megabytes of them read at a time."""
        for batch in split_batches(
            tiles, max(_READ_BYTES // (ROWS_PER_CELL * self.features.row_bytes), 1)
        ):
            runs = [rows for rows, _ in batch]
            features = self.to_scan_space(self.features.take(np.concatenate(runs)))
            ends = np.cumsum([len(rows) for rows in runs])
            for (rows, groups), theirs in zip(batch, np.split(features, ends[:-1]), strict=True):
                for asking in groups:
                    distances = self.scan_metric.pairwise_distances(queries[asking], theirs)
                    nearest.push(rows, distances, asking)

    def _rescore(
        self, own: np.ndarray, shortlists: np.ndarray, width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The `width` nearest of each shortlist under the metric itself."""
        distances = np.empty(shortlists.shape, np.float32)
        for part, halo, places in iter_halo_batches(shortlists, self._halo_rows, 1):
            askers = np.repeat(np.arange(part.start, part.stop), shortlists.shape[1])
            slots = places.ravel().astype(np.int64)
            found = self.metric.paired_distances(own, self.features.take(halo), askers, slots)
            distances[part] = found.reshape(-1, shortlists.shape[1])
        return sort_by_distance(shortlists, distances, width)

    @property
    def _halo_rows(self) -> int:
        # Half, because each measure's columns are copied out to be compared.
        return self.budget // (2 * self.features.row_bytes)

    def iter_local_distances(self, members: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """For parts of `members`, the distances among the items that each row lists."""
        side = members.shape[1]
        first, second = np.triu_indices(side, 1)
        for part, halo, places in iter_halo_batches(members, self._halo_rows, 1):
            features = self.features.take(halo)
            slots = places.astype(np.int64)
            for span in split_range(len(slots), max((1 << 20) // side**2, 1)):
                some = slots[span.start : span.stop]
                pairs = some[:, first].ravel(), some[:, second].ravel()
                upper = self.metric.paired_distances(features, features, *pairs).reshape(
                    len(some), -1
                )
                local = np.zeros((len(some), side, side), np.float32)
                local[:, first, second] = local[:, second, first] = upper
                yield slice(part.start + span.start, part.start + span.stop), local
            del features
