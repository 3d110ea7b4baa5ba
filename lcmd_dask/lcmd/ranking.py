"""From scores to ranked lists.

Turn panels of scores into the ranked lists.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from lcmd_dask.kernels.hashtable import RowHashMap
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.simd import LANES
from lcmd_dask.kernels.topk import take_along_rows, top_k_descending, top_k_per_column
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.settings import Plan
from lcmd_dask.store import ListTable, Snapshot, StoreArray, TableLike, schema

# Ties scores to the input, in place. Their leading columns are its nearest, at the given distances.
ScoreAdjustment = Callable[[np.ndarray, np.ndarray], None]

# The places, from 1, that the input's nearest items have at worst.
MAX_INPUT_NEIGHBOUR_RANKS = (4, 6, 8, 9, 10)
_NUDGE, _USUAL_RANK = np.float32(0.1), 100

# A group's queries, the items that were scored, and a panel with a row for each of those.
ScorePanel = tuple[range, np.ndarray, np.ndarray]


@kernel
def select_shortlists(
    panel: np.ndarray, members: np.ndarray, own: np.ndarray, neighbours: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's `neighbours`, then as many of the best other `members`; and their scores.

    `own` and `neighbours` are rows of the panel, which is spoiled.
    """
    queries, width = neighbours.shape
    others = max(min(len(panel) - width - 1, width), 0)
    rows = np.empty((queries, width + others), np.int32)
    scores = np.empty(rows.shape, np.float32)
    for lane in range(queries):
        for j, place in enumerate(neighbours[lane]):
            rows[lane, j], scores[lane, j] = members[place], panel[place, lane]
        for place in neighbours[lane]:
            panel[place, lane] = -1
        panel[own[lane], lane] = -1
    if others:
        places, best = top_k_per_column(panel, queries, others)
        for lane in range(queries):
            for j, place in enumerate(places[lane]):
                rows[lane, width + j], scores[lane, width + j] = members[place], best[lane, j]
    return rows, scores


@kernel
def promote_to_ranks(scores: np.ndarray, places: np.ndarray) -> None:
    """Raise column c, where it is below place places[c], to just above the score there."""
    page = np.empty(places[-1], np.float32)
    last = len(page) - 1
    for row in scores:
        page[:] = -1
        for score in row:
            if score > page[last]:
                at = last
                while at and page[at - 1] < score:
                    page[at], at = page[at - 1], at - 1
                page[at] = score
        for column, place in enumerate(places):
            if row[column] < page[place - 1]:
                at = place
                while at < last and page[at] > row[column]:
                    at += 1
                row[column] = (page[place - 1] + page[place - 2]) / 2
                for moved in range(min(at, last), place - 1, -1):
                    page[moved] = page[moved - 1]
                page[place - 1] = row[column]


def promote_input_neighbours(scores: np.ndarray, distances: np.ndarray) -> None:
    """Diffusion fills a page from one group, which may be wrong, so the input keeps a part."""
    if places := [
        place
        for place in MAX_INPUT_NEIGHBOUR_RANKS[: distances.shape[1]]
        if place <= scores.shape[1]
    ]:
        promote_to_ranks(scores, np.array(places))


def score_by_input_distance(scores: np.ndarray, distances: np.ndarray) -> None:
    """Where the graph is not to be trusted, the input leads, and the scores only nudge it."""
    listed, others = np.hsplit(scores, [distances.shape[1]])
    usual = np.maximum(distances[:, :_USUAL_RANK][:, -1:], np.float32(1e-35))
    listed[:], others[:] = usual / (usual + distances) * (1 + _NUDGE * listed.clip(0, 1)), 0


@kernel
def promote_copies(scores: np.ndarray, copies: np.ndarray) -> None:
    for i in range(len(scores)):
        row, copied = scores[i], False
        for j in range(copies.shape[1]):
            copied |= copies[i, j]
        if copied:
            best = row[0]
            for score in row:
                best = max(best, score)
            for j in range(copies.shape[1]):
                if copies[i, j]:
                    row[j] = best


def rank_by_score(
    rows: np.ndarray, scores: np.ndarray, copies: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sort by score, then by column, and cut to the width of `copies`, the leading columns.

    `copies` marks the items at distance zero: they take the best score, and so come first.
    """
    promote_copies(scores, np.ascontiguousarray(copies))
    order, best = top_k_descending(scores, copies.shape[1])
    return take_along_rows(rows, order), best


@dataclass(frozen=True)
class RankWriter:
    """Writes `ranks`, and in exact mode the whole of each row of scores to `diffused`."""

    neighbours: ListTable
    ranks: ListTable
    diffused: StoreArray | None
    adjust_scores: ScoreAdjustment | None

    @classmethod
    def create(
        cls,
        context: BuildContext,
        snapshot: Snapshot,
        plan: Plan,
        anchor: ScoreAdjustment | None = None,
    ) -> "RankWriter":
        diffused = context.create_square_matrix(schema.DIFFUSED) if plan.mode == "exact" else None
        ranks = context.create_lists(schema.RANKS, plan.width)
        return cls(snapshot.lists(schema.NEIGHBOURS), ranks, diffused, anchor)

    @property
    def tables(self) -> dict[str, TableLike | None]:
        return {**self.ranks.as_tables(schema.RANKS), schema.DIFFUSED: self.diffused}

    def write(self, rows: range, groups: Iterable[ScorePanel]) -> None:
        count = len(self.neighbours.rows)
        listed, distances = self.neighbours.read(rows)
        ranked, scores = np.empty_like(listed), np.empty_like(distances)
        band = np.empty((len(rows), count if self.diffused else 0), np.float32)
        places, copies = RowHashMap(), distances == 0
        for queries, members, panel in groups:
            part = slice(queries.start - rows.start, queries.stop - rows.start)
            if self.diffused:
                band[part] = panel[:, : len(queries)].T
            places.assign(members)
            neighbours = places.lookup(listed[part])
            if neighbours.min() < 0:
                # Neighbours that the diffusion did not reach fill the lists up, at score zero.
                unreached = np.unique(listed[part][neighbours < 0])
                members = np.concatenate([members, unreached])
                panel = np.vstack([panel, np.zeros((len(unreached), LANES), np.float32)])
                places.assign(members)
                neighbours = places.lookup(listed[part])
            own = places.lookup(np.asarray(queries))
            best, found = select_shortlists(panel, members, own, neighbours)
            if self.adjust_scores:
                self.adjust_scores(found, distances[part])
            ranked[part], scores[part] = rank_by_score(best, found, copies[part])
        self.ranks.write(rows.start, ranked, scores)
        if self.diffused:
            self.diffused.write(rows.start, band)
