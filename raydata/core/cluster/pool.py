"""The one ordered map, on the pipeline's actors or on Ray tasks."""

import os
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any

from raydata.core.cluster import nodes, pipeline
from raydata.core.cluster.runtime import ensure_ray
from raydata.core.cluster.tasks import Outcome, Shipped, cancel_unfinished, raydata_task
from raydata.core.errors import ConfigError, RunError

MAX_DEATHS_WITHOUT_PROGRESS = 3
_POLL_SECONDS = 0.25


class Pool(ABC):
    """Applies `work` to tickets, in order. `work` must give the same result if it is run again.

    With no workers it runs in this process. A pool serves one call of `map`.
    """

    def __init__(self, work: Callable[[Any], Any], workers: int, ahead: int, at_once: int) -> None:
        self._work = work
        self._workers = workers
        self._ahead = ahead
        self._at_once = at_once
        self._closed = False
        self._process = os.getpid()
        self.in_process = workers == 0

    def map(self, tickets: Iterable[Any]) -> Generator[Any, None, None]:
        """The results, at most `ahead` of them early. An error comes at its place in the order."""
        if self.in_process:
            yield from map(self._work, tickets)
            return
        ensure_ray()
        import ray

        source = iter(tickets)
        shipped = ray.put(Shipped(self._work))
        unanswered: deque[Any] = deque()
        deaths = 0
        while not self._closed:
            try:
                self._connect(shipped)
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
        import ray

        return os.getpid() == self._process and ray.is_initialized()

    def _results(self, source: Any, unanswered: deque[Any]) -> Generator[Any, None, None]:
        """Goes on from `unanswered`, the tickets that were drawn and have no result yet."""
        import ray

        calls: deque[Any] = deque()
        running: list[Any] = []

        def top_up() -> None:
            while len(calls) < self._ahead and len(running) < self._at_once:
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
    def _connect(self, shipped: Any) -> None:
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

    def _connect(self, shipped: Any) -> None:
        import ray

        nodes.cluster_cpus()  # waits for a node, if the last one has gone
        if self._cpus and not nodes.wait_for([{"CPU": self._cpus}], "an actor"):
            raise ConfigError(f"No node has cpus_per_actor={self._cpus:g} CPUs. Lower it.")
        places = nodes.places(self._workers, self._rank, reserved=self._cpus > 0)
        self._stream = uuid.uuid4().hex
        self._dispatcher = pipeline.dispatcher(self._cpus)
        try:
            ray.get(self._dispatcher.open.remote(self._stream, [shipped], places))
        except ray.exceptions.RayActorError:  # it has been idle for long, and has ended
            pipeline.discard(self._dispatcher)
            self._dispatcher = pipeline.dispatcher(self._cpus)
            ray.get(self._dispatcher.open.remote(self._stream, [shipped], places))

    def _submit(self, ticket: Any) -> Any:
        from ray import cloudpickle

        self._submitted += 1
        return self._dispatcher.run.remote(self._stream, self._submitted, cloudpickle.dumps(ticket))

    def _outcome(self, call: Any) -> Outcome:
        import ray

        if not (outcome := ray.get(call)):
            raise ray.exceptions.WorkerCrashedError
        return ray.get(outcome[0])

    def _recover(self, error: Exception, deaths: int) -> None:
        import ray

        # Ray restarts an actor that has died. Any other loss needs a new pipeline.
        if not isinstance(
            error, ray.exceptions.WorkerCrashedError | ray.exceptions.ObjectLostError
        ):
            pipeline.discard(self._dispatcher)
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

    def _connect(self, shipped: Any) -> None:
        import ray

        self._shipped = shipped
        # A caller that is itself a task or a trial may hold every CPU.
        self._task = ray.remote(raydata_task).options(
            num_cpus=int(nodes.has_a_free_cpu()),
            scheduling_strategy="SPREAD",
            **nodes.off_the_head(),
        )

    def _submit(self, ticket: Any) -> Any:
        call = self._task.remote(self._shipped, ticket)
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
