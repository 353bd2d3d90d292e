"""Which rank this process is, and which slots of each step are its own."""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raydata.core.cluster import launchers
from raydata.core.errors import ConfigError
from raydata.core.order.positions import BatchSlice, even_slots, rank_slots
from raydata.core.source import Source


class Placement(NamedTuple):
    rank: int
    world_size: int

    def slices(self, source: Source, epoch: int, step: int, *, even: bool) -> Iterator[BatchSlice]:
        """This rank's slice of each step from the given one on, through all later epochs."""
        rank, world_size = self
        slots_of = even_slots if even else rank_slots
        last_count = -1
        for later_epoch in itertools.count(epoch):
            for later_step in range(step * (later_epoch == epoch), source.steps_in(later_epoch)):
                count = source.count(later_epoch, later_step)
                if count != last_count:
                    start, stop = slots_of(count, rank, world_size)
                    last_count = count
                yield BatchSlice(later_epoch, later_step, start, stop)

    def local_cpus(self) -> int:
        """This rank's part of its machine's CPUs."""
        launch = launchers.current_launch()
        local_size = launch.local_size if launch else None
        neighbours = min(self.world_size, local_size or self.world_size)
        return max(1, (launchers.allotted_cpus() or os.cpu_count() or 1) // neighbours)

    def without_replicas(self, replicas: int) -> "Placement":
        """The place among the groups of `replicas` neighbouring ranks that need the same batch."""
        return Placement(self.rank // replicas, self.world_size // replicas)

    def even_mask(self, count: int, missing: Sequence[int]) -> np.ndarray:
        """Which of this rank's even slots of a step hold samples of its own that did not fail."""
        slots = np.arange(*even_slots(count, *self))
        start, stop = rank_slots(count, *self)
        return (slots >= start) & (slots < stop) & ~np.isin(slots, missing)


class RankFinder:
    """A loader's rank: as it was given, else as a trainer knows it, else its process's."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self.given_rank = rank
        self.given_world_size = world_size
        #: This process's place among those that need different batches, if a trainer knows it.
        self.data_parallel: Placement | None = None
        self._group: Placement | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """A copy finds its own group."""
        return type(self), (self.given_rank, self.given_world_size)

    def placement(self) -> Placement:
        group = self.data_parallel or self._process().without_replicas(accelerate_replicas())
        return resolve_placement(self.given_rank, self.given_world_size, group)

    def among_loading(self, placement: Placement) -> Placement:
        """The place among those that share the CPUs, of which some may load the same batches."""
        process = self._process()
        if self.given_world_size == 1 or process.world_size <= placement.world_size:
            return placement
        return process

    def _process(self) -> Placement:
        """This process's place among all that were launched."""
        self._group = self._group or current_group()
        return self._group or from_environment()


def current_group() -> Placement | None:
    """This process's place in Ray Train's workers, else in torch.distributed's default group."""
    # A library that was never imported cannot have set up a group.
    if train := sys.modules.get("ray.train"):
        with contextlib.suppress(RuntimeError, DeprecationWarning):  # not in a Train worker
            context = train.get_context()
            if context.get_world_size():
                return Placement(context.get_world_rank(), context.get_world_size())
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Placement(distributed.get_rank(), distributed.get_world_size())
    return None


def accelerate_replicas() -> int:
    """How many ranks need the same batch, under Accelerate's tensor and context parallelism."""
    state = sys.modules.get("accelerate.state")
    if state is None or not state.is_initialized():
        return 1
    config = getattr(state.AcceleratorState(), "parallelism_config", None)
    return int(config.tp_size * config.cp_size) if config else 1


def resolve_placement(rank: int | None, world_size: int | None, group: Placement) -> Placement:
    """What the caller gave, else the group's."""
    if world_size is None:
        world_size = group.world_size
    if rank is None and world_size not in (1, group.world_size):
        raise ConfigError(f"world_size={world_size} needs a rank too; pass rank=.")
    if rank is None:
        rank = group.rank if world_size > 1 else 0
    if not 0 <= rank < world_size:
        raise ConfigError(
            f"rank={rank} is outside world_size={world_size}; ranks run from 0 to world_size - 1."
        )
    return Placement(rank, world_size)


def from_environment() -> Placement:
    """What torchrun set, else 0 of 1."""
    rank = os.environ.get("RANK", "")
    world_size = os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal():
        return Placement(int(rank), int(world_size))
    return Placement(0, 1)
