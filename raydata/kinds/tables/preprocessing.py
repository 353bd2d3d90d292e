"""The preprocessing that is fitted to the training rows."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.formats.columns import TEXT, array_of, as_scalars, ids_as_text
from raydata.formats.options import match_column
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.content import CategoryStep, NumberStep, Step
from raydata.kinds.tables.statistics import Summary, commonest_first, numbers_of
from raydata.records.value_checks import fold_values

#: How text spells the flags 0 and 1, in any case.
FLAGS = ("false", "true")


@dataclass(frozen=True)
class Preprocessing:
    """Turns raw columns into features. `steps` is JSON, with one entry for each column used."""

    steps: list[Step]

    @classmethod
    def fit(cls, summaries: Mapping[str, Summary], config: TableConfig) -> "Preprocessing":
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


def category_counts(summary: Summary, config: TableConfig) -> Mapping[str, int]:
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
    values = ids_as_text(column)
    if step.get("folded"):
        values = fold_values(values)
    places = pc.index_in(values, pa.array(step["categories"], TEXT))
    if column.type != TEXT and places.null_count > values.null_count:
        places = pc.coalesce(places, _by_value(values, step["categories"]))
    return np.asarray(places.fill_null(-1).to_numpy())


def _by_value(numbers: pa.Array, categories: list[str]) -> pa.Array:
    """A data frame or JSON has a number or a flag where a text file had `007`, `1.50` or `True`."""
    places = defaultdict(list)
    for place, category in enumerate(categories):
        places[_value_of(category)].append(place)
    places.pop(None, None)
    only = {value: own[0] for value, own in places.items() if len(own) == 1}
    encoded = numbers.dictionary_encode()
    found = [only.get(_value_of(text)) for text in encoded.dictionary.to_pylist()]
    return pa.array(found, pa.int32()).take(encoded.indices)


def _value_of(text: str) -> Decimal | None:
    if text.lower() in FLAGS:
        return Decimal(FLAGS.index(text.lower()))
    return Decimal(text) if re.fullmatch(r"[-+]?\d+(\.\d*)?", text) else None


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
