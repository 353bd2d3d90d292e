"""The loader: a cursor over a pass, and the machinery that keeps batches ready behind it."""

import itertools
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from raydata.core.cluster import nodes
from raydata.core.cluster.pool import ActorPool
from raydata.core.config.base import Config, RawConfig, Seed
from raydata.core.errors import ConfigError, LoaderTimeoutError
from raydata.core.loader import tensors
from raydata.core.loader.feeds import BlockMaker, Delivery, Transform, cut_batches, gather_batches
from raydata.core.loader.prefetch import Prefetcher
from raydata.core.loader.ranks import resolve_rank
from raydata.core.order.positions import BatchSlice, EpochSpec, rank_slots
from raydata.core.order.state import make_state, read_state
from raydata.core.source import BatchSource, LoadStats, SampleSource, Source
from raydata.core.store.base import Store

STAGES = ("read", "decode", "transform", "transfer", "wait")


class _Numbers(Config):
    global_batch_size: PositiveInt
    seed: Seed
    rank: int | None
    world_size: PositiveInt | None
    num_actors: NonNegativeInt | None
    cpus_per_actor: NonNegativeFloat
    prefetch_batches: PositiveInt
    timeout: NonNegativeFloat | None


class Loader:
    """Batches of a store, in an order that does not depend on the number of actors or ranks.

    Each `for` runs to the end of the current epoch. After a `break` or `load_state_dict`, the
    next one continues from that step.

    Args:
        data: what `raydata.ingest` or `raydata.open` returned.
        global_batch_size: samples in a step over all ranks; a multiple of `world_size`.
        shuffle: by default, true for `train` only.
        drop_last: by default, true for shuffled passes.
        rank, world_size: by default from Ray Train, then `torch.distributed`, then 0 and 1.
        transform: `transform(sample, rng)`, run in the actors on each sample's NumPy values.
            `rng` follows from the seed, the epoch and the sample's position.
        collate_fn: a last step on each finished batch, run in this process.
        num_actors: this rank's actors; by default its share of the cluster's CPUs.
            With 0 the work is done in this process, without Ray.
        cpus_per_actor: CPUs that each actor reserves. With none reserved, loaders cannot
            deadlock with trainers; reserve some to make a cluster scale up.
        prefetch_batches: finished batches to keep ready.
        pin_memory: page-lock batches, where there is an accelerator.
        device: where to move batches.
        timeout: seconds to wait for a batch before `LoaderTimeoutError`; None or 0 for no limit.
    """

    def __init__(
        self,
        data: Store[Any],
        global_batch_size: int,
        *,
        seed: int = 0,
        split: str = "train",
        shuffle: bool | None = None,
        drop_last: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        transform: Transform | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        num_actors: int | None = None,
        cpus_per_actor: float = 0,
        prefetch_batches: int = 2,
        pin_memory: bool = False,
        device: Any = None,
        timeout: float | None = None,
    ) -> None:
        given = {key: value for key, value in locals().items() if key in _Numbers.model_fields}
        self._numbers = numbers = RawConfig(given, "Loader").build(_Numbers)
        if not isinstance(data, Store):
            raise ConfigError(f"Loader takes a store, not {data!r:.80}; use raydata.open(path).")
        data.require_split(split)
        self.data = data
        self.rank, self.world_size = resolve_rank(numbers.rank, numbers.world_size)
        shuffle = split == "train" if shuffle is None else bool(shuffle)
        self._spec = EpochSpec(
            split=split,
            seed=numbers.seed,
            global_batch_size=numbers.global_batch_size,
            shuffle=shuffle,
            drop_last=shuffle and data.drops_last if drop_last is None else bool(drop_last),
        )
        self._source = data.source(self._spec)
        _check_sizes(self._source, self.world_size)
        if transform is not None and not isinstance(self._source, SampleSource):
            raise ConfigError(
                f"A {data.kind} batch is not a stack of samples, so it takes no `transform`. "
                "Use `collate_fn`, which gets the whole batch."
            )
        self._transform = transform
        self._device = _check_device(device)
        self._last_steps = [("transform", collate_fn)] if collate_fn else []
        if pin_memory and _has_accelerator():
            self._last_steps.append(("transfer", tensors.pin))

        #: The epoch and step of the next batch.
        self.epoch = self.step = 0
        #: The samples of the latest batch's step, over all ranks.
        self.global_count = 0
        #: This rank's actors, once it has started any.
        self.num_actors = 0
        self._stats = LoadStats()
        self._bad_sources: set[str] = set()
        self._batches = self._samples = 0
        self._feed: Prefetcher[Delivery] | None = None
        self._stop_feed: Callable[[], Any] = lambda: None

    def __len__(self) -> int:
        """The steps in an epoch, which are the same on every rank."""
        return self._source.steps

    def __iter__(self) -> Iterator[Any]:
        epoch = self.epoch
        while self.epoch == epoch:
            yield self._next()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def skipped(self) -> list[dict[str, Any]]:
        """This rank's failed samples so far: `source`, `reason`, `epoch` and `step`."""
        return list(self._stats.skipped)

    @property
    def stats(self) -> dict[str, float]:
        """This rank's counts, and seconds in each stage, summed over its actors."""
        counts = {"batches": self._batches, "samples": self._samples}
        seconds = {f"{stage}_seconds": float(self._stats.seconds[stage]) for stage in STAGES}
        return counts | {"skipped": len(self._stats.skipped)} | seconds

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out. Small, JSON, and the same on every rank."""
        return make_state(self.data.fingerprint, self._spec, self.epoch, self.step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a state, which may come from any rank of any world size."""
        self._seek(*read_state(state, self.data.fingerprint, self._spec, len(self)))

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. In that epoch already, stay: a resumed step is kept."""
        if epoch < 0:
            raise ConfigError(f"epoch={epoch} is negative; epochs count from 0.")
        if epoch != self.epoch:
            self._seek(int(epoch), 0)

    def close(self) -> None:
        """End the actors. The loader keeps its place, and starts new ones if it is used again."""
        self._stop_feed()
        self._feed = None

    def _seek(self, epoch: int, step: int) -> None:
        if (epoch, step) != (self.epoch, self.step):
            self.close()
            self.epoch, self.step = epoch, step

    def _next(self) -> Any:
        feed = self._feed = self._feed or self._start()
        start = time.perf_counter()
        try:
            delivery = feed.take(self._numbers.timeout or None)
        except BaseException:
            self.close()
            raise
        self._stats.seconds["wait"] += time.perf_counter() - start
        if delivery is None:
            raise LoaderTimeoutError(
                f"Step {self.step} of epoch {self.epoch} did not arrive within timeout="
                f"{self._numbers.timeout:g} s. Raise it, or add actors; the first batch also "
                "waits for them to start."
            )
        if delivery.stats:
            self._note(delivery.stats)
        self._batches, self._samples = self._batches + 1, self._samples + delivery.samples
        self.global_count = self._source.count(self.epoch, self.step)
        self.step += 1
        if self.step == self._source.steps:
            self.epoch, self.step = self.epoch + 1, 0
        if self._device is None:
            return delivery.batch
        start = time.perf_counter()
        batch = tensors.to_device(delivery.batch, self._device)
        self._stats.seconds["transfer"] += time.perf_counter() - start
        return batch

    def _note(self, stats: LoadStats) -> None:
        self._stats.add(stats)
        if stats.skipped:
            self._bad_sources.update(item["source"] for item in stats.skipped)
            try:
                self._source.check_budget(len(self._bad_sources), stats.skipped[-1])
            except BaseException:
                self.close()
                raise

    def _start(self) -> Prefetcher[Delivery]:
        # A source of its own: the thread of an earlier feed may still be using the last one.
        source, pool = self.data.source(self._spec), None
        shares = _shares(source, self.epoch, self.step, self.rank, self.world_size)
        if isinstance(source, BatchSource) and self._transform is None:
            groups = cut_batches(source, shares)
        else:
            assert isinstance(source, SampleSource)
            pool = self._pool(source)
            groups = gather_batches(source, shares, pool)
        feed = Prefetcher(_apply(self._last_steps, groups), self._numbers.prefetch_batches)
        self._stop_feed = weakref.finalize(self, _stop, feed, pool)
        return feed

    def _pool(self, source: SampleSource) -> ActorPool:
        actors = self._numbers.num_actors
        if actors != 0:
            cpus = nodes.cluster_cpus()  # starts Ray, which can set signal handlers only from here
            actors = actors or max(1, cpus // self.world_size)
            nodes.require_shared(source.shared_paths())
        self.num_actors = actors
        return ActorPool(
            BlockMaker(source, self._transform),
            actors=actors,
            ahead=4 * actors,
            cpus_per_actor=self._numbers.cpus_per_actor,
            rank=self.rank,
        )


def _shares(
    source: Source, epoch: int, step: int, rank: int, world_size: int
) -> Iterator[BatchSlice]:
    """A rank's shares from a step on, through all later epochs."""
    for tick in itertools.count(epoch * source.steps + step):
        at = divmod(tick, source.steps)
        yield BatchSlice(*at, *rank_slots(source.count(*at), rank, world_size))


def _apply(
    steps: list[tuple[str, Callable[[Any], Any]]], groups: Iterator[list[Delivery]]
) -> Generator[list[Delivery], None, None]:
    for group in groups:
        for stage, step in steps:
            start = time.perf_counter()
            group = [delivery._replace(batch=step(delivery.batch)) for delivery in group]
            assert group[0].stats is not None
            group[0].stats.seconds[stage] += time.perf_counter() - start
        yield group


def _stop(feed: Prefetcher[Delivery], pool: ActorPool | None) -> None:
    feed.stop()
    if pool is not None:
        pool.close()
    feed.join(timeout_seconds=5)


def _check_sizes(source: Source, world_size: int) -> None:
    size = source.spec.global_batch_size
    if size % world_size:
        lower = size - size % world_size
        choices = " or ".join(str(choice) for choice in (lower, lower + world_size) if choice)
        raise ConfigError(
            f"global_batch_size={size} does not split over {world_size} ranks; use {choices}."
        )
    if source.steps == 0:
        raise ConfigError(
            f"The {source.spec.split} split has {source.total:,} samples, too few for one batch "
            f"of global_batch_size={size}; lower it, or pass drop_last=False."
        )


def _has_accelerator() -> bool:
    import torch

    return torch.cuda.is_available()


def _check_device(device: Any) -> Any:
    if device is None:
        return None
    import torch

    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(f"device={device!r} cannot be used ({error}); try 'cpu'.") from None
