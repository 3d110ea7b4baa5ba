"""The cells of a store, and which of them a search looks into."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from lcmd_dask.kernels.distances import HALF_SQUARED, direct_distances
from lcmd_dask.kernels.kmeans import centre_scores
from lcmd_dask.kernels.selection import lowest_unsorted, smallest
from lcmd_dask.store import Snapshot, schema

CELL = 128
# A query of a build ranks only the centres near its own cell's: this many for each probe.
_CENTRES_A_PROBE = 12


class Cells:
    """The rows of each cell: a run from the build, and those that updates have added to it.

    Added rows are few to a cell, so a search looks for them in more cells than for the others:
    in as many as hold `added_scanned` of them. Only `columns` of the centres are used.
    """

    def __init__(self, snapshot: Snapshot, columns: slice = np.s_[:]) -> None:
        self._snapshot, search = snapshot, snapshot.record["search"]
        centres, sizes = snapshot[schema.CELL_CENTRES].read(), snapshot[schema.CELL_SIZES].read()
        self.centres = np.ascontiguousarray(centres[sizes > 0, columns])
        self.starts = np.concatenate([[0], np.cumsum(sizes[sizes > 0])])
        self.probes = min(search["probes"], len(self.centres))
        self.added_scanned = search.get("added_scanned", self.probes * CELL)

    @cached_property
    def _live_sizes(self) -> np.ndarray:
        live = self._snapshot.live()[: self.starts[-1]]
        return np.add.reduceat(live, self.starts[:-1], dtype=np.int64)

    @cached_property
    def _added(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each added row's cell; the live ones, cell by cell; and where each cell's begin."""
        snapshot, built = self._snapshot, self.starts[-1]
        homes = snapshot[schema.ADDED_CELLS].read() if snapshot.rows > built else np.empty(0, int)
        added = np.flatnonzero(snapshot.live()[built:])
        order = added[np.argsort(homes[added], kind="stable")]
        return homes, built + order, np.searchsorted(homes[order], np.arange(len(self.starts)))

    def _added_up_to(self, gaps: np.ndarray) -> np.ndarray:
        """For each point and cell, how many added rows lie in the nearer cells."""
        order, before = np.argsort(gaps, axis=1), np.empty(gaps.shape, np.int64)
        sizes = np.diff(self._added[2])[order]
        np.put_along_axis(before, order, sizes.cumsum(axis=1) - sizes, axis=1)
        return before

    def added_near(self, gaps: np.ndarray) -> np.ndarray:
        """The added rows to scan for any of some points, whose `gaps` to the centres are given."""
        _, rows, starts = self._added
        if len(rows) <= self.added_scanned:
            return rows
        probed = gaps <= np.partition(gaps, self.probes - 1, axis=1)[:, self.probes - 1, None]
        wanted = probed | (self._added_up_to(gaps) <= self.added_scanned)
        return rows[_runs(starts, np.flatnonzero(wanted.any(axis=0)))]

    def added_before(self, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """How many added rows a point's search scans before each of `rows`; 0 for built ones."""
        before = self._added_up_to(centre_scores(points, self.centres))
        added = rows - self.starts[-1]
        return np.take_along_axis(before, self._added[0][added.clip(0)], axis=1) * (added >= 0)

    def rows_near(self, point: np.ndarray, fewest: int) -> np.ndarray:
        """The rows of the nearest cells: `probes` of them, or more if they hold under `fewest`."""
        gaps = direct_distances(HALF_SQUARED, point, self.centres)
        cells, added = smallest(gaps[0], self.probes)[0], self.added_near(gaps)
        if self._live_sizes[cells].sum() < (fewest := fewest - len(added)):
            cells, _ = smallest(gaps[0], len(self.centres))
            cells = cells[: np.searchsorted(self._live_sizes[cells].cumsum(), fewest) + 1]
        return np.concatenate([_runs(self.starts, cells), added])

    def askers(self, pairs: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each cell's built rows and its queries, from pairs packed as cell << 32 | query."""
        cells, queries = np.divmod(np.sort(pairs.ravel()), 1 << 32)
        cells, firsts = np.unique(cells, return_index=True)
        runs = map(np.arange, self.starts[cells], self.starts[cells + 1])
        return list(zip(runs, np.split(queries, firsts[1:]), strict=False))

    def pairs_of_block(self, rows: range, points: np.ndarray, fewest: int) -> Iterator[np.ndarray]:
        """The (cell, query) pairs of built rows, in two waves: their own cells, then the others."""
        centres, starts = self.centres, self.starts
        first, last = np.searchsorted(starts, [rows.start, rows.stop])
        considered = min(self.probes * _CENTRES_A_PROBE, len(centres))
        near = lowest_unsorted(centre_scores(centres[first:last], centres), considered)
        waves: tuple[list[np.ndarray], list[np.ndarray]] = ([], [])
        for cell, around in zip(range(first, last), near, strict=True):
            queries = np.arange(starts[cell], starts[cell + 1]) - rows.start
            home = _run_with_enough_rows(starts, cell, fewest)
            waves[0].append((home[:, None] << 32 | queries).ravel())
            scores = centre_scores(points[queries], centres[around])
            chosen = around[lowest_unsorted(scores, self.probes)]
            away = (chosen < home[0]) | (chosen > home[-1])
            waves[1].append((chosen << 32 | queries[:, None])[away])
        return map(np.concatenate, waves)


def _runs(starts: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    stops = starts[chosen + 1]
    lengths = stops - starts[chosen]
    ends = lengths.cumsum()
    return np.arange(ends[-1]) + (stops - ends).repeat(lengths)


def _run_with_enough_rows(starts: np.ndarray, cell: int, rows: int) -> np.ndarray:
    """Consecutive cells, `cell` among them, that hold at least `rows` rows."""
    stop = min(max(np.searchsorted(starts, starts[cell] + rows), cell + 1), len(starts) - 1)
    start = min(np.searchsorted(starts, starts[stop] - rows, side="right") - 1, cell)
    return np.arange(start, stop)
