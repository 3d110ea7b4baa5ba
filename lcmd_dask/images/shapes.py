"""Descriptors of silhouettes: the `sc`, `idsc`, `air`, `chords` and `closed` measures.

A *measure* is one way of comparing items. Each of these takes the shape's contour from
silhouette.py (a closed curve of complex numbers x + iy), and computes *point features* at
`SHAPE_POINTS` points along it. Two shapes are later compared by aligning their points in order (see
measures/contour_matching.py). All five ignore position, scale, rotation and mirroring.

Point features have shape (SHAPE_POINTS, features), and each row has a norm of at most 1. The
matcher relies on their layout: mirroring a shape keeps the first half of each row (the *even*
features) and negates the second half (the *odd* ones).
"""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from lcmd_dask.images.inner_distance import (
    NO_EDGE_LENGTH,
    all_pairs_shortest_paths,
    normalised_chord_lengths,
    visibility_matrix,
)
from lcmd_dask.images.silhouette import (
    CONTOUR_POINTS,
    close_gaps,
    contour_to_points,
    fill_shape,
    foreground_mask,
    normalise_contour,
    sample_contour,
    smooth_circular,
    trace_contour,
)
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.measures.contour_matching import (
    CONTOUR_METRICS,
    SHAPE_POINTS,
    ContourMetric,
)

# `chords` uses the outline's detail and `closed` ignores it, so they fail on different shapes.
DEFAULT_SHAPE_MEASURES = ("chords", "closed")

# The bins of a shape context, by distance and by angle.
_CONTEXT_RINGS = 4
_CONTEXT_SECTORS = 8

# The arcs that `chords` spans, in contour points: from 1/192 of the contour to 1/6.
_CHORD_ARCS = CONTOUR_POINTS // np.array([192, 96, 48, 24, 12, 6])

# The generic Fourier descriptor keeps this many angular harmonics of each of this many rings.
_FOURIER_HARMONICS = 13
_FOURIER_RINGS = 8
# It samples the shape at this many angles, and at this many radii within each ring.
_FOURIER_ANGLES = 128
_RADII_PER_RING = 6
# The Fourier descriptor's weight in `closed`, relative to the shape contexts.
_FOURIER_WEIGHT = 0.13
# `closed` fills the gaps that a disc of this radius, in units of √area, cannot enter.
_CLOSING_RADIUS = 0.07


# --- Shape contexts


def shape_contexts(contour: np.ndarray) -> np.ndarray:
    """Compute shape contexts (Belongie, Malik and Puzicha 2002), as point features.

    A point's *shape context* is a log-polar histogram of where the other points lie. Angles are
    measured relative to the contour's direction at the point, so that rotation has no effect.
    """
    points = sample_contour(contour, SHAPE_POINTS)
    offsets = points - points[:, None]
    return _context_features(points, np.abs(offsets), offsets)


def inner_distance_contexts(contour: np.ndarray) -> np.ndarray:
    """Compute inner-distance shape contexts (Ling and Jacobs 2007), as point features.

    These use the length and the initial direction of the shortest path inside the shape, which
    change little when a limb bends.
    """
    points = sample_contour(contour, SHAPE_POINTS)
    chord_lengths = np.abs(points - points[:, None])
    visible = visibility_matrix(contour_to_points(points))
    return _shortest_path_contexts(points, np.where(visible, chord_lengths, NO_EDGE_LENGTH))


def articulation_contexts(contour: np.ndarray) -> np.ndarray:
    """Compute articulation-invariant contexts (Gopalan, Turaga and Chellappa 2010).

    These are inner-distance shape contexts in which each convex part of the shape is affinely
    normalised before lengths are measured, so that a foreshortened limb changes them little.
    """
    points = sample_contour(contour, SHAPE_POINTS)
    return _shortest_path_contexts(points, normalised_chord_lengths(contour_to_points(points)))


def _shortest_path_contexts(points: np.ndarray, edge_lengths: np.ndarray) -> np.ndarray:
    """Compute shape contexts from the shortest paths in a graph on the points."""
    distances, first_steps = all_pairs_shortest_paths(edge_lengths)
    directions = points[first_steps] - points[:, None]
    return _context_features(points, distances.astype(np.float64), directions)


def _context_features(
    points: np.ndarray, distances: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Turn the (n, n) distances and complex directions from point i to point j into features."""
    normals = 1j * (np.roll(points, -1) - np.roll(points, 1))
    angles = np.angle(directions * normals.conj()[:, None]) / (2 * np.pi)
    # The rings grow geometrically and end at twice the mean distance.
    radii = _CONTEXT_RINGS * np.log1p(3 * distances / distances.mean()) / np.log(7)
    counts = log_polar_histograms(radii, angles, (_CONTEXT_RINGS, _CONTEXT_SECTORS))
    # Weight the outer rings down: far points are many, and say less about this point.
    weights = (counts / np.arange(1, _CONTEXT_RINGS + 1)[:, None]) ** 0.4
    weights /= np.sqrt(2 * np.sum(weights**2, axis=(1, 2), keepdims=True))
    # Mirroring swaps the bins left and right of the normal, so sums are even and differences odd.
    left = weights[..., : _CONTEXT_SECTORS // 2]
    right = weights[..., ::-1][..., : _CONTEXT_SECTORS // 2]
    return np.stack([left + right, left - right], axis=1).reshape(SHAPE_POINTS, -1)


@kernel
def log_polar_histograms(
    radii: np.ndarray, angles: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """Return, for each point i, the histogram of (radii[i, j], angles[i, j]) over all j ≠ i.

    The inputs have shape (n, n), `shape` is (rings, sectors), and the result has shape
    (n, rings, sectors). Ring r holds the radii from r to r + 1, and the last ring has no end.
    Angles are in whole turns. Each count is shared bilinearly among the four nearest bins, so that
    a small move of a point makes a small change.
    """
    n = len(radii)
    n_rings, n_sectors = shape
    # The spare outermost ring only ever receives zeros, and saves a test in the loop.
    counts = np.zeros((n, n_rings + 1, n_sectors))
    for i in range(n):
        for j in range(n):
            if i == j:
                continue
            # Coordinates relative to the bins' centres. Two extra turns keep the angle positive.
            radial = min(max(radii[i, j] - 0.5, 0.0), n_rings - 1.0)
            angular = (angles[i, j] + 2.0) * n_sectors - 0.5
            ring = int(radial)
            sector = int(angular)
            next_ring_weight = radial - ring
            next_sector_weight = angular - sector
            next_sector = (sector + 1) % n_sectors
            sector = sector % n_sectors
            counts[i, ring, sector] += (1 - next_ring_weight) * (1 - next_sector_weight)
            counts[i, ring, next_sector] += (1 - next_ring_weight) * next_sector_weight
            counts[i, ring + 1, sector] += next_ring_weight * (1 - next_sector_weight)
            counts[i, ring + 1, next_sector] += next_ring_weight * next_sector_weight
    return counts[:, :n_rings]


# --- Chords


def chord_features(contour: np.ndarray) -> np.ndarray:
    """Compute the point features of the `chords` measure.

    They are the chords from a point to the contour ahead and behind at six arc lengths, the point's
    offset from the centre, and the local width of the shape. All are expressed in the point's own
    frame, whose real axis is its tangent. Points are denser where the contour bends, so that a
    small, intricate part outweighs a long plain side.
    """
    contour = smooth_circular(contour, sigma=1)
    indices = _sample_by_curvature(contour)[:, None]
    points = contour[indices]
    shortest_arc = _CHORD_ARCS[0]
    tangents = contour.take(indices + shortest_arc, mode="wrap") - contour[indices - shortest_arc]
    # Multiplying by this rotates a vector into the point's frame.
    to_local = tangents.conj() / (np.abs(tangents) + 1e-9)

    arc_lengths = _CHORD_ARCS * np.abs(contour - np.roll(contour, 1)).mean()
    chord_scale = to_local / (2 * arc_lengths * np.sqrt(len(arc_lengths)))
    ahead = (contour.take(indices + _CHORD_ARCS, mode="wrap") - points) * chord_scale
    behind = (points - contour[indices - _CHORD_ARCS]) * chord_scale
    span = ahead + behind
    bend = ahead - behind
    offset = 0.2 * points * to_local
    narrowness = 0.2 * _narrowness((contour[::3] - points) * to_local)

    even = [span.real, bend.imag, offset.imag, np.abs(offset) - 0.2, narrowness]
    # Zeros pad the odd half to the length of the even half.
    odd = [bend.real, span.imag, offset.real, np.zeros((SHAPE_POINTS, 3))]
    features = 0.85 * np.hstack(even + odd)
    return features / np.linalg.norm(features, axis=1, keepdims=True).clip(1)


def _sample_by_curvature(contour: np.ndarray) -> np.ndarray:
    """Return the indices of `SHAPE_POINTS` points, which lie closer where the contour bends."""
    smoothed = smooth_circular(contour, sigma=2.5)
    wrapped = smoothed.take(np.arange(-1, len(contour) + 1), mode="wrap")
    steps = np.diff(wrapped)
    turning_angles = np.abs(np.angle(steps[1:] * steps[:-1].conj()))
    curvature = smooth_circular(turning_angles, sigma=8)
    # The constant leaves some points on straight sides.
    density = curvature / curvature.mean() + 0.3
    cumulative = density.cumsum() - (density + density[0]) / 2
    targets = np.linspace(0, density.sum(), SHAPE_POINTS, endpoint=False)
    return np.rint(np.interp(targets, cumulative, np.arange(len(contour)))).astype(np.intp)


def _narrowness(local_contours: np.ndarray) -> np.ndarray:
    """Measure how narrow the shape is at each point, and how narrow the gap outside it is.

    Row i of `local_contours` is the contour with point i at the origin and its tangent along the
    real axis. The result has two columns: the log curvature of the largest disc that touches the
    point from inside without crossing the contour, and the same from outside. Typical values are
    near 0. This feature is useful because a limb keeps its width however it bends.
    """
    # The signed curvature of the circle that touches the real axis at 0 and passes through (x, y).
    x, y = local_contours.real, local_contours.imag
    curvature = 2 * y / (x**2 + y**2 + 0.002)
    disc_curvatures = np.column_stack([curvature.max(axis=1), -curvature.min(axis=1)])
    return np.log1p(disc_curvatures.clip(0)) - 1.2


# --- The distribution of the area


def generic_fourier_descriptor(coverage: np.ndarray) -> np.ndarray:
    """Describe how a shape's area lies around its centre, after Zhang and Lu (2002).

    `coverage` is how much of each pixel the shape covers, from 0 to 255. The result has the square
    root of the magnitude of each angular harmonic in each ring. It detects an n-fold symmetry
    whatever the outline's detail.
    """
    moments = cv2.moments(coverage)
    mass = moments["m00"]
    centre = (moments["m10"] / mass, moments["m01"] / mass)
    max_radius = 2.2 * np.sqrt((moments["mu20"] + moments["mu02"]) / mass)
    polar_size = (_RADII_PER_RING * _FOURIER_RINGS, _FOURIER_ANGLES)
    flags = cv2.INTER_LINEAR | cv2.WARP_FILL_OUTLIERS
    polar = cv2.warpPolar(coverage, polar_size, centre, max_radius, flags)
    rings = polar.reshape(_FOURIER_ANGLES, _FOURIER_RINGS, _RADII_PER_RING).mean(axis=2) / 255
    magnitudes = np.abs(np.fft.rfft(rings, axis=0, norm="forward")[:_FOURIER_HARMONICS])
    return np.sqrt(magnitudes + 0.002).ravel()


# --- The measures


@dataclass(frozen=True)
class OutlineDescriber:
    """A measure that computes point features on the outline of the shape's largest component.

    `rounding` is the share of the shape's elongation that is removed first.
    """

    point_features: Callable[[np.ndarray], np.ndarray]
    metric: ContourMetric
    rounding: float = 0

    @property
    def width(self) -> int:
        """The length of a descriptor."""
        return self.metric.width

    def describe(self, rgba: np.ndarray) -> np.ndarray:
        """Return an image's descriptor, or raise `UnusableImageError` if it shows no shape."""
        contour = normalise_contour(trace_contour(foreground_mask(rgba)), self.rounding)
        return self.metric.pack_row(self.point_features(contour))


@dataclass(frozen=True)
class ClosedShapeDescriber:
    """The `closed` measure: shape contexts once thin gaps are filled, and a Fourier descriptor."""

    metric: ContourMetric

    @property
    def width(self) -> int:
        """The length of a descriptor."""
        return self.metric.width

    def describe(self, rgba: np.ndarray) -> np.ndarray:
        """Return an image's descriptor, or raise `UnusableImageError` if it shows no shape."""
        coverage = fill_shape(foreground_mask(rgba))
        closed_mask = close_gaps(coverage, _CLOSING_RADIUS)
        contour = normalise_contour(trace_contour(closed_mask), rounding=0.4)
        fourier = _FOURIER_WEIGHT * generic_fourier_descriptor(coverage)
        return self.metric.pack_row(shape_contexts(contour), fourier)


SHAPE_MEASURES: dict[str, OutlineDescriber | ClosedShapeDescriber] = {
    "sc": OutlineDescriber(shape_contexts, CONTOUR_METRICS["sc"]),
    "idsc": OutlineDescriber(inner_distance_contexts, CONTOUR_METRICS["idsc"]),
    "air": OutlineDescriber(articulation_contexts, CONTOUR_METRICS["air"]),
    "chords": OutlineDescriber(chord_features, CONTOUR_METRICS["chords"], rounding=0.25),
    "closed": ClosedShapeDescriber(CONTOUR_METRICS["closed"]),
}
