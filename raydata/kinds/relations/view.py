"""Models that score typed edges: their filtered ranks, their rivals and their predictions."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.arrays import distinct, offsets_of, pack, ranges, unpack
from raydata.core.errors import ConfigError, InputError
from raydata.core.loader.tensors import to_numpy, to_torch
from raydata.core.negatives import new_destinations
from raydata.core.order.hashing import hash_text, mix
from raydata.core.order.positions import SPLITS
from raydata.core.presence import Presence, put_gone
from raydata.core.store.shards import Shard, Shards
from raydata.formats.columns import hash_ids, ids_as_text
from raydata.formats.options import is_position
from raydata.kinds.relations.layout import Packer, Relation, among, presence_of
from raydata.kinds.relations.source import TrainingBatch, head_of
from raydata.kinds.relations.store import RelationStore
from raydata.records.table import IdFiles
from raydata.records.vocabulary import Vocabulary
from raydata.tasks.base import Column, require_shape
from raydata.tasks.jobs import Job, Plan, TrainedModel, require_method
from raydata.tasks.objective import Evaluation, Objective, Renumbering, SampleKeys, with_only_train
from raydata.tasks.ranking import (
    PooledLinks,
    beside_queries,
    best_targets,
    edge_logits,
    embedding_table,
    rank_among,
)

if TYPE_CHECKING:
    import torch

_ROWS_AT_ONCE = 1 << 16
_SCORES_AT_ONCE = 1 << 24
#: The role of each column of triples, and its name in predictions.
_ROLES = {"source": "head", "relation": "relation", "target": "tail"}


class _Triples(NamedTuple):
    """A ticket: rows of the input, with the numbers that the model has for them."""

    rows: pa.Table
    relations: np.ndarray
    #: The heads, and in a second row the tails if the input has any.
    ends: np.ndarray


class RelationObjective(Objective):
    data: RelationStore
    needs_store = True
    takes_rows = True
    judged_by = ("num_negatives", "negative_sampling", "reverse")
    refitted_content = ("shards",)

    @functools.cached_property
    def task(self) -> PooledLinks:
        if not self.data.config.num_negatives:
            raise ConfigError("A sweep needs negatives. Set `num_negatives` to 1 or more.")
        return PooledLinks(self.wanted, directions=2 if self.data.config.reverse else 1)

    def targets(self, batch: TrainingBatch) -> "torch.Tensor":
        return batch.targets

    def whole_split_metrics(
        self, model: Any, split: str, device: "torch.device | str"
    ) -> dict[str, float]:
        """Ranking every node is slow, so it is done only on request."""
        if "mrr" not in self.wanted:
            return {}
        return {"mrr": filtered_mrr(self.data, model.score_all, split, device)}

    def kept_shards(self) -> object:
        return self.data.content["nodes"]

    def score(self, trained: TrainedModel, split: str, job: Job) -> Evaluation:
        """Both models see the same negatives. An edge that one cannot name gets a logit of 0."""
        data = self.data.with_options()
        if job.only is not None:
            data.arrays = data.arrays.only(split, job.only)
        remapper = _EdgeRemapper(data, trained)
        scored = trained.objective()
        parts = []
        for batch in job.batches(data, split):
            is_known, their_batch = remapper.remap(batch)
            unknown = batch.targets[~is_known]
            parts.append(self.task.outcomes(unknown.new_zeros(len(unknown)), unknown))
            parts.append(trained.run(scored.outcomes, their_batch))
        evaluation = self.evaluate(parts)
        ranked = RelationObjective(data, self.wanted).whole_split_metrics(remapper, split, "cpu")
        return dataclasses.replace(evaluation, metrics=evaluation.metrics | ranked)

    def sample_keys(self, split: str, earlier: RelationStore, job: Job) -> SampleKeys:
        """An edge is known by the user's names for its relation and its ends."""
        data = self.data
        ids = [hash_ids(data.node_ids(number)) for number in range(len(data.node_counts))]
        keys = []
        for number, relation in enumerate(data.arrays.relations):
            heads, tails = unpack(data.arrays.positives(number, split))
            ends = np.stack([ids[relation.row_type][heads], ids[relation.column_type][tails]])
            if relation.symmetric:
                ends = np.sort(ends, axis=0)
            keys.append(mix(np.uint64(hash_text(relation.name)), *ends))
        return {"triple": np.concatenate(keys)}

    def renumberings(self, earlier: RelationStore) -> list[Renumbering]:
        """The nodes of each type and of all types in a row, and the relations of each family."""
        earlier_counts = earlier.node_counts
        starts = dict(
            zip(earlier_counts, offsets_of(np.array([*earlier_counts.values()])), strict=False)
        )
        renumberings = []
        in_a_row = []
        for name, places in zip(
            self.data.node_counts, _numbers_in(earlier, self.data), strict=True
        ):
            in_a_row.append(np.where(places < 0, -1, places + starts.get(name, 0)))
            renumberings.append(_of_ids(f"the {name} nodes", places, earlier_counts.get(name, 0)))
        if len(in_a_row) > 1:
            total = sum(earlier_counts.values())
            renumberings.append(_of_ids("the nodes", np.concatenate(in_a_row), total))
        families = {family.name: family.relation_types for family in earlier.families}
        for family in self.data.families:
            known = {name: place for place, name in enumerate(families.get(family.name, ()))}
            places = np.array([known.get(name, -1) for name in family.relation_types])
            renumberings.append(_of_ids(f"the relations of {family.name}", places, len(known)))
        return [entry for entry in renumberings if entry.earlier_count]

    def all_in_train(self) -> RelationStore:
        none = np.zeros(0, np.int64)
        data = self.data

        def splits_of(number: int) -> list[np.ndarray]:
            return [_edges_of(data, number), none, none]

        shards = _laid_out(data, splits_of, data.arrays.nodes, data.shards)
        return with_only_train(data, shards=shards)

    def labelled(self, trained: TrainedModel, path: str, job: Job) -> RelationStore:
        """The triples are true edges. They make `test`, and the store's other edges are known."""
        data = self.data
        numbers = self._numbers_of(self._id_files(path, job).read(list(_ROLES)), path)
        counts = {"train": 0, "test": 0}

        def splits_of(number: int) -> list[np.ndarray]:
            labelled_pairs = distinct(pack(*numbers[1:, numbers[0] == number]))
            others = _edges_of(data, number)
            others = others[~among(others, labelled_pairs)]
            counts["train"] += len(others)
            counts["test"] += len(labelled_pairs)
            return [others, others[:0], labelled_pairs]

        scratch = job.ingestion().shards
        ends = np.array([(entry.row_type, entry.column_type) for entry in data.arrays.relations])
        types = ends[numbers[0]].T
        nodes = []
        for number, stored in enumerate(data.content["nodes"]):
            scratch.put_bytes(data.shards.buffer(stored["ids"]), "arrow")
            # A node that a triple names is back.
            gone = np.setdiff1d(data.arrays.nodes[number].gone, numbers[1:][types == number])
            nodes.append(stored | {"gone": put_gone(scratch, gone)})
        shards = _laid_out(data, splits_of, presence_of(scratch, nodes), scratch)
        manifest = with_only_train(data, nodes=nodes, shards=shards).manifest
        manifest["splits"] = counts
        return RelationStore(scratch.root, manifest, data.config, scratch)

    def _id_files(self, path: str, job: Job) -> IdFiles:
        renamed = self.renamed_columns
        names = {role: [renamed[name]] if name in renamed else [] for role, name in _ROLES.items()}
        return IdFiles(path, names, job.ingestion())

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        """A probability for each triple, or the best tails for each head and relation."""
        files = self._id_files(path, job)
        if len(files.columns) == 2:
            require_method(trained, "score_all")
            columns = files.read(["source", "relation"])
            predict = functools.partial(self._best_tails, trained, job.ranking_length)
            size = _queries_at_once(self.data)
        else:
            job.ranks_nothing("a probability for each triple")
            columns = files.read(list(_ROLES))
            predict = functools.partial(self._predict_triples, trained)
            size = _ROWS_AT_ONCE
        table = pa.table({_ROLES[role]: ids for role, ids in columns.items()})
        numbers = self._numbers_of(columns, path)
        # A slice of the table would pickle all of its rows.
        tickets = [
            _Triples(rows=table.take(rows), relations=numbers[0, rows], ends=numbers[1:, rows])
            for rows in _cut(np.arange(len(table)), size)
        ]
        return predict, tickets

    def _numbers_of(self, columns: dict[str, pa.Array], path: str) -> np.ndarray:
        """A row each for the numbers of the relations, of the heads, and of any tails."""
        names = ids_as_text(columns["relation"])
        nodes = functools.cache(lambda node_type: Vocabulary(self.data.node_ids(node_type)))
        numbers = np.full((len(columns), len(names)), -1)
        for number, relation in enumerate(self.data.arrays.relations):
            rows = np.flatnonzero(Vocabulary([relation.name]).numbers(names) == 0)
            types = {"source": relation.row_type, "target": relation.column_type}
            ends = [
                nodes(node_type).numbers(columns[role].take(rows))
                for role, node_type in types.items()
                if role in columns
            ]
            triples = np.stack([np.full(len(rows), number), *ends])
            is_known = (triples >= 0).all(0)
            numbers[:, rows[is_known]] = triples[:, is_known]
        unknown = np.flatnonzero(numbers[0] < 0)
        if len(unknown):
            row = tuple(column[unknown[0]].as_py() for column in columns.values())
            raise InputError(
                f"{path}, row {unknown[0] + 1}: the model does not know the relation or a node of "
                f"{row}. Remove it, or sweep on data that has them."
            )
        return numbers

    def _predict_triples(self, trained: TrainedModel, ticket: _Triples) -> pa.Table:
        logits = np.empty(len(ticket.rows))
        for number in np.unique(ticket.relations).tolist():
            rows = np.flatnonzero(ticket.relations == number)
            batch = _batch_of(self.data.arrays.relations[number], ticket.ends[:, rows])
            logits[rows] = edge_logits(trained(batch), len(rows))
        rows_by_name = dict(zip(ticket.rows.column_names, ticket.rows.columns, strict=True))
        return pa.table(rows_by_name | self.task.describe(logits, len(logits)))

    def _best_tails(self, trained: TrainedModel, count: int, ticket: _Triples) -> pa.Table:
        (heads,) = ticket.ends
        ids = self.data.ids_of_one_type()
        answers = {}
        for number in np.unique(ticket.relations).tolist():
            rows = np.flatnonzero(ticket.relations == number)
            ends = np.stack([heads[rows], np.zeros_like(rows)])
            batch = _batch_of(self.data.arrays.relations[number], ends)
            tails = ids[batch.node_type_column]
            known = self.data.arrays.known(number, "test")
            scores = trained.run(_score_all, batch)
            require_shape(scores, (len(rows), len(tails)), "a logit for each head and each tail")
            for row, logits in zip(rows.tolist(), to_numpy(scores), strict=True):
                new = new_destinations(known, len(tails), heads[row])
                new = new[self.data.arrays.nodes[batch.node_type_column].has(new)]
                answers[row] = best_targets(logits[new], new, tails, count)
        return beside_queries(ticket.rows, [answers[row] for row in sorted(answers)])

    def plan_embeddings(self, trained: TrainedModel, path: str | None, job: Job) -> Plan:
        require_method(trained, "encode")
        type_number = self.data.type_number(job.node_type)
        node_type = list(self.data.node_counts)[type_number]
        names = {
            "id" if name == node_type else f"{name} ids": [name, f"{name}_id"]
            for name in self.data.node_counts
        }
        known = self.data.node_ids(type_number)
        nodes = self.data.arrays.nodes[type_number].present
        if path is not None:
            files = IdFiles(path, names, job.ingestion())
            nodes = files.numbers(files.read(["id"])["id"], known, "the model", node_type)
        return functools.partial(self._embed, trained, type_number), _cut(nodes, _ROWS_AT_ONCE)

    def _embed(self, trained: TrainedModel, type_number: int, nodes: np.ndarray) -> pa.Table:
        vectors = trained.run(lambda model, rows: model.encode()[type_number][rows], nodes)
        return embedding_table(self.data.node_ids(type_number).take(nodes), vectors)

    def request_columns(self, job: Job) -> list[Column]:
        names = [*_ROLES.values(), "id", *self.renamed_columns.values()]
        return list(map(Column, dict.fromkeys(names)))

    @property
    def renamed_columns(self) -> dict[str, str]:
        config = self.data.config
        names = {
            "head": config.head_column,
            "relation": config.relation_column,
            "tail": config.tail_column,
        }
        return {role: name for role, name in names.items() if name and not is_position(name)}


def _of_ids(name: str, places: np.ndarray, earlier_count: int) -> Renumbering:
    return Renumbering(name=name, role="ids", places=places, earlier_count=earlier_count)


def _numbers_in(theirs: RelationStore, data: RelationStore) -> list[np.ndarray]:
    """For each of a store's node types, the other store's number of each node, or -1."""
    by_type = []
    for name, count in data.node_counts.items():
        known = Vocabulary(theirs.node_ids(name) if name in theirs.node_counts else 0)
        numbers = known.numbers(data.node_ids(name)) if count else np.zeros(0)
        by_type.append(np.array(numbers, np.int64))
    return by_type


def _edges_of(data: RelationStore, relation: int) -> np.ndarray:
    """The sorted keys of a relation's edges in all splits."""
    return distinct(np.concatenate([data.arrays.positives(relation, split) for split in SPLITS]))


def _laid_out(
    data: RelationStore,
    splits_of: Callable[[int], list[np.ndarray]],
    nodes: list[Presence],
    shards: Shards,
) -> list[Shard]:
    """The store's relations with other edges, as sorted keys for each split."""
    written = []
    for shard in range(len(data.content["shards"])):
        packer = Packer(nodes)
        for number in np.flatnonzero(data.arrays.shard_of == shard).tolist():
            packer.add(data.arrays.relations[number], splits_of(number))
        written.append(shards.put_arrays(**packer.arrays()))
    return written


def _cut(values: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(values, np.arange(size, len(values), size))


def _queries_at_once(data: RelationStore) -> int:
    return max(1, _SCORES_AT_ONCE // max(data.node_counts.values()))


def _batch_of(relation: Relation, ends: np.ndarray, back: bool = False) -> TrainingBatch:
    """Positives, from a row of sources and a row of destinations."""
    edges = to_torch(np.array(ends.T, np.int64, order="C"))
    targets = to_torch(np.ones(len(edges), np.float32))
    return TrainingBatch(*head_of(relation, back), edges, targets)


def _score_all(model: Any, batch: TrainingBatch) -> "torch.Tensor":
    return model.score_all(batch)


def filtered_mrr(
    data: RelationStore,
    score_all: Callable[[TrainingBatch], "torch.Tensor"],
    split: str = "test",
    device: "torch.device | str" = "cpu",
) -> float:
    """Return the mean reciprocal rank of a split's heads and tails.

    Each is ranked among the nodes that would make no true edge. A tie takes the mean of its ranks,
    so a model that scores everything alike gains nothing. A node that is gone is no candidate.

    Args:
        data: A store of `kind: relations`.
        score_all: Gives `[B, destinations]` scores for a batch, as `EdgeDecoder.score_all` does.
        split: The split whose edges are ranked.
        device: Where the batches' edges go before `score_all` gets them.
    """
    import torch

    data.require_split(split)
    ranks = []
    for batch, known in _queries(data, split):
        sources, answers = batch.edges.numpy().T
        queries = np.arange(len(sources))
        starts = np.searchsorted(known, sources << 32)
        counts = np.searchsorted(known, (sources + 1) << 32) - starts
        _, true_destinations = unpack(known[ranges(starts, counts)])
        batch.edges = batch.edges.to(device)
        with torch.no_grad():
            scores = score_all(batch).cpu()
        if scores.isnan().any():
            return math.nan
        is_candidate = torch.ones_like(scores, dtype=torch.bool)
        is_candidate[queries.repeat(counts), true_destinations] = False
        is_candidate[:, data.arrays.nodes[batch.node_type_column].gone.copy()] = False
        is_candidate[queries, answers] = True
        ranks.append(rank_among(scores.where(is_candidate, math.nan), scores[queries, answers]))
    return float(torch.from_numpy(1 / np.concatenate(ranks)).mean())


def _queries(data: RelationStore, split: str) -> Iterator[tuple[TrainingBatch, np.ndarray]]:
    """A split's edges in both directions, each batch with the sorted keys of all true edges."""
    size = _queries_at_once(data)
    for number, relation in enumerate(data.arrays.relations):
        for back in (False, True):
            keys = data.arrays.positives(number, split, back)
            for start in range(0, len(keys), size):
                batch = _batch_of(relation, np.stack(unpack(keys[start : start + size])), back)
                yield batch, data.arrays.known(number, "test", back)


class _EdgeRemapper:
    """From a store's numbers of nodes and relations to a trained model's."""

    def __init__(self, data: RelationStore, trained: TrainedModel) -> None:
        theirs: RelationStore = trained.data
        self._trained = trained
        self._nodes = list(map(to_torch, _numbers_in(theirs, data)))
        their_relations = _relations_by_name(theirs)
        self._relations = {
            (relation.family, relation.index): their_relations.get(name)
            for name, relation in _relations_by_name(data).items()
        }

    def remap(self, batch: TrainingBatch, ends: int = 2) -> tuple["torch.Tensor", TrainingBatch]:
        """Which edges the model can name, by their first `ends` ends, and those as a batch."""
        edges = batch.edges.clone()
        for side, node_type in enumerate((batch.node_type_row, batch.node_type_column)):
            edges[:, side] = self._nodes[node_type][edges[:, side]]
        relation = self._relations[batch.relation_family_index, batch.relation_type_index]
        is_known = (edges[:, :ends] >= 0).all(1) & (relation is not None)
        edges = edges[is_known].clamp(min=0)
        targets = batch.targets[is_known]
        if relation is None:
            return is_known, dataclasses.replace(batch, edges=edges, targets=targets)
        return is_known, TrainingBatch(*head_of(relation, batch.back), edges, targets)

    def score_all(self, batch: TrainingBatch) -> "torch.Tensor":
        """The model's scores under this store's numbers. What it cannot name comes last."""
        is_known, their_batch = self.remap(batch, ends=1)
        columns = self._nodes[batch.node_type_column]
        scores = batch.targets.new_full((len(is_known), len(columns)), -math.inf)
        if is_known.any():
            their_scores = self._trained.run(_score_all, their_batch).cpu()
            scores[is_known] = their_scores[:, columns].masked_fill(columns < 0, -math.inf).float()
        return scores


def _relations_by_name(data: RelationStore) -> dict[tuple[str, str, str], Relation]:
    types = list(data.node_counts)
    return {
        (types[relation.row_type], relation.name, types[relation.column_type]): relation
        for relation in data.arrays.relations
    }
