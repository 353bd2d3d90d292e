"""Subgraphs as PyG objects: around a batch's seeds, or one whole part."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from raydata.core.errors import ConfigError, suggest
from raydata.core.order.positions import BatchSlice, EpochSpec, Shuffle, Stream, positions_of
from raydata.core.sorting import unpack
from raydata.core.source import BatchSource
from raydata.core.store.shards import Shards
from raydata.graphs import export
from raydata.graphs.config import GraphConfig
from raydata.graphs.graph import Graph, GraphContent
from raydata.graphs.parts import read_rankings
from raydata.graphs.rows import Rows
from raydata.graphs.sampling import Neighbours, Reached, Subgraph, expand
from raydata.graphs.torch_file import torch_dtype

# Importing PyG gives this, and users can do nothing about it.
warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated", FutureWarning)

_NODE_ARRAYS = {"x": "x", "y": "y", "time": "time"}
_EDGE_ARRAYS = {"x": "edge_attr", "time": "edge_time"}


def fanouts_of(config: GraphConfig, graph: Graph) -> list[tuple[int, ...]]:
    given = config.num_neighbors
    if not isinstance(given, dict):
        return [given] * len(graph.edges)
    names = [("__".join(edges["name"]), edges["name"][1]) for edges in graph.edges]
    known = [name for pair in names for name in pair]
    if unknown := sorted(given.keys() - set(known)):
        raise ConfigError(f"`num_neighbors` names {unknown[0]!r}; {suggest(unknown[0], known)}")
    if missing := [short for full, short in names if full not in given and short not in given]:
        raise ConfigError(f"`num_neighbors` lacks the relation {missing[0]!r}. Add it.")
    if len({len(hops) for hops in given.values()}) > 1:
        raise ConfigError("The lists of `num_neighbors` differ in length. Pad them with 0.")
    return [given[full if full in given else short] for full, short in names]


class Subgraphs:
    """Keeps a store's shards mapped."""

    def __init__(self, shards: Shards, content: GraphContent) -> None:
        self.graph = graph = Graph(shards, content["graph"])
        self.rankings = read_rankings(shards, content["rankings"])
        self._rows: dict[tuple[str, str], Rows] = {}
        self.neighbours = [
            Neighbours(
                graph,
                [block for part in content["parts"] for block in part[number]],
                self.rankings[graph.ends_of(edges)[1]],
            )
            for number, edges in enumerate(graph.edges)
        ]

    def rows(self, owner: Mapping[str, Any], key: str) -> Rows:
        if (name := (str(owner["name"]), key)) not in self._rows:
            self._rows[name] = self.graph.rows(owner, key, keep_mapped=True)
        return self._rows[name]

    def around_nodes(
        self, seeds: np.ndarray, config: GraphConfig, keys: np.ndarray, shared: np.ndarray
    ) -> Any:
        """`keys` has one hash for each seed, and `shared` one for a batch that is not disjoint."""
        graph, times = self.graph, None
        if "time" in graph.seed_type and config.temporal_strategy != "ignore":
            times = self.rows(graph.seed_type, "time").take(seeds)
        data, _ = self._sample([(graph.seeds["type"], seeds)], config, keys, shared, times)
        self.seed_store(data).update({"batch_size": len(seeds)})
        return data

    def around_edges(
        self, seeds: np.ndarray, config: GraphConfig, keys: np.ndarray, shared: np.ndarray
    ) -> Any:
        return self._around_links(export.links(self.graph, seeds, self.rows), config, keys, shared)

    def around_pairs(
        self, pairs: np.ndarray, config: GraphConfig, keys: np.ndarray, shared: np.ndarray
    ) -> Any:
        """Around `[2, pairs]` of nodes that need not be joined, as of now."""
        links = {"edge_label_index": pairs}
        if "time" in self.graph.seed_type:
            links["edge_label_time"] = np.full(pairs.shape[1], np.iinfo(np.int64).max)
        return self._around_links(links, config, keys, shared)

    def _around_links(
        self,
        links: dict[str, np.ndarray],
        config: GraphConfig,
        keys: np.ndarray,
        shared: np.ndarray,
    ) -> Any:
        types = self.graph.ends_of(self.graph.seed_type)
        ends = list(zip(types, links["edge_label_index"], strict=True))
        times = None if config.temporal_strategy == "ignore" else links.get("edge_label_time")
        data, places = self._sample(ends, config, keys, shared, times)
        links["edge_label_index"] = np.stack(places)
        self.seed_store(data).update(as_tensors(links) | {"batch_size": len(keys)})
        return data

    def _sample(
        self,
        seeds: list[tuple[int, np.ndarray]],
        config: GraphConfig,
        keys: np.ndarray,
        shared: np.ndarray,
        times: np.ndarray | None,
    ) -> tuple[Any, list[np.ndarray]]:
        disjoint = config.disjoint or times is not None
        groups = np.arange(len(keys)) * disjoint
        nodes = [Reached() for _ in self.graph.nodes]
        places = [nodes[number].add(groups, own) for number, own in seeds]
        fanouts, last = fanouts_of(config, self.graph), config.temporal_strategy == "last"
        keys = keys if disjoint else shared
        subgraph = expand(self.graph, self.neighbours, nodes, fanouts, keys, times, last)
        data = self._to_pyg(subgraph)
        for store, reached, counts in zip(
            data.node_stores, nodes, subgraph.node_counts, strict=True
        ):
            store.num_sampled_nodes = counts
            if disjoint:
                store.update(as_tensors({"batch": reached.keys >> 32}))
        for store, counts in zip(data.edge_stores, subgraph.edge_counts, strict=True):
            store.num_sampled_edges = counts
        return data, places

    def part(self, part: int) -> Any:
        graph, nodes = self.graph, [Reached() for _ in self.graph.nodes]
        for reached, ranking in zip(nodes, self.rankings, strict=True):
            reached.keys = ranking.nodes_of(part)
        everything, key = [[-1]] * len(graph.edges), np.zeros(1, np.uint64)
        data = self._to_pyg(expand(graph, self.neighbours, nodes, everything, key, None, False))
        for number, (store, reached) in enumerate(zip(data.node_stores, nodes, strict=True)):
            masks = {"owned": self.rankings[number].part[reached.keys] == part}
            if not graph.seeds_are_edges and number == graph.seeds["type"]:
                for split in graph.seeds["splits"]:
                    masks[f"{split}_mask"] = (
                        np.isin(reached.keys, graph.split(split)) & masks["owned"]
                    )
            store.update(as_tensors(masks))
        return data

    def seed_store(self, data: Any) -> Any:
        stores = data.edge_stores if self.graph.seeds_are_edges else data.node_stores
        return stores[self.graph.seeds["type"]]

    def _to_pyg(self, subgraph: Subgraph) -> Any:
        from torch_geometric.data import Data, HeteroData

        graph = self.graph
        data = HeteroData() if graph.typed else Data()

        def fill(store: Any, owner: Any, names: dict[str, str], ids: Any, **more: Any) -> None:
            arrays = {
                name: self.rows(owner, k).take(ids) for k, name in names.items() if k in owner
            }
            store.update(as_tensors(arrays | more))

        for nodes, reached in zip(graph.nodes, subgraph.nodes, strict=True):
            store, ids = data[nodes["name"]] if graph.typed else data, unpack(reached.keys)[1]
            fill(store, nodes, _NODE_ARRAYS, ids, n_id=ids.astype(np.int64))
            store.num_nodes = len(ids)
        for edges, found in zip(graph.edges, subgraph.edges, strict=True):
            store = data[tuple(edges["name"])] if graph.typed else data
            fill(store, edges, _EDGE_ARRAYS, found[2], edge_index=found[:2], e_id=found[2])
        return data


def as_tensors(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    import torch

    return {
        name: torch.from_numpy(array.astype(torch_dtype(array.dtype), copy=False))
        for name, array in arrays.items()
    }


class GraphSource(BatchSource):
    def __init__(self, subgraphs: Subgraphs, config: GraphConfig, spec: EpochSpec) -> None:
        self._subgraphs, self._config, graph = subgraphs, config, subgraphs.graph
        self._seeds = graph.rows(graph.seeds["splits"], spec.split, keep_mapped=True)
        super().__init__(spec, len(self._seeds))
        self._order = Shuffle(self.total, spec)
        self._around = subgraphs.around_edges if graph.seeds_are_edges else subgraphs.around_nodes
        fanouts_of(config, graph)

    def batches(self, slices: Sequence[BatchSlice]) -> Iterator[Any]:
        for one in slices:
            positions = positions_of([one], self.spec.global_batch_size)
            inputs = self._order.indices(one.epoch, positions)
            keys = self.spec.bits(Stream.SAMPLE, one.epoch, positions)
            shared = self.spec.bits(Stream.SAMPLE, one.epoch, one.step)
            data = self._around(self._seeds.take(inputs), self._config, keys, shared)
            self._subgraphs.seed_store(data).update(as_tensors({"input_id": inputs}))
            yield data
