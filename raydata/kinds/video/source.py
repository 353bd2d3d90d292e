"""Clips as samples: which video, which frames, which crop, and which views."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import BadSample, ConfigError
from raydata.core.io import storage
from raydata.core.loader import tensors
from raydata.core.order.buckets import BUCKET
from raydata.core.order.changes import Inventory
from raydata.core.order.hashing import below
from raydata.core.order.positions import BatchSlice, EpochSpec, Shuffle, Stream, positions_of
from raydata.core.source import BatchSource, LoadStats, Sample, SampleSource, load_or_replace
from raydata.core.store.versions import MANIFEST
from raydata.kinds.video.clips import ClipCounts
from raydata.kinds.video.reading import Clip, ClipReader
from raydata.media.crops import WHOLE, Crop
from raydata.records.batch_columns import BatchColumns, require_known
from raydata.records.budget import check_loader

if TYPE_CHECKING:
    from raydata.kinds.video.store import VideoStore

_BLOCK_BYTES = 24 << 20
#: The most samples in a block. One frame decodes so quickly that a block's own cost would show.
_BLOCK_CLIPS = 8
_BLOCK_STILLS = 64
_START, _MAIN_VIEW, _OTHER_VIDEO, _CROP = range(4)


class ClipSource(SampleSource):
    """Clips of one shape. Samples are numbered by video, then by clip, then by crop.

    If the spec names buckets, it has only their videos. `rows_of` finds those in the catalog.
    """

    provenance = ("path", "video_index", "clip_index", "crop_index", "frame_indices", "timestamps")

    def __init__(
        self, store: "VideoStore", spec: EpochSpec, reader: ClipReader | None = None
    ) -> None:
        self._store = store
        config = store.config.in_bucket(spec.buckets[0]) if spec.buckets else store.config
        self._config = config
        training = spec.is_training
        counts = ClipCounts.of(config, training)
        self._crops = counts.crops
        self._per_read = counts.per_read
        self.per_video = counts.per_video
        total = store.splits[spec.split] * self.per_video
        if spec.buckets:
            total = int(store.bucket_samples(spec)[list(spec.buckets)].sum())
        super().__init__(spec, total)
        self._order = Shuffle(self.total // self._per_read, spec)
        self._augment = config.augment if training else None
        self._random = config.clip_sampling == "random" or (
            config.clip_sampling == "auto" and training
        )
        self._shape = (config.clip_len, *config.frame_size, 3)
        self._views = config.shape_meta.views if config.shape_meta else []
        decoded = len(self._views) if self._views and config.obs_padding == "random" else 1
        most = _BLOCK_STILLS if config.clip_len == 1 else _BLOCK_CLIPS
        fitting = int(np.clip(_BLOCK_BYTES // (decoded * np.prod(self._shape)), 1, most))
        together = self._per_read * self._crops
        self.block_samples = max(fitting // together, 1) * together
        self._reader = reader or ClipReader(store, spec.split)
        self.catalog = self._reader.catalog
        if config.weight_column and training:
            rows = self.rows if spec.buckets else None
            self.draws = store.weighted_draws(
                spec, self.per_video, self._per_read, rows=rows, total=total
            )
        if config.keys is not None and not store.is_outline:
            require_known(config.keys, self._whole_blank())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._store).source, (self._store, self.spec)

    @property
    def columns(self) -> BatchColumns:
        return self._reader.columns

    def require_stackable(self) -> None:
        self.columns.require_stackable(self.rows if self.spec.buckets else None)

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """The rows of the catalog that have its videos, in order."""
        if not self.spec.buckets:
            return np.arange(self._store.splits[self.spec.split])
        return np.flatnonzero(np.isin(self._store.buckets_of(self.spec.split), self.spec.buckets))

    def rows_of(self, indices: np.ndarray) -> np.ndarray:
        """The row of each sample's video."""
        videos = indices // self.per_video
        return np.asarray(self.rows[videos]) if self.spec.buckets else videos

    def _of_members(self, column: np.ndarray) -> np.ndarray:
        return np.asarray(column[self.rows]) if self.spec.buckets else column

    def sample_classes(self) -> tuple[np.ndarray, Sequence[Any]]:
        content = self._store.content
        if not content["labelled"] or self._config.label_type != "class":
            raise ConfigError("`by_class` needs videos that have one class each. Label them.")
        if self._per_read > 1:
            raise ConfigError("`by_class` draws clips one by one. Remove `clips_per_read`.")
        names = content["classes"] or range(content["num_classes"])
        labels = self._of_members(self.catalog.rows.column("label").to_numpy())
        return labels.repeat(self.per_video), names

    def inventory(self) -> Inventory:
        return Inventory(self._of_members(self.catalog.sample_ids), self.per_video, self._per_read)

    def shuffled_indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        reads, within = np.divmod(positions, self._per_read)
        return np.asarray(self._order.indices(epoch, reads) * self._per_read + within)

    def sample_ids(self, indices: np.ndarray) -> np.ndarray:
        """All clips of a video have its id."""
        return np.asarray(self.catalog.sample_ids[self.rows_of(indices)])

    def sample_columns(self, indices: np.ndarray) -> dict[str, Any]:
        rows = self.rows_of(indices)
        videos = self.catalog.videos(rows)
        columns: dict[str, Any] = self.catalog.identify(rows.tolist())
        for name in self._replaced_columns:
            columns.pop(name, None)
        columns["path"] = pa.array([video.path for video in videos], pa.string())
        if self.spec.buckets:
            columns[BUCKET] = np.full(len(rows), self.spec.buckets[0])
        columns["clip_index"], crops = np.divmod(indices % self.per_video, self._crops)
        if self._crops > 1:
            columns["crop_index"] = crops
        if self._store.content["labelled"]:
            columns["label"] = [self._as_named(video.label) for video in videos]
        return columns

    @functools.cached_property
    def _replaced_columns(self) -> list[str]:
        """A joined or derived column may have the name of a kept one."""
        kept = self._config.kept
        added = self._store.added_columns(self.spec.split).column_names if kept else []
        return [name for name in added if name in kept]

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
        clips = self._choose(indices, epoch, positions)
        is_excluded = self.is_excluded(indices)

        def read_with(slot: int) -> int:
            clip = clips[slot]
            return -1 if self._reader.is_loose_still(clip.video, self._config) else clip.video_index

        for _, group in itertools.groupby(range(len(clips)), read_with):
            slots = list(group)
            wanted = {slot: clips[slot] for slot in slots if not is_excluded[slot]}
            ready = self._load_together(wanted, stats)
            for slot in slots:
                position = int(positions[slot])
                sample = ready.get(slot) or self._load(
                    int(indices[slot]), epoch, position, stats, chosen=clips[slot]
                )
                if sample:
                    sample = self._with_views(sample, epoch, position, stats)
                    yield position, self._with_keys(sample)

    def _load_together(self, clips: dict[int, Clip], stats: LoadStats) -> dict[int, Sample]:
        """Stills in one call, or clips of a video in one pass over the pictures that they share.

        If that fails, each is loaded alone, so that damage costs only the clips that reach it.
        """
        if len(clips) < 2:
            return {}
        try:
            return dict(zip(clips, self._decode([*clips.values()], stats), strict=True))
        except BadSample:
            return {}

    def _load(
        self,
        index: int,
        epoch: int,
        position: int,
        stats: LoadStats,
        *,
        chosen: Clip | None = None,
        view: int = 0,
    ) -> Sample | None:
        """`chosen` is the clip of the first attempt, if that is known."""

        def load(index: int, attempt: int) -> Sample:
            if chosen and not attempt:
                return self._decode([chosen], stats)[0]
            clips = self._choose(np.array([index]), epoch, np.array([position]), view, attempt)
            return self._decode(clips, stats)[0]

        def describe(index: int) -> str:
            (video,) = self.catalog.videos(self.rows_of(np.array([index])))
            return self.catalog.describe(video)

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

    def _choose(
        self,
        indices: np.ndarray,
        epoch: int,
        positions: np.ndarray,
        view: int = 0,
        attempt: int = 0,
    ) -> list[Clip]:
        def bits(purpose: int, is_needed: bool) -> list[Any]:
            if not is_needed:
                return [None] * len(positions)
            return list(
                self.spec.bits(Stream.SAMPLE, epoch, positions, purpose, view, attempt).tolist()
            )

        config = self._config
        rows = self.rows_of(indices)
        start_bits = bits(_START, self._random)
        crop_bits = bits(_CROP, self._augment is not None)
        clips = []
        for slot, video in enumerate(self.catalog.videos(rows)):
            clip_index, crop_index = divmod(int(indices[slot]) % self.per_video, self._crops)
            if self._augment:
                crop = self._augment.draw(self.catalog.shown_size(video), crop_bits[slot])
            else:
                crop = Crop(along=crop_index / (self._crops - 1) if self._crops > 1 else 0.5)
            clip = Clip(
                video=video,
                video_index=int(rows[slot]),
                clip_index=clip_index,
                crop_index=crop_index,
                frames=self.catalog.frames(
                    video, clip_index % config.clips_per_video, start_bits[slot], config
                ),
                crop=crop._replace(box=crop.box if config.crop else WHOLE.box, fit=config.fit),
                start_bits=start_bits[slot],
            )
            clips.append(clip)
        return clips

    def _decode(self, clips: list[Clip], stats: LoadStats) -> list[Sample]:
        """The clips are of one video, or all loose stills."""
        config = self._config
        if config.wants_frames:
            pixels = self._reader.read(config, clips, self._room_for, stats)
        else:
            pixels = np.zeros((len(clips), 0), np.uint8)
        samples = list(map(self._sample, pixels, clips))
        if sounds := self._reader.sounds:
            for sample, clip in zip(samples, clips, strict=True):
                place = clip.clip_index % config.clips_per_video
                sample |= sounds.load(
                    config, clip.video, clip.frames, place, clip.start_bits, stats
                )
        return samples

    def _room_for(self, frames: int, size: tuple[int, int]) -> np.ndarray:
        return self._reader.arena.frames(frames, size)

    def _sample(self, pixels: np.ndarray, clip: Clip) -> Sample:
        place = clip.clip_index % self._config.clips_per_video
        return self._ingested_keys(pixels, clip) | self.columns.of_sample(clip.video_index, place)

    def _with_keys(self, sample: Sample) -> Sample:
        keys = self._config.keys
        if keys is None:
            return sample
        return {key: sample[key] for key in (*keys, BUCKET, "video_index") if key in sample}

    def _ingested_keys(self, pixels: np.ndarray, clip: Clip) -> Sample:
        sample = {
            "video": pixels,
            "path": clip.video.path,
            "clip_index": clip.clip_index,
            "frame_indices": clip.frames,
        }
        if self.spec.buckets:
            sample[BUCKET] = self.spec.buckets[0]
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
                other = self._load(index, epoch, position, stats, view=view + 1)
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
        return self._with_keys(self._whole_blank())

    def _whole_blank(self) -> Sample:
        video = self.catalog.video(0)
        video = video._replace(
            path="",
            label=0 if self._config.label_type == "class" else None,
            kept={key: type(value)() for key, value in (video.kept or {}).items()},
        )
        frames = np.zeros(self._config.clip_len, np.int64)
        blank = Clip(video, video_index=0, clip_index=0, crop_index=0, frames=frames, crop=Crop())
        first_row = int(self.rows[0]) if self.spec.buckets and len(self.rows) else 0
        clip = self._ingested_keys(self._zeros, blank) | self.columns.blank(first_row)
        if self._reader.sounds:
            clip |= self._reader.sounds.blank(self._config)
        return self._as_observation(clip, [self._zeros] * len(self._views)) if self._views else clip

    def finish(self, samples: list[Sample], keep: int, batch_slice: BatchSlice) -> Any:
        return tensors.to_torch(tensors.stack(samples, keep))

    def release(self) -> None:
        self._reader.release()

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
