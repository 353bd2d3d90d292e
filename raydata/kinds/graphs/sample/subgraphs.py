"""Subgraphs as PyG objects: around some seeds, or one whole part."""

import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from raydata.core.arrays import pack, sort_into_bins
from raydata.core.errors import ConfigError, suggest
from raydata.core.io import storage
from raydata.core.order.hashing import mix
from raydata.core.store.shards import Shards
from raydata.kinds.graphs import export
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.graph import Chunks, Graph, GraphContent, NodesOrEdges
from raydata.kinds.graphs.inputs import CARRIED
from raydata.kinds.graphs.partition.parts import read_rankings
from raydata.kinds.graphs.sample.features import CacheBudget, MappedRows, RemoteRows
from raydata.kinds.graphs.sample.kernels import Hidden
from raydata.kinds.graphs.sample.links import Links, links_of_earlier_store
from raydata.kinds.graphs.sample.neighbours import (
    Draws,
    Neighbours,
    Reached,
    Subgraph,
    comparable,
    expand,
)
from raydata.kinds.graphs.torch_file import torch_dtype

if TYPE_CHECKING:
    import torch
    from torch_geometric.data import Data, HeteroData

PygData: TypeAlias = "Data | HeteroData"

# Importing PyG gives this, and users can do nothing about it.
warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated", FutureWarning)

_NODE_ARRAYS = {"x": "x", "y": "y", "time": "time"}
_EDGE_ARRAYS = {"x": "edge_attr", "time": "edge_time", "weight": "edge_weight"}
_EDGE_ARRAYS |= {attribute: attribute for attribute in CARRIED}
_NOW = np.iinfo(np.int64).max


def fanouts_of(config: GraphConfig, graph: Graph) -> list[tuple[int, ...]]:
    fanouts = config.num_neighbors
    if not isinstance(fanouts, dict):
        return [fanouts] * len(graph.edges)
    names = [("__".join(edges["name"]), edges["name"][1]) for edges in graph.edges]
    known = [name for pair in names for name in pair]
    if unknown := sorted(fanouts.keys() - set(known)):
        raise ConfigError(f"`num_neighbors` names {unknown[0]!r}; {suggest(unknown[0], known)}")
    if missing := [short for full, short in names if full not in fanouts and short not in fanouts]:
        raise ConfigError(f"`num_neighbors` lacks the relation {missing[0]!r}. Add it.")
    if len({len(hops) for hops in fanouts.values()}) > 1:
        raise ConfigError("The lists of `num_neighbors` differ in length. Pad them with 0.")
    return [fanouts[full if full in fanouts else short] for full, short in names]


def is_timed(config: GraphConfig, graph: Graph) -> bool:
    """Whether neighbours are drawn by the seeds' times."""
    return "time" in graph.seed_type and config.temporal_strategy != "ignore"


@dataclass(frozen=True)
class SampleRequest:
    """What a subgraph follows from, besides its seeds."""

    config: GraphConfig
    #: One hash for each seed, and one for a subgraph that is not disjoint.
    keys: np.ndarray
    shared_key: np.ndarray
    #: Where seeds are edges, this decides which pass messages. With None all do.
    split: str | None = None


class Subgraphs:
    """Keeps a store's shards mapped. Several threads may use it at once."""

    def __init__(self, shards: Shards, content: GraphContent) -> None:
        graph = Graph(shards, content["graph"])
        self.graph = graph
        self.rankings = read_rankings(shards, content["rankings"])
        self._content = content
        self._budget = CacheBudget()
        self._rows: dict[tuple[str, str], MappedRows] = {}
        self._by_part: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self.neighbours = [
            Neighbours(
                graph,
                number,
                [block for part in content["parts"] for block in part[number]],
                self.rankings[graph.ends_of(edges)[1]],
            )
            for number, edges in enumerate(graph.edges)
        ]

    @functools.cached_property
    def links(self) -> Links:
        if "links" in self._content:
            return Links(self.graph, self.graph.shards.arrays(self._content["links"]))
        return Links(self.graph, links_of_earlier_store(self.graph))

    def rows(self, owner: NodesOrEdges, key: str) -> MappedRows:
        is_pairs = owner is self.graph.seeds.get("pairs")
        return self._open("" if is_pairs else str(owner["name"]), key, owner[key])

    def _open(self, name: str, key: str, chunks: Chunks) -> MappedRows:
        if (name, key) not in self._rows:
            shards = self.graph.shards
            rows = MappedRows(self.graph.shards, chunks)
            if key == "x" and not storage.is_local(shards.root):
                rows = RemoteRows(shards, chunks, self._budget)
            self._rows.setdefault((name, key), rows)
        return self._rows[name, key]

    def seeds_by_part(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        """The places of a split's seeds, part after part, and how many each part has."""
        if split not in self._by_part:
            graph = self.graph
            parts = self.parts_of(graph.seeds["type"], graph.split(split), graph.seeds_are_edges)
            order, starts = sort_into_bins(parts, len(self._content["parts"]))
            self._by_part[split] = order, np.diff(starts)
        return self._by_part[split]

    def parts_of(self, number: int, seeds: np.ndarray, of_edges: bool) -> np.ndarray:
        """The parts of a type's nodes, or of the seed edges. An edge belongs to its target's."""
        if of_edges:
            edges = self.graph.seed_type
            number = self.graph.ends_of(edges)[1]
            seeds = self.rows(edges, "ends").take(seeds)[:, 1]
        return np.asarray(self.rankings[number].part[seeds])

    def around_nodes(self, node_type: int, seeds: np.ndarray, request: SampleRequest) -> PygData:
        graph = self.graph
        times = None
        hidden = {}
        timed = is_timed(request.config, graph)
        if timed and "time" in graph.nodes[node_type] and not graph.seeds_are_edges:
            times = self.rows(graph.nodes[node_type], "time").take(seeds)
        elif timed:
            times = np.full(len(seeds), _NOW)
        if graph.seeds_are_edges:
            hidden = self.links.hidden(request.split, timed)
        disjoint = request.config.disjoint or timed
        nodes = [Reached(stored["count"], disjoint) for stored in graph.nodes]
        keys = pack(np.arange(len(seeds)) * disjoint, seeds)
        nodes[node_type] = Reached(graph.nodes[node_type]["count"], disjoint, keys)
        data = self._sample(nodes, request, disjoint, times, hidden)
        data.node_stores[node_type].batch_size = len(seeds)
        return data

    def around_edges(
        self,
        seeds: np.ndarray,
        request: SampleRequest,
        of_step: np.ndarray,
        negatives: np.ndarray | None,
    ) -> PygData:
        """`of_step` has the seeds of all ranks, and `negatives` is `[seeds, count]` of targets."""
        links = export.seed_edges(self.graph, seeds, self.rows)
        if negatives is not None:
            links = _with_negatives(links, negatives)
        hidden = self.links.hidden(request.split, is_timed(request.config, self.graph), of_step)
        return self._around_links(links, request, hidden)

    def around_pairs(
        self, pairs: np.ndarray, request: SampleRequest, *, may_be_joined: bool
    ) -> PygData:
        """Around `[2, pairs]` of nodes, as of now. One that is joined needs `disjoint`."""
        links = {"edge_label_index": pairs}
        if "time" in self.graph.seed_type:
            links["edge_label_time"] = np.full(pairs.shape[1], _NOW)
        timed = is_timed(request.config, self.graph)
        hidden = self.links.hidden(None, timed, pairs=pairs) if may_be_joined else {}
        return self._around_links(links, request, hidden)

    def _around_links(
        self, links: dict[str, np.ndarray], request: SampleRequest, hidden: Mapping[int, Hidden]
    ) -> PygData:
        graph = self.graph
        count = len(request.keys)
        times = links["edge_label_time"][:count] if is_timed(request.config, graph) else None
        disjoint = request.config.disjoint or times is not None
        nodes = [Reached(stored["count"], disjoint) for stored in graph.nodes]
        # A negative shares the group of its positive.
        groups = np.resize(np.arange(count) * disjoint, links["edge_label_index"].shape[1])
        places = np.stack([pack(groups, ends) for ends in links["edge_label_index"]])
        for number, keys in zip(graph.ends_of(graph.seed_type), places, strict=True):
            nodes[number].to_places(keys)
        data = self._sample(nodes, request, disjoint, times, hidden)
        labels = as_tensors(links | {"edge_label_index": places})
        data.edge_stores[graph.seeds["type"]].update({**labels, "batch_size": count})
        return data

    def _sample(
        self,
        nodes: list[Reached],
        request: SampleRequest,
        disjoint: bool,
        times: np.ndarray | None,
        hidden: Mapping[int, Hidden],
    ) -> PygData:
        config = request.config
        keys = request.keys if disjoint else request.shared_key
        draws = Draws(
            fanouts=fanouts_of(config, self.graph),
            keys=np.full_like(keys, mix(config.seed)[0]) if config.fixed_neighbors else keys,
            times=None if times is None else comparable(times),
            last=config.temporal_strategy == "last",
            hidden=hidden,
        )
        subgraph = expand(self.graph, self.neighbours, nodes, draws)
        data = self._to_pyg(subgraph)
        for store, reached, counts in zip(
            data.node_stores, nodes, subgraph.node_counts, strict=True
        ):
            store.num_sampled_nodes = counts
            if disjoint:
                store.update(as_tensors({"batch": reached.keys >> 32}))
        for store, counts in zip(data.edge_stores, subgraph.edge_counts, strict=True):
            store.num_sampled_edges = counts
        return data

    def part(self, part: int) -> PygData:
        graph = self.graph
        nodes = [
            Reached(len(ranking.part), False, ranking.nodes_of(part)) for ranking in self.rankings
        ]
        everything = Draws(fanouts=[[-1]] * len(graph.edges), keys=mix(0), by_weight=False)
        data = self._to_pyg(expand(graph, self.neighbours, nodes, everything))
        for number, (store, reached) in enumerate(zip(data.node_stores, nodes, strict=True)):
            masks = {"owned": self.rankings[number].part[reached.keys] == part}
            if not graph.seeds_are_edges and number == graph.seeds["type"]:
                for split in graph.seeds["splits"]:
                    in_split = np.isin(reached.keys, graph.split(split))
                    masks[f"{split}_mask"] = in_split & masks["owned"]
            store.update(as_tensors(masks))
        return data

    def _node_array(self, number: int, key: str, ids: np.ndarray) -> np.ndarray:
        nodes = self.graph.nodes[number]
        by_part = self._content.get("features_by_part")
        if key == "x" and by_part and by_part[number]:
            rows = self._open(nodes["name"], key, by_part[number])
            return rows.take(self.rankings[number].rank[ids])
        return self.rows(nodes, key).take(ids)

    def _to_pyg(self, subgraph: Subgraph) -> PygData:
        from torch_geometric.data import Data, HeteroData

        graph = self.graph
        data = HeteroData() if graph.typed else Data()
        for number, nodes in enumerate(graph.nodes):
            store = data[nodes["name"]] if graph.typed else data
            ids = subgraph.nodes[number].keys & 0xFFFFFFFF
            arrays = {
                name: self._node_array(number, key, ids)
                for key, name in _NODE_ARRAYS.items()
                if key in nodes
            }
            store.update(as_tensors(arrays | {"n_id": ids}))
            store.num_nodes = len(ids)
        for edges, drawn in zip(graph.edges, subgraph.edges, strict=True):
            store = data[tuple(edges["name"])] if graph.typed else data
            arrays = {
                name: self.rows(edges, key).take(drawn[2])
                for key, name in _EDGE_ARRAYS.items()
                if key in edges
            }
            store.update(as_tensors(arrays | {"edge_index": drawn[:2], "e_id": drawn[2]}))
        return data


def _with_negatives(links: dict[str, np.ndarray], negatives: np.ndarray) -> dict[str, np.ndarray]:
    """All positives, then the first negative of each, then the second, and so on."""
    sources, targets = links["edge_label_index"]
    turns = 1 + negatives.shape[1]
    arrays = {
        "edge_label_index": np.stack([np.tile(sources, turns), np.append(targets, negatives.T)]),
        "edge_label": (np.arange(turns * len(sources)) < len(sources)).astype(np.float32),
    }
    if "edge_label" in links:
        arrays["positive_label"] = links["edge_label"]
    if "edge_label_time" in links:
        arrays["edge_label_time"] = np.tile(links["edge_label_time"], turns)
    return arrays


def as_tensors(arrays: dict[str, np.ndarray]) -> dict[str, "torch.Tensor"]:
    import torch

    return {
        name: torch.from_numpy(array.astype(torch_dtype(array.dtype), copy=False))
        for name, array in arrays.items()
    }
