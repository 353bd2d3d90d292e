"""One task of a table's ingest: split the rows, tidy them, write them and summarise them."""

import re
from collections import Counter, defaultdict
from typing import TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.order.hashing import hash_text, mix
from raydata.core.order.positions import SPLITS
from raydata.core.store.chunks import SplitWriter, Written
from raydata.core.store.shards import Shards
from raydata.formats.columns import (
    TEXT,
    array_of,
    as_scalars,
    as_text,
    hash_values,
    ids_as_text,
    is_list,
    leaf_type,
    lengths_of,
)
from raydata.formats.files import DataFile
from raydata.formats.options import find_column, fold, is_position, match_column
from raydata.formats.reading import Tables
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.ids import tidy_ids
from raydata.kinds.tables.statistics import MAX_COUNTED, Summary, add_summary, summarise
from raydata.records.filters import RowFilter
from raydata.records.splits import TimeSamples, as_times, sample_times, seconds_of, split_by_hash
from raydata.records.value_checks import keep_largest, rounded_integer


class Tally(TypedDict):
    """What is known of some rows besides their values."""

    counts: Counter[str]
    #: What the files call the target.
    target_name: str
    #: The training rows' columns, and the columns of text in the other splits.
    train: dict[str, Summary]
    held_out: dict[str, Summary]
    #: Each split's distinct targets as text, until there are more than MAX_COUNTED.
    targets: dict[str, dict[str, None]]
    #: The keys of `target_map` that occurred.
    spellings: dict[str, None]
    #: For a column, an integer of it that float32 changes.
    rounded: dict[str, int]
    #: The columns of the first file that has just those, for formats whose rows all have the same.
    layouts: dict[str, list[str]]


def empty_tally() -> Tally:
    return Tally(
        counts=Counter(),
        target_name="",
        train=defaultdict(Summary),
        held_out=defaultdict(Summary),
        targets={split: {} for split in SPLITS},
        spellings={},
        rounded={},
        layouts={},
    )


def add_tally(total: Tally, more: Tally) -> None:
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


def write_rows(
    config: TableConfig, starts: dict[str, float], shards: Shards, group: str, tables: Tables
) -> tuple[dict[str, Written], Tally]:
    """`starts` has the times at which the later splits begin, if the split is by time."""
    row_filter = RowFilter(config.filter)
    writer = SplitWriter(shards, config.chunk_rows)
    tally = empty_tally()
    for data, table in tables:
        tally["counts"]["rows_read"] += table.num_rows
        passed = row_filter(table, data)
        tally["counts"]["rows_filtered_out"] += table.num_rows - passed.num_rows
        if not passed.num_rows:
            continue
        splits = _split(config, starts, passed, data, group, tally)
        writer.add(splits)
        for split, rows in splits.items():
            if rows.num_rows:
                ids = [name for name in config.id_columns if name in rows.column_names]
                _summarise_rows(rows.drop_columns(ids), split, config.target, tally)
    return writer.finish(), tally


def _seconds(config: TableConfig, table: pa.Table, data: DataFile) -> np.ndarray:
    name = find_column(str(config.time_column), table.column_names, data.uri, "time_column")
    times = as_text(as_scalars(array_of(table, name), name, data.uri), name, data.uri)
    if times.is_null(nan_is_null=True).true_count:
        raise InputError(f"{data.place(name, None)}: a row has no time. Fix or remove it.")
    return seconds_of(as_times(times, name, data))


def read_times(config: TableConfig, shards: Shards, group: str, tables: Tables) -> TimeSamples:
    row_filter = RowFilter(config.filter)
    passed = ((row_filter(table, data), data) for data, table in tables)
    return sample_times([_seconds(config, table, data) for table, data in passed if len(table)])


def _split(
    config: TableConfig,
    starts: dict[str, float],
    table: pa.Table,
    data: DataFile,
    group: str,
    tally: Tally,
) -> dict[str, pa.Table]:
    names = table.column_names
    in_file = [name for name in names if name not in data.partitions]

    def column_for(wanted: str) -> str | None:
        return match_column(wanted, in_file if is_position(wanted) else names)

    def require(wanted: str, option: str) -> str:
        return column_for(wanted) or find_column(wanted, names, data.uri, option)

    target_name = tally["target_name"] = require(config.target, "target")
    key = config.split_key and require(config.split_key, "split_key")
    if config.time_column:
        key = require(config.time_column, "time_column")
        chosen = _by_time(_seconds(config, table, data), starts)
    elif group == "train" and (config.val_size or config.test_size):
        hashed = [key] if key else [name for name in names if name != target_name]
        hashes = mix(config.split_seed, _row_hashes(table, hashed))
        chosen = split_by_hash(hashes, config.val_size, config.test_size)
    else:
        chosen = np.full(table.num_rows, SPLITS.index(group))

    unused = {key}
    for name in config.drop_columns:
        dropped = column_for(name)
        unused.update([dropped] if dropped else members_of(name, names))
    ids = {own: name for name in config.id_columns if (own := column_for(name))}
    unused -= {target_name, *ids}
    columns = tidy_columns(table.select([name for name in names if name not in unused]), data.uri)
    for own, name in ids.items():
        columns[name] = tidy_ids(
            as_scalars(columns.pop(own), own, data.uri), f"{data.uri}, {own!r}"
        )
    target = as_scalars(columns.pop(target_name), target_name, data.uri)
    if config.target_map:
        target = _respelled(target, config.target_map, tally)
    for name, column in (columns | {target_name: target}).items():
        _refuse_infinities(column, name, data)
    rows = pa.table(columns | {config.target: target})
    if data.dialect or data.format == "parquet":
        present = sorted(columns)
        if present not in tally["layouts"].values():
            tally["layouts"][data.uri] = present

    keep = is_known(target)
    tally["counts"]["rows_without_target"] += target.null_count
    if config.drop_na:
        complete = np.logical_and.reduce([keep, *map(is_known, columns.values())])
        tally["counts"]["rows_with_missing_values"] += int(keep.sum() - complete.sum())
        keep = complete
    masks = {split: pa.array(keep & (chosen == number)) for number, split in enumerate(SPLITS)}
    return {split: rows.filter(mask) for split, mask in masks.items()}


def _by_time(seconds: np.ndarray, starts: dict[str, float]) -> np.ndarray:
    chosen = np.zeros(len(seconds), np.int8)
    for split, start in starts.items():
        chosen[seconds >= start] = SPLITS.index(split)
    return chosen


def members_of(parent: str, names: list[str]) -> list[str]:
    """The columns that a struct or a map has become."""
    return [name for name in names if name.startswith(f"{parent}.")]


def tidy_columns(table: pa.Table, where: str) -> dict[str, pa.Array]:
    """Text as text, flags as integers, and NaN as missing."""
    columns = {}
    for name in table.column_names:
        try:
            columns[name] = _tidy_column(array_of(table, name), name, where)
        except InputError as error:
            raise InputError(
                f"{where}: {name!r} holds {table.schema.field(name).type}, and a feature is a "
                "number, a date, a text or a list of numbers. Name it in `drop_columns`."
            ) from error
    return columns


def _tidy_column(column: pa.Array, name: str, where: str) -> pa.Array:
    column = as_text(column, name, where)
    if leaf_type(column.type) in (TEXT, pa.null()):
        return as_scalars(column, name, where)
    if pa.types.is_boolean(column.type):
        return column.cast(pa.int64())
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.is_nan(column), None, column)
    if is_list(column.type) and is_list(column.type.value_type):
        raise InputError(f"{where}: {name!r} holds lists of lists.")
    return column


def is_known(column: pa.Array) -> np.ndarray:
    if is_list(column.type):
        return lengths_of(column) > 0
    return np.asarray(column.is_valid().to_numpy(zero_copy_only=False))


def _respelled(target: pa.Array, target_map: dict[str, str], tally: Tally) -> pa.Array:
    text = ids_as_text(target)
    spellings = pa.array(target_map, TEXT)
    places = pc.index_in(text, spellings)
    tally["spellings"] |= dict.fromkeys(spellings.take(pc.unique(places).drop_null()).to_pylist())
    return pc.coalesce(pa.array(target_map.values(), TEXT).take(places), text)


def _refuse_infinities(column: pa.Array, name: str, data: DataFile) -> None:
    values = column.flatten() if is_list(column.type) else column
    if pa.types.is_floating(values.type) and (infinite := pc.is_inf(values)).true_count:
        place = data.place(name, values.filter(infinite)[0].as_py())
        raise InputError(f"{place}: an infinite value. Fix it, or list it in `na_values`.")


def _row_hashes(table: pa.Table, names: list[str]) -> np.ndarray:
    """A sum, to which a missing value adds nothing: new and reordered columns move no row."""
    total = np.zeros(table.num_rows, np.uint64)
    for name in names:
        hashes = hash_values(array_of(table, name))
        label = hash_text(re.sub("[ _]", "", fold(name))) if len(names) > 1 else 0
        total += np.where(hashes == 0, np.uint64(0), mix(np.uint64(label), hashes))
    return total


def _summarise_rows(rows: pa.Table, split: str, target: str, tally: Tally) -> None:
    for name in rows.column_names:
        column = array_of(rows, name)
        values = column.flatten() if is_list(column.type) else column
        keep_largest(tally["rounded"], {name: rounded_integer(values)})
        if name == target:
            if len(seen := tally["targets"][split]) <= MAX_COUNTED:
                seen |= dict.fromkeys(ids_as_text(pc.unique(column)).to_pylist())
        elif split == "train":
            add_summary(tally["train"][name], summarise(column))
        elif column.type == TEXT:
            add_summary(tally["held_out"][name], summarise(column))
