"""What the image files of some rows are now.

Which image files show one picture: fingerprints pick the likely pairs, and pixels confirm them.

Pairs are of places in two `FingerprintedFiles`. Many fingerprints are searched in cells, a task for each.
"""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise, product
from pathlib import Path

import numpy as np

from lcmd_dask.errors import UnusableImageError
from lcmd_dask.images import fingerprints
from lcmd_dask.images.catalogue import read_image_bytes
from lcmd_dask.images.decoder import decode_image
from lcmd_dask.images.fingerprints import MAX_COMPARISON_SIDE, is_same_picture
from lcmd_dask.ranges import find_sorted, split_batches, split_range, split_slices
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.spill import RecordSpool
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.tuning import TUNING

log = logging.getLogger(__name__)

_GLANCE = 64
FINGERPRINT_DTYPE = np.dtype(
    (np.uint8, (fingerprints.FINGERPRINT_SIDE, fingerprints.FINGERPRINT_SIDE, 3))
)
# `content` and `file` are digests: of its bytes, and of what is the same for all links to it.
_FACTS = np.dtype(
    [
        *((name, np.int32) for name in ("width", "height", "bytes", "frames", "links")),
        *((name, "S16") for name in ("content", "file")),
    ]
)

# In how many cells each image can be found. It is looked up in one.
_CELLS_AN_IMAGE = 3
_SAMPLE_A_CELL = 32
_IMAGES_HELD = 16
_MEMBER = np.dtype([("place", np.int32), ("print", FINGERPRINT_DTYPE)])
_LIKELY = np.dtype([("pair", np.int32, 2), ("scores", np.float32, fingerprints.N_ORIENTATIONS)])


def _identity(path: str) -> tuple[str, int]:
    """A name for the file itself, and how many symbolic links the path goes through."""
    with suppress(OSError):
        status, steps = os.stat(path), (Path(path), *Path(path).parents)  # noqa: PTH116
        # Some shares give every file the same number.
        own = f"{status.st_dev}:{status.st_ino}" if status.st_nlink > 1 else os.path.realpath(path)
        return own, sum(step.is_symlink() for step in steps)
    return path, 0


def _glance(snapshot: Snapshot, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A file that cannot be read has a width of 0, and an item without one of −1."""
    facts, paths = np.zeros(len(rows), _FACTS), snapshot[schema.IMAGE_PATHS].take(rows)
    prints = np.zeros(len(rows), FINGERPRINT_DTYPE)
    facts["width"][paths == ""] = -1
    for number in np.argsort(paths)[np.count_nonzero(paths == "") :]:
        with suppress(UnusableImageError):
            image = decode_image(data := read_image_bytes(paths[number]), _GLANCE)
            name, links = _identity(paths[number])
            digests = (hashlib.sha256(each).digest()[:16] for each in (data, os.fsencode(name)))
            sizes = image.width, image.height, len(data), image.frames, links
            facts[number] = (*sizes, *digests)
            prints[number] = fingerprints.compute_fingerprint(image.pixels)
    return facts, prints


@dataclass(frozen=True)
class FingerprintedFiles:
    """The `facts` and `prints` of each of the `rows`, which ascend, and whose files can be read.

    A *place* is one among those. The `pathless` rows are items without an image.
    """

    snapshot: Snapshot
    rows: np.ndarray
    metadata: RecordSpool
    fingerprints: RecordSpool
    rows_without_image: np.ndarray
    n_unreadable: int

    @classmethod
    def scan(cls, runner: Runner, snapshot: Snapshot, chosen: np.ndarray) -> "FingerprintedFiles":
        """`chosen` marks the rows."""
        rows, facts, prints = (
            np.flatnonzero(chosen).astype(np.int32),
            RecordSpool(_FACTS),
            RecordSpool(FINGERPRINT_DTYPE),
        )
        states, runs = (
            np.empty(len(rows), np.int8),
            split_slices(len(rows), TUNING.image_files_per_task),
        )
        tasks = (rows[run] for run in runs)
        found = runner.imap("glance", partial(_glance, snapshot), tasks, len(runs))
        for run, (own, tiny) in zip(runs, found, strict=True):
            states[run] = np.sign(own["width"])
            facts.append(own[states[run] > 0])
            prints.append(tiny[states[run] > 0])
        if lost := len(unreadable := rows[states == 0]):
            log.warning(
                f"{lost:,} images can no longer be read, and are not compared, such as "
                f"{snapshot[schema.IMAGE_PATHS].take(unreadable[:1])[0]}"
            )
        return cls(snapshot, rows[states > 0], facts, prints, rows[states < 0], lost)

    def positions_matching(self, fact: str, ascending: np.ndarray) -> np.ndarray:
        """The places at which a fact has one of the values."""
        marks = (find_sorted(ascending, own[fact]) >= 0 for own in self.metadata.batches())
        return np.flatnonzero(np.concatenate([np.empty(0, bool), *marks]))

    def sorted_values(self, fact: str) -> np.ndarray:
        """In ascending order."""
        (values := self.metadata.column(fact)).sort()
        return values

    def representatives(self, fact: str) -> np.ndarray:
        """For each, the place of the one that stands for all that are equal in a fact."""
        values = self.sorted_values(fact)
        values = values[1:][values[1:] == values[:-1]]
        facts = self.metadata.take(shared := self.positions_matching(fact, values))
        input_rows = self.snapshot[schema.INPUT_ROWS].take(self.rows[shared])
        order = np.lexsort([input_rows, facts["links"]])
        _, leaders, kinds = np.unique(facts[fact][order], True, True)
        firsts = np.arange(len(self.rows), dtype=np.int32)
        firsts[shared[order]] = shared[order][leaders[kinds]]
        return firsts

    def single_frame_mask(self) -> np.ndarray:
        """Marks those of one frame. Animations and long scans are copies only by their bytes."""
        return self.metadata.column("frames") == 1


def is_representative(firsts: np.ndarray) -> np.ndarray:
    return firsts == np.arange(len(firsts), dtype=np.int32)


def _likely(pairs: np.ndarray, scores: np.ndarray) -> np.ndarray:
    found = np.empty(len(pairs), _LIKELY)
    found["pair"], found["scores"] = pairs, scores
    return found[scores.max(axis=1, initial=0) >= fingerprints.MIN_FINGERPRINT_CORRELATION]


def _screen(task: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    pairs, prints = task
    return _likely(pairs, fingerprints.correlate_fingerprints(prints[:, 0], prints[:, 1:])[:, 0])


def screen_candidate_pairs(
    runner: Runner, files: FingerprintedFiles, pairs: np.ndarray
) -> Iterator[np.ndarray]:
    """The likely ones among the pairs, in batches."""
    batches = split_batches(pairs, TUNING.fingerprints_per_task // 2)
    tasks = (
        (own, files.fingerprints.take(own.ravel()).reshape(-1, 2, *FINGERPRINT_DTYPE.shape))
        for own in batches
    )
    return runner.imap(
        "screen",
        _screen,
        tasks,
        len(batches),
        TUNING.fingerprints_per_task * FINGERPRINT_DTYPE.itemsize,
    )


def _in_cells(
    runner: Runner,
    files: FingerprintedFiles,
    places: np.ndarray,
    centres: np.ndarray,
    cells_each: int,
) -> tuple[RecordSpool, list[range]]:
    """The images, cell by cell, and where each cell lies: a counting sort between files."""
    batches, chosen = (
        split_batches(places, TUNING.fingerprints_per_task),
        RecordSpool((np.int32, (cells_each,))),
    )
    assign = partial(fingerprints.assign_fingerprint_cells, centres, cells_each)
    prints, size = (
        map(files.fingerprints.take, batches),
        TUNING.fingerprints_per_task * FINGERPRINT_DTYPE.itemsize,
    )
    counts = np.zeros(len(centres), np.int64)
    for cells in runner.imap("assign", assign, prints, len(batches), size + centres.nbytes):
        chosen.append(cells)
        counts += np.bincount(cells.ravel(), minlength=len(centres))
    members, free = RecordSpool(_MEMBER), counts.cumsum() - counts
    # In larger batches, as each writes to every cell.
    size = 8 * TUNING.fingerprints_per_task
    for own, cells in zip(split_batches(places, size), chosen.batches(size), strict=True):
        batch = np.empty(len(own), _MEMBER)
        batch["place"], batch["print"] = own, files.fingerprints.take(own)
        for column in cells.T:
            ascending = column[order := np.argsort(column, kind="stable")]
            ranks = np.arange(len(own)) - np.searchsorted(ascending, ascending)
            members.put(free[ascending] + ranks, batch[order])
            free += np.bincount(column, minlength=len(centres))
    return members, [range(*ends) for ends in pairwise([0, *free.tolist()])]


def _search(task: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    asking, among = task
    pairs, scores = fingerprints.find_similar_fingerprints(asking["print"], among["print"])
    places = asking["place"][pairs[:, 0]], among["place"][pairs[:, 1]]
    return _likely(np.column_stack(places), scores)


def search_candidate_pairs(
    runner: Runner,
    first: FingerprintedFiles,
    asking: np.ndarray,
    second: FingerprintedFiles,
    among: np.ndarray,
) -> Iterator[np.ndarray]:
    """Likely pairs, in batches: for each place that is `asking`, a few of those `among`."""
    if not (len(asking) and len(among)):
        return
    count = -(-len(among) // TUNING.fingerprints_per_cell)
    sample = among[:: -(-len(among) // (count * _SAMPLE_A_CELL))]
    fit = partial(fingerprints.fit_fingerprint_centroids, count)
    (centres,) = runner.map("sample", fit, [second.fingerprints.take(sample)])
    ours, our_cells = _in_cells(runner, first, asking, centres, 1)
    theirs, cells = _in_cells(runner, second, among, centres, min(_CELLS_AN_IMAGE, len(centres)))
    shares = [
        share
        for cell in zip(our_cells, cells, strict=True)
        for share in product(
            *(split_range(rows, TUNING.max_fingerprints_per_search) for rows in cell)
        )
    ]
    tasks = ((ours.read(own), theirs.read(others)) for own, others in shares)
    size = (1 + _CELLS_AN_IMAGE) * TUNING.fingerprints_per_cell * _MEMBER.itemsize
    yield from runner.imap("search", _search, tasks, len(shares), size)


def _confirm(first: Snapshot, second: Snapshot, task: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Those of the likely pairs whose files, at their `rows`, show one picture."""

    @lru_cache(maxsize=_IMAGES_HELD)
    def image(path: str) -> np.ndarray:
        return fingerprints.composite_on_grey(
            decode_image(read_image_bytes(path), MAX_COMPARISON_SIDE).pixels
        )

    def same(ours: str, theirs: str, scores: np.ndarray) -> bool:
        with suppress(UnusableImageError):
            poses = (
                fingerprints.reorient_images(image(theirs), n)
                for n in fingerprints.candidate_orientations(scores)
            )
            return any(is_same_picture(image(ours), np.ascontiguousarray(own)) for own in poses)
        return False

    likely, rows = task
    paths = first[schema.IMAGE_PATHS].take(rows[0]), second[schema.IMAGE_PATHS].take(rows[1])
    return likely["pair"][list(map(same, *paths, likely["scores"]))]


def confirm_pairs_by_pixels(
    runner: Runner,
    first: FingerprintedFiles,
    second: FingerprintedFiles,
    batches: Iterable[np.ndarray],
) -> np.ndarray:
    """The pairs that show one picture, of some batches of likely ones."""
    likely = RecordSpool(_LIKELY)
    for batch in batches:
        likely.append(batch)
    tasks = (
        (own, np.stack([first.rows[own["pair"][:, 0]], second.rows[own["pair"][:, 1]]]))
        for own in likely.batches(TUNING.image_files_per_task)
    )
    compare, count = partial(_confirm, first.snapshot, second.snapshot), len(likely)
    found = runner.imap("compare", compare, tasks, -(-count // TUNING.image_files_per_task))
    return np.vstack([np.empty((0, 2), np.int32), *filter(len, found)])
