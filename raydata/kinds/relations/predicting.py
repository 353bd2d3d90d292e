"""A trained model of relations over triples, heads that need tails, or nodes."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import special

from raydata.core.errors import InputError
from raydata.core.loader import tensors
from raydata.core.negatives import new_destinations
from raydata.formats.columns import ids_as_text
from raydata.formats.options import is_position
from raydata.kinds.relations.source import TrainingBatch, head_of
from raydata.kinds.relations.store import RelationStore
from raydata.records.named_columns import IdFiles
from raydata.records.vocabulary import number_ids
from raydata.tasks import links
from raydata.tasks.base import require_shape
from raydata.tasks.jobs import Job, Plan, TrainedModel, require_method

_ROWS_AT_ONCE = 1 << 16
_SCORES_AT_ONCE = 1 << 24
#: Rows of the input, and for each the numbers of its relation, its head and any tail.
Ticket = tuple[pa.Table, np.ndarray]


@dataclass(frozen=True)
class Predictor:
    data: RelationStore
    trained: TrainedModel
    job: Job

    def plan(self, path: str) -> Plan:
        roles = ["source", "relation", "target"]
        work = self._triples
        rows = _ROWS_AT_ONCE
        config = self.data.config
        columns = config.head_column, config.relation_column, config.tail_column
        names = {
            role: [own] if own and not is_position(own) else []
            for role, own in zip(roles, columns, strict=True)
        }
        files = IdFiles(path, names, self.job.ingestion())
        if len(files.columns) == 2:
            require_method(self.trained, "score_all")
            roles = roles[:2]
            work = self._best_tails
            rows = max(1, _SCORES_AT_ONCE // max(self.data.node_counts.values()))
        else:
            self.job.ranks_nothing("a probability for each triple")
        given = files.read(roles)
        found = self._number(given, path)
        table = pa.table(list(given.values()), names=["head", "relation", "tail"][: len(roles)])
        # A slice of the table would pickle all of its rows.
        spans = np.split(np.arange(len(table)), np.arange(rows, len(table), rows))
        return work, [(table.take(own), found[:, own]) for own in spans]

    def plan_embeddings(self, path: str) -> Plan:
        require_method(self.trained, "encode")
        number = self.data.type_number(self.job.node_type)
        name = list(self.data.node_counts)[number]
        names = {
            "id" if own == name else f"{own} ids": [own, f"{own}_id"]
            for own in self.data.node_counts
        }
        files = IdFiles(path, names, self.job.ingestion())
        nodes = files.numbers(
            files.read(["id"])["id"], self.data.node_ids(number), "the model", name
        )
        spans = np.split(nodes, np.arange(_ROWS_AT_ONCE, len(nodes), _ROWS_AT_ONCE))
        return functools.partial(self._embeddings, number), spans

    def _number(self, given: dict[str, pa.Array], path: str) -> np.ndarray:
        names = ids_as_text(given["relation"])
        found = np.full((len(given), len(names)), -1)
        for number, relation in enumerate(self.data.arrays.relations):
            rows = np.flatnonzero(number_ids(names, pa.array([relation.name], names.type)) == 0)
            ends = [
                number_ids(given[role].take(rows), self.data.node_ids(kind))
                for role, kind in (("source", relation.row_type), ("target", relation.column_type))
                if role in given
            ]
            own = np.stack([np.full(len(rows), number), *ends])
            known = (own >= 0).all(0)
            found[:, rows[known]] = own[:, known]
        if len(lost := np.flatnonzero(found[0] < 0)):
            row = tuple(column[lost[0]].as_py() for column in given.values())
            raise InputError(
                f"{path}, row {lost[0] + 1}: the model does not know the relation or a node of "
                f"{row}. Remove it, or sweep on data that has them."
            )
        return found

    def _batch(self, relation: int, edges: np.ndarray) -> TrainingBatch:
        arrays = tensors.to_torch((edges.T.copy(), np.ones(edges.shape[1], np.float32)))
        return TrainingBatch(*head_of(self.data.arrays.relations[relation], False), *arrays)

    def _triples(self, ticket: Ticket) -> pa.Table:
        table, found = ticket
        logits = np.empty(len(table))
        for number in np.unique(found[0]).tolist():
            own = found[0] == number
            output = self.trained(self._batch(number, found[1:, own]))
            logits[own] = tensors.to_numpy(links.checked(output, own.sum()))
        return table.append_column("probability", pa.array(special.expit(logits)))

    def _best_tails(self, ticket: Ticket) -> pa.Table:
        (table, (relations, heads)) = ticket
        ids = self.data.ids_of_one_type()
        best: dict[int, pa.Table] = {}
        for number in np.unique(relations).tolist():
            rows = np.flatnonzero(relations == number)
            batch = self._batch(number, np.stack([heads[rows], np.zeros_like(rows)]))
            tails = ids[batch.node_type_column]
            known = self.data.arrays.known(number, "test")
            scores: Any = self.trained.run(lambda model, own: model.score_all(own), batch)
            require_shape(scores, (len(rows), len(tails)), "a logit for each head and each tail")
            for row, logits in zip(rows.tolist(), tensors.to_numpy(scores), strict=True):
                new = new_destinations(known, len(tails), heads[row])
                best[row] = pa.table(links.best_targets(logits[new], new, tails, self.job.top_k))
        lists = [best[row] for row in range(len(table))]
        queries = table.take(np.repeat(np.arange(len(table)), list(map(len, lists))))
        answers = pa.concat_tables(lists)
        names = queries.column_names + answers.column_names
        return pa.table(queries.columns + answers.columns, names=names)

    def _embeddings(self, number: int, nodes: np.ndarray) -> pa.Table:
        vectors = self.trained.run(lambda model, own: model.encode()[number][own], nodes)
        return links.embedding_table(self.data.node_ids(number).take(nodes), vectors)
