"""Labels as beliefs: for each item its few likeliest classes, and the mass that each has.

Spread labels over the re-ranked lists, a block of rows at a time.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import uuid4

import numpy as np

from lcmd_dask.filesystem import Folder
from lcmd_dask.images.annotations import resolve_packed_labels
from lcmd_dask.images.archives import KnownImages
from lcmd_dask.io.labels import UNLABELLED, encode_classes, read_label_names
from lcmd_dask.io.tables import Column
from lcmd_dask.kernels.hashtable import unique_with_inverse
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.ranges import split_range
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.store import ListTable, Snapshot, TableLike, schema
from lcmd_dask.store.generations import newest_generation_number
from lcmd_dask.store.transaction import open_draft
from lcmd_dask.tuning import TUNING

MAX_BELIEF_CLASSES = 8

_VOTERS = 40
_ROUNDS, _MOST_ROUNDS = 6, 60


@kernel
def propagate_beliefs(
    slots: np.ndarray, weights: np.ndarray, classes: np.ndarray, masses: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each list, the weighted sum of its entries' beliefs, cut to the heaviest, best first."""
    kept = classes.shape[1]
    best, heaviest = (
        np.zeros((len(slots), kept), np.int32),
        np.zeros((len(slots), kept), np.float32),
    )
    sums, met = np.zeros(count), np.empty(slots.shape[1] * kept, np.int32)
    for i in range(len(slots)):
        seen = 0
        for entry in range(slots.shape[1]):
            for j in range(kept):
                mass = np.float64(weights[i, entry]) * masses[slots[i, entry], j]
                if not mass > 0:
                    break
                label = classes[slots[i, entry], j]
                if sums[label] == 0:
                    met[seen], seen = label, seen + 1
                sums[label] += mass
        for label in met[:seen]:
            at = kept
            while at and heaviest[i, at - 1] < sums[label]:
                if at < kept:
                    best[i, at], heaviest[i, at] = best[i, at - 1], heaviest[i, at - 1]
                at -= 1
            if at < kept:
                best[i, at], heaviest[i, at] = label, sums[label]
            sums[label] = 0
    return best, heaviest


@dataclass(frozen=True)
class PropagatedLabels:
    """A class, and two numbers from 0 to 1, for each row. An unlabelled row's `doubt` is NaN."""

    suggested: np.ndarray
    confidence: np.ndarray
    doubt: np.ndarray


def read_item_labels(snapshot: Snapshot, labels: Any) -> Column:
    """Return the label of each of a store's items as text, in input order."""
    labels = resolve_packed_labels(labels, KnownImages(snapshot.iter_image_files))
    ids = snapshot.rows_to_ids(snapshot.input_order())
    return read_label_names(labels, ids, frame_index=snapshot.record["frame_index"])


def read_row_classes(snapshot: Snapshot, labels: Any) -> tuple[np.ndarray, list[str]]:
    """Return a class number for each row of a store, or `UNLABELLED`; and the classes' names."""
    classes = np.full(snapshot.n_rows, UNLABELLED, np.int32)
    classes[snapshot.input_order()], names = encode_classes(read_item_labels(snapshot, labels))
    return classes, names


def _heard(
    snapshot: Snapshot, beliefs: ListTable, count: int, rows: range
) -> tuple[np.ndarray, ...]:
    """What each row's list believes. The row's own label has no say."""
    listed, scores = (own[:, :_VOTERS] for own in snapshot.lists(schema.RANKS).read(rows))
    # A copy's score is far above all others.
    usual = np.maximum(scores[:, min(2, scores.shape[1] - 1), None], np.float32(1e-30))
    weights = np.minimum(scores / usual, 2) ** 2 + np.float32(1e-6) * snapshot.is_live(listed)
    weights /= np.arange(listed.shape[1]) + 2
    halo, slots = unique_with_inverse(np.ascontiguousarray(listed))
    weights /= weights.sum(axis=1, keepdims=True).clip(1e-30)
    return propagate_beliefs(slots, weights.astype(np.float32), *beliefs.take(halo), count)


def _round(
    snapshot: Snapshot,
    given: TableLike,
    count: int,
    before: ListTable | None,
    after: ListTable,
    rows: range,
) -> tuple[int, np.ndarray, np.ndarray]:
    """Write the rows' next beliefs. Returns how many have none, and the mass of their classes."""
    shape = len(rows), MAX_BELIEF_CLASSES
    empty = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    classes, masses = _heard(snapshot, before, count, rows) if before else empty
    known = (own := given.read(rows)) != UNLABELLED
    classes[known, 0], masses[known] = own[known], np.eye(1, MAX_BELIEF_CLASSES)
    after.write(rows.start, classes, masses)
    present, places = np.unique(classes, return_inverse=True)
    unreached = np.count_nonzero((masses[:, 0] == 0) & snapshot.is_live(np.asarray(rows)))
    return int(unreached), present, np.bincount(places.ravel(), masses.ravel())


def _verdicts(
    snapshot: Snapshot,
    given: TableLike,
    beliefs: ListTable,
    factors: np.ndarray,
    usual: int,
    rows: range,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    classes, masses = _heard(snapshot, beliefs, len(factors), rows)
    masses, own = masses * factors[classes], given.read(rows)
    shares = masses / masses.sum(axis=1, keepdims=True).clip(1e-300)
    best, confidence = classes[np.arange(len(rows)), shares.argmax(axis=1)], shares.max(axis=1)
    best = np.where(confidence > 0, best, np.where(own == UNLABELLED, usual, own))
    agrees = classes == own[:, None]
    doubt = (1 + (shares * ~agrees).max(axis=1) - (shares * agrees).sum(axis=1)) / 2
    doubt[own == UNLABELLED] = np.nan
    return best, confidence.astype(np.float32), doubt.astype(np.float32)


@contextmanager
def _scratch(runner: Runner, snapshot: Snapshot) -> Iterator[BuildContext]:
    """Workers may share nothing but the store. Threads leave it alone, so it may be read-only."""
    with tempfile.TemporaryDirectory(prefix="lcmd-") as path:
        folder = snapshot.folder if runner.client else Folder.at(path)
        with open_draft(
            folder, ["label", uuid4().hex], newest_generation_number(folder), keep_unfinished=True
        ) as draft:
            try:
                yield BuildContext(
                    runner,
                    draft,
                    snapshot.settings,
                    snapshot.n_rows,
                    TUNING.labelling_block_rows,
                    0,
                )
            finally:
                draft.abandon()


def propagate_labels(runner: Runner, snapshot: Snapshot, classes: np.ndarray) -> PropagatedLabels:
    """From a class or `UNLABELLED` for each row."""
    sizes = np.bincount(classes[classes != UNLABELLED])
    blocks = split_range(snapshot.n_rows, TUNING.labelling_block_rows)
    with _scratch(runner, snapshot) as context:
        given, before, waiting = context.write_array("given", classes, "int32"), None, -1
        for number in range(_MOST_ROUNDS):
            after = context.create_lists(f"beliefs-{number}", MAX_BELIEF_CLASSES)
            task = partial(_round, snapshot, given, len(sizes), before, after)
            unreached, present, masses = zip(*runner.map("spread", task, blocks), strict=True)
            if before:
                context.draft.discard(before.rows, before.values)  # type: ignore[arg-type]
            settled = number >= _ROUNDS and sum(unreached) in (0, waiting)
            before, waiting = after, sum(unreached)
            if settled or sizes.sum() == snapshot.n_items:
                break
        # A class whose examples lie in a crowd would spread further than its share of the labels.
        totals = np.bincount(np.concatenate(present), np.concatenate(masses), len(sizes))
        factors = sizes / totals.clip(1e-30)
        judge = partial(_verdicts, snapshot, given, after, factors, int(sizes.argmax()))
        found = runner.map("suggest", judge, blocks)
    return PropagatedLabels(*map(np.concatenate, zip(*found, strict=True)))
