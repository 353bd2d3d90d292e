"""A sweep as MLflow shows it: one run, with a run beneath it for each trial."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from raydata.sweeps.train.trials import Curve, Trial, TrialRecord, plain

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run, RunInfo

_STATUS = {"done": "FINISHED", "stopped": "FINISHED", "failed": "FAILED", "unfinished": "KILLED"}


class _MetricPoint(NamedTuple):
    name: str
    value: float | None
    step: int


@dataclass
class _Logged:
    """What a trial's run has so far."""

    run_id: str
    step: int = 0
    epochs: int = 0
    status: str = "RUNNING"

    def news(self, record: TrialRecord, curve: Curve | None) -> Iterator[_MetricPoint]:
        if curve:
            for step, loss, rate in curve.points:
                if step > self.step:  # a restart comes to the same points again
                    yield _MetricPoint("train_loss", loss, step)
                    yield _MetricPoint("lr", rate, step)
        for epoch in record.history[self.epochs :]:
            step = epoch["epoch"] * (curve.steps_in_epoch if curve else 1)
            yield _MetricPoint("epoch", epoch["epoch"], step)
            yield from _values({"val": epoch["val"]}, step)


class SweepRun:
    """Nothing is made in MLflow before there is something to show. For one thread at a time."""

    def __init__(self, client: "MlflowClient", name: str, experiment: Callable[[], str]) -> None:
        self._client = client
        self._name = name
        self._experiment = experiment
        self._run: Run | None = None
        self._trials: dict[str, _Logged] = {}

    @property
    def has_started(self) -> bool:
        return self._run is not None

    @property
    def info(self) -> "RunInfo":
        if self._run is None:
            self._run = self._client.create_run(self._experiment(), run_name=self._name)
        return self._run.info

    def update(self, trial: Trial, ended: bool) -> None:
        """Log what is new in the trial's folder."""
        logged = self._run_of(trial)
        record = trial.read()
        curve = Curve.read(trial)
        self._log(logged.run_id, list(logged.news(record, curve)))
        logged.epochs = max(logged.epochs, len(record.history))
        if curve and curve.points:
            logged.step = max(logged.step, curve.points[-1][0])
        if not ended and logged.status != "RUNNING":  # a winner that was stopped early goes on
            self._client.update_run(logged.run_id, "RUNNING")
            logged.status = "RUNNING"
        elif ended and logged.status != record.status:
            self._client.set_tag(logged.run_id, "raydata.status", record.status)
            self._client.set_terminated(logged.run_id, _STATUS[record.status])
            logged.status = record.status

    def _run_of(self, trial: Trial) -> _Logged:
        if trial.id not in self._trials:
            run = self._client.create_run(
                self.info.experiment_id,
                tags={"mlflow.parentRunId": self.info.run_id},
                run_name=f"{trial.family}-{trial.id}",
            )
            self._trials[trial.id] = _Logged(run.info.run_id)
            self._log(run.info.run_id, [], plain(dict(trial.recipe.params)))
        return self._trials[trial.id]

    def finish(self, report: dict[str, Any], trials: Iterable[Trial]) -> None:
        for trial in trials:
            self.update(trial, ended=True)
        params = report["best"]["params"] | {"family": report["best"]["family"]}
        self._log(self.info.run_id, list(_values(report["metrics"], 0)), params)
        self._client.set_terminated(self.info.run_id, "FINISHED")
        self._run = None
        self._trials = {}

    def abandon(self, status: str) -> None:
        """Leave no run open."""
        for logged in self._trials.values():
            if logged.status == "RUNNING":
                self._client.set_terminated(logged.run_id, "KILLED")
        if self.has_started:
            self._client.set_terminated(self.info.run_id, status)

    def _log(
        self, run_id: str, values: list[_MetricPoint], params: Mapping[str, Any] | None = None
    ) -> None:
        from mlflow.entities import Metric, Param

        now = int(time.time() * 1000)
        metrics = [
            Metric(_key(name), value, now, step)
            for name, value, step in values
            if value is not None
        ]
        settings = [Param(_key(key), str(value)[:500]) for key, value in (params or {}).items()]
        if metrics or settings:
            self._client.log_batch(run_id, metrics, settings)


def _values(splits: Mapping[str, Mapping[str, Any]], step: int) -> Iterator[_MetricPoint]:
    for split, metrics in splits.items():
        for name, value in metrics.items():
            yield _MetricPoint(f"{split}_{name}", value, step)


def _key(name: str) -> str:
    """MLflow takes few characters in the names of metrics and parameters."""
    return re.sub(r"[^\w. -]", "_", name.replace("@", "_at_"))[:250]
