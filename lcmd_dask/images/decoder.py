"""An image file's bytes as the pixels that a viewer shows.

What the measures for photographs look at, and the colour histogram.
"""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from math import ceil
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from lcmd_dask.errors import UnusableImageError

# 256 MB once decoded, and about three times that on the way.
MAX_PIXELS = 64_000_000
# A JPEG is decoded at a fraction of its size. A progressive one takes 3 bytes a pixel even so.
MAX_JPEG_PIXELS = 120_000_000
# Pillow knows more, but some of them start other programs (EPS) or are hardly ever tested.
PILLOW_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_JPEG_END = b"\xff\xd9"
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Photographs are shrunk to this longer side, so a large one costs no more than its decoding.
MAX_PHOTO_SIDE = 512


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


class DecodedImage(NamedTuple):
    """The upright `width` and `height` are the file's own, whatever the `pixels` were shrunk to."""

    pixels: np.ndarray
    width: int
    height: int
    frames: int


@cache
def _reads_heif() -> bool:
    try:
        from pi_heif import register_heif_opener
    except ImportError:
        return False
    register_heif_opener()
    return True


def _opened(data: bytes) -> Image.Image:
    is_heif = data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS and b"avif" not in data[:64]
    if is_heif and not _reads_heif():
        raise UnusableImageError("HEIC needs an extra: pip install 'lcmd-dask[heic]'")
    return Image.open(io.BytesIO(data), formats=["HEIF"] if is_heif else PILLOW_FORMATS)


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Faulty metadata do not make an image unusable."""
    with suppress(Exception):
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _decoded(data: bytes | Image.Image, side: int | None) -> DecodedImage:
    image = data if isinstance(data, Image.Image) else _opened(data)
    size, is_jpeg = image.size, image.format in ("JPEG", "MPO") and image is not data
    if is_jpeg and size[0] * size[1] <= MAX_JPEG_PIXELS:
        scale = side / max(size) if side else 1 if size[0] * size[1] <= MAX_PIXELS else 0.49
        image.draft(None, (ceil(size[0] * scale), ceil(size[1] * scale)))
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    # A JPEG's other frames are previews, depth maps and the like.
    frames = 1 if is_jpeg or image.format == "HEIF" else getattr(image, "n_frames", 1)
    image = image.copy() if image is data else image
    image.load()
    size, turn = size if is_jpeg else image.size, _turn(image)
    # Opaque colours and greys are shrunk first, which saves two whole copies.
    plain = image.mode in ("RGB", "L") and "transparency" not in image.info
    shown = image if plain else _rgba(image)
    if turn is not None:
        shown = shown.transpose(turn)
        size = size if shown.size == image.size else size[::-1]
    if side:
        shown.thumbnail((side, side))
    return DecodedImage(np.asarray(shown.convert("RGBA") if plain else shown), *size, frames)


def _without_end(data: bytes, side: int | None) -> DecodedImage:
    """Some cameras leave out a JPEG's end marker. If nothing else is lacking, no filler shows."""
    first, second = (_decoded(data + filler * 64 + _JPEG_END, side) for filler in (b"\0", b"\xaa"))
    if not np.array_equal(first.pixels, second.pixels):
        raise OSError("image file is truncated")
    return first


def decode_image(data: bytes | Image.Image, side: int | None = None) -> DecodedImage:
    if data == b"":
        raise UnusableImageError("the file is empty")
    try:
        with _ignoring_pillow():
            try:
                return _decoded(data, side)
            except OSError as error:
                is_jpeg = isinstance(data, bytes) and data.startswith(b"\xff\xd8")
                if not (is_jpeg and "truncated" in str(error)):
                    raise
                assert isinstance(data, bytes)
                return _without_end(data, side)
    except (UnusableImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        limits = f"{MAX_PIXELS:,} pixels, or {MAX_JPEG_PIXELS:,} as a JPEG"
        raise UnusableImageError(f"the image has more than {limits}") from None
    except UnidentifiedImageError:
        raise UnusableImageError(
            f"truncated, or not a readable image ({', '.join(PILLOW_FORMATS)})"
        ) from None
    except Exception as error:  # Pillow's readers report damage through many exception types.
        cause = " ".join(str(error).split())
        raise UnusableImageError(f"the image is truncated or damaged ({cause})") from None


def decode_rgba(data: bytes | Image.Image, side: int | None = None) -> np.ndarray:
    """The first frame, upright, as uint8 RGBA of shape (height, width, 4).

    An image with a side longer than `side` is shrunk to it, which spares a JPEG most of the work.
    """
    return decode_image(data, side).pixels


def _rgba(image: Image.Image) -> Image.Image:
    if image.mode != "F" and not image.mode.startswith("I"):
        return image.convert("RGBA")
    # Pillow would clip deep greys at 255. Floats run to 1, and integers over 8, 10, 12… bits.
    values = np.asarray(image)
    bits = 1 if image.mode == "F" else max(-(-int(values.max()).bit_length() // 2) * 2, 8)
    white = 2.0**bits - 1
    grey = np.nan_to_num(values.astype(np.float32), copy=False, posinf=white, neginf=0)
    white = max(white, float(grey.max()))
    if (
        0 < (span := float(np.ptp(grey))) < white / 16
    ):  # Eight bits would show next to nothing of it.
        grey, white = grey - grey.min(), span
    grey *= 255 / white
    rgba = np.full((*grey.shape, 4), 255, np.uint8)
    rgba[..., :3] = np.rint(grey.clip(0, 255, out=grey), out=grey)[..., None]
    if "transparency" in image.info:
        rgba[values == image.info["transparency"], 3] = 0
    return Image.fromarray(rgba)


def composite_on_white(rgba: np.ndarray) -> np.ndarray:
    """RGB, as on a white page."""
    if rgba[..., 3].min() == 255:
        return cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
    alpha = rgba[..., 3:] / np.float32(255)
    return np.rint(rgba[..., :3] * alpha + 255 * (1 - alpha)).astype(np.uint8)


def to_resized_grey(rgba: np.ndarray, side: int) -> np.ndarray:
    """The brightness, scaled up or down so that its longer side is `side`."""
    tones = cv2.cvtColor(composite_on_white(rgba), cv2.COLOR_RGB2GRAY)
    scale = side / max(tones.shape)
    size = [max(round(length * scale), 1) for length in tones.shape[::-1]]
    return cv2.resize(tones, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
