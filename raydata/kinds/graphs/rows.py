"""An array of any length, stored as shards of consecutive rows."""

import zlib
from collections.abc import Iterable, Iterator
from typing import NotRequired, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.arrays import offsets_of, sort_into_bins
from raydata.core.store.shards import Shard, Shards, decode_arrays, encode_arrays

CHUNK_BYTES = 16 << 20


class RowChunk(TypedDict):
    file: Shard
    dtype: str
    shape: list[int]
    #: What `index_rows` gives.
    index: NotRequired[Shard]


#: A stored array. It has one chunk even if it is empty.
Chunks = list[RowChunk]


def index_rows(data: pa.Buffer) -> dict[str, np.ndarray]:
    """Where in a chunk's file the rows start, and a checksum of each, for reading them singly."""
    rows = decode_arrays(data)["rows"]
    return {"start": np.array([rows.ctypes.data - data.address]), "checksums": checksums_of(rows)}


def checksums_of(rows: np.ndarray) -> np.ndarray:
    return np.fromiter((zlib.crc32(row.data) for row in rows), np.uint32, len(rows))


class RowsWriter:
    def __init__(self, shards: Shards, max_rows: int | None = None, indexed: bool = False) -> None:
        self._shards = shards
        self._max_rows = max_rows
        self._indexed = indexed
        self._pending: list[np.ndarray] = []
        self._chunks: Chunks = []

    def add(self, rows: np.ndarray) -> None:
        self._pending.append(rows)
        limit = self._max_rows or max(1, CHUNK_BYTES // max(rows[:1].nbytes, 1))
        if (count := sum(map(len, self._pending))) >= limit:
            joined = self._join()
            full = count - count % limit
            for start in range(0, full, limit):
                self._write(joined[start : start + limit])
            self._pending = [joined[full:].copy()]

    def _join(self) -> np.ndarray:
        filled = [rows for rows in self._pending if len(rows)] or self._pending[:1]
        return filled[0] if len(filled) == 1 else np.concatenate(filled)

    def _write(self, rows: np.ndarray) -> None:
        data = encode_arrays(rows=rows)
        file = self._shards.put_bytes(data, "arrow")
        self._chunks.append({"file": file, "dtype": rows.dtype.name, "shape": list(rows.shape)})
        if self._indexed:
            self._chunks[-1]["index"] = self._shards.put_arrays(**index_rows(data))

    def finish(self) -> Chunks:
        if self._pending and (len(rest := self._join()) or not self._chunks):
            self._write(rest)
        return self._chunks


def put_rows(
    shards: Shards, blocks: Iterable[np.ndarray], max_rows: int | None = None, indexed: bool = False
) -> Chunks:
    writer = RowsWriter(shards, max_rows, indexed)
    for block in blocks:
        writer.add(block)
    return writer.finish()


def row_count(chunks: Chunks) -> int:
    return sum(chunk["shape"][0] for chunk in chunks)


class Rows:
    """Reads a stored array. It maps a chunk only while it uses it, as suits a task of ingest."""

    def __init__(self, shards: Shards, chunks: Chunks) -> None:
        self._shards = shards
        self._chunks = chunks
        self.starts = offsets_of(np.array([chunk["shape"][0] for chunk in chunks], np.int64))
        self.dtype = np.result_type(*{chunk["dtype"] for chunk in chunks})
        self.row_shape = tuple(chunks[0]["shape"][1:])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def chunk(self, number: int) -> np.ndarray:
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
        numbers = np.searchsorted(self.starts, indices, "right") - 1
        order, bounds = sort_into_bins(numbers, len(self._chunks))
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            places = order[bounds[number] : bounds[number + 1]]
            taken[places] = self.chunk(number).take(indices[places] - self.starts[number], axis=0)
        return taken

    def take_sorted(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """The same for ascending indices, a chunk at a time."""
        bounds = np.searchsorted(indices, self.starts)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            own = indices[bounds[number] : bounds[number + 1]] - self.starts[number]
            yield self.chunk(number).take(own, axis=0).astype(self.dtype, copy=False)
