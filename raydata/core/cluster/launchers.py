"""What the launcher that started this process says of the ranks on its node."""

import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple


class Launch(NamedTuple):
    #: What tells it from another launch on the same machine.
    name: str
    world_size: int
    #: The ranks on this node, if the launcher says.
    local_size: int | None


class _Variables(NamedTuple):
    name: tuple[str, ...]
    world_size: str
    local_size: str


_TORCH_NAME = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
#: Each comes before those that may have started it, and whose variables it then inherits.
_LAUNCHERS = (
    _Variables(_TORCH_NAME, "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    _Variables(("PMIX_NAMESPACE",), "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    _Variables(("SLURM_JOB_ID", "PBS_JOBID"), "PMI_SIZE", "MPI_LOCALNRANKS"),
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
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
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
