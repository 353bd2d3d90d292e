"""Models that rank the next item."""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.config.functions import load_function, name_of
from raydata.core.errors import ConfigError
from raydata.core.loader.tensors import to_numpy
from raydata.core.order.positions import BatchSlice
from raydata.core.order.splits import SPLITS
from raydata.core.ragged import Ragged, offsets_of, ranges
from raydata.core.store.ingestion import Ingestion
from raydata.objectives.base import Incomparable, Outcomes, require_shape
from raydata.objectives.jobs import Job, Plan, TrainedModel
from raydata.objectives.metrics import mean
from raydata.sequences.bridge import Bridge, values_of
from raydata.sequences.config import SequencesConfig
from raydata.sequences.histories import HELD_OUT
from raydata.sequences.record_objective import RecordObjective, slices_of, tickets_of
from raydata.sequences.source import label_plan
from raydata.sequences.store import SequenceStore

_AT_K = re.compile(r"(recall|ndcg)@([1-9]\d*)")


class SequenceObjective(RecordObjective):
    data: SequenceStore
    shaping = (*RecordObjective.shaping, "semantic_id_map", "fold_case")
    split_keys = (*RecordObjective.split_keys, "split", "test_start")

    @classmethod
    def given_splits(cls, config: SequencesConfig, run: Ingestion) -> set[str]:
        by_start = config.val_start is not None or config.test_start is not None
        if config.split == "leave_one_out" or by_start:
            return set(SPLITS)
        return super().given_splits(config, run)

    @classmethod
    def with_ratios(cls, config: SequencesConfig, val: float, test: float) -> dict[str, Any]:
        return super().with_ratios(config, val, test) | {"labels": config.labels or "next_item"}

    @property
    def metrics(self) -> tuple[str, ...]:
        labels = label_plan(self.data, "train").get(self.data.item_field)
        if labels is None or labels.type == "identity":
            raise ConfigError("A sweep hides items and ranks them. Set `labels: next_item`.")
        usual = ("recall@10", "ndcg@10", "recall@5", "ndcg@5", "mrr", "accuracy", "loss")
        return tuple(dict.fromkeys((*usual, *filter(_AT_K.fullmatch, sorted(self.wanted)))))

    @property
    def for_evaluation(self) -> SequenceStore:
        """Which other items have labels depends on `sequence_length`, and so on the model."""
        return self.data.with_options(label_last_only=True)

    def code(self) -> Any:
        return [labels.function for labels in self.data.config.labels.values()]

    def _labels(self, batch: Any) -> Any:
        return batch[1].labels[self.data.item_field].long()

    def size(self, batch: Any) -> int:
        return len(self._labels(batch))

    def _checked(self, output: Any, batch: Any) -> Any:
        shape = self.size(batch), self.data.vocab_size
        require_shape(output, shape, "for each label, a score for each token")
        return output

    def loss(self, output: Any, batch: Any) -> Any:
        from torch.nn.functional import cross_entropy

        return cross_entropy(self._checked(output, batch), self._labels(batch), reduction="none")

    def _eligible(self, scores: Any, batch: Any) -> Any:
        """The scores, with minus infinity for what is never recommended."""
        config, field = self.data.config, self.data.item_field
        scores = scores.float().clone()
        first_item = max(int(self.data.content["fields"][field].get("min", 0)), 0)
        scores[:, :first_item] = -math.inf
        scores[:, [config.padding_token, self.data.masking_token]] = -math.inf
        if self.exclude_seen and self.data.content["width"] == 1:
            rows, columns = batch[1].label_location[field].T
            seen = batch[0].transformed_sequences[field][rows].long()
            later = columns.new_tensor(range(seen.shape[1])) > columns[:, None]
            scores.scatter_(1, seen.masked_fill(later, self.data.masking_token), -math.inf)
        return scores

    def judge(self, model: Any, batch: Any) -> Outcomes:
        output, labels = self._checked(model(batch), batch), self._labels(batch)[:, None]
        losses = self.loss(output, batch)
        scores = self._eligible(output, batch)
        own = scores.gather(1, labels)
        # A tie takes the mean of its ranks, so a model that scores everything alike gains nothing.
        ranks = ((scores > own).sum(1) + (scores >= own).sum(1) + 1) / 2
        ranks[own[:, 0] == -math.inf] = math.inf
        return {"rank": to_numpy(ranks), "loss": to_numpy(losses)}

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        if math.isnan(loss := mean(outcomes["loss"])):
            return dict.fromkeys(self.metrics, math.nan)
        ranks = outcomes["rank"].astype(np.float64)
        found = {"mrr": mean(1 / ranks), "accuracy": mean(ranks <= 1), "loss": loss}
        for match in filter(None, map(_AT_K.fullmatch, self.metrics)):
            gains = 1 if match[1] == "recall" else 1 / np.log2(ranks + 1)
            found[match[0]] = mean((ranks <= int(match[2])) * gains)
        return {name: found[name] for name in self.metrics}

    def kept_shards(self) -> Any:
        return self.data.content["id_maps"]

    def carry(self) -> dict[str, Any]:
        labels = {}
        for name, one in self.data.config.labels.items():
            labels[name] = one.given()
            if one.function:
                labels[name]["function"] = load_function(one.function)
        return super().carry() | {"labels": labels}

    def translate(self, trained: TrainedModel, split: str, job: Job) -> Iterator[Any]:
        if _asked(trained.data) != _asked(self.data):
            raise Incomparable("its `labels` ask for other tokens")
        bridge = Bridge(self.shaped_for(trained, job), trained.data, split, job.batch_size)
        for batch_slice in slices_of(bridge.data.splits[split], job.batch_size):
            yield bridge.batch(bridge.read(batch_slice), batch_slice)

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        config, content = self.data.config, self.data.content
        labels = label_plan(self.data, "train")[self.data.item_field]
        if content["width"] > 1 or labels.type == "function":
            raise ConfigError(
                "`predict` cannot decode semantic ids or a label function of yours. Load the "
                "model with raydata.load_model, and call it on batches."
            )
        ids = [name for name, found in content["fields"].items() if found.get("id")]
        store = self.ingest_new(
            path,
            job,
            **dict.fromkeys(("split", "val_start", "test_start", "labels")),
            events=config.events and config.events.given() | {"k_core": None},
            id_fields=list(dict.fromkeys([self.data.item_field, *ids])),
            min_sequence_length=1,
        )
        size = job.batch_size
        tickets = tickets_of(store, size)
        bridges = {split: Bridge(store, self.data, split, size) for split in store.splits}
        ahead = labels.next_k if labels.type == "next_k" else 1
        return functools.partial(self._predict, trained, bridges, ahead, job.top_k), tickets

    def _predict(
        self,
        trained: TrainedModel,
        bridges: Any,
        ahead: int,
        top_k: int,
        ticket: tuple[str, BatchSlice],
    ) -> pa.Table:
        """Each history gets blank items at its end, which are then asked for as held-out ones."""
        split, batch_slice = ticket
        bridge = bridges[split]
        columns, user = bridge.read(batch_slice), bridge.data.content["user_field"]
        users = columns[user]
        for name, column in columns.items():
            if isinstance(column, Ragged):
                columns[name] = _extended(column, ahead)
        batch = bridge.batch(columns | {HELD_OUT: np.full(batch_slice.size, ahead)}, batch_slice)
        scores = trained.run(lambda model, own: self._eligible(model(own), own), batch)
        scores = scores[::ahead]  # of several labels in a row, the first is the next item
        best = scores.softmax(1).topk(min(top_k, scores.shape[1]))
        probabilities, items = to_numpy(best.values), to_numpy(best.indices)
        rows, ranks = np.nonzero(to_numpy(scores.gather(1, best.indices)) > -np.inf)
        return pa.table(
            {
                user: users[rows],
                "rank": ranks + 1,
                "prediction": values_of(self.data, self.data.item_field, items[rows, ranks]),
                "probability": probabilities[rows, ranks],
            }
        )


def _asked(data: SequenceStore) -> Any:
    """What decides which tokens are labels, besides the next item."""
    labels = label_plan(data, "train").get(data.item_field)
    if labels and labels.type == "next_k":
        return labels.next_k
    if labels and labels.type == "function":
        return name_of(labels.function)
    return None


def _extended(rows: Ragged, count: int) -> Ragged:
    """With `count` of -1, which is no id, after each row."""
    offsets = offsets_of(rows.lengths + count * (rows.lengths > 0))
    values = np.full(offsets[-1], -1).astype(rows.values.dtype)
    values[ranges(offsets[:-1], rows.lengths)] = rows.values
    return Ragged(values, offsets)
