"""Which split a row is in: by the name of its file, by a column, or by a hash of its id."""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import ConfigError, InputError
from raydata.core.findings import Findings
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Ingestion, Scan
from raydata.formats.columns import TEXT, array_of, hash_values, is_list, lengths_of
from raydata.formats.files import columns_of, detect
from raydata.formats.options import ReadOptions, match_column
from raydata.kinds.sequences.config import FieldsConfig, SequencesConfig
from raydata.records.listing import SplitNaming, list_data
from raydata.records.splits import (
    MOST_SPLIT_VALUES,
    NO_SPLIT,
    Splits,
    choose_split_column,
    flagged_split,
    holds_split_names,
    named_splits,
)
from raydata.records.table import Block, RoleTable, TablePart

_OTHERWISE = "set `split_column: false`"


class GivenSplits(NamedTuple):
    """What the data itself says of its splits."""

    files: dict[str, list[File]]
    #: The column that names each row's split, as the files call it.
    column: str | None
    #: The splits that the files' names and that column give.
    names: set[str]


def given_splits(config: FieldsConfig, run: Scan, reading: ReadOptions) -> GivenSplits:
    """`reading` says how the files are read. A column of splits, if there is one, is read whole."""
    files = _files_by_split(config, run)
    if config.split_column is False or config.is_request:
        return GivenSplits(files, config.split_column or None, set(files))
    firsts = (in_split[0] for in_split in files.values())
    by_file = (_candidates(config, run, file, reading) for file in firsts)
    candidates = list(dict.fromkeys(itertools.chain.from_iterable(by_file)))
    if not candidates:
        return GivenSplits(files, None, set(files))
    # Every file has the ids, and some may lack the other columns.
    names = (reading.ids[0], *candidates)
    reading = replace(reading, only=names, ids=names)
    table = RoleTable(run, files, reading, task_bytes=config.task_bytes)
    values = _distinct_values(table, candidates, run)
    if config.split_column and not values:
        raise ConfigError(
            f"`split_column` names {config.split_column!r}, which no file has with one value in "
            "each row. Check the name."
        )
    column = candidates[0]
    if not config.split_column:
        chosen = choose_split_column(values, config.data_folder, _OTHERWISE)
        if chosen is None:
            return GivenSplits(files, None, set(files))
        column = chosen
        run.show_guess(f"the column {column!r} gives the splits")
    named = {split for split in named_splits(values[column], column) if split}
    for split, option in _made_by(config).items():
        if split in named - {"train"}:
            raise ConfigError(
                f"The column {column!r} of {config.data_folder} gives a {split} split already. "
                f"Remove `{option}`, or {_OTHERWISE}."
            )
    return GivenSplits(files, column, named | (files.keys() - {"train"}))


def _made_by(config: FieldsConfig) -> dict[str, str]:
    """For each split that the config makes, the option that makes it."""
    if isinstance(config, SequencesConfig) and config.split is not None:
        return dict.fromkeys(SPLITS, "split")
    return config.splits.held_out


def _files_by_split(config: FieldsConfig, findings: Findings) -> dict[str, list[File]]:
    naming = SplitNaming(by_name=config.split_by_name, made_by=_made_by(config))
    return list_data(config.data_folder, findings, config.file_format, config.limit_files, naming)


def _candidates(config: FieldsConfig, run: Scan, first: File, reading: ReadOptions) -> list[str]:
    """The column that the config names, or else those with a usual name for splits."""
    if config.split_column:
        old_names = {new: old for old, new in config.feature_map.items()}
        return [old_names.get(config.split_column, config.split_column)]

    def usual_headers() -> list[str]:
        names = columns_of(detect(first, reading))
        with_roles = {match_column(name, names) for name in reading.ids}
        free = [name for name in names if name not in with_roles]
        return [name for name in free if holds_split_names(name, ["train"]) or flagged_split(name)]

    if not isinstance(run, Ingestion):
        return usual_headers()
    key = [first, config.text.model_dump(mode="json"), reading.format, reading.ids, reading.hints]
    return list(run.remember("split columns", key, usual_headers, version=2))


def _distinct_values(table: RoleTable, names: list[str], run: Scan) -> dict[str, list[object]]:
    values: dict[str, list[object]] = {}
    parts = table.parts()
    work = functools.partial(_values_in, names)
    for in_part in run.each(work, parts, here=len(parts) == 1):
        for name, more in in_part.items():
            add_values(values, name, more)
    return values


def _values_in(names: Collection[str], part: TablePart) -> dict[str, list[object]]:
    values: dict[str, list[object]] = {}
    for block in part.blocks():
        for name in filter(block.match, names):
            column = array_of(block.table, block.find(name))
            if not is_list(column.type) or lengths_of(column).max() <= 1:
                add_values(values, name, block.scalars(name))
    return values


def add_values(values: dict[str, list[object]], name: str, more: pa.Array | list[object]) -> None:
    """Add to a column's distinct values, until they are too many to be the names of splits."""
    known = values.get(name, [])
    if len(known) > MOST_SPLIT_VALUES:
        return
    if isinstance(more, pa.Array):
        more = pc.unique(more).drop_null()[: MOST_SPLIT_VALUES + 1].cast(TEXT).to_pylist()
    values[name] = list(dict.fromkeys([*known, *more]))[: MOST_SPLIT_VALUES + 1]


def refuse_split_names(config: FieldsConfig, fields: Mapping[str, Collection[object]]) -> None:
    """Refuse a field whose distinct values are names of splits, since it would be a feature."""
    if config.split_column is not None or config.is_request:
        return
    # Flags for whole rows were asked about before. Those of single events are features.
    words = {name: values for name, values in fields.items() if not flagged_split(name)}
    if name := choose_split_column(words, config.data_folder, _OTHERWISE):
        raise InputError(
            f"{config.data_folder}: the field {name!r} holds the names of splits. If it has one "
            f"for each row, set `split_column: {name}`. If not, {_OTHERWISE}."
        )


def blocks_by_split(block: Block, split: str, column: str | None) -> Iterator[tuple[str, Block]]:
    """The rows of a file of `split`, under the splits that `column` names."""
    name = column and block.match(column)
    if not column or (not name and split != "train"):
        yield split, block
        return
    name = block.find(column, "split_column")
    codes = Splits.by_name(name, block.scalars(name), lambda _, text: block.data.place(name, text))
    if split != "train":
        if (codes != SPLITS.index(split))[codes != NO_SPLIT].any():
            raise InputError(
                f"{block.data.uri} is in {split} by its name, and its column {name!r} names "
                "another split. Set `split_by_name: false` to go by the column."
            )
        yield split, block
        return
    if (codes == NO_SPLIT).any():
        raise InputError(
            f"{block.data.place(name, None)}: a row has no split. Write train, val or test."
        )
    for code in np.unique(codes).tolist():
        yield SPLITS[code], replace(block, table=block.table.filter(codes == code))


def split_rows(rows: pa.Table, ids: pa.Array, split: str, splits: Splits) -> dict[str, pa.Table]:
    """Move some rows of `train` to `val` and `test`, by their ids."""
    if split != "train" or not splits.has_ratios:
        return {split: rows}
    codes = splits.by_hash(hash_values(ids))
    return {name: rows.filter(codes == code) for code, name in enumerate(SPLITS)}
