"""Judge from the lengths of vectors whether they are embeddings, and whether new rows fit them.

A neural network encodes meaning in an embedding's direction, and its length is mostly noise. In
other data, such as measurements or pixels, the origin is arbitrary and length matters. A build that
is given no metric takes the cosine if `are_embeddings` holds, and else the Euclidean distance.

Under the Euclidean distance, a row that is on another scale than the stored ones would match the
wrong items. So a build records its `length_range`, with which later rows are compared.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

# Narrower vectors are never taken for embeddings, and may have any length.
MIN_EMBEDDING_WIDTH = 32

# The tests of `are_embeddings`, in the order of its docstring.
_MIN_DIMENSIONS = 20
_MIN_RADIAL_EXCESS = 1.0  # Isotropic noise gives at most 0.67, the median of |N(0, 1)|.
_MIN_LENGTH_GAP_TIMES_WIDTH = 20
_MIN_LENGTH_GAP_OF_COMPONENTS = 0.15
_MIN_LENGTH_ANGLE_CORRELATION = -0.7
_MAX_COLUMN_CORRELATION = 0.3
_MIN_DISTINCT_VALUES = 64

# A row has unit length if it is this close to 1, which allows for float16.
_UNIT_TOLERANCE = 2e-3
# Unit length shows that a row was normalised if it lies outside the stored range by this factor.
_UNIT_MARGIN = 1.25
# A length is foreign if it lies outside the stored range by this factor.
_FOREIGN_FACTOR = 3
# Fewer rows than this may be outliers, whatever their lengths.
MIN_ROWS_TO_JUDGE = 8


def row_lengths(rows: np.ndarray) -> np.ndarray:
    """Return the rows' Euclidean lengths. They are 0 or infinite if the squares leave float64."""
    return np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64, casting="same_kind"))


def have_unit_length(lengths: Any) -> Any:
    """Return whether a length, or each of an array of lengths, is 1 but for rounding."""
    return abs(lengths - 1) <= _UNIT_TOLERANCE


def are_embeddings(sample: np.ndarray) -> bool:
    """Return whether a sample of rows looks like embeddings whose lengths vary.

    Each row is paired with its nearest by the cosine. All of these must then hold:

    1. The pairs differ in many dimensions. In few, length is too informative to discard.
    2. They differ more in length than along a typical other direction, which noise does not.
    3. They differ enough in length. Narrow vectors and principal components need more, as fewer of
       them are embeddings.
    4. Long rows are not much nearer in angle than short ones. If they are, the noise does not grow
       with the length, so the length is signal.
    5. Adjacent columns are unrelated, unlike those of pixels, spectra and time series.
    6. There are many distinct values, unlike in bits, ratings and small counts.
    """
    # Copies are dropped, because they would be each other's nearest.
    rows = np.array(list({row.tobytes(): row for row in sample if row.any()}.values()))
    if len(rows) < _MIN_DIMENSIONS:
        return False
    # Dividing by the largest value first keeps the squares from overflowing or underflowing.
    peaks = np.abs(rows).max(axis=1)
    directions = rows / peaks[:, None]
    norms = row_lengths(directions)
    directions /= norms[:, None]
    log_lengths = np.log(norms) + np.log(peaks)

    cosines = directions @ directions.T
    np.fill_diagonal(cosines, -np.inf)
    nearest = cosines.argmax(axis=1)
    differences = directions - directions[nearest]
    angles = row_lengths(differences).clip(1e-12)
    differences /= angles[:, None]
    length_gap = np.median(np.abs(log_lengths - log_lengths[nearest]))
    min_gap = _MIN_LENGTH_GAP_TIMES_WIDTH / rows.shape[1]
    if _are_principal_components(directions):
        min_gap = max(min_gap, _MIN_LENGTH_GAP_OF_COMPONENTS)

    # A statistic that is undefined is NaN, and fails its test.
    with np.errstate(all="ignore"):
        products = differences @ differences.T
        dimensions = np.trace(products) ** 2 / np.sum(products**2)
        centred = directions - directions.mean(axis=0)
        column_correlation = np.sum(centred[:, 1:] * centred[:, :-1]) / np.sum(centred**2)
        return bool(
            dimensions >= _MIN_DIMENSIONS
            and length_gap * np.sqrt(dimensions) >= _MIN_RADIAL_EXCESS * np.median(angles)
            and length_gap >= min_gap
            and np.corrcoef(log_lengths, angles)[0, 1] >= _MIN_LENGTH_ANGLE_CORRELATION
            and column_correlation <= _MAX_COLUMN_CORRELATION
            and len(np.unique(rows)) >= _MIN_DISTINCT_VALUES
        )


def _are_principal_components(rows: np.ndarray) -> bool:
    """Return whether nearly every column in the first half varies more than one in the second."""
    variances = rows.var(axis=0)
    half = len(variances) // 2
    return bool(np.mean(variances[:half] > variances[-half:]) > 0.9)


def _are_normalised(rows: np.ndarray) -> np.ndarray:
    """Mark the rows that have unit length, except those that consist of a single 1."""
    is_unit = have_unit_length(row_lengths(rows))
    if np.count_nonzero(is_unit):
        is_unit &= np.count_nonzero(rows, axis=1) > 1
    return is_unit


def keep_usual_normalisation(sample: np.ndarray) -> np.ndarray:
    """Return the normalised rows if they are the majority, and otherwise the other rows."""
    is_normalised = _are_normalised(sample)
    is_majority = 2 * is_normalised.sum() > sample.any(axis=1).sum()
    return sample[is_normalised == is_majority]


def length_range(sample: np.ndarray) -> list[float]:
    """Return the 1st, 50th and 99th percentiles of the lengths of the rows that are not zero.

    The list is empty if there are no such rows.
    """
    lengths = row_lengths(sample)
    lengths = lengths[(lengths > 0) & np.isfinite(lengths)]
    return np.percentile(lengths, [1, 50, 99], method="nearest").tolist() if len(lengths) else []


def differ_in_normalisation(rows: np.ndarray, stored: Sequence[float]) -> np.ndarray:
    """Mark the rows that have unit length where the stored vectors have not, or the reverse.

    `stored` is the `length_range` of those vectors. A zero row is never marked.
    """
    shortest, _, longest = stored
    if have_unit_length(shortest) and have_unit_length(longest):
        lengths = row_lengths(rows)
        return ~have_unit_length(lengths) & (lengths > 0) & np.isfinite(lengths)
    if shortest / _UNIT_MARGIN <= 1 <= longest * _UNIT_MARGIN:
        return np.zeros(len(rows), bool)
    return _are_normalised(rows)


def have_foreign_length(rows: np.ndarray, stored: Sequence[float]) -> np.ndarray:
    """Mark the rows, other than zero, whose lengths lie far outside the range `stored`."""
    shortest, _, longest = stored
    lengths = row_lengths(rows)
    is_short = (lengths > 0) & (lengths < shortest / _FOREIGN_FACTOR)
    return is_short | (lengths > longest * _FOREIGN_FACTOR)


def are_on_another_scale(rows: np.ndarray, stored: Sequence[float], distance: float) -> bool:
    """Return whether most rows seem to be vectors like the stored ones, multiplied by a factor.

    `stored` is the `length_range` of those vectors, and `distance` the typical distance between
    two. A factor changes the distances as well as the lengths, which a distant cluster does not.
    """
    foreign = rows[have_foreign_length(rows, stored)].astype(np.float64)
    if len(foreign) < max(MIN_ROWS_TO_JUDGE, len(rows) / 2):
        return False
    distance_ratio = np.median(row_lengths(np.diff(foreign, axis=0))) / distance
    if np.median(row_lengths(foreign)) > stored[1]:
        return bool(distance_ratio > 2)
    return bool(0 < distance_ratio < 1 / 2)
