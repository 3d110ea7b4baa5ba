"""The nearest indexed items of one item, read from the cells around it.

Queries are taken one at a time and compared without BLAS, whose rounding depends on the shape
of a product, so that an answer never depends on the other queries of a batch.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from lcmd_dask.kernels.distances import HALF_SQUARED, direct_distances
from lcmd_dask.kernels.kmeans import centre_scores
from lcmd_dask.kernels.selection import Nearest, smallest
from lcmd_dask.measures.joint import Joint, blend
from lcmd_dask.measures.metric import Metric
from lcmd_dask.measures.vectors import EUCLIDEAN
from lcmd_dask.spans import spans
from lcmd_dask.stages.cells import CELL, Cells
from lcmd_dask.stages.search import SHORTLIST_FACTOR
from lcmd_dask.store.cache import Cached
from lcmd_dask.store.contents import Contents

ADDED_SCANNED = "added_scanned"
_ROWS_AT_ONCE = 512


def _to_each(metric: Metric, own: np.ndarray, table: Cached, rows: np.ndarray) -> np.ndarray:
    kept, places = table.locate(rows)
    return metric.paired(own, kept, np.zeros_like(places), places)


class CellDirectory:
    """The rows of each cell: a run from the build, and those that updates have added to it.

    Added rows are few to a cell, so a search looks for them in more cells than for the others:
    in as many as hold `added_scanned` of them.
    """

    def __init__(self, contents: Contents, live: np.ndarray) -> None:
        self.centres, self._starts = Cells(contents["cell_centres"], contents["cell_sizes"]).load()
        search, built = contents.record["search"], self._starts[-1]
        self.probes = min(search["probes"], len(self.centres))
        self.added_scanned = search.get(ADDED_SCANNED, self.probes * CELL)
        self._homes = contents["added_cells"].read() if len(live) > built else np.empty(0, np.int32)
        added = np.flatnonzero(live[built:])
        order = added[np.argsort(self._homes[added], kind="stable")]
        self._added_rows = built + order
        self._added_starts = np.searchsorted(self._homes[order], np.arange(len(self._starts)))
        self._added_sizes = np.diff(self._added_starts)
        self._sizes = np.add.reduceat(live[:built], self._starts[:-1], dtype=np.int64)

    def built_rows(self, cells: np.ndarray) -> np.ndarray:
        return _runs(self._starts, cells)

    def _added_up_to(self, gaps: np.ndarray) -> np.ndarray:
        """For each point and cell, how many added rows lie in the nearer cells."""
        order, before = np.argsort(gaps, axis=1), np.empty(gaps.shape, np.int64)
        sizes = self._added_sizes[order]
        np.put_along_axis(before, order, sizes.cumsum(axis=1) - sizes, axis=1)
        return before

    def added_near(self, gaps: np.ndarray) -> np.ndarray:
        """The added rows to scan for any of some points, whose `gaps` to the centres are given."""
        if len(self._added_rows) <= self.added_scanned:
            return self._added_rows
        probed = gaps <= np.partition(gaps, self.probes - 1, axis=1)[:, self.probes - 1, None]
        wanted = probed | (self._added_up_to(gaps) <= self.added_scanned)
        return self._added_rows[_runs(self._added_starts, np.flatnonzero(wanted.any(axis=0)))]

    def added_before(self, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """How many added rows a point's search scans before each of `rows`; 0 for built ones."""
        before, added = (
            self._added_up_to(centre_scores(points, self.centres)),
            rows - self._starts[-1],
        )
        return np.take_along_axis(before, self._homes[added.clip(0)], axis=1) * (added >= 0)

    def rows_near(self, point: np.ndarray, fewest: int) -> np.ndarray:
        """The rows of the nearest cells: `probes` of them, or more if they hold under `fewest`."""
        gaps = direct_distances(HALF_SQUARED, point, self.centres)
        cells, added = smallest(gaps[0], self.probes)[0], self.added_near(gaps)
        if self._sizes[cells].sum() < (fewest := fewest - len(added)):
            cells, _ = smallest(gaps[0], len(self.centres))
            cells = cells[: np.searchsorted(self._sizes[cells].cumsum(), fewest) + 1]
        return np.concatenate([self.built_rows(cells), added])


def _runs(starts: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    stops = starts[chosen + 1]
    lengths = stops - starts[chosen]
    ends = lengths.cumsum()
    return np.arange(ends[-1]) + (stops - ends).repeat(lengths)


class Finder:
    """Holds up to `budget` bytes of the features. A store without cells is scanned whole."""

    def __init__(self, contents: Contents, budget: int) -> None:
        self._contents, self._budget = contents, budget
        self.joint, self.live = Joint(contents.measures), contents.live()
        self._cells = CellDirectory(contents, self.live) if "cell_centres" in contents else None

    @cached_property
    def features(self) -> Cached:
        return Cached(self._contents["features"], self._budget // (1 + self.joint.costly))

    @cached_property
    def _embeddings(self) -> Cached:
        return Cached(self._contents["features"], self._budget // 2, self.joint.embed)

    @cached_property
    def _input_order(self) -> np.ndarray:
        return self._contents.input_order()

    def nearest(
        self,
        features: np.ndarray,
        count: int,
        own_row: int = -1,
        given: Mapping[str, np.ndarray] | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows and distances of up to `count` items, nearest first.

        `features` is one row. `given` has the distances to the items, in input order, under
        each measure that is a matrix.
        """
        given, joint = given or {}, self.joint
        if any(np.isnan(values).any() for values in (features, *given.values())):
            joint = Joint(tuple(replace(measure, missing=1) for measure in joint.measures))
        if self._cells:
            point = joint.embed(features)
            rows = self._cells.rows_near(point, count + 1)
            rows = rows[self.live[rows] & (rows != own_row)]
            if self.joint.costly:
                gaps = _to_each(EUCLIDEAN, point, self._embeddings, rows)
                rows = rows[smallest(gaps, int(count * SHORTLIST_FACTOR))[0]]
        else:
            rows = self._input_order[self._input_order != own_row]
        places, distances = smallest(self._distances(joint, features, given, rows), count)
        return rows[places].astype(np.int32), distances

    def nearest_of_rows(self, own_rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """As `nearest`, for items of the store. Those that probe a cell scan it together."""
        features, nearest = self._contents["features"].take(own_rows), Nearest(own_rows, count)
        if self._cells and not self.joint.costly:
            scores = centre_scores(self.joint.embed(features), self._cells.centres)
            probes = self._cells.probes
            probed = np.argpartition(scores, probes - 1, axis=1)[:, :probes].ravel()
            order = np.argsort(probed, kind="stable")
            cells, firsts = np.unique(probed[order], return_index=True)
            for cell, asking in zip(
                cells[:, None], np.split(order // probes, firsts[1:]), strict=True
            ):
                rows = self._cells.built_rows(cell)
                self._scan(nearest, features, asking, rows[self.live[rows]])
            for asking in map(np.asarray, spans(len(own_rows), CELL)):
                self._scan(nearest, features, asking, self._cells.added_near(scores[asking]))
        listed, distances = nearest.result()
        for short in np.flatnonzero(listed[:, -1] < 0):
            listed[short], distances[short] = self.nearest(
                features[short, None], count, own_rows[short]
            )
        return listed, distances

    def _scan(
        self, nearest: Nearest, features: np.ndarray, asking: np.ndarray, rows: np.ndarray
    ) -> None:
        for part in spans(len(rows), _ROWS_AT_ONCE):
            some = rows[part.start : part.stop]
            nearest.offer(
                some, self.joint.between(features[asking], self.features.take(some)), asking
            )

    def _distances(
        self, joint: Joint, features: np.ndarray, given: Mapping[str, np.ndarray], rows: np.ndarray
    ) -> np.ndarray:
        askers = np.zeros(len(rows), np.int64)
        kept, places = self.features.locate(rows) if features.size else (features, askers)
        if len(joint.measures) > 1 and features.size:
            # Each measure's columns are copied out, so only the wanted rows should be there.
            kept, places = kept.take(places, axis=0), np.arange(len(rows))
        return blend(
            joint.active,
            (
                given[measure.name].copy()
                if measure.is_matrix
                else joint.pairs_apart(measure, features, kept, askers, places)
                for measure in joint.active
            ),
        )
