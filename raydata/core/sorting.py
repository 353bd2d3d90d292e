"""Sorting and grouping millions of integers."""

import functools
import time
from collections.abc import Sequence

import numpy as np

from raydata.core.ragged import offsets_of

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


def distinct(numbers: np.ndarray) -> np.ndarray:
    """`np.unique` by a sort in place, which for millions of integers is many times faster."""
    sort(numbers)
    return numbers[starts_of_runs(numbers)]


def starts_of_runs(ordered: np.ndarray) -> np.ndarray:
    """True where a value differs from the one before it."""
    starts = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=starts[1:])
    return starts


def sort_into_bins(bins: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """A stable order by bin, and where each bin starts in it."""
    small = bins.astype(np.uint16, copy=False) if count <= 1 << 16 else bins  # gets a radix sort
    return np.argsort(small, kind="stable"), offsets_of(np.bincount(bins, minlength=count))


def pack(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    """Pairs of node numbers as single keys that sort as the pairs do."""
    keys = high.astype(np.int64)
    keys <<= 32
    keys |= low
    return keys


def unpack(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (keys >> 32).astype(np.int32), keys.astype(np.int32)


def order_by(*columns: np.ndarray) -> np.ndarray:
    """A stable order by the first column, then the second, and so on."""
    count = len(columns[0])
    if not count or count >= 1 << 30 or any(column.dtype.kind not in "iu" for column in columns):
        return np.lexsort(columns[::-1])
    # Sorting values is several times faster than sorting indices, so the index joins the value.
    keys, rest = _leading_bits(columns, 63 - count.bit_length())
    keys <<= count.bit_length()
    keys |= np.arange(count)
    sort(keys, ordered_bits=count.bit_length())
    starts = starts_of_runs(keys >> count.bit_length()) if rest else None
    keys &= (1 << count.bit_length()) - 1
    if starts is not None and len(tied := np.flatnonzero(~(starts & np.append(starts[1:], True)))):
        rows = keys[tied]
        keys[tied] = rows[order_by(np.cumsum(starts[tied]), *(column[rows] for column in rest))]
    return keys


def _leading_bits(columns: Sequence[np.ndarray], room: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """As much of the columns as fits into keys of `room` bits, and columns for what is left."""
    keys = np.zeros(len(columns[0]), np.int64)
    for at, column in enumerate(columns):
        low = column.min()
        width = (int(column.max()) - int(low)).bit_length()
        if width > room:
            values = (column - low).view(f"u{column.itemsize}")
            left = width - room
            keys <<= room
            keys |= (values >> left).astype(np.int64) if room else 0
            return keys, [values & (1 << left) - 1, *columns[at + 1 :]]
        keys <<= width
        keys += column.view(np.int64) if column.dtype == np.uint64 else column
        keys -= low.astype(np.int64)
        room -= width
    return keys, []
