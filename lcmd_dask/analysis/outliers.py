"""Outliers, by the distance to the 10th neighbour."""

from functools import partial

import numpy as np

from lcmd_dask.neighbours.list_distances import (
    has_imported_lists,
    leading_distances,
    require_distances,
    usable_list_length,
)
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.store import Snapshot, schema

# Of the normal distribution. Outliers move neither it nor the median.
_UPPER_DECILE = 1.2816
_LEAST_DEVIATION = 0.02
_NEARLY = 0.9
_DEVIATIONS = np.array([2.25, 5.5])

OUTLIER_THRESHOLD = 1
_RADIUS_RANK = 10


def outlier_scores_from_radii(radii: np.ndarray, typical: float) -> np.ndarray:
    """0 for the median radius, and 1 for one that is nearly the `typical` distance of any pair.

    An item that far from its nearest has no neighbours to speak of. Embeddings can be no farther,
    so a fixed number of standard deviations would never find one among them; but 1 is kept
    within `_DEVIATIONS`, for collections with very tight classes or with none.
    """
    middle, upper = np.quantile(radii, [0.5, 0.9])
    deviation = max((upper - middle) / _UPPER_DECILE, _LEAST_DEVIATION * middle)
    unit = np.clip(_NEARLY * (typical - middle), *(_DEVIATIONS * deviation))
    return (radii - middle) / (unit or 1)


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
