"""One Tune experiment over all families."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from ray import tune

from raydata.core.cluster import runtime
from raydata.core.cluster.pool import SerializedFunction
from raydata.core.io import storage
from raydata.sweeps.reporting import TrialMonitor
from raydata.sweeps.search import in_process
from raydata.sweeps.search.searcher import PointSearcher, SearchState, scheduler_of
from raydata.sweeps.search.trainable import RaydataTrial, Search
from raydata.sweeps.train import room
from raydata.sweeps.train.running import StallTimeout
from raydata.sweeps.train.trials import Trial

_TUNE_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new one prints a banner even when told to be silent
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    # Tune would take Ctrl-C for the end of the search, and a winner would be promoted.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
}


class _Watchdog(tune.Callback, tune.Stopper):
    """Ends a search in which no trial gets room, for its own actor or for its workers."""

    def __init__(self, points: PointSearcher, deadline: float) -> None:
        self._points = points
        self._patience = StallTimeout(deadline)
        self.fired = False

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
                trial.note_waiting(f"{trial.context.budget.trial_cpus:g} CPUs")
            trial.ask_to_stop()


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


def _tuner(state: SearchState, points: PointSearcher, scratch: str) -> tune.Tuner:
    config = state.context.config
    budget = state.context.budget
    shipped = SerializedFunction(Search(state.context, state.factories, scratch, state.deadline))
    trainable = tune.with_parameters(RaydataTrial, search=shipped)
    watchdog = _Watchdog(points, state.deadline)
    filesystem, path = storage.locate(scratch)
    return tune.Tuner(
        tune.with_resources(trainable, {"CPU": budget.trial_cpus}),
        tune_config=tune.TuneConfig(
            search_alg=points,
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
            callbacks=[watchdog],
            stop=watchdog,
            verbose=0,
        ),
    )


def search(state: SearchState, scratch: str, monitor: TrialMonitor) -> list[Trial]:
    points = PointSearcher(state, monitor)
    earlier = points.trials()
    ended = [trial for trial in earlier if trial.read().status in ("done", "stopped")]
    if len(ended) == state.context.config.trial_count:
        monitor.progress.say("  every trial is kept from an earlier run")
        return ended
    try:
        if state.context.config.in_process:
            in_process.search(state, points)
        else:
            with _quiet_tune():
                _tuner(state, points, scratch).fit()
            room.give_back_all(scratch)
    except BaseException:
        state.save()
        for trial in points.active.values():
            trial.ask_to_stop()
        raise
    return points.trials()
