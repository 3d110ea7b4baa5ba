"""An image file's bytes as the pixels that a viewer shows."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import ceil
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from lcmd_dask.measures.describer import UnusableImage

# 256 MB once decoded, and about three times that on the way.
MAX_PIXELS = 64_000_000
# Pillow knows more, but some of them start other programs (EPS) or are hardly ever tested.
FORMATS = ("PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM")


@contextmanager
def _ignoring_pillow() -> Iterator[None]:
    """It warns of large images and odd metadata, and does not say in which file.

    `catch_warnings` puts a whole list of filters back, so two threads would leave each other's.
    """
    filters: Any = warnings.filters
    own = ("ignore", None, Warning, re.compile(r"PIL\."), 0)
    filters.insert(0, own)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(own)


def decode(data: bytes | Image.Image, side: int | None = None) -> np.ndarray:
    """The first frame, upright, as uint8 RGBA of shape (height, width, 4).

    An image with a side longer than `side` is shrunk to it, which spares a JPEG most of the work.
    """
    if data == b"":
        raise UnusableImage("the file is empty")
    too_large = f"the image has more than {MAX_PIXELS:,} pixels"
    try:
        with _ignoring_pillow():
            image = data
            if not isinstance(image, Image.Image):
                image = Image.open(io.BytesIO(image), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise UnusableImage(too_large)
            if image is data:
                image = image.copy()
            elif side and (scale := side / max(image.size)) < 1:
                image.draft(None, (ceil(image.width * scale), ceil(image.height * scale)))
            ImageOps.exif_transpose(image, in_place=True)
            # Opaque colours and greys are shrunk first, which saves two whole copies.
            plain = image.mode in ("RGB", "L") and "transparency" not in image.info
            shown = image if plain else _rgba(image)
            if side:
                shown.thumbnail((side, side))
            return np.asarray(shown.convert("RGBA") if plain else shown)
    except (UnusableImage, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise UnusableImage(too_large) from None
    except UnidentifiedImageError:
        raise UnusableImage(f"truncated, or not a readable image ({', '.join(FORMATS)})") from None
    except Exception as error:  # Pillow's readers report damage through many exception types.
        raise UnusableImage(f"the image is truncated or damaged ({error})") from None


def _rgba(image: Image.Image) -> Image.Image:
    if image.mode != "F" and not image.mode.startswith("I"):
        return image.convert("RGBA")
    # Pillow would clip deep greys at 255. Floats run from 0 to 1 and integers to 65,535.
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    grey = np.nan_to_num(values.astype(np.float32), copy=False, posinf=white, neginf=0)
    grey *= 255 / max(white, grey.max())
    rgba = np.full((*grey.shape, 4), 255, np.uint8)
    rgba[..., :3] = np.rint(grey.clip(0, 255, out=grey), out=grey)[..., None]
    if "transparency" in image.info:
        rgba[values == image.info["transparency"], 3] = 0
    return Image.fromarray(rgba)
