"""Walks for items outside the graph: an item's walk is the mean of its neighbours' walks."""

import numpy as np

from lcmd_dask.compute.blocks import halo_batches
from lcmd_dask.kernels.lists import blend_lists, list_products
from lcmd_dask.kernels.selection import sorted_by
from lcmd_dask.kernels.walks import (
    closeness_boosts,
    distance_ratios,
    edges,
    local_scales,
    reversed_distances,
    unit_roots,
)
from lcmd_dask.lcmd.scoring import Scorer, Scores
from lcmd_dask.lcmd.walk_graph import WalkParams
from lcmd_dask.store import Cached, Lists, Snapshot, schema

# The part of a walk that stays at its start. Old walks never visit it, so with much more, new
# items would be too rare in old lists.
_OWN_SHARE = np.float32(0.015)
# New items that are each other's neighbours pass their walks on this many times.
_ROUNDS = 12


class WalkScorer(Scorer):
    """An item outside the graph has a neighbourhood of the mean size."""

    def __init__(self, snapshot: Snapshot, budget: int) -> None:
        super().__init__(snapshot, budget, schema.WALKS)
        self._params = WalkParams.of(snapshot.settings, snapshot.plan.width)
        self._size, self._reverse = min(snapshot.mean_size, self._params.most_edges), None
        self._scales = Cached(snapshot[schema.SCALES], budget // 8)
        if snapshot.settings.reverse:
            self._reverse = Cached(snapshot[schema.NEIGHBOURS.values], budget // 2)

    def effective(self, listed: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lists under the distance that the graph was made from."""
        if not self._reverse:
            return listed, distances
        pairs = zip(map(self._reverse.take, listed), distances, strict=True)
        places = np.stack([(theirs < own[:, None]).sum(axis=1) for theirs, own in pairs])
        ranks = (places + np.arange(listed.shape[1])).astype(np.float32) / 2 + 1
        return sorted_by(listed, reversed_distances(distances, ranks))

    def ratios(self, listed: np.ndarray, distances: np.ndarray) -> np.ndarray:
        near = np.s_[:, : self._params.length]
        theirs = self._scales.take(listed[near])
        return distance_ratios(distances[near], local_scales(distances), theirs)

    def edges(self, ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights of the first edges of each row, and their degree."""
        ratios, sizes = ratios[:, : self._params.most_edges], np.full(len(ratios), self._size)
        return edges(ratios, sizes, np.ones(ratios.shape, bool), self._params.alpha)

    def scores(
        self, listed: np.ndarray, distances: np.ndarray, own_rows: np.ndarray | None = None
    ) -> Scores:
        """Items that have `own_rows` use their stored walks."""
        listed, distances = self.effective(listed, distances)
        ratios = self.ratios(listed, distances)
        if own_rows is None:
            shares, _ = self.edges(ratios)
            near = listed[:, : shares.shape[1]]
            visited, masses = self._blend(near, shares, True, self._lists.width)
            weights = unit_roots(masses)
        else:
            slots, items, values = self._lists.locate(own_rows)
            visited, weights = items[slots], values[slots]
        rows, counted = self._candidates(listed, visited, own_rows)
        cosines = list_products(visited, weights, counted, *self._lists.locate(rows))
        cosines[:, : ratios.shape[1]] *= closeness_boosts(ratios)
        return Scores(rows, cosines, distances == 0)


def blended_walks(
    old: Lists, own: range, listed: np.ndarray, shares: np.ndarray, budget: int
) -> tuple[np.ndarray, np.ndarray]:
    """walk = own share + Σ share · neighbour's walk, with the `old` walks held still.

    For the rows `own`, whose edges have shape (len(own), edges).
    """
    first, shares = len(old.rows), shares * (1 - _OWN_SHARE)
    is_old = listed < first
    wanted, old_shares = np.where(is_old, listed, listed.min()) % first, shares * is_old
    visited = np.repeat(np.asarray(own, np.int32)[:, None], old.width, axis=1)
    masses = np.full(visited.shape, _OWN_SHARE)
    for part, halo, slots in halo_batches(wanted, budget // old.row_bytes):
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
    return visited[len(own) :], unit_roots(masses[len(own) :])
