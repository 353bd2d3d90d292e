"""What trials run on: how many fit on a cluster, what each reserves, and CPUs or GPUs."""

import math
from dataclasses import dataclass

from raydata.core.cluster import nodes, runtime
from raydata.core.cluster.nodes import Nodes
from raydata.core.cluster.pool import cancel_unfinished
from raydata.core.errors import ConfigError
from raydata.sweeps.config import SweepConfig

#: A torch trial's own actor only waits. It needs some part of a CPU all the same, so that it is
#: not put on a head node, and each worker gives up as much so that the sum stays whole.
SLIVER = 0.01
#: What a worker gets unless `cpus_per_worker` is set: the first of these that fits.
_WORKER_CPUS = (1, 0.5, 1 / 3, 0.25)
_MAX_ACTORS = 16
#: Ray counts a CPU in this many steps.
_STEPS = 10_000
#: How long a GPU may stay busy, and torch take to start on it, before the question is dropped.
_PROBE_SECONDS = 120


@dataclass(frozen=True)
class Budget:
    concurrent_trials: int
    trial_cpus: float
    worker_cpus: float
    use_gpu: bool
    #: Decode actors for each of a worker's loaders. They reserve nothing.
    actors: int

    @property
    def worker_resources(self) -> dict[str, float]:
        return resources(self.worker_cpus, self.use_gpu)


def resources(cpus: float, use_gpu: bool) -> dict[str, float]:
    return {"CPU": cpus, "GPU": 1} if use_gpu else {"CPU": cpus}


def describe_workers(workers: int, cpus: float, use_gpu: bool) -> str:
    text = f"{workers} x {cpus:g} = {workers * cpus:g} CPUs"
    return f"{text} and {workers} GPUs" if use_gpu else text


@dataclass(frozen=True)
class Demand:
    """What a sweep's trials ask of a cluster."""

    config: SweepConfig
    any_torch: bool
    use_gpu: bool

    @property
    def workers(self) -> int:
        return self.config.num_workers if self.any_torch else 1

    @property
    def cpu_choices(self) -> tuple[float, ...]:
        return (self.config.cpus_per_worker,) if self.config.cpus_per_worker else _WORKER_CPUS

    def places(self, nodes: list[Nodes], worker_cpus: float) -> int:
        """How many workers the nodes hold."""
        total = 0
        for node in nodes:
            on_one = int(node.cpus / worker_cpus + 1e-6)
            if self.use_gpu:
                on_one = min(on_one, int(node.gpus))
            total += on_one * node.number
        return total

    def worker_cpus(self, nodes: list[Nodes]) -> float | None:
        """None if no trial fits."""
        fitting = (cpus for cpus in self.cpu_choices if self.places(nodes, cpus) >= self.workers)
        return next(fitting, None)

    def refusal(self, nodes: list[Nodes]) -> ConfigError:
        least = self.cpu_choices[-1]
        cpus = sum(node.cpus * node.number for node in nodes)
        gpus = sum(node.gpus * node.number for node in nodes)
        without_gpus = ", set `use_gpu: false`" if self.use_gpu else ""
        return ConfigError(
            f"A trial needs {describe_workers(self.workers, least, self.use_gpu)}. The cluster has "
            f"{cpus:g} CPUs and {gpus:g} GPUs, with at most {max(n.cpus for n in nodes):g} CPUs on "
            f"a node, and so holds {self.places(nodes, least)} such workers. Lower `num_workers` "
            f"or `cpus_per_worker`{without_gpus}, or add nodes."
        )


def plan_budget(demand: Demand, nodes: list[Nodes], can_grow: bool = False) -> Budget:
    """No more trials start than can all have their workers, so none waits for another's CPUs.

    The exception is a `max_concurrent_trials` on a cluster that can grow. There the trials that
    wait are what makes the autoscaler add nodes.
    """
    config = demand.config
    worker_cpus = demand.worker_cpus(nodes)
    if worker_cpus is None:
        raise demand.refusal(nodes)
    fitting = demand.places(nodes, worker_cpus) // demand.workers
    concurrent = min(config.max_concurrent_trials or fitting, config.trial_count)
    running = min(concurrent, fitting)
    if not can_grow:
        concurrent = running
    # The actors of the trials that wait must leave room for the workers of those that run.
    sliver = max(math.floor(SLIVER * running / concurrent * _STEPS + 1e-6), 1) / _STEPS
    cpus = sum(node.cpus * node.number for node in nodes)
    actors = min(max(1, int(cpus // (running * demand.workers))), _MAX_ACTORS)
    return Budget(
        concurrent_trials=concurrent,
        trial_cpus=sliver if demand.any_torch else worker_cpus,
        worker_cpus=math.floor((worker_cpus - SLIVER) * 100 + 1e-6) / 100,
        use_gpu=demand.use_gpu,
        actors=actors if config.num_actors is None else config.num_actors,
    )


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
    import ray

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
