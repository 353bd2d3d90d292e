"""Ingest of the `graph` kind: read, assign, then gather and export each part."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from raydata.core.errors import ConfigError
from raydata.core.order.hashing import digest
from raydata.core.store import id_copies
from raydata.core.store.base import Built
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards
from raydata.kinds.graphs import export, inputs
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.feeds import Feed
from raydata.kinds.graphs.graph import Graph, GraphContent, Rows, StoredGraph, put_rows, row_count
from raydata.kinds.graphs.inputs import GraphInput
from raydata.kinds.graphs.loading import Loading
from raydata.kinds.graphs.numbering import Numbering, id_maps
from raydata.kinds.graphs.partition import assign, parts
from raydata.kinds.graphs.seeds import SeedChoice, choose_seeds, split_seeds
from raydata.kinds.graphs.survey import Survey

#: The report counts edges between every two parts up to this many parts.
_MAX_MATRIX_PARTS = 256


def require_one_rule(config: GraphConfig, graph: Graph) -> None:
    timed = "time" in graph.seed_type and config.temporal_strategy == "last"
    if timed and any("weight" in edges for edges in graph.edges):
        raise ConfigError(
            "`temporal_strategy: last` takes the latest neighbours, whatever their weights. Remove "
            "it, or the weights."
        )


def build(config: GraphConfig, run: Ingestion) -> Built[GraphContent]:
    assign.require_partitioner(config)
    if config.keep_ids and config.assignment is not None:
        raise ConfigError(
            "An `assignment` goes by the nodes' order, which `keep_ids` changes. Remove one."
        )
    given = describe(config, run)
    run.will_read(given.files)
    choice = choose_seeds(config, given)
    ready = inputs.assignment_feeds(config, [nodes.name for nodes in given.nodes], run)
    options = config.model_dump(include={"chunk_edges", "fold_case", "allow_rounding"})
    key = [given.key, dataclasses.asdict(choice), options]
    previous = run.previous(config.kind, needed=config.keep_ids)
    before = Graph(Shards(run.uri), previous["content"]["graph"]) if previous else None
    if before and config.keep_ids:
        id_copies.restore(run.shards, id_maps(before))
    kept = Numbering(before if config.keep_ids else None)
    load = functools.partial(_load, config, given, choice, ready, kept, run)
    loaded = run.remember("graph", key + kept.key, load, version=2)
    graph = Graph(run.shards, loaded["graph"])
    if config.keep_ids:
        id_copies.save(run.shards, id_maps(graph))
    Numbering(before).warn_of_moves(graph, run)
    require_one_rule(config, graph)
    links = _find_links(config, graph, run) if graph.seeds_are_edges else None
    nodes = int(graph.node_offsets[-1])
    assigned: assign.Assigned
    if (assignment := _check_parts(config, nodes, ready, run)) is not None:
        assigned = {"method": "given", "assignment": put_rows(run.shards, [assignment])}
    else:
        config = assign.with_balance(config, graph)
        options = config.model_dump(include=assign.OPTIONS | {"memory_limit_bytes"})
        ends = [[edges["name"], edges["ends"]] for edges in graph.edges]
        key = [graph.node_offsets.tolist(), ends, config.balance_train and graph.seeds, options]
        assigned = run.remember(
            "assignment", key, lambda: assign.assign(config, graph, run), version=1
        )
    if "estimate" in assigned:
        run.show_guess(f"method: {assigned['method']}, by what is installed and fits in memory")
    assignment = Rows(run.shards, assigned["assignment"]).read()
    rankings = parts.put_rankings(graph, assignment, config.num_parts)
    written = export.write_parts(config, graph, rankings, run)
    content = GraphContent(
        graph=graph.json, rankings=rankings, parts=[part["blocks"] for part in written]
    )
    content_id = digest(content)  # the rest follows from this, and from the options
    if config.locality == "parts" or config.mirror_relations is not None:
        content_id = digest(content_id, config.locality, config.mirror_relations)
    if links:
        content["links"] = links
    if config.locality == "parts":
        by_type = zip(*(part["features"] for part in written), strict=True)
        content["features_by_part"] = [list(itertools.chain(*own)) for own in by_type]
        _check_locality(graph, assignment, config.num_parts, run)
    partition: dict[str, Any] = _measure(graph, assignment, written) | {
        key: value for key, value in assigned.items() if key != "assignment"
    }
    return Built(
        content=content,
        content_id=content_id,
        splits={split: row_count(chunks) for split, chunks in graph.seeds["splits"].items()},
        rows=graph.seed_type["count"] if graph.seeds_are_edges else nodes,
        sources=given.files + [file for feed in ready for file in feed.files],
        counts={"nodes": nodes, "edges": int(graph.edge_offsets[-1]), "parts": config.num_parts}
        | {name: partition[name] for name in ("cut_edges", "balance", "halo_nodes")},
        details={"partition": partition, "detected": loaded["detected"]},
    )


def describe(config: GraphConfig, run: Ingestion) -> GraphInput:
    if config.dataset:
        from raydata.kinds.graphs import datasets

        return datasets.describe(config, run)
    if config.edges:
        return inputs.from_files(config, run)
    return inputs.from_pyg(config.data, config.weight_column, run)


def _find_links(config: GraphConfig, graph: Graph, run: Ingestion) -> Shard:
    named = config.mirror_relations
    task = Task([graph.json, named], (graph.json, named))
    (found,) = run.map("links", _put_links, [task], version=1, runner="tasks")
    seeds = graph.seed_type["name"][1]
    for name in found["mirrors"]:
        if named is None and name != f"rev_{seeds}":
            run.show_guess(f"{name!r} mirrors {seeds!r}, so held-out edges are hidden in it too")
    for name in found["suspects"]:
        run.warn(
            f"most {seeds!r} edges have a mirror in {name!r}, which may give them away; set "
            f"`mirror_relations` to [{name}] to hide those too, or to []"
        )
    file: Shard = found["file"]
    return file


def _put_links(shards: Shards, job: tuple[StoredGraph, Sequence[str] | None]) -> dict[str, Any]:
    from raydata.kinds.graphs.sample.links import find_links

    arrays, mirrors, suspects = find_links(Graph(shards, job[0]), job[1])
    return {"file": shards.put_arrays(**arrays), "mirrors": mirrors, "suspects": suspects}


def _train_by_part(graph: Graph, assignment: np.ndarray, count: int) -> np.ndarray:
    number = graph.seeds["type"]
    seeds = graph.split("train")
    if graph.seeds_are_edges:
        number = graph.ends_of(graph.seed_type)[1]
        seeds = graph.rows(graph.seed_type, "ends").take(seeds)[:, 1]
    return np.bincount(graph.by_type(assignment)[number][seeds], minlength=count)


def _check_locality(graph: Graph, assignment: np.ndarray, count: int, run: Ingestion) -> None:
    sizes = _train_by_part(graph, assignment, count)
    if sizes.min() < 0.9 * sizes.mean():
        remedy = "" if graph.seeds_are_edges else "`balance_train`, "
        run.warn(
            f"the parts have {sizes.min():,} to {sizes.max():,} training seeds, so a rank may take "
            f"as few as {sizes.min() / sizes.mean():.0%} of its seeds from its own; {remedy}fewer "
            "parts or an `assignment` can even that out"
        )


def _check_parts(
    config: GraphConfig, nodes: int, ready: list[Feed], run: Ingestion
) -> np.ndarray | None:
    """Returns the assignment, if one was given."""
    if config.num_parts > nodes:
        raise ConfigError(
            f"num_parts={config.num_parts} is more than the graph's {nodes:,} nodes; "
            f"use at most {nodes}."
        )
    return inputs.read_assignment(ready, nodes, config.num_parts, run) if ready else None


def _load(
    config: GraphConfig,
    given: GraphInput,
    choice: SeedChoice,
    ready: list[Feed],
    kept: Numbering,
    run: Ingestion,
) -> dict[str, Any]:
    survey = Survey(given, run, config, kept)
    _check_parts(config, survey.node_count, ready, run)
    loading = Loading(survey, run, config.chunk_edges)
    nodes = [loading.nodes(entry) for entry in given.nodes]
    found = [loading.edges(entry) for entry in given.edges]
    edges = [own[0] for own in found] + [mirrors for own in found for mirrors in own[1:]]
    if len({tuple(one["name"]) for one in edges}) < len(edges):
        raise ConfigError("`add_reverse` makes an edge type that is given too. Remove one.")
    owner = (edges if choice.of == "edges" else nodes)[choice.type]
    splits = survey.splits[owner["name"]] if choice.of == "nodes" else {}
    seeds = split_seeds(choice, owner, splits, run)
    return {
        "graph": {"typed": given.typed, "nodes": nodes, "edges": edges, "seeds": seeds},
        "detected": {feed.name: feed.detected for feed in given.feeds if feed.detected},
    }


def _measure(
    graph: Graph, assignment: np.ndarray, written: list[parts.GatheredPart]
) -> dict[str, Any]:
    edges = [sum(part["sources"]) for part in written]
    cut = sum(edges) - sum(part["sources"][number] for number, part in enumerate(written))
    nodes = [part["nodes"] for part in written]
    halos = [part["halo"] for part in written]
    sizes = {"nodes": nodes, "edges": edges, "halo": halos}
    if not graph.seeds_are_edges:
        sizes["train_nodes"] = _train_by_part(graph, assignment, len(written)).tolist()
    small = len(written) <= _MAX_MATRIX_PARTS
    return {
        "cut_edges": cut,
        "cut_fraction": cut / sum(edges),
        "balance": round(max(nodes) * len(nodes) / sum(nodes), 4),
        "halo_nodes": sum(halos),
        "per_part": sizes,
        "edges_from_part": [part["sources"] for part in written] if small else None,
    }
