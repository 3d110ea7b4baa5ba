"""Near-duplicates: by the starts of the neighbour lists, and for images by their pixels."""

import logging
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lcmd_dask.compute.runner import Runner
from lcmd_dask.curation.distances import (
    leading_distances,
    require_distances,
    sample_leading_distances,
    usable_list_length,
)
from lcmd_dask.kernels.curation import estimate_chance_ratio, select_near_pairs
from lcmd_dask.spans import find_sorted
from lcmd_dask.store import Snapshot, schema

if TYPE_CHECKING:
    from lcmd_dask.curation.files import FingerprintedFiles

log = logging.getLogger(__name__)

_REFERENCE_RANK = 50
# So that a list with nothing but near-copies in it is not its own yardstick.
_LEAST_REFERENCE = 0.25
# Images are looked at, so their distances only have to pick the pairs worth a look.
_WORTH_A_LOOK = 0.75
_REASONS = (
    ("the most pixels", "fewer pixels"),
    ("a real file", "a link"),
    ("the largest file of the most pixels", "a smaller file"),
    ("the first of its equals", "a later equal"),
)


@dataclass(frozen=True)
class DuplicateScale:
    """A pair's *ratio* is its distance over that to neighbour number `length`, or over `least`.

    One item in 10,000 has a ratio below `chance` without being a copy.
    """

    reference_rank: int
    min_reference_distance: float
    chance_ratio: float

    @classmethod
    def estimate(cls, snapshot: Snapshot) -> "DuplicateScale":
        require_distances(snapshot)
        sample = sample_leading_distances(
            snapshot, length := usable_list_length(snapshot, _REFERENCE_RANK)
        )
        references = sample[sample[:, -1] > 0, -1]
        least = _LEAST_REFERENCE * float(np.median(references)) if len(references) else 1.0
        return cls(length, least, estimate_chance_ratio(sample))

    def distance_ratios(self, distances: np.ndarray) -> np.ndarray:
        spare = distances[:, : self.reference_rank] == schema.PADDING_DISTANCE
        distances = leading_distances(distances, self.reference_rank)
        return np.where(
            spare, np.inf, distances / np.maximum(distances[:, -1:], self.min_reference_distance)
        )


def _near_pairs(
    snapshot: Snapshot, yardstick: DuplicateScale, threshold: float, rows: range
) -> tuple[np.ndarray, ...]:
    listed, distances = snapshot.lists(schema.NEIGHBOURS).read(rows)
    places = select_near_pairs(ratios := yardstick.distance_ratios(distances), threshold)
    pairs = np.column_stack([rows.start + places[0], listed[places]]).astype(np.int32)
    live = snapshot.is_live(pairs.ravel()).reshape(-1, 2).all(axis=1)
    return _distinct(pairs[live], ratios[places][live])


@dataclass(frozen=True)
class DuplicateGroups:
    """Rows group by group: the largest group first, and in each the row to keep.

    A `ratio` is that of the row's nearest copy. `sizes` are a file's width, height and bytes, or
    0, and `reasons` say why it is kept or not. So many files were `unreadable`.
    """

    rows: np.ndarray
    groups: np.ndarray
    ratios: np.ndarray
    sizes: np.ndarray
    reasons: np.ndarray
    n_unreadable: int

    @property
    def keep(self) -> np.ndarray:
        return np.diff(self.groups, prepend=-1) != 0


def _reasons(merits: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """By the first merit in which a row differs from its group's best, or that from the next."""
    starts = np.searchsorted(groups, groups)
    kept = starts == np.arange(len(groups))
    deciding = (merits != merits[starts + kept]).argmax(axis=1)
    return np.array(_REASONS, object)[deciding, 1 - kept]


def _grouped(
    snapshot: Snapshot, pairs: np.ndarray, ratios: np.ndarray, files: "FingerprintedFiles | None"
) -> DuplicateGroups:
    rows, ends = np.unique(pairs, return_inverse=True)
    links = coo_array((np.ones(len(ends)), tuple(ends.T)), shape=(len(rows),) * 2)
    groups = connected_components(links, directed=False)[1]
    nearest = np.full(len(rows), np.inf, np.float32)
    np.minimum.at(nearest, ends, ratios[:, None])
    facts = np.zeros((4, len(rows)), np.int64)
    if files is not None:
        known = (places := find_sorted(files.rows, rows)) >= 0
        own = files.metadata.take(places[known])
        facts[:, known] = [own[name] for name in ("width", "height", "bytes", "links")]
    width, height, size, symlinks = facts
    merits = np.stack([-width * height, symlinks, -size, snapshot[schema.INPUT_ROWS].take(rows)])
    order = np.lexsort([*merits[::-1], groups, -np.bincount(groups)[groups]])
    numbers = np.cumsum(np.diff(groups[order], prepend=-1) != 0) - 1
    reasons, lost = _reasons(merits.T[order], numbers), files.n_unreadable if files else 0
    return DuplicateGroups(rows[order], numbers, nearest[order], facts[:3].T[order], reasons, lost)


def _keys(pairs: np.ndarray) -> np.ndarray:
    """A number for each pair, whichever way round it is."""
    return pairs.min(axis=1).astype(np.int64) << 32 | pairs.max(axis=1)


def _distinct(pairs: np.ndarray, ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of two once, with its lowest ratio, in the order of their `_keys`."""
    order = np.lexsort([ratios, keys := _keys(pairs)])
    keys.sort()
    order = order[(np.diff(keys, prepend=-1) != 0) & (pairs[:, 0] != pairs[:, 1])[order]]
    return np.sort(pairs[order], axis=1), ratios[order]


def _untried(tried: np.ndarray, likely: np.ndarray) -> np.ndarray:
    keys, firsts = np.unique(_keys(pairs := likely["pair"]), return_index=True)
    fresh = (find_sorted(tried, keys) < 0) & (pairs[firsts, 0] != pairs[firsts, 1])
    return likely[firsts[fresh]]


def _by_pixels(
    runner: Runner, files: "FingerprintedFiles", pairs: np.ndarray, ratios: np.ndarray, search: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of rows that show one picture: of those given, and of more that a `search` finds.

    All links to a file are that file, and no copies of it.
    """
    from lcmd_dask.curation.copies import (
        confirm_pairs_by_pixels,
        screen_candidate_pairs,
        search_candidate_pairs,
    )
    from lcmd_dask.curation.files import is_representative

    real, equal = is_representative(files.representatives("file")), files.representatives("content")
    twins = np.flatnonzero(real & ~is_representative(equal))
    comparable = files.single_frame_mask() & is_representative(equal)
    pairs = find_sorted(files.rows, pairs).astype(np.int32)
    known = pairs.min(axis=1) >= 0
    known[known] = comparable[equal[pairs[known]]].all(axis=1)
    pairs, ratios = _distinct(equal[pairs[known]], ratios[known])
    listed, among = _keys(pairs), np.flatnonzero(comparable & search).astype(np.int32)
    more = map(
        partial(_untried, listed), search_candidate_pairs(runner, files, among, files, among)
    )
    same = confirm_pairs_by_pixels(
        runner, files, files, chain(screen_candidate_pairs(runner, files, pairs), more)
    )
    ratios = np.append(ratios, 1)[find_sorted(listed, _keys(same))]
    pairs = np.vstack([same, np.column_stack([twins, equal[twins]])])
    return _distinct(files.rows[pairs], np.r_[ratios, np.zeros(len(twins))])


def find_duplicates(
    runner: Runner, snapshot: Snapshot, runs: list[range], threshold: float | None = None
) -> DuplicateGroups:
    """The copies of the items in `runs`. A `threshold` is the largest ratio that copies have."""
    yardstick, of_images = DuplicateScale.estimate(snapshot), schema.IMAGE_PATHS in snapshot
    limit = yardstick.chance_ratio if threshold is None else threshold
    search = of_images and threshold is None
    near = partial(_near_pairs, snapshot, yardstick, _WORTH_A_LOOK if search else limit)
    pairs, ratios = map(np.concatenate, zip(*runner.map("pairs", near, runs), strict=True))
    if not of_images:
        log.info(f"near-duplicates have a ratio of at most {limit:.2g}")
        return _grouped(snapshot, pairs, ratios, None)
    # Imported here, so that a collection of vectors never loads OpenCV.
    from lcmd_dask.curation.files import FingerprintedFiles

    (chosen := np.zeros(snapshot.n_rows, bool))[pairs] = True
    for run in runs if search else ():
        chosen[run.start : run.stop] = True
    files = FingerprintedFiles.scan(runner, snapshot, chosen & snapshot.live_mask())
    by_distance = np.isin(pairs, files.rows_without_image).all(axis=1) & (ratios <= limit)
    seen, their_ratios = _by_pixels(runner, files, pairs, ratios, search)
    pairs, ratios = np.vstack([seen, pairs[by_distance]]), np.r_[their_ratios, ratios[by_distance]]
    return _grouped(snapshot, pairs, ratios, files)
