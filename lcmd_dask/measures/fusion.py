"""Combine several measures into one joint distance, Σ weight · distance/scale.

A *measure* is one way of comparing items, such as vectors with a metric. Its *scale* is its typical
distance, and the weights sum to 1. An item's *features* are its vectors for all measures side by
side, with NaN for a measure that it lacks. A measure that is given as distances has no features.

`FusedMetric` compares such features, and the neighbour search runs on it. `WhitenedMetric` is the
learnt metric of the `auto` preset, which first passes some of the measures through an affine map.
The weights are fitted in lcmd/weights.py, and the maps in lcmd/whitening.py.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from math import sqrt
from typing import Any

import numpy as np

from lcmd_dask.kernels.hashtable import unique_with_inverse
from lcmd_dask.kernels.projection import apply_whitening, split_into_panels
from lcmd_dask.kernels.vector_metrics import VECTOR_METRICS
from lcmd_dask.measures.measure import Measure
from lcmd_dask.measures.metrics import count_sketch

# A weight multiplied by this counts only where the other measures are missing.
_FALLBACK_FACTOR = 1e-7
# Wider vectors are reduced by a count sketch before they are whitened.
MAX_UNSKETCHED_WIDTH = 4096


def fuse_distances(measures: Sequence[Measure], distances: Iterable[np.ndarray]) -> np.ndarray:
    """Return Σ weight · distance/scale, overwriting the array of `distances` of each measure.

    NaN marks a measure that a pair lacks, and the weights of its other measures are scaled up to
    compensate. A pair with no measure in common is at the typical distance, 1.
    """
    total: np.ndarray | None = None
    # This stays a scalar unless some measure has gaps.
    present_weight: Any = np.float32(0)
    for measure, term in zip(measures, distances, strict=True):
        term *= np.float32(measure.weight / measure.scale)
        if measure.missing:
            present_weight = present_weight + np.float32(measure.weight) * ~np.isnan(term)
            np.nan_to_num(term, copy=False)
        else:
            present_weight = present_weight + np.float32(measure.weight)
        total = term if total is None else np.add(total, term, out=total)
    assert total is not None
    if not present_weight.ndim:
        return total
    return np.divide(total, present_weight, out=np.ones_like(total), where=present_weight > 0)


def isolate_measure(measures: Sequence[Measure], chosen: Measure) -> tuple[Measure, ...]:
    """Reweight the measures so that their joint distance is that of the `chosen` one alone.

    Where a pair lacks that measure, the others stand in for it.
    """
    factor = _FALLBACK_FACTOR if chosen.missing else 0
    return tuple(replace(m, weight=1 if m is chosen else m.weight * factor) for m in measures)


def _consecutive_slices(widths: Iterable[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]


@dataclass(frozen=True)
class FusedMetric:
    """The `Metric` that gives the joint distance between items' features."""

    measures: tuple[Measure, ...]

    @cached_property
    def active_measures(self) -> list[Measure]:
        """The measures whose weight is not zero."""
        return [measure for measure in self.measures if measure.weight]

    @cached_property
    def _columns(self) -> dict[str, slice]:
        """The columns of the features that each measure occupies, by its name."""
        measures = [measure for measure in self.measures if measure.has_features]
        columns = _consecutive_slices(measure.width for measure in measures)
        return dict(zip((measure.name for measure in measures), columns, strict=True))

    @cached_property
    def is_expensive(self) -> bool:
        """Whether any active measure is expensive to compare."""
        return any(m.has_features and m.implementation.is_expensive for m in self.active_measures)

    def pairwise_distances(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return fuse_distances(
            self.active_measures,
            (self.measure_pairwise_distances(measure, a, b) for measure in self.active_measures),
        )

    def paired_distances(
        self, a: np.ndarray, b: np.ndarray, rows_a: np.ndarray, rows_b: np.ndarray
    ) -> np.ndarray:
        return fuse_distances(
            self.active_measures,
            (self.measure_paired_distances(m, a, b, rows_a, rows_b) for m in self.active_measures),
        )

    def embed(self, a: np.ndarray) -> np.ndarray:
        """Return points whose Euclidean neighbours are roughly those of the joint distance.

        Each measure's embedding is multiplied by √weight and divided by its typical distance there,
        the measure's `spread`.
        """
        parts = [
            self.embed_measure(measure, a) * np.float32(sqrt(measure.weight) / measure.spread)
            for measure in self.active_measures
        ]
        return np.hstack(parts) if len(parts) > 1 else parts[0]

    def embedding_columns(self, features: np.ndarray) -> list[slice]:
        """Return the columns that each active measure has in `embed(features)`."""
        return _consecutive_slices(
            self.embed_measure(measure, features[:1]).shape[1] for measure in self.active_measures
        )

    def allow_missing(self) -> "FusedMetric":
        """Return a copy for queries, in which every measure is optional if there are several."""
        missing = int(len(self.measures) > 1)
        return FusedMetric(tuple(replace(measure, missing=missing) for measure in self.measures))

    def compact_rows(self, features: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a table that holds features[rows], and the positions of those rows in it.

        Comparing several measures copies out each one's columns, so a large table, such as a cache,
        is first cut down to the rows that are needed. With one measure, the table is not cut.
        """
        if len(self._columns) == 1:
            return features, rows
        distinct_rows, positions = unique_with_inverse(rows)
        return features.take(distinct_rows, axis=0), positions.astype(np.int64)

    def measure_features(self, measure: Measure, features: np.ndarray) -> np.ndarray:
        """Return one measure's columns of the features, as a contiguous array."""
        return np.ascontiguousarray(features[:, self._columns[measure.name]])

    def measure_pairwise_distances(
        self, measure: Measure, a: np.ndarray, b: np.ndarray
    ) -> np.ndarray:
        """Return one measure's unscaled `pairwise_distances`, with NaN where an item lacks it."""
        metric = measure.implementation
        # A metric may halve its work if it is given the same array twice.
        is_symmetric = a is b
        a = self.measure_features(measure, a)
        b = a if is_symmetric else self.measure_features(measure, b)
        if not measure.missing:
            return metric.pairwise_distances(a, b)
        distances = np.full((len(a), len(b)), np.nan, np.float32)
        has_a, has_b = ~np.isnan(a[:, 0]), ~np.isnan(b[:, 0])
        if has_a.any() and has_b.any():
            distances[np.ix_(has_a, has_b)] = metric.pairwise_distances(a[has_a], b[has_b])
        return distances

    def measure_paired_distances(
        self, measure: Measure, a: np.ndarray, b: np.ndarray, rows_a: np.ndarray, rows_b: np.ndarray
    ) -> np.ndarray:
        """Return one measure's unscaled `paired_distances`, with NaN where an item lacks it."""
        metric = measure.implementation
        a, b = self.measure_features(measure, a), self.measure_features(measure, b)
        if not measure.missing:
            return metric.paired_distances(a, b, rows_a, rows_b)
        has_both = ~np.isnan(a[rows_a, 0] + b[rows_b, 0])
        distances = np.full(len(has_both), np.nan, np.float32)
        distances[has_both] = metric.paired_distances(a, b, rows_a[has_both], rows_b[has_both])
        return distances

    def embed_measure(self, measure: Measure, features: np.ndarray) -> np.ndarray:
        """Return one measure's unscaled embedding, with zeros for an item that lacks it."""
        metric = measure.implementation
        rows = self.measure_features(measure, features)
        if not measure.missing:
            return metric.embed(rows)
        is_present = ~np.isnan(rows[:, :1])
        return np.where(is_present, metric.embed(np.nan_to_num(rows)), np.float32(0))


def select_whitenable_measures(fused: FusedMetric) -> list[Measure]:
    """Return the active measures that can be whitened, such as Euclidean and cosine ones.

    The learnt metric computes every measure's distances again, so nothing is whitened if any
    measure is expensive to compare or has no features.
    """
    if fused.is_expensive or not all(measure.has_features for measure in fused.measures):
        return []
    return [
        measure
        for measure in fused.active_measures
        if measure.metric in VECTOR_METRICS and VECTOR_METRICS[measure.metric].is_euclidean
    ]


def whitening_input(fused: FusedMetric, measure: Measure, features: np.ndarray) -> np.ndarray:
    """Return the vectors that a measure's whitening applies to: its rows, sketched if very wide."""
    return count_sketch(fused.measure_features(measure, features), MAX_UNSKETCHED_WIDTH)


class Whitening:
    """One measure's learnt affine map. Call it with vectors to whiten them.

    Parameters
    ----------
    matrix
        The linear map, with the offset as an extra last row.
    unit
        Whether the whitened vectors are scaled to unit length.
    scale
        The typical distance between two whitened vectors.
    """

    def __init__(self, matrix: np.ndarray, unit: bool, scale: float = 1) -> None:
        self.width = matrix.shape[1]
        self.scale = scale
        # The arguments of `apply_whitening` that follow the vectors.
        self.kernel_arguments = split_into_panels(matrix), self.width, bool(unit)

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        return apply_whitening(vectors, *self.kernel_arguments)


class WhitenedMetric:
    """The learnt metric: the joint distance after some measures have been whitened.

    `whitenings` holds the maps by the measures' names. The other measures stay as they are. The
    attribute `fused` is the metric between the rows that `whiten` returns.
    """

    def __init__(self, original: FusedMetric, whitenings: Mapping[str, Whitening]) -> None:
        self._original = original
        self.whitenings = whitenings
        # The metric also serves queries, which may lack a measure.
        measures = original.allow_missing().active_measures
        self.fused = FusedMetric(tuple(map(self._whitened_measure, measures)))

    def _whitened_measure(self, measure: Measure) -> Measure:
        """Return the measure as it applies to whitened rows."""
        whitening = self.whitenings.get(measure.name)
        if whitening is None:
            return measure
        scale = whitening.scale
        return replace(
            measure, metric="euclidean", width=whitening.width, scale=scale, spread=scale
        )

    def whiten(self, features: np.ndarray) -> np.ndarray:
        """Return the active measures' columns side by side, whitened where there is a map."""
        parts = []
        for measure in self._original.active_measures:
            whitening = self.whitenings.get(measure.name)
            if whitening is None:
                parts.append(self._original.measure_features(measure, features))
            else:
                parts.append(whitening(whitening_input(self._original, measure, features)))
        return np.hstack(parts) if len(parts) > 1 else np.ascontiguousarray(parts[0])

    def neighbour_distances(
        self, queries: np.ndarray, neighbours: np.ndarray, positions: np.ndarray
    ) -> np.ndarray:
        """Return the distance from queries[i] to neighbours[positions[i, j]], in whitened rows."""
        pair_queries = np.repeat(np.arange(len(positions)), positions.shape[1])
        pair_positions = positions.ravel().astype(np.int64)
        distances = self.fused.paired_distances(queries, neighbours, pair_queries, pair_positions)
        return distances.reshape(positions.shape)
