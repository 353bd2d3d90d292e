"""One small actor for the passing signals between a sweep, its trials' actors and their workers.

All that must outlast the sweep is in the trials' folders. The actor's process imports this module,
so it must not import torch or any other heavy library.
"""

import asyncio
import contextlib
import dataclasses
import uuid
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self

import ray
from ray.util.placement_group import (
    PlacementGroup,
    get_current_placement_group,
    remove_placement_group,
)

from raydata.core.cluster import switches
from raydata.core.errors import RunError

if TYPE_CHECKING:
    from raydata.sweeps.train.trials import Epoch

#: How long the workers of an interrupted sweep get to save a checkpoint and leave.
_SAVE_SECONDS = 10
#: The key of the channel whose workers the sweep has started, until an actor takes it.
_SPARE = "spare"


@dataclass
class Signals:
    """What one `TrainWorkers` and its workers have told each other."""

    #: The workers make it `idle` again when they are through with a trial.
    phase: Literal["idle", "assigned", "dismissed"] = "idle"
    #: The trial that is assigned, as text.
    ticket: str = ""
    #: Its epochs so far.
    history: list["Epoch"] = field(default_factory=list)
    #: The workers then save a checkpoint and leave the trial.
    trial_is_stopped: bool = False
    #: They then do the same, and take no further trial.
    search_is_stopped: bool = False
    #: Whether `TorchTrainer.fit` is running.
    has_workers: bool = False
    #: How workers that the sweep itself started have failed, if they have.
    failure: str | None = None
    #: The error that ended the workers, if a restart would meet it again.
    fault: str | None = None
    # Ray keeps a placement group until its job ends, even if the actor that made it dies. So both
    # groups are noted here, and whoever outlives that actor removes them.
    actor_group: PlacementGroup | None = None
    workers_group: PlacementGroup | None = None

    @property
    def is_stopped(self) -> bool:
        return self.trial_is_stopped or self.search_is_stopped


class MailboxActor:
    """Holds the signals of each channel, by its address."""

    def __init__(self) -> None:
        self._signals = defaultdict[str, Signals](Signals)
        self._search_is_stopped = False
        self._changed = asyncio.Condition()
        self._kept: dict[str, Any] = {}

    async def keep(self, key: str, value: Any) -> None:
        self._kept[key] = value

    async def kept(self, key: str, *, take: bool = False) -> Any:
        return self._kept.pop(key, None) if take else self._kept.get(key)

    async def post(self, address: str, changes: dict[str, Any]) -> None:
        async with self._changed:
            self._signals[address] = dataclasses.replace(self._signals[address], **changes)
            self._changed.notify_all()

    async def read(self, address: str, until: Callable[[Signals], bool], seconds: float) -> Signals:
        await self._wait(lambda: until(self._signals[address]), seconds)
        signals = self._signals[address]
        signals.search_is_stopped = self._search_is_stopped
        return signals

    async def read_all(self) -> dict[str, Signals]:
        return dict(self._signals)

    async def stop_all(self, seconds: float) -> None:
        def all_have_left() -> bool:
            return not any(signals.has_workers for signals in self._signals.values())

        self._search_is_stopped = True
        await self._wait(all_have_left, seconds)

    async def _wait(self, condition: Callable[[], bool], seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), self._changed:
                await self._changed.wait_for(condition)


def _answer(call: "ray.ObjectRef[Any]") -> Any:
    try:
        return ray.get(call)
    except ray.exceptions.ActorDiedError as error:
        raise RunError(
            "The actor through which the sweep reaches its trials has died; Ray's log has the "
            "cause. Run the sweep again."
        ) from error


class Mailbox:
    """The actor lives until `close`, on the sweep's own node, and dies with its process.

    The end of a `with` block also ends every actor and worker with a channel, and frees their room.
    """

    def __init__(self) -> None:
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        actor_type: Any = ray.remote(num_cpus=0, label_selector=here)(MailboxActor)
        self.actor = actor_type.remote()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        try:
            if error_type is None:
                self._remove_all_groups()
            else:
                with contextlib.suppress(RunError):  # it would hide the first error
                    self.stop_all(_SAVE_SECONDS)
                    self._remove_all_groups()
        finally:
            self.close()

    def close(self) -> None:
        """Workers that still wait for a trial end at their next look."""
        ray.kill(self.actor)

    def open_channel(self) -> "Channel":
        return Channel(self, uuid.uuid4().hex)

    def open_actor_channel(self) -> "Channel":
        """For one of Tune's actors, which has a placement group of its own."""
        spare = _answer(self.actor.kept.remote(_SPARE, take=True))
        channel = Channel(self, spare) if spare else self.open_channel()
        channel.post(actor_group=get_current_placement_group())
        return channel

    def open_spare_channel(self) -> "Channel":
        """For workers that start before the search. Tune's first actor gets it, and them."""
        channel = self.open_channel()
        channel.post(has_workers=True)
        _answer(self.actor.keep.remote(_SPARE, channel.address))
        return channel

    def stop_all(self, seconds: float = 0) -> None:
        """Stop all trials, also later ones, and wait this long for their workers to leave."""
        _answer(self.actor.stop_all.remote(seconds))

    def read_all(self) -> dict[str, Signals]:
        return dict(_answer(self.actor.read_all.remote()))

    def remove_orphaned_groups(self) -> None:
        """Tune removes the group of an actor that has died, but not that of its workers."""
        for address, signals in self.read_all().items():
            if signals.actor_group is None or signals.workers_group is None:
                continue
            if switches.is_removed(signals.actor_group):
                remove_placement_group(signals.workers_group)
                Channel(self, address).post(workers_group=None, has_workers=False)

    def _remove_all_groups(self) -> None:
        """Ray kills the actors in a group that is removed."""
        for signals in self.read_all().values():
            for group in (signals.actor_group, signals.workers_group):
                if group:
                    remove_placement_group(group)


@dataclass(frozen=True)
class Channel:
    """The part of the mailbox that one `TrainWorkers` shares with its workers."""

    mailbox: Mailbox
    address: str

    def post(self, **changes: object) -> None:
        """The keywords are fields of `Signals`."""
        _answer(self.mailbox.actor.post.remote(self.address, changes))

    def keep(self, value: Any) -> None:
        """Leave something for the workers that is too large to come with each `read`."""
        _answer(self.mailbox.actor.keep.remote(self.address, [ray.put(value)]))

    def kept(self) -> Any:
        """A new copy of it."""
        (reference,) = _answer(self.mailbox.actor.kept.remote(self.address))
        return ray.get(reference)

    def read(self, until: Callable[[Signals], bool] = bool, seconds: float = 0) -> Signals:
        """The signals as soon as `until` holds for them, or as they are after `seconds`."""
        signals: Signals = _answer(self.mailbox.actor.read.remote(self.address, until, seconds))
        return signals
