"""Users' ids as numbers from zero. Ids are integers if all of them are, and otherwise text."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.sorting import distinct
from raydata.formats.columns import ids_as_text, narrow_ids


def as_ids(values: pa.Array | np.ndarray) -> pa.Array:
    """int64 where that loses nothing, and text otherwise."""
    values = pa.array(values) if isinstance(values, np.ndarray) else values
    if pa.types.is_integer(values.type) and values.type != pa.uint64():
        return values.cast(pa.int64())
    return narrow_ids(ids_as_text(values))


def _alike(arrays: Iterable[pa.Array]) -> list[pa.Array]:
    arrays = list(arrays)
    same = all(array.type == arrays[0].type for array in arrays)
    return arrays if same else [ids_as_text(array) for array in arrays]


def join_ids(arrays: Iterable[pa.Array]) -> pa.Array:
    return pa.concat_arrays(_alike(arrays) or [pa.array([], pa.int64())])


def distinct_ids(arrays: Iterable[pa.Array]) -> pa.Array:
    """Each id once, in sorted order."""
    joined = join_ids(arrays)
    if joined.type == pa.int64():
        return pa.array(distinct(joined.to_numpy().copy()))
    return pc.unique(joined).sort()


def number_ids(values: pa.Array, known: pa.Array | int) -> np.ndarray:
    """The place of each id among `known`, or -1. A number stands for the ids from 0 up to it."""
    if isinstance(known, int):
        if values.type == pa.int64():
            numbers = values.to_numpy()
            inside = not len(numbers) or (numbers.min() >= 0 and numbers.max() < known)
            return np.asarray(
                numbers if inside else np.where(numbers < known, numbers, -1).clip(-1)
            )
        known = pa.array(np.arange(known))
    values, known = _alike([values, known])
    return np.asarray(pc.index_in(values, known).fill_null(-1).to_numpy())


def first_repeat(ids: pa.Array) -> object:
    """An id that occurs more than once, or None."""
    counted = pc.value_counts(ids)
    repeated = counted.field("values").filter(pc.greater(counted.field("counts"), 1))
    return repeated[0].as_py() if len(repeated) else None
