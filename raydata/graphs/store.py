"""A store of a partitioned graph."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError, suggest
from raydata.core.io import storage
from raydata.core.order.positions import EpochSpec
from raydata.core.store.base import Built, Store
from raydata.core.store.figures import Bars, Figure, HeatMap
from raydata.core.store.ingestion import Ingestion
from raydata.graphs import ingest
from raydata.graphs.config import GraphConfig
from raydata.graphs.graph import Graph, GraphContent
from raydata.graphs.source import GraphSource, Subgraphs, fanouts_of
from raydata.graphs.verify import export_problems

if TYPE_CHECKING:
    import ray.data


class GraphStore(Store[GraphConfig, GraphContent]):
    config_type = GraphConfig
    batch_options = frozenset({"num_neighbors", "disjoint", "temporal_strategy"})

    @classmethod
    def build(cls, config: GraphConfig, run: Ingestion) -> Built[GraphContent]:
        return ingest.build(config, run)

    @classmethod
    def default_out(cls, config: GraphConfig) -> str | None:
        if not (config.dataset and config.root_dir):
            return None
        parts = f"{config.num_parts}-parts"
        return storage.join(config.root_dir, "partitions", config.dataset, parts)

    @property
    def graph(self) -> Graph:
        return Graph(self.shards, self.content["graph"])

    @functools.cached_property
    def subgraphs(self) -> Subgraphs:
        return Subgraphs(self.shards, self.content)

    @property
    def num_parts(self) -> int:
        return len(self.content["parts"])

    @property
    def classes(self) -> list[str]:
        """The names of the seeds' labels in order of their numbers, if they were text."""
        return list(self.graph.seed_type.get("classes", ()))

    @functools.cached_property
    def num_classes(self) -> int:
        """One more than the highest label of a seed; 0 if the labels are quantities, or absent.

        Fractions are quantities, and so are numbers on edges, such as ratings.
        """
        graph, owner = self.graph, self.graph.seed_type
        if self.classes or "y" not in owner or graph.seeds_are_edges:
            return len(self.classes)
        labels = graph.rows(owner, "y")
        return 0 if labels.dtype.kind == "f" else 1 + max(int(b.max()) for b in labels.blocks())

    @property
    def num_hops(self) -> int:
        return len(fanouts_of(self.config, self.graph)[0])

    def part(self, part: int) -> Any:
        """A part as a PyG object: its own nodes, then its halo, and every edge into its own.

        `owned` tells the two apart. `n_id` and `e_id` are the numbers in the whole graph.
        """
        if not 0 <= part < self.num_parts:
            raise ConfigError(f"There is no part {part}; use 0 to {self.num_parts - 1}.")
        return self.subgraphs.part(part)

    def node_ids(self, node_type: str | None = None) -> pa.Array:
        """Your own ids of a type's nodes, in order of `n_id`."""
        nodes = self.graph.nodes[self._node_type(node_type)]
        if nodes["ids"] is None:
            return pa.array(np.arange(nodes["count"]))
        return self.shards.table(nodes["ids"])["id"].chunk(0)

    def node_parts(self, node_type: str | None = None) -> np.ndarray:
        """The part of each of a type's nodes."""
        return self.subgraphs.rankings[self._node_type(node_type)].part

    def _node_type(self, name: str | None) -> int:
        names = [nodes["name"] for nodes in self.graph.nodes]
        if name not in names and (name or len(names) > 1):
            raise ConfigError(f"node_type={name!r} is no node type; {suggest(name, names)}")
        return names.index(name or names[0])

    def figures(self) -> Iterator[Figure]:
        facts = self.report["partition"]
        if matrix := facts["edges_from_part"]:
            note = "Into the row's part, from the column's. Shades are on a log scale."
            yield HeatMap("Edges between parts", matrix, note)
        for name, title in (("edges", "Edges"), ("halo", "Halo nodes")):
            sizes = {f"part {part}": size for part, size in enumerate(facts["per_part"][name][:32])}
            yield Bars(title, sizes, "The first 32 parts." if self.num_parts > 32 else "")

    def source(self, spec: EpochSpec) -> GraphSource:
        return GraphSource(self.subgraphs, self.config, spec)

    def _dataset(self, split: str) -> "ray.data.Dataset":
        """A row for each seed, under the user's own ids."""
        import ray.data

        return ray.data.range(self.splits[split]).map_batches(functools.partial(self._rows, split))

    def _rows(self, split: str, block: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        graph, owner = self.graph, self.graph.seed_type
        seeds = graph.rows(graph.seeds["splits"], split).take(block["id"])
        rows: dict[str, np.ndarray] = {
            key: graph.rows(owner, key).take(seeds) for key in ("x", "y", "time") if key in owner
        }

        def ids(name: str, nodes: np.ndarray) -> Any:
            return self.node_ids(name).take(nodes).to_numpy(zero_copy_only=False)

        if not graph.seeds_are_edges:
            parts = self.node_parts(owner["name"])[seeds]
            return {"id": ids(owner["name"], seeds), "n_id": seeds, "part": parts, **rows}
        (source, _, target), ends = owner["name"], graph.rows(owner, "ends").take(seeds)
        pair = {"source": ids(source, ends[:, 0]), "target": ids(target, ends[:, 1])}
        return pair | {"e_id": seeds, "part": self.node_parts(target)[ends[:, 1]], **rows}

    def _content_problems(self) -> Iterator[str]:
        layout = ingest.layout_of(self.config, self.graph.typed)
        return export_problems(self.graph, layout, self.num_parts)
