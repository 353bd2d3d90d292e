"""Clips out of the cache."""

import functools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from raydata.core.io import storage
from raydata.core.store.shards import Shard, Shards
from raydata.media.crops import Crop, place
from raydata.video import cache
from raydata.video.catalog import Video
from raydata.video.config import VideoConfig


def _map_piece(shards: Shards, raw: bool, name: str, size_bytes: int) -> Any:
    shard = Shard(shard=name, bytes=size_bytes)
    return np.frombuffer(shards.buffer(shard), np.uint8) if raw else shards.arrays(shard)


class CacheReader:
    def __init__(self, shards: Shards, shape: list[Any], config: VideoConfig) -> None:
        self._shape, self._raw = shape, config.cache == "raw"
        self._at_clip_size = config.cache_size is None
        self._decoder: Any = None
        # A mapped file keeps its space on the disk even when the node's cache has let it go.
        remember = functools.lru_cache(1024 if storage.is_local(shards.root) else 8)
        self._open = remember(functools.partial(_map_piece, shards, self._raw))

    def fill(
        self, out: np.ndarray, video: Video, frames: np.ndarray, crops: Sequence[Crop]
    ) -> float:
        """As `decode_clip` would fill it. Returns the seconds spent reading."""
        started = time.perf_counter()
        pieces = self._pieces(video, frames)
        reading = time.perf_counter() - started
        size = cache.stored_size(self._shape, video.shown_size or ())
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

    def _pieces(self, video: Video, frames: np.ndarray) -> list[tuple[Any, dict[int, list[int]]]]:
        """The content of each piece that is needed, and the slots for each of its own frames."""
        assert video.cache is not None
        starts = [piece["start"] for piece in video.cache]
        owners = np.searchsorted(starts, frames, "right") - 1
        wanted: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for slot, (owner, frame) in enumerate(zip(owners.tolist(), frames.tolist(), strict=True)):
            wanted[owner][frame - starts[owner]].append(slot)
        return [
            (self._open(video.cache[owner]["shard"], video.cache[owner]["bytes"]), slots)
            for owner, slots in wanted.items()
        ]


def _raw_frames(
    pieces: list[tuple[Any, dict[int, list[int]]]], size: tuple[int, int]
) -> Iterator[tuple[np.ndarray, list[int]]]:
    for content, wanted in pieces:
        frames = content.reshape(-1, *size, 3)
        for number, slots in wanted.items():
            yield frames[number], slots
