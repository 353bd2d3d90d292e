"""How batches reach a loader: from actors or cut on the spot, through a thread that reads ahead."""

import contextlib
import copy
import functools
import itertools
import math
import operator
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, Generic, NamedTuple, TypeVar

from raydata.core.cluster import handover
from raydata.core.cluster.pool import ActorPool
from raydata.core.errors import RunError
from raydata.core.loader import generators, tensors
from raydata.core.loader.blocks import BlockLoader, LoadedSegment, cut_blocks
from raydata.core.order.positions import BatchSlice
from raydata.core.source import BatchSource, Deferred, LoadStats, SampleSource
from raydata.core.threads import in_thread

_MAX_GROUP_BATCHES = 512

T = TypeVar("T")
_JOIN_SECONDS = 5
_POLL_SECONDS = 0.25


class Delivery(NamedTuple):
    batch: Any
    #: The samples in the batch that are not blanks.
    samples: int
    #: What happened since the last delivery that had any.
    stats: LoadStats | None
    #: The slots whose samples failed and were not replaced, where that is known.
    missing: Sequence[int] = ()

    def finished_batch(self) -> Any:
        return self.batch() if isinstance(self.batch, Deferred) else self.batch


#: Deliveries in groups, so that the work for each is shared and the threads rarely meet.
Feed = Generator[list[Delivery], None, None]


def cut_batches(source: BatchSource, slices: Iterator[BatchSlice], *, keep_size: bool) -> Feed:
    """Whole batches from the source. With `keep_size`, blanks stand in for failed samples."""
    for group in _groups(slices, source.group_samples):
        start = time.perf_counter()
        batches = list(source.early_batches(group))
        stats = source.take_stats()
        seconds = time.perf_counter() - start
        stats.seconds["decode"] = seconds - stats.seconds["read"]
        if stats.left_out and (keep_size or len(group) > 1) and isinstance(source, SampleSource):
            # Only sample by sample is it known which ones failed.
            pool = ActorPool(BlockLoader(source, None, keep_size), actors=0, ahead=0)
            yield from gather_batches(source, iter(group), pool, 1)
            continue
        deliveries = [
            Delivery(batch, slots.size, None) for batch, slots in zip(batches, group, strict=True)
        ]
        deliveries[0] = Delivery(batches[0], group[0].size - stats.left_out, stats)
        yield deliveries


def cut_in_threads(
    sources: Sequence[BatchSource], slices: Iterator[BatchSlice], *, keep_size: bool
) -> Feed:
    """The same, with each of the sources making a group at a time on a thread of its own."""

    def cut(source: BatchSource, group: list[BatchSlice]) -> list[Delivery]:
        feed = cut_batches(source, iter(group), keep_size=keep_size)
        return list(itertools.chain.from_iterable(feed))

    for source in sources[1:]:
        source.share_files(sources[0])
    running: deque[Future[list[Delivery]]] = deque()
    try:
        groups = _groups(slices, sources[0].group_samples)
        for source, group in zip(itertools.cycle(sources), groups):
            finished = running.popleft().result() if len(running) == len(sources) else None
            running.append(in_thread(functools.partial(cut, source, group), "raydata-batch"))
            if finished:
                yield finished
    finally:
        wait(running)


def _groups(slices: Iterator[BatchSlice], samples: int) -> Iterator[list[BatchSlice]]:
    """Runs of slices of one epoch, with about `samples` samples in each."""
    for _, epoch in itertools.groupby(slices, key=operator.attrgetter("epoch")):
        for first in epoch:
            count = min(_MAX_GROUP_BATCHES, samples // max(first.size, 1))
            yield [first, *itertools.islice(epoch, max(count - 1, 0))]  # noqa: B031


def gather_batches(
    source: SampleSource,
    slices: Iterator[BatchSlice],
    pool: handover.OrderedMap,
    default_block: int,
) -> Feed:
    """Regroup the actors' blocks by step. `default_block` is for a source that states no size."""
    waiting: list[LoadedSegment] = []
    sized = ((slots, source.block_samples_at(slots) or default_block) for slots in slices)
    for block in pool.map(cut_blocks(sized)):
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
    missing = []
    stats = LoadStats()
    for loaded in segments:
        missing += loaded.missing
        stats.add(loaded.stats)
    parts = [loaded.packed for loaded in segments if loaded.count] or [segments[0].packed]
    batch = source.finish_packed(parts, sum(loaded.count for loaded in segments), slots)
    stats.seconds["transfer"] += time.perf_counter() - start
    return Delivery(batch, slots.size - len(missing), stats, missing)


def pinned(feed: Feed, gpu: int) -> Feed:
    import torch

    torch.cuda.set_device(gpu)  # a new thread is on GPU 0, where every rank would take memory
    for group in feed:
        start = time.perf_counter()
        deliveries = [
            delivery._replace(batch=tensors.pin(delivery.finished_batch())) for delivery in group
        ]
        assert deliveries[0].stats is not None
        deliveries[0].stats.seconds["transfer"] += time.perf_counter() - start
        yield deliveries


class Prefetcher(Generic[T]):
    """Draws another group from `groups` whenever fewer than `depth` items are waiting.

    With a depth of 0 it draws only while the consumer waits, so the two threads never run at once
    and `groups` may borrow the global generators. `interrupt` makes a draw end soon. The thread
    ends with `owner` at the latest.
    """

    def __init__(
        self,
        groups: Generator[list[T], None, None],
        depth: int,
        interrupt: Callable[[], None] | None,
        owner: object,
    ) -> None:
        #: Whether nothing more will come: after `close`, and in a forked child.
        self.closed = False
        self._ready: deque[T] = deque()
        self._groups = groups
        self._depth = depth
        self._interrupt = interrupt
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._asked = self._resting = False
        self._finalizer = weakref.finalize(owner, self.close)
        _started.add(self)
        self._thread = threading.Thread(target=self._fill, name="raydata-prefetch", daemon=True)
        self._thread.start()

    def _fill(self) -> None:
        try:
            while self._wait_for_room():
                self._add(next(self._groups))
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
        finally:
            self._groups.close()

    def _wait_for_room(self) -> bool:
        with self._changed:
            self._resting = True
            self._changed.wait_for(
                lambda: self.closed or self._asked or len(self._ready) < self._depth
            )
            self._resting = False
            return not self.closed

    def _add(self, group: list[T]) -> None:
        with self._changed:
            if self.closed:
                return
            self._ready.extend(group)
            self._asked = False
            if self._depth:  # start on the next group while most of this one is still waiting
                self._depth = max(self._depth, len(group))
            self._changed.notify_all()

    def take(self, timeout_seconds: float | None) -> T | None:
        """The next item, or None after the timeout. An error comes at its place in the order."""
        handover.connect_if_due()
        try:
            item = self._ready.popleft()  # atomic, so the usual case takes no lock
        except IndexError:
            return self._wait_for_item(timeout_seconds)
        if self._resting and len(self._ready) < self._depth:
            with self._changed:
                self._resting = False
                self._changed.notify_all()
        return item

    def _wait_for_item(self, timeout_seconds: float | None) -> T | None:
        deadline = time.monotonic() + (math.inf if timeout_seconds is None else timeout_seconds)
        with contextlib.nullcontext() if self._depth else generators.turn:
            while True:
                seconds_left = deadline - time.monotonic()
                item = self._item_within(min(seconds_left, _POLL_SECONDS))
                if item is not None or seconds_left <= _POLL_SECONDS:
                    return item
                handover.connect_if_due()  # one large batch may take longer than Ray's start

    def _item_within(self, seconds: float) -> T | None:
        with self._changed:
            self._asked = not self._ready
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._ready or self._error or self.closed, seconds)
            if self.closed:
                raise RunError(
                    "The loader was closed while this thread waited for a batch. It has kept its "
                    "place: iterate again to go on."
                )
            if self._ready:
                self._changed.notify_all()
                return self._ready.popleft()
            if self._error is not None:
                raise self._error
            return None

    def close(self) -> None:
        """Any thread may call this."""
        if self.closed:
            return
        self._finalizer.detach()
        with self._changed:
            self.closed = True
            self._ready.clear()
            self._changed.notify_all()
        if self._interrupt is not None:
            self._interrupt()
        if threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_SECONDS)


_started: weakref.WeakSet[Prefetcher[Any]] = weakref.WeakSet()
#: Never freed: releasing the parent's Ray buffers in a child would corrupt the parent's connection.
_inherited: list[Prefetcher[Any]] = []


def _abandon_after_fork() -> None:
    """A forked child has none of the threads, and their locks may be held for ever."""
    for prefetcher in _started:
        prefetcher.closed = True
        _inherited.append(prefetcher)


os.register_at_fork(after_in_child=_abandon_after_fork)
