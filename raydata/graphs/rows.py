"""An array of any length, stored as shards of consecutive rows."""

import functools
from collections.abc import Iterable, Iterator
from typing import TypedDict

import numpy as np

from raydata.core.ragged import offsets_of
from raydata.core.sorting import sort_into_bins
from raydata.core.store.shards import Shard, Shards

CHUNK_BYTES = 16 << 20


class RowChunk(TypedDict):
    file: Shard
    dtype: str
    shape: list[int]


#: A stored array. It has one chunk even if it is empty.
Chunks = list[RowChunk]


class RowsWriter:
    def __init__(self, shards: Shards, max_rows: int | None = None) -> None:
        self._shards, self._max_rows = shards, max_rows
        self._pending: list[np.ndarray] = []
        self._chunks: Chunks = []

    def add(self, rows: np.ndarray) -> None:
        self._pending.append(rows)
        limit = self._max_rows or max(1, CHUNK_BYTES // max(rows[:1].nbytes, 1))
        if (count := sum(map(len, self._pending))) >= limit:
            joined, full = self._join(), count - count % limit
            for start in range(0, full, limit):
                self._write(joined[start : start + limit])
            self._pending = [joined[full:].copy()]

    def _join(self) -> np.ndarray:
        filled = [rows for rows in self._pending if len(rows)] or self._pending[:1]
        return filled[0] if len(filled) == 1 else np.concatenate(filled)

    def _write(self, rows: np.ndarray) -> None:
        file = self._shards.put_arrays(rows=rows)
        self._chunks.append({"file": file, "dtype": rows.dtype.name, "shape": list(rows.shape)})

    def finish(self) -> Chunks:
        if self._pending and (len(rest := self._join()) or not self._chunks):
            self._write(rest)
        return self._chunks


def put_rows(shards: Shards, blocks: Iterable[np.ndarray], max_rows: int | None = None) -> Chunks:
    writer = RowsWriter(shards, max_rows)
    for block in blocks:
        writer.add(block)
    return writer.finish()


def row_count(chunks: Chunks) -> int:
    return sum(chunk["shape"][0] for chunk in chunks)


class Rows:
    """Reads a stored array. A task that passes over it once leaves `keep_mapped` off."""

    def __init__(self, shards: Shards, chunks: Chunks, keep_mapped: bool = False) -> None:
        self._shards, self._chunks = shards, chunks
        self.starts = offsets_of(np.array([chunk["shape"][0] for chunk in chunks], np.int64))
        self.dtype = np.result_type(*{chunk["dtype"] for chunk in chunks})
        self.row_shape = tuple(chunks[0]["shape"][1:])
        self.chunk = functools.lru_cache(4096 if keep_mapped else 0)(self._chunk)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def _chunk(self, number: int) -> np.ndarray:
        return self._shards.arrays(self._chunks[number]["file"])["rows"]

    def blocks(self) -> Iterator[np.ndarray]:
        for number in range(len(self._chunks)):
            yield self.chunk(number).astype(self.dtype, copy=False)

    def read(self) -> np.ndarray:
        return np.concatenate(list(self.blocks()))

    def take(self, indices: np.ndarray) -> np.ndarray:
        if len(self._chunks) == 1:
            return self.chunk(0).take(indices, axis=0)
        taken = np.empty((len(indices), *self.row_shape), self.dtype)
        for number, places in group_by_range(indices, self.starts):
            taken[places] = self.chunk(number).take(indices[places] - self.starts[number], axis=0)
        return taken

    def take_sorted(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """The same for ascending indices, a chunk at a time."""
        bounds = np.searchsorted(indices, self.starts)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            own = indices[bounds[number] : bounds[number + 1]] - self.starts[number]
            yield self.chunk(number).take(own, axis=0).astype(self.dtype, copy=False)


def group_by_range(values: np.ndarray, starts: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """For each range `[starts[i], starts[i + 1])` that holds values: `i`, and where they are."""
    order, bounds = sort_into_bins(np.searchsorted(starts, values, "right") - 1, len(starts) - 1)
    for number in np.flatnonzero(np.diff(bounds)).tolist():
        yield number, order[bounds[number] : bounds[number + 1]]
