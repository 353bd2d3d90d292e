"""Which part each node belongs to."""

import functools
import os
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from raydata.core.arrays import offsets_of
from raydata.core.errors import ConfigError, InputError
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.graphs import native, streaming
from raydata.kinds.graphs.adjacency import Adjacency, Builder
from raydata.kinds.graphs.balance import TOLERANCE, Balancer
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.feeds import Feed
from raydata.kinds.graphs.graph import Graph
from raydata.kinds.graphs.inputs import whole_file
from raydata.kinds.graphs.rows import put_rows

OPTIONS = {"num_parts", "method", "recursive", "balance_train", "seed", "threads"}
#: Up to here KaMinPar takes a second or so even on one thread with its slower preset.
_SMALL_ARCS = 1_000_000
#: That preset's local search looks at all of a hub's edges whenever one of its neighbours moves. So
#: it is used only while the squares of the hubs' degrees add up to a few seconds of work.
_HUB_DEGREE = 1000
_MAX_HUB_WORK = 10**8
#: Estimated peak bytes for each arc and each node. The benchmark's graph, at 50 arcs a node, takes
#: about 18 for an arc in all with KaMinPar, and 97 with METIS behind PyG.
_BYTES = {"kaminpar": (24, 200), "metis": (100, 300)}


def given_feeds(config: GraphConfig, names: list[str], run: Ingestion) -> list[Feed]:
    value = config.assignment
    if isinstance(value, Mapping) and value.keys() != set(names):
        raise ConfigError(f"`assignment` needs one entry for each of {', '.join(names)}.")
    values = [value[name] for name in names] if isinstance(value, Mapping) else [value]
    return [whole_file("y", one, "assignment", run) for one in values if one is not None]


def read_given(feeds: list[Feed], nodes: int, parts: int, run: Ingestion) -> np.ndarray:
    segments = (segment for feed in feeds for segment in feed.segments(run))
    blocks = [np.ravel(batch.columns["y"]) for segment in segments for batch in segment.read()]
    given = np.concatenate(blocks) if blocks else np.zeros(0)
    if len(given) != nodes:
        raise InputError(
            f"{feeds[0].name} assigns {len(given):,} nodes, and the graph has {nodes:,}. "
            "Give one part for each."
        )
    if len(wrong := np.flatnonzero(~np.isin(given, np.arange(parts)))):
        raise InputError(
            f"{feeds[0].name} puts node {wrong[0]} in part {given[wrong[0]]}, and num_parts="
            f"{parts} allows 0 to {parts - 1}. Fix one of them."
        )
    return given.astype(np.int32)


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


def assign(config: GraphConfig, graph: Graph, run: Ingestion) -> dict[str, Any]:
    nodes = int(graph.node_offsets[-1])
    parts = config.num_parts
    method = "recursive" if config.recursive else config.method
    train = _train_mask(graph) if config.balance_train else None
    facts: dict[str, Any] = {"method": method}
    if method == "random" or parts in (1, nodes):
        assignment = _at_random(nodes, parts, config.seed, train)
    else:
        with run.scratch() as folder:
            builder = Builder(run, folder, config.chunk_edges)
            with run.progress.stage("clean"):
                adjacency = builder.clean(graph)
            facts = _choose(config, method, adjacency, run)
            with run.progress.stage("assign"):
                assignment = _partition(config, facts["method"], builder, adjacency, run)
            with run.progress.stage("balance"):
                balancer = Balancer(run, adjacency, assignment, parts, train)
                if balancer.balance() or facts["method"] == "streaming":
                    balancer.refine(rounds=8 if facts["method"] == "streaming" else 2)
    return facts | {"assignment": put_rows(run.shards, [assignment])}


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
    if not run.workers:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 2 // 3
    import ray

    return int(max(node["Resources"].get("memory", 0) for node in ray.nodes() if node["Alive"]))


def _choose(
    config: GraphConfig, method: str, adjacency: Adjacency, run: Ingestion
) -> dict[str, Any]:
    if method != "auto":
        return {"method": method}
    method = "kaminpar" if native.installed("kaminpar") else "metis"
    needed = _BYTES[method][0] * adjacency.arcs + _BYTES[method][1] * adjacency.nodes
    limit = config.memory_limit_bytes or _memory_bytes(run)
    estimate = {"method": method, "needs_bytes": needed, "limit_bytes": limit}
    return {"method": method if needed <= limit else "streaming", "estimate": estimate}


def _partition(
    config: GraphConfig, method: str, builder: Builder, adjacency: Adjacency, run: Ingestion
) -> np.ndarray:
    if not adjacency.arcs:
        return _at_random(adjacency.nodes, config.num_parts, config.seed, None)
    if method == "streaming":
        return streaming.partition(run, builder, adjacency, config.num_parts, config.seed)
    work = functools.partial(_in_one_process, method, config.num_parts, config.seed, config.threads)
    return np.array(next(run.each(work, [adjacency])))


def _in_one_process(
    method: str, parts: int, seed: int, threads: int | None, adjacency: Adjacency
) -> np.ndarray:
    degrees = np.concatenate([np.diff(one.read()["indptr"]) for one in adjacency.slices])
    with tempfile.NamedTemporaryFile(prefix="raydata-", suffix=".parhip") as file:
        indices = (one.read()["indices"] for one in adjacency.slices)
        native.write_parhip(file, offsets_of(degrees), indices)
        if method != "kaminpar":
            return native.call("metis_from_file", file.name, parts, seed, method == "recursive")
        threads = threads or (1 if adjacency.arcs <= _SMALL_ARCS else os.cpu_count())
        return native.call("kaminpar", file.name, parts, seed, threads, *_preset(degrees, parts))


def _preset(degrees: np.ndarray, parts: int) -> tuple[str, float]:
    """KaMinPar's preset, and by how much a part may exceed the mean."""
    if degrees.sum() > _SMALL_ARCS:
        # KaMinPar bounds only the largest part. If all but one are that large, the last is short
        # by all of their excess, and mending that takes passes over every edge.
        return "fast", max(TOLERANCE / parts, 0.002)
    hub_work = np.square(degrees[degrees > _HUB_DEGREE]).sum()
    return "eco" if hub_work <= _MAX_HUB_WORK else "default", 0.01
