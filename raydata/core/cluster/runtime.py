"""Finding or starting Ray, and keeping a forked child away from its parent's.

A child, such as a torch `DataLoader`'s worker, inherits Ray's sockets but none of its threads. If
it frees one of the parent's handles, the message goes out on the parent's connection, and the
parent's next call to Ray never returns.
"""

import contextlib
import gc
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Iterator

from raydata.core.cluster import launchers
from raydata.core.errors import ConfigError, RunError

_log_path: str | None = None
_shared_by_ranks = False
_starting = threading.Lock()


def log_path() -> str | None:
    """The file that takes Ray's messages, if raydata connected to Ray itself."""
    return _log_path


def cpus_of_this_rank() -> set[int] | None:
    """Where this rank's work belongs, if it shares a Ray with the other ranks of its node.

    srun and mpirun bind each rank to CPUs of its own, and that Ray inherits those of the first.
    """
    if _shared_by_ranks and sys.platform == "linux":
        return os.sched_getaffinity(0)
    return None


def is_own_ray() -> bool:
    """Whether Ray was started for this program, on this machine alone."""
    import ray

    if _shared_by_ranks:
        return True
    # Ray ends a session's name with the id of the process that started it. Should that change, a
    # local Ray is taken for a cluster, and raydata waits for nodes before it refuses.
    session = ray.get_runtime_context().get_session_name()
    return session.endswith(f"_{os.getpid()}") and len(ray.nodes()) == 1


def ensure_ray() -> None:
    """Use Ray if it is initialised or RAY_ADDRESS is set, else start a local instance."""
    if _inherited_ray:
        raise RunError(
            "This process was forked from one that uses Ray, and Ray does not survive a fork. "
            'Pass num_actors=0 here, or start the process with the "spawn" method.'
        )
    import ray

    address = os.environ.get("RAY_ADDRESS") or "local"
    if _uses_ray_client(address):
        raise RunError(
            "raydata cannot work through Ray Client (a ray:// address): its batches come from the "
            "object store of the node that it runs on. Run the program on the cluster, with "
            "`ray job submit --address http://HEAD:8265 -- python ...`."
        )
    with _starting:
        if not ray.is_initialized():
            _connect(address)


def ensure_ray_data() -> None:
    """The same, for a caller that runs a dataset in this process."""
    ensure_ray()
    import ray.data  # noqa: F401  # sets up its loggers, which must come before they are redirected

    log_to_file(logging.getLogger("ray.data"))


def _uses_ray_client(address: str) -> bool:
    import ray

    if not ray.is_initialized():
        return address.startswith("ray://")
    client = sys.modules.get("ray.util.client")
    return bool(client and client.ray.is_connected())


def _connect(address: str) -> None:
    global _log_path, _shared_by_ranks
    import ray

    descriptor, _log_path = tempfile.mkstemp(prefix="raydata-", suffix=".log")
    log_to_file(logging.getLogger("ray"))
    launch = launchers.current_launch() if address == "local" else None
    _shared_by_ranks = launch is not None
    try:
        with _stderr_to(descriptor), environment(RAY_USAGE_STATS_ENABLED="0"):
            if launch is not None:
                address = launchers.shared_address(launch.name, descriptor)
            ray.init(
                address,
                include_dashboard=False if address == "local" else None,
                configure_logging=False,
                log_to_driver=False,
            )
    except ConnectionError as error:
        raise RunError(
            f"No Ray cluster answers at RAY_ADDRESS={address} ({error}). "
            "Start one, or unset RAY_ADDRESS to run on this machine."
        ) from error
    except RuntimeError as error:
        if "Version mismatch" not in str(error):
            raise
        raise RunError(
            f"The cluster at RAY_ADDRESS={address} runs another Ray or Python than this process. "
            "Install the cluster's versions here (`pip install ray==VERSION`), or use "
            f"`ray job submit`. Ray said: {' '.join(str(error).split())}"
        ) from error
    finally:
        os.close(descriptor)


def require_lasting(uri: str, option: str) -> None:
    """Refuse an output in the copy of `working_dir` that Ray deletes after a job."""
    if "://" not in uri and "/runtime_resources/working_dir_files/" in os.path.realpath(uri):
        raise ConfigError(
            f"{uri} is in this Ray job's temporary working folder, which Ray deletes when the job "
            f"ends. Set {option} to an s3:// or gs:// URI, or to a full path on shared storage."
        )


def log_to_file(logger: logging.Logger) -> None:
    """Send a library's console messages to the log file, if there is one."""
    if _log_path is None:
        return
    handler = logging.FileHandler(_log_path)
    handler.setLevel(logging.INFO)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    kept = [old for old in logger.handlers if not isinstance(old, logging.StreamHandler)]
    logger.handlers = [*kept, handler]
    logger.propagate = False


@contextlib.contextmanager
def environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _stderr_to(descriptor: int) -> Iterator[None]:
    """Catch what Ray's C++ code prints while it starts."""
    sys.stderr.flush()
    original = os.dup(2)
    os.dup2(descriptor, 2)
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original, 2)
        os.close(original)


class _Fork(threading.local):
    """What was so when this thread last forked."""

    ray_was_up = False
    was_collecting = False


_fork = _Fork()
#: Whether this process was forked from one that was connected to Ray.
_inherited_ray = False


def _before_fork() -> None:
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    _fork.ray_was_up = bool(is_initialized and is_initialized())
    _fork.was_collecting = gc.isenabled()
    if _fork.ray_was_up:
        gc.disable()  # or the child could collect before it has frozen what it inherited


def _after_fork_in_parent() -> None:
    if _fork.was_collecting:
        gc.enable()


def _after_fork_in_child() -> None:
    global _inherited_ray
    if _fork.ray_was_up:
        _inherited_ray = True
        gc.freeze()  # nothing that the parent made is ever collected here
    if _fork.was_collecting:
        gc.enable()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
