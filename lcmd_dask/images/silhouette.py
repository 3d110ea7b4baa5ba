"""Find the object in a two-tone image, and trace its outline.

This is the first step of every shape measure (see shapes.py). An image becomes a boolean *mask* of
the object, and the mask becomes a *contour*: a closed curve, held as complex numbers x + iy, that
runs anticlockwise in the complex plane. A traced contour has `CONTOUR_POINTS` evenly spaced points.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d

from lcmd_dask.errors import UnusableImageError
from lcmd_dask.ranges import ceil_div

CONTOUR_POINTS = 768

# The range of grey levels that scanning or compression may spread one tone over.
_TONE_NOISE = 12
# If more than this share of the pixels are opaque, the transparency may be just rounded corners, so
# the shape is sought in the colours first. Otherwise the alpha channel holds the shape.
_OPAQUE_PICTURE_SHARE = 0.9
# `is_silhouette` subsamples the image until no side is longer than this.
_MAX_TEST_SIDE = 512
# It tests at most this many pixels of the object, and as many of the background.
_MAX_TEST_PIXELS = 2000
# A region is one flat colour if at most this share of its pixels differ from its median.
_MAX_OUTLIER_SHARE = 0.1

# `fill_shape` scales a shape so that √area is this many pixels.
_STANDARD_SIZE = 128
# It scales a very thin shape less, so that no side exceeds this.
_MAX_FILLED_SIDE = 1024
# A connected component with less than this share of the largest one's area is dropped as dust.
_MIN_COMPONENT_SHARE = 0.002
# A shape with a shorter boundary, in pixels, is too small to describe.
_MIN_BOUNDARY_LENGTH = 8


# --- From an image to a mask


def foreground_mask(rgba: np.ndarray) -> np.ndarray:
    """Return a mask of the object, which may be dark, light, or only in the alpha channel."""
    alpha = cv2.extractChannel(rgba, 3)
    opaque = alpha > alpha.max() // 2
    opaque_share = np.count_nonzero(opaque) / opaque.size
    if opaque_share == 0:
        raise UnusableImageError("the image is blank")
    if opaque_share > _OPAQUE_PICTURE_SHARE:
        light = _lighter_tone_mask(rgba, opaque)
        if light is not None:
            return _choose_foreground(light & opaque, ~light & opaque)
    if opaque_share == 1:
        raise UnusableImageError("the image is blank")
    # If the whole border is opaque, the object is the hole.
    return ~opaque if _border_pixels(opaque).all() else opaque


def is_silhouette(rgba: np.ndarray) -> bool:
    """Return whether the image is one flat colour on a flat or transparent background.

    A blank image is not a silhouette.
    """
    step = ceil_div(max(rgba.shape[:2]), _MAX_TEST_SIDE)
    rgba = np.ascontiguousarray(rgba[::step, ::step])
    try:
        mask = foreground_mask(rgba)
    except UnusableImageError:
        return False
    return _is_flat_colour(rgba, mask) and _is_flat_colour(rgba, ~mask)


def _is_flat_colour(rgba: np.ndarray, region: np.ndarray) -> bool:
    # Edges have antialiasing or ringing, so judge only the interior if the region has one.
    interior = cv2.erode(region.view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)
    pixels = rgba[interior if interior.any() else region]
    pixels = pixels[:: len(pixels) // _MAX_TEST_PIXELS + 1].astype(np.float32)
    colours = pixels[:, :3] * pixels[:, 3:] / 255
    is_outlier = np.abs(colours - np.median(colours, axis=0)).max(axis=1) > 2 * _TONE_NOISE
    return bool(is_outlier.mean() <= _MAX_OUTLIER_SHARE)


def _lighter_tone_mask(rgba: np.ndarray, opaque: np.ndarray) -> np.ndarray | None:
    """Return a mask of the pixels above Otsu's threshold, or None if the image has only one tone.

    This uses the channel with the widest range, because red and green can be equally bright.
    """
    channels = cv2.split(rgba)[:3]
    extremes = [cv2.minMaxLoc(channel, opaque.view(np.uint8))[:2] for channel in channels]
    widest = int(np.argmax([high - low for low, high in extremes]))
    channel = channels[widest]
    darkest, lightest = extremes[widest]
    visible_values = channel if opaque.all() else channel[opaque]
    if lightest - darkest <= _TONE_NOISE:
        # Masks are often saved as 0 and 1, or as 0 and the number of a class.
        is_label_mask = darkest == 0 and len(np.unique(visible_values)) == 2
        return channel > 0 if is_label_mask else None
    return channel > cv2.threshold(visible_values, thresh=0, maxval=1, type=cv2.THRESH_OTSU)[0]


def _choose_foreground(light: np.ndarray, dark: np.ndarray) -> np.ndarray:
    """Return the mask that is the object: normally the one that covers less of the image's border.

    In a tight crop both cover much of the border, and the less fragmented mask is chosen.
    """
    n_light, n_dark = _border_pixels(light).sum(), _border_pixels(dark).sum()
    if n_light + n_dark == 0:  # The border is transparent, so compare the areas instead.
        n_light, n_dark = light.sum(), dark.sum()
    is_tight_crop = 3 * min(n_light, n_dark) > max(n_light, n_dark)
    if is_tight_crop:
        light_advantage = _largest_component_share(light) - _largest_component_share(dark)
        if abs(light_advantage) > 0.05:
            return light if light_advantage > 0 else dark
    return light if n_light <= n_dark else dark


def _border_pixels(mask: np.ndarray) -> np.ndarray:
    return np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])


def _largest_component_share(mask: np.ndarray) -> float:
    """Return the share of a mask's area that lies in its largest connected component."""
    areas = cv2.connectedComponentsWithStats(mask.view(np.uint8))[2][1:, cv2.CC_STAT_AREA]
    return float(areas.max() / areas.sum())


# --- From a mask to a contour


def _component_boundaries(mask: np.ndarray) -> tuple[Sequence[np.ndarray], np.ndarray]:
    """Return the outer boundary of each connected component, and its approximate pixel count."""
    boundaries, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    areas = np.array([cv2.contourArea(boundary) + len(boundary) / 2 for boundary in boundaries])
    if not boundaries or len(boundaries[int(areas.argmax())]) < _MIN_BOUNDARY_LENGTH:
        raise UnusableImageError("the shape is too small to have an outline")
    return boundaries, areas


def fill_shape(mask: np.ndarray) -> np.ndarray:
    """Crop a shape and scale it to a standard area, with its holes filled and dust removed.

    The result is a *coverage* image: how much of each pixel the shape covers, from 0 to 255.
    """
    boundaries, areas = _component_boundaries(mask)
    min_area = _MIN_COMPONENT_SHARE * areas.max()
    large = [boundary for boundary, area in zip(boundaries, areas, strict=True) if area >= min_area]
    x, y, width, height = cv2.boundingRect(np.concatenate(large))
    image = np.zeros((height, width), np.uint8)
    cv2.drawContours(
        image, large, contourIdx=-1, color=(255,), thickness=cv2.FILLED, offset=(-x, -y)
    )
    scale = min(
        _STANDARD_SIZE / cv2.countNonZero(image) ** 0.5, _MAX_FILLED_SIDE / max(image.shape)
    )
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    return cv2.resize(image, size, interpolation=interpolation)


def close_gaps(coverage: np.ndarray, radius: float) -> np.ndarray:
    """Return a mask of a `fill_shape` result after morphological closing.

    This fills the cuts and gaps that a disc of radius `radius` × √area cannot enter.
    """
    pixel_radius = radius * _STANDARD_SIZE
    mask = np.pad(coverage > 0.4 * coverage.max(), int(pixel_radius) + 3)
    # Dilate and then erode, each by a threshold on the distance to the nearest zero pixel.
    dilated = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, maskSize=5) <= pixel_radius
    closed = cv2.distanceTransform(dilated.view(np.uint8), cv2.DIST_L2, maskSize=5) > pixel_radius
    return mask | closed


def trace_contour(mask: np.ndarray) -> np.ndarray:
    """Return the contour of a mask's largest connected component."""
    boundaries, areas = _component_boundaries(mask)
    boundary = boundaries[int(areas.argmax())]
    # OpenCV traces outer boundaries clockwise in the complex plane, so reverse the points.
    pixels = boundary[::-1, 0] @ np.array([1, 1j])
    # Without smoothing, the staircase of a slanted edge would make its length depend on its angle.
    return _resample_evenly(smooth_circular(pixels, sigma=1.5))


# --- Operations on contours


def normalise_contour(contour: np.ndarray, rounding: float = 0) -> np.ndarray:
    """Centre a contour, scale its root-mean-square radius to 1, and start at its farthest point.

    `rounding` is the share of the shape's elongation to remove: at 1, an ellipse becomes a circle.
    """
    contour = contour - contour.mean()
    if rounding:
        contour = _reduce_elongation(contour, rounding)
        contour -= contour.mean()
    radii = np.abs(contour)
    return np.roll(contour, -radii.argmax()) / np.sqrt(np.mean(radii**2))


def _reduce_elongation(contour: np.ndarray, rounding: float) -> np.ndarray:
    """Partly whiten a shape: scale each principal axis of its area by variance^(−rounding / 2)."""
    points = contour_to_points(contour)
    moments = cv2.moments(points.astype(np.float32))
    scatter = np.array([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]])
    variances, axes = np.linalg.eigh(scatter)
    # Limit the stretch, which would be infinite for a line and magnify the noise of a thin shape.
    variances = variances.clip(1e-3 * variances.max() + 1e-9)
    stretched = points @ (axes * variances ** (-rounding / 2)) @ axes.T
    return _resample_evenly(stretched @ [1, 1j])


def sample_contour(contour: np.ndarray, count: int) -> np.ndarray:
    """Return `count` evenly spaced points, after smoothing away the detail between them."""
    step = len(contour) // count
    return smooth_circular(contour, 0.3 * step)[::step]


def smooth_circular(values: np.ndarray, sigma: float) -> np.ndarray:
    """Smooth a periodic sequence with a Gaussian whose standard deviation is `sigma` samples."""
    return gaussian_filter1d(values, sigma, mode="wrap")


def contour_to_points(contour: np.ndarray) -> np.ndarray:
    """Convert n complex numbers to an array of (x, y) of shape (n, 2)."""
    return np.column_stack([contour.real, contour.imag])


def _resample_evenly(contour: np.ndarray) -> np.ndarray:
    """Interpolate a closed curve at `CONTOUR_POINTS` points, equally spaced in arc length."""
    loop = np.append(contour, contour[0])
    arc_lengths = np.append(0, np.abs(np.diff(loop)).cumsum())
    targets = np.linspace(0, arc_lengths[-1], CONTOUR_POINTS, endpoint=False)
    return np.interp(targets, arc_lengths, loop)
