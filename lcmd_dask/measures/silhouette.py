"""Finding the object in a two-tone image."""

import cv2
import numpy as np

from lcmd_dask.measures.describer import UnusableImageError

# Grey levels that scanning or compression may spread one tone over.
_NOISE = 12


def foreground_mask(rgba: np.ndarray) -> np.ndarray:
    """A boolean mask of the object, be it dark, light or held only in alpha."""
    alpha = cv2.extractChannel(rgba, 3)
    opaque = alpha > alpha.max() // 2
    coverage = np.count_nonzero(opaque) / opaque.size
    if coverage == 0:
        raise UnusableImageError("the image is blank")
    # A little transparency, such as rounded corners, is only the edge of an opaque picture.
    light = _lighter_tone(rgba, opaque) if coverage > 0.9 else None
    if light is not None:
        return _object_among(light & opaque, ~light & opaque)
    if coverage == 1:
        raise UnusableImageError("the image is blank")
    return ~opaque if _border(opaque).all() else opaque


def is_silhouette(rgba: np.ndarray) -> bool:
    """Whether the image is one flat colour on another, or on nothing. A blank image is not."""
    step = -(-max(rgba.shape[:2]) // 512)
    rgba = np.ascontiguousarray(rgba[::step, ::step])
    try:
        mask = foreground_mask(rgba)
    except UnusableImageError:
        return False
    for side in (mask, ~mask):
        # Edges are smoothed or ring, so judge the inside where there is one.
        inside = cv2.erode(side.view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)
        pixels = rgba[inside if inside.any() else side]
        pixels = pixels[:: len(pixels) // 2000 + 1].astype(np.float32)
        colours = pixels[:, :3] * pixels[:, 3:] / 255
        strays = np.abs(colours - np.median(colours, axis=0)).max(axis=1) > 2 * _NOISE
        if strays.mean() > 0.1:
            return False
    return True


def _lighter_tone(rgba: np.ndarray, opaque: np.ndarray) -> np.ndarray | None:
    """The pixels above Otsu's threshold in the most varied channel; None for a single tone."""
    # Not the brightness: red and green can be equally bright.
    ranges = [(*cv2.minMaxLoc(c, opaque.view(np.uint8))[:2], c) for c in cv2.split(rgba)[:3]]
    darkest, lightest, channel = max(ranges, key=lambda found: found[1] - found[0])
    shown = channel if opaque.all() else channel[opaque]
    if lightest - darkest <= _NOISE:
        # Masks are often saved as 0 and 1, or as 0 and the number of a class.
        is_mask = darkest == 0 and len(np.unique(shown)) == 2
        return channel > 0 if is_mask else None
    return channel > cv2.threshold(shown, 0, 1, cv2.THRESH_OTSU)[0]


def _border(mask: np.ndarray) -> np.ndarray:
    return np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])


def _object_among(light: np.ndarray, dark: np.ndarray) -> np.ndarray:
    """The tone with less of the border; in a tight crop, the one that is more in one piece."""
    on_light, on_dark = _border(light).sum(), _border(dark).sum()
    if on_light + on_dark == 0:
        on_light, on_dark = light.sum(), dark.sum()
    if 3 * min(on_light, on_dark) > max(on_light, on_dark):
        lead = _wholeness(light) - _wholeness(dark)
        if abs(lead) > 0.05:
            return light if lead > 0 else dark
    return light if on_light <= on_dark else dark


def _wholeness(mask: np.ndarray) -> float:
    """The share of the mask in its largest piece."""
    areas = cv2.connectedComponentsWithStats(mask.view(np.uint8))[2][1:, cv2.CC_STAT_AREA]
    return float(areas.max() / areas.sum())
