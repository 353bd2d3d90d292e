"""Scattered rows of a stored array, batch after batch."""

import functools
import math
import threading
from collections import Counter

import numpy as np

from raydata.core.errors import StoreError
from raydata.core.io import node_cache, storage
from raydata.core.store.shards import Shards
from raydata.core.threads import map_in_threads
from raydata.kinds.graphs.graph import Chunks, Rows, checksums_of, index_rows
from raydata.kinds.graphs.sample import kernels
from raydata.kinds.graphs.sample.neighbours import group_by_range

#: With this many requests at once, one takes about as long as these bytes of a whole chunk.
_REQUESTS_AT_ONCE = 16
_REQUEST_BYTES = 64 << 10
#: Rows that lie no further apart share a request.
_GAP_BYTES = 4 << 10


class MappedRows(Rows):
    """Keeps the chunks that it has read mapped."""

    def __init__(self, shards: Shards, chunks: Chunks) -> None:
        super().__init__(shards, chunks)
        self._width = math.prod(self.row_shape)
        self._mapped: dict[int, np.ndarray] = {}

    def _words(self, rows: np.ndarray) -> np.ndarray:
        """As `[rows, width]` of plain integers, so that one kernel copies many types."""
        return rows.reshape(len(rows), self._width).view(f"u{self.dtype.itemsize}")

    def take(self, indices: np.ndarray) -> np.ndarray:
        taken = np.empty((len(indices), *self.row_shape), self.dtype)
        indices = indices.astype(np.int64, copy=False)
        self._fill(self._words(taken), indices, dict(group_by_range(indices, self.starts)))
        return taken

    def _fill(self, out: np.ndarray, indices: np.ndarray, places: dict[int, np.ndarray]) -> None:
        """`places` says for each chunk which of the indices lie in it."""
        for number, in_chunk in places.items():
            if number not in self._mapped:
                chunk = self.chunk(number).astype(self.dtype, copy=False)
                self._mapped[number] = self._words(chunk)
            kernels.copy_rows(self._mapped[number], self.starts[number], indices, in_chunk, out)


class CacheBudget:
    """What a store's features may take of the node cache. The other half is for its edges."""

    def __init__(self) -> None:
        self._bytes = node_cache.limit_bytes() // 2
        self._lock = threading.Lock()

    def claim(self, size: int) -> bool:
        with self._lock:
            fits = size <= self._bytes
            self._bytes -= size if fits else 0
            return fits


class RemoteRows(MappedRows):
    """Reads single rows from object storage, and keeps the chunks that are used most.

    A chunk is fetched whole once reading its rows has cost as much, if there is room. It is never
    given up for another: batches touch all chunks, so each would be evicted before its next use.
    """

    def __init__(self, shards: Shards, chunks: Chunks, budget: CacheBudget) -> None:
        super().__init__(shards, chunks)
        self._budget = budget
        self._spent = Counter[int]()
        self._lock = threading.Lock()
        self._index = functools.cache(self._read_index)

    def _fill(self, out: np.ndarray, indices: np.ndarray, places: dict[int, np.ndarray]) -> None:
        reads = []
        with self._lock:  # or each thread would fetch the same chunks
            for number in sorted(places, key=lambda number: -len(places[number])):
                in_chunk = places[number]
                if number in self._mapped or self._keeps(number, len(in_chunk)):
                    super()._fill(out, indices, {number: in_chunk})
                else:
                    self._index(number)
                    reads += self._plan(number, indices, in_chunk)

        def read(share: list[tuple[int, np.ndarray]]) -> None:
            open_file = functools.cache(storage.Reader)
            for number, in_chunk in share:
                reader = open_file(self._shards.uri(self._chunks[number]["file"]["shard"]))
                out[in_chunk] = self._read_rows(
                    reader, number, indices[in_chunk] - self.starts[number]
                )

        step = max(1, -(-len(reads) // _REQUESTS_AT_ONCE))
        shares = [reads[start : start + step] for start in range(0, len(reads), step)]
        map_in_threads(read, shares, _REQUESTS_AT_ONCE, "raydata-rows")

    def _keeps(self, number: int, rows: int) -> bool:
        chunk = self._chunks[number]
        size = chunk["file"]["bytes"]
        uri = self._shards.uri(chunk["file"]["shard"])
        self._spent[number] += rows * _REQUEST_BYTES
        worth_it = "index" not in chunk or self._spent[number] >= size or node_cache.has_copy(uri)
        return worth_it and self._budget.claim(size)

    def _read_index(self, number: int) -> dict[str, np.ndarray]:
        """Only the features that are stored by part have one. Any other chunk is read once."""
        chunk = self._chunks[number]
        if "index" in chunk:
            return self._shards.arrays(chunk["index"])
        return index_rows(self._shards.buffer(chunk["file"]))

    def _plan(
        self, number: int, indices: np.ndarray, places: np.ndarray
    ) -> list[tuple[int, np.ndarray]]:
        """For each request: the chunk, and the places of its rows in their stored order."""
        places = places[np.argsort(indices[places])]
        gaps = (np.diff(indices[places]) - 1) * self._width * self.dtype.itemsize
        cuts = 1 + np.flatnonzero(gaps > _GAP_BYTES)
        return [(number, nearby) for nearby in np.split(places, cuts)]

    def _read_rows(self, reader: storage.Reader, number: int, rows: np.ndarray) -> np.ndarray:
        index = self._index(number)
        dtype = np.dtype(self._chunks[number]["dtype"])
        first = int(rows[0])
        count = int(rows[-1] - rows[0]) + 1
        size = self._width * dtype.itemsize
        for _ in range(2):  # they may have been damaged on the way
            data = reader.read_at(int(index["start"][0]) + first * size, count * size)
            stretch = np.frombuffer(data.ljust(count * size), dtype).reshape(count, -1)
            fetched = stretch[rows - first]
            if np.array_equal(checksums_of(fetched), index["checksums"][rows]):
                return self._words(fetched.astype(self.dtype, copy=False))
        shard = self._chunks[number]["file"]["shard"]
        raise StoreError(self._shards.problem(shard) or f"{reader.uri} was misread. Run it again.")
