"""The folders that PyG's distributed loaders read. They can be made again from the store."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata.core.io import storage
from raydata.core.order.positions import SPLITS
from raydata.kinds.graphs import torch_file
from raydata.kinds.graphs.graph import EdgeBlock, Graph, StoredEdges
from raydata.kinds.graphs.parts import Ranking, read_column
from raydata.kinds.graphs.rows import Rows
from raydata.kinds.graphs.torch_file import Tensor


@dataclass(frozen=True)
class Layout:
    """Paths under the output folder."""

    name: str
    typed: bool

    @property
    def folders(self) -> list[str]:
        ends = ("partitions", "label", "ids", *(f"{split}-partitions" for split in SPLITS))
        return [f"{self.name}-{end}" for end in ends]

    @property
    def meta(self) -> str:
        return f"{self.name}-partitions/META.json"

    @property
    def label(self) -> str:
        return f"{self.name}-label/label.pt"

    def part(self, part: int, file: str) -> str:
        return f"{self.name}-partitions/part_{part}/{file}.pt"

    def owners(self, of: str, name: str | list[str]) -> str:
        kind = name if isinstance(name, str) else "__".join(name)
        file = f"{of}_map/{kind}" if self.typed else f"{of}_map"
        return f"{self.name}-partitions/{file}.pt"

    def split(self, split: str, part: int) -> str:
        return f"{self.name}-{split}-partitions/partition{part}.pt"

    def ids(self, name: str) -> str:
        return f"{self.name}-ids/{name}.parquet"


def meta(graph: Graph, parts: int) -> dict[str, Any]:
    typed = {
        "node_types": [nodes["name"] for nodes in graph.nodes],
        "edge_types": [edges["name"] for edges in graph.edges],
        "node_offset": graph.node_offsets[:-1].tolist(),
    }
    return {
        "num_parts": parts,
        **(typed if graph.typed else dict.fromkeys(typed)),
        "is_hetero": graph.typed,
        "is_sorted": True,
    }


def _whole(rows: Rows) -> Tensor:
    return Tensor(rows.dtype, (len(rows), *rows.row_shape), rows.blocks)


def part_files(
    graph: Graph, layout: Layout, rankings: list[Ranking], part: int, blocks: list[Any]
) -> dict[str, Any]:
    """The content of a part's three files, by path."""
    nodes = {n["name"]: _nodes(graph, t, rankings[t], part) for t, n in enumerate(graph.nodes)}
    structure = {}
    features = dict[Any, Any]()
    for number, edges in enumerate(graph.edges):
        name = tuple(edges["name"])
        structure[name], found = _edges(graph, number, rankings, blocks[number])
        if found:
            features[name] = found
    files: dict[str, Any] = {"graph": structure, "node_feats": nodes, "edge_feats": features}
    return {
        layout.part(part, file): by_type if graph.typed else next(iter(by_type.values()), {})
        for file, by_type in files.items()
    }


def _nodes(graph: Graph, number: int, ranking: Ranking, part: int) -> dict[str, Any]:
    nodes = graph.nodes[number]
    own = ranking.nodes_of(part)
    x = None
    if "x" in nodes:
        rows = graph.rows(nodes, "x")
        x = Tensor(rows.dtype, (len(own), *rows.row_shape), lambda: rows.take_sorted(own))
    found: dict[str, Any] = {"global_id": own + graph.node_offsets[number]}
    if graph.typed:
        found["id"] = own
    found["feats"] = {"x": x}
    if "time" in nodes:
        found["time"] = _whole(graph.rows(nodes, "time"))
    return found


def _edges(
    graph: Graph, number: int, rankings: list[Ranking], blocks: list[EdgeBlock]
) -> tuple[dict[str, Any], dict[str, Any]]:
    edges = graph.edges[number]
    count = sum(block["edges"] for block in blocks)
    ends = graph.ends_of(edges)
    offset = graph.edge_offsets[number]
    read = functools.partial(read_column, graph.shards, blocks, targets=rankings[ends[1]])

    def column(name: str, dtype: Any = np.int64) -> Tensor:
        return Tensor(dtype, (count,), lambda: read(name))

    numbered = Tensor(np.int64, (count,), lambda: (ids + offset for ids in read("edge")))
    structure = {
        "edge_id": numbered if offset else column("edge"),
        "row": column("source"),
        "col": column("target"),
        "size": tuple(graph.nodes[end]["count"] for end in ends),
    }
    features: dict[str, Any] = {}
    if "x" in edges:
        rows = graph.rows(edges, "x")
        x = Tensor(rows.dtype, (count, *rows.row_shape), lambda: map(rows.take, read("edge")))
        features = {"global_id": column("edge"), "feats": {"edge_attr": x}}
    if "time" in edges:
        features["edge_time"] = column("time", graph.rows(edges, "time").dtype)
    return structure, features


def owner_files(graph: Graph, layout: Layout, rankings: list[Ranking]) -> dict[str, Any]:
    """The part of each node and of each edge."""
    files: dict[str, Any] = {
        layout.owners("node", nodes["name"]): ranking.part.astype(np.int64)
        for nodes, ranking in zip(graph.nodes, rankings, strict=True)
    }

    def owners(edges: StoredEdges) -> Tensor:
        rows = graph.rows(edges, "ends")
        part = rankings[graph.ends_of(edges)[1]].part
        return Tensor(np.int64, (len(rows),), lambda: (part[ends[:, 1]] for ends in rows.blocks()))

    return files | {layout.owners("edge", edges["name"]): owners(edges) for edges in graph.edges}


def seed_files(graph: Graph, layout: Layout, parts: int) -> dict[str, Any]:
    """The labels, and each split in even slices."""
    owner = graph.seed_type
    files: dict[str, Any] = {layout.label: _whole(graph.rows(owner, "y"))} if "y" in owner else {}
    for split in SPLITS:
        for part, seeds in enumerate(np.array_split(graph.split(split), parts)):
            files[layout.split(split, part)] = (
                links(graph, seeds) if graph.seeds_are_edges else seeds
            )
    return files


def links(graph: Graph, seeds: np.ndarray, rows: Any = None) -> dict[str, np.ndarray]:
    """Seed edges as PyG takes them. Each is timed just before itself, so it is not sampled."""
    edges = graph.seed_type
    rows = rows or graph.rows
    found = {"edge_label_index": rows(edges, "ends").take(seeds).T.astype(np.int64, order="C")}
    if "y" in edges:
        found["edge_label"] = rows(edges, "y").take(seeds)
    if "time" in edges:
        times = rows(edges, "time").take(seeds)
        times = times.astype(torch_file.torch_dtype(times.dtype))
        found["edge_label_time"] = (
            np.nextafter(times, -np.inf) if times.dtype.kind == "f" else times - 1
        )
    return found


def write_ids(graph: Graph, layout: Layout) -> list[str]:
    """The users' ids in order of the nodes' numbers, for the types whose ids were mapped."""
    paths = {layout.ids(nodes["name"]): nodes["ids"] for nodes in graph.nodes if nodes["ids"]}
    for path, shard in paths.items():
        from pyarrow import parquet

        write = functools.partial(parquet.write_table, graph.shards.table(shard))
        storage.write_stream(storage.join(graph.shards.root, path), write)
    return list(paths)


def write(root: str, files: dict[str, Any]) -> list[str]:
    for path, value in files.items():
        torch_file.save(storage.join(root, path), value)
    return list(files)
