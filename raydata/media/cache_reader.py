"""Clips out of the cache."""

import functools
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from raydata.core.io import storage
from raydata.core.store.shards import Shard, Shards
from raydata.media import cache
from raydata.media.crops import Crop, place


def _map_piece(shards: Shards, raw: bool, name: str, size_bytes: int) -> Any:
    shard = Shard(shard=name, bytes=size_bytes)
    return np.frombuffer(shards.buffer(shard), np.uint8) if raw else shards.arrays(shard)


class Arena:
    """Memory that is used again after `release`, since the kernel would zero new pages."""

    def __init__(self) -> None:
        self._memory, self._used = np.empty(0, np.uint8), 0

    def frames(self, count: int, size: tuple[int, int]) -> np.ndarray:
        start, self._used = self._used, self._used + count * math.prod(size) * 3
        if self._used > len(self._memory):
            self._memory = np.empty(2 * self._used, np.uint8)  # earlier frames keep the old one
        return self._memory[start : self._used].reshape(count, *size, 3)

    def release(self) -> None:
        self._used = 0


class CacheReader:
    def __init__(self, shards: Shards, config: cache.Options) -> None:
        self._raw = config.cache == "raw"
        self._at_clip_size = config.cache_size is None
        self._decoder: Any = None
        # A mapped file keeps its space on the disk even when the node's cache has let it go.
        remember = functools.lru_cache(1024 if storage.is_local(shards.root) else 8)
        self._open = remember(functools.partial(_map_piece, shards, self._raw))

    def fill(
        self,
        out: np.ndarray,
        cell: list[dict[str, Any]],
        size: tuple[int, int],
        frames: np.ndarray,
        crops: Sequence[Crop],
    ) -> float:
        """As `decode_clip` would, from frames of `size`. Returns the seconds of reading."""
        started = time.perf_counter()
        pieces = self._pieces(cell, frames)
        reading = time.perf_counter() - started
        if self._raw and self._at_clip_size and all(crop.box is None for crop in crops):
            length = len(out) // len(crops)
            for pixels, slots in _raw_frames(pieces, size):
                for slot in slots:
                    place(out[slot], pixels, crops[slot // length])
            return reading
        from raydata.media import compact
        from raydata.media.geometry import Clips, Picture, as_frame

        clips = Clips(out, crops)
        if self._raw:
            for pixels, slots in _raw_frames(pieces, size):
                clips.put(Picture(as_frame(pixels)), slots)
            return reading
        self._decoder = self._decoder or compact.new_decoder()
        for content, wanted in pieces:
            numbers = sorted(wanted)
            decoded = compact.decode(self._decoder, content, numbers)
            for number, frame in zip(numbers, decoded, strict=True):
                clips.put(Picture(frame), wanted[number])
        return reading

    def _pieces(
        self, cell: list[dict[str, Any]], frames: np.ndarray
    ) -> list[tuple[Any, dict[int, list[int]]]]:
        """The content of each piece that is needed, and the slots for each of its own frames."""
        starts = [piece["start"] for piece in cell]
        owners = np.searchsorted(starts, frames, "right") - 1
        wanted: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for slot, (owner, frame) in enumerate(zip(owners.tolist(), frames.tolist(), strict=True)):
            wanted[owner][frame - starts[owner]].append(slot)
        return [
            (self._open(cell[owner]["shard"], cell[owner]["bytes"]), slots)
            for owner, slots in wanted.items()
        ]


def _raw_frames(
    pieces: list[tuple[Any, dict[int, list[int]]]], size: tuple[int, int]
) -> Iterator[tuple[np.ndarray, list[int]]]:
    for content, wanted in pieces:
        frames = content.reshape(-1, *size, 3)
        for number, slots in wanted.items():
            yield frames[number], slots
