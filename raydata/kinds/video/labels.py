"""Labels as numbers, and kept columns with one type over all indexes."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.config.base import to_list
from raydata.core.errors import InputError, suggest
from raydata.formats.columns import TEXT
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.entries import Entry
from raydata.kinds.video.index_table import cell_text
from raydata.records.value_checks import (
    LARGEST_FLOAT32,
    rounded_integer,
    warn_of_lookalikes,
    warn_of_rounding,
)
from raydata.records.vocabulary import Vocabulary

UNLABELLED = -1

_INTEGER = re.compile(r"[-+]?\d{1,18}(\.0*)?")
_NUMERIC_FIELD = re.compile(r"(?<![^\s,;|\[])[-+]?\d[\d.:]*(?![^\s,;|\]])")


class VideoLabels(NamedTuple):
    #: For each entry a class's number, a list of them, or a quantity.
    values: Sequence[int | list[int] | float | None]
    #: The value of an entry without a label.
    missing: int | None
    classes: list[str]
    num_classes: int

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
    entries: list[Entry], config: VideoConfig, warn: Callable[[str], None]
) -> VideoLabels:
    if config.label_type == "number":
        return VideoLabels(
            values=_quantities(entries, warn), missing=None, classes=[], num_classes=0
        )
    if config.label_type == "multi":
        return _several(entries, config.classes, warn)
    numbers, classes = number_labels(entries, config.classes, warn)
    num_classes = max(len(classes), max(numbers) + 1)
    return VideoLabels(values=numbers, missing=UNLABELLED, classes=classes, num_classes=num_classes)


def _quantities(entries: list[Entry], warn: Callable[[str], None]) -> list[float | None]:
    """The name of a folder is no quantity."""
    values = [entry.label if isinstance(entry.label, float) else None for entry in entries]
    for entry, value in zip(entries, values, strict=True):
        if value is not None and abs(value) > LARGEST_FLOAT32:
            raise InputError(f"{entry.place}: the label {value} is past float32. Fix the value.")
    known = np.array([value for value in values if value is not None])
    warn_of_rounding(warn, rounded_integer(known), "the label", "scale the labels down")
    return values


def _several(
    entries: list[Entry], classes: tuple[str, ...], warn: Callable[[str], None]
) -> VideoLabels:
    lists = [_as_several(entry) for entry in entries]
    written = [
        (entry, label)
        for entry, labels in zip(entries, lists, strict=True)
        for label in labels or ()
    ]
    numbers, names = _numbering(written, classes, warn)
    for entry, label in written:
        if numbers[label] < 0:
            raise InputError(
                f"{entry.place}: {label} is no class's number. If none applies, leave it empty."
            )
    values = [
        None if labels is None else sorted({numbers[label] for label in labels}) for labels in lists
    ]
    num_classes = max(len(names), max(numbers.values(), default=-1) + 1)
    return VideoLabels(values=values, missing=None, classes=names, num_classes=num_classes)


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


def number_labels(
    entries: list[Entry], classes: tuple[str, ...], warn: Callable[[str], None]
) -> tuple[list[int], list[str]]:
    """Each entry's class, and the class names."""
    labels = _written_or_by_folder(entries)
    pairs = zip(entries, labels, strict=True)
    written = [(entry, label) for entry, label in pairs if label is not None]
    numbers, names = _numbering(written, classes, warn)
    return [UNLABELLED if label is None else numbers[label] for label in labels], names


def _numbering(
    written: list[tuple[Entry, str]], classes: tuple[str, ...], warn: Callable[[str], None]
) -> tuple[dict[str, int], list[str]]:
    """Each label's number, and the class names. Labels written as integers are kept."""
    spellings = sorted({label for _, label in written})
    if all(map(_INTEGER.fullmatch, spellings)) and not set(spellings) <= set(classes):
        return {label: int(label.partition(".")[0]) for label in spellings}, list(classes)
    names = list(classes) or spellings
    if not classes:
        warn_of_lookalikes(warn, names, "the labels", "list the spellings to keep in `classes`")
        _warn_of_numbers(names, warn)
        _warn_of_joined(names, warn)
    places = Vocabulary(names, match="label").numbers(pa.array(spellings, TEXT))
    numbers = dict(zip(spellings, places.tolist(), strict=True))
    for entry, label in written:
        if numbers[label] < 0:
            raise InputError(
                f"{entry.uri} has the label {label!r}, which is not in `classes`; "
                f"{suggest(label, names)}"
            )
    return numbers, names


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


def _warn_of_numbers(names: list[str], warn: Callable[[str], None]) -> None:
    """Scores, several labels and extra columns all look like this. `class 1`, `class 2` do not."""
    numeric = [name for name in names if _NUMERIC_FIELD.search(name)]
    words = {_NUMERIC_FIELD.sub("", name).strip(" ,;|[]") for name in numeric}
    if 2 * len(numeric) > len(names) and (len(words) > 1 or words == {""}):
        example = next((name for name in names if not _INTEGER.fullmatch(name)), names[0])
        warn(
            f"the labels hold numbers but are not all integers, so each of the {len(names):,} "
            f"texts became a class, such as {example!r}; set `label_column` or `label_type`, or "
            "list them in `classes`"
        )


def _warn_of_joined(names: list[str], warn: Callable[[str], None]) -> None:
    known = set(names)
    for name in names:
        parts = re.split(r"[\s,;|]+", name)
        if len(parts) > 1 and known.issuperset(parts):
            warn(
                f"{name!r} became one class, and its parts are classes too; if they are several "
                "labels, set `label_type: multi` and `label_separator`, or else list `classes`"
            )
            return


def kept_columns(
    entries: Sequence[Entry], config: VideoConfig, warn: Callable[[str], None]
) -> dict[str, pa.Array]:
    """A value for each entry. A missing one is NaN among numbers, and otherwise empty."""
    columns = {}
    for key in dict.fromkeys([*config.kept, *(key for entry in entries for key in entry.kept)]):
        lacking = [entry for entry in entries if key not in entry.kept]
        name = config.kept.get(key, key)
        if len(lacking) == len(entries):
            raise InputError(
                f"No index has a column {name!r} for `keep_columns`. Check its name against "
                f"{entries[0].place or entries[0].uri}."
            )
        if lacking:
            where = lacking[0].place or lacking[0].uri
            warn(f"{len(lacking):,} videos have no column {name!r} to keep, such as {where}")
        columns[key] = _kept_column([entry.kept.get(key) for entry in entries], name)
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
