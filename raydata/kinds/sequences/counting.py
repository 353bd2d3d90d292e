"""Counts over stored histories: of their windows, their held-out events and their items."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.arrays import Ragged, ranges
from raydata.core.store.chunks import ChunkReader, Written
from raydata.core.store.shards import Shard, Shards
from raydata.formats.columns import array_of, lengths_of
from raydata.kinds.sequences.config import SequencesConfig
from raydata.kinds.sequences.content import HELD_OUT, SequenceContent, left_out_of

_COUNT = "count"
_LATER = "later"


class HistoryLayout(NamedTuple):
    """Where a split's items are in its stored rows. It is part of the keys of tasks."""

    field: str
    #: The tokens of each item.
    width: int
    #: How many of a row's last items belong to later splits.
    left_out: int

    @classmethod
    def of(cls, config: SequencesConfig, content: SequenceContent, split: str) -> "HistoryLayout":
        return cls(content["item_field"], content["width"], left_out_of(config, split))


def count_windows(rows: pa.Table, layout: HistoryLayout, stride: int) -> np.ndarray:
    """For each history, as many as it takes to label every item but the first.

    Windows end at the history's last item, `stride` items before that, and so on.
    """
    items = lengths_of(array_of(rows, layout.field)) // layout.width - layout.left_out
    return np.maximum(-(-(items - 1) // stride), 1)


def windows_by_chunk(
    layout: HistoryLayout, stride: int, shards: Shards, written: Written
) -> list[int]:
    tables = ChunkReader(shards, written).tables()
    return [int(count_windows(rows, layout, stride).sum()) for rows in tables]


def count_held_out(rows: pa.Table, content: SequenceContent, split: str) -> np.ndarray:
    """For each history of a later split by time, how many of its last events are in that split."""
    width = content["width"]
    lengths = lengths_of(array_of(rows, content["item_field"])) // width
    # An earlier store also counts events that were removed, such as those of unknown items.
    counts = np.minimum(array_of(rows, HELD_OUT).to_numpy(), lengths)
    if "time_split" not in content:  # an earlier release's store
        return np.asarray(counts)
    times = Ragged.from_arrow(rows[content["time_split"]["field"]])
    start = content["time_split"]["starts"][split]
    if times.values.dtype.kind != "f":  # dates are stored as whole seconds
        start = np.floor(start)
    return np.asarray(np.minimum(counts, times.where(times.values >= start).lengths // width))


class ItemCounts(NamedTuple):
    """One entry for each item of `train`, in the order of their tokens."""

    #: `[items, width]`.
    tokens: np.ndarray
    counts: np.ndarray
    #: The fewest items that follow it in a history. A window must be longer than that to show it.
    later: np.ndarray


def count_items(layout: HistoryLayout, shards: Shards, written: Written) -> ItemCounts:
    """How often each item occurs: what a model has met, and what to offer a stranger."""
    width = layout.width

    def of_chunk(rows: pa.Table) -> ItemCounts:
        histories = Ragged.from_arrow(rows[layout.field])
        lengths = histories.lengths // width - layout.left_out
        starts = np.zeros_like(lengths)
        tokens = histories.cut(starts, lengths * width).values.reshape(-1, width)
        later = np.repeat(lengths - 1, lengths) - ranges(starts, lengths)
        return join_counts([ItemCounts(tokens=tokens, counts=np.ones_like(later), later=later)])

    return join_counts(map(of_chunk, ChunkReader(shards, written).tables()))


def join_counts(parts: Iterable[ItemCounts]) -> ItemCounts:
    table = pa.concat_tables(map(_as_table, parts))
    digits = table.column_names[:-2]
    totals = table.group_by(digits).aggregate([(_COUNT, "sum"), (_LATER, "min")])
    totals = totals.sort_by([(digit, "ascending") for digit in digits])
    return ItemCounts(
        tokens=np.stack([totals[digit].to_numpy() for digit in digits], axis=1),
        counts=totals[f"{_COUNT}_sum"].to_numpy(),
        later=totals[f"{_LATER}_min"].to_numpy(),
    )


def _as_table(items: ItemCounts) -> pa.Table:
    digits = {str(level): column.astype(np.int64) for level, column in enumerate(items.tokens.T)}
    return pa.table(digits | {_COUNT: items.counts, _LATER: items.later})


def put_counts(shards: Shards, items: ItemCounts) -> Shard:
    return shards.put_arrays(**items._asdict())


def read_counts(shards: Shards, file: Shard) -> ItemCounts:
    return ItemCounts(**shards.arrays(file))


def write_counts(layout: HistoryLayout, shards: Shards, written: Written) -> Shard:
    return put_counts(shards, count_items(layout, shards, written))


class Popularity:
    """Items by their shares of the training events, the largest first.

    Args:
        ids: the users' ids of the items.
        counts: the events of each.
    """

    def __init__(self, ids: pa.Array, counts: np.ndarray) -> None:
        order = np.argsort(-counts, kind="stable")
        self.ids = ids.take(order)
        self.shares = counts[order] / counts.sum()
