"""A trial, and the folder that lets it go on after any interruption."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from raydata.core.errors import RunError, suggest
from raydata.core.io import storage
from raydata.core.store.base import FORMAT_VERSION, require_version
from raydata.core.store.shards import read_json, write_json
from raydata.kinds import objective_type
from raydata.objectives.base import Objective
from raydata.sweeps.config import SweepConfig
from raydata.sweeps.recipes import BATCH_SIZE, Recipe
from raydata.sweeps.search.budget import Budget

CHECKPOINT, BEST, STOP, _RECORD = "checkpoint.pt", "best.pt", "stop", "progress.json"


@dataclass(frozen=True)
class Goal:
    metric: str
    mode: Literal["min", "max"]

    def merit(self, metrics: dict[str, Any]) -> float:
        """Higher is better. NaN, which JSON holds as None, is the worst."""
        if self.metric not in metrics:
            raise RunError(f"There is no metric {self.metric!r}; {suggest(self.metric, metrics)}")
        if (value := metrics[self.metric]) is None or not math.isfinite(value):
            return -math.inf
        return float(value if self.mode == "max" else -value)


@dataclass
class Record:
    status: Literal["unfinished", "stopped", "done", "failed"] = "unfinished"
    #: For each epoch: `epoch` from 1, `train_loss`, and the metrics of `val`.
    history: list[dict[str, Any]] = field(default_factory=list)
    error: str | None = None
    #: `training` from the first batch on, `waiting` for data in that time; `overhead` is the rest.
    seconds: dict[str, float] = field(default_factory=dict)

    def best(self, goal: Goal) -> dict[str, Any] | None:
        """The first of the best epochs. A failed trial has none."""
        if self.status == "failed" or not self.history:
            return None
        return max(self.history, key=lambda epoch: goal.merit(epoch["val"]))


@dataclass(frozen=True)
class Setting:
    """What all trials of a sweep share."""

    data: Any
    #: Without its data and its secrets, which workers do not need.
    config: SweepConfig
    goal: Goal
    budget: Budget
    out: str

    def task(self, data: Any) -> Objective:
        wanted = {self.goal.metric, *(gate.metric for gate in self.config.gates)}
        return objective_type(data.kind)(data, wanted, self.config.exclude_seen)


@dataclass(frozen=True)
class Trial:
    id: str
    family: str
    recipe: Recipe
    setting: Setting

    @property
    def task(self) -> Objective:
        return self.setting.task(self.recipe.view_of(self.setting.data))

    @property
    def batch_size(self) -> int:
        return int(self.recipe.params.get(BATCH_SIZE, self.setting.config.global_batch_size))

    def path(self, name: str) -> str:
        return storage.join(self.setting.out, "trials", self.id, name)

    def read(self) -> Record:
        if storage.stat(uri := self.path(_RECORD)) is None:
            return Record()
        require_version(uri, saved := read_json(uri))
        return Record(**{f.name: saved[f.name] for f in dataclasses.fields(Record)})

    def write(self, record: Record) -> None:
        write_json(self.path(_RECORD), {"format_version": FORMAT_VERSION, **plain(vars(record))})

    def update(self, **changes: Any) -> None:
        self.write(dataclasses.replace(self.read(), **changes))

    def ask_to_stop(self) -> None:
        """The workers then save a checkpoint and return."""
        storage.write_bytes(self.path(STOP), b"")


def plain(value: Any) -> Any:
    """Strict JSON: NaN becomes None, and an object its description."""
    if isinstance(value, dict):
        return {str(key): plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [plain(member) for member in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str):
        return str(value)
    return value if value is None or isinstance(value, int) else repr(value)
