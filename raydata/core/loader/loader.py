"""The loader: a place in a stream of batches, and the feed that keeps the next ones ready."""

import copy
import dataclasses
import importlib
import time
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Self, get_args

import numpy as np
import pyarrow as pa

from raydata.core.config.base import RawConfig
from raydata.core.errors import ConfigError, LoaderTimeoutError
from raydata.core.loader import feeds, tensors
from raydata.core.loader.blocks import Transform
from raydata.core.loader.handing import BatchFinisher, RankCounts
from raydata.core.loader.history import RunHistory, as_sample_ids, load_history
from raydata.core.loader.ranks import Placement, RankFinder
from raydata.core.loader.starting import (
    FeedStarter,
    LoaderNumbers,
    check_buckets,
    check_sizes,
    check_transform,
)
from raydata.core.loader.state import OnChange, TrainerEpochs, as_count
from raydata.core.order.positions import EpochSpec, Place, Stream
from raydata.core.source import SampleSource, Source
from raydata.core.store.base import AnyStore, Store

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
            `world_size`. A bucket's own `batch_size` takes its place.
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
        self.ranks = RankFinder(numbers.rank, numbers.world_size)
        self.ranks.placement()  # refuses a rank that cannot be
        # A trainer may yet split batches over fewer ranks than the group has.
        check_sizes(self.source, numbers.world_size or 1)
        check_transform(self.source, transform, data.kind)
        check_buckets(self.source)
        self._transform = transform
        self._finisher = BatchFinisher(collate_fn, device, pin_memory)

        #: The number of samples in the latest step, over all ranks.
        self.global_count: int = 0
        #: The number of samples in the latest step on this rank.
        self.local_count: int = 0
        #: The number of this rank's actors. It is 0 until they have started.
        self.num_actors: int = 0
        self._counts = RankCounts()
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
        state = vars(self) | {"_feed": None, "_counter": None}
        for name in ("_history", "ranks", "_finisher"):
            state[name] = copy.copy(state[name])
        state["_counts"] = copy.deepcopy(self._counts)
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
        return Place(self._last_epoch, self._last_step) if self._counts.batches else None

    @property
    def rank(self) -> int:
        """This process's rank, as it was given or found."""
        return self.ranks.placement().rank

    @rank.setter
    def rank(self, rank: int) -> None:
        self.ranks.given_rank = rank

    @property
    def world_size(self) -> int:
        """The number of ranks that share each global batch."""
        return self.ranks.placement().world_size

    @world_size.setter
    def world_size(self, world_size: int) -> None:
        self.ranks.given_world_size = world_size

    @property
    def global_batch_size(self) -> int:
        """The number of samples in a full step, over all ranks, unless its bucket has another."""
        return self._spec.global_batch_size

    @property
    def num_samples(self) -> int:
        """The number of samples in an epoch, over all ranks and before `drop_last`."""
        return self.source.total_in(self.epoch)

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
        return list(self._counts.stats.skipped)

    @property
    def stats(self) -> dict[str, float]:
        """This rank's counts of `batches`, `samples` and `skipped`, and where its time went.

        `read_seconds`, `decode_seconds`, `transform_seconds` and `transfer_seconds` are summed over
        its actors. `wait_seconds` is how long your loop waited for batches.
        """
        of_source = self.source.describe(self._counts.stats.tallies, *self._feed_placement)
        return self._counts.summary() | of_source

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
        laps = as_count(_LAPS, state.get(_LAPS, 0))
        history = history.rewound(place).with_excluded(self._excluded, place)
        if not (history.is_plain and self._history.is_plain and history.data is self.data):
            self.close()
            self._history = history
        self.seek(*place)
        self.trainer_epochs.restore(laps)

    def seek(self, epoch: int, step: int = 0) -> None:
        """Make the next batch that of `step` in `epoch`. Nothing before it is read."""
        self._send(self._history.checked(epoch, step))
        self.trainer_epochs.restore()

    def steps_in(self, epoch: int) -> int:
        """Return the number of steps in `epoch`. Epochs differ only after the data has changed."""
        return self._history.steps_in(as_count("epoch", epoch))

    def samples(self, epoch: int | None = None, step: int | None = None) -> pa.Table:
        """List the samples of `step` in `epoch`, over all ranks, without decoding them.

        Without arguments it is the step that was last handed out, which is `loader.last_place`.
        Each row has a `sample_id`, which stays the same in later versions, and columns that
        identify the sample, such as its file. A sample that fails to load is listed here, and its
        replacement is not; see `skipped`.
        """
        if epoch is not None and step is not None:
            return self._history.samples(self._history.checked(epoch, step))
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
        if self.even_batches and not (self._spec.shuffle or isinstance(self.source, SampleSource)):
            raise ConfigError(
                f"An unshuffled pass of `kind: {self.data.kind}` has no blanks for excluded "
                "samples. Pass even_batches=False."
            )
        self._history.samples(self.place)  # refuses a kind that cannot name its samples
        history = self._history.with_excluded(ids, self.place)
        history.source_at(*self.place)  # refuses to exclude a whole bucket
        self._excluded = np.union1d(self._excluded, ids)
        if history is not self._history:
            self.close()
            self._history = history

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. A loader that is in that epoch already keeps its step."""
        if epoch < 0:
            raise ConfigError(f"epoch={epoch} is negative; epochs count from 0.")
        if epoch != self.epoch:
            self._send(Place(as_count("epoch", int(epoch)), 0))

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
    def source(self) -> Source:
        return self._history.source_at(self.epoch, self.step)

    def _new_source(self) -> Source:
        return self._history.new_source(self._history.leg_at(self.epoch, self.step))

    def _settle(self) -> None:
        """Find the rank and the devices, which may have changed since a batch was last taken."""
        has_other_gpu = self._finisher.find_devices()
        if has_other_gpu or self.ranks.placement() != self._feed_placement:
            self.close()

    def _begin_trainer_epoch(self, epoch: int) -> None:
        announced = as_count("epoch", epoch)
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
            batch = delivery.finished_batch() if delivery else None
            self._counts.stats.seconds["wait"] += time.perf_counter() - start
            if delivery is not None:
                return self._hand_out(batch, delivery)
        except BaseException:
            self.close()
            raise
        raise LoaderTimeoutError(
            f"Step {self.step} of epoch {self.epoch} did not arrive within timeout="
            f"{self._numbers.timeout:g} s. Raise it, or add actors; the first batch also "
            "waits for them to start."
        )

    def _hand_out(self, batch: Any, delivery: feeds.Delivery) -> Any:
        _, samples, stats, missing = delivery
        counts = self._counts
        finisher = self._finisher
        history = self._history
        assert self._counter is not None
        if stats is not None:
            counts.record(stats, self._counter)
        count = self._counter.count(self.epoch, self.step)
        if finisher.collate_fn is not None:
            key = (self._spec.seed, Stream.COLLATE, *self.place, self._feed_placement.rank)
            batch = finisher.collate(batch, key, counts.stats)
        if self.even_batches:
            mask = self._feed_placement.even_mask(count, missing)
            batch = (batch, tensors.to_torch(mask))
            samples = int(mask.sum())
        if finisher.device is not None:
            batch = finisher.move(batch, counts.stats)
        leaves_out = history.exclusions and not self._spec.shuffle
        self.global_count = len(history.samples(self.place)) if leaves_out else count
        self.local_count = samples
        counts.batches += 1
        counts.samples += samples
        self.trainer_epochs.handed_out()
        self._last_epoch = self.epoch
        self._last_step = self.step
        self.step += 1
        if self.step == self._epoch_steps:
            self.epoch += 1
            self.step = 0
            self._epoch_steps = len(self)
        if history.ends and self.source is not self._counter:  # another version takes over
            self.close()
        return batch

    def _start(self) -> feeds.Prefetcher[feeds.Delivery]:
        placement = self._feed_placement = self.ranks.placement()
        self._counter = self.source
        self._epoch_steps = len(self)
        starter = FeedStarter(
            numbers=self._numbers,
            new_source=self._new_source,
            transform=self._transform,
            even_batches=self.even_batches,
            placement=placement,
            among_loading=self.ranks.among_loading(placement),
            pinning_gpu=self._finisher.feed_gpu,
        )
        feed = self._feed = starter.start(self.place, self)
        importlib.import_module("torch")
        return feed
