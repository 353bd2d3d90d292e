"""How the loader gets batches from a data kind, and what happens to a sample that fails."""

import dataclasses
import functools
import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeVar

import numpy as np
import pyarrow as pa

from raydata.core.errors import BadSample, ConfigError, RunError
from raydata.core.order.changes import ChangedPass, Inventory
from raydata.core.order.hashing import below
from raydata.core.order.positions import BatchSlice, EpochSpec, Stream, positions_of

#: One sample, before it is batched: arrays and plain values by name.
Sample = dict[str, Any]

T = TypeVar("T")
MAX_REPLACEMENTS = 64
#: The stand-ins that are drawn for one slot, before it is taken that all are excluded.
MAX_DRAWS = 10_000
ALL_EXCLUDED = (
    f"{MAX_DRAWS:,} stand-ins in a row were excluded too. Exclude fewer samples, or remove them "
    "from the sources and ingest again."
)
_NAMELESS = (
    "This kind cannot name its samples, so it has no `samples` and no `exclude`. Give its source "
    "`shuffled_indices` and `sample_ids`."
)


@dataclass
class LoadStats:
    """What happened while samples were made."""

    skipped: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    #: Failed samples that nothing replaced.
    left_out: int = 0
    #: Counts of the source's own, as numbers or arrays, which `Source.describe` makes sense of.
    tallies: dict[str, Any] = field(default_factory=dict)

    def add(self, other: "LoadStats") -> None:
        self.skipped += other.skipped
        for stage, seconds in other.seconds.items():
            self.seconds[stage] += seconds
        for name, tally in other.tallies.items():
            self.tallies[name] = self.tallies.get(name, 0) + tally


class SampleOrder(Protocol):
    """Which of a source's samples comes at each position, in place of its own shuffle."""

    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray: ...

    def stand_ins(self, indices: np.ndarray, bits: np.ndarray) -> np.ndarray:
        """Random samples to take the places of some that failed."""


class Source:
    """The batches of one pass. Each is a pure function of the store, the pass and its slice."""

    #: Whether finishing a batch runs code of the user's, which may use the global generators.
    assembles_with_user_code = False
    #: An order that is set from outside. A source that has `sample_classes` must follow it.
    followed: SampleOrder | None = None
    #: Draws by weight, in place of the source's own shuffle. They need no earlier version.
    draws: SampleOrder | None = None

    def __init__(self, spec: EpochSpec, samples: int) -> None:
        #: The `EpochSpec` of the pass.
        self.spec = spec
        #: The number of samples in an epoch.
        self.total = samples
        self.steps = spec.steps(samples)
        self.stats = LoadStats()

    @property
    def stride(self) -> int:
        """The distance between the positions of two steps, which no batch exceeds."""
        return self.spec.global_batch_size

    def batch_sizes(self) -> dict[str, int]:
        """The sizes of full batches, by the options that set them."""
        return {"global_batch_size": self.spec.global_batch_size}

    def count(self, epoch: int, step: int) -> int:
        """The samples of a step, over all ranks."""
        size = self.spec.global_batch_size
        total = self.total_in(epoch) if self.spec.departures else self.total
        return min(size, total - step * size)

    def total_in(self, epoch: int) -> int:
        """`total`, unless the samples changed during that epoch."""
        if not self._changes_in(epoch):
            return self.total
        if self.draws:
            return max(self.total, self.spec.departures[-1].position)
        return self._changed_pass.total

    def steps_in(self, epoch: int) -> int:
        return self.spec.steps(self.total_in(epoch)) if self._changes_in(epoch) else self.steps

    def _changes_in(self, epoch: int) -> bool:
        departures = self.spec.departures
        return bool(departures) and departures[0].epoch == epoch

    def inventory(self) -> Inventory | None:
        """The videos or episodes, if the source can take a new version in the middle of a pass.

        Such a source has the order of a `Shuffle`, and takes its samples from `indices_at`.
        """
        return None

    @functools.cached_property
    def _changed_pass(self) -> ChangedPass:
        spec = self.spec
        unchanged = dataclasses.replace(spec, departures=())

        def inventories() -> Iterator[Inventory]:
            earlier = (departure.open().source(unchanged) for departure in spec.departures)
            for source in itertools.chain(earlier, [self]):
                inventory = source.inventory()
                assert inventory is not None
                yield inventory

        later = inventories()
        bits = spec.bits(Stream.ORDER, spec.departures[0].epoch) if spec.shuffle else None
        positions = [departure.position for departure in spec.departures]
        return ChangedPass(next(later), bits, zip(positions, later, strict=True))

    def shuffled_indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """The samples that the source's own order has at some positions."""
        raise ConfigError(_NAMELESS)

    def sample_ids(self, indices: np.ndarray) -> np.ndarray:
        """For each sample an int64 of 0 or more, which is the same in every version."""
        raise ConfigError(_NAMELESS)

    def sample_columns(self, indices: np.ndarray) -> dict[str, Any]:
        """The columns by which users know these samples. Nothing is decoded for them."""
        return {}

    def indices_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """The samples at some positions, before any is replaced or left out."""
        if self.followed:
            return self.followed.indices(epoch, positions)
        if self.draws:
            return self.draws.indices(epoch, positions)
        if self._changes_in(epoch):
            return self._changed_pass.indices(positions)
        return self.shuffled_indices(epoch, positions)

    def is_excluded(self, indices: np.ndarray) -> np.ndarray:
        excluded = self.spec.excluded
        if excluded is None:
            return np.zeros(len(indices), bool)
        ids = self.sample_ids(indices)
        return np.asarray(excluded.take(np.searchsorted(excluded, ids), mode="clip") == ids)

    def present(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """The positions that are not left out."""
        if not self.spec.leaves_out:
            return positions
        return np.asarray(positions[~self.is_excluded(self.indices_at(epoch, positions))])

    def present_in(self, slots: BatchSlice, stats: LoadStats) -> np.ndarray:
        """Return the positions of `slots` that are not left out, and count those that are."""
        positions = self.present(slots.epoch, positions_of([slots], self.spec.global_batch_size))
        stats.left_out += slots.size - len(positions)
        return positions

    def admitted(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Return the samples at some positions, with a replacement for each excluded one."""
        indices = self.indices_at(epoch, positions)
        if self.spec.excluded is None or self.spec.leaves_out:
            return indices
        indices = indices.copy()
        slots = np.arange(len(indices))
        for attempt in range(MAX_DRAWS):
            slots = slots[self.is_excluded(indices[slots])]
            if not len(slots):
                return indices
            bits = self.spec.bits(Stream.REPLACEMENT, epoch, positions[slots], 0, attempt)
            indices[slots] = self.stand_ins(indices[slots], bits)
        raise RunError(ALL_EXCLUDED)

    def name_samples(self, epoch: int, positions: np.ndarray) -> pa.Table:
        """The rows of `Loader.samples`, for positions of one step."""
        indices = self.admitted(epoch, self.present(epoch, positions))
        columns = self.sample_columns(indices)
        if "sample_id" in columns:  # the user's own
            columns["source_sample_id"] = columns.pop("sample_id")
        return pa.table({"sample_id": self.sample_ids(indices), **columns})

    def state_at(self, epoch: int, step: int) -> dict[str, Any]:
        """JSON for a loader's state, if a place takes more than its epoch and step."""
        return {}

    def describe(self, tallies: dict[str, Any], rank: int, world_size: int) -> dict[str, float]:
        """More entries for a rank's `Loader.stats`, from the sums of its `LoadStats.tallies`."""
        return {}

    def stand_ins(self, indices: np.ndarray, bits: np.ndarray) -> np.ndarray:
        order = self.followed or self.draws
        return order.stand_ins(indices, bits) if order else below(bits, self.total)

    def shared_paths(self) -> list[str]:
        """Some of the files that an actor will open, to make sure that every node has them."""
        return []

    def check_budget(self, bad_sources: int, last: dict[str, Any]) -> None:
        """Raise if this many distinct inputs failing is too many."""


class Deferred(functools.partial[Any]):
    """Stands for the batch that calling it gives, once, on any thread."""


class BatchSource(Source, ABC):
    """Batches that are cheap enough to cut next to the consumer."""

    #: About how many samples `batches` likes to get at once.
    group_samples = 1
    #: If `batches` mostly runs without the GIL, copies of the source make groups on up to so many
    #: threads.
    max_threads = 1

    @abstractmethod
    def batches(self, slices: Sequence[BatchSlice], /) -> Iterator[Any]:
        """One finished batch of tensors for each slice, in order.

        The slices are of one epoch, and may be empty. A sample must not depend on which slice it
        is in. Failed samples and seconds of reading are added to `self.stats`.
        """

    def early_batches(self, slices: Sequence[BatchSlice], /) -> Iterator[Any]:
        """`batches` for a loader that reads ahead, which takes a `Deferred` in place of any.

        That pays where a batch's last step is quick, and makes it much larger or needs the GIL.
        """
        return self.batches(slices)

    def share_files(self, other: Self) -> None:
        """Read through the files that a copy of this source has open, if that saves work."""

    def take_stats(self) -> LoadStats:
        """Failed samples and seconds of reading, since the last call."""
        stats = self.stats
        self.stats = LoadStats()
        return stats


class SampleSource(Source, ABC):
    """Batches made sample by sample, which actors can do and a `transform` can change."""

    #: How many samples make a block that is worth sending through the object store.
    #: None stands for one rank's batch.
    block_samples: int | None = 8
    #: What a `transform` must return.
    sample_type: type = dict
    #: Whether `samples` runs code of the user's, which may use torch and the global generators.
    calls_user_code = False
    #: Keys that only say where a sample came from. In a mix, other sources get blanks for them.
    provenance: tuple[str, ...] = ()

    @abstractmethod
    def samples(self, slots: BatchSlice, stats: LoadStats, /) -> Iterator[tuple[int, Sample]]:
        """The position and the sample, a dict of NumPy values, for each of the slots in order.

        This runs in an actor, on a pickled copy of the source. A sample must follow from the spec,
        the epoch and its position alone. One that failed may be left out, and is added to `stats`.
        """

    @abstractmethod
    def blank(self) -> Sample:
        """A sample of the right form, which gives an empty batch its shapes and types."""

    def blank_at(self, slots: BatchSlice) -> Sample:
        """`blank`, for a source whose steps differ in shape."""
        return self.blank()

    def block_samples_at(self, slots: BatchSlice) -> int | None:
        """`block_samples`, for a source whose steps differ in shape."""
        return self.block_samples

    @abstractmethod
    def finish(self, samples: list[Any], keep: int, slots: BatchSlice, /) -> Any:
        """Return the batch of the first `keep` samples. `samples` has at least a blank."""

    def samples_in_block(
        self, slices: Sequence[BatchSlice], stats: Sequence[LoadStats]
    ) -> Iterator[Iterator[tuple[int, Sample]]]:
        """`samples` for each of the slices, which may be of several epochs."""
        return map(self.samples, slices, stats)

    def pack(self, samples: list[Any], keep: int) -> Any:
        """A part of a batch in the form in which it leaves an actor. `keep` is as for `finish`."""
        return samples

    def finish_packed(self, parts: list[Any], keep: int, slots: BatchSlice) -> Any:
        """`finish` for what `pack` made. A part that keeps no sample comes alone."""
        return self.finish(list(itertools.chain.from_iterable(parts)), keep, slots)

    def transformed(self, sample: Any, transform: Callable[[Any], Any]) -> Any:
        """A sample or a blank after the user's transform."""
        return transform(sample)

    def sample_classes(self) -> tuple[np.ndarray, Sequence[Any]]:
        """Each sample's class, as a place among the names that follow, or -1 if it has none."""
        raise ConfigError("`by_class` needs labelled videos, a table or a dataset with `targets`.")

    def require_stackable(self) -> None:
        """Raise now if some samples will not make one batch. Not asked if there is a transform."""

    def release(self) -> None:
        """The samples made so far have been copied, and their memory may be reused."""


def as_sample_id(hashes: np.ndarray) -> np.ndarray:
    """For a kind whose samples have no numbers that last, and are known by a hash."""
    return (hashes >> np.uint64(1)).view(np.int64)


def load_or_replace(
    source: Source,
    stats: LoadStats,
    *,
    load: Callable[[int, int], T],
    describe: Callable[[int], str],
    index: int,
    epoch: int,
    position: int,
    part: int = 0,
    replace: bool,
    remedy: str = "Run `raydata verify` on the store.",
) -> T | None:
    """`load(index, attempt)`, or the same for stand-ins if it fails and `replace` is set.

    Stand-ins follow from the position (and the `part`, for a sample made of several inputs), so
    a corrupt file replays identically on any worker. Every failure is listed. A sample that is
    excluded goes the same way, but is no failure.
    """
    failures = 0
    for attempt in range(MAX_DRAWS):
        try:
            if source.spec.excluded is None or not source.is_excluded(np.array([index]))[0]:
                return load(index, attempt)
        except BadSample as error:
            failure = {"source": describe(index), "reason": str(error)}
            step = position // source.spec.global_batch_size
            stats.skipped.append(failure | {"epoch": epoch, "step": step})
            failures += 1
        if not replace:
            stats.left_out += 1
            return None
        if failures == MAX_REPLACEMENTS:
            raise RunError(
                f"{MAX_REPLACEMENTS} samples in a row could not be read. The last was "
                f"{failure['source']}: {failure['reason']}. {remedy}"
            )
        bits = source.spec.bits(Stream.REPLACEMENT, epoch, position, part, attempt)
        index = int(source.stand_ins(np.array([index]), bits)[0])
    raise RunError(ALL_EXCLUDED)
