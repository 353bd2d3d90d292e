"""The rows of a request to a model of sequences or items, in the types of its training data.

An ingest decides from all of a column's values whether it holds lists, numbers or text. For a
request the model's store decides, so that no row changes how another is read.
"""

import functools
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raydata.formats.columns import TEXT, array_of, map_values
from raydata.formats.options import match_column
from raydata.formats.values import MISSING
from raydata.kinds.sequences.config import ItemsConfig
from raydata.kinds.sequences.histories import split_cells
from raydata.records.filters import RowFilter
from raydata.tasks.jobs import is_untyped
from raydata.tasks.requests import as_one_type, as_texts, by_type


def as_in_training(rows: pa.Table, trained: Any) -> pa.Table:
    """`trained` is a store of sequences or of items."""
    config = trained.config
    columns = {field.name: _column(rows, field, trained) for field in rows.schema}
    if isinstance(config, ItemsConfig) and not config.preprocessing_functions:
        old_names = {new: old for old, new in config.feature_map.items()}
        for name, stats in trained.content["fields"].items():
            if not stats["min_length"]:
                columns.setdefault(old_names.get(name, name), pa.nulls(rows.num_rows))
    return pa.table(columns)


def _column(rows: pa.Table, field: pa.Field, trained: Any) -> pa.Array:
    config = trained.config
    column = array_of(rows, field.name)
    name = config.feature_map.get(field.name, field.name)
    name = match_column(name, list(trained.content["fields"])) or name
    stats = trained.content["fields"].get(name)
    is_id = _is_id(name, trained)
    is_text = bool(stats and stats.get("text"))
    if config.preprocessing_functions or stats is None:
        # The store does not say what the column was. Only a format without types needs a guess.
        is_compared = {field.name, name} & set(RowFilter(config.filter).columns)
        is_computed_with = config.preprocessing_functions or is_compared
        if is_computed_with and is_untyped(field) and not (is_id or is_text):
            return _numbers_if_all_are(column)
        is_tokenized = trained.content.get("tokenizer") and not (is_computed_with or is_id)
        return _each(column, as_texts) if is_tokenized else column
    if _holds_lists(stats, trained):
        column = by_type(column, lambda cells: split_cells(cells) if cells.type == TEXT else cells)
    if is_text:
        return _each(column, as_texts)
    if is_id:
        return column
    return map_values(as_one_type(column), _numbers_if_all_are)


def _each(column: pa.Array, function: Any) -> pa.Array:
    return by_type(column, functools.partial(map_values, function=function))


def _is_id(name: str, trained: Any) -> bool:
    """Whether its values are looked up, for which 7 and "7" are the same."""
    config = trained.config
    content = trained.content
    if isinstance(config, ItemsConfig):
        keys = (*config.category_maps, *config.embedding_map)
        return name in (content["id_field"], *(config.feature_map.get(key, key) for key in keys))
    is_token = content["fields"].get(name, {}).get("id", False)
    return is_token or name in (content["user_field"], *content["id_maps"])


def _holds_lists(stats: Any, trained: Any) -> bool:
    """Whether a text in its place stands for a list, as "3 1 4" does."""
    if isinstance(trained.config, ItemsConfig):
        return bool(stats["max_length"] > 1 and not stats["text"])
    return not (trained.config.events or stats.get("context"))


def _numbers_if_all_are(values: pa.Array) -> pa.Array:
    if values.type != TEXT:
        return values
    present = pc.if_else(pc.is_in(values, pa.array(MISSING, TEXT)), None, values)
    is_whole = not pc.match_substring_regex(present, r"^-?\d{1,18}$").false_count
    try:
        return present.cast(pa.int64() if is_whole else pa.float64())
    except pa.ArrowInvalid:
        return values  # dates, or else it is refused if the model reads it
