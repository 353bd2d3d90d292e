"""How many trials fit on a cluster, and what each reserves."""

import math
from dataclasses import dataclass

from raydata.core.cluster.nodes import Nodes
from raydata.core.errors import ConfigError
from raydata.sweeps.config import SweepConfig

#: A torch trial's own actor only waits. It needs some share of a CPU all the same, so that it is
#: not put on a head node, and each worker gives up as much so that the sum stays whole.
SLIVER = 0.01
_SHARES = (1, 0.5, 1 / 3, 0.25)


@dataclass(frozen=True)
class Budget:
    concurrent_trials: int
    trial_cpus: float
    worker_cpus: float
    use_gpu: bool
    #: Decode actors for each of a worker's loaders. They reserve nothing.
    actors: int


def plan_budget(config: SweepConfig, any_torch: bool, nodes: list[Nodes]) -> Budget:
    """No more trials start than can all have their workers, so none waits for another's CPUs."""
    cpus, gpus = (sum(getattr(n, kind) * n.number for n in nodes) for kind in ("cpus", "gpus"))
    workers = config.num_workers if any_torch else 1
    use_gpu = any_torch and (gpus > 0 if config.use_gpu is None else config.use_gpu)

    def places(each: float) -> int:
        fits = (min(n.cpus / each + 1e-6, n.gpus if use_gpu else math.inf) for n in nodes)
        return sum(int(fit) * n.number for fit, n in zip(fits, nodes, strict=True))

    shares = (config.cpus_per_worker,) if config.cpus_per_worker else _SHARES
    each = next((share for share in shares if places(share) >= workers), None)
    if each is None:
        wanted = (
            f"{workers} x {shares[-1]:g} = {workers * shares[-1]:g} CPUs"
            + f" and {workers} GPUs" * use_gpu
        )
        raise ConfigError(
            f"A trial needs {wanted}. The cluster can have {cpus:g} CPUs and {gpus:g} GPUs, with "
            f"at most {max(n.cpus for n in nodes):g} CPUs on a node, and so holds "
            f"{places(shares[-1])} such workers. Lower `num_workers` or `cpus_per_worker`"
            f"{', set `use_gpu: false`' * use_gpu}, or add nodes."
        )
    concurrent = min(
        places(each) // workers, config.max_concurrent_trials or math.inf, config.trial_count
    )
    actors = min(max(1, int(cpus // (concurrent * workers))), 16)
    return Budget(
        concurrent_trials=int(concurrent),
        trial_cpus=SLIVER if any_torch else each,
        worker_cpus=math.floor((each - SLIVER) * 100 + 1e-6) / 100,
        use_gpu=use_gpu,
        actors=actors if config.num_actors is None else config.num_actors,
    )
