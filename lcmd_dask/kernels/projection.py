"""Linear maps of vectors: normalisation, principal axes, and a reproducible affine projection.

lcmd/whitening.py learns an affine map for each measure, and the kernels here apply it. They avoid
BLAS, whose rounding depends on the shapes of the matrices, so that a query's result is bit for bit
the same in a batch of any size.
"""

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.simd import HALF_LANES, simd_add_scaled, simd_half_zero, simd_store_scaled

# Rounds of power iteration. Few are enough, because the axes need only be approximate.
_POWER_ROUNDS = 2


@kernel
def _normalise_rows(rows: np.ndarray) -> np.ndarray:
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
    """Return the rows scaled to unit length. A row of zeros stays as it is."""
    return _normalise_rows(np.ascontiguousarray(rows))


def principal_subspace(rows: np.ndarray, width: int, seed: int) -> np.ndarray:
    """Return `width` orthonormal columns that roughly span the rows' first principal axes.

    The rows are centred on their median and normalised, so that outliers count no more than others.
    """
    rows = l2_normalise(rows - np.median(rows, axis=0))
    axes = np.random.default_rng(seed).standard_normal((rows.shape[1], width), np.float32)
    for _ in range(_POWER_ROUNDS):
        axes = np.linalg.qr(rows.T @ (rows @ axes))[0]
    return axes


def split_into_panels(matrix: np.ndarray) -> np.ndarray:
    """Cut a matrix into *panels* of `HALF_LANES` columns, the last one padded with zeros.

    The result has shape (panels, rows, HALF_LANES), so a panel's row is one SIMD vector.
    """
    padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % HALF_LANES)))
    return np.ascontiguousarray(padded.reshape(len(matrix), -1, HALF_LANES).transpose(1, 0, 2))


@kernel
def project_affine(rows: np.ndarray, panels: np.ndarray) -> np.ndarray:
    """Return rows · M[:-1] + M[-1], where `panels` is `split_into_panels(M)`.

    `rows` has shape (n, d), and M has d + 1 rows. The result includes the columns of padding.
    """
    n_panels = len(panels)
    n_rows, n_dimensions = rows.shape
    one = np.float32(1)
    out = np.empty((n_rows * n_panels, HALF_LANES), np.float32)
    for p in range(n_panels):
        panel = panels[p]
        offset = simd_add_scaled(simd_half_zero(), one, panel, n_dimensions)  # M[-1]
        # Each load from the panel serves three rows, whose sums still fit in AVX's registers.
        for i in range(0, n_rows - 2, 3):
            first, second, third = offset, offset, offset
            for column in range(n_dimensions):
                first = simd_add_scaled(first, rows[i, column], panel, column)
                second = simd_add_scaled(second, rows[i + 1, column], panel, column)
                third = simd_add_scaled(third, rows[i + 2, column], panel, column)
            simd_store_scaled(out, i * n_panels + p, one, first)
            simd_store_scaled(out, (i + 1) * n_panels + p, one, second)
            simd_store_scaled(out, (i + 2) * n_panels + p, one, third)
        for i in range(n_rows - n_rows % 3, n_rows):
            total = offset
            for column in range(n_dimensions):
                total = simd_add_scaled(total, rows[i, column], panel, column)
            simd_store_scaled(out, i * n_panels + p, one, total)
    return out.reshape(n_rows, n_panels * HALF_LANES)


@kernel
def apply_whitening(
    rows: np.ndarray, panels: np.ndarray, width: int, unit_length: bool
) -> np.ndarray:
    """Return the first `width` columns of `project_affine`, normalised if `unit_length`.

    A row that starts with NaN, which marks a missing measure, gives a row of NaN.
    """
    projected = np.ascontiguousarray(project_affine(rows, panels)[:, :width])
    for i in range(len(rows)):
        if np.isnan(rows[i, 0]):
            for j in range(width):
                projected[i, j] = np.nan
    return _normalise_rows(projected) if unit_length else projected
