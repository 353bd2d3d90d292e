"""A shuffle through scratch files: writers sort rows into fine bins, and readers take runs."""

import itertools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raydata.core import sorting
from raydata.core.io import storage

BINS = 1024


@dataclass(frozen=True)
class Span:
    """Rows [start, stop) of a file that holds its columns one after another."""

    uri: str
    dtypes: dict[str, str]
    rows: int
    start: int
    stop: int


@dataclass(frozen=True)
class Spill:
    uri: str
    dtypes: dict[str, str]
    #: Where each bin starts.
    offsets: np.ndarray


def spill(folder: str, offsets: np.ndarray, **columns: np.ndarray) -> Spill:
    uri = storage.join(folder, uuid.uuid4().hex)
    storage.write_stream(uri, lambda stream: [stream.write(c) for c in columns.values()])
    return Spill(uri, {name: column.dtype.str for name, column in columns.items()}, offsets)


def runs_of_bins(
    spills: Sequence[Spill], limit: int, first: int, last: int
) -> list[tuple[int, int, list[Span]]]:
    """Bins [first, last) as runs of about `limit` rows: each run's bounds, and its spans."""
    totals = np.sum([one.offsets[first : last + 1] for one in spills], axis=0)
    count = max(1, -(-int(totals[-1] - totals[0]) // limit))
    cuts = first + np.searchsorted(totals, np.linspace(totals[0], totals[-1], count + 1)[1:-1])
    bounds = [first, *sorted(set(cuts.tolist()) - {first, last}), last]
    return [
        (low, high, [_span(one, low, high) for one in spills])
        for low, high in itertools.pairwise(bounds)
    ]


def _span(one: Spill, low: int, high: int) -> Span:
    return Span(one.uri, one.dtypes, *one.offsets[[-1, low, high]].tolist())


def gather(spans: Sequence[Span]) -> dict[str, np.ndarray]:
    total = sum(span.stop - span.start for span in spans)
    columns = {name: np.empty(total, dtype) for name, dtype in spans[0].dtypes.items()}
    filled = 0
    for span in (span for span in spans if span.stop > span.start):
        count, base = span.stop - span.start, 0
        with storage.Reader(span.uri) as reader:
            for column in columns.values():
                size = column.itemsize
                data = reader.read_at(base + span.start * size, count * size)
                column[filled : filled + count] = np.frombuffer(data, column.dtype)
                base += span.rows * size
        filled += count
    return columns


def pack(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    """Pairs of node numbers as single keys that sort as the pairs do."""
    keys = high.astype(np.int64)
    keys <<= 32
    keys |= low
    return keys


def unpack(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (keys >> 32).astype(np.int32), keys.astype(np.int32)


def order_by(*columns: np.ndarray) -> np.ndarray:
    """A stable order by the first column, then the second, and so on."""
    count = len(columns[0])
    if not count or any(column.dtype.kind not in "iu" for column in columns):
        return np.lexsort(columns[::-1])
    lows = [int(column.min()) for column in columns]
    widths = [(int(c.max()) - low).bit_length() for c, low in zip(columns, lows, strict=True)]
    if sum(widths) + count.bit_length() > 63:
        return np.lexsort(columns[::-1])
    # Sorting values is several times faster than sorting indices, so the index joins the value.
    keys = np.zeros(count, np.int64)
    for column, low, width in zip(columns, lows, widths, strict=True):
        keys <<= width
        keys += column
        keys -= low
    keys <<= count.bit_length()
    keys |= np.arange(count)
    sorting.sort(keys, ordered_bits=count.bit_length())
    keys &= (1 << count.bit_length()) - 1
    return keys
