"""What the measures for photographs look at, and the colour histogram."""

import cv2
import numpy as np

# Photographs are shrunk to this longer side, so a large one costs no more than its decoding.
MAX_PHOTO_SIDE = 512
_HSV_BINS = [16, 4, 4]
COLOUR_WIDTH = int(np.prod(_HSV_BINS))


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


def colour_histogram(rgba: np.ndarray) -> np.ndarray:
    """Roots of the shares of hue × saturation × value bins, for the Hellinger distance."""
    hsv = cv2.cvtColor(composite_on_white(rgba), cv2.COLOR_RGB2HSV_FULL)
    counts = cv2.calcHist([hsv], [0, 1, 2], None, _HSV_BINS, [0, 256] * 3).ravel()
    return np.sqrt(counts / counts.sum())
