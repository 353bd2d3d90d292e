"""Models that rank the next item."""

import functools
import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.config.functions import load_function, name_of
from raydata.core.errors import ConfigError
from raydata.core.loader.row_source import Columns
from raydata.core.loader.tensors import to_numpy
from raydata.core.order.positions import BatchSlice, positions_of
from raydata.core.order.splits import SPLITS
from raydata.core.ragged import Ragged, offsets_of, ranges
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import ids_as_text
from raydata.formats.ids import number_ids
from raydata.objectives.base import Incomparable, Job, Outcomes, Plan, mean, require_shape
from raydata.sequences.config import SequencesConfig
from raydata.sequences.histories import HELD_OUT
from raydata.sequences.record_objective import RecordObjective, in_order, shares_of
from raydata.sequences.source import BITS, label_plan
from raydata.sequences.store import SequenceStore

if TYPE_CHECKING:
    from raydata.sweeps.registry.saved import SavedModel

_AT_K = re.compile(r"(recall|ndcg)@([1-9]\d*)")


class SequenceObjective(RecordObjective):
    data: SequenceStore
    shaping = (*RecordObjective.shaping, "semantic_id_map")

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
        scores[:, : max(int(self.data.content["fields"][field].get("min", 0)), 0)] = -math.inf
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
        labels = {
            name: one.given() | ({"function": load_function(one.function)} if one.function else {})
            for name, one in self.data.config.labels.items()
        }
        return super().carry() | {"labels": labels}

    def translate(self, saved: "SavedModel", split: str, job: Job) -> Iterator[Any]:
        if _asked(saved.data) != _asked(self.data):
            raise Incomparable("its `labels` ask for other tokens")
        bridge = _Bridge(self.shaped_for(saved, job), saved.data, split, job.batch_size)
        for share in shares_of(bridge.data.splits[split], job.batch_size):
            yield bridge.batch(bridge.read(share), share)

    def plan_predictions(self, saved: "SavedModel", path: str, job: Job) -> Plan:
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
        tickets = [
            (s, share) for s, rows in store.splits.items() for share in shares_of(rows, size)
        ]
        bridges = {split: _Bridge(store, self.data, split, size) for split in store.splits}
        ahead = labels.next_k if labels.type == "next_k" else 1
        return functools.partial(self._predict, saved, bridges, ahead, job.top_k), tickets

    def _predict(
        self,
        saved: "SavedModel",
        bridges: Any,
        ahead: int,
        top_k: int,
        ticket: tuple[str, BatchSlice],
    ) -> pa.Table:
        """Each history gets blank items at its end, which are then asked for as held-out ones."""
        bridge, share = bridges[ticket[0]], ticket[1]
        columns, user = bridge.read(share), bridge.data.content["user_field"]
        users = columns[user]
        columns = {
            n: _extended(c, ahead) if isinstance(c, Ragged) else c for n, c in columns.items()
        }
        batch = bridge.batch(columns | {HELD_OUT: np.full(share.size, ahead)}, share)
        scores = saved.run(lambda model, own: self._eligible(model(own), own), batch)
        # Of several labels in a row, the first is the next item.
        best = scores[::ahead].softmax(1).topk(min(top_k, scores.shape[1]))
        shares, items = to_numpy(best.values), to_numpy(best.indices)
        rows, ranks = np.nonzero(to_numpy(scores[::ahead].gather(1, best.indices)) > -np.inf)
        return pa.table(
            {
                user: users[rows],
                "rank": ranks + 1,
                "prediction": _values_of(self.data, self.data.item_field, items[rows, ranks]),
                "probability": shares[rows, ranks],
            }
        )


def _asked(data: SequenceStore) -> Any:
    labels = label_plan(data, "train").get(data.item_field)
    return labels and {"next_k": labels.next_k, "function": name_of(labels.function)}.get(
        labels.type
    )


def _extended(rows: Ragged, count: int) -> Ragged:
    """With `count` of -1, which is no id, after each row."""
    offsets = offsets_of(rows.lengths + count * (rows.lengths > 0))
    values = np.full(offsets[-1], -1).astype(rows.values.dtype)
    values[ranges(offsets[:-1], rows.lengths)] = rows.values
    return Ragged(values, offsets)


def _shift(data: SequenceStore, field: str) -> int:
    if field in data.content["id_maps"]:
        return int(data.content["id_maps"][field]["first_id"])
    shifts, renames = data.config.num_placeholder_tokens_map, data.config.feature_map
    return next((by for name, by in shifts.items() if field in (name, renames.get(name))), 0)


def _values_of(data: SequenceStore, field: str, ids: np.ndarray) -> pa.Array:
    """What ids stand for in the user's files."""
    numbers = pa.array(ids.astype(np.int64) - _shift(data, field), mask=ids < _shift(data, field))
    if field not in data.content["id_maps"]:
        return numbers
    return data.shards.table(data.content["id_maps"][field]["file"])["value"].chunk(0).take(numbers)


def _ids_of(data: SequenceStore, field: str, values: pa.Array) -> np.ndarray:
    """The reverse, with -1 for a value that has no id."""
    if field in data.content["id_maps"]:
        known = data.shards.table(data.content["id_maps"][field]["file"])["value"].chunk(0)
        places = number_ids(values, known)
    else:
        text = ids_as_text(values)
        whole = pc.if_else(pc.match_substring_regex(text, r"^\d{1,18}$"), text, None)
        places = whole.cast(pa.int64()).fill_null(-1).to_numpy()
    ids, stats = places.astype(np.int64) + _shift(data, field), data.content["fields"][field]
    return np.where((places >= 0) & (ids >= stats["min"]) & (ids <= stats["max"]), ids, -1)


class _Bridge:
    """Reads the histories of one store, and makes the batches of another from them."""

    def __init__(self, data: SequenceStore, theirs: Any, split: str, batch_size: int) -> None:
        self._arguments = data, theirs, split, batch_size
        self.data = data.with_options(
            keep_user_id=True, label_last_only=True, subsequences_per_row=0, field_type_map={}
        )
        self._theirs = theirs.with_options(subsequences_per_row=0)
        if missing := sorted(theirs.content["fields"].keys() - data.content["fields"].keys()):
            raise Incomparable(f"the model takes the field {missing[0]!r}, which the data lacks")
        self._reader = self.data.source(in_order(split, batch_size))
        self._maker = self._theirs.source(in_order("train", batch_size))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Bridge, self._arguments

    def read(self, share: BatchSlice) -> Columns:
        return self._reader.read(0, positions_of([share], self._reader.spec.global_batch_size))

    def batch(self, given: Columns, share: BatchSlice) -> Any:
        theirs, items = self._theirs, self._theirs.item_field
        columns: dict[str, Any] = {key: given[key] for key in (HELD_OUT, BITS)}
        if theirs.config.keep_user_id:
            columns[theirs.content["user_field"]] = given[self.data.content["user_field"]]
        for name, stats in theirs.content["fields"].items():
            column = given[name]
            flat = column.values if isinstance(column, Ragged) else column.reshape(-1)
            if name in theirs.content["id_maps"] or (
                stats.get("id") and theirs.content["width"] == 1
            ):
                flat = _ids_of(theirs, name, _values_of(self.data, name, flat))
                flat = (
                    flat if name == items else np.where(flat < 0, theirs.config.padding_token, flat)
                )
            flat = flat.astype(np.int64 if name == items else self._maker.types[name])
            columns[name] = (
                Ragged(flat, column.offsets)
                if isinstance(column, Ragged)
                else flat.reshape(column.shape)
            )
        self._hide_unknown(columns)
        return self._maker.assemble(columns, share)

    def _hide_unknown(self, columns: dict[str, Any]) -> None:
        """Items that the model never saw leave the history. One that is asked for is a miss."""
        items = columns[field := self._theirs.item_field]
        unknown, lengths = items.values < 0, items.lengths
        held_out = np.repeat(columns[HELD_OUT], lengths)
        from_end = np.repeat(items.offsets[1:], lengths) - np.arange(len(unknown))
        keep = ~unknown | (held_out == 0) | (from_end <= held_out)
        # A label needs something before it.
        bare = items.where(keep).lengths <= columns[HELD_OUT]
        keep[items.offsets[:-1][bare]] = True
        values = np.where(unknown, self._theirs.masking_token, items.values)
        columns[field] = Ragged(values.astype(self._maker.types[field]), items.offsets)
        for name, column in columns.items():
            if isinstance(column, Ragged):
                columns[name] = column.where(keep[np.repeat(column.lengths > 0, lengths)])
