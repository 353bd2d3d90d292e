"""A request as the values that its client sent, on their way to a model and back in its answer."""

import base64
import json
import math
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from raydata.core.arrays import offsets_of
from raydata.core.errors import InputError
from raydata.formats.columns import TEXT
from raydata.sweeps.registry.predicting import typed_cell
from raydata.tasks.base import Column
from raydata.tasks.requests import as_one_type, mark_untyped, text_of

MAX_DEPTH = 32
_INT64 = range(-(2**63), 2**63)
_SEQUENCES = (list, tuple, np.ndarray, pd.Series)


@dataclass(frozen=True)
class Request:
    """Its values are Python's own, with None for a missing one."""

    columns: dict[str, list[Any]]
    #: For a column, the rows that do not have it at all.
    absent: dict[str, set[int]] = field(default_factory=dict)
    #: Whether its format has no types, so that a number is text too.
    is_untyped: bool = False

    @classmethod
    def parse(cls, data: Any, signature: Sequence[Column]) -> Self:
        """From a table, columns by name, rows, or one row. It keeps the signature's columns."""
        names = [column.name for column in signature]
        if isinstance(data, pa.Table):
            data = data.to_pydict()
        elif isinstance(data, pd.Series | pd.DataFrame):
            data = _columns_of_frame(pd.DataFrame(data), names)
        if isinstance(data, Mapping) and _are_columns(data):
            return cls._of_columns(data, names)
        rows = list(data) if isinstance(data, _SEQUENCES) else [data]
        if all(isinstance(row, Mapping) for row in rows):
            return cls._of_rows(rows, names)
        raise InputError(f"The request names no columns. Use some of these: {', '.join(names)}.")

    @classmethod
    def _of_columns(cls, data: Mapping[str, Any], names: Sequence[str]) -> Self:
        columns = {name: list(map(_plain, data[name])) for name in names if name in data}
        if len(set(map(len, columns.values()))) > 1:
            raise InputError("The request's columns differ in length. Give each row a value.")
        return cls(columns)

    @classmethod
    def _of_rows(cls, rows: Sequence[Mapping[str, Any]], names: Sequence[str]) -> Self:
        columns = {}
        absent = {}
        for name in names:
            lacking = {number for number, row in enumerate(rows) if name not in row}
            if len(lacking) < len(rows):
                columns[name] = [_plain(row.get(name)) for row in rows]
                absent[name] = lacking
        return cls(columns, absent)

    def require(self, signature: Sequence[Column]) -> None:
        if not any(self.columns.values()):
            names = ", ".join(column.name for column in signature)
            raise InputError(f"The request has no rows, or none of these columns: {names}.")
        required = [column.name for column in signature if column.required]
        if missing := [name for name in required if name not in self.columns]:
            raise InputError(f"The request is missing inputs: {', '.join(missing)}. Add them.")
        for name in required:
            lacking = self.absent.get(name)
            if lacking:
                raise InputError(
                    f"Row {min(lacking) + 1} of the request lacks {name!r}. Add it, as null if its "
                    "value is missing."
                )

    def table(self, signature: Sequence[Column]) -> pa.Table:
        """See `raydata.tasks.requests` for its columns."""
        binary = [column.name for column in signature if column.type == pa.binary()]
        arrays = {}
        for name, cells in self.columns.items():
            try:
                arrays[name] = _array(list(map(_decoded, cells)) if name in binary else cells)
            except (ValueError, TypeError, pa.ArrowException) as error:
                raise InputError(f"{name!r} cannot be read ({error!s:.200}). Fix it.") from error
        return mark_untyped(pa.table(arrays), arrays if self.is_untyped else ())

    def rows_behind(self, name: str, values: list[Any], ranks: list[int]) -> list[int | None]:
        """For each value that an answer takes over from a column, the row that it came from.

        An answer keeps the order of its rows. A row with several ranks has them side by side.
        """
        rows_by_key: dict[Hashable, deque[int]] = defaultdict(deque)
        for row, cell in enumerate(self.columns[name]):
            rows_by_key[_key(cell)].append(row)
        rows: list[int | None] = []
        for value, rank in zip(values, ranks, strict=True):
            candidates = rows_by_key[_key(value)]
            if rank > 1 and rows:
                rows.append(rows[-1])
            else:
                rows.append(candidates.popleft() if candidates else None)
        return rows

    def as_sent(self, name: str, row: int) -> Any:
        """`pd.NA` if the row does not have the column."""
        if row in self.absent.get(name, ()):
            return pd.NA
        cell = self.columns[name][row]
        return typed_cell(cell) if self.is_untyped else cell


def _columns_of_frame(frame: pd.DataFrame, names: Collection[str]) -> dict[str, list[Any]]:
    columns = {name: frame.index.get_level_values(name) for name in frame.index.names if name}
    columns |= dict(frame.items())
    return {name: values.tolist() for name, values in columns.items() if name in names}


def _are_columns(data: Mapping[str, Any]) -> bool:
    return all(isinstance(values, _SEQUENCES) for values in data.values())


def _plain(cell: Any, depth: int = 0) -> Any:
    if isinstance(cell, float):
        return None if math.isnan(cell) else float(cell)
    if type(cell) in (str, int, bool):
        return cell
    if depth > MAX_DEPTH:
        raise InputError(f"A value is nested more than {MAX_DEPTH} deep. Send flat rows.")
    if isinstance(cell, np.ndarray | np.number | np.bool_ | np.character):
        return _plain(cell.tolist(), depth)
    if isinstance(cell, Decimal):
        return int(cell) if cell.same_quantum(1) else _plain(float(cell))
    if isinstance(cell, list | tuple):
        return [_plain(member, depth + 1) for member in cell]
    if isinstance(cell, dict):
        return {key: _plain(member, depth + 1) for key, member in cell.items()}
    return None if cell is pd.NA or cell is pd.NaT else cell


def _decoded(cell: Any) -> bytes | None:
    if cell is None or isinstance(cell, bytes):
        return cell
    return base64.b64decode(cell)


def _for_arrow(cell: Any) -> Any:
    """Objects, and integers past int64, as text."""
    if isinstance(cell, dict):
        return json.dumps(cell, default=str)
    return str(cell) if isinstance(cell, int) and int(cell) not in _INT64 else cell


def _array(cells: list[Any]) -> pa.Array:
    cells = list(map(_for_arrow, cells))
    types = [kind for kind in dict.fromkeys(map(type, cells)) if kind is not type(None)]
    if len(types) < 2:
        return _array_of_one_type(cells, types[0] if types else None)
    numbers = {type(None): 0} | {kind: number for number, kind in enumerate(types)}
    members: list[list[Any]] = [[] for _ in types]
    codes = []
    offsets = []
    for cell in cells:
        codes.append(numbers[type(cell)])
        offsets.append(len(members[codes[-1]]))
        members[codes[-1]].append(cell)
    arrays = list(map(_array_of_one_type, members, types))
    return pa.UnionArray.from_dense(
        pa.array(codes, pa.int8()), pa.array(offsets, pa.int32()), arrays
    )


def _array_of_one_type(cells: list[Any], kind: type | None) -> pa.Array:
    if kind is not list:
        return pa.array(cells, TEXT if kind is str else None)
    values = as_one_type(_array([member for cell in cells for member in cell or ()]))
    offsets = offsets_of(np.array([len(cell or ()) for cell in cells]))
    missing = pa.array([cell is None for cell in cells])
    return pa.LargeListArray.from_arrays(offsets, values, mask=missing)


def _key(value: Any) -> Hashable:
    """What stays the same when a value takes the type of its column."""
    value = _for_arrow(_plain(value))
    if not isinstance(value, list):
        return "" if value is None else text_of(value)
    keys = tuple(map(_key, value))
    return keys if len(keys) > 1 else next(iter(keys), "")


def with_values_as_sent(
    answer: pa.Table, request: Request, taken_over: Mapping[str, str]
) -> pd.DataFrame:
    """`taken_over` has the request's name for each column that the answer has from there."""
    frame = answer.to_pandas()
    is_ranked = "rank" in answer.column_names and "rank" not in taken_over
    ranks = answer["rank"].to_pylist() if is_ranked else [1] * answer.num_rows
    for name in answer.column_names:
        if name not in taken_over and not answer[name].null_count:
            continue
        values = answer[name].to_pylist()
        cells = values
        if name in taken_over:
            rows = request.rows_behind(taken_over[name], values, ranks)
            cells = [
                value if row is None else request.as_sent(taken_over[name], row)
                for value, row in zip(values, rows, strict=True)
            ]
        # pandas would make floats of the integers beside a null. `repr` tells 1 from 1.0.
        if answer[name].null_count or repr(cells) != repr(values):
            frame[name] = pd.Series(cells, dtype=object)
    return frame
