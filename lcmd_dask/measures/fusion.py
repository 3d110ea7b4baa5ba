"""Several measures as one distance.

The metric that the `auto` preset learns from the graph: each measure's vectors, whitened.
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
from lcmd_dask.measures.measure import Measure
from lcmd_dask.measures.metrics import count_sketch

# So small a weight counts only where the other measures are missing.
_STANDBY = 1e-7

MAX_UNSKETCHED_WIDTH = 4096


def fuse_distances(measures: Sequence[Measure], distances: Iterable[np.ndarray]) -> np.ndarray:
    """Σ weight · distance/scale. The given arrays are spoiled.

    NaN marks a measure that a pair lacks, and the pair's other measures make up for it. A pair
    with no measure in common is at the typical distance, 1.
    """
    total: np.ndarray | None = None
    present: Any = np.float32(0)
    for measure, part in zip(measures, distances, strict=True):
        part *= np.float32(measure.weight / measure.scale)
        if measure.missing:
            present = present + np.float32(measure.weight) * ~np.isnan(part)
            np.nan_to_num(part, copy=False)
        else:
            present = present + np.float32(measure.weight)
        total = part if total is None else np.add(total, part, out=total)
    assert total is not None
    if not present.ndim:
        return total
    return np.divide(total, present, out=np.ones_like(total), where=present > 0)


def isolate_measure(measures: Sequence[Measure], chosen: Measure) -> tuple[Measure, ...]:
    """Weights under which the blend is one measure, with the others standing in for its gaps."""
    standby = _STANDBY if chosen.missing else 0
    return tuple(replace(m, weight=1 if m is chosen else m.weight * standby) for m in measures)


def _runs(widths: Iterable[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]


@dataclass(frozen=True)
class FusedMetric:
    """The `Metric` of *features*: every measure's row side by side, NaN where one is missing."""

    measures: tuple[Measure, ...]

    @cached_property
    def active_measures(self) -> list[Measure]:
        return [measure for measure in self.measures if measure.weight]

    @cached_property
    def _columns(self) -> dict[str, slice]:
        described = [measure for measure in self.measures if measure.has_features]
        runs = _runs(measure.width for measure in described)
        return {measure.name: run for measure, run in zip(described, runs, strict=True)}

    @cached_property
    def is_expensive(self) -> bool:
        return any(m.has_features and m.implementation.is_expensive for m in self.active_measures)

    def allow_missing(self) -> "FusedMetric":
        """For queries, which may lack any measure but the only one."""
        gaps = int(len(self.measures) > 1)
        return FusedMetric(tuple(replace(measure, missing=gaps) for measure in self.measures))

    def compact_rows(self, kept: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Only the rows at `places`, where each measure's columns will be copied out of them."""
        if len(self._columns) == 1:
            return kept, places
        wanted, slots = unique_with_inverse(places)
        return kept.take(wanted, axis=0), slots.astype(np.int64)

    def measure_features(self, measure: Measure, features: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(features[:, self._columns[measure.name]])

    def measure_pairwise_distances(
        self, measure: Measure, a: np.ndarray, b: np.ndarray
    ) -> np.ndarray:
        """One measure's own distances."""
        same = a is b
        a = self.measure_features(measure, a)
        b = a if same else self.measure_features(measure, b)
        if not measure.missing:
            return measure.implementation.pairwise_distances(a, b)
        distances = np.full((len(a), len(b)), np.nan, np.float32)
        has_a, has_b = ~np.isnan(a[:, 0]), ~np.isnan(b[:, 0])
        if has_a.any() and has_b.any():
            distances[np.ix_(has_a, has_b)] = measure.implementation.pairwise_distances(
                a[has_a], b[has_b]
            )
        return distances

    def pairwise_distances(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return fuse_distances(
            self.active_measures,
            (self.measure_pairwise_distances(measure, a, b) for measure in self.active_measures),
        )

    def measure_paired_distances(
        self, measure: Measure, a: np.ndarray, b: np.ndarray, rows_a: np.ndarray, rows_b: np.ndarray
    ) -> np.ndarray:
        """One measure's own distances, for pairs of rows."""
        a, b = self.measure_features(measure, a), self.measure_features(measure, b)
        if not measure.missing:
            return measure.implementation.paired_distances(a, b, rows_a, rows_b)
        both = ~np.isnan(a[rows_a, 0] + b[rows_b, 0])
        distances = np.full(len(both), np.nan, np.float32)
        distances[both] = measure.implementation.paired_distances(a, b, rows_a[both], rows_b[both])
        return distances

    def paired_distances(
        self, a: np.ndarray, b: np.ndarray, rows_a: np.ndarray, rows_b: np.ndarray
    ) -> np.ndarray:
        return fuse_distances(
            self.active_measures,
            (self.measure_paired_distances(m, a, b, rows_a, rows_b) for m in self.active_measures),
        )

    def embed_measure(self, measure: Measure, features: np.ndarray) -> np.ndarray:
        """A measure's embedding; zeros for an item that lacks it."""
        rows = self.measure_features(measure, features)
        if not measure.missing:
            return measure.implementation.embed(rows)
        has = ~np.isnan(rows[:, :1])
        return np.where(has, measure.implementation.embed(np.nan_to_num(rows)), np.float32(0))

    def embed(self, a: np.ndarray) -> np.ndarray:
        parts = [
            self.embed_measure(m, a) * np.float32(sqrt(m.weight) / m.spread)
            for m in self.active_measures
        ]
        return np.hstack(parts) if len(parts) > 1 else parts[0]

    def embedding_columns(self, features: np.ndarray) -> list[slice]:
        """Where `embed` puts each active measure."""
        return _runs(
            self.embed_measure(measure, features[:1]).shape[1] for measure in self.active_measures
        )


def select_whitenable_measures(fused: FusedMetric) -> list[Measure]:
    """Those that compare by a dot product, unless the others cannot cheaply be compared again."""
    if fused.is_expensive or not all(measure.has_features for measure in fused.measures):
        return []
    return [
        m
        for m in fused.active_measures
        if m.metric in ("euclidean", "cosine", "correlation", "hamming")
    ]


def whitening_input(fused: FusedMetric, measure: Measure, features: np.ndarray) -> np.ndarray:
    """What a measure's whitening is applied to."""
    return count_sketch(fused.measure_features(measure, features), MAX_UNSKETCHED_WIDTH)


class Whitening:
    """An affine `matrix`, after which rows may be made of `unit` length, and are `scale` apart."""

    def __init__(self, matrix: np.ndarray, unit: bool, scale: float = 1) -> None:
        self.width, self.scale = matrix.shape[1], scale
        self.kernel_arguments = split_into_panels(matrix), self.width, bool(unit)

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        return apply_whitening(vectors, *self.kernel_arguments)


class WhitenedMetric:
    """Some measures have `whitenings`, by name, and the others stay as they are.

    `fused` compares the rows that `whitened` returns.
    """

    def __init__(self, given: FusedMetric, whitenings: Mapping[str, Whitening]) -> None:
        self._given, self.whitenings = given, whitenings
        measures = (
            replace(m, metric="euclidean", width=own.width, scale=own.scale, spread=own.scale)
            if (own := whitenings.get(m.name))
            else m
            for m in given.active_measures
        )
        # A query may lack any measure but the only one.
        gaps = int(len(given.measures) > 1)
        self.fused = FusedMetric(tuple(replace(measure, missing=gaps) for measure in measures))

    def whiten(self, features: np.ndarray) -> np.ndarray:
        given = self._given
        parts = [
            whitening(whitening_input(given, measure, features))
            if (whitening := self.whitenings.get(measure.name))
            else given.measure_features(measure, features)
            for measure in given.active_measures
        ]
        return np.hstack(parts) if len(parts) > 1 else np.ascontiguousarray(parts[0])

    def neighbour_distances(
        self, own: np.ndarray, theirs: np.ndarray, slots: np.ndarray
    ) -> np.ndarray:
        """The distance from whitened row own[i] to each of theirs[slots[i]]."""
        askers = np.repeat(np.arange(len(slots)), slots.shape[1])
        found = self.fused.paired_distances(own, theirs, askers, slots.ravel().astype(np.int64))
        return found.reshape(slots.shape)
