"""Clips out of the cache."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata.core.store.ranges import SparseReader, StoredArray, slices_of
from raydata.core.store.shards import Shard, Shards
from raydata.media import cache
from raydata.media.crops import Crop, place


class _Piece(NamedTuple):
    arrays: Mapping[str, StoredArray]
    #: The slots of the clips that each of its wanted frames fills.
    slots: dict[int, list[int]]


class Arena:
    """Memory that is used again after `release`, since the kernel would zero new pages."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._used = 0

    def frames(self, count: int, size: tuple[int, int]) -> np.ndarray:
        start = self._used
        self._used = self._used + count * math.prod(size) * 3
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
        self._reader = SparseReader(shards)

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
        if self._raw:
            raw_frames = _raw_frames(pieces, size)
            reading = time.perf_counter() - started
            self._place_raw(out, raw_frames, crops)
            return reading
        from raydata.media import compact
        from raydata.media.geometry import Clips, Picture

        packets = [compact.packets_for(piece.arrays, piece.slots) for piece in pieces]
        reading = time.perf_counter() - started
        clips = Clips(out, crops)
        self._decoder = self._decoder or compact.new_decoder()
        for piece, piece_packets in zip(pieces, packets, strict=True):
            for number, frame in compact.decode(self._decoder, piece_packets, piece.slots):
                clips.put(Picture(frame), piece.slots[number])
        return reading

    def _place_raw(
        self, out: np.ndarray, frames: list[tuple[np.ndarray, list[int]]], crops: Sequence[Crop]
    ) -> None:
        if self._at_clip_size and all(crop.box is None for crop in crops):
            length = len(out) // len(crops)
            for pixels, slots in frames:
                for slot in slots:
                    place(out[slot], pixels, crops[slot // length])
            return
        from raydata.media.geometry import Clips, Picture, as_frame

        clips = Clips(out, crops)
        for pixels, slots in frames:
            clips.put(Picture(as_frame(pixels)), slots)

    def _pieces(self, cell: list[dict[str, Any]], frames: np.ndarray) -> list[_Piece]:
        """The pieces that hold these frames."""
        starts = [piece["start"] for piece in cell]
        owners = np.searchsorted(starts, frames, "right") - 1
        wanted: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for slot, (owner, frame) in enumerate(zip(owners.tolist(), frames.tolist(), strict=True)):
            wanted[owner][frame - starts[owner]].append(slot)
        pieces = []
        for owner, slots in wanted.items():
            shard = Shard(shard=cell[owner]["shard"], bytes=cell[owner]["bytes"])
            pieces.append(_Piece(self._reader.arrays(shard), slots))
        return pieces


def _raw_frames(pieces: list[_Piece], size: tuple[int, int]) -> list[tuple[np.ndarray, list[int]]]:
    """Each frame's pixels, and its slots."""
    frame_bytes = math.prod(size) * 3
    frames = []
    for piece in pieces:
        spans = [(number * frame_bytes, (number + 1) * frame_bytes) for number in piece.slots]
        parts = slices_of(piece.arrays["bytes"], spans)
        for pixels, slots in zip(parts, piece.slots.values(), strict=True):
            frames.append((pixels.reshape(*size, 3), slots))
    return frames
