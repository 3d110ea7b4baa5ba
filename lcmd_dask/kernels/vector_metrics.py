"""The metrics that compare vectors. To add one, write its term and list it in `VECTOR_METRICS`.

Every metric has the form d(x, y) = finish(Σⱼ term(xⱼ, yⱼ)). `term` and `finish` are plain Python
functions, which kernels/distances.py calls with symbolic values to turn them into SIMD code. They
may use numbers, + − * /, `abs`, and ** with an exponent of 0.5 or a positive integer. They cannot
compare or branch.

A metric's entry also holds everything else that differs between metrics: which rows it accepts,
how they are normalised and stored, and how they are embedded for the approximate search.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np


def _unchanged(value: Any) -> Any:
    return value


class Requirement(NamedTuple):
    """A condition on input rows: a function that marks the bad rows, and the error's text."""

    find_violations: Callable[[np.ndarray], Any]
    message: str


@dataclass(frozen=True)
class VectorMetric:
    """The definition of a metric on vectors. Only `term` is required.

    Attributes
    ----------
    term
        The contribution of one column. It must be symmetric, not negative, and 0 for equal values.
    finish
        The function that turns the sum of the terms into the distance.
    aliases
        Other names that users may give, in lower case and without spaces, hyphens or underscores.
    requirement
        A condition that input rows must meet, besides being finite.
    normalise
        A function that changes float64 input rows in place before they are stored.
    embed
        A map from stored rows to float32 points whose Euclidean neighbours are roughly their
        neighbours under this metric. The approximate search groups those points into cells.
    degree
        The power p for which d(cx, cy) = cᵖ d(x, y) between normalised rows, if there is one. Rows
        are then rescaled to suit float32 before they are stored. Otherwise they keep their scale.
    translation_invariant
        Whether d(x + t, y + t) = d(x, y) between normalised rows. If the metric also has a
        `degree`, rows are centred before they are stored, which keeps more of their digits.
    binary
        Whether rows are bits, which the input may pack eight to a byte.
    reported_factor
        What the computed distance is multiplied by when it is reported in the input's units.
    """

    term: Callable[[Any, Any], Any]
    finish: Callable[[Any], Any] = _unchanged
    aliases: tuple[str, ...] = ()
    requirement: Requirement | None = None
    normalise: Callable[[np.ndarray], None] | None = None
    embed: Callable[[np.ndarray], np.ndarray] = _unchanged
    degree: int | None = None
    translation_invariant: bool = False
    binary: bool = False
    reported_factor: float = 1

    @cached_property
    def kind(self) -> int:
        """The number by which kernels select this metric's formula."""
        return FORMULAS.index((self.term, self.finish))

    @property
    def is_euclidean(self) -> bool:
        """Whether the distance is a function of the Euclidean distance between stored rows."""
        return self.term is _squared_difference


def _squared_difference(x: Any, y: Any) -> Any:
    return (x - y) ** 2


def _absolute_difference(x: Any, y: Any) -> Any:
    return abs(x - y)


def _chi_squared_term(x: Any, y: Any) -> Any:
    # The tiny constant makes a bin that is empty in both histograms count as 0.
    return (x - y) ** 2 / (x + y + 1e-30)


def _square_root(total: Any) -> Any:
    return total**0.5


def _halve(total: Any) -> Any:
    return total * 0.5


def _scale_to_unit_length(rows: np.ndarray) -> None:
    # Dividing by the largest value first keeps the squares from overflowing or underflowing.
    rows /= np.abs(rows).max(axis=1, keepdims=True)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)


def _centre_and_scale(rows: np.ndarray) -> None:
    rows -= rows.mean(axis=1, keepdims=True)
    _scale_to_unit_length(rows)


def _has_non_byte(rows: np.ndarray) -> Any:
    is_byte = (rows == np.rint(rows)) & (rows >= -128) & (rows <= 255)
    return ~is_byte.all(axis=1)


VECTOR_METRICS = {
    "euclidean": VectorMetric(
        _squared_difference, _square_root, aliases=("l2",), degree=1, translation_invariant=True
    ),
    # Between unit vectors, half the squared distance is 1 − cos.
    "cosine": VectorMetric(
        _squared_difference,
        _halve,
        requirement=Requirement(
            lambda rows: ~rows.any(axis=1), "is all zeros, so it has no cosine distance"
        ),
        normalise=_scale_to_unit_length,
        degree=2,
        translation_invariant=True,
    ),
    "correlation": VectorMetric(
        _squared_difference,
        _halve,
        requirement=Requirement(
            lambda rows: (rows == rows[:, :1]).all(axis=1), "is constant, so it has no correlation"
        ),
        normalise=_centre_and_scale,
        degree=2,
        translation_invariant=True,
    ),
    "cityblock": VectorMetric(
        _absolute_difference, aliases=("l1", "manhattan"), degree=1, translation_invariant=True
    ),
    # Between rows of bits, the squared distance is the Hamming distance. It is halved only to share
    # the cosine's formula, which can be computed quickly by a matrix product.
    "hamming": VectorMetric(
        _squared_difference,
        _halve,
        requirement=Requirement(
            _has_non_byte, "has a value that is neither a bit nor a byte of packed bits"
        ),
        binary=True,
        reported_factor=2,
    ),
    "chi2": VectorMetric(
        _chi_squared_term,
        _halve,
        aliases=("chisquare", "chisquared", "χ²"),
        requirement=Requirement(
            lambda rows: (rows < 0).any(axis=1), "has a negative value, and χ² compares histograms"
        ),
        # The squared distance between square-rooted rows is within a factor of two of χ².
        embed=np.sqrt,
        degree=1,
    ),
}

# The distinct (term, finish) pairs. Code is generated once for each.
FORMULAS = list(dict.fromkeys((metric.term, metric.finish) for metric in VECTOR_METRICS.values()))
