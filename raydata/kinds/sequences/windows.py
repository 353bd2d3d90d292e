"""Sliding windows over a history. They end at its last item, `stride` before that, and so on."""

import numpy as np
import pyarrow as pa

from raydata.core.arrays import Ragged
from raydata.core.store.chunks import ChunkReader, Written
from raydata.core.store.shards import Shards
from raydata.formats.columns import array_of, lengths_of
from raydata.kinds.sequences.content import SequenceContent
from raydata.kinds.sequences.histories import HELD_OUT

#: How many windows of its history come after this one.
WINDOW = "__window__"


def count_windows(rows: pa.Table, field: str, width: int, left_out: int, stride: int) -> np.ndarray:
    """For each history, as many as it takes to label every item but the first."""
    items = lengths_of(array_of(rows, field)) // width - left_out
    return np.maximum(-(-(items - 1) // stride), 1)


def count_held_out(rows: pa.Table, content: SequenceContent, split: str) -> np.ndarray:
    """For each history of a later split by time, how many of its last events are in that split."""
    width = content["width"]
    lengths = lengths_of(array_of(rows, content["item_field"])) // width
    # The stored number includes events that were removed later, such as those of unknown items.
    counts = np.minimum(array_of(rows, HELD_OUT).to_numpy(), lengths)
    if "time_split" not in content:  # an earlier release's store
        return np.asarray(counts)
    times = Ragged.from_arrow(rows[content["time_split"]["field"]])
    start = content["time_split"]["starts"][split]
    if times.values.dtype.kind != "f":  # dates are stored as whole seconds
        start = np.floor(start)
    return np.asarray(np.minimum(counts, times.where(times.values >= start).lengths // width))


def windows_by_chunk(
    field: str, width: int, left_out: int, stride: int, shards: Shards, written: Written
) -> list[int]:
    tables = ChunkReader(shards, written).tables()
    return [int(count_windows(rows, field, width, left_out, stride).sum()) for rows in tables]
