"""From runs of rows, each of which a query is to scan, to pairs of a query and a row.

The cells' centres as a tree, so that a search reads only the part of them that is near.

Consecutive cells lie together, so a node is simply the mean of a run of the level below.

The cells of a store, and which of them a search looks into.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lcmd_dask.kernels.distances import HALF_SQUARED, direct_pairwise_distances, paired_distances
from lcmd_dask.kernels.hashtable import RowHashMap, unique_with_inverse
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.kmeans import centroid_scores
from lcmd_dask.kernels.topk import argpartition_smallest, argsort_smallest, take_along_rows
from lcmd_dask.ranges import expand_ranges, split_batches
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.store import CachedTable, Snapshot, StoreArray, schema
from lcmd_dask.tuning import TUNING

# A query follows fewer nodes than a build, for low latency: this many, or two for each cell.
_BEAM_ALONE = 64
_NODES_A_TASK = 1024
_POINTS_AT_ONCE = 64
_FEW = 48

ROWS_PER_CELL = 128
_CELLS_FOR_ADDED = 4096
_KEPT_BYTES = 16 << 20


@kernel
def expand_scan_ranges(
    runs: np.ndarray,
    members: np.ndarray,
    marks: np.ndarray,
    most_pairs: int,
    most_rows: int,
    seen: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, int]:
    """The queries and rows of the first runs, within about both limits; and how many runs that is.

    A run is a query, a start and a stop, and equal starts are consecutive. It is of places in
    `members`, and only rows with `marks` count; either may be empty. `seen` counts each query's.
    """
    longest, total = 0, 0
    for _, start, stop in runs[:most_pairs]:
        longest, total = max(longest, stop - start), total + stop - start
    queries = np.empty(min(total, most_pairs + longest) + 1, np.int64)
    rows, count, distinct, used = np.empty(len(queries), np.int32), 0, 0, 0
    while used < min(len(runs), most_pairs) and count < most_pairs and distinct < most_rows:
        query, start, stop = runs[used]
        before = count
        if len(members) or len(marks):
            for place in range(np.uint64(start), np.uint64(stop)):
                rows[np.uint64(count)] = row = members[place] if len(members) else np.int32(place)
                count += marks[np.uint32(row)] if len(marks) else True
        else:
            own, count = rows[count:], count + stop - start
            for place in range(stop - start):
                own[place] = start + place
        queries[before:count] = query
        seen[query] += count - before
        distinct += (count - before) * (used == 0 or start != runs[used - 1, 1])
        used += 1
    return queries[:count], rows[:count], used


@kernel
def cell_scan_ranges(queries: np.ndarray, cells: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """A run for each of cells[i], for queries[i]. bounds[cell] is its start and stop."""
    runs = np.empty((cells.size, 3), np.int64)
    for i in range(len(cells)):
        for j, cell in enumerate(cells[i]):
            runs[i * cells.shape[1] + j] = queries[i], bounds[cell, 0], bounds[cell, 1]
    return runs


def _write_means(below: StoreArray, out: StoreArray, nodes: range) -> None:
    branches = TUNING.centre_tree_branches
    centres = below.read(range(nodes.start * branches, nodes.stop * branches))
    firsts = np.arange(0, len(centres), branches)
    counts = np.diff(firsts, append=len(centres))
    out.write(nodes.start, np.add.reduceat(centres, firsts) / counts[:, None])


def _in_order(gaps: np.ndarray, count: int) -> np.ndarray:
    """The columns of each row's `count` lowest, the lowest first."""
    if count <= _FEW:
        return argsort_smallest(gaps, count)
    places = argpartition_smallest(gaps, count)
    return take_along_rows(places, np.argsort(take_along_rows(gaps, places), axis=1, kind="stable"))


def _beam(count: int) -> int:
    return max(TUNING.centre_tree_beam, -(-count // 4))


def build_centroid_tree(context: BuildContext, centres: StoreArray) -> dict[str, StoreArray]:
    levels: dict[str, StoreArray] = {}
    while len(below := centres) > TUNING.centre_tree_top_nodes:
        name = schema.CENTROID_LEVELS.format(len(levels) + 1)
        nodes = replace(
            context, n_rows=-(-len(below) // TUNING.centre_tree_branches), block_size=_NODES_A_TASK
        )
        levels[name] = centres = nodes.create_array(name, below.shape[1])
        nodes.map_blocks("arrange", _write_means, below, centres, part=name)
    return levels


class CentroidTree:
    """Keeps up to `budget` bytes of each level, and uses only some `columns`."""

    def __init__(self, snapshot: Snapshot, budget: int, columns: slice) -> None:
        tables = [snapshot[schema.CELL_CENTROIDS]]
        while (name := schema.CENTROID_LEVELS.format(len(tables))) in snapshot:
            tables.append(snapshot[name])
        self._counts = list(map(len, tables))
        self._levels = [
            CachedTable(table, budget, lambda rows: rows[:, columns]) for table in tables
        ]
        self._top = np.ascontiguousarray(tables[-1].read()[:, columns])

    def __len__(self) -> int:
        return self._counts[0]

    def take(self, cells: np.ndarray) -> np.ndarray:
        return self._levels[0].take(cells)

    def candidate_cells(self, points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Cells, ascending, with about the `count` nearest to each point among them; and gaps."""
        nodes, gaps = np.arange(len(self._top)), centroid_scores(points, self._top)
        for level, size in zip(self._levels[-2::-1], self._counts[-2::-1], strict=True):
            followed = np.zeros(len(nodes), bool)
            followed[argpartition_smallest(gaps, min(_beam(count), len(nodes)))] = True
            branches = TUNING.centre_tree_branches
            nodes = (nodes[followed, None] * branches + np.arange(branches)).ravel()
            nodes = nodes[nodes < size]
            gaps = centroid_scores(points, level.take(nodes))
        return nodes, gaps

    def nearest_cells(self, points: np.ndarray, count: int) -> np.ndarray:
        """Each point's `count` nearest cells, or all, the nearest first."""
        found, count = [], min(count, len(self))
        for some in split_batches(points, _POINTS_AT_ONCE):
            cells, gaps = self.candidate_cells(some, count)
            found.append(cells[_in_order(gaps, count)])
        return np.vstack(found)

    def nearest_cells_per_query(self, points: np.ndarray, count: int) -> np.ndarray:
        """The same, but each point goes down the tree by itself, so that no other affects it."""
        nodes, count = None, min(count, len(self))
        beam = min(_beam(count), max(2 * count, _BEAM_ALONE))
        gaps = direct_pairwise_distances(HALF_SQUARED, points, self._top)
        for level, size in zip(self._levels[-2::-1], self._counts[-2::-1], strict=True):
            followed = argpartition_smallest(gaps, min(beam, gaps.shape[1]))
            followed = followed if nodes is None else take_along_rows(nodes, followed)
            branches = TUNING.centre_tree_branches
            nodes = (followed[:, :, None] * branches + np.arange(branches)).reshape(len(gaps), -1)
            kept, places = level.locate(nodes.clip(max=size - 1).ravel())
            askers = np.arange(len(nodes)).repeat(nodes.shape[1])
            gaps = paired_distances(HALF_SQUARED, points, kept, askers, places).reshape(nodes.shape)
            gaps[nodes >= size] = np.inf
        best = _in_order(gaps, count)
        return best if nodes is None else take_along_rows(nodes, best)


class ScanRanges(NamedTuple):
    """A row of `runs` is a query, a start and a stop: of places in `members`, or else of rows."""

    ranges: np.ndarray
    members: np.ndarray = np.empty(0, np.int32)

    @classmethod
    def exhaustive(cls, members: np.ndarray, queries: np.ndarray) -> "ScanRanges":
        """All `members` for each of the queries."""
        starts = np.arange(0, len(members), ROWS_PER_CELL)
        bounds = np.stack([starts, np.minimum(starts + ROWS_PER_CELL, len(members))], axis=1)
        pieces = np.tile(np.arange(len(starts), dtype=np.int32), (len(queries), 1))
        return cls(cell_scan_ranges(queries, pieces, bounds), members)


def search_effort(probes: int, cells: int) -> dict[str, int]:
    """Return the record of a search in `probes` cells. Updates may raise `added_scanned`."""
    return {"probes": probes, "added_scanned": min(probes, cells) * ROWS_PER_CELL}


class IvfCells:
    """The rows of each cell: a run from the build, and those that updates have added to it.

    Added rows are few to a cell, so a search looks for them in more cells than for the others:
    in as many as hold `added_scanned` of them. Only `columns` of the centres are used.
    """

    def __init__(self, snapshot: Snapshot, columns: slice = np.s_[:]) -> None:
        self._snapshot, search = snapshot, snapshot.record["search"]
        self.centroids, sizes = (
            CentroidTree(snapshot, _KEPT_BYTES, columns),
            snapshot[schema.CELL_SIZES],
        )
        # A file has the cells of a block, and all blocks but the last have CELL rows for each.
        self._sizes, self._a_block = sizes, sizes.parts[0].file_shape[0]
        # Filled a block at a time. Pages that are never written take no memory.
        self._bounds = np.zeros((len(sizes), 2), np.int64)
        self._unread = -(-len(sizes) // self._a_block)
        self.probes = min(search["probes"], len(self.centroids))
        self.max_added_scanned = search["added_scanned"]

    @cached_property
    def n_built_rows(self) -> int:
        """How many rows the build had."""
        return int(self.bounds(np.array([len(self.centroids) - 1]))[1][0])

    def _read_bounds(self, cells: np.ndarray) -> None:
        if not self._unread or (known := self._bounds[cells, 1]).all():
            return
        firsts = np.unique(cells[known == 0] // self._a_block).astype(np.int64) * self._a_block
        wanted = firsts[:, None] + np.arange(self._a_block)
        real, sizes = wanted < len(self._sizes), np.zeros(wanted.shape, np.int64)
        sizes[real] = self._sizes.take(wanted[real])
        stops = firsts[:, None] * ROWS_PER_CELL + sizes.cumsum(axis=1)
        self._bounds[wanted[real]] = np.stack([stops - sizes, stops], axis=2)[real]
        self._unread -= len(firsts)

    def bounds(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the cells' built rows start and stop."""
        self._read_bounds(cells)
        return self._bounds[cells, 0], self._bounds[cells, 1]

    @cached_property
    def _added(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each added row's cell; the live ones, cell by cell; and the cells of those."""
        snapshot, rows = self._snapshot, np.arange(self.n_built_rows, self._snapshot.n_rows)
        homes = snapshot[schema.ADDED_CELLS].read() if len(rows) else np.empty(0, np.int32)
        live = np.flatnonzero(snapshot.is_live(rows))
        order = live[np.argsort(homes[live], kind="stable")]
        return homes, rows[order].astype(np.int32), homes[order]

    @property
    def scans_all_added(self) -> bool:
        return len(self._added[1]) <= self.max_added_scanned

    def _added_in(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the cells' added rows start and stop among all."""
        some, places = unique_with_inverse(cells)
        starts, stops = np.searchsorted(self._added[2], [some, some + 1])
        return starts[places], stops[places]

    def _added_up_to(self, cells: np.ndarray) -> np.ndarray:
        """For each point's cells, the nearest first, how many added rows lie in the nearer ones."""
        starts, stops = self._added_in(cells)
        return (stops - starts).cumsum(axis=1) - (stops - starts)

    def _holding_added(self, cells: np.ndarray, factor: int = 1) -> np.ndarray:
        """Marks, of each point's cells, the nearest first, those whose added rows are scanned."""
        wanted = self._added_up_to(cells) <= self.max_added_scanned * factor
        wanted[:, : self.probes * factor] = True
        return wanted

    def added_rows_near(self, points: np.ndarray) -> np.ndarray:
        """The added rows to scan for any of some points."""
        if self.scans_all_added:
            return self._added[1]
        cells = self.centroids.nearest_cells(points, max(_CELLS_FOR_ADDED, self.probes))
        wanted = np.unique(cells[self._holding_added(cells)])
        return self._added[1][expand_ranges(*self._added_in(wanted))]

    def count_added_scanned_before(self, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """How many added rows a point's search scans before each of `rows`; 0 for built ones."""
        cells, added = (
            self.centroids.nearest_cells(points, _CELLS_FOR_ADDED),
            rows - self.n_built_rows,
        )
        homes = self._added[0][added.clip(0)]
        places = np.array(
            [RowHashMap(own).lookup(theirs) for own, theirs in zip(cells, homes, strict=True)]
        )
        return np.take_along_axis(self._added_up_to(cells), places, axis=1) * (added >= 0)

    def plan_scan(self, points: np.ndarray, queries: np.ndarray, factor: int) -> list[ScanRanges]:
        """What queries at these points scan, with `factor` times the usual effort."""
        probes, added = self.probes * factor, self._added[1]
        all_added = len(added) <= self.max_added_scanned * factor
        count = probes if all_added else max(_CELLS_FOR_ADDED, probes)
        cells = self.centroids.nearest_cells_per_query(points, count)
        self._read_bounds(probed := np.ascontiguousarray(cells[:, :probes], np.int32))
        built = ScanRanges(cell_scan_ranges(queries, probed, self._bounds))
        if all_added:
            return [built, ScanRanges.exhaustive(added, queries)] if len(added) else [built]
        askers, places = self._holding_added(cells, factor).nonzero()
        runs = np.column_stack([queries[askers], *self._added_in(cells[askers, places])])
        return [built, ScanRanges(runs[runs[:, 1] < runs[:, 2]], added)]

    def group_queries_by_cell(self, pairs: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each cell's built rows and its queries, from pairs packed as cell << 32 | query."""
        cells, queries = np.divmod(np.sort(pairs.ravel()), 1 << 32)
        firsts = np.flatnonzero(np.diff(cells, prepend=-1))
        runs = map(np.arange, *self.bounds(cells[firsts]))
        return list(zip(runs, np.split(queries, firsts[1:]), strict=False))

    def block_probe_pairs(
        self, rows: range, points: np.ndarray, fewest: int
    ) -> Iterator[np.ndarray]:
        """The (cell, query) pairs of built rows, in two waves: their own cells, then the others."""
        own = np.arange(rows.start // ROWS_PER_CELL, -(-rows.stop // ROWS_PER_CELL))
        considered = min(self.probes * TUNING.centres_per_probe, len(self.centroids))
        cells, gaps = self.centroids.candidate_cells(self.centroids.take(own), considered)
        # Whole blocks, with enough rows on either side of this one.
        margin = -(-fewest // (ROWS_PER_CELL * self._a_block)) * self._a_block
        first, last = max(own[0] - margin, 0), min(own[-1] + 1 + margin, len(self.centroids))
        starts, stops = self.bounds(np.arange(first, last))
        starts = np.append(starts, stops[-1])
        waves: tuple[list[np.ndarray], list[np.ndarray]] = ([], [])
        for cell, around in zip(
            own - first, cells[argpartition_smallest(gaps, considered)], strict=True
        ):
            queries = np.arange(starts[cell], starts[cell + 1]) - rows.start
            home = first + _run_with_enough_rows(starts, cell, fewest)
            waves[0].append((home[:, None] << 32 | queries).ravel())
            scores = centroid_scores(points[queries], self.centroids.take(around))
            chosen = around[argpartition_smallest(scores, self.probes)]
            away = (chosen < home[0]) | (chosen > home[-1])
            waves[1].append((chosen << 32 | queries[:, None])[away])
        return map(np.concatenate, waves)


def _run_with_enough_rows(starts: np.ndarray, cell: int, rows: int) -> np.ndarray:
    """Consecutive cells, `cell` among them, that hold at least `rows` rows."""
    stop = min(max(np.searchsorted(starts, starts[cell] + rows), cell + 1), len(starts) - 1)
    start = min(np.searchsorted(starts, starts[stop] - rows, side="right") - 1, cell)
    return np.arange(start, stop)
