"""Sorting many integers, by whichever way is faster on this processor. The result is the same."""

import functools
import time

import numpy as np

#: Fewer keys than this would not repay loading the compiled sort.
_MANY = 1 << 20
_RADIX_SECONDS_PER_KEY = 25e-9


def sort(keys: np.ndarray, ordered_bits: int = 0) -> None:
    """Sort in place. The caller may know that the lowest `ordered_bits` already ascend."""
    if len(keys) >= _MANY and keys.dtype == np.int64 and _numpy_is_slow() and keys.min() >= 0:
        from raydata.core import radix

        radix.sort(keys, np.empty_like(keys), ordered_bits)
    else:
        keys.sort()


@functools.cache
def _numpy_is_slow() -> bool:
    """NumPy's vectorised sort usually wins, but AMD's Zen 4 is very slow at its AVX-512 form."""
    keys = np.random.default_rng(0).integers(2**62, size=1 << 17)
    start = time.thread_time()
    keys.sort()
    return time.thread_time() - start > len(keys) * _RADIX_SECONDS_PER_KEY
