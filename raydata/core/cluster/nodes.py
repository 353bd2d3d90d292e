"""The nodes of a cluster: which of them work, and what they can see."""

import contextlib
import itertools
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from raydata.core.cluster import launchers, runtime
from raydata.core.errors import ConfigError, InputError, RunError
from raydata.core.io import storage


class Nodes(NamedTuple):
    """A number of nodes that each have these resources."""

    cpus: float
    gpus: float
    number: int = 1


def _alive() -> dict[str, dict[str, float]]:
    """The resources of each live node, by its id."""
    import ray

    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def capacity() -> list[Nodes]:
    """The nodes that are up."""
    return [
        Nodes(resources.get("CPU", 0), resources.get("GPU", 0)) for resources in _alive().values()
    ]


def can_grow() -> bool:
    """Whether nodes may yet come. Ray does not say if a cluster has an autoscaler."""
    return not runtime.is_own_ray()


def wait_for(bundles: list[dict[str, float]], purpose: str) -> bool:
    """Whether the nodes can hold these bundles of resources, busy or not.

    If they cannot, and the cluster may grow, this asks for them and waits until a deadline.
    """
    from ray.util.placement_group import placement_group, remove_placement_group

    if _hold(bundles) or not can_grow():
        return _hold(bundles)
    seconds = wait_seconds()
    wanted = sum(map(Counter, bundles), Counter[str]())
    print(
        f"Waiting up to {seconds:g} s (RAYDATA_WAIT_SECONDS) for the cluster to add "
        f"{' and '.join(f'{amount:g} {name}' for name, amount in wanted.items())}, for {purpose}.",
        file=sys.stderr,
        flush=True,
    )
    # Every autoscaler serves a pending placement group, and Ray withdraws it if this job dies.
    demand = placement_group(bundles)
    deadline = time.monotonic() + seconds
    try:
        while not _hold(bundles) and time.monotonic() < deadline:
            time.sleep(0.5)
    finally:
        remove_placement_group(demand)
    return _hold(bundles)


def wait_seconds() -> float:
    """How long to wait for resources before giving up."""
    text = os.environ.get("RAYDATA_WAIT_SECONDS", "600")
    try:
        return float(text)
    except ValueError as error:
        raise ConfigError(f"RAYDATA_WAIT_SECONDS={text} is no number. Write it as 600.") from error


def _hold(bundles: list[dict[str, float]]) -> bool:
    rooms = [Counter(resources) for resources in _alive().values()]
    for bundle in bundles:
        for room in rooms:
            if all(room[name] + 1e-6 >= amount for name, amount in bundle.items()):
                room.subtract(bundle)
                break
        else:
            return False
    return True


def cluster_cpus() -> int:
    """The CPUs that there are now. If there are none, this waits for the autoscaler's first."""
    runtime.ensure_ray()
    if not any(node.cpus for node in capacity()) and not wait_for([{"CPU": 1}], "raydata's work"):
        raise RunError(
            "The Ray cluster has no CPUs. Add a worker node; `ray status` says what its "
            "autoscaler is doing. If nodes are slow to start, raise RAYDATA_WAIT_SECONDS."
        )
    return max(1, int(sum(node.cpus for node in capacity())))


def has_a_free_cpu() -> bool:
    import ray

    return bool(ray.available_resources().get("CPU", 0) >= 1)


def cpus_for_a_task() -> int:
    """What a short task reserves. A caller that is itself a task or a trial may hold every CPU."""
    # A Ray that serves one process has no one to share with, but for a sweep's waiting workers.
    if runtime.is_left_to_raydata() and launchers.current_launch() is None:
        return 0
    return int(has_a_free_cpu())


def default_actors(rank: int, world_size: int) -> int:
    """A rank's part of the CPUs, which it divides with the ranks that use the same Ray."""
    cpus = cluster_cpus()
    launch = launchers.current_launch()
    if launch is not None and runtime.is_own_ray():
        local_size = launch.local_size or launchers.ranks_here(launch.name) or world_size
        world_size = min(world_size, local_size)
    each, spare = divmod(cpus, world_size)
    return max(1, each + 1 if rank % world_size < spare else each)


def works_here() -> bool:
    import ray

    return bool(_alive()[ray.get_runtime_context().get_node_id()].get("CPU"))


def off_the_head() -> dict[str, Any]:
    """Options that keep work which reserves no CPU away from the nodes that offer none."""
    idle = ",".join(node for node, resources in _alive().items() if not resources.get("CPU"))
    return {"label_selector": {"ray.io/node-id": f"!in({idle})"}} if idle else {}


def places(actors: int, rank: int, *, reserved: bool) -> list[str | None]:
    """A node for each of a rank's actors, by the nodes' CPUs. None leaves the choice to Ray.

    Ray itself puts an actor that reserves nothing on a node at random, even on a head and even
    with a soft affinity. Each rank starts where the one before it ended.
    """
    if reserved:
        return [None] * actors
    alive = _alive()
    if len(alive) == 1:
        return [None] * actors
    cpus = {node: math.ceil(resources.get("CPU", 0)) for node, resources in alive.items()}
    turns = sorted(
        ((at + 0.5) / count, node) for node, count in cpus.items() for at in range(count)
    )
    nodes = itertools.cycle(node for _, node in turns)
    return list(itertools.islice(nodes, rank * actors, (rank + 1) * actors))


def _unseen(paths: list[str]) -> list[str]:
    return [path for path in paths if not os.path.exists(path)]


def require_shared(uris: Iterable[str]) -> None:
    """Make sure that every other working node sees the local paths that this one sees."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    paths = [uri for uri in uris if storage.is_local(uri) and os.path.exists(uri)]
    here = ray.get_runtime_context().get_node_id()
    looks = {}
    for node, resources in _alive().items():
        if paths and node != here and resources.get("CPU"):
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            looks[node] = (
                ray.remote(_unseen).options(num_cpus=0, scheduling_strategy=there).remote(paths)
            )
    for node, look in looks.items():
        with contextlib.suppress(ray.exceptions.RayError):  # a node that has just gone needs none
            if unseen := ray.get(look):
                raise InputError(
                    f"Node {node[:8]} cannot see {unseen[0]}. On a cluster, inputs and outputs "
                    "must be on shared storage: an s3:// or gs:// URI, or a mount on every node."
                )
