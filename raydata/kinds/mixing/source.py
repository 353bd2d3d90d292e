"""The samples of a mix. Each source runs through its own shuffles, one after another."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from raydata.core.arrays import offsets_of
from raydata.core.cluster.isolation import sharing_child
from raydata.core.errors import ConfigError
from raydata.core.order.hashing import below, hash_text, mix, permute
from raydata.core.order.positions import BatchSlice, EpochSpec, Stream, positions_of
from raydata.core.source import LoadStats, SampleSource
from raydata.core.store.base import AnyStore
from raydata.kinds.mixing.blend import Blend
from raydata.kinds.mixing.schema import Aligner

if TYPE_CHECKING:
    from raydata.kinds.mixing.store import MixStore

#: The key of a failure that names its source of the mix, and of a state that has the mix's place.
MIX = "mix"


def sample_source(name: str, store: AnyStore, spec: EpochSpec) -> SampleSource:
    source = store.source(spec)
    if not isinstance(source, SampleSource):
        raise ConfigError(
            f"{name} is a {store.kind} store, whose batch is no stack of samples, so it cannot be "
            "mixed. Give it a loader of its own."
        )
    return source


class _MixedSource(SampleSource):
    def __init__(
        self, store: "MixStore", spec: EpochSpec, sources: dict[str, SampleSource]
    ) -> None:
        self._store = store
        self._sources = sources
        together = sum(source.total for source in sources.values())
        epoch_samples = store.config.epoch_samples if spec.shuffle else None
        super().__init__(spec, epoch_samples or together)
        blocks = [source.block_samples for source in sources.values() if source.block_samples]
        self.block_samples = min(blocks, default=None)
        self.calls_user_code = any(source.calls_user_code for source in sources.values())
        self.assembles_with_user_code = any(
            source.assembles_with_user_code for source in sources.values()
        )
        self.aligner = Aligner(sources, store.config.drop_keys)
        self.sample_type = self.aligner.sample_type
        # With `by_class` the names are those of classes, and "" stands for none.
        self._blank_name = "" if store.config.by_class else next(iter(sources))
        self._failed: dict[str, set[str]] = defaultdict(set)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store, self.spec)

    @functools.cached_property
    def blend(self) -> Blend:
        return Blend(self._store.place(self.spec.split), self.spec, self.total)

    def state_at(self, epoch: int, step: int) -> dict[str, Any]:
        return {MIX: self.blend.place(epoch, step)} if self.spec.shuffle else {}

    def shared_paths(self) -> list[str]:
        return [path for source in self._sources.values() for path in source.shared_paths()]

    def blank(self) -> Any:
        return self.aligner.blank(next(iter(self._sources)))

    def transformed(self, sample: Any, transform: Callable[[Any], Any]) -> Any:
        return self.aligner.transformed(sample, transform, blank_name=self._blank_name)

    def finish(self, samples: list[Any], keep: int, slots: BatchSlice) -> Any:
        return self.aligner.finish(samples, keep, slots)

    def require_stackable(self) -> None:
        for source in self._sources.values():
            source.require_stackable()
        self.aligner.require_stackable()

    def release(self) -> None:
        for source in self._sources.values():
            source.release()

    def check_budget(self, bad_sources: int, last: dict[str, Any]) -> None:
        name = last.get(MIX) or next(iter(self._sources))
        self._failed[name].add(last["source"])
        self._sources[name].check_budget(len(self._failed[name]), last)


class MixSource(_MixedSource):
    """An unshuffled pass has each source's samples once, one source after another."""

    def __init__(self, store: "MixStore", spec: EpochSpec) -> None:
        def spec_of(name: str) -> EpochSpec:
            seed = int(mix(spec.seed, np.uint64(hash_text(name)))[0]) >> 1
            return dataclasses.replace(spec, seed=seed, drop_last=False)

        with sharing_child():
            sources = {
                name: sample_source(name, source_store, spec_of(name))
                for name, source_store in store.sources_with(spec.split).items()
            }
        super().__init__(store, spec, sources)
        self._starts = offsets_of(np.array([source.total for source in self._sources.values()]))

    def samples(self, slots: BatchSlice, stats: LoadStats) -> Iterator[tuple[int, Any]]:
        positions = positions_of([slots], self.spec.global_batch_size)
        if self.spec.shuffle:
            dealt = self.blend.slots(slots.epoch, slots.step)
            taken = slice(slots.start, slots.stop)
            owners = dealt.sources[taken]
            ordinals = dealt.ordinals[taken]
        else:
            owners = np.searchsorted(self._starts, positions, "right") - 1
            ordinals = positions - self._starts[owners]
        by_position = {}
        for number, name in enumerate(self._sources):
            owned = owners == number
            places = dict(zip(ordinals[owned].tolist(), positions[owned].tolist(), strict=True))
            source_stats = LoadStats()
            start = min(places, default=0)
            for ordinal, sample in self._run(name, start, len(places), source_stats):
                by_position[places[ordinal]] = self.aligner.named(sample, name)
            for failure in source_stats.skipped:
                failure |= {MIX: name, "epoch": slots.epoch, "step": slots.step}
            stats.add(source_stats)
            stats.left_out += source_stats.left_out
        yield from sorted(by_position.items())

    def _run(
        self, name: str, start: int, count: int, stats: LoadStats
    ) -> Iterator[tuple[int, Any]]:
        """A source's samples by their ordinals, across the ends of its own steps and epochs."""
        source = self._sources[name]
        size = self.spec.global_batch_size
        stop = start + count
        while start < stop:
            epoch, position = divmod(start, source.total)
            step, slot = divmod(position, size)
            length = min(stop - start, source.count(epoch, step) - slot)
            slots = BatchSlice(epoch=epoch, step=step, start=slot, stop=slot + length)
            for position, sample in source.samples(slots, stats):
                yield epoch * source.total + position, sample
            start += length


class BalancedSource(_MixedSource):
    """The classes of one store are the sources. Shuffled, that store follows a `_ClassOrder`."""

    def __init__(self, store: "MixStore", spec: EpochSpec) -> None:
        ((name, only),) = store.sources.items()
        self._source = sample_source(name, only, spec)
        super().__init__(store, spec, {name: self._source})
        if spec.shuffle:
            # Not `self`: a cycle would keep the source's decoder alive after this is dropped.
            self._source.followed = _ClassOrder(self.blend, spec, *self._classes)

    @functools.cached_property
    def _classes(self) -> tuple[np.ndarray, list[str]]:
        return classes_of(self._source)

    def samples(self, slots: BatchSlice, stats: LoadStats) -> Iterator[tuple[int, Any]]:
        classes, names = self._classes
        dealt = self.blend.slots(slots.epoch, slots.step) if self.spec.shuffle else None
        for position, sample in self._source.samples(slots, stats):
            slot = position % self.spec.global_batch_size
            label = dealt.sources[slot] if dealt else classes[position]
            yield position, self.aligner.named(sample, names[label] if label >= 0 else "")


def classes_of(source: SampleSource) -> tuple[np.ndarray, list[str]]:
    """Each sample's place among the names of the classes that occur, or -1."""
    labels, names = source.sample_classes()
    present = np.unique(labels[labels >= 0])
    if not len(present):
        raise ConfigError(f"No sample of {source.spec.split} has a class. Label them.")
    places = np.where(labels >= 0, np.searchsorted(present, labels), -1)
    known: Mapping[int, Any] = dict(enumerate(names))
    return places, [str(known.get(label, label)) for label in present.tolist()]


class _ClassOrder:
    def __init__(
        self, blend: Blend, spec: EpochSpec, classes: np.ndarray, names: list[str]
    ) -> None:
        self._blend = blend
        self._spec = spec
        self._classes = classes
        self._members = np.argsort(classes, kind="stable")
        self._starts = np.searchsorted(classes[self._members], np.arange(len(names) + 1))

    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        steps, slots = np.divmod(positions, self._spec.global_batch_size)
        indices = np.empty(len(positions), np.int64)
        for step in np.unique(steps).tolist():
            dealt = self._blend.slots(epoch, step)
            in_step = steps == step
            classes = dealt.sources[slots[in_step]]
            sizes = np.diff(self._starts)[classes]
            rounds, places = np.divmod(dealt.ordinals[slots[in_step]], sizes)
            keys = mix(self._spec.seed, Stream.WINDOW, classes, rounds)
            indices[in_step] = self._members[self._starts[classes] + permute(places, sizes, keys)]
        return indices

    def stand_in(self, index: int, bits: np.ndarray) -> int:
        start, stop = self._starts[self._classes[index] :][:2]
        return int(self._members[start + below(bits, stop - start)[0]])
