"""From labels as they are written to numbers."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable

from raydata.core.errors import InputError, suggest
from raydata.formats.options import fold
from raydata.formats.value_checks import warn_of_lookalikes
from raydata.video.inputs import Entry

UNLABELLED = -1

_INTEGER = re.compile(r"[-+]?\d{1,18}(\.0*)?")
_NUMERIC_FIELD = re.compile(r"(?<![^\s,;|\[])[-+]?\d[\d.:]*(?![^\s,;|\]])")


def number_labels(
    entries: list[Entry], classes: tuple[str, ...], warn: Callable[[str], None]
) -> tuple[list[int], list[str]]:
    """Each entry's label, and the class names. Labels written as integers in an index are kept."""
    labels = _written_or_by_folder(entries)
    found = sorted({label for label in labels if label is not None})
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
    for entry, label in zip(entries, labels, strict=True):
        if label is not None and label not in numbers:
            raise InputError(
                f"{entry.uri} has the label {label!r}, which is not in `classes`; "
                f"{suggest(label, names)}"
            )
    return [UNLABELLED if label is None else numbers[label] for label in labels], names


def _written_or_by_folder(entries: list[Entry]) -> list[str | None]:
    """UCF101's test lists have no labels, but lie in the same folders as its training videos."""
    by_folder = defaultdict(set)
    for entry in entries:
        if entry.label is not None:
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
            f"texts became a class, such as {example!r}; set `label_column`, or list them in "
            "`classes`"
        )
