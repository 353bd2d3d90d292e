"""Models on graphs, for the labels of nodes or of edges."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError, InputError
from raydata.core.loader import tensors
from raydata.core.order.hashing import mix
from raydata.core.order.splits import SPLITS
from raydata.core.store.ingestion import Ingestion
from raydata.formats import named_columns
from raydata.formats.ids import number_ids
from raydata.graphs.config import GraphConfig
from raydata.graphs.source import fanouts_of
from raydata.graphs.store import GraphStore
from raydata.objectives.base import Incomparable
from raydata.objectives.jobs import Job, Plan, TrainedModel
from raydata.objectives.supervised import Supervised

_BATCHES_AT_ONCE = 16


class GraphObjective(Supervised):
    data: GraphStore
    needs_store = True
    split_keys = ("test_ratio", "seed")

    @classmethod
    def given_splits(cls, config: GraphConfig, run: Ingestion) -> set[str]:
        masks = any("train_mask" in store for store in getattr(config.data, "node_stores", ()))
        listed = any(nodes.split_column or nodes.train is not None for nodes in config.nodes)
        return set(SPLITS) if config.dataset or masks or listed else {"train"}

    @property
    def classes(self) -> list[Any]:
        owner = self.data.graph.seed_type
        if "y" not in owner or np.prod(owner["y"][0]["shape"][1:]) != 1:
            raise ConfigError(
                f"A sweep needs one label for each seed in {self.data.uri}. Set `label_column` or "
                "`labels`; to predict links, use `kind: relations`."
            )
        return self.data.classes or list(range(self.data.num_classes))

    @property
    def for_evaluation(self) -> GraphStore:
        fanouts = fanouts_of(self.data.config, self.data.graph)
        drawn = any(fanout > 0 for hops in fanouts for fanout in hops)
        return self.data.with_options(disjoint=True) if drawn else self.data

    def _seeds(self, batch: Any) -> Any:
        graph = self.data.graph
        stores = batch.edge_stores if graph.seeds_are_edges else batch.node_stores
        return stores[graph.seeds["type"]]

    def targets(self, batch: Any) -> Any:
        seeds = self._seeds(batch)
        labels = seeds.edge_label if self.data.graph.seeds_are_edges else seeds.y
        labels = labels[: seeds.batch_size].reshape(-1)
        return labels.long() if self.data.num_classes else labels.float()

    def kept_shards(self) -> Any:
        graph = self.data.graph
        # The labels of nodes say how many classes there are.
        labels = None if graph.seeds_are_edges else graph.seed_type["y"]
        return [labels, *(nodes["ids"] for nodes in graph.nodes)]

    def translate(self, trained: TrainedModel, split: str, job: Job) -> Iterator[Any]:
        theirs: GraphStore = trained.data
        if _form(theirs) != _form(self.data):
            raise Incomparable("its graph has other types, features or seeds")
        numbers = []
        for name in (nodes["name"] for nodes in self.data.graph.nodes):
            found = number_ids(self.data.node_ids(name), theirs.node_ids(name))
            numbers.append(tensors.to_torch(np.array(found, np.int64)))
        columns = tensors.to_torch(self.columns_in(GraphObjective(theirs).classes))
        key = "edge_label" if self.data.graph.seeds_are_edges else "y"
        for batch in super().translate(trained, split, job):
            for store, own in zip(batch.node_stores, numbers, strict=True):
                store.n_id = own[store.n_id]
            if self.classes:
                seeds = self._seeds(batch)
                seeds[key] = columns[seeds[key].long().clamp(min=-1)]
            yield batch

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        graph = self.data.graph
        name = graph.seed_type["name"]
        types = {"source": name[0], "target": name[2]} if graph.seeds_are_edges else {"id": name}
        given = named_columns.read_ids(path, list(types), job.ingestion())
        numbers = [number_ids(given[role], self.data.node_ids(own)) for role, own in types.items()]
        for role, own in zip(types, numbers, strict=True):
            lost = np.flatnonzero(own < 0)
            if len(lost):
                raise InputError(
                    f"{path}, row {lost[0] + 1}: the model's graph has no node "
                    f"{given[role][lost[0]].as_py()!r}. Remove it, or sweep on a graph that has it."
                )
        seeds, step = np.stack(numbers).astype(np.int64), job.batch_size
        size = _BATCHES_AT_ONCE * step
        tickets = [seeds[:, start : start + size] for start in range(0, seeds.shape[1], size)]
        return functools.partial(self._predict, trained, types, step), tickets

    def _predict(
        self, trained: TrainedModel, types: dict[str, str], step: int, seeds: np.ndarray
    ) -> pa.Table:
        data, outputs = self.for_evaluation, []
        around = data.subgraphs.around_pairs if len(seeds) == 2 else data.subgraphs.around_nodes
        for start in range(0, seeds.shape[1], step):
            own = seeds[:, start : start + step]
            # Keyed by the nodes, so that a prediction does not depend on the rest of the input.
            batch = around(own if len(own) == 2 else own[0], data.config, mix(*own), mix(0))
            outputs.append(tensors.to_numpy(trained(batch)))
        ids = {
            role: data.node_ids(name).take(own)
            for (role, name), own in zip(types.items(), seeds, strict=True)
        }
        return pa.table(ids | self.describe(np.concatenate(outputs), seeds.shape[1]))


def _form(data: GraphStore) -> Any:
    """What two graphs must have in common for one model to run on both."""
    graph = data.graph
    features = [
        (owner["name"], owner["x"][0]["shape"][1:] if "x" in owner else None)
        for owner in graph.nodes + graph.edges
    ]
    return features, graph.seed_type["name"], bool(data.num_classes)
