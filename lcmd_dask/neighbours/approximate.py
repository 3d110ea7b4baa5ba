"""Neighbours for a build or an update: each item scans the cells nearest to it.

Neighbour lists from features. A sample's exact neighbours set the effort and check it.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from lcmd_dask.kernels.topk import KnnAccumulator, sort_by_distance
from lcmd_dask.measures.fusion import FusedMetric, isolate_measure
from lcmd_dask.measures.metrics import EUCLIDEAN_METRIC, Metric
from lcmd_dask.neighbours.ivf import ROWS_PER_CELL, IvfCells, search_effort
from lcmd_dask.neighbours.search import SHORTLIST_FACTOR, FeatureSearch, QueryBatch
from lcmd_dask.ranges import split_batches, split_range
from lcmd_dask.runtime.blocks import BuildContext, iter_halo_batches
from lcmd_dask.store import ListTable, Snapshot, StoreArray, StoreTable, TableLike, schema
from lcmd_dask.tuning import TUNING

_READ_BYTES = 8 << 20
_DISTANCES_AT_ONCE = 1 << 17
_ROWS_AT_ONCE = 512

# Rows to scan, and the groups of queries that are each compared with them in one product.
_Tile = tuple[np.ndarray, list[np.ndarray]]

log = logging.getLogger(__name__)

TARGET_RECALL = 0.97
_POOR_RECALL = 0.9
# Half of the sample sets the number of probes, and the other half measures the recall.
_SAMPLE = 512
# Under a costly metric the far end of a list is a matter of chance, and makes no edges.
_COSTLY_SAMPLE, _COSTLY_NEAREST = 16, 20
_FEWEST_PROBES = 16
_SCAN_ALL_BELOW = 5000
_EXACT_TASKS = 64
# New rows that set an update's effort, new rows that check it, and rows of the whole collection.
_UPDATE_SAMPLE = 64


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


def _write_queries(index: IvfIndex, out: StoreArray, sample: np.ndarray) -> None:
    out.write(0, index.features.take(sample))


def _exact_part(
    index: IvfIndex,
    scanned: bool,
    sample: np.ndarray,
    features: StoreArray,
    out: ListTable,
    task: tuple[int, range],
) -> None:
    start, rows = task
    metric = index.scan_metric if scanned else index.metric
    form = index.to_scan_space if scanned else np.asarray
    queries, nearest = form(features.read()), KnnAccumulator(sample, out.width)
    for span in split_range(rows, 1024):
        distances = metric.pairwise_distances(queries, form(index.features.read(span)))
        distances[:, ~index.snapshot.is_live(np.asarray(span))] = np.inf
        nearest.push(np.asarray(span), distances)
    out.write(start, *nearest.result())


def _exact_neighbours(
    context: BuildContext,
    name: str,
    index: IvfIndex,
    sample: np.ndarray,
    k: int,
    *,
    scanned: bool,
    first: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """The sample's k nearest, by one pass over all rows from the `first` on."""
    count, size = context.n_rows, len(sample)
    blocks = np.clip(
        (count - first) // (_EXACT_TASKS * context.block_size), *TUNING.blocks_per_exact_task
    )
    runs = split_range(range(first, count), int(blocks) * context.block_size)
    # Read from the store once, as each of its rows lies in another chunk.
    queries = context.draft.create_tiled_array(
        f"{name}_queries", *[(size, index.features.shape[1])] * 2
    )
    context.run_once("calibrate", _write_queries, index, queries, sample, part=f"{name}_queries")
    # A shard's height must be a multiple of its chunks'.
    height = 1 << (size - 1).bit_length()
    out = replace(context, n_rows=len(runs) * height, block_size=height).create_lists(name, k)
    exact_part = partial(_exact_part, index, scanned, sample, queries, out)
    context.map("calibrate", exact_part, [(n * height, run) for n, run in enumerate(runs)], name)
    rows, distances = np.empty((size, 0), np.int32), np.empty((size, 0), np.float32)
    for starts in split_batches(np.arange(len(runs)) * height, _EXACT_TASKS):
        found = out.take((starts + np.arange(size)[:, None]).ravel())
        more_rows, more = (each.reshape(size, -1) for each in found)
        rows, distances = sort_by_distance(
            np.hstack([rows, more_rows]), np.hstack([distances, more]), k
        )
    return rows, distances


def _cells_before(index: IvfIndex, sample: np.ndarray, rows: np.ndarray, most: int) -> np.ndarray:
    """How many cells each of the sample probes before it meets each of its `rows`, up to `most`."""
    cells = index.cells.centroids.nearest_cells(index.embed(index.features.take(sample)), most)
    ranks = np.empty(rows.shape, int)
    for own, probed, theirs in zip(ranks, cells, rows[:, :, None], strict=True):
        starts, stops = index.cells.bounds(probed)
        inside = (starts <= theirs) & (theirs < stops)
        own[:] = np.where(inside.any(axis=1), inside.argmax(axis=1), most)
    return ranks


def _probes_needed(
    index: IvfIndex, sample: np.ndarray, rows: np.ndarray, distances: np.ndarray
) -> int:
    fewest = max(_FEWEST_PROBES, 4 * rows.shape[1] // ROWS_PER_CELL)
    ranks = _cells_before(index, sample, rows, most := max(TUNING.max_probes, fewest))
    # Where items tie for the last places, any of them will do, wherever these ones lie.
    ranks[distances == distances[:, -1:]] = 0
    needed = int(np.quantile(ranks, TARGET_RECALL)) + 1
    return int(np.clip(needed, fewest, most))


def _search_block(index: IvfIndex, out: ListTable, rows: range) -> float:
    # Tasks on threads must not share what an index keeps.
    found, distances = replace(index).search_block(rows, out.width)
    out.write(rows.start, found, distances)
    return float(distances.max())


def _share_within(listed: TableLike, sample: np.ndarray, k: int, radii: np.ndarray) -> float:
    # By distance and not by row, so that ties count; the margin is for rounding.
    return float(np.mean(listed.take(sample)[:, :k] <= radii * (1 + 2e-5)))


def _sample_recall(
    context: BuildContext,
    name: str,
    index: IvfIndex,
    listed: TableLike,
    sample: np.ndarray,
    scanned: np.ndarray,
) -> tuple[float, int]:
    """The share of the sample's first k that are truly among its k nearest, and k.

    `listed` has the lists' distances, and `scanned` the sample's exact ones as a scan sees them.
    """
    k, distances = scanned.shape[1], scanned
    if index.metric.is_expensive:
        sample, k = sample[:_COSTLY_SAMPLE], min(k, _COSTLY_NEAREST)
        _, distances = _exact_neighbours(context, f"{name}_true", index, sample, k, scanned=False)
    given = listed, sample, k, distances[:, -1:]
    return context.run_once("calibrate", _share_within, *given, part=f"{name}_recall"), k


def _log_recall(recall: float, k: int, text: str) -> None:
    level = logging.WARNING if recall < _POOR_RECALL else logging.INFO
    log.log(level, f"neighbour recall@{k}: {text}")


def find_neighbours(
    context: BuildContext, name: str, index: IvfIndex, out: ListTable, k: int
) -> tuple[dict[str, Any], float]:
    """Fill `out`, of shape (n, width), with each item's nearest.

    Returns the record of the search, with the recall of the first k, and the largest distance.
    """
    rng = np.random.default_rng(context.settings.seed)
    sample = rng.choice(context.n_rows, min(_SAMPLE, context.n_rows), False)
    tuning, checking = slice(0, len(sample) // 2), slice(len(sample) // 2, None)
    rows, distances = _exact_neighbours(context, f"{name}_exact", index, sample, k, scanned=True)
    probes = cells = index.snapshot.record["search"]["probes"]
    if context.n_rows > max(_SCAN_ALL_BELOW, 4 * out.width):
        given = index, sample[tuning], rows[tuning], distances[tuning]
        probes = context.run_once("calibrate", _probes_needed, *given, part=f"{name}_probes")
    effort = search_effort(probes, cells)
    index = replace(index, snapshot=index.snapshot.with_changes(search=effort))
    largest = max(context.map_blocks("neighbours", _search_block, index, out, part=name))
    check = sample[checking], distances[checking]
    recall, k = _sample_recall(context, name, index, out.values, *check)
    _log_recall(recall, k, f"{recall:.3f} on a sample, from {probes} of {cells} cells a query")
    return {**effort, "recall": recall, "recall_at": k}, largest


def _last_distances(index: IvfIndex, rows: np.ndarray) -> list[float]:
    return index.search_rows(rows, index.snapshot.plan.n_neighbours)[1][:, -1].tolist()


class UpdateCalibrator:
    """The same for a snapshot that has the features of its last `added` rows, but not their lists.

    The cells were cut for the items of the build. Items of a new kind are about as far from one
    centre as from another, so they scatter, and must be looked for in many more cells.
    """

    def __init__(self, context: BuildContext, snapshot: Snapshot, added: int, quick: bool) -> None:
        """To be `quick`, it makes no pass over the build's rows, and measures no recall."""
        self._context = replace(context, n_rows=snapshot.n_rows)
        self._index = index = IvfIndex(snapshot, context.halo_bytes)
        self._quick, rng = (
            quick and not index.metric.is_expensive,
            np.random.default_rng(snapshot.settings.seed),
        )
        new = snapshot.n_rows - 1 - rng.choice(added, min(2 * _UPDATE_SAMPLE, added), replace=False)
        self._samples = [new[:_UPDATE_SAMPLE], new[-_UPDATE_SAMPLE:]]
        if not self._quick:
            self._samples.append(rng.choice(np.flatnonzero(snapshot.live_mask()), _UPDATE_SAMPLE))

    @cached_property
    def _exact(self) -> list[tuple[np.ndarray, ...]]:
        """Each sample, and the rows and distances of its nearest."""
        index, samples = self._index, self._samples[:1] if self._quick else self._samples
        k, first = index.snapshot.plan.n_neighbours, index.cells.n_built_rows if self._quick else 0
        found = _exact_neighbours(
            self._context, "exact", index, np.concatenate(samples), k, scanned=True, first=first
        )
        ends = np.cumsum([len(each) for each in samples])[:-1]
        return list(zip(samples, *(np.split(each, ends) for each in found), strict=True))

    def tune(self) -> Snapshot:
        """The snapshot with the number of added rows that a search must scan. It never falls."""
        if (index := self._index).cells.scans_all_added:
            return index.snapshot
        rows, nearest, distances = self._exact[0]
        needed, last = (
            index.cells.count_added_scanned_before(index.embed(index.features.take(rows)), nearest),
            distances[:, -1],
        )
        if self._quick:
            last = np.minimum(
                last, self._context.run_once("calibrate", _last_distances, index, rows)
            )
        # Where items tie for the last places, any of them will do.
        needed[distances >= last[:, None]] = 0
        scanned = min(int(np.quantile(needed, TARGET_RECALL)), TUNING.max_probes * ROWS_PER_CELL)
        effort = {"added_scanned": max(scanned, index.cells.max_added_scanned)}
        return index.snapshot.with_changes(search=index.snapshot.record["search"] | effort)

    def measure_recall(self, snapshot: Snapshot) -> Snapshot:
        """The finished snapshot, with the recall of its lists and of the new ones alone."""
        if self._quick:
            return snapshot
        listed = snapshot[schema.NEIGHBOURS.values]
        (added, k), (recall, _) = (
            _sample_recall(self._context, f"check-{n}", self._index, listed, rows, distances)
            for n, (rows, _, distances) in enumerate(self._exact[1:])
        )
        _log_recall(min(recall, added), k, f"{recall:.3f}, and {added:.3f} for the new items")
        recalls = {"recall": recall, "added_recall": added}
        return snapshot.with_changes(search=snapshot.record["search"] | recalls)
