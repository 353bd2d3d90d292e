"""How `raydata init` recognises histories, event logs and items."""

import re
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from raydata.formats.columns import TEXT, leaf_type
from raydata.formats.values import DATE_TYPE
from raydata.kinds.detection import ID_NAME, Evidence, Line, Preview, Proposal, Starter
from raydata.records.names import names_a_time, names_an_id, time_of_day_for
from raydata.records.splits import times_of_day

_USER = re.compile(r"(?i)user|customer|session|uid")
_ITEM = re.compile(r"(?i)item|movie|product|asin|song")

_TOKENIZER = {"tokenizer": "sentence-transformers/all-MiniLM-L6-v2", "max_length": 64}
_HISTORIES = [
    Line("sequence_length", 50, "the newest items are kept"),
    Line("labels", "next_item", "or random_mask, next_k, identity"),
]
_SPLIT_HISTORIES = [*_HISTORIES, Line("split", "leave_one_out", optional=True)]


class SequenceStarter(Starter):
    def from_lines(self, path: str, lines: list[list[str]]) -> Proposal | None:
        lines = [line for line in lines if not line[0].startswith("#")]
        whole_numbers = all(word.isdecimal() for line in lines for word in line)
        if not whole_numbers or len(set(map(len, lines))) <= 2:
            return None
        user = Line("user_id_field", "user", "the first number on a line")
        return Proposal(Evidence.LAYOUT, [Line("data_folder", path), user, *_SPLIT_HISTORIES])

    def from_rows(self, preview: Preview) -> Proposal | None:
        fields = _events(preview) or _lists(preview) or _pairs(preview)
        if not fields:
            return None
        lines = [
            Line("data_folder", preview.path),
            *fields,
            *(_HISTORIES if preview.has_splits or preview.split_column else _SPLIT_HISTORIES),
            *_split_lines(preview),
            *preview.text_lines,
        ]
        return Proposal(Evidence.NAMES, lines)


class ItemStarter(Starter):
    def from_rows(self, preview: Preview) -> Proposal | None:
        key = _named(preview, _ITEM) or _named(preview, ID_NAME)
        others = (preview.columns[name] for name in preview.single_valued if name != key)
        target = preview.target or list(preview.columns)[-1]
        if key and not preview.target and all(column.type == TEXT for column in others):
            item = Line("item_id_field", key)
        elif all(preview.hardly_repeats(name) for name in preview.columns if name != target):
            # Free text and a label: nothing that a table could encode.
            key = next(iter(preview.columns))
            item = Line("item_id_field", key, "an id column is better")
            # Free text may well be "None" or "N/A".
            types = preview.text.get("types", {}) | {key: "text"}
            preview = replace(preview, text=preview.text | {"types": types})
        else:
            return None
        tokenizer = Line("tokenizer_config", _TOKENIZER, optional=True)
        lines = [
            Line("data_folder", preview.path),
            item,
            tokenizer,
            *_split_lines(preview),
            *preview.text_lines,
        ]
        return Proposal(Evidence.TYPES, lines)


def _split_lines(preview: Preview) -> list[Line]:
    name = preview.split_column
    return [Line("split_column", name, "it seems to give the splits")] if name else []


def _named(preview: Preview, pattern: re.Pattern[str]) -> str | None:
    """Of `user_age` and `user_id`, the id."""
    names = list(filter(pattern.search, preview.single_valued))
    plain = [name for name in names if pattern.fullmatch(name) or names_an_id(name)]
    return next(iter(plain or names), None)


def _clock_of(preview: Preview, date: str) -> str | None:
    """The column with the times of day, if `date` holds whole days."""
    clock = time_of_day_for(date, preview.single_valued)
    dates = preview.columns[date]
    if clock is None or dates.type != DATE_TYPE:
        return None
    are_days = dates.equals(pc.floor_temporal(dates, unit="day"))
    times = times_of_day(preview.columns[clock].drop_null())
    return clock if are_days and not times.null_count else None


def _time_column(preview: Preview) -> str | None:
    """Of `date` and `timestamp`, the one that tells the most events apart."""
    columns = {name: preview.columns[name] for name in preview.single_valued}
    times = [
        name for name, column in columns.items() if names_a_time(name) or column.type == DATE_TYPE
    ]
    clocks = {_clock_of(preview, name) for name in times}
    times = [name for name in times if name not in clocks]
    return max(
        times, key=lambda name: (columns[name].type != TEXT, preview.distinct(name)), default=None
    )


def _events(preview: Preview) -> list[Line]:
    """A user, an item and a time in each row, with users that repeat."""
    user = _named(preview, _USER)
    item = _named(preview, _ITEM)
    time = _time_column(preview)
    if not (user and item and time) or len({user, item, time}) < 3:
        return []
    if preview.distinct(user) == preview.rows:
        return []
    events = {"item_field": item, "time_field": time}
    clock = _clock_of(preview, time)
    if clock:
        events["time_of_day_field"] = clock
    elif time_of_day_for(time, preview.single_valued):
        events["tie_break"] = "input"
    return [Line("user_id_field", user), Line("events", events, "each row is one event")]


def _pairs(preview: Preview) -> list[Line]:
    """A user and an item on each line, with each user's lines together."""
    if len(preview.columns) != 2 or preview.has_header:
        return []
    (user, users), (item, items) = preview.columns.items()
    if pa.types.is_floating(users.type) or pa.types.is_floating(items.type):
        return []
    runs = len(pc.run_end_encode(users).values)
    if runs != preview.distinct(user) or preview.rows < 3 * runs or preview.distinct(item) <= 20:
        return []
    events = Line("events", {"item_field": item}, "in the file's order; is that so?")
    return [Line("user_id_field", user), events]


def _lists(preview: Preview) -> list[Line]:
    """A user and a list of ids in each row."""
    single = set(preview.single_valued)
    ids = [
        name
        for name, column in preview.columns.items()
        if name not in single and not pa.types.is_floating(leaf_type(column.type))
    ]
    items = next(filter(_ITEM.search, ids), None)
    user = _named(preview, _USER)
    if items and not user:
        user = _named(preview, ID_NAME)
    if not (ids and user):
        return []
    items = items or ids[0]
    lines = [
        Line("user_id_field", user),
        Line("features_to_consider", [items], "add any that run parallel"),
    ]
    values = preview.columns[items].flatten()
    if pa.types.is_integer(values.type) and pc.min(values).as_py() == 0:
        lines.append(Line("num_placeholder_tokens_map", {items: 1}, "frees 0 for padding"))
    return lines
