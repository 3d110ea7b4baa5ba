"""Compute distances between float32 vectors, under the metrics of kernels/vector_metrics.py.

`row_distance` is the basic operation. Its code is generated from the metrics' Python formulas, and
an integer `kind` selects one of them at run time, so each kernel is compiled once for all metrics.
The other functions apply it to lists of pairs or to all pairs, and estimate a typical distance.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from lcmd_dask.kernels.jit import intrinsic, kernel
from lcmd_dask.kernels.simd import (
    VALUES_PER_CACHE_LINE,
    emit_llvm_call,
    is_float32_matrix,
    prefetch,
)
from lcmd_dask.kernels.vector_metrics import FORMULAS, VECTOR_METRICS

# Kinds that code refers to by name. HALF_SQUARED is half the squared Euclidean distance, which is
# the cosine distance between unit vectors.
EUCLIDEAN = VECTOR_METRICS["euclidean"].kind
HALF_SQUARED = VECTOR_METRICS["cosine"].kind
CITYBLOCK = VECTOR_METRICS["cityblock"].kind
CHI_SQUARED = VECTOR_METRICS["chi2"].kind

# How many rows ahead a loop over scattered rows prefetches, and how much of each row.
PREFETCH_ROWS = 8
_PREFETCH_COLUMNS = 256
# This many rows of one matrix stay in the processor's cache while the other matrix is scanned.
_ROWS_PER_TILE = 64
# Below this fraction of the squared norms, |a|² + |b|² − 2ab has lost too many digits.
_CANCELLATION = np.float32(1e-2)

# A distance above this many times the median is taken to be a distance to an outlier.
_OUTLIER_MEDIANS = 4
# That median is estimated from at most this many distances.
_MEDIAN_SAMPLE_SIZE = 9973

_SCALAR = ir.FloatType()
_VECTOR = ir.VectorType(_SCALAR, 32)
# These flags let a product and a sum fuse, but not be reordered. An instruction without flags would
# inherit the kernel's fastmath flags, which allow reordering.
_FUSE_ONLY = ["contract"]


class _Symbol:
    """A float32 scalar or vector in LLVM IR, whose operators emit instructions.

    Calling a metric's Python formula with symbols therefore generates its code.
    """

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.value = value

    def _wrap(self, value: Any) -> "_Symbol":
        return _Symbol(self.builder, value)

    def _operand(self, other: Any) -> Any:
        """Return the IR value of a symbol, or a number as a constant of this symbol's type."""
        if isinstance(other, _Symbol):
            return other.value
        if self.value.type == _SCALAR:
            return _SCALAR(float(other))
        return _VECTOR([float(other)] * _VECTOR.count)

    def __add__(self, other: Any) -> "_Symbol":
        return self._wrap(self.builder.fadd(self.value, self._operand(other)))

    def __sub__(self, other: Any) -> "_Symbol":
        return self._wrap(self.builder.fsub(self.value, self._operand(other)))

    def __mul__(self, other: Any) -> "_Symbol":
        return self._wrap(self.builder.fmul(self.value, self._operand(other), flags=_FUSE_ONLY))

    def __truediv__(self, other: Any) -> "_Symbol":
        return self._wrap(self.builder.fdiv(self.value, self._operand(other)))

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Any) -> "_Symbol":
        return self._wrap(self._operand(other)) - self

    def __rtruediv__(self, other: Any) -> "_Symbol":
        return self._wrap(self._operand(other)) / self

    def __neg__(self) -> "_Symbol":
        return self * -1

    def __abs__(self) -> "_Symbol":
        return self._wrap(emit_llvm_call(self.builder, "fabs", self.value))

    def __pow__(self, exponent: float) -> "_Symbol":
        if exponent == 0.5:
            return self._wrap(emit_llvm_call(self.builder, "sqrt", self.value))
        if not isinstance(exponent, int) or exponent < 1:
            raise TypeError("an exponent in a metric's formula must be 0.5 or a positive integer")
        return self if exponent == 1 else self ** (exponent - 1) * self

    def _refuse_test(self, *_: Any) -> NoReturn:
        raise TypeError("a metric's formula cannot compare its values or branch on them")

    # Python's defaults for == and `if` would silently pick one branch for all values.
    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse_test


def _emit_partial_sum(
    builder: Any, term: Callable[..., Any], rows: list[Any], value_type: Any, start: Any, stop: Any
) -> Any:
    """Emit a loop that sums `term` over two rows, read as arrays of `value_type`."""
    total = cgutils.alloca_once_value(builder, value_type(None))
    with cgutils.for_range(builder, stop, start=start) as loop:
        operands = []
        for row in rows:
            pointer = builder.gep(builder.bitcast(row, value_type.as_pointer()), [loop.index])
            operands.append(_Symbol(builder, builder.load(pointer, align=4)))
        new_total = builder.fadd(builder.load(total), term(*operands).value, flags=_FUSE_ONLY)
        builder.store(new_total, total)
    return builder.load(total)


def _emit_sum(builder: Any, term: Callable[..., Any], rows: list[Any], width: Any) -> _Symbol:
    """Emit the sum of `term` over two rows: in SIMD vectors, and then over the columns left."""
    lanes = width.type(_VECTOR.count)
    n_vectors = builder.udiv(width, lanes)
    lane_sums = _emit_partial_sum(builder, term, rows, _VECTOR, start=None, stop=n_vectors)
    tail = _emit_partial_sum(builder, term, rows, _SCALAR, builder.mul(n_vectors, lanes), width)
    # Only this last step may be reordered, which lets LLVM add the lanes as a tree.
    total = emit_llvm_call(builder, "vector.reduce.fadd", tail, lane_sums, fastmath=["reassoc"])
    return _Symbol(builder, total)


@intrinsic
def row_distance(_: Any, kind: Any, a: Any, i: Any, b: Any, j: Any) -> Any:
    """Return the distance from a[i] to b[j], for two C-contiguous float32 matrices of one width.

    Only numba code can call this. The order of the sum is fixed, so a pair's distance never varies.

    It takes row numbers and not rows, because numba counts the references to a view atomically,
    which takes ten times as long as comparing 128 columns.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind, a, i, b, j = arguments
        distance = cgutils.alloca_once(builder, _SCALAR)
        rows = []
        for matrix_type, matrix, row in ((signature.args[1], a, i), (signature.args[3], b, j)):
            array = context.make_array(matrix_type)(context, builder, matrix)
            width = builder.extract_value(array.shape, 1)
            rows.append(builder.gep(array.data, [builder.mul(row, width)]))
        end = builder.append_basic_block()
        switch = builder.switch(kind, end)
        # Each formula is d(x, y) = finish(Σⱼ term(xⱼ, yⱼ)).
        for number, (term, finish) in enumerate(FORMULAS):
            case = builder.append_basic_block()
            switch.add_case(number, case)
            builder.position_at_end(case)
            builder.store(finish(_emit_sum(builder, term, rows, width)).value, distance)
            builder.branch(end)
        builder.position_at_end(end)
        return builder.load(distance)

    signature = types.float32(types.intp, a, types.intp, b, types.intp)
    return (signature, generate) if is_float32_matrix(a) and is_float32_matrix(b) else None


@kernel
def paired_distances(
    kind: int, a: np.ndarray, b: np.ndarray, rows_a: np.ndarray, rows_b: np.ndarray
) -> np.ndarray:
    """Return the distance from a[rows_a[i]] to b[rows_b[i]] for each i."""
    distances = np.empty(len(rows_a), np.float32)
    for i in range(len(rows_a)):
        upcoming = rows_b[min(i + PREFETCH_ROWS, len(rows_b) - 1)]
        for column in range(0, min(b.shape[1], _PREFETCH_COLUMNS), VALUES_PER_CACHE_LINE):
            prefetch(b, upcoming, column)
        distances[i] = row_distance(kind, a, rows_a[i], b, rows_b[i])
    return distances


@kernel
def direct_pairwise_distances(kind: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return all distances, of shape (len(a), len(b)), computed pair by pair.

    Unlike with a BLAS product, the rounding of a distance does not depend on the other rows.
    """
    distances = np.empty((len(a), len(b)), np.float32)
    for start in range(0, len(b), _ROWS_PER_TILE):
        for i in range(len(a)):
            for j in range(start, min(start + _ROWS_PER_TILE, len(b))):
                distances[i, j] = row_distance(kind, a, i, b, j)
    return distances


def compute_pairwise_distances(kind: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return all distances, of shape (len(a), len(b)), by a matrix product if the metric allows.

    Equal rows are at exactly zero.
    """
    if kind not in (EUCLIDEAN, HALF_SQUARED):
        return direct_pairwise_distances(kind, a, b)
    products = a @ b.T
    _products_to_distances(kind, products, a, b)
    return products


@kernel
def _squared_norms(a: np.ndarray) -> np.ndarray:
    norms = np.empty(len(a), np.float32)
    for i in range(len(a)):
        row = a[i]
        total = np.float32(0)
        for j in range(len(row)):
            total += row[j] * row[j]
        norms[i] = total
    return norms


@kernel
def _products_to_distances(kind: int, products: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """Turn a · bᵀ into distances in place, by |a − b|² = |a|² + |b|² − 2ab.

    Pairs that lose too many digits that way are marked with −1, and then computed directly.
    """
    norms_a, norms_b = _squared_norms(a), _squared_norms(b)
    for i in range(len(a)):
        row = products[i]
        norm_a = norms_a[i]
        any_inexact = False
        for j in range(len(row)):
            norms = norm_a + norms_b[j]
            squared = norms - np.float32(2) * row[j]
            is_inexact = squared < _CANCELLATION * norms
            any_inexact |= is_inexact
            distance = np.sqrt(abs(squared)) if kind == EUCLIDEAN else squared * np.float32(0.5)
            row[j] = np.float32(-1) if is_inexact else distance
        if any_inexact:
            for j in range(len(row)):
                if row[j] < 0:
                    row[j] = row_distance(kind, a, i, b, j)


def without_outliers(distances: np.ndarray) -> np.ndarray:
    """Drop NaNs and distances to outliers. `distances` must contain a positive value."""
    positive = distances[distances > 0]
    step = len(positive) // _MEDIAN_SAMPLE_SIZE + 1
    median = np.median(positive[::step].astype(np.float64))
    return distances[distances <= _OUTLIER_MEDIANS * median]


def typical_distance(distances: np.ndarray, *, robust: bool = True) -> float:
    """Return the mean of the distances that are not NaN, or 1 if none is positive.

    If `robust`, distances to outliers are left out too.
    """
    if not (distances > 0).any():
        return 1.0
    values = without_outliers(distances) if robust else distances[~np.isnan(distances)]
    return float(values.clip(0).mean(dtype=np.float64))
