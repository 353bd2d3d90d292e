"""Labels as numbers, and kept columns with one type over all indexes."""

import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import pyarrow as pa

from raydata.core.config.base import to_list
from raydata.core.errors import InputError, suggest
from raydata.core.findings import Findings
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import TEXT, array_of
from raydata.formats.options import ReadOptions
from raydata.formats.values import MISSING, typed
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.entries import Entry
from raydata.kinds.video.index_table import VideoQuestion, cell_text
from raydata.records.joined_arrays import table_with_arrays
from raydata.records.value_checks import (
    LARGEST_FLOAT32,
    float32_centre,
    show_folded,
    usual_spellings,
)
from raydata.records.vocabulary import Vocabulary, plain_ids

UNLABELLED = -1

_INTEGER = re.compile(r"[-+]?\d{1,18}(\.0*)?")
_NUMERIC_FIELD = re.compile(r"(?<![^\s,;|\[])[-+]?\d[\d.:]*(?![^\s,;|\]])")


class _Spelling(NamedTuple):
    """A class as an input spells it."""

    entry: Entry
    text: str


class KnownClasses(NamedTuple):
    """The classes that a store has had."""

    #: Empty if the labels were numbers.
    names: Sequence[str] = ()
    num_classes: int = 0
    #: The `label_column` that they came from.
    column: str | None = None


def continues(classes: object, earlier: Sequence[str]) -> TypeGuard[list[str]]:
    """Whether it is a list of the `earlier` classes, in their order, and then of more."""
    if not isinstance(classes, list):
        return False
    return len(classes) > len(earlier) and classes[: len(earlier)] == list(earlier)


class _ClassNumbers(NamedTuple):
    #: The number of each text that is a label.
    numbers: dict[str, int]
    classes: KnownClasses


class VideoLabels(NamedTuple):
    #: For each entry a class's number, a list of them, or a quantity.
    values: Sequence[int | list[int] | float | None]
    #: The value of an entry without a label.
    missing: int | None
    classes: list[str]
    num_classes: int
    #: What the store is to remember. That outlasts a version without labels.
    known: KnownClasses

    @property
    def labelled(self) -> bool:
        return any(value != self.missing for value in self.values)

    def classes_of(self, entry: int) -> list[str | int]:
        """By their names, if they have some."""
        value = self.values[entry]
        numbers = value if isinstance(value, list) else [value]
        names = self.classes
        return [
            names[number] if number < len(names) else number
            for number in numbers
            if isinstance(number, int) and number >= 0
        ]


def read_labels(
    entries: list[Entry], config: VideoConfig, findings: Findings, known: KnownClasses | None = None
) -> VideoLabels:
    """The `known` classes keep their numbers, unless `classes` gives others."""
    known = known or KnownClasses()
    if config.label_type in ("number", "none"):
        values = _quantities(entries)
        return VideoLabels(values=values, missing=None, classes=[], num_classes=0, known=known)
    read = _several if config.label_type == "multi" else _single
    labels = read(entries, config, findings, known)
    return labels if labels.num_classes else labels._replace(known=known)


def _quantities(entries: list[Entry]) -> list[float | None]:
    """The name of a folder is no quantity."""
    values = [entry.label if isinstance(entry.label, float) else None for entry in entries]
    for entry, value in zip(entries, values, strict=True):
        if value is not None and abs(value) > LARGEST_FLOAT32:
            raise InputError(f"{entry.place}: the label {value} is past float32. Fix the value.")
    known = np.array([value for value in values if value is not None])
    centre = float(float32_centre(known.mean(), known.std())) if len(known) else 0
    if centre:
        raise InputError(
            f"{entries[0].place}: the labels lie so close to {centre:.10g} that float32 would blur "
            "them. Subtract that, or list the column in `keep_columns`, which gives float64, and "
            "set `label_type: none`."
        )
    return values


def _single(
    entries: list[Entry], config: VideoConfig, findings: Findings, known: KnownClasses
) -> VideoLabels:
    labels = _written_or_by_folder(entries)
    pairs = zip(entries, labels, strict=True)
    written = [_Spelling(entry, label) for entry, label in pairs if label is not None]
    numbers, classes = _lasting_numbering(written, config, findings, known)
    values = [numbers.get(label, UNLABELLED) for label in labels]
    _refuse_negative_classes(entries, values, -1 in numbers.values())
    return VideoLabels(values, UNLABELLED, list(classes.names), classes.num_classes, classes)


def _refuse_negative_classes(entries: list[Entry], values: list[int], is_written: bool) -> None:
    """-1 stands for no label, unless the labels are a sentiment or a side: -1 and 1."""
    training = {
        value for entry, value in zip(entries, values, strict=True) if entry.split == "train"
    }
    lowest = min(values)
    if lowest < UNLABELLED or (is_written and training in ({-1, 1}, {-1, 0, 1})):
        classes = sorted(set(values))
        entry = entries[values.index(lowest)]
        raise VideoQuestion(
            f"{entry.place or entry.uri} has the label {lowest}. If that is a class, set "
            f"`classes: {classes}`. If it means no label, set `text.na_values: [{lowest}]`.",
            {"classes": classes},
        )


def _several(
    entries: list[Entry], config: VideoConfig, findings: Findings, known: KnownClasses
) -> VideoLabels:
    lists = [_as_several(entry) for entry in entries]
    written = [
        _Spelling(entry, label)
        for entry, labels in zip(entries, lists, strict=True)
        for label in labels or ()
    ]
    numbers, classes = _lasting_numbering(written, config, findings, known)
    for entry, label in written:
        if numbers.get(label, 0) < 0:
            raise InputError(
                f"{entry.place}: {label} is no class's number. If none applies, leave it empty."
            )
    values = [
        None if labels is None else sorted({numbers[label] for label in labels if label in numbers})
        for labels in lists
    ]
    return VideoLabels(values, None, list(classes.names), classes.num_classes, classes)


def _as_several(entry: Entry) -> tuple[str, ...] | None:
    """A class folder gives one label."""
    if isinstance(entry.label, str):
        return (entry.label,)
    if not isinstance(entry.label, tuple):
        return None
    if len(entry.label) > 2 and set(entry.label) <= {"0", "1"}:
        raise InputError(
            f"{entry.place}: the labels are only 0 and 1, as if one stood for each class. List "
            "the classes that apply instead: [1, 3] for [0, 1, 0, 1]."
        )
    return entry.label


def _lasting_numbering(
    written: list[_Spelling], config: VideoConfig, findings: Findings, known: KnownClasses
) -> _ClassNumbers:
    numbers, names = _numbering(written, config, findings)
    num_classes = max(len(names), max(numbers.values(), default=-1) + 1)
    today = _ClassNumbers(numbers, KnownClasses(names, num_classes, config.label_column))
    if config.classes:
        _warn_of_renumbering(known.names, names, findings)
        return today
    if not num_classes or not known.num_classes:
        return today
    if known.names:
        return _after_known_names(today, known)
    if config.label_column != known.column:
        return today
    if not names:
        classes = today.classes._replace(num_classes=max(num_classes, known.num_classes))
        return _ClassNumbers(numbers, classes)
    if any(map(_INTEGER.fullmatch, names)):
        word = next(name for name in names if not _INTEGER.fullmatch(name))
        raise InputError(
            f"The store's labels are numbers, and with the class {word!r} they would be names and "
            "get other numbers. Give it a number, list all in `classes`, or ingest with `--fresh`."
        )
    return today


def _after_known_names(today: _ClassNumbers, known: KnownClasses) -> _ClassNumbers:
    """New classes follow the known ones. Other labels altogether are numbered anew."""
    spellings = {
        text: today.classes.names[number] if today.classes.names else str(number)
        for text, number in today.numbers.items()
        if number >= 0
    }
    places = _places_among(list(known.names), sorted(set(spellings.values())))
    has_other_source = today.classes.column != known.column or not today.classes.names
    if has_other_source and max(places.values()) < 0:
        return today
    added = [name for name, place in places.items() if place < 0]
    places |= {name: place for place, name in enumerate(added, len(known.names))}
    names = [*known.names, *added]
    numbers = today.numbers | {text: places[name] for text, name in spellings.items()}
    return _ClassNumbers(numbers, KnownClasses(names, len(names), today.classes.column))


def _warn_of_renumbering(before: Sequence[str], now: list[str], findings: Findings) -> None:
    places = {name: place for place, name in enumerate(now)}
    for place, name in enumerate(before):
        if places.get(name, place) != place:
            findings.warn(
                f"`classes` gives {name!r} the number {places[name]}, which was {place}; models "
                "of earlier versions have the old numbers"
            )
            return


def _numbering(
    written: list[_Spelling], config: VideoConfig, findings: Findings
) -> tuple[dict[str, int], list[str]]:
    """The number of each text that is a label, and the class names. Integers are kept."""
    written = _without_missing(written, config)
    counts = Counter(label.text for label in written)
    texts = list(counts)
    plain = dict(zip(texts, _plain(texts), strict=True))
    names = list(config.classes)
    if names:
        numbers = _places_among(names, texts)
        if min(numbers.values(), default=0) >= 0:
            return numbers, names
    if all(map(_INTEGER.fullmatch, plain.values())):
        numbers = {text: int(plain[text].partition(".")[0]) for text in texts}
        _require_within(names, numbers, written)
        return numbers, names
    if names:
        entry, text = next(label for label in written if numbers[label.text] < 0)
        raise InputError(
            f"{entry.uri} has the label {text!r}, which is not in `classes`; {suggest(text, names)}"
        )
    totals = Counter[str]()
    for text, count in counts.items():
        totals[plain[text]] += count
    usual = usual_spellings(totals)
    show_folded(findings.show_guess, {text: usual[plain[text]] for text in texts}, "the labels")
    names = sorted(set(usual.values()))
    _refuse_doubtful_classes(
        [label for label in written if label.entry.label_column], names, config
    )
    places = {name: place for place, name in enumerate(names)}
    return {text: places[usual[plain[text]]] for text in texts}, names


def _plain(texts: list[str]) -> list[str]:
    """Without padding, and with 2.0 as 2."""
    return list(plain_ids(pa.array([text.strip() for text in texts], TEXT)).cast(TEXT).to_pylist())


def _places_among(classes: list[str], texts: list[str]) -> dict[str, int]:
    """-1 for a text that is none of them."""
    values = pa.array(texts, TEXT)
    as_words = Vocabulary(classes, match="word").numbers(values)
    as_numbers = Vocabulary(classes, match="id").numbers(values)
    places = np.where(as_words >= 0, as_words, as_numbers)
    return dict(zip(texts, places.tolist(), strict=True))


def _require_within(classes: list[str], numbers: dict[str, int], written: list[_Spelling]) -> None:
    for entry, text in written if classes else ():
        if numbers[text] >= len(classes):
            raise InputError(
                f"{entry.place or entry.uri} has the label {text}, and `classes` names only 0 to "
                f"{len(classes) - 1}. Add names to it. If labels count from 1, put one first for 0."
            )


def _without_missing(written: list[_Spelling], config: VideoConfig) -> list[_Spelling]:
    """A column's labels are judged together, as in a table: a word among numbers is refused."""
    cells = [label for label in written if label.entry.label_column]
    marks = MISSING - set(config.classes) if config.text.na_values is None else frozenset()
    if not config.classes:
        # A test set often has one placeholder in every row.
        labelled = {label.entry.split for label in cells if label.text not in marks}
        cells = [label for label in cells if label.entry.split in labelled]
        kept = _present(cells, config) if cells else set()
        marks = frozenset(label.text for label in written if label.text not in kept)
    return [label for label in written if not (label.entry.label_column and label.text in marks)]


def _present(cells: list[_Spelling], config: VideoConfig) -> set[str]:
    """The texts that stand for a value."""
    column = cells[0].entry.label_column or ""
    texts = pa.array([label.text.strip() for label in cells], pa.string())

    def place(_: str, text: str) -> str:
        entries = (label.entry for label in cells if label.text.strip() == text)
        return f"{next(entries, cells[0].entry).place}, column {column!r}"

    declared = ReadOptions(options=config.text).declared([column]).get(column)
    values = typed(texts, column, config.text, declared=declared, is_label=True, place=place)
    is_valid = values.is_valid().to_pylist()
    return {label.text for label in itertools.compress(cells, is_valid)}


def _refuse_doubtful_classes(
    written: list[_Spelling], names: list[str], config: VideoConfig
) -> None:
    """Refuse the texts of a column that are more likely numbers, or several labels, than names."""
    if not written or "label_type" in config.given():
        return
    if ReadOptions(options=config.text).declared([written[0].entry.label_column or ""]):
        return
    places = {label.text: label.entry.place for label in reversed(written)}
    if name := _with_numbers(names) or _joined(names):
        is_quantity = re.fullmatch(r"[-+]?\d*\.\d+", name) is not None
        raise VideoQuestion(
            f"{places.get(name, written[0].entry.place)}: the label {name!r} may be a class, "
            "several classes or a quantity. Set `label_type` to class, multi or number. If it is "
            "several fields, set `label_column` to the position of the label.",
            {"label_type": "number" if is_quantity else "multi" if _joined(names) else "class"},
        )


def _written_or_by_folder(entries: list[Entry]) -> list[Any]:
    """UCF101's test lists have no labels, but lie in the same folders as its training videos."""
    by_folder = defaultdict(set)
    for entry in entries:
        if isinstance(entry.label, str):
            by_folder[posixpath.dirname(entry.name)].add(entry.label)
    one_each = len(by_folder) > 1 and all(len(labels) == 1 for labels in by_folder.values())
    of_folder = {folder: min(labels) for folder, labels in by_folder.items() if one_each and folder}
    labelled = {entry.split for entry in entries if entry.label is not None}
    return [
        entry.label if entry.split in labelled else of_folder.get(posixpath.dirname(entry.name))
        for entry in entries
    ]


def _with_numbers(names: list[str]) -> str | None:
    """Scores, several labels and extra columns all look like this. `class 1`, `class 2` do not."""
    numeric = [name for name in names if _NUMERIC_FIELD.search(name)]
    words = {_NUMERIC_FIELD.sub("", name).strip(" ,;|[]") for name in numeric}
    if 2 * len(numeric) > len(names) and (len(words) > 1 or words == {""}):
        return next((name for name in numeric if not _INTEGER.fullmatch(name)), numeric[0])
    return None


def _joined(names: list[str]) -> str | None:
    """A name that is written as a list, or whose parts are classes too."""
    known = set(names)
    for name in names:
        parts = re.split(r"[\s,;|]+", name)
        if (len(parts) > 1 and known.issuperset(parts)) or re.fullmatch(r"\['.*'\]", name):
            return name
    return None


def kept_columns(
    entries: Sequence[Entry], config: VideoConfig, run: Ingestion
) -> dict[str, pa.Array]:
    """A value for each entry. A missing one is NaN among numbers, and otherwise empty.

    Tensors are stored, and their column has cells that point to them.
    """
    columns = {}
    for key in dict.fromkeys([*config.kept, *(key for entry in entries for key in entry.kept)]):
        lacking = [entry for entry in entries if key not in entry.kept]
        name = config.kept.get(key, key)
        if len(lacking) == len(entries):
            raise InputError(
                f"No index has a column {name!r} for `keep_columns`. Check its name against "
                f"{entries[0].place or entries[0].uri}."
            )
        needed = [entry for entry in lacking if entry.split != "test" and key in config.kept]
        if needed:
            raise InputError(
                f"{needed[0].place or needed[0].uri} has no column {name!r}, which only a test "
                "index may lack. Add it there, or take it out of `keep_columns`."
            )
        if lacking:
            where = lacking[0].place or lacking[0].uri
            run.warn(f"{len(lacking):,} videos have no column {name!r} to keep, such as {where}")
        values = [entry.kept.get(key) for entry in entries]
        if any(isinstance(value, np.ndarray) for value in values):
            columns[key] = array_of(table_with_arrays(run.shards, {name: values}), name)
        else:
            columns[key] = _kept_column(values, name)
    return columns


def _kept_column(values: list[Any], name: str) -> pa.Array:
    types = set(map(type, values))
    if list in types:
        lists = [to_list(value) for value in values]
        try:
            column = pa.array(lists)
            return column.cast(pa.large_list(column.type.value_type))
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(
                f"The lists in {name!r} mix types ({error}). Give them one, or do not keep them."
            ) from error
    largest = max((abs(value) for value in values if isinstance(value, int)), default=0)
    if types in ({int}, {bool}) and largest < 2**63:
        return pa.array(values)
    if types & {int, float} and str not in types and largest <= 2**53:
        return pa.array([float("nan" if value is None else value) for value in values])
    return pa.array(map(cell_text, values), pa.string())
