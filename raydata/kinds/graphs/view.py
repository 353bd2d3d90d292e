"""Models on graphs, for the labels of nodes or of edges, or for links."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError, InputError
from raydata.core.loader.tensors import to_numpy, to_torch
from raydata.core.order.hashing import mix
from raydata.formats.columns import hash_ids
from raydata.formats.options import is_position
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.graph import put_rows
from raydata.kinds.graphs.sample.subgraphs import SampleRequest, fanouts_of
from raydata.kinds.graphs.store import GraphStore
from raydata.records.edges import NODE
from raydata.records.table import IdFiles
from raydata.records.vocabulary import Vocabulary
from raydata.tasks.base import Column, LearningTask
from raydata.tasks.classification import Classes
from raydata.tasks.jobs import Job, Plan, TrainedModel, require_method
from raydata.tasks.objective import Evaluation, Incomparable, SampleKeys
from raydata.tasks.ranking import (
    EMBEDDING,
    RankedLinks,
    beside_queries,
    best_targets,
    edge_logits,
    embedding_table,
)
from raydata.tasks.supervised import Describe, Supervised

if TYPE_CHECKING:
    from torch import Tensor
    from torch_geometric.data import Data, HeteroData
    from torch_geometric.data.storage import BaseStorage

    Subgraph: TypeAlias = Data | HeteroData

_BATCHES_AT_ONCE = 16
#: For ranking, where the pairs share one subgraph.
_PAIRS_AT_ONCE = 8192


class GraphObjective(Supervised):
    data: GraphStore
    needs_store = True
    takes_rows = True
    judged_by = ("num_negatives", "num_eval_negatives", "negative_sampling")

    @property
    def _of_links(self) -> bool:
        return bool(self.data.config.num_negatives)

    @property
    def classes(self) -> Classes:
        if self._of_links:
            return []
        seed_type = self.data.graph.seed_type
        if "y" not in seed_type or np.prod(seed_type["y"][0]["shape"][1:]) != 1:
            raise ConfigError(
                f"A sweep needs one label for each seed in {self.data.uri}. Set `label_column` or "
                "`labels`; to predict links, set `num_negatives`."
            )
        return self.data.classes or list(range(self.data.num_classes))

    @functools.cached_property
    def task(self) -> LearningTask:
        if self._of_links:
            return RankedLinks(self.wanted, negatives=self.data.config.negatives("val"))
        return super().task

    def _seeds(self, batch: "Subgraph") -> "BaseStorage":
        graph = self.data.graph
        stores = batch.edge_stores if graph.seeds_are_edges else batch.node_stores
        return stores[graph.seeds["type"]]

    @property
    def _label_key(self) -> str:
        return "edge_label" if self.data.graph.seeds_are_edges else "y"

    def targets(self, batch: "Subgraph") -> "Tensor":
        labels = self._seeds(batch)[self._label_key]
        if self._of_links:
            return labels
        labels = labels[: self.size(batch)].reshape(-1)
        return labels.long() if self.data.num_classes else labels.float()

    def size(self, batch: "Subgraph") -> int:
        return int(self._seeds(batch).batch_size)

    @property
    def for_evaluation(self) -> GraphStore:
        fanouts = fanouts_of(self.data.config, self.data.graph)
        is_drawn = any(fanout > 0 for hops in fanouts for fanout in hops)
        if not is_drawn:
            return self.data
        if self._of_links and all(len(set(hops)) == 1 for hops in fanouts):
            # A node then has the same neighbours wherever it is reached, so many negatives can
            # share a subgraph.
            return self.data.with_options(fixed_neighbors=True)
        return self.data.with_options(disjoint=True)

    def kept_shards(self) -> object:
        graph = self.data.graph
        # The labels of nodes say how many classes there are.
        labels = None if graph.seeds_are_edges else graph.seed_type["y"]
        return [labels, *(nodes["ids"] for nodes in graph.nodes)]

    def batches_for(self, trained: TrainedModel, split: str, job: Job) -> Iterator["Subgraph"]:
        theirs: GraphStore = trained.data
        if _form(theirs) != _form(self.data):
            raise Incomparable("its graph has other types, features or seeds")
        their_numbers = []
        for name in _node_types(self.data):
            numbers = Vocabulary(theirs.node_ids(name)).numbers(self.data.node_ids(name))
            their_numbers.append(to_torch(np.array(numbers, np.int64)))
        columns = to_torch(self.columns_in(GraphObjective(theirs).classes))
        for batch in super().batches_for(trained, split, job):
            for nodes, numbers in zip(batch.node_stores, their_numbers, strict=True):
                nodes.n_id = numbers[nodes.n_id]
            _move_centres(batch, self.data, theirs)
            if self.classes:
                labelled = self._seeds(batch)
                labelled[self._label_key] = columns[labelled[self._label_key].long().clamp(min=-1)]
            yield batch

    def score(self, trained: TrainedModel, split: str, job: Job) -> Evaluation:
        """A rank among fewer negatives would only look better, so it is left out."""
        if job.only is not None:
            data = _with_only(self.data, split, job.only)
            objective = GraphObjective(data, self.wanted, self.exclude_seen, self.decision)
            return objective.score(trained, split, replace(job, only=None))
        evaluation = super().score(trained, split, job)
        if self.data.config.negatives(split) == self.data.config.negatives("test"):
            return evaluation
        metrics = evaluation.metrics.items()
        unranked = {name: value for name, value in metrics if not RankedLinks.needs_ranks(name)}
        return replace(evaluation, metrics=unranked)

    def sample_keys(self, split: str, earlier: GraphStore, job: Job) -> SampleKeys:
        """A seed is known by the user's ids. Within one type, an edge is the same both ways."""
        graph = self.data.graph
        chosen = graph.split(split)
        if not graph.seeds_are_edges:
            return {"id": hash_ids(graph.ids_of(graph.nodes[graph.seeds["type"]]).take(chosen))}
        types = graph.ends_of(graph.seed_type)
        ends = graph.rows(graph.seed_type, "ends").read()[chosen].T
        ids = [graph.ids_of(graph.nodes[number]) for number in types]
        hashes = np.stack([hash_ids(ids[side].take(ends[side])) for side in (0, 1)])
        if types[0] == types[1]:
            hashes = np.sort(hashes, axis=0)
        return {"id": mix(*hashes)}

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        describe = self.task.describe if self._of_links else self.describer(job)
        predictor = _GraphPredictor(self.for_evaluation, trained, job)
        if self.data.graph.seeds_are_edges:
            return predictor.plan_edges(path, describe)
        return predictor.plan_nodes(path, describe)

    def plan_embeddings(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        return _GraphPredictor(self.for_evaluation, trained, job).plan_embeddings(path)

    def request_columns(self, job: Job) -> list[Column]:
        """Those by which an input's ids are found."""
        config = self.data.config
        names = ["id"]
        if self.data.graph.seeds_are_edges:
            names += ["source", "target"]
            for edges in config.edges:
                names += _named([edges.source_column, edges.target_column])
        for node_type in _node_types(self.data):
            names += _id_columns(config, node_type)
        return list(map(Column, dict.fromkeys(names)))

    def answer_columns(self) -> list[Column]:
        columns = self.task.answer_columns()
        if self._of_links:
            return columns
        return [*(column._replace(required=False) for column in columns), EMBEDDING]


def _node_types(data: GraphStore) -> list[str]:
    return [nodes["name"] for nodes in data.graph.nodes]


def _form(data: GraphStore) -> object:
    """What two graphs must have in common for one model to run on both."""
    graph = data.graph
    features = [
        (part["name"], part["x"][0]["shape"][1:] if "x" in part else None)
        for part in graph.nodes + graph.edges
    ]
    has_classes = bool(data.num_classes)
    has_negatives = bool(data.config.num_negatives)
    return features, graph.seed_type["name"], has_classes, has_negatives


def _move_centres(batch: "Subgraph", ours: GraphStore, theirs: GraphStore) -> None:
    """Give a batch of our store the features that theirs would have, in place."""
    for key, stores, our_types, their_types in (
        ("x", batch.node_stores, ours.graph.nodes, theirs.graph.nodes),
        ("edge_attr", batch.edge_stores, ours.graph.edges, theirs.graph.edges),
    ):
        for store, our_type, their_type in zip(stores, our_types, their_types, strict=True):
            shift = np.subtract(our_type.get("centres", 0), their_type.get("centres", 0))
            if np.any(shift):
                store[key] = (store[key] + to_torch(shift)).float()


def _with_only(data: GraphStore, split: str, flags: np.ndarray) -> GraphStore:
    """The store, with just the flagged seeds in this split."""
    graph = data.graph
    chunks = put_rows(data.shards, [graph.split(split)[flags]])
    kept = graph.seeds | {"splits": graph.seeds["splits"] | {split: chunks}}
    return data.with_split(split, int(flags.sum()), graph=graph.json | {"seeds": kept})


def _id_columns(config: GraphConfig, node_type: str) -> list[str]:
    """What a column of this type's ids may be called, by the graph's config."""
    names = [nodes.id_column for nodes in config.nodes if (nodes.type or NODE) == node_type]
    for edges in config.edges:
        if edges.type and edges.type[0] != edges.type[2]:
            ends = {edges.type[0]: edges.source_column, edges.type[2]: edges.target_column}
            names.append(ends.get(node_type))
    return _named([*names, node_type, f"{node_type}_id"])


def _named(columns: Sequence[str | None]) -> list[str]:
    """Those that are set, and by a name rather than by a position."""
    return [name for name in columns if name and not is_position(name)]


def _forward(model: Any, batch: "Subgraph") -> "Tensor":
    return model(batch)


def _embed(model: Any, batch: "Subgraph") -> "Tensor":
    return model.embed(batch)


@dataclass(frozen=True)
class _GraphPredictor:
    """A trained model over nodes, pairs of them, or sources that need targets.

    A ticket has the numbers of some inputs' nodes, with a row for each end.
    """

    #: With options under which a prediction does not depend on the rest of the input.
    data: GraphStore
    trained: TrainedModel
    job: Job

    def plan_nodes(self, path: str, describe: Describe) -> Plan:
        tickets = self._node_tickets(path, self.data.graph.seed_type["name"])
        return functools.partial(self._predict_nodes, describe), tickets

    def plan_embeddings(self, path: str) -> Plan:
        require_method(self.trained, "embed")
        type_number = self.data.type_number(self.job.node_type or self.data.seed_node_type)
        tickets = self._node_tickets(path, _node_types(self.data)[type_number])
        return functools.partial(self._embeddings, type_number), tickets

    def plan_edges(self, path: str, describe: Describe) -> Plan:
        config = self.data.config
        edge_type = tuple(self.data.graph.seed_type["name"])
        types = {"source": edge_type[0], "target": edge_type[2]}
        names = {role: _id_columns(config, node_type) for role, node_type in types.items()}
        if types["source"] == types["target"]:
            tables = [edges for edges in config.edges if edges.type in (None, edge_type)]
            names = {
                "source": _named([edges.source_column for edges in tables]),
                "target": _named([edges.target_column for edges in tables]),
            }
        files = IdFiles(path, names, self.job.ingestion())
        if config.num_negatives:
            if len(files.columns) == 1:
                sources = {"source": types["source"]}
                return self._best_targets, self._tickets(files, sources, _BATCHES_AT_ONCE)
            if files.named.keys() == {"source"}:
                raise InputError(
                    f"{path} has the sources, and no column is named for the targets. To score "
                    "pairs, name one `target`; for the best targets, give the sources alone."
                )
            self.job.ranks_nothing("a probability for each pair")
        tickets = self._tickets(files, types, _BATCHES_AT_ONCE * self.job.batch_size)
        return functools.partial(self._predict_pairs, describe), tickets

    def _node_tickets(self, path: str, node_type: str) -> list[np.ndarray]:
        names = {
            "id" if name == node_type else f"{name} ids": _id_columns(self.data.config, name)
            for name in _node_types(self.data)
        }
        files = IdFiles(path, names, self.job.ingestion())
        return self._tickets(files, {"id": node_type}, _BATCHES_AT_ONCE * self.job.batch_size)

    def _tickets(self, files: IdFiles, types: dict[str, str], size: int) -> list[np.ndarray]:
        """`types` has the node type of each role, and a ticket has `size` inputs."""
        ids = files.read(list(types))
        ends = np.stack(
            [
                files.numbers(ids[role], self.data.node_ids(name), "the model's graph", name)
                for role, name in types.items()
            ]
        )
        return [ends[:, start : start + size] for start in range(0, ends.shape[1], size)]

    def _run(
        self,
        method: Callable[[Any, "Subgraph"], "Tensor"],
        sample: Callable[[np.ndarray, SampleRequest], "Subgraph"],
        ends: np.ndarray,
        batch_size: int | None = None,
        config: GraphConfig | None = None,
    ) -> np.ndarray:
        """The outputs of `method` for the subgraphs that `sample` gives, batch by batch."""
        batch_size = batch_size or self.job.batch_size
        outputs = []
        for start in range(0, ends.shape[1], batch_size):
            batch_ends = ends[:, start : start + batch_size]
            # Keyed by the nodes, so that a prediction does not depend on the rest of the input.
            request = SampleRequest(config or self.data.config, mix(*batch_ends), mix(0))
            batch = sample(batch_ends if len(ends) == 2 else batch_ends[0], request)
            outputs.append(to_numpy(self.trained.run(method, batch)))
        return np.concatenate(outputs)

    def _ids(self, type_number: int, nodes: np.ndarray) -> pa.Array:
        return self.data.node_ids(_node_types(self.data)[type_number]).take(nodes)

    def _predict_nodes(self, describe: Describe, ticket: np.ndarray) -> pa.Table:
        type_number = self.data.graph.seeds["type"]
        sample = functools.partial(self.data.subgraphs.around_nodes, type_number)
        columns = describe(self._run(_forward, sample, ticket), ticket.shape[1])
        return pa.table({"id": self._ids(type_number, ticket[0])} | columns)

    def _embeddings(self, type_number: int, ticket: np.ndarray) -> pa.Table:
        sample = functools.partial(self.data.subgraphs.around_nodes, type_number)
        return embedding_table(self._ids(type_number, ticket[0]), self._run(_embed, sample, ticket))

    def _predict_pairs(self, describe: Describe, ticket: np.ndarray) -> pa.Table:
        graph = self.data.graph
        sample = functools.partial(self.data.subgraphs.around_pairs, may_be_joined=True)
        disjoint = self.data.config.model_copy(update={"disjoint": True})
        columns = describe(self._run(_forward, sample, ticket, config=disjoint), ticket.shape[1])
        sources, targets = map(self._ids, graph.ends_of(graph.seed_type), ticket)
        return pa.table({"source": sources, "target": targets} | columns)

    def _best_targets(self, ticket: np.ndarray) -> pa.Table:
        data = self.data
        sample = functools.partial(data.subgraphs.around_pairs, may_be_joined=False)
        source_type, _, target_type = data.graph.seed_type["name"]
        target_ids = data.node_ids(target_type)
        batch_size = None if data.is_disjoint else _PAIRS_AT_ONCE
        answers = []
        for source in ticket[0].tolist():
            targets = data.subgraphs.links.new_targets(source)
            logits = np.zeros(0)
            if len(targets):
                pairs = np.stack([np.full(len(targets), source), targets])
                logits = edge_logits(self._run(_forward, sample, pairs, batch_size), len(targets))
            answers.append(best_targets(logits, targets, target_ids, self.job.ranking_length))
        queries = pa.table({"source": data.node_ids(source_type).take(ticket[0])})
        return beside_queries(queries, answers)
