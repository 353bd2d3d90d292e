"""A graph's batches: which seeds come at each step, and the subgraphs around them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.config.base import MAX_WORKERS
from raydata.core.order.hashing import mix
from raydata.core.order.positions import (
    BatchSlice,
    EpochSpec,
    GroupLanes,
    Shuffle,
    Stream,
    positions_of,
)
from raydata.core.source import BatchSource, LoadStats, as_sample_id
from raydata.formats.columns import hash_ids
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.sample import kernels
from raydata.kinds.graphs.sample.features import MappedRows
from raydata.kinds.graphs.sample.subgraphs import PygData, SampleRequest, Subgraphs, as_tensors


class GivenNodes(NamedTuple):
    """Seeds in place of a split's."""

    type: int
    numbers: np.ndarray


class GraphSource(BatchSource):
    max_threads = MAX_WORKERS

    def __init__(
        self,
        subgraphs: Subgraphs,
        config: GraphConfig,
        spec: EpochSpec,
        nodes: GivenNodes | None = None,
    ) -> None:
        self._subgraphs = subgraphs
        self._config = config
        graph = subgraphs.graph
        self._seeds: MappedRows | np.ndarray
        if nodes is None:
            self._type = graph.seeds["type"]
            self._of_edges = graph.seeds_are_edges
            self._seeds = MappedRows(graph.shards, graph.seeds["splits"][spec.split])
        else:
            self._type = nodes.type
            self._of_edges = False
            self._seeds = nodes.numbers
        self._by_part = config.locality == "parts" and nodes is None
        self._parts = config.num_parts
        self._ids: dict[str, pa.Array] = {}
        super().__init__(spec, len(self._seeds))

    def shuffled_indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """The places in the split of the seeds at these positions."""
        if not self._by_part:
            return Shuffle(self.total, self.spec).indices(epoch, positions)
        order, sizes = self._subgraphs.seeds_by_part(self.spec.split)
        return np.asarray(order[GroupLanes(sizes, self.spec).indices(epoch, positions)])

    def sample_ids(self, indices: np.ndarray) -> np.ndarray:
        """A hash of a node's id, or of an edge's two ids and its time."""
        columns = self.sample_columns(indices)
        known_by = (columns[key] for key in ("id", "source", "target", "time") if key in columns)
        return as_sample_id(mix(*map(hash_ids, known_by)))

    def sample_columns(self, indices: np.ndarray) -> dict[str, pa.Array]:
        graph = self._subgraphs.graph
        seeds = self._seeds.take(indices)
        if not self._of_edges:
            name = graph.nodes[self._type]["name"]
            return {"id": self._ids_of(name).take(seeds), "n_id": pa.array(seeds)}
        edges = graph.seed_type
        source, _, target = edges["name"]
        ends = self._subgraphs.rows(edges, "ends").take(seeds)
        columns = {
            "source": self._ids_of(source).take(ends[:, 0]),
            "target": self._ids_of(target).take(ends[:, 1]),
        }
        if "time" in edges:
            columns["time"] = pa.array(self._subgraphs.rows(edges, "time").take(seeds))
        return columns | {"e_id": pa.array(seeds)}

    def _ids_of(self, node_type: str) -> pa.Array:
        if node_type not in self._ids:
            graph = self._subgraphs.graph
            nodes = next(nodes for nodes in graph.nodes if nodes["name"] == node_type)
            self._ids[node_type] = graph.ids_of(nodes)
        return self._ids[node_type]

    def batches(self, slices: Sequence[BatchSlice]) -> Iterator[PygData]:
        for slots in slices:
            positions = self.present_in(slots, self.stats)
            inputs = self.admitted(slots.epoch, positions)
            seeds = self._seeds.take(inputs)
            keys = self.spec.bits(Stream.SAMPLE, slots.epoch, positions)
            shared = self.spec.bits(Stream.SAMPLE, slots.epoch, slots.step)
            request = SampleRequest(
                self._config, keys=keys, shared_key=shared, split=self.spec.split
            )
            if self._of_edges:
                negatives = self._negatives(slots.epoch, seeds)
                data = self._subgraphs.around_edges(seeds, request, self._of_step(slots), negatives)
            else:
                data = self._subgraphs.around_nodes(self._type, seeds, request)
            stores = data.edge_stores if self._of_edges else data.node_stores
            stores[self._type].update(as_tensors({"input_id": inputs}))
            self._tally(seeds, data)
            yield data

    def _of_step(self, slots: BatchSlice) -> np.ndarray:
        """The seeds of all ranks, so that what is hidden does not depend on their number."""
        whole = slots._replace(start=0, stop=self.count(slots.epoch, slots.step))
        positions = positions_of([whole], self.spec.global_batch_size)
        return self._seeds.take(self.admitted(slots.epoch, positions))

    def _negatives(self, epoch: int, seeds: np.ndarray) -> np.ndarray | None:
        config = self._config
        split = self.spec.split
        subgraphs = self._subgraphs
        if not config.num_negatives:
            return None
        if split == "train":
            keys = self.spec.bits(Stream.NEGATIVES, epoch, seeds)
        else:
            keys = mix(config.seed, Stream.NEGATIVES, seeds)
        sources = subgraphs.rows(subgraphs.graph.seed_type, "ends").take(seeds)[:, 0].copy()
        by_degree = config.negative_sampling == "degree"
        return subgraphs.links.negatives(split, sources, keys, config.negatives(split), by_degree)

    def _tally(self, seeds: np.ndarray, data: PygData) -> None:
        subgraphs = self._subgraphs
        parts = subgraphs.parts_of(self._type, seeds, self._of_edges)
        nodes = sum(
            kernels.count_parts(ranking.part, store.n_id.numpy(), self._parts)
            for ranking, store in zip(subgraphs.rankings, data.node_stores, strict=True)
        )
        tallies = {"seed": np.bincount(parts, minlength=self._parts), "node": nodes}
        self.stats.add(LoadStats(tallies=tallies))

    def describe(
        self, tallies: dict[str, np.ndarray], rank: int, world_size: int
    ) -> dict[str, float]:
        """A rank's own parts are those whose lanes its slots overlap."""
        own_parts = slice(
            rank * self._parts // world_size, -(-(rank + 1) * self._parts // world_size)
        )
        return {
            f"local_{name}_share": float(counts[own_parts].sum() / max(counts.sum(), 1))
            for name, counts in tallies.items()
        }
