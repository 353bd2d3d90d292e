"""Users' ids, categories and classes as numbers from zero.

Ids are integers if all of them are, and otherwise text, whose case counts. 2 and 2.0 are one id.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import IntegerIndex, arrow_view, distinct, numpy_view
from raydata.core.errors import InputError
from raydata.formats.columns import TEXT, has_long_ids, ids_as_text, narrow_ids
from raydata.formats.options import TextOptions, fold, match_column
from raydata.formats.values import MISSING
from raydata.records.value_checks import fold_values, fold_words

#: How text spells the flags 0 and 1, in any case.
FLAGS = ("false", "true")

_INTEGER = r"-?(0|[1-9]\d*)"
#: As pandas, R and `numpy.savetxt` write whole numbers: 2.0, 1e+05 and 2.000000000000000000e+00.
_WHOLE_NUMBER = rf"^{_INTEGER}(\.0+|(\.\d+)?[eE]\+\d+)?$"
#: Beside a code such as 250.1, the codes 250 and 250.0 need not be the same.
_DECIMAL_CODE = r"^\d+\.\d*[1-9]\d*$"
#: What a spreadsheet shows for a formula that failed, such as #REF! and #DIV/0!.
_FORMULA_ERROR = r"^#[A-Z/0]+[!?]$"
_SHORTENED = "|".join(
    (
        r"^\d([.,]\d{1,5})?E\+0?(1[1-9]|[2-9]\d)$",  # as Excel shows 12 digits or more
        r"^\d\.\d{5}e\+(0[6-9]|1\d)$",  # as awk and %g print 7 digits or more
        r"^\d[.,]\d+[eE]\+0?(1[6-9]|[2-9]\d)$|^\d{17,}\.0+$",  # a float beyond 2^53
    )
)
#: The digits of a number that a spreadsheet keeps.
SPREADSHEET_DIGITS = 15

Match = Literal["id", "category", "word", "label", "exact"]


class Vocabulary:
    """Distinct values, each of which has its place as its number.

    A value always finds the entry that is spelled as it is, so two entries never merge. The
    integer 7 is spelled "7", and not "007".

    Args:
        entries: the value at each number, or a null where the number is reserved. A count stands
            for the ids from 0 up to it, which need no lookup.
        match: what a value finds if no entry is spelled as it is.
            `id`: the same whole number, unless there are codes such as 250.1. 2 finds "2.0".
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
        """The ids that occur in `parts`, in sorted order, with whole numbers written plainly."""
        ids = distinct_ids(parts)
        if ids.type != TEXT or _has_decimal_codes(ids):
            return cls(ids)
        plain = narrow_ids(plain_ids(ids))
        return cls(ids if plain is ids else distinct_ids([plain]))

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
        # A decimal code can end the matching of 2.0 with 2. A second round then adds 2.0 too.
        for _ in range(2):
            new = later.entries.filter(extended.numbers(later.entries) < 0).drop_null()
            if not len(new):
                break
            entries = join_ids([extended.entries, new])
            extended = Vocabulary(entries, match=self._match, folded=self._folded)
            if entries.type != TEXT:
                break
        return later if extended.entries.equals(later.entries) else extended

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
    def _integer_index(self) -> IntegerIndex:
        integers = self._plain_integers
        places = np.flatnonzero(integers.is_valid().to_numpy(zero_copy_only=False))
        return IntegerIndex(integers.drop_null().to_numpy(), places)

    @cached_property
    def _whole_numbers(self) -> pa.Array | None:
        """The entries as int64, with a null for text. None if 2.0 is not to find 2."""
        return None if _has_decimal_codes(self._ids) else _each_whole_number(self._ids)

    def _by_spelling(self, values: pa.Array) -> pa.Array:
        # Integers are far faster to find than their text.
        if values.type == pa.int64() and (self._ids.type != TEXT or not has_long_ids(values)):
            numbers = self._integer_index.find(values.fill_null(0).to_numpy())
            is_unknown = numbers < 0
            if values.null_count:
                is_unknown |= values.is_null().to_numpy(zero_copy_only=False)
            return pa.array(numbers, mask=is_unknown if is_unknown.any() else None)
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
        if self._match == "word":
            by_word = self._by_word(unknown.cast(TEXT))
            return pc.coalesce(by_word, self._by_key(unknown, _value_of))
        if self._match == "category":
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
    numbers = numpy_view(ids.fill_null(-1) if ids.null_count else ids)
    if not len(numbers) or (numbers.min() >= 0 and numbers.max() < count):
        return np.asarray(numbers)
    return np.where((numbers >= 0) & (numbers < count), numbers, -1)


def _value_of(text: str) -> Decimal | None:
    if text.lower() in FLAGS:
        return Decimal(FLAGS.index(text.lower()))
    return Decimal(text) if re.fullmatch(r"[-+]?\d+(\.\d*)?", text) else None


def _has_decimal_codes(ids: pa.Array) -> bool:
    return ids.type == TEXT and bool(pc.match_substring_regex(ids, _DECIMAL_CODE).true_count)


def _each_whole_number(ids: pa.Array) -> pa.Array:
    """As int64, with a null for text, so that 7.0 finds 7 whatever the ids beside it are."""
    if (numbers := whole_numbers(ids)) is not None:
        return numbers
    is_whole = pc.match_substring_regex(ids, _WHOLE_NUMBER).fill_null(False)
    numbers = whole_numbers(ids.filter(is_whole))
    if numbers is None:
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
    values = arrow_view(values) if isinstance(values, np.ndarray) else values
    if pa.types.is_integer(values.type) and values.type != pa.uint64():
        return values.cast(pa.int64())
    return narrow_ids(ids_as_text(values))


def plain_ids(ids: pa.Array) -> pa.Array:
    """The ids in their type, with "2.0" and "2e+00" as "2", whatever the ids beside them are.

    It is for ids that are grouped or hashed. A `Vocabulary` needs no such help.
    """
    if ids.type != TEXT or not _has_byte(ids, b".+"):
        return ids
    encoded = ids.dictionary_encode()
    spellings = encoded.dictionary
    plain = pc.coalesce(_each_whole_number(spellings).cast(TEXT), spellings)
    is_shortened = pc.match_substring_regex(spellings, _SHORTENED)  # left for `require_ids` to see
    return pc.if_else(is_shortened, spellings, plain).take(encoded.indices)


def _has_byte(texts: pa.Array, wanted: bytes) -> bool:
    """False only if no text has any of these bytes. It is far quicker than a pattern."""
    data = np.frombuffer(texts.buffers()[2] or b"", np.uint8)
    return any((data == byte).any() for byte in wanted)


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
        return arrow_view(distinct(numpy_view(joined).copy()))
    return pc.unique(joined).sort()


def first_repeat(ids: pa.Array) -> object:
    """An id that occurs more than once, or None."""
    counted = pc.value_counts(ids if _has_decimal_codes(ids) else narrow_ids(plain_ids(ids)))
    repeated = counted.field("values").filter(pc.greater(counted.field("counts"), 1))
    return repeated[0].as_py() if len(repeated) else None


def require_ids(ids: pa.Array, column: str, text: TextOptions, place: Callable[[str], str]) -> None:
    """Refuse a column of ids that has `NULL`, a word among numbers, or ids that were rounded.

    Args:
        ids: the distinct values of the whole column.
        text: the config's options for text. A column that has a type there is taken as it is,
            in files of any format.
        place: says where a value stands.
    """
    if is_declared(column, text):
        return
    as_it_is = f"set `types: {{{column}: text}}` under `text`"
    if (value := shortened_id(ids)) is not None:
        raise InputError(
            f"{place(value)}: ids such as {value!r} have lost their last digits, as in a "
            "spreadsheet, so different ids may have become one. Export the column again as text. "
            f"If the ids are right, {as_it_is}."
        )
    missing = ids.filter(is_no_id(ids, text))
    if len(missing):
        value = missing[0].as_py()
        raise InputError(
            f"{place(value)}: {value!r} stands for a missing value, and is no id. Fix or remove "
            f"those rows. If it is an id, {as_it_is}."
        )
    if (value := stray_id(ids)) is not None:
        raise InputError(
            f"{place(value)}: {value!r} is not a number, unlike most ids in {column!r}. Fix or "
            f"remove those rows. If it is an id, {as_it_is}."
        )


def is_declared(column: str, text: TextOptions) -> bool:
    """Whether the config gives the column a type."""
    return any(match_column(name, [column]) for name in text.types if not name.isdecimal())


def is_no_id(ids: pa.Array, text: TextOptions) -> pa.Array:
    """Marks those of a column's distinct ids that stand for a missing value, such as `NULL`."""
    if ids.type != TEXT:
        return pa.array(np.zeros(len(ids), bool))
    words = MISSING | {"None", "Null"}
    if pc.match_substring_regex(ids, "^[A-Z]{2}$").true_count > 1:  # beside DE, NA is Namibia
        words -= {"NA"}
    words |= set(text.na_values or ())
    is_error = pc.match_substring_regex(ids, _FORMULA_ERROR).fill_null(False)
    return pc.or_(pc.is_in(ids, pa.array(sorted(words), TEXT)), is_error)


def stray_id(ids: pa.Array) -> str | None:
    """Of distinct ids, a word or a phrase where most are numbers and none is a code like 85123A."""
    if ids.type != TEXT:
        return None
    ids = ids.drop_null()
    # Codes of a fixed width, such as 007 beside 120, are numbers too.
    is_number = pc.or_(pc.ascii_is_decimal(ids), pc.match_substring_regex(ids, _WHOLE_NUMBER))
    strays = ids.filter(pc.invert(is_number))
    if not 0 < 2 * len(strays) < len(ids):
        return None
    has_codes = pc.match_substring_regex(strays, r"^[\w.-]*\d[\w.-]*$").true_count
    return None if has_codes else str(strays[0])


def shortened_id(ids: pa.Array) -> str | None:
    """Of distinct ids, one that has lost its last digits on its way through a float."""
    if ids.type != TEXT:
        limit = 10**SPREADSHEET_DIGITS
        ids = ids.filter(pc.greater_equal(ids, limit)).cast(TEXT)
    shortened = ids.filter(pc.match_substring_regex(ids, _SHORTENED))
    if len(shortened):
        return str(shortened[0])
    long_ids = ids.filter(pc.match_substring_regex(ids, rf"^[1-9]\d{{{SPREADSHEET_DIGITS},}}$"))
    tails = pc.utf8_slice_codeunits(long_ids, SPREADSHEET_DIGITS)
    # One or two zeros may be chance.
    zeros = pc.sum(pc.binary_length(tails), min_count=0).as_py()
    if zeros < 3 or pc.match_substring_regex(tails, "[1-9]").true_count:
        return None
    # Ids that are round by design, such as times in nanoseconds, do not fill the digits before.
    cut = long_ids.filter(
        pc.match_substring_regex(long_ids, rf"^\d{{{SPREADSHEET_DIGITS - 1}}}[1-9]")
    )
    return str(cut[0]) if len(cut) else None


def inexact_id(values: np.ndarray) -> float | None:
    """A float so large that neighbouring integers round to it, if there is one."""
    if values.dtype.kind != "f":
        return None
    large = values[np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)]
    return float(large[0]) if len(large) else None
