"""A metric's Python formula becomes machine code that computes the same."""

import numba
import numpy as np
import pytest

from lcmd_dask.kernels import distances
from lcmd_dask.kernels.distances import row_distance

# One SIMD vector and a remainder.
ROWS = np.random.default_rng(0).uniform(1, 2, (2, 37)).astype(np.float32)


def compiled_distance(monkeypatch, term, finish):
    monkeypatch.setattr(distances, "FORMULAS", [(term, finish)])
    return numba.njit(lambda rows: row_distance(0, rows, 0, rows, 1))(ROWS)


def test_every_operator_means_what_it_does_in_numpy(monkeypatch):
    def term(x, y):
        return abs(x - y) ** 3 + 2 * (3 - x) / y + 1 / (1 + y) ** 0.5 - (-x) * (y - 1) / 4

    def finish(total):
        return 7 - total**0.5

    expected = finish(term(*ROWS.astype(np.float64)).sum())
    assert compiled_distance(monkeypatch, term, finish) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "term", [lambda x, y: x if x == y else y, lambda x, y: x or y, max, lambda x, y: x**1.5]
)
def test_a_formula_that_cannot_be_traced_is_refused(monkeypatch, term):
    with pytest.raises(TypeError, match="a metric's formula"):
        compiled_distance(monkeypatch, term, abs)
