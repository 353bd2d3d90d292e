"""A trial, and the folder that lets it go on after any interruption."""

import dataclasses
import functools
import inspect
import math
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, Literal, TypedDict

from raydata.core.config.functions import name_of
from raydata.core.config.parameters import Filled
from raydata.core.errors import RunError, suggest
from raydata.core.io import secrets, storage
from raydata.core.store.shards import read_json, write_json
from raydata.core.versions import Format
from raydata.kinds.registry import objective_type
from raydata.sweeps.budget import Budget
from raydata.sweeps.config import SweepConfig
from raydata.sweeps.recipes import BATCH_SIZE, Recipe
from raydata.tasks.base import Objective
from raydata.tasks.decisions import Decision

CHECKPOINT = "checkpoint.pt"
BEST = "best.pt"
_STOP = "stop"
_RECORD = "progress.json"
RECORD_FORMAT = Format("trial record", 1)
#: The versions of Ray on which `shortcuts` is used. Others go through Train's public API alone.
SHORTCUT_VERSIONS = ("2.58.", "2.59.", "2.60.", "2.61.")


@dataclass(frozen=True)
class Goal:
    metric: str
    mode: Literal["min", "max"]

    def merit(self, metrics: dict[str, Any]) -> float:
        """Higher is better. NaN, which JSON holds as None, is the worst."""
        if self.metric not in metrics:
            raise RunError(f"There is no metric {self.metric!r}; {suggest(self.metric, metrics)}")
        value = metrics[self.metric]
        if value is None or not math.isfinite(value):
            return -math.inf
        return float(value if self.mode == "max" else -value)


class Epoch(TypedDict):
    #: From 1.
    epoch: int
    train_loss: float | None
    val: dict[str, float]


@dataclass
class Record:
    status: Literal["unfinished", "stopped", "done", "failed"] = "unfinished"
    history: list[Epoch] = field(default_factory=list)
    error: str | None = None
    #: `training` from the first batch on, `waiting` for data in that time; `overhead` is the rest.
    seconds: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def best(self, goal: Goal) -> Epoch | None:
        """The first of the best epochs. A failed trial has none."""
        if self.status == "failed" or not self.history:
            return None
        return max(self.history, key=lambda epoch: goal.merit(epoch["val"]))

    @property
    def starved(self) -> bool:
        """Whether it waits for room on the cluster, or gave up. Its epochs so far still count."""
        return self.status == "unfinished" and self.error is not None


@dataclass(frozen=True)
class Setting:
    """What all trials of a sweep have in common."""

    data: Any
    #: Without its data and its secrets, which workers do not need, and with the loop's keys loaded.
    config: SweepConfig
    goal: Goal
    budget: Budget
    out: str
    decision: Decision = field(default_factory=Decision)
    shortcuts: bool = field(default_factory=lambda: version("ray").startswith(SHORTCUT_VERSIONS))

    def objective(self, data: Any) -> Objective:
        wanted = {self.goal.metric, *(gate.metric for gate in self.config.gates)}
        objective = objective_type(data.kind)(data, wanted, self.config.exclude_seen)
        return objective.with_decision(self.decision)


@dataclass(frozen=True)
class Trial:
    id: str
    family: str
    recipe: Recipe
    setting: Setting

    @property
    def objective(self) -> Objective:
        return self.setting.objective(self.recipe.view_of(self.setting.data))

    @property
    def config(self) -> Any:
        """The sweep's, with this trial's values for the loop's keys as `loading` made them."""
        return self.setting.config.model_copy(update=self.recipe.loop_params)

    @property
    def batch_size(self) -> int:
        return int(self.recipe.params.get(BATCH_SIZE, self.setting.config.global_batch_size))

    def path(self, name: str) -> str:
        return storage.join(self.setting.out, "trials", self.id, name)

    def read(self) -> Record:
        uri = self.path(_RECORD)
        if storage.stat(uri) is None:
            return Record()
        saved = read_json(uri)
        RECORD_FORMAT.check(uri, saved)
        known = {one.name for one in dataclasses.fields(Record)}
        return Record(**{key: value for key, value in saved.items() if key in known})

    def write(self, record: Record) -> None:
        content = plain(vars(record)) | {"error": record.error and secrets.mask(record.error)}
        write_json(self.path(_RECORD), RECORD_FORMAT.header | content)

    def update(self, **changes: Any) -> None:
        self.write(dataclasses.replace(self.read(), **changes))

    def note_waiting(self, needed: str) -> None:
        """The note stays as the trial's error, unless it gets the resources that it `needed`."""
        self.update(
            error=f"it needs {needed}, and the cluster had no room in time. Free or add nodes, or "
            "raise RAYDATA_WAIT_SECONDS or `time_budget_seconds`, and run the sweep again"
        )

    def ask_to_stop(self) -> None:
        """The workers then save a checkpoint and return."""
        storage.write_bytes(self.path(_STOP), b"")

    def allow_to_run(self) -> None:
        storage.delete(self.path(_STOP))

    def is_asked_to_stop(self) -> bool:
        return storage.stat(self.path(_STOP)) is not None

    @property
    def title(self) -> str:
        params = ", ".join(
            f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={plain(value)}"
            for key, value in self.recipe.params.items()
        )
        return f"{self.family}({params})"

    def describe(self) -> str:
        record = self.read()
        goal = self.setting.goal
        if best := record.best(goal):
            outcome = f"val {goal.metric} {best['val'][goal.metric]:.4f}"
            if self.recipe.is_torch:
                outcome += f" at epoch {best['epoch']} of {len(record.history)}"
        elif record.error:
            outcome = f"failed: {record.error.strip().splitlines()[-1]}"
        else:
            outcome = "out of time"
        return f"{self.title}: {outcome}"


def plain(value: Any) -> Any:
    """Strict JSON: NaN becomes None, and an object its description."""
    if isinstance(value, dict):
        return {str(key): plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [plain(member) for member in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str):
        return value.template if isinstance(value, Filled) else str(value)
    if isinstance(value, functools.partial):
        keywords = ", ".join(f"{key}={plain(own)}" for key, own in value.keywords.items())
        return f"{name_of(value)}({keywords})"
    if inspect.isfunction(value):
        return name_of(value)
    return value if value is None or isinstance(value, int) else repr(value)
