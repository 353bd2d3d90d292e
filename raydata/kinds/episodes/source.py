"""Steps as samples, each key at its own offsets."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from raydata.core.cluster.isolation import Sandbox
from raydata.core.io import storage
from raydata.core.loader import tensors
from raydata.core.order.changes import KEY_STRIDE, Inventory
from raydata.core.order.positions import BatchSlice, EpochSpec, Shuffle, Stream, positions_of
from raydata.core.source import BatchSource, LoadStats, Sample, SampleSource, load_or_replace
from raydata.core.store.ranges import REQUESTS_AT_ONCE
from raydata.core.store.versions import MANIFEST
from raydata.core.threads import map_in_threads
from raydata.kinds.episodes.catalog import EpisodeCatalog, StoredEpisode
from raydata.kinds.episodes.layout import SampleField
from raydata.kinds.episodes.readers.base import TASK
from raydata.media.cache import Arena, CacheReader, stored_size
from raydata.media.crops import CENTRE
from raydata.records.budget import check_loader

if TYPE_CHECKING:
    from raydata.kinds.episodes.store import EpisodeStore

_BLOCK_BYTES = 24 << 20
_BLOCK_SAMPLES = 64

_Values = np.ndarray | list[str]
#: Gives a key's numbers, frames or texts at some steps of an episode.
_ReadSteps = Callable[[SampleField, np.ndarray], _Values]


class StepSource(SampleSource):
    """Samples are numbered by episode, then by step."""

    def __init__(self, store: "EpisodeStore", spec: EpochSpec) -> None:
        super().__init__(spec, store.splits[spec.split])
        self._store = store
        self._config = store.config
        self._layout = store.layout
        self.catalog = EpisodeCatalog(store.shards, store.content, spec.split)
        self._order = Shuffle(self.total, spec)
        self._augment = store.config.augment if spec.is_training else None
        self._scalers = {key: store.scaler(key) for key in store.content["features"]}
        self._padded = store.content.get("padded", [])
        masks = (f"{key}_is_pad" for key in ("action", *self._padded))
        self.provenance = ("episode_index", "frame_index", TASK, *masks)
        self._sandbox = Sandbox()
        self._arena = Arena()
        self._cache = (
            None if store.config.cache == "none" else CacheReader(store.shards, store.config)
        )
        values = sum(math.prod(field.sample_shape) for field in self._layout.fields.values())
        self.block_samples = int(np.clip(_BLOCK_BYTES // values, 1, _BLOCK_SAMPLES))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store, self.spec)

    def inventory(self) -> Inventory:
        return Inventory(self.catalog.episode_ids, self.catalog.table["steps"].to_numpy())

    def shuffled_indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        return self._order.indices(epoch, positions)

    def _episode_rows(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.catalog.starts, indices, "right") - 1

    def sample_ids(self, indices: np.ndarray) -> np.ndarray:
        rows = self._episode_rows(indices)
        steps = indices - self.catalog.starts[rows]
        return np.asarray(self.catalog.episode_ids[rows] * KEY_STRIDE + steps)

    def sample_columns(self, indices: np.ndarray) -> dict[str, Any]:
        rows = self._episode_rows(indices)
        episodes = self.catalog.table.select(["name", "number", "steps"]).take(rows)
        return {
            "episode": episodes["name"],
            "episode_index": episodes["number"],
            "frame_index": indices - self.catalog.starts[rows],
            "episode_steps": episodes["steps"],
        }

    def shared_paths(self) -> list[str]:
        videos = (camera.uri for camera in self.catalog.episode(0).cameras.values())
        return [storage.join(self._store.uri, MANIFEST), *filter(None, videos)]

    def samples(self, slots: BatchSlice, stats: LoadStats) -> Iterator[tuple[int, Sample]]:
        positions = positions_of([slots], self.spec.global_batch_size)
        indices = self.indices_at(slots.epoch, positions)
        for slot, position in enumerate(positions.tolist()):
            if slot % _BLOCK_SAMPLES == 0:
                self._read_ahead(indices[slot : slot + _BLOCK_SAMPLES], stats)
            started = time.perf_counter()
            read_before = stats.seconds["read"]
            sample = self._load(int(indices[slot]), slots.epoch, position, stats)
            reading = stats.seconds["read"] - read_before
            stats.seconds["decode"] += time.perf_counter() - started - reading
            if sample is not None:
                yield position, sample

    def _read_ahead(self, indices: np.ndarray, stats: LoadStats) -> None:
        """Make several samples' requests at once. The catalog keeps the answers for a while."""
        if storage.is_local(self._store.uri):
            return

        def fetch(place: tuple[StoredEpisode, int]) -> None:
            episode, step = place

            def read(field: SampleField, steps: np.ndarray) -> _Values:
                return steps if field.is_camera else self._values(episode, field, steps)

            self._sample(episode, step, read)

        started = time.perf_counter()
        places = map(self.catalog.locate, indices.tolist())
        remote = [place for place in places if not self.catalog.is_on_node(place[0])]
        map_in_threads(fetch, remote, REQUESTS_AT_ONCE, "raydata-steps")
        stats.seconds["read"] += time.perf_counter() - started

    def _load(self, index: int, epoch: int, position: int, stats: LoadStats) -> Sample | None:
        def load(index: int, attempt: int) -> Sample:
            episode, step = self.catalog.locate(index)

            def read(field: SampleField, steps: np.ndarray) -> _Values:
                if not field.is_camera:
                    return self._values(episode, field, steps)
                return self._frames(episode, field, steps, (epoch, position, attempt), stats)

            return self._sample(episode, step, read)

        return load_or_replace(
            self,
            stats,
            load=load,
            describe=lambda index: self.catalog.locate(index)[0].name,
            index=index,
            epoch=epoch,
            position=position,
            replace=self.spec.shuffle,
        )

    def _sample(self, episode: StoredEpisode, step: int, read: _ReadSteps) -> Sample:
        def take(field: SampleField) -> tuple[Any, np.ndarray | np.bool_ | None]:
            is_padded = field.key in self._padded
            last = episode.steps - 1 - (episode.final_steps if is_padded else 0)
            if field.offsets is None:
                value = read(field, np.array([min(step, last)]))[0]
                return value, np.bool_(step > last) if is_padded else None
            wanted = step + field.offsets
            steps = np.minimum(np.maximum(wanted, 0), last)
            return read(field, steps), steps != wanted

        sample: Sample = {}
        if self._config.shape_meta:
            assert self._layout.action is not None
            sample["obs"] = {name: take(field)[0] for name, field in self._layout.fields.items()}
            sample["action"], sample["action_is_pad"] = take(self._layout.action)
            sample["action_mask"] = np.True_
            (place,) = self.catalog.values(episode, TASK, np.array([step]))
            sample[TASK] = self.catalog.texts(episode)[place]
        else:
            for key, field in self._layout.fields.items():
                sample[key], is_pad = take(field)
                if is_pad is not None:
                    sample[f"{key}_is_pad"] = is_pad
        return sample | {"episode_index": episode.number, "frame_index": step}

    def _values(self, episode: StoredEpisode, field: SampleField, steps: np.ndarray) -> _Values:
        values = self.catalog.values(episode, field.key, steps)
        if self._store.content["features"][field.key]["form"] == "text":
            texts = self.catalog.texts(episode)
            return [texts[place] for place in values.tolist()]
        if scaler := self._scalers.get(field.key):
            values = scaler.apply(values)
        if self._config.shape_meta:
            return values.astype(np.float32, copy=False).reshape(len(steps), *field.shape)
        return values

    def _frames(
        self,
        episode: StoredEpisode,
        field: SampleField,
        steps: np.ndarray,
        place: tuple[int, int, int],
        stats: LoadStats,
    ) -> np.ndarray:
        camera = episode.cameras[field.key]
        crop = CENTRE
        if self._augment:
            bits = self.spec.bits(Stream.SAMPLE, *place, self._layout.cameras.index(field.key))
            crop = self._augment.draw(camera.shown_size, int(bits[0]))
        frames = camera.first + steps
        if self._cache and camera.cache:
            pixels = self._arena.frames(len(frames), field.size)
            size = stored_size(self._store.content["cache"][field.key], camera.shown_size)
            reading = self._cache.fill(pixels, camera.cache, size, frames, [crop])
        else:
            seconds = self._config.decode_timeout_seconds
            pixels, reading = self.catalog.source(episode, camera).decode(
                self._sandbox, "pyav", seconds, frames, field.size, [crop]
            )
        stats.seconds["read"] += reading
        return camera.in_rgb(pixels)

    def blank(self) -> Sample:
        episode = self.catalog.episode(0)

        def read(field: SampleField, steps: np.ndarray) -> _Values:
            if field.is_camera:
                return np.zeros((len(steps), *field.shape), np.uint8)
            values = self._values(episode, field, steps)
            return [""] * len(steps) if isinstance(values, list) else np.zeros_like(values)

        return self._sample(episode, 0, read)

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
