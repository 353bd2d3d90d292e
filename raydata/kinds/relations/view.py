"""Models that score typed edges."""

import dataclasses
import math
from typing import Any

import numpy as np

from raydata.core.arrays import unpack
from raydata.core.errors import ConfigError
from raydata.core.loader import tensors
from raydata.core.order.hashing import hash_text, mix
from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import hash_ids
from raydata.formats.options import is_position
from raydata.kinds.relations import inputs
from raydata.kinds.relations.config import RelationsConfig
from raydata.kinds.relations.predicting import Predictor
from raydata.kinds.relations.source import TrainingBatch, head_of
from raydata.kinds.relations.store import RelationStore
from raydata.records.vocabulary import number_ids
from raydata.tasks import links
from raydata.tasks.base import Evaluation, Objective, Outcomes, SampleKeys
from raydata.tasks.jobs import Column, Job, Plan, TrainedModel
from raydata.tasks.metrics import mean


class RelationObjective(Objective):
    data: RelationStore
    needs_store = takes_rows = True
    judged_by = ("num_negatives", "negative_sampling", "reverse")

    @classmethod
    def given_splits(cls, config: RelationsConfig, run: Ingestion) -> set[str]:
        families = inputs.describe(config, run)[0]
        if not all(family.given_splits for family in families):
            return {"train"}
        return set(SPLITS) if any(family.has_val for family in families) else {"train", "test"}

    @classmethod
    def ratios(cls, config: RelationsConfig) -> tuple[float, float]:
        return config.ratios[1:] if config.ratios else (0, 0)

    @classmethod
    def with_ratios(cls, config: RelationsConfig, val: float, test: float) -> dict[str, Any]:
        return {"ratios": (1 - val - test, val, test)} if val or test else {}

    @property
    def metrics(self) -> tuple[str, ...]:
        if not self.data.config.num_negatives:
            raise ConfigError("A sweep needs negatives. Set `num_negatives` to 1 or more.")
        return "auroc", "average_precision", "accuracy", "loss", "mrr"

    @property
    def required_methods(self) -> tuple[str, ...]:
        return ("score_all",) if "mrr" in self.wanted else ()

    def size(self, batch: TrainingBatch) -> int:
        return len(batch.targets)

    def loss(self, output: Any, batch: TrainingBatch) -> Any:
        return links.loss(output, batch.targets)

    def judge(self, model: Any, batch: TrainingBatch) -> Outcomes:
        output = links.checked(model(batch), len(batch.targets))
        return {"logit": tensors.to_numpy(output), "true": tensors.to_numpy(batch.targets) > 0}

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        found = links.summarise(outcomes["logit"], outcomes["true"])
        right = (outcomes["logit"] > 0) == outcomes["true"]
        return found | {"accuracy": math.nan if math.isnan(found["loss"]) else mean(right)}

    def whole_split_metrics(self, model: Any, split: str, device: Any) -> dict[str, float]:
        """Ranking every node is slow, so it is done only on request."""
        from raydata.kinds.relations.metrics import filtered_mrr

        if "mrr" not in self.wanted:
            return {}
        return {"mrr": filtered_mrr(self.data, model.score_all, split, device)}

    def kept_shards(self) -> Any:
        return self.data.content["nodes"]

    def count_samples(self, outcomes: Outcomes) -> int:
        """Neither its negatives nor its reverse make an edge count for more."""
        return int(outcomes["true"].sum()) // (2 if self.data.config.reverse else 1)

    def sample_keys(self, split: str, earlier: Any, job: Job) -> SampleKeys:
        """An edge is known by the user's names for its relation and its ends."""
        data = self.data
        ids = [hash_ids(data.node_ids(number)) for number in range(len(data.node_counts))]
        keys = []
        for number, relation in enumerate(data.arrays.relations):
            heads, tails = unpack(data.arrays.positives(number, split))
            ends = np.stack([ids[relation.row_type][heads], ids[relation.column_type][tails]])
            ends = np.sort(ends, axis=0) if relation.symmetric else ends
            keys.append(mix(np.uint64(hash_text(relation.name)), *ends))
        return {"triple": np.concatenate(keys)}

    def score(self, trained: TrainedModel, split: str, job: Job) -> Evaluation:
        """Both models see the same negatives. An edge that one cannot name gets a logit of 0."""
        data = self.data.with_options()
        if job.only is not None:
            data.arrays = data.arrays.only(split, job.only)
        bridge = _Bridge(data, trained)
        objective = trained.objective()
        parts = []
        for batch in job.batches(data, split):
            known, theirs = bridge.translate(batch)
            rest = batch.targets[~known].numpy() > 0
            parts.append({"logit": np.zeros(len(rest), np.float32), "true": rest})
            parts.append(trained.run(objective.outcomes, theirs))
        evaluation = self.evaluate(parts)
        ranked = RelationObjective(data, self.wanted).whole_split_metrics(bridge, split, "cpu")
        return dataclasses.replace(evaluation, metrics=evaluation.metrics | ranked)

    def request_columns(self, job: Job) -> list[Column]:
        names = ["head", "relation", "tail", "id", *self.renamed_columns.values()]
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

    def answer_columns(self) -> list[Column]:
        return links.answer_columns()

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        return Predictor(self.data, trained, job).plan(path)

    def plan_embeddings(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        return Predictor(self.data, trained, job).plan_embeddings(path)


class _Bridge:
    """From this store's numbers of nodes and relations to a trained model's."""

    def __init__(self, data: RelationStore, trained: TrainedModel) -> None:
        theirs: RelationStore = trained.data
        self._trained = trained
        self._nodes = []
        for name, count in data.node_counts.items():
            known = theirs.node_ids(name) if name in theirs.node_counts else 0
            numbers = number_ids(data.node_ids(name), known) if count else np.zeros(0)
            self._nodes.append(tensors.to_torch(np.array(numbers, np.int64)))
        named = _by_name(theirs)
        self._relations = {
            (r.family, r.index): named.get(name) for name, r in _by_name(data).items()
        }

    def translate(self, batch: TrainingBatch, ends: int = 2) -> tuple[Any, TrainingBatch]:
        """Which edges the model can name, by their first `ends` ends, and those as a batch."""
        edges = batch.edges.clone()
        for side, kind in enumerate((batch.node_type_row, batch.node_type_column)):
            edges[:, side] = self._nodes[kind][edges[:, side]]
        relation = self._relations[batch.relation_family_index, batch.relation_type_index]
        known = (edges[:, :ends] >= 0).all(1) & (relation is not None)
        kept = edges[known].clamp(min=0), batch.targets[known]
        if relation is None:
            return known, dataclasses.replace(batch, edges=kept[0], targets=kept[1])
        return known, TrainingBatch(*head_of(relation, batch.back), *kept)

    def score_all(self, batch: TrainingBatch) -> Any:
        known, theirs = self.translate(batch, ends=1)
        columns = self._nodes[batch.node_type_column]
        scores = batch.targets.new_full((len(known), len(columns)), -math.inf)
        if known.any():
            found = self._trained.run(lambda model, own: model.score_all(own), theirs).cpu()
            scores[known] = found[:, columns].masked_fill(columns < 0, -math.inf).float()
        return scores


def _by_name(data: RelationStore) -> dict[tuple[str, str, str], Any]:
    types = list(data.node_counts)
    return {(types[r.row_type], r.name, types[r.column_type]): r for r in data.arrays.relations}
