"""The arrays in a table that is joined: which columns hold them, and how they become cells."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.loader.tensors import is_tensor
from raydata.core.store.array_columns import ArrayWriter, TypedArray, in_one_piece, is_cells
from raydata.core.store.folder import as_table
from raydata.core.store.shards import Shards
from raydata.formats import tensors


def table_with_arrays(shards: Shards, frame: Any) -> pa.Table:
    """A table, data frame or dict as a table. Its arrays are stored, and cells take their place."""
    stored = {}
    if isinstance(frame, Mapping) or hasattr(frame, "assign"):
        stand_ins: dict[str, Any] = {}
        for name in frame:
            arrays = _arrays_in_memory(frame[name])
            if arrays is not None:
                stored[name] = _put(shards, name, arrays)
                stand_ins[name] = np.zeros(len(arrays), bool)
            elif _holds_paths(frame[name]):
                stand_ins[name] = list(map(_path_as_text, frame[name]))
        frame = {**frame, **stand_ins} if isinstance(frame, Mapping) else frame.assign(**stand_ins)
    table = as_table(frame)
    for position, field in enumerate(table.schema):
        cells = stored.get(field.name)
        if cells is None:
            cells = put_if_arrays(shards, table.column(position), field)
        if is_cells(cells.type):
            table = table.set_column(position, field.name, cells)
    return table


def put_if_arrays(
    shards: Shards, column: pa.Array | pa.ChunkedArray, field: pa.Field | None = None
) -> pa.Array | pa.ChunkedArray:
    """Cells for tensors, nested lists of numbers and lists of floats. Any other column stays."""
    field = field or pa.field("A column", column.type)
    if not (pa.types.is_nested(field.type) or isinstance(field.type, pa.BaseExtensionType)):
        return column
    whole = in_one_piece(column)
    kept = tensors.kept_arrays(whole, field)
    if kept is None and not tensors.is_list_of_floats(field.type):
        return column
    try:
        arrays = tensors.arrays_in(whole if kept is None else kept)
    except ValueError as error:
        raise InputError(f"{field.name!r} holds no arrays: {error}. Pad them.") from error
    return _put(shards, field.name, arrays)


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind not in "OUS"
    return is_tensor(value) and value.ndim > 0


def _holds_objects(column: Any) -> bool:
    dtype = str(getattr(column, "dtype", ""))
    return isinstance(column, list | tuple) or dtype.startswith(("object", "TensorDtype"))


def _holds_paths(column: Any) -> bool:
    kinds = set(map(type, column)) if _holds_objects(column) else ()
    return any(issubclass(kind, os.PathLike) for kind in kinds)


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _arrays_in_memory(column: Any) -> Sequence[Any] | None:
    """Of NumPy arrays and tensors, from which Arrow would take the shape or the type."""
    if _is_array(column):
        return list(column) if column.ndim > 1 else None
    if not _holds_objects(column):
        return None
    values = [None if isinstance(value, float) and math.isnan(value) else value for value in column]
    first = next((value for value in values if value is not None), None)
    if not _is_array(first):
        return None
    # pandas gives lists of classes as arrays too.
    is_plain_list = isinstance(first, np.ndarray) and first.ndim == 1 and first.dtype == np.int64
    return None if is_plain_list else values


def _put(shards: Shards, name: str, arrays: Sequence[Any]) -> pa.Array:
    writer = ArrayWriter(shards)
    dtype = None
    for row, value in enumerate(arrays, 1):
        if value is None:
            writer.add(None)
            continue
        try:
            array = TypedArray.of(value)
        except TypeError as error:
            raise InputError(f"{name!r}, row {row:,}, is no array: {error}. Fix it.") from error
        if dtype not in (None, array.dtype):
            raise InputError(
                f"{name!r} has arrays of {dtype}, and in row {row:,} one of {array.dtype}. Give "
                "them one type."
            )
        dtype = array.dtype
        writer.add(TypedArray(array.values[None], dtype))
    return writer.finish()
