"""From files to the config's fields, for sequences and items alike.

Fields are chosen, renamed, filtered and passed through users' functions.
"""

import traceback
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.config.fingerprints import identity
from raydata.core.config.functions import accepts, load_function, name_of
from raydata.core.errors import ConfigError, InputError, RunError, suggest
from raydata.core.findings import Findings
from raydata.core.store.ingestion import Scan
from raydata.formats.columns import (
    TEXT,
    array_of,
    as_scalars,
    as_text,
    ids_as_text,
    is_list,
    leaf_type,
    lengths_of,
    map_values,
    narrow_ids,
    standardise,
)
from raydata.formats.files import DataFile
from raydata.formats.options import ReadOptions, find_column, fold, is_position, match_column
from raydata.formats.tensors import is_tensor_type
from raydata.formats.values import DATE_TYPE
from raydata.kinds.sequences.config import FieldsConfig, ItemsConfig, RequestConfig
from raydata.kinds.sequences.content import FieldTally, tensor_types
from raydata.kinds.sequences.item_tensors import for_function, from_function, with_tensors
from raydata.kinds.sequences.splitting import GivenSplits, blocks_by_split, given_splits
from raydata.records.filters import RowFilter
from raydata.records.table import Block, require_exact_ids
from raydata.records.value_checks import fold_values, listed, warn_of_idle_options, warn_of_rounding
from raydata.records.vocabulary import is_declared, plain_ids


class Fields:
    """Turns rows from a file into a table with the names that the config uses.

    Args:
        id_field: the field of a row's user or item.
        mentioned: the other fields that options name. They are spelled as the config has them.
        fold_text: whether all text is put into lower case, and loses its padding.
    """

    def __init__(
        self,
        config: FieldsConfig,
        id_field: str,
        mentioned: Iterable[str],
        findings: Findings,
        fold_text: bool = False,
    ) -> None:
        self._config = config
        self._id_option = "item_id_field" if isinstance(config, ItemsConfig) else "user_id_field"
        self._keeps_tensors = isinstance(config, ItemsConfig)
        self._renames = config.feature_map
        self.id_field = self.name(id_field)
        named = [*config.features_to_consider, *config.field_type_map, *mentioned]
        self._spellings = [self.id_field, *map(self.name, named)]
        self._functions = None
        if config.preprocessing_functions:
            self._functions = UserFunctions(config, findings.warn)
        self._fold_text = fold_text
        self.is_request = config.is_request
        #: The column that names each row's split, which is no field.
        self.split_column: str | None = None
        self._ids_as_spelled = self.is_declared(id_field)
        #: Whether a user whose events are all filtered out stays, with an empty history.
        self._keeps_users = bool(
            isinstance(config, RequestConfig) and config.events and not self._functions
        )
        # The table does not filter, since conditions may use the new names.
        self._filter = RowFilter(config.filter)
        #: Columns that are read for the filter or for the splits alone.
        self._only_compared = []
        if config.features_to_consider:
            compared = map(self.name, self._filter.columns)
            self._only_compared = [
                name for name in compared if not match_column(name, self._spellings)
            ]

    def find_splits(self, run: Scan, reading: ReadOptions) -> tuple[GivenSplits, ReadOptions]:
        """The splits that the data gives, and `reading` with any column that names them."""
        splits = given_splits(self._config, run, reading)
        self.split_column = splits.column
        if splits.column:
            self._only_compared.append(self.name(splits.column))
            reading = replace(reading, unused=(splits.column,))
            if reading.only:
                reading = replace(reading, only=(*reading.only, splits.column))
        return splits, reading

    def name(self, either: str) -> str:
        """A field's new name, from its old or its new one."""
        return either if either in self._renames.values() else self._renames.get(either, either)

    def old_name(self, either: str) -> str:
        return next((old for old, new in self._renames.items() if new == either), either)

    def is_declared(self, either: str) -> bool:
        """Whether `types` names the field, so that its ids are taken as they are spelled."""
        return is_declared(self.old_name(either), self._config.text)

    def read_options(self, ids: Sequence[str], needed: Sequence[str]) -> ReadOptions:
        config = self._config
        ids = tuple(map(self.old_name, [self.id_field, *ids]))
        wanted = [*config.features_to_consider, *needed, *self._filter.columns]
        only = tuple(map(self.old_name, wanted))
        return ReadOptions(
            options=config.text,
            format=config.format,
            only=(*only, *ids) if config.features_to_consider else (),
            ids=ids,
            hints=(*only, *self._renames),
            is_request=self.is_request,
            keeps_tensors=self._keeps_tensors,
        )

    def blocks_by_split(self, blocks: Iterable[Block], split: str) -> Iterator[tuple[str, Block]]:
        """The rows of files of `split`, under the splits that they name, if they do."""
        column = None if self.is_request else self.split_column
        for block in blocks:
            yield from blocks_by_split(block, split, column)

    def key(self) -> object:
        """What this shapes shards by."""
        functions = self._functions.key if self._functions else None
        filtered = [self._config.filter, self._only_compared]
        spelling = [self._fold_text, self._ids_as_spelled]
        return [self._renames, self._spellings, functions, spelling, filtered, self.split_column]

    def prepare(self, block: Block, counts: Counter[str]) -> pa.Table:
        """The rows that are kept, each with its id. It adds to `counts` those that are not."""
        data = block.data
        table = self._filtered(self._renamed(block), data, counts)
        if table.num_rows and self._functions:
            rows_before = table.num_rows
            table = with_tensors(table, data.uri) if self._keeps_tensors else table
            table = self._functions(self._with_numbers(table, data), data.uri)
            table = standardise(table, data.uri, keeps_tensors=self._keeps_tensors)
            counts["rows_dropped_by_functions"] += max(rows_before - table.num_rows, 0)
        if not table.num_rows:
            return table
        if self._keeps_tensors:
            table = with_tensors(table, data.uri)
        if self._fold_text:
            table = pa.table({name: _folded(table, name, data) for name in table.column_names})
        return self._with_ids(table, data, narrow=False)

    def _renamed(self, block: Block) -> pa.Table:
        names = block.table.column_names
        renames = {match_column(old, names): new for old, new in self._renames.items()}
        names = [renames.get(name, name) for name in names]
        in_file = [name for name in names if name not in block.data.partitions]
        spelled = {
            match_column(name, in_file if is_position(name) else names): name
            for name in reversed(self._spellings)
        }
        names = [spelled.get(name, name) for name in names]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(
                f"{block.data.uri}: two fields are named {repeated[0]!r}. Fix `feature_map`."
            )
        return block.table.rename_columns(names)

    def _filtered(self, table: pa.Table, data: DataFile, counts: Counter[str]) -> pa.Table:
        names = table.column_names
        passed = self._filter(table, data, self.name)
        counts["rows_read"] += table.num_rows
        counts["rows_filtered_out"] += table.num_rows - passed.num_rows
        if passed.num_rows < table.num_rows and self._keeps_users and self.id_field in names:
            users = table.select([self.id_field]).group_by(self.id_field).aggregate([])
            passed = pa.concat_tables([passed, users], promote_options="default")
        compared = {match_column(name, names) for name in self._only_compared}
        return passed.select([name for name in names if name not in compared])

    def _with_numbers(self, table: pa.Table, data: DataFile) -> pa.Table:
        """Ids are read as text, and users' functions get them as integers if they are."""
        names = table.column_names
        if data.format == "histories":
            table = pa.table(
                {name: map_values(array_of(table, name), narrow_ids) for name in names}
            )
        return self._with_ids(table, data, narrow=True) if self.id_field in names else table

    def _with_ids(self, table: pa.Table, data: DataFile, narrow: bool) -> pa.Table:
        name = find_column(self.id_field, table.column_names, data.uri, self._id_option)
        ids = Block(data, table).scalars(name)
        if not narrow and ids.null_count:
            raise InputError(
                f"{data.place(name, None)}: a row has no id. Fix it, or leave such rows out with "
                f"`filter: {name} is not None`."
            )
        if ids.type != pa.int64():
            ids = exact_text(ids, name, data)
        if not self._ids_as_spelled:
            ids = plain_ids(ids)
        if narrow and data.text and data.format != "jsonl":
            ids = narrow_ids(ids)
        return table.set_column(table.column_names.index(name), self.id_field, ids)

    def require_compared(self, columns: Iterable[str]) -> None:
        """Every field that the filter names must be among the files' `columns`."""
        self._filter.require_columns(map(self.name, columns), self.name)

    def require_named(self, options: Mapping[str, Iterable[str]], present: Collection[str]) -> None:
        """Every field that these options name must exist somewhere in the data."""
        for option, names in options.items():
            for name in names:
                if self.name(name) not in present and fold(name) not in map(fold, present):
                    raise ConfigError(
                        f"`{option}` names {name!r}, which no file has; {suggest(name, present)}"
                    )

    def review(self, tally: FieldTally, findings: Findings) -> None:
        """Warn of values that `field_type_map` rounds, and of options that have no effect."""
        config = self._config
        types = tensor_types(config, tally["fields"])
        for name, integer in tally["rounded"].items():
            if types[name] in ("float16", "float32"):
                remedy = f"set `field_type_map: {{{name}: float64}}`"
                warn_of_rounding(findings.warn, integer, f"the field {name!r}", remedy)
        for option in ("field_type_map", "num_placeholder_tokens_map"):
            names = getattr(config, option)
            if absent := [repr(name) for name in names if self.name(name) not in types]:
                findings.warn(
                    f"`{option}` has no effect on {listed(absent)}, which is no feature; remove it"
                )
        if wide := [name for name, stats in tally["fields"].items() if stats.get("wide")]:
            findings.show_guess(f"too fine for float32: {listed(wide)}")
        if not config.splits.has_ratios:
            reason = "neither `val_ratio` nor `test_ratio` is set"
            warn_of_idle_options(findings.warn, config, {"split_seed": reason})


def exact_text(ids: pa.Array, name: str, data: DataFile) -> pa.Array:
    """Ids as text, unless they are floats that may have been rounded."""
    if pa.types.is_floating(ids.type):
        require_exact_ids(ids.to_numpy(zero_copy_only=False), f"{data.uri}, column {name!r}")
    return ids_as_text(ids)


def show_roles(roles: Mapping[str, list[str]], findings: Findings) -> None:
    """Give the summary the fields that play each role."""
    parts = [f"{role}: {listed(names)}" for role, names in roles.items() if names]
    findings.show_guess("; ".join(parts))


def _folded(table: pa.Table, name: str, data: DataFile) -> pa.Array:
    def fold_text(values: pa.Array) -> pa.Array:
        if values.type == pa.large_list(TEXT):
            return map_values(values, fold_values)
        return fold_values(values) if values.type == TEXT else values

    return map_values(as_text(array_of(table, name), name, data.uri), fold_text)


class UserFunctions:
    """The `preprocessing_functions`, which take and return NumPy values."""

    def __init__(self, config: FieldsConfig, warn: Callable[[str], None]) -> None:
        self._config = config
        self._functions = [load_function(function) for function in config.preprocessing_functions]
        self._take_config = [accepts(function, "dataset_config") for function in self._functions]
        identities = [identity(function, warn) for function in self._functions]
        #: What this shapes shards by.
        self.key = [config.iterate_per_row, identities]
        if any(self._take_config):
            self.key.append([identity(config, warn)])

    def __call__(self, table: pa.Table, where: str) -> pa.Table:
        where = f"In `preprocessing_functions`, on {where}"
        batch: Any = {name: _to_numpy(array_of(table, name)) for name in table.column_names}
        if self._config.iterate_per_row:
            rows = (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
            results = (self._apply(row, where) for row in rows)
            kept = [row for row in results if row is not None]
            names = dict.fromkeys(name for row in kept for name in row)
            batch = {name: [row.get(name) for row in kept] for name in names}
        else:
            batch = self._apply(batch, where) or {}
        try:
            return pa.table({name: self._column(name, batch[name], table) for name in batch})
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise RunError(
                f"{where}, the fields returned make no table ({error}). Give each one type and "
                "length, and write integers above 2^63 as text."
            ) from error

    def _column(self, name: str, returned: Any, before: pa.Table) -> pa.Array:
        shaped = None
        if isinstance(self._config, ItemsConfig):
            was_tensor = name in before.column_names and is_tensor_type(before[name].type)
            shaped = from_function(returned, was_tensor)
        return _to_arrow(returned) if shaped is None else shaped

    def _apply(self, value: Any, where: str) -> Any:
        for function, takes_config in zip(self._functions, self._take_config, strict=True):
            extra = {"dataset_config": self._config} if takes_config else {}
            try:
                value = function(value, **extra)
            except Exception as error:
                trace = traceback.format_exc(-3)
                raise RunError(f"{where}, {name_of(function)} failed:\n{trace}") from error
            if value is None:
                return None
            if not isinstance(value, Mapping):
                raise RunError(
                    f"{where}, {name_of(function)} returned {value!r:.60}. Return a dict or None."
                )
        return value


def _to_numpy(column: pa.Array) -> np.ndarray:
    """Writable arrays. A column of lists is an array of arrays."""
    if is_tensor_type(column.type):
        return for_function(column)
    if not is_list(column.type):
        return np.array(column.to_numpy(zero_copy_only=False))
    rows = np.empty(len(column), object)
    values = _to_numpy(column.flatten())
    start = 0
    for row, stop in enumerate(np.cumsum(lengths_of(column)).tolist()):
        rows[row] = values[start:stop]
        start = stop
    return rows


def _to_arrow(column: Any) -> pa.Array:
    column = column.numpy(force=True) if hasattr(column, "detach") else column
    if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype != object:
        return pa.array(column, from_pandas=column.dtype.kind == "f")
    if isinstance(column, pa.Array):
        return column
    # Empty NumPy arrays have a type of their own, which need not be that of the other rows.
    return pa.array([row.tolist() if hasattr(row, "tolist") else row for row in column])


def as_numbers_or_text(column: pa.Array, name: str, where: str) -> pa.Array:
    """Dates as seconds and flags as integers, in one level of lists at most."""
    # A SequenceExample's feature list has a list for each step.
    if is_list(column.type) and is_list(column.type.value_type):
        column = map_values(column, lambda steps: as_scalars(steps, name, where))
    column = as_text(column, name, where)
    if leaf_type(column.type) == DATE_TYPE:
        return map_values(column, _seconds)
    if pa.types.is_boolean(leaf_type(column.type)):
        return map_values(column, lambda flags: flags.cast(pa.int64()))
    return column


def _seconds(dates: pa.Array) -> pa.Array:
    """Integers if all are whole. Otherwise float64, which keeps microseconds until 2242."""
    micros = dates.cast(pa.int64())
    whole = pc.divide(micros, 10**6)
    if pc.equal(pc.multiply(whole, 10**6), micros).false_count:
        return pc.divide(micros.cast(pa.float64(), safe=False), 1e6)
    return whole


def date_fields(table: pa.Table) -> set[str]:
    return {field.name for field in table.schema if leaf_type(field.type) == DATE_TYPE}


def look_up(column: pa.Array, array: np.ndarray, name: str, option: str, where: str) -> np.ndarray:
    """The rows of `array` for a field's ids."""
    ids = narrow_ids(column)
    if pa.types.is_null(ids.type) and not len(ids):
        ids = ids.cast(pa.int64())
    if ids.type != pa.int64() or ids.null_count:
        raise InputError(f"{where}: `{option}` needs integer ids in {name!r}, with none missing.")
    numbers = ids.to_numpy()
    outside = (numbers < 0) | (numbers >= len(array))
    if outside.any():
        raise InputError(
            f"{where}: {name!r} has the id {numbers[outside][0]}, and `{option}` covers 0 to "
            f"{len(array) - 1}. Extend the map, and check which of its axes holds the items."
        )
    return np.asarray(array[numbers])


def shifted(column: pa.Array, by: int, name: str, where: str) -> pa.Array:
    """A field's ids, raised so that the lowest ones are free for padding and masking."""

    def shift(values: pa.Array) -> pa.Array:
        if values.type not in (pa.int64(), pa.null()):
            raise InputError(
                f"{where}: {name!r} holds no ids. Remove it from `num_placeholder_tokens_map`."
            )
        return pc.add_checked(values.cast(pa.int64()), by)

    return map_values(column, shift) if by else column
