"""What the summary says of a table: what each column became, and what was not used as given."""

from collections import defaultdict
from collections.abc import Collection

from raydata.core.errors import InputError
from raydata.core.store.chunks import decode_schema
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import leaf_type
from raydata.formats.dates import DATE_TYPE
from raydata.formats.values import looks_typed
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.content import CategoryStep, TableContent
from raydata.kinds.tables.preprocessing import category_counts
from raydata.kinds.tables.rows import Tally
from raydata.kinds.tables.statistics import MAX_COUNTED
from raydata.records.value_checks import (
    LARGEST_FLOAT32,
    listed,
    warn_of_idle_options,
    warn_of_lookalikes,
    warn_of_rounding,
)

#: The most columns that get a warning of one sort each.
_MAX_WARNINGS = 10
#: Past this, a column's squares can overflow float64.
_LARGEST_NORMALIZED = 1e140


class Review:
    def __init__(
        self,
        config: TableConfig,
        content: TableContent,
        tally: Tally,
        row_numbers: set[str],
        run: Ingestion,
    ) -> None:
        self._config = config
        self._tally = tally
        self._run = run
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
                self._run.show_guess(f"{role}: {listed(self.roles[role])}")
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
            self._run.warn(warning)

    def _unused_columns(self) -> None:
        if unused := self.roles.get("unused"):
            self._run.warn(
                f"no features come from {listed(unused)}: in train they are empty, or never "
                "repeat; name them in `drop_columns`, or raise `max_categories`"
            )
        if row_numbers := self.roles.get("row numbers"):
            self._run.warn(
                f"no features come from {listed(row_numbers)}, taken for pandas' row numbers; "
                "name that in `drop_columns`, or give the column a name to use it"
            )

    def _absent_columns(self) -> None:
        layouts = self._tally["layouts"]
        everywhere = {name for names in layouts.values() for name in names}
        for uri, names in list(layouts.items())[:_MAX_WARNINGS]:
            if absent := sorted(everywhere.difference(names)):
                self._run.warn(
                    f"{uri} lacks {listed(absent)}, which other files have, so the values count "
                    "as missing; name the columns alike, or list them in `drop_columns`"
                )

    def _cut_categories(self) -> None:
        cut = []
        needed = 0
        for step in self._categories:
            found = len(category_counts(self._tally["train"][step["column"]], self._config))
            if found > len(step["categories"]):
                total = f"{found:,} or more" if found == MAX_COUNTED else f"{found:,}"
                cut.append(f"{len(step['categories']):,} of {total} in {step['column']}")
                needed = max(needed, found)
        if cut:
            self._run.warn(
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
            self._run.warn(warning)

    def _spellings(self, step: CategoryStep) -> list[str]:
        name = step["column"]
        held_out = self._tally["held_out"][name].get("counts", {})
        return list(self._tally["train"][name]["counts"] | held_out)

    def _rounding(self) -> None:
        rounded = self._tally["rounded"]
        target = self._config.target
        if self._regression:
            remedy = "rescale it, or set `allow_rounding`"
            warn_of_rounding(self._run.warn, rounded.get(target), f"the target {target!r}", remedy)
        if self._config.normalize:  # which is applied in float64
            return
        remedy = "set `normalize` or `allow_rounding`, or for ids `id_columns` or `drop_columns`"
        for name in [name for name in rounded if name in self._numbers][:_MAX_WARNINGS]:
            warn_of_rounding(self._run.warn, rounded[name], f"the column {name!r}", remedy)

    def _idle_options(self) -> None:
        config = self._config
        idle = {}
        if config.split == "time":
            idle["split_seed"] = "`split: time` draws nothing at random"
        elif not (config.val_size or config.test_size):
            idle["split_seed"] = "neither `val_size` nor `test_size` is set"
            if config.split_key:
                self._run.warn(
                    "`split_key` splits nothing without `val_size` or `test_size`; set one, or "
                    "move the column to `drop_columns`"
                )
        if not self._numbers:
            idle["normalize"] = "no feature is a number"
        if not self._categories:
            options = ("encoding", "max_categories", "fold_case")
            idle |= dict.fromkeys(options, "no feature is a category")
        warn_of_idle_options(self._run.warn, config, idle)
        if config.target in config.drop_columns:
            self._run.warn("`drop_columns` names the target, which stays; remove it there")
        if unseen := [
            repr(key) for key in config.target_map if key not in self._tally["spellings"]
        ]:
            self._run.warn(f"`target_map` names {listed(unseen)}, which no row has; remove that")
