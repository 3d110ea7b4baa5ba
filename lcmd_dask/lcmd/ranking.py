"""Turn panels of scores into the ranked lists."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.kernels.lanes import LANES
from lcmd_dask.kernels.places import Places
from lcmd_dask.kernels.ranking import Anchor, best_first, shortlists
from lcmd_dask.plan import Plan
from lcmd_dask.store import Array, Lists, Rows, Snapshot, schema

# A group's queries, the items that were scored, and a panel with a row for each of those.
Scored = tuple[range, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Ranker:
    """Writes `ranks`, and in exact mode the whole of each row of scores to `diffused`."""

    neighbours: Lists
    ranks: Lists
    diffused: Array | None
    anchor: Anchor | None

    @classmethod
    def of(
        cls, context: BuildContext, snapshot: Snapshot, plan: Plan, anchor: Anchor | None = None
    ) -> "Ranker":
        diffused = context.square(schema.DIFFUSED) if plan.mode == "exact" else None
        ranks = context.lists(schema.RANKS, plan.width)
        return cls(snapshot.lists(schema.NEIGHBOURS), ranks, diffused, anchor)

    @property
    def tables(self) -> dict[str, Rows | None]:
        return {**self.ranks.tables(schema.RANKS), schema.DIFFUSED: self.diffused}

    def write(self, rows: range, groups: Iterable[Scored]) -> None:
        count = len(self.neighbours.rows)
        listed, distances = self.neighbours.read(rows)
        ranked, scores = np.empty_like(listed), np.empty_like(distances)
        band = np.empty((len(rows), count if self.diffused else 0), np.float32)
        places, copies = Places(), distances == 0
        for queries, members, panel in groups:
            part = slice(queries.start - rows.start, queries.stop - rows.start)
            if self.diffused:
                band[part] = panel[:, : len(queries)].T
            places.assign(members)
            neighbours = places.of(listed[part])
            if neighbours.min() < 0:
                # Neighbours that the diffusion did not reach fill the lists up, at score zero.
                unreached = np.unique(listed[part][neighbours < 0])
                members = np.concatenate([members, unreached])
                panel = np.vstack([panel, np.zeros((len(unreached), LANES), np.float32)])
                places.assign(members)
                neighbours = places.of(listed[part])
            own = places.of(np.asarray(queries))
            best, found = shortlists(panel, members, own, neighbours)
            if self.anchor:
                self.anchor(found, distances[part])
            ranked[part], scores[part] = best_first(best, found, copies[part])
        self.ranks.write(rows.start, ranked, scores)
        if self.diffused:
            self.diffused.write(rows.start, band)
