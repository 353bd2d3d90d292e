"""Which part each node belongs to."""

import functools
import os
import tempfile
from typing import NotRequired, TypedDict

import numpy as np

from raydata.core.arrays import offsets_of
from raydata.core.errors import ConfigError
from raydata.core.order.hashing import mix, unit
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.graph import Chunks, Graph, put_rows
from raydata.kinds.graphs.partition import native
from raydata.kinds.graphs.partition.adjacency import Adjacency, AdjacencyBuilder, Slice
from raydata.kinds.graphs.partition.balance import (
    TOLERANCE,
    Balancer,
    propose,
    sizes_of,
    waves,
    within,
)

#: Up to here KaMinPar takes a second or so even on one thread with its slower preset.
_SMALL_ARCS = 1_000_000
#: That preset's local search looks at all of a hub's edges whenever one of its neighbours moves. So
#: it is used only while the squares of the hubs' degrees add up to a few seconds of work.
_HUB_DEGREE = 1000
_MAX_HUB_WORK = 10**8
_CLUSTER_ROUNDS = 5
#: A cluster holds at most this fraction of a part, which leaves METIS room to balance.
_CLUSTER_FRACTION = 1 / 16
_MIN_COARSE_ARCS = 200_000
#: Estimated peak bytes for each arc and each node. The benchmark's graph, at 50 arcs a node, takes
#: about 18 for an arc in all with KaMinPar, and 97 with METIS behind PyG.
_BYTES = {"kaminpar": (24, 200), "metis": (100, 300)}


class MemoryEstimate(TypedDict):
    method: str
    needs_bytes: int
    limit_bytes: int


class MethodChoice(TypedDict):
    method: str
    #: What `auto` went by.
    estimate: NotRequired[MemoryEstimate]


class Assigned(MethodChoice):
    #: The part of each node, with node types one after another.
    assignment: Chunks


def require_partitioner(config: GraphConfig) -> None:
    """Refuse a method that cannot run here, before any work is done."""
    method = "recursive" if config.recursive else config.method
    if method in native.PACKAGES and not native.installed(method):
        raise ConfigError(
            f"`method: {method}` needs the package {native.PACKAGES[method]}, which is not "
            "installed here. Install it, or use `method: auto`."
        )
    needs_any = method in ("auto", "streaming") and config.assignment is None
    if needs_any and not any(map(native.installed, native.PACKAGES)):
        raise ConfigError("No partitioner is installed. Run `pip install kaminpar` or `pymetis`.")


def with_balance(config: GraphConfig, graph: Graph) -> GraphConfig:
    """A rank can only keep to its own parts if they have about equally many seeds."""
    if config.locality == "none" or graph.seeds_are_edges or "balance_train" in config.given():
        return config
    return config.model_copy(update={"balance_train": True})


def assign(config: GraphConfig, graph: Graph, run: Ingestion) -> Assigned:
    nodes = int(graph.node_offsets[-1])
    parts = config.num_parts
    method: str = "recursive" if config.recursive else config.method
    train = _train_mask(graph) if config.balance_train else None
    choice = MethodChoice(method=method)
    if method == "random" or parts in (1, nodes):
        assignment = _at_random(nodes, parts, config.seed, train)
    else:
        with run.scratch() as folder:
            builder = AdjacencyBuilder(run, folder, config.chunk_edges)
            with run.progress.stage("clean"):
                adjacency = builder.clean(graph)
            choice = _choose_method(config, method, adjacency, run)
            method = choice["method"]
            with run.progress.stage("assign"):
                assignment = _partition(config, method, builder, adjacency, run)
            with run.progress.stage("balance"):
                balancer = Balancer(run, adjacency, assignment, parts, train)
                if balancer.balance() or method == "streaming":
                    balancer.refine(rounds=8 if method == "streaming" else 2)
    return {**choice, "assignment": put_rows(run.shards, [assignment])}


def _train_mask(graph: Graph) -> np.ndarray:
    if graph.seeds_are_edges:
        raise ConfigError("`balance_train` balances nodes, and the seeds are edges. Remove it.")
    mask = np.zeros(graph.node_offsets[-1], bool)
    mask[graph.split("train") + graph.node_offsets[graph.seeds["type"]]] = True
    return mask


def _at_random(nodes: int, parts: int, seed: int, train: np.ndarray | None) -> np.ndarray:
    order = np.random.default_rng(seed).permutation(nodes)
    if train is not None:
        order = order[np.argsort(train[order], kind="stable")]
    assignment = np.empty(nodes, np.int32)
    assignment[order] = np.arange(nodes) % parts
    return assignment


def _memory_bytes(run: Ingestion) -> int:
    if run.is_on_this_machine:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 2 // 3
    import ray

    return int(max(node["Resources"].get("memory", 0) for node in ray.nodes() if node["Alive"]))


def _choose_method(
    config: GraphConfig, method: str, adjacency: Adjacency, run: Ingestion
) -> MethodChoice:
    if method != "auto":
        return {"method": method}
    method = "kaminpar" if native.installed("kaminpar") else "metis"
    arc_bytes, node_bytes = _BYTES[method]
    needed = arc_bytes * adjacency.arcs + node_bytes * adjacency.nodes
    limit = config.memory_limit_bytes or _memory_bytes(run)
    estimate = MemoryEstimate(method=method, needs_bytes=needed, limit_bytes=limit)
    return {"method": method if needed <= limit else "streaming", "estimate": estimate}


def _partition(
    config: GraphConfig,
    method: str,
    builder: AdjacencyBuilder,
    adjacency: Adjacency,
    run: Ingestion,
) -> np.ndarray:
    if not adjacency.arcs:
        return _at_random(adjacency.nodes, config.num_parts, config.seed, None)
    if method == "streaming":
        return _partition_streaming(run, builder, adjacency, config.num_parts, config.seed)
    work = functools.partial(_in_one_process, method, config.num_parts, config.seed, config.threads)
    return np.array(next(run.each(work, [adjacency])))


def _in_one_process(
    method: str, parts: int, seed: int, threads: int | None, adjacency: Adjacency
) -> np.ndarray:
    degrees = np.concatenate([np.diff(nodes.read()["indptr"]) for nodes in adjacency.slices])
    with tempfile.NamedTemporaryFile(prefix="raydata-", suffix=".parhip") as file:
        indices = (nodes.read()["indices"] for nodes in adjacency.slices)
        native.write_parhip(file, offsets_of(degrees), indices)
        if method != "kaminpar":
            return native.call("metis_from_file", file.name, parts, seed, method == "recursive")
        threads = threads or (1 if adjacency.arcs <= _SMALL_ARCS else os.cpu_count())
        preset, excess = _preset(degrees, parts)
        return native.call("kaminpar", file.name, parts, seed, threads, preset, excess)


def _preset(degrees: np.ndarray, parts: int) -> tuple[str, float]:
    """KaMinPar's preset, and by how much a part may exceed the mean."""
    if degrees.sum() > _SMALL_ARCS:
        # KaMinPar bounds only the largest part. If all but one are that large, the last is short
        # by all of their excess, and mending that takes passes over every edge.
        return "fast", max(TOLERANCE / parts, 0.002)
    hub_work = np.square(degrees[degrees > _HUB_DEGREE]).sum()
    return "eco" if hub_work <= _MAX_HUB_WORK else "default", 0.01


def _partition_streaming(
    run: Ingestion, builder: AdjacencyBuilder, adjacency: Adjacency, parts: int, seed: int
) -> np.ndarray:
    """Partition in memory that grows with the nodes and not with the edges.

    Label propagation over slices on disk joins nodes into small clusters, and the graph is
    contracted until its edges are about as few as the first graph's nodes. METIS cuts that one, or
    KaMinPar where METIS is not installed.
    """
    budget = max(_MIN_COARSE_ARCS, adjacency.nodes)
    largest = max(1, int(adjacency.nodes / parts * _CLUSTER_FRACTION))
    weights = np.ones(adjacency.nodes, np.int64)
    places = np.arange(adjacency.nodes, dtype=np.int32)
    while adjacency.arcs > budget:
        clusters = _cluster(run, adjacency, weights, largest, seed)
        count = int(clusters.max()) + 1
        if count > 0.95 * adjacency.nodes:
            break
        adjacency = builder.contract(adjacency, clusters, count)
        weights = sizes_of(clusters, weights, count)
        places = clusters[places]
    cut = functools.partial(_cut_coarse, weights, budget, parts, seed)
    (coarse,) = run.each(cut, [adjacency])
    return np.asarray(coarse[places])


def _cluster(
    run: Ingestion, adjacency: Adjacency, weights: np.ndarray, largest: int, seed: int
) -> np.ndarray:
    """The cluster of each node, numbered from 0."""
    labels = np.arange(adjacency.nodes, dtype=np.int32)
    for turn in range(_CLUSTER_ROUNDS):
        moved = 0
        for number, wave in enumerate(waves(adjacency)):
            room = largest - sizes_of(labels, weights, len(labels))
            moves = propose(run, wave, labels, room > 0, seed, turn, number)
            moves = moves.only(moves.gain > 0).best_first()
            moves = moves.only(within(moves.to, weights[moves.nodes], room))
            labels[moves.nodes] = moves.to
            moved += len(moves.nodes)
        if moved < len(labels) // 50:
            break
    used = np.bincount(labels) > 0
    return np.asarray((np.cumsum(used, dtype=np.int32) - 1)[labels])


def _thinned(nodes: Slice, rate: float) -> tuple[np.ndarray, ...]:
    """Keeps an edge with a chance of `rate` for each unit of weight, in both directions or none."""
    sources, targets, weights = nodes.pairs()
    draws = unit(mix(np.minimum(sources, targets), np.maximum(sources, targets)))
    kept = draws < weights * rate
    return sources[kept], targets[kept], np.maximum(weights[kept], round(1 / rate))


def _cut_coarse(
    weights: np.ndarray, budget: int, parts: int, seed: int, adjacency: Adjacency
) -> np.ndarray:
    rate = 1.0
    if adjacency.arcs > budget:  # clustering stalled, as it does on a graph with no communities
        rate = budget / sum(int(nodes.pairs()[2].sum()) for nodes in adjacency.slices)
    kept = (_thinned(nodes, rate) for nodes in adjacency.slices)
    sources, targets, links = map(np.concatenate, zip(*kept, strict=True))
    indptr = offsets_of(np.bincount(sources, minlength=len(weights)))
    if not native.installed("metis"):
        return native.call("weighted_kaminpar", indptr, targets, parts, seed, weights, links)
    return native.call("metis", indptr, targets, parts, seed, False, weights, links)
