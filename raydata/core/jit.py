"""The one way in which raydata compiles a function."""

import functools
from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`numba.njit` without the GIL, as `@kernel` or `@kernel(inline="always")`.

    The machine code is kept in NUMBA_CACHE_DIR, beside the module or in the user's cache folder.
    Where none of them can be written, each process compiles for itself.
    """
    if function is None:
        return functools.partial(kernel, **options)
    try:
        return numba.njit(cache=True, nogil=True, **options)(function)
    except RuntimeError:  # "cannot cache function: no locator available"
        return numba.njit(nogil=True, **options)(function)
