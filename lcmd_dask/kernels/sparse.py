"""Blocked products of a sparse submatrix with a *panel*: one column for each of LANES queries."""

from typing import Any, NamedTuple

import numpy as np

from lcmd_dask.kernels.hashtable import RowHashMap, find_slot
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.simd import (
    HALF_LANES,
    LANES,
    count_trailing_zeros,
    prefetch,
    simd_add_scaled,
    simd_half_zero,
    simd_less_equal,
    simd_load,
    simd_store_scaled,
    simd_zero,
)

_CACHE_LINE = 64
_ROWS_AHEAD = 4
# Marks of the members' low bits turn most other rows away, and fit in the first-level cache.
_MARKS = 1 << 15
_ONE = np.uint64(1)


class CsrMatrix(NamedTuple):
    """A matrix in compressed rows."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray


@kernel
def _empty_panel(rows: int, lanes: int) -> np.ndarray:
    """Aligned so that no vector load straddles two cache lines."""
    padded = np.empty(rows * lanes + _CACHE_LINE, np.float32)
    skip = (_CACHE_LINE - np.int64(padded.ctypes.data % _CACHE_LINE)) // padded.itemsize
    return padded[skip : skip + rows * lanes].reshape(rows, lanes)


@kernel
def new_panel(rows: int) -> np.ndarray:
    panel = _empty_panel(rows, LANES)
    panel[:] = 0
    return panel


@kernel
def scatter_to_panel(rows: int, places: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Column i has values[i] at places[i], summed where those repeat."""
    panel = new_panel(rows)
    for lane in range(len(places)):
        for e in range(places.shape[1]):
            panel[places[lane, e], lane] += values[lane, e]
    return panel


@kernel
def _look_ahead(rows: np.ndarray, i: int, columns: np.ndarray, weights: np.ndarray) -> None:
    ahead = rows[min(i + _ROWS_AHEAD, len(rows) - 1)]
    for e in range(0, columns.shape[1], _CACHE_LINE // 4):
        prefetch(columns, ahead, e)
        prefetch(weights, ahead, e)


@kernel
def _restrict(
    rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, keys: np.ndarray, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    starts = np.zeros(len(rows) + 1, np.int64)
    width = columns.shape[1]
    kept_columns = np.empty(len(rows) * width, np.int32)
    kept_weights = np.empty(len(kept_columns), np.float32)
    found, inside = np.empty(width, np.int32), np.zeros(width + LANES, np.float32)
    end = np.uint64(0)
    for i in range(len(rows)):
        _look_ahead(rows, i, columns, weights)
        row_columns, row_weights = columns[rows[i]], weights[rows[i]]
        for e in range(width):
            found[e] = places[find_slot(keys, row_columns[e])]
        for e in range(width):
            inside[e] = row_weights[e] * np.float32(found[e] > 0)
        for start in range(0, width, LANES):
            mask = ~simd_less_equal(simd_load(inside, start), simd_zero())
            while mask:
                entry, mask = np.uint64(start) + count_trailing_zeros(mask), mask & (mask - _ONE)
                kept_columns[end], kept_weights[end] = found[entry] - 1, row_weights[entry]
                end += _ONE
        starts[i + 1] = end
    return starts, kept_columns[:end], kept_weights[:end]


def extract_submatrix(
    members: RowHashMap, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray
) -> CsrMatrix:
    """Some rows of a matrix of fixed-width rows, with only the members as columns."""
    return CsrMatrix(
        *_restrict(np.asarray(rows, np.int32), columns, weights, members.keys, members.positions)
    )


@kernel
def _transpose(
    starts: np.ndarray, columns: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    ends = np.zeros(len(starts) + 1, np.int64)
    for column in columns:
        ends[np.uint32(column + 2)] += 1
    for row in range(1, len(ends)):
        ends[row] += ends[row - 1]
    rows, moved = np.empty_like(columns), np.empty_like(weights)
    for row in range(len(starts) - 1):
        for e in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            slot = np.uint32(columns[e] + 1)
            place = np.uint64(ends[slot])
            ends[slot] += 1
            rows[place], moved[place] = row, weights[e]
    return ends[:-1], rows, moved


def transpose_csr(square: CsrMatrix) -> CsrMatrix:
    return CsrMatrix(*_transpose(*square))


@kernel
def _multiply(
    matrix: tuple[np.ndarray, ...],
    panel: np.ndarray,
    out: np.ndarray,
    factor: float,
    carry: float,
    nothing: Any,
) -> None:
    """out ← factor · (matrix · panel + carry · out). `nothing` is zero in each of their lanes."""
    starts, columns, weights = matrix
    for row in range(len(starts) - 1):
        total = simd_add_scaled(nothing, carry, out, row) if carry else nothing
        for e in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            total = simd_add_scaled(total, weights[e], panel, columns[e])
        simd_store_scaled(out, row, factor, total)


@kernel
def _product(
    starts: np.ndarray, columns: np.ndarray, weights: np.ndarray, panel: np.ndarray, out: np.ndarray
) -> np.ndarray:
    _multiply((starts, columns, weights), panel, out, 1.0, 0.0, simd_zero())
    return out


def multiply_panel(matrix: CsrMatrix, panel: np.ndarray) -> np.ndarray:
    return _product(*matrix, panel, _empty_panel(len(matrix.indptr) - 1, LANES))


@kernel
def _restricted_product(
    rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, table: tuple, panel: np.ndarray
) -> np.ndarray:
    (members, keys, places), out = table, _empty_panel(len(rows), LANES)
    marks, likely = np.zeros(_MARKS, np.uint8), np.empty(columns.shape[1] + 1, np.uint32)
    for member in members:
        marks[member & (_MARKS - 1)] = 1
    for i in range(len(rows)):
        _look_ahead(rows, i, columns, weights)
        row_columns, row_weights, count = columns[rows[i]], weights[rows[i]], np.uint64(0)
        for e in range(len(row_columns)):
            likely[count] = e
            count += np.uint64(marks[row_columns[e] & (_MARKS - 1)])
        total = simd_zero()
        for j in range(count):
            place = places[find_slot(keys, row_columns[likely[j]])]
            weight = row_weights[likely[j]] * np.float32(place > 0)
            total = simd_add_scaled(total, weight, panel, max(place - 1, 0))
        simd_store_scaled(out, i, 1.0, total)
    return out


def multiply_submatrix(
    members: RowHashMap,
    rows: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    panel: np.ndarray,
) -> np.ndarray:
    """`multiply` by a `submatrix` that is never made."""
    table = members.members, members.keys, members.positions
    return _restricted_product(np.asarray(rows, np.int32), columns, weights, table, panel)


def apply_matrix_power(square: CsrMatrix, panel: np.ndarray, steps: int) -> np.ndarray:
    """squareˢᵗᵉᵖˢ · panel. The given panel is used as scratch space."""
    spare = new_panel(len(panel))
    for _ in range(steps):
        panel, spare = _product(*square, panel, spare), panel
    return panel


def one_hot_panel(rows: int, places: np.ndarray) -> np.ndarray:
    """Column i is 1 at places[i]."""
    return scatter_to_panel(rows, places[:, None], np.ones((len(places), 1), np.float32))


@kernel
def _clenshaw(
    starts: np.ndarray, columns: np.ndarray, weights: np.ndarray, places: np.ndarray, steps: int
) -> np.ndarray:
    rows = len(starts) - 1
    sums, panel, older = (
        _empty_panel(rows, LANES),
        _empty_panel(rows, HALF_LANES),
        _empty_panel(rows, HALF_LANES),
    )
    # Half of the lanes at a time, so that both panels stay in the second-level cache.
    for first in range(0, LANES, HALF_LANES):
        some, panel[:], older[:] = places[first : first + HALF_LANES], 0, 0
        for lane in range(len(some)):
            panel[some[lane], lane] = 1
        for step in range(steps - 1, -1, -1):
            factor, next_momentum = 1 + step / (step + 3), (step + 1) / (step + 4)
            carry = -next_momentum / factor
            _multiply((starts, columns, weights), panel, older, factor, carry, simd_half_zero())
            panel, older = older, panel
            for lane in range(len(some)):
                panel[some[lane], lane] += 1
        for row in range(rows):
            for lane in range(HALF_LANES):
                sums[row, first + lane] = panel[row, lane]
    return sums


def sum_walk_steps(square: CsrMatrix, places: np.ndarray, steps: int) -> np.ndarray:
    """Σ xₜ for t = 0…steps, where x₀ is the unit panel of `places` and each step has momentum:

        xₜ₊₁ = (1 + μₜ) · square · xₜ − μₜ · xₜ₋₁,  μₜ = t/(t + 3).

    Clenshaw's recurrence gives the sum with two panels, where adding it up would need three.
    """
    return _clenshaw(*square, places.astype(np.int64), steps)
