"""Rows that a model has not seen, whose columns may come in other types than its files had."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.store.chunks import decode_schema
from raydata.formats.columns import TEXT, array_of
from raydata.formats.dates import DATE_TYPE
from raydata.formats.options import ColumnType, TextOptions, match_column
from raydata.formats.values import Evidence, choose_readings, convert
from raydata.tables.preprocessing import FLAGS, category_codes
from raydata.tables.statistics import numbers_of
from raydata.tables.store import TableStore

#: As seconds this is the year 5138, and as milliseconds 1973.
_LATEST = 1e11


def as_in_training(rows: pa.Table, trained: TableStore) -> pa.Table:
    """With numbers and dates wherever the store had those."""
    schema = decode_schema(trained.content["splits"]["train"]["schema"])
    for step in trained.preprocessing.steps:
        name = match_column(step["column"], rows.column_names)
        if name is None or "fill" not in step:
            continue
        column, is_date = array_of(rows, name), schema.field(step["column"]).type == DATE_TYPE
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
    evidence = Evidence()
    evidence.observe(column, options, kind)
    readings = choose_readings({name: evidence}, {name: kind}, options, ",", lambda *_: repr(name))
    return convert(column, readings[name], options, declared=True)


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
