"""From a model's scores to the rank of each right answer, and to the best items for a history."""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.arrays import distinct, offsets_of, pack, ranges, starts_of_runs
from raydata.core.errors import ConfigError
from raydata.core.loader.tensors import to_numpy
from raydata.kinds.sequences.batches import SequentialModelInputData, SequentialModuleLabelData
from raydata.kinds.sequences.catalog import BestLeaves
from raydata.kinds.sequences.store import SequenceStore
from raydata.records.vocabulary import Vocabulary
from raydata.tasks.base import require_shape
from raydata.tasks.ranking import rank_among, tied_rank

if TYPE_CHECKING:
    from torch import Tensor

SequenceBatch = tuple[SequentialModelInputData, SequentialModuleLabelData]

#: The fewest rows that a model is given at once in a beam search.
_ROWS_AT_ONCE = 256


class _ScoredLabels(NamedTuple):
    """For each event of a batch, the first of the labels that stand for it, and their number."""

    first: np.ndarray
    counts: np.ndarray

    def all(self) -> np.ndarray:
        return ranges(self.first, self.counts)


class Recommender:
    """Ranks items for the batches of a model's own store. A bare history gets popular items.

    Recommendations are tables of `row`, `item` and `probability`: row after row, the best first.
    """

    def __init__(self, data: SequenceStore, exclude_seen: bool) -> None:
        labels = data.label_plan("train").get(data.item_field)
        if labels is None or labels.type == "identity":
            raise ConfigError("A sweep hides items and ranks them. Set `labels: next_item`.")
        self._data = data
        self._field = data.item_field
        self._exclude_seen = exclude_seen
        self._is_semantic = data.item_field in data.semantic_fields
        #: Whether the labels are whole items, of which the model is shown no digit.
        self.ranks_items = labels.type != "function" or not self._is_semantic
        if labels.type == "next_k":
            self.ranks_items = labels.next_k % data.item_width == 0
        #: Whether the first labels of a row are the next item, as `predict` needs.
        self.asks_next = self.ranks_items and labels.type != "function"

    def answers(self, batch: SequenceBatch) -> "Tensor":
        _, targets = batch
        return targets.labels[self._field].long()

    def lacks_history(self, batch: SequenceBatch) -> np.ndarray:
        """For each row, whether the model knows no item of it."""
        inputs, _ = batch
        first_tokens = inputs.transformed_sequences[self._field][:, 0]
        return np.asarray(to_numpy(first_tokens) == self._data.masking_token)

    def _scored_labels(self, batch: SequenceBatch) -> _ScoredLabels:
        _, targets = batch
        location = targets.label_location.get(self._field)
        # A label function need not say where its labels are, and each then counts for itself.
        rows = np.arange(len(self.answers(batch))) if location is None else to_numpy(location[:, 0])
        starts = np.flatnonzero(starts_of_runs(rows))
        stops = np.append(starts[1:], len(rows))
        counts = np.minimum(stops - starts, self._data.item_width)
        return _ScoredLabels(starts if self.asks_next else stops - counts, counts)

    def by_event(self, by_label: np.ndarray, batch: SequenceBatch) -> np.ndarray:
        """The mean of some values over the labels of each scored event."""
        scored = self._scored_labels(batch)
        values = by_label[scored.all()].astype(np.float64)
        return np.add.reduceat(values, offsets_of(scored.counts)[:-1]) / scored.counts

    def _eligible(self, output: "Tensor", batch: SequenceBatch, labels: np.ndarray) -> "Tensor":
        """The scores at these labels, with minus infinity for what is never recommended."""
        inputs, targets = batch
        scores = output[labels].float()
        scores[:, ~self._data.knows(np.arange(scores.shape[1]))] = -math.inf
        if self._exclude_seen:
            rows, columns = targets.label_location[self._field][labels].T
            seen = inputs.transformed_sequences[self._field][rows].long()
            is_later = columns.new_tensor(range(seen.shape[1])) > columns[:, None]
            scores.scatter_(1, seen.masked_fill(is_later, self._data.masking_token), -math.inf)
            if inputs.earlier_items is not None:
                scores.scatter_(1, inputs.earlier_items[rows].long(), -math.inf)
        return scores

    def ranks(self, model: Any, batch: SequenceBatch, output: "Tensor", depth: int) -> np.ndarray:
        """That of each event's item, or infinity. A search finds at least the best `depth`."""
        _, targets = batch
        scored = self._scored_labels(batch)
        if self._is_semantic:
            search = _DigitSearch(self._data, batch)
            ranks = search.ranks(search.run(model, depth, self._exclude_seen))
        else:
            scores = self._eligible(output, batch, scored.first)
            of_answer = scores.gather(1, self.answers(batch)[scored.first, None])[:, 0]
            ranks = rank_among(scores, of_answer)
            ranks[to_numpy(of_answer) == -math.inf] = math.inf
        if self.asks_next:
            rows = to_numpy(targets.label_location[self._field][scored.first, 0])
            is_bare = self.lacks_history(batch)[rows]
            answers = to_numpy(self.answers(batch))[scored.all()].reshape(len(ranks), -1)
            ranks[is_bare] = self._ranks_by_popularity(answers[is_bare])
        return ranks

    def _ranks_by_popularity(self, answers: np.ndarray) -> np.ndarray:
        """Of items, by their tokens, in `most_popular`. One that `train` lacks has infinity."""
        ranks = np.full(len(answers), math.inf)
        is_item = answers[:, 0] != self._data.masking_token
        popularity = self._data.popularity if is_item.any() else None
        if not popularity:
            return ranks
        items = self._data.values_of(self._field, answers[is_item].reshape(-1))
        places = Vocabulary(popularity.ids).numbers(items)
        rising = -popularity.shares
        ahead = np.searchsorted(rising, rising[places], "left")
        equal = np.searchsorted(rising, rising[places], "right") - ahead
        ranks[is_item] = np.where(places >= 0, tied_rank(ahead, equal), math.inf)
        return ranks

    def most_popular(self, rows: np.ndarray, count: int) -> pa.Table:
        popularity = self._data.popularity if len(rows) else None
        if not popularity:
            nothing = np.zeros(0, np.int64)
            return _recommendations(nothing, self._data.values_of(self._field, nothing), nothing)
        count = min(count, len(popularity.ids))
        places = np.tile(np.arange(count), len(rows))
        items = popularity.ids.take(places)
        return _recommendations(rows.repeat(count), items, popularity.shares[places])

    def best(self, model: Any, batch: SequenceBatch, count: int) -> pa.Table:
        """The model's best `count` items for each row, or with semantic ids at least those."""
        if self._is_semantic:
            return self._best_by_digits(model, batch, count)
        scores = self._eligible(model(batch), batch, self._scored_labels(batch).first)
        best = scores.topk(min(count, scores.shape[1]))
        probabilities = to_numpy(scores.softmax(1).gather(1, best.indices))
        rows, places = np.nonzero(to_numpy(best.values) > -np.inf)
        items = self._data.values_of(self._field, to_numpy(best.indices)[rows, places])
        return _recommendations(rows, items, probabilities[rows, places])

    def _best_by_digits(self, model: Any, batch: SequenceBatch, count: int) -> pa.Table:
        """Items that share their digits share their probability too."""
        catalog = self._data.catalog(self._field)
        search = _DigitSearch(self._data, batch)
        best = search.run(model, count, self._exclude_seen)
        sizes = catalog.sizes[best.leaves]
        items = catalog.ids.take(ranges(catalog.first_items[best.leaves], sizes))
        probabilities = np.exp(best.log_probabilities) / sizes
        rows = search.rows[best.rows]
        return _recommendations(rows.repeat(sizes), items, probabilities.repeat(sizes))


def _recommendations(rows: np.ndarray, items: pa.Array, probabilities: np.ndarray) -> pa.Table:
    return pa.table({"row": rows, "item": items, "probability": probabilities.astype(np.float64)})


class _DigitSearch:
    """Whole items from a model that gives one digit of a semantic id at a time.

    It looks for the first item that each row of a batch asks for. A row without labels is left out.
    """

    def __init__(self, data: SequenceStore, batch: SequenceBatch) -> None:
        self._data = data
        self._batch = batch
        self._inputs, self._targets = batch
        self._field = data.item_field
        self._catalog = data.catalog(self._field)
        label_rows = to_numpy(self._targets.label_location[self._field][:, 0])
        #: For each row that asks: its first label, and its place in the batch.
        self._first = np.flatnonzero(starts_of_runs(label_rows))
        self.rows = label_rows[self._first]

    def run(self, model: Any, depth: int, exclude_seen: bool) -> BestLeaves:
        """With a beam of at least `depth`. The `rows` of the result count among those that ask."""
        import torch

        device = self._targets.labels[self._field].device
        if hasattr(model, "next_digit"):
            ask = model.next_digit(self._batch)
        else:
            ask = functools.partial(self._by_forward, model)

        def next_digit(rows: np.ndarray, prefixes: np.ndarray) -> np.ndarray:
            first_labels = torch.tensor(self._first[rows], device=device)
            logits = ask(first_labels, torch.tensor(prefixes, device=device))
            shape = (len(rows), self._data.vocab_size)
            require_shape(logits, shape, "for each prefix, a score for each token")
            return to_numpy(logits.float().log_softmax(1))

        beam = max(self._data.config.beam_width, depth)
        barred = self._seen() if exclude_seen else np.zeros(0, np.int64)
        return self._catalog.search(next_digit, len(self.rows), beam, barred)

    def ranks(self, best: BestLeaves) -> np.ndarray:
        """Of each row's answer among all items, or infinity if the beam lacks it.

        Items that share their digits are tied.
        """
        labels = to_numpy(self._targets.labels[self._field])
        count = len(self.rows)
        answers = self._catalog.leaves_of(labels[self._first[:, None] + range(self._catalog.width)])
        scores = best.log_probabilities
        is_answer = best.leaves == answers[best.rows]
        of_answer = np.full(count, -np.inf)
        of_answer[best.rows[is_answer]] = scores[is_answer]
        sizes = self._catalog.sizes[best.leaves]
        ahead = np.bincount(best.rows, sizes * (scores > of_answer[best.rows]), count)
        equal = np.bincount(best.rows, sizes * (scores == of_answer[best.rows]), count)
        return np.where(of_answer > -np.inf, tied_rank(ahead, equal), np.inf)

    def _seen(self) -> np.ndarray:
        """The sorted keys of each row and each leaf that its history has."""
        width = self._catalog.width
        shown = to_numpy(self._inputs.transformed_sequences[self._field])
        parts = [shown[:, : shown.shape[1] // width * width]]
        if self._inputs.earlier_items is not None:
            parts.append(to_numpy(self._inputs.earlier_items))
        tokens = np.concatenate(parts, axis=1)[self.rows]
        leaves = self._catalog.leaves_of(tokens.reshape(-1, width))
        rows = np.arange(len(self.rows)).repeat(tokens.shape[1] // width)
        return distinct(pack(rows[leaves >= 0], leaves[leaves >= 0]))

    def _by_forward(self, model: Any, first_labels: "Tensor", prefixes: "Tensor") -> "Tensor":
        """Teacher forcing: each prefix stands in a copy of its row, in place of the labels."""
        import torch

        size = max(_ROWS_AT_ONCE, len(self.rows))
        outputs = []
        for first, digits in zip(first_labels.split(size), prefixes.split(size), strict=True):
            rows = self._targets.label_location[self._field][first, 0]
            inputs, targets = _take_rows(self._batch, rows)
            labels = targets.labels[self._field].fill_(self._data.config.padding_token)
            copies = targets.label_location[self._field][:, 0].contiguous()
            starts = torch.searchsorted(copies, torch.arange(len(rows), device=rows.device))
            for level, column in enumerate(digits.T):
                labels[starts + level] = column.to(labels.dtype)
            outputs.append(model((inputs, targets))[starts + digits.shape[1]])
        return torch.cat(outputs)


def _take_rows(batch: SequenceBatch, rows: "Tensor") -> SequenceBatch:
    """A batch of these rows of another, which may repeat."""
    import torch

    def take(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: take(member) for name, member in value.items()}
        if isinstance(value, list):
            return [value[row] for row in rows.tolist()]
        return None if value is None else value[rows]

    inputs, targets = batch
    assert inputs.mask is not None
    chosen = to_numpy(rows)
    labels = {}
    locations = {}
    for name, location in targets.label_location.items():
        counts = np.bincount(to_numpy(location[:, 0]), minlength=len(inputs.mask))
        places = ranges(offsets_of(counts)[chosen], counts[chosen])
        labels[name] = targets.labels[name][places]
        locations[name] = location[places]
        locations[name][:, 0] = torch.from_numpy(np.arange(len(chosen)).repeat(counts[chosen]))
    attention_mask = take(targets.attention_mask)
    targets = dataclasses.replace(
        targets, labels=labels, label_location=locations, attention_mask=attention_mask
    )
    return type(inputs)(**take(vars(inputs))), targets
