"""A stored graph: its types of nodes and edges, and their arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata.core.ragged import offsets_of
from raydata.core.store.shards import Shards
from raydata.graphs.rows import Rows

#: The one node type, and the one edge type, of a graph that has no types.
NODE = "node"
EDGE = (NODE, "to", NODE)


@dataclass(frozen=True)
class Graph:
    """A view of the JSON in the manifest.

    A node type has `name`, `count`, `ids` (a shard, unless the ids run from 0), `classes`, and
    the arrays `x`, `y` and `time` where it has them. An edge type has `name`, `count`, `ends`
    (`[count, 2]`), `classes` and the same arrays. `seeds` has the place of the `type` among the
    `nodes` or `edges` that it is `of`, and an array of numbers for each of its `splits`.
    """

    shards: Shards
    json: dict[str, Any]

    @property
    def typed(self) -> bool:
        return bool(self.json["typed"])

    @property
    def nodes(self) -> list[dict[str, Any]]:
        return list(self.json["nodes"])

    @property
    def edges(self) -> list[dict[str, Any]]:
        return list(self.json["edges"])

    @property
    def seeds(self) -> dict[str, Any]:
        return dict(self.json["seeds"])

    @property
    def seeds_are_edges(self) -> bool:
        return bool(self.seeds["of"] == "edges")

    @property
    def seed_type(self) -> dict[str, Any]:
        return dict(self.json[self.seeds["of"]][self.seeds["type"]])

    @property
    def node_offsets(self) -> np.ndarray:
        """Where each type starts, when all nodes are numbered one type after another."""
        return offsets_of(np.array([nodes["count"] for nodes in self.nodes], np.int64))

    @property
    def edge_offsets(self) -> np.ndarray:
        return offsets_of(np.array([edges["count"] for edges in self.edges], np.int64))

    def ends_of(self, edges: dict[str, Any]) -> tuple[int, int]:
        """The places of an edge type's source and target among the node types."""
        names = [nodes["name"] for nodes in self.nodes]
        return names.index(edges["name"][0]), names.index(edges["name"][2])

    def rows(self, owner: dict[str, Any], key: str, keep_mapped: bool = False) -> Rows:
        return Rows(self.shards, owner[key], keep_mapped)

    def split(self, name: str) -> np.ndarray:
        splits = self.seeds["splits"]
        return self.rows(splits, name).read() if name in splits else np.zeros(0, np.int64)

    def by_type(self, values: np.ndarray) -> list[np.ndarray]:
        """One value for each node of the graph, as one array for each type."""
        return np.split(values, self.node_offsets[1:-1])
