"""Models that score typed edges."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import special

from raydata.core.errors import ConfigError, InputError
from raydata.core.loader import tensors
from raydata.core.order.splits import SPLITS
from raydata.core.store.ingestion import Ingestion
from raydata.formats import named_columns
from raydata.formats.columns import ids_as_text
from raydata.formats.ids import number_ids
from raydata.objectives.base import Objective, Outcomes, require_shape
from raydata.objectives.jobs import Job, Plan, TrainedModel
from raydata.objectives.metrics import auroc, average_precision, mean
from raydata.relations import inputs
from raydata.relations.batch import TrainingBatch
from raydata.relations.config import RelationsConfig
from raydata.relations.source import head_of
from raydata.relations.store import RelationStore

_TRIPLES_AT_ONCE = 1 << 16


class RelationObjective(Objective):
    data: RelationStore
    needs_store = True
    judged_by = ("num_negatives", "negative_sampling", "reverse")
    split_keys = ("ratios", "seed")

    @classmethod
    def given_splits(cls, config: RelationsConfig, run: Ingestion) -> set[str]:
        given = all(family.given_splits for family in inputs.describe(config, run)[0])
        return set(SPLITS) if given else {"train"}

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
        from torch.nn.functional import binary_cross_entropy_with_logits

        require_shape(output, (len(batch.targets),), "a logit for each edge")
        return binary_cross_entropy_with_logits(output, batch.targets, reduction="none")

    def judge(self, model: Any, batch: TrainingBatch) -> Outcomes:
        output = model(batch)
        require_shape(output, (len(batch.targets),), "a logit for each edge")
        return {"logit": tensors.to_numpy(output), "true": tensors.to_numpy(batch.targets) > 0}

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        logits, true = outcomes["logit"].astype(np.float64), outcomes["true"]
        loss = mean(np.logaddexp(0, np.where(true, -logits, logits)))
        return {
            "auroc": auroc(logits, true),
            "average_precision": average_precision(logits, true),
            "accuracy": math.nan if math.isnan(loss) else mean((logits > 0) == true),
            "loss": loss,
        }

    def whole_split_metrics(self, model: Any, split: str, device: Any) -> dict[str, float]:
        """Ranking every node is slow, so it is done only on request."""
        from raydata.relations.metrics import filtered_mrr

        if "mrr" not in self.wanted:
            return {}
        return {"mrr": filtered_mrr(self.data, model.score_all, split, device)}

    def kept_shards(self) -> Any:
        return self.data.content["nodes"]

    def score(self, trained: TrainedModel, split: str, job: Job) -> dict[str, float]:
        """Both models see the same negatives. An edge that one cannot name gets a logit of 0."""
        bridge, objective = _Bridge(self.data, trained), trained.objective()
        parts = []
        for batch in job.batches(self.data, split):
            known, theirs = bridge.translate(batch)
            rest = batch.targets[~known].numpy() > 0
            parts.append({"logit": np.zeros(len(rest), np.float32), "true": rest})
            parts.append(trained.run(objective.outcomes, theirs))
        return self.measure(parts) | self.whole_split_metrics(bridge, split, "cpu")

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        given = named_columns.read_ids(path, ["source", "relation", "target"], job.ingestion())
        names = ids_as_text(given["relation"])
        # For each triple, the numbers of its relation, source and target.
        found = np.full((3, len(names)), -1)
        for number, relation in enumerate(self.data.arrays.relations):
            rows = np.flatnonzero(number_ids(names, pa.array([relation.name], names.type)) == 0)
            ends = [
                number_ids(given[role].take(rows), self.data.node_ids(kind))
                for role, kind in (("source", relation.row_type), ("target", relation.column_type))
            ]
            own = np.stack([np.full(len(rows), number), *ends])
            known = (own >= 0).all(0)
            found[:, rows[known]] = own[:, known]
        lost = np.flatnonzero(found[0] < 0)
        if len(lost):
            triple = tuple(column[lost[0]].as_py() for column in given.values())
            raise InputError(
                f"{path}, row {lost[0] + 1}: the model does not know the relation or a node of "
                f"{triple}. Remove it, or sweep on data that has them."
            )
        table = pa.table(list(given.values()), names=["head", "relation", "tail"])
        tickets = []
        for start in range(0, len(table), _TRIPLES_AT_ONCE):
            rows = np.arange(start, min(start + _TRIPLES_AT_ONCE, len(table)))
            tickets.append((table.take(rows), found[:, rows]))  # a slice would pickle all rows
        return functools.partial(self._predict, trained), tickets

    def _predict(self, trained: TrainedModel, ticket: tuple[pa.Table, np.ndarray]) -> pa.Table:
        table, found = ticket
        logits = np.empty(len(table))
        for number in np.unique(found[0]).tolist():
            own = found[0] == number
            arrays = tensors.to_torch((found[1:, own].T.copy(), np.ones(own.sum(), np.float32)))
            batch = TrainingBatch(*head_of(self.data.arrays.relations[number], False), *arrays)
            logits[own] = tensors.to_numpy(trained(batch))
        return table.append_column("probability", pa.array(special.expit(logits)))


class _Bridge:
    """From this store's numbers of nodes and relations to a trained model's."""

    def __init__(self, data: RelationStore, trained: TrainedModel) -> None:
        theirs: RelationStore = trained.data
        self._trained, self._nodes = trained, []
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
