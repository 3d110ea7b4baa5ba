"""Turn the descriptors of images, and other measures' features, into vectors that ELSC hashes.

ELSC's hash preserves Euclidean distances. Each measure therefore gives the vectors whose Euclidean
distances follow its own metric (`Metric.embed`): a colour histogram or a network's embedding as it
is, the square roots of a histogram of visual words, or the power spectra along a shape's contour.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from lcmd_dask.clustering.points import HASHABLE_METRICS, MultiViewVectors, VectorView
from lcmd_dask.errors import LcmdError
from lcmd_dask.io.sources import ArraySource, spool_blocks
from lcmd_dask.measures.fusion import FusedMetric
from lcmd_dask.measures.measure import CONTOUR_METRIC, OVERLAP_METRIC, Measure
from lcmd_dask.neighbours.items import sample_rows
from lcmd_dask.ranges import split_batches

log = logging.getLogger(__name__)

# The metrics of vectors that are Euclidean, or nearly so once they are embedded.
_VECTOR_METRICS = (*HASHABLE_METRICS, "hamming", "chi2")
_ROWS_PER_BATCH = 1024


def check_measures_have_vectors(measures: Sequence[Measure], origin: str) -> None:
    """Refuse a measure that ELSC as published cannot hash. `origin` names the inputs."""
    for measure in measures:
        if measure.metric not in (*_VECTOR_METRICS, CONTOUR_METRIC, OVERLAP_METRIC):
            raise LcmdError(
                f"{origin}: ELSC as published hashes images, or vectors under one of the metrics "
                f"{', '.join(_VECTOR_METRICS)}, but {measure.name} has the metric "
                f"{measure.metric}: leave out `preset`, or use `method='graph'`"
            )


def embed_descriptors(
    fused: FusedMetric, read: Callable[[np.ndarray], np.ndarray], count: int, origin: str
) -> MultiViewVectors:
    """Return a view for each active measure of `count` items, held in a temporary file.

    `read` returns the features of the items with the given numbers. An item that lacks a measure
    gets the mean vector, which favours no cluster.
    """
    measures = [replace(measure, missing=1) for measure in fused.active_measures]
    n_missing = np.zeros(len(measures), int)

    def embed(measure: Measure, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_missing = np.isnan(fused.measure_features(measure, features)[:, 0])
        return fused.embed_measure(measure, features), is_missing

    sample = read(sample_rows(count, _ROWS_PER_BATCH, seed=0))
    means = []
    for measure in measures:
        vectors, is_missing = embed(measure, sample)
        means.append(vectors.sum(axis=0) / np.float32(max((~is_missing).sum(), 1)))

    def embed_batch(items: np.ndarray) -> np.ndarray:
        features = read(items)
        parts = []
        for number, measure in enumerate(measures):
            vectors, is_missing = embed(measure, features)
            vectors[is_missing] = means[number]
            n_missing[number] += is_missing.sum()
            parts.append(vectors)
        return np.hstack(parts)

    values = spool_blocks(map(embed_batch, split_batches(np.arange(count), _ROWS_PER_BATCH)))
    views = []
    for measure, mean, n_items in zip(measures, means, n_missing, strict=True):
        views.append(VectorView(origin, len(mean), name=measure.name))
        if n_items:
            log.warning(
                f"{n_items:,} of {count:,} items lack {measure.name}, "
                "and are clustered by their other measures"
            )
    return MultiViewVectors(ArraySource(origin, values.shape, values), tuple(views))
