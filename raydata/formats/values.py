"""The type of a text column, decided from all of its values and never from the first few."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.formats.dates import DATE_TYPE as DATE_TYPE
from raydata.formats.dates import parse_dates as parse_dates
from raydata.formats.options import ColumnType, TextOptions, Unsettled

MISSING = frozenset(
    ("", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>", "NaT", "\\N")
)
# Among numbers these mean missing too. Among words they may be a category.
_MISSING_AMONG_NUMBERS = frozenset(("None", "none", "-", "\u2013", "\u2014", ".", "na", "Null"))

# Among classes, these may be one.
_PERHAPS_CLASSES = frozenset(("NA", "N/A", "n/a", "NULL", "null", "?"))
#: How many of a column's words are kept to be shown.
_MOST_WORDS = 8
#: With fewer different numbers, a column such as 0, 1, 2, 3+ may well be one of categories.
_MANY_NUMBERS = 10

SIGNS = "$€£¥%"
_UNITS = f"[{SIGNS}]"
_GAPS = "['\u2019 \u00a0\u202f]"


def _number(decimal: str, thousands: str) -> str:
    whole = rf"(0|[1-9]\d*|[1-9]\d{{0,2}}(({thousands}|{_GAPS})\d{{3}})+)"
    digits = rf"({whole}({decimal}\d*)?|{decimal}\d+)([eE][-+]?\d+)?|(?i:inf(inity)?)"
    unit = rf"({_GAPS}?{_UNITS}{_GAPS}?)?"
    return rf"^{unit}[-+\x{{2212}}]?{unit}({digits}){unit}$"


_NUMBERS = {"decimal point": _number(r"\.", ","), "decimal comma": _number(",", r"\.")}
_LIKE_A_NUMBER = (
    rf"^({_UNITS}{_GAPS}?)?[-+\x{{2212}}]?{_UNITS}?[.,]?\d([\d.,]|{_GAPS}\d{{3}})*([eE][-+]?\d+)?"
    rf"({_GAPS}?{_UNITS})?$"
)
# C123, 85123A, 68fd1e6b and PC 17599, but not 12kg, 3+, <5 or #DIV/0!.
_CODE = re.compile(r"[A-Za-z\d][\w./-]*(\d|\d{3}[A-Z]{1,2})|[\da-f]{6,}|[A-Z][A-Z\d./ ]* \d+")
# Beside EU or US, NA is a region or a country.
_ABBREVIATION = re.compile("(?!NO|OK)[A-Z]{2}")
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
    "text with NA": pa.string(),
}
_OF_TYPE = {
    "integer": ["integer"],
    "float": ["decimal point", "decimal comma"],
    "date": ["date, day first", "date, month first"],
    "text": [],
    None: [reading for reading in READINGS if not reading.startswith("text")],
}
_MEANINGS: dict[str, dict[str, object]] = {
    "decimal": {"decimal point": ".", "decimal comma": ","},
    "day_first": {"date, day first": True, "date, month first": False},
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


def is_code(cell: str) -> bool:
    return _CODE.fullmatch(cell) is not None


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
    values = _without(values, _missing_marks(reading, options, declared))
    if reading.startswith("text"):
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


def _missing_marks(reading: str, options: TextOptions, declared: bool = False) -> set[str]:
    stated = {"", *(options.na_values or ())}
    if not reading.startswith("text"):
        return stated | MISSING | _MISSING_AMONG_NUMBERS
    if declared or options.na_values is not None:
        return stated
    return set(MISSING - {"NA"} if reading == "text with NA" else MISSING)


def _without(values: pa.Array, marks: Collection[str]) -> pa.Array:
    return pc.if_else(pc.is_in(values, pa.array(sorted(marks))), None, values)


@dataclass
class TypeEvidence:
    """What a column's values rule out. Evidence from ranges of a file adds up."""

    values: int = 0
    #: How many values are numbers, and at least how many different ones there are.
    numbers: int = 0
    different_numbers: int = 0
    #: The first values that are no numbers.
    words: list[str] = field(default_factory=list)
    #: Of a sample of those, how many more are codes than are not.
    surplus_of_codes: int = 0
    #: Whether one of them is like EU or US.
    abbreviated: bool = False
    #: The values that count as missing, and could be classes.
    perhaps_classes: list[str] = field(default_factory=list)
    #: For each currency or percent sign, and "" for none, a number that has it.
    units: dict[str, str] = field(default_factory=dict)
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
        self.different_numbers = max(self.different_numbers, other.different_numbers)
        self.words = list(dict.fromkeys(self.words + other.words))[:_MOST_WORDS]
        self.surplus_of_codes += other.surplus_of_codes
        self.abbreviated |= other.abbreviated
        self.perhaps_classes = list(dict.fromkeys(self.perhaps_classes + other.perhaps_classes))
        self.units = other.units | self.units
        self.misfits = other.misfits | self.misfits
        self.disputed = other.disputed | self.disputed

    @property
    def is_spoiled(self) -> bool:
        """Whether these are numbers with some text among them, and not codes or words."""
        if not self.words or self.surplus_of_codes > 0:
            return False
        has_few_words = len(self.words) < _MOST_WORDS and self.different_numbers >= _MANY_NUMBERS
        return has_few_words or 2 * self.numbers > self.values

    @property
    def has_gaps_only(self) -> bool:
        """Whether its words are likelier to stand for missing numbers than for categories."""
        has_digits = any(re.search(r"\d", word) and word[0] != "#" for word in self.words)
        is_error = all(word.startswith("#") for word in self.words)
        is_varied = self.different_numbers >= _MANY_NUMBERS
        return len(self.words) < _MOST_WORDS and not has_digits and (is_varied or is_error)

    @classmethod
    def of_numbers(cls, values: pa.Array) -> "TypeEvidence":
        """Of values that are known to be plain numbers."""
        sample = set(values[:64].to_pylist())
        units = _units(sorted(sample)[-1:])
        return cls(
            values=len(values), numbers=len(values), different_numbers=len(sample), units=units
        )

    @classmethod
    def of_texts(cls, values: pa.Array, distinct: pa.Array) -> "TypeEvidence":
        """Of values of which none is missing."""
        is_numeric = _matches(distinct, _LIKE_A_NUMBER)
        numbers = distinct.filter(is_numeric)
        others = distinct.filter(pc.invert(is_numeric))
        words = others[:64].to_pylist()
        examples = numbers[:8].to_pylist()
        if len(numbers) > 8 and _matches(numbers, _UNITS).true_count:
            patterns = [*map(re.escape, SIGNS), rf"^[^{SIGNS}]*[1-9][^{SIGNS}]*$"]
            examples += filter(
                None, (_first(numbers, _matches(numbers, sign)) for sign in patterns)
            )

        def count(some: pa.Array) -> int:
            if len(some) in (0, len(distinct)):
                return len(values) if len(some) else 0
            return int(pc.is_in(values, some).true_count)

        return cls(
            values=len(values),
            numbers=count(numbers),
            different_numbers=len(numbers),
            words=words[:_MOST_WORDS],
            surplus_of_codes=sum(1 if is_code(word) else -1 for word in words),
            abbreviated=any(map(_ABBREVIATION.fullmatch, words)),
            units=_units(examples),
            dates=count(others.filter(_matches(others, _LIKE_A_DATE))) if words else 0,
        )

    def observe(self, values: pa.Array, options: TextOptions, declared: ColumnType | None) -> None:
        if declared == "text":
            return
        if declared != "date" and options.na_values is None and plain_integers(values):
            self.add(TypeEvidence.of_numbers(values))
            self.misfits = dict.fromkeys(_OF_TYPE["date"], values[0].as_py()) | self.misfits
            return
        settled = {"integer", "decimal comma", *_OF_TYPE["date"]} <= self.misfits.keys()
        if settled and declared is None and options.na_values is None and _plain_floats(values):
            self.add(TypeEvidence.of_numbers(values))
            return
        is_missing = pc.is_in(
            values, pa.array(sorted(_missing_marks("integer", options)), pa.string())
        )
        if is_missing.true_count:
            marks = pc.unique(values.filter(is_missing)).to_pylist()
            self.add(
                TypeEvidence(perhaps_classes=[mark for mark in marks if mark in _PERHAPS_CLASSES])
            )
            values = values.filter(pc.invert(is_missing))
        values = values.drop_null() if values.null_count else values
        distinct = pc.unique(values)
        self.add(TypeEvidence.of_texts(values, distinct))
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


def _units(numbers: list[str]) -> dict[str, str]:
    """The first number with each sign. A bare zero is the same in any unit."""
    units: dict[str, str] = {}
    for number in numbers:
        sign = next((sign for sign in SIGNS if sign in number), "")
        if sign or number.strip("0.,+-"):
            units.setdefault(sign, number)
    return units


def _first(values: pa.Array, mask: pa.Array) -> str | None:
    at = pc.index(mask, True).as_py()
    return None if at < 0 else str(values[at].as_py())


def choose_readings(
    evidence: dict[str, TypeEvidence],
    declared: dict[str, ColumnType],
    options: TextOptions,
    delimiter: str,
    place: Callable[[str, str], str],
    labels: Collection[str] = (),
) -> dict[str, str]:
    """One reading for each column. `place(column, value)` says where a value stands.

    `labels` are the columns that may hold classes.
    """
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
            if name in declared:
                chosen[name] = readings[0] if readings else "text"
            else:
                chosen[name] = _text_reading(name, seen, options, name in labels, place)
            continue
        if name not in declared:
            _refuse_mixed_units(name, seen, place)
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


def proven_options(evidence: dict[str, TypeEvidence], chosen: dict[str, str]) -> dict[str, object]:
    """`decimal` and `day_first`, where the other choice would have read some column otherwise."""
    proven: dict[str, object] = {}
    for option, readings in _MEANINGS.items():
        choices = {
            readings[reading]
            for name, reading in chosen.items()
            if reading in readings
            and (option in evidence[name].disputed or readings.keys() & evidence[name].misfits)
        }
        if len(choices) == 1:
            proven[option] = choices.pop()
    return proven


def _text_reading(
    name: str,
    seen: TypeEvidence,
    options: TextOptions,
    is_label: bool,
    place: Callable[[str, str], str],
) -> str:
    if options.na_values is not None or not seen.values:
        return "text"
    has_region = seen.abbreviated and "NA" in seen.perhaps_classes
    doubtful = [mark for mark in seen.perhaps_classes if not (has_region and mark == "NA")]
    if is_label and doubtful:
        raise Unsettled(
            f"{place(name, doubtful[0])}: {doubtful[0]!r} could be a class or a missing value. "
            f"Under `text`, set `types: {{{name}: text}}` to keep it as a class, or "
            f"`na_values: {as_yaml(doubtful)}` to leave such rows without one.",
            {"types": {name: "text"}},
        )
    return "text with NA" if has_region else "text"


def _refuse_mixed_units(name: str, seen: TypeEvidence, place: Callable[[str, str], str]) -> None:
    """A price may lack its sign. Beside 50%, though, 0.5 could be either."""
    examples = [number for unit, number in seen.units.items() if unit or "%" in seen.units]
    if len(examples) > 1:
        raise Unsettled(
            f"{place(name, examples[-1])}: {examples[-1]!r} has another unit than {examples[0]!r}. "
            f"Convert the column to one unit, or if the signs mean nothing, set "
            f"`types: {{{name}: float}}` under `text`.",
            {"types": {name: "text"}},
        )


def as_yaml(texts: Collection[str]) -> str:
    """A list, as a config would have it."""
    return json.dumps(list(texts), ensure_ascii=False)


def typed(
    column: pa.Array,
    name: str,
    options: TextOptions,
    *,
    declared: ColumnType | None = None,
    delimiter: str = ",",
    is_label: bool = False,
    place: Callable[[str, str], str] = lambda name, value: repr(name),
) -> pa.Array:
    """A whole column of text, with the type that it would get in a delimited file.

    `place(name, value)` says where a value stands, for the message about one that does not fit.
    """
    evidence = TypeEvidence()
    if column.null_count < len(column):
        evidence.observe(column.drop_null(), options, declared)
    types = {name: declared} if declared else {}
    labels = [name] if is_label else []
    readings = choose_readings({name: evidence}, types, options, delimiter, place, labels)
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
    settings: dict[str, object] = {} if declared else {"types": {name: "text"}}
    if declared:
        value = next((value for value in misfits if not looks_typed(value)), misfits[0])
        problem = f"is not {'an' if declared == 'integer' else 'a'} {declared}"
        remedy = "Fix it, or list it in `na_values`"
    elif seen.is_spoiled or (seen.words and seen.numbers >= 0.9 * seen.values):
        value = seen.words[0]
        problem = "is not a number, unlike the rest of its column"
        remedy = f"Fix it, set `na_values: {as_yaml(seen.words)}` if it is missing, or {as_text}"
        if seen.has_gaps_only:
            settings = {"na_values": seen.words}
    elif 2 * seen.dates > seen.values:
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
    raise Unsettled(
        f"{place(name, value)}: {value!r} {problem}. {remedy}. Such options go under `text`.",
        settings,
    )
