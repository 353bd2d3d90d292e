"""Rows of different lengths, as one flat array and offsets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa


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
    def from_rows(cls, rows: Sequence[Any], dtype: Any) -> "Ragged":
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
