"""The measures for silhouettes. All ignore position, scale, rotation and mirroring."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lcmd_dask.measures import shape_features as features
from lcmd_dask.measures.contour_metric import ContourMetric
from lcmd_dask.measures.describer import Describer
from lcmd_dask.measures.outline import close_gaps, fill_shape, normalise_contour, trace_contour
from lcmd_dask.measures.silhouette import foreground_mask

_CLOSING_RADIUS = 0.07
_LAYOUT_WEIGHT = 0.13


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
        layout = _LAYOUT_WEIGHT * features.generic_fourier_descriptor(coverage)
        return self.metric.pack_row(features.shape_contexts(contour), layout)


# The paper's measures hardly level off: that would shrink the neighbourhoods of its preset.
_CONTEXTS = ContourMetric(
    features.SHAPE_POINTS, features.SHAPE_CONTEXT_FEATURES, skip_cost=0.25, saturation_distance=1
)
_CHORDS = ContourMetric(
    features.SHAPE_POINTS, features.CHORD_FEATURES, skip_cost=0.1, saturation_distance=0.375
)
# Closing may join two limbs in one image and not in the next, so skipping a stretch is cheap.
_CLOSED = replace(
    _CONTEXTS,
    skip_cost=0.12,
    saturation_distance=0.5,
    vector_width=features.FOURIER_DESCRIPTOR_WIDTH,
)

SHAPE_MEASURES: dict[str, Describer] = {
    "sc": OutlineDescriber(features.shape_contexts, _CONTEXTS),
    "idsc": OutlineDescriber(features.inner_distance_contexts, _CONTEXTS),
    "air": OutlineDescriber(features.articulation_contexts, _CONTEXTS),
    "chords": OutlineDescriber(features.chord_features, _CHORDS, rounding=0.25),
    "closed": ClosedShapeDescriber(_CLOSED),
}

# One reads the detail of the outline and the other ignores it, so they fail on different shapes.
DEFAULT_SHAPE_MEASURES = ("chords", "closed")
