"""Hash vectors into buckets along random directions: step 2 of ELSC (see elsc.py).

This is Euclidean locality-sensitive hashing (E2LSH). On direction a, the vector x falls into
bucket ⌊(a·x + b) / w⌋, where w is the bucket width and b a random offset. `RandomProjector`
computes a·x, and `HashBuckets` the rest. The ELSC paper gives no w, so it is fitted to a sample.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lcmd_dask.kernels.jit import kernel

# The projections of this many rows fit in the processor's cache.
_ROWS_PER_BATCH = 512
# The most rows from which centres, scales and bucket widths are estimated.
_ROWS_FOR_SCALES = 1024
# Standardised values are clipped to this size, so that an outlier's square still fits in float32.
_MAX_STANDARDISED = 1e12


def cache_sized_batches(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield consecutive batches of rows whose projections fit in the processor's cache."""
    for start in range(0, len(values), _ROWS_PER_BATCH):
        yield values[start : start + _ROWS_PER_BATCH]


def gaussian_directions(width: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw independent standard normal directions, as the columns of a (width, count) matrix."""
    return rng.standard_normal((width, count), np.float32)


def orthogonal_directions(width: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw random orthonormal frames, side by side in a (width, count) matrix.

    They distort distances less than independent directions do.
    """
    frame_size = min(width, count)
    n_frames = math.ceil(count / frame_size)
    frames = np.linalg.qr(rng.standard_normal((n_frames, width, frame_size)))[0]
    return np.ascontiguousarray(np.hstack(list(frames))[:, :count], np.float32)


@dataclass(frozen=True)
class RandomProjector:
    """The map from x to ((x − centre) · scale) @ directions.

    `centre` and `scale` have shape (d,), and `directions` has a column for each direction. The
    field names are keys in saved models.
    """

    centre: np.ndarray
    scale: np.ndarray
    directions: np.ndarray

    @classmethod
    def fit(
        cls, sample: np.ndarray, widths: Sequence[int], directions: np.ndarray
    ) -> "RandomProjector":
        """Centre on the sample's median, and scale each view to a median radius of 1.

        A view is a run of columns that come from one input, and `widths` gives their widths.
        """
        sample = sample[:_ROWS_FOR_SCALES].astype(np.float64)
        centre = np.median(sample, axis=0)
        spreads = []
        for view in np.split(sample - centre, np.cumsum(widths)[:-1], axis=1):
            radii = np.hypot.reduce(view, axis=1, initial=0)
            spreads.append(np.median(radii[radii > 0]) if radii.any() else 1)
        return cls(centre, np.repeat(1 / np.array(spreads), widths), directions)

    def standardise(self, values: np.ndarray) -> np.ndarray:
        """Centre and scale vectors, without projecting them."""
        return _standardise(values, self.centre, self.scale)

    def project(self, values: np.ndarray) -> np.ndarray:
        """Project vectors of shape (n, d) to shape (n, directions)."""
        return self.standardise(values) @ self.directions

    def project_batches(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """Project vectors lazily, one cache-sized batch at a time."""
        return map(self.project, cache_sized_batches(values))


@kernel
def _standardise(values: np.ndarray, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Compute (values − centre) · scale, clipped, as float32 of shape (n, d)."""
    result = np.empty(values.shape, np.float32)
    for i in range(len(values)):
        for j in range(len(centre)):
            scaled = (values[i, j] - centre[j]) * scale[j]
            result[i, j] = min(max(scaled, -_MAX_STANDARDISED), _MAX_STANDARDISED)
    return result


@dataclass(frozen=True)
class HashBuckets:
    """`count` buckets of equal width on each direction. The first and last are open-ended.

    `origins` and `widths` have shape (directions,). The field names are keys in saved models.
    """

    origins: np.ndarray
    widths: np.ndarray
    count: int

    @classmethod
    def fit(cls, projected: np.ndarray, count: int, rng: np.random.Generator) -> "HashBuckets":
        """Span a sample's 1st to 99th percentiles, with a quarter of that range on either side."""
        ordered = np.sort(projected[:_ROWS_FOR_SCALES].T)
        n_rows = ordered.shape[1]
        n_trimmed = math.ceil(n_rows / 100) if n_rows > 10 else 0
        low = ordered[:, n_trimmed]
        high = ordered[:, -1 - n_trimmed]
        span = np.where(high > low, high - low, np.float32(1))
        widths = 1.5 * span / count
        offsets = widths * rng.random(len(low), np.float32)
        return cls(low - span / 4 - offsets, widths, count)

    def quantise(self, projected: np.ndarray) -> np.ndarray:
        """Return the bucket number of every value in an array of shape (n, directions)."""
        return _bucket_numbers(projected, self.origins, self.widths, self.count)

    def histograms(self, batches: Iterator[np.ndarray]) -> np.ndarray:
        """Count the projected rows in each bucket, in an array of shape (directions, buckets).

        The histograms of different rows add up exactly, so tasks can count blocks independently.
        """
        histograms = np.zeros((len(self.origins), self.count), np.int32)
        for projected in batches:
            _add_counts(histograms, self.quantise(projected))
        return histograms


@kernel
def _bucket_numbers(
    projected: np.ndarray, origins: np.ndarray, widths: np.ndarray, count: int
) -> np.ndarray:
    """Compute ⌊(projected − origins) / widths⌋, clipped to 0…count − 1, shape (n, directions)."""
    numbers = np.empty(projected.shape, np.int32)
    zero = np.float32(0)
    last = np.float32(count - 1)
    for i in range(len(projected)):
        for j in range(len(origins)):
            numbers[i, j] = min(max((projected[i, j] - origins[j]) / widths[j], zero), last)
    return numbers


@kernel
def _add_counts(histograms: np.ndarray, numbers: np.ndarray) -> None:
    """Count bucket numbers (n, directions) into histograms (directions, buckets), in place."""
    for i in range(len(numbers)):
        for j in range(numbers.shape[1]):
            histograms[j, np.uint32(numbers[i, j])] += 1
