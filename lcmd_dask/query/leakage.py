"""The items of one store that have a copy in another."""

from functools import partial

import numpy as np

from lcmd_dask.compute.runner import Runner
from lcmd_dask.curation.duplicates import DuplicateScale
from lcmd_dask.errors import LcmdError
from lcmd_dask.neighbours.queries import FeatureSearch, QueryBatch
from lcmd_dask.spans import find_sorted, split_batches
from lcmd_dask.store import Snapshot, schema

_ROWS_A_TASK = 2048
_CACHE_BYTES = 128 << 20
# Each store has rounded a vector in units of its own.
_ROUNDING = 1e-4


def _nearest(
    snapshot: Snapshot, other: Snapshot, length: int, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nearest row of the other store, the distance to it, and that to number `length`."""
    features = snapshot[schema.FEATURES].take(rows)
    converted = [
        theirs.to_features(
            snapshot.fused_metric.measure_features(ours, features) * np.float64(ours.unit)
            + ours.centre
        )
        for ours, theirs in zip(snapshot.measures, other.measures, strict=True)
    ]
    listed, distances = FeatureSearch(other, _CACHE_BYTES).nearest(
        QueryBatch(np.hstack(converted)), length
    )
    return listed[:, 0], distances[:, 0], distances[:, -1]


def _by_distance(
    runner: Runner, snapshot: Snapshot, other: Snapshot, threshold: float | None
) -> tuple[np.ndarray, np.ndarray]:
    ours, theirs = ([(m.metric, m.width) for m in own.measures] for own in (snapshot, other))
    of_images = any(m.of_images for own in (snapshot, other) for m in own.measures)
    if ours != theirs or of_images or not snapshot.has_features:
        raise LcmdError(
            f"{snapshot.folder.url}: cannot be compared with {other.folder.url}: both must be of "
            "images, or of vectors with the same widths and metrics"
        )
    yardstick, rows = DuplicateScale.estimate(other), np.flatnonzero(snapshot.live_mask())
    search = partial(_nearest, snapshot, other, yardstick.reference_rank)
    found = runner.map("search", search, split_batches(rows, _ROWS_A_TASK))
    copies, near, far = map(np.concatenate, zip(*found, strict=True))
    limit = (yardstick.chance_ratio if threshold is None else threshold) + _ROUNDING
    close = near <= limit * np.maximum(far, yardstick.min_reference_distance)
    return rows[close], copies[close]


def _by_pixels(
    runner: Runner, snapshot: Snapshot, other: Snapshot
) -> tuple[np.ndarray, np.ndarray]:
    # Imported here, so that a collection of vectors never loads OpenCV.
    from lcmd_dask.curation.copies import confirm_pairs_by_pixels, search_candidate_pairs
    from lcmd_dask.curation.files import FingerprintedFiles, is_representative

    ours, theirs = (
        FingerprintedFiles.scan(runner, own, own.live_mask()) for own in (snapshot, other)
    )
    equal, firsts = (
        ours.positions_matching("content", theirs.sorted_values("content")),
        theirs.representatives("content"),
    )
    contents = ours.metadata.take(equal)["content"]
    shared = theirs.positions_matching("content", np.sort(contents))
    known, places = np.unique(theirs.metadata.take(shared)["content"], return_index=True)
    twins = firsts[shared[places[find_sorted(known, contents)]]]
    (rest := ours.single_frame_mask())[equal] = False
    among = np.flatnonzero(theirs.single_frame_mask() & is_representative(firsts))
    likely = search_candidate_pairs(runner, ours, np.flatnonzero(rest), theirs, among)
    pairs = np.vstack(
        [np.column_stack([equal, twins]), confirm_pairs_by_pixels(runner, ours, theirs, likely)]
    )
    pairs = pairs[np.unique(pairs[:, 0], return_index=True)[1]]
    return ours.rows[pairs[:, 0]], theirs.rows[pairs[:, 1]]


def find_leaks(
    runner: Runner, snapshot: Snapshot, other: Snapshot, threshold: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have a copy, in input order, and for each a row of the other store."""
    if schema.IMAGE_PATHS in snapshot and schema.IMAGE_PATHS in other:
        if threshold is not None:
            raise LcmdError("--threshold: the images of two stores are compared by pixels alone")
        rows, copies = _by_pixels(runner, snapshot, other)
    else:
        rows, copies = _by_distance(runner, snapshot, other, threshold)
    order = np.argsort(snapshot[schema.INPUT_ROWS].take(rows))
    return rows[order], copies[order]
