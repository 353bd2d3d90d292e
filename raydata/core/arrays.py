"""Plain functions on arrays: rows of different lengths, and sorting millions of integers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike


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
        return np.diff(self.offsets)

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
