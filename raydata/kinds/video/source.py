"""Clips as samples: which video, which frames, which crop, and which views."""

import functools
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.cluster.isolation import Sandbox
from raydata.core.errors import BadSample, ConfigError
from raydata.core.io import storage
from raydata.core.loader import tensors
from raydata.core.order.changes import Inventory
from raydata.core.order.hashing import below
from raydata.core.order.positions import BatchSlice, EpochSpec, Shuffle, Stream, positions_of
from raydata.core.source import BatchSource, LoadStats, Sample, SampleSource, load_or_replace
from raydata.core.store.base import Store
from raydata.core.store.versions import MANIFEST
from raydata.kinds.video.catalog import Video, VideoCatalog, VideoContent
from raydata.kinds.video.config import VideoConfig
from raydata.media.cache import Arena, CacheReader, stored_size
from raydata.media.crops import WHOLE, Crop, cover_size
from raydata.records.budget import check_loader

_BLOCK_BYTES = 24 << 20
_START, _MAIN_VIEW, _OTHER_VIDEO, _CROP = range(4)


class _Clip(NamedTuple):
    video: Video
    video_index: int
    clip_index: int
    crop_index: int
    frames: np.ndarray
    crop: Crop


class ClipSource(SampleSource):
    """Samples are numbered by video, then by clip, then by crop."""

    provenance = ("path", "video_index", "clip_index", "crop_index", "frame_indices")

    def __init__(self, store: Store[VideoConfig, VideoContent], spec: EpochSpec) -> None:
        self._store = store
        self._config = store.config
        config = store.config
        training = spec.is_training
        self._crops = 1 if training else config.crops_per_clip
        #: So many samples of one video stay side by side in a shuffle.
        self._per_read = config.clips_per_read if training else 1
        clips = math.ceil(config.clips_per_video / self._per_read) * self._per_read
        self.per_video = clips * self._crops
        super().__init__(spec, store.splits[spec.split] * self.per_video)
        self._order = Shuffle(self.total // self._per_read, spec)
        self._augment = config.augment if training else None
        self._random = config.clip_sampling == "random" or (
            config.clip_sampling == "auto" and training
        )
        self._shape = (config.clip_len, *config.frame_size, 3)
        self._views = config.shape_meta.views if config.shape_meta else []
        decoded = len(self._views) if self._views and config.obs_padding == "random" else 1
        fitting = int(np.clip(_BLOCK_BYTES // (decoded * np.prod(self._shape)), 1, 8))
        together = self._per_read * self._crops
        self.block_samples = max(fitting // together, 1) * together
        self._sandbox = Sandbox()
        self.catalog = VideoCatalog(store, spec.split)
        self._arena = Arena()
        self._cache = None
        if config.cache != "none":
            self._cache = CacheReader(store.shards, config)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store, self.spec)

    def sample_classes(self) -> tuple[np.ndarray, Sequence[Any]]:
        content = self._store.content
        if not content["labelled"] or self._config.label_type != "class":
            raise ConfigError("`by_class` needs videos that have one class each. Label them.")
        if self._per_read > 1:
            raise ConfigError("`by_class` draws clips one by one. Remove `clips_per_read`.")
        names = content["classes"] or range(content["num_classes"])
        return self.catalog.table["label"].to_numpy().repeat(self.per_video), names

    def inventory(self) -> Inventory:
        return Inventory(self.catalog.sample_ids, self.per_video, self._per_read)

    def shuffled_indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        reads, within = np.divmod(positions, self._per_read)
        return np.asarray(self._order.indices(epoch, reads) * self._per_read + within)

    def sample_ids(self, indices: np.ndarray) -> np.ndarray:
        """All clips of a video have its id."""
        return np.asarray(self.catalog.sample_ids[indices // self.per_video])

    def sample_columns(self, indices: np.ndarray) -> dict[str, Any]:
        numbers, within = np.divmod(indices, self.per_video)
        videos = [self.catalog.video(number) for number in numbers.tolist()]
        columns: dict[str, Any] = self.catalog.identify(numbers.tolist())
        columns["path"] = pa.array([video.path for video in videos], pa.string())
        columns["clip_index"], crops = np.divmod(within, self._crops)
        if self._crops > 1:
            columns["crop_index"] = crops
        if self._store.content["labelled"]:
            columns["label"] = [self._as_named(video.label) for video in videos]
        return columns

    def _as_named(self, label: Any) -> Any:
        classes = self._store.content["classes"]
        if not classes or label is None:
            return label
        if isinstance(label, list):
            return [classes[number] for number in label]
        return classes[label] if label >= 0 else None

    def shared_paths(self) -> list[str]:
        first = self.catalog.video(0)
        return [storage.join(self._store.uri, MANIFEST), self.catalog.file_of(first)]

    @functools.cached_property
    def _zeros(self) -> np.ndarray:
        return np.zeros(self._shape, np.uint8)

    def samples(self, batch_slice: BatchSlice, stats: LoadStats) -> Iterator[tuple[int, Sample]]:
        epoch = batch_slice.epoch
        positions = positions_of([batch_slice], self.spec.global_batch_size)
        indices = self.indices_at(epoch, positions)
        pairs = zip(positions.tolist(), indices.tolist(), strict=True)
        for _, group in itertools.groupby(pairs, lambda pair: pair[1] // self.per_video):
            of_video = dict(group)
            ready = self._load_together(of_video, epoch, stats)
            for position, index in of_video.items():
                clip = ready.get(position) or self._load(index, epoch, position, 0, stats)
                if clip:
                    yield position, self._with_views(clip, epoch, position, stats)

    def _load_together(
        self, indices: dict[int, int], epoch: int, stats: LoadStats
    ) -> dict[int, Sample]:
        """Clips of one video, in one pass over the groups of pictures that they share.

        If that fails, each is loaded alone, so that damage costs only the clips that reach it.
        """
        if len(indices) < 2 or self.is_excluded(np.array([*indices.values()])).any():
            return {}
        clips = [self._choose(index, epoch, position, 0, 0) for position, index in indices.items()]
        try:
            return dict(zip(indices, self._decode(clips, stats), strict=True))
        except BadSample:
            return {}

    def _load(
        self, index: int, epoch: int, position: int, view: int, stats: LoadStats
    ) -> Sample | None:
        def load(index: int, attempt: int) -> Sample:
            return self._decode([self._choose(index, epoch, position, view, attempt)], stats)[0]

        def describe(index: int) -> str:
            return self.catalog.describe(self.catalog.video(index // self.per_video))

        return load_or_replace(
            self,
            stats,
            load=load,
            describe=describe,
            index=index,
            epoch=epoch,
            position=position,
            part=view,
            replace=self.spec.shuffle or view > 0,
        )

    def _choose(self, index: int, epoch: int, position: int, view: int, attempt: int) -> _Clip:
        def bits(purpose: int) -> int:
            return int(self.spec.bits(Stream.SAMPLE, epoch, position, purpose, view, attempt)[0])

        config = self._config
        video = self.catalog.video(index // self.per_video)
        clip_index, crop_index = divmod(index % self.per_video, self._crops)
        start_bits = bits(_START) if self._random else None
        frames = self.catalog.frames(video, clip_index % config.clips_per_video, start_bits)
        if self._augment:
            crop = self._augment.draw(self.catalog.shown_size(video), bits(_CROP))
        else:
            crop = Crop(along=crop_index / (self._crops - 1) if self._crops > 1 else 0.5)
        if not config.crop:
            crop = crop._replace(box=WHOLE.box)
        return _Clip(
            video=video,
            video_index=index // self.per_video,
            clip_index=clip_index,
            crop_index=crop_index,
            frames=frames,
            crop=crop,
        )

    def _decode(self, clips: list[_Clip], stats: LoadStats) -> list[Sample]:
        """The clips are of one video."""
        started = time.perf_counter()
        config = self._config
        video = clips[0].video
        frames = np.concatenate([clip.frames for clip in clips])
        crops = [clip.crop for clip in clips]
        size = config.frame_size
        if not config.crop:
            size = cover_size(self.catalog.shown_size(video), size)
        if self._cache and video.cache:
            pixels = self._room_for(len(frames), size)
            stored = stored_size(self._store.content["cache"], video.shown_size or ())
            reading = self._cache.fill(pixels, video.cache, stored, frames, crops)
        else:
            seconds = config.decode_timeout_seconds * len(clips)
            pixels, reading = self.catalog.source(video).decode(
                self._sandbox, config.decoder, seconds, frames, size, crops
            )
        stats.seconds["read"] += reading
        stats.seconds["decode"] += time.perf_counter() - started - reading
        return list(map(self._sample, np.split(pixels, len(clips)), clips))

    def _room_for(self, frames: int, size: tuple[int, int]) -> np.ndarray:
        return self._arena.frames(frames, size)

    def _sample(self, pixels: np.ndarray, clip: _Clip) -> Sample:
        sample = {
            "video": pixels,
            "path": clip.video.path,
            "clip_index": clip.clip_index,
            "frame_indices": clip.frames,
        }
        if self._config.keep_video_index:
            sample["video_index"] = clip.video_index
        if self._config.crops_per_clip > 1:
            sample["crop_index"] = clip.crop_index
        if self._store.content["labelled"]:
            sample["label"] = self._label(clip.video.label)
        return sample | (clip.video.kept or {})

    def _label(self, stored: Any) -> Any:
        if self._config.label_type == "class":
            return stored
        if self._config.label_type == "number":
            return np.float32("nan" if stored is None else stored)
        label = np.full(self._store.content["num_classes"], -1 if stored is None else 0, np.float32)
        label[stored or []] = 1
        return label

    def _with_views(self, clip: Sample, epoch: int, position: int, stats: LoadStats) -> Sample:
        if not self._views:
            return clip

        def draw(bound: int, *keys: int) -> int:
            return int(below(self.spec.bits(Stream.SAMPLE, epoch, position, *keys), bound)[0])

        main = draw(len(self._views), _MAIN_VIEW)
        views = []
        for view in range(len(self._views)):
            if view == main or self._config.obs_padding == "same":
                views.append(clip["video"])
            elif self._config.obs_padding == "none":
                views.append(self._zeros)
            else:
                index = draw(self.total, _OTHER_VIDEO, view)
                other = self._load(index, epoch, position, view + 1, stats)
                assert other is not None
                views.append(other["video"])
        return self._as_observation(clip, views)

    def _as_observation(self, clip: Sample, views: list[np.ndarray]) -> Sample:
        meta = self._config.shape_meta
        length = self._config.clip_len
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
        video = self.catalog.video(0)
        video = video._replace(
            path="",
            label=0 if self._config.label_type == "class" else None,
            kept={key: type(value)() for key, value in (video.kept or {}).items()},
        )
        frames = np.zeros(self._config.clip_len, np.int64)
        blank = _Clip(video, video_index=0, clip_index=0, crop_index=0, frames=frames, crop=Crop())
        clip = self._sample(self._zeros, blank)
        return self._as_observation(clip, [self._zeros] * len(self._views)) if self._views else clip

    def finish(self, samples: list[Sample], keep: int, batch_slice: BatchSlice) -> Any:
        return tensors.to_torch(tensors.stack(samples, keep))

    def release(self) -> None:
        self._sandbox.release()
        self._arena.release()

    def check_budget(self, bad_sources: int, last: dict[str, Any]) -> None:
        videos = self._store.splits[self.spec.split]
        check_loader(bad_sources, videos, "videos", self._config.max_bad_fraction, last)


class RawClipSource(ClipSource, BatchSource):
    """Where nothing is decoded or scaled, the consumer copies cached frames into its batch."""

    #: The frames of that batch which are not filled yet.
    _room: np.ndarray = np.empty(0, np.uint8)

    def _room_for(self, frames: int, size: tuple[int, int]) -> np.ndarray:
        if len(self._room) < frames:
            return super()._room_for(frames, size)
        taken = self._room[:frames]
        self._room = self._room[frames:]
        return taken

    def batches(self, slices: Sequence[BatchSlice]) -> Iterator[Any]:
        for batch_slice in slices:
            self.release()
            video = np.empty((0 if self._views else batch_slice.size, *self._shape), np.uint8)
            self._room = video.reshape(-1, *self._shape[1:])
            samples = [sample for _, sample in self.samples(batch_slice, self.stats)]
            in_place = sum(sample["video"].base is video for sample in samples) if len(video) else 0
            # Not so if a video that could not be cached was decoded, or left out.
            if len(video) and in_place == len(video):
                rest = tensors.stack([sample | {"video": 0} for sample in samples])
                yield tensors.to_torch(rest | {"video": video})
            else:
                yield self.finish(samples or [self.blank()], len(samples), batch_slice)
