"""Each measure's scale and weight, from a seeded sample of the items."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.ingest.features import Aligned
from lcmd_dask.kernels.weights import SEEDS, Bands, learn_weights, nearest_in, typical
from lcmd_dask.measures.fused import FusedMetric
from lcmd_dask.measures.measure import Measure
from lcmd_dask.measures.vectors import EUCLIDEAN
from lcmd_dask.spans import parts, spans
from lcmd_dask.store import Array
from lcmd_dask.tuning import TUNING

_COSTLY_SAMPLE = 400
_LONE_SAMPLE = 512
SAMPLE_BYTES = 64 << 20
_ROWS_FOR_SPREAD = 256
_BAND_TASKS = 128


def sample_rows(count: int, size: int, seed: int) -> np.ndarray:
    return np.sort(np.random.default_rng(seed).choice(count, min(size, count), replace=False))


@dataclass(frozen=True)
class _OfMatrices:
    matrices: Sequence[Array]
    sample: np.ndarray

    def distances(self) -> tuple[list[np.ndarray], list[float]]:
        """The distances among the sample under each measure, and each embedding's spread."""
        some = parts(self.sample, 256)
        found = [
            np.vstack([each.take(rows)[:, self.sample] for rows in some]) for each in self.matrices
        ]
        return found, [1.0] * len(found)

    def bands(self, rows: range) -> Bands:
        # The matrices are symmetric, and a block of rows is cheaper to read than one of columns.
        for span in spans(rows, 256):
            yield [matrix.read(span)[:, self.sample[SEEDS]].T for matrix in self.matrices]


@dataclass(frozen=True)
class _OfFeatures:
    fused: FusedMetric
    aligned: Aligned
    sample: np.ndarray

    def distances(self) -> tuple[list[np.ndarray], list[float]]:
        fused, features = self.fused, self.aligned.take(self.sample)
        few = features[:: -(-len(features) // _ROWS_FOR_SPREAD)]
        embeddings = (fused.embed_one(measure, few) for measure in fused.measures)
        return (
            [fused.pairwise(measure, features, features) for measure in fused.measures],
            [typical(EUCLIDEAN.between(points, points)) for points in embeddings],
        )

    def bands(self, rows: range) -> Bands:
        seeds = self.aligned.take(self.sample[SEEDS])
        for block in map(self.aligned.read, spans(rows, len(seeds))):
            yield [self.fused.pairwise(measure, seeds, block) for measure in self.fused.measures]


_Sampled = _OfMatrices | _OfFeatures


def _nearest_band(sampled: _Sampled, measures: int, rows: range) -> list[Any]:
    return nearest_in(sampled.bands(rows), measures, len(sampled.sample[SEEDS])).tolist()


def _constants(sampled: _Sampled, robust: bool, learn: bool, bands: Bands) -> dict[str, Any]:
    (distances, spreads), asked = sampled.distances(), []

    def noting() -> Bands:
        asked.append(True)
        yield from bands

    return {
        "scales": [typical(each, robust=robust) for each in distances],
        "largest": [float(np.nan_to_num(each).max()) for each in distances],
        "weights": learn_weights(distances, noting()).tolist() if learn else [],
        "spreads": spreads,
        "needs_bands": bool(asked),
    }


def fit_measures(
    context: BuildContext, measures: Sequence[Measure], rows: Aligned | Sequence[Array], learn: bool
) -> tuple[tuple[Measure, ...], list[float]]:
    """The fitted measures, and the largest distance seen under each, over its scale.

    `rows` are the features, or a matrix for each measure. With `learn`, scales are robust and
    weights that are not given are learnt; otherwise both are as in the paper.
    """
    given, lone, count = context.settings.weights, len(measures) == 1, context.count
    # The robust scale of a lone measure changes no ranking.
    size = _LONE_SAMPLE if learn and lone else TUNING.fusion_sample_size
    seed = context.settings.seed
    sampled: _Sampled
    if isinstance(rows, Aligned):
        costly = (fused := FusedMetric(tuple(measures))).costly
        size = min(size, _COSTLY_SAMPLE if costly else size, SAMPLE_BYTES // (4 * rows.shape[1]))
        sampled = _OfFeatures(fused, rows, sample_rows(count, size, seed))
    else:
        costly, sampled = False, _OfMatrices(rows, sample_rows(count, size, seed))
    fit = partial(_constants, sampled, learn, learn and not (given or lone))
    (found,) = context.map("fit", fit, [()])
    if found["needs_bands"] and count > size and not costly:
        runs = spans(count, max(-(-count // _BAND_TASKS), 2 * context.block))
        bands = context.map("fit", partial(_nearest_band, sampled, len(measures)), runs, "bands")
        nearest = nearest_in(bands, len(measures), len(sampled.sample[SEEDS]))
        (found,) = context.map("fit", fit, [[nearest]], "again")
    weights = np.array(found["weights"] or [given.get(m.name, 1.0) for m in measures])
    fitted = tuple(
        replace(measure, scale=scale, spread=spread, weight=float(weight))
        for measure, scale, spread, weight in zip(
            measures, found["scales"], found["spreads"], weights / weights.sum(), strict=True
        )
    )
    return fitted, np.divide(found["largest"], found["scales"]).tolist()
