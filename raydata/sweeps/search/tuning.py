"""One Tune experiment over all families."""

import contextlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from raydata.core.cluster import runtime
from raydata.core.cluster.tasks import Shipped
from raydata.core.io import storage
from raydata.sweeps.config import SweepConfig
from raydata.sweeps.search.ledger import Ledger
from raydata.sweeps.search.trainable import RaydataTrial, Search, ticket_of
from raydata.sweeps.space import OptunaPoints, Point, grid_points, random_points
from raydata.sweeps.train import room
from raydata.sweeps.train.running import Patience
from raydata.sweeps.train.trials import Trial
from raydata.sweeps.watching import Watcher

_TUNE_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new one prints a banner even when told to be silent
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    # Tune would take Ctrl-C for the end of the search, and a winner would be promoted.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
}


class _Points(Searcher):
    """Chooses points, beginning with those that the ledger has from an earlier run."""

    def __init__(self, ledger: Ledger, watcher: Watcher) -> None:
        super().__init__("merit", "max")
        config = ledger.setting.config
        self._ledger, self._watcher = ledger, watcher
        self._limit, self._earlier = config.trial_count, list(ledger.points)
        if config.search == "grid":
            self._stream = grid_points(config.space)
        else:
            self._stream = random_points(config.space, config.seed)
        self._optuna = None
        if config.search == "optuna":
            self._optuna = OptunaPoints(config.space, config.seed, "max", self._limit)
        self._started: list[Trial] = []
        #: The trials that have not ended, by Tune's ids.
        self.active: dict[str, Trial] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune saves its searcher for `Tuner.restore`, and the ledger does that job

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()

    def trials(self) -> list[Trial]:
        """With those of an earlier run that this one did not reach."""
        rest = self._earlier[len(self._started) : self._limit]
        return [*self._started, *map(self._ledger.trial_at, rest)]

    def suggest(self, trial_id: str) -> Any:
        number = len(self._started)
        known = self._earlier[number] if number < len(self._earlier) else None
        if number >= self._limit or (known is None and time.time() > self._ledger.deadline):
            return Searcher.FINISHED
        point = self._choose(trial_id, known)
        if known is None:
            self._ledger.points.append(point)
        self._ledger.save()
        trial = self.active[trial_id] = self._ledger.trial_at(point)
        self._started.append(trial)
        self._watcher.follow(trial)
        return {"trial": ticket_of(trial, point)}

    def _choose(self, trial_id: str, known: Point | None) -> Point:
        taken = self._ledger.points[: len(self._started)]
        if self._optuna:
            point = self._optuna.ask(trial_id, known)
            if point not in taken:
                return point
            self._optuna.tell(trial_id, None)  # it chose a point a second time
        point = known or next(point for point in self._stream if point not in taken)
        if self._optuna:
            self._optuna.ask(trial_id, point)
        return point

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        trial, goal = self.active.pop(trial_id), self._ledger.setting.goal
        if error:
            trial.update(status="failed", error="its process died; Ray's log has the cause")
        if self._optuna:
            best = trial.read().best(goal)
            self._optuna.tell(trial_id, goal.merit(best["val"]) if best else None)
        self._ledger.save()
        ended = len(self._started) - len(self.active)
        self._watcher.release(trial)
        self._watcher.progress.say(f"  trial {ended}/{self._limit}: {trial.describe()}")


class _Watchdog(tune.Callback, tune.Stopper):
    """Ends a search in which no trial gets room, for its own actor or for its workers."""

    def __init__(self, points: _Points, deadline: float) -> None:
        self._points, self._patience, self.fired = points, Patience(deadline), False

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.fired

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        active = self._points.active
        placed = {one.trial_id for one in trials if one.status == "RUNNING"}
        started = [trial for trial_id, trial in active.items() if trial_id in placed]
        if self.fired or not self._patience.has_run_out(started):
            return
        self.fired = True
        for trial in active.values():
            record = trial.read()
            if record.status == "unfinished" and not record.starved:
                trial.note_waiting(f"{trial.setting.budget.trial_cpus:g} CPUs")
            trial.ask_to_stop()


def _scheduler(config: SweepConfig) -> ASHAScheduler | None:
    grace = config.grace_epochs or max(1, config.epochs // 4)
    if config.scheduler != "asha" or grace >= config.epochs:
        return None
    # `max_t` is out of reach: a trial ends by itself.
    return ASHAScheduler("epoch", max_t=config.epochs + 1, grace_period=grace, reduction_factor=3)


@contextlib.contextmanager
def _quiet_tune() -> Iterator[None]:
    log = logging.getLogger("ray.tune")
    level = log.level
    log.setLevel(logging.ERROR)  # it would warn that its own loggers, which are off, wrote nothing
    try:
        with runtime.environment(**_TUNE_SETTINGS):
            yield
    finally:
        log.setLevel(level)


def _tuner(ledger: Ledger, points: _Points, scratch: str) -> tune.Tuner:
    config, budget = ledger.setting.config, ledger.setting.budget
    shipped = Shipped(Search(ledger.setting, ledger.factories, scratch, ledger.deadline))
    trainable = tune.with_parameters(RaydataTrial, search=shipped)
    watchdog = _Watchdog(points, ledger.deadline)
    filesystem, path = storage.locate(scratch)
    return tune.Tuner(
        tune.with_resources(trainable, {"CPU": budget.trial_cpus}),
        tune_config=tune.TuneConfig(
            metric="merit",
            mode="max",
            search_alg=points,
            scheduler=_scheduler(config),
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
            callbacks=[watchdog],
            stop=watchdog,
            verbose=0,
        ),
    )


def search(ledger: Ledger, scratch: str, watcher: Watcher) -> list[Trial]:
    points = _Points(ledger, watcher)
    earlier = points.trials()
    ended = [trial for trial in earlier if trial.read().status in ("done", "stopped")]
    if len(ended) == ledger.setting.config.trial_count:
        watcher.progress.say("  every trial is kept from an earlier run")
        return ended
    try:
        with _quiet_tune():
            _tuner(ledger, points, scratch).fit()
    except BaseException:
        ledger.save()
        for trial in points.active.values():
            trial.ask_to_stop()
        raise
    room.give_back_all(scratch)
    return points.trials()
