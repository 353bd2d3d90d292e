"""Reading a column of arrays: one at a time, or a batch in one compiled pass over mapped blocks."""

import math
import threading
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import StoreError
from raydata.core.io import storage
from raydata.core.loader.tensors import Recycler
from raydata.core.store.array_columns import BFLOAT16, TEXT, TypedArray, blocks_of, field_of
from raydata.core.store.ranges import REQUESTS_AT_ONCE, SparseReader, slices_of
from raydata.core.store.shards import Shards
from raydata.core.threads import map_in_threads

#: Linux allows a process 65,530 mappings, and each column and thread has a reader.
_MAPPED_BLOCKS = 8192


class _MappedBlocks:
    """Blocks and their addresses. Whoever reads by address holds this, which keeps them mapped."""

    def __init__(self, count: int) -> None:
        self.buffers: list[pa.Buffer] = []
        #: For each block an address and a size, or zeros.
        self.spans = np.zeros((count, 2), np.int64)


class ArrayReader:
    """Reads the arrays of a column of cells. Several threads may use it at once.

    A `place` picks one of a row's arrays. A row that has only one gives it for every place.
    """

    def __init__(self, shards: Shards, cells: pa.Array | pa.ChunkedArray) -> None:
        self._shards = shards
        self._blocks, self._block_of_row = blocks_of(cells)
        self._starts = field_of(cells, "start")
        #: How many arrays each row has.
        self.counts = field_of(cells, "count")
        examples = {block.description: block for block in self._blocks}
        #: A block of each type and shape.
        self.layouts = list(examples.values())
        numbers = {description: number for number, description in enumerate(examples)}
        #: Its last entry is for the rows that have no block.
        self._layout_of_block = np.array([*(numbers[b.description] for b in self._blocks), -1])
        self.holds_text = any(layout.dtype == TEXT for layout in self.layouts)
        self._is_local = storage.is_local(shards.root)
        self._sparse = SparseReader(shards)
        self._mapped = _MappedBlocks(len(self._blocks))
        self._recycler = Recycler()
        self._lock = threading.Lock()

    def layouts_of(self, rows: np.ndarray | slice) -> np.ndarray:
        """Each row's place in `layouts`, or -1 if it has no value."""
        return np.asarray(self._layout_of_block[self._block_of_row[rows]])

    def of_row(self, row: int) -> TypedArray | None:
        """All of its arrays, as they are stored."""
        count = int(self.counts[row])
        return self._read(row, 0, count) if count else None

    def one(self, row: int, place: int) -> Any:
        """The value in one sample, of a row that has any."""
        values, dtype = self._read(row, place if self.counts[row] > 1 else 0, 1)
        return _finished(values.copy(), dtype)[0]

    def blank(self, layout: int) -> Any:
        if not self.layouts:
            return np.zeros(0, np.float32)
        block = self.layouts[layout]
        return _finished(np.zeros((1, *block.shape), block.held_as), block.dtype)[0]

    def take(self, rows: np.ndarray, places: np.ndarray) -> Any:
        """An array, a tensor of bfloat16 or a list of texts, for one row or more.

        It is None if the rows do not stack, since one has no value or another shape.
        """
        blocks = self._block_of_row.take(rows).astype(np.int64)
        layouts = self._layout_of_block.take(blocks)
        if layouts.min() < 0:
            return None
        if self.holds_text:
            return list(map(self.one, rows.tolist(), places.tolist()))
        if layouts.min() != layouts.max():
            return None
        layout = self.layouts[layouts[0]]
        starts = self._starts.take(rows)
        if places.any():
            starts += np.where(self.counts.take(rows) > 1, places, 0)
        with self._lock:
            out = self._recycler.empty((len(rows), *layout.shape), layout.held_as)
        if out.size:
            copy = self._gather if self._is_local else self._fetch
            copy(blocks, starts, out.reshape(len(out), -1).view(np.uint8))
        return _finished(out, layout.dtype)

    def _read(self, row: int, first: int, count: int) -> TypedArray:
        block = self._blocks[self._block_of_row[row]]
        size = math.prod(block.shape) * block.held_as.itemsize
        start = (int(self._starts[row]) + first) * size
        octets = self._sparse.arrays(block.file)["bytes"]
        (data,) = slices_of(octets, [(start, start + count * size)])
        self._require(len(data) == count * size)
        return TypedArray(data.view(block.held_as).reshape(count, *block.shape), block.dtype)

    def _gather(self, blocks: np.ndarray, starts: np.ndarray, out: np.ndarray) -> None:
        from raydata.core.store import gather  # deriving does without the compiler

        mapped = self._map(blocks)
        ones = np.ones_like(starts)
        size = out.shape[1]
        self._require(gather.copy_runs(mapped.spans, blocks, starts, ones, size, out.reshape(-1)))

    def _map(self, blocks: np.ndarray) -> _MappedBlocks:
        with self._lock:
            if len(self._mapped.buffers) > _MAPPED_BLOCKS:
                self._mapped = _MappedBlocks(len(self._blocks))
            mapped = self._mapped
            if len(mapped.buffers) == len(self._blocks):
                return mapped
            for number in set(blocks[mapped.spans[blocks, 1] == 0].tolist()):
                buffer = self._shards.buffer(self._blocks[number].file)
                mapped.buffers.append(buffer)
                mapped.spans[number] = buffer.address, buffer.size
            return mapped

    def _fetch(self, blocks: np.ndarray, starts: np.ndarray, out: np.ndarray) -> None:
        """From the node's cache, or else by ranges."""
        size = out.shape[1]

        def fetch(number: int) -> None:
            slots = np.flatnonzero(blocks == number)
            octets = self._sparse.arrays(self._blocks[number].file)["bytes"]
            spans = [(start * size, (start + 1) * size) for start in starts[slots].tolist()]
            for slot, data in zip(slots, slices_of(octets, spans), strict=True):
                self._require(len(data) == size)
                out[slot] = data

        map_in_threads(fetch, np.unique(blocks).tolist(), REQUESTS_AT_ONCE, "raydata-arrays")

    def _require(self, fits: bool) -> None:
        if not fits:
            raise StoreError(
                f"A shard of {self._shards.root} does not hold the arrays that a column "
                "describes. Derive or join the column again."
            )


def _finished(held: np.ndarray, dtype: str) -> Any:
    if dtype == TEXT:
        return [text.tobytes().rstrip(b"\0").decode() for text in held]
    if dtype == BFLOAT16:
        import torch

        return torch.from_numpy(held.view(np.int16)).view(torch.bfloat16)
    return held
