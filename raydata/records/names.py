"""What a field's name or range says of its role, for ingests and for `raydata init` alike."""

import re
from collections.abc import Iterable

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_TIME = re.compile(r"(event|unix|click|review|date|create|update)?(time|date)s?|.*timestamps?|ts")
#: Beside `time`, these make it a length of time.
_DURATIONS = {"watch", "play", "dwell", "run", "read", "stay", "spent", "elapsed", "total", "delta"}
_IDS = {"id", "ids", "uid", "uuid", "guid", "key", "sku", "asin", "hash", "url"}


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(name)]


def names_a_time(name: str) -> bool:
    """Whether it says when, as `timestamp` and `created_at` do, and `watch_time` does not."""
    words = _words(name)
    if _DURATIONS.intersection(words) or names_an_id(name):
        return False
    return words[1:][-1:] == ["at"] or any(map(_TIME.fullmatch, words))


def time_of_day_for(date: str, names: Iterable[str]) -> str | None:
    """The column that goes with one of dates, as `order_time` does with `order_date`."""
    words = _words(date)
    if words[-1:] not in (["date"], ["day"]):
        return None
    return next((name for name in names if _words(name) == [*words[:-1], "time"]), None)


def names_an_id(name: str) -> bool:
    return bool(_IDS.intersection(_words(name)[-1:])) or name.lower().endswith(("userid", "itemid"))


def spans_unix_times(low: float, high: float) -> bool:
    """Whether these could be seconds or milliseconds since 1970, from 1990 to 2040."""
    return any(6.3e8 * unit <= low <= high <= 2.2e9 * unit for unit in (1, 1000))
