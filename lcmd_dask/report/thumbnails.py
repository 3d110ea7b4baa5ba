"""Small pictures, each within a number of bytes."""

import base64
import io
from functools import partial

import numpy as np
from PIL import Image

from lcmd_dask.compute.runner import Runner
from lcmd_dask.errors import LcmdError, TransientError
from lcmd_dask.images.catalogue import read_image_bytes
from lcmd_dask.images.decoder import decode_rgba
from lcmd_dask.spans import split_batches

# Sides and WebP qualities, the best first, with the bytes that a photograph then takes as text.
_GRADES = (
    (192, 70, 10_000),
    (144, 60, 5500),
    (112, 55, 3300),
    (88, 45, 0),
    (56, 35, 0),
    (24, 30, 0),
)
# The page enlarges an image this small, and with it any flaw of compression.
_TINY = 64
_FILES_A_TASK = 64


def _thumbnail(path: str, most_bytes: int) -> str | None:
    """WebP in base 64, or None if the file has gone since it was indexed."""
    grades = [grade for grade in _GRADES if grade[2] <= most_bytes]
    try:
        image = Image.fromarray(decode_rgba(read_image_bytes(path), side=grades[0][0]))
    except TransientError:
        raise
    except LcmdError:
        return None
    if max(image.size) <= _TINY:
        grades.insert(0, (_TINY, 95, 0))
    for side, quality, _ in grades:
        image.thumbnail((side, side))
        image.save(file := io.BytesIO(), "WEBP", quality=quality, method=2)
        if len(text := base64.b64encode(file.getvalue()).decode()) <= most_bytes:
            return text
    return ""


def _thumbnails(most_bytes: int, paths: np.ndarray) -> list[str | None]:
    return [path and _thumbnail(path, most_bytes) for path in paths]


def make_thumbnails(runner: Runner, paths: np.ndarray, total_bytes: int) -> list[str | None]:
    each = partial(_thumbnails, total_bytes // len(paths))
    # In order, which files that hold many images are quickest to read in.
    distinct, places = np.unique(paths, return_inverse=True)
    made = runner.map("thumbnails", each, split_batches(distinct, _FILES_A_TASK))
    return np.array([text for part in made for text in part], object)[places].tolist()
