"""What the image files of some rows are now, and which of them show one picture."""

import hashlib
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from lcmd_dask.compute.runner import Runner
from lcmd_dask.inputs.decoding import decode_file
from lcmd_dask.inputs.images import read_image
from lcmd_dask.kernels import fingerprints
from lcmd_dask.kernels.likeness import LONGEST, same_picture
from lcmd_dask.measures.describer import UnusableImage
from lcmd_dask.spans import parts
from lcmd_dask.store import Snapshot, schema

log = logging.getLogger(__name__)

_FILES_A_TASK = 256
_GLANCE = 64
_IMAGES_HELD = 16
# `content` and `file` are digests: of its bytes, and of what is the same for all links to it.
FACTS = np.dtype(
    [
        *((name, np.int32) for name in ("width", "height", "bytes", "frames", "links")),
        *((name, "S16") for name in ("content", "file")),
        ("print", np.uint8, (fingerprints.SIDE, fingerprints.SIDE, 3)),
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


def _facts(snapshot: Snapshot, rows: np.ndarray) -> np.ndarray:
    """A file that cannot be read has a width of 0, and an item without one of −1."""
    facts, paths = np.zeros(len(rows), FACTS), snapshot[schema.PATHS].take(rows)
    facts["width"][paths == ""] = -1
    for number in np.argsort(paths)[np.count_nonzero(paths == "") :]:
        with suppress(UnusableImage):
            image = decode_file(data := read_image(paths[number]), _GLANCE)
            name, links = _identity(paths[number])
            digests = (hashlib.sha256(each).digest()[:16] for each in (data, os.fsencode(name)))
            sizes = image.width, image.height, len(data), image.frames, links
            facts[number] = (*sizes, *digests, fingerprints.fingerprint(image.pixels))
    return facts


@dataclass(frozen=True)
class Files:
    """The `facts` of each of the `rows`, which ascend, and whose files can be read."""

    snapshot: Snapshot
    rows: np.ndarray
    facts: np.ndarray
    unreadable: int

    @classmethod
    def of(cls, runner: Runner, snapshot: Snapshot, rows: np.ndarray) -> "Files":
        found = runner.map("glance", partial(_facts, snapshot), parts(rows, _FILES_A_TASK))
        facts = np.concatenate([np.zeros(0, FACTS), *found])
        readable, unreadable = facts["width"] > 0, rows[facts["width"] == 0]
        if lost := len(unreadable):
            log.warning(
                f"{lost:,} images can no longer be read, and are not compared, such as "
                f"{snapshot[schema.PATHS].take(unreadable[:1])[0]}"
            )
        return cls(snapshot, rows[readable], facts[readable], lost)

    def __getitem__(self, chosen: np.ndarray) -> "Files":
        return Files(self.snapshot, self.rows[chosen], self.facts[chosen], self.unreadable)

    def firsts(self, by: str) -> np.ndarray:
        """For each, the place of the one that stands for all that are equal in a fact."""
        order = np.lexsort([self.snapshot[schema.INPUT_ROWS].take(self.rows), self.facts["links"]])
        _, firsts, kinds = np.unique(self.facts[by][order], True, True)
        return order[firsts[kinds]][np.argsort(order)]

    def places(self, rows: np.ndarray) -> np.ndarray:
        """−1 for a row that is not among them."""
        places = np.searchsorted(self.rows, rows)
        return np.where(np.append(self.rows, -1)[places] == rows, places, -1)


def _confirm(task: tuple[np.ndarray, np.ndarray]) -> list[bool]:
    @lru_cache(maxsize=_IMAGES_HELD)
    def image(path: str) -> np.ndarray:
        return fingerprints.on_grey(decode_file(read_image(path), LONGEST).pixels)

    def same(first: str, second: str, scores: np.ndarray) -> bool:
        with suppress(UnusableImage):
            poses = (
                fingerprints.posed(image(second), n) for n in fingerprints.worth_trying(scores)
            )
            return any(same_picture(image(first), np.ascontiguousarray(own)) for own in poses)
        return False

    return [same(a, b, scores) for (a, b), scores in zip(*task, strict=True)]


def confirmed(runner: Runner, first: Files, second: Files, pairs: np.ndarray) -> np.ndarray:
    """Marks the pairs of places in the two whose files show one picture.

    Animations and scans of several pages are copies only if their bytes are.
    """
    ours, theirs = first.facts[pairs[:, 0]], second.facts[pairs[:, 1]]
    same = ours["content"] == theirs["content"]
    scores = fingerprints.best_poses(first.facts["print"], second.facts["print"], pairs)
    likely = scores.max(axis=1, initial=0) >= fingerprints.LEAST_CORRELATION
    unsure = np.flatnonzero(~same & likely & (ours["frames"] == 1) & (theirs["frames"] == 1))
    sides = zip((first, second), pairs[unsure].T, strict=True)
    paths = np.column_stack([own.snapshot[schema.PATHS].take(own.rows[at]) for own, at in sides])
    tasks = list(
        zip(parts(paths, _FILES_A_TASK), parts(scores[unsure], _FILES_A_TASK), strict=True)
    )
    same[unsure] = [each for found in runner.map("compare", _confirm, tasks) for each in found]
    return same
