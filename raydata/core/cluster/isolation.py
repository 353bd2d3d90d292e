"""Native code in a child process, so that a crash or a hang costs one call and nothing else."""

import contextlib
import contextvars
import ctypes
import math
import mmap
import os
import pickle
import pkgutil
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from raydata.core.errors import BadSample, RaydataError, RunError, StorageError
from raydata.core.io import roots, secrets
from raydata.core.io.storage import Reader
from raydata.core.io.uris import is_local

_START_SECONDS = 300
#: The longest that one read may take with its retries, as on a mount that has stopped answering.
_STORAGE_SECONDS = 900
_CHILD_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Keep freed frames in the heap; the kernel would otherwise zero their pages for every clip.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


class Transient(BadSample):
    """A fault that may be the machine's and not the input's, so a later ingest tries again."""


class Crashed(Transient):
    """The child died twice on the same call."""


class TimedOut(Transient):
    """The child missed its deadline twice on the same call."""


class ChildSlot:
    """The child of one sandbox, or of several that take turns. It ends when this is collected."""

    def __init__(self) -> None:
        self._empty()

    def _empty(self) -> None:
        self._process = os.getpid()
        self._turn = threading.Lock()
        self.child: _Child | None = None
        #: The sandboxes whose results lie in the child's shared memory.
        self.holders: weakref.WeakSet[Sandbox] = weakref.WeakSet()

    def turn(self) -> threading.Lock:
        if self._process != os.getpid():  # a fork leaves its parent's child alone
            self._empty()
        return self._turn

    def release(self) -> None:
        """The results of all its sandboxes may be overwritten."""
        self.holders.clear()

    def end_child(self) -> None:
        if self.child is not None:
            self.child.end()
            self.child = None


_shared_slot = contextvars.ContextVar[ChildSlot | None]("shared_slot", default=None)


@contextlib.contextmanager
def sharing_child(slot: ChildSlot | None = None) -> Iterator[None]:
    """Sandboxes that are made or unpickled in here have one child, as do those of an outer block.

    Its memory is used again only when all of them have released their results.
    """
    token = _shared_slot.set(_shared_slot.get() or slot or ChildSlot())
    try:
        yield
    finally:
        _shared_slot.reset(token)


class Sandbox:
    """Calls functions in a child process, one at a time.

    A function is named as `module:function`, so that only the child imports its libraries.
    Arrays in a result are views of shared memory, valid until `release` or the sandbox's end.
    The child ends, and its memory is freed, when the sandbox is closed, or when all that share
    the child are collected.
    """

    def __init__(self, what: str = "the decoder") -> None:
        self._what = what
        self._slot = _shared_slot.get() or ChildSlot()
        self._has_called = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Sandbox, (self._what,)

    def call(self, function: str, timeout_seconds: float | None, *args: Any) -> Any:
        """A crash or a timeout is tried again in a fresh process, and only a repeat raises."""
        with self._slot.turn():
            with contextlib.suppress(Crashed, TimedOut):
                return self._call_once(function, timeout_seconds, args)
            return self._call_once(function, timeout_seconds, args)

    def _call_once(
        self, function: str, timeout_seconds: float | None, args: tuple[Any, ...]
    ) -> Any:
        child = self._ready_child()
        try:
            result, error = child.call(function, args, timeout_seconds or math.inf)
        except TimeoutError as missed:
            self.close()
            raise TimedOut(
                f"timed out: {self._what} took more than {timeout_seconds:g} s, twice"
            ) from missed
        except (EOFError, ConnectionError) as lost:
            status = child.process.wait()
            self.close()
            cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise Crashed(f"crashed: {self._what} died twice ({cause})") from lost
        except BaseException:
            self.close()
            raise
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # or it would hold this frame, and every caller's, in a cycle

    def _ready_child(self) -> "_Child":
        slot = self._slot
        if slot.child and not self._has_called and slot.child.is_stale():
            slot.end_child()
        self._has_called = True
        slot.child = slot.child or _Child()
        if not slot.holders:
            slot.child.used = ctypes.sizeof(_Clock)
        slot.holders.add(self)
        return slot.child

    def release(self) -> None:
        """Let later results overwrite the arrays of earlier ones."""
        self._slot.holders.discard(self)

    def kill(self) -> None:
        """Any thread may call this. To a call that is under way, it is a crash."""
        child = self._slot.child
        if child is not None:
            child.process.kill()

    def close(self) -> None:
        self._slot.end_child()


class _Clock(ctypes.Structure):
    """A call's deadline. It lies at the start of the shared memory, where the child can move it."""

    _fields_ = (("deadline", ctypes.c_double), ("reading", ctypes.c_bool))

    def start(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds

    def seconds_left(self) -> float:
        return max(float(self.deadline) - time.monotonic(), 0)


#: Set only in a child.
_clock: _Clock | None = None


@contextlib.contextmanager
def waiting_for_storage() -> Iterator[None]:
    """Time spent in here is not the input's fault, and does not count against a call's deadline."""
    seconds_left = _clock.seconds_left() if _clock is not None else 0
    if _clock is None or not seconds_left:
        yield
        return
    _clock.start(_STORAGE_SECONDS)
    _clock.reading = True
    try:
        yield
    finally:
        _clock.start(seconds_left)
        _clock.reading = False


class UntimedReader(Reader):
    """A file whose reads do not count against a call's deadline."""

    def __init__(self, uri: str) -> None:
        # A pipe that nobody writes to blocks for ever, and the storage is not to blame.
        with waiting_for_storage():
            is_pipe = is_local(uri) and Path(uri).is_fifo()
        with contextlib.nullcontext() if is_pipe else waiting_for_storage():
            super().__init__(uri)

    def read_at(self, offset: int, count: int) -> bytes:
        with waiting_for_storage():
            return super().read_at(offset, count)


def allow(seconds: float, memory_bytes: int) -> None:
    """Puts off a call's deadline. On Linux, the rest of it can take only so much more memory."""
    if _clock is None:
        return
    _clock.deadline += seconds
    if sys.platform == "linux":
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
        ceiling = sys.maxsize if hard_limit == resource.RLIM_INFINITY else hard_limit
        resource.setrlimit(resource.RLIMIT_AS, (min(mapped + memory_bytes, ceiling), hard_limit))


class _Call(NamedTuple):
    """What a child is sent."""

    function: str
    args: tuple[Any, ...]
    timeout_seconds: float
    #: The bytes of shared memory that the result must leave alone.
    used: int
    places: roots.Roots
    #: Unpickling it gives the child the secrets of the URIs among `args`.
    carried: secrets.Carried


class _Child:
    def __init__(self) -> None:
        self.environment = dict(os.environ)
        #: The bytes of shared memory that the clock and unreleased results take.
        self.used = ctypes.sizeof(_Clock)
        self._memory = _SharedMemory(_anonymous_file())
        self._clock = self._memory.clock()
        self._pipe, theirs = Pipe()
        descriptors = (theirs.fileno(), self._memory.descriptor)
        program = f"from {__name__} import serve; serve(*{descriptors}, {os.getpid()})"
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", program],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            env=self.environment | _CHILD_ENVIRONMENT | {"PYTHONPATH": path},
        )
        theirs.close()
        self.end = weakref.finalize(self, _end, self.process, self._memory.descriptor)

    def is_stale(self) -> bool:
        """Whether it has died, or the environment has changed, which may hold new credentials."""
        return self.process.poll() is not None or self.environment != dict(os.environ)

    def call(self, function: str, args: tuple[Any, ...], timeout_seconds: float) -> Any:
        carried = secrets.Carried(arg for arg in args if isinstance(arg, str))
        call = _Call(
            function=function,
            args=args,
            timeout_seconds=timeout_seconds,
            used=self.used,
            places=roots.current(),
            carried=carried,
        )
        self._pipe.send(call)
        # The child starts the clock once it has imported the function's module.
        if not self._pipe.poll(_START_SECONDS):
            raise TimeoutError
        self._pipe.recv()
        self._await_result()
        head, spans = self._pipe.recv()
        self.used = max((end for _, end in spans), default=self.used)
        return pickle.loads(head, buffers=[self._memory.view(*span) for span in spans])

    def _await_result(self) -> None:
        # The end of a read brings the deadline nearer, so it is looked at every second.
        while not self._pipe.poll(min(self._clock.seconds_left(), 1)):
            if self._clock.seconds_left():
                continue
            if self._clock.reading:
                raise StorageError(
                    f"A read of an input file got no answer in {_STORAGE_SECONDS} s. Check the "
                    "storage and run again; finished work is kept."
                )
            raise TimeoutError


def _end(process: "subprocess.Popen[bytes]", descriptor: int) -> None:
    process.kill()  # in a fork this does nothing, since Popen finds that it has no such child
    with contextlib.suppress(subprocess.TimeoutExpired):  # a dead mount can hold a killed process
        process.wait(10)
    os.close(descriptor)


def _anonymous_file() -> int:
    if sys.platform == "linux":
        return os.memfd_create("raydata")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class _SharedMemory:
    """A file that both processes map, and that grows on demand. Older views stay valid."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mapped = memoryview(bytearray())

    def view(self, start: int, end: int) -> memoryview:
        if end > len(self._mapped):
            if end > os.fstat(self.descriptor).st_size:
                os.ftruncate(self.descriptor, 2 * end)
            self._mapped = memoryview(mmap.mmap(self.descriptor, 0))
        return self._mapped[start:end]

    def clock(self) -> _Clock:
        return _Clock.from_buffer(self.view(0, ctypes.sizeof(_Clock)))


class _Results:
    """Lays one call's arrays out in the shared memory, after the bytes that are `used`."""

    def __init__(self, memory: _SharedMemory, used: int) -> None:
        self._memory = memory
        self._used = used
        #: Where each array from `allocate` starts, by its address.
        self._starts: dict[int, int] = {}

    def allocate(self, size: int) -> np.ndarray:
        start = math.ceil(self._used / 64) * 64
        self._used = start + size
        array = np.frombuffer(self._memory.view(start, self._used), np.uint8)
        self._starts[array.ctypes.data] = start
        return array

    def span_of(self, buffer: pickle.PickleBuffer) -> tuple[int, int]:
        """Where the buffer lies, once it has been copied in if it was not there."""
        data = np.frombuffer(buffer.raw(), np.uint8)
        if data.ctypes.data not in self._starts:
            copy = self.allocate(len(data))
            copy[:] = data
            return self._used - len(data), self._used
        start = self._starts[data.ctypes.data]
        return start, start + len(data)


#: Set only in a child, during a call.
_results: _Results | None = None


def empty_result(shape: tuple[int, ...]) -> np.ndarray:
    """A uint8 array for a sandboxed function to fill and return. It leaves without a copy."""
    if _results is None:
        return np.empty(shape, np.uint8)
    return _results.allocate(math.prod(shape)).reshape(shape)


def serve(pipe_descriptor: int, memory_descriptor: int, parent: int) -> None:
    """The child's main loop."""
    global _clock, _results
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    pipe = Connection(pipe_descriptor)
    memory = _SharedMemory(memory_descriptor)
    _clock = memory.clock()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            call: _Call = pipe.recv()
            with contextlib.suppress(Exception):  # if it fails, the call will say how
                pkgutil.resolve_name(call.function)
            _clock.start(call.timeout_seconds)
            pipe.send(None)
            _results = _Results(memory, call.used)
            buffers: list[pickle.PickleBuffer] = []
            with roots.confined(call.places):
                outcome = _outcome(call.function, call.args)
            head = pickle.dumps(outcome, 5, buffer_callback=buffers.append)
            pipe.send((head, [_results.span_of(buffer) for buffer in buffers]))


def _outcome(function: str, args: tuple[Any, ...]) -> tuple[Any, Exception | None]:
    memory_limits = resource.getrlimit(resource.RLIMIT_AS)
    try:
        return pkgutil.resolve_name(function)(*args), None
    except RaydataError as error:
        return None, error
    except Exception:
        return None, RunError(f"{function} failed:\n{traceback.format_exc()}")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, memory_limits)


def _exit_with(parent: int) -> None:
    """Leave no orphan, even if the parent is killed while a call hangs."""
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)
