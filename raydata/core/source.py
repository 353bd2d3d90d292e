"""How the loader gets batches from a data kind, and what happens to a sample that fails."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np

from raydata.core.errors import BadSample, ConfigError, RunError
from raydata.core.order.hashing import below
from raydata.core.order.positions import BatchSlice, EpochSpec, Stream

Sample = dict[str, Any]

T = TypeVar("T")
MAX_REPLACEMENTS = 64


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

    def stand_in(self, index: int, bits: np.ndarray) -> int:
        """A random sample to take the place of one that failed."""


class Source:
    """The batches of one pass. Each is a pure function of the store, the pass and its slice."""

    #: Whether finishing a batch runs code of the user's, which may use the global generators.
    assembles_with_user_code = False
    #: An order that is set from outside. A source that has `sample_classes` must follow it.
    followed: SampleOrder | None = None

    def __init__(self, spec: EpochSpec, samples: int) -> None:
        self.spec = spec
        self.total = samples
        self.steps = spec.steps(samples)
        self.stats = LoadStats()

    def count(self, epoch: int, step: int) -> int:
        """The samples of a step, over all ranks."""
        return min(self.spec.global_batch_size, self.total - step * self.spec.global_batch_size)

    def state_at(self, epoch: int, step: int) -> dict[str, Any]:
        """JSON for a loader's state, if a place takes more than its epoch and step."""
        return {}

    def describe(self, tallies: dict[str, Any], rank: int, world_size: int) -> dict[str, float]:
        """More entries for a rank's `Loader.stats`, from the sums of its `LoadStats.tallies`."""
        return {}

    def stand_in(self, index: int, bits: np.ndarray) -> int:
        if self.followed:
            return self.followed.stand_in(index, bits)
        return int(below(bits, self.total)[0])

    def shared_paths(self) -> list[str]:
        """Some of the files that an actor will open, to make sure that every node has them."""
        return []

    def check_budget(self, bad_sources: int, last: dict[str, Any]) -> None:
        """Raise if this many distinct inputs failing is too many."""


class BatchSource(Source, ABC):
    """Batches that are cheap enough to cut next to the consumer."""

    #: About how many samples `batches` likes to get at once.
    group_samples = 1
    #: Whether `batches` mostly runs without the GIL, so that copies of the source on several
    #: threads are faster than one.
    uses_threads = False

    @abstractmethod
    def batches(self, slices: Sequence[BatchSlice], /) -> Iterator[Any]:
        """One finished batch of tensors for each slice, in order.

        The slices are of one epoch, and may be empty. A sample must not depend on which slice it
        is in. Failed samples and seconds of reading are added to `self.stats`.
        """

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

    @abstractmethod
    def finish(self, samples: list[Any], keep: int, slots: BatchSlice, /) -> Any:
        """The batch of the first `keep` samples. There is always one, if only a blank."""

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
    a corrupt file replays identically on any worker. Every failure is listed.
    """
    for attempt in range(MAX_REPLACEMENTS):
        try:
            return load(index, attempt)
        except BadSample as error:
            failure = {"source": describe(index), "reason": str(error)}
            step = position // source.spec.global_batch_size
            stats.skipped.append(failure | {"epoch": epoch, "step": step})
        if not replace:
            stats.left_out += 1
            return None
        bits = source.spec.bits(Stream.REPLACEMENT, epoch, position, part, attempt)
        index = source.stand_in(index, bits)
    raise RunError(
        f"{MAX_REPLACEMENTS} samples in a row could not be read. The last was "
        f"{failure['source']}: {failure['reason']}. {remedy}"
    )
