"""What sequences and items do alike: choose and rename fields, run users' functions, keep count."""

import traceback
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.config.functions import accepts, identity, load_function, name_of
from raydata.core.errors import ConfigError, InputError, RunError, suggest
from raydata.core.order.hashing import mix
from raydata.core.order.splits import SPLITS, split_by_hash
from raydata.formats.columns import (
    TEXT,
    array_of,
    as_scalars,
    as_text,
    hash_values,
    ids_as_text,
    is_list,
    lengths_of,
    map_values,
    narrow_ids,
    standardise,
)
from raydata.formats.files import DataFile, ReadOptions
from raydata.formats.options import find_column, fold, match_column
from raydata.sequences.config import FieldsConfig

INTEGER_ID, TEXT_ID = "__id__", "__text_id__"


class Fields:
    """Turns a table from a file into one with the names that the config uses."""

    def __init__(self, config: FieldsConfig, id_field: str, mentioned: Iterable[str]) -> None:
        self._config = config
        self._renames = config.feature_map
        self.id_field = self.name(id_field)
        considered = [*config.features_to_consider, *config.field_type_map]
        self._spellings = [self.id_field, *map(self.name, (*considered, *mentioned))]
        self._functions = [load_function(function) for function in config.preprocessing_functions]
        self._take_config = [accepts(function, "dataset_config") for function in self._functions]

    def name(self, either: str) -> str:
        """A field's new name, from its old or its new one."""
        return either if either in self._renames.values() else self._renames.get(either, either)

    def _old_name(self, either: str) -> str:
        return next((old for old, new in self._renames.items() if new == either), either)

    def wants(
        self, ids: Sequence[str] = (), needed: Sequence[str] = (), **more: Any
    ) -> ReadOptions:
        config = self._config
        ids = tuple(map(self._old_name, (self.id_field, *ids)))
        only = tuple(map(self._old_name, (*config.features_to_consider, *needed)))
        return ReadOptions(
            options=config.text,
            format=config.format,
            only=(*only, *ids) if config.features_to_consider else (),
            ids=ids,
            hints=(*only, *self._renames),
            **more,
        )

    def key(self) -> Any:
        """What this shapes shards by."""
        per_row = self._config.iterate_per_row and bool(self._functions)
        return [self._renames, self._spellings, per_row, [identity(f) for f in self._functions]]

    def prepare(self, table: pa.Table, data: DataFile, counts: Counter[str]) -> pa.Table:
        names = table.column_names
        renames = {match_column(old, names): new for old, new in self._renames.items()}
        names = [renames.get(name, name) for name in names]
        spelled = {match_column(name, names): name for name in reversed(self._spellings)}
        names = [spelled.get(name, name) for name in names]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(
                f"{data.uri}: two fields are named {repeated[0]!r}. Fix `feature_map`."
            )
        table = table.rename_columns(names)
        counts["rows_read"] += table.num_rows
        if self._functions:
            if data.format == "histories":
                table = pa.table({n: map_values(array_of(table, n), narrow_ids) for n in names})
            if self.id_field in names:
                table = self._with_ids(table, data, narrow=True)
            before = table.num_rows
            table = standardise(self._run_functions(table, data.uri), data.uri)
            counts["rows_dropped_by_functions"] += max(before - table.num_rows, 0)
            if not table.num_rows:
                return table
        return self._with_ids(table, data, narrow=False)

    def _with_ids(self, table: pa.Table, data: DataFile, narrow: bool) -> pa.Table:
        name = find_column(self.id_field, table.column_names, data.uri, "the id field")
        ids = as_text(as_scalars(array_of(table, name), name, data.uri), name, data.uri)
        if not narrow and ids.null_count:
            raise InputError(f"{data.place(name, None)}: a row has no id. Fix or remove it.")
        if ids.type != pa.int64():
            ids = ids_as_text(ids)
        ids = narrow_ids(ids) if narrow and data.text and data.format != "jsonl" else ids
        return table.set_column(table.column_names.index(name), self.id_field, ids)

    def _run_functions(self, table: pa.Table, where: str) -> pa.Table:
        batch: Any = {name: _to_numpy(array_of(table, name)) for name in table.column_names}
        try:
            if self._config.iterate_per_row:
                rows = (
                    dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)
                )
                kept = [row for row in map(self._apply, rows) if row is not None]
                names = dict.fromkeys(name for row in kept for name in row)
                batch = {name: [row.get(name) for row in kept] for name in names}
            else:
                batch = self._apply(batch) or {}
            return pa.table({name: _to_arrow(column) for name, column in batch.items()})
        except _Failed as error:
            problem = str(error)
        except (pa.ArrowException, TypeError) as error:
            problem = f"the fields returned make no table ({error}). Give each one type and length."
        raise RunError(f"In `preprocessing_functions`, on {where}, {problem}")

    def _apply(self, value: Any) -> Any:
        for function, takes_config in zip(self._functions, self._take_config, strict=True):
            extra = {"dataset_config": self._config} if takes_config else {}
            try:
                value = function(value, **extra)
            except Exception:
                raise _Failed(f"{name_of(function)} failed:\n{traceback.format_exc(-3)}") from None
            if value is None:
                return None
            if not isinstance(value, Mapping):
                raise _Failed(f"{name_of(function)} returned {value!r:.60}. Return a dict or None.")
        return value


class _Failed(Exception):
    pass


def _to_numpy(column: pa.Array) -> np.ndarray:
    """Writable arrays. A column of lists is an array of arrays."""
    if not is_list(column.type):
        return np.array(column.to_numpy(zero_copy_only=False))
    rows, values = np.empty(len(column), object), _to_numpy(column.flatten())
    start = 0
    for row, stop in enumerate(np.cumsum(lengths_of(column)).tolist()):
        rows[row], start = values[start:stop], stop
    return rows


def _to_arrow(column: Any) -> pa.Array:
    column = column.numpy(force=True) if hasattr(column, "detach") else column
    if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype != object:
        return pa.array(column, from_pandas=column.dtype.kind == "f")
    if isinstance(column, pa.Array):
        return column
    # Empty NumPy arrays have a type of their own, which need not be that of the other rows.
    return pa.array([row.tolist() if hasattr(row, "tolist") else row for row in column])


def split_rows(
    table: pa.Table, ids: pa.Array, group: str, config: FieldsConfig
) -> dict[str, pa.Table]:
    """Move some of the training rows to `val` and `test`, by their ids."""
    if group != "train" or not (config.val_ratio or config.test_ratio):
        return {group: table}
    hashes = mix(config.split_seed, hash_values(ids))
    chosen = split_by_hash(hashes, config.val_ratio, config.test_ratio)
    return {split: table.filter(chosen == number) for number, split in enumerate(SPLITS)}


def note_field(stats: dict[str, Any], name: str, column: pa.Array) -> dict[str, Any]:
    """Widen what is known of a field: its range of values and, if it has lists, of lengths."""
    found: dict[str, Any] = {}
    if is_list(column.type):
        lengths = lengths_of(column)
        found = {"min_length": int(lengths.min()), "max_length": int(lengths.max())}
        column = column.flatten()
    if pa.types.is_integer(column.type) and (span := pc.min_max(column).as_py())["min"] is not None:
        found |= span
    found["float"] = pa.types.is_floating(column.type)
    found["missing"] = column.null_count > 0
    stats[name] = merge_stats(stats.get(name, {}), found)
    return dict(stats[name])


def merge_stats(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    merged = first | second
    for key in first.keys() & second.keys():
        combine: Any = sum if key == "rows" else min if key.startswith("min") else max
        merged[key] = combine((first[key], second[key]))
    return merged


def merge_fields(parts: Iterable[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for part in parts:
        for name, stats in part.items():
            merged[name] = merge_stats(merged.get(name, {}), stats)
    return merged


def check_named(options: Mapping[str, Iterable[str]], fields: Fields, found: Iterable[str]) -> None:
    """Every field that the config names must exist somewhere in the data."""
    found = list(found)
    for option, names in options.items():
        for name in names:
            if fields.name(name) not in found and fold(name) not in map(fold, found):
                raise ConfigError(
                    f"`{option}` names {name!r}, which no file has; {suggest(name, found)}"
                )


def tensor_types(
    config: FieldsConfig, stats: dict[str, Any], *tokens: int
) -> dict[str, np.dtype[Any]]:
    """Each field's type in a batch. One that would change a value is refused."""
    given = {config.feature_map.get(name, name): t for name, t in config.field_type_map.items()}
    given |= {name: t for name, t in config.field_type_map.items() if name in stats}
    types = {}
    for name, found in stats.items():
        types[name] = dtype = np.dtype(given.get(name, "float32" if found["float"] else "int64"))
        if dtype.kind == "f":
            continue
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        values = (found.get("min", 0), found.get("max", 0), *(tokens if found.get("id") else ()))
        if found["float"] or min(values) < low or max(values) > high:
            held = "fractions" if found["float"] else f"values from {min(values)} to {max(values)}"
            raise ConfigError(
                f"`field_type_map`: {name!r} has {held}, which {dtype} cannot hold. "
                "Use a wider type."
            )
    return types


def store_ids(ids: pa.Array, from_text: bool) -> dict[str, pa.Array]:
    """Ids as two columns, of which one is used, so that chunks never disagree on a type."""
    ids = narrow_ids(ids) if from_text else ids
    return {TEXT_ID if ids.type == TEXT else INTEGER_ID: ids}


def stored_ids(table: pa.Table) -> pa.Array:
    """Integers if every id in the store is one, and else text."""
    if TEXT_ID not in table.column_names:
        return array_of(table, INTEGER_ID)
    if INTEGER_ID not in table.column_names:
        return array_of(table, TEXT_ID)
    return pc.coalesce(array_of(table, TEXT_ID), array_of(table, INTEGER_ID).cast(TEXT))


def look_up(column: pa.Array, array: np.ndarray, name: str, option: str, where: str) -> np.ndarray:
    """The rows of `array` for a field's ids."""
    ids = narrow_ids(column)
    if pa.types.is_null(ids.type) and not len(ids):
        ids = ids.cast(pa.int64())
    if ids.type != pa.int64() or ids.null_count:
        raise InputError(f"{where}: `{option}` needs integer ids in {name!r}, with none missing.")
    numbers = ids.to_numpy()
    if (outside := (numbers < 0) | (numbers >= len(array))).any():
        raise InputError(
            f"{where}: {name!r} has the id {numbers[outside][0]}, and `{option}` covers 0 to "
            f"{len(array) - 1}. Extend the map, and check which of its axes holds the items."
        )
    return np.asarray(array[numbers])


def shifted(column: pa.Array, by: int, name: str, where: str) -> pa.Array:
    def shift(values: pa.Array) -> pa.Array:
        if values.type not in (pa.int64(), pa.null()):
            raise InputError(
                f"{where}: {name!r} holds no ids. Remove it from `num_placeholder_tokens_map`."
            )
        return pc.add_checked(values.cast(pa.int64()), by)

    return map_values(column, shift) if by else column


def require_splits(config: FieldsConfig, splits: Iterable[str], also: Iterable[str] = ()) -> None:
    ratios = {"val": config.val_ratio, "test": config.test_ratio}
    asked = {*also, *(split for split, ratio in ratios.items() if ratio)}
    if asked and (empty := [split for split in SPLITS if split in {"train", *asked} - set(splits)]):
        raise InputError(
            f"No row of {config.data_folder} falls into {empty[0]}. Change the split's ratio or "
            "start, or add data."
        )
