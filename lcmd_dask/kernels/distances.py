"""The distance between two rows of float32 tables, as one operation of a kernel.

Numba counts references to a view of a row atomically, which takes ten times as long as comparing
128 columns. This takes the tables and the rows' numbers instead.

Distances between float32 vectors.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from lcmd_dask.kernels.jit import intrinsic, kernel
from lcmd_dask.kernels.simd import is_panel, prefetch

EUCLIDEAN, HALF_SQUARED, CITYBLOCK, CHI_SQUARED = range(4)

_FLOAT = ir.FloatType()
_RUN = ir.VectorType(_FLOAT, 32)
_FUSED = ["contract"]

# Below this share of the squared norms, |a|² + |b|² − 2ab has lost too many digits.
_CANCELLATION = np.float32(1e-2)
_ROWS_IN_CACHE = 64
PREFETCH_ROWS = 8
_OUTLIER_MEDIANS = 4


def _call(builder: Any, name: str, *values: Any, **options: Any) -> Any:
    """One of LLVM's own functions, which returns the type of its first argument."""
    suffix = "v32f32" if values[-1].type == _RUN else "f32"
    kind = ir.FunctionType(values[0].type, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.{suffix}")
    return builder.call(function, values, **options)


def _square(builder: Any, x: Any, y: Any) -> Any:
    return builder.fmul(gap := builder.fsub(x, y), gap, flags=_FUSED)


def _magnitude(builder: Any, x: Any, y: Any) -> Any:
    return _call(builder, "fabs", builder.fsub(x, y))


def _relative_square(builder: Any, x: Any, y: Any) -> Any:
    floor = x.type(1e-30 if x.type == _FLOAT else [1e-30] * _RUN.count)
    return builder.fdiv(_square(builder, x, y), builder.fadd(builder.fadd(x, y), floor))


def _sum(builder: Any, term: Callable[..., Any], rows: list[Any], width: Any) -> Any:
    """Of `term` over the columns: a run at a time, and then the rest one by one."""

    def over(kind: Any, start: Any, stop: Any) -> Any:
        total = cgutils.alloca_once_value(builder, kind(None))
        with cgutils.for_range(builder, stop, start) as loop:
            pointers = (builder.bitcast(row, kind.as_pointer()) for row in rows)
            x, y = (builder.load(builder.gep(each, [loop.index]), align=4) for each in pointers)
            added = builder.fadd(builder.load(total), term(builder, x, y), flags=_FUSED)
            builder.store(added, total)
        return builder.load(total)

    runs = builder.udiv(width, size := width.type(_RUN.count))
    sums, rest = over(_RUN, None, runs), over(_FLOAT, builder.mul(runs, size), width)
    return _call(builder, "vector.reduce.fadd", rest, sums, fastmath=["reassoc"])


@intrinsic
def row_distance(_: Any, kind: Any, a: Any, i: Any, b: Any, j: Any) -> Any:
    """From a[i] to b[j]. The order of the sum is fixed, so a pair always has one distance."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind, rows, total = arguments[0], [], cgutils.alloca_once(builder, _FLOAT)
        for place in (1, 3):
            table = context.make_array(signature.args[place])(context, builder, arguments[place])
            width = builder.extract_value(table.shape, 1)
            rows.append(builder.gep(table.data, [builder.mul(arguments[place + 1], width)]))
        switch = builder.switch(kind, end := builder.append_basic_block())
        for number, term in enumerate((_square, _square, _magnitude, _relative_square)):
            switch.add_case(number, block := builder.append_basic_block())
            builder.position_at_end(block)
            found = _sum(builder, term, rows, width)
            if number == EUCLIDEAN:
                found = _call(builder, "sqrt", found)
            elif number != CITYBLOCK:
                found = builder.fmul(found, _FLOAT(0.5))
            builder.store(found, total)
            builder.branch(end)
        builder.position_at_end(end)
        return builder.load(total)

    signature = types.float32(types.intp, a, types.intp, b, types.intp)
    return (signature, generate) if is_panel(a) and is_panel(b) else None


@kernel
def paired_distances(
    kind: int, a: np.ndarray, b: np.ndarray, rows_a: np.ndarray, rows_b: np.ndarray
) -> np.ndarray:
    distances = np.empty(len(rows_a), np.float32)
    for i in range(len(rows_a)):
        ahead = rows_b[min(i + PREFETCH_ROWS, len(rows_b) - 1)]
        for column in range(0, min(b.shape[1], 256), 16):
            prefetch(b, ahead, column)
        distances[i] = row_distance(kind, a, rows_a[i], b, rows_b[i])
    return distances


@kernel
def direct_pairwise_distances(kind: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    distances = np.empty((len(a), len(b)), np.float32)
    for start in range(0, len(b), _ROWS_IN_CACHE):
        for i in range(len(a)):
            for j in range(start, min(start + _ROWS_IN_CACHE, len(b))):
                distances[i, j] = row_distance(kind, a, i, b, j)
    return distances


@kernel
def _squared_norms(a: np.ndarray) -> np.ndarray:
    norms = np.empty(len(a), np.float32)
    for i in range(len(a)):
        row, total = a[i], np.float32(0)
        for j in range(len(row)):
            total += row[j] * row[j]
        norms[i] = total
    return norms


@kernel
def _products_to_distances(kind: int, products: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    norms_a, norms_b = _squared_norms(a), _squared_norms(b)
    for i in range(len(a)):
        row, norm, doubtful = products[i], norms_a[i], False
        for j in range(len(row)):
            norms = norm + norms_b[j]
            squared = norms - np.float32(2) * row[j]
            lost = squared < _CANCELLATION * norms
            doubtful |= lost
            distance = np.sqrt(abs(squared)) if kind == EUCLIDEAN else squared * np.float32(0.5)
            row[j] = np.float32(-1) if lost else distance
        if doubtful:
            for j in range(len(row)):
                if row[j] < 0:
                    row[j] = row_distance(kind, a, i, b, j)


def compute_pairwise_distances(kind: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The (len(a), len(b)) distances. Equal rows are at exactly zero."""
    if kind in (CITYBLOCK, CHI_SQUARED):
        return direct_pairwise_distances(kind, a, b)
    products = a @ b.T
    _products_to_distances(kind, products, a, b)
    return products


def _ordinary(distances: np.ndarray) -> np.ndarray:
    """The known distances, without those to outliers. At least one must be positive."""
    positive = distances[distances > 0]
    middle = np.median(positive[:: len(positive) // 9973 + 1].astype(np.float64))
    return distances[distances <= _OUTLIER_MEDIANS * middle]


def typical_distance(distances: np.ndarray, *, robust: bool = True) -> float:
    """The mean of the known distances; if `robust`, without those to outliers. Never zero."""
    if not (distances > 0).any():
        return 1.0
    values = _ordinary(distances) if robust else distances[~np.isnan(distances)]
    return float(values.clip(0).mean(dtype=np.float64))
