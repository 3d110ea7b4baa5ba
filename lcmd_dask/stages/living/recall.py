"""An update's effort and its recall, from a sample's exact neighbours, as for a build.

The cells were cut for the items of the build. Items of a new kind are about as far from one centre
as from another, so they scatter, and must be looked for in many more cells.
"""

from dataclasses import dataclass, replace

import numpy as np

from lcmd_dask.measures.joint import Joint
from lcmd_dask.stages.cells import CELL, Cells
from lcmd_dask.stages.living.finder import ADDED_SCANNED, CellDirectory
from lcmd_dask.stages.neighbours import (
    MOST_PROBES,
    TARGET_RECALL,
    exact_neighbours,
    log_recall,
    sample_recall,
)
from lcmd_dask.stages.search import Search
from lcmd_dask.stages.work import Work
from lcmd_dask.store.contents import Contents

# New rows that set the effort, new rows that check it, and rows of the whole collection.
_SAMPLE = 64


@dataclass(frozen=True)
class RecallCheck:
    """Samples of rows, each with the exact neighbours of its rows and their distances."""

    work: Work
    search: Search
    samples: dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]]

    @classmethod
    def of(cls, work: Work, contents: Contents, added: int) -> "RecallCheck":
        """For `contents`, which has the features of its last `added` rows but not their lists."""
        joint, cells = (
            Joint(contents.measures),
            Cells(contents["cell_centres"], contents["cell_sizes"]),
        )
        removed = contents["removed"] if contents.rows > contents.record["items"] else None
        search = Search(contents["features"], cells, joint, joint, work.halo_bytes, removed=removed)
        rng, live = np.random.default_rng(contents.settings.seed), np.flatnonzero(contents.live())
        new = rng.choice(live[-added:], min(2 * _SAMPLE, added), replace=False)
        rows = {"tuning": new[:_SAMPLE], "added": new[-_SAMPLE:], "all": rng.choice(live, _SAMPLE)}
        work, k = replace(work, count=contents.rows), contents.record["plan"]["checked"]
        found = exact_neighbours(
            work, "exact", search, np.concatenate([*rows.values()]), k, scanned=True
        )
        ends = np.cumsum([len(each) for each in rows.values()])[:-1]
        parts = zip(rows.values(), *(np.split(each, ends) for each in found), strict=True)
        return cls(work, search, dict(zip(rows, parts, strict=True)))

    def tuned(self, contents: Contents) -> Contents:
        """The contents with the number of added rows that a search must scan. It never falls."""
        rows, nearest, distances = self.samples["tuning"]
        cells = CellDirectory(contents, contents.live())
        needed = cells.added_before(self.search.embed(self.search.features.take(rows)), nearest)
        # Where items tie for the last places, any of them will do.
        needed[distances == distances[:, -1:]] = 0
        scanned = min(int(np.quantile(needed, TARGET_RECALL)), MOST_PROBES * CELL)
        search = contents.record["search"] | {ADDED_SCANNED: max(scanned, cells.added_scanned)}
        return contents.replacing({}, search=search)

    def measured(self, contents: Contents) -> Contents:
        """The finished contents, with the recall of their lists and of the new ones alone."""
        listed, recalls = contents["neighbour_distances"], {}
        for name, key in (("all", "recall"), ("added", "added_recall")):
            rows, _, distances = self.samples[name]
            recalls[key], k = sample_recall(self.work, name, self.search, listed, rows, distances)
        log_recall(
            min(recalls.values()),
            k,
            f"{recalls['recall']:.3f}, and {recalls['added_recall']:.3f} for the new items",
        )
        return contents.replacing({}, search=contents.record["search"] | recalls)
