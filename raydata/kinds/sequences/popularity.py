"""How often each item occurs in `train`: what a model has met, and what to offer a stranger."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.arrays import Ragged, ranges
from raydata.core.store.chunks import ChunkReader, Written
from raydata.core.store.shards import Shard, Shards
from raydata.records.vocabulary import number_ids

_COUNT = "count"
_LATER = "later"


class ItemCounts(NamedTuple):
    """One entry for each item of `train`, in the order of their tokens."""

    #: `[items, width]`.
    tokens: np.ndarray
    counts: np.ndarray
    #: The fewest items that follow it in a history. A window must be longer than that to show it.
    later: np.ndarray


def count_items(
    field: str, width: int, left_out: int, shards: Shards, written: Written
) -> ItemCounts:
    """In these histories, without the last `left_out` items of each."""

    def of_chunk(rows: pa.Table) -> ItemCounts:
        histories = Ragged.from_arrow(rows[field])
        lengths = histories.lengths // width - left_out
        starts = np.zeros_like(lengths)
        tokens = histories.cut(starts, lengths * width).values.reshape(-1, width)
        later = np.repeat(lengths - 1, lengths) - ranges(starts, lengths)
        return join_counts([ItemCounts(tokens, np.ones_like(later), later)])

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


def write_counts(field: str, width: int, left_out: int, shards: Shards, written: Written) -> Shard:
    return put_counts(shards, count_items(field, width, left_out, shards, written))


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

    def ranks(self, ids: pa.Array) -> np.ndarray:
        """A tie takes the mean of its ranks, and an item that `train` lacks has infinity."""
        places = number_ids(ids, self.ids)
        ahead = np.searchsorted(-self.shares, -self.shares[places], "left")
        ahead_or_tied = np.searchsorted(-self.shares, -self.shares[places], "right")
        return np.where(places >= 0, (ahead + ahead_or_tied + 1) / 2, np.inf)
