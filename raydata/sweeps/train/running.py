"""Starts a trial of either flavour, beside the thread that watches it."""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

from raydata.core.cluster import nodes
from raydata.sweeps.train import estimators
from raydata.sweeps.train.trials import Trial

if TYPE_CHECKING:
    from raydata.sweeps.train.crew import Crew

#: Once the time budget is spent, a wait for room lasts only as long as an actor may take to start.
_LATE_SECONDS = 15


class StallTimeout:
    """Says when a sweep has waited long enough for room on the cluster.

    While any of its trials works, the others are only waiting their turn.
    """

    def __init__(self, deadline: float = math.inf) -> None:
        self._deadline = deadline
        self._limit = nodes.wait_seconds()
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


class Runner:
    """Runs one trial after another, each named by a ticket that `trial_of` takes."""

    def __init__(self, trial_of: Callable[[str], Trial], scratch: str, deadline: float) -> None:
        self._trial_of = trial_of
        self._scratch = scratch
        self._deadline = deadline
        self._crew: Crew | None = None

    def start(self, ticket: str) -> Future[None]:
        """How it goes, and how it ends, appears in its record."""
        trial = self._trial_of(ticket)
        trial.allow_to_run()
        trial.update(status="unfinished", error=None)
        thread = ThreadPoolExecutor(1)
        running = thread.submit(self._run, trial, ticket)
        thread.shutdown(wait=False)
        return running

    def _run(self, trial: Trial, ticket: str) -> None:
        if not trial.recipe.is_torch:
            estimators.run_trial(trial)
            return
        from raydata.sweeps.train.crew import Crew

        self._crew = self._crew or Crew(self._trial_of, self._scratch, self._deadline)
        self._crew.run_trial(trial, ticket)

    def close(self) -> None:
        if self._crew:
            self._crew.dismiss()


def finish_trial(trial: Trial, scratch: str) -> None:
    """Train to the end, whatever the time budget."""
    runner = Runner(lambda _: trial, scratch, math.inf)
    patience = StallTimeout()
    running = runner.start(trial.id)
    try:
        while not wait([running], 1).done:
            if patience.has_run_out([trial]):
                trial.ask_to_stop()
        running.result()
    except KeyboardInterrupt:
        trial.ask_to_stop()
        raise
    finally:
        # On the trial's thread if it still runs, so that Ctrl-C does not wait for it.
        running.add_done_callback(lambda _: runner.close())
