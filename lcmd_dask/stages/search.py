"""Nearest neighbours through the cells: each query scans the cells with the nearest centres."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from lcmd_dask.kernels.kmeans import centre_scores
from lcmd_dask.kernels.selection import Nearest
from lcmd_dask.measures.joint import Joint
from lcmd_dask.measures.metric import Metric
from lcmd_dask.measures.vectors import EUCLIDEAN
from lcmd_dask.spans import spans
from lcmd_dask.stages.cells import CELL, Cells
from lcmd_dask.stages.work import halo_batches, slot_table, sorted_by
from lcmd_dask.store.arrays import Rows

# A query ranks only the centres near its own cell's: this many for each one that it probes.
_CENTRES_A_PROBE = 12
_READ_BYTES = 8 << 20
_DISTANCES_AT_ONCE = 1 << 17
SHORTLIST_FACTOR = 1.5


@dataclass(frozen=True)
class Search:
    """Finds neighbours under `metric`, in cells that were cut in `columns` of `joint.embed`."""

    features: Rows
    cells: Cells
    joint: Joint
    metric: Metric
    halo_bytes: int
    columns: slice = field(default_factory=lambda: slice(None))
    probes: int = 0
    removed: Rows | None = None

    def embed(self, features: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self.joint.embed(features)[:, self.columns])

    def scanned_form(self, features: np.ndarray) -> np.ndarray:
        """What a scan compares: the embedding where the metric is too costly to scan with."""
        return self.embed(features) if self.metric.costly else features

    @property
    def scanning_metric(self) -> Metric:
        return EUCLIDEAN if self.metric.costly else self.metric

    def scanned_width(self, width: int) -> int:
        shortlist = int(width * SHORTLIST_FACTOR) if self.metric.costly else width
        return min(shortlist, len(self.features) - 1)

    def load_cells(self) -> tuple[np.ndarray, np.ndarray]:
        centres, starts = self.cells.load()
        return np.ascontiguousarray(centres[:, self.columns]), starts

    def with_probes(self, probes: int) -> "Search":
        return replace(self, probes=probes)

    def neighbours(self, rows: range, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows and distances of the `width` nearest items of each row of a block."""
        own = self.features.read(rows)
        scanned_width = self.scanned_width(width)
        nearest = Nearest(np.asarray(rows), scanned_width)
        centres, starts = self.load_cells()
        queries = self.scanned_form(own)
        # The closest cells go first: the bound that they set turns most later rows away.
        for pairs in self._pairs(rows, self.embed(own), centres, starts, scanned_width):
            self._scan(nearest, queries, starts, *pairs)
        found, distances = nearest.result()
        return self.rescore(own, found, width) if self.metric.costly else (found, distances)

    def _pairs(
        self, rows: range, points: np.ndarray, centres: np.ndarray, starts: np.ndarray, width: int
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """The (cell, query) pairs to scan, in two waves: a query's own cells, then the others."""
        first, last = np.searchsorted(starts, [rows.start, rows.stop])
        probes = min(self.probes, len(centres))
        considered = min(probes * _CENTRES_A_PROBE, len(centres))
        scores = centre_scores(centres[first:last], centres)
        near = np.argpartition(scores, considered - 1, axis=1)[:, :considered]
        waves: tuple[list[np.ndarray], list[np.ndarray]] = ([], [])
        for cell, around in zip(range(first, last), near, strict=True):
            queries = np.arange(starts[cell], starts[cell + 1]) - rows.start
            home = _run_with_enough_rows(starts, cell, width + 1)
            waves[0].append((home[:, None] << 32 | queries).ravel())
            scores = centre_scores(points[queries], centres[around])
            chosen = around[np.argpartition(scores, probes - 1, axis=1)[:, :probes]]
            away = (chosen < home[0]) | (chosen > home[-1])
            waves[1].append((chosen << 32 | queries[:, None])[away])
        return [np.divmod(np.sort(np.concatenate(wave)), 1 << 32) for wave in waves]

    def _scan(
        self,
        nearest: Nearest,
        queries: np.ndarray,
        starts: np.ndarray,
        pair_cells: np.ndarray,
        pair_queries: np.ndarray,
    ) -> None:
        cells, firsts = np.unique(pair_cells, return_index=True)
        askers = dict(zip(cells, pairwise([*firsts, len(pair_cells)]), strict=True))
        for cell, rows, features in self._stream(cells, starts):
            asking = pair_queries[slice(*askers[cell])]
            for part in spans(len(asking), max(_DISTANCES_AT_ONCE // len(rows), 64)):
                some = asking[part.start : part.stop]
                nearest.offer(rows, self.scanning_metric.between(queries[some], features), some)

    def _stream(
        self, cells: np.ndarray, starts: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each cell's rows and their scanned form, with a few megabytes in memory at a time."""
        for part in spans(len(cells), max(_READ_BYTES // (CELL * self.features.row_bytes), 1)):
            batch = cells[part.start : part.stop]
            runs = [np.arange(starts[cell], starts[cell + 1]) for cell in batch]
            features = self.scanned_form(self.features.take(np.concatenate(runs)))
            ends = np.cumsum([len(run) for run in runs])
            yield from zip(batch, runs, np.split(features, ends[:-1]), strict=True)

    def rescore(
        self, own: np.ndarray, shortlists: np.ndarray, width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The `width` nearest of each shortlist under the metric itself."""
        distances = np.empty(shortlists.shape, np.float32)
        for part, halo in halo_batches(shortlists, len(self.features), self.most_halo_rows, 1):
            askers = np.repeat(np.arange(part.start, part.stop), shortlists.shape[1])
            slots = slot_table(halo)[shortlists[part]].ravel().astype(np.int64)
            found = self.metric.paired(own, self.features.take(halo), askers, slots)
            distances[part] = found.reshape(-1, shortlists.shape[1])
        return sorted_by(shortlists, distances, width)

    @property
    def most_halo_rows(self) -> int:
        # Half, because each measure's columns are copied out to be compared.
        return self.halo_bytes // (2 * self.features.row_bytes)

    def among(self, members: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """For parts of `members`, the distances among the items that each row lists."""
        side = members.shape[1]
        first, second = np.triu_indices(side, 1)
        for part, halo in halo_batches(members, len(self.features), self.most_halo_rows, 1):
            features = self.features.take(halo)
            slots = slot_table(halo)[members[part]].astype(np.int64)
            for span in spans(len(slots), max((1 << 20) // side**2, 1)):
                some = slots[span.start : span.stop]
                pairs = some[:, first].ravel(), some[:, second].ravel()
                upper = self.metric.paired(features, features, *pairs).reshape(len(some), -1)
                local = np.zeros((len(some), side, side), np.float32)
                local[:, first, second] = local[:, second, first] = upper
                yield slice(part.start + span.start, part.start + span.stop), local


def _run_with_enough_rows(starts: np.ndarray, cell: int, rows: int) -> np.ndarray:
    """Consecutive cells, `cell` among them, that hold at least `rows` rows."""
    stop = min(max(np.searchsorted(starts, starts[cell] + rows), cell + 1), len(starts) - 1)
    start = min(np.searchsorted(starts, starts[stop] - rows, side="right") - 1, cell)
    return np.arange(start, stop)
