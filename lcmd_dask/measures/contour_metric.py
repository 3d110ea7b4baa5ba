"""The distance between two shapes, by matching their contours."""

from dataclasses import dataclass

import numpy as np

from lcmd_dask.kernels import matching
from lcmd_dask.measures.vectors import EUCLIDEAN_METRIC
from lcmd_dask.tuning import TUNING

# The first harmonic of each band. Higher ones shift as a contour stretches, so they are pooled.
_BANDS = (0, 1, 2, 3, 4, 6, 9, 14)
# Added to each variety, because a circle has none.
_LEAST_VARIETY = 0.05
# Makes the whole-shape vector count about as much in the embedding as in the distance.
_VECTOR_GAIN = 4
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class ContourMetric:
    """√(matching cost / variety of both shapes), plus the distance of any whole-shape vectors.

    A shape's *variety* is the variance of its point features. Plain shapes match everything
    cheaply, and dividing by it stops them from leading every list.

    The sum is squared, which sets near shapes apart for the diffusion, and levels off at 1 beyond
    `unrelated`, so that one measure's failure cannot outvote another's good match.

    A row holds the packed point features, the variety, and then the whole-shape vector.
    """

    point_count: int
    feature_count: int
    skip_cost: float
    saturation_distance: float
    vector_width: int = 0
    is_expensive = True

    @property
    def width(self) -> int:
        return self._variety_at + 1 + self.vector_width

    @property
    def band(self) -> int:
        return self.point_count // 8

    @property
    def _variety_at(self) -> int:
        return matching.packed_contour_width(self.point_count, self.feature_count)

    def pack_row(self, features: np.ndarray, vector: np.ndarray | tuple[()] = ()) -> np.ndarray:
        variety = features.var(axis=0).sum() + _LEAST_VARIETY
        return np.concatenate(
            [matching.pack_contour_features(features), [variety], vector], dtype=np.float32
        )

    def pairwise_distances(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        symmetric = a is b
        a, b = self._checked(a), self._checked(b)
        distances = np.zeros((len(a), len(b)), np.float32)
        step = max(1, TUNING.contour_pairs_per_batch // max(1, len(b)))
        for start in range(0, len(a), step):
            wanted = np.ones(distances[start : start + step].shape, bool)
            rows, columns = np.nonzero(np.triu(wanted, start + 1) if symmetric else wanted)
            rows = rows + start
            distances[rows, columns] = found = self.paired_distances(a, b, rows, columns)
            if symmetric:
                distances[columns, rows] = found
        return distances

    def paired_distances(
        self, a: np.ndarray, b: np.ndarray, rows_a: np.ndarray, rows_b: np.ndarray
    ) -> np.ndarray:
        a, b = self._checked(a), self._checked(b)
        rows_a, rows_b = (np.ascontiguousarray(rows, np.intp) for rows in (rows_a, rows_b))
        at = self._variety_at
        # Indexing here first also refuses a row that the kernel would read out of bounds.
        variety = a[rows_a, at] + b[rows_b, at]
        costs = matching.match_contours(
            a, b, rows_a, rows_b, self.point_count, self.feature_count, self.skip_cost, self.band
        )
        distances = np.sqrt(costs / variety)
        if self.vector_width:
            left, right = (np.ascontiguousarray(rows[:, at + 1 :]) for rows in (a, b))
            distances += EUCLIDEAN_METRIC.paired_distances(left, right, rows_a, rows_b)
        squares = np.square(distances / np.float32(self.saturation_distance))
        return squares / np.sqrt(1 + np.square(squares))

    def embed(self, a: np.ndarray) -> np.ndarray:
        """The strength of each feature in bands of harmonics along the contour, and the vector.

        Neither the starting point nor a mirror changes them.
        """
        vectors = np.empty((len(a), len(_BANDS) * self.feature_count), np.float32)
        for start in range(0, len(a), _ROWS_AT_ONCE):
            block = slice(start, start + _ROWS_AT_ONCE)
            features = matching.unpack_contour_features(
                a[block], self.point_count, self.feature_count
            )
            power = np.abs(np.fft.rfft(features, axis=1, norm="forward")) ** 2
            bands = np.add.reduceat(power, _BANDS, axis=1)
            # Less than a square root, or the first harmonics would drown the rest.
            vectors[block] = bands.reshape(len(features), -1) ** 0.3
        return np.hstack([vectors, _VECTOR_GAIN * a[:, self._variety_at + 1 :]])

    def _checked(self, rows: np.ndarray) -> np.ndarray:
        if rows.shape[1:] != (self.width,):
            raise ValueError(f"expected rows of width {self.width}, got shape {rows.shape}")
        return np.ascontiguousarray(rows, np.float32)
