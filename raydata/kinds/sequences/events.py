"""Event logs into histories: scatter by user, prune to the k-core, then group each bucket."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import offsets_of, order_by
from raydata.core.errors import InputError
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.shuffle import SpillSpan, SpillWriter, bin_count, gather, spans_of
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
from raydata.kinds.sequences.fields import Fields
from raydata.kinds.sequences.histories import HELD_OUT
from raydata.kinds.sequences.ids import places_in
from raydata.records.layouts import TASK_BYTES
from raydata.records.reading import Reading, Tables
from raydata.records.splits import as_times, sample_times, seconds_of, split_starts

#: Events are spilled into this many bins or more, so that a growing log keeps its spills.
_BINS = 1024
_AS_TEXT = ".__text__"


@dataclass(frozen=True, kw_only=True)
class Grouping:
    """How a bucket of events becomes histories. All of it is JSON."""

    user: str
    item: str
    #: Without one, events keep the order of the files.
    time: str | None
    by_item: bool
    k_core: int | None = None
    #: The items of the k-core.
    alive: Shard | None = None
    #: When each split after `train` begins, in seconds if the times are dates.
    starts: dict[str, float] | None = None

    def events(self, shards: Shards, spans: list[SpillSpan]) -> pa.Table:
        table = gather(shards, spans)
        for name in (self.user, self.item):
            if (text := name + _AS_TEXT) in table.column_names:
                ids = pc.coalesce(array_of(table, text), array_of(table, name).cast(TEXT))
                table = table.set_column(table.column_names.index(name), name, ids).drop_columns(
                    text
                )
        if self.alive is not None:
            alive = array_of(shards.table(self.alive), "item")
            table = table.filter(places_in(array_of(table, self.item), alive).is_valid())
        if self.k_core:
            users = array_of(table, self.user).dictionary_encode().indices.to_numpy()
            table = table.filter(np.bincount(users)[users] >= self.k_core)
        return table

    def histories(
        self, shards: Shards, group: str, spans: list[SpillSpan], *, in_order: bool
    ) -> Iterator[tuple[str, pa.Table]]:
        """Unless `in_order`, a history has the right events in any order."""
        table = self.events(shards, spans)
        if not table.num_rows:
            return
        names = [self.user]
        if self.time and in_order:
            names += [self.time, self.item] if self.by_item else [self.time]
        table = table.take(order_by(*(_sort_key(array_of(table, name)) for name in names)))
        if not (self.starts and self.time):
            yield group, self._fold(table, None)
            return
        seconds = seconds_of(array_of(table, self.time))
        starts = {"train": -np.inf, **self.starts}
        stops = [*self.starts.values(), np.inf]
        for (split, start), stop in zip(starts.items(), stops, strict=True):
            if (known := seconds < stop).any():
                held = None if split == "train" else seconds[known] >= start
                yield split, self._fold(table.filter(known), held)

    def _fold(self, table: pa.Table, held: np.ndarray | None) -> pa.Table:
        runs = pc.run_end_encode(array_of(table, self.user), run_end_type=pa.int64())
        offsets = np.concatenate([[0], runs.run_ends.to_numpy()])
        columns = {
            name: pa.LargeListArray.from_arrays(offsets, array_of(table, name))
            for name in table.column_names
        }
        histories = pa.table(columns | {self.user: runs.values})
        if held is None:
            return histories
        counts = np.diff(offsets_of(held)[offsets])
        # Something must be held out, and something must come before it.
        usable = (counts > 0) & (np.diff(offsets) > 1)
        return histories.append_column(HELD_OUT, pa.array(counts)).filter(usable)


def _sort_key(column: pa.Array) -> np.ndarray:
    """Numbers in the order of the values. Text goes by its length first, as integers would."""
    if column.null_count == len(column):
        return np.zeros(len(column), np.int64)
    if column.null_count:  # a request's rows without an event, whose place does not matter
        column = column.fill_null(column.drop_null()[0])
    if column.type == DATE_TYPE:
        return np.asarray(column.cast(pa.int64()).to_numpy())
    if (column := narrow_ids(column)).type != TEXT:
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


def scatter(
    config: SequencesConfig,
    log: EventsConfig,
    fields: Fields,
    reading: Reading,
    run: Ingestion,
    counts: Counter[str],
) -> tuple[Grouping, list[tuple[str, list[SpillSpan]]]]:
    """The buckets of each group, and how to turn one into histories."""
    grouping = Grouping(
        user=fields.id_field,
        item=fields.name(log.item_field),
        time=log.time_field and fields.name(log.time_field),
        by_item=log.tie_break == "item",
    )
    size = sum(
        d.file.size * (4 if d.compression or not d.text else 1) for d in reading.data.values()
    )
    buckets = bin_count(size, 2 * (config.task_bytes or TASK_BYTES))
    bins = max(buckets, _BINS)
    sampled = config.split == "time"
    work = functools.partial(_scatter, fields, grouping, bins, sampled)
    key = [fields.key(), vars(grouping), bins, sampled]
    results = reading.map("read events", work, key, version=3, group="events")
    spans = []
    for group in dict.fromkeys(group for group, _ in results):
        files = [file for own, result in results if own == group for file in result["files"]]
        for first in (_turned_round(buckets) * (bins // buckets)).tolist():
            if bucket := spans_of(files, first, first + bins // buckets):
                spans.append((group, bucket))
    for _, result in results:
        counts.update(result["counts"])
    counts["events_read"] = counts.pop("rows_read", 0)
    counts["events_filtered_out"] = counts.pop("rows_filtered_out", 0)
    if log.k_core and spans:
        grouping = _k_core(replace(grouping, k_core=log.k_core), spans, run, counts)
    if config.split == "time":
        samples = [sample for _, result in results for sample in result["times"]]
        ratios = (config.val_ratio, config.test_ratio)
        given = (config.val_start, config.test_start)
        grouping = replace(grouping, starts=split_starts(samples, ratios, given))
    return grouping, spans


def _scatter(
    fields: Fields,
    grouping: Grouping,
    bins: int,
    sampled: bool,
    shards: Shards,
    _: str,
    tables: Tables,
) -> dict[str, Any]:
    writer = SpillWriter(shards, bins)
    counts = Counter[str]()
    seconds = []
    for data, table in tables:
        if (table := fields.prepare(table, data, counts)).num_rows:
            table = _tidy_events(table, grouping, data, fields.is_request)
            writer.add(_to_spill(table, grouping), _bins_of(array_of(table, grouping.user), bins))
            if sampled and grouping.time:
                seconds.append(seconds_of(array_of(table, grouping.time)))
    return {"files": writer.finish(), "counts": counts, "times": sample_times(seconds)}


def _to_spill(table: pa.Table, grouping: Grouping) -> pa.Table:
    """Ids that are text go into a column of their own, so that spills never disagree on a type."""
    for name in (grouping.user, grouping.item):
        if (ids := array_of(table, name)).type == TEXT:
            table = table.set_column(
                table.column_names.index(name), name, pa.nulls(len(ids), pa.int64())
            )
            table = table.append_column(name + _AS_TEXT, ids)
    return table


def _tidy_ids(ids: pa.Array) -> pa.Array:
    """Integers where they hash and sort as their text does, since they are many times faster."""
    narrow = ids if ids.type == pa.int64() else narrow_ids(ids_as_text(ids))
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
        if times.null_count:
            if (event_times := times.filter(is_event)).null_count:
                raise _no_value(grouping.time, data)
            times = times.fill_null(event_times[0])
        columns[grouping.time] = as_times(times, grouping.time, data)
    elif grouping.time:
        columns[grouping.time] = pa.nulls(table.num_rows)
    ids = {name: _tidy_ids(columns[name]) for name in (grouping.user, grouping.item)}
    return pa.table(columns | ids)


def _no_value(column: str, data: DataFile) -> InputError:
    return InputError(f"{data.place(column, None)}: an event has no value. Fix or remove it.")


def _k_core(
    grouping: Grouping,
    buckets: list[tuple[str, list[SpillSpan]]],
    run: Ingestion,
    counts: Counter[str],
) -> Grouping:
    """A bucket holds all of its users' events, so only the counts of items cross between rounds."""
    while True:
        tasks = [Task([vars(grouping), spans], spans) for _, spans in buckets]
        work = functools.partial(_count_items, grouping)
        found = run.map("k-core", work, tasks, version=1, runner="tasks")
        totals = (
            pa.concat_tables(map(run.shards.table, found))
            .group_by("item")
            .aggregate([("count", "sum")])
        )
        alive = totals.filter(pc.greater_equal(totals["count_sum"], grouping.k_core))
        if alive.num_rows == totals.num_rows:
            kept = pc.sum(totals["count_sum"], min_count=0).as_py()
            spilled = sum(span.rows for _, spans in buckets for span in spans)
            counts["events_outside_k_core"] = spilled - kept
            return grouping
        grouping = replace(
            grouping, alive=run.shards.put_table(alive.select(["item"]).sort_by("item"))
        )


def _count_items(grouping: Grouping, shards: Shards, spans: list[SpillSpan]) -> Shard:
    counted = pc.value_counts(array_of(grouping.events(shards, spans), grouping.item))
    items, counts = counted.flatten()
    return shards.put_table(pa.table({"item": ids_as_text(items), "count": counts}))
