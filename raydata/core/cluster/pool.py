"""An ordered map over a pool of Ray Data actors that outlives their deaths."""

import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import TYPE_CHECKING, Any

from raydata.core.cluster.runtime import ensure_ray
from raydata.core.errors import RunError
from raydata.core.threads import in_thread

if TYPE_CHECKING:
    from raydata.core.cluster.execution import Execution

# Ray Data plans every block before it starts, at about a millisecond each. So an endless stream
# runs as stretches: a short one to start quickly, then long ones, each prepared during the last.
FIRST_STRETCH = 768
LATER_STRETCHES = 8192
MAX_DEATHS_WITHOUT_PROGRESS = 3


class ActorPool:
    """Applies `work` to tickets. `work` must give the same result if it is run again.

    With `actors=0` it runs in this process.
    """

    def __init__(
        self,
        work: Callable[[Any], Any],
        *,
        actors: int,
        ahead: int,
        cpus_per_actor: float = 0,
        rank: int = 0,
    ) -> None:
        self._work, self._actors, self._ahead, self._cpus = work, actors, ahead, cpus_per_actor
        self._first_place = rank * actors
        self._executions: list[Execution] = []
        self._lock = threading.Lock()
        self._closed = False
        self.in_process = actors == 0

    def map(self, tickets: Iterable[Any]) -> Generator[Any, None, None]:
        if self.in_process:
            yield from map(self._work, tickets)
            return
        ensure_ray()
        source = iter(tickets)

        def prepare(count: int) -> "Execution | None":
            return self._start(list(itertools.islice(source, count)))

        following: Future[Execution | None] | None = None
        try:
            execution = prepare(max(FIRST_STRETCH, 4 * self._ahead))
            while execution is not None:
                total, following = len(execution.tickets), None
                for done, result in enumerate(self._drain(execution), 1):
                    if following is None and total - done < max(total // 8, self._ahead):
                        plan = partial(prepare, max(LATER_STRETCHES, total))
                        following = in_thread(plan, "raydata-planner")
                    elif following and following.done() and (upcoming := following.result()):
                        upcoming.allowed = self._ahead - (total - done)
                    yield result
                execution = following.result() if following else None
        finally:
            self.close()
            if following:
                wait([following])  # the planner may still be taking the caller's tickets

    def _drain(self, execution: "Execution") -> Iterator[Any]:
        """The results of one stretch, restarted where it stood whenever an actor dies."""
        from ray.exceptions import ObjectLostError, RayActorError, WorkerCrashedError

        deaths = 0
        while True:
            done = 0
            execution.allowed = self._ahead
            try:
                for result in execution:
                    done, deaths = done + 1, 0
                    execution.allowed = done + self._ahead
                    yield result
                return
            except (RayActorError, WorkerCrashedError, ObjectLostError) as error:
                deaths += 1
                if deaths >= MAX_DEATHS_WITHOUT_PROGRESS:
                    raise RunError(
                        f"Ray actors died {deaths} times in a row on the same work. If memory ran "
                        "out, lower num_actors. If a function of yours crashes, find it with "
                        f"num_actors=0. Ray said: {error}"
                    ) from None
            finally:
                self._retire(execution)
            if (restarted := self._start(execution.tickets[done:])) is None:
                return
            execution = restarted

    def _start(self, tickets: Sequence[Any]) -> "Execution | None":
        from raydata.core.cluster.execution import Execution

        with self._lock:
            if self._closed or not tickets:
                return None
            execution = Execution(
                self._work, tickets, min(self._actors, len(tickets)), self._cpus, self._first_place
            )
            self._executions.append(execution)
            return execution

    def _retire(self, execution: "Execution") -> None:
        # Stopping takes a moment, which the next stretch need not wait for.
        def stop() -> None:
            execution.stop()
            with self._lock:
                self._executions.remove(execution)

        threading.Thread(target=stop, name="raydata-retire", daemon=True).start()

    def close(self) -> None:
        """End the actors. Any thread may call this."""
        with self._lock:
            self._closed = True
            executions = list(self._executions)
        for execution in executions:
            execution.stop()
