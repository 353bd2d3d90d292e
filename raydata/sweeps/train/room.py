"""The room on the cluster that a torch trial's workers take: waiting for it, and giving it back."""

import contextlib
import time
from collections.abc import Iterator

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from raydata.core.io import storage
from raydata.sweeps.budget import describe_workers
from raydata.sweeps.train.trials import Trial


class Room:
    """Ray keeps a placement group until its job ends, even if the actor that made it dies.

    So a trial notes the group that it holds, and whoever outlives its actor can remove that.
    """

    def __init__(self, trial: Trial, scratch: str) -> None:
        self._trial, self._note = trial, storage.join(scratch, "groups", trial.id)

    def note(self, group: PlacementGroup) -> None:
        storage.write_bytes(self._note, group.id.binary())

    def give_back(self) -> None:
        if storage.stat(self._note) is not None:
            group_id = ray.PlacementGroupID(storage.read_bytes(self._note))
            remove_placement_group(PlacementGroup(group_id))

    @contextlib.contextmanager
    def _asking(self) -> Iterator[PlacementGroup]:
        """While the group is pending, an autoscaler sees the demand."""
        setting = self._trial.setting
        group = placement_group([setting.budget.worker_resources] * setting.config.num_workers)
        try:
            self.note(group)
            yield group
        finally:
            remove_placement_group(group)

    def is_free(self) -> bool:
        with self._asking() as group:
            return bool(group.wait(1))

    def wait(self, deadline: float) -> bool:
        """False if the trial is stopped, or its time ends, before its workers fit."""
        if self.is_free():
            return True
        trial = self._trial
        budget, workers = trial.setting.budget, trial.setting.config.num_workers
        trial.note_waiting(describe_workers(workers, budget.worker_cpus, budget.use_gpu))
        with self._asking() as group:
            while not group.wait(1):
                if trial.is_asked_to_stop() or time.time() > deadline:
                    return False
        trial.update(error=None)
        return True
