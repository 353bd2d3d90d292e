"""How many trials fit on a cluster, and what each reserves."""

import math
from dataclasses import dataclass

from raydata.core.cluster.nodes import Nodes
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
