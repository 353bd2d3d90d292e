"""The actor that runs a process's Ray Data pipeline, and deals tickets to the pipeline's actors.

The pipeline has one input row for each of its actors, and an actor's call lasts as long as the
pipeline: it takes tickets from here, one at a time. So nothing is planned ahead, and any number of
streams of tickets can come and go. Results stay in the object store, and only references pass here.
"""

import asyncio
import contextlib
import gc
import heapq
import os
import threading
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raydata.core.cluster.isolation import ChildSlot

if TYPE_CHECKING:
    from raydata.core.cluster.pool import Outcome, SerializedFunction


#: How long a closed stream's ticket may keep its actor, before the actor is restarted.
GRACE_SECONDS = 3
#: How long the actors wait for another loader, once the last has closed.
IDLE_SECONDS = 20
#: The same for actors that reserve CPUs, which someone else may be waiting for.
RESERVED_IDLE_SECONDS = 3
_WATCH_SECONDS = 1


class Assignment(NamedTuple):
    """What an actor is to do next."""

    #: Streams that have closed, whose functions the actor can let go.
    forget: set[str]
    stream: str | None = None
    ticket: bytes = b""
    #: The stream's function, if the actor does not have it yet.
    work: "ray.ObjectRef[Any] | None" = None


class _Ticket(NamedTuple):
    number: int
    pickled: bytes
    outcome: "asyncio.Future[Any]"


@dataclass
class _Stream:
    name: str
    work: "ray.ObjectRef[Any]"
    #: It is served by the actors in this many slots, from the first.
    actors: int
    waiting: list[_Ticket] = field(default_factory=list)
    served_at: float = 0
    closed_at: float | None = None


class _Running(NamedTuple):
    stream: _Stream
    ticket: _Ticket


@dataclass
class _Worker:
    handle: Any
    streams: set[str] = field(default_factory=set)
    running: _Running | None = None


class RaydataDispatcher:
    """Lives on its caller's node. The pipeline's actors die with it."""

    def __init__(self, cpus_per_actor: float, idle_seconds: float) -> None:
        self._cpus_per_actor = cpus_per_actor
        self._idle_seconds = idle_seconds
        self._handle = ray.get_runtime_context().current_actor
        self._streams: dict[str, _Stream] = {}
        self._workers: dict[int, _Worker] = {}
        self._slots = 0
        self._nodes: set[str] = set()
        self._changed = asyncio.Condition()
        self._watcher: asyncio.Task[None] | None = None
        self._failure: asyncio.Future[Any] | None = None
        self._used_at = time.monotonic()

    async def open(
        self, name: str, work: "list[ray.ObjectRef[Any]]", places: list[str | None]
    ) -> None:
        """Begin a stream with an actor at each place, which is a node or None for any."""
        loop = asyncio.get_running_loop()
        if self._failure is None:
            self._failure = loop.create_future()
            self._watcher = loop.create_task(self._watch())
        self._streams[name] = _Stream(name, work[0], len(places))
        added = {slot: places[slot] for slot in range(self._slots, len(places))}
        if added:
            self._slots = len(places)
            self._nodes.update(filter(None, added.values()))
            threading.Thread(target=self._run_pipeline, args=(added, loop), daemon=True).start()

    async def run(self, name: str, number: int, pickled: bytes) -> "list[ray.ObjectRef[Any]]":
        """A reference to the ticket's outcome, or none if its actor died or its stream closed.

        A stream's lowest number is dealt first. Ray would fetch a reference outside a list.
        """
        assert self._failure is not None
        if name not in self._streams:
            return []
        ticket = _Ticket(number, pickled, asyncio.get_running_loop().create_future())
        heapq.heappush(self._streams[name].waiting, ticket)
        await self._announce()
        await asyncio.wait([ticket.outcome, self._failure], return_when=asyncio.FIRST_COMPLETED)
        return (ticket.outcome if ticket.outcome.done() else self._failure).result()

    async def close(self, name: str) -> None:
        if stream := self._streams.pop(name, None):
            stream.closed_at = self._used_at = time.monotonic()
            for ticket in stream.waiting:
                ticket.outcome.set_result([])
            await self._announce()

    async def join(self, slot: int, handle: Any) -> None:
        """An actor reports for work. If its slot was taken, Ray has restarted it after a death."""
        earlier = self._workers.get(slot)
        self._workers[slot] = _Worker(handle)
        if earlier and earlier.running:
            earlier.running.ticket.outcome.set_result([])
        await self._announce()

    async def next_assignment(
        self, slot: int, outcome: "list[ray.ObjectRef[Any]]"
    ) -> Assignment | None:
        """Take the outcome of an actor's last ticket, and wait until there is more for it to do."""
        worker = self._workers[slot]
        if worker.running:
            worker.running.ticket.outcome.set_result(outcome)
            worker.running = None
        async with self._changed:
            while self._workers[slot] is worker:
                if assignment := self._deal(slot, worker):
                    return assignment
                await self._changed.wait()
        return None  # the caller has died

    def _deal(self, slot: int, worker: _Worker) -> Assignment | None:
        forget = worker.streams - self._streams.keys()
        worker.streams -= forget
        streams = self._streams.values()
        ready = [stream for stream in streams if stream.waiting and slot < stream.actors]
        if not ready:
            return Assignment(forget) if forget else None
        stream = min(ready, key=lambda stream: stream.served_at)  # streams take turns
        stream.served_at = time.monotonic()
        ticket = heapq.heappop(stream.waiting)
        work = None if stream.name in worker.streams else stream.work
        worker.streams.add(stream.name)
        worker.running = _Running(stream, ticket)
        return Assignment(forget=forget, stream=stream.name, ticket=ticket.pickled, work=work)

    async def _announce(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    def _fail(self, error: BaseException) -> None:
        assert self._failure is not None
        if not self._failure.done():
            self._failure.set_exception(PipelineLost(f"{type(error).__name__}: {error}"))

    async def _watch(self) -> None:
        while self._streams or time.monotonic() < self._used_at + self._idle_seconds:
            await asyncio.sleep(_WATCH_SECONDS)
            for worker in self._workers.values():
                self._restart_if_stuck(worker)
            # An actor that is tied to a node that has gone would wait for it for ever.
            if self._nodes:
                nodes = await asyncio.to_thread(ray.nodes)
                if self._nodes - {node["NodeID"] for node in nodes if node["Alive"]}:
                    self._fail(ConnectionError("a node has gone"))
        ray.kill(self._handle)

    def _restart_if_stuck(self, worker: _Worker) -> None:
        if worker.running is None:
            return
        stream, ticket = worker.running
        if stream.closed_at is not None and time.monotonic() > stream.closed_at + GRACE_SECONDS:
            ticket.outcome.set_result([])
            worker.running = None
            ray.kill(worker.handle, no_restart=False)

    def _run_pipeline(self, places: dict[int, str | None], loop: asyncio.AbstractEventLoop) -> None:
        try:
            for _ in _pipeline(self._handle, places, self._cpus_per_actor).iter_batches():
                pass
        except BaseException as error:
            loop.call_soon_threadsafe(self._fail, error)


class PipelineLost(Exception):
    """The pipeline cannot go on, and a new one must take its place."""


def _pipeline(dispatcher: Any, places: dict[int, str | None], cpus_per_actor: float) -> Any:
    """A dataset whose execution keeps an actor in each slot of `places`."""
    import ray.data

    # Ray would copy this process's notices to the user's console. Its log files still get them.
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.execution_no_progress_timeout_s = -1  # a consumer may pause for hours
    branches = []
    for node in dict.fromkeys(places.values()):
        rows = [{"slot": slot} for slot, place in places.items() if place == node]
        where: dict[str, Any] = {"label_selector": {"ray.io/node-id": node}} if node else {}
        branches.append(
            ray.data.from_items(rows, override_num_blocks=len(rows)).map_batches(
                RaydataActor,
                fn_constructor_args=(dispatcher,),
                compute=ray.data.ActorPoolStrategy(size=len(rows), max_tasks_in_flight_per_actor=1),
                num_cpus=cpus_per_actor,
                **where,
            )
        )
    return branches[0].union(*branches[1:]) if len(branches) > 1 else branches[0]


class RaydataActor:
    """One of the pipeline's actors."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher
        #: One decoder serves every stream, and all the sources of a mix.
        self._child_slot = ChildSlot()

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        slot = int(row["slot"][0])
        # The dispatcher's end is this actor's too, and no error.
        with contextlib.suppress(ray.exceptions.RayActorError):
            self._serve(slot)
        return row

    def _serve(self, slot: int) -> None:
        ray.get(self._dispatcher.join.remote(slot, ray.get_runtime_context().current_actor))
        functions: dict[str, Any] = {}
        outcome: list[ray.ObjectRef[Any]] = []
        while assignment := ray.get(self._dispatcher.next_assignment.remote(slot, outcome)):
            outcome = []
            if assignment.forget:
                for name in assignment.forget:
                    functions.pop(name, None)
                gc.collect()  # unmaps their shards
            if assignment.work is not None:
                functions[assignment.stream] = ray.get(assignment.work)
            if assignment.stream is not None:
                outcome = [ray.put(self._attempt(functions[assignment.stream], assignment.ticket))]
                self._child_slot.release()

    def _attempt(self, work: "SerializedFunction", ticket: bytes) -> "Outcome":
        return work.attempt(ticket, pickled=True, child_slot=self._child_slot)


_lock = threading.Lock()
#: By node and Ray job, which a new `ray.init` changes, and by the CPUs that each actor reserves.
_dispatchers: dict[tuple[str, str, float], Any] = {}


def current(cpus_per_actor: float) -> Any:
    """The handle of this process's dispatcher. It may have ended; `discard` it then."""
    context = ray.get_runtime_context()
    key = context.get_node_id(), context.get_job_id(), cpus_per_actor
    with _lock:
        if key not in _dispatchers:
            actor = ray.remote(RaydataDispatcher).options(
                num_cpus=0,
                enable_task_events=False,
                max_concurrency=1_000_000,  # every ticket that is read ahead is a waiting call
                scheduling_strategy=NodeAffinitySchedulingStrategy(key[0], soft=False),
            )
            idle_seconds = RESERVED_IDLE_SECONDS if cpus_per_actor else IDLE_SECONDS
            _dispatchers[key] = actor.remote(cpus_per_actor, idle_seconds)
        return _dispatchers[key]


def discard(handle: Any) -> None:
    """End a pipeline, so that the next to ask gets a new one."""
    with _lock:
        for key in [key for key, known in _dispatchers.items() if known is handle]:
            del _dispatchers[key]
    ray.kill(handle)


def stop() -> None:
    """End this process's actors now. A loader that is still open starts new ones."""
    if ray.is_initialized():
        context = ray.get_runtime_context()
        for key, handle in list(_dispatchers.items()):
            if key[:2] == (context.get_node_id(), context.get_job_id()):
                discard(handle)
