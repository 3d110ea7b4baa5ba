"""Hash row blocks, sum their bucket histograms, and solve each column's medoids."""

from functools import partial

import numpy as np

from lcmd_dask.compute.runner import Runner
from lcmd_dask.elsc.vectors import MultiViewVectors
from lcmd_dask.kernels.clustering.hashing import (
    HashBuckets,
    PartitionEnsemble,
    RandomProjector,
    cache_sized_batches,
)
from lcmd_dask.kernels.clustering.medoids import column_medoids

_COLUMN_TASKS = 4


def _histograms(
    projector: RandomProjector, buckets: HashBuckets, share: float, values: np.ndarray
) -> np.ndarray:
    if share < 1:
        values = values[np.random.default_rng(0).permutation(len(values)) < share * len(values)]
        values.flags.writeable = False
    return buckets.histograms(map(projector.project, cache_sized_batches(values)))


def _medoids(groups: int, histograms: np.ndarray) -> np.ndarray:
    """A kernel that is itself sent to a worker would be compiled there anew, past its cache."""
    return column_medoids(histograms, groups)


def fit_ensemble(
    runner: Runner,
    vectors: MultiViewVectors,
    projector: RandomProjector,
    buckets: HashBuckets,
    groups: int,
    share: float = 1,
) -> PartitionEnsemble:
    """Steps 2 and 3: hash the vectors, and split each projection column into `groups`.

    Tasks over rows return histograms of shape (columns, buckets), counting a `share` of their
    rows. Tasks over columns then give the medoids, of shape (columns, groups).
    """
    parts = vectors.map(runner, "hash", partial(_histograms, projector, buckets, share))
    histograms = sum(parts, np.zeros(parts[0].shape, np.int64))
    columns = np.array_split(histograms, min(_COLUMN_TASKS, len(histograms)))
    medoids = runner.map("medoids", partial(_medoids, groups), columns)
    return PartitionEnsemble(buckets, np.concatenate(medoids))
