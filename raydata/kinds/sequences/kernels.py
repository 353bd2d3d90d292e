"""Compiled loops that pad and label histories.

They copy values as integers of the same size, so one compiled loop serves all types of that size.
"""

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
    return values.view(f"i{values.itemsize}")


def _to_read(values: np.ndarray) -> np.ndarray:
    """Read-only, since arrays that can be written would need a loop of their own."""
    bits = _bits(np.ascontiguousarray(values))
    bits.flags.writeable = False
    return bits


def _require(fits: bool) -> None:
    if not fits:
        raise RunError("A row is too short for its labels. Make `transform` keep more of it.")


def pad(
    field: Ragged, starts: np.ndarray, counts: np.ndarray, fill: float, out: np.ndarray
) -> None:
    """Write `row[start : start + count]` of each row, and then `fill`."""
    kept = np.minimum(counts, np.maximum(field.lengths - starts, 0))
    padding = _bits(np.full(1, fill, out.dtype))
    _require(_pad(_to_read(field.values), field.offsets[:-1] + starts, kept, padding, _bits(out)))


def mask(counts: np.ndarray, out: np.ndarray) -> None:
    """Write so many ones into each row, and then zeros."""
    ones = _to_read(np.ones(out.shape[1], out.dtype))
    _require(_pad(ones, np.zeros_like(counts), counts, np.zeros(1, out.dtype), out))


def label(
    values: np.ndarray, starts: np.ndarray, runs: LabelRuns, recycler: Recycler
) -> tuple[np.ndarray, np.ndarray]:
    """The labels, and the row and column of each. Each row has its start in `values`."""
    labels = recycler.empty((int(runs.counts.sum()),), values.dtype)
    locations = recycler.empty((len(labels), 2), np.int64)
    answers = starts.take(runs.rows) + runs.answers
    _require(_label(_to_read(values), answers, runs, _bits(labels), locations))
    return labels, locations
