"""Learn the directions in which neighbours differ, and shrink them."""

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.simd import HALF_LANES, simd_add_scaled, simd_half_zero, simd_store_scaled

_POWER_ROUNDS = 2


def principal_subspace(rows: np.ndarray, width: int, seed: int) -> np.ndarray:
    """Orthonormal columns that about span the `width` first principal axes."""
    rows = l2_normalise(rows - np.median(rows, axis=0))
    axes = np.random.default_rng(seed).standard_normal((rows.shape[1], width), np.float32)
    for _ in range(_POWER_ROUNDS):
        axes = np.linalg.qr(rows.T @ (rows @ axes))[0]
    return axes


@kernel
def _unit_rows(rows: np.ndarray) -> np.ndarray:
    out = np.empty_like(rows)
    for i in range(len(rows)):
        total = rows.dtype.type(0)
        for j in range(rows.shape[1]):
            total += rows[i, j] * rows[i, j]
        length = max(np.sqrt(total), np.float32(1e-18))
        for j in range(rows.shape[1]):
            out[i, j] = rows[i, j] / length
    return out


def l2_normalise(rows: np.ndarray) -> np.ndarray:
    """A row of zeros stays as it is."""
    return _unit_rows(np.ascontiguousarray(rows))


def split_into_panels(matrix: np.ndarray) -> np.ndarray:
    """The columns in runs of HALF, of shape (runs, rows, HALF), for `project`."""
    padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % HALF_LANES)))
    return np.ascontiguousarray(padded.reshape(len(matrix), -1, HALF_LANES).transpose(1, 0, 2))


@kernel
def project_affine(rows: np.ndarray, panels: np.ndarray) -> np.ndarray:
    """[rows, 1] · matrix. Unlike BLAS, it rounds a row the same whatever rows come with it."""
    runs, (count, width), one = len(panels), rows.shape, np.float32(1)
    out = np.empty((count * runs, HALF_LANES), np.float32)
    for run in range(runs):
        panel = panels[run]
        offset = simd_add_scaled(simd_half_zero(), one, panel, width)
        # Three rows share each load, and their sums still fit in AVX's registers.
        for i in range(0, count - 2, 3):
            first, second, third = offset, offset, offset
            for column in range(width):
                first = simd_add_scaled(first, rows[i, column], panel, column)
                second = simd_add_scaled(second, rows[i + 1, column], panel, column)
                third = simd_add_scaled(third, rows[i + 2, column], panel, column)
            simd_store_scaled(out, i * runs + run, one, first)
            simd_store_scaled(out, (i + 1) * runs + run, one, second)
            simd_store_scaled(out, (i + 2) * runs + run, one, third)
        for i in range(count - count % 3, count):
            total = offset
            for column in range(width):
                total = simd_add_scaled(total, rows[i, column], panel, column)
            simd_store_scaled(out, i * runs + run, one, total)
    return out.reshape(count, runs * HALF_LANES)


@kernel
def apply_whitening(rows: np.ndarray, panels: np.ndarray, width: int, unit: bool) -> np.ndarray:
    """The first `width` columns of `project`, perhaps of `unit` length. NaN stays NaN."""
    projected = np.ascontiguousarray(project_affine(rows, panels)[:, :width])
    for i in range(len(rows)):
        for j in range(width if np.isnan(rows[i, 0]) else 0):
            projected[i, j] = np.nan
    return _unit_rows(projected) if unit else projected
