"""SIMD vectors of float32 values for numba kernels, and a few other low-level operations.

Numba keeps an array accumulator in memory, which makes the sparse products of the diffusion three
times slower. The vectors here stay in registers. LLVM splits them to fit SSE, AVX, AVX-512 or NEON.
A *lane* is one element of a vector, and a *panel* is a C-contiguous float32 matrix whose rows are
one vector wide.

Only kernels can call the functions marked `intrinsic`, and none of them checks bounds. Their first
parameter is numba's typing context, which callers leave out.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from lcmd_dask.kernels.jit import intrinsic, kernel

# With 64 lanes in a vector, a comparison of two vectors fits in a 64-bit mask.
LANES = 64
HALF_LANES = LANES // 2

CACHE_LINE_BYTES = 64
# The float32 or int32 values in a cache line, and so the step between prefetches.
VALUES_PER_CACHE_LINE = CACHE_LINE_BYTES // 4

# Smaller magnitudes are stored as zero, because arithmetic on subnormal numbers is a hundred times
# slower on some processors.
_NEGLIGIBLE = 1e-30


class SimdType(types.Type):
    """The numba type of an LLVM vector of `count` elements."""

    def __init__(self, element: ir.Type, count: int) -> None:
        super().__init__(f"Simd({element} x {count})")
        self.vector = ir.VectorType(element, count)


@register_model(SimdType)
class _SimdModel(models.PrimitiveModel):
    """The data model that makes numba pass a `SimdType` by value."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, numba_type.vector)


_FULL = SimdType(ir.FloatType(), LANES)
_HALF = SimdType(ir.FloatType(), HALF_LANES)


def is_float32_matrix(array_type: Any) -> bool:
    """Return whether a numba type is that of a C-contiguous float32 matrix."""
    return array_type.dtype == types.float32 and array_type.ndim == 2 and array_type.layout == "C"


def emit_broadcast(builder: Any, number: Any, vector_type: Any) -> Any:
    """Emit the IR for a vector that has `number` in every lane."""
    first = builder.insert_element(ir.Constant(vector_type, None), number, cgutils.int32_t(0))
    lane_zero = ir.Constant(ir.VectorType(cgutils.int32_t, vector_type.count), None)
    return builder.shuffle_vector(first, first, lane_zero)


def emit_llvm_call(builder: Any, name: str, *values: Any, **options: Any) -> Any:
    """Emit a call to the float32 function `llvm.<name>`, which returns its first argument's type.

    The type of the last of the `values` selects the scalar or the vector version.
    """
    operand_type = values[-1].type
    suffix = f"v{operand_type.count}f32" if isinstance(operand_type, ir.VectorType) else "f32"
    signature = ir.FunctionType(values[0].type, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, values, **options)


def _emit_row_pointer(
    context: Any, builder: Any, panel_type: Any, panel: Any, row: Any, vector_type: Any
) -> Any:
    data = context.make_array(panel_type)(context, builder, panel).data
    return builder.gep(builder.bitcast(data, vector_type.as_pointer()), [row])


@intrinsic
def simd_zero(_: Any) -> Any:
    """Return a vector of `LANES` zeros."""
    return _FULL(), lambda *_: ir.Constant(_FULL.vector, [0.0] * LANES)


@intrinsic
def simd_half_zero(_: Any) -> Any:
    """Return a vector of `HALF_LANES` zeros, to start a sum over a panel of that width."""
    return _HALF(), lambda *_: ir.Constant(_HALF.vector, [0.0] * HALF_LANES)


@intrinsic
def simd_broadcast(_: Any, number: Any) -> Any:
    """Return a vector that has `number` in each of its `LANES` lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_broadcast(builder, arguments[0], _FULL.vector)

    return _FULL(types.float32), generate


@intrinsic
def simd_load(_: Any, values: Any, start: Any) -> Any:
    """Return values.flat[start : start + LANES], which must lie within the array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, start = arguments
        data = context.make_array(signature.args[0])(context, builder, values).data
        pointer = builder.bitcast(builder.gep(data, [start]), _FULL.vector.as_pointer())
        return builder.load(pointer, align=4)

    is_supported = values.dtype == types.float32 and values.layout == "C"
    return (_FULL(values, types.intp), generate) if is_supported else None


@intrinsic
def simd_add_scaled(_: Any, total: Any, weight: Any, panel: Any, row: Any) -> Any:
    """Return total + weight · panel[row], for a panel as wide as the vector `total`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, weight, panel, row = arguments
        pointer = _emit_row_pointer(context, builder, signature.args[2], panel, row, total.type)
        values = builder.load(pointer, align=4)
        weights = emit_broadcast(builder, weight, total.type)
        product = builder.fmul(values, weights, flags=["contract"])
        return builder.fadd(total, product, flags=["contract"])

    signature = total(total, types.float32, panel, types.intp)
    return (signature, generate) if is_float32_matrix(panel) else None


@intrinsic
def simd_store_scaled(_: Any, panel: Any, row: Any, factor: Any, values: Any) -> Any:
    """Set panel[row] = factor · values, and flush negligible results to zero."""
    vector_type = values.vector

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        panel, row, factor, values = arguments
        scaled = builder.fmul(values, emit_broadcast(builder, factor, vector_type))
        threshold = ir.Constant(vector_type, [_NEGLIGIBLE] * vector_type.count)
        is_large = builder.fcmp_ordered(">", emit_llvm_call(builder, "fabs", scaled), threshold)
        flushed = builder.select(is_large, scaled, ir.Constant(vector_type, None))
        pointer = _emit_row_pointer(context, builder, signature.args[0], panel, row, vector_type)
        builder.store(flushed, pointer, align=4)
        return context.get_dummy_value()

    signature = types.void(panel, types.intp, types.float32, values)
    return (signature, generate) if is_float32_matrix(panel) else None


@intrinsic
def simd_less_equal(_: Any, first: Any, second: Any) -> Any:
    """Return a 64-bit mask whose bit i is set where first[i] ≤ second[i].

    Looping over a mask's few set bits is several times faster than testing every lane. Find the
    lowest with `count_trailing_zeros`, and clear it with `mask &= mask - 1`.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.fcmp_ordered("<=", *arguments), ir.IntType(LANES))

    return types.uint64(_FULL, _FULL), generate


@intrinsic
def count_trailing_zeros(_: Any, mask: Any) -> Any:
    """Return the position of the lowest set bit. The mask must not be zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zero_is_undefined = cgutils.true_bit
        return builder.cttz(arguments[0], zero_is_undefined)

    return types.uint64(types.uint64), generate


@intrinsic
def prefetch(_: Any, table: Any, row: Any, column: Any) -> Any:
    """Ask the processor to load the cache line of table[row, column], which will be read soon."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        entry = cgutils.get_item_pointer(context, builder, signature.args[0], array, arguments[1:])
        address = builder.bitcast(entry, cgutils.voidptr_t)
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], prototype)
        for_reading, high_locality, data_cache = map(cgutils.int32_t, (0, 3, 1))
        builder.call(function, [address, for_reading, high_locality, data_cache])
        return context.get_dummy_value()

    return types.void(table, types.intp, types.intp), generate


@kernel
def array_sum(values: np.ndarray) -> float:
    """Sum a 1-D array. Numba's own `sum` would make every command import SciPy."""
    total = values.dtype.type(0)
    for i in range(len(values)):
        total += values[i]
    return total
