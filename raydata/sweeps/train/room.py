"""The room on the cluster that a torch trial's workers take: waiting for it, and giving it back.

Ray keeps a placement group until its job ends, even if the actor that made it dies. So workers note
their group under that of the actor that they serve, and whoever outlives the actor can remove it.
"""

import contextlib
import time
from collections.abc import Iterator

import ray
from ray.util import get_current_placement_group, placement_group_table
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from raydata.core.io import storage
from raydata.sweeps.resources import describe_workers
from raydata.sweeps.train.trials import Trial

#: The owner of the workers that finish the winner, which is no actor of Tune's.
_SWEEP = "sweep"


def _group(hex_id: str) -> PlacementGroup:
    return PlacementGroup(ray.PlacementGroupID(bytes.fromhex(hex_id)))


def _owners(scratch: str) -> list[str]:
    folder = storage.join(scratch, "groups")
    names = storage.list_names(folder) if storage.is_folder(folder) else []
    return [name for name in names if name.isalnum()]  # not a note that is being written


def _give_back(scratch: str, owner: str) -> None:
    note = storage.read_bytes(storage.join(scratch, "groups", owner))
    remove_placement_group(_group(note.decode()))


def give_back_all(scratch: str) -> None:
    for owner in _owners(scratch):
        _give_back(scratch, owner)


def _pending() -> set[str]:
    groups = placement_group_table().items()
    return {key for key, group in groups if group["state"] in ("PENDING", "RESCHEDULING")}


def is_wanted() -> bool:
    """Whether someone waits for room. Any new group is pending for a moment, hence two looks."""
    if not (first := _pending()):
        return False
    time.sleep(0.3)
    return bool(first & _pending())


class Room:
    def __init__(self, scratch: str) -> None:
        own = get_current_placement_group()
        self._scratch = scratch
        self._owner = own.id.hex() if own else _SWEEP

    def note(self, group: PlacementGroup) -> None:
        uri = storage.join(self._scratch, "groups", self._owner)
        storage.write_bytes(uri, group.id.hex().encode())

    def _reclaim(self) -> None:
        """Tune removes the group of an actor that has died."""
        for owner in _owners(self._scratch):
            if owner in (self._owner, _SWEEP):
                continue
            if placement_group_table(_group(owner)).get("state", "REMOVED") == "REMOVED":
                _give_back(self._scratch, owner)

    @contextlib.contextmanager
    def _asking(self, trial: Trial) -> Iterator[PlacementGroup]:
        """While the group is pending, an autoscaler sees the demand."""
        if self._owner in _owners(self._scratch):
            _give_back(self._scratch, self._owner)
        self._reclaim()
        context = trial.context
        group = placement_group([context.budget.worker_resources] * context.config.num_workers)
        try:
            self.note(group)
            yield group
        finally:
            remove_placement_group(group)

    def is_free(self, trial: Trial) -> bool:
        with self._asking(trial) as group:
            return bool(group.wait(1))

    def wait(self, trial: Trial, deadline: float) -> bool:
        """False if the trial is stopped, or its time ends, before its workers fit."""
        if self.is_free(trial):
            return True
        budget = trial.context.budget
        workers = trial.context.config.num_workers
        trial.note_waiting(describe_workers(workers, budget.worker_cpus, budget.use_gpu))
        with self._asking(trial) as group:
            while not group.wait(1):
                if trial.is_asked_to_stop() or time.time() > deadline:
                    return False
                self._reclaim()
        trial.update(error=None)
        return True
