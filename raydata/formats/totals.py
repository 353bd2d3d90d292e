"""Whether a row at either end of a file sums up the others, in any format."""

import math
import re
from collections.abc import Callable, Iterable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.formats.columns import TEXT, array_of
from raydata.formats.delimited import TOTALS, Oddities, read_rows
from raydata.formats.dialect import Dialect
from raydata.formats.options import TextOptions, Unsettled
from raydata.formats.values import convert, looks_typed

_TOTAL = re.compile(r"(?i)(grand )?totals?:?")
#: Rows that are called so are data too, unless all of their numbers are sums.
_PERHAPS_TOTAL = re.compile(r"(?i)|all|sum(me|a)?:?|gesamt:?|total.*")
_READINGS = ("decimal point", "decimal comma")
#: The word is looked for in the first columns of text, and in as many last rows as notes may take.
_LABEL_COLUMNS = 4
_LAST_ROWS = 10
#: A last row of any other name needs this many rows above it, or its sums could be chance.
_ROWS_FOR_ANY_NAME = range(10, 1 << 16)

#: A row as text, by column.
Cells = Mapping[str, str]


def without_totals(table: pa.Table, dialect: Dialect, oddities: Oddities) -> pa.Table:
    """For all the rows of a delimited file at once."""
    for row, cells in possible_totals(table).items():
        if are_totals(cells, read_rows(dialect), dialect.options, dialect.place):
            oddities.add(TOTALS)
            return without_row(table, row)
    return table


def without_row(table: pa.Table, row: int) -> pa.Table:
    return pa.concat_tables([table.slice(0, row), table.slice(row + 1)]).combine_chunks()


def possible_totals(table: pa.Table) -> dict[int, Cells]:
    """The rows of a block that are worth a look at the whole file, by their places."""
    if not table.num_rows:
        return {}
    last = table.num_rows - 1
    texts = [field.name for field in table.schema if _is_text(field.type)][:_LABEL_COLUMNS]
    rows: set[int] = set()
    for name in texts:
        for start, count in ((0, 1), (max(table.num_rows - _LAST_ROWS, 0), _LAST_ROWS)):
            words = enumerate(table[name].slice(start, count).to_pylist(), start)
            rows.update(row for row, word in words if word and _TOTAL.fullmatch(word))
    is_hinted = texts and _PERHAPS_TOTAL.fullmatch(table[texts[0]][last].as_py() or "")
    if is_hinted or _ends_in_its_sum(table):
        rows.add(last)
    candidates = {row: _cells(table, row) for row in sorted(rows)}
    return {row: cells for row, cells in candidates.items() if _stands_out(table, cells)}


def are_totals(
    cells: Cells, tables: Iterable[pa.Table], options: TextOptions, place: Callable[[str, str], str]
) -> bool:
    """Whether one of `possible_totals` holds totals. `tables` reads its file once more."""
    if options.totals is False:
        return False
    label_column = _label_column(cells)
    label = cells[label_column]
    numbers = {name: cell for name, cell in cells.items() if looks_typed(cell)}
    rows = 0
    labelled = 0
    is_last = False
    sums = {(name, reading): 0.0 for name in numbers for reading in _READINGS}
    for table in filter(len, tables):
        has_label = pc.equal(_as_text(table, label_column), label)
        rows += table.num_rows
        labelled += has_label.true_count
        is_last = has_label[-1].as_py()
        if labelled > 1:  # it is a value like any other
            return False
        for name, reading in sums:
            sums[name, reading] += _sum(_as_text(table, name), reading, options)
    is_named = bool(_TOTAL.fullmatch(label))

    def columns_that_sum(times: int) -> set[str]:
        """Those in which the other rows add up to the row's number, so many times."""
        # Cells may have been rounded after they were added up. Without the word, take no chance.
        tolerance = 1e-3 if is_named else 1e-9
        columns = set()
        for (name, reading), with_row in sums.items():
            stated = _sum(pa.array([numbers[name]]), reading, options)
            if stated and math.isclose(with_row - stated, times * stated, rel_tol=tolerance):
                columns.add(name)
        return columns

    summed = columns_that_sum(1)
    if not is_named:
        is_beyond_chance = rows - 1 in _ROWS_FOR_ANY_NAME and len(numbers) > 1
        is_hinted = rows > 3 and bool(_PERHAPS_TOTAL.fullmatch(label))
        return is_last and summed == numbers.keys() and (is_beyond_chance or is_hinted)
    if not is_last:
        return rows > 3 and bool(summed)
    if summed or options.totals:
        return True
    if columns_that_sum(2):
        raise InputError(
            f"{place(label_column, label)}: the other rows add up to twice this {label!r}, so some "
            f"of them are subtotals. Leave those out with a `filter` on {label_column!r}, and set "
            "`totals: true` under `text`."
        )
    raise Unsettled(
        f"{place(label_column, label)}: the last row is called {label!r}, but does not hold the "
        "sums of the others. Under `text`, set `totals: true` to leave it out, or `totals: false` "
        "to read it.",
        {"totals": True},
    )


def _is_text(kind: pa.DataType) -> bool:
    return kind in (TEXT, pa.string())


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _plain_columns(table: pa.Table) -> list[str]:
    return [field.name for field in table.schema if _is_text(field.type) or _is_number(field.type)]


def _as_text(table: pa.Table, name: str) -> pa.Array:
    """Rows of JSON may lack the column, or have other values in it."""
    column = array_of(table, name) if name in table.column_names else None
    if column is None or not (_is_text(column.type) or _is_number(column.type)):
        return pa.repeat("", table.num_rows)
    return column.cast(pa.string()).fill_null("")


def _cells(table: pa.Table, row: int) -> Cells:
    single = table.slice(row, 1)
    return {name: _as_text(single, name)[0].as_py() for name in _plain_columns(table)}


def _label_column(cells: Cells) -> str:
    """The one with the word `Total`, or else with any word, or else with a gap."""

    def rank(name: str) -> tuple[bool, bool, bool]:
        cell = cells[name]
        return not _TOTAL.fullmatch(cell), looks_typed(cell), not cell

    return min(cells, key=rank)


def _stands_out(table: pa.Table, cells: Cells) -> bool:
    """Whether the row has a number, and a label that no other row has."""
    name = _label_column(cells)
    is_alone = pc.equal(_as_text(table, name), cells[name]).true_count == 1
    return is_alone and any(map(looks_typed, cells.values()))


def _ends_in_its_sum(table: pa.Table) -> bool:
    """Whether the last column of numbers does so, as it would in a file of one block."""
    if table.num_rows - 1 not in _ROWS_FOR_ANY_NAME:
        return False
    for column in map(table.column, reversed(range(table.num_columns))):
        if _is_text(column.type) and looks_typed(column[-1].as_py() or ""):
            column = convert(column.combine_chunks().cast(pa.string()), _READINGS[0], TextOptions())
        if _is_number(column.type):
            stated = column[-1].as_py()
            return bool(stated) and math.isclose(pc.sum(column).as_py(), 2 * stated)
    return False


def _sum(texts: pa.Array, reading: str, options: TextOptions) -> float:
    return float(pc.sum(convert(texts, reading, options), min_count=0).as_py())
