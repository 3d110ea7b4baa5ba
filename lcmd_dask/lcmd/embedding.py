"""Diffused vectors: the mean of the whitened vectors that an item's walk visits."""

from functools import partial

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.kernels.projection import l2_normalise
from lcmd_dask.kernels.sparse_rows import weighted_sums
from lcmd_dask.neighbours.items import sample_rows
from lcmd_dask.ranges import split_batches, split_slices
from lcmd_dask.runtime.blocks import iter_halo_batches
from lcmd_dask.store import CachedTable, Snapshot, schema

_ROWS_FOR_MEAN = 1024
_ROWS_IN_CACHE = 512
_READ_BYTES = 8 << 20


def no_embeddings_reason(snapshot: Snapshot) -> str | None:
    if not snapshot.has_features:
        return "it was made from distances or neighbour lists, which hold no vectors"
    if snapshot.fused_metric.is_expensive:
        return "shapes are compared by matching their contours, which are not vectors"
    if schema.WALKS.rows not in snapshot:
        return "`preset='paper'` keeps no walks; index it again without that option"
    return None


def _points(snapshot: Snapshot, features: np.ndarray) -> np.ndarray:
    metric = snapshot.whitened_metric
    return metric.fused.embed(metric.whiten(features))


def _centred(snapshot: Snapshot, mean: np.ndarray, features: np.ndarray) -> np.ndarray:
    points = np.empty((len(features), len(mean)), np.float32)
    for part in split_slices(len(features), _ROWS_IN_CACHE):
        np.subtract(_points(snapshot, features[part]), mean, out=points[part])
    return points


def mean_whitened_vector(snapshot: Snapshot) -> np.ndarray:
    """Of rows of the last build, so that an update moves no vector."""
    features = snapshot[schema.FEATURES]
    sample = sample_rows(snapshot.plan.count, _ROWS_FOR_MEAN, snapshot.settings.seed)
    batches = split_batches(sample, max(_READ_BYTES // features.row_bytes, 1))
    total = sum(_points(snapshot, features.take(b)).sum(axis=0, dtype=float) for b in batches)
    return np.asarray(total / len(sample), np.float32)


class DiffusionEmbedder:
    """Holds up to `budget` bytes of the items' vectors. A `mean` spares reading `mean_whitened_vector`.

    It whitens whole chunks for later calls, unless it is used only `once`.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        budget: int,
        mean: np.ndarray | None = None,
        single_use: bool = False,
    ) -> None:
        if reason := no_embeddings_reason(snapshot):
            raise LcmdError(f"{snapshot.folder.url}: has no diffused vectors, because {reason}")
        self._snapshot, features = snapshot, snapshot[schema.FEATURES]
        mean = mean_whitened_vector(snapshot) if mean is None else mean
        self.width = len(mean)
        self._kept = CachedTable(
            features, 0 if single_use else budget, partial(_centred, snapshot, mean)
        )
        self._most_rows = budget // max(mean.nbytes, features.row_bytes)

    def embed_walks(self, visited: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Unit rows, of shape (walks, width)."""
        sums = np.empty((len(visited), self.width), np.float32)
        for part, halo, slots in iter_halo_batches(visited, self._most_rows, 1):
            kept, places = self._kept.locate(halo)
            sums[part] = weighted_sums(places[slots], weights[part] ** 2, kept)
            del kept
        # Only a walk that ends on the mean, as among equal items, has no direction.
        sums[~sums.any(axis=1), 0] = 1
        return l2_normalise(sums)

    def embed_rows(self, rows: np.ndarray) -> np.ndarray:
        return self.embed_walks(*self._snapshot.lists(schema.WALKS).take(rows))
