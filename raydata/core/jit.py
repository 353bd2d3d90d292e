"""The one way in which raydata compiles a function, and what compiled loops share."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic


def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`numba.njit` without the GIL, as `@kernel` or `@kernel(inline="always")`.

    The machine code is kept in NUMBA_CACHE_DIR, beside the module or in the user's cache folder.
    Where none of them can be written, each process compiles for itself.
    """
    if function is None:
        return functools.partial(kernel, **options)
    compiler = functools.partial(numba.njit, nogil=True, no_cfunc_wrapper=True, **options)
    try:
        compiled = compiler(cache=True)(function)
    except RuntimeError:  # "cannot cache function: no locator available"
        compiled = compiler()(function)
    _serve_kernels(compiled, compiler(no_cpython_wrapper=True)(function))
    return compiled


def _serve_kernels(compiled: Any, inner: Any) -> None:
    """Have other kernels call `inner` in place of `compiled`, which shortens their compilation.

    It needs no wrapper for Python's calls, and is not compiled anew for each constant that it gets.
    """

    def get_call_template(arguments: Any, keywords: Any) -> Any:
        return inner.get_call_template(tuple(map(numba.types.unliteral, arguments)), keywords)

    compiled.get_call_template = get_call_template
    compiled.get_overload = inner.get_overload


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        byte = ir.IntType(8).as_pointer()
        number = ir.IntType(32)
        address = builder.bitcast(builder.gep(data, [arguments[1]]), byte)
        signature = ir.FunctionType(ir.VoidType(), [byte, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [byte], signature)
        builder.call(function, [address, number(0), number(3), number(1)])  # to read, soon, as data

    return numba.void(array, index), generate


#: In a kernel, `prefetch(array, index)` starts to load `array.flat[index]` into the cache. It
#: changes no result, and any index is safe.
prefetch: Any = intrinsic(_prefetch)


# The hashes of `core.order.hashing`, for compiled loops.
_U = np.uint64


@kernel(inline="always")
def mix_in(state: np.uint64, key: int) -> np.uint64:
    """One round of `mix`, whose state starts at 0."""
    state = (state + _U(0x9E3779B97F4A7C15)) ^ _U(key)
    state = (state ^ state >> _U(30)) * _U(0xBF58476D1CE4E5B9)
    state = (state ^ state >> _U(27)) * _U(0x94D049BB133111EB)
    return state ^ state >> _U(31)


@kernel(inline="always")
def scale(bits: np.uint64, bound: int) -> int:
    """A hash as an integer below `bound`, which has at most 32 bits. It takes no division."""
    return np.int64((bits >> _U(32)) * _U(bound) >> _U(32))  # type: ignore[return-value]


@kernel(_nrt=False)
def search(ordered: np.ndarray, value: int) -> int:
    """`np.searchsorted(ordered, value)`, which takes numba ten times as long to compile."""
    low = 0
    high = len(ordered)
    while low < high:
        middle = (low + high) >> 1
        if ordered[_U(middle)] < value:
            low = middle + 1
        else:
            high = middle
    return low
