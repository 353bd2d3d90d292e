"""From labels as they are written to numbers."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata.core.errors import InputError, suggest
from raydata.formats.options import fold
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.entries import Entry
from raydata.records.value_checks import (
    LARGEST_FLOAT32,
    rounded_integer,
    warn_of_lookalikes,
    warn_of_rounding,
)

UNLABELLED = -1

_INTEGER = re.compile(r"[-+]?\d{1,18}(\.0*)?")
_NUMERIC_FIELD = re.compile(r"(?<![^\s,;|\[])[-+]?\d[\d.:]*(?![^\s,;|\]])")


class Labels(NamedTuple):
    #: For each entry a class's number, a list of them, or a quantity.
    values: Sequence[Any]
    #: The value of an entry without a label.
    missing: int | None
    classes: list[str]
    num_classes: int

    @property
    def labelled(self) -> bool:
        return any(value != self.missing for value in self.values)


def read_labels(entries: list[Entry], config: VideoConfig, warn: Callable[[str], None]) -> Labels:
    if config.label_type == "number":
        return Labels(_quantities(entries, warn), None, [], 0)
    if config.label_type == "multi":
        return _several(entries, config.classes, warn)
    numbers, classes = number_labels(entries, config.classes, warn)
    return Labels(numbers, UNLABELLED, classes, max(len(classes), max(numbers) + 1))


def _quantities(entries: list[Entry], warn: Callable[[str], None]) -> list[float | None]:
    """The name of a folder is no quantity."""
    values = [entry.label if isinstance(entry.label, float) else None for entry in entries]
    for entry, value in zip(entries, values, strict=True):
        if value is not None and abs(value) > LARGEST_FLOAT32:
            raise InputError(f"{entry.place}: the label {value} is past float32. Fix the value.")
    known = np.array([value for value in values if value is not None])
    warn_of_rounding(warn, rounded_integer(known), "the label", "scale the labels down")
    return values


def _several(entries: list[Entry], classes: tuple[str, ...], warn: Callable[[str], None]) -> Labels:
    """A class folder gives one label."""
    lists: list[Any] = [(e.label,) if isinstance(e.label, str) else e.label for e in entries]
    for entry, own in zip(entries, lists, strict=True):
        if own and len(own) > 2 and set(own) <= {"0", "1"}:
            raise InputError(
                f"{entry.place}: the labels are only 0 and 1, as if one stood for each class. List "
                "the classes that apply instead: [1, 3] for [0, 1, 0, 1]."
            )
    written = [(e, label) for e, own in zip(entries, lists, strict=True) for label in own or ()]
    numbers, names = _numbering(written, classes, warn)
    for entry, label in written:
        if numbers[label] < 0:
            raise InputError(
                f"{entry.place}: {label} is no class's number. If none applies, leave it empty."
            )
    values = [None if own is None else sorted({numbers[label] for label in own}) for own in lists]
    return Labels(values, None, names, max(len(names), max(numbers.values(), default=-1) + 1))


def number_labels(
    entries: list[Entry], classes: tuple[str, ...], warn: Callable[[str], None]
) -> tuple[list[int], list[str]]:
    """Each entry's class, and the class names."""
    labels = _written_or_by_folder(entries)
    written = [(e, label) for e, label in zip(entries, labels, strict=True) if label is not None]
    numbers, names = _numbering(written, classes, warn)
    return [UNLABELLED if label is None else numbers[label] for label in labels], names


def _numbering(
    written: list[tuple[Entry, str]], classes: tuple[str, ...], warn: Callable[[str], None]
) -> tuple[dict[str, int], list[str]]:
    """Each label's number, and the class names. Labels written as integers are kept."""
    found = sorted({label for _, label in written})
    if all(map(_INTEGER.fullmatch, found)) and not set(found) <= set(classes):
        names = list(classes)
        numbers = {label: int(label.partition(".")[0]) for label in found}
    elif classes:
        names = list(classes)
        numbers = _match_classes(found, names)
    else:
        names = found
        numbers = {name: number for number, name in enumerate(names)}
        warn_of_lookalikes(warn, names, "the labels", "list the spellings to keep in `classes`")
        _warn_of_numbers(names, warn)
        _warn_of_joined(names, warn)
    for entry, label in written:
        if label not in numbers:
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
    one_each = len(by_folder) > 1 and all(len(found) == 1 for found in by_folder.values())
    of_folder = {folder: min(found) for folder, found in by_folder.items() if one_each and folder}
    labelled = {entry.split for entry in entries if entry.label is not None}
    return [
        entry.label if entry.split in labelled else of_folder.get(posixpath.dirname(entry.name))
        for entry in entries
    ]


def _match_classes(labels: list[str], classes: list[str]) -> dict[str, int]:
    """A label is the class of its name, or else the only one that differs in case or padding."""
    numbers = {name: number for number, name in enumerate(classes)}
    alike = defaultdict(list)
    for name, number in numbers.items():
        alike[fold(name)].append(number)
    return {
        label: alike[fold(label)][0] for label in labels if len(alike[fold(label)]) == 1
    } | numbers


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
