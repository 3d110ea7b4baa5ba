"""Read the distances at the start of a store's neighbour lists, and estimate their usual size.

Duplicates, outliers and a query's matches are all judged against the typical distance from an item
to its near neighbours. That distance has no meaning if the store was built from imported lists that
had no distances, so this module also detects such stores.
"""

from math import ceil

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.io.ranked_lists import distances_from_ranks
from lcmd_dask.measures.measure import LIST_METRIC
from lcmd_dask.ranges import split_range
from lcmd_dask.store import Snapshot, schema

# A sample is made of runs of consecutive rows, so that it reads few chunks.
_SAMPLED_RUNS = 64
_ROWS_PER_RUN = 64
# The rank of the neighbour whose distance is taken as typical.
_TYPICAL_RANK = 10


def usable_list_length(snapshot: Snapshot, wanted: int) -> int:
    """Return how many entries of each list to use: `wanted`, or fewer in a small collection.

    At most half of the collection is used, so that an ordinary item's entries include no outliers.
    """
    stored_length = snapshot[schema.NEIGHBOURS.rows].shape[1]
    return max(min(wanted, stored_length, snapshot.n_items // 2), 1)


def leading_distances(distances: np.ndarray, length: int) -> np.ndarray:
    """Return each list's first `length` distances.

    If removals have shortened a list, its last distance is repeated in place of the padding.
    """
    distances = distances[:, :length]
    return np.maximum.accumulate(
        np.where(distances == schema.PADDING_DISTANCE, 0, distances), axis=1
    )


def sample_leading_distances(snapshot: Snapshot, length: int) -> np.ndarray:
    """Return the `leading_distances` of a sample of live items from all over the store."""
    runs = split_range(snapshot.n_rows, _ROWS_PER_RUN)
    rows = np.concatenate(runs[:: ceil(len(runs) / _SAMPLED_RUNS)])
    is_live = snapshot.live_mask()
    rows = rows[is_live[rows]]
    if not len(rows):
        rows = np.flatnonzero(is_live)[:_ROWS_PER_RUN]
    return leading_distances(snapshot[schema.NEIGHBOURS.values].take(rows), length)


def typical_neighbour_distance(snapshot: Snapshot) -> float:
    """Return the median non-zero distance to an item's 10th neighbour, or 1 if all are 0."""
    radii = sample_leading_distances(snapshot, usable_list_length(snapshot, _TYPICAL_RANK))[:, -1]
    return float(np.median(radii[radii > 0])) if radii.any() else 1.0


def has_imported_lists(snapshot: Snapshot) -> bool:
    """Return whether the store was built from another search engine's neighbour lists."""
    return snapshot.measures[0].metric == LIST_METRIC


def lacks_distances(snapshot: Snapshot) -> bool:
    """Return whether the store was built from neighbour lists that came without distances."""
    if not has_imported_lists(snapshot):
        return False
    measure = snapshot.measures[0]
    had_distances = snapshot.record["lists"][measure.name]["distances"]
    if had_distances is not None:
        return not had_distances
    # An older store did not record this. Its distances show whether they were made from the ranks.
    nearest = np.median(sample_leading_distances(snapshot, length=2), axis=0) * measure.scale
    return np.allclose(nearest, distances_from_ranks(np.arange(len(nearest)) + 1), rtol=1e-3)


def require_distances(snapshot: Snapshot) -> None:
    """Raise `LcmdError` if the store's lists have no real distances."""
    if lacks_distances(snapshot):
        raise LcmdError(
            f"{snapshot.folder.url}: its neighbour lists came without distances, which are "
            "needed to find duplicates and outliers"
        )
