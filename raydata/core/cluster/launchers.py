"""Launchers such as torchrun: what they say of a node's ranks, and one local Ray for those ranks.

No rank can own that Ray, since any may finish first. So a process of its own starts it, and stays
until the last rank has gone. File locks say who is alive: the system drops them however a process
ends. A single process that must not wait for Ray has it started in the same way.
"""

import atexit
import fcntl
import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from raydata.core.errors import RunError

_TORCH_NAME = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
#: The locks by which this process keeps a host alive.
_holds: list[int] = []
os.register_at_fork(after_in_child=_holds.clear)


class Launch(NamedTuple):
    #: What tells it from another launch on the same machine.
    name: str
    world_size: int
    #: The ranks on this node, if the launcher says.
    local_size: int | None


class _Variables(NamedTuple):
    """The environment variables in which a launcher gives the parts of a `Launch`."""

    name: tuple[str, ...]
    world_size: str
    local_size: str


#: Each comes before those that may have started it, and whose variables it then inherits.
_LAUNCHERS = (
    _Variables(name=_TORCH_NAME, world_size="WORLD_SIZE", local_size="LOCAL_WORLD_SIZE"),
    _Variables(
        name=("PMIX_NAMESPACE",),
        world_size="OMPI_COMM_WORLD_SIZE",
        local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    _Variables(
        name=("SLURM_JOB_ID", "PBS_JOBID"), world_size="PMI_SIZE", local_size="MPI_LOCALNRANKS"
    ),
)


def current_launch() -> Launch | None:
    """The launch of which this process is one of several ranks, if it is."""
    launches = [launch for launch in _launches() if launch.world_size > 1]
    if not launches:
        return None
    # A script may copy some of srun's variables to torch's names, and Lightning sets only some.
    for launch in launches:
        if launch.local_size and launch.world_size == launches[0].world_size:
            return launch
    return launches[0]


def allotted_cpus() -> int | None:
    """The CPUs that SLURM gave the ranks on this node, which may be a small part of it."""
    return _number("SLURM_CPUS_ON_NODE")


def _launches() -> Iterator[Launch]:
    for variables in _LAUNCHERS:
        yield Launch(
            name=_values(*variables.name),
            world_size=_number(variables.world_size) or 1,
            local_size=_number(variables.local_size),
        )
    # Those of the step, as a batch script has SLURM_NTASKS too, and is one process.
    yield Launch(
        name=_values("SLURM_JOB_ID", "SLURM_STEP_ID"),
        world_size=_number("SLURM_STEP_NUM_TASKS") or 1,
        local_size=_slurm_tasks_here(),
    )
    distributed: Any = sys.modules.get("torch.distributed")
    # Another thread may be in the middle of importing it.
    if hasattr(distributed, "is_initialized") and distributed.is_initialized():
        yield Launch(_values(*_TORCH_NAME), distributed.get_world_size(), local_size=None)


def _slurm_tasks_here() -> int | None:
    """SLURM writes "2(x3),1" for two tasks on each of three nodes, and one on a fourth."""
    node = _number("SLURM_NODEID") or 0
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    for tasks, nodes in runs:
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return None


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None


def _values(*names: str) -> str:
    return repr([os.environ.get(name) for name in names])


def shared_address(launch_name: str, log_descriptor: int) -> str:
    """The address of this launch's Ray on this node. The first rank to ask starts it."""
    from filelock import FileLock

    folder = _folder(launch_name)
    # Left open: the host stays for as long as any process holds this lock.
    _holds.append(os.open(folder / "ranks", os.O_CREAT | os.O_RDWR))
    fcntl.flock(_holds[-1], fcntl.LOCK_SH)
    # Left open too, so that the others can count this rank.
    fcntl.flock(os.open(folder / f"rank-{os.getpid()}", os.O_CREAT | os.O_RDWR), fcntl.LOCK_SH)
    with FileLock(folder / "start"), (folder / "address").open("a+") as address:
        if _try_to_lock(address):  # else a host holds it, and has written its address
            address.truncate(0)
            address.write(_start_host(folder, address.fileno(), log_descriptor))
        address.seek(0)
        return address.read()


def private_address(log_descriptor: int) -> str:
    """The address of a new Ray for this process alone, as if it were a launch of one rank."""
    name = uuid.uuid4().hex
    atexit.register(shutil.rmtree, _folder(name), ignore_errors=True)
    return shared_address(name, log_descriptor)


def let_go() -> None:
    """This process no longer needs the Ray that it asked for."""
    while _holds:
        fcntl.flock(_holds.pop(), fcntl.LOCK_UN)


def ranks_here(launch_name: str) -> int:
    """The live ranks that have asked for the address. Those in step do so while Ray starts."""
    from filelock import FileLock

    count = 0
    folder = _folder(launch_name)
    with FileLock(folder / "start"):
        for path in folder.glob("rank-*"):
            with path.open() as rank:
                count += not _try_to_lock(rank)
    return count


def _try_to_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _folder(launch_name: str) -> Path:
    parent = Path(tempfile.gettempdir(), f"raydata-ranks-{os.getuid()}")
    parent.mkdir(0o700, exist_ok=True)
    if parent.stat().st_uid != os.getuid():
        raise RunError(f"{parent} belongs to another user. Set TMPDIR to a folder of your own.")
    launch = repr([launch_name, os.environ.get("HOME"), sys.prefix])
    folder = parent / hashlib.sha256(launch.encode()).hexdigest()[:16]
    folder.mkdir(exist_ok=True)
    return folder


def _start_host(folder: Path, address_lock: int, log_descriptor: int) -> str:
    reading, writing = os.pipe()
    import_path = os.pathsep.join(map(os.path.abspath, sys.path))
    subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, folder / "ranks", str(writing)],
        stdin=subprocess.DEVNULL,
        stdout=log_descriptor,
        stderr=log_descriptor,
        pass_fds=(address_lock, writing),
        env=os.environ | {"PYTHONPATH": import_path, "RAY_USAGE_STATS_ENABLED": "0"},
        start_new_session=True,  # a launcher kills a failed rank's whole process group
    )
    os.close(writing)
    with open(reading) as pipe:
        address = pipe.readline().strip()
    if address:
        return address
    raise RunError("Ray did not start on this node. `ray start --head` will say why.")


def _host(ranks_path: str, answer_descriptor: int) -> None:
    # Left open until the exit, so that a rank which comes late waits, and then starts another host.
    ranks = os.open(ranks_path, os.O_RDWR)
    is_up = threading.Event()

    def wait_for_last_rank() -> None:
        fcntl.flock(ranks, fcntl.LOCK_EX)
        if not is_up.is_set():
            os.killpg(0, signal.SIGKILL)  # this process, and all that it has started so far

    waiter = threading.Thread(target=wait_for_last_rank, daemon=True)
    waiter.start()
    import ray

    ray.init("local", num_cpus=allotted_cpus(), include_dashboard=False)
    is_up.set()
    with open(answer_descriptor, "w") as answer:
        print(ray.get_runtime_context().gcs_address, file=answer)
    waiter.join()
    ray.shutdown()


if __name__ == "__main__":
    _host(sys.argv[1], int(sys.argv[2]))
