"""`types` and `na_values` for formats that have types of their own, such as Parquet and JSON."""

import contextlib
import functools

import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.formats.columns import TEXT, array_of, ids_as_text, map_values
from raydata.formats.options import ColumnType, ReadOptions, TextOptions, Unsettled, match_column
from raydata.formats.values import (
    DATE_TYPE,
    MISSING,
    TypeEvidence,
    as_yaml,
    is_code,
    looks_typed,
    typed,
)

_SAMPLE_ROWS = 32
#: With more different fractions than this, a column of text is hardly one of categories.
_MOST_FRACTIONS = 10
_TYPES = {"integer": pa.int64(), "float": pa.float64(), "date": DATE_TYPE}


def apply_options(table: pa.Table, request: ReadOptions, uri: str) -> pa.Table:
    """The table with the missing values and the types that the options give it.

    Numbers that were saved as text, as pandas does if one cell is a word, are refused.
    """
    options = request.options
    names = table.column_names
    declared_types = {match_column(name, names): kind for name, kind in options.types.items()}
    if TEXT in table.schema.types:
        declared = request.declared(names)
        for name in request.keep(names):
            if name not in declared and table.schema.field(name).type == TEXT:
                _refuse_numbers_as_text(array_of(table, name), name, uri)
    if not (declared_types or options.na_values):
        return table
    columns = {}
    for name in names:
        column = array_of(table, name)
        if options.na_values:
            column = map_values(column, functools.partial(_without_missing, options))
        if name in declared_types:
            column = map_values(
                column, functools.partial(_as_type, declared_types[name], name, options, uri)
            )
        columns[name] = column
    return pa.table(columns) if columns else table


def _without_missing(options: TextOptions, values: pa.Array) -> pa.Array:
    if not (values.type == TEXT or _is_numeric(values.type)):
        return values
    marks = []
    for mark in options.na_values or ():
        with contextlib.suppress(pa.ArrowInvalid):  # a word, in a column of numbers
            marks.append(pa.scalar(mark).cast(values.type).as_py())
    return pc.if_else(pc.is_in(values, pa.array(marks, values.type)), None, values)


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _as_type(
    kind: ColumnType, name: str, options: TextOptions, uri: str, values: pa.Array
) -> pa.Array:
    if kind == "text":
        return ids_as_text(values) if _is_numeric(values.type) else values
    if values.type == TEXT:
        texts = pc.utf8_trim_whitespace(values).cast(pa.string())
        column = typed(texts, name, options, declared=kind, place=lambda *_: _place(uri, name))
        return column.cast(_TYPES[kind])
    if kind == "date" or not _is_numeric(values.type):
        return values
    try:
        return values.cast(_TYPES[kind], safe=kind == "integer")
    except pa.ArrowInvalid as error:
        raise InputError(
            f"{_place(uri, name)}: not all values are integers. Set its type to float."
        ) from error


def _place(uri: str, name: str) -> str:
    return f"{uri}, column {name!r}"


def _refuse_numbers_as_text(column: pa.Array, name: str, uri: str) -> None:
    """Whole numbers that are all text are taken to be meant so, as codes."""
    rows = range(0, len(column), len(column) // _SAMPLE_ROWS + 1)
    sample = column.take(pa.array(rows, pa.int64())).drop_null().to_pylist()
    words = [text[:64] for text in sample if not looks_typed(text[:64])]
    if 8 * len(words) >= 7 * len(sample) or 2 * sum(map(is_code, words)) > max(len(words), 8):
        return
    values = pc.utf8_trim_whitespace(column.drop_null())
    distinct = pc.unique(values)
    seen = TypeEvidence.of_texts(values, distinct)
    if seen.is_spoiled:
        problem = f"has numbers as text, and {seen.words[0]!r} among them"
    elif not seen.words and _count_fractions(distinct) > _MOST_FRACTIONS:
        problem = f"has numbers as text, such as {distinct[0].as_py()!r}"
    else:
        return
    marks = [word for word in seen.words if word not in MISSING]
    as_numbers: dict[str, object] = {"types": {name: "float"}}
    remedy = f"`types: {{{name}: float}}`"
    if marks:
        as_numbers["na_values"] = marks
        remedy += f" and `na_values: {as_yaml(marks)}`"
    raise Unsettled(
        f"{_place(uri, name)} {problem}. Under `text`, set {remedy} to read numbers, or "
        f"`types: {{{name}: text}}` to keep the text.",
        as_numbers if seen.has_gaps_only else {"types": {name: "text"}},
    )


def _count_fractions(texts: pa.Array) -> int:
    return int(pc.match_substring_regex(texts, r"^-?\d*\.\d+$").true_count)
