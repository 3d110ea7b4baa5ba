"""The starts of the neighbour lists' distances."""

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.io.ranked_lists import rank_distances
from lcmd_dask.measures.measure import LIST_METRIC
from lcmd_dask.spans import spans
from lcmd_dask.store import Snapshot, schema

_RUNS_SAMPLED, _ROWS_A_RUN = 64, 64
_USUAL_RANK = 10


def length_for(snapshot: Snapshot, wanted: int) -> int:
    """The lists of a small collection reach its outliers, so half of them will do."""
    return max(min(wanted, snapshot[schema.NEIGHBOURS.rows].shape[1], snapshot.items // 2), 1)


def firsts(distances: np.ndarray, length: int) -> np.ndarray:
    """The start of each list. One that removals have left shorter ends in its last distance."""
    distances = distances[:, :length]
    return np.maximum.accumulate(np.where(distances == schema.NO_NEIGHBOUR, 0, distances), axis=1)


def sampled_firsts(snapshot: Snapshot, length: int) -> np.ndarray:
    """The distances of some lists from all over the store."""
    runs = spans(snapshot.rows, _ROWS_A_RUN)
    rows = np.concatenate(runs[:: -(-len(runs) // _RUNS_SAMPLED)])
    live = snapshot.live()
    rows = rows[live[rows]] if live[rows].any() else np.flatnonzero(live)[:_ROWS_A_RUN]
    return firsts(snapshot[schema.NEIGHBOURS.values].take(rows), length)


def is_imported(snapshot: Snapshot) -> bool:
    return snapshot.measures[0].metric == LIST_METRIC


def lacks_distances(snapshot: Snapshot) -> bool:
    """Whether the store was made from neighbour lists that came without distances."""
    if not is_imported(snapshot):
        return False
    recorded = snapshot.record["lists"][snapshot.measures[0].name]["distances"]
    if recorded is not None:
        return not recorded
    # An older store shows it by its distances, which were then made from the ranks.
    nearest = np.median(sampled_firsts(snapshot, 2), axis=0) * snapshot.measures[0].scale
    return np.allclose(nearest, rank_distances(np.arange(len(nearest)) + 1), rtol=1e-3)


def usual_distance(snapshot: Snapshot) -> float:
    """The median over the items of the distance to the 10th neighbour, where that is not 0."""
    radii = sampled_firsts(snapshot, length_for(snapshot, _USUAL_RANK))[:, -1]
    return float(np.median(radii[radii > 0])) if radii.any() else 1.0


def require_distances(snapshot: Snapshot) -> None:
    if lacks_distances(snapshot):
        raise LcmdError(
            f"{snapshot.folder.url}: its neighbour lists came without distances, which "
            "duplicates and outliers are told by"
        )
