"""Rank for items outside the graph, by blending what is stored for their neighbours.

Every array has a row for each item, and no row affects another.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from lcmd_dask.kernels.lists import blend_lists, mark_first_occurrences
from lcmd_dask.kernels.ranking import rank_by_score
from lcmd_dask.spans import split_slices
from lcmd_dask.store import CachedListTable, Snapshot, schema

_LISTED_AT_ONCE = 1 << 13


def scoring_batches(count: int, width: int) -> list[slice]:
    """Runs of items whose lists of `width` are few enough to score together."""
    return split_slices(count, max(_LISTED_AT_ONCE // width, 1))


class FilteredNeighbours(NamedTuple):
    """The nearest of the rows that have `marks`, which are all that may be ranked."""

    rows: np.ndarray
    distances: np.ndarray
    mask: np.ndarray


class Neighbours(NamedTuple):
    """Neighbours, of shape (q, width), of queries with `features` or of items with `own_rows`.

    `effective` is what `WalkScorer.effective` gives for them, where that is already known.
    """

    rows: np.ndarray
    distances: np.ndarray
    features: np.ndarray | None = None
    own_rows: np.ndarray | None = None
    by_graph_distance: tuple[np.ndarray, np.ndarray] | None = None
    filtered: FilteredNeighbours | None = None
    is_text: bool = False

    def select(self, chosen: np.ndarray | slice) -> "Neighbours":
        def cut(values: Any) -> Any:
            return None if values is None else values[chosen]

        effective = self.by_graph_distance and (
            cut(self.by_graph_distance[0]),
            cut(self.by_graph_distance[1]),
        )
        among = self.filtered and FilteredNeighbours(
            cut(self.filtered[0]), cut(self.filtered[1]), self.filtered.mask
        )
        listed, distances, features, own_rows = map(cut, self[:4])
        return Neighbours(listed, distances, features, own_rows, effective, among, self.is_text)

    @property
    def eligible(self) -> tuple[np.ndarray, np.ndarray]:
        """The nearest rows that may be ranked, and their distances."""
        return (self.filtered or self)[:2]


class CandidateScores(NamedTuple):
    """The scored rows, led by the neighbours; `copies` marks those at distance zero.

    A row that is repeated or removed, or is the item itself, comes after them and scores 0.
    """

    rows: np.ndarray
    values: np.ndarray
    is_copy: np.ndarray

    def top_k(self, width: int) -> tuple[np.ndarray, np.ndarray]:
        return rank_by_score(self.rows, self.values, self.is_copy[:, :width])


class Scorer(ABC):
    """Holds up to `budget` bytes of the lists that it blends."""

    def __init__(self, snapshot: Snapshot, budget: int, names: schema.ListTableNames) -> None:
        self._is_live = snapshot.is_live
        self._lists = CachedListTable(snapshot.lists(names), budget)

    @abstractmethod
    def score(self, found: Neighbours) -> CandidateScores:
        """For the items' neighbours, and for all that is reached from those."""

    def _blend(
        self, rows: np.ndarray, shares: np.ndarray, squared: bool, width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        slots, items, values = self._lists.locate(rows)
        return blend_lists(slots, shares, items, values, squared, width)

    def _candidates(self, found: Neighbours, reached: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows to score, and which of them count."""
        rows = np.concatenate([found.eligible[0], reached], axis=1)
        counted = mark_first_occurrences(rows)
        counted &= found.filtered.mask[rows] if found.filtered else self._is_live(rows)
        if found.own_rows is not None:
            counted &= rows != found.own_rows[:, None]
        return rows, counted
