"""A row of LANES float32 values, held in vector registers.

Numba keeps an array accumulator in memory, which makes the block product three times slower.
The type here is LLVM's generic vector, which it splits to fit SSE, AVX, AVX-512 or NEON.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from lcmd_dask.kernels.jit import intrinsic, kernel

LANES = 64
HALF_LANES = LANES // 2

# Arithmetic on subnormal numbers is a hundred times slower on some processors.
_NEGLIGIBLE = 1e-30


class _LanesType(types.Type):
    def __init__(self, count: int) -> None:
        super().__init__(f"Lanes{count}")
        self.vector = ir.VectorType(ir.FloatType(), count)


_lanes, _half_lanes = _LanesType(LANES), _LanesType(HALF_LANES)
_VECTOR = _lanes.vector


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, numba_type.vector)


def _row_pointer(
    context: Any, builder: Any, panel_type: Any, panel: Any, row: Any, vector: Any
) -> Any:
    data = context.make_array(panel_type)(context, builder, panel).data
    return builder.gep(builder.bitcast(data, vector.as_pointer()), [row])


def is_panel(array: Any) -> bool:
    return array.dtype == types.float32 and array.ndim == 2 and array.layout == "C"


@intrinsic
def simd_zero(_: Any) -> Any:
    return _lanes(), lambda *_: ir.Constant(_VECTOR, [0.0] * LANES)


@intrinsic
def simd_half_zero(_: Any) -> Any:
    """For sums over panels of HALF columns."""
    return _half_lanes(), lambda *_: ir.Constant(_half_lanes.vector, [0.0] * HALF_LANES)


def _everywhere(builder: Any, number: Any, vector: Any = _VECTOR) -> Any:
    first = builder.insert_element(ir.Constant(vector, None), number, cgutils.int32_t(0))
    lane_zero = ir.Constant(ir.VectorType(cgutils.int32_t, vector.count), None)
    return builder.shuffle_vector(first, first, lane_zero)


@intrinsic
def simd_add_scaled(_: Any, total: Any, weight: Any, panel: Any, row: Any) -> Any:
    """total + weight · panel[row], for a panel as wide as the total."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, weight, panel, row = arguments
        pointer = _row_pointer(context, builder, signature.args[2], panel, row, total.type)
        values, weights = builder.load(pointer, align=4), _everywhere(builder, weight, total.type)
        product = builder.fmul(values, weights, flags=["contract"])
        return builder.fadd(total, product, flags=["contract"])

    signature = total(total, types.float32, panel, types.intp)
    return (signature, generate) if is_panel(panel) else None


@intrinsic
def simd_store_scaled(_: Any, panel: Any, row: Any, factor: Any, values: Any) -> Any:
    """panel[row] = factor · values, with negligible values as zero."""
    vector = values.vector

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        panel, row, factor, values = arguments
        values = builder.fmul(values, _everywhere(builder, factor, vector))
        kind, name = ir.FunctionType(vector, [vector]), f"llvm.fabs.v{vector.count}f32"
        fabs = cgutils.get_or_insert_function(builder.module, kind, name)
        negligible = ir.Constant(vector, [_NEGLIGIBLE] * vector.count)
        matters = builder.fcmp_ordered(">", builder.call(fabs, [values]), negligible)
        kept = builder.select(matters, values, ir.Constant(vector, None))
        pointer = _row_pointer(context, builder, signature.args[0], panel, row, vector)
        builder.store(kept, pointer, align=4)
        return context.get_dummy_value()

    signature = types.void(panel, types.intp, types.float32, values)
    return (signature, generate) if is_panel(panel) else None


@intrinsic
def simd_load(_: Any, values: Any, start: Any) -> Any:
    """values[start : start + LANES], which must be within the array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        pointer = builder.bitcast(builder.gep(data, [arguments[1]]), _VECTOR.as_pointer())
        return builder.load(pointer, align=4)

    fits = values.dtype == types.float32 and values.layout == "C"
    return (_lanes(values, types.intp), generate) if fits else None


@intrinsic
def simd_broadcast(_: Any, number: Any) -> Any:
    return _lanes(types.float32), lambda _, builder, __, values: _everywhere(builder, values[0])


@intrinsic
def simd_less_equal(_: Any, first: Any, second: Any) -> Any:
    """A mask whose bit i is set where first[i] ≤ second[i].

    Walking over a mask's few set bits is several times faster than testing every entry.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.fcmp_ordered("<=", *arguments), ir.IntType(LANES))

    return types.uint64(_lanes, _lanes), generate


@intrinsic
def count_trailing_zeros(_: Any, mask: Any) -> Any:
    """The number of the lowest set bit of a mask that is not zero."""
    return types.uint64(types.uint64), lambda _, b, __, masks: b.cttz(masks[0], cgutils.true_bit)


@intrinsic
def prefetch(_: Any, table: Any, row: Any, column: Any) -> Any:
    """Ask for the cache line of table[row, column], which will be read soon."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        entry = cgutils.get_item_pointer(context, builder, signature.args[0], array, arguments[1:])
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        call = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        for_reading, keep_near, as_data = map(cgutils.int32_t, (0, 3, 1))
        builder.call(
            call, [builder.bitcast(entry, cgutils.voidptr_t), for_reading, keep_near, as_data]
        )
        return context.get_dummy_value()

    return types.void(table, types.intp, types.intp), generate


@kernel
def array_sum(values: np.ndarray) -> float:
    """As `values.sum()`. To load numba's own reductions, every command would import SciPy."""
    total = values.dtype.type(0)
    for i in range(len(values)):
        total += values[i]
    return total
