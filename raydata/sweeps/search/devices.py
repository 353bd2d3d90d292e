"""Gets a cluster that holds a trial, and chooses between its CPUs and its GPUs."""

import ray

from raydata.core.cluster import nodes, runtime
from raydata.core.cluster.tasks import cancel_unfinished
from raydata.core.errors import ConfigError
from raydata.sweeps.budget import Budget, Demand, plan_budget, resources
from raydata.sweeps.config import SweepConfig

#: How long a GPU may stay busy, and torch take to start on it, before the question is dropped.
_PROBE_SECONDS = 120


def _try_torch_on_gpu() -> str | None:
    """Why torch cannot train on this worker's GPU, or None if it can."""
    import torch

    try:
        torch.ones(1, device="cuda").add(1).item()
    except Exception as error:  # its type depends on the build and the driver
        return str(error).strip().partition("\n")[0]
    return None if torch.distributed.is_nccl_available() else "it was built without NCCL"


def _gpu_problem() -> str | None:
    """Asks a worker that holds a GPU. Raises `TimeoutError` if none comes free."""
    # With `max_calls` the worker ends, and so gives back the GPU's memory.
    answer = ray.remote(num_cpus=0, num_gpus=1, max_calls=1)(_try_torch_on_gpu).remote()
    try:
        return ray.get(answer, timeout=_PROBE_SECONDS)
    except ray.exceptions.WorkerCrashedError:
        return "it crashed"
    finally:
        cancel_unfinished([answer])


def _unusable(gpus: str, problem: str) -> ConfigError:
    return ConfigError(
        f"`use_gpu` is set, and torch cannot use {gpus} ({problem}). Install a torch that suits "
        "the driver, or set `use_gpu: false`."
    )


def _require_usable_gpu() -> None:
    try:
        problem = _gpu_problem()
    except TimeoutError:  # they are busy, and the trials will wait their turn
        return
    if problem:
        raise _unusable("the cluster's GPUs", problem)


def _reason_against_gpus(config: SweepConfig) -> str | None:
    cluster = nodes.capacity()
    gpus = sum(node.gpus * node.number for node in cluster)
    if not gpus:
        return "the cluster has no GPU now"
    if Demand(config, any_torch=True, use_gpu=True).worker_cpus(cluster) is None:
        return f"a trial's {config.num_workers} workers do not fit on the cluster's {gpus:g} GPUs"
    try:
        problem = _gpu_problem()
    except TimeoutError:
        return f"no GPU came free in {_PROBE_SECONDS} s"
    return f"torch cannot use the cluster's GPUs ({problem})" if problem else None


def _budget(demand: Demand) -> Budget:
    if demand.worker_cpus(nodes.capacity()) is None:
        worker = resources(demand.cpu_choices[0], demand.use_gpu)
        nodes.wait_for([worker] * demand.workers, "a trial's workers")
    return plan_budget(demand, nodes.capacity(), nodes.can_grow())


def _this_process(config: SweepConfig, any_torch: bool) -> tuple[Budget, str]:
    wants_gpu = any_torch and config.use_gpu is not False
    problem = _try_torch_on_gpu() if wants_gpu else None
    if problem and config.use_gpu:
        raise _unusable("a GPU here", problem)
    cpus = config.cpus_per_worker or 1
    budget = Budget(
        concurrent_trials=1,
        trial_cpus=cpus,
        worker_cpus=cpus,
        use_gpu=wants_gpu and not problem,
        actors=config.num_actors or 0,
    )
    return budget, f"Training in this process, on {'a GPU' if budget.use_gpu else 'its CPUs'}"


def choose_resources(config: SweepConfig, any_torch: bool) -> tuple[Budget, str]:
    """The budget, and a sentence that says what the trials run on, and why."""
    if config.in_process:
        return _this_process(config, any_torch)
    runtime.ensure_ray()
    if not any_torch:
        unused = ": `use_gpu` is only for torch models" if config.use_gpu else ""
        return _budget(Demand(config, any_torch, use_gpu=False)), f"Training on CPUs{unused}"
    budget = _budget(Demand(config, any_torch, use_gpu=bool(config.use_gpu)))
    if config.use_gpu:
        _require_usable_gpu()
    elif config.use_gpu is not None:
        return budget, "Training on CPUs"
    elif reason := _reason_against_gpus(config):
        return budget, f"Training on CPUs: {reason}"
    return _budget(Demand(config, any_torch, use_gpu=True)), "Training on GPUs, one for each worker"
