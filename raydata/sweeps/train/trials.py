"""A trial, and the folder that lets it go on after any interruption.

The folder holds its record, its training curve, its last checkpoint and its best weights.
"""

import dataclasses
import functools
import inspect
import io
import math
import time
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypedDict

from raydata.core.config.functions import name_of
from raydata.core.config.parameters import Filled
from raydata.core.errors import RunError, suggest
from raydata.core.io import secrets, storage
from raydata.core.store.shards import Format, read_json, write_json
from raydata.kinds.registry import objective_type
from raydata.sweeps.config import SweepConfig
from raydata.sweeps.recipes import BATCH_SIZE, Recipe
from raydata.sweeps.resources import Budget
from raydata.tasks.classification import Decision
from raydata.tasks.objective import Objective

CHECKPOINT = "checkpoint.pt"
BEST = "best.pt"
_RECORD = "progress.json"
_CURVE = "curve.json"
RECORD_FORMAT = Format("trial record", 1)
CURVE_FORMAT = Format("training curve", 1)
CHECKPOINT_FORMAT = Format("checkpoint", 1)
_MAX_CURVE_POINTS = 500


@dataclass(frozen=True)
class Goal:
    metric: str
    mode: Literal["min", "max"]

    def score(self, metrics: dict[str, Any]) -> float:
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
class TrialRecord:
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
        return max(self.history, key=lambda epoch: goal.score(epoch["val"]))

    @property
    def starved(self) -> bool:
        """Whether it waits for room on the cluster, or gave up. Its epochs so far still count."""
        return self.status == "unfinished" and self.error is not None


@dataclass(frozen=True)
class SweepContext:
    """What all trials of a sweep have in common."""

    data: Any
    #: Without its data and its secrets, which workers do not need, and with the loop's keys loaded.
    config: SweepConfig
    goal: Goal
    budget: Budget
    out: str
    decision: Decision = field(default_factory=Decision)

    def objective(self, data: Any) -> Objective:
        wanted = {self.goal.metric, *(gate.metric for gate in self.config.gates)}
        return objective_type(data.kind)(data, wanted, self.config.exclude_seen, self.decision)


@dataclass(frozen=True)
class Trial:
    id: str
    family: str
    recipe: Recipe
    context: SweepContext
    #: For a refit, which has no `val`: the epochs to train. Its weights are those after the last.
    fixed_epochs: int | None = None

    @property
    def objective(self) -> Objective:
        return self.context.objective(self.recipe.view_of(self.context.data))

    @property
    def config(self) -> Any:
        """The sweep's, with this trial's values for the loop's keys as `LoopLoader` made them."""
        return self.context.config.model_copy(update=self.recipe.loop_params)

    @property
    def batch_size(self) -> int:
        return int(self.recipe.params.get(BATCH_SIZE, self.context.config.global_batch_size))

    def path(self, name: str) -> str:
        return storage.join(self.context.out, "trials", self.id, name)

    def read(self) -> TrialRecord:
        uri = self.path(_RECORD)
        if storage.stat(uri) is None:
            return TrialRecord()
        saved = read_json(uri)
        RECORD_FORMAT.check(uri, saved)
        known = {known_field.name for known_field in dataclasses.fields(TrialRecord)}
        return TrialRecord(**{key: value for key, value in saved.items() if key in known})

    def write(self, record: TrialRecord) -> None:
        content = plain(vars(record)) | {"error": record.error and secrets.mask(record.error)}
        write_json(self.path(_RECORD), RECORD_FORMAT.header | content)

    def update(self, **changes: Any) -> None:
        self.write(dataclasses.replace(self.read(), **changes))

    def is_due(self, deadline: float) -> bool:
        """Whether a search with this deadline should run it now. A failed one is tried again."""
        return self.read().status in ("unfinished", "failed") and time.time() < deadline

    def begin(self) -> TrialRecord:
        """Forget how its last run ended, and return the record that it goes on from."""
        record = dataclasses.replace(self.read(), status="unfinished", error=None)
        self.write(record)
        return record

    def note_waiting(self, needed: str) -> None:
        """The note stays as the trial's error, unless it gets the resources that it `needed`."""
        self.update(
            error=f"it needs {needed}, and the cluster had no room in time. Free or add nodes, or "
            "raise RAYDATA_WAIT_SECONDS or `time_budget_seconds`, and run the sweep again"
        )

    @property
    def title(self) -> str:
        params = ", ".join(
            f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={plain(value)}"
            for key, value in self.recipe.params.items()
        )
        return f"{self.family}({params})"

    def describe(self) -> str:
        record = self.read()
        goal = self.context.goal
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
        keywords = ", ".join(f"{key}={plain(argument)}" for key, argument in value.keywords.items())
        return f"{name_of(value)}({keywords})"
    if inspect.isfunction(value):
        return name_of(value)
    return value if value is None or isinstance(value, int) else repr(value)


@dataclass
class Curve:
    """How far a torch trial has come, and its loss and learning rate along the way.

    Steps count batches, over all epochs.
    """

    steps_in_epoch: int
    step: int = 0
    #: A step, the mean loss since the point before, and the learning rate.
    points: list[tuple[int, float, float]] = field(default_factory=list)
    #: The losses since the last point: their sum, and their number.
    losses: tuple[float, float] = (0, 0)

    def add(self, step: int, epochs: int, losses: tuple[float, float], rate: float) -> None:
        total = self.losses[0] + losses[0]
        count = self.losses[1] + losses[1]
        every = 1 + (epochs * self.steps_in_epoch - 1) // _MAX_CURVE_POINTS
        if count and step // every > self.step // every:
            self.points.append((step, total / count, rate))
            total = 0
            count = 0
        self.step = step
        self.losses = (total, count)

    @property
    def latest_loss(self) -> float | None:
        if self.losses[1]:
            return self.losses[0] / self.losses[1]
        return self.points[-1][1] if self.points else None

    def write(self, trial: Trial) -> None:
        write_json(trial.path(_CURVE), {**CURVE_FORMAT.header, "curve": vars(self)})

    @classmethod
    def read(cls, trial: Trial) -> Self | None:
        uri = trial.path(_CURVE)
        if not trial.recipe.is_torch or storage.stat(uri) is None:
            return None
        saved = read_json(uri)
        CURVE_FORMAT.check(uri, saved)
        return cls(**saved["curve"])


def encode_checkpoint(content: dict[str, Any]) -> memoryview:
    import torch

    file = io.BytesIO()
    torch.save({**CHECKPOINT_FORMAT.header, **content}, file)
    secrets.require_absent(
        file.getbuffer(), "A checkpoint", "Leave it out of the model's `state_dict`."
    )
    return file.getbuffer()


def decode_checkpoint(where: str, content: bytes) -> dict[str, Any]:
    import torch

    state: dict[str, Any] = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    CHECKPOINT_FORMAT.check(where, state)
    return state
