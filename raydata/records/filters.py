"""Row filters such as `rating >= 4 and day < '2024-03-01'`. They are parsed, and never run."""

import ast
import functools
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import ConfigError, InputError, suggest
from raydata.formats.columns import TEXT, array_of, as_scalars, as_text, is_list, narrow_ids
from raydata.formats.files import DataFile
from raydata.formats.options import find_column, match_column
from raydata.formats.values import DATE_TYPE
from raydata.records.splits import LARGEST_SECONDS, clear_dates

_FORM = (
    "compare a column with a value by ==, !=, <, <=, >, >=, `in [...]`, `'cat' in column` or "
    "`is None`, and join such tests by `and`, `or` and `not`. "
    "Text and dates go in quotes, and odd names in backticks"
)
_COMPARISONS = {
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
_QUOTED = re.compile(r"""`([^`]+)`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")


class _Columns(Protocol):
    def __call__(self, wanted: str, /, *, lists: bool = False) -> pa.Array:
        """A column by its name in the filter. Without `lists` it has one value in a row."""


_Test = Callable[[_Columns], pa.Array]
#: What a column is compared with.
_Value = str | int | float


class _Mismatch(Exception):
    """A column's name, one of its values, and why that cannot be compared."""


class RowFilter:
    """All of the conditions must hold. As in SQL, a missing value passes no comparison."""

    def __init__(self, conditions: Iterable[str]) -> None:
        self._conditions = tuple(conditions)
        self.columns: list[str] = []
        #: Each number that a column is compared with by its size, with that column.
        self.bounds: list[tuple[str, float]] = []
        self._quoted: dict[str, str] = {}
        self._parts: list[str] = []
        self._tests = [self._parse(text) for text in self._conditions]

    def __reduce__(self) -> tuple[object, ...]:
        return RowFilter, (self._conditions,)

    def __call__(
        self, table: pa.Table, data: DataFile, rename: Callable[[str], str] = str
    ) -> pa.Table:
        """The rows that pass. `rename` gives the table's name for a column of the filter."""
        return table.filter(self.passes(table, data, rename)) if self._tests else table

    def passes(
        self, table: pa.Table, data: DataFile, rename: Callable[[str], str] = str
    ) -> pa.Array:
        """For each row, whether it passes."""
        if not self._tests:
            return pa.repeat(True, table.num_rows)

        def column(wanted: str, *, lists: bool = False) -> pa.Array:
            names = table.column_names
            if not data.has_schema and not match_column(rename(wanted), names):
                return pa.nulls(table.num_rows)  # no record here has it
            name = find_column(rename(wanted), names, data.uri, "filter")
            values = array_of(table, name)
            return as_text(values if lists else as_scalars(values, name, data.uri), name, data.uri)

        try:
            return _join(pc.and_kleene, self._tests, column).fill_null(False)
        except _Mismatch as error:
            name, value, problem = error.args
            raise InputError(f"{data.place(name, value)}: {value!r} {problem}") from error

    def parts(self) -> list[str]:
        """The conditions, each cut where `and` joins it."""
        return list(self._parts)

    def require_columns(self, present: Iterable[str], rename: Callable[[str], str] = str) -> None:
        present = list(present)
        for name in self.columns:
            if not match_column(rename(name), present):
                raise ConfigError(
                    f"`filter` names {name!r}, which no file has; {suggest(name, present)}"
                )

    def _parse(self, text: str) -> _Test:
        def name_for(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0]
            name = f"__quoted_{len(self._quoted)}"
            self._quoted[name] = match[1]
            return name

        try:
            tree = ast.parse(_QUOTED.sub(name_for, text).strip(), mode="eval").body
            test = self._test(tree)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise ValueError(f"{text!r:.80} is no condition; {_FORM}") from error
        operands = _operands(tree)
        self._parts += map(self._unparse, operands) if len(operands) > 1 else [text.strip()]
        return test

    def _unparse(self, node: ast.expr) -> str:
        text = ast.unparse(node)
        return re.sub(r"\b__quoted_\d+\b", lambda name: f"`{self._quoted.get(name[0])}`", text)

    def _name(self, node: ast.expr) -> str | None:
        if isinstance(node, ast.Attribute) and (parent := self._name(node.value)):
            return f"{parent}.{node.attr}"
        if isinstance(node, ast.Name) and node.id not in ("true", "false"):
            return self._quoted.get(node.id, node.id)
        return None

    def _test(self, node: ast.expr) -> _Test:
        if isinstance(node, ast.BoolOp):
            join = pc.and_kleene if isinstance(node.op, ast.And) else pc.or_kleene
            return functools.partial(_join, join, [self._test(operand) for operand in node.values])
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return _negated(self._test(node.operand))
        if name := self._name(node):
            self.columns.append(name)
            return functools.partial(_is_true, name)
        if not isinstance(node, ast.Compare):
            raise ValueError(node)
        pairs = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
        return functools.partial(_join, pc.and_kleene, [self._compare(*pair) for pair in pairs])

    def _compare(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> _Test:
        turned = self._name(left) is None and type(operator) in _COMPARISONS
        if self._name(left) is None and isinstance(operator, ast.In | ast.NotIn):
            return self._membership(left, operator, right)
        name, other = (self._name(right), left) if turned else (self._name(left), right)
        if name is None:
            raise ValueError(left)
        self.columns.append(name)
        if type(operator) in _COMPARISONS:
            function = _COMPARISONS[type(operator)]
            value = _value(other)
            if function not in ("equal", "not_equal") and not isinstance(value, str):
                self.bounds.append((name, value))
            return functools.partial(_holds, name, function, value, turned)
        test: _Test
        if isinstance(operator, ast.In | ast.NotIn) and isinstance(other, ast.List | ast.Tuple):
            test = functools.partial(_among, name, [_value(element) for element in other.elts])
        elif isinstance(operator, ast.Is | ast.IsNot) and ast.literal_eval(other) is None:
            test = lambda columns: columns(name).is_null(nan_is_null=True)  # noqa: E731
        else:
            raise ValueError(operator)
        return _negated(test) if isinstance(operator, ast.NotIn | ast.IsNot) else test

    def _membership(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> _Test:
        name = self._name(right)
        if name is None:
            raise ValueError(right)
        self.columns.append(name)
        test = functools.partial(_contains, name, _value(left))
        return _negated(test) if isinstance(operator, ast.NotIn) else test


def _operands(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
        return [part for operand in node.values for part in _operands(operand)]
    return [node]


def _value(node: ast.expr) -> _Value:
    if isinstance(node, ast.Name) and node.id in ("true", "false"):
        return node.id == "true"
    value = ast.literal_eval(node)
    if not isinstance(value, str | int | float):
        raise ValueError(value)
    return str(value) if isinstance(value, int) and abs(value) >= 2**63 else value


def _negated(test: _Test) -> _Test:
    return lambda columns: pc.invert(test(columns))


def _join(
    join: Callable[[pa.Array, pa.Array], pa.Array], tests: list[_Test], columns: _Columns
) -> pa.Array:
    return functools.reduce(join, (test(columns) for test in tests))


def _holds(name: str, function: str, value: _Value, turned: bool, columns: _Columns) -> pa.Array:
    column = columns(name)
    if column.null_count == len(column):
        return pa.nulls(len(column), pa.bool_())
    sides = _comparable(name, column, value, ordered=function not in ("equal", "not_equal"))
    return pc.call_function(function, sides[::-1] if turned else sides)


def _is_true(name: str, columns: _Columns) -> pa.Array:
    column = columns(name)
    if column.type == pa.bool_() or column.null_count == len(column):
        return column.cast(pa.bool_())
    problem = "is not true or false. In `filter`, compare the column with a value."
    raise _Mismatch(name, column.drop_null()[0].as_py(), problem)


def _contains(name: str, value: _Value, columns: _Columns) -> pa.Array:
    """A member of a list, or a part of a text."""
    column = columns(name, lists=True)
    if is_list(column.type):
        members = column.flatten()
        is_equal = _holds(name, "equal", value, False, lambda *_, **__: members)
        rows = pc.list_parent_indices(column).filter(is_equal)
        flags = np.bincount(rows.to_numpy(), minlength=len(column)) > 0
        return pa.array(flags, mask=column.is_null().to_numpy(zero_copy_only=False))
    if column.null_count == len(column):
        return pa.nulls(len(column), pa.bool_())
    if column.type != TEXT or not isinstance(value, str):
        problem = f"is no list or text that could hold {value!r}. Compare it by ==."
        raise _Mismatch(name, column.drop_null()[0].as_py(), problem)
    return pc.match_substring(column, value)


def _among(name: str, values: list[_Value], columns: _Columns) -> pa.Array:
    columns = functools.cache(columns)
    tests: list[_Test] = [
        functools.partial(_holds, name, "equal", value, False) for value in values
    ]
    return _join(pc.or_kleene, tests, columns) if tests else pa.repeat(False, len(columns(name)))


def _date(value: _Value) -> datetime | None:
    if not (isinstance(value, str) and re.match(r"\d{4}-\d\d-\d\d", value)):
        return None
    try:
        date = datetime.fromisoformat(value)
    except ValueError:
        return None
    return date.astimezone(UTC).replace(tzinfo=None) if date.tzinfo else date


def _comparable(
    name: str, column: pa.Array, value: _Value, ordered: bool
) -> list[pa.Array | pa.Scalar]:
    """The column and the value, in one type."""
    first = column.drop_null()[0].as_py()
    date = _date(value)
    if date is not None:
        return [_as_dates(name, column), pa.scalar(date, DATE_TYPE)]
    if column.type == DATE_TYPE:
        raise _Mismatch(name, first, f"is a date, and {value!r} is not. Write one as '2024-01-31'.")
    if column.type == TEXT:
        if isinstance(value, bool):
            return [pc.utf8_lower(column), pa.scalar(str(value).lower(), TEXT)]
        if isinstance(value, str):
            return [column, pa.scalar(value, TEXT)]
        column = narrow_ids(column)  # ids are read as text
        if column.type == TEXT and isinstance(value, int) and not ordered:
            return [pc.replace_substring_regex(column, r"\.0+$", ""), pa.scalar(str(value), TEXT)]
        if column.type == TEXT:
            column = _as_numbers(name, column, value)
    elif isinstance(value, str):
        raise _Mismatch(name, first, f"is a number, and {value!r} is text. Remove its quotes.")
    if pa.types.is_floating(column.type):  # 0.1 in float32 is not 0.1 in float64
        known = pc.if_else(pc.is_nan(column), None, column)
        return [known, pa.scalar(float(value), column.type)]
    if isinstance(value, float):
        return [column.cast(pa.float64(), safe=False), pa.scalar(value)]
    return [column.cast(pa.int64()), pa.scalar(int(value))]


def _as_numbers(name: str, column: pa.Array, value: _Value) -> pa.Array:
    numeric = pc.match_substring_regex(column, r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$")
    others = column.filter(pc.invert(numeric))
    if len(others):
        problem = f"is no number, and `filter` compares it with {value!r}. Fix one of them."
        raise _Mismatch(name, others[0].as_py(), problem)
    return column.cast(pa.float64())


def _as_dates(name: str, column: pa.Array) -> pa.Array:
    if column.type == TEXT:
        dates, unclear = clear_dates(column)
        unclear = unclear.drop_null()
        if len(unclear):
            raise _Mismatch(name, unclear[0].as_py(), "is no clear date, and `filter` needs one.")
        return dates
    if column.type == DATE_TYPE:
        return column
    seconds = column.cast(pa.float64(), safe=False)
    low, high = pc.min_max(seconds).as_py().values()
    days_or_years = 0 < high < 1e6  # as seconds, the first days of 1970
    if high > LARGEST_SECONDS or days_or_years or (low > 1900_00_00 and high < 2100_00_00):
        problem = "does not look like seconds since 1970. In `filter`, compare it with a number."
        raise _Mismatch(name, pc.max(column).as_py(), problem)
    return pc.multiply(seconds, 1e6).cast(pa.int64(), safe=False).cast(DATE_TYPE)
