"""A trained model over a graph's nodes and pairs: on its own graph, or on a later one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.loader.tensors import to_numpy
from raydata.core.order.hashing import mix
from raydata.formats.options import is_position
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.remapping import AsInTraining, node_types
from raydata.kinds.graphs.sample.subgraphs import SampleRequest
from raydata.kinds.graphs.store import GraphStore
from raydata.records.edges import NODE
from raydata.records.table import IdFiles
from raydata.tasks.jobs import Job, Plan, TrainedModel, require_method
from raydata.tasks.ranking import (
    beside_queries,
    best_targets,
    edge_logits,
    embedding_table,
)
from raydata.tasks.supervised import Describe

if TYPE_CHECKING:
    from torch import Tensor
    from torch_geometric.data import Data, HeteroData

    Subgraph: TypeAlias = Data | HeteroData

_BATCHES_AT_ONCE = 16
#: For ranking, where the pairs share one subgraph.
_PAIRS_AT_ONCE = 8192


def id_columns(config: GraphConfig, node_type: str) -> list[str]:
    """What a column of this type's ids may be called, by the graph's config."""
    names = [nodes.id_column for nodes in config.nodes if (nodes.type or NODE) == node_type]
    for edges in config.edges:
        if edges.type and edges.type[0] != edges.type[2]:
            ends = {edges.type[0]: edges.source_column, edges.type[2]: edges.target_column}
            names.append(ends.get(node_type))
    return named_columns([*names, node_type, f"{node_type}_id"])


def named_columns(columns: Sequence[str | None]) -> list[str]:
    """Those that are set, and by a name rather than by a position."""
    return [name for name in columns if name and not is_position(name)]


def _cut(ends: np.ndarray, size: int) -> list[np.ndarray]:
    return [ends[:, start : start + size] for start in range(0, ends.shape[1], size)]


def _forward(model: Any, batch: "Subgraph") -> "Tensor":
    return model(batch)


def _embed(model: Any, batch: "Subgraph") -> "Tensor":
    return model.embed(batch)


@dataclass(frozen=True)
class GraphPredictor:
    """A trained model over nodes, pairs of them, or sources that need targets.

    A ticket has the numbers of some inputs' nodes, with a row for each end.
    """

    #: With options under which a prediction does not depend on the rest of the input.
    data: GraphStore
    trained: TrainedModel
    job: Job
    #: Set if `data` is not the model's own store.
    as_in_training: AsInTraining | None = None
    #: What a message calls `data`.
    title: str = "the model's graph"

    def numbered_types(self) -> list[str]:
        """Of the types with new nodes, those for which the model fails without `n_id`."""
        assert self.as_in_training is not None
        numbered = []
        for number, name in enumerate(node_types(self.data)):
            if (self.as_in_training.numbers[number] >= 0).all():
                continue
            batch = self.as_in_training(self._any_batch())
            for nodes in batch.node_stores:
                nodes.n_id = nodes.n_id.clamp(min=0)
            self.trained.run(_forward, batch.clone())
            del batch.node_stores[number].n_id
            try:
                self.trained.run(_forward, batch)
            except (AttributeError, KeyError):
                numbered.append(name)
        return numbered

    def _any_batch(self) -> "Subgraph":
        request = SampleRequest(self.data.config, mix(0), mix(0))
        subgraphs = self.data.subgraphs
        if self.data.graph.seeds_are_edges:
            return subgraphs.around_pairs(np.zeros((2, 1), np.int64), request, may_be_joined=False)
        return subgraphs.around_nodes(self.data.graph.seeds["type"], np.zeros(1, np.int64), request)

    def plan_nodes(self, path: str, describe: Describe) -> Plan:
        tickets = self._node_tickets(path, self.data.graph.seed_type["name"])
        return functools.partial(self._predict_nodes, describe), tickets

    def plan_embeddings(self, path: str | None) -> Plan:
        require_method(self.trained, "embed")
        type_number = self.data.type_number(self.job.node_type or self.data.seed_node_type)
        tickets = self._node_tickets(path, node_types(self.data)[type_number])
        return functools.partial(self._embeddings, type_number), tickets

    def edge_files(self, path: str, others: dict[str, list[str]]) -> tuple[IdFiles, dict[str, str]]:
        """Files with both ends and these other roles, and the node type of each end."""
        config = self.data.config
        edge_type = tuple(self.data.graph.seed_type["name"])
        types = {"source": edge_type[0], "target": edge_type[2]}
        names = {role: id_columns(config, node_type) for role, node_type in types.items()}
        if types["source"] == types["target"]:
            tables = [edges for edges in config.edges if edges.type in (None, edge_type)]
            names = {
                "source": named_columns([edges.source_column for edges in tables]),
                "target": named_columns([edges.target_column for edges in tables]),
            }
        return IdFiles(path, names | others, self.job.ingestion()), types

    def plan_edges(self, path: str, describe: Describe) -> Plan:
        files, types = self.edge_files(path, {})
        if self.data.config.num_negatives:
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

    def _node_tickets(self, path: str | None, node_type: str) -> list[np.ndarray]:
        """Without a `path`, for all nodes of the type that are not gone."""
        size = _BATCHES_AT_ONCE * self.job.batch_size
        if path is None:
            graph = self.data.graph
            nodes = graph.nodes[self.data.type_number(node_type)]
            return _cut(graph.presence_of(nodes).present[None], size)
        names = {
            "id" if name == node_type else f"{name} ids": id_columns(self.data.config, name)
            for name in node_types(self.data)
        }
        files = IdFiles(path, names, self.job.ingestion())
        return self._tickets(files, {"id": node_type}, size)

    def _tickets(self, files: IdFiles, types: dict[str, str], size: int) -> list[np.ndarray]:
        """`types` has the node type of each role, and a ticket has `size` inputs."""
        return _cut(self.numbers_of(files, files.read(list(types)), types), size)

    def numbers_of(
        self, files: IdFiles, ids: dict[str, pa.Array], types: dict[str, str]
    ) -> np.ndarray:
        """A row for each role of `types`."""
        return np.stack([self._numbers(files, ids[role], name) for role, name in types.items()])

    def _numbers(self, files: IdFiles, ids: pa.Array, node_type: str) -> np.ndarray:
        graph = self.data.graph
        nodes = graph.nodes[self.data.type_number(node_type)]
        remedy = "sweep on data that has it"
        if "x" in nodes and self.trained.other_store is None:
            remedy = "give a store that has it, with `--store` or `store=`"
        numbers = files.numbers(ids, graph.ids_of(nodes), self.title, node_type, remedy)
        gone = np.flatnonzero(~graph.presence_of(nodes).has(numbers))
        if "x" in nodes and len(gone):
            raise InputError(
                f"{files.pattern}, row {gone[0] + 1}: {self.title} no longer has the {node_type} "
                f"{ids[gone[0]].as_py()!r}, and so not its features. Remove it, or {remedy}."
            )
        return numbers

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
            if self.as_in_training:
                batch = self.as_in_training(batch)
            outputs.append(to_numpy(self.trained.run(method, batch)))
        return np.concatenate(outputs)

    def _ids(self, type_number: int, nodes: np.ndarray) -> pa.Array:
        return self.data.node_ids(node_types(self.data)[type_number]).take(nodes)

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
