"""What happens to the winner: it is saved, measured, gated and compared with the serving model."""

import dataclasses
import functools
import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from raydata.core.cluster.nodes import works_here
from raydata.core.cluster.pool import run_on_worker
from raydata.core.errors import InputError, RaydataError, RunError, suggest
from raydata.core.io import storage
from raydata.core.store.base import AnyStore
from raydata.core.store.versions import history_of
from raydata.records.value_checks import listed
from raydata.sweeps.config import Gate
from raydata.sweeps.registry import packing
from raydata.sweeps.registry.client import Registry
from raydata.sweeps.registry.saved import Files, SavedModel
from raydata.sweeps.reporting import TrialMonitor
from raydata.sweeps.search.tuning import finish_trial
from raydata.sweeps.train.trials import SweepContext, Trial
from raydata.tasks.base import count_of, format_metric
from raydata.tasks.exposure import Overlap, UnknownExposure, overlap
from raydata.tasks.jobs import Job
from raydata.tasks.objective import Evaluation, Incomparable, Objective

T = TypeVar("T")


def choose_winner(trials: list[Trial], scratch: str, monitor: TrialMonitor) -> Trial:
    """The best on validation data. One that was stopped early is first trained to the end."""
    while True:
        scores = {}
        for number, trial in enumerate(trials):
            if best := trial.read().best(trial.context.goal):
                scores[number] = trial.context.goal.score(best["val"])
        if not scores:
            raise _no_winner(trials)
        winner = trials[max(scores, key=lambda number: scores[number])]
        if winner.read().status == "done":
            return winner
        monitor.follow(winner)
        finish_trial(winner, scratch)
        monitor.release(winner)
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


def _away_from_head(context: SweepContext, work: Callable[[], T], gpus: int = 0) -> T:
    """Here, which saves starting a process, unless this node offers no CPUs or lacks the GPUs."""
    if context.config.in_process or (works_here() and not gpus):
        return work()
    return run_on_worker(work, cpus=1, gpus=gpus)


def with_job(context: SweepContext, work: Callable[[Job], T], scratch: str) -> T:
    """`work(job)`, where it can run saved models."""
    config = context.config
    actors = context.budget.actors if config.in_process else config.num_actors
    job = Job(scratch, config.global_batch_size, actors)
    return _away_from_head(context, functools.partial(work, job), gpus=int(context.budget.use_gpu))


def evaluate(
    context: SweepContext, model: SavedModel, split: str, job: Job, only: np.ndarray | None = None
) -> Evaluation:
    """The candidate and the serving model both go through this, from the registry's bytes."""
    model.to("cuda" if context.budget.use_gpu else "cpu")
    job = dataclasses.replace(job, only=only)
    return context.objective(context.data).score(model, split, job)


@dataclasses.dataclass(frozen=True)
class Candidate:
    """The winner as the registry will keep it, and how it does."""

    files: Files
    evaluations: dict[str, Evaluation]
    #: For `val` and `test`, if the model that it started from saw some, flags for the others.
    #: Only they count.
    unseen: dict[str, np.ndarray]
    #: For each of these splits, why it may have seen it all the same.
    doubts: dict[str, str]


def examine(
    winner: Trial, facts: dict[str, Any], ancestor: SavedModel | None, scratch: str
) -> Candidate:
    """`ancestor` is the model whose weights it started from."""
    context = winner.context
    files = _away_from_head(context, functools.partial(packing.pack, winner, facts))
    return with_job(context, functools.partial(_examine, winner, files, ancestor), scratch)


def _examine(winner: Trial, files: Files, ancestor: SavedModel | None, job: Job) -> Candidate:
    context = winner.context
    start = f"it started from {winner.config.warm_start}"
    unseen = {}
    doubts = {}
    for split in context.config.splits[1:]:
        try:
            inherited = _inherited(ancestor, winner.objective, split, job)
        except UnknownExposure as error:
            doubts[split] = f"{start}, which may have trained on `{split}`: {error}"
            continue
        if inherited is None:
            continue
        unseen[split] = inherited.unseen
        if not inherited.unseen.any():
            doubts[split] = f"{start}, which may have trained on all of `{split}`{inherited.advice}"
    files = packing.with_exposure(files, winner.objective, ancestor, unseen, job)
    unseen = {split: flags for split, flags in unseen.items() if split not in doubts}
    model = SavedModel(files)
    evaluations = {
        split: evaluate(context, model, split, job, unseen.get(split))
        for split in context.config.splits
    }
    return Candidate(files=files, evaluations=evaluations, unseen=unseen, doubts=doubts)


def _inherited(
    ancestor: SavedModel | None, objective: Objective, split: str, job: Job
) -> Overlap | None:
    """None if it has seen nothing of the split."""
    if ancestor is None or ancestor.data.lead.kind != objective.data.lead.kind:
        return None
    try:
        shared = overlap(objective, ancestor, job, split)
    except UnknownExposure:
        raise
    except InputError as error:  # it learned from data of another form
        if ancestor.data.uri != objective.data.uri or _kept_splits(objective.data, ancestor):
            return None
        raise UnknownExposure(
            f"samples may have changed their split since, and cannot be known again ({error})"
        ) from error
    return None if shared is None or shared.unseen.all() else shared


def _kept_splits(data: AnyStore, ancestor: SavedModel) -> bool:
    """Whether the store says that no sample has moved since a model was trained on it."""
    then = ancestor.data.version
    later = [record for record in history_of(data.manifest) if record["version"] > then]
    has_moved = any(record["fresh"] or record["changes"].get("moved", 1) for record in later)
    return bool(later) and not has_moved and not ancestor.facts.get("has_seen_test")


def check_gate(
    gate: Gate, candidate: Candidate, objective: Objective, min_samples: int
) -> dict[str, Any]:
    """The gate with its `value`, whether it `passed`, and the `reason` if it did not."""
    metrics = candidate.evaluations[gate.split].metrics
    if gate.metric not in metrics:
        raise RunError(f"A gate names the metric {gate.metric!r}; {suggest(gate.metric, metrics)}")
    value = metrics[gate.metric]
    reason = _outside_bounds(gate, value) or _doubt(gate, candidate, objective, min_samples)
    return gate.model_dump() | {"value": value, "passed": reason is None, "reason": reason}


def _outside_bounds(gate: Gate, value: float) -> str | None:
    low = -math.inf if gate.min is None else gate.min
    high = math.inf if gate.max is None else gate.max
    if math.isfinite(value) and low <= value <= high:
        return None
    bounds = {"at least": gate.min, "at most": gate.max}
    wanted = " and ".join(f"{word} {at:g}" for word, at in bounds.items() if at is not None)
    return f"{gate.split} {gate.metric} is {format_metric(value)}, and must be {wanted}"


def _doubt(gate: Gate, candidate: Candidate, objective: Objective, min_samples: int) -> str | None:
    evaluations = candidate.evaluations
    evaluation = evaluations[gate.split]
    subject = f"{gate.split} {gate.metric}"
    if gate.split in candidate.doubts:
        return f"{subject} proves nothing, as {candidate.doubts[gate.split]}"
    if evaluation.unreadable and not objective.task.counts_misses(gate.metric):
        return (
            f"{subject} leaves out {count_of(len(evaluation.unreadable))} that cannot be read, "
            f"such as {evaluation.unreadable[0]}. Repair or remove them"
        )
    if evaluation.samples < min_samples:
        return (
            f"{subject} rests on {count_of(evaluation.samples)}, and `min_gate_samples` is "
            f"{min_samples:,}. Hold out more, or lower that"
        )
    if objective.task.averages_classes(gate.metric):
        every_class = frozenset().union(*(other.classes for other in evaluations.values()))
        if absent := sorted(every_class - evaluation.classes):
            return (
                f"{subject} is a mean over classes, and {gate.split} has no sample of "
                f"{listed(absent)}. Add some, or gate another metric"
            )
    return None


class _Undecided(RaydataError):
    """Both models run on this data, and yet their scores could not show which is better."""


@dataclass(frozen=True)
class _Comparison:
    candidate: Evaluation
    serving: Evaluation
    #: The test samples that one of them has seen, or may have.
    left_out: int


def contest(
    context: SweepContext, registry: Registry, version: int, candidate: Candidate, scratch: str
) -> dict[str, Any]:
    """Promote `version` if it beats by `min_gain` whichever version is serving by then."""
    name = context.config.name
    alias = context.config.target_env
    while True:
        serving_version = registry.holder(name, alias)
        verdict = _decide(context, registry, version, serving_version, candidate, scratch)
        decision = {"holder": serving_version} | verdict
        if not decision["promoted"]:
            return decision
        if registry.promote(name, alias, version, expected=serving_version):
            return decision


def _decide(
    context: SweepContext,
    registry: Registry,
    version: int,
    serving_version: int | None,
    candidate: Candidate,
    scratch: str,
) -> dict[str, Any]:
    config = context.config
    goal = context.goal
    test = candidate.evaluations["test"]

    def declined(reason: str) -> dict[str, Any]:
        model = f"{config.name}@{config.target_env}"
        options = f"--registry {shlex.quote(registry.uri)} --promote {version}"
        command = f"raydata models {model} {options}"
        return {"promoted": False, "reason": f"{reason}. To promote it anyway, run `{command}`"}

    if goal.score(test.metrics) == -math.inf:
        return {"promoted": False, "reason": f"its test {goal.metric} is NaN"}
    if serving_version == version:
        return {"promoted": True, "reason": "it had the alias already"}
    if "test" in candidate.doubts:
        return declined(candidate.doubts["test"])
    if serving_version is None:
        facts = {"test": test.metrics, "samples": test.samples}
        return {"promoted": True, "reason": "no version had the alias", **facts}
    try:
        serving = registry.load(config.name, serving_version)
        if not storage.is_folder(serving.facts["store"]):  # moved, with the sweep's folder
            serving = SavedModel(serving.files, serving_version, moved_to=context.data.uri)
        # Both as they were before any refit: with as little of the data, and none of `test`.
        compare = functools.partial(_compare, context, candidate, serving.scored)
        return _verdict(context, serving, with_job(context, compare, scratch))
    except (_Undecided, UnknownExposure) as error:
        return declined(f"it cannot be compared with version {serving_version}: {error}")
    except Exception as error:  # its code is the user's, and may raise anything
        cause = str(error) if isinstance(error, RaydataError) else repr(error)
        cause = cause.rstrip(".")
        return declined(f"version {serving_version} cannot be scored on this data: {cause}")


def _compare(
    context: SweepContext, candidate: Candidate, serving: SavedModel, job: Job
) -> _Comparison:
    if serving.data.kind != context.data.kind:
        raise Incomparable(f"it is a model for {serving.data.kind}")
    shared = overlap(context.objective(context.data), serving, job)
    ours = candidate.evaluations["test"]
    only = candidate.unseen.get("test")
    if shared is not None and not shared.unseen.all():
        only = shared.unseen if only is None else only & shared.unseen
        if not only.any():
            raise _too_few(context, 0, shared)
        ours = evaluate(context, SavedModel(candidate.files), "test", job, only)
    if ours.samples < context.config.min_gate_samples:
        raise _too_few(context, ours.samples, shared)
    theirs = evaluate(context, serving, "test", job, only)
    return _Comparison(ours, theirs, left_out=0 if only is None else int(np.sum(~only)))


def _too_few(context: SweepContext, samples: int, shared: Overlap | None) -> _Undecided:
    return _Undecided(
        f"`test` has {count_of(samples)} that neither trained on, and `min_gate_samples` is "
        f"{context.config.min_gate_samples:,}{shared.advice if shared else ''}"
    )


def _verdict(context: SweepContext, serving: SavedModel, comparison: _Comparison) -> dict[str, Any]:
    goal = context.goal
    ours = comparison.candidate
    theirs = comparison.serving
    samples = count_of(ours.samples)
    if comparison.left_out:
        samples += " that neither trained on"
    if goal.score(ours.metrics) == -math.inf:
        raise _Undecided(f"{goal.metric} is NaN on the {samples}")
    counts_misses = context.objective(context.data).task.counts_misses(goal.metric)
    if not counts_misses and set(ours.unreadable) != set(theirs.unreadable):
        example = min(set(ours.unreadable) ^ set(theirs.unreadable))
        raise _Undecided(
            f"only one of them can read {example}, and {goal.metric} cannot count it as a miss"
        )
    min_gain = context.config.min_gain
    gain = goal.score(ours.metrics) - goal.score(theirs.metrics)
    wins = gain >= min_gain or math.isclose(gain, min_gain)
    deciding = goal.metric
    if not wins and _falls_short_of_new_precision(context, serving, comparison):
        wins = True
        deciding = "precision"
    rival = f"version {serving.version}"
    if "refit" in serving.facts:
        rival += " before its refit"
    margin = f", and `min_gain` is {min_gain:g}" if min_gain and deciding == goal.metric else ""
    return {
        "promoted": wins,
        "metric": deciding,
        "test": ours.metrics,
        "holder_test": theirs.metrics,
        "samples": ours.samples,
        "left_out": comparison.left_out,
        "reason": f"its test {deciding} is {format_metric(ours.metrics[deciding])}, against "
        f"{format_metric(theirs.metrics[deciding])} for {rival}, on {samples}{margin}",
    }


def _falls_short_of_new_precision(
    context: SweepContext, serving: SavedModel, comparison: _Comparison
) -> bool:
    """A model that was never held to today's `min_precision` gets its recall cheaply."""
    wanted = context.decision.min_precision
    if wanted is None or serving.facts["config"].get("threshold") == {"min_precision": wanted}:
        return False
    ours = comparison.candidate.metrics["precision"]
    return comparison.serving.metrics["precision"] < min(wanted, ours)
