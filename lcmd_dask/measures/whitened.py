"""The metric that the `auto` preset learns from the graph: each measure's vectors, whitened."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from lcmd_dask.kernels.whitening import in_panels, project, unit_rows
from lcmd_dask.measures.fused import FusedMetric
from lcmd_dask.measures.measure import DIRECTION_METRICS, Measure
from lcmd_dask.measures.vectors import fold

WIDEST_UNFOLDED = 4096


def whitened_measures(fused: FusedMetric) -> list[Measure]:
    """Those that compare by a dot product, unless the others cannot cheaply be compared again."""
    if fused.costly or not all(measure.has_features for measure in fused.measures):
        return []
    return [m for m in fused.active if m.metric in ("euclidean", *DIRECTION_METRICS)]


def vectors_of(fused: FusedMetric, measure: Measure, features: np.ndarray) -> np.ndarray:
    """What a measure's whitening is applied to."""
    return fold(fused.part(measure, features), WIDEST_UNFOLDED)


def whiten(measure: Measure, vectors: np.ndarray, panels: np.ndarray, width: int) -> np.ndarray:
    rows = project(vectors, panels)[:, :width]
    rows = unit_rows(rows) if measure.metric in DIRECTION_METRICS else rows
    rows[np.isnan(vectors[:, 0])] = np.nan
    return rows


class WhitenedMetric:
    """`matrices` has an affine map for some measures, by name, and `scales` their typical distance.

    `fused` compares the rows that `whitened` returns. The other measures stay as they are.
    """

    def __init__(
        self, given: FusedMetric, matrices: Mapping[str, np.ndarray], scales: Mapping[str, float]
    ) -> None:
        self._given = given
        self._panels = {name: in_panels(matrix) for name, matrix in matrices.items()}
        measures: Sequence[Measure] = [
            Measure(m.name, "euclidean", matrices[m.name].shape[1], 0, 1, scale, scale, m.weight)
            if (scale := scales.get(m.name))
            else m
            for m in given.active
        ]
        # A query may lack any measure but the only one.
        gaps = int(len(given.measures) > 1)
        self.fused = FusedMetric(tuple(replace(measure, missing=gaps) for measure in measures))

    def whitened(self, features: np.ndarray) -> np.ndarray:
        given = self._given
        parts = [
            whiten(m, vectors_of(given, m, features), self._panels[m.name], own.width)
            if m.name in self._panels
            else given.part(m, features)
            for m, own in zip(given.active, self.fused.measures, strict=True)
        ]
        return np.hstack(parts) if len(parts) > 1 else np.ascontiguousarray(parts[0])

    def to_listed(self, own: np.ndarray, theirs: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """The distance from whitened row own[i] to each of theirs[slots[i]]."""
        askers = np.repeat(np.arange(len(slots)), slots.shape[1])
        found = self.fused.paired(own, theirs, askers, slots.ravel().astype(np.int64))
        return found.reshape(slots.shape)
