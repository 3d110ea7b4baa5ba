"""Rank for items outside the graph, by blending what is stored for their neighbours.

Every array has a row for each item, and no row affects another.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from lcmd_dask.kernels.lists import blend_lists, first_mentions
from lcmd_dask.kernels.ranking import best_first
from lcmd_dask.spans import slices
from lcmd_dask.store import CachedLists, Snapshot, schema

_LISTED_AT_ONCE = 1 << 13


def batches(count: int, width: int) -> list[slice]:
    """Runs of items whose lists of `width` are few enough to score together."""
    return slices(count, max(_LISTED_AT_ONCE // width, 1))


class Among(NamedTuple):
    """The nearest of the rows that have `marks`, which are all that may be ranked."""

    listed: np.ndarray
    distances: np.ndarray
    marks: np.ndarray


class Found(NamedTuple):
    """Neighbours, of shape (q, width), of queries with `features` or of items with `own_rows`.

    `effective` is what `WalkScorer.effective` gives for them, where that is already known.
    """

    listed: np.ndarray
    distances: np.ndarray
    features: np.ndarray | None = None
    own_rows: np.ndarray | None = None
    effective: tuple[np.ndarray, np.ndarray] | None = None
    among: Among | None = None
    of_text: bool = False

    def only(self, chosen: np.ndarray | slice) -> "Found":
        def cut(values: Any) -> Any:
            return None if values is None else values[chosen]

        effective = self.effective and (cut(self.effective[0]), cut(self.effective[1]))
        among = self.among and Among(cut(self.among[0]), cut(self.among[1]), self.among.marks)
        listed, distances, features, own_rows = map(cut, self[:4])
        return Found(listed, distances, features, own_rows, effective, among, self.of_text)

    @property
    def leading(self) -> tuple[np.ndarray, np.ndarray]:
        """The nearest rows that may be ranked, and their distances."""
        return (self.among or self)[:2]


class Scores(NamedTuple):
    """The scored rows, led by the neighbours; `copies` marks those at distance zero.

    A row that is repeated or removed, or is the item itself, comes after them and scores 0.
    """

    rows: np.ndarray
    values: np.ndarray
    copies: np.ndarray

    def best(self, width: int) -> tuple[np.ndarray, np.ndarray]:
        return best_first(self.rows, self.values, self.copies[:, :width])


class Scorer(ABC):
    """Holds up to `budget` bytes of the lists that it blends."""

    def __init__(self, snapshot: Snapshot, budget: int, names: schema.ListNames) -> None:
        self._is_live = snapshot.is_live
        self._lists = CachedLists(snapshot.lists(names), budget)

    @abstractmethod
    def scores(self, found: Found) -> Scores:
        """For the items' neighbours, and for all that is reached from those."""

    def _blend(
        self, rows: np.ndarray, shares: np.ndarray, squared: bool, width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        slots, items, values = self._lists.locate(rows)
        return blend_lists(slots, shares, items, values, squared, width)

    def _candidates(self, found: Found, reached: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows to score, and which of them count."""
        rows = np.concatenate([found.leading[0], reached], axis=1)
        counted = first_mentions(rows)
        counted &= found.among.marks[rows] if found.among else self._is_live(rows)
        if found.own_rows is not None:
            counted &= rows != found.own_rows[:, None]
        return rows, counted
