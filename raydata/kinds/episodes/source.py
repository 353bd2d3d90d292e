"""Steps as samples, each key at its own offsets."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raydata.core.cluster.isolation import Sandbox
from raydata.core.errors import BadSample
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
    """Some samples, with the numbers of steps where the frames of their cameras will be."""

    episodes: list[StoredEpisode]
    #: As a batch has them.
    values: dict[str, Any]

    def sample(self, number: int) -> Sample:
        sample = _row_of(self.values, number)
        return sample | {key: int(sample[key]) for key in ("episode_index", "frame_index")}


def _row_of(values: dict[str, Any], number: int) -> Sample:
    return {
        key: _row_of(column, number) if isinstance(column, dict) else column[number]
        for key, column in values.items()
    }


@contextlib.contextmanager
def _timed(stats: LoadStats, stage: str) -> Iterator[None]:
    """Count the seconds that nothing within has counted."""
    started = time.perf_counter() - sum(stats.seconds.values())
    yield
    stats.seconds[stage] += time.perf_counter() - sum(stats.seconds.values()) - started


def _samples_in_block(sample_bytes: int) -> int:
    return int(np.clip(_BLOCK_BYTES // max(sample_bytes, 1), 1, _BLOCK_SAMPLES))


def _finished(block: StepBlock, field: SampleField) -> tuple[Any, np.ndarray]:
    """Each sample's value as a batch has it, and its padding. Of a camera it is the steps."""
    values, is_pad = block.read(field)
    if field.form == "text":
        return values.tolist(), is_pad
    if not field.is_camera:
        values = np.ascontiguousarray(field.forward(values, block.now(field)))
    return values, is_pad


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
        for slot, position in enumerate(positions.tolist()):
            number = slot % self._read_together
            if number == 0:
                undecoded = self._read(indices[slot : slot + self._read_together], stats)
            with _timed(stats, "decode"):
                place = (slots.epoch, position)
                sample = self._load(int(indices[slot]), undecoded, number, place, stats)
            if sample is not None:
                yield position, sample

    def _read(self, indices: np.ndarray, stats: LoadStats) -> _Undecoded:
        """The chain runs once for all these samples, which costs far less than once for each."""
        block = StepBlock(self.catalog, *self.catalog.places(indices))
        with _timed(stats, "read" if block.is_remote else "decode"):
            episodes = block.episodes()
            numbers = np.array([episode.number for episode in episodes], np.int64)
            places = {"episode_index": numbers, "frame_index": block.steps}
            return _Undecoded(episodes, self._values(block) | places)

    def _values(self, block: StepBlock) -> dict[str, Any]:
        chain = self._chain
        count = len(block.steps)
        values: dict[str, Any] = {}
        if chain.is_nested:
            assert chain.action is not None
            values["obs"] = {
                name: _finished(block, field)[0] for name, field in chain.fields.items()
            }
            values[ACTION], values["action_is_pad"] = _finished(block, chain.action)
            values["action_mask"] = np.ones(count, bool)
            values[TASK] = _finished(block, _TASK_FIELD)[0]
        else:
            for name, field in chain.fields.items():
                values[name], is_pad = _finished(block, field)
                if field.offsets is not None or self.catalog.is_padded(field.parts):
                    values[f"{name}_is_pad"] = is_pad
        masks = {name: mask[None].repeat(count, axis=0) for name, mask in self._dim_masks.items()}
        return values | masks

    def _load(
        self,
        first_index: int,
        undecoded: _Undecoded,
        number: int,
        place: tuple[int, int],
        stats: LoadStats,
    ) -> Sample | None:
        """`undecoded` has the sample under `number`. `place` is its epoch and its position."""

        def load(index: int, attempt: int) -> Sample:
            read = self._read(np.array([index]), stats) if attempt else undecoded
            episode = read.episodes[0 if attempt else number]
            sample = read.sample(0 if attempt else number)
            if self.columns:
                row = int(self.catalog.starts.searchsorted(index, "right")) - 1
                sample |= self.columns.of_sample(row, index - int(self.catalog.starts[row]))
            entries = sample["obs"] if self._chain.is_nested else sample
            for name, field in self._cameras.items():
                entries[name] = self._frames(
                    episode, field, entries[name], (*place, attempt), stats
                )
            return sample

        return load_or_replace(
            self,
            stats,
            load=load,
            describe=lambda index: self.catalog.locate(index)[0].name,
            index=first_index,
            epoch=place[0],
            position=place[1],
            replace=self.spec.shuffle,
        )

    def _frames(
        self,
        episode: StoredEpisode,
        field: SampleField,
        steps: np.ndarray,
        place: tuple[int, int, int],
        stats: LoadStats,
        room: np.ndarray | None = None,
    ) -> np.ndarray:
        """Frames from the cache are written to `room`, which has the shape of the result."""
        key = field.parts[0].key
        camera = episode.cameras[key]
        crop = CENTRE
        if self._augment:
            bits = self.spec.bits(Stream.SAMPLE, *place, list(episode.cameras).index(key))
            crop = self._augment.draw(camera.shown_size, int(bits[0]))
        crop = crop._replace(fit=self._chain.fit)
        frames = camera.first + np.atleast_1d(steps)
        if self._cache and camera.cache:
            if room is None:
                room = self._arena.frames(len(frames), field.size)
            pixels = room.reshape(len(frames), *field.size, 3)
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
        return camera.in_rgb(pixels).reshape(field.sample_shape)

    def blank(self) -> Sample:
        sample = self._read(np.zeros(1, np.int64), LoadStats()).sample(0)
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

    def __init__(self, store: "EpisodeStore", spec: EpochSpec) -> None:
        super().__init__(store, spec)
        self._recycler = tensors.Recycler()

    def batches(self, slices: Sequence[BatchSlice]) -> Iterator[Any]:
        for slots in slices:
            self.release()
            batch = self._at_once(slots)
            if batch is None:
                samples = [sample for _, sample in self.samples(slots, self.stats)]
                batch = self.finish(samples or [self.blank()], len(samples), slots)
            yield batch

    def _at_once(self, slots: BatchSlice) -> Any:
        """A batch that is not first cut into samples. None if one of them may need replacing."""
        if self.columns or self.spec.excluded is not None or not slots.size:
            return None
        positions = positions_of([slots], self.spec.global_batch_size)
        episodes, batch = self._read(self.indices_at(slots.epoch, positions), self.stats)
        entries = batch["obs"] if self._chain.is_nested else batch
        places = [(slots.epoch, position, 0) for position in positions.tolist()]
        try:
            with _timed(self.stats, "decode"):
                for name, field in self._cameras.items():
                    entries[name] = self._batch_of_frames(episodes, field, entries[name], places)
        except BadSample:
            return None
        return tensors.to_torch(batch)

    def _batch_of_frames(
        self,
        episodes: list[StoredEpisode],
        field: SampleField,
        steps: np.ndarray,
        places: list[tuple[int, int, int]],
    ) -> np.ndarray:
        batch = self._recycler.empty((len(episodes), *field.sample_shape), np.uint8)
        for slot, room in enumerate(batch):
            # NumPy copies nothing where the frames lie in `room` already.
            room[:] = self._frames(
                episodes[slot], field, steps[slot], places[slot], self.stats, room
            )
        return batch
