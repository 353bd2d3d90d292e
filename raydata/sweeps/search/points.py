"""What a search tries next, and which trials it stops early."""

import time
from pathlib import Path
from typing import Any

from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from raydata.sweeps.config import SweepConfig
from raydata.sweeps.search.ledger import Ledger
from raydata.sweeps.search.trainable import ticket_of
from raydata.sweeps.space import OptunaPoints, Point, grid_points, random_points
from raydata.sweeps.train.trials import Trial
from raydata.sweeps.watching import Watcher


class Points(Searcher):
    """Chooses points, beginning with those that the ledger has from an earlier run."""

    def __init__(self, ledger: Ledger, watcher: Watcher) -> None:
        super().__init__("merit", "max")
        config = ledger.setting.config
        self._ledger = ledger
        self._watcher = watcher
        self._limit = config.trial_count
        self._earlier = list(ledger.points)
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
        trial = self.active.pop(trial_id)
        goal = self._ledger.setting.goal
        if error:
            trial.update(status="failed", error="its process died; Ray's log has the cause")
        if self._optuna:
            best = trial.read().best(goal)
            self._optuna.tell(trial_id, goal.merit(best["val"]) if best else None)
        self._ledger.save()
        ended = len(self._started) - len(self.active)
        self._watcher.release(trial)
        self._watcher.progress.say(f"  trial {ended}/{self._limit}: {trial.describe()}")


def scheduler_of(config: SweepConfig) -> ASHAScheduler | None:
    grace = config.grace_epochs or max(1, config.epochs // 4)
    if config.scheduler != "asha" or grace >= config.epochs:
        return None
    # `max_t` is out of reach: a trial ends by itself.
    return ASHAScheduler(
        "epoch", "merit", "max", max_t=config.epochs + 1, grace_period=grace, reduction_factor=3
    )
