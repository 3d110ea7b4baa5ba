"""Each measure's scale and weight, from a seeded sample of the items."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.ingest.features import Aligned
from lcmd_dask.kernels.weights import SEEDS, Bands, learn_weights, typical
from lcmd_dask.measures.fused import FusedMetric
from lcmd_dask.measures.measure import Measure
from lcmd_dask.measures.vectors import EUCLIDEAN
from lcmd_dask.spans import parts, spans
from lcmd_dask.store import Array

SAMPLE = 2048
_COSTLY_SAMPLE = 400
_LONE_SAMPLE = 512
SAMPLE_BYTES = 64 << 20
_ROWS_FOR_SPREAD = 256


def sample_rows(count: int, size: int, seed: int) -> np.ndarray:
    return np.sort(np.random.default_rng(seed).choice(count, min(size, count), replace=False))


@dataclass(frozen=True)
class _Sample:
    """The distances among a sample under each measure, and each embedding's spread."""

    distances: list[np.ndarray]
    spreads: list[float]
    bands: Bands


# Takes the most items wanted, and a seed.
_Sampler = Callable[[int, int], _Sample]


def _sample_matrices(matrices: Sequence[Array], size: int, seed: int) -> _Sample:
    count = len(matrices[0])
    rows = sample_rows(count, size, seed)
    # The matrices are symmetric, and a block of rows is cheaper to read than one of columns.
    bands = (
        [matrix.read(span)[:, rows[SEEDS]].T for matrix in matrices]
        for span in (spans(count, 256) if count > len(rows) else ())
    )
    distances = [
        np.vstack([matrix.take(part)[:, rows] for part in parts(rows, 256)]) for matrix in matrices
    ]
    return _Sample(distances, [1.0] * len(matrices), bands)


def _sample_features(
    fused: FusedMetric, aligned: Aligned, count: int, size: int, seed: int
) -> _Sample:
    size = min(size, _COSTLY_SAMPLE if fused.costly else size, SAMPLE_BYTES // (4 * aligned.width))
    features = aligned.take(sample_rows(count, size, seed))
    few = features[:: -(-len(features) // _ROWS_FOR_SPREAD)]
    embeddings = (fused.embed_one(measure, few) for measure in fused.measures)
    seeds = features[SEEDS]
    blocks = (aligned.take(np.asarray(span)) for span in spans(count, len(seeds)))
    bands = (
        [fused.pairwise(measure, seeds, block) for measure in fused.measures] for block in blocks
    )
    return _Sample(
        [fused.pairwise(measure, features, features) for measure in fused.measures],
        [typical(EUCLIDEAN.between(points, points)) for points in embeddings],
        bands if count > size and not fused.costly else (),
    )


def _constants(
    sampler: _Sampler, size: int, seed: int, robust: bool, learn: bool
) -> dict[str, list[float]]:
    sample = sampler(size, seed)
    return {
        "scales": [typical(each, robust=robust) for each in sample.distances],
        "largest": [float(np.nan_to_num(each).max()) for each in sample.distances],
        "weights": learn_weights(sample.distances, sample.bands).tolist() if learn else [],
        "spreads": sample.spreads,
    }


def fit_measures(
    context: BuildContext, measures: Sequence[Measure], rows: Aligned | Sequence[Array], learn: bool
) -> tuple[tuple[Measure, ...], list[float]]:
    """The fitted measures, and the largest distance seen under each, over its scale.

    `rows` are the features, or a matrix for each measure. With `learn`, scales are robust and
    weights that are not given are learnt; otherwise both are as in the paper.
    """
    given, lone = context.settings.weights, len(measures) == 1
    sampler: _Sampler = (
        partial(_sample_features, FusedMetric(tuple(measures)), rows, context.count)
        if isinstance(rows, Aligned)
        else partial(_sample_matrices, rows)
    )
    # The robust scale of a lone measure changes no ranking.
    size, seed = _LONE_SAMPLE if learn and lone else SAMPLE, context.settings.seed
    found = context.once(
        "fit", _constants, sampler, size, seed, learn, learn and not (given or lone)
    )
    weights = np.array(found["weights"] or [given.get(m.name, 1.0) for m in measures])
    fitted = tuple(
        replace(measure, scale=scale, spread=spread, weight=float(weight))
        for measure, scale, spread, weight in zip(
            measures, found["scales"], found["spreads"], weights / weights.sum(), strict=True
        )
    )
    return fitted, np.divide(found["largest"], found["scales"]).tolist()
