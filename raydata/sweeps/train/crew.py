"""Torch trials on Ray Train workers, which stay from one trial to the next."""

import contextlib
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import ray.train
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from raydata.core.cluster import runtime
from raydata.core.cluster.pool import SerializedFunction
from raydata.core.io import storage
from raydata.sweeps.train.orders import Orders, Service, serve
from raydata.sweeps.train.room import Room
from raydata.sweeps.train.trials import SweepContext, Trial

_MAX_FAILED_STARTS = 5
_SETTINGS = {
    # The controller learns that workers have ended, or died, only this often. The default is 2 s.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    # Train cannot be told to stop waiting for room, so `Room.wait` does the long waits.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "10",
    # Each of these would start one more process.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}


def _trainer_type(context: SweepContext) -> type[TorchTrainer]:
    if context.shortcuts:
        with contextlib.suppress(ImportError):
            from raydata.sweeps.train.shortcuts import QuickTrainer

            return QuickTrainer
    return TorchTrainer


def _fit(context: SweepContext, service: Service, scratch: str) -> None:
    config = context.config
    budget = context.budget
    filesystem, path = storage.locate(scratch)
    # Train would count failures over all trials, so `Crew` does the restarts.
    failures = FailureConfig(max_failures=0, controller_failure_limit=0)  # type: ignore[call-arg]
    with runtime.environment(**_SETTINGS):
        _trainer_type(context)(
            serve,
            train_loop_config={"service": service},
            scaling_config=ScalingConfig(
                num_workers=config.num_workers,
                use_gpu=budget.use_gpu,
                resources_per_worker=budget.worker_resources,
            ),
            run_config=RunConfig(
                name=f"{config.name}-{uuid.uuid4().hex[:12]}",
                storage_path=path,
                storage_filesystem=filesystem,
                failure_config=failures,
            ),
        ).fit()


class _Run:
    """One `TorchTrainer.fit`. It is off the main thread, where Train would take over Ctrl-C."""

    def __init__(self, context: SweepContext, service: Service, scratch: str) -> None:
        self.orders = service.orders
        self._given = 0
        thread = ThreadPoolExecutor(1)
        self._fitting = thread.submit(_fit, context, service, scratch)
        thread.shutdown(wait=False)

    @property
    def has_ended(self) -> bool:
        return self._fitting.done()

    def work(self, ticket: str) -> bool:
        """False if the workers left without taking it. Raises what Train raises."""
        number = self._given
        self._given = self._given + 1
        self.orders.give(number, ticket)
        while True:
            ended = wait([self._fitting], self.orders.pause).done
            if self.orders.is_done(number):
                return True
            if ended:
                self._fitting.result()
                return False

    def end(self) -> None:
        if not self.has_ended:
            self.orders.give(self._given, "")
            wait([self._fitting])


class Crew:
    """Most of a worker's start is importing torch, which the later trials are spared."""

    def __init__(self, trial_of: Callable[[str], Trial], scratch: str, deadline: float) -> None:
        self._trial_of = SerializedFunction(trial_of)
        self._scratch = scratch
        self._deadline = deadline
        self._room = Room(scratch)
        self._run: _Run | None = None

    def run_trial(self, trial: Trial, ticket: str) -> None:
        """Train from the trial's checkpoint, until it is done, asked to stop, or out of time."""
        start = time.perf_counter()
        before = trial.read().seconds
        self._train(trial, ticket)
        if not trial.context.config.reuse_workers:
            self.dismiss()
        seconds = trial.read().seconds
        trained = seconds.get("training", 0) - before.get("training", 0)
        trial.update(seconds=seconds | {"overhead": time.perf_counter() - start - trained})

    def dismiss(self) -> None:
        """Returns once the workers' room is free."""
        run = self._run
        self._run = None
        if run:
            run.end()

    def _running(self, trial: Trial) -> _Run | None:
        """None if there was no room in time."""
        if self._run is None or self._run.has_ended:
            if not self._room.wait(trial, self._deadline):
                return None
            orders = Orders(storage.join(self._scratch, "orders", uuid.uuid4().hex))
            service = Service(self._trial_of, orders, self._room, self._deadline)
            self._run = _Run(trial.context, service, self._scratch)
        return self._run

    def _train(self, trial: Trial, ticket: str) -> None:
        failures = failed_starts = 0
        cause = None
        while cause is None and (run := self._running(trial)):
            try:
                if run.work(ticket):
                    return
            except ray.train.ControllerError as error:
                # After a lost node there may be no room, which is no fault of the trial's.
                if self._room.is_free(trial):
                    failed_starts += 1
                if failed_starts == _MAX_FAILED_STARTS:
                    cause = f"its workers cannot be started:\n{error}"
            except ray.train.TrainingFailedError as error:
                failures += 1
                cause = run.orders.fault()
                if cause is None and failures > trial.context.config.max_failures:
                    cause = f"its workers failed {failures} times:\n{error}"
        if cause:
            trial.update(status="failed", error=cause)
