"""What happens to the winner: it is finished, measured, gated, and compared with the holder."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

from raydata.core.cluster.nodes import works_here
from raydata.core.cluster.tasks import run_on_worker
from raydata.core.errors import RaydataError, RunError, suggest
from raydata.core.io import storage
from raydata.core.store.base import FORMAT_VERSION
from raydata.objectives.base import Incomparable, Job
from raydata.sweeps.config import Gate
from raydata.sweeps.registry import saved
from raydata.sweeps.registry.client import Registry
from raydata.sweeps.registry.saved import Files, SavedModel
from raydata.sweeps.search.tuning import describe, run_trial
from raydata.sweeps.train.trials import BEST, Setting, Trial, plain

T = TypeVar("T")

_SPLIT_KEYS = (
    "split_seed",
    "split_key",
    "group_pattern",
    "test_size",
    "test_ratio",
    "ratios",
    "seed",
)


def choose_winner(trials: list[Trial], scratch: str) -> Trial:
    """The best on validation data. One that was stopped early is first trained to the end."""
    goal = trials[0].setting.goal
    while True:
        scored = [(trial, best) for trial in trials if (best := trial.read().best(goal))]
        if not scored:
            failed = next((trial for trial in trials if trial.read().error), None)
            if failed is None:
                raise RunError("No trial finished an epoch in time. Raise `time_budget_seconds`.")
            raise RunError(
                f"No trial succeeded. The first, {describe(failed)}\n{failed.read().error}"
            )
        winner = max(scored, key=lambda pair: goal.merit(pair[1]["val"]))[0]
        if winner.read().status == "done":
            return winner
        _away_from_head(functools.partial(run_trial, winner, scratch), cpus=0.01)
        if winner.read().status not in ("done", "failed"):
            raise RunError("The winner's training was interrupted. Run the sweep again.")


def _away_from_head(work: Callable[[], T], cpus: float = 1, gpus: int = 0) -> T:
    """Here, which saves starting a process, unless this node offers no CPUs or lacks the GPUs."""
    return work() if works_here() and not gpus else run_on_worker(work, cpus, gpus)


def _fitted(trial: Trial) -> bytes:
    from ray import cloudpickle

    from raydata.sweeps.train.estimators import fit

    return bytes(cloudpickle.dumps(fit(trial).estimator))


def bundle(winner: Trial, facts: dict[str, Any]) -> Files:
    config = winner.setting.config
    if winner.recipe.is_torch:
        trained = {saved.WEIGHTS: storage.read_bytes(winner.path(BEST))}
    else:
        trained = {saved.ESTIMATOR: _away_from_head(functools.partial(_fitted, winner))}
    facts = {"format_version": FORMAT_VERSION, "name": config.name, "seed": config.seed, **facts}
    facts |= {"batch_size": winner.batch_size, "exclude_seen": config.exclude_seen}
    return saved.pack(winner.task, winner.recipe, trained, facts)


def _score(setting: Setting, model: SavedModel, splits: list[str], job: Job) -> dict[str, Any]:
    if model.data.kind != setting.data.kind:
        raise Incomparable(f"it is a model for {model.data.kind}")
    model.to("cuda" if setting.budget.use_gpu else "cpu")
    return {split: setting.task(setting.data).score(model, split, job) for split in splits}


def score(setting: Setting, model: SavedModel, splits: list[str], scratch: str) -> dict[str, Any]:
    """The candidate and the holder both go through this, from the bytes that the registry keeps."""
    job = Job(scratch, setting.config.global_batch_size, setting.config.num_actors)
    work = functools.partial(_score, setting, model, splits, job)
    return dict(plain(_away_from_head(work, gpus=int(setting.budget.use_gpu))))


def check_gate(gate: Gate, metrics: dict[str, dict[str, Any]]) -> dict[str, Any]:
    if gate.metric not in (found := metrics[gate.split]):
        raise RunError(f"A gate names the metric {gate.metric!r}; {suggest(gate.metric, found)}")
    value = found[gate.metric]
    low, high = (
        -math.inf if gate.min is None else gate.min,
        math.inf if gate.max is None else gate.max,
    )
    return gate.model_dump() | {
        "value": value,
        "passed": value is not None and low <= value <= high,
    }


def describe_gate(gate: dict[str, Any]) -> str:
    bounds = " and ".join(
        f"at {word} {gate[key]:g}"
        for key, word in (("min", "least"), ("max", "most"))
        if gate[key] is not None
    )
    value = "NaN" if gate["value"] is None else f"{gate['value']:.4f}"
    return f"{gate['split']} {gate['metric']} is {value}, and must be {bounds}"


def contest(
    setting: Setting, registry: Registry, version: int, test: dict[str, Any], scratch: str
) -> dict[str, Any]:
    """Promote `version` if it is no worse than the holder, whoever that is by then."""
    name, alias, goal = setting.config.name, setting.config.target_env, setting.goal
    if goal.merit(test) == -math.inf:
        return {"promoted": False, "reason": f"its test {goal.metric} is NaN"}
    while True:
        holder = registry.holder(name, alias)
        found: dict[str, Any] = {"holder": holder}
        if holder is None or holder == version:
            found["reason"] = "it had the alias already" if holder else "no version had the alias"
        else:
            try:
                rival = registry.load(name, holder)
                if not storage.is_folder(rival.facts["store"]):  # moved, with the sweep's folder
                    rival = SavedModel(rival.files, holder, setting.data.uri)
                found["holder_test"] = theirs = score(setting, rival, ["test"], scratch)["test"]
                better = goal.merit(theirs) > goal.merit(test)
            except Exception as error:  # its code is the user's, and may raise anything
                cause = str(error) if isinstance(error, RaydataError) else repr(error)
                reason = (
                    f"version {holder} cannot be scored on this data: {cause.rstrip('.')}. "
                    f"To replace it anyway, run `raydata models {name}@{alias} --promote {version}`"
                )
                return found | {"promoted": False, "reason": reason}
            then, now = rival.data.config, setting.data.config
            found["split_changed"] = [
                k for k in _SPLIT_KEYS if getattr(then, k, None) != getattr(now, k, None)
            ]
            figures = (
                f"{own[goal.metric]:.4f}" if own[goal.metric] is not None else "NaN"
                for own in (test, theirs)
            )
            found["reason"] = "its test {} is {}, against {} for version {}".format(
                goal.metric, *figures, holder
            )
            if better:
                return found | {"promoted": False}
        if registry.promote(name, alias, version, expected=holder):
            return found | {"promoted": True}
