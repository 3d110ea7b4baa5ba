"""The metric that the `auto` preset learns from the graph: each measure's vectors, whitened."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lcmd_dask.kernels.whitening import apply_whitening, split_into_panels
from lcmd_dask.measures.fused import FusedMetric
from lcmd_dask.measures.measure import Measure
from lcmd_dask.measures.vectors import count_sketch

MAX_UNSKETCHED_WIDTH = 4096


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
