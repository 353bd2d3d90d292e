"""The type of a text column, decided from all of its values and never from the first few."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.formats.options import ColumnType, TextOptions

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
_DAY = r"(?P<day>\d{1,2})(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>\d{4}|\d{2})"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_TIME = (
    r"(?:(?:t|,? +)(?P<hour>\d{1,2}):(?P<minute>\d{2})"
    r"(?::(?P<second>\d{2})(?:[.,](?P<fraction>\d{1,9}))?)?\s*(?P<half>[ap]m)?"
    r"\s*(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<zone_hour>\d{2}):?(?P<zone_minute>\d{2})?)?)?"
)
_UNAMBIGUOUS = (
    r"(?P<year>\d{4})[-/.](?P<month>\d{1,2})[-/.](?P<day>\d{1,2})",
    rf"{_WEEKDAY}{_DAY}[-. ]+{_MONTH}[-, ]+{_YEAR}",
    rf"{_WEEKDAY}{_MONTH}[- ]+{_DAY}[-, ]+{_YEAR}",
    r"(?P<day>\d{1,2})\. ?(?P<month>\d{1,2})\. ?(?P<year>\d{4})",
)
_DAY_FIRST = rf"(?P<day>\d{{1,2}})[-/](?P<month>\d{{1,2}})[-/]{_YEAR}"
_MONTH_FIRST = rf"(?P<month>\d{{1,2}})[-/](?P<day>\d{{1,2}})[-/]{_YEAR}"
_NOT_A_TIME = np.iinfo(np.int64).min

DATE_TYPE = pa.timestamp("us")


MISSING = frozenset(
    ("", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>", "NaT", "\\N")
)
# Among numbers these mean missing too. Among words they may be a category.
_MISSING_AMONG_NUMBERS = frozenset(("None", "none", "-", "\u2013", "\u2014", ".", "na", "Null"))

_UNITS = "[$€£¥%]"
_GAPS = "['\u2019 \u00a0\u202f]"


def _number(decimal: str, thousands: str) -> str:
    whole = rf"(0|[1-9]\d*|[1-9]\d{{0,2}}(({thousands}|{_GAPS})\d{{3}})+)"
    digits = rf"({whole}({decimal}\d*)?|{decimal}\d+)([eE][-+]?\d+)?|(?i:inf(inity)?)"
    unit = rf"({_GAPS}?{_UNITS}{_GAPS}?)?"
    return rf"^{unit}[-+\x{{2212}}]?{unit}({digits}){unit}$"


_NUMBERS = {"decimal point": _number(r"\.", ","), "decimal comma": _number(",", r"\.")}
_LIKE_A_DATE = r"^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/]\d\d?[-/]\d{4})($|[ T])"
_TYPED = re.compile(
    rf"{_UNITS}?[-+\u2212]?{_UNITS}?[.,]?\d[\d.,' \u00a0\u202f]*([eE][-+]?\d+)?{_UNITS}?"
    r"|\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?"
    r"|(\d{1,2}[- ][A-Za-z]{3,9}|[A-Za-z]{3,9} \d{1,2}),?[- ]\d{2,4}( .*)?"
)

#: The ways to read a column, and the Arrow type that each gives.
READINGS = {
    "integer": pa.int64(),
    "decimal point": pa.float64(),
    "decimal comma": pa.float64(),
    "date, day first": DATE_TYPE,
    "date, month first": DATE_TYPE,
    "text": pa.string(),
}
_OF_TYPE = {
    "integer": ["integer"],
    "float": ["decimal point", "decimal comma"],
    "date": ["date, day first", "date, month first"],
    "text": [],
    None: [reading for reading in READINGS if reading != "text"],
}
_CHOICES = {
    "day_first": "`day_first: true` or `day_first: false`",
    "decimal": '`decimal: "."` or `decimal: ","`',
}


def is_number(cell: str) -> bool:
    return any(_matches(pa.scalar(cell), pattern).as_py() for pattern in _NUMBERS.values())


def looks_typed(cell: str) -> bool:
    """Whether a cell is a number or a date, and so is unlikely to be a column's name."""
    return _TYPED.fullmatch(cell) is not None


def convert(
    values: pa.Array, reading: str, options: TextOptions, declared: bool = False
) -> pa.Array:
    """`values` under one reading, with null for missing values and for those that do not fit.

    In a column `declared` to be text, such as ids, "NA" is a value like any other.
    """
    if reading == "integer" and not options.na_values and (integers := plain_integers(values)):
        return integers
    if reading == "decimal point" and not options.na_values and (floats := _plain_floats(values)):
        return floats
    values = _without_missing(values, options, reading != "text", declared and reading == "text")
    if reading == "text":
        return values
    if reading.startswith("date"):
        return parse_dates(values, day_first=reading.endswith("day first"))
    if declared:  # leading zeros mark an id, unless the column is declared to hold numbers
        values = pc.replace_substring_regex(values, r"^([-+]?)0+(\d)", r"\1\2")
    if reading == "integer":
        values = _only(values, r"^[-+]?(0|[1-9]\d{0,18})$")
        wide = pc.utf8_ltrim(values, "+").cast(pa.decimal128(20))
        fits = pc.less(pc.abs(wide), pa.scalar(2**63, pa.decimal128(20)))
        return pc.if_else(fits, wide, None).cast(pa.int64())
    # Digits that a float cannot hold exactly are an id.
    values = _only(pc.if_else(_matches(values, r"^[-+]?\d{16,}$"), None, values), _NUMBERS[reading])
    noise = f"{_UNITS}|{_GAPS}|\\+|" + ("," if reading == "decimal point" else r"\.")
    values = pc.replace_substring(pc.replace_substring_regex(values, noise, ""), ",", ".")
    return pc.replace_substring(values, "\u2212", "-").cast(pa.float64())


def _cast(values: pa.Array, to: pa.DataType) -> pa.Array | None:
    try:
        values[:16].cast(to)  # Arrow writes an error for every misfit before it raises one
        return values.cast(to)
    except pa.ArrowInvalid:
        return None


def plain_integers(values: pa.Array) -> pa.Array | None:
    if (integers := _cast(values, pa.int64())) is None:
        return None
    # Arrow also takes "007", "-07" and "0x1F".
    padded = pc.and_(pc.starts_with(values, "0"), pc.greater(pc.binary_length(values), 1))
    padded = pc.or_(padded, pc.starts_with(values, "-0"))
    return None if pc.any(padded).as_py() else integers


def _plain_floats(values: pa.Array) -> pa.Array | None:
    """The usual column of numbers, which needs none of the patterns."""
    if (floats := _cast(values, pa.float64())) is None:
        return None
    # Arrow also takes "nan", "007", and ids too long for a float.
    if not pc.all(pc.less(pc.abs(floats), 1e15)).as_py():
        return None
    whole = pc.greater_equal(pc.abs(floats), 1)
    zero = pc.starts_with(pc.utf8_ltrim(values, "+-"), "0")
    padded = pc.or_(pc.and_(whole, zero), pc.starts_with(pc.utf8_ltrim(values, "+-"), "00"))
    return None if pc.any(padded).as_py() else floats


def _matches(values: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(values, pattern)


def _only(values: pa.Array, pattern: str) -> pa.Array:
    return pc.if_else(_matches(values, pattern), values, None)


def _without_missing(
    values: pa.Array, options: TextOptions, numeric: bool, verbatim: bool = False
) -> pa.Array:
    if options.na_values is not None:
        missing = {"", *options.na_values}
    elif verbatim:
        missing = {""}
    else:
        missing = set(MISSING | _MISSING_AMONG_NUMBERS if numeric else MISSING)
    return pc.if_else(pc.is_in(values, pa.array(sorted(missing))), None, values)


@dataclass
class TypeEvidence:
    """What a column's values rule out. Evidence from ranges of a file adds up."""

    values: int = 0
    #: How many values are numbers, and the first that is not.
    numbers: int = 0
    not_a_number: str | None = None
    #: How many values have the look of a date.
    dates: int = 0
    #: For each reading that is ruled out, the first value that does not fit it.
    misfits: dict[str, str] = field(default_factory=dict)
    #: For "decimal" and "day_first", the first value that the two readings disagree on.
    disputed: dict[str, str] = field(default_factory=dict)

    def add(self, other: "TypeEvidence") -> None:
        self.values += other.values
        self.numbers += other.numbers
        self.dates += other.dates
        self.not_a_number = self.not_a_number or other.not_a_number
        self.misfits = other.misfits | self.misfits
        self.disputed = other.disputed | self.disputed

    def observe(self, values: pa.Array, options: TextOptions, declared: ColumnType | None) -> None:
        if declared == "text":
            return
        if declared != "date" and options.na_values is None and plain_integers(values):
            misfits = dict.fromkeys(_OF_TYPE["date"], values[0].as_py())
            self.add(TypeEvidence(values=len(values), numbers=len(values), misfits=misfits))
            return
        settled = {"integer", "decimal comma", *_OF_TYPE["date"]} <= self.misfits.keys()
        if settled and declared is None and options.na_values is None and _plain_floats(values):
            self.add(TypeEvidence(values=len(values), numbers=len(values)))
            return
        values = _without_missing(values, options, numeric=True).drop_null()
        numeric = _matches(values, rf"^{_UNITS}?[-+\x{{2212}}]?[\d.,]+([eE][-+]?\d+)?{_UNITS}?$")
        numbers = pc.sum(numeric, min_count=0).as_py()
        dates = 0
        if numbers < len(values):
            dates = pc.sum(_matches(values, _LIKE_A_DATE), min_count=0).as_py()
        word = _first(values, pc.invert(numeric))
        self.add(TypeEvidence(values=len(values), numbers=numbers, not_a_number=word, dates=dates))
        distinct = pc.unique(values)
        readings = {}
        for reading in [reading for reading in _OF_TYPE[declared] if reading not in self.misfits]:
            # Most wrong readings fail on the first few values.
            for some in [distinct[:16], distinct] if len(distinct) > 16 else [distinct]:
                readings[reading] = convert(some, reading, options, declared is not None)
                misfit = _first(some, readings[reading].is_null())
                if misfit is not None:
                    self.misfits[reading] = misfit
                    break
        for option, pair in (("decimal", _OF_TYPE["float"]), ("day_first", _OF_TYPE["date"])):
            if all(reading in readings and reading not in self.misfits for reading in pair):
                differ = pc.not_equal(*(readings[reading] for reading in pair))
                value = _first(distinct, differ)
                if value is not None:
                    self.disputed.setdefault(option, value)


def _first(values: pa.Array, mask: pa.Array) -> str | None:
    at = pc.index(mask, True).as_py()
    return None if at < 0 else str(values[at].as_py())


def choose_readings(
    evidence: dict[str, TypeEvidence],
    declared: dict[str, ColumnType],
    options: TextOptions,
    delimiter: str,
    place: Callable[[str, str], str],
) -> dict[str, str]:
    """One reading for each column. `place(column, value)` says where a value stands."""
    wrong = {
        ".": "decimal comma",
        ",": "decimal point",
        True: "date, month first",
        False: "date, day first",
    }
    banned = {wrong.get(options.decimal), wrong.get(options.day_first)}
    allowed = {
        name: [reading for reading in _OF_TYPE[declared.get(name)] if reading not in banned]
        for name in evidence
    }
    fitting = {
        name: [reading for reading in allowed[name] if reading not in seen.misfits]
        for name, seen in evidence.items()
    }
    # A column that can be read in only one way shows the convention of the whole file.
    proven = {readings[0] for readings in fitting.values() if len(readings) == 1}
    chosen = {}
    for name, seen in evidence.items():
        readings = fitting[name]
        if not readings or not seen.values:
            _refuse_near_miss(name, seen, declared.get(name), allowed[name], place)
            chosen[name] = readings[0] if readings and name in declared else "text"
            continue
        option = "day_first" if readings[0].startswith("date") else "decimal"
        value = seen.disputed.get(option)
        if readings[0] != "integer" and len(readings) > 1 and value is not None:
            settled = [reading for reading in readings if reading in proven]
            if len(settled) == 1:
                readings = settled
            elif option == "day_first" or "," in value or delimiter == ";":
                raise InputError(
                    f"{place(name, value)}: {value!r} can be read in two ways. "
                    f"Set {_CHOICES[option]} under `text`."
                )
        chosen[name] = readings[0]
    return chosen


def typed(
    column: pa.Array,
    name: str,
    options: TextOptions,
    *,
    declared: ColumnType | None = None,
    delimiter: str = ",",
    place: Callable[[str, str], str] = lambda name, value: repr(name),
) -> pa.Array:
    """A whole column of text, with the type that it would get in a delimited file.

    `place(name, value)` says where a value stands, for the message about one that does not fit.
    """
    evidence = TypeEvidence()
    if len(column):
        evidence.observe(column, options, declared)
    types = {name: declared} if declared else {}
    readings = choose_readings({name: evidence}, types, options, delimiter, place)
    return convert(column, readings[name], options, declared is not None)


def _refuse_near_miss(
    name: str,
    seen: TypeEvidence,
    declared: ColumnType | None,
    allowed: list[str],
    place: Callable[[str, str], str],
) -> None:
    """A column of numbers or dates with a typo in it must not turn into text unnoticed."""
    if declared == "text" or not seen.values:
        return
    misfits = [seen.misfits[reading] for reading in allowed if reading != "integer" or declared]
    as_text = f"set `types: {{{name}: text}}`"
    if declared:
        value = next((value for value in misfits if not looks_typed(value)), misfits[0])
        problem = f"is not {'an' if declared == 'integer' else 'a'} {declared}"
        remedy = "Fix it, or list it in `na_values`"
    elif seen.not_a_number is not None and seen.numbers >= 0.9 * seen.values:
        value = seen.not_a_number
        problem = "is not a number, unlike most of its column"
        remedy = f"Fix it, list it in `na_values`, or {as_text}"
    elif seen.dates >= 0.9 * seen.values:
        value = misfits[-1]
        problem = "is not a date that fits the rest of its column"
        remedy = f"Fix it, list it in `na_values`, or {as_text}"
    elif seen.numbers == seen.values and all(re.search("[.,]", v) for v in misfits[:2]):
        if any(re.search(r"^0\d|\..*\.|,.*,", value) for value in misfits[:2]):
            return  # versions, addresses and codes
        value = misfits[0]
        problem = "has another decimal mark than the rest"
        remedy = f"Use one mark and set `decimal`, or {as_text}"
    else:
        return
    raise InputError(
        f"{place(name, value)}: {value!r} {problem}. {remedy}. Such options go under `text`."
    )


def parse_dates(values: pa.Array, day_first: bool) -> pa.Array:
    """Timestamps in UTC, with null for whatever is not a date."""
    try:
        return values.cast(DATE_TYPE)  # ISO 8601 without a zone
    except pa.ArrowInvalid:
        pass
    lowered = pc.replace_substring(pc.utf8_lower(values), "\u202f", " ")
    micros = np.full(len(values), _NOT_A_TIME)
    for spelling in (*_UNAMBIGUOUS, _DAY_FIRST if day_first else _MONTH_FIRST):
        parts = pc.extract_regex(lowered, f"^{spelling}{_TIME}$")
        if parts.null_count < len(parts):
            micros[parts.is_valid().to_numpy(zero_copy_only=False)] = _micros(parts.drop_null())
    return pa.array(micros, mask=micros == _NOT_A_TIME).cast(DATE_TYPE)


def _micros(parts: pa.StructArray) -> np.ndarray:
    def number(text: pa.Array) -> np.ndarray:
        return pc.utf8_lpad(text, 1, "0").cast(pa.int64()).to_numpy()

    def holds(name: str, text: str) -> np.ndarray:
        return pc.equal(parts.field(name), text).to_numpy(zero_copy_only=False)

    year, day, hour, minute, second, zone_hour, zone_minute = (
        number(parts.field(name))
        for name in ("year", "day", "hour", "minute", "second", "zone_hour", "zone_minute")
    )
    named = pc.index_in(parts.field("month"), pa.array(_MONTHS))
    month = number(parts.field("month")) if named.null_count else named.to_numpy() + 1
    short = pc.binary_length(parts.field("year")).to_numpy() == 2
    year = np.where(short, year + np.where(year < 69, 2000, 1900), year)  # as POSIX does
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    valid = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    valid &= (hour <= 24) & (minute < 60) & (second <= 60)
    hour = np.where(holds("half", ""), hour, hour % 12 + 12 * holds("half", "pm"))
    zone = (zone_hour * 60 + zone_minute) * np.where(holds("sign", "-"), -1, 1)
    seconds = days.astype(np.int64) * 86400 + (hour * 60 + minute - zone) * 60 + second
    fraction = number(pc.utf8_rpad(parts.field("fraction"), 9, "0")) // 1000
    return np.where(valid, seconds * 10**6 + fraction, _NOT_A_TIME)
