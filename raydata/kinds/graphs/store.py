"""A store of a partitioned graph."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError, InputError, suggest
from raydata.core.io import storage
from raydata.core.order.hashing import checksum, digest
from raydata.core.order.positions import SPLITS, EpochSpec
from raydata.core.store.base import Built, Store
from raydata.core.store.ingestion import Ingestion, Scan
from raydata.core.store.report import Bars, Figure, HeatMap
from raydata.kinds.graphs import ingest
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.export import ExportLayout
from raydata.kinds.graphs.graph import Graph, GraphContent
from raydata.kinds.graphs.sample.subgraphs import PygData, Subgraphs, fanouts_of, is_timed
from raydata.kinds.graphs.seeds import given_splits
from raydata.kinds.graphs.source import GivenNodes, GraphSource
from raydata.kinds.graphs.verify import export_problems
from raydata.records.vocabulary import Vocabulary, ids_from

if TYPE_CHECKING:
    import ray.data


class GraphStore(Store[GraphConfig, GraphContent]):
    """A graph that is cut into partitions, with its features and labels."""

    config_type = GraphConfig

    @classmethod
    def build(cls, config: GraphConfig, run: Ingestion) -> Built[GraphContent]:
        return ingest.build(config, run)

    @classmethod
    def given_splits(cls, config: GraphConfig) -> set[str]:
        if config.dataset:
            return set(SPLITS)
        unsplit = config.model_copy(update={"val_ratio": 0, "test_ratio": 0})
        scan = Scan()
        splits = given_splits(unsplit, ingest.describe(unsplit, scan), scan)
        return splits | {"test"} if splits else {"train"}  # only `val` is ever added to them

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
        return [] if self.config.num_negatives else list(self.graph.seed_type.get("classes", ()))

    @functools.cached_property
    def num_classes(self) -> int:
        """One more than the highest label of a seed; 0 if the labels are quantities, or absent.

        Fractions are quantities, and so are numbers on edges, such as ratings. An `edge_label` of
        0 and 1 beside an `edge_label_index` has two classes.
        """
        graph = self.graph
        owner = self.graph.seed_type
        if owner.get("is_binary"):
            return 2
        if self.classes or "y" not in owner or graph.seeds_are_edges:
            return len(self.classes)
        labels = graph.rows(owner, "y")
        if labels.dtype.kind == "f":
            return 0
        return 1 + max(int(block.max()) for block in labels.blocks())

    @property
    def num_hops(self) -> int:
        return len(fanouts_of(self.config, self.graph)[0])

    @property
    def is_disjoint(self) -> bool:
        """Whether each seed gets a subgraph of its own."""
        return self.config.disjoint or is_timed(self.config, self.graph)

    def part(self, part: int) -> PygData:
        """Return the partition with the number `part`, as a PyG object.

        It has the partition's own nodes, then their neighbours from other partitions, and every
        edge into its own nodes. `owned` tells the two sorts of nodes apart. `n_id` and `e_id` are
        the numbers in the whole graph.
        """
        if not 0 <= part < self.num_parts:
            raise ConfigError(f"There is no part {part}; use 0 to {self.num_parts - 1}.")
        return self.subgraphs.part(part)

    def node_ids(self, node_type: str | None = None) -> pa.Array:
        """Return your own ids of the nodes of `node_type`, in the order of `n_id`."""
        return self.graph.ids_of(self.graph.nodes[self.type_number(node_type)])

    def node_parts(self, node_type: str | None = None) -> np.ndarray:
        """The part of each of a type's nodes."""
        return self.subgraphs.rankings[self.type_number(node_type)].part

    def over_nodes(self, ids: Any = None, node_type: str | None = None) -> "GraphStore":
        """Return this graph with other seed nodes, for a `Loader`.

        Args:
            ids: Your own ids of the seeds, by default all nodes. Every split has them, in this
                order and with any repeats.
            node_type: Their type, by default that of the store's seeds.
        """
        number = self.type_number(node_type or self.seed_node_type)
        known = self.node_ids(self.graph.nodes[number]["name"])
        numbers = np.arange(len(known))
        if ids is not None:
            wanted = ids_from(ids)
            numbers = Vocabulary(known).numbers(wanted).astype(np.int64)
            lost = np.flatnonzero(numbers < 0)
            if len(lost):
                raise InputError(
                    f"The graph has no node {wanted[lost[0]].as_py()!r}. Give your own ids, as "
                    "`node_ids` lists them."
                )
        return _OverNodes(self, GivenNodes(number, numbers))

    @property
    def seed_node_type(self) -> str | None:
        return None if self.graph.seeds_are_edges else self.graph.seed_type["name"]

    def type_number(self, name: str | None) -> int:
        """The place of a node type among a batch's `node_stores`."""
        names = [nodes["name"] for nodes in self.graph.nodes]
        if name not in names and (name or len(names) > 1):
            if name is None:
                raise ConfigError(f"Give a `node_type`, which is one of: {', '.join(names)}.")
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
        self._check_options()
        if self.config.num_negatives:
            self._require_negatives(spec.split)
        return GraphSource(self.subgraphs, self.config, spec)

    def _check_options(self) -> None:
        fanouts_of(self.config, self.graph)
        ingest.require_one_rule(self.config, self.graph)

    def _require_negatives(self, split: str) -> None:
        graph = self.graph
        if not graph.seeds_are_edges:
            raise ConfigError("`num_negatives` needs edges as seeds. Set it for a new ingest.")
        full = self.subgraphs.links.full_sources(split)
        if not len(full):
            return
        sources = graph.rows(graph.seed_type, "ends").take(graph.split(split))[:, 0]
        full = np.intersect1d(full, sources)
        if len(full):
            source, _, target = graph.seed_type["name"]
            raise InputError(
                f"{self.node_ids(source)[full[0]].as_py()!r} has an edge to every {target}, so it "
                "can have no negative. Remove its edges, or use the kind `relations`."
            )

    def _dataset(self, split: str) -> "ray.data.Dataset":
        """A row for each seed, under the user's own ids."""
        import ray.data

        return ray.data.range(self.splits[split]).map_batches(functools.partial(self._rows, split))

    def _head(self, split: str, count: int) -> pa.Table:
        rows = self._rows(split, {"id": np.arange(count)})
        columns = {name: column.tolist() for name, column in rows.items()}
        if classes := self.graph.seed_type.get("classes"):
            columns["y"] = [classes[label] if label >= 0 else None for label in columns["y"]]
        return pa.table(columns)

    def _rows(self, split: str, block: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        graph = self.graph
        owner = self.graph.seed_type
        seeds = graph.rows(graph.seeds["splits"], split).take(block["id"])
        rows: dict[str, np.ndarray] = {
            key: graph.rows(owner, key).take(seeds) for key in ("x", "y", "time") if key in owner
        }

        def ids(name: str, nodes: np.ndarray) -> np.ndarray:
            return np.asarray(self.node_ids(name).take(nodes).to_numpy(zero_copy_only=False))

        if not graph.seeds_are_edges:
            parts = self.node_parts(owner["name"])[seeds]
            return {"id": ids(owner["name"], seeds), "n_id": seeds, "part": parts, **rows}
        source, _, target = owner["name"]
        ends = graph.rows(owner, "ends").take(seeds)
        pair = {"source": ids(source, ends[:, 0]), "target": ids(target, ends[:, 1])}
        return pair | {"e_id": seeds, "part": self.node_parts(target)[ends[:, 1]], **rows}

    def _content_problems(self) -> Iterator[str]:
        layout = ExportLayout.of(self.config, self.graph)
        return export_problems(self.graph, layout, self.num_parts)


class _OverNodes(GraphStore):
    drops_last = False

    def __init__(self, store: GraphStore, nodes: GivenNodes) -> None:
        if not len(nodes.numbers):
            raise InputError("There are no nodes to load. Give at least one id.")
        self._store = store
        self._nodes = nodes
        super().__init__(store.uri, store.manifest, store.config, store.shards)
        self.splits = dict.fromkeys(SPLITS, len(nodes.numbers))
        self.fingerprint = digest(store.fingerprint, nodes.type, checksum(nodes.numbers))

    def __reduce__(self) -> tuple[object, ...]:
        return _OverNodes, (self._store, self._nodes)

    def with_options(self, **options: Any) -> "_OverNodes":
        return _OverNodes(self._store.with_options(**options), self._nodes)

    def at_version(self, version: int) -> "_OverNodes":
        return _OverNodes(self._store.at_version(version), self._nodes)

    def source(self, spec: EpochSpec) -> GraphSource:
        self._check_options()
        return GraphSource(self._store.subgraphs, self.config, spec, self._nodes)

    def _dataset(self, split: str) -> "ray.data.Dataset":
        raise ConfigError("`over_nodes` is for a Loader. Call `to_dataset` on the store itself.")

    def _head(self, split: str, count: int) -> pa.Table:
        ids = self.node_ids(self.graph.nodes[self._nodes.type]["name"])
        return pa.table({"id": ids.take(self._nodes.numbers[:count])})
