"""The starts of the neighbour lists' distances."""

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.io.ranked_lists import distances_from_ranks
from lcmd_dask.measures.measure import LIST_METRIC
from lcmd_dask.ranges import split_range
from lcmd_dask.store import Snapshot, schema

_RUNS_SAMPLED, _ROWS_A_RUN = 64, 64
_USUAL_RANK = 10


def usable_list_length(snapshot: Snapshot, wanted: int) -> int:
    """The lists of a small collection reach its outliers, so half of them will do."""
    return max(min(wanted, snapshot[schema.NEIGHBOURS.rows].shape[1], snapshot.n_items // 2), 1)


def leading_distances(distances: np.ndarray, length: int) -> np.ndarray:
    """The start of each list. One that removals have left shorter ends in its last distance."""
    distances = distances[:, :length]
    return np.maximum.accumulate(
        np.where(distances == schema.PADDING_DISTANCE, 0, distances), axis=1
    )


def sample_leading_distances(snapshot: Snapshot, length: int) -> np.ndarray:
    """The distances of some lists from all over the store."""
    runs = split_range(snapshot.n_rows, _ROWS_A_RUN)
    rows = np.concatenate(runs[:: -(-len(runs) // _RUNS_SAMPLED)])
    live = snapshot.live_mask()
    rows = rows[live[rows]] if live[rows].any() else np.flatnonzero(live)[:_ROWS_A_RUN]
    return leading_distances(snapshot[schema.NEIGHBOURS.values].take(rows), length)


def has_imported_lists(snapshot: Snapshot) -> bool:
    return snapshot.measures[0].metric == LIST_METRIC


def lacks_distances(snapshot: Snapshot) -> bool:
    """Whether the store was made from neighbour lists that came without distances."""
    if not has_imported_lists(snapshot):
        return False
    recorded = snapshot.record["lists"][snapshot.measures[0].name]["distances"]
    if recorded is not None:
        return not recorded
    # An older store shows it by its distances, which were then made from the ranks.
    nearest = np.median(sample_leading_distances(snapshot, 2), axis=0) * snapshot.measures[0].scale
    return np.allclose(nearest, distances_from_ranks(np.arange(len(nearest)) + 1), rtol=1e-3)


def typical_neighbour_distance(snapshot: Snapshot) -> float:
    """The median over the items of the distance to the 10th neighbour, where that is not 0."""
    radii = sample_leading_distances(snapshot, usable_list_length(snapshot, _USUAL_RANK))[:, -1]
    return float(np.median(radii[radii > 0])) if radii.any() else 1.0


def require_distances(snapshot: Snapshot) -> None:
    if lacks_distances(snapshot):
        raise LcmdError(
            f"{snapshot.folder.url}: its neighbour lists came without distances, which "
            "duplicates and outliers are told by"
        )
