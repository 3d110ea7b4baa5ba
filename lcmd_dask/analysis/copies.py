"""Find the image files that show the same picture.

This is the part of `analysis.duplicates` that needs image libraries. It has three steps:

1. `FingerprintedFiles.scan` reads every file once, for its digests and its *fingerprint*, an 8 × 8
   thumbnail. Files with equal digests are copies without further checks.
2. The *candidates* are the pairs whose fingerprints correlate in one of the eight orientations
   (rotations and reflections). `screen_candidate_pairs` picks them from given pairs.
   `search_candidate_pairs` finds them between *query* and *target* files, within k-means *cells*.
3. `confirm_pairs_by_pixels` decodes both files of each candidate and compares their pixels.

Files are referred to by their *position* in a `FingerprintedFiles`, not by their row in the store.
Fingerprints and candidates are kept in temporary files, since they may not fit in memory.
"""

import hashlib
import logging
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise, product
from pathlib import Path

import numpy as np

from lcmd_dask.errors import UnusableImageError
from lcmd_dask.images.catalogue import read_image_bytes
from lcmd_dask.images.decoder import decode_image
from lcmd_dask.images.fingerprints import (
    FINGERPRINT_SIDE,
    MAX_COMPARISON_SIDE,
    MIN_FINGERPRINT_CORRELATION,
    N_ORIENTATIONS,
    assign_fingerprint_cells,
    candidate_orientations,
    composite_on_grey,
    compute_fingerprint,
    correlate_fingerprints,
    find_similar_fingerprints,
    fit_fingerprint_centroids,
    is_same_picture,
    reorient_images,
)
from lcmd_dask.ranges import find_sorted, split_batches, split_range, split_slices
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.spill import RecordSpool
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.tuning import TUNING

log = logging.getLogger(__name__)

# An RGB thumbnail.
FINGERPRINT_DTYPE = np.dtype((np.uint8, (FINGERPRINT_SIDE, FINGERPRINT_SIDE, 3)))
# What a scan records of a file.
_METADATA_DTYPE = np.dtype(
    [
        ("width", np.int32),  # 0 if the file is unreadable, and −1 if the item has no image.
        ("height", np.int32),
        ("bytes", np.int32),
        ("frames", np.int32),
        ("links", np.int32),  # The number of symbolic links in its path.
        ("content", "S16"),  # A digest of its bytes.
        ("file", "S16"),  # A digest of its identity, which all links to the file share.
    ]
)
# An image in a cell of the search.
_CELL_MEMBER_DTYPE = np.dtype([("position", np.int32), ("fingerprint", FINGERPRINT_DTYPE)])
# The positions of two files, and the correlation of their fingerprints in each orientation.
_CANDIDATE_DTYPE = np.dtype([("pair", np.int32, 2), ("scores", np.float32, N_ORIENTATIONS)])

# The side, in pixels, at which an image is decoded for its fingerprint.
_SCAN_SIDE = 64
# A query searches only its nearest cell. A target is in several, to catch copies across a border.
_CELLS_PER_TARGET = 3
# Fingerprints that are sampled for each cell, to fit the cells' centroids.
_SAMPLES_PER_CELL = 32
# Decoded images that a task caches, since one image is often in several candidates.
_MAX_CACHED_IMAGES = 16


def _file_identity(path: str) -> tuple[str, int]:
    """Return a name that all links to a file share, and the number of symlinks in this path."""
    try:
        status = os.stat(path)  # noqa: PTH116
        # Some network drives give every file the same inode, so use the inode only for hard links.
        is_hard_link = status.st_nlink > 1
        identity = f"{status.st_dev}:{status.st_ino}" if is_hard_link else os.path.realpath(path)
        return identity, sum(part.is_symlink() for part in (Path(path), *Path(path).parents))
    except OSError:
        return path, 0


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _scan_files(snapshot: Snapshot, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Read the image files of some rows, and return their metadata and fingerprints."""
    paths = snapshot[schema.IMAGE_PATHS].take(rows)
    metadata = np.zeros(len(rows), _METADATA_DTYPE)
    fingerprints = np.zeros(len(rows), FINGERPRINT_DTYPE)
    has_no_image = paths == ""
    metadata["width"][has_no_image] = -1
    # Archives are quickest to read in the order of their paths. Empty paths sort first.
    for i in np.argsort(paths)[np.count_nonzero(has_no_image) :]:
        try:
            data = read_image_bytes(paths[i])
            image = decode_image(data, _SCAN_SIDE)
        except UnusableImageError:
            continue
        identity, n_links = _file_identity(paths[i])
        digests = _digest(data), _digest(os.fsencode(identity))
        metadata[i] = (image.width, image.height, len(data), image.frames, n_links, *digests)
        fingerprints[i] = compute_fingerprint(image.pixels)
    return metadata, fingerprints


@dataclass(frozen=True)
class FingerprintedFiles:
    """The readable image files of some rows of a store, as they are on disk now.

    The file at position i belongs to `rows[i]`, and has record i of `metadata` and of
    `fingerprints`. The rows ascend. A `field` argument names a field of `_METADATA_DTYPE`.
    """

    snapshot: Snapshot
    rows: np.ndarray
    metadata: RecordSpool
    fingerprints: RecordSpool
    rows_without_image: np.ndarray
    n_unreadable: int

    @classmethod
    def scan(cls, runner: Runner, snapshot: Snapshot, mask: np.ndarray) -> "FingerprintedFiles":
        """Read the files of the rows in a boolean mask, and warn of any that are unreadable."""
        rows = np.flatnonzero(mask).astype(np.int32)
        metadata, fingerprints = RecordSpool(_METADATA_DTYPE), RecordSpool(FINGERPRINT_DTYPE)
        # 1 for a readable file, 0 for an unreadable one, and −1 for an item without an image.
        states = np.empty(len(rows), np.int8)
        batches = split_slices(len(rows), TUNING.image_files_per_task)
        tasks = (rows[batch] for batch in batches)
        results = runner.imap("glance", partial(_scan_files, snapshot), tasks, len(batches))
        for batch, (batch_metadata, batch_fingerprints) in zip(batches, results, strict=True):
            states[batch] = np.sign(batch_metadata["width"])
            is_readable = states[batch] > 0
            metadata.append(batch_metadata[is_readable])
            fingerprints.append(batch_fingerprints[is_readable])
        unreadable = rows[states == 0]
        if len(unreadable):
            log.warning(
                f"{len(unreadable):,} images can no longer be read, and are not compared, such as "
                f"{snapshot[schema.IMAGE_PATHS].take(unreadable[:1])[0]}"
            )
        return cls(
            snapshot, rows[states > 0], metadata, fingerprints, rows[states < 0], len(unreadable)
        )

    def positions_matching(self, field: str, sorted_values: np.ndarray) -> np.ndarray:
        """Return the positions of the files whose field has one of the values."""
        masks = (find_sorted(sorted_values, batch[field]) >= 0 for batch in self.metadata.batches())
        return np.flatnonzero(np.concatenate([np.empty(0, bool), *masks]))

    def sorted_values(self, field: str) -> np.ndarray:
        """Return one field of all files, in ascending order."""
        values = self.metadata.column(field)
        values.sort()
        return values

    def representatives(self, field: str) -> np.ndarray:
        """Group the files by a field, and return the position of each file's group representative.

        It is the file with the fewest symlinks in its path. Input order breaks ties.
        """
        values = self.sorted_values(field)
        values = values[1:][values[1:] == values[:-1]]  # Only the repeated ones.
        repeats = self.positions_matching(field, values)
        metadata = self.metadata.take(repeats)
        input_rows = self.snapshot[schema.INPUT_ROWS].take(self.rows[repeats])
        order = np.lexsort([input_rows, metadata["links"]])
        _, first, group = np.unique(metadata[field][order], return_index=True, return_inverse=True)
        representatives = np.arange(len(self.rows), dtype=np.int32)
        representatives[repeats[order]] = repeats[order][first[group]]
        return representatives

    def single_frame_mask(self) -> np.ndarray:
        """Mark the still images. Animations and multi-page scans are compared only by digest."""
        return self.metadata.column("frames") == 1


def is_representative(representatives: np.ndarray) -> np.ndarray:
    """Mark the files that are their own representatives."""
    return representatives == np.arange(len(representatives), dtype=np.int32)


def _select_candidates(pairs: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return a candidate record for each pair that correlates well in some orientation."""
    candidates = np.empty(len(pairs), _CANDIDATE_DTYPE)
    candidates["pair"] = pairs
    candidates["scores"] = scores
    return candidates[scores.max(axis=1, initial=0) >= MIN_FINGERPRINT_CORRELATION]


def _screen_batch(task: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Return the candidates among some pairs, given the two fingerprints of each pair."""
    pairs, fingerprints = task
    scores = correlate_fingerprints(fingerprints[:, 0], fingerprints[:, 1:])[:, 0]
    return _select_candidates(pairs, scores)


def screen_candidate_pairs(
    runner: Runner, files: FingerprintedFiles, pairs: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield batches of the candidates among given pairs of positions, of shape (n, 2)."""
    batches = split_batches(pairs, TUNING.fingerprints_per_task // 2)
    tasks = (
        (batch, files.fingerprints.take(batch.ravel()).reshape(-1, 2, *FINGERPRINT_DTYPE.shape))
        for batch in batches
    )
    task_bytes = TUNING.fingerprints_per_task * FINGERPRINT_DTYPE.itemsize
    return runner.imap("screen", _screen_batch, tasks, len(batches), task_bytes)


def _sort_into_cells(
    runner: Runner,
    files: FingerprintedFiles,
    positions: np.ndarray,
    centroids: np.ndarray,
    cells_per_image: int,
) -> tuple[RecordSpool, list[range]]:
    """Put each image in its nearest cells, by a counting sort from one temporary file to another.

    Return the members of all cells, one cell after another, and the range that each cell occupies.
    """
    batches = split_batches(positions, TUNING.fingerprints_per_task)
    assign = partial(assign_fingerprint_cells, centroids, cells_per_image)
    tasks = map(files.fingerprints.take, batches)
    task_bytes = TUNING.fingerprints_per_task * FINGERPRINT_DTYPE.itemsize + centroids.nbytes
    assignments = RecordSpool((np.int32, (cells_per_image,)))
    counts = np.zeros(len(centroids), np.int64)
    for cells in runner.imap("assign", assign, tasks, len(batches), task_bytes):
        assignments.append(cells)
        counts += np.bincount(cells.ravel(), minlength=len(centroids))

    members = RecordSpool(_CELL_MEMBER_DTYPE)
    next_free = counts.cumsum() - counts
    # These batches are larger, because each of them writes to every cell.
    size = 8 * TUNING.fingerprints_per_task
    for batch, cells in zip(split_batches(positions, size), assignments.batches(size), strict=True):
        records = np.empty(len(batch), _CELL_MEMBER_DTYPE)
        records["position"] = batch
        records["fingerprint"] = files.fingerprints.take(batch)
        for column in cells.T:
            order = np.argsort(column, kind="stable")
            sorted_cells = column[order]
            offsets = np.arange(len(batch)) - np.searchsorted(sorted_cells, sorted_cells)
            members.put(next_free[sorted_cells] + offsets, records[order])
            next_free += np.bincount(column, minlength=len(centroids))
    return members, [range(start, stop) for start, stop in pairwise([0, *next_free.tolist()])]


def _search_cell(task: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Return the candidates between the queries and the targets of one cell."""
    queries, targets = task
    pairs, scores = find_similar_fingerprints(queries["fingerprint"], targets["fingerprint"])
    positions = queries["position"][pairs[:, 0]], targets["position"][pairs[:, 1]]
    return _select_candidates(np.column_stack(positions), scores)


def search_candidate_pairs(
    runner: Runner,
    query_files: FingerprintedFiles,
    queries: np.ndarray,
    target_files: FingerprintedFiles,
    targets: np.ndarray,
) -> Iterator[np.ndarray]:
    """Yield batches of candidates that pair each query with the few targets most like it.

    `queries` and `targets` are positions in their respective files. The fingerprints are divided
    into k-means cells, and each task searches one cell or a part of one. With up to three cells,
    every target is in all of them, so every query meets every target.
    """
    if not (len(queries) and len(targets)):
        return
    n_cells = math.ceil(len(targets) / TUNING.fingerprints_per_cell)
    sample = targets[:: math.ceil(len(targets) / (n_cells * _SAMPLES_PER_CELL))]
    fit = partial(fit_fingerprint_centroids, n_cells)
    (centroids,) = runner.map("sample", fit, [target_files.fingerprints.take(sample)])
    query_members, query_cells = _sort_into_cells(
        runner, query_files, queries, centroids, cells_per_image=1
    )
    target_members, target_cells = _sort_into_cells(
        runner, target_files, targets, centroids, min(_CELLS_PER_TARGET, len(centroids))
    )
    max_rows = TUNING.max_fingerprints_per_search
    parts: list[tuple[range, range]] = []
    for query_cell, target_cell in zip(query_cells, target_cells, strict=True):
        parts += product(split_range(query_cell, max_rows), split_range(target_cell, max_rows))
    tasks = (
        (query_members.read(query_part), target_members.read(target_part))
        for query_part, target_part in parts
    )
    members_per_task = (1 + _CELLS_PER_TARGET) * TUNING.fingerprints_per_cell
    task_bytes = members_per_task * _CELL_MEMBER_DTYPE.itemsize
    yield from runner.imap("search", _search_cell, tasks, len(parts), task_bytes)


def _confirm_batch(
    first: Snapshot, second: Snapshot, task: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """Return the pairs that show one picture. `task` is n candidates and their (2, n) rows."""

    @lru_cache(maxsize=_MAX_CACHED_IMAGES)
    def load(path: str) -> np.ndarray:
        return composite_on_grey(decode_image(read_image_bytes(path), MAX_COMPARISON_SIDE).pixels)

    def is_copy(path: str, other_path: str, scores: np.ndarray) -> bool:
        try:
            for orientation in candidate_orientations(scores):
                reoriented = reorient_images(load(other_path), orientation)
                if is_same_picture(load(path), np.ascontiguousarray(reoriented)):
                    return True
        except UnusableImageError:
            pass
        return False

    candidates, rows = task
    first_paths = first[schema.IMAGE_PATHS].take(rows[0])
    second_paths = second[schema.IMAGE_PATHS].take(rows[1])
    confirmed = list(map(is_copy, first_paths, second_paths, candidates["scores"]))
    return candidates["pair"][confirmed]


def confirm_pairs_by_pixels(
    runner: Runner,
    first: FingerprintedFiles,
    second: FingerprintedFiles,
    batches: Iterable[np.ndarray],
) -> np.ndarray:
    """Compare the pixels of batches of candidates, and return the pairs that show one picture.

    The result has shape (n, 2): a position in `first`, and one in `second`.
    """
    candidates = RecordSpool(_CANDIDATE_DTYPE)
    for batch in batches:
        candidates.append(batch)
    tasks = (
        (batch, np.stack([first.rows[batch["pair"][:, 0]], second.rows[batch["pair"][:, 1]]]))
        for batch in candidates.batches(TUNING.image_files_per_task)
    )
    n_tasks = math.ceil(len(candidates) / TUNING.image_files_per_task)
    confirm = partial(_confirm_batch, first.snapshot, second.snapshot)
    confirmed = runner.imap("compare", confirm, tasks, n_tasks)
    return np.vstack([np.empty((0, 2), np.int32), *filter(len, confirmed)])


def find_image_leaks(
    runner: Runner, snapshot: Snapshot, other: Snapshot
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows whose picture is also in the `other` store, and the matching rows there."""
    files = FingerprintedFiles.scan(runner, snapshot, snapshot.live_mask())
    other_files = FingerprintedFiles.scan(runner, other, other.live_mask())

    # Pair each file whose bytes are in the other store with the representative of those bytes.
    identical = files.positions_matching("content", other_files.sorted_values("content"))
    representatives = other_files.representatives("content")
    digests = files.metadata.take(identical)["content"]
    matches = other_files.positions_matching("content", np.sort(digests))
    distinct, first = np.unique(other_files.metadata.take(matches)["content"], return_index=True)
    originals = representatives[matches[first[find_sorted(distinct, digests)]]]

    # Search for the remaining files by their fingerprints.
    is_query = files.single_frame_mask()
    is_query[identical] = False
    targets = np.flatnonzero(other_files.single_frame_mask() & is_representative(representatives))
    batches = search_candidate_pairs(runner, files, np.flatnonzero(is_query), other_files, targets)
    confirmed = confirm_pairs_by_pixels(runner, files, other_files, batches)

    pairs = np.vstack([np.column_stack([identical, originals]), confirmed])
    _, first_pairs = np.unique(pairs[:, 0], return_index=True)
    return files.rows[pairs[first_pairs, 0]], other_files.rows[pairs[first_pairs, 1]]
