"""Images as a program holds them: bytes, open files, Pillow's images and arrays of pixels."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.images.catalogue import open_images, read_image_bytes
from lcmd_dask.io.objects import is_location

if TYPE_CHECKING:
    from PIL.Image import Image


# Fetches what `decode` takes, or raises `UnusableImageError`.
ImageLoader: TypeAlias = Callable[[], "bytes | Image"]


def file_image_loaders(paths: Iterable[str], stamps: Iterable[str]) -> list[ImageLoader]:
    return [partial(read_image_bytes, *file) for file in zip(paths, stamps, strict=True)]


def is_in_memory_image(value: Any) -> bool:
    """Whether a value can only be one image or several. An array of greys could be vectors."""
    pillow = sys.modules.get("PIL.Image")
    if isinstance(value, bytes | bytearray | memoryview):
        return True
    return bool(pillow and isinstance(value, pillow.Image)) or getattr(value, "ndim", 0) > 2


def _of_pixels(pixels: np.ndarray) -> "Image":
    from PIL import Image

    if pixels.shape[2:] not in ((), (1,), (3,), (4,)) or not pixels.size:
        raise LcmdError(
            f"an array of pixels has shape {pixels.shape}: give height × width × 3, in RGB order"
        )
    if pixels.dtype.kind in "bf" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = np.rint(pixels * 255.0).astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise LcmdError(
            f"an array of pixels holds {pixels.dtype} from {pixels.min()} to {pixels.max()}: "
            "give uint8, or floats from 0 to 1"
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def to_image_loaders(value: Any) -> list[ImageLoader]:
    """One, or those of a folder or of an array of shape (images, height, width, channels)."""
    if is_location(value):
        return file_image_loaders((files := open_images(value)).paths, files.stamps)
    if isinstance(value, np.ndarray):
        return [partial(_of_pixels, each) for each in (value if value.ndim > 3 else [value])]
    return [partial(bytes, value)] if hasattr(value, "hex") else [lambda: value]
