"""What happens to the winner: it is finished, saved and measured."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from raydata.core.cluster.nodes import works_here
from raydata.core.cluster.tasks import run_on_worker
from raydata.core.errors import InputError, RunError
from raydata.sweeps.budget import SLIVER
from raydata.sweeps.registry import packing
from raydata.sweeps.registry.saved import Files, SavedModel
from raydata.sweeps.search import in_process
from raydata.sweeps.train.running import finish_trial
from raydata.sweeps.train.trials import Setting, Trial
from raydata.sweeps.watching import Watcher
from raydata.tasks.base import Evaluation, Objective
from raydata.tasks.exposure import Overlap, UnknownExposure, overlap
from raydata.tasks.jobs import Job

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


def with_job(setting: Setting, work: Callable[[Job], T], scratch: str) -> T:
    """`work(job)`, where it can run saved models."""
    config = setting.config
    actors = setting.budget.actors if config.in_process else config.num_actors
    job = Job(scratch, config.global_batch_size, actors)
    return _away_from_head(setting, functools.partial(work, job), gpus=int(setting.budget.use_gpu))


def score(
    setting: Setting, model: SavedModel, split: str, job: Job, only: np.ndarray | None = None
) -> Evaluation:
    """The candidate and the serving model both go through this, from the registry's bytes."""
    model.to("cuda" if setting.budget.use_gpu else "cpu")
    job = dataclasses.replace(job, only=only)
    return setting.objective(setting.data).score(model, split, job)


@dataclasses.dataclass(frozen=True)
class Candidate:
    """The winner as the registry will keep it, and how it does."""

    files: Files
    evaluations: dict[str, Evaluation]
    #: If the model that it started from saw some of `test`, flags for the others. Only they count.
    unseen: np.ndarray | None
    #: Why it may have seen `test` all the same.
    doubt: str | None


def examine(
    winner: Trial, facts: dict[str, Any], ancestor: SavedModel | None, scratch: str
) -> Candidate:
    """`ancestor` is the model whose weights it started from."""
    setting = winner.setting
    files = _away_from_head(setting, functools.partial(packing.pack, winner, facts))
    return with_job(setting, functools.partial(_examine, winner, files, ancestor), scratch)


def _examine(winner: Trial, files: Files, ancestor: SavedModel | None, job: Job) -> Candidate:
    setting = winner.setting
    start = f"it started from {winner.config.warm_start}"
    inherited = unseen = doubt = None
    try:
        inherited = _inherited(ancestor, winner.objective, job)
    except UnknownExposure as error:
        doubt = f"{start}, which may have trained on `test`: {error}"
    if inherited is not None and inherited.unseen.any():
        unseen = inherited.unseen
    elif inherited is not None:
        doubt = f"{start}, which may have trained on all of `test`{inherited.advice}"
    seen = None if inherited is None else ~inherited.unseen
    files = packing.with_exposure(files, winner.objective, seen, job)
    model = SavedModel(files)
    evaluations = {
        split: score(setting, model, split, job, unseen if split == "test" else None)
        for split in setting.config.splits
    }
    return Candidate(files, evaluations, unseen, doubt)


def _inherited(ancestor: SavedModel | None, objective: Objective, job: Job) -> Overlap | None:
    """None if it has seen nothing of `test`."""
    if ancestor is None or ancestor.data.lead.kind != objective.data.lead.kind:
        return None
    try:
        shared = overlap(objective, ancestor, job)
    except UnknownExposure:
        raise
    except InputError:  # it learned from data of another form
        return None
    return None if shared is None or shared.unseen.all() else shared
