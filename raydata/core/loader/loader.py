"""The loader: a place in a stream of batches, and the feed that keeps the next ones ready."""

import copy
import dataclasses
import importlib
import operator
import time
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Self, get_args

import numpy as np
import pyarrow as pa

from raydata.core.config.base import (
    MAX_EPOCH,
    RawConfig,
)
from raydata.core.errors import ConfigError, LoaderTimeoutError
from raydata.core.loader import feeds, generators, ranks, tensors
from raydata.core.loader.blocks import Transform
from raydata.core.loader.history import RunHistory, as_sample_ids, load_history
from raydata.core.loader.ranks import Placement
from raydata.core.loader.starting import FeedStarter, LoaderNumbers, check_sizes
from raydata.core.loader.state import OnChange, TrainerEpochs
from raydata.core.order.positions import EpochSpec, Place, Stream
from raydata.core.source import LoadStats, SampleSource, Source
from raydata.core.store.base import AnyStore, Store

STAGES = ("read", "decode", "transform", "transfer", "wait")
#: The key of `TrainerEpochs.laps`, in a state that has any.
_LAPS = "laps"


class Loader:
    """Yields the batches of a store, in an order that does not depend on actors or ranks.

    Each `for` loop runs to the end of the current epoch. After a `break`, `seek` or
    `load_state_dict`, the next loop continues from that step. `len(loader)` is the number of steps
    in the current epoch. A `with` block closes the loader at its end.

    Args:
        data: A store from `raydata.ingest`, `open`, `mix` or `from_dataset`.
        global_batch_size: The number of samples in a step, over all ranks. It must be a multiple of
            `world_size`.
        seed: The order and all random choices follow from it. Give every rank the same one.
        split: `train`, `val` or `test`.
        shuffle: Whether each epoch has a new order. By default only `train` is shuffled.
        drop_last: Whether to drop an epoch's last batch if it is short. By default a shuffled pass
            drops it, except for `kind: relations`.
        even_batches: Give all ranks equally many samples in every step, and yield `(batch, mask)`.
            The mask is false for a sample that only fills the batch.
        rank, world_size: This process's place among those that train. By default they come from Ray
            Train, then `torch.distributed`, then torchrun's environment, and are otherwise 0 and 1.
            The group may be set up after the loader is made. Under a trainer's tensor parallelism
            they are those of the data-parallel group.
        transform: A function `transform(sample, rng)` that the actors run on each sample. `rng` and
            the global generators of Python, NumPy and torch follow from the seed, the epoch and the
            sample's position.
        collate_fn: A function that gets each finished batch, on the caller's thread. The global
            generators follow from the seed, the epoch, the step and the rank.
        num_actors: The number of Ray actors for this rank, by default its share of the cluster's
            CPUs. With 0 the work is done in this process, without Ray. While a local Ray starts,
            the same batches are made without it. A graph is always sampled in this process, on this
            many threads.
        cpus_per_actor: The CPUs that each actor reserves. With none reserved, loaders cannot
            deadlock with trainers. Reserve some to make a cluster scale up.
        prefetch_batches: The number of finished batches to keep ready.
        pin_memory: Page-lock the batches, if the process that iterates has a GPU.
        device: The device to move batches to. `"cuda"` is the current GPU when a loop starts.
        timeout: The seconds to wait for a batch. None or 0 sets no limit.
        on_change: The default for `load_state_dict`. Set it here if a trainer loads the state.

    Raises:
        ConfigError: An argument is wrong, or the split is missing or too small for a batch.
        LoaderTimeoutError: In a loop, no batch arrived within `timeout`.
    """

    #: Lightning reads this of any loader that has a `sampler`.
    batch_sampler = None

    def __init__(
        self,
        data: AnyStore,
        global_batch_size: int,
        *,
        seed: int = 0,
        split: str = "train",
        shuffle: bool | None = None,
        drop_last: bool | None = None,
        even_batches: bool = False,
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
        on_change: OnChange = "refuse",
    ) -> None:
        arguments = {
            key: value for key, value in locals().items() if key in LoaderNumbers.model_fields
        }
        self._numbers = numbers = RawConfig(arguments, "Loader").build(LoaderNumbers)
        if not isinstance(data, Store):
            raise ConfigError(
                f"Loader takes a store, not {data!r:.80}; use raydata.open(path), or "
                "raydata.from_dataset(dataset)."
            )
        data.require_split(split)
        if shuffle is None:
            shuffle = split == "train"
        if drop_last is None:
            drop_last = shuffle and data.drops_last
        self._given_data = data
        self.even_batches = bool(even_batches)
        self._spec = EpochSpec(
            split=split,
            seed=numbers.seed,
            global_batch_size=numbers.global_batch_size,
            shuffle=bool(shuffle),
            drop_last=bool(drop_last),
        )
        self._history = RunHistory(data, self._spec)
        #: What `exclude` was given, which also holds after an earlier state is loaded.
        self._excluded = np.zeros(0, np.int64)
        #: The epoch of the next batch, counted from 0.
        self.epoch: int = 0
        #: The step of the next batch within its epoch, counted from 0.
        self.step: int = 0
        self._last_epoch = self._last_step = -1
        self._group: Placement | None = None
        #: This process's place among those that need different batches, if a trainer knows it.
        self.data_parallel: Placement | None = None
        self._given_rank = numbers.rank
        self._given_world_size = numbers.world_size
        self._placement()  # refuses a rank that cannot be
        # A trainer may yet split batches over fewer ranks than the group has.
        check_sizes(self._source, numbers.world_size or 1)
        if transform is not None and not isinstance(self._source, SampleSource):
            raise ConfigError(
                f"A {data.kind} batch is not a stack of samples, so it takes no `transform`. "
                "Use `collate_fn`, which gets the whole batch."
            )
        if transform is None and isinstance(self._source, SampleSource):
            self._source.require_stackable()
        self._transform = transform
        self._collate_fn = collate_fn
        if device is not None:
            tensors.check_device_name(device)
        self._given_device = device
        self._pin_memory = pin_memory
        self._device: Any = None
        self._pinning_gpu: int | None = None

        #: The number of samples in the latest step, over all ranks.
        self.global_count: int = 0
        #: The number of samples in the latest step on this rank.
        self.local_count: int = 0
        #: The number of this rank's actors. It is 0 until they have started.
        self.num_actors: int = 0
        self._stats = LoadStats()
        self._bad_sources: set[str] = set()
        self._batches = self._samples = 0
        self.trainer_epochs = TrainerEpochs()
        self._feed: feeds.Prefetcher[feeds.Delivery] | None = None
        self._feed_placement = Placement(0, 1)
        #: While a feed runs: the source that counts its samples, and the current epoch's steps.
        self._counter: Source | None = None
        self._epoch_steps = 0

    def __len__(self) -> int:
        """The steps in the current epoch, which are the same on every rank."""
        return self._history.steps_in(self.epoch)

    def __iter__(self) -> Iterator[Any]:
        self._settle()
        held = self.trainer_epochs.held
        if held is not None:
            self._move(held)
        epoch = self.epoch
        while self.epoch == epoch:
            yield self._next()
            if self.trainer_epochs.held is not held:  # the trainer has taken a batch since
                held = self.trainer_epochs.held
                self._move(held or self.place)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps the place. It finds its own rank, and starts its own feed."""
        state = vars(self) | dict.fromkeys(
            ("_feed", "_counter", "_group", "data_parallel", "_device")
        )
        state["_history"] = copy.copy(self._history)
        for name in ("_stats", "_bad_sources"):
            state[name] = copy.deepcopy(state[name])
        state["trainer_epochs"] = dataclasses.replace(self.trainer_epochs, held=None, trained=None)
        return state

    @property
    def data(self) -> AnyStore:
        """The store. After a change of version it has the statistics that the run began with."""
        return self._history.data

    @property
    def on_change(self) -> OnChange:
        return self._numbers.on_change

    @property
    def has_changed(self) -> bool:
        """Whether the run has gone on over another version, so that epochs may differ in length."""
        return bool(self._history.ends)

    @property
    def place(self) -> Place:
        return Place(self.epoch, self.step)

    @property
    def last_place(self) -> Place | None:
        """The epoch and step of the batch that was last handed out, if any was."""
        return Place(self._last_epoch, self._last_step) if self._batches else None

    @property
    def rank(self) -> int:
        """This process's rank, as it was given or found."""
        return self._placement().rank

    @rank.setter
    def rank(self, rank: int) -> None:
        self._given_rank = rank

    @property
    def world_size(self) -> int:
        """The number of ranks that share each global batch."""
        return self._placement().world_size

    @world_size.setter
    def world_size(self, world_size: int) -> None:
        self._given_world_size = world_size

    @property
    def global_batch_size(self) -> int:
        """The number of samples in a full step, over all ranks."""
        return self._spec.global_batch_size

    @property
    def num_samples(self) -> int:
        """The number of samples in an epoch, over all ranks and before `drop_last`."""
        return self._source.total_in(self.epoch)

    @property
    def sampler(self) -> SimpleNamespace:
        """What trainers expect of a `DataLoader`. It has only `set_epoch`.

        `sampler.set_epoch(n)` goes to the start of epoch `n`, even from within it. Just after
        `seek` or `load_state_dict` it stays, and later epochs count on from there.
        """
        return SimpleNamespace(set_epoch=self._begin_trainer_epoch)

    @property
    def skipped(self) -> list[dict[str, Any]]:
        """The samples that failed on this rank, with `source`, `reason`, `epoch` and `step`."""
        return list(self._stats.skipped)

    @property
    def stats(self) -> dict[str, float]:
        """This rank's counts of `batches`, `samples` and `skipped`, and where its time went.

        `read_seconds`, `decode_seconds`, `transform_seconds` and `transfer_seconds` are summed over
        its actors. `wait_seconds` is how long your loop waited for batches.
        """
        counts = {"batches": self._batches, "samples": self._samples}
        seconds = {f"{stage}_seconds": float(self._stats.seconds[stage]) for stage in STAGES}
        of_source = self._source.describe(self._stats.tallies, *self._feed_placement)
        return counts | {"skipped": len(self._stats.skipped)} | seconds | of_source

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch that was handed out.

        The state is a small dict of JSON values, and is the same on every rank.
        """
        place = self.trainer_epochs.trained or self.place
        state = self._history.state(place)
        if self.trainer_epochs.laps:
            state[_LAPS] = self.trainer_epochs.laps
        return state

    def load_state_dict(self, state: Mapping[str, Any], on_change: OnChange | None = None) -> None:
        """Continue from a state, which may come from any rank of any world size.

        Args:
            state: What `state_dict` returned.
            on_change: What to do with a state from an earlier version of the store, by default what
                the loader was told. `"refuse"` raises an error that says what differs. With
                `"continue"`, an epoch of videos or episodes goes on with the samples that it has
                not yet given, and other kinds take the new version from the next epoch on.
                Statistics stay those that the run began with.

        Raises:
            StateError: The state is of other data, another seed, split or batch size, or other
                options that shape batches.
        """
        if on_change not in (None, *get_args(OnChange)):
            raise ConfigError(f'on_change={on_change!r} is no choice; use "refuse" or "continue".')
        history, place = load_history(
            state, self._given_data, self._spec, on_change or self.on_change
        )
        laps = _count(_LAPS, state.get(_LAPS, 0))
        history = history.rewound(place).with_excluded(self._excluded, place)
        if not (history.is_plain and self._history.is_plain and history.data is self.data):
            self.close()
            self._history = history
        self.seek(*place)
        self.trainer_epochs.restore(laps)

    def seek(self, epoch: int, step: int = 0) -> None:
        """Make the next batch that of `step` in `epoch`. Nothing before it is read."""
        self._send(self._checked(epoch, step))
        self.trainer_epochs.restore()

    def steps_in(self, epoch: int) -> int:
        """Return the number of steps in `epoch`. Epochs differ only after the data has changed."""
        return self._history.steps_in(_count("epoch", epoch))

    def samples(self, epoch: int | None = None, step: int | None = None) -> pa.Table:
        """List the samples of `step` in `epoch`, over all ranks, without decoding them.

        Without arguments it is the step that was last handed out, which is `loader.last_place`.
        Each row has a `sample_id`, which stays the same in later versions, and columns that
        identify the sample, such as its file. A sample that fails to load is listed here, and its
        replacement is not; see `skipped`.
        """
        if epoch is not None and step is not None:
            return self._history.samples(self._checked(epoch, step))
        if epoch is not None or step is not None or self.last_place is None:
            raise ConfigError(
                "`samples` needs an epoch and a step. Without both it names the batch that was "
                "last handed out, once there is one."
            )
        return self._history.samples(self.last_place)

    def exclude(self, sample_ids: Any) -> None:
        """Stop yielding some samples. Call it on every rank, at the same step.

        A shuffled pass replaces them as it does bad samples, and no other sample moves. An
        unshuffled pass leaves them out. The state records them, and they stay excluded if this
        loader seeks back or loads an earlier state.

        Args:
            sample_ids: Values from the column `sample_id` of `samples`, or such a table.
        """
        ids = as_sample_ids(sample_ids)
        if self.even_batches and not (self._spec.shuffle or isinstance(self._source, SampleSource)):
            raise ConfigError(
                f"An unshuffled pass of `kind: {self.data.kind}` has no blanks for excluded "
                "samples. Pass even_batches=False."
            )
        self._history.samples(self.place)  # refuses a kind that cannot name its samples
        self._excluded = np.union1d(self._excluded, ids)
        history = self._history.with_excluded(ids, self.place)
        if history is not self._history:
            self.close()
            self._history = history

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. A loader that is in that epoch already keeps its step."""
        if epoch < 0:
            raise ConfigError(f"epoch={epoch} is negative; epochs count from 0.")
        if epoch != self.epoch:
            self._send(Place(_count("epoch", int(epoch)), 0))

    def leave_trainer(self) -> None:
        """Go back to the first batch that a trainer did not finish, and follow it no longer."""
        self._move(self.trainer_epochs.trained or self.place)
        self.trainer_epochs.held = self.trainer_epochs.trained = None

    def close(self) -> None:
        """Stop loading, from any thread. The loader keeps its place, and may be used again."""
        feed = self._feed
        self._feed = None
        if feed is not None:
            feed.close()

    @property
    def _source(self) -> Source:
        return self._history.source_at(self.epoch, self.step)

    def _new_source(self) -> Source:
        return self._history.new_source(self._history.leg_at(self.epoch, self.step))

    def _checked(self, epoch: int, step: int) -> Place:
        place = Place(_count("epoch", epoch), _count("step", step))
        steps = self.steps_in(place.epoch)
        if place.step >= steps:
            raise ConfigError(
                f"step={step} is past the {steps} steps of an epoch. For a count of steps "
                "over all epochs, use seek(*divmod(steps, len(loader)))."
            )
        return place

    def _process(self) -> Placement:
        """This process's place among all that were launched."""
        self._group = self._group or ranks.current_group()
        return self._group or ranks.from_environment()

    def _placement(self) -> Placement:
        group = self.data_parallel or self._process().without_replicas(ranks.accelerate_replicas())
        return ranks.resolve_placement(self._given_rank, self._given_world_size, group)

    def _among_loading(self) -> Placement:
        """The place among those that share the CPUs, of which some may load the same batches."""
        process = self._process()
        if self._given_world_size == 1 or process.world_size <= self._feed_placement.world_size:
            return self._feed_placement
        return process

    def _settle(self) -> None:
        """Find the rank and the devices, which may have changed since a batch was last taken."""
        if self._given_device is not None:
            self._device = tensors.usable_device(self._given_device)
        gpu = tensors.pinning_gpu(self._device) if self._pin_memory else None
        if self._placement() != self._feed_placement or gpu != self._pinning_gpu:
            self.close()
        self._pinning_gpu = gpu

    def _begin_trainer_epoch(self, epoch: int) -> None:
        announced = _count("epoch", epoch)
        epochs = self.trainer_epochs
        may_hold_a_batch = epochs.held and epochs.restored and epochs.announced is None
        place = epochs.begin(announced, self.place)
        if not may_hold_a_batch:
            self._send(place)

    def _send(self, place: Place) -> None:
        self._move(place)
        self.trainer_epochs.moved(place)

    def _move(self, place: Place) -> None:
        if place != self.place:
            self.close()
            self.epoch, self.step = place
            self._history = self._history.rewound(place)

    def _next(self) -> Any:
        feed = self._feed
        if feed is None or feed.closed:
            feed = self._start()
        start = time.perf_counter()
        try:
            delivery = feed.take(self._numbers.timeout or None)
            self._stats.seconds["wait"] += time.perf_counter() - start
            if delivery is not None:
                return self._hand_out(delivery)
        except BaseException:
            self.close()
            raise
        raise LoaderTimeoutError(
            f"Step {self.step} of epoch {self.epoch} did not arrive within timeout="
            f"{self._numbers.timeout:g} s. Raise it, or add actors; the first batch also "
            "waits for them to start."
        )

    def _hand_out(self, delivery: feeds.Delivery) -> Any:
        batch, samples, stats, missing = delivery
        if stats is not None:
            self._record(stats)
        history = self._history
        assert self._counter is not None
        count = self._counter.count(self.epoch, self.step)
        if self._collate_fn is not None:
            batch = self._collate(self._collate_fn, batch)
        if self.even_batches:
            mask = self._feed_placement.even_mask(count, missing)
            batch = (batch, tensors.to_torch(mask))
            samples = int(mask.sum())
        if self._device is not None:
            start = time.perf_counter()
            batch = tensors.to_device(batch, self._device)
            self._stats.seconds["transfer"] += time.perf_counter() - start
        leaves_out = history.exclusions and not self._spec.shuffle
        self.global_count = len(history.samples(self.place)) if leaves_out else count
        self.local_count = samples
        self._batches += 1
        self.trainer_epochs.handed_out()
        self._samples += samples
        self._last_epoch = self.epoch
        self._last_step = self.step
        self.step += 1
        if self.step == self._epoch_steps:
            self.epoch += 1
            self.step = 0
            self._epoch_steps = len(self)
        if history.ends and self._source is not self._counter:  # another version takes over
            self.close()
        return batch

    def _collate(self, collate_fn: Callable[[Any], Any], batch: Any) -> Any:
        start = time.perf_counter()
        key = (self._spec.seed, Stream.COLLATE, self.epoch, self.step, self._feed_placement.rank)
        with generators.turn, generators.preserved():
            batch = generators.call_seeded(key, collate_fn, batch)
        collated = time.perf_counter()
        self._stats.seconds["transform"] += collated - start
        if self._pinning_gpu is not None:
            batch = tensors.pin(batch)
            self._stats.seconds["transfer"] += time.perf_counter() - collated
        return batch

    def _record(self, stats: LoadStats) -> None:
        self._stats.add(stats)
        if stats.skipped:
            self._bad_sources.update(item["source"] for item in stats.skipped)
            for failure in reversed(stats.skipped):
                self._source.check_budget(len(self._bad_sources), failure)

    def _start(self) -> feeds.Prefetcher[feeds.Delivery]:
        placement = self._feed_placement = self._placement()
        self._counter = self._source
        self._epoch_steps = len(self)
        starter = FeedStarter(
            numbers=self._numbers,
            new_source=self._new_source,
            transform=self._transform,
            even_batches=self.even_batches,
            placement=placement,
            among_loading=self._among_loading(),
            pinning_gpu=self._pinning_gpu if self._collate_fn is None else None,
        )
        feed = self._feed = starter.start(self.place, self)
        importlib.import_module("torch")
        return feed


def _count(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < 0:
        raise ConfigError(f"{name}={value!r} is not a whole number of 0 or more.")
    if value > MAX_EPOCH:
        raise ConfigError(f"{name}={value!r} is past the limit of {MAX_EPOCH:,}; lower it.")
    return operator.index(value)
