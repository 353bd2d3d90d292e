"""The actors' work: blocks of samples, each transformed."""

import contextlib
import copy
import functools
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raydata.core.errors import RunError
from raydata.core.loader import generators, tensors
from raydata.core.order.positions import BatchSlice, Stream
from raydata.core.source import LoadStats, Sample, SampleSource

Transform = Callable[[Any, np.random.Generator], Any]


class BatchSegment(NamedTuple):
    """Some slots of a rank's batch. Segments let several actors work on one batch."""

    slots: BatchSlice
    batch: BatchSlice


@dataclass
class LoadedSegment:
    segment: BatchSegment
    #: What `SampleSource.pack` made of the samples, or of a blank where there are none.
    packed: Any
    count: int
    stats: LoadStats
    #: The slots whose samples failed and were not replaced.
    missing: list[int]


def cut_blocks(slices: Iterator[tuple[BatchSlice, int]]) -> Iterator[list[BatchSegment]]:
    """Blocks of as many samples as each slice comes with, wherever the batches end.

    An empty batch counts as one sample. A block ends early where the size changes.
    """
    block: list[BatchSegment] = []
    size = 0
    room = 0
    for batch, wanted_size in slices:
        if wanted_size != size:
            if block:
                yield block
            block = []
            size = wanted_size
            room = size
        start = batch.start
        while True:
            stop = min(batch.stop, start + room)
            block.append(BatchSegment(batch._replace(start=start, stop=stop), batch))
            room -= max(stop - start, 1)
            if room == 0:
                yield block
                block = []
                room = size
            if stop == batch.stop:
                break
            start = stop
    if block:
        yield block


@dataclass
class BlockLoader:
    """Runs in an actor, or with `num_actors=0` on a thread of the consumer's process."""

    source: SampleSource
    transform: Transform | None
    #: Whether a blank takes the slot of a sample that failed.
    keep_size: bool

    @property
    def calls_user_code(self) -> bool:
        return self.transform is not None or self.source.calls_user_code

    def __call__(self, block: list[BatchSegment]) -> list[LoadedSegment]:
        self.source.release()
        with generators.preserved() if self.calls_user_code else contextlib.nullcontext():
            stats = [LoadStats() for _ in block]
            samples = self.source.samples_in_block([segment.slots for segment in block], stats)
            return list(map(self._load, block, samples, stats))

    def _load(
        self, segment: BatchSegment, made: Iterator[tuple[int, Sample]], stats: LoadStats
    ) -> LoadedSegment:
        slots = segment.slots
        first_position = slots.step * self.source.stride
        by_slot = {
            position - first_position: self._finish(sample, slots.epoch, position, stats)
            for position, sample in made
        }
        missing = [slot for slot in range(slots.start, slots.stop) if slot not in by_slot]
        blank = None
        if not by_slot or (missing and self.keep_size):
            blank = self._finish(self.source.blank_at(slots), slots.epoch, 0, stats)
        if self.keep_size:
            by_slot |= dict.fromkeys(missing, blank)
        samples = [by_slot[slot] for slot in sorted(by_slot)]
        start = time.perf_counter()
        packed = self.source.pack(samples or [blank], len(samples))
        stats.seconds["transfer"] += time.perf_counter() - start
        return LoadedSegment(segment, packed, len(samples), stats, missing)

    def _finish(self, sample: Sample, epoch: int, position: int, stats: LoadStats) -> Any:
        if self.transform is not None:
            start = time.perf_counter()
            transform = functools.partial(
                _transformed,
                self.transform,
                form=self.source.sample_type,
                seed=self.source.spec.seed,
                epoch=epoch,
                position=position,
            )
            sample = self.source.transformed(sample, transform)
            stats.seconds["transform"] += time.perf_counter() - start
        return tensors.without_torch(sample) if self.calls_user_code else sample


def _transformed(
    transform: Transform, sample: Sample, form: type, seed: int, epoch: int, position: int
) -> Any:
    rng = np.random.default_rng([seed, epoch, position])
    try:
        key = (seed, Stream.TRANSFORM, epoch, position)
        result = generators.call_seeded(key, transform, _unshared(sample), rng)
    except Exception as error:
        raise RunError(
            f"`transform` failed at position {position} of epoch {epoch}:\n"
            f"{traceback.format_exc(limit=-4)}"
        ) from error
    if result is None or not isinstance(result, form):
        hint = ", a dict" if form is dict else ""
        raise RunError(f"`transform` returned {result!r:.60}. Return the sample{hint}.")
    return result


def transform_rows(transform: Transform, columns: dict[str, Any], first: int) -> dict[str, Any]:
    """Arrays with an entry for each row, as a loader would transform them from position `first`."""
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    with generators.turn, generators.preserved():
        samples = [
            tensors.without_torch(_transformed(transform, row, dict, 0, 0, position))
            for position, row in enumerate(rows, first)
        ]
    return dict(tensors.stack(samples)) if samples else columns


def _unshared(value: Any) -> Any:
    """A copy in which no two keys hold one array, so that a transform may write in place."""
    if isinstance(value, np.ndarray):
        return value.copy(order="K")
    if isinstance(value, np.generic | str | int | float):
        return value
    if tensors.is_tensor(value):
        return value.clone()
    members = tensors.map_members(_unshared, value)
    return copy.copy(value) if members is value else members
