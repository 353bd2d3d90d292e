"""Models on graphs, for the labels of nodes or of edges, or for links."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from raydata.core.errors import ConfigError
from raydata.core.loader import tensors
from raydata.core.order.hashing import mix
from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import hash_ids
from raydata.kinds.graphs import ingest, seeds
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.graph import put_rows
from raydata.kinds.graphs.predicting import Predictor, column_names
from raydata.kinds.graphs.sample.subgraphs import fanouts_of
from raydata.kinds.graphs.store import GraphStore
from raydata.records.vocabulary import number_ids
from raydata.tasks import links
from raydata.tasks.base import Evaluation, Incomparable, Outcomes, SampleKeys
from raydata.tasks.jobs import Column, Job, Plan, TrainedModel
from raydata.tasks.supervised import Supervised


class GraphObjective(Supervised):
    data: GraphStore
    needs_store = takes_rows = True
    judged_by = ("num_negatives", "num_eval_negatives", "negative_sampling")

    @classmethod
    def given_splits(cls, config: GraphConfig, run: Ingestion) -> set[str]:
        if config.dataset:
            return set(SPLITS)
        unsplit = config.model_copy(update={"val_ratio": 0, "test_ratio": 0})
        found = seeds.given_splits(unsplit, ingest.describe(unsplit, run), run)
        return found | {"test"} if found else {"train"}  # only `val` is ever added to given splits

    @property
    def _of_links(self) -> bool:
        return bool(self.data.config.num_negatives)

    @property
    def metrics(self) -> tuple[str, ...]:
        if not self._of_links:
            return super().metrics
        negatives = self.data.config.negatives("val")
        hits = [f"hits@{k}" for k in links.hits_of(self.wanted) if k <= negatives]
        for name in self.wanted:
            if name.startswith("hits@") and name not in hits:
                raise ConfigError(
                    f"{name} needs a K from 1 to the {negatives} negatives that an edge is ranked "
                    "among. Raise `num_eval_negatives`."
                )
        return "auroc", "average_precision", "mrr", *hits, "loss"

    @property
    def classes(self) -> list[Any]:
        if self._of_links:
            return []
        owner = self.data.graph.seed_type
        if "y" not in owner or np.prod(owner["y"][0]["shape"][1:]) != 1:
            raise ConfigError(
                f"A sweep needs one label for each seed in {self.data.uri}. Set `label_column` or "
                "`labels`; to predict links, set `num_negatives`."
            )
        return self.data.classes or list(range(self.data.num_classes))

    @property
    def for_evaluation(self) -> GraphStore:
        fanouts = fanouts_of(self.data.config, self.data.graph)
        drawn = any(fanout > 0 for hops in fanouts for fanout in hops)
        if not drawn:
            return self.data
        if self._of_links and all(len(set(hops)) == 1 for hops in fanouts):
            # A node then has the same neighbours wherever it is reached, so many negatives can
            # share a subgraph.
            return self.data.with_options(fixed_neighbors=True)
        return self.data.with_options(disjoint=True)

    def _seeds(self, batch: Any) -> Any:
        graph = self.data.graph
        stores = batch.edge_stores if graph.seeds_are_edges else batch.node_stores
        return stores[graph.seeds["type"]]

    def targets(self, batch: Any) -> Any:
        own = self._seeds(batch)
        labels = own.edge_label if self.data.graph.seeds_are_edges else own.y
        labels = labels[: own.batch_size].reshape(-1)
        return labels.long() if self.data.num_classes else labels.float()

    def size(self, batch: Any) -> int:
        return int(self._seeds(batch).batch_size)

    def loss(self, output: Any, batch: Any) -> Any:
        if self._of_links:
            return links.loss(output, self._seeds(batch).edge_label)
        return super().loss(output, batch)

    def judge(self, model: Any, batch: Any) -> Outcomes:
        if not self._of_links:
            return super().judge(model, batch)
        logits = links.checked(model(batch), len(self._seeds(batch).edge_label))
        return {"logits": tensors.to_numpy(logits).reshape(-1, self.size(batch)).T}

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        if not self._of_links:
            return super().summarise(outcomes)
        logits = outcomes["logits"]
        true = np.tile(np.arange(logits.shape[1]) == 0, len(logits))
        ranked = links.summarise_ranks(logits, links.hits_of(self.wanted))
        return links.summarise(logits.reshape(-1), true) | ranked

    def sample_keys(self, split: str, earlier: Any, job: Job) -> SampleKeys:
        """A seed is known by the user's ids. Within one type, an edge is the same both ways."""
        graph = self.data.graph
        chosen = graph.split(split)
        if not graph.seeds_are_edges:
            return {"id": hash_ids(graph.ids_of(graph.nodes[graph.seeds["type"]]).take(chosen))}
        types = graph.ends_of(graph.seed_type)
        ends = graph.rows(graph.seed_type, "ends").read()[chosen].T
        ids = [graph.ids_of(graph.nodes[number]) for number in types]
        hashes = np.stack([hash_ids(ids[side].take(ends[side])) for side in (0, 1)])
        return {"id": mix(*(np.sort(hashes, axis=0) if types[0] == types[1] else hashes))}

    def _only(self, split: str, flags: np.ndarray) -> "GraphObjective":
        graph = self.data.graph
        chunks = put_rows(self.data.shards, [graph.split(split)[flags]])
        kept = graph.seeds | {"splits": graph.seeds["splits"] | {split: chunks}}
        data = self.data.with_split(split, int(flags.sum()), graph=graph.json | {"seeds": kept})
        return GraphObjective(data, self.wanted, self.exclude_seen).with_decision(self.decision)

    def score(self, trained: TrainedModel, split: str, job: Job) -> Evaluation:
        """A rank among fewer negatives would only look better, so it is left out."""
        if job.only is not None:
            return self._only(split, job.only).score(trained, split, replace(job, only=None))
        evaluation = super().score(trained, split, job)
        if self.data.config.negatives(split) == self.data.config.negatives("test"):
            return evaluation
        metrics = evaluation.metrics.items()
        unranked = {name: value for name, value in metrics if not name.startswith(("mrr", "hits@"))}
        return replace(evaluation, metrics=unranked)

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
                store = self._seeds(batch)
                store[key] = columns[store[key].long().clamp(min=-1)]
            yield batch

    def request_columns(self, job: Job) -> list[Column]:
        return list(map(Column, column_names(self.data)))

    def answer_columns(self) -> list[Column]:
        if self._of_links:
            return links.answer_columns()
        return [
            *(one._replace(required=False) for one in super().answer_columns()),
            links.EMBEDDING,
        ]

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        return Predictor(self.for_evaluation, trained, job).plan(path, self.describer(job))

    def plan_embeddings(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        return Predictor(self.for_evaluation, trained, job).plan_embeddings(path)

    def describer(self, job: Job) -> Callable[[Any, int], dict[str, Any]]:
        return self.describe if self._of_links else super().describer(job)

    def describe(self, outputs: Any, rows: int, top: int | None = None) -> dict[str, Any]:
        if not self._of_links:
            return super().describe(outputs, rows, top)
        return {"probability": special.expit(links.checked(outputs, rows).astype(np.float64))}


def _form(data: GraphStore) -> Any:
    """What two graphs must have in common for one model to run on both."""
    graph = data.graph
    features = [
        (owner["name"], owner["x"][0]["shape"][1:] if "x" in owner else None)
        for owner in graph.nodes + graph.edges
    ]
    return (
        features,
        graph.seed_type["name"],
        bool(data.num_classes),
        bool(data.config.num_negatives),
    )
