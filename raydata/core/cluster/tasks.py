"""Sending a function to Ray's workers, and getting its result or its error back."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import Any

from raydata.core.cluster import runtime
from raydata.core.cluster.isolation import ChildSlot, sharing_child
from raydata.core.errors import ConfigError, RaydataError, RunError
from raydata.core.io import secrets

#: A result, or an error in its place.
Outcome = tuple[Any, RaydataError | None]


class Shipped:
    """A function on its way to a worker, with the import path that its modules were found on."""

    def __init__(self, work: Callable[[Any], Any]) -> None:
        from ray import cloudpickle

        try:
            self._serialised = cloudpickle.dumps(work)
        except (TypeError, pickle.PicklingError) as error:
            raise ConfigError(
                f"A function of yours cannot be sent to Ray's workers ({error}). "
                "Open files, locks and connections inside the function, not around it."
            ) from error
        self._secrets = secrets.Carried()
        self._import_path = list(map(os.path.abspath, sys.path))
        self._cpus = runtime.cpus_of_this_rank()
        self._work: Callable[[Any], Any] | None = None

    def attempt(
        self, ticket: Any, *, pickled: bool = False, child_slot: ChildSlot | None = None
    ) -> Outcome:
        """Errors come back as results, so that they keep their type and their place in order."""
        try:
            if self._work is None:
                sys.path += [folder for folder in self._import_path if folder not in sys.path]
                if self._cpus:
                    os.sched_setaffinity(0, self._cpus)
                with sharing_child(child_slot):
                    self._work = pickle.loads(self._serialised)
            return self._work(pickle.loads(ticket) if pickled else ticket), None
        except RaydataError as error:
            return None, error
        except Exception:
            return None, RunError(f"A Ray worker failed:\n{traceback.format_exc()}")


def raydata_task(work: Shipped, ticket: Any) -> Outcome:
    return work.attempt(ticket)


def raydata_gpu_task(work: Shipped, ticket: Any) -> Outcome:
    """A function of its own, since Ray keeps for a function the `max_calls` of its first use."""
    return work.attempt(ticket)


def cancel_unfinished(calls: list[Any]) -> None:
    """Ray aborts the calling process if a task is cancelled just as its result comes in."""
    import ray

    if calls:
        _, unfinished = ray.wait(calls, num_returns=len(calls), timeout=0, fetch_local=False)
        for call in unfinished:
            ray.cancel(call, force=True)


def run_on_worker(work: Callable[[], Any], cpus: float, gpus: int) -> Any:
    import ray

    if gpus:  # only the end of its process frees all of a GPU's memory
        task = ray.remote(num_cpus=cpus, num_gpus=gpus, max_calls=1)(raydata_gpu_task)
    else:
        task = ray.remote(num_cpus=cpus)(raydata_task)
    result, error = ray.get(task.remote(Shipped(lambda _: work()), None))
    if error is not None:
        raise error
    return result
