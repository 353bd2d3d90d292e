"""What the report shows of a view: a histogram of each column, and both sides of each filter."""

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.store.report import Bars, Figure, Pictures
from raydata.formats.columns import is_numeric
from raydata.records.curation.table import CONTENT_HASH, DUPLICATE, SPLIT, SampleTable
from raydata.records.filters import RowFilter
from raydata.records.roster import SAMPLE_ID

if TYPE_CHECKING:
    from raydata.records.curation.store import CuratedStore

#: The key of a report that lists a `FilterReport` for each condition.
FILTERS = "filters"
_EXAMPLES = 4
_BINS = 12
#: Text is counted in evenly spaced rows, if there are more than these.
_COUNTED_TEXTS = 1 << 20
_CAPTION_CHARACTERS = 60


class FilterExample(TypedDict):
    split: str
    #: In the split's whole catalog.
    row: int
    #: Its values in the condition's columns.
    values: str


class FilterReport(TypedDict):
    condition: str
    kept: int
    dropped: int
    kept_examples: list[FilterExample]
    dropped_examples: list[FilterExample]


def report_filter(
    samples: SampleTable, condition: str, flags: Mapping[str, np.ndarray]
) -> FilterReport:
    """Where a column is compared with a number, the examples are those nearest to that."""
    row_filter = RowFilter([condition])
    names = dict.fromkeys(samples.find(name, "filter") for name in row_filter.columns)
    passes = np.concatenate([flags[split] for split in samples.splits])
    distances = None
    for wanted, bound in row_filter.bounds:
        values = samples.over_splits(samples.find(wanted, "filter"))
        if is_numeric(values.type):
            to_bound = np.abs(_as_floats(values) - bound)
            distances = to_bound if distances is None else np.fmin(distances, to_bound)
    starts = np.cumsum([0, *(len(flags[split]) for split in samples.splits)])

    def example(place: int) -> FilterExample:
        number = int(np.searchsorted(starts, place, "right")) - 1
        split = samples.splits[number]
        row = place - int(starts[number])
        values = (f"{name} {_in_words(samples.column(split, name)[row].as_py())}" for name in names)
        in_catalog = int(samples.rows[split].places[row])
        return FilterExample(split=split, row=in_catalog, values=", ".join(values))

    def examples(side: np.ndarray) -> list[FilterExample]:
        places = np.flatnonzero(side)
        if distances is not None:
            places = places[np.argsort(distances[places], kind="stable")]
        else:
            places = places[:: max(len(places) // _EXAMPLES, 1)]
        return list(map(example, places[:_EXAMPLES].tolist()))

    return FilterReport(
        condition=condition,
        kept=int(passes.sum()),
        dropped=int((~passes).sum()),
        kept_examples=examples(passes),
        dropped_examples=examples(~passes),
    )


def _as_floats(values: pa.Array) -> np.ndarray:
    return np.asarray(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _in_words(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"
    return "missing" if value is None else str(value)[:_CAPTION_CHARACTERS]


def view_figures(store: "CuratedStore[Any, Any]") -> Iterator[Figure]:
    whole = store.unfiltered()
    for report in store.report.get(FILTERS, ()):
        yield from _sides(whole, report)
    samples = SampleTable(whole)
    note = f"The {store.unit} of all splits"
    if "members" in store.content.get("view", {}):
        note += ", with those that a filter left out"
    identifying = (SAMPLE_ID, SPLIT, CONTENT_HASH, DUPLICATE, store.name_column, *store.uncharted)
    for name in samples.names:
        if name in identifying:
            continue
        values = samples.over_splits(name)
        if bars := histogram(values):
            has_gaps = values.null_count > 0
            yield Bars(name, bars, f"{note}, if they have a value." if has_gaps else f"{note}.")


def _sides(whole: "CuratedStore[Any, Any]", report: FilterReport) -> Iterator[Pictures]:
    total = report["kept"] + report["dropped"]
    sides = (
        ("Kept", report["kept"], report["kept_examples"]),
        ("Dropped", report["dropped"], report["dropped_examples"]),
    )
    for side, count, examples in sides:
        items = [
            (f"{caption}: {example['values']}", picture)
            for example in examples
            if example["split"] in whole.content["catalogs"]
            for caption, picture in whole.sample_pictures(example["split"], [example["row"]])[:1]
        ]
        note = f"{count:,} of {total:,} {whole.unit}."
        yield Pictures(f"{side} by {report['condition']}", items, note)


def histogram(values: pa.Array) -> dict[str, float]:
    """The counts of equal ranges of numbers, or of the commonest values. Empty if there is none."""
    if isinstance(values.type, pa.ListType | pa.LargeListType):
        values = values.flatten()
    if pa.types.is_nested(values.type) or isinstance(values.type, pa.BaseExtensionType):
        return {}
    values = values.drop_null()
    if not len(values):
        return {}
    if not is_numeric(values.type):
        return _commonest(values)
    numbers = _as_floats(values)
    numbers = numbers[np.isfinite(numbers)]
    distinct, counts = np.unique(numbers, return_counts=True)
    if len(distinct) <= _BINS:
        return dict(zip(_distinct_words(distinct), counts.tolist(), strict=True))
    edges = np.unique(np.linspace(distinct[0], distinct[-1], _BINS + 1))
    counts, _ = np.histogram(numbers, edges)
    words = _distinct_words(edges)
    ranges = (f"{low} to {high}" for low, high in itertools.pairwise(words))
    return dict(zip(ranges, counts.tolist(), strict=True))


def _distinct_words(numbers: np.ndarray) -> list[str]:
    """With as few digits as tell them apart."""
    words = list(map(_in_words, numbers.tolist()))
    for digits in range(5, 18):
        if len(set(words)) < len(words):
            words = [f"{number:.{digits}g}" for number in numbers.tolist()]
    return words


def _commonest(values: pa.Array) -> dict[str, float]:
    """Empty for a column such as captions, in which no value comes twice."""
    stride = len(values) // _COUNTED_TEXTS + 1
    counted = pc.value_counts(values[::stride] if stride > 1 else values)
    counts = counted.field("counts").to_numpy() * stride
    if len(counts) > _BINS and counts.max() == stride:
        return {}
    order = np.argsort(-counts, kind="stable")
    bars: dict[str, float] = {}
    for place in order[:_BINS].tolist():
        name = _in_words(counted.field("values")[place].as_py())
        bars[name] = bars.get(name, 0) + int(counts[place])
    if len(order) > _BINS:
        bars[f"{len(order) - _BINS:,} others"] = int(counts[order[_BINS:]].sum())
    return bars
