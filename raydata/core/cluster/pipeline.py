"""This process's Ray Data pipeline, which all of its loaders and ingests share."""

import threading
from typing import Any

#: How long the actors wait for another loader, once the last has closed.
IDLE_SECONDS = 20
#: The same for actors that reserve CPUs, which someone else may be waiting for.
RESERVED_IDLE_SECONDS = 3

_lock = threading.Lock()
#: By node and Ray job, which a new `ray.init` changes, and by the CPUs that each actor reserves.
_dispatchers: dict[tuple[str, str, float], Any] = {}


def dispatcher(cpus_per_actor: float) -> Any:
    """The handle of the pipeline's dispatcher. It may have ended; `discard` it then."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from raydata.core.cluster.dispatcher import RaydataDispatcher

    context = ray.get_runtime_context()
    key = context.get_node_id(), context.get_job_id(), cpus_per_actor
    with _lock:
        if key not in _dispatchers:
            actor = ray.remote(RaydataDispatcher).options(
                num_cpus=0,
                enable_task_events=False,
                max_concurrency=1_000_000,  # every ticket that is read ahead is a waiting call
                scheduling_strategy=NodeAffinitySchedulingStrategy(key[0], soft=False),
            )
            idle_seconds = RESERVED_IDLE_SECONDS if cpus_per_actor else IDLE_SECONDS
            _dispatchers[key] = actor.remote(cpus_per_actor, idle_seconds)
        return _dispatchers[key]


def discard(handle: Any) -> None:
    """End a pipeline, so that the next to ask gets a new one."""
    import ray

    with _lock:
        for key in [key for key, known in _dispatchers.items() if known is handle]:
            del _dispatchers[key]
    ray.kill(handle)


def stop() -> None:
    """End this process's actors now. A loader that is still open starts new ones."""
    import ray

    if ray.is_initialized():
        context = ray.get_runtime_context()
        for key, handle in list(_dispatchers.items()):
            if key[:2] == (context.get_node_id(), context.get_job_id()):
                discard(handle)
