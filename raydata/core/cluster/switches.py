"""The parts of Ray that may change with any release: its environment variables and DeveloperAPI.

Nothing else in raydata names them, so this is the file to check against a new version of Ray.
"""

import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from raydata.core.cluster.runtime import environment

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup


@contextlib.contextmanager
def quiet_tune() -> Iterator[None]:
    """Within it, Ray Tune prints nothing, logs no results and leaves Ctrl-C alone."""
    log = logging.getLogger("ray.tune")
    level = log.level
    log.setLevel(logging.ERROR)  # it would warn that its own loggers, which are off, wrote nothing
    try:
        with environment(
            RAY_AIR_NEW_OUTPUT="0",  # the new one prints a banner even when told to be silent
            TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1",
            # Tune would take Ctrl-C for the end of the search, and a winner would be promoted.
            TUNE_DISABLE_SIGINT_HANDLER="1",
            TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S="0",
        ):
            yield
    finally:
        log.setLevel(level)


def quick_train() -> contextlib.AbstractContextManager[None]:
    """Within it, Ray Train starts as few processes as it can, and notices their end soon."""
    return environment(
        # The controller learns that workers have ended, or died, only this often. It is 2 s
        # by default.
        RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.2",
        # Train cannot be told to stop waiting for room, so its caller does the long waits.
        RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S="10",
        # Each of these would start one more process.
        RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",
        RAY_TRAIN_METRICS_ENABLED="0",
    )


def pending_groups() -> set[str]:
    """The ids of the placement groups that wait for room, whichever job asked for them."""
    from ray.util import placement_group_table

    groups = placement_group_table().items()
    return {key for key, group in groups if group["state"] in ("PENDING", "RESCHEDULING")}


def is_removed(group: "PlacementGroup") -> bool:
    from ray.util import placement_group_table

    return bool(placement_group_table(group).get("state", "REMOVED") == "REMOVED")
