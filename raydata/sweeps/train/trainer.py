"""A torch trial as a Ray Train run."""

import contextlib
import functools
import time
import uuid
from collections.abc import Iterator

import ray.train
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, get_device
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from raydata.core.cluster import runtime
from raydata.core.cluster.tasks import Shipped
from raydata.core.io import storage
from raydata.sweeps.budget import describe_workers
from raydata.sweeps.train.training import Worker
from raydata.sweeps.train.trials import Trial

_MAX_FAILED_STARTS = 5
_SETTINGS = {
    # The controller learns that workers have ended, or died, only this often. The default is 2 s.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    # Train cannot be told to stop waiting for room, so `_wait_for_room` does the long waits.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "10",
    # Each of these would start one more process for every trial.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}


def _trainer_type(trial: Trial) -> type[TorchTrainer]:
    if trial.setting.shortcuts:
        with contextlib.suppress(ImportError):
            from raydata.sweeps.train.shortcuts import QuickTrainer

            return QuickTrainer
    return TorchTrainer


def _work(trial: Trial, deadline: float, _: None) -> None:
    Worker(trial, get_device(), deadline).run()


def _in_worker(config: dict[str, Shipped]) -> None:
    _, error = config["work"].attempt(None)
    if error is not None:
        raise error


@contextlib.contextmanager
def _asking_for_room(trial: Trial) -> Iterator[PlacementGroup]:
    """While the group is pending, an autoscaler sees the demand."""
    setting = trial.setting
    group = placement_group([setting.budget.worker_resources] * setting.config.num_workers)
    try:
        yield group
    finally:
        remove_placement_group(group)


def _has_room(trial: Trial) -> bool:
    with _asking_for_room(trial) as group:
        return bool(group.wait(1))


def _wait_for_room(trial: Trial, deadline: float) -> bool:
    """False if the trial is stopped, or its time ends, before its workers fit."""
    if _has_room(trial):
        return True
    budget, workers = trial.setting.budget, trial.setting.config.num_workers
    trial.note_waiting(describe_workers(workers, budget.worker_cpus, budget.use_gpu))
    with _asking_for_room(trial) as group:
        while not group.wait(1):
            if trial.is_asked_to_stop() or time.time() > deadline:
                return False
    trial.update(error=None)
    return True


def _fit(trial: Trial, scratch: str, deadline: float) -> None:
    config, budget = trial.setting.config, trial.setting.budget
    filesystem, path = storage.locate(scratch)
    failures = FailureConfig(max_failures=config.max_failures, controller_failure_limit=0)  # type: ignore[call-arg]
    with runtime.environment(**_SETTINGS):
        _trainer_type(trial)(
            _in_worker,
            train_loop_config={"work": Shipped(functools.partial(_work, trial, deadline))},
            scaling_config=ScalingConfig(
                num_workers=config.num_workers,
                use_gpu=budget.use_gpu,
                resources_per_worker=budget.worker_resources,
            ),
            run_config=RunConfig(
                name=f"{config.name}-{trial.id}-{uuid.uuid4().hex[:6]}",
                storage_path=path,
                storage_filesystem=filesystem,
                failure_config=failures,
            ),
        ).fit()


def _train(trial: Trial, scratch: str, deadline: float) -> None:
    failed_starts = 0
    while _wait_for_room(trial, deadline):
        try:
            _fit(trial, scratch, deadline)
            return
        except ray.train.ControllerError as error:
            # After a lost node there may be no room, which is no fault of the trial's.
            if _has_room(trial):
                failed_starts += 1
            if failed_starts == _MAX_FAILED_STARTS:
                trial.update(status="failed", error=f"its workers cannot be started:\n{error}")
                return
        except ray.train.TrainingFailedError as error:
            times = trial.setting.config.max_failures + 1
            trial.update(status="failed", error=f"its workers failed {times} times:\n{error}")
            return


def run_trial(trial: Trial, scratch: str, deadline: float) -> None:
    """Train from the trial's checkpoint, until it is done, asked to stop, or past `deadline`.

    Call it off the main thread, where Ray Train would take over Ctrl-C and exit with status 0.
    """
    start, before = time.perf_counter(), trial.read().seconds
    _train(trial, scratch, deadline)
    seconds = trial.read().seconds
    trained = seconds.get("training", 0) - before.get("training", 0)
    trial.update(seconds=seconds | {"overhead": time.perf_counter() - start - trained})
