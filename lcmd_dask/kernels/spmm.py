"""Blocked products of a sparse submatrix with a *panel*: one column for each of LANES queries."""

from typing import NamedTuple

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.lanes import (
    LANES,
    add_scaled,
    at_most,
    load,
    lowest_bit,
    prefetch,
    store_scaled,
    zero,
)
from lcmd_dask.kernels.places import Places, slot_of

_CACHE_LINE = 64
_ROWS_AHEAD = 4
_ONE = np.uint64(1)


class Sparse(NamedTuple):
    """A matrix in compressed rows."""

    starts: np.ndarray
    columns: np.ndarray
    weights: np.ndarray


def new_panel(rows: int) -> np.ndarray:
    """Zeros, aligned so that no vector load straddles two cache lines."""
    padded = np.zeros(rows * LANES + _CACHE_LINE, np.float32)
    skip = -padded.ctypes.data % _CACHE_LINE // padded.itemsize
    return padded[skip : skip + rows * LANES].reshape(rows, LANES)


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
        ahead = rows[min(i + _ROWS_AHEAD, len(rows) - 1)]
        for e in range(0, width, _CACHE_LINE // 4):
            prefetch(columns, ahead, e)
            prefetch(weights, ahead, e)
        row_columns, row_weights = columns[rows[i]], weights[rows[i]]
        for e in range(width):
            found[e] = places[slot_of(keys, row_columns[e])]
        for e in range(width):
            inside[e] = row_weights[e] * np.float32(found[e] > 0)
        for start in range(0, width, LANES):
            mask = ~at_most(load(inside, start), zero())
            while mask:
                entry, mask = np.uint64(start) + lowest_bit(mask), mask & (mask - _ONE)
                kept_columns[end], kept_weights[end] = found[entry] - 1, row_weights[entry]
                end += _ONE
        starts[i + 1] = end
    return starts, kept_columns[:end], kept_weights[:end]


def submatrix(
    members: Places, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray
) -> Sparse:
    """Some rows of a matrix of fixed-width rows, with only the members as columns."""
    return Sparse(*_restrict(rows.astype(np.int32), columns, weights, members.keys, members.places))


@kernel
def _transpose(
    starts: np.ndarray, columns: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    ends = np.zeros(len(starts) + 1, np.int64)
    for column in columns:
        ends[np.uint32(column + 2)] += 1
    ends = np.cumsum(ends)
    rows, moved = np.empty_like(columns), np.empty_like(weights)
    for row in range(len(starts) - 1):
        for e in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            slot = np.uint32(columns[e] + 1)
            place = np.uint64(ends[slot])
            ends[slot] += 1
            rows[place], moved[place] = row, weights[e]
    return ends[:-1], rows, moved


def transpose(square: Sparse) -> Sparse:
    return Sparse(*_transpose(*square))


@kernel
def _multiply(
    starts: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    panel: np.ndarray,
    out: np.ndarray,
    factor: float,
    carry: float,
) -> None:
    """out ← factor · (matrix · panel + carry · out)."""
    for row in range(len(starts) - 1):
        total = add_scaled(zero(), carry, out, row) if carry else zero()
        for e in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            total = add_scaled(total, weights[e], panel, columns[e])
        store_scaled(out, row, factor, total)


def multiply(matrix: Sparse, panel: np.ndarray) -> np.ndarray:
    product = new_panel(len(matrix.starts) - 1)
    _multiply(*matrix, panel, product, 1.0, 0.0)
    return product


def power(square: Sparse, panel: np.ndarray, steps: int) -> np.ndarray:
    """squareˢᵗᵉᵖˢ · panel. The given panel is used as scratch space."""
    spare = new_panel(len(panel))
    for _ in range(steps):
        _multiply(*square, panel, spare, 1.0, 0.0)
        panel, spare = spare, panel
    return panel


def unit_panel(rows: int, places: np.ndarray) -> np.ndarray:
    """Column i is 1 at places[i]."""
    panel = new_panel(rows)
    panel[places, np.arange(len(places))] = 1
    return panel


@kernel
def _clenshaw(
    starts: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    panel: np.ndarray,
    older: np.ndarray,
    places: np.ndarray,
    steps: int,
) -> np.ndarray:
    for step in range(steps - 1, -1, -1):
        factor, next_momentum = 1 + step / (step + 3), (step + 1) / (step + 4)
        _multiply(starts, columns, weights, panel, older, factor, -next_momentum / factor)
        panel, older = older, panel
        for lane in range(len(places)):
            panel[places[lane], lane] += 1
    return panel


def summed_walks(square: Sparse, places: np.ndarray, steps: int) -> np.ndarray:
    """Σ xₜ for t = 0…steps, where x₀ is the unit panel of `places` and each step has momentum:

        xₜ₊₁ = (1 + μₜ) · square · xₜ − μₜ · xₜ₋₁,  μₜ = t/(t + 3).

    Clenshaw's recurrence gives the sum with two panels, where adding it up would need three.
    """
    panel = unit_panel(len(square.starts) - 1, places)
    return _clenshaw(*square, panel, new_panel(len(panel)), places.astype(np.int64), steps)
