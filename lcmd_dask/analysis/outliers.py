"""Score how far each item of a store lies from all others.

An item's *radius* is the distance to its 10th neighbour, as read from the store's neighbour lists.
Using the 10th means that a few outliers which resemble each other are still found. Radii are then
scaled so that the median item scores 0, and an item above 1 is an outlier. The scaling uses the
*typical distance*, which is the mean distance between random pairs of items.
"""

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

# An item that scores above this is an outlier.
OUTLIER_THRESHOLD = 1
# The rank of the neighbour whose distance is an item's radius.
_RADIUS_RANK = 10
# The 90th percentile of the standard normal distribution. The standard deviation of the radii is
# estimated from their median and 90th percentile, because outliers move neither.
_NORMAL_90TH_PERCENTILE = 1.2816
# The lower limit of that standard deviation, as a fraction of the median radius.
_MIN_RELATIVE_DEVIATION = 0.02
# A score of 1 lies this fraction of the way from the median radius to the typical distance...
_THRESHOLD_FRACTION = 0.9
# ...but always between these numbers of standard deviations above the median.
_THRESHOLD_DEVIATIONS = np.array([2.25, 5.5])


def _scale_radii(radii: np.ndarray, typical_distance: float) -> np.ndarray:
    """Turn radii into scores: 0 for the median, and 1 for nearly the typical distance.

    An item whose radius is the typical distance has no real neighbours. The radii of embeddings get
    no larger than that, so a threshold at a fixed number of standard deviations can be out of
    reach. Standard deviations only limit the threshold: from above if the classes are very tight,
    and from below if there are no classes.
    """
    median, upper = np.quantile(radii, [0.5, 0.9])
    deviation = max((upper - median) / _NORMAL_90TH_PERCENTILE, _MIN_RELATIVE_DEVIATION * median)
    min_unit, max_unit = _THRESHOLD_DEVIATIONS * deviation
    unit = np.clip(_THRESHOLD_FRACTION * (typical_distance - median), min_unit, max_unit)
    return (radii - median) / (unit or 1)


def _read_radii(snapshot: Snapshot, rank: int, rows: range) -> np.ndarray:
    distances = snapshot[schema.NEIGHBOURS.values].read(rows, range(rank))
    return leading_distances(distances, rank)[:, -1]


def score_outliers(
    runner: Runner, snapshot: Snapshot, blocks: list[range]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and the scores of the items in `blocks`, with the highest score first."""
    require_distances(snapshot)
    read = partial(_read_radii, snapshot, usable_list_length(snapshot, _RADIUS_RANK))
    rows = np.concatenate(blocks)
    radii = np.concatenate(runner.map("radii", read, blocks))
    is_live = snapshot.live_mask()[rows]
    # Stored distances are in units of the typical distance. That is unknown for imported lists, so
    # they take the upper limit of the threshold.
    typical_distance = np.inf if has_imported_lists(snapshot) else 1
    scores = _scale_radii(radii[is_live], typical_distance)
    order = np.argsort(-scores, kind="stable")
    return rows[is_live][order], scores[order].astype(np.float32)
