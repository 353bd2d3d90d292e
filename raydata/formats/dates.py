"""Dates and times, in the ways that people and programs spell them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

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
