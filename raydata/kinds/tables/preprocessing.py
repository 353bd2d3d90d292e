"""Summaries of columns, which add up across tasks, and the preprocessing fitted to them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NotRequired, TypedDict, final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import Ragged
from raydata.core.errors import InputError
from raydata.formats.columns import TEXT, array_of, as_scalars, ids_as_text, is_list, map_values
from raydata.formats.options import match_column
from raydata.formats.values import DATE_TYPE
from raydata.kinds.tables.config import TableConfig
from raydata.records.value_checks import fold_values
from raydata.records.vocabulary import Vocabulary

#: Distinct values counted in one column. Past that, the rarest are forgotten.
MAX_COUNTED = 20_000
_NO_MOMENTS = np.array([[0], [0], [0], [np.inf], [-np.inf]])


@final
class NumberStep(TypedDict):
    """`(value - offset) / scale`. Each list has an entry for each place in the column's vectors."""

    column: str
    #: What stands for a missing value.
    fill: list[float]
    offset: list[float]
    scale: list[float]


@final
class CategoryStep(TypedDict):
    column: str
    categories: list[str]
    encoding: str
    #: Present if values are put in lower case and stripped of padding first.
    folded: NotRequired[bool]


Step = NumberStep | CategoryStep


class ColumnSummary(TypedDict, total=False):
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


def summarise(column: pa.Array) -> ColumnSummary:
    if column.type == TEXT:
        return ColumnSummary(counts=count_values(column))
    numbers = numbers_of(column)
    known = ~np.isnan(numbers)
    count = known.sum(0)
    mean = np.where(known, numbers, 0).sum(0) / np.maximum(count, 1)
    squares = (np.where(known, numbers - mean, 0) ** 2).sum(0)
    low = np.where(known, numbers, np.inf).min(0)
    high = np.where(known, numbers, -np.inf).max(0)
    return ColumnSummary(moments=np.stack([count, mean, squares, low, high]).tolist())


def add_summary(total: ColumnSummary, more: ColumnSummary) -> None:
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


@dataclass(frozen=True)
class Preprocessing:
    """Turns raw columns into features. `steps` is JSON, with one entry for each column used."""

    steps: list[Step]

    @classmethod
    def fit(cls, summaries: Mapping[str, ColumnSummary], config: TableConfig) -> "Preprocessing":
        steps: list[Step] = []
        for name, summary in summaries.items():
            if summary.get("counts"):
                step = _fit_categories(name, category_counts(summary, config), config)
                if step["categories"]:
                    steps.append(step)
            elif "moments" in summary and any(summary["moments"][0]):
                steps.append(_fit_numbers(name, np.array(summary["moments"]), config.normalize))
        return cls(steps)

    @property
    def feature_names(self) -> list[str]:
        names = []
        for step in self.steps:
            column = step["column"]
            if "categories" in step and step["encoding"] == "one_hot":
                names += [f"{column}={value}" for value in step["categories"]]
            elif "fill" in step and len(step["fill"]) > 1:
                names += [f"{column}[{place}]" for place in range(len(step["fill"]))]
            else:
                names.append(column)
        return names

    def __call__(self, table: pa.Table) -> np.ndarray:
        """float32 `[rows, features]`."""
        names = table.column_names
        exact = set(names)
        blocks = [np.zeros((table.num_rows, 0), np.float32)]
        for step in self.steps:
            wanted = step["column"]
            name = wanted if wanted in exact else match_column(wanted, names)
            if name is None:
                raise InputError(f"The rows lack the column {wanted!r}. Add it.")
            column = array_of(table, name)
            blocks.append(_encode(column, step) if "categories" in step else _scale(column, step))
        return np.concatenate(blocks, axis=1, dtype=np.float32)


def category_counts(summary: ColumnSummary, config: TableConfig) -> Mapping[str, int]:
    counts = summary.get("counts", {})
    if not config.fold_case:
        return counts
    merged = Counter[str]()
    folded = fold_values(pa.array(counts, TEXT)).to_pylist()
    for value, count in zip(folded, counts.values(), strict=True):
        merged[value] += count
    return merged


def _fit_categories(name: str, counts: Mapping[str, int], config: TableConfig) -> CategoryStep:
    kept = list(counts)
    if len(kept) > config.max_categories:
        commonest = commonest_first(counts)[: config.max_categories]
        kept = [value for value, count in commonest if count > 1]
    step = CategoryStep(column=name, categories=sorted(kept), encoding=config.encoding)
    if config.fold_case:
        step["folded"] = True
    return step


def _fit_numbers(name: str, moments: np.ndarray, normalize: str | bool | None) -> NumberStep:
    count, mean, squares, low, high = moments
    offset = np.zeros_like(mean)
    scale = np.ones_like(mean)
    if normalize == "standard":
        offset = mean
        scale = np.sqrt(squares / np.maximum(count, 1))
    elif normalize:
        offset = np.where(count > 0, low, 0)
        scale = high - low
    scale = np.where(scale > 0, scale, 1)
    return NumberStep(column=name, fill=mean.tolist(), offset=offset.tolist(), scale=scale.tolist())


def category_codes(column: pa.Array, step: CategoryStep) -> np.ndarray:
    """Each value's place among the categories, or -1."""
    column = as_scalars(column, step["column"], "The rows")
    vocabulary = Vocabulary(step["categories"], match="category", folded=step.get("folded", False))
    return vocabulary.numbers(column)


def _encode(column: pa.Array, step: CategoryStep) -> np.ndarray:
    codes = category_codes(column, step)[:, None]
    if step["encoding"] == "ordinal":
        return codes
    return np.asarray(codes == np.arange(len(step["categories"])))


def _scale(column: pa.Array, step: NumberStep) -> np.ndarray:
    name = step["column"]
    width = len(step["fill"])
    try:
        numbers = numbers_of(column, width)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"{name!r} held numbers in training ({error}). Give numbers.") from error
    if numbers.shape[1] > width:
        raise InputError(f"{name!r} had at most {width} values in training. Fix the rows.")
    filled = np.where(np.isnan(numbers), step["fill"], numbers)
    return np.asarray((filled - step["offset"]) / step["scale"])
