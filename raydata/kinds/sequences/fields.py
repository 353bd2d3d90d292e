"""From a file's fields to the config's: chosen, renamed, and passed through users' functions."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import pyarrow as pa

from raydata.core.errors import ConfigError, InputError, suggest
from raydata.formats.columns import (
    TEXT,
    array_of,
    as_scalars,
    as_text,
    ids_as_text,
    map_values,
    narrow_ids,
    standardise,
)
from raydata.formats.files import DataFile
from raydata.formats.options import ReadOptions, find_column, fold, is_position, match_column
from raydata.kinds.sequences.config import FieldsConfig, ItemsConfig, RequestConfig
from raydata.kinds.sequences.functions import UserFunctions
from raydata.records.filters import RowFilter
from raydata.records.value_checks import fold_values


class Fields:
    """Turns a table from a file into one with the names that the config uses."""

    def __init__(
        self,
        config: FieldsConfig,
        id_field: str,
        mentioned: Iterable[str],
        warn: Callable[[str], None],
        fold_text: bool = False,
    ) -> None:
        self._config = config
        self._id_option = "item_id_field" if isinstance(config, ItemsConfig) else "user_id_field"
        self._renames = config.feature_map
        self.id_field = self.name(id_field)
        considered = [*config.features_to_consider, *config.field_type_map]
        self._spellings = [self.id_field, *map(self.name, (*considered, *mentioned))]
        self._functions = UserFunctions(config, warn) if config.preprocessing_functions else None
        self._fold_text = fold_text
        self.is_request = isinstance(config, RequestConfig)
        #: Whether a user whose events are all filtered out stays, with an empty history.
        self._keeps_users = bool(
            isinstance(config, RequestConfig) and config.events and not self._functions
        )
        self.filter = RowFilter(config.filter)
        #: Columns that are read for the filter alone.
        self._only_compared = []
        if config.features_to_consider:
            own = (
                name
                for name in self.filter.columns
                if not match_column(self.name(name), self._spellings)
            )
            self._only_compared = list(map(self.name, own))

    def name(self, either: str) -> str:
        """A field's new name, from its old or its new one."""
        return either if either in self._renames.values() else self._renames.get(either, either)

    def old_name(self, either: str) -> str:
        return next((old for old, new in self._renames.items() if new == either), either)

    def read_options(self, ids: Sequence[str], needed: Sequence[str]) -> ReadOptions:
        config = self._config
        ids = tuple(map(self.old_name, (self.id_field, *ids)))
        only = tuple(
            map(self.old_name, (*config.features_to_consider, *needed, *self.filter.columns))
        )
        return ReadOptions(
            options=config.text,
            format=config.format,
            only=(*only, *ids) if config.features_to_consider else (),
            ids=ids,
            hints=(*only, *self._renames),
        )

    def key(self) -> object:
        """What this shapes shards by."""
        functions = self._functions.key if self._functions else None
        filtered = [self._config.filter, self._only_compared]
        return [self._renames, self._spellings, functions, self._fold_text, filtered]

    def prepare(self, table: pa.Table, data: DataFile, counts: Counter[str]) -> pa.Table:
        names = table.column_names
        renames = {match_column(old, names): new for old, new in self._renames.items()}
        names = [renames.get(name, name) for name in names]
        in_file = [name for name in names if name not in data.partitions]
        spelled = {
            match_column(name, in_file if is_position(name) else names): name
            for name in reversed(self._spellings)
        }
        names = [spelled.get(name, name) for name in names]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(
                f"{data.uri}: two fields are named {repeated[0]!r}. Fix `feature_map`."
            )
        table = table.rename_columns(names)
        counts["rows_read"] += table.num_rows
        passed = self.filter(table, data, self.name)
        counts["rows_filtered_out"] += table.num_rows - passed.num_rows
        if passed.num_rows < table.num_rows and self._keeps_users and self.id_field in names:
            users = table.select([self.id_field]).group_by(self.id_field).aggregate([])
            passed = pa.concat_tables([passed, users], promote_options="default")
        compared = {match_column(name, names) for name in self._only_compared}
        names = [name for name in names if name not in compared]
        if not (table := passed.select(names)).num_rows:
            return table
        if self._functions:
            if data.format == "histories":
                table = pa.table({n: map_values(array_of(table, n), narrow_ids) for n in names})
            if self.id_field in names:
                table = self._with_ids(table, data, narrow=True)
            before = table.num_rows
            table = standardise(self._functions(table, data.uri), data.uri)
            counts["rows_dropped_by_functions"] += max(before - table.num_rows, 0)
            if not table.num_rows:
                return table
        if self._fold_text:
            table = pa.table({name: _folded(table, name, data) for name in table.column_names})
        return self._with_ids(table, data, narrow=False)

    def _with_ids(self, table: pa.Table, data: DataFile, narrow: bool) -> pa.Table:
        name = find_column(self.id_field, table.column_names, data.uri, self._id_option)
        ids = as_text(as_scalars(array_of(table, name), name, data.uri), name, data.uri)
        if not narrow and ids.null_count:
            raise InputError(f"{data.place(name, None)}: a row has no id. Fix or remove it.")
        if ids.type != pa.int64():
            ids = ids_as_text(ids)
        ids = narrow_ids(ids) if narrow and data.text and data.format != "jsonl" else ids
        return table.set_column(table.column_names.index(name), self.id_field, ids)


def _folded(table: pa.Table, name: str, data: DataFile) -> pa.Array:
    def fold_text(values: pa.Array) -> pa.Array:
        if values.type == pa.large_list(TEXT):
            return map_values(values, fold_values)
        return fold_values(values) if values.type == TEXT else values

    return map_values(as_text(array_of(table, name), name, data.uri), fold_text)


def check_named(options: Mapping[str, Iterable[str]], fields: Fields, found: Iterable[str]) -> None:
    """Every field that the config names must exist somewhere in the data."""
    found = list(found)
    for option, names in options.items():
        for name in names:
            if fields.name(name) not in found and fold(name) not in map(fold, found):
                raise ConfigError(
                    f"`{option}` names {name!r}, which no file has; {suggest(name, found)}"
                )
