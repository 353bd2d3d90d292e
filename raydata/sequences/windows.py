"""Sliding windows over a history. They end at its last item, `stride` before that, and so on."""

import numpy as np
import pyarrow as pa

from raydata.core.store.chunks import ChunkReader, Written
from raydata.core.store.shards import Shards
from raydata.formats.columns import array_of, lengths_of

#: How many windows of its history come after this one.
WINDOW = "__window__"


def count_windows(rows: pa.Table, field: str, width: int, left_out: int, stride: int) -> np.ndarray:
    """For each history, as many as it takes to label every item but the first."""
    items = lengths_of(array_of(rows, field)) // width - left_out
    return np.maximum(-(-(items - 1) // stride), 1)


def windows_by_chunk(
    field: str, width: int, left_out: int, stride: int, shards: Shards, written: Written
) -> list[int]:
    tables = ChunkReader(shards, written).tables()
    return [int(count_windows(rows, field, width, left_out, stride).sum()) for rows in tables]
