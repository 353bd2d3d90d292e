"""How a loader starts a feed: on its own threads, or on actors."""

import dataclasses
import importlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from raydata.core.buckets import BucketedSource
from raydata.core.cluster import handover, nodes
from raydata.core.cluster.pool import ActorPool
from raydata.core.config.base import (
    MAX_SECONDS,
    MAX_WORKERS,
    Config,
    Length,
    Seed,
    Total,
    Workers,
)
from raydata.core.errors import ConfigError
from raydata.core.loader import feeds
from raydata.core.loader.blocks import BlockLoader, Transform
from raydata.core.loader.ranks import Placement
from raydata.core.loader.state import OnChange
from raydata.core.order.positions import BatchSlice, Place
from raydata.core.source import BatchSource, SampleSource, Source

if TYPE_CHECKING:
    from raydata.core.loader.loader import Loader

_BLOCKS_AHEAD_PER_ACTOR = 4
#: Each holds a batch, and more would mostly wait for memory and for the GIL.
_MAX_THREADS = 8


class LoaderNumbers(Config):
    global_batch_size: Total
    seed: Seed
    rank: int | None
    world_size: Length | None
    num_actors: Workers | None
    cpus_per_actor: Annotated[float, Field(ge=0, le=MAX_WORKERS)]
    prefetch_batches: Annotated[int, Field(gt=0, le=MAX_WORKERS)]
    timeout: Annotated[float, Field(ge=0, le=MAX_SECONDS)] | None
    on_change: OnChange


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeedStarter:
    numbers: LoaderNumbers
    new_source: Callable[[], Source]
    transform: Transform | None
    even_batches: bool
    #: The place among the ranks that share a step, and among the processes that share the CPUs.
    placement: Placement
    among_loading: Placement
    #: The GPU for which the feed page-locks its batches, if any.
    pinning_gpu: int | None

    def start(self, place: Place, owner: "Loader") -> feeds.Prefetcher[feeds.Delivery]:
        """The feed ends with its `owner`, and does not keep that alive."""
        numbers = self.numbers
        placement = self.placement
        source = self.new_source()
        borrows_generators = source.assembles_with_user_code
        # The first samples are decoded while torch is imported. Anything else may need it at once.
        if isinstance(source, BatchSource) or borrows_generators or self.transform is not None:
            importlib.import_module("torch")
        check_sizes(source, placement.world_size)
        slices = placement.slices(source, place.epoch, place.step, even=self.even_batches)
        if isinstance(source, BatchSource) and self.transform is None:
            groups = self._cut(source, slices)
            interrupt = None
        else:
            assert isinstance(source, SampleSource)
            work = BlockLoader(source, self.transform, keep_size=self.even_batches)
            pool = self._pool(work, owner)
            rank_batch_size = max(source.stride // placement.world_size, 1)
            groups = feeds.gather_batches(source, slices, pool, rank_batch_size)
            interrupt = pool.close
            borrows_generators |= numbers.num_actors == 0 and work.calls_user_code
        if self.pinning_gpu is not None:
            groups = feeds.pinned(groups, self.pinning_gpu)
        depth = 0 if borrows_generators else numbers.prefetch_batches
        return feeds.Prefetcher(groups, depth, interrupt, owner=owner)

    def _cut(self, source: BatchSource, slices: Iterator[BatchSlice]) -> feeds.Feed:
        threads = self.numbers.num_actors or min(_MAX_THREADS, self.among_loading.local_cpus())
        threads = min(threads, source.max_threads)
        if threads == 1:
            return feeds.cut_batches(source, slices, keep_size=self.even_batches)
        copies: list[Any] = [self.new_source() for _ in range(threads - 1)]
        return feeds.cut_in_threads([source, *copies], slices, keep_size=self.even_batches)

    def _pool(self, work: BlockLoader, owner: "Loader") -> handover.OrderedMap:
        numbers = self.numbers
        placement = self.among_loading
        if numbers.num_actors == 0:
            return ActorPool(work, actors=0, ahead=0)
        shared_paths = work.source.shared_paths()
        loader = weakref.ref(owner)  # the feed must not keep its loader alive

        def on_ray(work: handover.Work) -> ActorPool:
            default = nodes.default_actors(*placement)
            actors = numbers.num_actors or default
            nodes.require_shared(shared_paths)
            if (alive := loader()) is not None:
                alive.num_actors = actors
            return ActorPool(
                work,
                actors=actors,
                ahead=_BLOCKS_AHEAD_PER_ACTOR * actors,
                cpus_per_actor=numbers.cpus_per_actor,
                rank=placement.rank,
            )

        return handover.without_waiting(
            work, on_ray, for_loader=True, isolated=work.calls_user_code
        )


def check_sizes(source: Source, world_size: int) -> None:
    sizes = source.batch_sizes()
    for option, size in sizes.items():
        if size % world_size:
            lower = size - size % world_size
            choices = " or ".join(str(choice) for choice in (lower, lower + world_size) if choice)
            raise ConfigError(
                f"{option}={size} does not split over {world_size} ranks; use {choices}."
            )
    if source.steps == 0:
        too_large = [option for option, size in sizes.items() if size > source.total]
        option = too_large[0] if too_large else next(iter(sizes))
        raise ConfigError(
            f"The {source.spec.split} split has {source.total:,} samples, too few for one batch "
            f"of {option}={sizes[option]}; lower it, or pass drop_last=False."
        )


def check_transform(source: Source, transform: Transform | None, kind: str) -> None:
    """Without a transform, samples must stack as they are."""
    if isinstance(source, SampleSource):
        if transform is None:
            source.require_stackable()
    elif transform is not None:
        raise ConfigError(
            f"A {kind} batch is not a stack of samples, so it takes no `transform`. "
            "Use `collate_fn`, which gets the whole batch."
        )


def check_buckets(source: Source) -> None:
    """Only a loader knows the batch size, and so which buckets are too small."""
    if not isinstance(source, BucketedSource):
        return
    source.require_steps_for_all()
    if joins := list(source.describe_joins()):
        warnings.warn("\n".join(joins), stacklevel=3)
