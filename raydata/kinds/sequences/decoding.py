"""Whole items from a model that gives one digit of a semantic id at a time."""

import dataclasses
import functools
from typing import Any

import numpy as np

from raydata.core.arrays import distinct, offsets_of, pack, ranges, starts_of_runs
from raydata.core.loader.tensors import to_numpy
from raydata.kinds.sequences.catalog import BestLeaves
from raydata.kinds.sequences.store import SequenceStore
from raydata.tasks.base import require_shape

#: The fewest rows that a model is given at once.
_ROWS_AT_ONCE = 256


class Decoder:
    """Ranks the first item that each row of a batch asks for. A row without labels is left out."""

    def __init__(self, data: SequenceStore, batch: Any) -> None:
        self._data = data
        self._batch = batch
        self._field = data.item_field
        self._catalog = data.catalog(self._field)
        label_rows = to_numpy(batch[1].label_location[self._field][:, 0])
        #: For each row that asks: its first label, and its place in the batch.
        self._first = np.flatnonzero(starts_of_runs(label_rows))
        self.rows = label_rows[self._first]

    def search(self, model: Any, beam: int, exclude_seen: bool) -> BestLeaves:
        """The `rows` of the result count among those that ask."""
        import torch

        device = self._batch[1].labels[self._field].device
        if hasattr(model, "next_digit"):
            ask = model.next_digit(self._batch)
        else:
            ask = functools.partial(self._by_forward, model)

        def next_digit(rows: np.ndarray, prefixes: np.ndarray) -> np.ndarray:
            logits = ask(
                *(torch.tensor(own, device=device) for own in (self._first[rows], prefixes))
            )
            shape = len(rows), self._data.vocab_size
            require_shape(logits, shape, "for each prefix, a score for each token")
            return to_numpy(logits.float().log_softmax(1))

        barred = self._seen() if exclude_seen else np.zeros(0, np.int64)
        return self._catalog.search(next_digit, len(self.rows), beam, barred)

    def ranks(self, found: BestLeaves) -> np.ndarray:
        """Of each row's answer among all items, or infinity if the beam lacks it.

        A tie takes the mean of its ranks, and items that share their digits are tied.
        """
        labels = to_numpy(self._batch[1].labels[self._field])
        count = len(self.rows)
        answers = self._catalog.leaves_of(labels[self._first[:, None] + range(self._catalog.width)])
        own = np.full(count, -np.inf)
        hit = found.leaves == answers[found.rows]
        own[found.rows[hit]] = found.log_probabilities[hit]
        sizes = self._catalog.sizes[found.leaves]
        scores = found.log_probabilities
        ahead = np.bincount(found.rows, sizes * (scores > own[found.rows]), count)
        tied = np.bincount(found.rows, sizes * (scores == own[found.rows]), count)
        return np.where(own > -np.inf, ahead + (tied + 1) / 2, np.inf)

    def _seen(self) -> np.ndarray:
        inputs = self._batch[0]
        width = self._catalog.width
        shown = to_numpy(inputs.transformed_sequences[self._field])
        parts = [shown[:, : shown.shape[1] // width * width]]
        if inputs.earlier_items is not None:
            parts.append(to_numpy(inputs.earlier_items))
        tokens = np.concatenate(parts, axis=1)[self.rows]
        leaves = self._catalog.leaves_of(tokens.reshape(-1, width))
        rows = np.arange(len(self.rows)).repeat(tokens.shape[1] // width)
        return distinct(pack(rows[leaves >= 0], leaves[leaves >= 0]))

    def _by_forward(self, model: Any, labels: Any, prefixes: Any) -> Any:
        """Teacher forcing: each prefix stands in a copy of its row, in place of the labels."""
        import torch

        step = max(_ROWS_AT_ONCE, len(self.rows))
        outputs = []
        for first, digits in zip(labels.split(step), prefixes.split(step), strict=True):
            rows = self._batch[1].label_location[self._field][first, 0]
            batch = _take_rows(self._batch, rows)
            own = batch[1].labels[self._field].fill_(self._data.config.padding_token)
            copies = batch[1].label_location[self._field][:, 0].contiguous()
            starts = torch.searchsorted(copies, torch.arange(len(rows), device=rows.device))
            for level, column in enumerate(digits.T):
                own[starts + level] = column.to(own.dtype)
            outputs.append(model(batch)[starts + digits.shape[1]])
        return torch.cat(outputs)


def _take_rows(batch: Any, rows: Any) -> Any:
    """A batch of these rows of another, which may repeat."""
    import torch

    def take(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: take(member) for name, member in value.items()}
        if isinstance(value, list):
            return [value[row] for row in rows.tolist()]
        return None if value is None else value[rows]

    inputs, targets = batch
    labels = {}
    locations = {}
    for name, location in targets.label_location.items():
        counts = np.bincount(to_numpy(location[:, 0]), minlength=len(inputs.mask))
        chosen = to_numpy(rows)
        places = ranges(offsets_of(counts)[chosen], counts[chosen])
        labels[name] = targets.labels[name][places]
        locations[name] = location[places]
        locations[name][:, 0] = torch.from_numpy(np.arange(len(chosen)).repeat(counts[chosen]))
    taken = {"labels": labels, "label_location": locations}
    return (
        type(inputs)(**take(vars(inputs))),
        dataclasses.replace(targets, attention_mask=take(targets.attention_mask), **taken),
    )
