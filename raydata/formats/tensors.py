"""Columns whose cells are arrays: Arrow's and Ray's tensor types, and nested lists of numbers."""

import contextlib
import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import offsets_of
from raydata.core.errors import InputError

_RAY_FIXED_SHAPE = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_VARIABLE_SHAPE = ("ray.data.arrow_variable_shaped_tensor", "arrow.variable_shape_tensor")
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def is_tensor_type(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.FixedShapeTensorType)


def _levels(kind: pa.DataType) -> list[pa.DataType]:
    """The types of lists from the outermost on, and then that of their values."""
    return [kind, *_levels(kind.value_type)] if isinstance(kind, _LISTS) else [kind]


def _holds_numbers(kind: pa.DataType) -> bool:
    return any(
        is_a(kind) for is_a in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    )


def is_array_type(kind: pa.DataType) -> bool:
    """Whether cells would lose their shape or their type as one list of ordinary numbers."""
    *lists, values = _levels(kind)
    is_special = len(lists) > 1 or (bool(lists) and values == pa.float16())
    return is_tensor_type(kind) or (is_special and _holds_numbers(values))


def is_list_of_floats(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS) and pa.types.is_floating(kind.value_type)


def kept_arrays(column: pa.Array, field: pa.Field) -> pa.Array | None:
    """A column of arrays with their own type of values, or None for any other column.

    If its type fixes the shape, it becomes a `fixed_shape_tensor`, and otherwise large lists.
    """
    kind = column.type
    if is_tensor_type(kind):
        return _in_row_major_order(column, field.name)
    name, parameters = _extension_of(field)
    storage = column.storage if isinstance(kind, pa.BaseExtensionType) else column
    if name in _VARIABLE_SHAPE:
        return _nested(storage)
    if name in _RAY_FIXED_SHAPE:
        with contextlib.suppress(ValueError, TypeError):  # some releases of Ray pickled the shape
            return _with_shape(storage, [int(side) for side in json.loads(parameters)])
    if not is_array_type(storage.type):
        return None
    *lists, values = _levels(storage.type)
    if all(map(pa.types.is_fixed_size_list, lists)):
        return _with_shape(storage, [level.list_size for level in lists])
    for _ in lists:
        values = pa.large_list(values)
    return storage.cast(values)


def _extension_of(field: pa.Field) -> tuple[str, bytes]:
    """A type that nothing has registered is only named in its field's metadata."""
    if isinstance(field.type, pa.ExtensionType):
        return field.type.extension_name, field.type.__arrow_ext_serialize__()
    if isinstance(field.type, pa.BaseExtensionType):
        return field.type.extension_name, b""
    metadata = field.metadata or {}
    name = metadata.get(b"ARROW:extension:name", b"").decode(errors="replace")
    return name, metadata.get(b"ARROW:extension:metadata", b"")


def _leaves(column: pa.Array) -> pa.Array:
    return _leaves(column.flatten()) if isinstance(column.type, _LISTS) else column


def with_nulls(present: pa.Array, column: pa.Array) -> pa.Array:
    """`present` has a value for each row of `column` that is not null."""
    if not column.null_count:
        return present
    is_valid = column.is_valid().to_numpy(zero_copy_only=False)
    return present.take(pa.array(np.cumsum(is_valid) - 1, mask=~is_valid))


def _with_shape(lists: pa.Array, shape: list[int]) -> pa.Array | None:
    values = _leaves(lists)
    size = math.prod(shape)
    fits = size > 0 and len(values) == size * (len(lists) - lists.null_count)
    if not (fits and shape and _holds_numbers(values.type)):
        return None
    storage = with_nulls(pa.FixedSizeListArray.from_arrays(values, size), lists)
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(values.type, shape), storage)


def _in_row_major_order(tensors: pa.Array, name: str) -> pa.Array:
    permutation = tensors.type.permutation
    if not permutation:
        return tensors
    if list(np.argsort(permutation)) != list(permutation):
        raise InputError(
            f"The tensors of {name!r} have the permutation {permutation}, which PyArrow writes in "
            "one direction and reads in the other. Write them from `np.ascontiguousarray(array)`."
        )
    stored = _as_numpy(tensors.storage.flatten()).reshape(-1, *tensors.type.shape)
    logical = stored.transpose(0, *(axis + 1 for axis in permutation))
    return with_nulls(as_tensors(logical), tensors)


def _nested(structs: pa.Array) -> pa.Array:
    """Tensors that each state their own shape, as lists of lists."""
    present = structs.drop_null()
    lists = pc.struct_field(present, "data").flatten()
    sides = pc.struct_field(present, "shape").flatten().to_numpy()
    shapes = sides.reshape(len(present), -1) if len(present) else np.zeros((0, 1), np.int64)
    for axis in reversed(range(shapes.shape[1])):
        lengths = shapes[:, axis].repeat(shapes[:, :axis].prod(axis=1))
        lists = pa.LargeListArray.from_arrays(offsets_of(lengths), lists)
    return with_nulls(lists, structs)


def _as_numpy(values: pa.Array) -> np.ndarray:
    return np.asarray(values.to_numpy(zero_copy_only=False))


def as_tensors(array: np.ndarray) -> pa.Array:
    """An array `[rows, ...]` as a column."""
    values = pa.array(np.ascontiguousarray(array).reshape(-1))
    storage = pa.FixedSizeListArray.from_arrays(values, math.prod(array.shape[1:]))
    kind = pa.fixed_shape_tensor(values.type, array.shape[1:])
    return pa.ExtensionArray.from_storage(kind, storage)


def stacked(column: pa.Array) -> np.ndarray | None:
    """The cells that are not null as one array `[rows, ...]`, or None if their shapes differ."""
    rows = len(column) - column.null_count
    if is_tensor_type(column.type):
        return _as_numpy(column.storage.flatten()).reshape(rows, *column.type.shape)
    shape = [rows]
    column = column.drop_null()
    while isinstance(column.type, _LISTS):
        lengths = pc.unique(pc.list_value_length(column))
        if len(lengths) > 1 or lengths.null_count:
            return None
        shape.append(lengths[0].as_py() if len(lengths) else 0)
        column = column.flatten()
    return _as_numpy(column).reshape(shape)


def arrays_in(column: pa.Array) -> list[np.ndarray | None]:
    """Each row's array, or None for a null.

    Raises:
        ValueError: The lists within one cell differ in length.
    """
    is_valid = column.is_valid().to_numpy(zero_copy_only=False).tolist()
    together = stacked(column)
    if together is not None:
        arrays = iter(together)
        return [next(arrays) if valid else None for valid in is_valid]
    cells: list[np.ndarray | None] = []
    for row, valid in enumerate(is_valid):
        cell = stacked(column.slice(row, 1))
        if cell is None:
            raise ValueError(f"the lists in row {row + 1:,} differ in length")
        cells.append(cell[0] if valid else None)
    return cells
