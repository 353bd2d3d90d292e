"""Event logs into histories: scatter by user, prune to the k-core, then group each bucket."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import ConfigError, InputError
from raydata.core.order.hashing import below
from raydata.core.ragged import offsets_of
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.shuffle import Span, SpillWriter, bin_count, gather, spans_by_bin
from raydata.formats.columns import (
    TEXT,
    array_of,
    as_lists,
    as_scalars,
    as_text,
    hash_values,
    ids_as_text,
    lengths_of,
    narrow_ids,
)
from raydata.formats.dates import DATE_TYPE, parse_dates
from raydata.formats.files import DataFile
from raydata.formats.options import find_column
from raydata.formats.reading import TASK_BYTES, Reading, Tables
from raydata.sequences.config import EventsConfig, SequencesConfig
from raydata.sequences.fields import Fields
from raydata.sequences.histories import HELD_OUT

_TIME_SAMPLES = 4096
# Dates become seconds in a batch, but are ordered by their microseconds.
_MICROS = 10**6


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

    def events(self, shards: Shards, spans: list[Span]) -> pa.Table:
        table = gather(shards, spans)
        if self.alive is not None:
            alive = array_of(shards.table(self.alive), "item")
            table = table.filter(pc.is_in(table[self.item], alive))
        if self.k_core:
            users = array_of(table, self.user).dictionary_encode().indices.to_numpy()
            table = table.filter(np.bincount(users)[users] >= self.k_core)
        return table

    def histories(
        self, shards: Shards, group: str, spans: list[Span]
    ) -> Iterator[tuple[str, pa.Table]]:
        table = self.events(shards, spans)
        if not table.num_rows:
            return
        keys = _id_order(array_of(table, self.user))
        if self.time:
            keys.append(table[self.time])
            if self.by_item:
                keys += _id_order(array_of(table, self.item))
        keyed = pa.table(keys, names=[str(number) for number in range(len(keys))])
        table = table.take(
            pc.sort_indices(keyed, [(name, "ascending") for name in keyed.column_names])
        )
        if not (self.starts and self.time):
            yield group, self._fold(table, None)
            return
        seconds = _seconds(array_of(table, self.time))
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


def _id_order(ids: pa.Array) -> list[pa.Array]:
    """Shorter first, then alphabetical, which for integers is by value."""
    integers = narrow_ids(ids)
    return [integers] if integers.type != TEXT else [pc.binary_length(ids), ids]


def _seconds(times: pa.Array) -> np.ndarray:
    if times.type == DATE_TYPE:
        return np.asarray(times.cast(pa.int64()).to_numpy() / _MICROS)
    return np.asarray(times.to_numpy())


def scatter(
    config: SequencesConfig,
    log: EventsConfig,
    fields: Fields,
    reading: Reading,
    run: Ingestion,
    counts: Counter[str],
) -> tuple[Grouping, list[tuple[str, list[Span]]]]:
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
    work = functools.partial(_scatter, fields, grouping, buckets)
    results = reading.map(
        "read events", work, [fields.key(), vars(grouping), buckets], version=2, group="events"
    )
    spans = []
    for group in dict.fromkeys(group for group, _ in results):
        files = [file for own, result in results if own == group for file in result["files"]]
        spans += [(group, bucket) for bucket in spans_by_bin(files)]
    for _, result in results:
        counts.update(result["counts"])
    counts["events_read"] = counts.pop("rows_read", 0)
    if log.k_core:
        grouping = _k_core(replace(grouping, k_core=log.k_core), spans, run, counts)
    if config.split == "time":
        samples = [sample for _, result in results for sample in result["times"]]
        grouping = replace(grouping, starts=_split_times(config, samples))
    return grouping, spans


def _scatter(
    fields: Fields, grouping: Grouping, buckets: int, shards: Shards, _: str, tables: Tables
) -> dict[str, Any]:
    writer = SpillWriter(shards, buckets)
    counts = Counter[str]()
    seconds = [np.zeros(0)]
    for data, table in tables:
        if (table := fields.prepare(table, data, counts)).num_rows:
            table = _tidy_events(table, grouping, data)
            writer.add(table, below(hash_values(array_of(table, grouping.user)), buckets))
            if grouping.time:
                seconds.append(_seconds(array_of(table, grouping.time)))
    # Evenly spaced order statistics, each with the number of events that it stands for.
    times = np.sort(np.concatenate(seconds))
    bounds = np.unique(np.linspace(0, len(times), _TIME_SAMPLES + 1).astype(np.int64))
    samples = list(zip(times[bounds[:-1]].tolist(), np.diff(bounds).tolist(), strict=True))
    return {"files": writer.finish(), "counts": counts, "times": samples}


def _tidy_events(table: pa.Table, grouping: Grouping, data: DataFile) -> pa.Table:
    if data.format == "histories":  # an event for each item of a line
        items = as_lists(array_of(table, grouping.item))
        lines = np.repeat(np.arange(len(items)), lengths_of(items))
        others = table.drop_columns(grouping.item).take(lines)
        table = others.append_column(grouping.item, items.flatten())
    columns = {
        name: as_text(as_scalars(array_of(table, name), name, data.uri), name, data.uri)
        for name in table.column_names
    }
    for option, name in (("item_field", grouping.item), ("time_field", grouping.time)):
        if name and columns[find_column(name, table.column_names, data.uri, option)].null_count:
            raise InputError(f"{data.place(name, None)}: an event has no value. Fix or remove it.")
    if grouping.time and columns[grouping.time].type == TEXT:
        columns[grouping.time] = _clear_dates(columns[grouping.time], grouping.time, data)
    ids = {name: ids_as_text(columns[name]) for name in (grouping.user, grouping.item)}
    return pa.table(columns | ids)


def _clear_dates(times: pa.Array, name: str, data: DataFile) -> pa.Array:
    dates = parse_dates(times, day_first=True)
    unclear = pc.fill_null(pc.not_equal(dates, parse_dates(times, day_first=False)), True)
    if unclear.true_count:
        value = times.filter(unclear)[0].as_py()
        raise InputError(
            f"{data.place(name, value)}: {value!r} is not a number or a clear date. "
            "Write times as numbers, or as in 2024-01-31 12:00."
        )
    return dates


def _k_core(
    grouping: Grouping, buckets: list[tuple[str, list[Span]]], run: Ingestion, counts: Counter[str]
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
            counts["events_outside_k_core"] = counts["events_read"] - kept
            return grouping
        grouping = replace(
            grouping, alive=run.shards.put_table(alive.select(["item"]).sort_by("item"))
        )


def _count_items(grouping: Grouping, shards: Shards, spans: list[Span]) -> Shard:
    counted = pc.value_counts(array_of(grouping.events(shards, spans), grouping.item))
    return shards.put_table(pa.table(counted.flatten(), names=["item", "count"]))


def _split_times(config: SequencesConfig, samples: list[tuple[float, int]]) -> dict[str, float]:
    times, weights = np.array(sorted(samples)).reshape(-1, 2).T
    earlier = (np.cumsum(weights) - weights) / max(weights.sum(), 1)

    def start(given: float | datetime | None, ratio: float, ratio_after: float) -> float | None:
        if isinstance(given, datetime):
            return (given if given.tzinfo else given.replace(tzinfo=UTC)).timestamp()
        if given is not None or not ratio or not len(times):
            return given
        return float(times[min(np.searchsorted(earlier, 1 - ratio_after - 1e-12), len(times) - 1)])

    starts = {
        "val": start(config.val_start, config.val_ratio, config.val_ratio + config.test_ratio),
        "test": start(config.test_start, config.test_ratio, config.test_ratio),
    }
    found = {split: time for split, time in starts.items() if time is not None}
    if len(found) == 2 and found["val"] > found["test"]:
        raise ConfigError("`val_start` is after `test_start`. Swap them.")
    return found
