"""The actor in which Tune runs one trial after another."""

import json
import math
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Self

from ray import tune

from raydata.core.cluster.pool import SerializedFunction
from raydata.core.io import storage
from raydata.sweeps.recipes import Recipe
from raydata.sweeps.space import Point
from raydata.sweeps.train.running import Runner
from raydata.sweeps.train.trials import Epoch, Goal, SweepContext, Trial, TrialRecord


def ticket_of(trial: Trial, point: Point) -> str:
    """A trial as text. Its parameters may be any objects, which Tune would search through."""
    return json.dumps([trial.id, *point])


def result_of(history: list[Epoch], goal: Goal) -> dict[str, Any]:
    """What Tune's searcher and scheduler are told of a trial after these epochs."""
    score = max((goal.score(epoch["val"]) for epoch in history), default=math.nan)
    return {"score": score, "epoch": len(history)}


@dataclass(frozen=True)
class Search:
    """What every actor is sent."""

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
    """Runs a trial in a thread, and reports each epoch that appears in its record.

    A trial that an earlier run finished only reports, so ASHA and Optuna learn of it again.
    """

    def setup(self, config: dict[str, Any], search: SerializedFunction | None = None) -> None:
        assert search is not None
        self._search, error = search.attempt(None)
        if error is not None:
            raise error
        self._runner = Runner(self._search.trial_of, self._search.scratch, self._search.deadline)
        self._running: Future[None] | None = None
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._stop_trial()
        self._ticket: str = new_config["trial"]
        self._trial: Trial = self._search.trial_of(self._ticket)
        self._reported = 0
        self._has_begun = False
        return True

    def _begin(self) -> None:
        """Not in `setup`: while an actor starts, Tune may give its trial to one that came free."""
        self._has_begun = True
        self._record: TrialRecord = self._trial.read()
        if self._record.status in ("unfinished", "failed") and time.time() < self._search.deadline:
            self._running = self._runner.start(self._ticket)

    def step(self) -> dict[str, Any]:
        if not self._has_begun:
            self._begin()
        trial = self._trial
        goal = self._trial.context.goal
        pause = 0.05 if storage.is_local(trial.context.out) else 1
        while self._running and len(self._record.history) <= self._reported:
            if wait([self._running], pause).done:
                running = self._running
                self._running = None
                running.result()
            self._record = trial.read()
        # An estimator has no epochs, and is not for ASHA to judge.
        has_news = len(self._record.history) > self._reported and trial.recipe.is_torch
        if has_news:
            self._reported += 1
        elif self._running:
            self._running.result()
        return result_of(self._record.history[: self._reported], goal) | {"done": not has_news}

    def cleanup(self) -> None:
        """Returns once the workers' CPUs are free."""
        self._stop_trial()
        self._runner.close()

    def _stop_trial(self) -> None:
        if self._running and not self._running.done():
            while not wait([self._running], 0.2).done:
                self._trial.ask_to_stop()
            if self._trial.read().status == "unfinished":
                self._trial.update(status="stopped")
        self._running = None
