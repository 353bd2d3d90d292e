"""Requests to a served model: rows of values, or files by their paths or their bytes.

Each value has a type of its own. A column whose values differ in type is an Arrow union, so that
none is changed to suit another.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.io import roots, storage
from raydata.core.io.inputs import before_wildcards
from raydata.formats.columns import TEXT, array_of, as_lists, is_list, leaf_type, map_values
from raydata.tasks.base import Column

PATH = "path"
FILE = "file"
PATH_OR_FILE = [Column(PATH, pa.string()), Column(FILE, pa.binary())]

#: Gives a model's predictions for a path, or for rows.
Predict = Callable[[str | pa.Table], pa.Table]

_UNTYPED = b"untyped"
#: From here on, a float64 may be a rounded integer.
_INEXACT = 2**53


def text_of(value: object) -> str:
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


def map_each_type(column: pa.Array, function: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """The same, and where a type is of lists, `function` gets the values within them."""
    return by_type(column, lambda member: map_values(member, function))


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
    if all(leaf in (pa.null(), pa.bool_(), pa.int64(), pa.float64()) for leaf in leaves):
        widest = pa.float64() if pa.float64() in leaves else pa.int64()
        try:
            return map_each_type(column, lambda values: values.cast(widest))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            pass  # an integer that a float would round, or lists of lists
    return map_each_type(column, as_texts)


def mark_untyped(table: pa.Table, names: Collection[str]) -> pa.Table:
    """These columns are text only because their file has no types."""
    fields = [
        field.with_metadata({_UNTYPED: b""}) if field.name in names else field
        for field in table.schema
    ]
    return pa.table(table.columns, schema=pa.schema(fields))


def is_untyped(column: pa.Field) -> bool:
    return _UNTYPED in (column.metadata or {})


def chosen_column(rows: pa.Table, for_bytes: str) -> str:
    """Whichever of `path` and `for_bytes` the request has."""
    names = [name for name in (PATH, for_bytes) if name in rows.column_names]
    if len(names) != 1 or rows[names[0]].null_count:
        raise InputError(f"Give each row a `path`, or else each row a `{for_bytes}`: its bytes.")
    return names[0]


def allowed_paths(rows: pa.Table) -> list[str]:
    """As absolute URIs. They are checked here too, for a kind that opens files by itself."""
    paths = array_of(rows, PATH)
    if paths.type not in (TEXT, pa.string()):
        raise InputError("A `path` of the request is no text. Fix it.")
    uris = list(map(storage.absolute, paths.to_pylist()))
    for uri in uris:
        roots.require(uri)
        if storage.is_local(uri) and not storage.stat(uri):
            roots.require_links_inside(before_wildcards(uri), recursive=True)
    return uris


def save_file(content: bytes, folder: str) -> str:
    path = storage.join(folder, FILE)
    storage.write_bytes(path, content)
    return path


def answer_for_files(
    rows: pa.Table, predict: Predict, save: Callable[[bytes, str], str]
) -> pa.Table:
    """`save` puts a file's bytes into a folder, and returns the path to predict for."""
    if chosen_column(rows, FILE) == PATH:
        answers = list(map(predict, allowed_paths(rows)))
    else:
        answers = []
        for content in rows[FILE].to_pylist():
            with roots.scratch_folder() as folder:
                answers.append(predict(save(content, folder)))
    return pa.concat_tables(answers, promote_options="permissive")
