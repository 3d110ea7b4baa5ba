"""Near-duplicates, from one pass over the starts of the neighbour lists."""

import logging
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lcmd_dask.compute.runner import Runner
from lcmd_dask.curation.distances import firsts, length_for, require_distances, sampled_firsts
from lcmd_dask.errors import LcmdError, TransientError
from lcmd_dask.inputs.decoding import decode
from lcmd_dask.inputs.images import read_image
from lcmd_dask.kernels.curation import chance_ratio, near_places
from lcmd_dask.spans import parts
from lcmd_dask.store import Snapshot, schema

log = logging.getLogger(__name__)

_REFERENCE_RANK = 50
# So that a list with nothing but near-copies in it is not its own yardstick.
_LEAST_REFERENCE = 0.25
# Images are looked at, so their distances only have to pick the pairs worth a look.
_WORTH_A_LOOK = 0.75
_LEAST_LIKENESS = 0.98
_PAIRS_A_TASK = 256


def _near_pairs(
    snapshot: Snapshot, length: int, least: float, threshold: float, rows: range
) -> tuple[np.ndarray, ...]:
    listed, distances = snapshot.lists(schema.NEIGHBOURS).read(rows)
    spare = distances[:, :length] == schema.NO_NEIGHBOUR
    distances = firsts(distances, length)
    ratios = np.where(spare, np.inf, distances / np.maximum(distances[:, -1:], least))
    places = near_places(ratios, threshold)
    return rows.start + places[0], listed[places], ratios[places]


def _likenesses(paths: np.ndarray) -> np.ndarray:
    """For each pair of paths; NaN where either cannot be read."""
    # Imported here, so that a collection of vectors never loads OpenCV.
    from lcmd_dask.kernels.likeness import SIDE, grey_square, likeness

    @lru_cache(maxsize=2 * _PAIRS_A_TASK)
    def square(path: str) -> np.ndarray | None:
        try:
            return grey_square(decode(read_image(path), side=2 * SIDE)) if path else None
        except TransientError:
            raise
        except LcmdError:
            return None

    pairs = ((square(first), square(second)) for first, second in paths)
    return np.array([np.nan if a is None or b is None else likeness(a, b) for a, b in pairs])


def _look_alike(
    runner: Runner, snapshot: Snapshot, pairs: np.ndarray, otherwise: np.ndarray
) -> np.ndarray:
    """Which pairs show one picture. Those that cannot be looked at are judged `otherwise`."""
    paths = snapshot[schema.PATHS].take(pairs.ravel()).reshape(pairs.shape)
    tasks = parts(paths, _PAIRS_A_TASK)
    found = np.concatenate([[], *runner.map("compare images", _likenesses, tasks)])
    if unseen := np.count_nonzero(np.isnan(found) & (paths != "").all(axis=1)):
        log.warning(f"{unseen:,} pairs are judged by distance alone: their images cannot be read")
    return np.where(np.isnan(found), otherwise, found >= _LEAST_LIKENESS)


@dataclass(frozen=True)
class Duplicates:
    """Rows group by group, the largest group first. A `ratio` is that of the row's nearest copy."""

    rows: np.ndarray
    groups: np.ndarray
    ratios: np.ndarray


def _grouped(snapshot: Snapshot, pairs: np.ndarray, ratios: np.ndarray) -> Duplicates:
    """Within a group the largest image file comes first, and otherwise the input's order holds."""
    rows, ends = np.unique(pairs, return_inverse=True)
    links = coo_array((np.ones(len(ends)), tuple(ends.T)), shape=(len(rows),) * 2)
    groups = connected_components(links, directed=False)[1]
    nearest = np.full(len(rows), np.inf, np.float32)
    np.minimum.at(nearest, ends, ratios[:, None])
    stamps = snapshot[schema.STAMPS].take(rows) if schema.STAMPS in snapshot else [""] * len(rows)
    file_sizes = np.array([int(stamp.partition(":")[0] or 0) for stamp in stamps], np.int64)
    order = np.lexsort(
        [snapshot[schema.INPUT_ROWS].take(rows), -file_sizes, groups, -np.bincount(groups)[groups]]
    )
    numbers = np.cumsum(np.diff(groups[order], prepend=-1) != 0) - 1
    return Duplicates(rows[order], numbers, nearest[order])


def find_duplicates(
    runner: Runner, snapshot: Snapshot, runs: list[range], threshold: float | None = None
) -> Duplicates:
    """The copies of the items in `runs`.

    A pair's ratio is its distance over that to the item's 50th neighbour. A `threshold` on it
    that is given decides alone; without one, images are compared pixel by pixel.
    """
    require_distances(snapshot)
    length = length_for(snapshot, _REFERENCE_RANK)
    sample = sampled_firsts(snapshot, length)
    references = sample[sample[:, -1] > 0, -1]
    least = _LEAST_REFERENCE * float(np.median(references)) if len(references) else 1.0
    looking = threshold is None and schema.PATHS in snapshot
    threshold = chance_ratio(sample) if threshold is None else threshold
    # The lists of a few images are too short to be a yardstick, and all can be looked at.
    wide = _WORTH_A_LOOK if length == _REFERENCE_RANK else 1.0
    near = partial(_near_pairs, snapshot, length, least, wide if looking else threshold)
    first, second, ratios = map(np.concatenate, zip(*runner.map("pairs", near, runs), strict=True))
    pairs, live = np.sort(np.column_stack([first, second]), axis=1), snapshot.live()
    kept = np.flatnonzero(live[pairs].all(axis=1))
    kept = kept[np.argsort(ratios[kept], kind="stable")]
    kept = kept[np.unique(pairs[kept] @ [snapshot.rows, 1], return_index=True)[1]]
    pairs, ratios = pairs[kept], ratios[kept]
    if looking:
        alike, unsure = np.ones(len(pairs), bool), ratios > 0
        alike[unsure] = _look_alike(runner, snapshot, pairs[unsure], ratios[unsure] <= threshold)
        pairs, ratios = pairs[alike], ratios[alike]
    else:
        log.info(f"near-duplicates have a ratio of at most {threshold:.2g}")
    return _grouped(snapshot, pairs, ratios)
