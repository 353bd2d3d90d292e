"""Fields of items that hold arrays. They are stored as flat lists, and shaped in a batch."""

import math
from typing import Any, NotRequired, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.errors import InputError
from raydata.formats import tensors
from raydata.formats.columns import array_of, is_list, lengths_of, map_values, standardise
from raydata.kinds.sequences.content import FieldStats


class TensorForm(TypedDict):
    dtype: str
    #: Lists of float16 have none, and may differ in length.
    shape: NotRequired[list[int]]


def with_tensors(table: pa.Table, where: str) -> pa.Table:
    """Nested lists of numbers become tensors. Lists of single values stay, as in TFRecord."""
    for position, field in enumerate(table.schema):
        kind = field.type
        if not (is_list(kind) and is_list(kind.value_type) and tensors.is_array_type(kind)):
            continue
        column = array_of(table, field.name)
        inner = column.flatten()
        if not is_list(inner.type.value_type) and len(inner.flatten()) <= len(inner):
            plain = standardise(table.select([position]), where).column(0)
            table = table.set_column(position, field.name, plain)
            continue
        arrays = tensors.stacked(column)
        if arrays is None or not arrays.size:
            raise InputError(
                f"{where}: the nested lists of {field.name!r} differ in shape. Pad them to one."
            )
        shaped = tensors.with_nulls(tensors.as_tensors(arrays), column)
        table = table.set_column(position, field.name, shaped)
    return table


def tensor_forms(table: pa.Table) -> dict[str, TensorForm]:
    forms = {}
    for field in table.schema:
        if tensors.is_array_type(field.type):
            form = TensorForm(dtype=np.dtype(field.type.value_type.to_pandas_dtype()).name)
            if tensors.is_tensor_type(field.type):
                form["shape"] = list(field.type.shape)
            forms[field.name] = form
    return forms


def in_own_type(lists: pa.Array, form: TensorForm) -> pa.Array:
    """Values that `standardise` has widened, as they were."""
    kind = pa.from_numpy_dtype(np.dtype(form["dtype"]))
    return map_values(lists, lambda values: values.cast(kind, safe=False))


def add_form(forms: dict[str, TensorForm], name: str, form: TensorForm) -> None:
    if forms.setdefault(name, form) != form:
        first, other = (
            f"{each['dtype']} {each.get('shape', 'lists')}" for each in (forms[name], form)
        )
        raise InputError(
            f"{name!r} is {first} in some rows and {other} in others. Write it in one way."
        )


def note_forms(fields: dict[str, FieldStats], of_tasks: list[dict[str, TensorForm]]) -> None:
    """Add each field's form to its stats, which cover its rows in all files."""
    forms: dict[str, TensorForm] = {}
    for of_task in of_tasks:
        for name, form in of_task.items():
            add_form(forms, name, form)
    for name, form in forms.items():
        _note_form(fields[name], name, form)


def _note_form(stats: FieldStats, name: str, form: TensorForm) -> None:
    if "shape" in form:
        size = math.prod(form["shape"])
        if stats["max_length"] != size or stats["min_length"] not in (0, size):
            raise InputError(
                f"{name!r} has the shape {form['shape']} in some files, and is a plain list of "
                "another length in others. Write it in one way."
            )
        stats["shape"] = form["shape"]
    stats["dtype"] = form["dtype"]
    stats["float"] = np.dtype(form["dtype"]).kind == "f"
    stats.pop("wide", None)


def as_shaped(lists: pa.Array, shape: list[int]) -> pa.Array:
    """A stored field as a column of tensors. An empty list is a null."""
    arrays = lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, *shape)
    presence = pa.array(np.ones(len(lists), bool), mask=lengths_of(lists) == 0)
    return tensors.with_nulls(tensors.as_tensors(arrays), presence)


def for_function(column: pa.Array) -> np.ndarray:
    """A column of tensors as one writable array, or as an array of arrays if it has nulls."""
    if not column.null_count:
        return np.array(tensors.stacked(column))
    rows = np.empty(len(column), object)
    for row, array in enumerate(tensors.arrays_in(column)):
        rows[row] = None if array is None else array.copy()
    return rows


def from_function(column: Any, was_tensor: bool) -> pa.Array | None:
    """What a function returned as tensors, if plain lists would lose its shape or its type."""
    if not isinstance(column, list | np.ndarray) and not hasattr(column, "detach"):
        return None
    if getattr(column, "ndim", 0) == 1 and str(column.dtype) != "object":
        return None
    rows = [row.numpy(force=True) if hasattr(row, "detach") else row for row in column]
    arrays = [row for row in rows if row is not None]
    if not arrays or not all(isinstance(row, np.ndarray) and row.size for row in arrays):
        return None
    first = arrays[0]
    is_special = first.ndim > 1 or (first.ndim == 1 and (was_tensor or first.dtype == np.float16))
    if not is_special or first.dtype.kind not in "biuf" or len({row.shape for row in arrays}) > 1:
        return None
    presence = pa.array([None if row is None else True for row in rows])
    return tensors.with_nulls(tensors.as_tensors(np.stack(arrays)), presence)
