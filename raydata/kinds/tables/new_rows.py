"""New rows for a trained model, whose columns may come in other types than in training."""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.store.chunks import decode_schema
from raydata.formats.columns import (
    TEXT,
    array_of,
    ids_as_text,
    map_values,
    standardise,
)
from raydata.formats.options import ColumnType, TextOptions, match_column
from raydata.formats.values import DATE_TYPE, SIGNS, convert, typed
from raydata.kinds.tables.ingest import tidy_columns
from raydata.kinds.tables.preprocessing import CategoryStep, as_floats, category_codes, numbers_of
from raydata.kinds.tables.store import TableStore
from raydata.records.table import require_exact_ids
from raydata.records.vocabulary import FLAGS, is_declared
from raydata.tasks.requests import by_part, by_type

#: As seconds this is the year 5138, and as milliseconds 1973.
_LATEST = 1e11
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
#: A number past float32 is usable if `normalize` brings it below this, as training had its like.
_LARGEST_NORMALISED = 1e9
_READINGS: dict[ColumnType, tuple[str, str]] = {
    "float": ("decimal point", "decimal comma"),
    "date": ("date, day first", "date, month first"),
}


def stored_schema(data: TableStore) -> pa.Schema:
    return decode_schema(data.content["splits"]["train"]["schema"])


def as_in_training(rows: pa.Table, trained: TableStore) -> pa.Table:
    """New rows, with numbers and dates wherever the store had those."""
    schema = stored_schema(trained)
    for step in trained.preprocessing.steps:
        name = match_column(step["column"], rows.column_names)
        if name is None or "fill" not in step:
            continue
        column = array_of(rows, name)
        is_date = schema.field(step["column"]).type == DATE_TYPE
        if column.type == TEXT:
            column = _read(column, name, "date" if is_date else "float", trained)
            rows = rows.set_column(rows.column_names.index(name), name, column)
        if column.type == DATE_TYPE and not is_date:
            raise InputError(f"{name!r} holds dates, and held numbers in training. Give numbers.")
        if is_date and column.type != DATE_TYPE and (np.abs(numbers_of(column)) > _LATEST).any():
            raise InputError(
                f"{name!r} held dates in training, and these numbers are too large for seconds "
                "since 1970. Write the dates as in 2024-01-31."
            )
    return rows


def text_options(trained: TableStore) -> TextOptions:
    """The config's, with the decimal mark and the order of dates that the training files had."""
    options = trained.config.text
    if "notation" not in trained.content:
        return options
    proven = trained.content["notation"]["options"]
    unset = {key: value for key, value in proven.items() if getattr(options, key) is None}
    return options.model_copy(update=unset)


def require_units(texts: pa.Array, name: str, trained: TableStore) -> None:
    """Refuse a sign that the column lacked in training: 15% is not 15 where that had 0.15."""
    notation = trained.content.get("notation")
    if notation is None or is_declared(name, trained.config.text):
        return
    unit = notation["units"].get(match_column(name, list(notation["units"])) or "")
    for sign in SIGNS:
        if sign != unit and pc.match_substring(texts, sign).true_count:
            raise InputError(
                f"{name!r} has values with {sign}, and in training it had {unit or 'no sign'}. "
                "Convert them to the unit of training, and give them as plain numbers."
            )


def each_text_by_itself(rows: pa.Table, trained: TableStore) -> pa.Table:
    """Text where training had numbers or dates, read as a server reads it."""
    if "notation" not in trained.content:
        return rows
    schema = stored_schema(trained)
    for step in trained.preprocessing.steps:
        name = match_column(step["column"], rows.column_names)
        if name is not None and "fill" in step and rows.schema.field(name).type == TEXT:
            is_date = schema.field(step["column"]).type == DATE_TYPE
            column_type: ColumnType = "date" if is_date else "float"
            column = _as_numbers(trained, step["column"], column_type, array_of(rows, name))
            rows = rows.set_column(rows.column_names.index(name), name, column)
    return rows


def _read(column: pa.Array, name: str, column_type: ColumnType, trained: TableStore) -> pa.Array:
    """As a column of that type was read in the training files."""
    if column_type == "float":
        require_units(column, name, trained)
        flags = pc.index_in(pc.utf8_lower(column), pa.array(FLAGS, TEXT))
        column = pc.coalesce(flags.cast(TEXT), column)
        # So many digits would be taken for an id, and this column is known to hold numbers.
        column = pc.replace_substring_regex(column, r"^[-+]?\d{16,}$", r"\0.0")
    return typed(column, name, text_options(trained), declared=column_type)


def each_by_itself(rows: pa.Table, trained: TableStore) -> pa.Table:
    """A request's features, with each value read as if its row had come alone."""
    schema = stored_schema(trained)
    for step in trained.preprocessing.steps:
        name = step["column"]
        column = array_of(rows, name)
        if "categories" in step:
            if pa.types.is_union(column.type) or pa.types.is_floating(column.type):
                column = by_type(column, functools.partial(_as_categories, step))
        else:
            column_type: ColumnType = "date" if schema.field(name).type == DATE_TYPE else "float"
            column = by_type(column, functools.partial(_as_numbers, trained, name, column_type))
        rows = rows.set_column(rows.column_names.index(name), name, column)
    return rows


def _tidied(values: pa.Array, name: str) -> pa.Array:
    table = standardise(pa.table({name: values}), "The input")
    return tidy_columns(table, "The input")[name]


def _as_numbers(
    trained: TableStore, name: str, column_type: ColumnType, values: pa.Array
) -> pa.Array:
    def read(texts: pa.Array) -> pa.Array:
        if texts.type != TEXT:
            return texts
        # In a file, one value settles how the others are read. Here only its like are beside it.
        options = trained.config.text
        traits = [
            convert(texts, reading, options, True).is_valid() for reading in _READINGS[column_type]
        ]
        traits.append(pc.match_substring(texts, ",").fill_null(False))
        parts = np.packbits(np.stack(traits, axis=1), axis=1)[:, 0]
        return by_part(texts, parts, lambda part: _read(part, name, column_type, trained))

    values = _tidied(map_values(values, read), name)
    values = array_of(as_in_training(pa.table({name: values}), trained), name)
    return map_values(values, as_floats)


def _as_categories(step: CategoryStep, values: pa.Array) -> pa.Array:
    """As text. A number or a flag becomes the category that it finds by its value."""

    def spelled(part: pa.Array) -> pa.Array:
        _require_exact(part, step["column"])
        codes = category_codes(part, step)
        categories = pa.array(step["categories"], TEXT).take(pa.array(codes, mask=codes < 0))
        return pc.coalesce(categories, ids_as_text(part))

    values = _tidied(values, step["column"])
    if not pa.types.is_floating(values.type):
        return spelled(values)
    numbers = values.to_numpy(zero_copy_only=False)
    return by_part(values, numbers == np.floor(numbers), spelled)


def _require_exact(categories: pa.Array, name: str) -> None:
    if pa.types.is_floating(categories.type):
        require_exact_ids(categories.to_numpy(zero_copy_only=False), repr(name))


def require_usable(rows: pa.Table, trained: TableStore) -> None:
    """Refuse numbers that no model can take, and codes that a float has rounded."""
    for step in trained.preprocessing.steps:
        name = match_column(step["column"], rows.column_names)
        if name is None:
            continue
        if "categories" in step:
            _require_exact(array_of(rows, name), name)
            continue
        width = len(step["fill"])
        numbers = numbers_of(array_of(rows, name), width)[:, :width]
        with np.errstate(over="ignore"):
            scaled = np.abs((numbers - step["offset"]) / step["scale"])
        limits = np.where(np.abs(numbers) > _LARGEST_FLOAT32, _LARGEST_NORMALISED, _LARGEST_FLOAT32)
        too_large = numbers[scaled > limits]
        if len(too_large):
            raise InputError(
                f"{name!r} has the value {too_large[0]:g}, and a feature must fit a float32, which "
                f"ends at {_LARGEST_FLOAT32:.1e}. Fix it, or leave it empty."
            )


def unknown_categories(rows: pa.Table, trained: TableStore) -> dict[str, str]:
    """A warning for each column that has one."""
    warnings = {}
    for step in trained.preprocessing.steps:
        name = match_column(step["column"], rows.column_names)
        if name is None or "categories" not in step or "other_except" in step:
            continue
        column = array_of(rows, name)
        unknown = column.filter(category_codes(column, step) < 0).drop_null()
        if len(unknown):
            warnings[name] = (
                f"{name!r} has values that the model has no category for, such as "
                f"{unknown[0].as_py()!r}. They count as missing."
            )
    return warnings
