"""Users' ids, categories and classes as numbers from zero.

Ids are integers if all of them are, and otherwise text.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import distinct
from raydata.formats.columns import TEXT, has_long_ids, ids_as_text, narrow_ids
from raydata.formats.options import fold
from raydata.records.value_checks import fold_values, fold_words

#: How text spells the flags 0 and 1, in any case.
FLAGS = ("false", "true")

_INTEGER = r"-?(0|[1-9]\d*)"
#: As pandas, R and `numpy.savetxt` write whole numbers: 2.0, 1e+05 and 2.000000000000000000e+00.
_WHOLE_NUMBER = rf"^{_INTEGER}(\.0+|(\.\d+)?[eE]\+\d+)?$"

Match = Literal["id", "category", "word", "label", "exact"]


class Vocabulary:
    """Distinct values, each of which has its place as its number.

    A value always finds the entry that is spelled as it is, so two entries never merge. The
    integer 7 is spelled "7", and not "007".

    Args:
        entries: the value at each number, or a null where the number is reserved. A count stands
            for the ids from 0 up to it, which need no lookup.
        match: what a value finds if no entry is spelled as it is.
            `id`: the same whole number, if all entries are whole numbers. 2 finds "2.0".
            `category`: for a number or a flag, the only entry of the same value. A data frame has
            7, 1.5 and True where a text file had `007`, `1.50` and `TRUE`.
            `word`: the same, and for text the only entry with the same `fold_words`.
            `label`: the only entry that differs from it just in case or padding.
            `exact`: nothing.
        folded: the entries are in lower case and without padding, so text is looked up that way.
    """

    def __init__(
        self, entries: pa.Array | Sequence[str] | int, *, match: Match = "id", folded: bool = False
    ) -> None:
        self._entries = pa.array(entries, TEXT) if isinstance(entries, Sequence) else entries
        self._match = match
        self._folded = folded

    @classmethod
    def fit(cls, parts: Iterable[pa.Array]) -> "Vocabulary":
        """The ids that occur in `parts`, in sorted order.

        They become integers if all are whole numbers and one is there both as 2 and as 2.0.
        """
        ids = distinct_ids(parts)
        numbers = whole_numbers(ids) if ids.type == TEXT else None
        if numbers is None:
            return cls(ids)
        merged = distinct_ids([numbers])
        return cls(merged if len(merged) < len(ids) else ids)

    def __len__(self) -> int:
        return self._entries if isinstance(self._entries, int) else len(self._entries)

    @property
    def is_range(self) -> bool:
        """Whether it was given as a count, so that each id is its own number."""
        return isinstance(self._entries, int)

    @cached_property
    def entries(self) -> pa.Array:
        """The value at each number, in the type that it was given in."""
        return pa.array(np.arange(len(self))) if self.is_range else self._entries

    def numbers(self, values: pa.Array) -> np.ndarray:
        """The number of each value, or -1 for one that is unknown or missing."""
        is_text = values.type == TEXT
        if not is_text and values.type != pa.int64():
            values = as_ids(values)
        if self._folded:
            values = fold_ids(values)
        if self._match == "id" and (self.is_range or self._ids.type == pa.int64()):
            integers = whole_numbers(values)
            values = values if integers is None else integers
        if self.is_range and values.type == pa.int64():
            return _within(values, len(self))
        numbers = self._by_spelling(values)
        if numbers.null_count > values.null_count and self._may_match(values.type, is_text):
            unknown = pc.unique(values.filter(numbers.is_null()).drop_null())
            others = self._by_match(unknown, is_text)
            numbers = pc.coalesce(numbers, others.take(pc.index_in(values, unknown)))
        return np.asarray(numbers.fill_null(-1).to_numpy())

    def values(self, numbers: np.ndarray) -> pa.Array:
        """The value of each number, or a null for a number that stands for none."""
        return self.entries.take(pa.array(numbers, mask=(numbers < 0) | (numbers >= len(self))))

    def extend(self, later: "Vocabulary") -> "Vocabulary":
        """These entries at their numbers, and then those of `later` that are new.

        That is `later` itself if it moves no number, so a range that grows stays a range.
        """
        extended = self
        # New text can end the matching of 2.0 with 2. A second round then adds 2.0 too.
        for _ in range(2):
            new = later.entries.filter(extended.numbers(later.entries) < 0).drop_null()
            if not len(new):
                break
            entries = join_ids([extended.entries, new])
            extended = Vocabulary(entries, match=self._match, folded=self._folded)
            if entries.type != TEXT:
                break
        return later if extended.entries.equals(later.entries) else extended

    def moved_since(self, before: "Vocabulary") -> int:
        """How many of the numbers of `before` no longer mean what they did."""
        numbers = np.flatnonzero(before.entries.is_valid().to_numpy(zero_copy_only=False))
        return int((self.numbers(before.entries.drop_null()) != numbers).sum())

    def warn_of_moves(self, before: "Vocabulary", what: str, warn: Callable[[str], None]) -> None:
        if moved := self.moved_since(before):
            warn(
                f"{moved:,} of the {len(before) - before.entries.null_count:,} numbers of {what} "
                "no longer mean what they did in this store, so earlier checkpoints misread them; "
                "set `keep_ids: true` to only add numbers from now on"
            )

    @cached_property
    def _ids(self) -> pa.Array:
        """The entries as int64 or as text."""
        entries = self.entries
        return entries if entries.type in (TEXT, pa.int64()) else as_ids(entries)

    @cached_property
    def _plain_integers(self) -> pa.Array:
        """The entries as int64, with a null for each that is not spelled as an integer is."""
        integers = narrow_ids(self._ids)
        if integers.type != TEXT:
            return integers
        is_plain = pc.match_substring_regex(self._ids, r"^(0|-?[1-9]\d{0,17})$")
        return pc.if_else(is_plain, self._ids, None).cast(pa.int64())

    @cached_property
    def _whole_numbers(self) -> pa.Array | None:
        return whole_numbers(self._ids)

    def _by_spelling(self, values: pa.Array) -> pa.Array:
        if values.type == self._ids.type:
            return pc.index_in(values, self._ids, skip_nulls=True)
        if values.type == pa.int64() and not has_long_ids(values):  # faster than making them text
            return pc.index_in(values, self._plain_integers, skip_nulls=True)
        return pc.index_in(values.cast(TEXT), self._ids.cast(TEXT), skip_nulls=True)

    def _may_match(self, id_type: pa.DataType, is_text: bool) -> bool:
        """Whether a value of this type can find an entry that is spelled otherwise."""
        if self._match == "id":
            return TEXT in (id_type, self._ids.type) and self._whole_numbers is not None
        return self._match in ("word", "label") or (self._match == "category" and not is_text)

    def _by_match(self, unknown: pa.Array, is_text: bool) -> pa.Array:
        """The number of each of these distinct values, which no entry spells, or a null."""
        if self._match == "label":
            return self._by_key(unknown, fold)
        if self._match == "word" and is_text:
            return self._by_word(unknown.cast(TEXT))
        if self._match in ("category", "word"):
            return self._by_key(unknown, _value_of)
        return pc.index_in(_each_whole_number(unknown), self._whole_numbers, skip_nulls=True)

    def _by_word(self, texts: pa.Array) -> pa.Array:
        words = fold_words(self._ids.cast(TEXT))
        counted = pc.value_counts(words)
        shared = counted.field("values").filter(pc.greater(counted.field("counts"), 1))
        words = pc.if_else(pc.is_in(words, shared), None, words)
        return pc.index_in(fold_words(texts), words, skip_nulls=True)

    def _by_key(self, values: pa.Array, key_of: Callable[[str], Hashable]) -> pa.Array:
        """For each value the only entry with the same key. The key None matches nothing."""
        numbers: dict[Hashable, int | None] = {None: None}
        for number, entry in enumerate(self._ids.cast(TEXT).to_pylist()):
            key = None if entry is None else key_of(entry)
            numbers[key] = None if key in numbers else number
        keys = map(key_of, values.cast(TEXT).to_pylist())
        return pa.array(map(numbers.get, keys), pa.int32())


def _within(ids: pa.Array, count: int) -> np.ndarray:
    """The ids, with -1 for each that is not from 0 up to `count`."""
    numbers = (ids.fill_null(-1) if ids.null_count else ids).to_numpy()
    if not len(numbers) or (numbers.min() >= 0 and numbers.max() < count):
        return np.asarray(numbers)
    return np.where((numbers >= 0) & (numbers < count), numbers, -1)


def _value_of(text: str) -> Decimal | None:
    if text.lower() in FLAGS:
        return Decimal(FLAGS.index(text.lower()))
    return Decimal(text) if re.fullmatch(r"[-+]?\d+(\.\d*)?", text) else None


def _each_whole_number(ids: pa.Array) -> pa.Array:
    """As int64, with a null for text, so that 7.0 finds 7 whatever the ids beside it are."""
    if (numbers := whole_numbers(ids)) is not None:
        return numbers
    is_whole = pc.match_substring_regex(ids, _WHOLE_NUMBER)
    numbers = pa.array(map(_whole_number, ids.filter(is_whole).to_pylist()), pa.int64())
    return pc.replace_with_mask(pa.nulls(len(ids), pa.int64()), is_whole, numbers)


def _whole_number(text: str) -> int | None:
    """What `whole_numbers` makes of one text that matches its pattern."""
    if "+" not in text:
        number = text.partition(".")[0]
        fits = len(number) <= 20 and -(2**63) <= int(number) < 2**63
        return int(number) if fits else None
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else None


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


def join_ids(parts: Iterable[pa.Array]) -> pa.Array:
    """One array, which is text if the parts differ in their types."""
    arrays = list(parts) or [pa.array([], pa.int64())]
    if any(array.type != arrays[0].type for array in arrays):
        arrays = [ids_as_text(array) for array in arrays]
    return pa.concat_arrays(arrays)


def distinct_ids(arrays: Iterable[pa.Array]) -> pa.Array:
    """Each id once, in sorted order."""
    joined = join_ids(arrays)
    if joined.type == pa.int64():
        return pa.array(distinct(joined.to_numpy().copy()))
    return pc.unique(joined).sort()


def first_repeat(ids: pa.Array) -> object:
    """An id that occurs more than once, or None."""
    numbers = whole_numbers(ids)
    counted = pc.value_counts(ids if numbers is None else numbers)
    repeated = counted.field("values").filter(pc.greater(counted.field("counts"), 1))
    return repeated[0].as_py() if len(repeated) else None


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


def inexact_id(values: np.ndarray) -> float | None:
    """A float so large that neighbouring integers round to it, if there is one."""
    if values.dtype.kind != "f":
        return None
    large = values[np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)]
    return float(large[0]) if len(large) else None
