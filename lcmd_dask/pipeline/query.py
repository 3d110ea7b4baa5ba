"""Rank for queries and items, with the chunks that earlier ones have read.

One list for several examples: each is a source of the diffusion, or if unwanted a sink.
"""

import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lcmd_dask.kernels.sparse_rows import mark_first_occurrences
from lcmd_dask.kernels.topk import first_true_columns, take_along_rows
from lcmd_dask.lcmd.embedding import DiffusionEmbedder
from lcmd_dask.lcmd.presets import get_preset
from lcmd_dask.lcmd.scores import (
    FilteredNeighbours,
    Neighbours,
    Scorer,
    WalkScorer,
    scoring_batches,
    whitened_row_bytes,
)
from lcmd_dask.limits import MIB, host_memory
from lcmd_dask.neighbours.imported import HitSearch
from lcmd_dask.neighbours.search import FeatureSearch, QueryBatch, RowFilter, RowsAndValues
from lcmd_dask.pipeline.query_input import QueryStream
from lcmd_dask.pipeline.single_query import MAX_FAST_PATH_WIDTH, FastPath
from lcmd_dask.ranges import split_batches
from lcmd_dask.settings import stored_list_width
from lcmd_dask.store import Snapshot, schema

_FEWEST_BYTES, _BYTES_AN_ITEM = 224 * MIB, 2200
_WALK_BYTES, _SPARE_ROWS = 1024, 1024
_LISTED_A_BLOCK, _BLOCK_BYTES = 1 << 17, 8 * MIB

# A source's weight is halved at this rank. Otherwise one in a tight group would fill the list.
_HALF_RANK = 20
# Scores count in full down to this rank. The very best may be a copy's, and dwarf the rest.
_FULL_RANK = 5
# Keeps the order of items that only their distance ranks.
_FLOOR = 1e-6
_SHORTEST = 100
# A sink's list is so many times longer, to cover what the sources reach of its kind.
_SINK_REACH = 4


class RankedLists(NamedTuple):
    """A list for each query. Row −1 ends one that is shorter than the others."""

    rows: np.ndarray
    scores: np.ndarray
    distances: np.ndarray

    @classmethod
    def allocate(cls, count: int, top: int) -> "RankedLists":
        """To be written to."""
        return cls(np.empty((count, top), np.int32), *np.empty((2, count, top), np.float32))

    @classmethod
    def empty(cls, count: int, top: int) -> "RankedLists":
        values = np.full((2, count, top), np.nan, np.float32)
        return cls(np.full((count, top), -1, np.int32), *values)


def default_cache_bytes(snapshot: Snapshot) -> int:
    """Enough for all that queries read of a store of narrow vectors, if the machine has it."""
    if (wanted := _BYTES_AN_ITEM * snapshot.n_rows) <= _FEWEST_BYTES:
        return _FEWEST_BYTES
    return max(min(wanted, host_memory() // 4), _FEWEST_BYTES)


class Searcher:
    """Keeps up to `budget` bytes of chunks. Threads may share it, and then take turns."""

    def __init__(self, snapshot: Snapshot, budget: int | None = None) -> None:
        self.snapshot, self._turn = snapshot, threading.Lock()
        self.budget = budget or default_cache_bytes(snapshot)
        described = 4 * sum(measure.width for measure in snapshot.measures if measure.has_features)
        self._row_bytes = described or _WALK_BYTES
        self._warm = False

    @cached_property
    def _budgets(self) -> tuple[int, int]:
        """For the search and for the scorer, so that both keep as many rows.

        Whitening a row costs far more than reading it, so the scorer may take half to keep all.
        """
        searched, scored = self._row_bytes, _WALK_BYTES + whitened_row_bytes(self.snapshot)
        whole = min(scored * (self.snapshot.n_rows + _SPARE_ROWS), self.budget // 2)
        share = max(self.budget * scored // (searched + scored), whole)
        return self.budget - share, share

    @cached_property
    def _by_features(self) -> FeatureSearch:
        return FeatureSearch(self.snapshot, self._budgets[0])

    @cached_property
    def _by_hits(self) -> HitSearch:
        return HitSearch(self.snapshot, self._budgets[0])

    @cached_property
    def _scorer(self) -> Scorer:
        return get_preset(self.snapshot.settings).make_scorer(self.snapshot, self._budgets[1])

    @cached_property
    def _shortcut(self) -> FastPath | None:
        return FastPath.create_if_supported(self.snapshot, self._by_features, self._scorer)

    @cached_property
    def embedder(self) -> DiffusionEmbedder:
        return DiffusionEmbedder(self.snapshot, self.budget // 2)

    def _search(self, points: QueryBatch) -> FeatureSearch | HitSearch:
        return self._by_hits if points.hits else self._by_features

    def block_size(self, top: int) -> int:
        """How many queries to rank for at once."""
        return _LISTED_A_BLOCK // max(top, self.snapshot.plan.width) + 1

    def queries_from_rows(self, rows: np.ndarray) -> QueryBatch:
        with self._turn:
            return (
                self._by_features if self.snapshot.has_features else self._by_hits
            ).queries_from_rows(rows)

    def _found(self, points: QueryBatch, top: int, passing: RowFilter | None) -> Neighbours:
        snapshot, search, own = self.snapshot, self._search(points), points.own_rows
        shown, others = snapshot.plan.n_neighbours, snapshot.n_items - (own is not None)
        among, wanted = None, max(top, shown)
        if passing:
            count = len(passing.rows) - (own is not None and bool(passing.mask[own[0]]))
            nearest = search.nearest(points, stored_list_width(wanted, count), passing)
            among, wanted = FilteredNeighbours(*nearest, passing.mask), shown
        nearest = search.nearest(points, stored_list_width(wanted, others))
        return Neighbours(*nearest, points.features, own, filtered=among, is_text=points.is_text)

    def _scored(
        self, points: QueryBatch, top: int, passing: RowFilter | None
    ) -> tuple[RowsAndValues, RowsAndValues]:
        """The best rows with their scores, and the nearest with their distances."""
        found = self._found(points, top, passing)
        count, width = found.eligible[0].shape
        if count == 1:
            return self._scorer.score(found).top_k(top), found.eligible
        rows, scores = np.empty((count, top), np.int32), np.empty((count, top), np.float32)
        # Queries that lie together read the same walks.
        order = np.argsort(found.rows[:, 0], kind="stable")
        for batch in scoring_batches(count, width):
            rows[order[batch]], scores[order[batch]] = self._scorer.score(
                found.select(order[batch])
            ).top_k(top)
        return (rows, scores), found.eligible

    def _step_by_step(self, points: QueryBatch, top: int, passing: RowFilter | None) -> RankedLists:
        (rows, scores), nearest = self._scored(points, top, passing)
        return RankedLists(rows, scores, self._search(points).distances(points, rows, nearest))

    def count_available(self, top: int, passing: RowFilter | None) -> int:
        return min(top, self.snapshot.n_items if passing is None else len(passing.rows))

    def rank_queries(self, points: QueryBatch, top: int, passing: RowFilter | None) -> RankedLists:
        """Lists of `top`, or of all that pass."""
        if not (top := self.count_available(top, passing)):
            return RankedLists.empty(len(points.features), 0)
        with self._turn:
            # The first query has everything to read, so it is spared loading the kernel.
            warm, self._warm, snapshot = self._warm, True, self.snapshot
            width = stored_list_width(max(top, snapshot.plan.n_neighbours), snapshot.n_items)
            usual = not (passing or points.hits or points.is_text) and width <= MAX_FAST_PATH_WIDTH
            if not (usual and warm and self._shortcut):
                return self._step_by_step(points, top, passing)
            ranked = RankedLists.allocate(len(points.features), top)
            if not self._shortcut.answer(points.features, width, ranked):
                left = ranked.rows[:, 0] < 0
                found = self._step_by_step(points.select(left), top, None)
                for out, values in zip(ranked, found, strict=True):
                    out[left] = values
            return ranked

    def _lengthened(self, points: QueryBatch, top: int, passing: RowFilter | None) -> RowsAndValues:
        """What passes of the stored lists, and after that what a search adds."""
        own = points.own_rows
        assert own is not None
        rows, scores = self.snapshot.lists(schema.RANKS).take(own)
        wanted = (rows != own[:, None]) & (passing is None or passing.mask[rows])
        if (short := wanted.sum(axis=1) < top).any():
            more = np.zeros((len(own), top), np.int32), np.zeros((len(own), top), np.float32)
            more[0][short], more[1][short] = self._scored(points.select(short), top, passing)[0]
            rows, scores = np.hstack([rows, more[0]]), np.hstack([scores, more[1]])
            wanted = np.hstack([wanted, np.ones(more[0].shape, bool)]) & mark_first_occurrences(
                rows
            )
        places = first_true_columns(wanted, top)
        return take_along_rows(rows, places), np.minimum.accumulate(
            take_along_rows(scores, places), axis=1
        )

    def rank_items(
        self, own: np.ndarray, top: int, passing: RowFilter | None, with_distances: bool = True
    ) -> RankedLists:
        """The same for rows of the store. No item is in its own list.

        Unless they are `measured`, the distances are left as NaN.
        """
        snapshot = self.snapshot
        passes = np.ones(len(own), bool) if passing is None else passing.mask[own]
        count = self.count_available(snapshot.n_items, passing)
        ranked = RankedLists.empty(len(own), min(top, count - (passing is None)))
        order, size = (
            np.argsort(own),
            min(self.block_size(top), _BLOCK_BYTES // self._row_bytes + 1),
        )
        for group, length in ((passes, min(top, count - 1)), (~passes, min(top, count))):
            for batch in split_batches(order[group[order]], size) if length else ():
                points, known = self.queries_from_rows(own[batch]), None
                if snapshot.fused_metric.is_expensive:
                    known = snapshot.lists(schema.NEIGHBOURS).take(own[batch])
                with self._turn:
                    found = [*self._lengthened(points, length, passing)]
                    if with_distances:
                        found.append(self._search(points).distances(points, found[0], known))
                for out, values in zip(ranked, found, strict=False):
                    out[batch, :length] = values
        return ranked

    def rank(self, points: QueryBatch, top: int, passing: RowFilter | None) -> RankedLists:
        if points.own_rows is None:
            return self.rank_queries(points, top, passing)
        return self.rank_items(points.own_rows, top, passing, with_distances=False)

    def distances(self, points: QueryBatch, rows: np.ndarray) -> np.ndarray:
        with self._turn:
            return self._search(points).distances(points, rows)

    def embed(self, queries: QueryStream) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Blocks of the usable queries' ids and diffused vectors."""
        diffused, scorer = self.embedder, self._scorer
        assert isinstance(scorer, WalkScorer)
        for ids, points in queries.blocks(self.block_size(0)):
            with self._turn:
                found = self._found(points, 0, None)
                walks = (
                    scorer.compute_walks(found.select(b))[:2]
                    for b in scoring_batches(*found.rows.shape)
                )
                vectors = np.vstack([diffused.embed_walks(*each) for each in walks])
            yield ids, vectors


def _shares(
    searcher: Searcher, examples: Sequence[QueryBatch], top: int, passing: RowFilter | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each entry of each example's list: its row, its share of a full score, and its rank."""
    found = [(np.empty(0, np.int32), np.empty(0), np.empty(0, int))]
    for points in examples:
        rows, scores, _ = searcher.rank(points, top, passing)
        full = np.fmin.reduce(scores[:, :_FULL_RANK], axis=1, keepdims=True, initial=np.inf)
        shares = _FLOOR + np.minimum(scores, full) / np.maximum(full, np.float32(1e-35))
        found.append((rows[rows >= 0], shares[rows >= 0], (rows >= 0).nonzero()[1]))
    rows, shares, ranks = map(np.concatenate, zip(*found, strict=True))
    return rows, shares, ranks


def recommend_from_examples(
    searcher: Searcher,
    like: Sequence[QueryBatch],
    unlike: Sequence[QueryBatch],
    top: int,
    passing: RowFilter | None,
) -> RankedLists:
    """The examples themselves are left out. A distance is to the nearest one that is liked."""
    own = [points.own_rows for points in (*like, *unlike) if points.own_rows is not None]
    length = max(top + sum(map(len, own)), _SHORTEST) * (1 + bool(unlike))
    rows, shares, ranks = _shares(searcher, like, length, passing)
    sunk, losses, _ = _shares(searcher, unlike, _SINK_REACH * length, passing)
    reached, places = np.unique(np.concatenate([rows, sunk]), return_inverse=True)
    totals = np.bincount(places, np.concatenate([shares / (1 + ranks / _HALF_RANK), -losses]))
    wanted = np.isin(reached, rows) & ~np.isin(reached, np.concatenate([rows[:0], *own]))
    best = np.flatnonzero(wanted)[np.argsort(-totals[wanted], kind="stable")[:top]]
    if not len(best):
        return RankedLists.empty(1, 0)
    distances = [
        searcher.distances(points, np.tile(reached[best], (len(points.features), 1)))
        for points in like
    ]
    nearest = np.fmin.reduce(np.vstack(distances))
    return RankedLists(reached[None, best], totals[None, best].astype(np.float32), nearest[None])
