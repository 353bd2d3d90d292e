"""Reading a few rows of large shards, with remote ranges checked against damage.

A shard is mapped if it is local, or if the node cache has room to spare. Any other is read by
range: samples come in random order, so a cache that evicted would fetch a shard for each of them.

A shard's name vouches only for the whole of it. So a shard that is read in parts has a file with
the CRC-32 of each of its blocks. That file is only a short cut: if it is absent, or a block does
not match it, the whole shard is fetched and checked, and the file is made again from that.
"""

import contextlib
import functools
import math
import mmap
import threading
import zlib
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError, StorageError
from raydata.core.io import node_cache, storage
from raydata.core.store.shards import BLOCK_CHECKSUMS, Shard, Shards, arrays_of, cached
from raydata.core.threads import map_in_threads

REQUESTS_AT_ONCE = 16
#: A shard of no more bytes is one block, and needs no checksums.
_SMALL_BYTES = 64 << 10
_MIN_BLOCK_BYTES = 4 << 10
_MAX_BLOCKS = 4096
#: Blocks that lie no further apart share a request.
_GAP_BYTES = 16 << 10
_CHECKSUM_TYPE = np.dtype("<u4")

# What one reader holds.
_RECENT_BYTES = 32 << 20
_KNOWN_SHARDS = 4096
_OPEN_FILES = 256
_WHOLE_FETCHES_AT_ONCE = 4

#: A mapped file keeps its space on the disk even when the node's cache has let it go.
_MAPPED_COPIES = 32
#: In an Arrow file: the magic at its start, and the marker and the length before each message.
_PREFIX_BYTES = 8


def put_for_ranges(shards: Shards, data: storage.Bytes, suffix: str) -> Shard:
    """Write a shard that will be read in parts."""
    shard = shards.put_bytes(data, suffix)
    if shard["bytes"] > _SMALL_BYTES:
        storage.write_bytes(_checksums_uri(shards, shard), _checksums_of(data).tobytes())
    return shard


def _checksums_uri(shards: Shards, shard: Shard) -> str:
    return storage.join(shards.root, BLOCK_CHECKSUMS, shard["shard"])


def _block_bytes(size: int) -> int:
    if size <= _SMALL_BYTES:
        return _SMALL_BYTES
    return max(_MIN_BLOCK_BYTES, math.ceil(size / _MAX_BLOCKS))


def _split(data: storage.Bytes, block_bytes: int) -> list[memoryview]:
    view = memoryview(data).cast("B")
    return [view[start : start + block_bytes] for start in range(0, len(view), block_bytes)]


def _checksums_of(data: storage.Bytes) -> np.ndarray:
    blocks = _split(data, _block_bytes(len(data)))
    return np.fromiter(map(zlib.crc32, blocks), _CHECKSUM_TYPE)


class _RecentBlocks:
    """The blocks that were used last, by their shard's name and their number."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def find(self, name: str, numbers: Iterable[int]) -> dict[int, bytes]:
        with self._lock:
            held = [number for number in numbers if (name, number) in self._blocks]
            for number in held:
                self._blocks.move_to_end((name, number))
            return {number: self._blocks[name, number] for number in held}

    def add(self, name: str, blocks: dict[int, bytes]) -> None:
        with self._lock:
            for number, block in blocks.items():
                self._bytes += len(block) - len(self._blocks.get((name, number), b""))
                self._blocks[name, number] = block
            while self._bytes > _RECENT_BYTES:
                self._bytes -= len(self._blocks.popitem(last=False)[1])


class _Checksums:
    """Those of one shard's blocks. Threads take its lock, so that one fetches for all."""

    def __init__(self, shards: Shards, shard: Shard) -> None:
        self.lock = threading.Lock()
        self._shards = shards
        self._shard = shard
        self._values: np.ndarray | None = None

    def read(self) -> np.ndarray | None:
        size = self._shard["bytes"]
        if self._values is None and size > _SMALL_BYTES:
            data = node_cache.read_note(self._shard["shard"]) or self._read_from_store()
            if len(data) == math.ceil(size / _block_bytes(size)) * _CHECKSUM_TYPE.itemsize:
                self._values = np.frombuffer(data, _CHECKSUM_TYPE)
        return self._values

    def _read_from_store(self) -> bytes:
        try:
            return storage.read_bytes(_checksums_uri(self._shards, self._shard))
        except (FileNotFoundError, StorageError):  # some buckets deny a file that is absent
            return b""

    def learn(self, whole: storage.Bytes) -> None:
        """Leave them for other readers: in the store, or on this node if that is read-only."""
        values = _checksums_of(whole)
        known = self._values is not None and np.array_equal(values, self._values)
        if known or len(whole) <= _SMALL_BYTES:
            return
        self._values = values
        try:
            storage.write_bytes(_checksums_uri(self._shards, self._shard), values.tobytes())
        except (StorageError, ConfigError):
            node_cache.write_note(self._shard["shard"], values.tobytes())


class RangeReader:
    """Reads parts of a store's shards. Several threads may use it at once."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._recent = _RecentBlocks()
        self._checksums = cached(functools.partial(_Checksums, shards), _KNOWN_SHARDS)
        self._open = functools.lru_cache(_OPEN_FILES)(storage.Reader)
        self._whole_fetches = threading.Semaphore(_WHOLE_FETCHES_AT_ONCE)

    def read(self, shard: Shard, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """The bytes of each span, which is a start and a stop."""
        block_bytes = _block_bytes(shard["bytes"])
        covers = [
            range(start // block_bytes, math.ceil(stop / block_bytes)) if start < stop else range(0)
            for start, stop in spans
        ]
        blocks = self._blocks(shard, sorted(set().union(*covers)))
        parts = []
        for (start, stop), numbers in zip(spans, covers, strict=True):
            skipped = start % block_bytes
            joined = b"".join(blocks[number] for number in numbers)
            parts.append(joined[skipped : skipped + stop - start])
        return parts

    def _blocks(self, shard: Shard, numbers: list[int]) -> dict[int, bytes]:
        blocks = self._recent.find(shard["shard"], numbers)
        lacking = [number for number in numbers if number not in blocks]
        if not lacking:
            return blocks
        checksums = self._checksums(shard)
        with checksums.lock:
            expected = checksums.read()
            if expected is None:
                return blocks | self._from_whole(shard, lacking, checksums)
        fetched = self._from_ranges(shard, lacking, expected)
        if fetched is None:
            self._open.cache_clear()  # the file may be another by now
            with checksums.lock:
                fetched = self._from_whole(shard, lacking, checksums)
        return blocks | fetched

    def _from_ranges(
        self, shard: Shard, numbers: list[int], expected: np.ndarray
    ) -> dict[int, bytes] | None:
        """None if the file is gone, or a block does not match."""
        block_bytes = _block_bytes(shard["bytes"])
        gaps = (np.diff(numbers) - 1) * block_bytes
        runs = np.split(np.array(numbers), 1 + np.flatnonzero(gaps > _GAP_BYTES))
        requests = [range(run[0], run[-1] + 1) for run in runs]
        uri = self._shards.uri(shard["shard"])

        def fetch(request: range) -> bytes:
            return file.read_at(request.start * block_bytes, len(request) * block_bytes)

        try:
            file = self._open(uri)
            answers = map_in_threads(fetch, requests, REQUESTS_AT_ONCE, "raydata-ranges")
        except FileNotFoundError:
            return None
        except StorageError:
            self._open.cache_clear()  # a file that has failed stays so
            raise
        blocks: dict[int, bytes] = {}
        for request, answer in zip(requests, answers, strict=True):
            parts = _split(answer, block_bytes)
            if list(map(zlib.crc32, parts)) != expected[request.start : request.stop].tolist():
                return None
            blocks.update(zip(request, map(bytes, parts), strict=True))
        self._recent.add(shard["shard"], blocks)
        return blocks

    def _from_whole(
        self, shard: Shard, numbers: list[int], checksums: _Checksums
    ) -> dict[int, bytes]:
        with self._whole_fetches:
            whole = self._shards.download(shard)
            checksums.learn(whole)
            parts = _split(whole, _block_bytes(shard["bytes"]))
            blocks = {number: bytes(parts[number]) for number in numbers}
        self._recent.add(shard["shard"], blocks)
        return blocks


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
