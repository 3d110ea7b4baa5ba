"""E2LSH hashing, and the ensemble of partitions that its columns give."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lcmd_dask.kernels.jit import kernel

_ROWS_IN_CACHE = 512
_ROWS_FOR_SCALES = 1024
# Standardised values are cut here, so that a far outlier's square still fits in float32.
_FARTHEST = 1e12


def cache_sized_batches(values: np.ndarray) -> Iterator[np.ndarray]:
    """Runs of rows whose projections stay in the processor's cache."""
    return (values[at : at + _ROWS_IN_CACHE] for at in range(0, len(values), _ROWS_IN_CACHE))


@kernel
def _standardise(values: np.ndarray, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
    result = np.empty(values.shape, np.float32)
    for i in range(len(values)):
        for j in range(len(centre)):
            result[i, j] = min(max((values[i, j] - centre[j]) * scale[j], -_FARTHEST), _FARTHEST)
    return result


@dataclass(frozen=True)
class RandomProjector:
    """Centres vectors, gives every view of them the same spread, and projects them."""

    centre: np.ndarray
    scale: np.ndarray
    directions: np.ndarray

    @classmethod
    def fit(
        cls, sample: np.ndarray, widths: Sequence[int], directions: np.ndarray
    ) -> "RandomProjector":
        sample = sample[:_ROWS_FOR_SCALES].astype(np.float64)
        centre = np.median(sample, axis=0)
        spreads = []
        for view in np.split(sample - centre, np.cumsum(widths)[:-1], axis=1):
            radii = np.hypot.reduce(view, axis=1, initial=0)
            spreads.append(np.median(radii[radii > 0]) if radii.any() else 1)
        return cls(centre, np.repeat(1 / np.array(spreads), widths), directions)

    def standardise(self, values: np.ndarray) -> np.ndarray:
        return _standardise(values, self.centre, self.scale)

    def project(self, values: np.ndarray) -> np.ndarray:
        return self.standardise(values) @ self.directions


def gaussian_directions(width: int, count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal((width, count), np.float32)


def orthogonal_directions(width: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Random orthonormal frames side by side, which distort less than independent directions."""
    size = min(width, count)
    frames = np.linalg.qr(rng.standard_normal((-(-count // size), width, size)))[0]
    return np.ascontiguousarray(np.hstack(list(frames))[:, :count], np.float32)


@kernel
def _bucket_numbers(
    projected: np.ndarray, origins: np.ndarray, widths: np.ndarray, count: int
) -> np.ndarray:
    numbers = np.empty(projected.shape, np.int32)
    zero, last = np.float32(0), np.float32(count - 1)
    for i in range(len(projected)):
        for j in range(len(origins)):
            numbers[i, j] = min(max((projected[i, j] - origins[j]) / widths[j], zero), last)
    return numbers


@kernel
def _add_counts(histograms: np.ndarray, numbers: np.ndarray) -> None:
    for i in range(len(numbers)):
        for j in range(numbers.shape[1]):
            histograms[j, np.uint32(numbers[i, j])] += 1


@dataclass(frozen=True)
class HashBuckets:
    """`count` equal buckets on each projection. The two at the ends also hold all beyond."""

    origins: np.ndarray
    widths: np.ndarray
    count: int

    @classmethod
    def fit(cls, projected: np.ndarray, count: int, rng: np.random.Generator) -> "HashBuckets":
        ordered = np.sort(projected[:_ROWS_FOR_SCALES].T)
        outliers = -(-ordered.shape[1] // 100) if ordered.shape[1] > 10 else 0
        low, high = ordered[:, outliers], ordered[:, -1 - outliers]
        reach = np.where(high > low, high - low, np.float32(1))
        widths = 1.5 * reach / count
        return cls(low - reach / 4 - widths * rng.random(len(low), np.float32), widths, count)

    def quantise(self, projected: np.ndarray) -> np.ndarray:
        return _bucket_numbers(projected, self.origins, self.widths, self.count)

    def histograms(self, projected: Iterator[np.ndarray]) -> np.ndarray:
        """Counts of shape (projections, buckets). Those of different rows add exactly."""
        histograms = np.zeros((len(self.origins), self.count), np.int32)
        for piece in projected:
            _add_counts(histograms, self.quantise(piece))
        return histograms


def principal_axes(points: np.ndarray, count: int) -> np.ndarray:
    centred = points - points.mean(axis=0)
    return np.ascontiguousarray(np.linalg.eigh(centred.T @ centred)[1][:, : -count - 1 : -1])
