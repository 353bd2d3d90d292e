"""A video store."""

import functools
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from raydata.core.cluster.nodes import cluster_cpus
from raydata.core.errors import ConfigError
from raydata.core.loader import tensors
from raydata.core.order.positions import BatchSlice, EpochSpec
from raydata.core.source import LoadStats
from raydata.core.store.base import Built, Store
from raydata.core.store.figures import Bars, Figure
from raydata.core.store.ingestion import Ingestion
from raydata.video import cache, ingest
from raydata.video.config import VideoConfig
from raydata.video.contact_sheet import contact_sheet
from raydata.video.content import VideoContent
from raydata.video.source import ClipSource, RawClipSource

if TYPE_CHECKING:
    import ray.data


class VideoStore(Store[VideoConfig, VideoContent]):
    config_type = VideoConfig
    batch_options = frozenset(
        ("size", "shape_meta", "obs_padding", "clip_len", "frame_skip", "frame_spacing")
    ) | {"clips_per_video", "clip_sampling", "on_short", "decoder", "cache"}

    @classmethod
    def build(cls, config: VideoConfig, run: Ingestion) -> Built[VideoContent]:
        return ingest.build(config, run)

    @property
    def classes(self) -> list[str]:
        """Class names in the order of their labels. Empty if the labels were given as numbers."""
        return list(self.content["classes"])

    @property
    def num_classes(self) -> int:
        """One more than the highest label."""
        return int(self.content["num_classes"])

    def with_options(self, **options: Any) -> Self:
        changed = super().with_options(**options)
        ingested = self.stored_config()
        vetted = ingested.clip_span if ingested.on_short == "reject" else 1
        if changed.config.on_short == "reject" and changed.config.clip_span > vetted:
            raise ConfigError(
                f"A clip would span {changed.config.clip_span} frames, and the store's videos may "
                f"have as few as {vetted}. Set on_short to loop or pad, or ingest again."
            )
        if not self.can_serve(changed.config):
            raise ConfigError(
                f"The store has no {changed.config.cache} cache for this size and decoder. Pass "
                "cache='none' too, or ingest again."
            )
        return changed

    def can_serve(self, config: VideoConfig) -> bool:
        return config.cache == "none" or cache.shape_of(config) == self.content["cache"]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A raw cache changes no pixel, so a state goes on with it or without it."""
        if self.config.cache == "raw":
            return self.with_options(cache="none").fingerprint
        return super().fingerprint

    def _content_problems(self) -> Iterator[str]:
        for catalog in self.content["catalogs"].values():
            segments = self.shards.table(catalog)["cache"].combine_chunks().flatten()
            yield from self._damaged(dict.fromkeys(segments.field("shard").to_pylist()))

    def figures(self) -> Iterator[Figure]:
        yield contact_sheet(self)
        yield Bars("Codecs", self.report["codecs"], "Videos of each.")

    def source(self, spec: EpochSpec) -> ClipSource:
        if self.config.cache == "raw":
            return RawClipSource(self, spec)
        return ClipSource(self, spec)

    def _dataset(self, split: str) -> "ray.data.Dataset":
        """One row for each clip, as an unshuffled loader gives them."""
        import ray.data

        spec = EpochSpec(split=split, seed=0, global_batch_size=1, shuffle=False, drop_last=False)
        source = self.source(spec)
        blocks = min(source.total, max(cluster_cpus(), min(source.total // 32, 2048)))
        return ray.data.range(source.total, override_num_blocks=blocks).map_batches(
            functools.partial(_clip_rows, source), batch_size=None
        )


def _clip_rows(source: ClipSource, block: dict[str, np.ndarray]) -> Any:
    for step in block["id"].tolist():
        source.release()
        stats = LoadStats()
        for _, sample in source.samples(BatchSlice(0, step, 0, 1), stats):
            views = {f"obs.{key}": value for key, value in sample.pop("obs", {}).items()}
            yield tensors.stack([views | sample])
        for item in stats.skipped:
            warnings.warn("Left out {source}: {reason}".format(**item), stacklevel=1)
