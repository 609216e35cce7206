"""Thirty-two bytes of text to an instruction. The array must have that many from the index.

With plain loops instead, tokenizing takes twice as long.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

BYTES = 32
_BLOCK = ir.VectorType(cgutils.int8_t, BYTES)


def _block(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), _BLOCK.as_pointer())


def _between(builder: Any, block: Any, low: Any, high: Any) -> Any:
    def everywhere(value: Any) -> Any:
        first = builder.insert_element(_BLOCK(None), value, cgutils.int32_t(0))
        return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, BYTES)(None))

    above = builder.sub(block, everywhere(low))
    return builder.icmp_unsigned("<=", above, everywhere(builder.sub(high, low)))


@intrinsic
def between(_: Any, text: Any, at: Any, low: Any, high: Any) -> Any:
    """Bit `i` tells whether `low <= text[at + i] <= high`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        block = builder.load(_block(context, builder, text, *values[:2]), align=1)
        bits = builder.bitcast(_between(builder, block, *values[2:]), ir.IntType(BYTES))
        return builder.zext(bits, cgutils.intp_t)

    return types.intp(text, types.intp, types.uint8, types.uint8), generate


@intrinsic
def copy_lowered(_: Any, text: Any, at: Any, out: Any, into: Any) -> Any:
    """Copy the bytes, with A to Z in lower case."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        block = builder.load(_block(context, builder, text, *values[:2]), align=1)
        is_upper = _between(builder, block, *map(cgutils.int8_t, b"AZ"))
        lowered = builder.select(is_upper, builder.or_(block, _BLOCK([32] * BYTES)), block)
        builder.store(lowered, _block(context, builder, out, *values[2:]), align=1)

    return types.void(text, types.intp, out, types.intp), generate


@intrinsic
def trailing_ones(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(builder.not_(values[0]), cgutils.false_bit)

    return types.intp(types.intp), generate
