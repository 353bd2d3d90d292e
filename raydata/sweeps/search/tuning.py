"""One Tune experiment over all families."""

import json
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from raydata.core.cluster import runtime
from raydata.core.cluster.tasks import Shipped
from raydata.core.config.functions import identity
from raydata.core.io import storage
from raydata.core.order.hashing import digest
from raydata.core.progress import Progress
from raydata.core.store.base import FORMAT_VERSION
from raydata.core.store.shards import read_json, write_json
from raydata.sweeps.recipes import Recipe
from raydata.sweeps.search.space import OptunaPoints, Point, grid_points, random_points
from raydata.sweeps.train.trials import Record, Setting, Trial

#: Keys of the sweep that a trial's result depends on.
_SHAPING = {"seed", "cv_folds", "exclude_seen", "global_batch_size", "epochs", "patience"}
_TUNE_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new one prints a banner even when told to be silent
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    # Tune would take Ctrl-C for the end of the search, and a winner would be promoted.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
}


@dataclass(frozen=True)
class Trials:
    """Makes the trial of a point. It is sent to every trial actor."""

    setting: Setting
    factories: dict[str, Any]
    family_keys: dict[str, str]
    scratch: str
    deadline: float

    def at(self, point: Point, name: str | None = None) -> Trial:
        """A trial is named by all that it depends on, so a later run finds its folder."""
        setting, factory = self.setting, self.factories[point.family]
        recipe = Recipe(factory, point.params(setting.config.space))
        if name is None:
            name = digest(self.family_keys[point.family], identity(sorted(recipe.params.items())))[
                :12
            ]
        return Trial(name, point.family, recipe, setting)

    def __call__(self, ticket: str) -> tuple[Trial, "Trials"]:
        name, *point = json.loads(ticket)
        return self.at(Point(*point), name), self


def _family_keys(setting: Setting, factories: dict[str, Any]) -> dict[str, str]:
    """All that a family's trials depend on, besides their parameters."""
    options, data = setting.config.model_dump(include=_SHAPING), setting.data
    shared = data.fingerprint, identity(setting.task(data).code()), options, vars(setting.goal)
    return {
        name: digest(name, identity(getattr(factory, "__mro__", factory)), shared)
        for name, factory in factories.items()
    }


def run_trial(trial: Trial, scratch: str, deadline: float = math.inf) -> None:
    if trial.recipe.is_torch:
        from raydata.sweeps.train import trainer

        trainer.run_trial(trial, scratch, deadline)
    else:
        from raydata.sweeps.train import estimators

        estimators.run_trial(trial)


class RaydataTrial(tune.Trainable):
    """Runs a trial in a thread, and reports each epoch that appears in its record.

    A trial that an earlier run finished only reports, so ASHA and Optuna learn of it again.
    """

    def setup(self, config: dict[str, Any], trials: Shipped | None = None) -> None:
        assert trials is not None
        self._trials, self._thread = trials, ThreadPoolExecutor(1)
        self._running: Future[None] | None = None
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        found, error = self._trials.attempt(new_config["trial"])
        if error is not None:
            raise error
        (self._trial, shared), self._reported = found, 0
        self._record: Record = self._trial.read()
        if self._record.status in ("unfinished", "failed") and time.time() < shared.deadline:
            self._record.status, self._record.error = "unfinished", None
            self._trial.write(self._record)
            self._running = self._thread.submit(
                run_trial, self._trial, shared.scratch, shared.deadline
            )
        return True

    def step(self) -> dict[str, Any]:
        trial, goal = self._trial, self._trial.setting.goal
        while self._running and len(self._record.history) <= self._reported:
            if wait([self._running], 0.05 if storage.is_local(trial.setting.out) else 1).done:
                running, self._running = self._running, None
                running.result()
            self._record = trial.read()
        # An estimator has no epochs, and is not for ASHA to judge.
        more = len(self._record.history) > self._reported and trial.recipe.is_torch
        if not more and self._running:
            self._running.result()
        self._reported += more
        merit = max(
            (goal.merit(e["val"]) for e in self._record.history[: self._reported]), default=math.nan
        )
        return {"merit": merit, "epoch": self._reported, "done": not more}

    def cleanup(self) -> None:
        """Returns once the workers' CPUs are free."""
        if self._running and not self._running.done():
            while not wait([self._running], 0.2).done:
                self._trial.ask_to_stop()
            if self._trial.read().status == "unfinished":
                self._trial.update(status="stopped")
        self._running = None


class _Points(Searcher):
    """Chooses points, and keeps a ledger of them from which an interrupted search goes on."""

    def __init__(self, trials: Trials, ledger: "Ledger", finished: Callable[[Trial], None]) -> None:
        super().__init__("merit", "max")
        config = trials.setting.config
        self._trials, self._ledger, self._finished = trials, ledger, finished
        self._limit, self._earlier = config.trial_count, list(ledger.points)
        self._stream = (
            grid_points(config.space)
            if config.search == "grid"
            else random_points(config.space, config.seed)
        )
        self._optuna = None
        if config.search == "optuna":
            self._optuna = OptunaPoints(config.space, config.seed, "max", self._limit)
        self.started: dict[str, Trial] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune saves its searcher for `Tuner.restore`, and the ledger does that job

    def save(self, checkpoint_path: str) -> None:
        with open(checkpoint_path, "wb"):
            pass

    def suggest(self, trial_id: str) -> Any:
        number, late = len(self.started), time.time() > self._trials.deadline
        if number >= self._limit or (late and number >= len(self._earlier)):
            return Searcher.FINISHED
        point = self._choose(
            trial_id, self._earlier[number] if number < len(self._earlier) else None
        )
        self._ledger.points[number : number + 1] = [point]
        self._ledger.save()
        trial = self.started[trial_id] = self._trials.at(point)
        return {"trial": json.dumps([trial.id, *point])}

    def _choose(self, trial_id: str, known: Point | None) -> Point:
        taken = self._ledger.points[: len(self.started)]
        if self._optuna and (point := self._optuna.ask(trial_id, known)) not in taken:
            return point
        point = known or next(point for point in self._stream if point not in taken)
        if self._optuna:  # it chose a point a second time
            self._optuna.tell(trial_id, None)
            self._optuna.ask(trial_id, point)
        return point

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        trial, goal = self.started[trial_id], self._trials.setting.goal
        if error:
            trial.update(status="failed", error="its process died; Ray's log has the cause")
        if self._optuna:
            best = trial.read().best(goal)
            self._optuna.tell(trial_id, best and goal.merit(best["val"]))  # type: ignore[arg-type]
        self._ledger.save()
        self._finished(trial)


class Ledger:
    """The points that a search has started, and the time that it has used."""

    def __init__(self, setting: Setting, family_keys: dict[str, str]) -> None:
        config = setting.config
        space = identity(
            {name: {k: vars(d) for k, d in own.items()} for name, own in config.space.items()}
        )
        key = digest(family_keys, space, config.search)
        self._uri = storage.join(setting.out, "searches", f"{key[:12]}.json")
        saved: Any = (
            read_json(self._uri) if storage.stat(self._uri) else {"points": [], "seconds": 0}
        )
        self.points = [Point(*point) for point in saved["points"]]
        #: When the search would have begun, had it never been interrupted.
        self.began: float = time.time() - saved["seconds"]

    def save(self) -> None:
        used = {"points": self.points, "seconds": time.time() - self.began}
        write_json(self._uri, {"format_version": FORMAT_VERSION, **used})


def search(
    setting: Setting, factories: dict[str, Any], scratch: str, progress: Progress
) -> list[Trial]:
    config, budget, keys = setting.config, setting.budget, _family_keys(setting, factories)
    ledger = Ledger(setting, keys)
    trials = Trials(
        setting, factories, keys, scratch, ledger.began + (config.time_budget_seconds or math.inf)
    )
    ended: list[Trial] = []

    def finished(trial: Trial) -> None:
        ended.append(trial)
        progress.say(f"  trial {len(ended)}/{config.trial_count}: {describe(trial)}")

    searcher, scheduler = _Points(trials, ledger, finished), None
    grace = config.grace_epochs or max(1, config.epochs // 4)
    if config.scheduler == "asha" and grace < config.epochs:
        # `max_t` is out of reach: a trial ends by itself.
        scheduler = ASHAScheduler(
            "epoch", max_t=config.epochs + 1, grace_period=grace, reduction_factor=3
        )
    trainable = tune.with_parameters(RaydataTrial, trials=Shipped(trials))
    filesystem, path = storage.locate(scratch)
    log = logging.getLogger("ray.tune")
    level = log.level
    log.setLevel(logging.ERROR)  # it would warn that its own loggers, which are off, wrote nothing
    try:
        with runtime.environment(**_TUNE_SETTINGS), progress.timed("search"):
            tune.Tuner(
                tune.with_resources(trainable, {"CPU": budget.trial_cpus}),
                tune_config=tune.TuneConfig(
                    metric="merit",
                    mode="max",
                    search_alg=searcher,
                    scheduler=scheduler,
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
                    verbose=0,
                ),
            ).fit()
    except BaseException:
        ledger.save()
        for trial in searcher.started.values():
            if all(trial is not other for other in ended):
                trial.ask_to_stop()
        raise
    finally:
        log.setLevel(level)
    return list(searcher.started.values())


def describe(trial: Trial) -> str:
    record, goal = trial.read(), trial.setting.goal
    params = ", ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in trial.recipe.params.items()
    )
    if best := record.best(goal):
        epoch = f" at epoch {best['epoch']} of {len(record.history)}" * trial.recipe.is_torch
        outcome = f"val {goal.metric} {best['val'][goal.metric]:.4f}{epoch}"
    else:
        outcome = (
            f"failed: {record.error.strip().splitlines()[-1]}" if record.error else "out of time"
        )
    return f"{trial.family}({params}): {outcome}"
