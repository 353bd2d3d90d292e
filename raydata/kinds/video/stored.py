"""Batches whose `keys` need no decoding, such as latents and labels."""

import functools
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from raydata.core.loader import tensors
from raydata.core.order.buckets import BUCKET
from raydata.core.order.positions import BatchSlice, EpochSpec, LaneShuffle, positions_of
from raydata.core.source import BatchSource, LoadStats, Sample
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.reading import Clip, ClipReader
from raydata.kinds.video.source import ClipSource

if TYPE_CHECKING:
    from raydata.kinds.video.store import VideoStore

#: With less at once, the Python around the copy would show. More would leave the CPU's cache.
_GROUP_BYTES = 8 << 20
_LEAST_SAMPLE_BYTES = 1 << 10


def decodes_nothing(config: VideoConfig) -> bool:
    return not (config.wants_frames or config.wants_sound)


class StoredClipSource(ClipSource, BatchSource):
    """It has the order and the stand-ins of any `ClipSource`, and the clips of evaluation."""

    def __init__(
        self, store: "VideoStore", spec: EpochSpec, reader: ClipReader | None = None
    ) -> None:
        super().__init__(store, spec, reader)
        self._random = False
        self._augment = None
        sample_bytes = max(self.columns.sample_bytes, _LEAST_SAMPLE_BYTES)
        self.group_samples = max(_GROUP_BYTES // sample_bytes, 1)
        self.block_samples = min(self.group_samples, 256)
        self._keys = list(self.blank())

    @functools.cached_property
    def _compiled_order(self) -> LaneShuffle:
        """With one chunk it is the order of a `Shuffle`, which would take as long as the copy."""
        return LaneShuffle(np.array([self.total]), self.spec)

    def shuffled_indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        if self._per_read > 1 or not len(positions):
            return super().shuffled_indices(epoch, positions)
        return self._compiled_order.locate(epoch, positions)[1]

    def shared_paths(self) -> list[str]:
        return super().shared_paths()[:1]

    @functools.cached_property
    def _zeros(self) -> np.ndarray:
        """It stands in for the frames until a sample is cut to its keys."""
        return np.zeros(0, np.uint8)

    def _decode(self, clips: list[Clip], stats: LoadStats) -> list[Sample]:
        return [self._sample(self._zeros, clip) for clip in clips]

    def batches(self, slices: Sequence[BatchSlice]) -> Iterator[Any]:
        started = time.perf_counter()
        columns = None if self.spec.excluded is not None else self._gather(slices)
        self.stats.seconds["read"] += time.perf_counter() - started
        if columns is None and len(slices) > 1:  # so that one missing value slows only its batch
            for slots in slices:
                yield from self.batches([slots])
        elif columns is None:
            samples = [sample for _, sample in self.samples(slices[0], self.stats)]
            yield self.finish(samples or [self.blank()], len(samples), slices[0])
        else:
            yield from _cut(columns, slices)

    def _gather(self, slices: Sequence[BatchSlice]) -> dict[str, Any] | None:
        """The keys of all these batches. None if they must be made sample by sample."""
        positions = positions_of(slices, self.spec.global_batch_size)
        if not len(positions):
            return None
        epoch = slices[0].epoch
        indices = self.indices_at(epoch, positions)
        rows = self.rows_of(indices)
        clips = np.zeros_like(indices)
        places = clips
        if self.per_video > 1:
            clips = indices % self.per_video // self._crops
            places = clips % self._config.clips_per_video
        columns = self.columns.gather(rows, places)
        if columns is None:
            return None
        columns |= {"video_index": rows, "clip_index": clips}
        if self.spec.buckets:
            columns[BUCKET] = np.full(len(rows), self.spec.buckets[0])
        if "label" in self._keys and self._config.label_type in ("class", "number"):
            columns["label"] = self._labels.take(rows)
        if others := [key for key in self._keys if key not in columns]:
            chosen = self._choose(indices, epoch, positions)
            samples = (self._ingested_keys(self._zeros, clip) for clip in chosen)
            columns |= tensors.stack([{key: sample[key] for key in others} for sample in samples])
        return {key: columns[key] for key in self._keys}

    @functools.cached_property
    def _labels(self) -> np.ndarray:
        return np.asarray(self.catalog.rows.column("label").to_numpy(zero_copy_only=False))


def _cut(columns: dict[str, Any], slices: Sequence[BatchSlice]) -> Iterator[dict[str, Any]]:
    """Each batch is a view of the arrays, but is saved or sent without the others' memory."""
    import torch

    def part(column: Any, rows: slice) -> Any:
        if isinstance(column, np.ndarray):
            return torch.from_numpy(column[rows])
        if isinstance(column, list):
            return column[rows]
        return torch.from_numpy(column.view(torch.int16).numpy()[rows]).view(column.dtype)

    start = 0
    for slots in slices:
        rows = slice(start, start + slots.size)
        start = rows.stop
        yield {key: part(column, rows) for key, column in columns.items()}
