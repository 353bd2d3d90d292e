"""What an ingest learns of a table's rows as it writes them, and what that says of the target."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError, suggest
from raydata.core.findings import Findings
from raydata.core.order.positions import SPLITS
from raydata.formats.columns import TEXT, ColumnRun, arrays_of, column_runs, ids_as_text, is_list
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.encoding import Target
from raydata.kinds.tables.preprocessing import (
    MAX_COUNTED,
    ColumnSummary,
    add_summaries,
    add_summary,
    blurred_centres,
    numbers_of,
    summarise,
    summarise_run,
)
from raydata.records.value_checks import (
    EXACT_IN_FLOAT32,
    MOST_INTEGER_CLASSES,
    keep_largest,
    listed,
    rounded_integer,
    show_folded,
    usual_spellings,
)

#: Stands among the splits for the rows that are in none, though they have a target.
LEFT_OUT = "left out"


class RowTally(TypedDict):
    """What is known of some rows besides their values. It is JSON, for a task's result."""

    counts: Counter[str]
    #: What the files call the target.
    target_name: str
    #: The training rows' columns, and the columns of text in the other splits.
    train: dict[str, ColumnSummary]
    held_out: dict[str, ColumnSummary]
    #: Of the training rows' target, if it is numbers.
    target: ColumnSummary
    #: How often each split has each target, as text, until there are more than MAX_COUNTED.
    targets: dict[str, dict[str, int]]
    #: For those targets that a ratio held out, the lowest hash of such a row.
    examples: dict[str, int]
    #: The keys of `target_map` that occurred.
    spellings: dict[str, None]
    #: For a column, an integer of it that float32 changes.
    rounded: dict[str, int]
    #: The splits that the split column names.
    named: dict[str, None]
    #: How many rows were split by their features, and the frequent hashes with their counts.
    hashed: int
    frequent: list[tuple[int, int]]
    #: One task's rows of each file, where rows are split by their features.
    rows: dict[str, int]


def empty_tally() -> RowTally:
    return RowTally(
        counts=Counter(),
        target_name="",
        train=defaultdict(ColumnSummary),
        held_out=defaultdict(ColumnSummary),
        target=ColumnSummary(),
        targets={split: {} for split in (*SPLITS, LEFT_OUT)},
        examples={},
        spellings={},
        rounded={},
        named={},
        hashed=0,
        frequent=[],
        rows={},
    )


def add_tally(total: RowTally, more: RowTally) -> None:
    """Add `more` to `total`, in place."""
    total["counts"].update(more["counts"])
    total["target_name"] = total["target_name"] or more["target_name"]
    for name, summary in more["train"].items():
        add_summary(total["train"][name], summary)
    for name, summary in more["held_out"].items():
        add_summary(total["held_out"][name], summary)
    add_summary(total["target"], more["target"])
    for split, counts in more["targets"].items():
        _add_counts(total["targets"][split], counts)
    _add_examples(total["examples"], more["examples"])
    total["spellings"] |= more["spellings"]
    keep_largest(total["rounded"], more["rounded"])
    total["named"] |= more["named"]
    total["hashed"] += more["hashed"]
    total["frequent"] += more["frequent"]


def _add_counts(total: dict[str, int], more: dict[str, int]) -> None:
    if len(total) <= MAX_COUNTED:
        for value, count in more.items():
            total[value] = total.get(value, 0) + count


def _add_examples(total: dict[str, int], more: dict[str, int]) -> None:
    if len(total) <= MAX_COUNTED:
        for value, row_hash in more.items():
            total[value] = min(row_hash, total.get(value, row_hash))


def tally_rows(tally: RowTally, rows: pa.Table, split: str, target: str) -> None:
    """Add some rows of a split to `tally`, in place."""
    columns = arrays_of(rows, rows.column_names)
    rounded: dict[str, int | None] = dict.fromkeys(columns)
    targets = columns.pop(target)
    rounded[target] = rounded_integer(targets)
    tally_targets(tally, targets, split)
    if split == "train" and targets.type != TEXT:
        add_summary(tally["target"], summarise(targets))
    summaries: dict[str, ColumnSummary] = {}
    for run in column_runs(columns):
        for name in _with_large_numbers(run):
            column = columns[name]
            rounded[name] = rounded_integer(column.flatten() if is_list(column.type) else column)
        if split == "train" or run.values.type == TEXT:
            summaries.update(zip(run.names, summarise_run(run), strict=True))
    keep_largest(tally["rounded"], rounded)
    totals = tally["train"] if split == "train" else tally["held_out"]
    names = [name for name in columns if name in summaries]  # features keep the columns' order
    add_summaries([totals[name] for name in names], [summaries[name] for name in names])


def _with_large_numbers(run: ColumnRun) -> list[str]:
    """The columns that may have an integer which float32 changes."""
    if len(run.names) == 1:
        return run.names
    sizes = np.abs(numbers_of(run.values)).reshape(len(run.names), -1)
    return list(itertools.compress(run.names, (sizes > EXACT_IN_FLOAT32).any(1)))


def tally_targets(tally: RowTally, targets: pa.Array, split: str) -> None:
    if len(targets) and len(tally["targets"][split]) <= MAX_COUNTED:
        values, counts = pc.value_counts(targets)[: MAX_COUNTED + 1].flatten()
        texts = ids_as_text(values).to_pylist()
        _add_counts(tally["targets"][split], dict(zip(texts, counts.to_pylist(), strict=True)))


def tally_examples(tally: RowTally, targets: pa.Array, hashes: np.ndarray) -> None:
    """Note rows that a ratio held out."""
    if len(targets) and len(tally["examples"]) <= MAX_COUNTED:
        encoded = targets.dictionary_encode()
        lowest = np.full(len(encoded.dictionary), np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(lowest, encoded.indices.to_numpy(), hashes)
        texts = ids_as_text(encoded.dictionary[: MAX_COUNTED + 1]).to_pylist()
        _add_examples(tally["examples"], dict(zip(texts, lowest.tolist(), strict=False)))


def _are_integers(kind: pa.DataType, tally: RowTally) -> bool:
    values = (value for split in SPLITS for value in tally["targets"][split])
    return kind != TEXT and all(value.removeprefix("-").isdecimal() for value in values)


def task_of(config: TableConfig, kind: pa.DataType, tally: RowTally) -> str:
    """`kind` is the type of the stored target."""
    distinct = {value for split in SPLITS for value in tally["targets"][split]}
    are_few_integers = len(distinct) <= MOST_INTEGER_CLASSES and _are_integers(kind, tally)
    return config.task or ("classification" if kind == TEXT or are_few_integers else "regression")


def class_spellings(
    config: TableConfig, tally: RowTally, earlier: Sequence[str] = ()
) -> dict[str, str]:
    """The class of each target: its spelling in `earlier`, or else the commonest in `train`."""
    targets = [value for split_counts in tally["targets"].values() for value in split_counts]
    counts = dict.fromkeys([*targets, *earlier], 0) | tally["targets"]["train"]
    if config.fold_case is False:
        return {value: value for value in counts}
    spellings = usual_spellings(counts)
    for value in counts:  # some files end each line, and so its class, with a full stop
        bare = value.rstrip().removesuffix(".")
        if bare in counts:
            spellings[value] = spellings[bare]
    kept = {spellings[name]: name for name in reversed(earlier)}
    spellings = {value: kept.get(usual, usual) for value, usual in spellings.items()}
    return spellings | {name: name for name in earlier}


def describe_target(
    config: TableConfig,
    kind: pa.DataType,
    tally: RowTally,
    earlier: Sequence[Any],
    findings: Findings,
) -> Target:
    """What there is to predict: classes or numbers.

    `kind` is the type of the stored column, and the `earlier` classes keep their numbers.
    """
    name = tally["target_name"]
    task = task_of(config, kind, tally)
    guessed = "" if config.task else " (a guess; `task` overrides it)"
    if task == "regression":
        _check_quantity(config, kind, tally)
        findings.show_guess(f"target: {name}, for regression{guessed}")
        return Target(task=task, classes=[])
    are_integers = _are_integers(kind, tally)
    kept = _kept_classes(config, earlier, are_integers, tally)
    spellings = class_spellings(config, tally, kept)
    trained = sorted({spellings[value] for value in tally["targets"]["train"]})
    _check_classes(config, trained, kept, spellings, tally)
    held_out = {spellings[value] for split in SPLITS[1:] for value in tally["targets"][split]}
    untrained = sorted(held_out - set(trained))
    classes = list(dict.fromkeys([*kept, *trained, *untrained]))
    if untrained:
        findings.warn(
            f"train has no row of {listed(untrained)} in {name!r}, so a model misses the held-out "
            "ones; if that is another spelling of a class, set `target_map`"
        )
    findings.show_guess(f"target: {name}, with {len(classes):,} classes{guessed}")
    if are_integers and not (kept and isinstance(earlier[0], str)):
        return Target(task=task, classes=sorted(map(int, classes)))
    target = Target(task=task, classes=classes)
    others = {value: usual for value, usual in sorted(spellings.items()) if value != usual}
    if others:
        target["spellings"] = others
        show_folded(findings.show_guess, others, f"the target {name!r}")
    return target


def _kept_classes(
    config: TableConfig, earlier: Sequence[Any], are_integers: bool, tally: RowTally
) -> list[str]:
    """As text. None is kept if words have replaced all integers, or integers all words."""
    names = list(map(str, earlier))
    if not earlier or are_integers != isinstance(earlier[0], str):
        return names
    if not any(name in tally["targets"][split] for name in names for split in SPLITS):
        return []
    if not are_integers and list(earlier) != list(range(len(earlier))):
        raise InputError(
            f"{config.path}: the classes of {tally['target_name']!r} were the integers "
            f"{listed(names)} and now have text, which is numbered from 0. Write every class as an "
            "integer, or number them anew with `--fresh`."
        )
    return names


def _check_quantity(config: TableConfig, kind: pa.DataType, tally: RowTally) -> None:
    name = tally["target_name"]
    if kind == TEXT:
        raise InputError(f"The target {name!r} holds text, so it cannot be regressed on.")
    (centre,) = blurred_centres(tally["target"])
    if centre and not config.allow_rounding:
        raise InputError(
            f"{config.path}: the target {name!r} varies so little around {centre:.15g} that "
            "float32 would blur it. Subtract that from the column, or set `allow_rounding: true`."
        )


def _check_classes(
    config: TableConfig,
    classes: list[str],
    kept: list[str],
    spellings: dict[str, str],
    tally: RowTally,
) -> None:
    """`classes` are those in train, and `kept` those of earlier versions.

    In a store that has classes, a new one may begin among the held-out rows, as the newest do.
    """
    name = tally["target_name"]
    if any(len(tally["targets"][split]) > MAX_COUNTED for split in SPLITS):
        raise InputError(
            f"The target {name!r} has over {MAX_COUNTED:,} classes. Check `target` and `task`."
        )
    for split in (LEFT_OUT, "val", "test"):
        absent = sorted({spellings[value] for value in tally["targets"][split]} - set(classes))
        if absent and split == LEFT_OUT:
            option = "`drop_na`" if config.drop_na else "`split_key`"
            raise InputError(
                f"{config.path}: {option} leaves train no row of the class {absent[0]!r} of "
                f"{name!r}. Remove {option}, or leave the class out with `filter`."
            )
        if absent and not kept:
            raise InputError(
                f"The class {absent[0]!r} of {name!r} is in {split} but not in train; "
                f"{suggest(absent[0], classes)} If it is another spelling, set `target_map`. "
                "If not, add rows of it to train, or leave it out with `filter`."
            )
