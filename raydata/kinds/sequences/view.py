"""Models that rank the next item."""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.arrays import offsets_of, ranges, starts_of_runs
from raydata.core.config.functions import load_function, name_of
from raydata.core.errors import ConfigError
from raydata.core.loader.tensors import to_numpy
from raydata.core.order.positions import SPLITS, BatchSlice
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.sequences.bridge import Bridge
from raydata.kinds.sequences.config import Labels, SequencesConfig
from raydata.kinds.sequences.counting import read_counts
from raydata.kinds.sequences.decoding import Decoder
from raydata.kinds.sequences.event_keys import keys_of_events, users_of_scored
from raydata.kinds.sequences.ingest import plan_reading
from raydata.kinds.sequences.record_objective import (
    RecordObjective,
    batches_of,
    columns_read,
    ingest_new,
)
from raydata.kinds.sequences.requests import GuardedModel, RequestReview
from raydata.kinds.sequences.source import label_plan
from raydata.kinds.sequences.store import RequestStore, SequenceStore
from raydata.tasks.base import Incomparable, Outcomes, SampleKeys, require_shape
from raydata.tasks.jobs import Column, Job, Plan, TrainedModel
from raydata.tasks.metrics import mean

_KEPT = ("id_maps", "catalogs", "item_features", "item_counts")
_AT_K = re.compile(r"(recall|ndcg)@([1-9]\d*)")


class SequenceObjective(RecordObjective):
    data: SequenceStore
    shaping = (*RecordObjective.shaping, "fold_case")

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
    def _asks_next(self) -> bool:
        """Whether the first labels of a row are the next item, as `predict` needs."""
        return self._ranks_items and self._scheme().type != "function"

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
        """A row for each event, so that `sequence_length` does not decide which are scored."""
        return self.data.with_options(for_scoring=True, keep_earlier_items=self.exclude_seen)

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

    def _scored_labels(self, batch: Any) -> tuple[np.ndarray, np.ndarray]:
        """For each event, the first of the labels that stand for it, and their number."""
        location = batch[1].label_location.get(self.data.item_field)
        # A label function need not say where its labels are, and each then counts for itself.
        rows = np.arange(self.size(batch)) if location is None else to_numpy(location[:, 0])
        starts = np.flatnonzero(starts_of_runs(rows))
        stops = np.append(starts[1:], len(rows))
        counts = np.minimum(stops - starts, self.data.item_width)
        return (starts if self._asks_next else stops - counts), counts

    def _lacks_history(self, batch: Any) -> np.ndarray:
        """For each row, whether the model knows no item of it."""
        first_tokens = batch[0].transformed_sequences[self.data.item_field][:, 0]
        return np.asarray(to_numpy(first_tokens) == self.data.masking_token)

    def _eligible(self, output: Any, batch: Any, labels: np.ndarray) -> Any:
        """The scores at these labels, with minus infinity for what is never recommended."""
        field = self.data.item_field
        scores = output[labels].float()
        scores[:, ~self.data.knows(np.arange(scores.shape[1]))] = -math.inf
        if self.exclude_seen:
            rows, columns = batch[1].label_location[field][labels].T
            seen = batch[0].transformed_sequences[field][rows].long()
            later = columns.new_tensor(range(seen.shape[1])) > columns[:, None]
            scores.scatter_(1, seen.masked_fill(later, self.data.masking_token), -math.inf)
            if batch[0].earlier_items is not None:
                scores.scatter_(1, batch[0].earlier_items[rows].long(), -math.inf)
        return scores

    def judge(self, model: Any, batch: Any) -> Outcomes:
        output = self._checked(model(batch), batch)
        first_labels, counts = self._scored_labels(batch)
        scored = ranges(first_labels, counts)
        by_label = to_numpy(self.loss(output, batch))[scored].astype(np.float64)
        losses = np.add.reduceat(by_label, offsets_of(counts)[:-1]) / counts
        if not self._ranks_items:
            return {"loss": losses}
        if self._is_semantic:
            ranks = self._ranks_by_digits(model, batch)
        else:
            ranks = self._ranks(output, batch, first_labels)
        if self._asks_next:
            rows = to_numpy(batch[1].label_location[self.data.item_field][first_labels, 0])
            is_bare = self._lacks_history(batch)[rows]
            answers = to_numpy(self._labels(batch))[scored].reshape(len(ranks), -1)
            ranks[is_bare] = self._ranks_by_popularity(answers[is_bare])
        return {"rank": ranks, "loss": losses}

    def _ranks(self, output: Any, batch: Any, labels: np.ndarray) -> np.ndarray:
        scores = self._eligible(output, batch, labels)
        of_answer = scores.gather(1, self._labels(batch)[labels, None])
        # A tie takes the mean of its ranks, so a model that scores everything alike gains nothing.
        ranks = ((scores > of_answer).sum(1) + (scores >= of_answer).sum(1) + 1) / 2
        ranks[of_answer[:, 0] == -math.inf] = math.inf
        return np.array(to_numpy(ranks), np.float64)

    def _ranks_by_digits(self, model: Any, batch: Any) -> np.ndarray:
        asked = [int(match[2]) for match in map(_AT_K.fullmatch, self.metrics) if match]
        decoder = Decoder(self.data, batch)
        beam = max(self.data.config.beam_width, *asked)
        return decoder.ranks(decoder.search(model, beam, self.exclude_seen))

    def _ranks_by_popularity(self, answers: np.ndarray) -> np.ndarray:
        """Of items, by their tokens, in what `predict` gives for an empty history."""
        ranks = np.full(len(answers), math.inf)
        is_item = answers[:, 0] != self.data.masking_token
        if is_item.any() and (popularity := self.data.popularity):
            ids = self.data.values_of(self.data.item_field, answers[is_item].reshape(-1))
            ranks[is_item] = popularity.ranks(ids)
        return ranks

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
        return [self.data.content.get(key) for key in _KEPT]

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
        shaped = self.shaped_for(trained.data, job)
        bridge = Bridge(shaped, trained.data, split, job.batch_size)
        for positions, batch_slice in batches_of(self.positions_in(shaped, split), job):
            yield bridge.batch(bridge.read(positions), batch_slice)

    def owners(self, data: SequenceStore, split: str) -> np.ndarray:
        return users_of_scored(data, split)

    def sample_keys(self, split: str, earlier: SequenceStore, job: Job) -> SampleKeys:
        """Where whole users are held out, one that the earlier model trained on is seen too."""
        shaped = self.shaped_for(earlier, job)
        events, users = keys_of_events(shaped, split, earlier)
        if split != "test":
            return {"event": events, "user": users}
        positions = self.positions_in(shaped, split)
        # Under `split` both models have trained on a user's past, and the user tells nothing.
        users = events if self.data.config.split else users
        return {"event": events[positions], "user": users[positions]}

    def count_keys(self) -> int:
        """Each event has a key, and most are in `train`."""
        return int(read_counts(self.data.shards, self.data.content["item_counts"]).counts.sum())

    def changes_move_samples(self, earlier: SequenceStore) -> bool:
        return self.data.content["user_field"] != earlier.content["user_field"]

    def request_columns(self, job: Job) -> list[Column]:
        return columns_read(plan_reading(self.data.config, job.ingestion())[1])

    def answer_columns(self) -> list[Column]:
        types = {"rank": pa.int64(), "prediction": None, "probability": pa.float64()}
        types["by_popularity"] = pa.bool_()
        return [Column(name, kind, required=True) for name, kind in types.items()]

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        if not self._asks_next:
            raise ConfigError(
                "`predict` needs `labels` that ask for whole items: `next_item`, `random_mask` or "
                "`next_k`. Load the model with raydata.load_model, and call it on batches."
            )
        request = self._ingest_request(path, job)
        review = RequestReview(request, self.data)
        self._tell(review, path, job)
        bridge = Bridge(request, self.data, "train", job.batch_size, list(review.unusable))
        work = functools.partial(self._predict, trained, bridge, review.unusable, job.top_k)
        return work, list(batches_of(np.arange(request.splits["train"]), job))

    def _ingest_request(self, path: str, job: Job) -> Any:
        config = self.data.config
        fields = self.data.content["fields"]
        ids = [name for name, stats in fields.items() if stats.get("id")]
        # The new histories keep their own ids, clear of the reserved tokens. The bridge maps them.
        shifts = dict.fromkeys(self.data.semantic_fields, abs(config.padding_token) + 1)
        return ingest_new(
            RequestStore(self.data.uri, self.data.manifest, config),
            path,
            job,
            **dict.fromkeys(("split", "val_start", "test_start", "labels", "masking_token")),
            **dict.fromkeys(("semantic_id_map", "item_features", "window_stride")),
            events=config.events and config.events.given() | {"k_core": None},
            id_fields=list(dict.fromkeys([self.data.item_field, *ids])),
            context_fields=[name for name, stats in fields.items() if stats.get("context")],
            num_placeholder_tokens_map=config.num_placeholder_tokens_map | shifts,
            field_type_map={},
            num_negatives=0,
        )

    def _tell(self, review: RequestReview, path: str, job: Job) -> None:
        if review.unknown_events:
            reason = f"{review.unknown_events:,} of its events, whose items the model does not know"
            job.rejected.append({"source": path, "reason": reason})
        if review.bare_histories and not self.data.popularity:
            reason = (
                f"{review.bare_histories:,} of its histories, which have no known item. This "
                "version keeps no popular items, and its store is gone; run its sweep again"
            )
            job.rejected.append({"source": path, "reason": reason})
        for name, count in sorted((+review.unknown_values).items()):
            job.warnings.append(f"{count:,} values of {name!r} are new, and count as missing.")

    def _predict(
        self,
        trained: TrainedModel,
        bridge: Bridge,
        unusable: dict[str, str],
        top_k: int,
        ticket: tuple[np.ndarray, BatchSlice],
    ) -> pa.Table:
        positions, batch_slice = ticket
        histories = bridge.read(positions)
        batch = bridge.batch(histories, batch_slice, ask_next=True)
        is_bare = self._lacks_history(batch)
        best = self._best_by_digits if self._is_semantic else self._best

        def ask(model: Any, on_device: Any) -> pa.Table:
            return best(top_k, GuardedModel(model, unusable), on_device)

        parts = [self._most_popular(top_k, np.flatnonzero(is_bare))]
        if not is_bare.all():
            ranked = trained.run(ask, batch)
            parts.append(ranked.filter(~is_bare[ranked["row"].to_numpy()]))
        table = pa.concat_tables(parts).sort_by("row")
        rows = table["row"].to_numpy()
        ranks = 1 + np.arange(len(rows)) - np.searchsorted(rows, rows)
        user = bridge.data.content["user_field"]
        columns = {
            user: pa.array(histories[user]).take(rows),
            "rank": ranks,
            "prediction": table["item"],
            "probability": table["probability"],
            "by_popularity": is_bare[rows],
        }
        return pa.table(columns).filter(ranks <= top_k)

    def _most_popular(self, top_k: int, rows: np.ndarray) -> pa.Table:
        if not (len(rows) and (popularity := self.data.popularity)):
            nothing = np.zeros(0, np.int64)
            return _listed(nothing, self.data.values_of(self.data.item_field, nothing), nothing)
        count = min(top_k, len(popularity.ids))
        places = np.tile(np.arange(count), len(rows))
        return _listed(rows.repeat(count), popularity.ids.take(places), popularity.shares[places])

    def _best(self, top_k: int, model: Any, batch: Any) -> pa.Table:
        first_labels, _ = self._scored_labels(batch)
        scores = self._eligible(model(batch), batch, first_labels)
        best = scores.topk(min(top_k, scores.shape[1]))
        probabilities = to_numpy(scores.softmax(1).gather(1, best.indices))
        rows, ranks = np.nonzero(to_numpy(best.values) > -np.inf)
        items = self.data.values_of(self.data.item_field, to_numpy(best.indices)[rows, ranks])
        return _listed(rows, items, probabilities[rows, ranks])

    def _best_by_digits(self, top_k: int, model: Any, batch: Any) -> pa.Table:
        """Items that share their digits share their probability too."""
        decoder = Decoder(self.data, batch)
        catalog = self.data.catalog(self.data.item_field)
        found = decoder.search(model, max(self.data.config.beam_width, top_k), self.exclude_seen)
        sizes = catalog.sizes[found.leaves]
        items = catalog.ids.take(ranges(catalog.first_items[found.leaves], sizes))
        probabilities = np.exp(found.log_probabilities) / sizes
        return _listed(decoder.rows[found.rows].repeat(sizes), items, probabilities.repeat(sizes))


def _listed(rows: np.ndarray, items: pa.Array, probabilities: np.ndarray) -> pa.Table:
    """Recommendations, row after row and the best first."""
    return pa.table({"row": rows, "item": items, "probability": probabilities.astype(np.float64)})


def _asked(data: SequenceStore) -> Any:
    """What decides which tokens are labels, besides the next item."""
    labels = label_plan(data, "train").get(data.item_field)
    if labels and labels.type == "next_k":
        return labels.next_k if labels.next_k % data.item_width else None
    if labels and labels.type == "function":
        return name_of(labels.function)
    return None
