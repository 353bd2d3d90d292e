"""The nodes of a cluster: which of them work, and what they can see."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from raydata.core.cluster.runtime import ensure_ray
from raydata.core.errors import InputError, RunError
from raydata.core.io import storage

_UNBOUNDED = 1000


class Nodes(NamedTuple):
    cpus: float
    gpus: float
    number: int = 1


def _alive() -> dict[str, dict[str, float]]:
    import ray

    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def autoscaler_limits() -> list[Nodes]:
    """What an autoscaler may start. Empty if there is none."""
    from ray._private.state import state

    return [
        Nodes(
            group.resources.get("CPU", 0),
            group.resources.get("GPU", 0),
            _UNBOUNDED if group.max_count < 0 else group.max_count,
        )
        for group in getattr(state.get_cluster_config(), "node_group_configs", ())
    ]


def capacity() -> list[Nodes]:
    now = [Nodes(own.get("CPU", 0), own.get("GPU", 0)) for own in _alive().values()]
    return autoscaler_limits() or now


def cluster_cpus() -> int:
    """The CPUs that there are now. If there are none, this waits for the autoscaler's first."""
    import ray

    ensure_ray()
    if not ray.cluster_resources().get("CPU"):
        if not any(nodes.cpus and nodes.number for nodes in autoscaler_limits()):
            raise RunError("The Ray cluster has no CPUs. Add a worker node.")
        ray.get(ray.remote(_unseen).options(num_cpus=1).remote([]))
    return max(1, int(ray.cluster_resources().get("CPU", 0)))


def works_here() -> bool:
    import ray

    return bool(_alive()[ray.get_runtime_context().get_node_id()].get("CPU"))


def off_the_head() -> dict[str, Any]:
    """Options that keep work which reserves no CPU away from the nodes that offer none."""
    idle = ",".join(node for node, own in _alive().items() if not own.get("CPU"))
    return {"label_selector": {"ray.io/node-id": f"!in({idle})"}} if idle else {}


def in_turn(first: int) -> Callable[[], dict[str, Any]] | None:
    """Options for one actor after another, which spread them over the nodes by their CPUs.

    Ray itself puts an actor that reserves nothing on a node at random, even on a head and even
    with a soft affinity. The places start at `first`, so that each rank's pool fills its own.
    """
    if len(alive := _alive()) == 1:
        return None
    cpus = {node: math.ceil(own.get("CPU", 0)) for node, own in alive.items()}
    places = sorted(
        ((at + 0.5) / count, node) for node, count in cpus.items() for at in range(count)
    )
    nodes = itertools.islice(itertools.cycle(node for _, node in places), first, None)
    # For a node that has gone by then.
    otherwise: list[dict[str, Any]] = [{"label_selector": {}} | off_the_head()]
    return lambda: {
        "label_selector": {"ray.io/node-id": next(nodes)},
        "fallback_strategy": otherwise,
    }


def _unseen(paths: list[str]) -> list[str]:
    return [path for path in paths if not os.path.exists(path)]


def require_shared(uris: Iterable[str]) -> None:
    """Make sure that every other working node sees the local paths that this one sees."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    paths = [uri for uri in uris if storage.is_local(uri) and os.path.exists(uri)]
    here, looks = ray.get_runtime_context().get_node_id(), {}
    for node, own in _alive().items() if paths else ():
        if node != here and own.get("CPU"):
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            looks[node] = (
                ray.remote(_unseen).options(num_cpus=0, scheduling_strategy=there).remote(paths)
            )
    for node, found in looks.items():
        with contextlib.suppress(ray.exceptions.RayError):  # a node that has just gone needs none
            if unseen := ray.get(found):
                raise InputError(
                    f"Node {node[:8]} cannot see {unseen[0]}. On a cluster, inputs and outputs "
                    "must be on shared storage: an s3:// or gs:// URI, or a mount on every node."
                )
