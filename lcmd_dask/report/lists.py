"""The lists that the report shows, and whose they are when not all fit."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from lcmd_dask.compute.runner import Runner
from lcmd_dask.measures.fused import FusedMetric, alone
from lcmd_dask.report.survey import SHOWN, neighbourhoods
from lcmd_dask.spans import parts
from lcmd_dask.store import Snapshot, schema

_MOST_MEASURES = 8
_REORDERED = 100
_FEATURE_BYTES = 64 << 20
_WAVES = 12


@dataclass(frozen=True)
class QueryLists:
    """`lists[i]` is the re-ranked list of `rows[i]`, its input list, and each shown measure's.

    `was` has each re-ranked result's rank in the input's list, or 0 if it had none there.
    """

    rows: np.ndarray
    lists: np.ndarray
    scores: np.ndarray
    was: np.ndarray
    neighbourhoods: np.ndarray

    def __getitem__(self, chosen: slice) -> "QueryLists":
        return QueryLists(*(values[chosen] for values in vars(self).values()))

    @classmethod
    def joined(cls, parts: list["QueryLists"]) -> "QueryLists":
        return cls(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))


def shown_measures(snapshot: Snapshot) -> list[int]:
    """The heaviest measures whose own neighbours can be had. A single measure is the input."""
    measures = snapshot.measures
    known = [
        number
        for number in range(len(measures))
        if len(measures) > 1 and (snapshot.searchable or is_kept(snapshot, number))
    ]
    return sorted(sorted(known, key=lambda number: -measures[number].weight)[:_MOST_MEASURES])


def is_kept(snapshot: Snapshot, number: int) -> bool:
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
        single = FusedMetric(alone(snapshot.measures, snapshot.measures[number]))
        distances = single.paired(features, features, *pairs).reshape(near.shape)
        lists.append(np.take_along_axis(near, distances.argsort(axis=1, kind="stable"), axis=1))
    return lists


def _read_lists(snapshot: Snapshot, rows: np.ndarray) -> QueryLists:
    length, numbers = min(SHOWN, snapshot.top), shown_measures(snapshot)
    ranked = snapshot[schema.RANKS.rows].take(rows)[:, :length]
    near = snapshot[schema.NEIGHBOURS.rows].take(rows)[:, : min(snapshot.top, _REORDERED)]
    if all(is_kept(snapshot, number) for number in numbers):
        own = [snapshot[schema.MEASURE_NEIGHBOURS.format(number)].take(rows) for number in numbers]
    else:
        own = _reordered(snapshot, numbers, rows, near)
    same = ranked[:, :, None] == near[:, None, :]
    return QueryLists(
        rows,
        np.stack([values[:, :length] for values in (ranked, near, *own)], axis=1),
        snapshot[schema.RANKS.values].take(rows)[:, :length],
        np.where(same.any(axis=2), same.argmax(axis=2) + 1, 0),
        neighbourhoods(snapshot, rows),
    )


def read_lists(runner: Runner, snapshot: Snapshot, rows: np.ndarray) -> QueryLists:
    row_bytes = snapshot[schema.FEATURES].row_bytes if schema.FEATURES in snapshot else 1
    size = min(_FEATURE_BYTES // (_REORDERED * row_bytes) + 1, 512)
    return QueryLists.joined(runner.map("lists", partial(_read_lists, snapshot), parts(rows, size)))


def grow_sample(
    runner: Runner, snapshot: Snapshot, seeds: np.ndarray, pinned: np.ndarray, most: int
) -> QueryLists:
    """Lists that name at most `most` items together with the `pinned` ones.

    After the `seeds` come, in waves, the items that the lists so far rank highest. A reader is
    likeliest to click on those, and their own lists bring few new items.
    """
    shown, votes = np.zeros(snapshot.rows, bool), np.zeros(snapshot.rows, np.float32)
    shown[pinned] = True
    waves: list[QueryLists] = []
    wave = seeds
    while len(wave):
        found = read_lists(runner, snapshot, wave)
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
            rest = np.flatnonzero(snapshot.live() & (votes == 0))
            wave = rest[:: len(rest) // len(seeds) + 1]
    return QueryLists.joined(waves)
