"""Arithmetic on rows of a contiguous float32 matrix, sixteen numbers to an instruction.

Left to itself, the compiler spends longer entering and leaving a loop of a hundred numbers than in
it. So a row of the default dimension gets straight code, and others a loop over whole blocks.
With plain loops instead, training takes 1.4 times as long.
A row's first block holds scalars, which only `pool` includes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

single = cast(Callable[[Any], float], np.float32)  # a float, as far as mypy need know

LANES = 16
_USUAL_WIDTH = 128
_BLOCK = ir.VectorType(ir.FloatType(), LANES)
_FLAGS = ("contract", "reassoc", "nsz")
_ROW = types.intp
_whole = cgutils.intp_t


class _Matrix(NamedTuple):
    builder: Any
    data: Any
    width: Any

    def block(self, row: Any, column: Any) -> Any:
        start = self.builder.gep(self.data, [self.builder.mul(row, self.width)])
        return self.builder.bitcast(self.builder.gep(start, [column]), _BLOCK.as_pointer())

    def load(self, row: Any, column: Any) -> Any:
        return self.builder.load(self.block(row, column), align=4)

    def store(self, row: Any, column: Any, block: Any) -> None:
        self.builder.store(block, self.block(row, column), align=4)

    def over_columns(self, first: int, emit: Callable[[list[Any]], None]) -> None:
        """Have `emit` write the code for some blocks, given the column where each starts."""
        builder = self.builder
        is_usual = builder.icmp_signed("==", self.width, _whole(_USUAL_WIDTH))
        with builder.if_else(is_usual, likely=True) as (usual, other):
            with usual:
                emit([_whole(column) for column in range(first, _USUAL_WIDTH, LANES)])
            span = _whole(first), self.width, _whole(LANES)
            with other, cgutils.for_range_slice(builder, *span) as (column, _):
                emit([column])


def _operation(signature: Any, build: Callable[..., Any]) -> Any:
    """`build` takes the builder, then the arguments, with each array as a `_Matrix`."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        def unpacked(kind: Any, value: Any) -> Any:
            if not isinstance(kind, types.Array):
                return value
            array = context.make_array(kind)(context, builder, value)
            return _Matrix(builder, array.data, builder.extract_value(array.shape, kind.ndim - 1))

        return build(builder, *map(unpacked, signature.args, values, strict=False))

    return signature, generate


def _spread(builder: Any, value: Any) -> Any:
    """The value in every lane."""
    first = builder.insert_element(
        ir.VectorType(value.type, LANES)(None), value, cgutils.int32_t(0)
    )
    return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, LANES)(None))


def _add_product(builder: Any, base: Any, left: Any, right: Any) -> Any:
    return builder.fadd(base, builder.fmul(left, right, flags=_FLAGS), flags=_FLAGS)


@intrinsic
def pool(_: Any, vectors: Any, rows: Any, share: Any, out: Any, into: Any) -> Any:
    """`out[into] = share * vectors[rows].sum(axis=0)`, for int32 `rows`."""

    def build(builder: Any, vectors: Any, rows: Any, share: Any, out: Any, into: Any) -> None:
        def emit(columns: list[Any]) -> None:
            sums = [cgutils.alloca_once_value(builder, _BLOCK(None)) for _ in columns]
            with cgutils.for_range(builder, rows.width) as loop:
                row = builder.zext(builder.load(builder.gep(rows.data, [loop.index])), _whole)
                for own, column in zip(sums, columns, strict=True):
                    builder.store(builder.fadd(builder.load(own), vectors.load(row, column)), own)
            for own, column in zip(sums, columns, strict=True):
                out.store(into, column, builder.fmul(builder.load(own), _spread(builder, share)))

        vectors.over_columns(0, emit)

    return _operation(types.void(vectors, rows, types.float32, out, _ROW), build)


@intrinsic
def dot(_: Any, left: Any, left_row: Any, right: Any, right_row: Any) -> Any:
    def build(builder: Any, left: Any, left_row: Any, right: Any, right_row: Any) -> Any:
        sums = cgutils.alloca_once_value(builder, _BLOCK(None))

        def emit(columns: list[Any]) -> None:
            for column in columns:
                pair = left.load(left_row, column), right.load(right_row, column)
                builder.store(_add_product(builder, builder.load(sums), *pair), sums)

        left.over_columns(LANES, emit)
        shape = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _BLOCK])
        add = cgutils.get_or_insert_function(
            builder.module, shape, "llvm.vector.reduce.fadd.v16f32"
        )
        return builder.call(add, [ir.FloatType()(0), builder.load(sums)], fastmath=_FLAGS)

    return _operation(types.float32(left, _ROW, right, _ROW), build)


@intrinsic
def clear(_: Any, out: Any, into: Any) -> Any:
    def build(builder: Any, out: Any, into: Any) -> None:
        def emit(columns: list[Any]) -> None:
            for column in columns:
                out.store(into, column, _BLOCK(None))

        out.over_columns(LANES, emit)

    return _operation(types.void(out, _ROW), build)


@intrinsic
def add_scaled(_: Any, out: Any, into: Any, scale: Any, source: Any, row: Any, limit: Any) -> Any:
    """`out[into] += scale * source[row]`, kept within `limit` of zero unless that is None.

    A limit also turns NaN into a number.
    """
    is_limited = limit != types.none

    def build(
        builder: Any, out: Any, into: Any, scale: Any, source: Any, row: Any, limit: Any
    ) -> None:
        def emit(columns: list[Any]) -> None:
            for column in columns:
                addend = _spread(builder, scale), source.load(row, column)
                block = _add_product(builder, out.load(into, column), *addend)
                for side, end in ((">", builder.fneg(limit)), ("<", limit)) if is_limited else ():
                    ends = _spread(builder, end)
                    block = builder.select(builder.fcmp_ordered(side, block, ends), block, ends)
                out.store(into, column, block)

        out.over_columns(LANES, emit)

    limit = types.float32 if is_limited else types.none
    return _operation(types.void(out, _ROW, types.float32, source, _ROW, limit), build)


@intrinsic
def prefetch_row(_: Any, vectors: Any, row: Any) -> Any:
    """Without it, training on a vocabulary of 85,000 words takes 17% longer."""

    def build(builder: Any, vectors: Any, row: Any) -> None:
        word = cgutils.int32_t
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        call = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")

        def emit(columns: list[Any]) -> None:
            for column in columns:
                address = builder.bitcast(vectors.block(row, column), cgutils.voidptr_t)
                builder.call(call, [address, word(0), word(3), word(1)])

        vectors.over_columns(0, emit)

    return _operation(types.void(vectors, _ROW), build)


@intrinsic
def equal_lanes(_: Any, numbers: Any, start: Any, value: Any) -> Any:
    """Bit `i` of the sixteen tells whether the int32 `numbers[start + i]` is `value`."""

    def build(builder: Any, numbers: Any, start: Any, value: Any) -> Any:
        wanted = _spread(builder, value)
        block = builder.bitcast(builder.gep(numbers.data, [start]), wanted.type.as_pointer())
        equal = builder.icmp_signed("==", builder.load(block, align=4), wanted)
        return builder.zext(builder.bitcast(equal, ir.IntType(LANES)), _whole)

    return _operation(types.intp(numbers, types.intp, types.int32), build)


@intrinsic
def raise_to(_: Any, words: Any, index: Any, value: Any) -> Any:
    """`words[index] = max(words[index], value)`, atomically."""

    def build(builder: Any, words: Any, index: Any, value: Any) -> None:
        builder.atomic_rmw("max", builder.gep(words.data, [index]), value, "seq_cst")

    return _operation(types.void(words, types.intp, types.int64), build)
