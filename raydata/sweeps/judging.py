"""What happens to the winner: it is finished, measured, gated, and compared."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

from raydata.core.cluster.nodes import works_here
from raydata.core.cluster.tasks import run_on_worker
from raydata.core.errors import RaydataError, RunError, suggest
from raydata.core.io import storage
from raydata.objectives.base import Incomparable
from raydata.objectives.jobs import Job
from raydata.sweeps.budget import SLIVER
from raydata.sweeps.config import Gate
from raydata.sweeps.registry import packing
from raydata.sweeps.registry.client import Registry
from raydata.sweeps.registry.saved import Files, SavedModel
from raydata.sweeps.search import in_process
from raydata.sweeps.train.running import finish_trial
from raydata.sweeps.train.trials import Setting, Trial, plain
from raydata.sweeps.watching import Watcher

T = TypeVar("T")


def choose_winner(trials: list[Trial], scratch: str, watcher: Watcher) -> Trial:
    """The best on validation data. One that was stopped early is first trained to the end."""
    while True:
        merits = {}
        for number, trial in enumerate(trials):
            if best := trial.read().best(trial.setting.goal):
                merits[number] = trial.setting.goal.merit(best["val"])
        if not merits:
            raise _no_winner(trials)
        winner = trials[max(merits, key=lambda number: merits[number])]
        if winner.read().status == "done":
            return winner
        watcher.follow(winner)
        if winner.setting.config.in_process:
            in_process.run_trial(winner)
        else:
            finish = functools.partial(finish_trial, winner, scratch)
            _away_from_head(winner.setting, finish, cpus=SLIVER)
        watcher.release(winner)
        record = winner.read()
        if record.starved:
            raise RunError(f"The winner cannot be trained to the end: {record.error}.")
        if record.status not in ("done", "failed"):
            raise RunError("The winner's training was interrupted. Run the sweep again.")


def _no_winner(trials: list[Trial]) -> RunError:
    for trial in trials:
        if error := trial.read().error:
            details = f"\n{error}" if "\n" in error.strip() else ""
            return RunError(f"No trial succeeded. The first, {trial.describe()}{details}")
    return RunError("No trial finished an epoch in time. Raise `time_budget_seconds`.")


def _away_from_head(setting: Setting, work: Callable[[], T], cpus: float = 1, gpus: int = 0) -> T:
    """Here, which saves starting a process, unless this node offers no CPUs or lacks the GPUs."""
    if setting.config.in_process or (works_here() and not gpus):
        return work()
    return run_on_worker(work, cpus, gpus)


def bundle(winner: Trial, facts: dict[str, Any]) -> Files:
    return _away_from_head(winner.setting, functools.partial(packing.pack, winner, facts))


def _score(setting: Setting, model: SavedModel, splits: list[str], job: Job) -> dict[str, Any]:
    if model.data.kind != setting.data.kind:
        raise Incomparable(f"it is a model for {model.data.kind}")
    model.to("cuda" if setting.budget.use_gpu else "cpu")
    objective = setting.objective(setting.data)
    return {split: objective.score(model, split, job) for split in splits}


def score(setting: Setting, model: SavedModel, splits: list[str], scratch: str) -> dict[str, Any]:
    """The candidate and the serving model both go through this, from the registry's bytes."""
    config = setting.config
    actors = setting.budget.actors if config.in_process else config.num_actors
    job = Job(scratch, config.global_batch_size, actors)
    work = functools.partial(_score, setting, model, splits, job)
    return dict(plain(_away_from_head(setting, work, gpus=int(setting.budget.use_gpu))))


def format_metric(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.4f}"


def check_gate(gate: Gate, metrics: dict[str, dict[str, Any]]) -> dict[str, Any]:
    found = metrics[gate.split]
    if gate.metric not in found:
        raise RunError(f"A gate names the metric {gate.metric!r}; {suggest(gate.metric, found)}")
    value = found[gate.metric]
    low = -math.inf if gate.min is None else gate.min
    high = math.inf if gate.max is None else gate.max
    passed = value is not None and low <= value <= high
    return gate.model_dump() | {"value": value, "passed": passed}


def describe_gate(gate: dict[str, Any]) -> str:
    bounds = " and ".join(
        f"at {word} {gate[key]:g}"
        for key, word in (("min", "least"), ("max", "most"))
        if gate[key] is not None
    )
    value = format_metric(gate["value"])
    return f"{gate['split']} {gate['metric']} is {value}, and must be {bounds}"


def _compare(
    setting: Setting, registry: Registry, holder: int, test: dict[str, Any], scratch: str
) -> dict[str, Any]:
    """The decision, for a candidate with these `test` metrics."""
    goal = setting.goal
    rival = registry.load(setting.config.name, holder)
    if not storage.is_folder(rival.facts["store"]):  # moved, with the sweep's folder
        rival = SavedModel(rival.files, holder, setting.data.uri)
    theirs = score(setting, rival, ["test"], scratch)["test"]
    return {
        "promoted": goal.merit(test) >= goal.merit(theirs),
        "holder_test": theirs,
        "split_changed": setting.objective(setting.data).changed_split_keys(rival.data),
        "reason": f"its test {goal.metric} is {format_metric(test[goal.metric])}, against "
        f"{format_metric(theirs[goal.metric])} for version {holder}",
    }


def contest(
    setting: Setting, registry: Registry, version: int, test: dict[str, Any], scratch: str
) -> dict[str, Any]:
    """Promote `version` if it is no worse than the holder, whoever that is by then."""
    name, alias, goal = setting.config.name, setting.config.target_env, setting.goal
    if goal.merit(test) == -math.inf:
        return {"promoted": False, "reason": f"its test {goal.metric} is NaN"}
    while True:
        holder = registry.holder(name, alias)
        decision: dict[str, Any] = {"holder": holder, "promoted": True}
        if holder is None:
            decision["reason"] = "no version had the alias"
        elif holder == version:
            decision["reason"] = "it had the alias already"
        else:
            try:
                decision |= _compare(setting, registry, holder, test, scratch)
            except Exception as error:  # its code is the user's, and may raise anything
                cause = str(error) if isinstance(error, RaydataError) else repr(error)
                decision["promoted"] = False
                decision["reason"] = (
                    f"version {holder} cannot be scored on this data: {cause.rstrip('.')}. "
                    f"To replace it anyway, run `raydata models {name}@{alias} --promote {version}`"
                )
        if not decision["promoted"] or registry.promote(name, alias, version, expected=holder):
            return decision
