"""A trained graph model over nodes, pairs of them, or sources that need targets."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.loader import tensors
from raydata.core.order.hashing import mix
from raydata.formats.options import is_position
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.graph import NODE
from raydata.kinds.graphs.sample.subgraphs import SampleRequest
from raydata.kinds.graphs.store import GraphStore
from raydata.records.named_columns import IdFiles
from raydata.tasks import links
from raydata.tasks.jobs import Job, Plan, TrainedModel, require_method

_BATCHES_AT_ONCE = 16
#: For ranking, where the pairs share one subgraph.
_PAIRS_AT_ONCE = 8192


@dataclass(frozen=True)
class Predictor:
    #: With options under which a prediction does not depend on the rest of the input.
    data: GraphStore
    trained: TrainedModel
    job: Job

    def plan(self, path: str, describe: Callable[[Any, int], dict[str, Any]]) -> Plan:
        """`describe` turns the outputs for some rows into columns."""
        name = self.data.graph.seed_type["name"]
        if not self.data.graph.seeds_are_edges:
            return self._plan_nodes(path, name, functools.partial(self._nodes, describe))
        types = {"source": name[0], "target": name[2]}
        names = {role: _names_of(self.data.config, own) for role, own in types.items()}
        if name[0] == name[2]:
            given = [own for own in self.data.config.edges if own.type in (None, tuple(name))]
            names = {
                role: _given([getattr(own, f"{role}_column") for own in given]) for role in types
            }
        files = IdFiles(path, names, self.job.ingestion())
        if self.data.config.num_negatives and len(files.columns) == 1:
            return self._plan(files, {"source": name[0]}, self._best_targets, rows=_BATCHES_AT_ONCE)
        if self.data.config.num_negatives and files.named.keys() == {"source"}:
            raise InputError(
                f"{path} has the sources, and no column is named for the targets. To score pairs, "
                "name one `target`; for the best targets, give the sources alone."
            )
        if self.data.config.num_negatives:
            self.job.ranks_nothing("a probability for each pair")
        return self._plan(files, types, functools.partial(self._pairs, describe))

    def plan_embeddings(self, path: str) -> Plan:
        require_method(self.trained, "embed")
        number = self.data.type_number(self.job.node_type or self.data.seed_node_type)
        work = functools.partial(self._embeddings, number)
        return self._plan_nodes(path, self.data.graph.nodes[number]["name"], work)

    def _plan_nodes(self, path: str, node_type: str, work: Callable[..., pa.Table]) -> Plan:
        types = [nodes["name"] for nodes in self.data.graph.nodes]
        names = {
            "id" if own == node_type else f"{own} ids": _names_of(self.data.config, own)
            for own in types
        }
        return self._plan(IdFiles(path, names, self.job.ingestion()), {"id": node_type}, work)

    def _plan(
        self, files: IdFiles, types: dict[str, str], work: Callable[..., pa.Table], rows: int = 0
    ) -> Plan:
        given = files.read(list(types))
        seeds = np.stack(
            [
                files.numbers(given[role], self.data.node_ids(name), "the model's graph", name)
                for role, name in types.items()
            ]
        )
        rows = rows or _BATCHES_AT_ONCE * self.job.batch_size
        return work, [seeds[:, start : start + rows] for start in range(0, seeds.shape[1], rows)]

    def _run(
        self,
        method: Callable[[Any, Any], Any],
        around: Callable[[np.ndarray, SampleRequest], Any],
        seeds: np.ndarray,
        step: int = 0,
        **options: Any,
    ) -> np.ndarray:
        config = self.data.config.model_copy(update=options)
        outputs = []
        step = step or self.job.batch_size
        for start in range(0, seeds.shape[1], step):
            own = seeds[:, start : start + step]
            # Keyed by the nodes, so that a prediction does not depend on the rest of the input.
            batch = around(
                own if len(own) == 2 else own[0], SampleRequest(config, mix(*own), mix(0))
            )
            outputs.append(tensors.to_numpy(self.trained.run(method, batch)))
        return np.concatenate(outputs)

    def _ids(self, number: int, nodes: np.ndarray) -> pa.Array:
        return self.data.node_ids(self.data.graph.nodes[number]["name"]).take(nodes)

    def _nodes(self, describe: Callable[[Any, int], dict[str, Any]], seeds: np.ndarray) -> pa.Table:
        number = self.data.graph.seeds["type"]
        around = functools.partial(self.data.subgraphs.around_nodes, number)
        columns = describe(self._run(_forward, around, seeds), seeds.shape[1])
        return pa.table({"id": self._ids(number, seeds[0])} | columns)

    def _embeddings(self, number: int, seeds: np.ndarray) -> pa.Table:
        around = functools.partial(self.data.subgraphs.around_nodes, number)
        vectors = self._run(lambda model, batch: model.embed(batch), around, seeds)
        return links.embedding_table(self._ids(number, seeds[0]), vectors)

    def _pairs(self, describe: Callable[[Any, int], dict[str, Any]], seeds: np.ndarray) -> pa.Table:
        around = functools.partial(self.data.subgraphs.around_pairs, may_be_joined=True)
        columns = describe(self._run(_forward, around, seeds, disjoint=True), seeds.shape[1])
        source, target = map(self._ids, self.data.graph.ends_of(self.data.graph.seed_type), seeds)
        return pa.table({"source": source, "target": target} | columns)

    def _best_targets(self, seeds: np.ndarray) -> pa.Table:
        data = self.data
        tables = []
        around = functools.partial(data.subgraphs.around_pairs, may_be_joined=False)
        source_type, _, target_type = data.graph.seed_type["name"]
        source_ids = data.node_ids(source_type)
        target_ids = data.node_ids(target_type)
        step = 0 if data.is_disjoint else _PAIRS_AT_ONCE
        for source in seeds[0].tolist():
            targets = data.subgraphs.links.new_targets(source)
            pairs = np.stack([np.full(len(targets), source), targets])
            logits = np.zeros(0)
            if len(targets):
                logits = links.checked(self._run(_forward, around, pairs, step), len(targets))
            best = links.best_targets(logits, targets, target_ids, self.job.top_k)
            tables.append(
                pa.table({"source": pa.repeat(source_ids[source], len(best["rank"]))} | best)
            )
        return pa.concat_tables(tables)


def _names_of(config: GraphConfig, node_type: str) -> list[str]:
    """What a column of this type's ids may be called, by the graph's config."""
    names = [own.id_column for own in config.nodes if (own.type or NODE) == node_type]
    for own in config.edges:
        if own.type and own.type[0] != own.type[2]:
            ends = {own.type[0]: own.source_column, own.type[2]: own.target_column}
            names.append(ends.get(node_type))
    return _given([*names, node_type, f"{node_type}_id"])


def column_names(data: GraphStore) -> list[str]:
    """Those by which an input's ids are found."""
    names = ["id"]
    if data.graph.seeds_are_edges:
        names += ["source", "target"]
        for own in data.config.edges:
            names += _given([own.source_column, own.target_column])
    names += [name for own in data.graph.nodes for name in _names_of(data.config, own["name"])]
    return list(dict.fromkeys(names))


def _given(names: list[str | None]) -> list[str]:
    return [name for name in names if name and not is_position(name)]


def _forward(model: Any, batch: Any) -> Any:
    return model(batch)
