"""Each measure's scale and weight, from a seeded sample of the items."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.ingest.features import AlignedFeatures
from lcmd_dask.kernels.weights import (
    SEED_ITEMS,
    DistanceBands,
    learn_measure_weights,
    reduce_bands_to_nearest,
    typical_distance,
)
from lcmd_dask.measures.fused import FusedMetric
from lcmd_dask.measures.measure import Measure
from lcmd_dask.measures.vectors import EUCLIDEAN_METRIC
from lcmd_dask.spans import split_batches, split_range
from lcmd_dask.store import StoreArray
from lcmd_dask.tuning import TUNING

_COSTLY_SAMPLE = 400
_LONE_SAMPLE = 512
MAX_FIT_SAMPLE_BYTES = 64 << 20
_ROWS_FOR_SPREAD = 256
_BAND_TASKS = 128


def sample_rows(count: int, size: int, seed: int) -> np.ndarray:
    return np.sort(np.random.default_rng(seed).choice(count, min(size, count), replace=False))


@dataclass(frozen=True)
class _OfMatrices:
    matrices: Sequence[StoreArray]
    sample: np.ndarray

    def distances(self) -> tuple[list[np.ndarray], list[float]]:
        """The distances among the sample under each measure, and each embedding's spread."""
        some = split_batches(self.sample, 256)
        found = [
            np.vstack([each.take(rows)[:, self.sample] for rows in some]) for each in self.matrices
        ]
        return found, [1.0] * len(found)

    def bands(self, rows: range) -> DistanceBands:
        # The matrices are symmetric, and a block of rows is cheaper to read than one of columns.
        for span in split_range(rows, 256):
            yield [matrix.read(span)[:, self.sample[SEED_ITEMS]].T for matrix in self.matrices]


@dataclass(frozen=True)
class _OfFeatures:
    fused: FusedMetric
    aligned: AlignedFeatures
    sample: np.ndarray

    def distances(self) -> tuple[list[np.ndarray], list[float]]:
        fused, features = self.fused, self.aligned.take(self.sample)
        few = features[:: -(-len(features) // _ROWS_FOR_SPREAD)]
        embeddings = (fused.embed_measure(measure, few) for measure in fused.measures)
        return (
            [
                fused.measure_pairwise_distances(measure, features, features)
                for measure in fused.measures
            ],
            [
                typical_distance(EUCLIDEAN_METRIC.pairwise_distances(points, points))
                for points in embeddings
            ],
        )

    def bands(self, rows: range) -> DistanceBands:
        seeds = self.aligned.take(self.sample[SEED_ITEMS])
        for block in map(self.aligned.read, split_range(rows, len(seeds))):
            yield [
                self.fused.measure_pairwise_distances(measure, seeds, block)
                for measure in self.fused.measures
            ]


_Sampled = _OfMatrices | _OfFeatures


def _nearest_band(sampled: _Sampled, measures: int, rows: range) -> list[Any]:
    return reduce_bands_to_nearest(
        sampled.bands(rows), measures, len(sampled.sample[SEED_ITEMS])
    ).tolist()


def _constants(
    sampled: _Sampled, robust: bool, learn: bool, bands: DistanceBands
) -> dict[str, Any]:
    (distances, spreads), asked = sampled.distances(), []

    def noting() -> DistanceBands:
        asked.append(True)
        yield from bands

    return {
        "scales": [typical_distance(each, robust=robust) for each in distances],
        "largest": [float(np.nan_to_num(each).max()) for each in distances],
        "weights": learn_measure_weights(distances, noting()).tolist() if learn else [],
        "spreads": spreads,
        "needs_bands": bool(asked),
    }


def fit_measures(
    context: BuildContext,
    measures: Sequence[Measure],
    rows: AlignedFeatures | Sequence[StoreArray],
    learn: bool,
) -> tuple[tuple[Measure, ...], list[float]]:
    """The fitted measures, and the largest distance seen under each, over its scale.

    `rows` are the features, or a matrix for each measure. With `learn`, scales are robust and
    weights that are not given are learnt; otherwise both are as in the paper.
    """
    given, lone, count = context.settings.weights, len(measures) == 1, context.n_rows
    # The robust scale of a lone measure changes no ranking.
    size = _LONE_SAMPLE if learn and lone else TUNING.fusion_sample_size
    seed = context.settings.seed
    sampled: _Sampled
    if isinstance(rows, AlignedFeatures):
        costly = (fused := FusedMetric(tuple(measures))).is_expensive
        size = min(
            size, _COSTLY_SAMPLE if costly else size, MAX_FIT_SAMPLE_BYTES // (4 * rows.shape[1])
        )
        sampled = _OfFeatures(fused, rows, sample_rows(count, size, seed))
    else:
        costly, sampled = False, _OfMatrices(rows, sample_rows(count, size, seed))
    fit = partial(_constants, sampled, learn, learn and not (given or lone))
    (found,) = context.map("fit", fit, [()])
    if found["needs_bands"] and count > size and not costly:
        runs = split_range(count, max(-(-count // _BAND_TASKS), 2 * context.block_size))
        bands = context.map("fit", partial(_nearest_band, sampled, len(measures)), runs, "bands")
        nearest = reduce_bands_to_nearest(bands, len(measures), len(sampled.sample[SEED_ITEMS]))
        (found,) = context.map("fit", fit, [[nearest]], "again")
    weights = np.array(found["weights"] or [given.get(m.name, 1.0) for m in measures])
    fitted = tuple(
        replace(measure, scale=scale, spread=spread, weight=float(weight))
        for measure, scale, spread, weight in zip(
            measures, found["scales"], found["spreads"], weights / weights.sum(), strict=True
        )
    )
    return fitted, np.divide(found["largest"], found["scales"]).tolist()
