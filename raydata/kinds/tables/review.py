"""What an ingest learns of a table's rows, and what it then decides and tells of them."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import TypedDict

import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError, suggest
from raydata.core.findings import Findings
from raydata.core.order.positions import SPLITS
from raydata.core.store.chunks import decode_schema
from raydata.formats.columns import TEXT, array_of, ids_as_text, is_list, leaf_type
from raydata.formats.values import DATE_TYPE, looks_typed
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.encoding import TableContent, Target
from raydata.kinds.tables.preprocessing import (
    MAX_COUNTED,
    CategoryStep,
    ColumnSummary,
    add_summary,
    category_counts,
    summarise,
)
from raydata.records.value_checks import (
    LARGEST_FLOAT32,
    fold_values,
    keep_largest,
    listed,
    rounded_integer,
    warn_of_idle_options,
    warn_of_lookalikes,
    warn_of_rounding,
)

_MAX_INTEGER_CLASSES = 20
#: The most columns that get a warning of one sort each.
_MAX_WARNINGS = 10
#: Past this, a column's squares can overflow float64.
_LARGEST_NORMALIZED = 1e140


class RowTally(TypedDict):
    """What is known of some rows besides their values."""

    counts: Counter[str]
    #: What the files call the target.
    target_name: str
    #: The training rows' columns, and the columns of text in the other splits.
    train: dict[str, ColumnSummary]
    held_out: dict[str, ColumnSummary]
    #: Each split's distinct targets as text, until there are more than MAX_COUNTED.
    targets: dict[str, dict[str, None]]
    #: The keys of `target_map` that occurred.
    spellings: dict[str, None]
    #: For a column, an integer of it that float32 changes.
    rounded: dict[str, int]
    #: The columns of the first file that has just those, for formats whose rows all have the same.
    layouts: dict[str, list[str]]


def empty_tally() -> RowTally:
    return RowTally(
        counts=Counter(),
        target_name="",
        train=defaultdict(ColumnSummary),
        held_out=defaultdict(ColumnSummary),
        targets={split: {} for split in SPLITS},
        spellings={},
        rounded={},
        layouts={},
    )


def add_tally(total: RowTally, more: RowTally) -> None:
    """Add `more` to `total`, in place."""
    total["counts"].update(more["counts"])
    total["target_name"] = total["target_name"] or more["target_name"]
    for name, summary in more["train"].items():
        add_summary(total["train"][name], summary)
    for name, summary in more["held_out"].items():
        add_summary(total["held_out"][name], summary)
    for split, values in more["targets"].items():
        if len(total["targets"][split]) <= MAX_COUNTED:
            total["targets"][split] |= values
    total["spellings"] |= more["spellings"]
    keep_largest(total["rounded"], more["rounded"])
    for uri, names in more["layouts"].items():
        if names not in total["layouts"].values():
            total["layouts"][uri] = names


def tally_rows(tally: RowTally, rows: pa.Table, split: str, target: str) -> None:
    """Add some rows of a split to `tally`, in place."""
    for name in rows.column_names:
        column = array_of(rows, name)
        values = column.flatten() if is_list(column.type) else column
        keep_largest(tally["rounded"], {name: rounded_integer(values)})
        if name == target:
            seen = tally["targets"][split]
            if len(seen) <= MAX_COUNTED:
                seen |= dict.fromkeys(ids_as_text(pc.unique(column)).to_pylist())
        elif split == "train":
            add_summary(tally["train"][name], summarise(column))
        elif column.type == TEXT:
            add_summary(tally["held_out"][name], summarise(column))


def describe_target(
    config: TableConfig, kind: pa.DataType, tally: RowTally, findings: Findings
) -> Target:
    """What there is to predict: classes or numbers. `kind` is the type of the stored column."""
    name = tally["target_name"]
    values = {split: set(targets) for split, targets in tally["targets"].items()}
    train = values["train"]
    integers = kind != TEXT and all(value.removeprefix("-").isdecimal() for value in train)
    like_classes = kind == TEXT or (integers and len(train) <= _MAX_INTEGER_CLASSES)
    task = config.task or ("classification" if like_classes else "regression")
    guessed = "" if config.task else " (a guess; `task` overrides it)"
    if task == "regression":
        if kind == TEXT:
            raise InputError(f"The target {name!r} holds text, so it cannot be regressed on.")
        findings.show_guess(f"target: {name}, for regression{guessed}")
        return Target(task=task, classes=[])
    _check_classes(name, train, values["val"], values["test"])
    where = f"the target {name!r}"
    warn_of_lookalikes(findings.warn, sorted(train), where, "join them with `target_map`", _bare)
    findings.show_guess(f"target: {name}, with {len(train):,} classes{guessed}")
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


class TableReview:
    """What each column became, and what was not used as it was given."""

    def __init__(
        self,
        config: TableConfig,
        content: TableContent,
        tally: RowTally,
        row_numbers: set[str],
        findings: Findings,
    ) -> None:
        self._config = config
        self._tally = tally
        self._findings = findings
        self._regression = content["target"]["task"] == "regression"
        steps = {step["column"]: step for step in content["preprocessing"]}
        self._categories = [step for step in steps.values() if "categories" in step]
        self._numbers = {name: step for name, step in steps.items() if "fill" in step}
        #: The stored columns by what they became.
        self.roles = defaultdict[str, list[str]](list)
        for field in decode_schema(content["splits"]["train"]["schema"]):
            if field.name == config.target:
                continue
            if field.name in config.id_columns:
                role = "ids"
            elif field.name in row_numbers:
                role = "row numbers"
            elif field.name not in steps:
                role = "unused"
            elif field.name not in self._numbers:
                role = "categories"
            else:
                role = "dates, as seconds" if leaf_type(field.type) == DATE_TYPE else "numbers"
            self.roles[role].append(field.name)

    def tell(self, inferred: Collection[str]) -> None:
        """`inferred` are the columns whose type was worked out from text."""
        self._refuse_overflow()
        for role in ("numbers", "dates, as seconds", "categories", "ids"):
            if role in self.roles:
                self._findings.show_guess(f"{role}: {listed(self.roles[role])}")
        self._unused_columns()
        self._absent_columns()
        self._spoiled_numbers(inferred)
        self._cut_categories()
        if self._config.fold_case is None:
            self._lookalikes()
        if not self._config.allow_rounding:
            self._rounding()
        self._idle_options()

    def _refuse_overflow(self) -> None:
        config = self._config
        limits = {
            name: min(LARGEST_FLOAT32 * min(step["scale"]), _LARGEST_NORMALIZED)
            for name, step in self._numbers.items()
        }
        if self._regression:
            limits[config.target] = LARGEST_FLOAT32
        for name, value in self._tally["rounded"].items():
            if name in limits and abs(value) > limits[name]:
                raise InputError(
                    f"{config.path}, column {name!r}: {float(value)} is too large for float32. "
                    "Rescale the column, or if the value stands for a missing one, list it in "
                    "`na_values` as the file spells it."
                )

    def _spoiled_numbers(self, inferred: Collection[str]) -> None:
        columns: dict[str, Collection[str]] = {
            name: summary.get("counts", {}) for name, summary in self._tally["train"].items()
        }
        columns[self._tally["target_name"]] = self._tally["targets"]["train"]
        warnings = []
        for name, values in columns.items():
            strays = [value for value in values if not looks_typed(value)]
            if name in inferred and 0 < 3 * len(strays) < len(values):
                warnings.append(
                    f"most values of {name!r} are numbers or dates, but it was read as text "
                    f"because of {strays[0]!r}; fix such values, list them in `na_values` if they "
                    f"are missing, or set `types: {{{name}: text}}` under `text`"
                )
        for warning in warnings[:_MAX_WARNINGS]:
            self._findings.warn(warning)

    def _unused_columns(self) -> None:
        if unused := self.roles.get("unused"):
            self._findings.warn(
                f"no features come from {listed(unused)}: in train they are empty, or never "
                "repeat; name them in `drop_columns`, or raise `max_categories`"
            )
        if row_numbers := self.roles.get("row numbers"):
            self._findings.warn(
                f"no features come from {listed(row_numbers)}, taken for pandas' row numbers; "
                "name that in `drop_columns`, or give the column a name to use it"
            )

    def _absent_columns(self) -> None:
        layouts = self._tally["layouts"]
        everywhere = {name for names in layouts.values() for name in names}
        for uri, names in list(layouts.items())[:_MAX_WARNINGS]:
            if absent := sorted(everywhere.difference(names)):
                self._findings.warn(
                    f"{uri} lacks {listed(absent)}, which other files have, so the values count "
                    "as missing; name the columns alike, or list them in `drop_columns`"
                )

    def _cut_categories(self) -> None:
        cut = []
        needed = 0
        for step in self._categories:
            count = len(category_counts(self._tally["train"][step["column"]], self._config))
            if count > len(step["categories"]):
                total = f"{count:,} or more" if count == MAX_COUNTED else f"{count:,}"
                cut.append(f"{len(step['categories']):,} of {total} in {step['column']}")
                needed = max(needed, count)
        if cut:
            self._findings.warn(
                f"only the commonest categories were kept ({listed(cut)}), and the others count "
                f"as missing; set `max_categories: {needed}`, or use `id_columns` or "
                "`drop_columns`"
            )

    def _lookalikes(self) -> None:
        warnings: list[str] = []
        for step in self._categories:
            where = f"the column {step['column']!r}"
            remedy = "set `fold_case` to true or false"
            warn_of_lookalikes(warnings.append, self._spellings(step), where, remedy)
        for warning in warnings[:_MAX_WARNINGS]:
            self._findings.warn(warning)

    def _spellings(self, step: CategoryStep) -> list[str]:
        name = step["column"]
        held_out = self._tally["held_out"][name].get("counts", {})
        return list(self._tally["train"][name]["counts"] | held_out)

    def _rounding(self) -> None:
        rounded = self._tally["rounded"]
        target = self._config.target
        if self._regression:
            remedy = "rescale it, or set `allow_rounding`"
            warn_of_rounding(
                self._findings.warn, rounded.get(target), f"the target {target!r}", remedy
            )
        if self._config.normalize:  # which is applied in float64
            return
        remedy = "set `normalize` or `allow_rounding`, or for ids `id_columns` or `drop_columns`"
        for name in [name for name in rounded if name in self._numbers][:_MAX_WARNINGS]:
            warn_of_rounding(self._findings.warn, rounded[name], f"the column {name!r}", remedy)

    def _idle_options(self) -> None:
        config = self._config
        idle = {}
        if config.split == "time":
            idle["split_seed"] = "`split: time` draws nothing at random"
        elif not config.splits.has_ratios:
            idle["split_seed"] = "neither `val_size` nor `test_size` is set"
            if config.split_key:
                self._findings.warn(
                    "`split_key` splits nothing without `val_size` or `test_size`; set one, or "
                    "move the column to `drop_columns`"
                )
        if not self._numbers:
            idle["normalize"] = "no feature is a number"
        if not self._categories:
            options = ("encoding", "max_categories", "fold_case")
            idle |= dict.fromkeys(options, "no feature is a category")
        warn_of_idle_options(self._findings.warn, config, idle)
        if config.target in config.drop_columns:
            self._findings.warn("`drop_columns` names the target, which stays; remove it there")
        unseen = [repr(key) for key in config.target_map if key not in self._tally["spellings"]]
        if unseen:
            self._findings.warn(
                f"`target_map` names {listed(unseen)}, which no row has; remove that"
            )
