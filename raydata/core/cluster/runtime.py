"""Finding or starting Ray, and keeping a forked child away from its parent's.

A child, such as a torch `DataLoader`'s worker, inherits Ray's sockets but none of its threads. If
it frees one of the parent's handles, the message goes out on the parent's connection, and the
parent's next call to Ray never returns.
"""

import contextlib
import gc
import logging
import os
import random
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future

from raydata.core.cluster import launchers
from raydata.core.errors import ConfigError, RunError

#: Set to 1, no work begins before Ray's workers can take it.
WAIT_FOR_RAY = "RAYDATA_WAIT_FOR_RAY"

_log_path: str | None = None
_shared_by_ranks = False
_starting = threading.Lock()
#: The address of the local Ray that another process starts for this one, once that was asked for.
_hosted: Future[str] | None = None
#: The address of the local Ray that raydata last started and connected to.
_own_address: str | None = None


def log_path() -> str | None:
    """The file that takes Ray's messages, if raydata connected to Ray itself."""
    return _log_path


def cpus_of_this_rank() -> set[int] | None:
    """Where this rank's work belongs, if it shares a Ray with the other ranks of its node.

    srun and mpirun bind each rank to CPUs of its own, and that Ray inherits those of the first.
    """
    will_share = not is_up() and is_left_to_raydata() and launchers.current_launch() is not None
    if (_shared_by_ranks or will_share) and sys.platform == "linux":
        return os.sched_getaffinity(0)
    return None


def is_up() -> bool:
    """Whether this process is connected to Ray. It does not import Ray to find out."""
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def is_left_to_raydata() -> bool:
    """Whether Ray is, or would be, a local one that raydata starts."""
    if not is_up():
        return _address() == "local"
    import ray

    return _own_address is not None and ray.get_runtime_context().gcs_address == _own_address


def may_begin_without_ray() -> bool:
    """Not on a cluster, where this may be a small head, nor on a Ray that the program set up."""
    return os.environ.get(WAIT_FOR_RAY) != "1" and not _inherited_ray and is_left_to_raydata()


def _address() -> str:
    return os.environ.get("RAY_ADDRESS") or "local"


def is_own_ray() -> bool:
    """Whether Ray was started for this program, on this machine alone."""
    import ray

    if _shared_by_ranks or is_left_to_raydata():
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

    address = _address()
    if _uses_ray_client(address):
        raise RunError(
            "raydata cannot work through Ray Client (a ray:// address): its batches come from the "
            "object store of the node that it runs on. Run the program on the cluster, with "
            "`ray job submit --address http://HEAD:8265 -- python ...`."
        )
    with _starting:
        if not ray.is_initialized():
            _connect(address)
        elif _hosted is not None and _hosted.done() and not is_left_to_raydata():
            _end_hosted()  # the program has started a Ray of its own meanwhile


def start_in_background() -> None:
    """Have a local Ray started, for `ensure_ray` to connect to.

    Another process does it, so this one's signals, standard error and `ray.init` stay its own.
    """
    with _starting:
        if not is_up():
            _ask_host()


def has_started() -> bool:
    """Whether `ensure_ray` would not have to wait for Ray's start."""
    hosted = _hosted
    return hosted is None or hosted.done() or is_up()


def _ask_host() -> Future[str]:
    global _hosted
    if _hosted is not None:
        return _hosted
    hosted: Future[str] = Future()
    launch = launchers.current_launch()
    descriptor = _open_log()

    def ask() -> None:
        try:
            if launch is None:
                hosted.set_result(launchers.private_address(descriptor))
            else:
                hosted.set_result(launchers.shared_address(launch.name, descriptor))
        except BaseException as error:
            hosted.set_exception(error)
        finally:
            os.close(descriptor)

    threading.Thread(target=ask, name="raydata-start", daemon=True).start()
    _hosted = hosted
    return hosted


def _end_hosted() -> None:
    global _hosted
    _hosted = None
    launchers.let_go()


def _open_log() -> int:
    global _log_path
    if _log_path is not None:
        return os.open(_log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    descriptor, _log_path = tempfile.mkstemp(prefix="raydata-", suffix=".log")
    return descriptor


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
    global _own_address, _shared_by_ranks
    import ray

    is_local = address == "local"
    _shared_by_ranks = is_local and launchers.current_launch() is not None
    if _shared_by_ranks or (is_local and _hosted is not None):
        hosted = _ask_host()
        if hosted.exception() is not None:
            _end_hosted()  # so that the next call tries again
        address = hosted.result()
    descriptor = _open_log()
    log_to_file(logging.getLogger("ray"))
    settings = {"RAY_USAGE_STATS_ENABLED": "0"} if address == "local" else {}
    try:
        with _stderr_to(descriptor), environment(**settings), _own_random_bits():
            ray.init(
                address,
                include_dashboard=False if address == "local" else None,
                configure_logging=False,
                log_to_driver=False,
            )
        _own_address = ray.get_runtime_context().gcs_address if is_local else None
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


@contextlib.contextmanager
def _own_random_bits() -> Iterator[None]:
    """Ray draws ids from Python's global generator as it connects, which may be in mid-training.

    To put the state back afterwards would undo what another thread has drawn meanwhile.
    """
    of_program = random.getrandbits
    of_ray = random.Random().getrandbits
    connecting = threading.current_thread()

    def getrandbits(count: int, /) -> int:
        return of_ray(count) if threading.current_thread() is connecting else of_program(count)

    random.getrandbits = getrandbits
    try:
        yield
    finally:
        random.getrandbits = of_program


class _Fork(threading.local):
    """What was so when this thread last forked."""

    ray_was_up = False
    was_collecting = False


_fork = _Fork()
#: Whether this process was forked from one that was connected to Ray.
_inherited_ray = False


def _before_fork() -> None:
    _fork.ray_was_up = is_up()
    _fork.was_collecting = gc.isenabled()
    if _fork.ray_was_up:
        gc.disable()  # or the child could collect before it has frozen what it inherited


def _after_fork_in_parent() -> None:
    if _fork.was_collecting:
        gc.enable()


def _after_fork_in_child() -> None:
    global _hosted, _inherited_ray, _starting
    _hosted = None  # the thread that waits for its address was left behind
    _starting = threading.Lock()
    if _fork.ray_was_up:
        _inherited_ray = True
        # The child shares its parent's socket to Ray, so freeing an inherited handle here would
        # hang the parent's next call.
        gc.freeze()
    if _fork.was_collecting:
        gc.enable()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
