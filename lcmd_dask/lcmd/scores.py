"""Rank for items outside the graph, by blending what is stored for their neighbours.

Every array has a row for each item, and no row affects another.

Walks for items outside the graph: an item's walk is the mean of its neighbours' walks.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lcmd_dask.kernels.hashtable import CacheView, RowHashMap
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.simd import LANES
from lcmd_dask.kernels.sparse import multiply_submatrix, scatter_to_panel
from lcmd_dask.kernels.sparse_rows import (
    blend_lists,
    look_up_values,
    mark_first_occurrences,
    sparse_dot_products,
)
from lcmd_dask.kernels.topk import put_along_rows, sort_ascending, take_along_rows, top_k_descending
from lcmd_dask.lcmd.affinity import (
    _SMALLEST_RATIO,
    compute_edge_weights,
    distance_ratios,
    edge_weight_constants,
    local_scales,
)
from lcmd_dask.lcmd.diffusion import sqrt_normalise
from lcmd_dask.lcmd.parameters import WalkParams
from lcmd_dask.lcmd.ranking import (
    MAX_INPUT_NEIGHBOUR_RANKS,
    ScorePanel,
    promote_input_neighbours,
    rank_by_score,
)
from lcmd_dask.lcmd.reverse_distance import stretch_by_reverse_rank
from lcmd_dask.lcmd.whitening import compute_whitened_distances
from lcmd_dask.ranges import split_slices
from lcmd_dask.runtime.blocks import iter_halo_batches
from lcmd_dask.store import CachedListTable, CachedTable, ListTable, Snapshot, schema

_LISTED_AT_ONCE = 1 << 13

# The part of a walk that stays at its start. Old walks never visit it, so with much more, new
# items would be too rare in old lists.
_OWN_SHARE = np.float32(0.015)
# New items that are each other's neighbours pass their walks on this many times.
_ROUNDS = 12
_NOTHING = (np.empty(0, np.int32), 1, np.zeros(1, np.int64)), np.empty((0, 0), np.float32)


@kernel
def closeness_boosts(ratios: np.ndarray) -> np.ndarray:
    """Walks cannot tell apart the very nearest items, so unusually close ones are raised."""
    return np.float32(1) / np.minimum(np.maximum(ratios, _SMALLEST_RATIO), np.float32(1))


@kernel
def apply_boosts(panel: np.ndarray, places: np.ndarray, boosts: np.ndarray) -> None:
    """Multiply column i by boosts[i], at places[i]."""
    for lane in range(len(boosts)):
        for j in range(boosts.shape[1]):
            panel[places[lane, j], lane] *= boosts[lane, j]


def iter_cosine_panels(
    walks: ListTable,
    listed: np.ndarray,
    ratios: np.ndarray,
    everything: bool,
    halo_bytes: int,
    rows: range,
) -> Iterator[ScorePanel]:
    """For the paper's step 4, second half: panels of shape (scored items, LANES).

    Scores what a group's walks visit and its lists name, or else `everything`.
    """
    visited, weights = walks.read(rows)
    boosts, support, scored = closeness_boosts(ratios), RowHashMap(), RowHashMap()
    wanted = np.column_stack([np.asarray(rows, np.int32), listed, visited])
    batches = (
        [(slice(0, len(rows)), np.arange(len(walks.rows), dtype=np.int32), wanted)]
        if everything
        else iter_halo_batches(wanted, halo_bytes // walks.row_bytes)
    )
    for batch, halo, slots in batches:
        theirs = walks.take(halo)
        for within in split_slices(len(slots), LANES):
            part = slice(batch.start + within.start, batch.start + within.stop)
            entries = support.assign(visited[part])
            own = scatter_to_panel(len(support.members), entries, weights[part])
            places = slots[within] if everything else scored.assign(slots[within])
            members = halo if everything else scored.members
            panel = multiply_submatrix(support, members, *theirs, own)
            apply_boosts(panel, places[:, 1:], boosts[part])
            yield rows[part], halo.take(members), panel
        del theirs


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


def whitened_row_bytes(snapshot: Snapshot) -> int:
    """Of one item's vectors under the learnt metric."""
    learnt = snapshot.record["whitened"]
    return (
        4 * sum(measure.width for measure in snapshot.whitened_metric.fused.measures)
        if learnt
        else 0
    )


class WalkScorer(Scorer):
    """An item outside the graph has a neighbourhood of the mean size."""

    def __init__(self, snapshot: Snapshot, budget: int) -> None:
        # As many rows of both.
        walk, whitened = snapshot.lists(schema.WALKS).row_bytes, whitened_row_bytes(snapshot)
        super().__init__(snapshot, budget * walk // (walk + whitened), schema.WALKS)
        self._whitened_budget = budget * whitened // (walk + whitened)
        self._params = WalkParams.from_snapshot(snapshot)
        self._size, self._reverse = min(snapshot.mean_san_size, self._params.max_edges), None
        self._scales = CachedTable(snapshot[schema.SCALES], budget // 8)
        self._snapshot, self._budget = snapshot, budget
        if snapshot.settings.reverse:
            self._reverse = CachedTable(snapshot[schema.NEIGHBOURS.values], budget // 2)

    @cached_property
    def _whitened(self) -> CachedTable:
        snapshot = self._snapshot
        return CachedTable(
            snapshot[schema.FEATURES], self._whitened_budget, snapshot.whitened_metric.whiten
        )

    def fast_path_arguments(self) -> tuple[CacheView, tuple, tuple] | None:
        """The whitened rows, the other tables and the constants, if `answer` ranks as this does."""
        params, lists = self._params, self._lists
        if self._reverse or params.adjust_scores is not promote_input_neighbours:
            return None
        sizes = self._size, params.max_edges, params.query_walk_factor * lists.width
        walking = (
            *sizes,
            edge_weight_constants(params.alpha, params.leak),
            np.array(MAX_INPUT_NEIGHBOUR_RANKS),
        )
        learnt = self._whitened.kernel_view() if self._snapshot.record["whitened"] else _NOTHING
        return (
            learnt,
            (self._scales.kernel_view(), lists.kernel_view(), lists.kernel_view(1)[1]),
            walking,
        )

    def _learnt(self, found: Neighbours, listed: np.ndarray) -> np.ndarray:
        """Queries keep coming, so for them whole chunks are whitened and kept."""
        if found.features is None:
            assert found.own_rows is not None
            return compute_whitened_distances(self._snapshot, found.own_rows, listed, self._budget)
        metric = self._snapshot.whitened_metric
        kept, slots = metric.fused.compact_rows(*self._whitened.locate(listed))
        return metric.neighbour_distances(metric.whiten(found.features), kept, slots)

    def sort_by_graph_distance(self, found: Neighbours) -> tuple[np.ndarray, np.ndarray]:
        """The lists' columns in order of the distance that the graph was made from, and that."""
        listed, distances, own = found.rows, found.distances, found.distances
        # Text lies far from all images, so what was learnt from their differences only misleads.
        if self._snapshot.record["whitened"] and not found.is_text:
            own = self._learnt(found, listed := listed[:, : self._params.list_length])
        if self._reverse:
            pairs = zip(map(self._reverse.take, listed), distances[:, : own.shape[1]], strict=True)
            places = np.stack([(theirs < given[:, None]).sum(axis=1) for theirs, given in pairs])
            ranks = (places + np.arange(listed.shape[1])).astype(np.float32) / 2 + 1
            own = stretch_by_reverse_rank(own, ranks)
        return sort_ascending(own)

    def compute_ratios(
        self, listed: np.ndarray, distances: np.ndarray, of_text: bool = False
    ) -> np.ndarray:
        """For text, only its own scale counts."""
        own, listed = local_scales(distances), listed[:, : self._params.list_length]
        theirs = own[:, None].repeat(listed.shape[1], 1) if of_text else self._scales.take(listed)
        return distance_ratios(distances, own, theirs)

    def compute_edge_weights(self, ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights of the first edges of each row, and their degree."""
        params, sizes = self._params, np.full(len(ratios), self._size, np.int32)
        returned = np.ones((len(ratios), min(params.max_edges, ratios.shape[1])), bool)
        return compute_edge_weights(ratios, sizes, returned, params.alpha, params.leak)

    def compute_walks(self, found: Neighbours) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows that each item's walk visits and their weights; and its neighbours' boosts."""
        listed, own_rows = found.rows, found.own_rows
        order, distances = found.by_graph_distance or self.sort_by_graph_distance(found)
        near = take_along_rows(listed, order)
        ratios = self.compute_ratios(near, distances, found.is_text)
        boosts = np.ones(listed.shape, np.float32)
        put_along_rows(boosts, order, closeness_boosts(ratios))
        if own_rows is not None:
            slots, items, values = self._lists.locate(own_rows)
            return items[slots], values[slots], boosts
        shares, _ = self.compute_edge_weights(ratios)
        entries = self._params.query_walk_factor * self._lists.width
        visited, masses = self._blend(near[:, : shares.shape[1]], shares, True, entries)
        order, masses = top_k_descending(masses, entries)
        return take_along_rows(visited, order), sqrt_normalise(masses), boosts

    def score(self, found: Neighbours) -> CandidateScores:
        visited, weights, boosts = self.compute_walks(found)
        reached = visited[:, : self._lists.width]
        more = found.eligible[0].shape[1] - 2 * self._lists.width
        if more > 0 and self._params.adjust_scores:
            # A long list has room for the items whose walks only meet this one.
            reached = np.hstack([reached, self._blend(visited, weights, False, more)[0]])
        rows, counted = self._candidates(found, reached)
        cosines = sparse_dot_products(visited, weights, counted, *self._lists.locate(rows))
        leading, distances = found.eligible
        if found.filtered:
            boosts = look_up_values(found.rows, boosts - 1, leading) + 1
        cosines[:, : boosts.shape[1]] *= boosts
        if self._params.adjust_scores:
            self._params.adjust_scores(cosines, distances)
        return CandidateScores(rows, cosines, distances == 0)


def blend_new_walks(
    old: ListTable, own: range, listed: np.ndarray, shares: np.ndarray, budget: int
) -> tuple[np.ndarray, np.ndarray]:
    """walk = own share + Σ share · neighbour's walk, with the `old` walks held still.

    For the rows `own`, whose edges have shape (len(own), edges).
    """
    first, shares = len(old.rows), shares * (1 - _OWN_SHARE)
    is_old = listed < first
    wanted, old_shares = np.where(is_old, listed, listed.min()) % first, shares * is_old
    visited = np.repeat(np.asarray(own, np.int32)[:, None], old.width, axis=1)
    masses = np.full(visited.shape, _OWN_SHARE)
    for part, halo, slots in iter_halo_batches(wanted, budget // old.row_bytes):
        visited[part, 1:], masses[part, 1:] = blend_lists(
            slots.astype(np.int64), old_shares[part], *old.take(halo), True, old.width - 1
        )
    inside = (listed >= own.start) & (listed < own.stop)
    slots = np.column_stack([range(len(own)), (listed - own.start + len(own)) * inside])
    shares = np.column_stack([np.ones(len(own), np.float32), shares * inside])
    visited, masses = np.vstack([visited, visited]), np.vstack([masses, masses])
    linked = np.flatnonzero(inside.any(axis=1))
    for _ in range(_ROUNDS):
        visited[len(own) + linked], masses[len(own) + linked] = blend_lists(
            slots[linked], shares[linked], visited, masses, False, old.width
        )
    return visited[len(own) :], sqrt_normalise(masses[len(own) :])
