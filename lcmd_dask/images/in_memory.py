"""Load the images of a query, whether they are files, bytes, Pillow images or pixel arrays.

Each image is wrapped in an `ImageLoader`, a function that fetches it on demand. The code that
computes descriptors can then hold one image at a time, without knowing where it came from. Pillow
is imported lazily, because queries by vector also call `is_in_memory_image`.
"""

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


# Returns an image in a form that `decoder.decode_rgba` accepts, or raises `UnusableImageError`.
ImageLoader: TypeAlias = Callable[[], "bytes | Image"]


def is_in_memory_image(value: Any) -> bool:
    """Return whether a value is bytes, a Pillow image, or an array of three or more dimensions.

    A 2-D array does not count, because it could be either a greyscale image or a set of vectors.
    """
    if isinstance(value, bytes | bytearray | memoryview):
        return True
    # If Pillow has not been imported, the value cannot be one of its images.
    pillow = sys.modules.get("PIL.Image")
    if pillow and isinstance(value, pillow.Image):
        return True
    return getattr(value, "ndim", 0) > 2


def to_image_loaders(value: Any) -> list[ImageLoader]:
    """Return a loader for each image in a value.

    The value is one image in memory, an array of shape (images, height, width, channels), or the
    location of an image file or of a collection of them.
    """
    if is_location(value):
        files = open_images(value)
        return file_image_loaders(files.paths, files.stamps)
    if hasattr(value, "ndim") and not isinstance(value, memoryview):
        array = np.asarray(value)
        images = array if array.ndim > 3 else [array]
        return [partial(_array_to_image, pixels) for pixels in images]
    if isinstance(value, bytes | bytearray | memoryview):
        return [partial(bytes, value)]
    return [lambda: value]


def file_image_loaders(paths: Iterable[str], stamps: Iterable[str]) -> list[ImageLoader]:
    """Return a loader for each image file, given its path and its stamp (size and version)."""
    pairs = zip(paths, stamps, strict=True)
    return [partial(read_image_bytes, path, stamp) for path, stamp in pairs]


def _array_to_image(pixels: np.ndarray) -> "Image":
    """Convert grey, RGB or RGBA pixels, as uint8 or as values from 0 to 1, to a Pillow image."""
    from PIL import Image

    channel_shape = pixels.shape[2:]
    if channel_shape not in ((), (1,), (3,), (4,)) or not pixels.size:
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
    return Image.fromarray(pixels[..., 0] if channel_shape == (1,) else pixels)
