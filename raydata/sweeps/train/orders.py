"""What a Ray Train worker does: it takes orders for trials, until it is told to leave."""

import copy
import gc
import itertools
import math
import time
from dataclasses import dataclass

import ray.train
import torch
from ray.train.torch import get_device
from ray.util import get_current_placement_group
from torch import distributed

from raydata.core.cluster.pool import SerializedFunction
from raydata.core.io import storage
from raydata.sweeps.train import learning, room
from raydata.sweeps.train.training import TrainingLoop

_LOOK_AROUND_SECONDS = 1
#: The other ranks wait for rank 0 in a collective call, which fails after half an hour.
_IDLE_SECONDS = 300


@dataclass(frozen=True)
class Orders:
    """Numbered tickets for one group of workers, as files. An empty one ends their work."""

    folder: str

    @property
    def pause(self) -> float:
        return 0.02 if storage.is_local(self.folder) else 0.3

    def _put(self, name: str, text: str) -> None:
        storage.write_bytes(storage.join(self.folder, name), text.encode(errors="replace"))

    def _get(self, name: str) -> str | None:
        uri = storage.join(self.folder, name)
        return None if storage.stat(uri) is None else storage.read_bytes(uri).decode()

    def give(self, number: int, ticket: str) -> None:
        self._put(f"{number}.ticket", ticket)

    def take(self, number: int) -> str:
        """After their first trial, workers make way for anyone who waits for room."""
        began = time.monotonic()
        looked = -math.inf
        while True:
            if number and time.monotonic() - looked > _LOOK_AROUND_SECONDS:
                if room.is_wanted() or time.monotonic() - began > _IDLE_SECONDS:
                    return ""
                looked = time.monotonic()
            if (ticket := self._get(f"{number}.ticket")) is not None:
                return ticket
            time.sleep(self.pause)

    def mark_done(self, number: int) -> None:
        self._put(f"{number}.done", "")

    def is_done(self, number: int) -> bool:
        return self._get(f"{number}.done") is not None

    def note_fault(self, text: str) -> None:
        self._put("fault", text)

    def fault(self) -> str | None:
        """The error that ended the workers, if a restart would meet it again."""
        return self._get("fault")


@dataclass(frozen=True)
class Service:
    #: From a ticket to its trial.
    trial_of: SerializedFunction
    orders: Orders
    room: room.Room
    deadline: float

    def train(self, ticket: str) -> bool:
        """Returns whether the workers are fit for another trial."""
        # A copy unpickles anew, so no trial gets parameters that an earlier one has trained.
        trial, error = copy.copy(self.trial_of).attempt(ticket)
        if error is not None:
            raise error
        device = get_device()
        dtype = torch.get_default_dtype()
        record = TrainingLoop(trial, device, self.deadline).run()
        torch.set_default_dtype(dtype)
        # After some errors a process cannot use CUDA again.
        return record.status != "failed" or device.type != "cuda"


def _agreed(ticket: str | None) -> str:
    """Rank 0's."""
    shared = [ticket]
    distributed.broadcast_object_list(shared, 0)
    return shared[0] or ""


def serve(config: dict[str, Service]) -> None:
    service = config["service"]
    leads = ray.train.get_context().get_world_rank() == 0
    orders = service.orders
    if leads and (group := get_current_placement_group()):
        service.room.note(group)
    # Train itself restarts workers that were preempted.
    for number in itertools.dropwhile(orders.is_done, itertools.count()):
        if not (ticket := _agreed(orders.take(number) if leads else None)):
            return
        try:
            is_fit = service.train(ticket)
        except (Exception, SystemExit) as error:
            if not learning.may_pass(error):
                orders.note_fault(learning.describe(error))
            raise RuntimeError(learning.describe(error)) from None
        if leads:
            orders.mark_done(number)
        if not is_fit:
            return
        gc.collect()
        torch.cuda.empty_cache()
