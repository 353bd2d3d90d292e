"""The ids of users and items: stored, looked up in users' arrays, and shifted."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.formats.columns import (
    TEXT,
    array_of,
    has_long_ids,
    ids_as_text,
    map_values,
    narrow_ids,
)

INTEGER_ID = "__id__"
TEXT_ID = "__text_id__"


def store_ids(ids: pa.Array, from_text: bool) -> dict[str, pa.Array]:
    """Ids as two columns, of which one is used, so that chunks never disagree on a type."""
    ids = narrow_ids(ids) if from_text else ids
    return {TEXT_ID if ids.type == TEXT else INTEGER_ID: ids}


def stored_ids(table: pa.Table) -> pa.Array:
    """Integers if every id in the store is one, and else text."""
    if TEXT_ID not in table.column_names:
        return array_of(table, INTEGER_ID)
    if INTEGER_ID not in table.column_names:
        return array_of(table, TEXT_ID)
    return pc.coalesce(array_of(table, TEXT_ID), array_of(table, INTEGER_ID).cast(TEXT))


def places_in(values: pa.Array, known: pa.Array) -> pa.Array:
    """The place of each value among ids that are text, or a null. 7 is "7", and not "007"."""
    if values.type == pa.int64() and not has_long_ids(values):
        if (numbers := narrow_ids(known)).type == TEXT:
            plain = pc.match_substring_regex(known, r"^(0|-?[1-9]\d{0,17})$")
            numbers = pc.if_else(plain, known, None).cast(pa.int64())
        return pc.index_in(values, numbers, skip_nulls=True)
    return pc.index_in(ids_as_text(values), known, skip_nulls=True)


def look_up(column: pa.Array, array: np.ndarray, name: str, option: str, where: str) -> np.ndarray:
    """The rows of `array` for a field's ids."""
    ids = narrow_ids(column)
    if pa.types.is_null(ids.type) and not len(ids):
        ids = ids.cast(pa.int64())
    if ids.type != pa.int64() or ids.null_count:
        raise InputError(f"{where}: `{option}` needs integer ids in {name!r}, with none missing.")
    numbers = ids.to_numpy()
    if (outside := (numbers < 0) | (numbers >= len(array))).any():
        raise InputError(
            f"{where}: {name!r} has the id {numbers[outside][0]}, and `{option}` covers 0 to "
            f"{len(array) - 1}. Extend the map, and check which of its axes holds the items."
        )
    return np.asarray(array[numbers])


def shifted(column: pa.Array, by: int, name: str, where: str) -> pa.Array:
    def shift(values: pa.Array) -> pa.Array:
        if values.type not in (pa.int64(), pa.null()):
            raise InputError(
                f"{where}: {name!r} holds no ids. Remove it from `num_placeholder_tokens_map`."
            )
        return pc.add_checked(values.cast(pa.int64()), by)

    return map_values(column, shift) if by else column
