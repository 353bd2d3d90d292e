"""Runs a search: as one Tune experiment over all families, or as a loop in this process."""

import functools
import itertools
import json
import math
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from ray import tune
from ray.tune.schedulers import TrialScheduler

from raydata.core.cluster import nodes, runtime, switches
from raydata.core.cluster.pool import SerializedFunction, run_on_worker
from raydata.core.io import storage
from raydata.sweeps.config import SweepConfig
from raydata.sweeps.recipes import Recipe
from raydata.sweeps.resources import SLIVER, Budget
from raydata.sweeps.search.searcher import PointSearcher, SearchState, result_of, scheduler_of
from raydata.sweeps.space import Point
from raydata.sweeps.train import estimators
from raydata.sweeps.train.mailbox import Channel, Mailbox
from raydata.sweeps.train.trials import Epoch, SweepContext, Trial, TrialRecord

if TYPE_CHECKING:
    from ray.tune.experiment import Trial as TuneTrial

    from raydata.sweeps.reporting import TrialMonitor
    from raydata.sweeps.train.workers import TrainWorkers

#: Once the time budget is spent, a wait for room lasts only as long as an actor may take to start.
_LATE_SECONDS = 15


def start_workers(config: SweepConfig, budget: Budget) -> Mailbox | None:
    """Start the first torch trial's workers now, and return the mailbox for `search`.

    Only on a Ray of raydata's own: on a cluster they would keep GPUs from others during an ingest.
    """
    if config.in_process or not runtime.may_begin_without_ray():
        return None
    from raydata.sweeps.train.workers import start_spare_workers

    mailbox = Mailbox()
    start_spare_workers(config, budget, mailbox)
    return mailbox


def search(
    state: SearchState, scratch: str, monitor: "TrialMonitor", mailbox: Mailbox | None = None
) -> list[Trial]:
    config = state.context.config
    searcher = PointSearcher(state, monitor)
    ended = [trial for trial in searcher.trials() if trial.read().status in ("done", "stopped")]
    if len(ended) == config.trial_count:
        monitor.progress.say("  every trial is kept from an earlier run")
        if mailbox is not None:
            mailbox.close()
        return ended
    try:
        if config.in_process:
            _search_in_process(state, searcher)
        else:
            with mailbox or Mailbox() as mailbox, switches.quiet_tune():
                _tuner(state, searcher, mailbox, scratch).fit()
    except BaseException:
        state.save()
        raise
    return searcher.trials()


def finish_trial(trial: Trial, scratch: str) -> None:
    """Train a torch trial to the end, whatever the time budget."""
    if trial.context.config.in_process:
        _run_in_process(trial)
        return
    with Mailbox() as mailbox:
        finish = functools.partial(_finish, trial, mailbox.open_channel(), scratch, _wait_limit())
        if nodes.works_here():
            finish()
        else:
            run_on_worker(finish, cpus=SLIVER, gpus=0)


def _finish(trial: Trial, channel: Channel, scratch: str, max_wait_seconds: float) -> None:
    from raydata.sweeps.train.workers import TrainWorkers

    workers = TrainWorkers(lambda _: trial, channel, scratch, max_wait_seconds=max_wait_seconds)
    for _ in workers.train(trial, trial.id):
        pass
    workers.dismiss()


def _wait_limit() -> float:
    return max(nodes.wait_seconds(), _LATE_SECONDS)


@dataclass(frozen=True)
class TrialSpecs:
    """What each of Tune's actors is sent."""

    context: SweepContext
    factories: dict[str, Any]
    scratch: str
    deadline: float

    def __call__(self, _: None) -> Self:
        return self

    def trial_of(self, ticket: str) -> Trial:
        name, family, draws = json.loads(ticket)
        params = Point(family, draws).params(self.context.config.space)
        return Trial(name, family, Recipe(self.factories[family], params), self.context)


class RaydataTrial(tune.Trainable):
    """The actor in which Tune runs one trial after another. Each step reports an epoch.

    A trial that an earlier run finished only reports, so ASHA and Optuna learn of it again.
    """

    def setup(
        self,
        config: dict[str, Any],
        specs: SerializedFunction | None = None,
        mailbox: Mailbox | None = None,
    ) -> None:
        assert specs is not None and mailbox is not None
        self._channel = mailbox.open_actor_channel()
        self._specs, error = specs.attempt(None)
        if error is not None:
            raise error
        self._workers: TrainWorkers | None = None
        self._prepare(config["trial"])

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._histories.close()
        self._prepare(new_config["trial"])
        return True

    def _prepare(self, ticket: str) -> None:
        # The trial begins only with its first step: while an actor starts, Tune may give its
        # trial to another that came free.
        self._histories = self._run(ticket)
        self._history: list[Epoch] = []
        self._reported = 0

    def _run(self, ticket: str) -> Generator[list[Epoch], None, None]:
        """Yields the trial's history as it grows. Closing the generator stops the trial."""
        specs = self._specs
        trial = specs.trial_of(ticket)
        is_due = trial.is_due(specs.deadline)
        if not trial.recipe.is_torch:  # it has no epochs, and is not for ASHA to judge
            if is_due:
                estimators.run_trial(trial)
            return
        if is_due:
            from raydata.sweeps.train.workers import TrainWorkers

            if self._workers is None:
                self._workers = TrainWorkers(
                    specs.trial_of, self._channel, specs.scratch, specs.deadline
                )
            yield from self._workers.train(trial, ticket)
        yield trial.read().history

    def step(self) -> dict[str, Any]:
        goal = self._specs.context.goal
        while len(self._history) <= self._reported:
            history = next(self._histories, None)
            if history is None:
                return result_of(self._history, goal) | {"done": True}
            self._history = history
        self._reported += 1
        return result_of(self._history[: self._reported], goal) | {"done": False}

    def cleanup(self) -> None:
        """Returns once the workers' CPUs are free."""
        self._histories.close()
        if self._workers:
            self._workers.dismiss()
        else:
            self._channel.post(phase="dismissed")  # for spare workers that got no trial


class StallTimeout(tune.Callback, tune.Stopper):
    """Ends a search in which no trial gets room, for its own actor or for its workers.

    While any of its trials works, the others are only waiting their turn.
    """

    def __init__(self, searcher: PointSearcher, mailbox: Mailbox, deadline: float) -> None:
        self._searcher = searcher
        self._mailbox = mailbox
        self._deadline = deadline
        self._limit = _wait_limit()
        self._last_work = time.monotonic()
        self._last_look = time.monotonic()
        self._has_run_out = False

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._has_run_out

    def on_step_begin(self, iteration: int, trials: list["TuneTrial"], **info: object) -> None:
        active = self._searcher.active
        placed = {trial.trial_id for trial in trials if trial.status == "RUNNING"}
        started = [trial for trial_id, trial in active.items() if trial_id in placed]
        if self._has_run_out or not self._has_stalled(started):
            return
        self._has_run_out = True
        for trial in active.values():
            record = trial.read()
            if record.status == "unfinished" and not record.starved:
                trial.note_waiting(f"{trial.context.budget.trial_cpus:g} CPUs")
        self._mailbox.stop_all()

    def _has_stalled(self, started: Iterable[Trial]) -> bool:
        now = time.monotonic()
        if now - self._last_look < 1:
            return False
        self._last_look = now
        self._mailbox.read_all()  # raises if the mailbox has died, as no trial could then run
        if any(not trial.read().starved for trial in started):
            self._last_work = now
        limit = _LATE_SECONDS if time.time() > self._deadline else self._limit
        return now - self._last_work > limit


def _tuner(
    state: SearchState, searcher: PointSearcher, mailbox: Mailbox, scratch: str
) -> tune.Tuner:
    config = state.context.config
    budget = state.context.budget
    specs = TrialSpecs(
        context=state.context, factories=state.factories, scratch=scratch, deadline=state.deadline
    )
    trainable = tune.with_parameters(RaydataTrial, specs=SerializedFunction(specs), mailbox=mailbox)
    stall_timeout = StallTimeout(searcher, mailbox, state.deadline)
    filesystem, path = storage.locate(scratch)
    return tune.Tuner(
        tune.with_resources(trainable, {"CPU": budget.trial_cpus}),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=scheduler_of(config),
            num_samples=config.trial_count,
            max_concurrent_trials=budget.concurrent_trials,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name=config.name,
            storage_path=path,
            storage_filesystem=filesystem,
            failure_config=tune.FailureConfig(max_failures=config.max_failures),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            callbacks=[stall_timeout],
            stop=stall_timeout,
            verbose=0,
        ),
    )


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


def _search_in_process(state: SearchState, searcher: PointSearcher) -> None:
    """For `num_workers: 0`: Tune's searcher and scheduler, in a plain loop without Ray."""
    scheduler = scheduler_of(state.context.config)
    for name in map(str, itertools.count()):
        if searcher.suggest(name) == PointSearcher.FINISHED:
            return
        trial = searcher.active[name]
        scheduled = _ScheduledTrial(trial, scheduler)
        if trial.is_due(state.deadline):
            _run_in_process(trial, state.deadline, scheduled.falls_behind)
        scheduled.falls_behind(trial.read())
        searcher.on_trial_complete(name)


def _run_in_process(
    trial: Trial,
    deadline: float = math.inf,
    falls_behind: Callable[[TrialRecord], bool] = lambda record: False,
) -> None:
    if not trial.recipe.is_torch:
        estimators.run_trial(trial)
        return
    from raydata.sweeps.train.training import train_in_process

    train_in_process(trial, deadline, falls_behind)
