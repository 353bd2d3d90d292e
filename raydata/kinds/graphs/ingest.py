"""Ingest of the `graph` kind: read, assign, then gather and export each part."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np

from raydata.core.errors import ConfigError, InputError
from raydata.core.order.hashing import digest
from raydata.core.store.base import Built
from raydata.core.store.ingestion import Ingestion, Scan, Task
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.versions import Changes
from raydata.kinds.graphs import export, inputs, pyg_inputs
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.graph import (
    Chunks,
    Graph,
    GraphContent,
    Rows,
    StoredGraph,
    StoredNodes,
    put_rows,
    row_count,
)
from raydata.kinds.graphs.inputs import GraphInput
from raydata.kinds.graphs.loading import Entry, GraphSurvey, GraphWriter
from raydata.kinds.graphs.memory import (
    EarlierSeeds,
    FeatureColumns,
    GraphMemory,
    SeedMemory,
    numbers_of,
)
from raydata.kinds.graphs.partition import assign, parts
from raydata.kinds.graphs.seeds import (
    SeedChoice,
    SeedPool,
    choose_seeds,
    require_neighbours,
    split_seeds,
)
from raydata.records.edge_checks import require_no_unused_times
from raydata.records.edge_feeds import Feed
from raydata.records.edges import nodes_of
from raydata.records.numbering import LastingNumbers, ingest_keys
from raydata.records.value_checks import listed

#: The report counts edges between every two parts up to this many parts.
_MAX_MATRIX_PARTS = 256


def require_one_rule(config: GraphConfig, graph: Graph) -> None:
    timed = "time" in graph.seed_type and config.temporal_strategy == "last"
    if timed and any("weight" in edges for edges in graph.edges):
        raise ConfigError(
            "`temporal_strategy: last` takes the latest neighbours, whatever their weights. Remove "
            "it, or the weights."
        )
    if config.num_negatives and graph.seed_type.get("has_negatives"):
        raise ConfigError(
            "`edge_label` has zeros, so the pairs of `edge_label_index` have their negatives "
            "already. Remove `num_negatives`, or those pairs."
        )


def build(config: GraphConfig, run: Ingestion) -> Built[GraphContent]:
    assign.require_partitioner(config)
    source = describe(config, run)
    run.will_read(source.files)
    choice = choose_seeds(config, source)
    assignment_feeds = inputs.assignment_feeds(config, [nodes.name for nodes in source.nodes], run)
    loaded, memory, changes = _load_once(config, source, choice, assignment_feeds, run)
    graph = Graph(run.shards, loaded["graph"])
    require_one_rule(config, graph)
    require_neighbours(config, graph)
    links = _find_links(config, graph, run) if graph.seeds_are_edges else None

    assigned = _assign(config, graph, loaded["row_order"], assignment_feeds, run)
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
        content["links"] = links["file"]
        if links["mirrors"]:
            content_id = digest(content_id, links["mirrors"])
    if config.locality == "parts":
        by_type = zip(*(part["features"] for part in written), strict=True)
        content["features_by_part"] = [list(itertools.chain(*by_part)) for by_part in by_type]
        _check_locality(graph, assignment, config.num_parts, run)

    partition = _measure(graph, assignment, written)
    partition |= {key: value for key, value in assigned.items() if key != "assignment"}
    nodes = int(graph.node_offsets[-1])
    counts = {"nodes": nodes, "edges": int(graph.edge_offsets[-1]), "parts": config.num_parts}
    measures = {name: partition[name] for name in ("cut_edges", "balance", "halo_nodes")}
    return Built(
        content=content,
        content_id=content_id,
        splits={split: row_count(chunks) for split, chunks in graph.seeds["splits"].items()},
        rows=graph.seed_type["count"] if graph.seeds_are_edges else nodes,
        sources=source.files + [file for feed in assignment_feeds for file in feed.files],
        counts={**counts, **measures, **loaded["counts"]},
        details={"partition": partition, "detected": loaded["detected"]},
        memory=memory,
        changes=changes,
    )


def describe(config: GraphConfig, run: Scan) -> GraphInput:
    if config.dataset:
        from raydata.kinds.graphs import datasets

        return datasets.describe(config, run)
    if config.edges:
        return inputs.from_files(config, run)
    return pyg_inputs.from_pyg(config, run)


class _Loaded(TypedDict):
    graph: StoredGraph
    #: For the report: how each table was read, and how many rows were left out.
    detected: dict[str, dict[str, Any]]
    counts: dict[str, int]
    #: As in `GraphSurvey`.
    row_order: dict[str, Chunks]
    seeds: SeedMemory
    features: list[FeatureColumns]
    #: The fields of `Changes`.
    changes: dict[str, Any]


class _LoadedVersion(NamedTuple):
    loaded: _Loaded
    memory: GraphMemory
    changes: Changes | None


def _load_once(
    config: GraphConfig,
    source: GraphInput,
    choice: SeedChoice,
    assignment_feeds: list[Feed],
    run: Ingestion,
) -> _LoadedVersion:
    """Store the graph's arrays and its seeds, unless the same input has a receipt."""
    previous = run.previous(config.kind)
    remembered: GraphMemory | None = previous.get("memory") if previous else None
    keys = ingest_keys(
        [source.key, choice.key, config.stage_key("graph"), config.keep_ids], previous
    )
    shards = Shards(run.uri)  # only to read, so the folder is not yet claimed
    earlier = EarlierSeeds.of(shards, previous, source.defaults)
    before = earlier.graph if config.keep_ids else None
    numbers = None
    if before:
        numbers = remembered["numbers"] if remembered else numbers_of(before)
    renumbering = LastingNumbers(shards, numbers)

    def load() -> _Loaded:
        survey = GraphSurvey(source, config, renumbering, run)
        counts = {name: len(ids) for name, ids in survey.ids.items()}
        _ready_assignment(config, counts, survey.row_order, assignment_feeds, run)  # to check it
        _require_named_times(config, source, choice)
        writer = GraphWriter(survey, renumbering, config.chunk_edges, run)
        nodes = [writer.nodes(entry) for entry in source.nodes]
        edges = _write_edges(source, writer)
        # They stay out of the content, since the same numbers under other names are the same data.
        features = [entry.pop("features", []) for entry in nodes + edges]
        owner = (edges if choice.of == "edges" else nodes)[choice.type]
        members = survey.splits[owner["name"]] if choice.of == "nodes" else {}
        pairs = {}
        for number, entry in enumerate(source.edges):
            if entry.pairs and (choice.of, choice.type) == ("edges", number):
                owner = writer.pairs(entry)
                pairs["pairs"] = owner
            elif entry.pairs:
                run.warn(f"{entry.pairs[0].name} is not kept, since `seed_type` is another type")
        rows = survey.row_order.get(owner["name"]) if choice.of == "nodes" else None
        pool = SeedPool(
            choice=choice,
            owner=owner,
            nodes=cast(list[StoredNodes], nodes),
            earlier=earlier,
            listed=members,
            gone=np.zeros(0, np.int64) if rows is None else np.flatnonzero(rows < 0),
        )
        seeds = {**split_seeds(pool, run), **pairs}
        stored = {"typed": source.typed, "nodes": nodes, "edges": edges, "seeds": seeds}
        graph = cast(StoredGraph, stored)
        if before:
            _require_same_classes(before, graph)
        remember = functools.partial(earlier.remember, choice.splits)
        ((seed_memory, changes),) = run.each(remember, [graph], here=choice.of == "nodes")
        return _Loaded(
            graph=graph,
            detected={feed.name: feed.table.describe() for feed in source.feeds if feed.table},
            counts=survey.tables.counts,
            row_order={
                name: put_rows(run.shards, [order]) for name, order in survey.row_order.items()
            },
            seeds=seed_memory,
            features=features,
            changes=dataclasses.asdict(changes),
        )

    loaded: _Loaded = run.remember("graph", keys["receipt"], load, version=7)
    is_new = remembered is None or remembered["keys"] != keys
    return _LoadedVersion(
        loaded=loaded,
        memory=GraphMemory(
            keys=keys,
            numbers=renumbering.after(numbers_of(loaded["graph"])),
            seeds=loaded["seeds"],
            features=loaded["features"],
        ),
        changes=Changes(**loaded["changes"]) if is_new else None,
    )


def _require_same_classes(before: StoredGraph, now: StoredGraph) -> None:
    """Integer labels are their own numbers, which they lose if text joins them."""
    had_integers = {
        nodes["name"]
        for nodes in before["nodes"]
        if "y" in nodes and "classes" not in nodes and "int" in nodes["y"][0]["dtype"]
    }
    for nodes in now["nodes"]:
        classes = nodes.get("classes", []) if nodes["name"] in had_integers else []
        for number, name in enumerate(classes):
            if name.isdecimal() and int(name) != number:
                raise InputError(
                    f"The labels of the {nodes_of(nodes['name'])} were integers and now have text, "
                    f"so the class {name} would get the number {number}. Write every label as an "
                    "integer, or number them anew with `--fresh`."
                )


def _require_named_times(config: GraphConfig, source: GraphInput, choice: SeedChoice) -> None:
    if not (config.edges and choice.of == "edges" and choice.splits.has_ratios):
        return
    feeds = source.edges[choice.type].feeds
    if feeds[0].table and not any({"time", "split"} & set(feed.roles) for feed in feeds):
        require_no_unused_times(feeds[0].table, config.edges[choice.type].drop_columns)


def _write_edges(source: GraphInput, writer: GraphWriter) -> list[Entry]:
    """The types that were given, and then those that `add_reverse` makes."""
    written = [writer.edges(entry) for entry in source.edges]
    edges = [types[0] for types in written]
    edges += [mirrors for types in written for mirrors in types[1:]]
    if len({tuple(entry["name"]) for entry in edges}) < len(edges):
        raise ConfigError("`add_reverse` makes an edge type that is given too. Remove one.")
    return edges


def _ready_assignment(
    config: GraphConfig,
    counts: dict[str, int],
    row_order: dict[str, np.ndarray],
    feeds: list[Feed],
    run: Ingestion,
) -> np.ndarray | None:
    """Checks `num_parts`, and returns the assignment if one was given.

    That lists today's nodes in today's order. Those that are gone are dealt out among the parts.
    """
    nodes = sum(counts.values())
    if config.num_parts > nodes:
        raise ConfigError(
            f"num_parts={config.num_parts} is more than the graph's {nodes:,} nodes; "
            f"use at most {nodes}."
        )
    if not feeds:
        return None
    orders = [row_order.get(name, np.arange(count)) for name, count in counts.items()]
    sizes = [int(order.max(initial=-1)) + 1 for order in orders]
    listed_parts = inputs.read_assignment(feeds, sum(sizes), config.num_parts, run)
    by_type = np.split(listed_parts, np.cumsum(sizes)[:-1])
    assignment = np.concatenate(
        [np.append(of_type, -1)[order] for of_type, order in zip(by_type, orders, strict=True)]
    ).astype(np.int32)
    gone = np.flatnonzero(assignment < 0)
    assignment[gone] = np.arange(len(gone)) % config.num_parts
    return assignment


def _assign(
    config: GraphConfig,
    graph: Graph,
    stored_order: dict[str, Chunks],
    feeds: list[Feed],
    run: Ingestion,
) -> assign.Assigned:
    counts = {nodes["name"]: nodes["count"] for nodes in graph.nodes}
    row_order = {name: Rows(run.shards, chunks).read() for name, chunks in stored_order.items()}
    ready = _ready_assignment(config, counts, row_order, feeds, run)
    if ready is not None:
        return {"method": "given", "assignment": put_rows(run.shards, [ready])}
    config = assign.with_balance(config, graph)
    key = [
        graph.node_offsets.tolist(),
        [[edges["name"], edges["ends"]] for edges in graph.edges],
        config.balance_train and graph.seeds,
        config.stage_key("assignment"),
    ]
    compute = functools.partial(assign.assign, config, graph, run)
    assigned: assign.Assigned = run.remember("assignment", key, compute, version=1)
    if "estimate" in assigned:
        run.show_guess(f"method: {assigned['method']}, by what is installed and fits in memory")
    return assigned


class _StoredLinks(TypedDict):
    #: The arrays of `find_links`.
    file: Shard
    #: The relations in which held-out pairs are hidden too, besides the seeds' own `rev_NAME`.
    mirrors: list[str]


def _find_links(config: GraphConfig, graph: Graph, run: Ingestion) -> _StoredLinks:
    named = config.mirror_relations
    task = Task(key=[graph.json, named], input=graph.json)
    work = functools.partial(_put_links, named)
    links: _StoredLinks = run.map("links", work, [task], version=2, runner="tasks")[0]
    if named is None and links["mirrors"]:
        run.show_guess(
            f"held-out pairs of {graph.seed_type['name'][1]!r} are hidden in "
            f"{listed(links['mirrors'])} too; `mirror_relations` chooses among those"
        )
    return links


def _put_links(
    mirror_relations: Sequence[str] | None, shards: Shards, stored: StoredGraph
) -> _StoredLinks:
    from raydata.kinds.graphs.sample.links import choose_mirrors, find_links

    graph = Graph(shards, stored)
    mirrors = choose_mirrors(graph, mirror_relations)
    names = {graph.edges[number]["name"][1] for number in mirrors}
    return {
        "file": shards.put_arrays(**find_links(graph, mirrors)),
        "mirrors": sorted(names - {f"rev_{graph.seed_type['name'][1]}"}),
    }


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
