"""The chunks that a reader has mapped, and rows taken from them by their addresses."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.arrays import offsets_of, ranges
from raydata.core.errors import StoreError

#: More than a rank's lanes touch at one time.
_MAPPED_CHUNKS = 384


class RowsInSlots(NamedTuple):
    """Those of some rows whose chunks are mapped and have one schema."""

    schema: pa.Schema
    #: For each of the rows its chunk's slot, or -1 if it is not among these.
    slots: np.ndarray


class _Runs(NamedTuple):
    """Ranges of an array's values, each in the chunk that is mapped in a slot."""

    slots: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def singles(self) -> "_Runs":
        """A run for each value."""
        if (self.lengths == 1).all():
            return self
        starts = ranges(self.starts, self.lengths)
        return _Runs(self.slots.repeat(self.lengths), starts, np.ones_like(starts))


def _count_buffers(kind: pa.DataType) -> int:
    """As many as `Array.buffers` lists."""
    members = (_count_buffers(kind.field(at).type) for at in range(kind.num_fields))
    return int(kind.num_buffers + sum(members))


class OpenChunks:
    """Opens a chunk once for all threads that hold it at the same time."""

    def __init__(self, root: str, open_chunk: Callable[[int], pa.Table]) -> None:
        self.root = root
        self._open_chunk = open_chunk
        self._tables = weakref.WeakValueDictionary[int, pa.Table]()
        self._lock = threading.Lock()

    def table(self, chunk: int) -> pa.Table:
        with self._lock:
            table = self._tables.get(chunk)
            if table is None:
                table = self._tables[chunk] = self._open_chunk(chunk)
            return table


class MappedChunks:
    """Keeps each chunk in a slot, until the slot is needed for another. For one thread at a time.

    Args:
        schema: has every column of the chunks.
    """

    def __init__(self, opened: OpenChunks, rows: np.ndarray, schema: pa.Schema) -> None:
        self.opened = opened
        self._rows = rows
        self._limit = min(_MAPPED_CHUNKS, len(rows))
        self._slot_of_chunk = np.full(len(rows), -1)
        #: What keeps the addresses valid, by chunk, the oldest first.
        self._tables: dict[int, pa.Table] = {}
        self._schemas: list[pa.Schema] = []
        self._schema_of_slot = np.zeros(self._limit, np.int64)
        #: `[buffer, slot]`: an address and a size, or zeros.
        self.buffers = np.zeros((sum(map(_count_buffers, schema.types)), self._limit, 2), np.int64)

    def map(self, chunks: np.ndarray) -> Iterator[RowsInSlots]:
        """Rows in these chunks, usually all at once. Each part is valid until the next is taken."""
        slots = self._slot_of_chunk.take(chunks)
        if len(self._schemas) == 1 and slots.min(initial=0) >= 0:
            yield RowsInSlots(self._schemas[0], slots)
            return
        needed = np.flatnonzero(np.bincount(chunks))
        for start in range(0, len(needed), self._limit):
            part = needed[start : start + self._limit]
            self._map_together(part)
            schemas = self._schema_of_slot[self._slot_of_chunk[part]]
            for number in np.unique(schemas).tolist():
                alike = part[schemas == number]
                slot_of_chunk = np.full(needed[-1] + 1, -1)
                slot_of_chunk[alike] = self._slot_of_chunk[alike]
                yield RowsInSlots(self._schemas[number], slot_of_chunk.take(chunks))

    def _map_together(self, chunks: np.ndarray) -> None:
        missing = chunks[self._slot_of_chunk[chunks] < 0].tolist()
        needed = set(chunks.tolist())
        spare = iter([chunk for chunk in self._tables if chunk not in needed])
        for chunk in missing:
            table = self.opened.table(chunk)
            self.require(table.num_rows == self._rows[chunk])
            slot = len(self._tables)
            if slot == self._limit:
                oldest = next(spare)
                slot = self._slot_of_chunk[oldest]
                self._slot_of_chunk[oldest] = -1
                del self._tables[oldest]
            self._tables[chunk] = table
            if table.schema not in self._schemas:
                self._schemas.append(table.schema)
            self._schema_of_slot[slot] = self._schemas.index(table.schema)
            buffers = [buffer for column in table.columns for buffer in column.chunk(0).buffers()]
            spans = [(buffer.address, buffer.size) if buffer else (0, 0) for buffer in buffers]
            self.buffers[:, slot] = 0
            self.buffers[: len(spans), slot] = spans
            self._slot_of_chunk[chunk] = slot

    def require(self, fits: bool) -> None:
        if not fits:
            raise StoreError(
                f"A chunk of {self.opened.root} does not hold the rows that its manifest "
                "describes. Run the ingest again."
            )

    def take(self, part: RowsInSlots, rows: np.ndarray, names: Sequence[str]) -> pa.Table:
        """The part's rows, with those of the named columns that its chunks have."""
        slots = part.slots
        if slots.min() < 0:
            rows = rows[slots >= 0]
            slots = slots[slots >= 0]
        runs = _Runs(slots, rows, np.ones_like(rows))
        wanted = set(names)
        columns = {}
        first_buffer = 0
        for field in part.schema:
            if field.name in wanted:
                columns[field.name] = self._array(field.type, first_buffer, runs)
            first_buffer += _count_buffers(field.type)
        return pa.table(columns or {"": pa.nulls(len(rows))})

    def _array(self, kind: pa.DataType, first_buffer: int, runs: _Runs) -> pa.Array:
        """Arrow's layout is a bitmap of the valid values, and then values or offsets into more."""
        count = int(runs.lengths.sum())
        if pa.types.is_null(kind):
            return pa.nulls(count)
        has_nulls = self.buffers[first_buffer, :, 1].any()
        buffers = [self._bits(first_buffer, runs) if has_nulls else None]
        members = None
        if pa.types.is_large_list(kind) or kind in (pa.large_string(), pa.large_binary()):
            slots, places, ones = runs.singles()
            pairs = self._bytes(first_buffer + 1, _Runs(slots, places, 2 * ones), 8).view(np.int64)
            starts = pairs[::2].copy()
            inner = _Runs(slots, starts, pairs[1::2] - starts)
            buffers.append(offsets_of(inner.lengths))
            if pa.types.is_large_list(kind):
                members = [self._array(kind.value_type, first_buffer + 2, inner)]
            else:
                buffers.append(self._bytes(first_buffer + 2, inner, 1))
        elif pa.types.is_boolean(kind):
            buffers.append(self._bits(first_buffer + 1, runs))
        else:
            buffers.append(self._bytes(first_buffer + 1, runs, kind.byte_width))
        wrapped = [None if buffer is None else pa.py_buffer(buffer) for buffer in buffers]
        return pa.Array.from_buffers(kind, count, wrapped, children=members)

    def _bytes(self, buffer: int, runs: _Runs, stride: int) -> np.ndarray:
        from raydata.core.store import gather  # an ingest does without the compiler

        size = int(runs.lengths.sum()) * stride
        self.require(size >= 0)
        out = np.empty(size, np.uint8)
        self.require(gather.copy_runs(self.buffers[buffer], *runs, stride, out))
        return out

    def _bits(self, buffer: int, runs: _Runs) -> np.ndarray:
        """A bitmap. A chunk that has none, since all its values are valid, gives ones."""
        slots, places, _ = runs.singles()
        has_bitmap = self.buffers[buffer, :, 1].take(slots) > 0
        places = places[has_bitmap]
        octets = self._bytes(buffer, _Runs(slots[has_bitmap], places >> 3, np.ones_like(places)), 1)
        bits = np.ones(len(slots), np.uint8)
        bits[has_bitmap] = octets >> (places & 7).astype(np.uint8) & 1
        return np.packbits(bits, bitorder="little")
