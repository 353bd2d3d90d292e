"""A stored graph: its types of nodes and edges, and their arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.arrays import offsets_of
from raydata.core.store.shards import Shard, Shards
from raydata.kinds.graphs.rows import Chunks, Rows

#: The one node type, and the one edge type, of a graph that has no types.
NODE = "node"
EDGE = (NODE, "to", NODE)


class _StoredRows(TypedDict):
    count: int
    x: NotRequired[Chunks]
    y: NotRequired[Chunks]
    time: NotRequired[Chunks]
    #: The labels in order of their numbers, if they were text.
    classes: NotRequired[list[str]]


class StoredNodes(_StoredRows):
    name: str
    #: A table of the users' ids, unless they run from 0.
    ids: Shard | None
    #: Each node's place in `SPLITS`, or -1, if its table gave the splits.
    split: NotRequired[Chunks]


class StoredEdges(_StoredRows):
    #: The source type, the relation and the target type.
    name: list[str]
    #: int32 `[count, 2]`.
    ends: Chunks
    #: How many come before the mirrors that were added.
    given: int
    #: float32, for sampling.
    weight: NotRequired[Chunks]


class StoredSeeds(TypedDict):
    #: `nodes` or `edges`, and the place of the seeds' type among those.
    of: str
    type: int
    splits: dict[str, Chunks]


class StoredGraph(TypedDict):
    typed: bool
    nodes: list[StoredNodes]
    edges: list[StoredEdges]
    seeds: StoredSeeds


class EdgeBlock(TypedDict):
    """The edges into the nodes of ranks [first, stop). `graphs.parts` has the layout."""

    file: Shard
    first: int
    stop: int
    edges: int


class GraphContent(TypedDict):
    """What the manifest holds."""

    graph: StoredGraph
    #: A `Ranking` for each node type.
    rankings: list[Shard]
    #: By part, and then by edge type.
    parts: list[list[list[EdgeBlock]]]
    #: Where the seeds are edges, the arrays of `graphs.links`.
    links: NotRequired[Shard]
    #: With `locality: parts`, each node type's features in order of rank.
    features_by_part: NotRequired[list[Chunks]]


@dataclass(frozen=True)
class Graph:
    shards: Shards
    json: StoredGraph

    @property
    def typed(self) -> bool:
        return self.json["typed"]

    @property
    def nodes(self) -> list[StoredNodes]:
        return self.json["nodes"]

    @property
    def edges(self) -> list[StoredEdges]:
        return self.json["edges"]

    @property
    def seeds(self) -> StoredSeeds:
        return self.json["seeds"]

    @property
    def seeds_are_edges(self) -> bool:
        return self.seeds["of"] == "edges"

    @property
    def seed_type(self) -> Mapping[str, Any]:
        """The `StoredNodes` or `StoredEdges` that the splits are of."""
        types = self.edges if self.seeds_are_edges else self.nodes
        return types[self.seeds["type"]]

    @property
    def node_offsets(self) -> np.ndarray:
        """Where each type starts, when all nodes are numbered one type after another."""
        return offsets_of(np.array([nodes["count"] for nodes in self.nodes], np.int64))

    @property
    def edge_offsets(self) -> np.ndarray:
        return offsets_of(np.array([edges["count"] for edges in self.edges], np.int64))

    def ends_of(self, edges: Mapping[str, Any]) -> tuple[int, int]:
        """The places of an edge type's source and target among the node types."""
        names = [nodes["name"] for nodes in self.nodes]
        return names.index(edges["name"][0]), names.index(edges["name"][2])

    def rows(self, owner: Mapping[str, Any], key: str) -> Rows:
        return Rows(self.shards, owner[key])

    def ids_of(self, nodes: StoredNodes) -> pa.Array:
        """The users' ids, in order of the nodes' numbers."""
        if nodes["ids"] is None:
            return pa.array(np.arange(nodes["count"]))
        return self.shards.table(nodes["ids"])["id"].chunk(0)

    def split(self, name: str) -> np.ndarray:
        splits = self.seeds["splits"]
        return self.rows(splits, name).read() if name in splits else np.zeros(0, np.int64)

    def by_type(self, values: np.ndarray) -> list[np.ndarray]:
        """One value for each node of the graph, as one array for each type."""
        return np.split(values, self.node_offsets[1:-1])
