"""The one ordered map over Ray's workers, on the pipeline's actors or on tasks."""

import os
import pickle
import sys
import traceback
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar, cast

from raydata.core.cluster import nodes, runtime
from raydata.core.cluster.isolation import ChildSlot, sharing_child
from raydata.core.errors import ConfigError, RaydataError, RunError
from raydata.core.io import secrets

T = TypeVar("T")

MAX_DEATHS_WITHOUT_PROGRESS = 3
_POLL_SECONDS = 0.25

#: A result, or an error in its place.
Outcome = tuple[Any, RaydataError | None]


class WarmUp:
    """A ticket for which a worker only loads the function, and the modules that it needs."""


class SerializedFunction:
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

    def __call__(self, ticket: Any) -> Any:
        result, error = self.attempt(ticket)
        if error is not None:
            raise error
        return result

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
            if pickled:
                ticket = pickle.loads(ticket)
            return (None if isinstance(ticket, WarmUp) else self._work(ticket)), None
        except RaydataError as error:
            return None, error
        except Exception:
            return None, RunError(f"A Ray worker failed:\n{traceback.format_exc()}")


def raydata_task(work: SerializedFunction, ticket: Any) -> Outcome:
    return work.attempt(ticket)


def raydata_gpu_task(work: SerializedFunction, ticket: Any) -> Outcome:
    """A function of its own, since Ray keeps for a function the `max_calls` of its first use."""
    return work.attempt(ticket)


def cancel_unfinished(calls: list[Any]) -> None:
    """Ray aborts the calling process if a task is cancelled just as its result comes in."""
    import ray

    if calls:
        _, unfinished = ray.wait(calls, num_returns=len(calls), timeout=0, fetch_local=False)
        for call in unfinished:
            ray.cancel(call, force=True)


def run_on_worker(work: Callable[[], T], cpus: float, gpus: int) -> T:
    """`work()` in one Ray task that reserves these resources."""
    import ray

    if gpus:  # only the end of its process frees all of a GPU's memory
        task = ray.remote(num_cpus=cpus, num_gpus=gpus, max_calls=1)(raydata_gpu_task)
    else:
        task = ray.remote(num_cpus=cpus)(raydata_task)
    result, error = ray.get(task.remote(SerializedFunction(lambda _: work()), None))
    if error is not None:
        raise error
    return cast(T, result)


class Pool(ABC):
    """Applies `work` to tickets, in order. `work` must give the same result if it is run again.

    With no workers it runs in this process. A pool serves one call of `map`.
    """

    def __init__(self, work: Callable[[Any], Any], workers: int, ahead: int, at_once: int) -> None:
        self._work = work
        self.workers = workers
        self.ahead = ahead
        self._at_once = at_once
        self._closed = False
        self._process = os.getpid()
        self.in_process = workers == 0

    def map(self, tickets: Iterable[Any]) -> Generator[Any, None, None]:
        """The results, at most `ahead` of them early. An error comes at its place in the order."""
        if self.in_process:
            yield from map(self._work, tickets)
            return
        runtime.ensure_ray()
        import ray

        source = iter(tickets)
        work = self._work
        function = ray.put(
            work if isinstance(work, SerializedFunction) else SerializedFunction(work)
        )
        unanswered: deque[Any] = deque()
        deaths = 0
        while not self._closed:
            try:
                self._connect(function)
                for result in self._results(source, unanswered):
                    deaths = 0
                    yield result
                return
            except ray.exceptions.RayError as error:
                deaths += 1
                self._recover(error, deaths)
            finally:
                if self._may_call_ray():
                    self._disconnect()

    def close(self) -> None:
        """Make `map` end soon. Any thread may call this."""
        self._closed = True

    def _may_call_ray(self) -> bool:
        return os.getpid() == self._process and runtime.is_up()

    def _results(self, source: Iterator[Any], unanswered: deque[Any]) -> Generator[Any, None, None]:
        """Goes on from `unanswered`, the tickets that were drawn and have no result yet."""
        import ray

        calls: deque[Any] = deque()
        running: list[Any] = []

        def top_up() -> None:
            while len(calls) < self.ahead and len(running) < self._at_once:
                if len(calls) == len(unanswered):
                    try:
                        unanswered.append(next(source))
                    except StopIteration:
                        return
                calls.append(self._submit(unanswered[len(calls)]))
                running.append(calls[-1])

        top_up()
        while calls and not self._closed and self._may_call_ray():
            if calls[0] in running:
                _, running[:] = ray.wait(running, timeout=_POLL_SECONDS)
                top_up()
                continue
            result, error = self._outcome(calls.popleft())
            if error is not None:
                raise error
            unanswered.popleft()
            top_up()
            yield result
        if calls and not self._closed:
            raise RunError("Ray was shut down while raydata was using it. Close loaders first.")

    @abstractmethod
    def _connect(self, function: Any) -> None:
        """Get ready for `_submit`, given a reference to the function. It follows each loss too."""

    @abstractmethod
    def _submit(self, ticket: Any) -> Any:
        """Start a ticket. Returns a reference that is ready when the ticket is done."""

    @abstractmethod
    def _outcome(self, call: Any) -> Outcome:
        """What a finished call gave. Raises a `RayError` if it was lost."""

    @abstractmethod
    def _recover(self, error: Exception, deaths: int) -> None:
        """Raise if it is no use to try again after this many losses in a row."""

    @abstractmethod
    def _disconnect(self) -> None:
        """Drop the tickets that are not done."""


class ActorPool(Pool):
    """Works in the actors of this process's Ray Data pipeline, which outlive it."""

    def __init__(
        self,
        work: Callable[[Any], Any],
        *,
        actors: int,
        ahead: int,
        cpus_per_actor: float = 0,
        rank: int = 0,
    ) -> None:
        super().__init__(work, actors, ahead, at_once=ahead)
        self._cpus = cpus_per_actor
        self._rank = rank
        self._dispatcher: Any = None
        self._stream = ""
        self._submitted = 0

    def _connect(self, function: Any) -> None:
        import ray

        from raydata.core.cluster import dispatcher

        nodes.cluster_cpus()  # waits for a node, if the last one has gone
        if self._cpus and not nodes.wait_for([{"CPU": self._cpus}], "an actor"):
            raise ConfigError(f"No node has cpus_per_actor={self._cpus:g} CPUs. Lower it.")
        places = nodes.places(self.workers, self._rank, reserved=self._cpus > 0)
        self._stream = uuid.uuid4().hex
        self._dispatcher = dispatcher.current(self._cpus)
        try:
            ray.get(self._dispatcher.open.remote(self._stream, [function], places))
        except ray.exceptions.RayActorError:  # it has been idle for long, and has ended
            dispatcher.discard(self._dispatcher)
            self._dispatcher = dispatcher.current(self._cpus)
            ray.get(self._dispatcher.open.remote(self._stream, [function], places))

    def _submit(self, ticket: Any) -> Any:
        from ray import cloudpickle

        self._submitted += 1
        return self._dispatcher.run.remote(self._stream, self._submitted, cloudpickle.dumps(ticket))

    def _outcome(self, call: Any) -> Outcome:
        import ray

        outcome = ray.get(call)
        if not outcome:
            raise ray.exceptions.WorkerCrashedError
        return ray.get(outcome[0])

    def _recover(self, error: Exception, deaths: int) -> None:
        import ray

        from raydata.core.cluster import dispatcher

        # Ray restarts an actor that has died. Any other loss needs a new pipeline.
        actor_died = ray.exceptions.WorkerCrashedError | ray.exceptions.ObjectLostError
        if not isinstance(error, actor_died):
            dispatcher.discard(self._dispatcher)
        if deaths >= MAX_DEATHS_WITHOUT_PROGRESS:
            raise RunError(
                f"Ray actors died {deaths} times in a row on the same work. If memory ran out, "
                "lower num_actors. If a function of yours crashes, find it with num_actors=0. "
                f"Ray said: {error}"
            ) from error

    def _disconnect(self) -> None:
        if self._dispatcher is not None:
            self._dispatcher.close.remote(self._stream)


class TaskPool(Pool):
    """Works in Ray tasks, `workers` at a time. They start at once, and suit short stages."""

    def __init__(self, work: Callable[[Any], Any], *, workers: int, ahead: int) -> None:
        super().__init__(work, workers, ahead, at_once=workers)
        self._unread: set[Any] = set()

    def _connect(self, function: Any) -> None:
        import ray

        self._function = function
        self._task = ray.remote(raydata_task).options(
            num_cpus=nodes.cpus_for_a_task(),
            scheduling_strategy="SPREAD",
            **nodes.off_the_head(),
        )

    def _submit(self, ticket: Any) -> Any:
        call = self._task.remote(self._function, ticket)
        self._unread.add(call)
        return call

    def _outcome(self, call: Any) -> Outcome:
        import ray

        self._unread.remove(call)
        return ray.get(call)

    def _recover(self, error: Exception, deaths: int) -> None:
        # Ray has already run the task again, each time that its worker died.
        raise RunError(
            "A Ray task died again and again. If memory ran out, lower num_actors. "
            f"Ray said: {error}"
        ) from error

    def _disconnect(self) -> None:
        cancel_unfinished(list(self._unread))
