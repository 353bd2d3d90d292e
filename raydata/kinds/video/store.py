"""A video store, and its pictures for the report."""

import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from raydata.core.buckets import BucketedBatchSource, BucketedSource
from raydata.core.errors import ConfigError
from raydata.core.loader.rows import first_samples, samples_as_dataset
from raydata.core.order.buckets import BucketShape
from raydata.core.order.hashing import digest
from raydata.core.order.positions import EpochSpec
from raydata.core.source import BatchSource
from raydata.core.store.array_columns import shards_of
from raydata.core.store.base import Built
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.report import Bars, Figure, Pictures
from raydata.kinds.video import assignment, ingest, inputs, sound
from raydata.kinds.video.catalog import Shortest, VideoCatalog, VideoContent
from raydata.kinds.video.clips import ClipCounts, shortfall
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.curating import CuratedVideos
from raydata.kinds.video.labels import continues
from raydata.kinds.video.reading import ClipReader
from raydata.kinds.video.source import ClipSource, RawClipSource
from raydata.kinds.video.stored import StoredClipSource, decodes_nothing
from raydata.media import cache, soundtracks
from raydata.media.config import RATE
from raydata.records.roster import SAMPLE_ID

if TYPE_CHECKING:
    import ray.data


#: The options that say which bucket a video goes to.
_ASSIGNING = {"buckets", "size", "clip_len", "frame_skip", "frame_spacing", "fps"}
_SHEET_VIDEOS = 12


class VideoStore(CuratedVideos):
    """An index of video files, from which the loader decodes clips."""

    config_type = VideoConfig
    format_version = 4

    @classmethod
    def build(cls, config: VideoConfig, run: Ingestion) -> Built[VideoContent]:
        return ingest.build(config, run)

    @classmethod
    def given_splits(cls, config: VideoConfig) -> set[str]:
        return inputs.given_splits(cls.for_inputs(config))

    @property
    def classes(self) -> list[str]:
        """The classes' names in the order of their labels. It is empty if labels were numbers."""
        return list(self.content["classes"])

    @property
    def num_classes(self) -> int:
        """One more than the highest label, or 0 if the labels are quantities."""
        return int(self.content["num_classes"])

    def numbering(self) -> dict[str, Any]:
        return {"label": self.classes} if self.content["labelled"] else {}

    def with_numbering(self, numbering: Mapping[str, Any]) -> Self:
        classes = numbering.get("label")
        if not self.classes or not continues(classes, self.classes):
            return self
        content = {**self.content, "classes": classes, "num_classes": len(classes)}
        return type(self)(self.uri, self.manifest | {"content": content}, self.config, self.shards)

    def conventions(self) -> dict[str, Any]:
        """Without `fps`, each video has a rate of its own."""
        of_sound = sound.conventions(self.content, self.config.per_bucket)
        return ({RATE: self.config.fps} if self.config.fps else {}) | of_sound

    def with_options(self, **options: Any) -> Self:
        changed = super().with_options(**options)
        config = changed.config
        for key in config.overridden_by_buckets:
            if key in options and "buckets" not in options:
                raise ConfigError(
                    f"`{key}` would change nothing, since every bucket has its own. Pass other "
                    "`buckets` instead."
                )
        shortest = self._shortest()
        if config.by_time and shortest["seconds"] is None:
            key = "frame_times" if config.frame_times else "fps"
            raise ConfigError(
                f"`{key}` needs the times of all frames, and the store lacks some. Ingest again, "
                "with `source_fps` if there are folders of images or raw streams."
            )
        lack = shortfall(config, **shortest)
        if lack and config.on_short == "reject":
            raise ConfigError(
                f"The store's videos may be as short as {lack}. Set on_short to loop or pad, or "
                "ingest again."
            )
        sound.require_stored(self.content, config)
        if not self.can_serve(config):
            of_sound = ", or for this `audio`" if config.audio else ""
            raise ConfigError(
                f"The store has no {config.cache} cache for this size, crop and decoder{of_sound}. "
                "Pass cache='none' too, or ingest again."
            )
        return changed

    def _shortest(self) -> Shortest:
        if "shortest" in self.content:
            return self.content["shortest"]
        ingested = self.stored_config()
        return {
            "frames": ingested.clip_span if ingested.on_short == "reject" else 1,
            "seconds": None,
        }

    def can_serve(self, config: VideoConfig) -> bool:
        if config.cache == "none":
            return True
        stored = self.content["cache"]
        ingested = self.stored_config()
        if not config.cache_size and (config.buckets or ingested.buckets):
            if ingested.cache_size or _sizes(config) != _sizes(ingested):
                return False
            stored = cache.at_size(stored, config.frame_size)
        return cache.serves(stored, config.cache_shape) and sound.is_cached(self.content, config)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A raw cache of clips changes no pixel, so a state goes on with it or without it."""
        is_exact = not (self.config.audio or cache.keeps_whole_frames(self.content["cache"]))
        if self.config.cache == "raw" and is_exact:
            return self.with_options(cache="none").fingerprint
        # Where nothing is padded, a state goes on that was saved when `reject` was the default.
        may_pad = self.config.buckets or shortfall(self.config, **self._shortest())
        if "on_short" not in self.config.given() and not may_pad:
            return self.with_options(on_short="reject").fingerprint
        plain = cache.with_codec(super().fingerprint, self.config.cache, [self.content["cache"]])
        if self.config.buckets and self.config.cache != "none":  # which videos the cache serves
            ingested = self.stored_config()
            plain = digest(plain, ingested.model_dump(mode="json", include=_ASSIGNING))
        if self.config.audio:
            return digest(plain, self.content["timing"], self.content["sound"]["checksum"])
        return digest(plain, self.content["timing"]) if self.config.by_time else plain

    def outline(self) -> VideoContent:
        content = self.content.copy()
        content["index"] = []
        content.pop("copies", None)
        content.pop("unreadable", None)
        content["catalogs"] = {
            split: self.shards.put_table(_outline_of(VideoCatalog(self, split)))
            for split in self.splits
        }
        return content

    @property
    def is_outline(self) -> bool:
        """Whether it is what `--prune` left of a version. Its sources know only their order."""
        return not self.content["index"]

    def listed_shards(self) -> Iterator[str]:
        for catalog in self.content["catalogs"].values():
            table = self.shards.table(catalog)
            pieces = table["cache"].combine_chunks().flatten()
            yield from dict.fromkeys(pieces.field("shard").to_pylist())
            yield from soundtracks.shards_in(table)
        if isinstance(arrays := self.content.get("arrays"), dict):  # an outline has only names
            for cells in self.shards.table(arrays).columns:
                yield from shards_of(cells)
        yield from super().listed_shards()

    def figures(self) -> Iterator[Figure]:
        split, count = next(iter(self.splits.items()))
        rows = np.unique(np.linspace(0, count - 1, _SHEET_VIDEOS).astype(int)).tolist()
        note = "Four frames of an evaluation clip, cropped at the centre."
        yield Pictures("Clips", self.sample_pictures(split, rows), note)
        report = self.report
        yield from assignment.figures(report.get("buckets", []))
        yield Bars("Codecs", report["codecs"], "Videos of each.")
        yield from super().figures()

    @property
    def bucket_shapes(self) -> tuple[BucketShape, ...]:
        return self.config.shapes

    @property
    def pads_clips(self) -> bool:
        return self.config.on_short != "reject"

    def buckets_of(self, split: str) -> np.ndarray:
        """The bucket of each of a split's videos, before any bucket joins another."""
        if split not in self._buckets:
            catalog = VideoCatalog(self, split)
            buckets = assignment.assign(self.config, catalog.shown_sizes, *catalog.lengths)
            self._buckets[split] = buckets
        return self._buckets[split]

    @functools.cached_property
    def _buckets(self) -> dict[str, np.ndarray]:
        return {}

    def bucket_samples(self, spec: EpochSpec) -> np.ndarray:
        """Under `weight_column`, a bucket has the share of them that it has of the weight."""
        key = spec.split, spec.is_training
        if key not in self._bucket_samples:
            self._bucket_samples[key] = self._count_by_bucket(*key)
        return self._bucket_samples[key]

    @functools.cached_property
    def _bucket_samples(self) -> dict[tuple[str, bool], np.ndarray]:
        return {}

    def _count_by_bucket(self, split: str, training: bool) -> np.ndarray:
        counts = ClipCounts.of(self.config, training)
        buckets = self.buckets_of(split)
        weights = self.sample_weights(split) if training else None
        sums = np.bincount(buckets, weights, len(self.config.buckets))
        if weights is None:
            return sums * counts.per_video
        reads = sums / sums.sum() * (len(buckets) * counts.per_video // counts.per_read)
        # A bucket that has any weight keeps a read, however small its share.
        return np.asarray(np.maximum(np.rint(reads), sums > 0), np.int64) * counts.per_read

    def source(self, spec: EpochSpec) -> ClipSource | BucketedSource:
        source_type = self._source_type(spec)
        if spec.buckets or not self.config.buckets:
            return source_type(self, spec)
        make_part = functools.partial(source_type, self, reader=ClipReader(self, spec.split))
        if issubclass(source_type, BatchSource):
            return BucketedBatchSource(self, spec, make_part)
        return BucketedSource(self, spec, make_part)

    def _source_type(self, spec: EpochSpec) -> type[ClipSource]:
        config = self.config
        if decodes_nothing(config) and not self.is_outline:
            return StoredClipSource
        scales = (
            config.cache_size or not config.crop or (config.crops_at_random and spec.is_training)
        )
        copies_frames = config.cache == "raw" and config.wants_frames and not scales
        return RawClipSource if copies_frames else ClipSource

    def _dataset(self, split: str) -> "ray.data.Dataset":
        """One row for each clip, as an unshuffled loader gives them."""
        return samples_as_dataset(self, split)

    def _head(self, split: str, count: int) -> pa.Table:
        rows = first_samples(self, split, count).to_pylist()
        if classes := self.classes:
            for row in rows:
                label = row["label"]
                if isinstance(label, list):
                    names = [name for name, flag in zip(classes, label, strict=True) if flag > 0]
                    row["label"] = names if min(label) >= 0 else None
                else:
                    row["label"] = classes[label] if label >= 0 else None
        return pa.Table.from_pylist(rows)


def _sizes(config: VideoConfig) -> set[tuple[int, int]]:
    return {of_bucket.frame_size for of_bucket in config.per_bucket}


def _outline_of(catalog: VideoCatalog) -> pa.Table:
    """The ids, and what any buckets would go by."""
    frames, seconds = catalog.lengths
    sizes = pa.FixedSizeListArray.from_arrays(catalog.shown_sizes.reshape(-1), 2)
    columns = {"shown_size": sizes, "frames": frames, "duration": seconds}
    return pa.table({SAMPLE_ID: catalog.sample_ids, **columns})
