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
from raydata.core.ragged import ranges
from raydata.core.store.ingestion import Ingestion
from raydata.objectives.base import Incomparable, Outcomes, require_shape
from raydata.objectives.jobs import Column, Job, Plan, TrainedModel
from raydata.objectives.metrics import mean
from raydata.sequences.bridge import Bridge
from raydata.sequences.config import Labels, SequencesConfig
from raydata.sequences.decoding import Decoder
from raydata.sequences.inputs import plan_reading
from raydata.sequences.record_objective import RecordObjective, columns_read, slices_of, tickets_of
from raydata.sequences.source import label_plan
from raydata.sequences.store import SequenceStore

_AT_K = re.compile(r"(recall|ndcg)@([1-9]\d*)")
#: For each recommendation, row after row and the best first: its row, its item and its probability.
_Best = tuple[np.ndarray, pa.Array, np.ndarray]


class SequenceObjective(RecordObjective):
    data: SequenceStore
    shaping = (*RecordObjective.shaping, "fold_case")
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

    def _scheme(self) -> Labels:
        labels = label_plan(self.data, "train").get(self.data.item_field)
        if labels is None or labels.type == "identity":
            raise ConfigError("A sweep hides items and ranks them. Set `labels: next_item`.")
        return labels

    @property
    def _is_semantic(self) -> bool:
        return self.data.item_field in self.data.semantic_fields

    @property
    def _ranks_items(self) -> bool:
        """Whether the labels are whole items, of which the model is shown no digit."""
        labels = self._scheme()
        if labels.type == "next_k":
            return labels.next_k % self.data.item_width == 0
        return labels.type != "function" or not self._is_semantic

    @property
    def metrics(self) -> tuple[str, ...]:
        if not self._ranks_items:
            if any(_AT_K.fullmatch(name) or name in ("mrr", "accuracy") for name in self.wanted):
                raise ConfigError(
                    "Semantic ids are ranked as whole items. Set `labels` to `next_item`, or to a "
                    f"`next_k` of {self.data.item_width}; or else judge by `loss`."
                )
            return ("loss",)
        usual = ("recall@10", "ndcg@10", "recall@5", "ndcg@5", "mrr", "accuracy", "loss")
        return tuple(dict.fromkeys((*usual, *filter(_AT_K.fullmatch, sorted(self.wanted)))))

    @property
    def for_evaluation(self) -> SequenceStore:
        """Which other items have labels depends on `sequence_length`, and so on the model."""
        return self.data.with_options(label_last_only=True, keep_earlier_items=self.exclude_seen)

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
        if self.exclude_seen:
            rows, columns = batch[1].label_location[field].T
            seen = batch[0].transformed_sequences[field][rows].long()
            later = columns.new_tensor(range(seen.shape[1])) > columns[:, None]
            scores.scatter_(1, seen.masked_fill(later, self.data.masking_token), -math.inf)
            if batch[0].earlier_items is not None:
                scores.scatter_(1, batch[0].earlier_items[rows].long(), -math.inf)
        return scores

    def judge(self, model: Any, batch: Any) -> Outcomes:
        output, labels = self._checked(model(batch), batch), self._labels(batch)[:, None]
        losses = self.loss(output, batch)
        if not self._ranks_items:
            return {"loss": to_numpy(losses)}
        if self._is_semantic:
            asked = [int(match[2]) for match in map(_AT_K.fullmatch, self.metrics) if match]
            decoder, beam = Decoder(self.data, batch), max(self.data.config.beam_width, *asked)
            found = decoder.search(model, beam, self.exclude_seen)
            return {"rank": decoder.ranks(found), "loss": to_numpy(losses)}
        scores = self._eligible(output, batch)
        own = scores.gather(1, labels)
        # A tie takes the mean of its ranks, so a model that scores everything alike gains nothing.
        ranks = ((scores > own).sum(1) + (scores >= own).sum(1) + 1) / 2
        ranks[own[:, 0] == -math.inf] = math.inf
        return {"rank": to_numpy(ranks), "loss": to_numpy(losses)}

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        if math.isnan(loss := mean(outcomes["loss"])):
            return dict.fromkeys(self.metrics, math.nan)
        if "rank" not in outcomes:
            return {"loss": loss}
        ranks = outcomes["rank"].astype(np.float64)
        found = {"mrr": mean(1 / ranks), "accuracy": mean(ranks <= 1), "loss": loss}
        for match in filter(None, map(_AT_K.fullmatch, self.metrics)):
            gains = 1 if match[1] == "recall" else 1 / np.log2(ranks + 1)
            found[match[0]] = mean((ranks <= int(match[2])) * gains)
        return {name: found[name] for name in self.metrics}

    def kept_shards(self) -> Any:
        return [self.data.content.get(key) for key in ("id_maps", "catalogs", "item_features")]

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

    def request_columns(self, job: Job) -> list[Column]:
        return columns_read(plan_reading(self.data.config, job.ingestion())[1])

    def answer_columns(self) -> list[Column]:
        types = {"rank": pa.int64(), "prediction": None, "probability": pa.float64()}
        return [Column(name, kind, required=True) for name, kind in types.items()]

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        config, content = self.data.config, self.data.content
        if not self._ranks_items or self._scheme().type == "function":
            raise ConfigError(
                "`predict` needs `labels` that ask for whole items: `next_item`, `random_mask` or "
                "`next_k`. Load the model with raydata.load_model, and call it on batches."
            )
        ids = [name for name, found in content["fields"].items() if found.get("id")]
        # The new histories keep their own ids, clear of the reserved tokens. The bridge maps them.
        shifts = dict.fromkeys(self.data.semantic_fields, abs(config.padding_token) + 1)
        store = self.ingest_new(
            path,
            job,
            **dict.fromkeys(("split", "val_start", "test_start", "labels", "masking_token")),
            **dict.fromkeys(("semantic_id_map", "item_features", "window_stride")),
            events=config.events and config.events.given() | {"k_core": None},
            id_fields=list(dict.fromkeys([self.data.item_field, *ids])),
            num_placeholder_tokens_map=config.num_placeholder_tokens_map | shifts,
            field_type_map={},
            min_sequence_length=1,
            num_negatives=0,
        )
        size = job.batch_size
        bridges = {split: Bridge(store, self.data, split, size) for split in store.splits}
        events, bare = np.sum([own.count_unknown(split) for split, own in bridges.items()], axis=0)
        if events:
            reason = f"{events:,} of its events, whose items the model does not know"
            if bare:
                reason += f"; {bare:,} histories have no others, and were ranked as if empty"
            job.rejected.append({"source": path, "reason": reason})
        return functools.partial(self._predict, trained, bridges, job.top_k), tickets_of(
            store, size
        )

    def _predict(
        self, trained: TrainedModel, bridges: Any, top_k: int, ticket: tuple[str, BatchSlice]
    ) -> pa.Table:
        (split, batch_slice), labels = ticket, self._scheme()
        bridge = bridges[split]
        columns, user = bridge.read(batch_slice), bridge.data.content["user_field"]
        blanks = labels.next_k // self.data.item_width if labels.type == "next_k" else 1
        best = self._best_by_digits if self._is_semantic else functools.partial(self._best, blanks)
        batch = bridge.batch(columns, batch_slice, blanks)
        rows, items, probabilities = trained.run(functools.partial(best, top_k), batch)
        ranks = 1 + np.arange(len(rows)) - np.searchsorted(rows, rows)
        found = {"rank": ranks, "prediction": items, "probability": probabilities}
        return pa.table({user: columns[user][rows], **found}).filter(ranks <= top_k)

    def _best(self, blanks: int, top_k: int, model: Any, batch: Any) -> _Best:
        # Of several labels in a row, the first is the next item.
        scores = self._eligible(model(batch), batch)[::blanks]
        best = scores.softmax(1).topk(min(top_k, scores.shape[1]))
        probabilities, items = to_numpy(best.values), to_numpy(best.indices)
        rows, ranks = np.nonzero(to_numpy(scores.gather(1, best.indices)) > -np.inf)
        values = self.data.values_of(self.data.item_field, items[rows, ranks])
        return rows, values, probabilities[rows, ranks]

    def _best_by_digits(self, top_k: int, model: Any, batch: Any) -> _Best:
        """Items that share their digits share their probability too."""
        decoder, catalog = Decoder(self.data, batch), self.data.catalog(self.data.item_field)
        found = decoder.search(model, max(self.data.config.beam_width, top_k), self.exclude_seen)
        sizes = catalog.sizes[found.leaves]
        items = catalog.ids.take(ranges(catalog.first_items[found.leaves], sizes))
        probabilities = np.exp(found.log_probabilities) / sizes
        return decoder.rows[found.rows].repeat(sizes), items, probabilities.repeat(sizes)


def _asked(data: SequenceStore) -> Any:
    """What decides which tokens are labels, besides the next item."""
    labels = label_plan(data, "train").get(data.item_field)
    if labels and labels.type == "next_k":
        return labels.next_k if labels.next_k != data.item_width else None
    if labels and labels.type == "function":
        return name_of(labels.function)
    return None
