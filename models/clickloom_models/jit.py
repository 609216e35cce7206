"""How kernels are compiled, and the machine instructions that numba does not offer."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba
import numpy as np
import numpy.typing as npt
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

Array = npt.NDArray[Any]

# NaN means "missing" throughout, so the flags that assume it away are left out.
_VECTOR_MATH = {"reassoc", "contract", "arcp", "nsz"}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function over arrays, cached on disk and free of the GIL."""
    compiled = numba.njit(nogil=True, error_model="numpy", fastmath=_VECTOR_MATH)(function)
    with suppress(RuntimeError):  # with no folder to write to, each process compiles it
        compiled.enable_caching()
    return cast(Function, compiled)


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a part of a kernel's inner loop: inlined, and unable to allocate arrays.

    Without the runtime, passing an array costs no atomic reference count.
    """
    options = {"forceinline": True, "_nrt": False, "error_model": "numpy", "fastmath": _VECTOR_MATH}
    entry_points = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(**options, **entry_points)(function))


@inline_kernel
def load_word(data: Array, index: int) -> np.uint64:
    """The eight bytes from `data[index]`, little-endian. The compiler makes one load of them."""
    word = np.uint64(0)
    for byte in range(8):
        word |= np.uint64(data[np.uint64(index) + np.uint64(byte)]) << np.uint64(8 * byte)
    return word


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading the cache line of a contiguous array's element, counted flat.

    Without it, counting into the default table takes 1.5 times as long.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments)
        word = cgutils.int32_t
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        call = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(call, [builder.bitcast(address, cgutils.voidptr_t), word(0), word(3), word(1)])

    return types.void(array, types.intp), generate


# These two are for correctness, not speed: numba has no atomics on the CPU.
@intrinsic
def load_ordered(_: Any, words: Any, index: Any) -> Any:
    """Read a 64-bit word that no other read may be moved across: a seqlock's reading side."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("acquire")
        return builder.load_atomic(_address(context, builder, signature, arguments), "acquire", 8)

    return words.dtype(words, types.intp), generate


@intrinsic
def store_ordered(_: Any, words: Any, index: Any, value: Any) -> Any:
    """Write a 64-bit word that no other write may be moved across: a seqlock's writing side."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments)
        builder.store_atomic(arguments[2], address, "release", 8)
        builder.fence("release")

    return types.void(words, types.intp, words.dtype), generate
