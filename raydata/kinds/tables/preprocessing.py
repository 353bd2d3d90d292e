"""Summaries of columns, which add up across tasks, and the preprocessing fitted to them."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NotRequired, TypedDict, final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import Ragged
from raydata.core.errors import InputError
from raydata.formats.columns import (
    TEXT,
    ColumnRun,
    arrays_of,
    as_scalars,
    column_runs,
    ids_as_text,
    in_standard_type,
    is_list,
    is_numeric,
    map_values,
)
from raydata.formats.options import bare_name, match_column
from raydata.formats.values import DATE_TYPE, MISSING
from raydata.kinds.tables.config import TableConfig
from raydata.records.value_checks import float32_centre, fold_values, fold_words, usual_spellings
from raydata.records.vocabulary import Vocabulary

#: Distinct values counted in one column. Past that, the rarest are forgotten.
MAX_COUNTED = 20_000
#: The name of the category that stands for all that were not kept.
OTHER = "(other)"
#: What a column of ids is called: `user_id`, `PatientID`, `subject` or `Customer No`.
ID_HEADER = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid)$)|[a-z](Id|ID)$|(?i:^(patient|subject|participant|person|user"
    r"|customer|client|account|member|student|speaker|session|household)[\W_]?"
    r"(id|no|nr|nbr|num|number|code|key|name)?$)"
)
_NO_MOMENTS = np.array([[0], [0], [0], [np.inf], [-np.inf]])


@final
class NumberStep(TypedDict):
    """`(value - offset) / scale`. Each list has an entry for each place in the column's vectors."""

    column: str
    #: What stands for a missing value.
    fill: list[float]
    offset: list[float]
    scale: list[float]
    #: Present if a missing value stays NaN, in place of `fill`.
    keeps_missing: NotRequired[bool]


@final
class CategoryStep(TypedDict):
    column: str
    categories: list[str]
    encoding: str
    #: Present if values are put in lower case and stripped of padding first.
    folded: NotRequired[bool]
    #: Present if a word finds its category whatever its case and padding.
    words: NotRequired[bool]
    #: Present if there is one more category, for all values but these, which are missing ones.
    other_except: NotRequired[list[str]]
    #: Present if a code is NaN for a missing value.
    keeps_missing: NotRequired[bool]


Step = NumberStep | CategoryStep


class ColumnSummary(TypedDict, total=False):
    #: Of text, how often each value occurs.
    counts: dict[str, int]
    #: Of numbers, for each place in a vector: their count, mean, sum of squared deviations,
    #: minimum and maximum.
    moments: list[list[float]]
    #: Whether float32 changes any of the numbers.
    inexact: bool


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
    moments, inexact = _moments_of(numbers_of(column))
    return ColumnSummary(moments=moments.tolist(), inexact=bool(inexact.any()))


def summarise_run(run: ColumnRun) -> list[ColumnSummary]:
    """As `summarise` gives for each of the columns, to the last bit."""
    if len(run.names) == 1:
        return [summarise(run.values)]
    # Each column stays contiguous, so that NumPy sums it in the same order as it would alone.
    moments, inexact = _moments_of(numbers_of(run.values).reshape(len(run.names), -1).T)
    return [
        ColumnSummary(moments=of_column, inexact=is_inexact)
        for of_column, is_inexact in zip(_by_place(moments), inexact.tolist(), strict=True)
    ]


def _by_place(moments: np.ndarray) -> list[list[list[float]]]:
    """The moments of each place, as those of a column of single numbers."""
    places: list[list[list[float]]] = moments.T[:, :, None].tolist()
    return places


def _moments_of(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each place in the rows its moments, and whether float32 changes any of its numbers."""
    known = ~np.isnan(numbers)
    count = known.sum(0)
    mean = np.where(known, numbers, 0).sum(0) / np.maximum(count, 1)
    squares = (np.where(known, numbers - mean, 0) ** 2).sum(0)
    low = np.where(known, numbers, np.inf).min(0)
    high = np.where(known, numbers, -np.inf).max(0)
    with np.errstate(over="ignore"):  # most columns of fractions show it in their first rows
        for rows in (slice(64), slice(None)):
            inexact = ((numbers[rows].astype(np.float32) != numbers[rows]) & known[rows]).any(0)
            if inexact.all():
                break
    return np.stack([count, mean, squares, low, high]), inexact


def add_summaries(totals: Sequence[ColumnSummary], more: Sequence[ColumnSummary]) -> None:
    """`add_summary` for each pair. Columns of single numbers are added all at once."""
    singles = []
    for total, summary in zip(totals, more, strict=True):
        if _is_of_single_numbers(total) and _is_of_single_numbers(summary):
            singles.append((total, summary))
        else:
            add_summary(total, summary)
    if not singles:
        return
    first, second = (
        [[summary["moments"][moment][0] for summary in side] for moment in range(len(_NO_MOMENTS))]
        for side in zip(*singles, strict=True)
    )
    sums = _by_place(np.array(_add_moments(first, second)))
    for (total, summary), moments in zip(singles, sums, strict=True):
        total["moments"] = moments
        if summary.get("inexact"):
            total["inexact"] = True


def _is_of_single_numbers(summary: ColumnSummary) -> bool:
    return "moments" in summary and len(summary["moments"][0]) == 1 and "counts" not in summary


def add_summary(total: ColumnSummary, more: ColumnSummary) -> None:
    """Add `more` to `total`, in place."""
    if "counts" in more:
        counts = total.setdefault("counts", {})
        for value, count in more["counts"].items():
            counts[value] = counts.get(value, 0) + count
        if len(counts) > MAX_COUNTED:
            total["counts"] = dict(commonest_first(counts)[:MAX_COUNTED])
    if more.get("inexact"):
        total["inexact"] = True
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
    def fit(
        cls,
        summaries: Mapping[str, ColumnSummary],
        config: TableConfig,
        order: Sequence[str],
        categories: Mapping[str, list[str]],
    ) -> "Preprocessing":
        """The columns in `order` and their `categories` had numbers before, and come first."""
        steps: list[Step] = []
        for name in dict.fromkeys([*filter(summaries.__contains__, order), *summaries]):
            summary = summaries[name]
            if summary.get("counts"):
                step = fit_categories(name, summary, config)
                if step["categories"]:
                    steps.append(_after(categories.get(name, []), step))
            elif "moments" in summary and any(summary["moments"][0]):
                steps.append(_fit_numbers(name, summary, config))
        return cls(steps)

    @property
    def vocabularies(self) -> dict[str, list[str]]:
        """For each text column its categories, by their numbers, which last over versions."""
        return {
            step["column"]: list(step["categories"]) for step in self.steps if "categories" in step
        }

    @property
    def feature_names(self) -> list[str]:
        names = []
        for step in self.steps:
            column = step["column"]
            if "categories" in step and step["encoding"] == "one_hot":
                other = [OTHER] if "other_except" in step else []
                names += [f"{column}={value}" for value in [*step["categories"], *other]]
            elif "fill" in step and len(step["fill"]) > 1:
                names += [f"{column}[{place}]" for place in range(len(step["fill"]))]
            else:
                names.append(column)
        return names

    def coded(self) -> "Preprocessing":
        """With the place of each one-hot category's 1, or -1, in place of its columns."""
        steps = copy.deepcopy(self.steps)
        for step in steps:
            if "categories" in step:
                step["encoding"] = "ordinal"
        return Preprocessing(steps)

    def __call__(self, table: pa.Table) -> np.ndarray:
        """float32 `[rows, features]`."""
        names = table.column_names
        exact = set(names)
        used = []
        for step in self.steps:
            wanted = step["column"]
            name = wanted if wanted in exact else match_column(wanted, names)
            if name is None:
                raise InputError(f"The rows lack the column {wanted!r}. Add it.")
            used.append(name)
        arrays = arrays_of(table, used)
        columns = [arrays[name] for name in used]
        scaled = _scale_single_numbers(columns, self.steps)
        blocks = [np.zeros((0, table.num_rows), np.float32)]
        for step, column in zip(self.steps, columns, strict=True):
            if step["column"] in scaled:
                blocks.append(scaled[step["column"]])
            elif "categories" in step:
                blocks.append(_encode(in_standard_type(column), step).T)
            else:
                blocks.append(_scale(in_standard_type(column), step).T)
        features = np.empty((table.num_rows, sum(map(len, blocks))), np.float32)
        np.concatenate(blocks, out=features.T)
        return features


def folding_of(name: str, config: TableConfig) -> Callable[[pa.Array], pa.Array] | None:
    """What makes the spellings of a text column's categories equal. Ids are left as they are."""
    is_id = any(bare_name(name) == bare_name(ids) for ids in config.id_columns)
    if config.fold_case is False or is_id:
        return None
    if config.fold_case:
        return fold_values
    return None if ID_HEADER.search(name) else fold_words


def category_spellings(name: str, counts: Mapping[str, int], config: TableConfig) -> dict[str, str]:
    """The category of each value of a text column."""
    folding = folding_of(name, config)
    if folding is fold_words:
        return usual_spellings(counts)
    categories = folding(pa.array(counts, TEXT)).to_pylist() if folding else counts
    return dict(zip(counts, categories, strict=True))


def fit_categories(name: str, summary: ColumnSummary, config: TableConfig) -> CategoryStep:
    counts = Counter[str]()
    for value, category in category_spellings(name, summary["counts"], config).items():
        counts[category] += summary["counts"][value]
    step = CategoryStep(column=name, categories=sorted(counts), encoding=config.encoding)
    if len(counts) > config.max_categories:
        commonest = commonest_first(counts)[: config.max_categories]
        step["categories"] = sorted(value for value, count in commonest if count > 1)
        marks = MISSING if config.text.na_values is None else {"", *config.text.na_values}
        step["other_except"] = sorted(marks)
    folding = folding_of(name, config)
    if folding is fold_words:
        step["words"] = True
    elif folding:
        step["folded"] = True
    if config.missing == "keep" and config.encoding == "ordinal":
        step["keeps_missing"] = True
    return step


def _after(earlier: list[str], step: CategoryStep) -> CategoryStep:
    """The step with the earlier categories at their numbers, and then its new ones."""
    fitted = pa.array(step["categories"], TEXT)
    kept = step.copy()
    kept["categories"] = earlier
    new = fitted.filter(category_codes(fitted, kept) < 0) if earlier else fitted
    kept["categories"] = earlier + new.to_pylist()
    return kept


def blurred_centres(summary: ColumnSummary) -> np.ndarray:
    """For each place in a column's vectors its centre, if float32 would blur it, and else 0."""
    count, mean, squares, _, _ = np.array(summary["moments"])
    if not summary.get("inexact"):
        return np.zeros_like(mean)
    return float32_centre(mean, np.sqrt(squares / np.maximum(count, 1)))


def _fit_numbers(name: str, summary: ColumnSummary, config: TableConfig) -> NumberStep:
    count, mean, squares, low, high = np.array(summary["moments"])
    offset = np.zeros_like(mean)
    scale = np.ones_like(mean)
    if config.normalize == "standard":
        offset = mean
        scale = np.sqrt(squares / np.maximum(count, 1))
    elif config.normalize:
        offset = np.where(count > 0, low, 0)
        scale = high - low
    elif not config.allow_rounding:
        offset = blurred_centres(summary)
    scale = np.where(scale > 0, scale, 1)
    step = NumberStep(column=name, fill=mean.tolist(), offset=offset.tolist(), scale=scale.tolist())
    if config.missing == "keep":
        step["keeps_missing"] = True
    return step


def category_codes(column: pa.Array, step: CategoryStep) -> np.ndarray:
    """Each value's place among the categories, or -1."""
    column = as_scalars(column, step["column"], "The rows")
    vocabulary = Vocabulary(
        step["categories"],
        match="word" if step.get("words") else "category",
        folded=step.get("folded", False),
    )
    return vocabulary.numbers(column)


def _encode(column: pa.Array, step: CategoryStep) -> np.ndarray:
    column = as_scalars(column, step["column"], "The rows")
    codes = category_codes(column, step)
    count = len(step["categories"])
    if "other_except" in step:
        is_mark = pc.is_in(ids_as_text(column), pa.array(step["other_except"], TEXT))
        is_missing = pc.or_(is_mark, column.is_null(nan_is_null=True))
        codes = np.where((codes < 0) & ~is_missing.to_numpy(zero_copy_only=False), count, codes)
        count += 1
    if step["encoding"] == "one_hot":
        return np.asarray(codes[:, None] == np.arange(count))
    if step.get("keeps_missing"):
        codes = np.where(codes < 0, np.nan, codes)
    return codes[:, None]


def _scale(column: pa.Array, step: NumberStep) -> np.ndarray:
    name = step["column"]
    width = len(step["fill"])
    try:
        numbers = numbers_of(column, width)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"{name!r} held numbers in training ({error}). Give numbers.") from error
    if numbers.shape[1] > width:
        raise InputError(f"{name!r} had at most {width} values in training. Fix the rows.")
    if not step.get("keeps_missing"):
        numbers = np.where(np.isnan(numbers), step["fill"], numbers)
    return np.asarray((numbers - step["offset"]) / step["scale"])


def _scale_single_numbers(
    columns: Sequence[pa.Array], steps: Sequence[Step]
) -> dict[str, np.ndarray]:
    """`_scale` as `[1, rows]` for each step that has one number in a row, a run at a time."""
    singles: dict[str, NumberStep] = {}
    arrays = {}
    for column, step in zip(columns, steps, strict=True):
        if "fill" in step and len(step["fill"]) == 1 and is_numeric(column.type):
            singles[step["column"]] = step
            arrays[step["column"]] = column
    scaled: dict[str, np.ndarray] = {}
    for names, values in column_runs(arrays):
        of_run = [singles[name] for name in names]
        numbers = numbers_of(values).reshape(len(names), len(values) // len(names))
        fills = [[np.nan] if step.get("keeps_missing") else step["fill"] for step in of_run]
        numbers = np.where(np.isnan(numbers), fills, numbers)
        numbers -= [step["offset"] for step in of_run]
        numbers /= [step["scale"] for step in of_run]
        scaled.update(zip(names, numbers.astype(np.float32)[:, None], strict=True))
    return scaled
