"""Users' ids as numbers from zero. Ids are integers if all of them are, and otherwise text."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.sorting import distinct
from raydata.formats.columns import TEXT, ids_as_text, narrow_ids
from raydata.records.value_checks import fold_values

_INTEGER = r"-?(0|[1-9]\d*)"
#: As pandas, R and `numpy.savetxt` write whole numbers: 2.0, 1e+05 and 2.000000000000000000e+00.
_WHOLE_NUMBER = rf"^{_INTEGER}(\.0+|(\.\d+)?[eE]\+\d+)?$"


def as_ids(values: pa.Array | np.ndarray) -> pa.Array:
    """int64 where that loses nothing, and text otherwise."""
    values = pa.array(values) if isinstance(values, np.ndarray) else values
    if pa.types.is_integer(values.type) and values.type != pa.uint64():
        return values.cast(pa.int64())
    return narrow_ids(ids_as_text(values))


def ids_from(values: Any) -> pa.Array:
    """From one id, or any collection of them."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    elif isinstance(values, str) or not isinstance(values, Iterable):
        values = pa.array([str(values)], TEXT)
    elif hasattr(values, "shape"):
        values = np.asarray(values).reshape(-1)
    elif not isinstance(values, pa.Array):
        values = pa.array(map(str, values), TEXT)
    return as_ids(values)


def fold_ids(values: pa.Array) -> pa.Array:
    """Text ids in lower case and without padding."""
    return fold_values(values) if values.type == TEXT else values


def whole_numbers(ids: pa.Array) -> pa.Array | None:
    """The ids as int64, if each is a whole number, however it is written."""
    if ids.type != TEXT:
        return ids
    for some in (ids[:16], ids):  # most text shows at once that it is no number
        if pc.match_substring_regex(some, _WHOLE_NUMBER).false_count:
            return None
    plain = pc.replace_substring_regex(ids, r"\.0+$", "")
    has_exponent = pc.match_substring(plain, "+")
    floats = plain.filter(has_exponent).cast(pa.float64()).to_numpy()
    if inexact_id(floats) is not None or (floats % 1).any():
        return None
    written_out = pa.array(floats.astype(np.int64)).cast(TEXT)
    numbers = narrow_ids(pc.replace_with_mask(plain, has_exponent, written_out))
    return None if numbers.type == TEXT else numbers


def stray_id(ids: pa.Array) -> str | None:
    """Of distinct ids, one that is no whole number although three quarters of them are."""
    if ids.type != TEXT:
        return None
    strays = ids.filter(pc.invert(pc.match_substring_regex(ids, _WHOLE_NUMBER)))
    # Codes of a fixed width, such as 007 beside 120, are no mistake.
    strays = strays.filter(pc.invert(pc.ascii_is_decimal(strays)))
    return str(strays[0]) if 0 < 4 * len(strays) <= len(ids) else None


def shortened_id(ids: pa.Array) -> str | None:
    """An id that Excel has saved as it shows a long number, which loses its last digits."""
    if ids.type != TEXT:
        return None
    shortened = ids.filter(pc.match_substring_regex(ids, r"^\d[.,]\d{1,5}E\+\d\d$"))
    return str(shortened[0]) if len(shortened) else None


def merge_spellings(ids: pa.Array) -> pa.Array:
    """Distinct ids as integers, if all are whole numbers and one is there both as 2 and as 2.0."""
    if ids.type != TEXT or (numbers := whole_numbers(ids)) is None:
        return ids
    merged = distinct_ids([numbers])
    return merged if len(merged) < len(ids) else ids


def inexact_id(values: np.ndarray) -> float | None:
    """A float so large that neighbouring integers round to it, if there is one."""
    if values.dtype.kind != "f":
        return None
    large = values[np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)]
    return float(large[0]) if len(large) else None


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
        if (whole := whole_numbers(values)) is not None and whole.type == pa.int64():
            numbers = whole.to_numpy()
            if not len(numbers) or (numbers.min() >= 0 and numbers.max() < known):
                return np.asarray(numbers)
            return np.where((numbers >= 0) & (numbers < known), numbers, -1)
        known = pa.array(np.arange(known))
    if {values.type, known.type} == {TEXT, pa.int64()} and not values.null_count:
        whole_values = whole_numbers(values)
        whole_known = whole_numbers(known)
        if whole_values is not None and whole_known is not None:
            values = whole_values
            known = whole_known
    places = pc.index_in(*_alike([values, known]))
    if values.type == TEXT and places.null_count > values.null_count:
        unknown = pc.if_else(places.is_null(), values, None)
        places = pc.coalesce(places, _places_by_value(unknown, known))
    return np.asarray(places.fill_null(-1).to_numpy())


def _places_by_value(texts: pa.Array, known: pa.Array) -> pa.Array:
    """So that 7.0 finds 7 whether or not the ids beside it are numbers."""
    numbers = whole_numbers(known)
    if numbers is None or numbers.type != pa.int64():
        return pa.nulls(len(texts), pa.int32())
    spellings = pc.unique(texts.filter(pc.match_substring_regex(texts, _WHOLE_NUMBER)))
    values = pa.array(map(_whole_number, spellings.to_pylist()), pa.int64())
    places = pc.index_in(values, numbers, skip_nulls=True)
    return places.take(pc.index_in(texts, spellings))


def _whole_number(text: str) -> int | None:
    """What `whole_numbers` makes of one text that matches its pattern."""
    if "+" not in text:
        number = text.partition(".")[0]
        fits = len(number) <= 20 and -(2**63) <= int(number) < 2**63
        return int(number) if fits else None
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else None


def first_repeat(ids: pa.Array) -> object:
    """An id that occurs more than once, or None."""
    numbers = whole_numbers(ids)
    counted = pc.value_counts(ids if numbers is None else numbers)
    repeated = counted.field("values").filter(pc.greater(counted.field("counts"), 1))
    return repeated[0].as_py() if len(repeated) else None
