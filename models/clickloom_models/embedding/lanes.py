"""Sixteen float32 values in registers.

A vector is a few such blocks. Left to itself, the compiler spends longer entering and leaving a
loop of a hundred numbers than in it. Arrays here are contiguous and indexed flat.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

LANES = 16
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_FLAGS = ("contract", "reassoc", "nsz")


class LanesType(types.Type):
    pass


_lanes = LanesType("float32x16")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _instruction(signature: Any, build: Callable[..., Any]) -> Any:
    return signature, lambda _context, builder, _signature, values: build(builder, *values)


def _pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.bitcast(builder.gep(array.data, [values[1]]), _VECTOR.as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, values), align=4)

    return _lanes(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, index: Any, block: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _pointer(context, builder, signature, values), align=4)

    return types.void(array, types.intp, _lanes), generate


@intrinsic
def spread(_: Any, value: Any) -> Any:
    """The value in every lane."""

    def build(builder: Any, value: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), value, cgutils.int32_t(0))
        return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, LANES)(None))

    return _instruction(_lanes(types.float32), build)


@intrinsic
def add_product(_: Any, base: Any, left: Any, right: Any) -> Any:
    """base + left * right."""

    def build(builder: Any, base: Any, left: Any, right: Any) -> Any:
        return builder.fadd(base, builder.fmul(left, right, flags=_FLAGS), flags=_FLAGS)

    return _instruction(_lanes(_lanes, _lanes, _lanes), build)


@intrinsic
def clamp(_: Any, block: Any, low: Any, high: Any) -> Any:
    """Each lane brought within bounds. NaN becomes `low`."""

    def build(builder: Any, block: Any, low: Any, high: Any) -> Any:
        block = builder.select(builder.fcmp_ordered(">", block, low), block, low)
        return builder.select(builder.fcmp_ordered("<", block, high), block, high)

    return _instruction(_lanes(_lanes, _lanes, _lanes), build)


@intrinsic
def total(_: Any, block: Any) -> Any:
    """The sum of the lanes."""

    def build(builder: Any, block: Any) -> Any:
        shape = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _VECTOR])
        call = cgutils.get_or_insert_function(
            builder.module, shape, "llvm.vector.reduce.fadd.v16f32"
        )
        return builder.call(call, [ir.FloatType()(0), block], fastmath=_FLAGS)

    return _instruction(types.float32(_lanes), build)


@intrinsic
def raise_to(_: Any, words: Any, index: Any, value: Any) -> Any:
    """`words[index] = max(words[index], value)`, atomically."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        array = context.make_array(signature.args[0])(context, builder, values[0])
        builder.atomic_rmw("max", builder.gep(array.data, [values[1]]), values[2], "seq_cst")

    return types.void(words, types.intp, types.int64), generate
