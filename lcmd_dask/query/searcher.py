"""Rank for queries and items, with the chunks that earlier ones have read."""

import threading
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lcmd_dask.kernels.lists import first_mentions
from lcmd_dask.kernels.selection import marked_first, picked
from lcmd_dask.lcmd.blending import WalkScorer, whitened_bytes
from lcmd_dask.lcmd.diffused_vectors import DiffusedVectors
from lcmd_dask.lcmd.presets import preset_of
from lcmd_dask.lcmd.scoring import Among, Found, Scorer, batches
from lcmd_dask.limits import MIB, host_memory
from lcmd_dask.neighbours.hits import HitSearch
from lcmd_dask.neighbours.queries import Listed, Passing, Points, QuerySearch
from lcmd_dask.plan import list_width
from lcmd_dask.query.reading import Queries
from lcmd_dask.query.shortcut import LONGEST, Shortcut
from lcmd_dask.spans import parts
from lcmd_dask.store import Snapshot, schema

_FEWEST_BYTES, _BYTES_AN_ITEM = 224 * MIB, 2200
_WALK_BYTES, _SPARE_ROWS = 1024, 1024
_LISTED_A_BLOCK, _BLOCK_BYTES = 1 << 17, 8 * MIB


class Ranked(NamedTuple):
    """A list for each query. Row −1 ends one that is shorter than the others."""

    rows: np.ndarray
    scores: np.ndarray
    distances: np.ndarray

    @classmethod
    def blank(cls, count: int, top: int) -> "Ranked":
        """To be written to."""
        return cls(np.empty((count, top), np.int32), *np.empty((2, count, top), np.float32))

    @classmethod
    def empty(cls, count: int, top: int) -> "Ranked":
        values = np.full((2, count, top), np.nan, np.float32)
        return cls(np.full((count, top), -1, np.int32), *values)


def default_budget(snapshot: Snapshot) -> int:
    """Enough for all that queries read of a store of narrow vectors, if the machine has it."""
    if (wanted := _BYTES_AN_ITEM * snapshot.rows) <= _FEWEST_BYTES:
        return _FEWEST_BYTES
    return max(min(wanted, host_memory() // 4), _FEWEST_BYTES)


class Searcher:
    """Keeps up to `budget` bytes of chunks. Threads may share it, and then take turns."""

    def __init__(self, snapshot: Snapshot, budget: int | None = None) -> None:
        self.snapshot, self._turn = snapshot, threading.Lock()
        self.budget = budget or default_budget(snapshot)
        described = 4 * sum(measure.width for measure in snapshot.measures if measure.has_features)
        self._row_bytes = described or _WALK_BYTES
        self._warm = False

    @cached_property
    def _budgets(self) -> tuple[int, int]:
        """For the search and for the scorer, so that both keep as many rows.

        Whitening a row costs far more than reading it, so the scorer may take half to keep all.
        """
        searched, scored = self._row_bytes, _WALK_BYTES + whitened_bytes(self.snapshot)
        whole = min(scored * (self.snapshot.rows + _SPARE_ROWS), self.budget // 2)
        share = max(self.budget * scored // (searched + scored), whole)
        return self.budget - share, share

    @cached_property
    def _by_features(self) -> QuerySearch:
        return QuerySearch(self.snapshot, self._budgets[0])

    @cached_property
    def _by_hits(self) -> HitSearch:
        return HitSearch(self.snapshot, self._budgets[0])

    @cached_property
    def _scorer(self) -> Scorer:
        return preset_of(self.snapshot.settings).scorer(self.snapshot, self._budgets[1])

    @cached_property
    def _shortcut(self) -> Shortcut | None:
        return Shortcut.of(self.snapshot, self._by_features, self._scorer)

    @cached_property
    def diffused(self) -> DiffusedVectors:
        return DiffusedVectors(self.snapshot, self.budget // 2)

    def _search(self, points: Points) -> QuerySearch | HitSearch:
        return self._by_hits if points.hits else self._by_features

    def block(self, top: int) -> int:
        """How many queries to rank for at once."""
        return _LISTED_A_BLOCK // max(top, self.snapshot.plan.width) + 1

    def items(self, rows: np.ndarray) -> Points:
        with self._turn:
            return (self._by_features if self.snapshot.searchable else self._by_hits).items(rows)

    def _found(self, points: Points, top: int, passing: Passing | None) -> Found:
        snapshot, search, own = self.snapshot, self._search(points), points.own_rows
        shown, others = snapshot.plan.n_neighbours, snapshot.items - (own is not None)
        among, wanted = None, max(top, shown)
        if passing:
            count = len(passing.rows) - (own is not None and bool(passing.marks[own[0]]))
            nearest = search.nearest(points, list_width(wanted, count), passing)
            among, wanted = Among(*nearest, passing.marks), shown
        nearest = search.nearest(points, list_width(wanted, others))
        return Found(*nearest, points.features, own, among=among, of_text=points.of_text)

    def _scored(self, points: Points, top: int, passing: Passing | None) -> tuple[Listed, Listed]:
        """The best rows with their scores, and the nearest with their distances."""
        found = self._found(points, top, passing)
        count, width = found.leading[0].shape
        if count == 1:
            return self._scorer.scores(found).best(top), found.leading
        rows, scores = np.empty((count, top), np.int32), np.empty((count, top), np.float32)
        # Queries that lie together read the same walks.
        order = np.argsort(found.listed[:, 0], kind="stable")
        for batch in batches(count, width):
            rows[order[batch]], scores[order[batch]] = self._scorer.scores(
                found.only(order[batch])
            ).best(top)
        return (rows, scores), found.leading

    def _step_by_step(self, points: Points, top: int, passing: Passing | None) -> Ranked:
        (rows, scores), nearest = self._scored(points, top, passing)
        return Ranked(rows, scores, self._search(points).distances(points, rows, nearest))

    def available(self, top: int, passing: Passing | None) -> int:
        return min(top, self.snapshot.items if passing is None else len(passing.rows))

    def of_queries(self, points: Points, top: int, passing: Passing | None) -> Ranked:
        """Lists of `top`, or of all that pass."""
        if not (top := self.available(top, passing)):
            return Ranked.empty(len(points.features), 0)
        with self._turn:
            # The first query has everything to read, so it is spared loading the kernel.
            warm, self._warm, snapshot = self._warm, True, self.snapshot
            width = list_width(max(top, snapshot.plan.n_neighbours), snapshot.items)
            usual = not (passing or points.hits or points.of_text) and width <= LONGEST
            if not (usual and warm and self._shortcut):
                return self._step_by_step(points, top, passing)
            ranked = Ranked.blank(len(points.features), top)
            if not self._shortcut.answer(points.features, width, ranked):
                left = ranked.rows[:, 0] < 0
                found = self._step_by_step(points.only(left), top, None)
                for out, values in zip(ranked, found, strict=True):
                    out[left] = values
            return ranked

    def _lengthened(self, points: Points, top: int, passing: Passing | None) -> Listed:
        """What passes of the stored lists, and after that what a search adds."""
        own = points.own_rows
        assert own is not None
        rows, scores = self.snapshot.lists(schema.RANKS).take(own)
        wanted = (rows != own[:, None]) & (passing is None or passing.marks[rows])
        if (short := wanted.sum(axis=1) < top).any():
            more = np.zeros((len(own), top), np.int32), np.zeros((len(own), top), np.float32)
            more[0][short], more[1][short] = self._scored(points.only(short), top, passing)[0]
            rows, scores = np.hstack([rows, more[0]]), np.hstack([scores, more[1]])
            wanted = np.hstack([wanted, np.ones(more[0].shape, bool)]) & first_mentions(rows)
        places = marked_first(wanted, top)
        return picked(rows, places), np.minimum.accumulate(picked(scores, places), axis=1)

    def of_items(
        self, own: np.ndarray, top: int, passing: Passing | None, measured: bool = True
    ) -> Ranked:
        """The same for rows of the store. No item is in its own list.

        Unless they are `measured`, the distances are left as NaN.
        """
        snapshot = self.snapshot
        passes = np.ones(len(own), bool) if passing is None else passing.marks[own]
        count = self.available(snapshot.items, passing)
        ranked = Ranked.empty(len(own), min(top, count - (passing is None)))
        order, size = np.argsort(own), min(self.block(top), _BLOCK_BYTES // self._row_bytes + 1)
        for group, length in ((passes, min(top, count - 1)), (~passes, min(top, count))):
            for batch in parts(order[group[order]], size) if length else ():
                points, known = self.items(own[batch]), None
                if snapshot.fused.costly:
                    known = snapshot.lists(schema.NEIGHBOURS).take(own[batch])
                with self._turn:
                    found = [*self._lengthened(points, length, passing)]
                    if measured:
                        found.append(self._search(points).distances(points, found[0], known))
                for out, values in zip(ranked, found, strict=False):
                    out[batch, :length] = values
        return ranked

    def ranked(self, points: Points, top: int, passing: Passing | None) -> Ranked:
        if points.own_rows is None:
            return self.of_queries(points, top, passing)
        return self.of_items(points.own_rows, top, passing, measured=False)

    def distances(self, points: Points, rows: np.ndarray) -> np.ndarray:
        with self._turn:
            return self._search(points).distances(points, rows)

    def embed(self, queries: Queries) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Blocks of the usable queries' ids and diffused vectors."""
        diffused, scorer = self.diffused, self._scorer
        assert isinstance(scorer, WalkScorer)
        for ids, points in queries.blocks(self.block(0)):
            with self._turn:
                found = self._found(points, 0, None)
                walks = (scorer.walks(found.only(b))[:2] for b in batches(*found.listed.shape))
                vectors = np.vstack([diffused.of_walks(*each) for each in walks])
            yield ids, vectors
