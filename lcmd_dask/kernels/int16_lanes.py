"""Sixteen int16 values as one value in compiled code.

Numba widens int16 arithmetic to 64 bits, so plain loops fill a quarter of a register at best.
These operations emit generic LLVM vectors, which become AVX2, SSE or NEON as the host allows.
They wrap on overflow and check no bounds. Arrays must be flat, contiguous and int16.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic as _intrinsic
from numba.extending import models, register_model

# Callers leave out an intrinsic's first argument, which numba's type hints do not know.
intrinsic: Callable[[Any], Any] = _intrinsic

I16_LANES = 16
_VECTOR = ir.VectorType(ir.IntType(16), I16_LANES)


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"int16x{I16_LANES}")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_lanes = _Lanes()
_flat = types.Array(types.int16, 1, "C")


def _element(context: Any, builder: Any, array: Any, at: Any) -> Any:
    return builder.gep(context.make_array(_flat)(context, builder, array).data, [at])


def _address(context: Any, builder: Any, array: Any, at: Any) -> Any:
    return builder.bitcast(_element(context, builder, array, at), _VECTOR.as_pointer())


def _repeated(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), I16_LANES)(None))


@intrinsic
def i16_load(_: Any, array: Any, at: Any) -> Any:
    """array[at : at + LANES]"""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, *values), align=2)

    return _lanes(_flat, types.intp), emit


@intrinsic
def i16_store(_: Any, array: Any, at: Any, value: Any) -> Any:
    """array[at : at + LANES] = value"""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        builder.store(values[2], _address(context, builder, *values[:2]), align=2)
        return context.get_dummy_value()

    return types.none(_flat, types.intp, _lanes), emit


@intrinsic
def i16_broadcast(_: Any, value: Any) -> Any:
    """One number in every lane."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _repeated(builder, values[0])

    return _lanes(types.int16), emit


@intrinsic
def i16_load_broadcast(_: Any, array: Any, at: Any) -> Any:
    """array[at] in every lane, without the test for a negative index."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _repeated(builder, builder.load(_element(context, builder, *values)))

    return _lanes(_flat, types.intp), emit


def _lanewise(operation: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return operation(builder, *values)

        return _lanes(_lanes, _lanes), emit

    return apply


i16_add = _lanewise(lambda builder, x, y: builder.add(x, y))
i16_subtract = _lanewise(lambda builder, x, y: builder.sub(x, y))
i16_multiply = _lanewise(lambda builder, x, y: builder.mul(x, y))
i16_shift_right = _lanewise(lambda builder, x, y: builder.ashr(x, y))
i16_maximum = _lanewise(lambda builder, x, y: builder.select(builder.icmp_signed(">", x, y), x, y))
