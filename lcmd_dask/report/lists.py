"""The lists that the report shows, and whose they are when not all fit."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from lcmd_dask.compute.runner import Runner
from lcmd_dask.measures.fused import FusedMetric, isolate_measure
from lcmd_dask.report.survey import REPORT_LIST_LENGTH, read_san_neighbourhoods
from lcmd_dask.spans import split_batches
from lcmd_dask.store import Snapshot, schema

_MOST_MEASURES = 8
_REORDERED = 100
_FEATURE_BYTES = 64 << 20
_WAVES = 12


@dataclass(frozen=True)
class ReportLists:
    """`lists[i]` is the re-ranked list of `rows[i]`, its input list, and each shown measure's.

    `was` has each re-ranked result's rank in the input's list, or 0 if it had none there.
    """

    rows: np.ndarray
    lists: np.ndarray
    scores: np.ndarray
    input_ranks: np.ndarray
    neighbourhoods: np.ndarray

    def __getitem__(self, chosen: slice) -> "ReportLists":
        return ReportLists(*(values[chosen] for values in vars(self).values()))

    @classmethod
    def concatenate(cls, parts: list["ReportLists"]) -> "ReportLists":
        return cls(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))


def select_report_measures(snapshot: Snapshot) -> list[int]:
    """The heaviest measures whose own neighbours can be had. A single measure is the input."""
    measures = snapshot.measures
    known = [
        number
        for number in range(len(measures))
        if len(measures) > 1 and (snapshot.has_features or has_measure_neighbours(snapshot, number))
    ]
    return sorted(sorted(known, key=lambda number: -measures[number].weight)[:_MOST_MEASURES])


def has_measure_neighbours(snapshot: Snapshot, number: int) -> bool:
    """Whether the store has a measure's own nearest, or the input's list must be reordered."""
    return schema.MEASURE_NEIGHBOURS.format(number) in snapshot


def _reordered(
    snapshot: Snapshot, numbers: list[int], rows: np.ndarray, near: np.ndarray
) -> list[np.ndarray]:
    halo, places = np.unique(np.column_stack([rows, near]), return_inverse=True)
    features = snapshot[schema.FEATURES].take(halo)
    pairs = np.repeat(places[:, 0], near.shape[1]), places[:, 1:].ravel()
    lists = []
    for number in numbers:
        single = FusedMetric(isolate_measure(snapshot.measures, snapshot.measures[number]))
        distances = single.paired_distances(features, features, *pairs).reshape(near.shape)
        lists.append(np.take_along_axis(near, distances.argsort(axis=1, kind="stable"), axis=1))
    return lists


def _read_lists(snapshot: Snapshot, rows: np.ndarray) -> ReportLists:
    length, numbers = min(REPORT_LIST_LENGTH, snapshot.top), select_report_measures(snapshot)
    ranked = snapshot[schema.RANKS.rows].take(rows)[:, :length]
    near = snapshot[schema.NEIGHBOURS.rows].take(rows)[:, : min(snapshot.top, _REORDERED)]
    if all(has_measure_neighbours(snapshot, number) for number in numbers):
        own = [snapshot[schema.MEASURE_NEIGHBOURS.format(number)].take(rows) for number in numbers]
    else:
        own = _reordered(snapshot, numbers, rows, near)
    same = ranked[:, :, None] == near[:, None, :]
    return ReportLists(
        rows,
        np.stack([values[:, :length] for values in (ranked, near, *own)], axis=1),
        snapshot[schema.RANKS.values].take(rows)[:, :length],
        np.where(same.any(axis=2), same.argmax(axis=2) + 1, 0),
        read_san_neighbourhoods(snapshot, rows),
    )


def read_report_lists(runner: Runner, snapshot: Snapshot, rows: np.ndarray) -> ReportLists:
    row_bytes = snapshot[schema.FEATURES].row_bytes if schema.FEATURES in snapshot else 1
    size = min(_FEATURE_BYTES // (_REORDERED * row_bytes) + 1, 512)
    return ReportLists.concatenate(
        runner.map("lists", partial(_read_lists, snapshot), split_batches(rows, size))
    )


def sample_report_lists(
    runner: Runner, snapshot: Snapshot, seeds: np.ndarray, pinned: np.ndarray, most: int
) -> ReportLists:
    """Lists that name at most `most` items together with the `pinned` ones.

    After the `seeds` come, in waves, the items that the lists so far rank highest. A reader is
    likeliest to click on those, and their own lists bring few new items.
    """
    shown, votes = np.zeros(snapshot.n_rows, bool), np.zeros(snapshot.n_rows, np.float32)
    shown[pinned] = True
    waves: list[ReportLists] = []
    wave = seeds
    while len(wave):
        found = read_report_lists(runner, snapshot, wave)
        named = np.column_stack([wave, found.lists.reshape(len(wave), -1)])
        items, first = np.unique(named, return_index=True)
        brought = np.bincount(first[~shown[items]] // named.shape[1], minlength=len(wave))
        fitting = int(np.searchsorted(brought.cumsum(), most - shown.sum(), side="right"))
        waves.append(found[:fitting])
        if fitting < len(wave):
            break
        shown[named] = True
        np.add.at(votes, found.lists[:, 0], 1 / np.arange(1, found.lists.shape[2] + 1))
        votes[wave] = -np.inf
        voted = np.flatnonzero(votes > 0)
        wave = voted[np.argsort(-votes[voted], kind="stable")[: max(most // (4 * _WAVES), 1)]]
        if not len(wave):  # The groups that were reached list no others.
            rest = np.flatnonzero(snapshot.live_mask() & (votes == 0))
            wave = rest[:: len(rest) // len(seeds) + 1]
    return ReportLists.concatenate(waves)
