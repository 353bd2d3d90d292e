"""Whether the last row of a delimited file sums up the others."""

import math
import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from raydata.formats.columns import array_of
from raydata.formats.delimited import TOTALS, Oddities, read_rows
from raydata.formats.dialect import Dialect
from raydata.formats.options import Unsettled
from raydata.formats.values import convert, looks_typed

_TOTAL = re.compile(r"(?i)(grand )?totals?:?")
#: Rows that start like this are data too, unless all of their numbers are sums.
_PERHAPS_TOTAL = re.compile(r"(?i)|all|sum(me|a)?:?|gesamt:?|total.*")
_READINGS = ("decimal point", "decimal comma")


def without_totals(table: pa.Table, dialect: Dialect, oddities: Oddities) -> pa.Table:
    """For all the rows of a file at once."""
    cells = possible_totals(table) if table.num_rows else []
    if not (cells and are_totals(dialect, cells)):
        return table
    oddities.add(TOTALS)
    return table.slice(0, table.num_rows - 1)


def possible_totals(table: pa.Table) -> list[str]:
    """The cells of the last row, if it starts as a row of totals does and no other row does."""
    first = table.column(0)[-1].as_py()
    if not (_TOTAL.fullmatch(first) or _PERHAPS_TOTAL.fullmatch(first)):
        return []
    cells = [column[-1].as_py() for column in table.columns]
    at = cells.index(_label(cells))
    is_alone = pc.sum(pc.equal(table.column(at), cells[at])).as_py() == 1
    return cells if is_alone and any(map(looks_typed, cells)) else []


def _label(cells: Sequence[str]) -> str:
    return next((cell for cell in cells if cell and not looks_typed(cell)), cells[0])


def are_totals(dialect: Dialect, cells: Sequence[str]) -> bool:
    """Whether `possible_totals` are totals. This reads the file once more."""
    label = _label(cells)
    is_named = bool(_TOTAL.fullmatch(label))
    if dialect.options.totals is False or not (is_named or _PERHAPS_TOTAL.fullmatch(label)):
        return False
    numbers = {
        name: cell for name, cell in zip(dialect.columns, cells, strict=True) if looks_typed(cell)
    }
    label_column = dialect.columns[cells.index(label)]
    rows = 0
    labelled = 0
    sums = {(name, reading): 0.0 for name in numbers for reading in _READINGS}
    for table in read_rows(dialect):
        rows += table.num_rows
        labelled += pc.equal(array_of(table, label_column), label).true_count
        for name, reading in sums:
            sums[name, reading] += _sum(array_of(table, name), reading, dialect)
    if labelled > 1:  # it is a value like any other
        return False
    summed = set()
    for (name, reading), with_last in sums.items():
        stated = _sum(pa.array([numbers[name]]), reading, dialect)
        # Cells may have been rounded after they were added up. Without the word, take no chance.
        if stated and math.isclose(with_last - stated, stated, rel_tol=1e-3 if is_named else 1e-9):
            summed.add(name)
    if not is_named:
        return rows > 3 and summed == numbers.keys()
    if not (summed or dialect.options.totals):
        place = dialect.place(label_column, label)
        raise Unsettled(
            f"{place}: the last row is called {label!r}, but does not hold the sums of the others. "
            "Under `text`, set `totals: true` to leave it out, or `totals: false` to read it.",
            {"totals": True},
        )
    return True


def _sum(texts: pa.Array, reading: str, dialect: Dialect) -> float:
    return float(pc.sum(convert(texts, reading, dialect.options), min_count=0).as_py())
