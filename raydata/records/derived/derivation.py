"""The record of how a column was derived, and how two such records differ."""

from collections.abc import Iterator
from os.path import basename
from typing import Any, TypedDict

from raydata.records.derived.file_states import ABSENT


class Derivation(TypedDict):
    """How a column was derived. A trained model needs values that were derived in the same way."""

    #: A hash of the function, and of the options and statistics that shaped its batches.
    recipe: str
    #: What `Store.fitted` gave, if the function read scaled values. A filter fits them again.
    fitted: Any
    #: The columns of `samples()` that it read.
    inputs: list[str]
    #: By path, the checksums of the files that its code names, and of the first that it read.
    named_files: dict[str, str]
    read_files: dict[str, str]


def replaced_files(in_training: Derivation, today: Derivation) -> Iterator[str]:
    """Today's files that stand in the place of one of training, and have other bytes.

    A file that was not read in training may be a new sample's, so it counts only if the code names
    it, or if it has the name of just one that was read, and that one is missing.
    """
    before = in_training["named_files"] | in_training["read_files"]
    now = today["named_files"] | today["read_files"]
    for path, checksum in now.items():
        if path.endswith(".py"):  # the model has its own copy of the code
            continue
        if path in before:
            is_replaced = checksum != before[path]
        elif checksum in (ABSENT, *before.values()):
            is_replaced = False
        elif path in today["named_files"]:
            is_replaced = True
        else:
            namesakes = [other for other in before if basename(other) == basename(path)]
            is_replaced = len(namesakes) == 1 and before[namesakes[0]] not in now.values()
        if is_replaced:
            yield path


def is_alike(in_training: Derivation, today: Derivation | None) -> bool:
    if today is None or today["recipe"] != in_training["recipe"]:
        return False
    return not any(replaced_files(in_training, today))
