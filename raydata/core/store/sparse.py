"""The arrays of large shards, of which a sample needs a few rows.

A shard is mapped if it is local, or if the node cache has room to spare. Any other is read by
range: samples come in random order, so a cache that evicted would fetch a shard for each of them.
"""

import contextlib
import functools
import math
import mmap
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raydata.core.io import node_cache, storage
from raydata.core.store.ranges import RangeReader
from raydata.core.store.shards import Shard, Shards, arrays_of, cached

_KNOWN_SHARDS = 4096
#: A mapped file keeps its space on the disk even when the node's cache has let it go.
_MAPPED_COPIES = 32
#: In an Arrow file: the magic at its start, and the marker and the length before each message.
_PREFIX_BYTES = 8


@dataclass(frozen=True)
class RemoteArray:
    """An array that lies in a remote shard, from the byte `start` on."""

    reader: RangeReader
    shard: Shard
    start: int
    dtype: np.dtype
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(rows, return_inverse=True)
        runs = np.split(distinct, 1 + np.flatnonzero(np.diff(distinct) > 1))
        parts = self.slices([(int(run[0]), int(run[-1]) + 1) for run in runs])
        return np.asarray(np.concatenate(parts)[places])

    def slices(self, spans: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        row_shape = self.shape[1:]
        row_bytes = math.prod(row_shape) * self.dtype.itemsize
        byte_spans = [
            (self.start + start * row_bytes, self.start + stop * row_bytes) for start, stop in spans
        ]
        parts = self.reader.read(self.shard, byte_spans)
        return [
            np.frombuffer(part, self.dtype).reshape(stop - start, *row_shape)
            for part, (start, stop) in zip(parts, spans, strict=True)
        ]


StoredArray = np.ndarray | RemoteArray


def slices_of(array: StoredArray, spans: Sequence[tuple[int, int]]) -> list[np.ndarray]:
    """`array[start:stop]` for each span. They are read-only."""
    if isinstance(array, RemoteArray):
        return array.slices(spans)
    return [array[start:stop] for start, stop in spans]


class _NotOnNode(Exception):
    """Raised and not returned, so that the cache does not remember it."""


class _Remote:
    """What a reader knows of one remote shard."""

    def __init__(self) -> None:
        #: So that threads fetch it once between them.
        self.lock = threading.Lock()
        #: It has one chance of a place in the node cache, so it is fetched whole at most once.
        self.may_be_kept = True
        self.arrays: dict[str, RemoteArray] = {}


class SparseReader:
    """Opens shards from `put_for_ranges`: Arrow files of arrays, or else one array `bytes`."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        mapped = _KNOWN_SHARDS if storage.is_local(shards.root) else _MAPPED_COPIES
        self._map = cached(functools.partial(_map, shards), mapped)
        self._remote = cached(lambda shard: _Remote(), _KNOWN_SHARDS)
        self._ranges = RangeReader(shards)
        self._keeping = threading.Lock()

    def is_on_node(self, shard: Shard) -> bool:
        return _is_on_node(self._shards, shard["shard"])

    def arrays(self, shard: Shard) -> Mapping[str, StoredArray]:
        with contextlib.suppress(_NotOnNode):
            return self._map(shard)
        remote = self._remote(shard)
        with remote.lock:
            if remote.may_be_kept:
                self._keep_if_room(shard)
                remote.may_be_kept = False
            with contextlib.suppress(_NotOnNode):
                return self._map(shard)
            if not remote.arrays:
                remote.arrays = self._locate(shard)
            return remote.arrays

    def _keep_if_room(self, shard: Shard) -> None:
        with self._keeping:  # or all threads would take the same room
            if shard["bytes"] <= node_cache.spare_bytes():
                self._shards.buffer(shard)

    def _locate(self, shard: Shard) -> dict[str, RemoteArray]:
        """Arrow finds the arrays in a stand-in that has only the file's schema and batch header."""
        size = shard["bytes"]
        if not _is_arrow(shard["shard"]):
            return {"bytes": RemoteArray(self._ranges, shard, 0, np.dtype(np.uint8), (size,))}
        end = _PREFIX_BYTES
        for _ in ("schema", "batch"):
            (prefix,) = self._ranges.read(shard, [(end, end + _PREFIX_BYTES)])
            end += _PREFIX_BYTES + int.from_bytes(prefix[4:], "little")
        stand_in = mmap.mmap(-1, size)  # its untouched pages take no memory
        (stand_in[:end],) = self._ranges.read(shard, [(0, end)])
        buffer = pa.py_buffer(stand_in)
        batch = pa.ipc.open_stream(buffer[_PREFIX_BYTES:]).read_next_batch()
        return {
            name: RemoteArray(
                self._ranges, shard, array.ctypes.data - buffer.address, array.dtype, array.shape
            )
            for name, array in arrays_of(pa.Table.from_batches([batch])).items()
        }


def _is_arrow(name: str) -> bool:
    return name.endswith(".arrow")


def _is_on_node(shards: Shards, name: str) -> bool:
    return storage.is_local(shards.root) or node_cache.has_copy(shards.uri(name))


def _map(shards: Shards, shard: Shard) -> dict[str, np.ndarray]:
    if not _is_on_node(shards, shard["shard"]):
        raise _NotOnNode
    if _is_arrow(shard["shard"]):
        return shards.arrays(shard)
    return {"bytes": np.frombuffer(shards.buffer(shard), np.uint8)}
