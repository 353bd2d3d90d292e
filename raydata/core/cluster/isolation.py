"""Native code in a child process, so that a crash or a hang costs one call and nothing else."""

import contextlib
import mmap
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from multiprocessing.connection import Connection, Pipe
from typing import Any

from raydata.core.errors import BadSample, RaydataError, RunError

_START_SECONDS = 300
_CHILD_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Keep freed frames in the heap; the kernel would otherwise zero their pages for every clip.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


class Crashed(BadSample):
    """The child died twice on the same call."""


class TimedOut(BadSample):
    """The child missed its deadline twice on the same call."""


class Sandbox:
    """Calls functions in a child process, one at a time.

    A function is named as `module:function`, so that only the child imports its libraries.
    Arrays in a result are views of shared memory. They are valid until `release` is called.
    """

    def __init__(self, what: str = "the decoder") -> None:
        self._what = what
        self._child: _Child | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Sandbox, (self._what,)

    def call(self, function: str, timeout_seconds: float | None, *args: Any) -> Any:
        """A crash or a timeout is tried again in a fresh process, and only a repeat raises."""
        with contextlib.suppress(Crashed, TimedOut):
            return self._call_once(function, timeout_seconds, args)
        return self._call_once(function, timeout_seconds, args)

    def _call_once(self, function: str, timeout_seconds: float | None, args: Any) -> Any:
        child = self._child = self._child or _Child()
        try:
            result, error = child.call(function, args, timeout_seconds)
        except TimeoutError:
            self.close()
            raise TimedOut(
                f"timed out: {self._what} took more than {timeout_seconds:g} s, twice"
            ) from None
        except (EOFError, ConnectionError):
            status = child.process.wait()
            self.close()
            cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise Crashed(f"crashed: {self._what} died twice ({cause})") from None
        except BaseException:
            self.close()
            raise
        if error is not None:
            raise error
        return result

    def release(self) -> None:
        """Let later results overwrite the arrays of earlier ones."""
        if self._child is not None:
            self._child.used = 0

    def close(self) -> None:
        if self._child is not None:
            self._child.end()
            self._child = None


class _Child:
    def __init__(self) -> None:
        self.used = 0
        self._memory = _SharedMemory(_anonymous_file())
        self._pipe, theirs = Pipe()
        descriptors = (theirs.fileno(), self._memory.descriptor)
        program = f"from {__name__} import serve; serve(*{descriptors}, {os.getpid()})"
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", program],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            env=os.environ | _CHILD_ENVIRONMENT | {"PYTHONPATH": path},
        )
        theirs.close()
        self.end = weakref.finalize(self, _end, self.process, self._memory.descriptor)

    def call(self, function: str, args: Any, timeout_seconds: float | None) -> Any:
        self._pipe.send((function, args, self.used))
        # The deadline starts once the child has imported the function's module.
        self._receive(_START_SECONDS)
        head, spans = self._receive(timeout_seconds)
        self.used = spans[-1][1] if spans else self.used
        return pickle.loads(head, buffers=[self._memory.view(*span) for span in spans])

    def _receive(self, timeout_seconds: float | None) -> Any:
        if not self._pipe.poll(timeout_seconds):
            raise TimeoutError
        return self._pipe.recv()


def _end(process: "subprocess.Popen[bytes]", descriptor: int) -> None:
    process.kill()
    process.wait()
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


def serve(pipe_descriptor: int, memory_descriptor: int, parent: int) -> None:
    """The child's main loop."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    pipe, memory = Connection(pipe_descriptor), _SharedMemory(memory_descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, args, used = pipe.recv()
            with contextlib.suppress(Exception):  # if it fails, the call will say how
                pkgutil.resolve_name(function)
            pipe.send(None)
            buffers: list[pickle.PickleBuffer] = []
            head = pickle.dumps(_outcome(function, args), 5, buffer_callback=buffers.append)
            spans = []
            for buffer in buffers:
                start = -(-used // 64) * 64
                used = start + buffer.raw().nbytes
                memory.view(start, used)[:] = buffer.raw()
                spans.append((start, used))
            pipe.send((head, spans))


def _outcome(function: str, args: Any) -> tuple[Any, Exception | None]:
    try:
        return pkgutil.resolve_name(function)(*args), None
    except RaydataError as error:
        return None, error
    except Exception:
        return None, RunError(f"{function} failed:\n{traceback.format_exc()}")


def _exit_with(parent: int) -> None:
    """Leave no orphan, even if the parent is killed while a call hangs."""
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)
