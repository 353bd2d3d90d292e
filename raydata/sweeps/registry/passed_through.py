"""The types of the columns that predictions take over from a CSV file.

They are read as text. Only once all rows are known can it be said whether they are numbers.
"""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from raydata.formats.columns import array_of, narrow_ids
from raydata.tasks.jobs import is_untyped

#: Without a leading zero, which marks a code, and with no more digits before the point than fit.
_DECIMAL = r"^-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]\d{1,2})?$"


def _type_of(values: pa.Array) -> pa.DataType:
    if not len(values):
        return pa.null()
    if narrow_ids(values).type == pa.int64():
        return pa.int64()
    return values.type if pc.match_substring_regex(values, _DECIMAL).false_count else pa.float64()


def typed_cell(cell: str | None) -> str | int | float | None:
    """What a cell is if there are no other rows to go by."""
    if cell is None:
        return None
    if re.fullmatch(r"0|-?[1-9]\d{0,18}", cell, re.ASCII):
        return int(cell)
    return float(cell) if re.fullmatch(_DECIMAL, cell, re.ASCII) else cell


class PassedThrough:
    def __init__(self) -> None:
        self._types: dict[str, set[pa.DataType]] = {}
        #: Columns that have an integer which a float would round.
        self._long: set[str] = set()

    def note(self, table: pa.Table) -> None:
        for field in filter(is_untyped, table.schema):
            values = _present(array_of(table, field.name)).drop_null()
            self._types.setdefault(field.name, set()).add(_type_of(values))
            if pc.match_substring_regex(values, r"^-?\d{16}").true_count:
                self._long.add(field.name)

    def _numbers(self) -> Iterable[tuple[str, pa.DataType]]:
        for name, found in self._types.items():
            types = found - {pa.null()}
            if types == {pa.int64()}:
                yield name, pa.int64()
            elif types - {pa.int64()} == {pa.float64()} and name not in self._long:
                yield name, pa.float64()

    def typed(self, table: pa.Table) -> pa.Table:
        """One of the tables that were noted, with numbers where all of them have numbers."""
        columns = dict(zip(table.column_names, table.columns, strict=True))
        for name, kind in self._numbers():
            if name in columns and is_untyped(table.schema.field(name)):
                columns[name] = _present(array_of(table, name)).cast(kind)
        return pa.table(columns)


def _present(values: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(values, ""), None, values)
