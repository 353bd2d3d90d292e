"""A torch trial as a Ray Train run. `_Trainer` goes beneath Train's API, to start sooner."""

import asyncio
import functools
import math
import time
import uuid
from typing import Any

import ray.train
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, get_device
from ray.train.v2._internal.execution.controller import TrainController

from raydata.core.cluster import runtime
from raydata.core.cluster.tasks import Shipped
from raydata.core.io import storage
from raydata.sweeps.train.training import Worker
from raydata.sweeps.train.trials import STOP, Trial

_SETTINGS = {
    # The controller learns that workers have ended, or died, only this often. The default is 2 s.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    # Each of these would start one more process for every trial.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Without the cleaner of placement groups: one more process, which needs the dashboard.

        It is for runs that are killed, and a stopped trial's workers return by themselves.
        """
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        return [c for c in callbacks if type(c).__name__ != "PlacementGroupCleanerCallback"]

    def _register_sigint_handler(self, controller: Any) -> None:
        """Train's would stay after the run, and end the program with status 0."""

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        """In the trial's own actor. A new one would take seconds to import torch again."""
        if ray.get_runtime_context().get_actor_id() is None:
            return super()._initialize_and_run_controller(**arguments)  # type: ignore[misc]
        controller = TrainController(**arguments)
        asyncio.run(controller.run())
        return controller.get_result()


def _work(trial: Trial, deadline: float, _: None) -> None:
    Worker(trial, get_device(), deadline).run()


def _in_worker(config: dict[str, Shipped]) -> None:
    if (error := config["work"].attempt(None)[1]) is not None:
        raise error


def run_trial(trial: Trial, scratch: str, deadline: float = math.inf) -> None:
    """Train from the trial's checkpoint, until it is done, asked to stop, or past `deadline`."""
    config, budget, start = trial.setting.config, trial.setting.budget, time.perf_counter()
    before = trial.read().seconds
    storage.delete(trial.path(STOP))
    filesystem, path = storage.locate(scratch)
    resources = {"CPU": budget.worker_cpus} | ({"GPU": 1} if budget.use_gpu else {})
    try:
        with runtime.environment(**_SETTINGS):
            _Trainer(
                _in_worker,
                train_loop_config={"work": Shipped(functools.partial(_work, trial, deadline))},
                scaling_config=ScalingConfig(
                    num_workers=config.num_workers,
                    use_gpu=budget.use_gpu,
                    resources_per_worker=resources,
                ),
                run_config=RunConfig(
                    name=f"{config.name}-{trial.id}-{uuid.uuid4().hex[:6]}",
                    storage_path=path,
                    storage_filesystem=filesystem,
                    failure_config=FailureConfig(max_failures=config.max_failures),
                ),
            ).fit()
    except ray.train.TrainingFailedError as error:
        trial.update(
            status="failed", error=f"its workers failed {config.max_failures + 1} times:\n{error}"
        )
    seconds = trial.read().seconds
    trained = seconds.get("training", 0) - before.get("training", 0)
    trial.update(seconds=seconds | {"overhead": time.perf_counter() - start - trained})
