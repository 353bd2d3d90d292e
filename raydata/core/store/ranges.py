"""Ranges of remote shards, checked against damage.

A shard's name vouches only for the whole of it. So a shard that is read in parts has a file with
the CRC-32 of each of its blocks. That file is only a short cut: if it is absent, or a block does
not match it, the whole shard is fetched and checked, and the file is made again from that.
"""

import functools
import math
import threading
import zlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from raydata.core.errors import ConfigError, StorageError
from raydata.core.io import node_cache, storage
from raydata.core.store.shards import BLOCK_CHECKSUMS, Shard, Shards, cached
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


def put_for_ranges(shards: Shards, data: Any, suffix: str) -> Shard:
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


def _split(data: Any, block_bytes: int) -> list[memoryview]:
    view = memoryview(data).cast("B")
    return [view[start : start + block_bytes] for start in range(0, len(view), block_bytes)]


def _checksums_of(data: Any) -> np.ndarray:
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

    def learn(self, whole: Any) -> None:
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
