"""A source whose steps differ in shape and size. Each step is one batch of one bucket.

Every bucket is an ordinary source of its own, a *part*, with its own shuffle and its own
stand-ins. This module only says which part a step takes, and from which of that part's positions.
"""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from raydata.core.cluster.isolation import sharing_child
from raydata.core.errors import ConfigError
from raydata.core.order.buckets import BucketSchedule, BucketShape, apportioned, joined
from raydata.core.order.changes import Inventory
from raydata.core.order.hashing import mix
from raydata.core.order.positions import BatchSlice, Departure, EpochSpec, Stream
from raydata.core.source import BatchSource, LoadStats, Sample, SampleSource


class HasBuckets(Protocol):
    """A store that has buckets. For a spec that names some, its `source` gives their part."""

    @property
    def bucket_shapes(self) -> tuple[BucketShape, ...]: ...

    @property
    def pads_clips(self) -> bool:
        """Whether a video may come in a bucket that is longer than it is."""

    def bucket_samples(self, spec: EpochSpec) -> np.ndarray:
        """The samples that each bucket has in an epoch, before any joins another."""

    def source(self, spec: EpochSpec) -> Any: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Turn:
    """What one step takes: `count` positions of a part, from `first` on."""

    bucket: int
    part: SampleSource
    first: int
    count: int

    def in_part(self, slots: BatchSlice) -> BatchSlice:
        step, slot = divmod(self.first, self.part.spec.global_batch_size)
        return BatchSlice(slots.epoch, step, slot + slots.start, slot + slots.stop)


class _Stretch:
    """The steps of an epoch from `first_step` on, before which each part gave `taken` samples."""

    def __init__(
        self,
        spec: EpochSpec,
        epoch: int,
        parts: dict[int, SampleSource],
        first_step: int = 0,
        taken: Sequence[int] | None = None,
    ) -> None:
        self.epoch = epoch
        self.parts = parts
        self._buckets = list(parts)
        self._first_step = first_step
        self._taken = taken or [0] * len(parts)
        self._totals = [part.total_in(epoch) for part in parts.values()]
        self._sizes = [part.spec.global_batch_size for part in parts.values()]
        steps = [
            part.spec.steps(total - before)
            for part, total, before in zip(parts.values(), self._totals, self._taken, strict=True)
        ]
        bits = spec.bits(Stream.BUCKETS, epoch, first_step) if spec.shuffle else None
        #: Weighted draws never run out, so no bucket need lose its short batch in every epoch.
        self._has_full_steps = spec.drop_last and all(part.draws for part in parts.values())
        if self._has_full_steps and bits is not None:
            shares = np.subtract(self._totals, self._taken).clip(0) / self._sizes
            steps = apportioned(sum(steps), shares.tolist(), mix(bits))
        self._schedule = BucketSchedule(steps, bits)
        #: Of the whole epoch.
        self.steps = first_step + self._schedule.steps
        self.total = sum(self._totals)

    def turn_at(self, step: int) -> Turn:
        place, steps = self._schedule.at(step - self._first_step)
        first = self._taken[place] + steps * self._sizes[place]
        bucket = self._buckets[place]
        count = self._sizes[place]
        if not self._has_full_steps:
            count = min(count, self._totals[place] - first)
        return Turn(bucket=bucket, part=self.parts[bucket], first=first, count=count)

    def steps_before(self, step: int) -> list[int]:
        return self._schedule.before(step - self._first_step)

    def samples_before(self, step: int) -> list[int]:
        columns = zip(self.steps_before(step), self._taken, self._sizes, self._totals, strict=True)
        return [min(taken + steps * size, total) for steps, taken, size, total in columns]


class BucketedSource(SampleSource):
    """`make_part` stands in for `store.source`, if the parts are to share what they read with."""

    def __init__(
        self,
        store: HasBuckets,
        spec: EpochSpec,
        make_part: Callable[[EpochSpec], SampleSource] | None = None,
    ) -> None:
        self._store = store
        self._make_part = make_part or store.source
        self._batch_sizes = [
            shape.batch_size or spec.global_batch_size for shape in store.bucket_shapes
        ]
        self.spec = spec
        samples = store.bucket_samples(spec)
        with sharing_child():
            #: The buckets that have samples, and have joined no other.
            self.parts: dict[int, SampleSource] = {
                group[0]: self._make_part(self._spec_of(group))
                for group in self._groups(store)
                if samples[list(group)].any()
            }
        super().__init__(spec, sum(part.total for part in self.parts.values()))
        self.steps = sum(part.steps for part in self.parts.values())
        self._lead = next(iter(self.parts.values()))
        self.sample_type = self._lead.sample_type
        self.provenance = self._lead.provenance
        self.calls_user_code = any(part.calls_user_code for part in self.parts.values())
        self.assembles_with_user_code = any(
            part.assembles_with_user_code for part in self.parts.values()
        )
        self._latest: _Stretch | None = None
        #: The parts that have made samples since the last `release`.
        self._used: set[SampleSource] = set()
        if spec.excluded is not None and spec.shuffle:
            self._require_stand_ins(spec.excluded)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._store).source, (self._store, self.spec)

    def _groups(self, store: HasBuckets) -> list[tuple[int, ...]]:
        """Only a pass that drops short batches would lose a small bucket."""
        shapes = store.bucket_shapes
        if not self.spec.drop_last:
            return [(bucket,) for bucket in range(len(shapes))]
        samples = store.bucket_samples(self.spec).tolist()
        return joined(shapes, samples, self._batch_sizes, pads_clips=store.pads_clips)

    def require_steps_for_all(self) -> None:
        shapes = self._store.bucket_shapes
        longest = max(shapes[bucket].clip_len for bucket in self.parts)
        for bucket, part in self.parts.items():
            if part.steps:
                continue
            problem = (
                f"Bucket {bucket} ({shapes[bucket]}) and all that could join it have "
                f"{part.total:,} samples, too few for its batch of {self._batch_sizes[bucket]:,}."
            )
            if shapes[bucket].clip_len < longest:
                problem += " A longer bucket would pad them, which `on_short: reject` rules out."
            raise ConfigError(f"{problem} Give it a smaller `batch_size`, or pass drop_last=False.")

    def describe_joins(self) -> Iterator[str]:
        shapes = self._store.bucket_shapes
        samples = self._store.bucket_samples(self.spec)
        for bucket, part in self.parts.items():
            for small in part.spec.buckets[1:]:
                yield (
                    f"Bucket {small} ({shapes[small]}) has {samples[small]:,} samples, too few for "
                    f"its batch of {self._batch_sizes[small]:,}, so they come in bucket {bucket} "
                    f"({shapes[bucket]}). To keep their shape, give it a smaller `batch_size`."
                )

    def _spec_of(self, group: tuple[int, ...], departures: Sequence[Departure] = ()) -> EpochSpec:
        return dataclasses.replace(
            self.spec,
            seed=int(mix(self.spec.seed, Stream.BUCKETS, group[0])[0]) >> 1,
            global_batch_size=self._batch_sizes[group[0]],
            departures=tuple(departures),
            buckets=group,
        )

    def _require_stand_ins(self, excluded: np.ndarray) -> None:
        for bucket, part in self.parts.items():
            inventory = part.inventory()
            if inventory is not None and np.isin(inventory.ids, excluded).all():
                raise ConfigError(
                    f"Every sample of bucket {bucket} ({self._store.bucket_shapes[bucket]}) would "
                    "be excluded, so nothing could take their places. Remove them from the "
                    'sources, ingest again, and resume with on_change="continue".'
                )

    @functools.cached_property
    def _changed(self) -> _Stretch:
        """The rest of the epoch in which the version changed. Its buckets stay joined as they were.

        Each part leaves each version at its own position, and goes on as any source does.
        """
        departures = self.spec.departures
        epoch = departures[0].epoch
        openers = [functools.cache(departure.open) for departure in departures]
        earlier: list[Any] = [opener() for opener in openers]
        left: dict[tuple[int, ...], list[Departure]] = {
            group: [] for group in self._groups(earlier[0])
        }

        def parts_of(make_part: Callable[[EpochSpec], SampleSource]) -> dict[int, SampleSource]:
            with sharing_child():
                return {group[0]: make_part(self._spec_of(group, left[group])) for group in left}

        stretch = _Stretch(self.spec, epoch, parts_of(earlier[0].source))
        makers = [*(store.source for store in earlier[1:]), self._make_part]
        for departure, opener, make_part in zip(departures, openers, makers, strict=True):
            step = departure.position // self.spec.global_batch_size
            taken = stretch.samples_before(step)
            for of_group, position in zip(left.values(), taken, strict=True):
                of_group.append(Departure(epoch, position, opener))
            stretch = _Stretch(self.spec, epoch, parts_of(make_part), step, taken)
        return stretch

    def _stretch(self, epoch: int) -> _Stretch:
        if self._changes_in(epoch):
            return self._changed
        stretch = self._latest
        if stretch is None or stretch.epoch != epoch:
            stretch = self._latest = _Stretch(self.spec, epoch, self.parts)
        return stretch

    def turn_at(self, epoch: int, step: int) -> Turn:
        return self._stretch(epoch).turn_at(step)

    def steps_before(self, epoch: int, step: int) -> dict[int, int]:
        """How many of the epoch's earlier steps each part has had."""
        stretch = self._stretch(epoch)
        return dict(zip(stretch.parts, stretch.steps_before(step), strict=True))

    @property
    def stride(self) -> int:
        return max(self._batch_sizes)

    def batch_sizes(self) -> dict[str, int]:
        """Of empty buckets too, so that no later ingest rules a world size out."""
        sizes = {}
        for bucket, shape in enumerate(self._store.bucket_shapes):
            if shape.batch_size:
                sizes[f"buckets.{bucket}.batch_size"] = shape.batch_size
            else:
                sizes |= super().batch_sizes()
        return sizes

    def count(self, epoch: int, step: int) -> int:
        return self.turn_at(epoch, step).count

    def total_in(self, epoch: int) -> int:
        return self._changed.total if self._changes_in(epoch) else self.total

    def steps_in(self, epoch: int) -> int:
        return self._changed.steps if self._changes_in(epoch) else self.steps

    def inventory(self) -> Inventory | None:
        inventories = [part.inventory() for part in self.parts.values()]
        known = [inventory for inventory in inventories if inventory is not None]
        if len(known) < len(inventories):
            return None
        ids = np.concatenate([inventory.ids for inventory in known])
        sizes = np.concatenate([inventory.sizes for inventory in known])
        return Inventory(ids, sizes, known[0].together)

    def present(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        if not (self.spec.leaves_out and len(positions)):
            return positions
        turn, shift = self._shift_at(epoch, int(positions[0]) // self.stride)
        return np.asarray(turn.part.present(epoch, positions - shift) + shift)

    def name_samples(self, epoch: int, positions: np.ndarray) -> pa.Table:
        turn, shift = self._shift_at(epoch, int(positions[0]) // self.stride)
        return turn.part.name_samples(epoch, positions - shift)

    def _shift_at(self, epoch: int, step: int) -> tuple[Turn, int]:
        """A step's turn, and what makes a position of its part one of this source."""
        turn = self.turn_at(epoch, step)
        return turn, step * self.stride - turn.first

    def samples(self, slots: BatchSlice, stats: LoadStats) -> Iterator[tuple[int, Sample]]:
        turn, shift = self._shift_at(slots.epoch, slots.step)
        self._used.add(turn.part)
        earlier_failures = len(stats.skipped)
        for position, sample in turn.part.samples(turn.in_part(slots), stats):
            yield position + shift, sample
        for failure in stats.skipped[earlier_failures:]:
            failure["step"] = slots.step

    def block_samples_at(self, slots: BatchSlice) -> int | None:
        return self.turn_at(slots.epoch, slots.step).part.block_samples

    def blank(self) -> Sample:
        return self._lead.blank()

    def blank_at(self, slots: BatchSlice) -> Sample:
        return self.turn_at(slots.epoch, slots.step).part.blank()

    def finish(self, samples: list[Any], keep: int, slots: BatchSlice) -> Any:
        turn = self.turn_at(slots.epoch, slots.step)
        return turn.part.finish(samples, keep, turn.in_part(slots))

    def transformed(self, sample: Any, transform: Callable[[Any], Any]) -> Any:
        return self._lead.transformed(sample, transform)

    def require_stackable(self) -> None:
        for bucket, part in self.parts.items():
            try:
                part.require_stackable()
            except ConfigError as error:
                if len(part.spec.buckets) == 1:
                    raise
                self._make_part(self._spec_of((bucket,))).require_stackable()  # without the others
                small = part.spec.buckets[1]
                raise ConfigError(
                    f"Bucket {small} ({self._store.bucket_shapes[small]}) has "
                    f"{self._store.bucket_samples(self.spec)[small]:,} samples, too few for its "
                    f"batch of {self._batch_sizes[small]:,}, and cannot join bucket {bucket}. Give "
                    f"it a smaller `batch_size`, or remove it and derive again. {error}"
                ) from error

    def shared_paths(self) -> list[str]:
        return self._lead.shared_paths()

    def check_budget(self, bad_sources: int, last: dict[str, Any]) -> None:
        self._lead.check_budget(bad_sources, last)

    def release(self) -> None:
        while self._used:
            self._used.pop().release()


class BucketedBatchSource(BucketedSource, BatchSource):
    """For parts that are cheap enough to cut next to the consumer."""

    def __init__(
        self,
        store: HasBuckets,
        spec: EpochSpec,
        make_part: Callable[[EpochSpec], SampleSource] | None = None,
    ) -> None:
        super().__init__(store, spec, make_part)
        self.group_samples = min(_cutting(part).group_samples for part in self.parts.values())

    def batches(self, slices: Sequence[BatchSlice]) -> Iterator[Any]:
        """Each part makes all of its batches at once."""
        turns = [self.turn_at(slots.epoch, slots.step) for slots in slices]
        places: dict[int, list[int]] = defaultdict(list)
        for place, turn in enumerate(turns):
            places[turn.bucket].append(place)
        batches = []
        for of_bucket in places.values():
            part = _cutting(turns[of_bucket[0]].part)
            in_part = {place: turns[place].in_part(slices[place]) for place in of_bucket}
            batches.append(zip(in_part, list(part.batches([*in_part.values()])), strict=True))
            stats = part.take_stats()
            steps = {slots.step: slices[place].step for place, slots in in_part.items()}
            for failure in stats.skipped:
                failure["step"] = steps.get(failure["step"], slices[of_bucket[-1]].step)
            self.stats.add(stats)
            self.stats.left_out += stats.left_out
        by_place = dict(itertools.chain.from_iterable(batches))
        return (by_place[place] for place in range(len(slices)))


def _cutting(part: SampleSource) -> BatchSource:
    assert isinstance(part, BatchSource)
    return part
