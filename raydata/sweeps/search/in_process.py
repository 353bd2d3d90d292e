"""A search with `num_workers: 0`: Tune's searcher and scheduler, in a plain loop without Ray."""

import contextlib
import copy
import dataclasses
import itertools
import math
import sys
import time
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ray.tune.schedulers import TrialScheduler

from raydata.core.errors import ConfigError
from raydata.sweeps.recipes import Recipe
from raydata.sweeps.search.searcher import PointSearcher, SearchState, scheduler_of
from raydata.sweeps.search.trainable import result_of
from raydata.sweeps.train import estimators
from raydata.sweeps.train.trials import Trial, TrialRecord

if TYPE_CHECKING:
    import torch


class _ScheduledTrial:
    """Tells the scheduler of each of a trial's epochs once, also of those from an earlier run."""

    def __init__(self, trial: Trial, scheduler: Any) -> None:
        self.trial_id = trial.id  # all that ASHA asks of one of Tune's trials
        self._goal = trial.context.goal
        self._scheduler = scheduler if trial.recipe.is_torch else None
        self._reported = 0
        if self._scheduler:
            self._scheduler.on_trial_add(None, self)

    def falls_behind(self, record: TrialRecord) -> bool:
        while self._scheduler and self._reported < len(record.history):
            self._reported += 1
            result = result_of(record.history[: self._reported], self._goal)
            if self._scheduler.on_trial_result(None, self, result) == TrialScheduler.STOP:
                self._scheduler = None
                return True
        return False


def search(state: SearchState, points: PointSearcher) -> None:
    scheduler = scheduler_of(state.context.config)
    for name in map(str, itertools.count()):
        if points.suggest(name) == PointSearcher.FINISHED:
            return
        trial = points.active[name]
        scheduled = _ScheduledTrial(trial, scheduler)
        if trial.read().status in ("unfinished", "failed") and time.time() < state.deadline:
            run_trial(trial, state.deadline, scheduled.falls_behind)
        scheduled.falls_behind(trial.read())
        points.on_trial_complete(name)


def run_trial(
    trial: Trial,
    deadline: float = math.inf,
    falls_behind: Callable[[TrialRecord], bool] | None = None,
) -> None:
    """How it ends appears in its record."""
    trial.allow_to_run()
    trial.update(status="unfinished", error=None)
    if not trial.recipe.is_torch:
        estimators.run_trial(trial)
        return
    from raydata.sweeps.train import learning
    from raydata.sweeps.train.training import TrainingLoop

    with _as_one_worker(trial.context.budget.use_gpu) as device:
        for failures in itertools.count(1):
            try:
                TrainingLoop(_with_fresh_params(trial), device, deadline, falls_behind).run()
                return
            except BdbQuit:
                raise
            except Exception as error:
                if failures > trial.context.config.max_failures or not learning.may_pass(error):
                    trial.update(status="failed", error=learning.describe(error))
                    return


def _with_fresh_params(trial: Trial) -> Trial:
    """A parameter may be a module, which a trial trains in place."""
    params = {**trial.recipe.params, **copy.deepcopy(trial.recipe.model_params)}
    return dataclasses.replace(trial, recipe=Recipe(trial.recipe.factory, params))


@contextlib.contextmanager
def _as_one_worker(use_gpu: bool) -> Iterator["torch.device"]:
    """A process group of one rank, as a Train worker has. Torch's global state is put back."""
    import torch
    from torch import distributed

    if distributed.is_initialized() and distributed.get_world_size() > 1:
        raise ConfigError(
            "`num_workers: 0` trains in this process alone, and it is one rank of several. Run "
            "the sweep without torchrun, or set `num_workers` to 1 or more."
        )
    gpus = [torch.cuda.current_device()] if use_gpu else []
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        if not distributed.is_initialized():
            stack.callback(setattr, sys, "excepthook", sys.excepthook)  # torch adds a prefix
            backend = "nccl" if use_gpu else "gloo"
            store = distributed.HashStore()
            distributed.init_process_group(backend, store=store, rank=0, world_size=1)
            stack.callback(distributed.destroy_process_group)
        yield torch.device("cuda", gpus[0]) if use_gpu else torch.device("cpu")
