"""Dense SIFT, counted by visual word over a spatial pyramid (Lazebnik, Schmid, Ponce 2006)."""

import cv2
import numpy as np

from lcmd_dask.kernels.clustering.words import nearest_words
from lcmd_dask.measures.describer import UnusableImageError
from lcmd_dask.measures.photo import to_resized_grey

BOW_WORDS = 1024
# The whole image, then a 2 × 2 grid.
_GRID = 2
BOW_WIDTH = BOW_WORDS * (1 + _GRID**2)
_SIDE = 320
_STEP = 8
# OpenCV's descriptor covers six times this many pixels.
_KEYPOINT_SIZE = 3
_WORDS_A_DESCRIPTOR = 3


def root_sift(descriptors: np.ndarray) -> np.ndarray:
    """Arandjelović and Zisserman's (2012) unit vectors, which compare better than SIFT's own."""
    return np.sqrt(descriptors / descriptors.sum(axis=1, keepdims=True, dtype=np.float32))


def _dense(rgba: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Descriptors on a grid, where there is any contrast, and the pyramid cell of each."""
    tones = to_resized_grey(rgba, _SIDE)
    axes = [np.arange((length - 1) % _STEP // 2, length, _STEP) for length in tones.shape]
    y, x = (axis.ravel() for axis in np.meshgrid(*axes, indexing="ij"))
    points = [
        cv2.KeyPoint(*at, _KEYPOINT_SIZE, 0) for at in zip(x.tolist(), y.tolist(), strict=True)
    ]
    descriptors = cv2.SIFT.create().compute(tones, points)[1]
    if np.ptp(tones) == 0 or not (kept := descriptors.any(axis=1)).any():
        raise UnusableImageError("the image is blank")
    cells = y * _GRID // tones.shape[0] * _GRID + x * _GRID // tones.shape[1]
    return descriptors[kept], cells[kept]


def dense_sift_descriptors(rgba: np.ndarray) -> np.ndarray:
    return _dense(rgba)[0]


def bag_of_words_histogram(words: np.ndarray, rgba: np.ndarray) -> np.ndarray:
    """A histogram for χ² that sums to 1, half of it on each level of the pyramid."""
    descriptors, cells = _dense(rgba)
    nearest = nearest_words(root_sift(descriptors), words, min(_WORDS_A_DESCRIPTOR, len(words)))[0]
    # Each word gets half as much as the one before it.
    shares = np.broadcast_to(0.5 ** np.arange(nearest.shape[1]), nearest.shape)
    bins = cells[:, None] * BOW_WORDS + nearest
    by_cell = np.bincount(bins.ravel(), shares.ravel(), _GRID**2 * BOW_WORDS)
    counts = np.concatenate([by_cell.reshape(-1, BOW_WORDS).sum(axis=0), by_cell])
    return (counts / counts.sum()).astype(np.float32)
