"""Neighbour lists from features. A sample's exact neighbours set the effort and check it."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.kernels.kmeans import centre_scores
from lcmd_dask.kernels.selection import Nearest, sorted_by
from lcmd_dask.neighbours.cell_index import CellIndex
from lcmd_dask.neighbours.cells import CELL
from lcmd_dask.spans import spans
from lcmd_dask.store import Lists, Rows, Snapshot, schema

log = logging.getLogger(__name__)

TARGET_RECALL = 0.97
_POOR_RECALL = 0.9
# Half of the sample sets the number of probes, and the other half measures the recall.
_SAMPLE = 512
# Under a costly metric the far end of a list is a matter of chance, and makes no edges.
_COSTLY_SAMPLE, _COSTLY_NEAREST = 16, 20
_FEWEST_PROBES = 16
# Vectors with no structure would need most of the cells. Past this the recall gives way.
MOST_PROBES = 512
_SCAN_ALL_BELOW = 5000
_EXACT_TASKS = 64
# New rows that set an update's effort, new rows that check it, and rows of the whole collection.
_UPDATE_SAMPLE = 64


def _exact_part(
    index: CellIndex,
    scanned: bool,
    sample: np.ndarray,
    block: int,
    out: Lists,
    task: tuple[int, range],
) -> None:
    number, rows = task
    metric = index.scanning_metric if scanned else index.metric
    form = index.scanned_form if scanned else np.asarray
    queries, nearest = form(index.features.take(sample)), Nearest(sample, out.width)
    for span in spans(rows, min(block, 1024)):
        distances = metric.between(queries, form(index.features.read(span)))
        distances[:, ~index.live[span.start : span.stop]] = np.inf
        nearest.offer(np.asarray(span), distances)
    out.write(number * len(sample), *nearest.result())


def _exact_neighbours(
    context: BuildContext, name: str, index: CellIndex, sample: np.ndarray, k: int, *, scanned: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The sample's k nearest, by one pass over the whole collection."""
    runs = spans(context.count, max(-(-context.count // _EXACT_TASKS), 2 * context.block))
    shape, chunks = (len(runs) * len(sample), k), (len(sample), k)
    out = Lists(
        *(context.draft.array(f"{name}_{t}", shape, t, chunks) for t in ("int32", "float32"))
    )
    exact_part = partial(_exact_part, index, scanned, sample, context.block, out)
    context.map("calibrate", exact_part, list(enumerate(runs)), name)
    rows, distances = np.empty((len(sample), 0), np.int32), np.empty((len(sample), 0), np.float32)
    for span in spans(shape[0], len(sample)):
        more_rows, more = out.read(span)
        rows, distances = sorted_by(np.hstack([rows, more_rows]), np.hstack([distances, more]), k)
    return rows, distances


def _probes_needed(
    index: CellIndex, sample: np.ndarray, rows: np.ndarray, distances: np.ndarray
) -> int:
    centres, starts = index.cells.centres, index.cells.starts
    scores = centre_scores(index.embed(index.features.take(sample)), centres)
    theirs = np.take_along_axis(scores, np.searchsorted(starts, rows, side="right") - 1, axis=1)
    scores.sort(axis=1)
    ranks = np.array([np.searchsorted(*pair) for pair in zip(scores, theirs, strict=True)])
    # Where items tie for the last places, any of them will do, wherever these ones lie.
    ranks[distances == distances[:, -1:]] = 0
    fewest = max(_FEWEST_PROBES, 4 * rows.shape[1] // CELL)
    needed = int(np.quantile(ranks, TARGET_RECALL)) + 1
    return int(np.clip(needed, fewest, max(MOST_PROBES, fewest)))


def _search_block(index: CellIndex, out: Lists, rows: range) -> float:
    found, distances = index.of_block(rows, out.width)
    out.write(rows.start, found, distances)
    return float(distances.max())


def _sample_recall(
    context: BuildContext,
    name: str,
    index: CellIndex,
    listed: Rows,
    sample: np.ndarray,
    scanned: np.ndarray,
) -> tuple[float, int]:
    """The share of the sample's first k that are truly among its k nearest, and k.

    `listed` has the lists' distances, and `scanned` the sample's exact ones as a scan sees them.
    """
    k, distances = scanned.shape[1], scanned
    if index.metric.costly:
        sample, k = sample[:_COSTLY_SAMPLE], min(k, _COSTLY_NEAREST)
        _, distances = _exact_neighbours(context, f"{name}_true", index, sample, k, scanned=False)
    # By distance and not by row, so that ties count; the margin is for rounding.
    return float(np.mean(listed.take(sample)[:, :k] <= distances[:, -1:] * (1 + 1e-5))), k


def _log_recall(recall: float, k: int, text: str) -> None:
    level = logging.WARNING if recall < _POOR_RECALL else logging.INFO
    log.log(level, f"neighbour recall@{k}: {text}")


def find_neighbours(
    context: BuildContext, name: str, index: CellIndex, out: Lists, k: int
) -> tuple[dict[str, Any], float]:
    """Fill `out`, of shape (n, width), with each item's nearest.

    Returns the record of the search, with the recall of the first k, and the largest distance.
    """
    rng = np.random.default_rng(context.settings.seed)
    sample = rng.choice(context.count, min(_SAMPLE, context.count), False)
    tuning, checking = slice(0, len(sample) // 2), slice(len(sample) // 2, None)
    rows, distances = _exact_neighbours(context, f"{name}_exact", index, sample, k, scanned=True)
    probes = cells = index.snapshot.record["search"]["probes"]
    if context.count > max(_SCAN_ALL_BELOW, 4 * out.width):
        probes = _probes_needed(index, sample[tuning], rows[tuning], distances[tuning])
    index = replace(index, snapshot=index.snapshot.replacing(search={"probes": probes}))
    largest = max(context.each_block("neighbours", _search_block, index, out, part=name))
    check = sample[checking], distances[checking]
    recall, k = _sample_recall(context, name, index, out.values, *check)
    _log_recall(recall, k, f"{recall:.3f} on a sample, from {probes} of {cells} cells a query")
    return {"probes": probes, "recall": recall, "recall_at": k}, largest


class UpdateRecall:
    """The same for a snapshot that has the features of its last `added` rows, but not their lists.

    The cells were cut for the items of the build. Items of a new kind are about as far from one
    centre as from another, so they scatter, and must be looked for in many more cells.
    """

    def __init__(self, context: BuildContext, snapshot: Snapshot, added: int) -> None:
        self._context = context = replace(context, count=snapshot.rows)
        self._index = index = CellIndex(snapshot, context.halo_bytes)
        rng, live = np.random.default_rng(snapshot.settings.seed), np.flatnonzero(index.live)
        new = rng.choice(live[-added:], min(2 * _UPDATE_SAMPLE, added), replace=False)
        rows = [new[:_UPDATE_SAMPLE], new[-_UPDATE_SAMPLE:], rng.choice(live, _UPDATE_SAMPLE)]
        k, ends = snapshot.plan.n_neighbours, np.cumsum([len(each) for each in rows])[:-1]
        found = _exact_neighbours(context, "exact", index, np.concatenate(rows), k, scanned=True)
        self._tuning, *self._checking = zip(rows, *(np.split(f, ends) for f in found), strict=True)

    def tuned(self) -> Snapshot:
        """The snapshot with the number of added rows that a search must scan. It never falls."""
        index, (rows, nearest, distances) = self._index, self._tuning
        needed = index.cells.added_before(index.embed(index.features.take(rows)), nearest)
        # Where items tie for the last places, any of them will do.
        needed[distances == distances[:, -1:]] = 0
        scanned = min(int(np.quantile(needed, TARGET_RECALL)), MOST_PROBES * CELL)
        effort = {"added_scanned": max(scanned, index.cells.added_scanned)}
        return index.snapshot.replacing(search=index.snapshot.record["search"] | effort)

    def measured(self, snapshot: Snapshot) -> Snapshot:
        """The finished snapshot, with the recall of its lists and of the new ones alone."""
        listed = snapshot[schema.NEIGHBOURS.values]
        (added, k), (recall, _) = (
            _sample_recall(self._context, f"check-{n}", self._index, listed, rows, distances)
            for n, (rows, _, distances) in enumerate(self._checking)
        )
        _log_recall(min(recall, added), k, f"{recall:.3f}, and {added:.3f} for the new items")
        recalls = {"recall": recall, "added_recall": added}
        return snapshot.replacing(search=snapshot.record["search"] | recalls)
