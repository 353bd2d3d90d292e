"""Plain functions on arrays: rows of different lengths, and sorting millions of integers.

NumPy alone does the sorting. With AVX2 or AVX-512 it about matches a compiled radix sort on short
keys and takes under half its time on long ones, with no second array and nothing to compile. It
loses on x86 without AVX2, and on AMD's Zen 4, where its AVX-512 sort is several times slower than
its AVX2 one. AVX-512 stays on, since switching it off could change the floats that a user's
transform computes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

_SPREAD = np.uint64(0x9E3779B97F4A7C15)
#: Arrays of this length stay in the processor's cache from one operation to the next.
_CACHED_VALUES = 1 << 15


def arrow_view(numbers: np.ndarray) -> pa.Array:
    """`pa.array(numbers)`, but plain numbers do not import pandas.

    That import is nearly half of what a worker needs for its first task.
    """
    is_numeric = numbers.dtype.kind in "iuf" and numbers.dtype.isnative
    if not is_numeric or numbers.ndim != 1 or type(numbers) is not np.ndarray:  # it may have a mask
        return pa.array(numbers)
    data = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, data])


def numpy_view(column: pa.Array) -> np.ndarray:
    """The same for `column.to_numpy(zero_copy_only=False)`."""
    is_numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    if not is_numeric or column.null_count or not len(column):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    dtype = np.dtype(column.type.to_pandas_dtype())
    numbers = np.frombuffer(column.buffers()[1], dtype, len(column), column.offset * dtype.itemsize)
    numbers.flags.writeable = False
    return numbers


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, joined."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


@dataclass(frozen=True)
class Ragged:
    values: np.ndarray
    #: Row `i` is `values[offsets[i]:offsets[i + 1]]`. The first offset is 0.
    offsets: np.ndarray

    @classmethod
    def from_arrow(cls, column: pa.Array | pa.ChunkedArray) -> "Ragged":
        """From a list column. A null list is an empty row."""
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        lengths = column.value_lengths().fill_null(0).to_numpy()
        return cls(column.flatten().to_numpy(zero_copy_only=False), offsets_of(lengths))

    @classmethod
    def from_rows(cls, rows: Sequence[Any], dtype: DTypeLike) -> "Ragged":
        values = np.concatenate([np.zeros(0, dtype), *rows]).astype(dtype, copy=False)
        return cls(values, offsets_of(np.array([len(row) for row in rows], np.int64)))

    def to_arrow(self) -> pa.Array:
        return pa.LargeListArray.from_arrays(self.offsets, pa.array(self.values))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: int | slice) -> Any:
        if isinstance(rows, int):
            return self.values[self.offsets[rows] : self.offsets[rows + 1]]
        offsets = self.offsets[rows.start : rows.stop + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    @property
    def lengths(self) -> np.ndarray:
        return np.asarray(self.offsets[1:] - self.offsets[:-1])

    def cut(self, starts: np.ndarray, stops: np.ndarray) -> "Ragged":
        """`row[start:stop]` of each row."""
        lengths = self.lengths
        kept = np.maximum(np.minimum(stops, lengths) - starts, 0)
        if np.array_equal(kept, lengths):
            return self
        return Ragged(self.values[ranges(self.offsets[:-1] + starts, kept)], offsets_of(kept))

    def where(self, keep: np.ndarray) -> "Ragged":
        """The values whose flag is set, in their rows."""
        return Ragged(self.values[keep], offsets_of(keep)[self.offsets])

    def padded(self, width: int, fill: Any, left: bool = False) -> np.ndarray:
        """`[rows, width]`. No row may be longer than `width`."""
        lengths = self.lengths
        dense = np.full((len(self), width), fill, self.values.dtype)
        starts = np.arange(len(self)) * width + (width - lengths if left else 0)
        dense.reshape(-1)[ranges(starts, lengths)] = self.values
        return dense

    @staticmethod
    def mask_of(lengths: np.ndarray, width: int, left: bool = False) -> np.ndarray:
        """1 where `padded` would have a value, and 0 where it would have padding."""
        return Ragged(np.ones(lengths.sum(), np.int64), offsets_of(lengths)).padded(width, 0, left)


def distinct(numbers: np.ndarray) -> np.ndarray:
    """`np.unique` by a sort in place, which for millions of integers is many times faster."""
    numbers.sort()
    return numbers[starts_of_runs(numbers)]


def narrowest_integers(numbers: np.ndarray) -> type[np.signedinteger[Any]]:
    """int32 if that holds all of them, and otherwise int64."""
    fits = numbers.min(initial=0) >= -(2**31) and numbers.max(initial=0) < 2**31
    return np.int32 if fits else np.int64


def starts_of_runs(ordered: np.ndarray) -> np.ndarray:
    """True where a value differs from the one before it."""
    starts = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=starts[1:])
    return starts


class IntegerIndex:
    """Finds the places of int64 keys. It is a hash table that is built once, for many searches.

    Arrow builds its own anew for each search, and then takes several times as long for each value.
    """

    def __init__(self, keys: np.ndarray, places: np.ndarray) -> None:
        """Of equal keys, the first counts."""
        self._bits = (3 * len(keys) + 1).bit_length()
        self._keys = np.zeros(int(places.max(initial=0)) + 1, np.int64)
        self._keys[places] = keys
        self._slots = np.full(1 << self._bits, -1, np.int32)
        slots = self._first_slots(keys)
        while len(places):
            is_free = self._slots[slots] < 0
            self._slots[slots[is_free][::-1]] = places[is_free][::-1]
            is_left = self._keys[self._slots[slots]] != self._keys[places]
            places = places[is_left]
            slots = self._next_slots(slots[is_left])

    def _first_slots(self, keys: np.ndarray) -> np.ndarray:
        hashes = keys.view(np.uint64) * _SPREAD
        hashes ^= hashes >> np.uint64(32)
        hashes *= _SPREAD
        hashes >>= np.uint64(64 - self._bits)
        return hashes.view(np.int64)

    def _next_slots(self, slots: np.ndarray) -> np.ndarray:
        return (slots + 1) & (len(self._slots) - 1)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The place of each key, or -1."""
        places = np.empty(len(keys), np.int32)
        for start in range(0, len(keys), _CACHED_VALUES):
            part = slice(start, start + _CACHED_VALUES)
            places[part] = self._find(keys[part])
        return places

    def _find(self, keys: np.ndarray) -> np.ndarray:
        slots = self._first_slots(keys)
        places = self._slots.take(slots)
        todo = np.flatnonzero((self._keys.take(places) != keys) & (places >= 0))
        slots = slots[todo]
        while len(todo):
            slots = self._next_slots(slots)
            candidates = self._slots.take(slots)
            places[todo] = candidates
            is_other = (self._keys.take(candidates) != keys[todo]) & (candidates >= 0)
            todo = todo[is_other]
            slots = slots[is_other]
        return places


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
    index_bits = count.bit_length()
    keys, rest = _leading_bits(columns, 63 - index_bits)
    keys <<= index_bits
    keys |= np.arange(count)
    keys.sort()
    is_first = starts_of_runs(keys >> index_bits) if rest else None
    keys &= (1 << index_bits) - 1
    if is_first is None:
        return keys
    is_last = np.append(is_first[1:], True)
    tied = np.flatnonzero(~(is_first & is_last))
    if len(tied):
        rows = keys[tied]
        runs = np.cumsum(is_first[tied])
        keys[tied] = rows[order_by(runs, *(column[rows] for column in rest))]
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
