"""One local Ray for all the ranks that a launcher such as torchrun starts on a node.

No rank can own it, since any may finish first. So a process of its own starts Ray, and stays until
the last rank has gone. File locks say who is alive: the system drops them however a process ends.
"""

import fcntl
import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO

from filelock import FileLock

from raydata.core.cluster import launchers
from raydata.core.errors import RunError


def shared_address(launch_name: str, log_descriptor: int) -> str:
    """The address of this launch's Ray on this node. The first rank to ask starts it."""
    folder = _folder(launch_name)
    # Left open: the host stays for as long as any process holds this lock.
    fcntl.flock(os.open(folder / "ranks", os.O_CREAT | os.O_RDWR), fcntl.LOCK_SH)
    # Left open too, so that the others can count this rank.
    fcntl.flock(os.open(folder / f"rank-{os.getpid()}", os.O_CREAT | os.O_RDWR), fcntl.LOCK_SH)
    with FileLock(folder / "start"), (folder / "address").open("a+") as address:
        if _try_to_lock(address):  # else a host holds it, and has written its address
            address.truncate(0)
            address.write(_start_host(folder, address.fileno(), log_descriptor))
        address.seek(0)
        return address.read()


def ranks_here(launch_name: str) -> int:
    """The live ranks that have asked for the address. Those in step do so while Ray starts."""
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
    own = Path(tempfile.gettempdir(), f"raydata-ranks-{os.getuid()}")
    own.mkdir(0o700, exist_ok=True)
    if own.stat().st_uid != os.getuid():
        raise RunError(f"{own} belongs to another user. Set TMPDIR to a folder of your own.")
    launch = repr([launch_name, os.environ.get("HOME"), sys.prefix])
    folder = own / hashlib.sha256(launch.encode()).hexdigest()[:16]
    folder.mkdir(exist_ok=True)
    return folder


def _start_host(folder: Path, address_lock: int, log_descriptor: int) -> str:
    reading, writing = os.pipe()
    subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, folder / "ranks", str(writing)],
        stdin=subprocess.DEVNULL,
        stdout=log_descriptor,
        stderr=log_descriptor,
        pass_fds=(address_lock, writing),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,  # a launcher kills a failed rank's whole process group
    )
    os.close(writing)
    with open(reading) as pipe:
        if address := pipe.readline().strip():
            return address
    raise RunError("Ray did not start on this node. `ray start --head` will say why.")


def _host(ranks_path: str, answer_descriptor: int) -> None:
    import ray

    ray.init("local", num_cpus=launchers.allotted_cpus(), include_dashboard=False)
    with open(answer_descriptor, "w") as answer:
        print(ray.get_runtime_context().gcs_address, file=answer)
    # Left open until the exit, so that a rank which comes now waits, and then starts another host.
    fcntl.flock(os.open(ranks_path, os.O_RDWR), fcntl.LOCK_EX)
    ray.shutdown()


if __name__ == "__main__":
    _host(sys.argv[1], int(sys.argv[2]))
