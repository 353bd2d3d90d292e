"""The hashes of `core.order.hashing`, for compiled loops."""

import numpy as np

from raydata.core.jit import kernel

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
