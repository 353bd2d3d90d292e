"""What there is to predict: classes or numbers."""

from collections.abc import Collection, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError, suggest
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import TEXT
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.content import Target
from raydata.kinds.tables.statistics import MAX_COUNTED
from raydata.records.value_checks import fold_values, warn_of_lookalikes

_MAX_INTEGER_CLASSES = 20


def describe_target(
    config: TableConfig,
    name: str,
    kind: pa.DataType,
    values: Mapping[str, set[str]],
    run: Ingestion,
) -> Target:
    """`values` are each split's distinct targets as text, or more than MAX_COUNTED of them."""
    train = values["train"]
    integers = kind != TEXT and all(value.removeprefix("-").isdecimal() for value in train)
    like_classes = kind == TEXT or (integers and len(train) <= _MAX_INTEGER_CLASSES)
    task = config.task or ("classification" if like_classes else "regression")
    guessed = "" if config.task else " (a guess; `task` overrides it)"
    if task == "regression":
        if kind == TEXT:
            raise InputError(f"The target {name!r} holds text, so it cannot be regressed on.")
        run.show_guess(f"target: {name}, for regression{guessed}")
        return Target(task=task, classes=[])
    _check_classes(name, train, values["val"], values["test"])
    where = f"the target {name!r}"
    warn_of_lookalikes(run.warn, sorted(train), where, "join them with `target_map`", _bare)
    run.show_guess(f"target: {name}, with {len(train):,} classes{guessed}")
    return Target(task=task, classes=sorted(map(int, train)) if integers else sorted(train))


def _check_classes(name: str, train: Collection[str], val: set[str], test: set[str]) -> None:
    if len(train) > MAX_COUNTED:
        raise InputError(
            f"The target {name!r} has over {MAX_COUNTED:,} classes. Check `target` and `task`."
        )
    for split, classes in (("val", val), ("test", test)):
        if absent := sorted(classes.difference(train)):
            raise InputError(
                f"The class {absent[0]!r} of {name!r} is in {split} but not in train; "
                f"{suggest(absent[0], sorted(train))} If it is another spelling, set `target_map`. "
                "If it is rare, add rows or change `split_seed`."
            )


def _bare(classes: pa.Array) -> pa.Array:
    """Some files end each line, and so its class, with a full stop."""
    return pc.utf8_rtrim(fold_values(classes), ". ")
