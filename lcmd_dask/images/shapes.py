"""Log-polar histograms of where the other points of a contour lie (Belongie et al. 2002).

What each measure knows of a shape.

Point features are POINTS × features, each of length at most 1. A mirror image keeps the first
half of a point's features and negates the second, as the matcher expects.

The measures for silhouettes. All ignore position, scale, rotation and mirroring.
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

_RINGS, _SECTORS = 4, 8

_CHORD_ARCS = CONTOUR_POINTS // np.array([192, 96, 48, 24, 12, 6])

_LAYOUT_RINGS, _LAYOUT_HARMONICS = 8, 13

_CLOSING_RADIUS = 0.07
_LAYOUT_WEIGHT = 0.13


# One reads the detail of the outline and the other ignores it, so they fail on different shapes.
DEFAULT_SHAPE_MEASURES = ("chords", "closed")


@kernel
def log_polar_histograms(
    rings: np.ndarray, turns: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """For each point i, a rings × sectors histogram of (rings[i, j], turns[i, j]) over j ≠ i.

    Ring r spans r…r + 1, the last without end; a whole turn is 1. A point is shared between
    the nearest bins, so that a small move makes a small change.
    """
    n, (ring_count, sectors) = len(rings), shape
    counts = np.zeros((n, ring_count + 1, sectors))
    for i in range(n):
        for j in range(n):
            if i == j:
                continue
            radial = min(max(rings[i, j] - 0.5, 0.0), ring_count - 1.0)
            angular = (turns[i, j] + 2.0) * sectors - 0.5
            ring, sector = int(radial), int(angular)
            outer, later = radial - ring, angular - sector
            sector, following = sector % sectors, (sector + 1) % sectors
            counts[i, ring, sector] += (1 - outer) * (1 - later)
            counts[i, ring, following] += (1 - outer) * later
            counts[i, ring + 1, sector] += outer * (1 - later)
            counts[i, ring + 1, following] += outer * later
    return counts[:, :ring_count]


def shape_contexts(contour: np.ndarray) -> np.ndarray:
    """Belongie, Malik and Puzicha 2002, with angles taken from the tangent."""
    points = sample_contour(contour, SHAPE_POINTS)
    offsets = points - points[:, None]
    return _contexts(points, np.abs(offsets), offsets)


def inner_distance_contexts(contour: np.ndarray) -> np.ndarray:
    """Ling and Jacobs 2007: the length of the shortest inner path, and where it sets out."""
    points = sample_contour(contour, SHAPE_POINTS)
    straight = np.abs(points - points[:, None])
    return _path_contexts(
        points, np.where(visibility_matrix(contour_to_points(points)), straight, NO_EDGE_LENGTH)
    )


def articulation_contexts(contour: np.ndarray) -> np.ndarray:
    """Gopalan, Turaga and Chellappa 2010: inner paths through affinely normalised parts."""
    points = sample_contour(contour, SHAPE_POINTS)
    return _path_contexts(points, normalised_chord_lengths(contour_to_points(points)))


def _path_contexts(points: np.ndarray, edge_lengths: np.ndarray) -> np.ndarray:
    distances, first_steps = all_pairs_shortest_paths(edge_lengths)
    return _contexts(points, distances.astype(np.float64), points[first_steps] - points[:, None])


def _contexts(points: np.ndarray, distances: np.ndarray, directions: np.ndarray) -> np.ndarray:
    normals = 1j * (np.roll(points, -1) - np.roll(points, 1))
    turns = np.angle(directions * normals.conj()[:, None]) / (2 * np.pi)
    # The rings grow geometrically and end at twice the mean distance.
    rings = _RINGS * np.log1p(3 * distances / distances.mean()) / np.log(7)
    counts = log_polar_histograms(rings, turns, (_RINGS, _SECTORS))
    # Far points are many, and say less about this point than near ones.
    weights = (counts / np.arange(1, _RINGS + 1)[:, None]) ** 0.4
    weights /= np.sqrt(2 * np.sum(weights**2, axis=(1, 2), keepdims=True))
    left, right = weights[..., : _SECTORS // 2], weights[..., ::-1][..., : _SECTORS // 2]
    return np.stack([left + right, left - right], axis=1).reshape(SHAPE_POINTS, -1)


def chord_features(contour: np.ndarray) -> np.ndarray:
    """From each point: the contour after arcs of six lengths, the centre, and the local width.

    Points crowd where the contour bends, so a small, intricate part outweighs a long plain side.
    """
    contour = smooth_circular(contour, 1)
    at = _points_by_bending(contour)[:, None]
    here = contour[at]
    tangent = contour.take(at + _CHORD_ARCS[0], mode="wrap") - contour[at - _CHORD_ARCS[0]]
    upright = tangent.conj() / (np.abs(tangent) + 1e-9)
    arcs = _CHORD_ARCS * np.abs(contour - np.roll(contour, 1)).mean()
    scale = upright / (2 * arcs * np.sqrt(len(arcs)))
    ahead = (contour.take(at + _CHORD_ARCS, mode="wrap") - here) * scale
    behind = (here - contour[at - _CHORD_ARCS]) * scale
    span, bend, radius = ahead + behind, ahead - behind, 0.2 * here * upright
    narrowness = 0.2 * _narrowness((contour[::3] - here) * upright)
    even = [span.real, bend.imag, radius.imag, np.abs(radius) - 0.2, narrowness]
    odd = [bend.real, span.imag, radius.real, np.zeros((SHAPE_POINTS, 3))]
    features = 0.85 * np.hstack(even + odd)
    return features / np.linalg.norm(features, axis=1, keepdims=True).clip(1)


def _narrowness(seen: np.ndarray) -> np.ndarray:
    """How small a disc must be to touch a point from inside, and from outside; 0 is typical.

    Row i of `seen` is the contour with point i at the origin and its tangent along the real
    axis. A limb keeps its width however it bends.
    """
    # Of the circle that is tangent at the origin and passes through each point.
    curvature = 2 * seen.imag / (seen.real**2 + seen.imag**2 + 0.002)
    tightest = np.column_stack([curvature.max(axis=1), -curvature.min(axis=1)])
    return np.log1p(tightest.clip(0)) - 1.2


def _points_by_bending(contour: np.ndarray) -> np.ndarray:
    steps = np.diff(
        smooth_circular(contour, 2.5).take(np.arange(-1, len(contour) + 1), mode="wrap")
    )
    bending = smooth_circular(np.abs(np.angle(steps[1:] * steps[:-1].conj())), 8)
    density = bending / bending.mean() + 0.3
    passed = density.cumsum() - (density + density[0]) / 2
    wanted = np.linspace(0, density.sum(), SHAPE_POINTS, endpoint=False)
    return np.rint(np.interp(wanted, passed, np.arange(len(contour)))).astype(np.intp)


def generic_fourier_descriptor(coverage: np.ndarray) -> np.ndarray:
    """How the area lies about its centre: the strength of each angular harmonic, ring by ring.

    After Zhang and Lu's generic Fourier descriptor (2002). It sees an n-fold symmetry whatever
    the outline does.
    """
    moments = cv2.moments(coverage)
    mass = moments["m00"]
    centre = (moments["m10"] / mass, moments["m01"] / mass)
    reach = 2.2 * np.sqrt((moments["mu20"] + moments["mu02"]) / mass)
    flags = cv2.INTER_LINEAR | cv2.WARP_FILL_OUTLIERS
    polar = cv2.warpPolar(coverage, (6 * _LAYOUT_RINGS, 128), centre, reach, flags)
    rings = polar.reshape(128, _LAYOUT_RINGS, 6).mean(axis=2) / 255
    strengths = np.abs(np.fft.rfft(rings, axis=0, norm="forward")[:_LAYOUT_HARMONICS])
    return np.sqrt(strengths + 0.002).ravel()


@dataclass(frozen=True)
class OutlineDescriber:
    """Point features on the outline of the largest piece."""

    point_features: Callable[[np.ndarray], np.ndarray]
    metric: ContourMetric
    rounding: float = 0

    @property
    def width(self) -> int:
        return self.metric.width

    def describe(self, rgba: np.ndarray) -> np.ndarray:
        contour = normalise_contour(trace_contour(foreground_mask(rgba)), self.rounding)
        return self.metric.pack_row(self.point_features(contour))


@dataclass(frozen=True)
class ClosedShapeDescriber:
    """Shape contexts once thin cuts and gaps are filled, and the layout of the area."""

    metric: ContourMetric

    @property
    def width(self) -> int:
        return self.metric.width

    def describe(self, rgba: np.ndarray) -> np.ndarray:
        coverage = fill_shape(foreground_mask(rgba))
        contour = normalise_contour(
            trace_contour(close_gaps(coverage, _CLOSING_RADIUS)), rounding=0.4
        )
        layout = _LAYOUT_WEIGHT * generic_fourier_descriptor(coverage)
        return self.metric.pack_row(shape_contexts(contour), layout)


SHAPE_MEASURES: dict[str, OutlineDescriber | ClosedShapeDescriber] = {
    "sc": OutlineDescriber(shape_contexts, CONTOUR_METRICS["sc"]),
    "idsc": OutlineDescriber(inner_distance_contexts, CONTOUR_METRICS["idsc"]),
    "air": OutlineDescriber(articulation_contexts, CONTOUR_METRICS["air"]),
    "chords": OutlineDescriber(chord_features, CONTOUR_METRICS["chords"], rounding=0.25),
    "closed": ClosedShapeDescriber(CONTOUR_METRICS["closed"]),
}
