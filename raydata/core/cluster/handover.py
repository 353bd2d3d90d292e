"""Work that begins on this machine without Ray, and goes to Ray's workers once they are ready.

A local Ray takes seconds to start. So the first tickets are worked on here, Ray is started only if
enough work is left, and nothing ever waits for it. A result follows from its ticket alone, so it
does not matter where the one ends and the other begins.
"""

import atexit
import contextlib
import contextvars
import copy
import itertools
import os
import pickle
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from concurrent.futures import Future
from typing import Any, Protocol

import numpy as np

from raydata.core.cluster import launchers, runtime
from raydata.core.cluster.isolation import ChildSlot, Sandbox, sharing_child
from raydata.core.cluster.pool import MAX_DEATHS_WITHOUT_PROGRESS, Pool, SerializedFunction, WarmUp
from raydata.core.errors import RaydataError, RunError

#: About what it costs to start Ray and its workers. They must save more than this.
_START_SECONDS = 8
#: Less work than this tells nothing, as it is mostly imports, and is not worth sharing out.
_SHORT_SECONDS = 1.5
_POLL_SECONDS = 0.1
_JOIN_SECONDS = 5
_END = object()

Work = Callable[[Any], Any]
#: Makes the pool for some work. It may call Ray, and is called more than once.
MakePool = Callable[[Work], Pool]


class OrderedMap(Protocol):
    """What a `Pool` and a `Handover` both offer."""

    #: Whether the latest result was made here, where the next ticket may overwrite its memory.
    in_process: bool

    def map(self, tickets: Iterable[Any]) -> Generator[Any, None, None]: ...

    def close(self) -> None: ...


class _ThisProcess:
    """What all of a process's handovers share."""

    def __init__(self) -> None:
        #: The seconds of work that were done here in place of Ray: for loaders, and for others.
        self.seconds = defaultdict[bool, float](float)
        #: The runners whose workers have started, so that there is no wait to hide.
        self.started: set[str] = set()
        #: The handovers that wait for their consumer's thread to connect to Ray.
        self.unconnected: set[Handover] = set()
        #: The handovers whose threads may be calling Ray.
        self.calling_ray: dict[Handover, threading.Thread] = {}


_process = _ThisProcess()


def _forget_after_fork() -> None:
    global _process
    _process = _ThisProcess()


os.register_at_fork(after_in_child=_forget_after_fork)


def without_waiting(
    work: Work,
    make_pool: MakePool,
    *,
    runner: str = "actors",
    for_loader: bool = False,
    isolated: bool = False,
) -> OrderedMap:
    """`make_pool(work)`, or where that would wait for a local Ray, a `Handover` to it.

    A loader's map has no end, and runs beside the program. Work that calls the user's code
    meanwhile must be `isolated`.
    """
    if not runtime.may_begin_without_ray():
        return make_pool(work)
    # Once Ray is up, the user's code may hold its objects, which only a worker can open.
    if runtime.is_up() and (runner in _process.started or isolated):
        return make_pool(work)
    if isolated:
        function = SerializedFunction(work)
        return Handover(function, _InChild(function), make_pool, runner, for_loader)
    try:
        return Handover(work, _InThread(work), make_pool, runner, for_loader)
    except Exception:  # it cannot be copied; the pool says why, if it cannot be sent either
        return make_pool(work)


def connect_if_due() -> None:
    """A loader's consumer calls this between batches, and so connects to a Ray that has started.

    On another thread, `ray.init` could meet the program's own, or a fork, or the program's end.
    """
    if _process.unconnected and runtime.has_started():
        runtime.ensure_ray()
        _process.unconnected.clear()


def _end_before_ray() -> None:
    """A call to Ray after its end would start another."""
    for handover, thread in list(_process.calling_ray.items()):
        handover.close()
        thread.join(_JOIN_SECONDS)


class _InThread:
    """Works on a copy, as a worker would, so that the original can be pickled at any moment."""

    def __init__(self, work: Work) -> None:
        self._child_slot = ChildSlot()
        with sharing_child(self._child_slot):
            self._work: Work | None = copy.deepcopy(work)

    def __call__(self, ticket: Any) -> Any:
        assert self._work is not None
        try:
            return self._work(ticket)
        except RaydataError:
            raise
        except Exception as error:
            raise RunError(f"A worker failed:\n{traceback.format_exc()}") from error

    def interrupt(self) -> None:
        """raydata's own work ends by itself."""

    def end(self) -> None:
        self._work = None
        self._child_slot.end_child()


class _InChild:
    """Works in a child process, where the user's code is as much on its own as in an actor.

    It has its own global generators and one thread for torch, sees none of the program's later
    changes, and can crash or hang without taking the program along.
    """

    def __init__(self, function: SerializedFunction) -> None:
        self._function = function
        self._is_interrupted = False
        # An empty context keeps it from sharing a decoder's child.
        self._sandbox = contextvars.Context().run(Sandbox, "the process for your functions")

    def __call__(self, ticket: Any) -> Any:
        threads = os.environ.get("OMP_NUM_THREADS")
        pickled = self._sandbox.call(f"{__name__}:_attempt", None, ticket)
        for _ in range(MAX_DEATHS_WITHOUT_PROGRESS):
            if pickled is None and not self._is_interrupted:  # the child is new
                self._sandbox.call(f"{__name__}:_keep", None, self._function, threads)
                pickled = self._sandbox.call(f"{__name__}:_attempt", None, ticket)
        if pickled is None:
            raise RunError(
                f"The process that runs your functions died {MAX_DEATHS_WITHOUT_PROGRESS} times in "
                "a row on the same work. If one of them crashes, find it with num_actors=0."
            )
        result, error = pickle.loads(pickled)
        self._sandbox.release()
        if error is not None:
            raise error
        return result

    def interrupt(self) -> None:
        self._is_interrupted = True
        self._sandbox.kill()

    def end(self) -> None:
        self._sandbox.close()


#: Set only in the child of an `_InChild`.
_function: SerializedFunction | None = None


def _keep(function: SerializedFunction, threads: str | None) -> None:
    global _function
    _function = function
    if threads:  # an actor keeps this setting too
        os.environ["OMP_NUM_THREADS"] = threads


def _attempt(ticket: Any) -> np.ndarray | None:
    """The pickled outcome, or None if this child has no function yet."""
    if _function is None:
        return None
    from ray import cloudpickle

    return np.frombuffer(cloudpickle.dumps(_function.attempt(ticket), protocol=5), np.uint8)


class Handover:
    """An ordered map that takes tickets here, until a thread of its own has a pool ready for them.

    That thread also gives the pool its first tickets, so that a long ticket here holds up no other.
    """

    def __init__(
        self,
        work: Work,
        here: _InThread | _InChild,
        make_pool: MakePool,
        runner: str,
        for_loader: bool,
    ) -> None:
        self.in_process = True
        self._work = work
        self._here = here
        self._make_pool = make_pool
        self._runner = runner
        self._for_loader = for_loader
        self._pid = os.getpid()
        self._closed = threading.Event()
        self._pool: Pool | None = None
        #: Held to draw a ticket, to hand over, and to connect.
        self._lock = threading.Lock()
        self._is_handed_over = False
        self._tickets: Iterator[Any] = iter(())
        self._total: int | None = None
        self._drawn = 0
        #: The seconds that the finished tickets took here, and when the current one began.
        self._seconds = 0.0
        self._ticket_began: float | None = None
        #: The pool's results that came while the last ticket was under way here.
        self._early: deque[Any] = deque()
        #: Its later results, or why there are none.
        self._rest: Future[Iterator[Any]] = Future()
        self._pool_results = contextlib.ExitStack()

    def map(self, tickets: Iterable[Any]) -> Generator[Any, None, None]:
        self._total = len(tickets) if isinstance(tickets, Sized) else None
        self._tickets = iter(tickets)
        context = contextvars.copy_context()
        threading.Thread(
            target=context.run, args=(self._prepare,), name="raydata-handover", daemon=True
        ).start()
        try:
            while (ticket := self._draw()) is not _END:
                yield self._work_here(ticket)
            self._here.end()
            if self._is_handed_over:
                self.in_process = False
                self._rest.exception()  # waits; an error comes after the results before it
                while self._early:
                    yield self._early.popleft()
                yield from self._rest.result()
        finally:
            if os.getpid() == self._pid:
                self.close()
                self._here.end()
                self._rest.add_done_callback(lambda _: self._pool_results.close())
                with self._lock:  # the program goes on only once `ray.init` has returned
                    pass

    def close(self) -> None:
        """Make `map` end soon. Any thread may call this."""
        self._closed.set()
        self._here.interrupt()
        if self._pool is not None:
            self._pool.close()

    def _draw(self) -> Any:
        with self._lock:
            if self._is_handed_over or self._closed.is_set():
                return _END
            if self._rest.done():
                self._rest.result()  # raises why Ray did not start
            ticket = next(self._tickets, _END)
            self._drawn += 1
            if ticket is _END:
                self._closed.set()
            return ticket

    def _work_here(self, ticket: Any) -> Any:
        began = self._ticket_began = time.monotonic()
        result = self._here(ticket)
        self._ticket_began = None
        seconds = time.monotonic() - began
        self._seconds += seconds
        _process.seconds[self._for_loader] += seconds
        return result

    def _is_worth_ray(self) -> bool:
        spent = _process.seconds[self._for_loader]
        if self._for_loader:
            # Ranks count each other as they ask for their Ray, so they all ask at once.
            is_long = spent > _SHORT_SECONDS or launchers.current_launch() is not None
            return self._seconds > 0 and is_long
        began = self._ticket_began
        seconds = self._seconds + (0 if began is None else time.monotonic() - began)
        if seconds < _SHORT_SECONDS:
            return False
        tickets_left = self._drawn if self._total is None else self._total - self._drawn
        seconds_left = seconds / self._drawn * tickets_left
        saved_share = 1 - 1 / max(os.cpu_count() or 1, 2)
        return (
            seconds_left > _SHORT_SECONDS and (spent + seconds_left) * saved_share > _START_SECONDS
        )

    def _prepare(self) -> None:
        try:
            self._rest.set_result(self._hand_over() if self._connect() else iter(()))
        except BaseException as error:
            self._rest.set_exception(error)
        finally:
            _process.unconnected.discard(self)
            _process.calling_ray.pop(self, None)

    def _until(self, condition: Callable[[], bool]) -> bool:
        """False if the map ends first."""
        while not condition() and not self._closed.wait(_POLL_SECONDS):
            pass
        return not self._closed.is_set()

    def _connect(self) -> bool:
        """Returns once this process is connected to Ray, or False once the map has ended."""
        if not self._until(self._is_worth_ray):
            return False
        runtime.start_in_background()
        if self._for_loader:
            _process.unconnected.add(self)
            return self._until(lambda: self not in _process.unconnected)
        self._until(runtime.has_started)
        with self._lock:
            if not self._closed.is_set():
                runtime.ensure_ray()
        return not self._closed.is_set()

    def _hand_over(self) -> Iterator[Any]:
        _process.calling_ray[self] = threading.current_thread()
        atexit.unregister(_end_before_ray)
        atexit.register(_end_before_ray)  # the last to register is the first to run
        warming = self._new_pool()
        for _ in warming.map([WarmUp()] * warming.workers):
            pass
        pool = self._new_pool()
        with self._lock:
            if self._closed.is_set():
                return iter(())
            self._is_handed_over = True
        _process.started.add(self._runner)
        results = self._pool_results.enter_context(contextlib.closing(pool.map(self._tickets)))
        # A pool sends tickets only while it is asked for results.
        for result in itertools.islice(results, pool.ahead):
            self._early.append(result)
            if self._ticket_began is None:
                break
        return results

    def _new_pool(self) -> Pool:
        pool = self._pool = self._make_pool(self._work)
        if self._closed.is_set():
            pool.close()
        return pool
