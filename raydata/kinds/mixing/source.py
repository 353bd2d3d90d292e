"""The samples of a mix. Each source runs through its own shuffles, one after another."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.arrays import offsets_of
from raydata.core.cluster.isolation import sharing_child
from raydata.core.order.changes import ChangedPass
from raydata.core.order.positions import BatchSlice, EpochSpec, positions_of
from raydata.core.source import LoadStats, SampleSource
from raydata.core.store.base import AnyStore
from raydata.kinds.mixing.blend import Blend, Dealer
from raydata.kinds.mixing.passes import (
    ClassMembers,
    PassStart,
    earlier_members,
    id_mask,
    sample_source,
    spec_of,
)
from raydata.kinds.mixing.schema import SOURCE, Aligner

if TYPE_CHECKING:
    from raydata.kinds.mixing.store import MixStore

#: The key of a failure that names its source of the mix, and of a state that has the mix's place.
MIX = "mix"


class MixedSource(SampleSource):
    """Of a whole mix, or of the buckets that its spec names, in which some sources may be empty."""

    #: The samples of each source, or of each class.
    sizes: dict[str, int]

    def __init__(
        self, store: "MixStore", spec: EpochSpec, sources: dict[str, SampleSource]
    ) -> None:
        self._store = store
        self._sources = sources
        together = sum(source.total for source in sources.values())
        epoch_samples = store.config.epoch_samples if spec.shuffle and not spec.buckets else None
        super().__init__(spec, epoch_samples or together)
        blocks = [source.block_samples for source in sources.values() if source.block_samples]
        self.block_samples = min(blocks, default=None)
        self.calls_user_code = any(source.calls_user_code for source in sources.values())
        self.assembles_with_user_code = any(
            source.assembles_with_user_code for source in sources.values()
        )
        self.aligner = Aligner(sources, store.sources, store.config, store.optional_keys)
        self.sample_type = self.aligner.sample_type
        # With `by_class` the names are those of classes, and "" stands for none.
        self._blank_name = "" if store.config.by_class else self.aligner.first
        self._failed: dict[str, set[str]] = defaultdict(set)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store, self.spec)

    @functools.cached_property
    def blend(self) -> Blend:
        return Blend(self._store.place(self.spec.split), self.spec, self.total)

    @functools.cached_property
    def _dealer(self) -> Dealer:
        return self.blend

    def follow(self, dealer: Dealer) -> None:
        """In place of its own blend."""
        self._dealer = dealer

    def state_at(self, epoch: int, step: int) -> dict[str, Any]:
        return {MIX: self.blend.place(epoch, step)} if self.spec.shuffle else {}

    def shared_paths(self) -> list[str]:
        sources = (source for source in self._sources.values() if source.total)
        return [path for source in sources for path in source.shared_paths()]

    def blank(self) -> Any:
        return self.aligner.blank(self.aligner.first)

    def transformed(self, sample: Any, transform: Callable[[Any], Any]) -> Any:
        return self.aligner.transformed(sample, transform, blank_name=self._blank_name)

    def finish(self, samples: list[Any], keep: int, slots: BatchSlice) -> Any:
        return self.aligner.finish(samples, keep, slots)

    def require_stackable(self) -> None:
        for source in self._sources.values():
            if source.total:
                source.require_stackable()
        self.aligner.require_stackable()

    def release(self) -> None:
        for source in self._sources.values():
            source.release()

    def check_budget(self, bad_sources: int, last: dict[str, Any]) -> None:
        name = last.get(MIX) or next(iter(self._sources))
        self._failed[name].add(last["source"])
        self._sources[name].check_budget(len(self._failed[name]), last)


class _Run(NamedTuple):
    """Consecutive samples of one source, within one of its own steps."""

    name: str
    source: SampleSource
    slots: BatchSlice
    #: Their positions in the mix.
    positions: np.ndarray


class MixSource(MixedSource):
    """An unshuffled pass has each source's samples once, one source after another."""

    def __init__(self, store: "MixStore", spec: EpochSpec) -> None:
        place = store.place(spec.split)
        self._earlier = place.get("earlier", [])
        sizes = store.content["sizes"][spec.split]
        sources = {}
        with sharing_child():
            for name, source_store in store.sources_with(spec.split).items():
                start = PassStart.of(place, name, sizes[name])
                departures = start.departures(source_store, self._earlier)
                if start.ends_on_earlier:
                    departures = ()
                sources[name] = sample_source(name, source_store, spec_of(name, spec, departures))
        super().__init__(store, spec, sources)
        self.sizes = {name: source.total for name, source in sources.items()}
        self._passes = {
            name: PassStart.of(place, name, source.total) for name, source in sources.items()
        }
        #: The earlier versions on which some sources finish a pass.
        self._finishing: dict[str, SampleSource] = {}
        self._starts = offsets_of(np.array([source.total for source in self._sources.values()]))

    def samples(self, slots: BatchSlice, stats: LoadStats) -> Iterator[tuple[int, Any]]:
        size = self.spec.global_batch_size
        by_position = {}
        for run in self._runs(slots.epoch, positions_of([slots], size)):
            source_stats = LoadStats()
            first = run.slots.step * size + run.slots.start
            for position, sample in run.source.samples(run.slots, source_stats):
                in_mix = int(run.positions[position - first])
                by_position[in_mix] = self.aligner.named(sample, run.name, run.name)
            for failure in source_stats.skipped:
                failure |= {MIX: run.name, "epoch": slots.epoch, "step": slots.step}
            stats.add(source_stats)
            stats.left_out += source_stats.left_out
        yield from sorted(by_position.items())

    def present(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        if not self.spec.leaves_out:
            return positions
        runs = self._runs(epoch, positions)
        return np.sort(np.concatenate([positions[:0], *map(self._present_in, runs)]))

    def _present_in(self, run: _Run) -> np.ndarray:
        in_source = positions_of([run.slots], self.spec.global_batch_size)
        present = run.source.present(run.slots.epoch, in_source)
        return np.asarray(run.positions[present - in_source[0]])

    def name_samples(self, epoch: int, positions: np.ndarray) -> pa.Table:
        tables = []
        in_mix = []
        for run in self._runs(epoch, positions):
            in_source = positions_of([run.slots], self.spec.global_batch_size)
            table = run.source.name_samples(run.slots.epoch, in_source)
            ids = table["sample_id"].to_numpy() ^ id_mask(run.name)
            tables.append(_of_source(table, ids, [run.name] * len(table)))
            in_mix.append(self._present_in(run))
        return _joined(tables).take(np.argsort(np.concatenate(in_mix)))

    def _runs(self, epoch: int, positions: np.ndarray) -> Iterator[_Run]:
        """Of consecutive positions in one step."""
        if not len(positions):
            return
        steps, slots = np.divmod(positions, self.spec.global_batch_size)
        if self.spec.shuffle:
            dealt = self._dealer.slots(epoch, int(steps[0]))
            owners = dealt.sources[slots]
            ordinals = dealt.ordinals[slots]
        else:
            owners = np.searchsorted(self._starts, positions, "right") - 1
            ordinals = positions - self._starts[owners]
        for number, name in enumerate(self._sources):
            owned = owners == number
            if owned.any():
                yield from self._runs_of(name, int(ordinals[owned][0]), positions[owned])

    def _runs_of(self, name: str, ordinal: int, positions: np.ndarray) -> Iterator[_Run]:
        """A source's samples from an ordinal on, across the ends of its own steps and passes."""
        start = self._passes[name]
        while len(positions):
            source = self._sources[name]
            number, position = start.locate(ordinal, source.total)
            if number == start.number and start.ends_on_earlier:
                source = self._finishing_source(name)
            step, slot = divmod(position, self.spec.global_batch_size)
            length = min(len(positions), source.count(number, step) - slot)
            slots = BatchSlice(epoch=number, step=step, start=slot, stop=slot + length)
            yield _Run(name, source, slots, positions[:length])
            ordinal += length
            positions = positions[length:]

    def _finishing_source(self, name: str) -> SampleSource:
        if name not in self._finishing:
            store = self._store.sources[name]
            (departure,) = self._passes[name].departures(store, self._earlier)
            self._finishing[name] = sample_source(name, departure.open(), spec_of(name, self.spec))
        return self._finishing[name]

    def release(self) -> None:
        super().release()
        for source in self._finishing.values():
            source.release()


def _of_source(table: pa.Table, ids: np.ndarray, names: list[str]) -> pa.Table:
    columns = {
        name: table[name] for name in table.column_names if name not in ("sample_id", SOURCE)
    }
    return pa.table({"sample_id": ids, SOURCE: pa.array(names, pa.string()), **columns})


def _joined(tables: list[pa.Table]) -> pa.Table:
    """A column that the sources give different types becomes text."""
    types = defaultdict(set)
    for field in (field for table in tables for field in table.schema if field.type != pa.null()):
        types[field.name].add(field.type)

    def aligned(table: pa.Table) -> pa.Table:
        for at, name in enumerate(table.column_names):
            if len(types[name]) > 1:
                texts = [None if value is None else str(value) for value in table[name].to_pylist()]
                table = table.set_column(at, name, pa.array(texts, pa.string()))
        return table

    return pa.concat_tables(map(aligned, tables), promote_options="default")


class BalancedSource(MixedSource):
    """The classes of one store are the sources. Shuffled, that store follows a `_ClassOrder`."""

    def __init__(self, store: "MixStore", spec: EpochSpec) -> None:
        ((name, only),) = store.sources.items()
        self._source = sample_source(name, only, spec)
        super().__init__(store, spec, {name: self._source})
        # From a source of its own, and not from `self`: a cycle would keep the decoder alive.
        self._members = ClassMembers(sample_source(name, only, spec))
        self.sizes = dict(zip(self._members.names, self._members.sizes.tolist(), strict=True))
        if spec.shuffle and not spec.buckets:
            self.follow(self.blend)

    def follow(self, dealer: Dealer) -> None:
        super().follow(dealer)
        (only,) = self._store.sources.values()
        self._source.followed = _ClassOrder(dealer, self.spec, self._members, only)

    def samples(self, slots: BatchSlice, stats: LoadStats) -> Iterator[tuple[int, Any]]:
        positions = positions_of([slots], self.spec.global_batch_size)
        names = dict(zip(positions.tolist(), self._names(slots.epoch, positions), strict=True))
        (source_name,) = self._sources
        for position, sample in self._source.samples(slots, stats):
            yield position, self.aligner.named(sample, names[position], source_name)

    def _names(self, epoch: int, positions: np.ndarray) -> list[str]:
        """The classes at positions of one step."""
        if self.spec.shuffle and len(positions):
            steps, slots = np.divmod(positions, self.spec.global_batch_size)
            classes = self._dealer.slots(epoch, int(steps[0])).sources[slots]
        else:
            classes = self._members.classes[positions]
        return [self._members.names[number] if number >= 0 else "" for number in classes.tolist()]

    def present(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        return self._source.present(epoch, positions)

    def name_samples(self, epoch: int, positions: np.ndarray) -> pa.Table:
        table = self._source.name_samples(epoch, positions)
        names = self._names(epoch, self.present(epoch, positions))
        return _of_source(table, table["sample_id"].to_numpy(), names)


class _ClassOrder:
    def __init__(
        self, blend: Dealer, spec: EpochSpec, members: ClassMembers, store: AnyStore
    ) -> None:
        self._blend = blend
        self._spec = spec
        self._members = members
        self._passes = [
            PassStart.of(blend.start, name, size)
            for name, size in zip(members.names, members.sizes.tolist(), strict=True)
        ]
        self._earlier = earlier_members(store, spec, blend.start.get("earlier", []))
        self._changed: dict[int, ChangedPass] = {}

    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        steps, slots = np.divmod(positions, self._spec.global_batch_size)
        indices = np.empty(len(positions), np.int64)
        for step in np.unique(steps).tolist():
            dealt = self._blend.slots(epoch, step)
            in_step = steps == step
            taken = slots[in_step]
            indices[in_step] = self._by_ordinal(dealt.sources[taken], dealt.ordinals[taken])
        return indices

    def _by_ordinal(self, classes: np.ndarray, ordinals: np.ndarray) -> np.ndarray:
        members = self._members
        if "passes" not in self._blend.start:
            return members.shuffled(classes, *np.divmod(ordinals, members.sizes[classes]))
        indices = np.empty(len(classes), np.int64)
        for number in np.unique(classes).tolist():
            slots = np.flatnonzero(classes == number)
            start = self._passes[number]
            size = int(members.sizes[number])
            located = [start.locate(ordinal, size) for ordinal in ordinals[slots].tolist()]
            passes, places = np.array(located).T
            changed = (passes == start.number) & bool(start.changes)
            if changed.any():
                keys = self._changed_pass(number).keys(places[changed])
                indices[slots[changed]] = members.inventory.indices(keys)
            rest = slots[~changed]
            indices[rest] = members.shuffled(classes[rest], passes[~changed], places[~changed])
        return indices

    def _changed_pass(self, number: int) -> ChangedPass:
        if number not in self._changed:
            name = self._members.names[number]
            start = self._passes[number]
            self._changed[number] = self._members.changed_pass(name, start, self._earlier)
        return self._changed[number]

    def stand_ins(self, indices: np.ndarray, bits: np.ndarray) -> np.ndarray:
        return self._members.stand_ins(indices, bits)
