"""Turn panels of scores into the ranked lists."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.kernels.lanes import LANES
from lcmd_dask.kernels.places import RowHashMap
from lcmd_dask.kernels.ranking import ScoreAdjustment, rank_by_score, select_shortlists
from lcmd_dask.plan import Plan
from lcmd_dask.store import ListTable, Snapshot, StoreArray, TableLike, schema

# A group's queries, the items that were scored, and a panel with a row for each of those.
ScorePanel = tuple[range, np.ndarray, np.ndarray]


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
