"""What the summary says of a table's columns, and the options that had no effect on them."""

from collections import defaultdict

from raydata.core.errors import InputError
from raydata.core.findings import Findings
from raydata.core.order.hashing import digest
from raydata.core.store.chunks import decode_schema
from raydata.formats.columns import leaf_type
from raydata.formats.values import DATE_TYPE
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.encoding import TableContent
from raydata.kinds.tables.preprocessing import OTHER, category_spellings
from raydata.kinds.tables.splitting import RowRule
from raydata.kinds.tables.tally import RowTally
from raydata.records.value_checks import LARGEST_FLOAT32, listed, show_folded, warn_of_idle_options

#: The most columns whose joined spellings are shown.
_MAX_SHOWN = 10
#: Past this, a column's squares can overflow float64.
_LARGEST_NORMALIZED = 1e140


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
        self._content = content
        self._tally = tally
        self._findings = findings
        self._regression = content["target"]["task"] == "regression"
        steps = {step["column"]: step for step in content["preprocessing"]}
        self._categories = [step for step in steps.values() if "categories" in step]
        self._numbers = {name: step for name, step in steps.items() if "fill" in step}
        self._joined = self._joined_spellings()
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

    def tell(self, rule: RowRule) -> None:
        self._refuse_overflow()
        for role in ("numbers", "dates, as seconds", "categories", "ids"):
            if role in self.roles:
                self._findings.show_guess(f"{role}: {listed(self.roles[role])}")
        self._show_splits(rule)
        self._show_changes()
        self._unused_columns()
        self._idle_options()

    def content_id(self) -> str:
        """It covers what shapes the store's batches, and not how new rows will be read."""
        steps = [
            {key: value for key, value in step.items() if key != "words" or self._joined}
            for step in self._content["preprocessing"]
        ]
        # Without ids, the records and their order follow from the rest.
        left_out = {"notation"} if "ids" in self._content else {"notation", "encoded"}
        content = {key: value for key, value in self._content.items() if key not in left_out}
        return digest(content | {"preprocessing": steps})

    def _joined_spellings(self) -> dict[str, dict[str, str]]:
        """For each column that has any, the values that count as another, in any split."""
        joined = {}
        for step in self._categories:
            name = step["column"]
            if step.get("words"):
                held_out = dict.fromkeys(self._tally["held_out"][name].get("counts", ()), 0)
                counts = held_out | self._tally["train"][name]["counts"]
                spellings = category_spellings(name, counts, self._config)
                joined[name] = {
                    value: usual for value, usual in spellings.items() if value != usual
                }
        return {name: spellings for name, spellings in joined.items() if spellings}

    def _show_splits(self, rule: RowRule) -> None:
        show = self._findings.show_guess
        if rule.split_column and not self._config.split_column:
            show(f"splits: from the column {rule.split_column!r}")
        if rule.common:
            show(
                f"splits: {len(rule.common):,} combination(s) of features are too common to keep "
                "together, so their rows were divided one by one"
            )
        if rule.to_train:
            show(f"splits: train keeps a row of {len(rule.to_train):,} rare class(es)")

    def _show_changes(self) -> None:
        show = self._findings.show_guess
        for name, spellings in list(self._joined.items())[:_MAX_SHOWN]:
            show_folded(show, spellings, f"the column {name!r}")
        cut = [
            f"{len(step['categories']):,} in {step['column']}"
            for step in self._categories
            if "other_except" in step
        ]
        if cut:
            show(f"the commonest categories ({listed(cut)}) are kept, and the rest are {OTHER}")
        centred = [
            f"{name} at {max(step['offset'], key=abs):.15g}"
            for name, step in self._numbers.items()
            if any(step["offset"]) and not self._config.normalize
        ]
        if centred:
            show(f"centred, as float32 would blur them: {listed(centred)}")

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

    def _idle_options(self) -> None:
        config = self._config
        idle = {}
        if config.split == "time":
            idle["split_seed"] = "`split: time` draws nothing at random"
        elif not config.splits.has_ratios:
            reason = "neither `val_size` nor `test_size` is set"
            idle |= dict.fromkeys(("split_seed", "split_on"), reason)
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
        if config.drop_na:
            idle["missing"] = "`drop_na` leaves no value missing"
        warn_of_idle_options(self._findings.warn, config, idle)
        if config.target in config.drop_columns:
            self._findings.warn("`drop_columns` names the target, which stays; remove it there")
        unseen = [repr(key) for key in config.target_map if key not in self._tally["spellings"]]
        if unseen:
            self._findings.warn(
                f"`target_map` names {listed(unseen)}, which no row has; remove that"
            )
