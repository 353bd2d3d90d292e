"""Rows that a model has not seen, whose columns may come in other types than its files had."""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.store.chunks import decode_schema
from raydata.formats.columns import TEXT, array_of, ids_as_text, map_values, standardise
from raydata.formats.options import ColumnType, TextOptions, match_column
from raydata.formats.values import DATE_TYPE, TypeEvidence, choose_readings, convert
from raydata.kinds.tables.ingest import tidy_columns
from raydata.kinds.tables.preprocessing import CategoryStep, as_floats, category_codes, numbers_of
from raydata.kinds.tables.store import TableStore
from raydata.records.table import require_exact_ids
from raydata.records.vocabulary import FLAGS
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


def as_in_training(rows: pa.Table, trained: TableStore) -> pa.Table:
    """With numbers and dates wherever the store had those."""
    schema = decode_schema(trained.content["splits"]["train"]["schema"])
    for step in trained.preprocessing.steps:
        name = match_column(step["column"], rows.column_names)
        if name is None or "fill" not in step:
            continue
        column = array_of(rows, name)
        is_date = schema.field(step["column"]).type == DATE_TYPE
        if column.type == TEXT:
            column = _read(column, name, "date" if is_date else "float", trained.config.text)
            rows = rows.set_column(rows.column_names.index(name), name, column)
        if column.type == DATE_TYPE and not is_date:
            raise InputError(f"{name!r} holds dates, and held numbers in training. Give numbers.")
        if is_date and column.type != DATE_TYPE and (np.abs(numbers_of(column)) > _LATEST).any():
            raise InputError(
                f"{name!r} held dates in training, and these numbers are too large for seconds "
                "since 1970. Write the dates as in 2024-01-31."
            )
    return rows


def _read(column: pa.Array, name: str, kind: ColumnType, options: TextOptions) -> pa.Array:
    """As a text file's column of that type is read."""
    if kind == "float":
        flags = pc.index_in(pc.utf8_lower(column), pa.array(FLAGS, TEXT))
        column = pc.coalesce(flags.cast(TEXT), column)
        # So many digits would be taken for an id, and this column is known to hold numbers.
        column = pc.replace_substring_regex(column, r"^[-+]?\d{16,}$", r"\0.0")
    evidence = TypeEvidence()
    evidence.observe(column, options, kind)
    readings = choose_readings({name: evidence}, {name: kind}, options, ",", lambda *_: repr(name))
    return convert(column, readings[name], options, declared=True)


def each_by_itself(rows: pa.Table, trained: TableStore) -> pa.Table:
    """A request's features, with each value read as if its row had come alone."""
    schema = decode_schema(trained.content["splits"]["train"]["schema"])
    for step in trained.preprocessing.steps:
        name = step["column"]
        column = array_of(rows, name)
        if "categories" in step:
            if pa.types.is_union(column.type) or pa.types.is_floating(column.type):
                column = by_type(column, functools.partial(_as_categories, step))
        else:
            kind: ColumnType = "date" if schema.field(name).type == DATE_TYPE else "float"
            column = by_type(column, functools.partial(_as_numbers, trained, name, kind))
        rows = rows.set_column(rows.column_names.index(name), name, column)
    return rows


def _tidied(values: pa.Array, name: str) -> pa.Array:
    table = standardise(pa.table({name: values}), "The input")
    return tidy_columns(table, "The input")[name]


def _as_numbers(trained: TableStore, name: str, kind: ColumnType, values: pa.Array) -> pa.Array:
    def read(texts: pa.Array) -> pa.Array:
        if texts.type != TEXT:
            return texts
        # In a file, one value settles how the others are read. Here only its like are beside it.
        options = trained.config.text
        traits = [convert(texts, reading, options, True).is_valid() for reading in _READINGS[kind]]
        traits.append(pc.match_substring(texts, ",").fill_null(False))
        parts = np.packbits(np.stack(traits, axis=1), axis=1)[:, 0]
        return by_part(texts, parts, lambda part: _read(part, name, kind, options))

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
        if len(too_large := numbers[scaled > limits]):
            raise InputError(
                f"{name!r} has the value {too_large[0]:g}, and a feature must fit a float32, which "
                f"ends at {_LARGEST_FLOAT32:.1e}. Fix it, or leave it empty."
            )


def unknown_categories(rows: pa.Table, trained: TableStore) -> dict[str, str]:
    """A warning for each column that has one."""
    found = {}
    for step in trained.preprocessing.steps:
        name = match_column(step["column"], rows.column_names)
        if name is None or "categories" not in step:
            continue
        column = array_of(rows, name)
        unknown = column.filter(category_codes(column, step) < 0).drop_null()
        if len(unknown):
            found[name] = (
                f"{name!r} has values that the model has no category for, such as "
                f"{unknown[0].as_py()!r}. They count as missing."
            )
    return found
