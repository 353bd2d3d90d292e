"""The columns of a request to a served model, in which each value has a type of its own.

A column whose values differ in type is an Arrow union, so that none is changed to suit another.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.formats.columns import TEXT, as_lists, is_list, leaf_type, map_values

#: From here on, a float64 may be a rounded integer.
_INEXACT = 2**53


def text_of(value: Any) -> str:
    """The same for 1, 1.0, `True` and "1"."""
    if isinstance(value, bool) or (isinstance(value, float) and _is_exact_integer(value)):
        return str(int(value))
    return str(value)


def _is_exact_integer(value: float) -> bool:
    return value.is_integer() and abs(value) < _INEXACT


def as_texts(values: pa.Array) -> pa.Array:
    """Each value's `text_of`."""
    if values.type == TEXT:
        return values
    return pa.array([None if cell is None else text_of(cell) for cell in values.to_pylist()], TEXT)


def by_type(column: pa.Array, function: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """`function` on the values of each type. Its results must have one type, or be lists of it."""
    if not pa.types.is_union(column.type):
        return function(column)
    results = [function(member) for member in _members(column)]
    if any(is_list(result.type) for result in results):
        results = list(map(as_lists, results))
    return _in_order(results, column.type_codes.to_numpy())


def by_part(
    column: pa.Array, parts: np.ndarray, function: Callable[[pa.Array], pa.Array]
) -> pa.Array:
    """`function` on each group of values that have the same number in `parts`."""
    if not len(column):
        return function(column)
    results = [function(column.filter(parts == part)) for part in np.unique(parts)]
    return _in_order(results, parts)


def _members(union: pa.Array) -> list[pa.Array]:
    return [union.field(number) for number in range(union.type.num_fields)]


def _in_order(results: Sequence[pa.Array], parts: np.ndarray) -> pa.Array:
    return pa.concat_arrays(results).take(np.argsort(np.argsort(parts, kind="stable")))


def as_one_type(column: pa.Array) -> pa.Array:
    """A union as numbers if that changes none of its values, and otherwise as text."""
    if not pa.types.is_union(column.type):
        return column
    members = _members(column)
    leaves = [leaf_type(member.type) for member in members]
    if all(kind in (pa.null(), pa.bool_(), pa.int64(), pa.float64()) for kind in leaves):
        widest = pa.float64() if pa.float64() in leaves else pa.int64()
        try:
            return by_type(column, lambda member: map_values(member, lambda v: v.cast(widest)))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            pass  # an integer that a float would round, or lists of lists
    return by_type(column, lambda member: map_values(member, as_texts))
