"""Event logs into histories: scatter by user, prune to the k-core, then group each bucket."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import narrowest_integers, offsets_of, order_by
from raydata.core.errors import InputError
from raydata.core.order.positions import SPLITS
from raydata.core.store.chunks import decode_schema
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.shuffle import Spill, SpillSpan, SpillWriter, bin_count, gather, spans_of
from raydata.formats.columns import (
    TEXT,
    array_of,
    as_lists,
    as_scalars,
    as_text,
    has_long_ids,
    hash_values,
    ids_as_text,
    lengths_of,
    narrow_ids,
)
from raydata.formats.files import DataFile
from raydata.formats.options import find_column
from raydata.formats.values import DATE_TYPE
from raydata.kinds.sequences.config import EventsConfig, SequencesConfig
from raydata.kinds.sequences.content import HELD_OUT, IdColumns
from raydata.kinds.sequences.fields import Fields, exact_text
from raydata.kinds.sequences.memory import EarlierHistories, split_starts
from raydata.records.layouts import TASK_BYTES
from raydata.records.splits import (
    TRAIN,
    Splits,
    TimeSamples,
    as_times,
    sample_times,
    seconds_of,
    times_of_day,
)
from raydata.records.table import Blocks, RoleTable
from raydata.records.vocabulary import Vocabulary

#: Events are spilled into this many bins or more, so that a growing log keeps its spills.
_BINS = 1024
#: The code of each event's split, if a column gives it.
_SPLIT = "__split__"
_AS_TEXT = ".__text__"


class EventBucket(NamedTuple):
    """All events of some users, in the files of one split."""

    split: str
    spans: list[SpillSpan]


class _Scattered(TypedDict):
    files: list[Spill]
    counts: Counter[str]
    times: TimeSamples


@dataclass(frozen=True, kw_only=True)
class Grouping:
    """How a bucket of events becomes histories. All of it is JSON."""

    user: str
    item: str
    #: Without one, events keep the order of the files.
    time: str | None
    #: A column whose times of day are added to the dates in `time`.
    time_of_day: str | None = None
    by_item: bool
    k_core: int | None = None
    #: The items of the k-core.
    alive: Shard | None = None
    #: When each split after `train` begins, in seconds if the times are dates.
    starts: dict[str, float] | None = None

    def events(self, shards: Shards, spans: list[SpillSpan]) -> pa.Table:
        table = _from_spills(gather(shards, spans), self)
        if self.alive is not None:
            # It lists every spelling of the items that live on.
            alive = Vocabulary(array_of(shards.table(self.alive), "item"), match="exact")
            table = table.filter(alive.numbers(array_of(table, self.item)) >= 0)
        if self.k_core:
            users = array_of(table, self.user).dictionary_encode().indices.to_numpy()
            table = table.filter(np.bincount(users)[users] >= self.k_core)
        return table

    def histories(
        self, shards: Shards, bucket: EventBucket, *, in_order: bool
    ) -> Iterator[tuple[str, pa.Table]]:
        """Each split and its histories, whose events are in any order unless `in_order`."""
        if not bucket.spans:
            return
        table = self.events(shards, bucket.spans)
        if not table.num_rows:
            return
        by_column = _SPLIT in table.column_names
        names = [self.user, _SPLIT] if by_column else [self.user]
        if self.time and in_order:
            names += [self.time, self.item] if self.by_item else [self.time]
        table = table.take(order_by(*(sort_key(array_of(table, name)) for name in names)))
        if self.starts and self.time:
            codes = Splits.by_time(seconds_of(array_of(table, self.time)), self.starts)
        elif by_column:
            codes = array_of(table, _SPLIT).to_numpy()
        else:
            yield bucket.split, self._fold(table, None)
            return
        if by_column:
            table = table.drop_columns(_SPLIT)
        for code in np.flatnonzero(np.bincount(codes)).tolist():
            known = codes <= code
            held = None if code == TRAIN else codes[known] == code
            yield SPLITS[code], self._fold(table.filter(known), held)

    def _fold(self, table: pa.Table, held: np.ndarray | None) -> pa.Table:
        """A row for each run of one user's events. `held` marks the events that are held out."""
        runs = pc.run_end_encode(array_of(table, self.user), run_end_type=pa.int64())
        offsets = np.concatenate([[0], runs.run_ends.to_numpy()])
        columns = {
            name: pa.LargeListArray.from_arrays(offsets, _widened(array_of(table, name)))
            for name in table.column_names
            if name != self.user
        }
        histories = pa.table(columns | {self.user: _widened(runs.values)})
        if held is None:
            return histories
        counts = np.diff(offsets_of(held)[offsets])
        usable = counts > 0
        if self.starts:  # something must come before what is held out
            usable &= np.diff(offsets) > 1
        else:  # a user who is held out whole is labelled as in training
            counts[counts == np.diff(offsets)] = 0
        return histories.append_column(HELD_OUT, pa.array(counts)).filter(usable)


def sort_key(column: pa.Array) -> np.ndarray:
    """Numbers in the order of the values. Text goes by its length first, as integers would."""
    if column.null_count == len(column):
        return np.zeros(len(column), np.int64)
    if column.null_count:  # a request's rows without an event, whose place does not matter
        column = column.fill_null(column.drop_null()[0])
    if column.type == DATE_TYPE:
        return np.asarray(column.cast(pa.int64()).to_numpy())
    column = narrow_ids(column)
    if column.type != TEXT:
        return np.asarray(column.to_numpy(zero_copy_only=False))
    encoded = column.dictionary_encode()
    values = pa.table({"length": pc.binary_length(encoded.dictionary), "text": encoded.dictionary})
    order = pc.sort_indices(values, [(name, "ascending") for name in values.column_names])
    return np.argsort(order.to_numpy())[encoded.indices.to_numpy()]


def _bins_of(users: pa.Array, bins: int) -> np.ndarray:
    """The hash's lowest bits, turned round. So a bucket is a run of bins, at any number of them."""
    return _turned_round(bins)[hash_values(users) & np.uint64(bins - 1)]


@functools.cache
def _turned_round(count: int) -> np.ndarray:
    bits = count.bit_length() - 1
    return np.array([int(f"{number:0{bits}b}"[::-1], 2) for number in range(count)], np.int32)


class EventLog(NamedTuple):
    """A log whose events are spilled by user."""

    grouping: Grouping
    #: By the split that their files' names give, in the order of the files.
    spills: dict[str, list[Spill]]
    bucket_count: int
    counts: Counter[str]

    def buckets(self, first: int = 0, stop: int | None = None) -> list[EventBucket]:
        """Of each split's spills from `first` to `stop`. Some may have no events."""
        buckets = []
        for split, spills in self.spills.items():
            bins_in_each = (len(spills[0]["bin_rows"]) - 1) // self.bucket_count
            for first_bin in (_turned_round(self.bucket_count) * bins_in_each).tolist():
                spans = spans_of(spills[first:stop], first_bin, first_bin + bins_in_each)
                buckets.append(EventBucket(split, spans))
        return buckets


def scatter(
    config: SequencesConfig,
    events: EventsConfig,
    fields: Fields,
    table: RoleTable,
    earlier: EarlierHistories | None,
    run: Ingestion,
) -> EventLog:
    grouping = Grouping(
        user=fields.id_field,
        item=fields.name(events.item_field),
        time=events.time_field and fields.name(events.time_field),
        time_of_day=events.time_of_day_field and fields.name(events.time_of_day_field),
        by_item=events.tie_break == "item",
    )
    size = sum(map(_expanded_size, table.data.values()))
    num_buckets = bin_count(size, 2 * (config.task_bytes or TASK_BYTES))
    bins = max(num_buckets, _BINS)
    by_time = config.split == "time"
    work = functools.partial(_scatter, fields, grouping, bins, by_time)
    key = [fields.key(), vars(grouping), bins, by_time]
    results: list[tuple[str, _Scattered]] = table.map(
        "read events", work, key, version=5, group="events"
    )
    spills: dict[str, list[Spill]] = {}
    counts = Counter[str]()
    for split, result in results:
        if result["files"]:
            spills.setdefault(split, []).extend(result["files"])
        counts.update(result["counts"])
    counts["events_read"] = counts.pop("rows_read", 0)
    counts["events_filtered_out"] = counts.pop("rows_filtered_out", 0)
    log = EventLog(grouping, spills, num_buckets, counts)
    if events.k_core and spills:
        buckets = [bucket for bucket in log.buckets() if bucket.spans]
        grouping = replace(grouping, k_core=events.k_core)
        grouping = _k_core(grouping, buckets, run, counts, fields.is_declared(grouping.item))
    if by_time:
        samples = [sample for _, result in results for sample in result["times"]]
        grouping = replace(grouping, starts=split_starts(config, samples, earlier, run.shards))
    return log._replace(grouping=grouping)


def _expanded_size(data: DataFile) -> int:
    """Files that are compressed or binary are taken to hold four times their bytes."""
    return data.file.size * (4 if data.compression or not data.text else 1)


def _scatter(
    fields: Fields,
    grouping: Grouping,
    bins: int,
    by_time: bool,
    shards: Shards,
    split: str,
    blocks: Blocks,
) -> _Scattered:
    writer = SpillWriter(shards, bins)
    counts = Counter[str]()
    seconds = []
    for named_split, block in fields.blocks_by_split(blocks, split):
        rows = fields.prepare(block, counts)
        if not rows.num_rows:
            continue
        events = _tidy_events(rows, grouping, block.data, fields.is_request)
        if fields.split_column and split == "train" and not fields.is_request:
            codes = np.full(events.num_rows, SPLITS.index(named_split), np.int8)
            events = events.append_column(_SPLIT, pa.array(codes))
        writer.add(_to_spill(events, grouping), _bins_of(array_of(events, grouping.user), bins))
        if by_time and grouping.time:
            seconds.append(seconds_of(array_of(events, grouping.time)))
    return _Scattered(files=writer.finish(), counts=counts, times=sample_times(seconds))


def spill_histories(shards: Shards, histories: pa.Table, grouping: Grouping) -> list[Spill]:
    """As the events that `Grouping.histories` made them from, in one bin."""
    rows = np.repeat(np.arange(len(histories)), lengths_of(array_of(histories, grouping.item)))
    lists = histories.drop_columns(grouping.user)
    columns = {name: array_of(lists, name).flatten() for name in lists.column_names}
    columns[grouping.user] = array_of(histories, grouping.user).take(rows)
    writer = SpillWriter(shards, 1)
    writer.add(_to_spill(pa.table(columns), grouping), np.zeros(len(rows), np.int32))
    return writer.finish()


def event_columns(spill: Spill) -> frozenset[str]:
    return frozenset(name.removesuffix(_AS_TEXT) for name in decode_schema(spill["schema"]).names)


def _spilled_ids(name: str) -> IdColumns:
    return IdColumns(integers=name, text=f"{name}{_AS_TEXT}")


def _to_spill(events: pa.Table, grouping: Grouping) -> pa.Table:
    columns = dict(zip(events.column_names, events.columns, strict=True))
    for name in (grouping.user, grouping.item):
        if columns[name].type == TEXT:
            columns[name] = pa.nulls(events.num_rows, pa.int64())  # it keeps the field's place
            columns |= _spilled_ids(name).holding(array_of(events, name))
    for name, column in columns.items():
        if column.type == pa.int64() and not column.null_count:  # half as much to move and write
            numbers = column.to_numpy()
            columns[name] = numbers.astype(narrowest_integers(numbers), copy=False)
    return pa.table(columns)


def _widened(column: pa.Array) -> pa.Array:
    """As it was before it was spilled."""
    return column.cast(pa.int64()) if column.type == pa.int32() else column


def _from_spills(events: pa.Table, grouping: Grouping) -> pa.Table:
    for name in (grouping.user, grouping.item):
        columns = _spilled_ids(name)
        if columns.text in events.column_names:
            events = events.set_column(events.column_names.index(name), name, columns.read(events))
            events = events.drop_columns(columns.text)
    return events


def _tidy_ids(ids: pa.Array, name: str, data: DataFile) -> pa.Array:
    """Integers where they hash and sort as their text does, since they are many times faster."""
    narrow = ids if ids.type == pa.int64() else narrow_ids(exact_text(ids, name, data))
    return ids_as_text(ids) if has_long_ids(narrow) else narrow


def _tidy_events(table: pa.Table, grouping: Grouping, data: DataFile, is_request: bool) -> pa.Table:
    """In a request, a row without an item only names a user."""
    if data.format == "histories":  # an event for each item of a line
        items = as_lists(array_of(table, grouping.item))
        lines = np.repeat(np.arange(len(items)), lengths_of(items))
        others = table.drop_columns(grouping.item).take(lines)
        table = others.append_column(grouping.item, items.flatten())
    columns = {
        name: as_text(as_scalars(array_of(table, name), name, data.uri), name, data.uri)
        for name in table.column_names
    }
    item_column = find_column(grouping.item, table.column_names, data.uri, "item_field")
    is_event = columns[item_column].is_valid()
    if is_event.false_count and not is_request:
        raise _no_value(grouping.item, data)
    if grouping.time and is_event.true_count:
        time_column = find_column(grouping.time, table.column_names, data.uri, "time_field")
        times = columns[time_column]
        if pa.types.is_floating(times.type):
            times = pc.if_else(pc.is_nan(times), None, times)
        if times.null_count:
            event_times = times.filter(is_event)
            if event_times.null_count:
                raise _no_value(grouping.time, data)
            times = times.fill_null(event_times[0])
        times = as_times(times, grouping.time, data)
        if grouping.time_of_day:
            name = find_column(grouping.time_of_day, list(columns), data.uri, "time_of_day_field")
            times = _at_times_of_day(times, columns[name], is_event, name, data)
        columns[grouping.time] = times
    elif grouping.time:
        columns[grouping.time] = pa.nulls(table.num_rows)
    if grouping.time_of_day:
        columns.pop(grouping.time_of_day, None)
    ids = {name: _tidy_ids(columns[name], name, data) for name in (grouping.user, grouping.item)}
    return pa.table(columns | ids)


def _at_times_of_day(
    dates: pa.Array, column: pa.Array, is_event: pa.Array, name: str, data: DataFile
) -> pa.Array:
    if dates.type != DATE_TYPE:
        raise InputError(
            f"{data.uri}: `time_of_day_field` needs dates in `time_field`, which has numbers. "
            "Write them as in 2024-01-31."
        )
    durations = times_of_day(column)
    misfits = column.filter(pc.and_(is_event, durations.is_null()))
    if len(misfits):
        value = misfits[0].as_py()
        raise InputError(
            f"{data.place(name, value)}: {value!r} is no time of day. Write it as in 13:05:00."
        )
    return pc.coalesce(pc.add(dates, durations), dates)


def _no_value(column: str, data: DataFile) -> InputError:
    return InputError(
        f"{data.place(column, None)}: an event has no value. Fix it, or leave such rows out with "
        f"`filter: {column} is not None`."
    )


def _k_core(
    grouping: Grouping,
    buckets: list[EventBucket],
    run: Ingestion,
    counts: Counter[str],
    as_spelled: bool,
) -> Grouping:
    """A bucket holds all of its users' events, so only the counts of items cross between rounds."""
    while True:
        tasks = [Task(key=[vars(grouping), spans], input=spans) for _, spans in buckets]
        work = functools.partial(_count_items, grouping)
        files = run.map("k-core", work, tasks, version=1, runner="tasks")
        by_bucket = pa.concat_tables(map(run.shards.table, files))
        totals = by_bucket.group_by("item").aggregate([("count", "sum")])
        events = totals["count_sum"].to_numpy()
        spellings = array_of(totals, "item")
        if not as_spelled:
            numbers = Vocabulary.fit([spellings]).numbers(spellings)
            events = np.bincount(numbers, events)[numbers]
        alive = totals.filter(events >= grouping.k_core)
        if alive.num_rows == totals.num_rows:
            kept = pc.sum(totals["count_sum"], min_count=0).as_py()
            spilled = sum(span.rows for bucket in buckets for span in bucket.spans)
            counts["events_outside_k_core"] = spilled - kept
            return grouping
        items = alive.select(["item"]).sort_by("item")
        grouping = replace(grouping, alive=run.shards.put_table(items))


def _count_items(grouping: Grouping, shards: Shards, spans: list[SpillSpan]) -> Shard:
    counted = pc.value_counts(array_of(grouping.events(shards, spans), grouping.item))
    items, counts = counted.flatten()
    return shards.put_table(pa.table({"item": ids_as_text(items), "count": counts}))
