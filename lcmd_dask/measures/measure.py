"""One measure of a collection: its metric, and the constants fitted to it."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.measures.contour_matching import CONTOUR_METRICS
from lcmd_dask.measures.metrics import VECTOR_METRICS, Metric, OverlapMetric

MATRIX_METRICS = ("precomputed", "similarity")
LIST_METRIC = "neighbours"
# Metrics that only measures of images have.
CONTOUR_METRIC, OVERLAP_METRIC = "contour", "overlap"
_OTHER_NAMES = {
    "l2": "euclidean",
    "l1": "cityblock",
    "manhattan": "cityblock",
    "chisquare": "chi2",
    "chisquared": "chi2",
    "χ²": "chi2",
    "neighbors": LIST_METRIC,
    "knn": LIST_METRIC,
}
# Squares of this, summed over any width, stay finite in float32.
_FARTHEST = 1e15


def parse_metric_name(text: str) -> str:
    plain = re.sub(r"[-_ ]", "", str(text).lower())
    name = _OTHER_NAMES.get(plain, plain)
    if name not in (known := (*VECTOR_METRICS, *MATRIX_METRICS, LIST_METRIC)):
        raise LcmdError(f"`metric={text!r}`: choose one of {', '.join(known)}")
    return name


def check_metric_domain(metric: str, values: np.ndarray, origin: str, first_row: int = 0) -> None:
    """Refuse rows on which the metric is not defined."""

    def refuse(bad_rows: np.ndarray | np.bool_, cause: str) -> None:
        if bad_rows.any():
            raise LcmdError(f"{origin}: row {first_row + bad_rows.argmax()} {cause}")

    if metric == LIST_METRIC:
        return
    if np.count_nonzero(finite := np.isfinite(values)) < values.size:
        refuse(~finite.all(axis=1), "has a NaN or infinite value")
    if metric == "cosine":
        refuse(~values.any(axis=1), "is all zeros, so it has no cosine distance")
    elif metric == "correlation":
        refuse((values == values[:, :1]).all(axis=1), "is constant, so it has no correlation")
    elif metric == "chi2":
        refuse((values < 0).any(axis=1), "has a negative value, and χ² compares histograms")
    elif metric == "hamming":
        is_byte = (values == np.rint(values)) & (values >= -128) & (values <= 255)
        refuse(~is_byte.all(axis=1), "has a value that is neither a bit nor a byte of packed bits")
    elif metric == "precomputed":
        rounding = 1e-5 * np.abs(values, dtype=np.float64).max(axis=1)
        negative = values.min(axis=1) < -rounding
        refuse(negative, "has a negative distance: for similarities, use `metric='similarity'`")


def normalise_for_metric(metric: str, values: np.ndarray) -> np.ndarray:
    """A float64 copy; for the metrics that compare directions, of unit length."""
    rows = values.astype(np.float64, order="C")
    if metric == "correlation":
        rows -= rows.mean(axis=1, keepdims=True)
    if metric in ("cosine", "correlation"):
        rows /= np.abs(rows).max(axis=1, keepdims=True)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return rows


@dataclass(frozen=True)
class Measure:
    """Stored rows are (value − centre)/unit in float32, which keeps the digits that matter.

    A similarity has its largest entry as the centre and a negative unit. `scale` is the typical
    distance, and `spread` the typical distance between embeddings.

    Under the Hamming metric they are bits, and `width` counts those even if the input packs them.
    For neighbour lists, a distance is centre + unit · the engine's value.

    A measure `of_images` is known by its name, or else by its network's `model`, and its rows are
    stored as they are described. `probe` begins the model's embedding of a fixed pattern.
    """

    name: str
    metric: str
    width: int
    centre: list[float] | float = 0.0
    unit: float = 1.0
    scale: float = 1.0
    spread: float = 1.0
    weight: float = 1.0
    missing: int = 0
    of_images: bool = False
    model: str = ""
    probe: list[float] | None = None

    @property
    def has_features(self) -> bool:
        """Whether each item has a row of features."""
        return not self.is_matrix and self.metric != LIST_METRIC

    @property
    def is_matrix(self) -> bool:
        return self.metric in MATRIX_METRICS

    @property
    def implementation(self) -> Metric:
        if self.metric == CONTOUR_METRIC:
            return CONTOUR_METRICS[self.name]
        return OverlapMetric() if self.metric == OVERLAP_METRIC else VECTOR_METRICS[self.metric]

    @property
    def input_unit(self) -> float:
        """A distance of 1 in the store, as the input would give it, if this is its only measure."""
        if self.metric == "hamming":
            return 2 * self.scale / self.weight
        power = 2 if self.metric in ("cosine", "correlation") else 1
        return self.scale / self.weight * abs(self.unit) ** power

    def accepts_width(self, width: int) -> bool:
        """Whether vectors of this width can be rows of this measure."""
        return width == self.width or (self.metric == "hamming" and 8 * width == self.width)

    @cached_property
    def _centre(self) -> np.ndarray:
        return np.array(self.centre)

    def to_features(self, values: np.ndarray) -> np.ndarray:
        if self.metric == LIST_METRIC:
            return values
        if self.metric == "hamming":
            is_packed = values.shape[1] != self.width
            bits = (
                np.unpackbits(values.astype(np.int16).astype(np.uint8), axis=1)
                if is_packed
                else values > 0
            )
            return bits.astype(np.float32)
        rows = normalise_for_metric(self.metric, values)
        rows -= self._centre
        rows /= self.unit
        np.maximum(rows, 0 if self.is_matrix else -_FARTHEST, out=rows)
        return np.minimum(rows, _FARTHEST, out=rows).astype(np.float32)
