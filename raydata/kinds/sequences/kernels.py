"""Compiled loops that pad and label histories.

They copy values as integers of the same size, so one compiled loop serves all types of that size.
"""

from typing import NamedTuple

import numpy as np

from raydata.core.arrays import Ragged
from raydata.core.errors import RunError
from raydata.core.jit import kernel
from raydata.core.loader.tensors import Recycler
from raydata.kinds.sequences.batches import LabelRuns

_U = np.uint64


@kernel(_nrt=False)
def _pad(
    values: np.ndarray, starts: np.ndarray, counts: np.ndarray, fill: np.ndarray, dense: np.ndarray
) -> bool:
    padding = fill[0]
    for row in range(len(dense)):
        start = starts[row]
        count = counts[row]
        if count and not (0 < count <= dense.shape[1] and 0 <= start <= len(values) - count):
            return False
        for column in range(dense.shape[1]):
            dense[row, column] = padding
        for column in range(count):
            dense[row, column] = values[_U(start + column)]
    return True


@kernel(_nrt=False)
def _label(
    values: np.ndarray,
    starts: np.ndarray,
    runs: LabelRuns,
    labels: np.ndarray,
    locations: np.ndarray,
) -> bool:
    filled = 0
    for run in range(len(starts)):
        start = starts[run]
        count = runs.counts[run]
        if count and not (0 < count <= len(labels) - filled and 0 <= start <= len(values) - count):
            return False
        for at in range(count):
            labels[_U(filled + at)] = values[_U(start + at)]
            locations[_U(filled + at), 0] = runs.rows[run]
            locations[_U(filled + at), 1] = runs.columns[run] + at * runs.step
        filled += count
    return True


def _bits(values: np.ndarray) -> np.ndarray:
    return values if values.dtype.kind == "i" else values.view(f"i{values.itemsize}")


def _to_read(values: np.ndarray) -> np.ndarray:
    """Read-only, since arrays that can be written would need a loop of their own."""
    bits = _bits(np.ascontiguousarray(values))
    bits.flags.writeable = False
    return bits


def _require(fits: bool) -> None:
    if not fits:
        raise RunError("A row is too short for its labels. Make `transform` keep more of it.")


class Spans(NamedTuple):
    """The part of each row that a model sees, ready to be padded."""

    values: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    fill: np.ndarray

    @classmethod
    def of(cls, field: Ragged, starts: np.ndarray, counts: np.ndarray, fill: float) -> "Spans":
        """`row[start : start + count]` of each row."""
        return cls(
            values=_to_read(field.values),
            starts=field.offsets[:-1] + starts,
            counts=np.minimum(counts, np.maximum(field.lengths - starts, 0)),
            fill=np.full(1, fill, field.values.dtype),
        )

    @classmethod
    def of_ones(cls, counts: np.ndarray, length: int) -> "Spans":
        return cls(
            values=_to_read(np.ones(length, np.int64)),
            starts=np.zeros_like(counts),
            counts=counts,
            fill=np.zeros(1, np.int64),
        )

    def padded(self, rows: slice, length: int) -> np.ndarray:
        dense = np.empty((rows.stop - rows.start, length), self.fill.dtype)
        starts = self.starts[rows]
        _require(_pad(self.values, starts, self.counts[rows], _bits(self.fill), _bits(dense)))
        return dense


def label(
    values: np.ndarray,
    starts: np.ndarray,
    runs: LabelRuns,
    rows_in_batch: np.ndarray,
    recycler: Recycler,
) -> tuple[np.ndarray, np.ndarray]:
    """The labels, and the row and column of each. Each row has its start in `values`."""
    labels = recycler.empty((int(runs.counts.sum()),), values.dtype)
    locations = recycler.empty((len(labels), 2), np.int64)
    answers = starts.take(runs.rows) + runs.answers
    runs = runs._replace(rows=rows_in_batch.take(runs.rows))
    _require(_label(_to_read(values), answers, runs, _bits(labels), locations))
    return labels, locations
