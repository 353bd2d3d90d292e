"""Summaries of columns, which add up across tables and tasks."""

from collections import Counter
from collections.abc import Mapping
from typing import TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import Ragged
from raydata.formats.columns import TEXT, ids_as_text, is_list, map_values
from raydata.formats.dates import DATE_TYPE

#: Distinct values counted in one column. Past that, the rarest are forgotten.
MAX_COUNTED = 20_000
_NO_MOMENTS = np.array([[0], [0], [0], [np.inf], [-np.inf]])


class Summary(TypedDict, total=False):
    #: Of text, how often each value occurs.
    counts: dict[str, int]
    #: Of numbers, for each place in a vector: their count, mean, sum of squared deviations,
    #: minimum and maximum.
    moments: list[list[float]]


def numbers_of(column: pa.Array, width: int = 1) -> np.ndarray:
    """`[rows, width]` or wider in float64, with NaN for what is missing. Dates are seconds."""
    column = map_values(column, as_floats)
    if is_list(column.type):
        rows = Ragged.from_arrow(column)
        return rows.padded(max(width, int(rows.lengths.max(initial=1))), np.nan)
    numbers = np.full((len(column), width), np.nan)
    numbers[:, 0] = column.to_numpy(zero_copy_only=False)
    return numbers


def as_floats(values: pa.Array) -> pa.Array:
    if values.type == DATE_TYPE:
        return pc.divide(values.cast(pa.int64()).cast(pa.float64(), safe=False), 1e6)
    return values.cast(pa.float64(), safe=False)


def count_values(column: pa.Array) -> Counter[str]:
    values, counts = pc.value_counts(ids_as_text(column.drop_null())).flatten()
    return Counter(dict(zip(values.to_pylist(), counts.to_pylist(), strict=True)))


def commonest_first(counts: Mapping[str, int]) -> list[tuple[str, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


def summarise(column: pa.Array) -> Summary:
    if column.type == TEXT:
        return Summary(counts=count_values(column))
    numbers = numbers_of(column)
    known = ~np.isnan(numbers)
    count = known.sum(0)
    mean = np.where(known, numbers, 0).sum(0) / np.maximum(count, 1)
    squares = (np.where(known, numbers - mean, 0) ** 2).sum(0)
    low = np.where(known, numbers, np.inf).min(0)
    high = np.where(known, numbers, -np.inf).max(0)
    return Summary(moments=np.stack([count, mean, squares, low, high]).tolist())


def add_summary(total: Summary, more: Summary) -> None:
    """Add `more` to `total`, in place."""
    if "counts" in more:
        counts = total.setdefault("counts", {})
        for value, count in more["counts"].items():
            counts[value] = counts.get(value, 0) + count
        if len(counts) > MAX_COUNTED:
            total["counts"] = dict(commonest_first(counts)[:MAX_COUNTED])
    if "moments" in more and "moments" in total:
        total["moments"] = _add_moments(total["moments"], more["moments"])
    elif "moments" in more:
        total["moments"] = more["moments"]


def _add_moments(first: list[list[float]], second: list[list[float]]) -> list[list[float]]:
    """Chan's update, which stays exact where sums of squares would cancel."""
    width = max(len(first[0]), len(second[0]))
    count_a, mean_a, squares_a, low_a, high_a = _widened(first, width)
    count_b, mean_b, squares_b, low_b, high_b = _widened(second, width)
    count = count_a + count_b
    gap = mean_b - mean_a
    weight = count_b / np.maximum(count, 1)
    squares = squares_a + squares_b + gap**2 * count_a * weight
    bounds = np.minimum(low_a, low_b), np.maximum(high_a, high_b)
    return [row.tolist() for row in (count, mean_a + gap * weight, squares, *bounds)]


def _widened(moments: list[list[float]], width: int) -> np.ndarray:
    wide = np.tile(_NO_MOMENTS, width)
    wide[:, : len(moments[0])] = moments
    return wide
