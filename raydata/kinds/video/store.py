"""A video store."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from raydata.core.errors import ConfigError
from raydata.core.loader.rows import first_samples, samples_as_dataset
from raydata.core.order.hashing import digest
from raydata.core.order.positions import EpochSpec
from raydata.core.store.base import Built, Store
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.report import Bars, Figure
from raydata.kinds.video import ingest
from raydata.kinds.video.clips import shortfall
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.contact_sheet import contact_sheet
from raydata.kinds.video.content import Shortest, VideoContent
from raydata.kinds.video.source import ClipSource, RawClipSource
from raydata.media import cache
from raydata.media.shape_meta import RATE

if TYPE_CHECKING:
    import ray.data


class VideoStore(Store[VideoConfig, VideoContent]):
    config_type = VideoConfig
    format_version = 2
    batch_options = frozenset(
        (
            *("size", "shape_meta", "obs_padding", "crop", "augment", "crops_per_clip"),
            *("clip_len", "frame_skip", "frame_spacing", "fps", "on_short"),
            *("clips_per_video", "clips_per_read", "clip_sampling", "keep_video_index"),
            *("decoder", "cache", "cache_size"),
        )
    )

    @classmethod
    def build(cls, config: VideoConfig, run: Ingestion) -> Built[VideoContent]:
        return ingest.build(config, run)

    @property
    def classes(self) -> list[str]:
        """Class names in the order of their labels. Empty if the labels were given as numbers."""
        return list(self.content["classes"])

    @property
    def num_classes(self) -> int:
        """One more than the highest label. 0 if the labels are quantities."""
        return int(self.content["num_classes"])

    def numbering(self) -> dict[str, Any]:
        return {"label": self.classes} if self.content["labelled"] else {}

    def conventions(self) -> dict[str, Any]:
        """Without `fps`, each video has a rate of its own."""
        return {RATE: self.config.fps} if self.config.fps else {}

    def with_options(self, **options: Any) -> Self:
        changed = super().with_options(**options)
        config = changed.config
        shortest = self._shortest()
        if config.fps and shortest["seconds"] is None:
            raise ConfigError(
                "`fps` needs the times of all frames, and the store lacks some. Ingest again, "
                "with `source_fps` if there are folders of images."
            )
        if config.on_short == "reject" and (lack := shortfall(config, **shortest)):
            raise ConfigError(
                f"The store's videos may be as short as {lack}. Set on_short to loop or pad, or "
                "ingest again."
            )
        if not self.can_serve(config):
            raise ConfigError(
                f"The store has no {config.cache} cache for this size, crop and decoder. Pass "
                "cache='none' too, or ingest again."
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
        return config.cache == "none" or cache.serves(self.content["cache"], config.cache_shape)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A raw cache of clips changes no pixel, so a state goes on with it or without it."""
        if self.config.cache == "raw" and not cache.keeps_whole_frames(self.content["cache"]):
            return self.with_options(cache="none").fingerprint
        if self.config.fps:
            return digest(super().fingerprint, self.content["timing"])
        return super().fingerprint

    def _content_problems(self) -> Iterator[str]:
        for catalog in self.content["catalogs"].values():
            pieces = self.shards.table(catalog)["cache"].combine_chunks().flatten()
            yield from self._damaged(dict.fromkeys(pieces.field("shard").to_pylist()))

    def figures(self) -> Iterator[Figure]:
        yield contact_sheet(self)
        yield Bars("Codecs", self.report["codecs"], "Videos of each.")

    def source(self, spec: EpochSpec) -> ClipSource:
        config = self.config
        scales = (
            config.cache_size or not config.crop or (config.crops_at_random and spec.is_training)
        )
        if config.cache == "raw" and not scales:
            return RawClipSource(self, spec)
        return ClipSource(self, spec)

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
