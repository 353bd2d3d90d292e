"""Statistics of the training rows, and the preprocessing that is fitted to them."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.ragged import Ragged
from raydata.formats.columns import (
    TEXT,
    array_of,
    as_lists,
    as_scalars,
    ids_as_text,
    leaf_type,
    map_values,
)
from raydata.formats.dates import DATE_TYPE
from raydata.formats.options import match_column
from raydata.tables.config import TableConfig

#: Distinct values counted in one column by one task. Past that, the rarest are forgotten.
MAX_COUNTED = 20_000
_MAX_INTEGER_CLASSES = 20


def numbers_of(column: pa.Array, width: int = 0) -> np.ndarray:
    """`[rows, width]` in float64, with NaN for what is missing. Dates are seconds."""

    def to_float(values: pa.Array) -> pa.Array:
        if values.type == DATE_TYPE:
            return pc.divide(values.cast(pa.int64()).cast(pa.float64(), safe=False), 1e6)
        return values.cast(pa.float64(), safe=False)

    rows = Ragged.from_arrow(as_lists(map_values(column, to_float)))
    return rows.padded(max(width, int(rows.lengths.max(initial=1))), np.nan)


def count_values(column: pa.Array) -> Counter[str]:
    counted = pc.value_counts(ids_as_text(column.drop_null()))
    return Counter(dict(zip(*(part.to_pylist() for part in counted.flatten()), strict=True)))


def summarise(column: pa.Array) -> dict[str, Any]:
    """JSON that `merge` can add up."""
    if leaf_type(column.type) == TEXT:
        return {"counts": count_values(column)}
    numbers = numbers_of(column)
    known = ~np.isnan(numbers)
    count = known.sum(0)
    mean = np.where(known, numbers, 0).sum(0) / np.maximum(count, 1)
    squares = (np.where(known, numbers - mean, 0) ** 2).sum(0)
    low, high = np.where(known, numbers, np.inf).min(0), np.where(known, numbers, -np.inf).max(0)
    return {"moments": np.stack([count, mean, squares, low, high]).tolist()}


def merge(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    merged = first | second
    if "counts" in first and "counts" in second:
        merged["counts"] = Counter(first["counts"]) + Counter(second["counts"])
    if len(merged.get("counts", ())) > MAX_COUNTED:
        merged["counts"] = dict(_commonest(merged["counts"])[:MAX_COUNTED])
    if "moments" in first and "moments" in second:
        width = max(len(first["moments"][0]), len(second["moments"][0]))
        a, b = (np.tile([[0], [0], [0], [np.inf], [-np.inf]], width) for _ in range(2))
        a[:, : len(first["moments"][0])], b[:, : len(second["moments"][0])] = (
            first["moments"],
            second["moments"],
        )
        # Chan's update, which stays exact where sums of squares would cancel.
        count, gap = a[0] + b[0], b[1] - a[1]
        share = b[0] / np.maximum(count, 1)
        squares = a[2] + b[2] + gap**2 * a[0] * share
        bounds = np.minimum(a[3], b[3]), np.maximum(a[4], b[4])
        merged["moments"] = np.stack([count, a[1] + gap * share, squares, *bounds]).tolist()
    return merged


def _commonest(counts: dict[str, int]) -> list[tuple[str, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


@dataclass(frozen=True)
class Preprocessing:
    """Turns raw columns into features. `steps` is JSON, with one entry for each column used."""

    steps: list[dict[str, Any]]

    @classmethod
    def fit(cls, summaries: dict[str, dict[str, Any]], config: TableConfig) -> "Preprocessing":
        steps = []
        for name, summary in summaries.items():
            if counts := summary.get("counts"):
                common = _commonest(counts)
                if len(common) > config.max_categories:
                    common = [item for item in common[: config.max_categories] if item[1] > 1]
                step = {
                    "categories": sorted(value for value, _ in common),
                    "encoding": config.encoding,
                }
                steps += [{"column": name, **step}] * bool(common)
            elif "moments" in summary and any(summary["moments"][0]):
                steps.append(
                    {"column": name, **_scaling(np.array(summary["moments"]), config.normalize)}
                )
        return cls(steps)

    @property
    def feature_names(self) -> list[str]:
        names = []
        for step in self.steps:
            column = step["column"]
            if step.get("encoding") == "one_hot":
                names += [f"{column}={value}" for value in step["categories"]]
            elif len(step.get("fill", ())) > 1:
                names += [f"{column}[{place}]" for place in range(len(step["fill"]))]
            else:
                names.append(column)
        return names

    def __call__(self, table: pa.Table) -> np.ndarray:
        """float32 `[rows, features]`."""
        blocks = [np.zeros((table.num_rows, 0), np.float32)]
        for step in self.steps:
            if (name := match_column(step["column"], table.column_names)) is None:
                raise InputError(f"The rows lack the column {step['column']!r}. Add it.")
            column = array_of(table, name)
            blocks.append(_encode(column, step) if "categories" in step else _scale(column, step))
        return np.concatenate(blocks, axis=1, dtype=np.float32)


def _scaling(moments: np.ndarray, normalize: str | bool | None) -> dict[str, Any]:
    count, mean, squares, low, high = moments
    offset, scale = np.zeros_like(mean), np.ones_like(mean)
    if normalize == "standard":
        offset, scale = mean, np.sqrt(squares / np.maximum(count, 1))
    elif normalize:
        offset, scale = np.where(count > 0, low, 0), high - low
    scale = np.where(scale > 0, scale, 1)
    return {"fill": mean.tolist(), "offset": offset.tolist(), "scale": scale.tolist()}


def _encode(column: pa.Array, step: dict[str, Any]) -> np.ndarray:
    values = ids_as_text(as_scalars(column, step["column"], "The rows"))
    codes = (
        pc.index_in(values, pa.array(step["categories"], TEXT)).fill_null(-1).to_numpy()[:, None]
    )
    return np.asarray(
        codes if step["encoding"] == "ordinal" else codes == np.arange(len(step["categories"]))
    )


def _scale(column: pa.Array, step: dict[str, Any]) -> np.ndarray:
    width = len(step["fill"])
    try:
        numbers = numbers_of(column, width)
    except pa.ArrowInvalid as error:
        raise InputError(
            f"{step['column']!r} held numbers in training ({error}). Fix it."
        ) from None
    if numbers.shape[1] > width:
        raise InputError(
            f"{step['column']!r} had at most {width} values in training. Fix the rows."
        )
    return np.asarray(
        (np.where(np.isnan(numbers), step["fill"], numbers) - step["offset"]) / step["scale"]
    )


def choose_task(kind: pa.DataType, values: Counter[str] | None, given: str | None) -> str:
    """`values` are the target's distinct values, or None if there are too many to count."""
    if given or kind == TEXT:
        return given or "classification"
    few = values is not None and len(values) <= _MAX_INTEGER_CLASSES
    whole = all(value.removeprefix("-").isdecimal() for value in values or ())
    return "classification" if few and whole else "regression"
