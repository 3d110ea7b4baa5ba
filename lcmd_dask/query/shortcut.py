"""The commonest queries in one kernel: vectors of one measure, under `auto`, without a filter."""

import numpy as np

from lcmd_dask.kernels.answering import answer_from_cache
from lcmd_dask.kernels.row_distance import EUCLIDEAN
from lcmd_dask.kernels.walks import ENTRIES_PER_WALK
from lcmd_dask.lcmd.blending import WalkScorer
from lcmd_dask.lcmd.scoring import Scorer
from lcmd_dask.lcmd.walk_graph import WalkParams
from lcmd_dask.measures.vectors import VECTOR_METRICS
from lcmd_dask.measures.whitened import MAX_UNSKETCHED_WIDTH
from lcmd_dask.neighbours.cells import IvfCells, ScanRanges
from lcmd_dask.neighbours.queries import FeatureSearch
from lcmd_dask.store import Snapshot

# Beyond this, `WalkScorer` scores more items.
MAX_FAST_PATH_WIDTH = 2 * ENTRIES_PER_WALK
_NO_RUNS = ScanRanges(np.empty((0, 3), np.int64))
_NO_WHITENING = np.empty((0, 0, 0), np.float32), 0, False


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
