"""A look at a table before it is ingested, for what decides how it may be split."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import ConfigError, InputError
from raydata.core.findings import Findings
from raydata.core.io.storage import File
from raydata.core.store.ingestion import Scan
from raydata.formats.columns import array_of, as_scalars, ids_as_text, is_list, lengths_of
from raydata.formats.files import detect, read_here
from raydata.formats.options import ReadOptions, TextOptions, match_column
from raydata.formats.values import DATE_TYPE, convert, parse_dates
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.preprocessing import ID_HEADER
from raydata.kinds.tables.splitting import NO_SPLITS_REMEDY, files_by_split
from raydata.records.filters import RowFilter
from raydata.records.names import names_a_time
from raydata.records.splits import MOST_SPLIT_VALUES, choose_split_column, named_splits
from raydata.records.table import RoleTable

_FILES = 8
_DATES_TRIED = 256
#: As 20240131, and as seconds since 1970, a date is at least this.
_EARLIEST = 19_000_101


def first_rows(config: TableConfig, files: Sequence[File]) -> dict[str, pa.Array]:
    """The first block of some files, as text. The target and lists are left out."""
    hints = (config.target, *config.drop_columns, *config.id_columns)
    options = ReadOptions(options=config.text, format=config.format, hints=hints)
    parts = defaultdict[str, list[pa.Array]](list)
    for file in files[:_FILES]:
        data = detect(file, options)
        if data.dialect:
            data = dataclasses.replace(data, readings=dict.fromkeys(data.dialect.columns, "text"))
        rows = next(read_here(data, options), pa.table({}))
        in_file = [name for name in rows.column_names if name not in data.partitions]
        ignored = {match_column(config.target, in_file), *data.index_columns}
        for name in rows.column_names:
            column = array_of(rows, name)
            if name in ignored or (is_list(column.type) and lengths_of(column).max(initial=0) > 1):
                continue
            try:
                parts[name].append(ids_as_text(as_scalars(column, name, data.uri)))
            except (pa.ArrowInvalid, InputError):  # bytes or a matrix, which split nothing
                continue
    return {name: pa.concat_arrays(arrays) for name, arrays in parts.items()}


def given_splits(config: TableConfig) -> set[str]:
    """Those that the files' names, the config's paths or a column give."""
    files = files_by_split(config, Findings())
    if config.split_column is False or config.split == "time" or "train" not in files:
        return set(files)
    names = [config.split_column] if config.split_column else _candidates(config, files["train"])
    if not names:
        return set(files)
    values = few_values(config, files["train"], names)
    chosen = config.split_column or choose_split_column(values, config.path, NO_SPLITS_REMEDY)
    named = named_splits(values[chosen], chosen) if chosen else set()
    return {*files, *filter(None, named)}


def few_values(
    config: TableConfig, files: Sequence[File], names: Sequence[str]
) -> dict[str, set[object]]:
    """The distinct values of whole columns, until they are too many to be the names of splits."""
    compared = RowFilter(config.filter).columns
    options = ReadOptions(
        options=config.text,
        format=config.format,
        only=(*names, *compared),
        ids=tuple(names),
        hints=(config.target,),
    )
    values: dict[str, set[object]] = {name: set() for name in names}
    for block in RoleTable(Scan(), files, options, filter=config.filter).blocks():
        for name in filter(block.match, names):
            if len(values[name]) <= MOST_SPLIT_VALUES:
                values[name].update(pc.unique(block.scalars(name)).to_pylist())
    return values


def _candidates(config: TableConfig, files: Sequence[File]) -> list[str]:
    """The columns that may name splits. The first rows may all be of one split."""
    columns = first_rows(config, files)
    roles = [*config.drop_columns, *config.id_columns, config.split_key or ""]
    taken = {match_column(name, list(columns)) for name in roles}
    distinct = {name: pc.unique(column) for name, column in columns.items() if name not in taken}
    return [
        name
        for name, values in distinct.items()
        if len(values) <= MOST_SPLIT_VALUES and named_splits(values.to_pylist()) - {None}
    ]


def date_column(columns: Mapping[str, pa.Array]) -> str | None:
    """The first that holds dates which differ."""
    for name, column in columns.items():
        if is_list(column.type):
            continue
        values = pc.unique(column.drop_null())[:_DATES_TRIED]
        if len(values) > 1 and _are_dates(name, values):
            return name
    return None


def _are_dates(name: str, values: pa.Array) -> bool:
    if values.type == DATE_TYPE:
        return True
    if values.type == pa.large_binary():
        return False
    texts = ids_as_text(values)
    if names_a_time(name):
        numbers = convert(texts, "decimal point", TextOptions())
        if numbers.null_count < len(texts):
            return bool(pc.min(numbers).as_py() >= _EARLIEST)
    misfits = min(parse_dates(texts, day_first).null_count for day_first in (True, False))
    return bool(2 * misfits < len(texts))


def repeated_id_column(columns: Mapping[str, pa.Array], ids: Sequence[str] = ()) -> str | None:
    """The first that is named like an id or is among `ids`, and has values that repeat."""
    declared = {match_column(name, list(columns)) for name in ids}
    for name, column in columns.items():
        if is_list(column.type) or not (name in declared or ID_HEADER.search(name)):
            continue
        if 1 < len(pc.unique(column.drop_null())) < len(column) - column.null_count:
            return name
    return None


def require_chosen_split(config: TableConfig) -> None:
    """Refuse to split rows at random if they may depend on each other and the config is silent."""
    if "split" in config.model_fields_set or config.split_key or config.split_on:
        return
    columns = first_rows(config, files_by_split(config, Findings()).get("train", []))
    dates = date_column(columns)
    ids = repeated_id_column(columns, list(config.id_columns))
    facts = []
    choices = []
    if dates:
        facts.append(f"dates in {dates!r}")
        choices.append(f"`split: time` and `time_column: {dates}` to test on the latest rows")
    if ids:
        facts.append(f"ids that repeat in {ids!r}")
        choices.append(f"`split_key: {ids}` to test on new ids")
    if facts:
        raise ConfigError(
            f"{config.path} has {' and '.join(facts)}, so a random split may score a model on what "
            f"it has in effect seen. In the data's config, set {', '.join(choices)}, or "
            "`split: hash` if the rows are independent."
        )
