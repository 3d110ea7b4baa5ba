"""Outliers, by the distance to the 10th neighbour."""

from functools import partial

import numpy as np

from lcmd_dask.compute.runner import Runner
from lcmd_dask.curation.distances import (
    has_imported_lists,
    leading_distances,
    require_distances,
    usable_list_length,
)
from lcmd_dask.kernels.curation import outlier_scores_from_radii
from lcmd_dask.store import Snapshot, schema

OUTLIER_THRESHOLD = 1
_RADIUS_RANK = 10


def _radii(snapshot: Snapshot, length: int, rows: range) -> np.ndarray:
    distances = snapshot[schema.NEIGHBOURS.values].read(rows, range(length))
    return leading_distances(distances, length)[:, -1]


def score_outliers(
    runner: Runner, snapshot: Snapshot, runs: list[range]
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the items in `runs` and their scores, the farthest out first.

    A radius is the distance to the 10th neighbour, so a few strays cannot vouch for each other.
    """
    require_distances(snapshot)
    radii = partial(_radii, snapshot, usable_list_length(snapshot, _RADIUS_RANK))
    rows, found = np.concatenate(runs), np.concatenate(runner.map("radii", radii, runs))
    live = snapshot.live_mask()[rows]
    # Distances are in units of the typical one, which imported lists do not tell.
    scores = outlier_scores_from_radii(found[live], np.inf if has_imported_lists(snapshot) else 1)
    order = np.argsort(-scores, kind="stable")
    return rows[live][order], scores[order].astype(np.float32)
