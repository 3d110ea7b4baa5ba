"""Finding the object in a two-tone image.

From a mask to evenly sampled contours.

A *contour* is a closed anticlockwise curve, held as complex numbers x + iy.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d

from lcmd_dask.errors import UnusableImageError

# Grey levels that scanning or compression may spread one tone over.
_NOISE = 12

CONTOUR_POINTS = 768
# √area, in pixels, at which masks are compared and closed; and a bound for very thin shapes.
_STANDARD_SIZE = 128
_LONGEST_SIDE = 1024
# Pieces below this share of the largest are dust.
_DUST = 0.002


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


def _pieces(mask: np.ndarray) -> tuple[Sequence[np.ndarray], np.ndarray]:
    """The outer boundary of each piece, and about how many pixels it holds."""
    pieces = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    areas = np.array([cv2.contourArea(piece) + len(piece) / 2 for piece in pieces])
    if not pieces or len(pieces[int(areas.argmax())]) < 8:
        raise UnusableImageError("the shape is too small to have an outline")
    return pieces, areas


def trace_contour(mask: np.ndarray) -> np.ndarray:
    """The contour of the largest piece."""
    pieces, areas = _pieces(mask)
    piece = pieces[int(areas.argmax())]
    # OpenCV walks outer boundaries the other way.
    pixels = piece[::-1, 0] @ np.array([1, 1j])
    # The staircase of a slanted edge would make its length depend on its direction.
    return _resample(smooth_circular(pixels, 1.5))


def fill_shape(mask: np.ndarray) -> np.ndarray:
    """The pieces at a standard size, without dust or holes, as coverage from 0 to 255."""
    pieces, areas = _pieces(mask)
    kept = [p for p, area in zip(pieces, areas, strict=True) if area >= _DUST * areas.max()]
    x, y, width, height = cv2.boundingRect(np.concatenate(kept))
    image = np.zeros((height, width), np.uint8)
    cv2.drawContours(image, kept, -1, (255,), cv2.FILLED, offset=(-x, -y))
    scale = min(_STANDARD_SIZE / cv2.countNonZero(image) ** 0.5, _LONGEST_SIDE / max(image.shape))
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    return cv2.resize(image, size, interpolation=method)


def close_gaps(coverage: np.ndarray, radius: float) -> np.ndarray:
    """The mask of a `solid` with the gaps filled that a disc of `radius` × √area cannot enter."""
    reach = radius * _STANDARD_SIZE
    mask = np.pad(coverage > 0.4 * coverage.max(), int(reach) + 3)
    grown = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 5) <= reach
    return mask | (cv2.distanceTransform(grown.view(np.uint8), cv2.DIST_L2, 5) > reach)


def normalise_contour(contour: np.ndarray, rounding: float = 0) -> np.ndarray:
    """Centre and scale a contour, and start it at its farthest point.

    `rounding` takes out that share of its elongation: at 1, an ellipse becomes a circle.
    """
    contour = contour - contour.mean()
    if rounding:
        points = contour_to_points(contour)
        moments = cv2.moments(points.astype(np.float32))
        spread = np.array([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]])
        variances, axes = np.linalg.eigh(spread)
        # A line has no area, and a near line must not be blown up into its noise.
        variances = variances.clip(1e-3 * variances.max() + 1e-9)
        contour = _resample(points @ (axes * variances ** (-rounding / 2)) @ axes.T @ [1, 1j])
        contour -= contour.mean()
    radii = np.abs(contour)
    return np.roll(contour, -radii.argmax()) / np.sqrt(np.mean(radii**2))


def sample_contour(contour: np.ndarray, count: int) -> np.ndarray:
    """`count` evenly spaced points, without the detail that would fall between them."""
    step = len(contour) // count
    return smooth_circular(contour, 0.3 * step)[::step]


def smooth_circular(values: np.ndarray, sigma: float) -> np.ndarray:
    return gaussian_filter1d(values, sigma, mode="wrap")


def contour_to_points(contour: np.ndarray) -> np.ndarray:
    return np.column_stack([contour.real, contour.imag])


def _resample(contour: np.ndarray) -> np.ndarray:
    loop = np.append(contour, contour[0])
    travelled = np.append(0, np.abs(np.diff(loop)).cumsum())
    return np.interp(np.linspace(0, travelled[-1], CONTOUR_POINTS, endpoint=False), travelled, loop)
