"""What chosen clips hold: their pixels, from the cache or their files, their sound and columns."""

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from raydata.core.cluster.isolation import Sandbox
from raydata.core.source import LoadStats
from raydata.kinds.video.catalog import Video, VideoCatalog
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.sound import ClipSounds
from raydata.media.cache import Arena, CacheReader, at_size, stored_size
from raydata.media.crops import Crop, cover_size
from raydata.records.batch_columns import BatchColumns

if TYPE_CHECKING:
    from raydata.kinds.video.store import VideoStore

#: Gives the memory for so many frames of a size.
Room = Callable[[int, tuple[int, int]], np.ndarray]


class Clip(NamedTuple):
    video: Video
    #: The video's row in its split's catalog.
    video_index: int
    clip_index: int
    crop_index: int
    frames: np.ndarray
    crop: Crop
    #: What chose its start, unless clips are evenly spaced.
    start_bits: int | None = None


class ClipReader:
    """It holds a decoder and memory, which all buckets of a pass share."""

    def __init__(self, store: "VideoStore", split: str) -> None:
        self._store = store
        self._split = split
        self.catalog = VideoCatalog(store, split)
        self.sandbox = Sandbox()
        self.arena = Arena()
        self._cache_shape = store.content["cache"]
        self._cache = None
        if store.config.cache != "none":
            self._cache = CacheReader(store.shards, store.config)

        self.sounds = None
        if store.config.wants_sound:
            self.sounds = ClipSounds(store, self.catalog, self.sandbox)

    @functools.cached_property
    def columns(self) -> BatchColumns:
        """Those that were joined or derived."""
        store = self._store
        columns = BatchColumns(store.shards, store.added_columns(self._split), store.config.keys)
        columns.require_counts(store.config.clips_per_video)
        return columns

    def is_cached(self, video: Video, config: VideoConfig) -> bool:
        """A video that has joined another bucket is not cached at that one's size."""
        if not (self._cache and video.cache):
            return False
        return video.cached_at is None or tuple(video.cached_at) == config.frame_size

    def is_loose_still(self, video: Video, config: VideoConfig) -> bool:
        """Whether it can be decoded in one call with other stills."""
        fits = config.clip_len == 1 and config.crop
        return bool(video.still) and fits and not self.is_cached(video, config)

    def read(
        self, config: VideoConfig, clips: list[Clip], room: Room, stats: LoadStats
    ) -> np.ndarray:
        """`[clips, frames, height, width, 3]`. The clips are of one video, or all loose stills."""
        started = time.perf_counter()
        catalog = self.catalog
        video = clips[0].video
        frames = np.concatenate([clip.frames for clip in clips])
        crops = [clip.crop for clip in clips]
        size = config.frame_size
        if not config.crop:
            size = cover_size(catalog.shown_size(video), size)
        if self.is_loose_still(video, config):
            stills = [clip.video for clip in clips]
            pixels, reading = catalog.decode_stills(self.sandbox, stills, size, crops)
        elif self.is_cached(video, config):
            pixels = room(len(frames), size)
            reading = self._fill(pixels, video, frames, crops)
        else:
            seconds = config.decode_timeout_seconds * len(clips)
            pixels, reading = catalog.source(video).decode(
                self.sandbox, config.decoder, seconds, frames, size, crops
            )
        stats.seconds["read"] += reading
        stats.seconds["decode"] += time.perf_counter() - started - reading
        return pixels.reshape(len(clips), -1, *pixels.shape[1:])

    def _fill(
        self, pixels: np.ndarray, video: Video, frames: np.ndarray, crops: list[Crop]
    ) -> float:
        assert self._cache is not None and video.cache is not None
        shape = self._cache_shape
        if video.cached_at:
            shape = at_size(shape, (video.cached_at[0], video.cached_at[1]))
        stored = stored_size(shape, video.shown_size or ())
        return self._cache.fill(pixels, video.cache, stored, frames, crops, video.shown_size)

    def release(self) -> None:
        self.sandbox.release()
        self.arena.release()
