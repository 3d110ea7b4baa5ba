"""Neighbour lists from features. A sample's exact neighbours set the effort and check it."""

import logging
from dataclasses import dataclass
from functools import partial

import numpy as np

from lcmd_dask.kernels.kmeans import centre_scores
from lcmd_dask.kernels.selection import Nearest
from lcmd_dask.spans import spans
from lcmd_dask.stages.cells import CELL
from lcmd_dask.stages.search import Search
from lcmd_dask.stages.work import Lists, Work, sorted_by
from lcmd_dask.store.arrays import Rows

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


@dataclass(frozen=True)
class Found:
    lists: Lists
    probes: int
    recall: float
    recall_at: int
    largest: float


def _exact_part(
    search: Search,
    scanned: bool,
    sample: np.ndarray,
    block: int,
    out: Lists,
    task: tuple[int, range],
) -> None:
    number, rows = task
    metric = search.scanning_metric if scanned else search.metric
    form = search.scanned_form if scanned else np.asarray
    queries, nearest = form(search.features.take(sample)), Nearest(sample, out.width)
    removed = search.removed.read() if search.removed else ()
    for span in spans(rows, min(block, 1024)):
        distances = metric.between(queries, form(search.features.read(span)))
        distances[:, np.isin(span, removed)] = np.inf
        nearest.offer(np.asarray(span), distances)
    out.write(number * len(sample), *nearest.result())


def exact_neighbours(
    work: Work, name: str, search: Search, sample: np.ndarray, k: int, *, scanned: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The sample's k nearest, by one pass over the whole collection."""
    parts = spans(work.count, max(-(-work.count // _EXACT_TASKS), 2 * work.block))
    shape, chunks = (len(parts) * len(sample), k), (len(sample), k)
    out = Lists(
        work.draft.array(f"{name}_rows", shape, "int32", chunks),
        work.draft.array(f"{name}_distances", shape, "float32", chunks),
    )
    exact_part = partial(_exact_part, search, scanned, sample, work.block, out)
    work.map("calibrate", exact_part, list(enumerate(parts)), name)
    rows, distances = np.empty((len(sample), 0), np.int32), np.empty((len(sample), 0), np.float32)
    for span in spans(shape[0], len(sample)):
        more_rows, more = out.read(span)
        rows, distances = sorted_by(np.hstack([rows, more_rows]), np.hstack([distances, more]), k)
    return rows, distances


def _probes_needed(
    search: Search, sample: np.ndarray, rows: np.ndarray, distances: np.ndarray
) -> int:
    centres, starts = search.load_cells()
    scores = centre_scores(search.embed(search.features.take(sample)), centres)
    theirs = np.take_along_axis(scores, np.searchsorted(starts, rows, side="right") - 1, axis=1)
    scores.sort(axis=1)
    ranks = np.array([np.searchsorted(*pair) for pair in zip(scores, theirs, strict=True)])
    # Where items tie for the last places, any of them will do, wherever these ones lie.
    ranks[distances == distances[:, -1:]] = 0
    fewest = max(_FEWEST_PROBES, 4 * rows.shape[1] // CELL)
    needed = int(np.quantile(ranks, TARGET_RECALL)) + 1
    return int(np.clip(needed, fewest, max(MOST_PROBES, fewest)))


def _search_block(search: Search, out: Lists, rows: range) -> float:
    found, distances = search.neighbours(rows, out.width)
    out.write(rows.start, found, distances)
    return float(distances.max())


def sample_recall(
    work: Work, name: str, search: Search, listed: Rows, sample: np.ndarray, scanned: np.ndarray
) -> tuple[float, int]:
    """The share of the sample's first k that are truly among its k nearest, and k.

    `listed` has the lists' distances, and `scanned` the sample's exact ones as a scan sees them.
    """
    k, distances = scanned.shape[1], scanned
    if search.metric.costly:
        sample, k = sample[:_COSTLY_SAMPLE], min(k, _COSTLY_NEAREST)
        _, distances = exact_neighbours(work, f"{name}_true", search, sample, k, scanned=False)
    # By distance and not by row, so that ties count; the margin is for rounding.
    return float(np.mean(listed.take(sample)[:, :k] <= distances[:, -1:] * (1 + 1e-5))), k


def log_recall(recall: float, k: int, text: str) -> None:
    level = logging.WARNING if recall < _POOR_RECALL else logging.INFO
    log.log(level, f"neighbour recall@{k}: {text}")


def find_neighbours(work: Work, name: str, search: Search, out: Lists, k: int, seed: int) -> Found:
    """Fill `out` with each item's nearest, and estimate the recall of the first k."""
    sample = np.random.default_rng(seed).choice(work.count, min(_SAMPLE, work.count), False)
    tuning, checking = slice(0, len(sample) // 2), slice(len(sample) // 2, None)
    scan_all = work.count <= max(_SCAN_ALL_BELOW, 4 * out.width)
    rows, distances = exact_neighbours(work, f"{name}_exact", search, sample, k, scanned=True)
    probes = len(search.cells.sizes)
    if not scan_all:
        probes = _probes_needed(search, sample[tuning], rows[tuning], distances[tuning])
    search_block = partial(_search_block, search.with_probes(probes), out)
    largest = max(work.each_block("neighbours", search_block, name))

    recall, k = sample_recall(work, name, search, out.values, sample[checking], distances[checking])
    effort = f"from {probes} of {len(search.cells.sizes)} cells a query"
    log_recall(recall, k, f"{recall:.3f} on a sample, {effort}")
    return Found(out, probes, recall, k, largest)
