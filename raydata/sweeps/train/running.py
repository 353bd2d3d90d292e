"""Starts a trial of either flavour, beside the thread that watches it."""

import math
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from raydata.core.cluster import nodes
from raydata.sweeps.train import estimators
from raydata.sweeps.train.trials import Trial

#: Once the time budget is spent, a wait for room lasts only as long as an actor may take to start.
_LATE_SECONDS = 15


class Patience:
    """Says when a sweep has waited long enough for room on the cluster.

    While any of its trials works, the others are only waiting their turn.
    """

    def __init__(self, deadline: float = math.inf) -> None:
        self._deadline, self._limit = deadline, nodes.wait_seconds()
        self._worked = self._looked = time.monotonic()

    def has_run_out(self, started: Iterable[Trial]) -> bool:
        now = time.monotonic()
        if now - self._looked < 1:
            return False
        self._looked = now
        if any(not trial.read().starved for trial in started):
            self._worked = now
        late = time.time() > self._deadline
        limit = _LATE_SECONDS if late else max(self._limit, _LATE_SECONDS)
        return now - self._worked > limit


def _run(trial: Trial, scratch: str, deadline: float) -> None:
    if trial.recipe.is_torch:
        from raydata.sweeps.train import trainer

        trainer.run_trial(trial, scratch, deadline)
    else:
        estimators.run_trial(trial)


def start_trial(trial: Trial, scratch: str, deadline: float = math.inf) -> Future[None]:
    """How it goes, and how it ends, appears in its record."""
    trial.allow_to_run()
    trial.update(status="unfinished", error=None)
    thread = ThreadPoolExecutor(1)
    running = thread.submit(_run, trial, scratch, deadline)
    thread.shutdown(wait=False)
    return running


def finish_trial(trial: Trial, scratch: str) -> None:
    """Train to the end, whatever the time budget."""
    running, patience = start_trial(trial, scratch), Patience()
    try:
        while not wait([running], 1).done:
            if patience.has_run_out([trial]):
                trial.ask_to_stop()
        running.result()
    except KeyboardInterrupt:
        trial.ask_to_stop()
        raise
