"""The two ways in which batches reach a loader: from actors, or cut on the spot."""

import copy
import functools
import itertools
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from raydata.core.cluster.pool import ActorPool
from raydata.core.loader import tensors
from raydata.core.loader.blocks import BlockLoader, LoadedSegment, cut_blocks
from raydata.core.order.positions import BatchSlice
from raydata.core.source import BatchSource, LoadStats, SampleSource
from raydata.core.threads import in_thread

_MAX_GROUP_BATCHES = 512


class Delivery(NamedTuple):
    batch: Any
    #: The samples in the batch that are not blanks.
    samples: int
    #: What happened since the last delivery that had any.
    stats: LoadStats | None
    #: The slots whose samples failed and were not replaced, where that is known.
    missing: Sequence[int] = ()


#: Deliveries in groups, so that the work for each is shared and the threads rarely meet.
Feed = Generator[list[Delivery], None, None]


def cut_batches(source: BatchSource, slices: Iterator[BatchSlice], *, keep_size: bool) -> Feed:
    """Whole batches from the source. With `keep_size`, blanks stand in for failed samples."""
    for group in _groups(slices, source.group_samples):
        start = time.perf_counter()
        batches = list(source.batches(group))
        stats = source.take_stats()
        seconds = time.perf_counter() - start
        stats.seconds["decode"] = seconds - stats.seconds["read"]
        if keep_size and stats.left_out and isinstance(source, SampleSource):
            # Only sample by sample is it known which ones failed.
            pool = ActorPool(BlockLoader(source, None, keep_size), actors=0, ahead=0)
            yield from gather_batches(source, iter(group), pool, source.block_samples or 1)
            continue
        deliveries = [
            Delivery(batch, slots.size, None) for batch, slots in zip(batches, group, strict=True)
        ]
        deliveries[0] = Delivery(batches[0], group[0].size - stats.left_out, stats)
        yield deliveries


def cut_in_threads(sources: Sequence[BatchSource], slices: Iterator[BatchSlice]) -> Feed:
    """The same, with each of the sources making a batch at a time on a thread of its own."""

    def cut(source: BatchSource, slots: BatchSlice) -> list[Delivery]:
        return next(cut_batches(source, iter([slots]), keep_size=False))

    running: deque[Future[list[Delivery]]] = deque()
    try:
        for source, slots in zip(itertools.cycle(sources), slices):
            finished = running.popleft().result() if len(running) == len(sources) else None
            running.append(in_thread(functools.partial(cut, source, slots), "raydata-batch"))
            if finished:
                yield finished
    finally:
        wait(running)


def _groups(slices: Iterator[BatchSlice], samples: int) -> Iterator[list[BatchSlice]]:
    """Runs of slices of one epoch, with about `samples` samples in each."""
    for _, epoch in itertools.groupby(slices, key=lambda slots: slots.epoch):
        while (first := next(epoch, None)) is not None:
            count = min(_MAX_GROUP_BATCHES, samples // max(first.size, 1))
            yield [first, *itertools.islice(epoch, max(count - 1, 0))]  # noqa: B031


def gather_batches(
    source: SampleSource, slices: Iterator[BatchSlice], pool: ActorPool, block_samples: int
) -> Feed:
    """Regroup the actors' blocks by step."""
    waiting: list[LoadedSegment] = []
    for block in pool.map(cut_blocks(slices, block_samples)):
        deliveries = []
        for loaded in block:
            waiting.append(loaded)
            if loaded.segment.slots.stop == loaded.segment.batch.stop:
                deliveries.append(_join(source, waiting))
                waiting = []
        if pool.in_process and waiting:  # the next block will overwrite these samples' memory
            waiting[-1] = copy.deepcopy(waiting[-1])
        if deliveries:
            yield deliveries


def _join(source: SampleSource, segments: list[LoadedSegment]) -> Delivery:
    start = time.perf_counter()
    slots = segments[0].segment.batch
    samples = []
    missing = []
    stats = LoadStats()
    for loaded in segments:
        samples += loaded.samples
        missing += loaded.missing
        stats.add(loaded.stats)
    batch = source.finish(samples or [segments[0].blank], len(samples), slots)
    stats.seconds["transfer"] += time.perf_counter() - start
    return Delivery(batch, slots.size - len(missing), stats, missing)


def pinned(feed: Feed, gpu: int) -> Feed:
    import torch

    torch.cuda.set_device(gpu)  # a new thread is on GPU 0, where every rank would take memory
    for group in feed:
        start = time.perf_counter()
        deliveries = [delivery._replace(batch=tensors.pin(delivery.batch)) for delivery in group]
        assert deliveries[0].stats is not None
        deliveries[0].stats.seconds["transfer"] += time.perf_counter() - start
        yield deliveries
