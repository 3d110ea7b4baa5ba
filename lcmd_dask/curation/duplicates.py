"""Near-duplicates: by the starts of the neighbour lists, and for images by their pixels."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lcmd_dask.compute.runner import Runner
from lcmd_dask.curation.distances import firsts, length_for, require_distances, sampled_firsts
from lcmd_dask.kernels.curation import chance_ratio, near_places
from lcmd_dask.store import Snapshot, schema

if TYPE_CHECKING:
    from lcmd_dask.curation.files import Files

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
class Yardstick:
    """A pair's *ratio* is its distance over that to neighbour number `length`, or over `least`.

    One item in 10,000 has a ratio below `chance` without being a copy.
    """

    length: int
    least: float
    chance: float

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Yardstick":
        require_distances(snapshot)
        sample = sampled_firsts(snapshot, length := length_for(snapshot, _REFERENCE_RANK))
        references = sample[sample[:, -1] > 0, -1]
        least = _LEAST_REFERENCE * float(np.median(references)) if len(references) else 1.0
        return cls(length, least, chance_ratio(sample))

    def ratios(self, distances: np.ndarray) -> np.ndarray:
        spare = distances[:, : self.length] == schema.NO_NEIGHBOUR
        distances = firsts(distances, self.length)
        return np.where(spare, np.inf, distances / np.maximum(distances[:, -1:], self.least))


def _near_pairs(
    snapshot: Snapshot, yardstick: Yardstick, threshold: float, rows: range
) -> tuple[np.ndarray, ...]:
    listed, distances = snapshot.lists(schema.NEIGHBOURS).read(rows)
    places = near_places(ratios := yardstick.ratios(distances), threshold)
    return rows.start + places[0], listed[places], ratios[places]


@dataclass(frozen=True)
class Duplicates:
    """Rows group by group: the largest group first, and in each the row to keep.

    A `ratio` is that of the row's nearest copy. `sizes` are a file's width, height and bytes, or
    0, and `reasons` say why it is kept or not. So many files were `unreadable`.
    """

    rows: np.ndarray
    groups: np.ndarray
    ratios: np.ndarray
    sizes: np.ndarray
    reasons: np.ndarray
    unreadable: int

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
    snapshot: Snapshot, pairs: np.ndarray, ratios: np.ndarray, files: "Files | None"
) -> Duplicates:
    rows, ends = np.unique(pairs, return_inverse=True)
    links = coo_array((np.ones(len(ends)), tuple(ends.T)), shape=(len(rows),) * 2)
    groups = connected_components(links, directed=False)[1]
    nearest = np.full(len(rows), np.inf, np.float32)
    np.minimum.at(nearest, ends, ratios[:, None])
    facts = np.zeros((4, len(rows)), np.int64)
    if files is not None:
        known = (places := files.places(rows)) >= 0
        facts[:, known] = [
            files.facts[n][places[known]] for n in ("width", "height", "bytes", "links")
        ]
    width, height, size, symlinks = facts
    merits = np.stack([-width * height, symlinks, -size, snapshot[schema.INPUT_ROWS].take(rows)])
    order = np.lexsort([*merits[::-1], groups, -np.bincount(groups)[groups]])
    numbers = np.cumsum(np.diff(groups[order], prepend=-1) != 0) - 1
    reasons, lost = _reasons(merits.T[order], numbers), files.unreadable if files else 0
    return Duplicates(rows[order], numbers, nearest[order], facts[:3].T[order], reasons, lost)


def _distinct(pairs: np.ndarray, ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of two once, with its lowest ratio."""
    order = np.argsort(ratios, kind="stable")
    pairs, firsts = np.unique(np.sort(pairs[order], axis=1), axis=0, return_index=True)
    apart = pairs[:, 0] != pairs[:, 1]
    return pairs[apart], ratios[order][firsts][apart]


def _by_pixels(
    runner: Runner, files: "Files", pairs: np.ndarray, ratios: np.ndarray, search: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of rows that show one picture: of those given, and of more that a `search` finds.

    All links to a file are that file, and no copies of it.
    """
    from lcmd_dask.curation.files import confirmed
    from lcmd_dask.kernels.fingerprints import likely_pairs

    real, equal = np.unique(files.firsts("file")), files.firsts("content")
    known = ((places := files.places(pairs)) >= 0).all(axis=1)
    pairs, ratios = equal[places[known]], ratios[known]
    if search:
        prints = files.facts["print"][distinct := np.unique(equal)]
        more = distinct[likely_pairs(prints, prints)]
        pairs, ratios = np.vstack([pairs, more]), np.r_[ratios, np.ones(len(more))]
    pairs, ratios = _distinct(pairs, ratios)
    same = confirmed(runner, files, files, pairs)
    twins = np.column_stack([real, equal[real]])
    pairs, ratios = np.vstack([pairs[same], twins]), np.r_[ratios[same], np.zeros(len(real))]
    return _distinct(files.rows[pairs], ratios)


def find_duplicates(
    runner: Runner, snapshot: Snapshot, runs: list[range], threshold: float | None = None
) -> Duplicates:
    """The copies of the items in `runs`. A `threshold` is the largest ratio that copies have."""
    yardstick, of_images = Yardstick.of(snapshot), schema.PATHS in snapshot
    limit = yardstick.chance if threshold is None else threshold
    search = of_images and threshold is None
    near = partial(_near_pairs, snapshot, yardstick, _WORTH_A_LOOK if search else limit)
    first, second, ratios = map(np.concatenate, zip(*runner.map("pairs", near, runs), strict=True))
    live = snapshot.is_live(first) & snapshot.is_live(second)
    pairs, ratios = _distinct(np.column_stack([first, second])[live], ratios[live])
    if not of_images:
        log.info(f"near-duplicates have a ratio of at most {limit:.2g}")
        return _grouped(snapshot, pairs, ratios, None)
    # Imported here, so that a collection of vectors never loads OpenCV.
    from lcmd_dask.curation.files import Files

    rows = np.union1d(pairs, np.concatenate(runs)) if search else np.unique(pairs)
    files = Files.of(runner, snapshot, rows[snapshot.is_live(rows)])
    pathless = (snapshot[schema.PATHS].take(pairs.ravel()) == "").reshape(-1, 2).all(axis=1)
    by_distance = pathless & (ratios <= limit)
    seen, their_ratios = _by_pixels(runner, files, pairs, ratios, search)
    pairs, ratios = np.vstack([seen, pairs[by_distance]]), np.r_[their_ratios, ratios[by_distance]]
    return _grouped(snapshot, pairs, ratios, files)
