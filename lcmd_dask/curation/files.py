"""What the image files of some rows are now."""

import hashlib
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from lcmd_dask.compute.runner import Runner
from lcmd_dask.images.catalogue import read_image_bytes
from lcmd_dask.images.decoder import decode_image
from lcmd_dask.kernels import fingerprints
from lcmd_dask.measures.describer import UnusableImageError
from lcmd_dask.spans import find_sorted, split_slices
from lcmd_dask.spools import RecordSpool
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
