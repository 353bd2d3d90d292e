"""Clips as samples: which video, which frames, and which views."""

import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.cluster.isolation import Sandbox
from raydata.core.errors import BadSample, RunError
from raydata.core.io import secrets, storage
from raydata.core.loader import tensors
from raydata.core.loader.recovery import load_or_replace
from raydata.core.order.hashing import below
from raydata.core.order.positions import BatchSlice, EpochSpec, Shuffle, Stream, positions_of
from raydata.core.source import BatchSource, LoadStats, Sample, SampleSource
from raydata.core.store.base import MANIFEST, Store
from raydata.media.index import FrameIndex
from raydata.video.cache import CacheReader
from raydata.video.clips import clip_frames, clip_start
from raydata.video.config import DECODERS, VideoConfig
from raydata.video.content import VideoContent

_BLOCK_BYTES = 24 << 20
_START, _MAIN_VIEW, _OTHER_VIDEO = range(3)


def _read_index_shard(store: Store[VideoConfig, VideoContent], number: int) -> pa.ChunkedArray:
    return store.shards.table(store.content["index"][number])["index"]


class ClipSource(SampleSource):
    """Sample `i` is clip `i % clips_per_video` of video `i // clips_per_video`."""

    def __init__(self, store: Store[VideoConfig, VideoContent], spec: EpochSpec) -> None:
        self._store, self._config = store, store.config
        config = store.config
        super().__init__(spec, store.splits[spec.split] * config.clips_per_video)
        self._order = Shuffle(self.total, spec)
        training = spec.shuffle and spec.split == "train"
        self._random = config.clip_sampling == "random" or (
            config.clip_sampling == "auto" and training
        )
        self._shape = (config.clip_len, *config.frame_size, 3)
        self._views = config.shape_meta.views if config.shape_meta else []
        clips = len(self._views) if self._views and config.obs_padding == "random" else 1
        self.block_samples = int(np.clip(_BLOCK_BYTES // (clips * np.prod(self._shape)), 1, 8))
        self._sandbox = Sandbox()
        self._ready: dict[int, np.ndarray] = {}
        self._cache = None if config.cache == "none" else CacheReader(store.shards, config)
        # Not a method: a cycle would keep the decoder's process alive after the source is dropped.
        self._index_shard = functools.lru_cache(1024)(functools.partial(_read_index_shard, store))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store, self.spec)

    def shared_paths(self) -> list[str]:
        return [storage.join(self._store.uri, MANIFEST), self._path(0)]

    @functools.cached_property
    def _catalog(self) -> pa.Table:
        return self._store.shards.table(self._store.content["catalogs"][self.spec.split])

    @functools.cached_property
    def _zeros(self) -> np.ndarray:
        return np.zeros(self._shape, np.uint8)

    def samples(self, batch_slice: BatchSlice, stats: LoadStats) -> Iterator[tuple[int, Sample]]:
        positions = positions_of([batch_slice], self.spec.global_batch_size)
        indices = self._order.indices(batch_slice.epoch, positions)
        per_video = self._config.clips_per_video
        pairs = zip(indices.tolist(), positions.tolist(), strict=True)
        for _, group in itertools.groupby(pairs, lambda pair: pair[0] // per_video):
            own = dict(group)
            self._ready = self._decode_together(list(own), stats)
            for index, position in own.items():
                if clip := self._clip(index, batch_slice.epoch, position, 0, stats):
                    yield position, self._with_views(clip, batch_slice.epoch, position, stats)

    def _decode_together(self, indices: list[int], stats: LoadStats) -> dict[int, np.ndarray]:
        """Evenly spaced clips of one video, in one pass over the groups of pictures they share.

        If that fails, each is decoded alone, so that damage costs only the clips that reach it.
        """
        if len(indices) < 2 or self._random or self._cache:
            return {}
        started = time.perf_counter()
        frames = [self._frames(index, None) for index in indices]
        try:
            pixels, reading = self._decode_file(indices[0], np.concatenate(frames))
        except BadSample:
            return {}
        stats.seconds["read"] += reading
        stats.seconds["decode"] += time.perf_counter() - started - reading
        return dict(zip(indices, np.split(pixels, len(indices)), strict=True))

    def _clip(
        self, index: int, epoch: int, position: int, view: int, stats: LoadStats
    ) -> Sample | None:
        def load(index: int, attempt: int) -> Sample:
            bits = self.spec.bits(Stream.SAMPLE, epoch, position, _START, view, attempt)
            return self._decode(index, int(bits[0]) if self._random else None, stats)

        return load_or_replace(
            self,
            stats,
            load=load,
            describe=self._path,
            index=index,
            epoch=epoch,
            position=position,
            part=view,
            replace=self.spec.shuffle or view > 0,
        )

    def _value(self, column: str, index: int) -> Any:
        return self._catalog[column][index // self._config.clips_per_video].as_py()

    def _path(self, index: int) -> str:
        return secrets.conceal(self._value("path", index))  # an older store may hold a secret

    def _frames(self, index: int, random_bits: int | None) -> np.ndarray:
        config, count = self._config, self._value("frames", index)
        start = clip_start(config, count, index % config.clips_per_video, random_bits)
        return clip_frames(config, count, start)

    def _decode(self, index: int, random_bits: int | None, stats: LoadStats) -> Sample:
        started, reading = time.perf_counter(), 0.0
        frames = self._frames(index, random_bits)
        if index in self._ready:
            pixels = self._ready.pop(index)
        elif self._cache and (segments := self._value("cache", index)):
            opened = self._cache.open(segments, frames)
            reading = time.perf_counter() - started
            pixels = self._blank_clip()
            self._cache.fill(pixels, opened)
        else:
            pixels, reading = self._decode_file(index, frames)
        stats.seconds["read"] += reading
        stats.seconds["decode"] += time.perf_counter() - started - reading
        path, label = self._path(index), self._value("label", index)
        return self._sample(pixels, path, index % self._config.clips_per_video, frames, label)

    def _blank_clip(self) -> np.ndarray:
        return np.empty(self._shape, np.uint8)

    def _decode_file(self, index: int, frames: np.ndarray) -> Any:
        config, path = self._config, self._path(index)
        row = self._index_shard(self._value("shard", index))[self._value("row", index)]
        seconds = config.decode_timeout_seconds * (len(frames) // config.clip_len)
        arguments = path, FrameIndex.from_row(row), frames, config.frame_size
        return self._sandbox.call(DECODERS[config.decoder], seconds, *arguments)

    def _sample(
        self, pixels: np.ndarray, path: str, clip_index: int, frames: np.ndarray, label: int
    ) -> Sample:
        sample = {"video": pixels, "path": path, "clip_index": clip_index, "frame_indices": frames}
        if self._store.content["labelled"]:
            sample["label"] = label
        return sample

    def _with_views(self, clip: Sample, epoch: int, position: int, stats: LoadStats) -> Sample:
        if not self._views:
            return clip

        def draw(bound: int, *keys: int) -> int:
            return int(below(self.spec.bits(Stream.SAMPLE, epoch, position, *keys), bound)[0])

        main, views = draw(len(self._views), _MAIN_VIEW), []
        for view in range(len(self._views)):
            if view == main or self._config.obs_padding == "same":
                views.append(clip["video"])
            elif self._config.obs_padding == "none":
                views.append(self._zeros)
            else:
                index = draw(self.total, _OTHER_VIDEO, view)
                other = self._clip(index, epoch, position, view + 1, stats)
                assert other is not None
                views.append(other["video"])
        return self._as_observation(clip, views)

    def _as_observation(self, clip: Sample, views: list[np.ndarray]) -> Sample:
        meta, length = self._config.shape_meta, self._config.clip_len
        assert meta is not None
        pixels = dict(zip(self._views, views, strict=True))
        obs = {
            key: pixels[key] if key in pixels else np.zeros((length, *spec.shape), np.float32)
            for key, spec in meta.obs.items()
        }
        action = np.zeros((length, *meta.action.shape), np.float32)
        rest = {key: value for key, value in clip.items() if key != "video"}
        return {"obs": obs, "action": action, "action_mask": np.False_, **rest}

    def blank(self) -> Sample:
        clip = self._sample(self._zeros, "", 0, np.zeros(self._config.clip_len, np.int64), 0)
        return self._as_observation(clip, [self._zeros] * len(self._views)) if self._views else clip

    def finish(self, samples: list[Sample], keep: int, batch_slice: BatchSlice) -> Any:
        return tensors.to_torch(tensors.stack(samples, keep))

    def release(self) -> None:
        self._sandbox.release()

    def check_budget(self, bad_sources: int, last: dict[str, Any]) -> None:
        videos, limit = self._store.splits[self.spec.split], self._config.max_bad_fraction
        if bad_sources > limit * videos or bad_sources == videos:
            raise RunError(
                f"{bad_sources:,} of {videos:,} videos have failed, past max_bad_fraction={limit}. "
                f"The last was {last['source']}: {last['reason']}. "
                "Fix them (see `loader.skipped`), or raise the limit."
            )


class RawClipSource(ClipSource, BatchSource):
    """With `cache: raw` nothing is decoded, so the consumer copies frames into its batch."""

    _slots: Iterator[np.ndarray] = iter(())

    def _blank_clip(self) -> np.ndarray:
        slot = next(self._slots, None)
        return super()._blank_clip() if slot is None else slot

    def batches(self, slices: Sequence[BatchSlice]) -> Iterator[Any]:
        for batch_slice in slices:
            self.release()
            video = np.empty((0 if self._views else batch_slice.size, *self._shape), np.uint8)
            self._slots = iter(video)
            samples = [sample for _, sample in self.samples(batch_slice, self.stats)]
            # Not so if a video that could not be cached was decoded, or left out.
            if len(video) and sum(s["video"].base is video for s in samples) == len(video):
                rest = tensors.stack([sample | {"video": 0} for sample in samples])
                yield tensors.to_torch(rest | {"video": video})
            else:
                yield self.finish(samples or [self.blank()], len(samples), batch_slice)
