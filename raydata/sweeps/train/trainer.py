"""A torch trial as a Ray Train run."""

import contextlib
import functools
import time
import uuid

import ray.train
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, get_device
from ray.util import get_current_placement_group

from raydata.core.cluster import runtime
from raydata.core.cluster.tasks import Shipped
from raydata.core.io import storage
from raydata.sweeps.train.room import Room
from raydata.sweeps.train.training import Worker
from raydata.sweeps.train.trials import Trial

_MAX_FAILED_STARTS = 5
_SETTINGS = {
    # The controller learns that workers have ended, or died, only this often. The default is 2 s.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    # Train cannot be told to stop waiting for room, so `Room.wait` does the long waits.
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


def _work(trial: Trial, scratch: str, deadline: float, _: None) -> None:
    if ray.train.get_context().get_world_rank() == 0 and (group := get_current_placement_group()):
        Room(trial, scratch).note(group)
    Worker(trial, get_device(), deadline).run()


def _in_worker(config: dict[str, Shipped]) -> None:
    _, error = config["work"].attempt(None)
    if error is not None:
        raise error


def _fit(trial: Trial, scratch: str, deadline: float) -> None:
    config, budget = trial.setting.config, trial.setting.budget
    filesystem, path = storage.locate(scratch)
    failures = FailureConfig(max_failures=config.max_failures, controller_failure_limit=0)  # type: ignore[call-arg]
    work = Shipped(functools.partial(_work, trial, scratch, deadline))
    with runtime.environment(**_SETTINGS):
        _trainer_type(trial)(
            _in_worker,
            train_loop_config={"work": work},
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
    room, failed_starts = Room(trial, scratch), 0
    room.give_back()  # what it held, if its last actor died
    while room.wait(deadline):
        try:
            _fit(trial, scratch, deadline)
            return
        except ray.train.ControllerError as error:
            # After a lost node there may be no room, which is no fault of the trial's.
            if room.is_free():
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
