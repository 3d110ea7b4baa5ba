"""What neighbour lists say of items that are unusually near to another, or far from all.

Near-duplicates: by the starts of the neighbour lists, and for images by their pixels.

The items of one store that have a copy in another.
"""

import logging
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lcmd_dask.errors import LcmdError
from lcmd_dask.neighbours.list_distances import (
    leading_distances,
    require_distances,
    sample_leading_distances,
    usable_list_length,
)
from lcmd_dask.neighbours.search import FeatureSearch, QueryBatch
from lcmd_dask.ranges import find_sorted, split_batches
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.store import Snapshot, schema

if TYPE_CHECKING:
    from lcmd_dask.analysis.copies import FingerprintedFiles


_CHANCE = 1e-4
_LARGEST_RATIO = 0.3
_NEAREST_PAIRED = 3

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

_ROWS_A_TASK = 2048
_CACHE_BYTES = 128 << 20
# Each store has rounded a vector in units of its own.
_ROUNDING = 1e-4


def _chance_ratio_below(distances: np.ndarray, rank: int) -> float:
    """From how the distances grow between a fifth of `rank` and `rank`."""
    inner = max(rank // 5, 1)
    near, far, last = distances[distances[:, inner - 1] > 0][:, [inner - 1, rank - 1, -1]].T
    if inner == rank or not len(near):
        return _CHANCE
    per_dimension = np.median(np.log(far / near)) / np.log(rank / inner)
    return float((_CHANCE / rank) ** per_dimension * np.median(far / last))


def estimate_chance_ratio(distances: np.ndarray) -> float:
    """A ratio of a list's first distance to its last that one item in 10,000 has by chance.

    Where items lie at random in D dimensions, the number within a distance grows as its D-th
    power. So points in a plane come very near each other without being copies, and embeddings do
    not. D is read from the lists, which makes the ratio fit squared distances too. The edge of a
    class or of a group of copies makes D seem small, so it is read at two depths.
    """
    length = distances.shape[1]
    ratios = [_chance_ratio_below(distances, rank) for rank in (length, max(length // 5, 1))]
    return min(max(ratios), _LARGEST_RATIO)


def select_near_pairs(ratios: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """The lists and places of enough pairs within the threshold to hold each group together."""
    within = (ratios <= threshold).sum(axis=1, keepdims=True)
    places = np.arange(ratios.shape[1])
    lists, chosen = np.nonzero(
        (places < np.minimum(within, _NEAREST_PAIRED)) | (places == within - 1)
    )
    return lists, chosen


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
    from lcmd_dask.analysis.copies import (
        confirm_pairs_by_pixels,
        is_representative,
        screen_candidate_pairs,
        search_candidate_pairs,
    )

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
    from lcmd_dask.analysis.copies import FingerprintedFiles

    (chosen := np.zeros(snapshot.n_rows, bool))[pairs] = True
    for run in runs if search else ():
        chosen[run.start : run.stop] = True
    files = FingerprintedFiles.scan(runner, snapshot, chosen & snapshot.live_mask())
    by_distance = np.isin(pairs, files.rows_without_image).all(axis=1) & (ratios <= limit)
    seen, their_ratios = _by_pixels(runner, files, pairs, ratios, search)
    pairs, ratios = np.vstack([seen, pairs[by_distance]]), np.r_[their_ratios, ratios[by_distance]]
    return _grouped(snapshot, pairs, ratios, files)


def _nearest(
    snapshot: Snapshot, other: Snapshot, length: int, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nearest row of the other store, the distance to it, and that to number `length`."""
    features = snapshot[schema.FEATURES].take(rows)
    converted = [
        theirs.to_features(
            snapshot.fused_metric.measure_features(ours, features) * np.float64(ours.unit)
            + ours.centre
        )
        for ours, theirs in zip(snapshot.measures, other.measures, strict=True)
    ]
    listed, distances = FeatureSearch(other, _CACHE_BYTES).nearest(
        QueryBatch(np.hstack(converted)), length
    )
    return listed[:, 0], distances[:, 0], distances[:, -1]


def _by_distance(
    runner: Runner, snapshot: Snapshot, other: Snapshot, threshold: float | None
) -> tuple[np.ndarray, np.ndarray]:
    ours, theirs = ([(m.metric, m.width) for m in own.measures] for own in (snapshot, other))
    of_images = any(m.of_images for own in (snapshot, other) for m in own.measures)
    if ours != theirs or of_images or not snapshot.has_features:
        raise LcmdError(
            f"{snapshot.folder.url}: cannot be compared with {other.folder.url}: both must be of "
            "images, or of vectors with the same widths and metrics"
        )
    yardstick, rows = DuplicateScale.estimate(other), np.flatnonzero(snapshot.live_mask())
    search = partial(_nearest, snapshot, other, yardstick.reference_rank)
    found = runner.map("search", search, split_batches(rows, _ROWS_A_TASK))
    copies, near, far = map(np.concatenate, zip(*found, strict=True))
    limit = (yardstick.chance_ratio if threshold is None else threshold) + _ROUNDING
    close = near <= limit * np.maximum(far, yardstick.min_reference_distance)
    return rows[close], copies[close]


def _by_pixels_leakage(
    runner: Runner, snapshot: Snapshot, other: Snapshot
) -> tuple[np.ndarray, np.ndarray]:
    # Imported here, so that a collection of vectors never loads OpenCV.
    from lcmd_dask.analysis.copies import (
        FingerprintedFiles,
        confirm_pairs_by_pixels,
        is_representative,
        search_candidate_pairs,
    )

    ours, theirs = (
        FingerprintedFiles.scan(runner, own, own.live_mask()) for own in (snapshot, other)
    )
    equal, firsts = (
        ours.positions_matching("content", theirs.sorted_values("content")),
        theirs.representatives("content"),
    )
    contents = ours.metadata.take(equal)["content"]
    shared = theirs.positions_matching("content", np.sort(contents))
    known, places = np.unique(theirs.metadata.take(shared)["content"], return_index=True)
    twins = firsts[shared[places[find_sorted(known, contents)]]]
    (rest := ours.single_frame_mask())[equal] = False
    among = np.flatnonzero(theirs.single_frame_mask() & is_representative(firsts))
    likely = search_candidate_pairs(runner, ours, np.flatnonzero(rest), theirs, among)
    pairs = np.vstack(
        [np.column_stack([equal, twins]), confirm_pairs_by_pixels(runner, ours, theirs, likely)]
    )
    pairs = pairs[np.unique(pairs[:, 0], return_index=True)[1]]
    return ours.rows[pairs[:, 0]], theirs.rows[pairs[:, 1]]


def find_leaks(
    runner: Runner, snapshot: Snapshot, other: Snapshot, threshold: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have a copy, in input order, and for each a row of the other store."""
    if schema.IMAGE_PATHS in snapshot and schema.IMAGE_PATHS in other:
        if threshold is not None:
            raise LcmdError("`threshold`: the images of two stores are compared by pixels alone")
        rows, copies = _by_pixels_leakage(runner, snapshot, other)
    else:
        rows, copies = _by_distance(runner, snapshot, other, threshold)
    order = np.argsort(snapshot[schema.INPUT_ROWS].take(rows))
    return rows[order], copies[order]
