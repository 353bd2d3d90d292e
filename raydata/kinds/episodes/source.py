"""Steps as samples, each key at its own offsets."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raydata.core.cluster.isolation import Sandbox
from raydata.core.io import storage
from raydata.core.loader import tensors
from raydata.core.order.changes import KEY_STRIDE, Inventory
from raydata.core.order.positions import BatchSlice, EpochSpec, Shuffle, Stream, positions_of
from raydata.core.source import BatchSource, LoadStats, Sample, SampleSource, load_or_replace
from raydata.core.store.versions import MANIFEST
from raydata.kinds.episodes.catalog import EpisodeCatalog, StoredEpisode
from raydata.kinds.episodes.chain import Part, SampleField
from raydata.kinds.episodes.layout import ACTION, bytes_of
from raydata.kinds.episodes.readers.base import TASK
from raydata.kinds.episodes.steps import StepBlock
from raydata.media.cache import Arena, CacheReader, stored_size
from raydata.media.crops import CENTRE
from raydata.records.batch_columns import BatchColumns
from raydata.records.budget import check_loader

if TYPE_CHECKING:
    from raydata.kinds.episodes.store import EpisodeStore

_BLOCK_BYTES = 24 << 20
_BLOCK_SAMPLES = 64

_TASK_FIELD = SampleField(
    key=TASK, form="text", parts=(Part(TASK, (), "str"),), dtype="str", shape=()
)


class _Undecoded(NamedTuple):
    episode: StoredEpisode
    #: It has the numbers of steps where the frames of its cameras will be.
    sample: Sample


def _samples_in_block(sample_bytes: int) -> int:
    return int(np.clip(_BLOCK_BYTES // max(sample_bytes, 1), 1, _BLOCK_SAMPLES))


def _finished(block: StepBlock, field: SampleField) -> tuple[Any, np.ndarray]:
    """Each sample's value as a batch has it, and its padding. Of a camera it is the steps."""
    values, is_pad = block.read(field)
    if field.form == "text":
        return values.tolist(), is_pad
    return values if field.is_camera else field.forward(values, block.now(field)), is_pad


def _rows_of(columns: dict[str, Any]) -> list[Sample]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


class StepSource(SampleSource):
    """Samples are numbered by episode, then by step."""

    def __init__(self, store: "EpisodeStore", spec: EpochSpec) -> None:
        super().__init__(spec, store.splits[spec.split])
        self._store = store
        self._config = store.config
        self._chain = store.chain
        self.catalog = EpisodeCatalog(store.shards, store.content, spec.split)
        self._order = Shuffle(self.total, spec)
        self._augment = store.config.augment if spec.is_training else None
        self.draws = store.weighted_draws(spec, lambda: self.catalog.sizes)
        self.columns = BatchColumns(store.shards, store.added_columns(spec.split), store.added_keys)
        if self.columns:
            self.columns.require_counts(self.catalog.sizes)
        self._dim_masks = self._chain.masks()
        self._cameras = {
            name: field for name, field in self._chain.fields.items() if field.is_camera
        }
        fields = store.layout.by_key
        padded = (key for key in fields if self.catalog.is_padded(fields[key].parts))
        masks = (f"{key}_is_pad" for key in (ACTION, *padded))
        self.provenance = ("episode_index", "frame_index", TASK, *masks)
        self._sandbox = Sandbox()
        self._arena = Arena()
        self._cache = (
            None if store.config.cache == "none" else CacheReader(store.shards, store.config)
        )
        shown = store.layout.named_fields.values()
        sample_bytes = sum(map(bytes_of, shown)) + self.columns.sample_bytes
        self.block_samples = _samples_in_block(sample_bytes)
        numbers = (field for field in shown if not field.is_camera)
        self._read_together = _samples_in_block(sum(map(bytes_of, numbers)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store, self.spec)

    def inventory(self) -> Inventory:
        return Inventory(self.catalog.episode_ids, self.catalog.sizes)

    def shuffled_indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        return self._order.indices(epoch, positions)

    def sample_ids(self, indices: np.ndarray) -> np.ndarray:
        rows, steps = self.catalog.places(indices)
        return np.asarray(self.catalog.episode_ids[rows] * KEY_STRIDE + steps)

    def sample_columns(self, indices: np.ndarray) -> dict[str, Any]:
        rows, steps = self.catalog.places(indices)
        episodes = self.catalog.table.select(["name", "number", "steps"]).take(rows)
        return {
            "episode": episodes["name"],
            "episode_index": episodes["number"],
            "frame_index": steps,
            "episode_steps": episodes["steps"],
        }

    def shared_paths(self) -> list[str]:
        videos = (camera.uri for camera in self.catalog.episode(0).cameras.values())
        return [storage.join(self._store.uri, MANIFEST), *filter(None, videos)]

    def samples(self, slots: BatchSlice, stats: LoadStats) -> Iterator[tuple[int, Sample]]:
        positions = positions_of([slots], self.spec.global_batch_size)
        indices = self.indices_at(slots.epoch, positions)
        for first in range(0, len(indices), self._read_together):
            block = slice(first, first + self._read_together)
            undecoded = self._read(indices[block], stats)
            places = zip(indices[block].tolist(), positions[block].tolist(), undecoded, strict=True)
            for index, position, numbers in places:
                started = time.perf_counter()
                spent = stats.seconds["read"] + stats.seconds["decode"]
                sample = self._load(index, numbers, slots.epoch, position, stats)
                counted = stats.seconds["read"] + stats.seconds["decode"] - spent
                stats.seconds["decode"] += time.perf_counter() - started - counted
                if sample is not None:
                    yield position, sample

    def _read(self, indices: np.ndarray, stats: LoadStats) -> list[_Undecoded]:
        """The chain runs once for all these samples, which costs far less than once for each."""
        started = time.perf_counter()
        block = StepBlock(self.catalog, *self.catalog.places(indices))
        chain = self._chain
        columns: dict[str, Any] = {}
        observed = {}
        for name, field in chain.fields.items():
            values, is_pad = _finished(block, field)
            if chain.is_nested:
                observed[name] = values
                continue
            columns[name] = values
            if field.offsets is not None or self.catalog.is_padded(field.parts):
                columns[f"{name}_is_pad"] = is_pad
        if chain.is_nested:
            assert chain.action is not None
            columns[ACTION], columns["action_is_pad"] = _finished(block, chain.action)
            columns["action_mask"] = np.ones(len(indices), bool)
            columns[TASK] = block.read(_TASK_FIELD).values
        for name, mask in self._dim_masks.items():
            columns[name] = mask[None].repeat(len(indices), axis=0)
        episodes = block.episodes()
        columns["episode_index"] = [episode.number for episode in episodes]
        columns["frame_index"] = block.steps.tolist()
        if chain.is_nested:
            columns = {"obs": _rows_of(observed) or [{} for _ in episodes], **columns}
        samples = list(map(_Undecoded, episodes, _rows_of(columns)))
        stats.seconds["read" if block.is_remote else "decode"] += time.perf_counter() - started
        return samples

    def _load(
        self, first_index: int, numbers: _Undecoded, epoch: int, position: int, stats: LoadStats
    ) -> Sample | None:
        def load(index: int, attempt: int) -> Sample:
            episode, sample = self._read(np.array([index]), stats)[0] if attempt else numbers
            if self.columns:
                row = int(self.catalog.starts.searchsorted(index, "right")) - 1
                sample |= self.columns.of_sample(row, index - int(self.catalog.starts[row]))
            entries = sample["obs"] if self._chain.is_nested else sample
            for name, field in self._cameras.items():
                steps = np.atleast_1d(entries[name])
                frames = self._frames(episode, field, steps, (epoch, position, attempt), stats)
                entries[name] = frames[0] if field.offsets is None else frames
            return sample

        return load_or_replace(
            self,
            stats,
            load=load,
            describe=lambda index: self.catalog.locate(index)[0].name,
            index=first_index,
            epoch=epoch,
            position=position,
            replace=self.spec.shuffle,
        )

    def _frames(
        self,
        episode: StoredEpisode,
        field: SampleField,
        steps: np.ndarray,
        place: tuple[int, int, int],
        stats: LoadStats,
    ) -> np.ndarray:
        key = field.parts[0].key
        camera = episode.cameras[key]
        crop = CENTRE
        if self._augment:
            bits = self.spec.bits(Stream.SAMPLE, *place, list(episode.cameras).index(key))
            crop = self._augment.draw(camera.shown_size, int(bits[0]))
        crop = crop._replace(fit=self._chain.fit)
        frames = camera.first + steps
        if self._cache and camera.cache:
            pixels = self._arena.frames(len(frames), field.size)
            size = stored_size(self._store.content["cache"][key], camera.shown_size)
            reading = self._cache.fill(
                pixels, camera.cache, size, frames, [crop], camera.shown_size
            )
        else:
            seconds = self._config.decode_timeout_seconds
            pixels, reading = self.catalog.source(episode, camera).decode(
                self._sandbox, "pyav", seconds, frames, field.size, [crop]
            )
        stats.seconds["read"] += reading
        return camera.in_rgb(pixels)

    def blank(self) -> Sample:
        sample = self._read(np.zeros(1, np.int64), LoadStats())[0].sample
        entries = sample["obs"] if self._chain.is_nested else sample
        for name, field in self._chain.fields.items():
            if field.form == "text":
                entries[name] = "" if field.offsets is None else [""] * len(field.offsets)
            else:
                entries[name] = np.zeros(field.sample_shape, field.dtype)[()]
        if self._chain.is_nested:
            sample[ACTION] = np.zeros_like(sample[ACTION])
        return sample | self.columns.blank()

    def require_stackable(self) -> None:
        self.columns.require_stackable()

    def finish(self, samples: list[Sample], keep: int, slots: BatchSlice) -> Any:
        return tensors.to_torch(tensors.stack(samples, keep))

    def release(self) -> None:
        self._sandbox.release()
        self._arena.release()

    def check_budget(self, bad_sources: int, last: dict[str, Any]) -> None:
        episodes = self._store.content["episodes"][self.spec.split]
        limit = self._config.max_bad_fraction
        # Damage is to some frames of an episode, so a lone one goes on with the rest.
        if bad_sources > 1 or not limit:
            check_loader(bad_sources, episodes, "episodes", limit, last)


class StoredStepSource(StepSource, BatchSource):
    """Where nothing is decoded or scaled, the consumer makes its batches itself."""

    def batches(self, slices: Sequence[BatchSlice]) -> Iterator[Any]:
        for slots in slices:
            self.release()
            samples = [sample for _, sample in self.samples(slots, self.stats)]
            yield self.finish(samples or [self.blank()], len(samples), slots)
