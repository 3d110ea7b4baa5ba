"""Which image files show one picture: fingerprints pick the likely pairs, and pixels confirm them.

Pairs are of places in two `FingerprintedFiles`. Many fingerprints are searched in cells, a task for each.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise, product

import numpy as np

from lcmd_dask.compute.runner import Runner
from lcmd_dask.curation.files import FINGERPRINT_DTYPE, FingerprintedFiles
from lcmd_dask.images.catalogue import read_image_bytes
from lcmd_dask.images.decoder import decode_image
from lcmd_dask.kernels import fingerprints
from lcmd_dask.kernels.likeness import MAX_COMPARISON_SIDE, is_same_picture
from lcmd_dask.measures.describer import UnusableImageError
from lcmd_dask.spans import split_batches, split_range
from lcmd_dask.spools import RecordSpool
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.tuning import TUNING

# In how many cells each image can be found. It is looked up in one.
_CELLS_AN_IMAGE = 3
_SAMPLE_A_CELL = 32
_IMAGES_HELD = 16
_MEMBER = np.dtype([("place", np.int32), ("print", FINGERPRINT_DTYPE)])
_LIKELY = np.dtype([("pair", np.int32, 2), ("scores", np.float32, fingerprints.N_ORIENTATIONS)])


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
