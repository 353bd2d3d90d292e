"""A compiled radix sort. `core.sorting` says when it is used."""

import numpy as np

from raydata.core.jit import kernel

_BITS = 11  # a digit's counters, and the cache lines that it writes to, fit the level 2 cache
_MASK = (1 << _BITS) - 1


@kernel
def sort(keys: np.ndarray, spare: np.ndarray, ordered_bits: int) -> None:
    """Sort int64 keys of 0 or more in place. Bits in which no two keys differ are skipped."""
    differing = 0
    for key in keys:
        differing |= key ^ keys[0]
    source = keys
    target = spare
    shift = ordered_bits
    starts = np.empty(_MASK + 1, np.uint64)
    swapped = False
    while shift < 63 and differing >> shift:
        while not differing >> shift & 1:
            shift += 1
        starts[:] = 0
        for key in source:
            starts[np.uint64(key >> shift & _MASK)] += np.uint64(1)
        starts[:] = np.cumsum(starts) - starts
        for key in source:
            digit = np.uint64(key >> shift & _MASK)
            target[starts[digit]] = key
            starts[digit] += np.uint64(1)
        source, target, shift, swapped = target, source, shift + _BITS, not swapped
    if swapped:
        for at in range(len(keys)):
            keys[at] = spare[at]
