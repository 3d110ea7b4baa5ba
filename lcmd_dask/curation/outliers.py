"""Outliers, by the distance to the 10th neighbour."""

from functools import partial

import numpy as np

from lcmd_dask.compute.runner import Runner
from lcmd_dask.curation.distances import firsts, is_imported, length_for, require_distances
from lcmd_dask.kernels.curation import outlier_scores
from lcmd_dask.store import Snapshot, schema

FAR_OUT = 1
_RADIUS_RANK = 10


def _radii(snapshot: Snapshot, length: int, rows: range) -> np.ndarray:
    distances = snapshot[schema.NEIGHBOURS.values].read(rows, range(length))
    return firsts(distances, length)[:, -1]


def score_outliers(
    runner: Runner, snapshot: Snapshot, runs: list[range]
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the items in `runs` and their scores, the farthest out first.

    A radius is the distance to the 10th neighbour, so a few strays cannot vouch for each other.
    """
    require_distances(snapshot)
    radii = partial(_radii, snapshot, length_for(snapshot, _RADIUS_RANK))
    rows, found = np.concatenate(runs), np.concatenate(runner.map("radii", radii, runs))
    live = snapshot.live()[rows]
    # Distances are in units of the typical one, which imported lists do not tell.
    scores = outlier_scores(found[live], np.inf if is_imported(snapshot) else 1)
    order = np.argsort(-scores, kind="stable")
    return rows[live][order], scores[order].astype(np.float32)
