"""Starts a trial seconds sooner, by going beneath Ray Train's API.

This is the only such place. It is optional, and is imported only on the versions of Ray that
`trials.SHORTCUT_VERSIONS` lists.
"""

import asyncio
from typing import Any

import ray
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.execution.controller import TrainController


class QuickTrainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Without the cleaner of placement groups: one more process, which needs the dashboard.

        It is for runs that are killed, and a stopped trial's workers return by themselves.
        """
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        return [c for c in callbacks if type(c).__name__ != "PlacementGroupCleanerCallback"]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        """In the trial's own actor. A new one would take seconds to import torch again."""
        if ray.get_runtime_context().get_actor_id() is None:
            return super()._initialize_and_run_controller(**arguments)  # type: ignore[misc]
        controller = TrainController(**arguments)
        asyncio.run(controller.run())
        return controller.get_result()
