"""What a loader does with a batch on the caller's thread, and what it counts on the way."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from raydata.core.loader import generators, tensors
from raydata.core.source import LoadStats, Source

STAGES = ("read", "decode", "transform", "transfer", "wait")


@dataclass
class RankCounts:
    """What one rank has been handed, and where its time went."""

    batches: int = 0
    samples: int = 0
    stats: LoadStats = field(default_factory=LoadStats)
    bad_sources: set[str] = field(default_factory=set)

    def record(self, stats: LoadStats, source: Source) -> None:
        """Raise if too many of the source's inputs have failed by now."""
        self.stats.add(stats)
        if stats.skipped:
            self.bad_sources.update(item["source"] for item in stats.skipped)
            for failure in reversed(stats.skipped):
                source.check_budget(len(self.bad_sources), failure)

    def summary(self) -> dict[str, float]:
        counts = {
            "batches": self.batches,
            "samples": self.samples,
            "skipped": len(self.stats.skipped),
        }
        return counts | {f"{stage}_seconds": float(self.stats.seconds[stage]) for stage in STAGES}


class BatchFinisher:
    """Collates a batch, page-locks it and moves it to its device, as far as the user asked."""

    def __init__(
        self, collate_fn: Callable[[Any], Any] | None, device: Any, pin_memory: bool
    ) -> None:
        if device is not None:
            tensors.check_device_name(device)
        self.collate_fn = collate_fn
        self._given_device = device
        self._pin_memory = pin_memory
        #: These two are found when a loop starts, in the process that runs it.
        self.device: Any = None
        self._pinning_gpu: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.collate_fn, self._given_device, self._pin_memory)

    @property
    def feed_gpu(self) -> int | None:
        """The GPU for which the feed page-locks batches. Collated ones are page-locked here."""
        return self._pinning_gpu if self.collate_fn is None else None

    def find_devices(self) -> bool:
        """Return whether batches are now page-locked for another GPU."""
        if self._given_device is not None:
            self.device = tensors.usable_device(self._given_device)
        earlier = self._pinning_gpu
        self._pinning_gpu = tensors.pinning_gpu(self.device) if self._pin_memory else None
        return self._pinning_gpu != earlier

    def collate(self, batch: Any, key: tuple[int, ...], stats: LoadStats) -> Any:
        """The global generators follow from `key`."""
        assert self.collate_fn is not None
        start = time.perf_counter()
        with generators.turn, generators.preserved():
            batch = generators.call_seeded(key, self.collate_fn, batch)
        collated = time.perf_counter()
        stats.seconds["transform"] += collated - start
        if self._pinning_gpu is not None:
            batch = tensors.pin(batch)
            stats.seconds["transfer"] += time.perf_counter() - collated
        return batch

    def move(self, batch: Any, stats: LoadStats) -> Any:
        start = time.perf_counter()
        batch = tensors.to_device(batch, self.device)
        stats.seconds["transfer"] += time.perf_counter() - start
        return batch
