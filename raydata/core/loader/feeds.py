"""The two ways in which batches reach a loader: from actors, or cut on the spot."""

import copy
import itertools
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raydata.core.cluster.pool import ActorPool
from raydata.core.errors import RunError
from raydata.core.loader import tensors
from raydata.core.order.positions import BatchSlice
from raydata.core.source import BatchSource, LoadStats, Sample, SampleSource

Transform = Callable[[Sample, np.random.Generator], Sample]


class Delivery(NamedTuple):
    batch: Any
    samples: int
    stats: LoadStats | None


def cut_batches(source: BatchSource, shares: Iterator[BatchSlice]) -> Iterator[list[Delivery]]:
    """Batches in groups, so that the work for each is shared and the threads rarely meet."""
    for _, epoch in itertools.groupby(shares, key=lambda share: share.epoch):
        for first in epoch:
            more = min(511, source.group_samples // max(first.size, 1) - 1)
            group = [first, *itertools.islice(epoch, max(more, 0))]  # noqa: B031
            start = time.perf_counter()
            batches = list(source.batches(group))
            stats, seconds = source.take_stats(), time.perf_counter() - start
            stats.seconds["decode"] = seconds - stats.seconds["read"]
            # The group's notes go with its first batch.
            yield [
                Delivery(batch, share.size - (0 if at else stats.left_out), None if at else stats)
                for at, (batch, share) in enumerate(zip(batches, group, strict=True))
            ]


class _Piece(NamedTuple):
    """Part of a rank's share. Pieces let several actors work on one batch."""

    part: BatchSlice
    whole: BatchSlice


@dataclass
class _Made:
    piece: _Piece
    samples: list[Sample]
    stats: LoadStats
    #: Stands in for the samples where there are none.
    blank: Sample | None


@dataclass
class BlockMaker:
    """Runs in an actor."""

    source: SampleSource
    transform: Transform | None

    def __call__(self, pieces: list[_Piece]) -> list[_Made]:
        self.source.release()
        return [self._make(piece) for piece in pieces]

    def _make(self, piece: _Piece) -> _Made:
        stats, epoch = LoadStats(), piece.part.epoch
        samples = [
            self._transform(sample, epoch, position, stats)
            for position, sample in self.source.samples(piece.part, stats)
        ]
        blank = None if samples else self._transform(self.source.blank(), epoch, 0, stats)
        return _Made(piece, samples, stats, blank)

    def _transform(self, sample: Sample, epoch: int, position: int, stats: LoadStats) -> Sample:
        if self.transform is None:
            return sample
        start = time.perf_counter()
        rng = np.random.default_rng([self.source.spec.seed, epoch, position])
        try:
            result = self.transform(_unshared(sample), rng)
        except Exception:
            raise RunError(
                f"`transform` failed at position {position} of epoch {epoch}:\n"
                f"{traceback.format_exc(limit=-4)}"
            ) from None
        if not isinstance(result, dict):
            raise RunError(f"`transform` returned {result!r:.60}. Return the sample, a dict.")
        stats.seconds["transform"] += time.perf_counter() - start
        return tensors.map_leaves(
            lambda tensor: tensor.numpy(force=True), result, tensors.is_tensor
        )


def _unshared(value: Any) -> Any:
    """A copy in which no two keys hold one array, so that a transform may write in place."""
    if isinstance(value, dict):
        return {key: _unshared(member) for key, member in value.items()}
    return copy.copy(value)


def _blocks(shares: Iterator[BatchSlice], size: int) -> Iterator[list[_Piece]]:
    block, room = [], size
    for share in shares:
        start = share.start
        while True:
            stop = min(share.stop, start + room)
            block.append(_Piece(share._replace(start=start, stop=stop), share))
            room -= max(stop - start, 1)
            if room == 0:
                yield block
                block, room = [], size
            if stop == share.stop:
                break
            start = stop
    if block:
        yield block


def gather_batches(
    source: SampleSource, shares: Iterator[BatchSlice], pool: ActorPool
) -> Iterator[list[Delivery]]:
    """Regroup the actors' blocks by step."""
    samples, stats = list[Sample](), LoadStats()
    for block in pool.map(_blocks(shares, source.block_samples)):
        finished = []
        for made in block:
            samples += made.samples
            stats.add(made.stats)
            if made.piece.part.stop < made.piece.whole.stop:
                continue
            start = time.perf_counter()
            batch = source.finish(samples or [made.blank or {}], len(samples), made.piece.whole)
            stats.seconds["transfer"] += time.perf_counter() - start
            finished.append(Delivery(batch, len(samples), stats))
            samples, stats = [], LoadStats()
        if pool.in_process:  # the next block will overwrite these samples' memory
            samples = copy.deepcopy(samples)
        if finished:
            yield finished
