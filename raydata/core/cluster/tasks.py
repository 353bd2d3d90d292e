"""Sending work to Ray's workers, and an ordered map over Ray tasks."""

import itertools
import os
import pickle
import sys
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any

from raydata.core.cluster.nodes import off_the_head
from raydata.core.errors import ConfigError, RaydataError, RunError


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
            ) from None
        self._import_path = list(map(os.path.abspath, sys.path))
        self._work: Callable[[Any], Any] | None = None

    def attempt(self, ticket: Any) -> tuple[Any, RaydataError | None]:
        """Errors come back as results, so that they keep their type and their place in order."""
        try:
            if self._work is None:
                sys.path += [folder for folder in self._import_path if folder not in sys.path]
                self._work = pickle.loads(self._serialised)
            return self._work(ticket), None
        except RaydataError as error:
            return None, error
        except Exception:
            return None, RunError(f"A Ray worker failed:\n{traceback.format_exc()}")


def raydata_task(work: Shipped, ticket: Any) -> Any:
    return work.attempt(ticket)


def run_on_worker(work: Callable[[], Any], cpus: float, gpus: int) -> Any:
    import ray

    task = ray.remote(raydata_task).options(num_cpus=cpus, num_gpus=gpus)
    result, error = ray.get(task.remote(Shipped(lambda _: work()), None))
    if error is not None:
        raise error
    return result


def map_tasks(
    work: Callable[[Any], Any], tickets: Iterable[Any], workers: int
) -> Generator[Any, None, None]:
    """`work` on each ticket, `workers` at a time. Ray runs a task again if its worker dies."""
    import ray

    # A caller that is itself a task or a trial may hold every CPU.
    cpus = 1 if ray.available_resources().get("CPU", 0) >= 1 else 0
    task = ray.remote(raydata_task).options(
        num_cpus=cpus, scheduling_strategy="SPREAD", **off_the_head()
    )
    shipped, waiting = ray.put(Shipped(work)), iter(tickets)
    results: deque[Any] = deque()
    running: list[Any] = []
    try:
        while True:
            started = [
                task.remote(shipped, t) for t in itertools.islice(waiting, workers - len(running))
            ]
            results.extend(started)
            if not results:
                return
            _, running = ray.wait(running + started)
            while results and results[0] not in running:
                result, error = ray.get(results.popleft())
                if error is not None:
                    raise error
                yield result
    except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError) as error:
        raise RunError(
            "A Ray task died again and again. If memory ran out, lower num_actors. "
            f"Ray said: {error}"
        ) from None
    finally:
        for unfinished in running:
            ray.cancel(unfinished, force=True)
