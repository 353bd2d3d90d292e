"""The ranks of a node share one Ray and all of the node's CPUs, whoever launched them."""

import json
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
from helpers import free_port

from raydata.core.cluster import launchers
from raydata.core.loader.ranks import Placement

SRUN = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_TASKS_PER_NODE": "3(x2),2", "SLURM_NODEID": "1"}
TORCHRUN = {"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}
OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
ONE_TASK_A_NODE = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
SHARES_OF_24_CPUS = {
    "torchrun": (TORCHRUN, 6),
    "srun": (SRUN, 8),
    "srun, on the last node": (SRUN | {"SLURM_NODEID": "2"}, 12),
    "srun, on part of a node": (SRUN | {"SLURM_CPUS_ON_NODE": "6"}, 2),
    "srun, copied to torch's names": (SRUN | {"WORLD_SIZE": "8", "LOCAL_RANK": "0"}, 8),
    "torchrun under srun": (ONE_TASK_A_NODE | TORCHRUN, 6),
    "Open MPI under SLURM": (ONE_TASK_A_NODE | OPEN_MPI, 12),
    "MPICH": ({"PMI_SIZE": "8", "MPI_LOCALNRANKS": "1"}, 24),
}


@pytest.mark.parametrize("name", SHARES_OF_24_CPUS)
def test_a_rank_divides_the_cpus_with_those_of_its_node_only(name, monkeypatch):
    variables, share = SHARES_OF_24_CPUS[name]
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "cpu_count", lambda: 24)
    assert Placement(0, 8).local_cpus() == share


def test_a_batch_script_is_one_process_however_many_tasks_its_job_has(monkeypatch):
    variables = {"SLURM_NTASKS": "8", "SLURM_TASKS_PER_NODE": "4(x2)", "SLURM_LOCALID": "0"}
    monkeypatch.setattr(os, "environ", variables)
    assert launchers.current_launch() is None


def test_a_torch_that_another_thread_is_importing_has_no_group(monkeypatch):
    half_imported = types.SimpleNamespace(is_available=lambda: True)
    monkeypatch.setitem(sys.modules, "torch.distributed", half_imported)
    monkeypatch.setattr(os, "environ", {})
    assert launchers.current_launch() is None


def launch(program, folder, variables):
    """Runs `launched.py` once for each set of variables, and gives what each rank reports."""
    shared = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    shared["MASTER_PORT"] = str(free_port())
    command = [sys.executable, Path(__file__).with_name("launched.py"), program]
    ranks = [
        subprocess.Popen([*command, str(rank)], cwd=folder, env=os.environ | shared | of_rank)
        for rank, of_rank in enumerate(variables)
    ]
    try:
        assert [rank.wait(timeout=500) for rank in ranks] == [0] * len(ranks)
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads(path.read_text()) for path in sorted(folder.glob("report-*.json"))]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds a process to CPUs")
def test_the_tasks_of_srun_share_one_ray_and_work_on_their_own_cpus(tmp_path):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NODEID": "0"}
    step |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2"}
    step |= {"SLURM_CPUS_ON_NODE": "3"}
    first, second = launch("bound", tmp_path, [step, step])
    assert first["ray"] == second["ray"]
    assert (first["cpus"], first["actors"], second["actors"]) == (3, 2, 1)
    for report in (first, second):
        assert report["actors_ran_on"] == [report["bound_to"]]


@pytest.mark.slow
def test_ranks_that_no_launcher_describes_share_one_ray_and_are_counted(tmp_path):
    first, second = launch("two_of_many", tmp_path, [{"WORLD_SIZE": "64"}] * 2)
    assert first["ray"] == second["ray"]
    assert first["actors"] + second["actors"] == max(first["cpus"], 2)
    assert first["counted"] == second["counted"] == 2


@pytest.mark.slow
def test_lightnings_nodes_use_all_their_cpus_and_tensor_parallel_ranks_one_batch(tmp_path):
    first, second = launch("lightning", tmp_path, [{"NODE_RANK": "0"}, {"NODE_RANK": "1"}])
    assert first["actors"] == second["actors"] == first["cpus"]
    assert first["trained"] == second["trained"] == first["whole_batches"]
    assert first["validated"] == second["validated"] == list(range(9))
