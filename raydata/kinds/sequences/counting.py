"""Counts over stored histories: of their windows, their held-out events and their items."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.arrays import Ragged, ranges
from raydata.core.store.chunks import ChunkReader, Written, only_columns
from raydata.core.store.shards import Shard, Shards
from raydata.formats.columns import array_of, lengths_of
from raydata.kinds.sequences.config import SequencesConfig
from raydata.kinds.sequences.content import HELD_OUT, FieldStats, SequenceContent, left_out_of

_COUNT = "count"
_LATER = "later"
_DENSE_TOKENS = 1 << 23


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


def count_items(
    layout: HistoryLayout, stats: FieldStats, shards: Shards, written: Written
) -> ItemCounts:
    """How often each item occurs: what a model has met, and what to offer a stranger."""
    tables = ChunkReader(shards, only_columns(written, [layout.field])).tables()
    histories = (Ragged.from_arrow(array_of(rows, layout.field)) for rows in tables)
    is_dense = not stats["float"] and 0 <= stats.get("min", -1) <= stats["max"] < _DENSE_TOKENS
    if layout.width == 1 and is_dense:
        return _count_by_token(histories, layout.left_out, stats["max"] + 1)
    return join_counts(_count_by_hash(chunk, layout) for chunk in histories)


def _count_by_token(chunks: Iterable[Ragged], left_out: int, size: int) -> ItemCounts:
    """In arrays that have a place for each token below `size`."""
    counts = np.zeros(size, np.int64)
    later = np.full(size, np.iinfo(np.int64).max)
    may_fall = np.ones(size, bool)
    for histories in chunks:
        tokens = histories.values.astype(np.intp)
        stops = histories.offsets[1:] - left_out
        held_out = ranges(stops, np.full(len(stops), left_out))
        np.add.at(counts, tokens, 1)
        np.subtract.at(counts, tokens[held_out], 1)
        # Most events are of items that have ended some history, and so need no closer look.
        last_items = tokens[stops[histories.lengths > left_out] - 1]
        later[last_items] = 0
        may_fall[last_items] = False
        is_open = may_fall.take(tokens)
        is_open[held_out] = False
        places = np.flatnonzero(is_open)
        following = stops[np.searchsorted(stops, places, "right")] - 1 - places
        np.minimum.at(later, tokens[places], following)
    seen = np.flatnonzero(counts)
    return ItemCounts(tokens=seen[:, None], counts=counts[seen], later=later[seen])


def _count_by_hash(histories: Ragged, layout: HistoryLayout) -> ItemCounts:
    """For semantic ids, and for ids that lie far apart."""
    width = layout.width
    lengths = histories.lengths // width - layout.left_out
    starts = np.zeros_like(lengths)
    tokens = histories.cut(starts, lengths * width).values.reshape(-1, width)
    later = np.repeat(lengths - 1, lengths) - ranges(starts, lengths)
    return join_counts([ItemCounts(tokens=tokens, counts=np.ones_like(later), later=later)])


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


def write_counts(
    layout: HistoryLayout, stats: FieldStats, shards: Shards, written: Written
) -> Shard:
    return put_counts(shards, count_items(layout, stats, shards, written))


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
