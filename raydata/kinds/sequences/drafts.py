"""Many batches of histories at once, with all done but the padding.

A padded batch is mostly zeros, and many times the size of its items. So the items of many batches
are read and labelled together, and each batch is padded only when it is needed.
"""

from typing import NamedTuple

import numpy as np
import torch

from raydata.core.arrays import Ragged, offsets_of, ranges
from raydata.core.loader.rows import as_output
from raydata.core.loader.tensors import Recycler
from raydata.kinds.sequences import kernels
from raydata.kinds.sequences.batches import (
    LabelLayout,
    LabelRuns,
    SequenceBatch,
    SequentialModelInputData,
    SequentialModuleLabelData,
    whole_rows,
)


class _DraftLabels(NamedTuple):
    values: np.ndarray
    locations: np.ndarray
    #: Where each batch's labels start, and where the last one's end.
    bounds: list[int]


class SequenceDraft:
    """Fields are added for all rows, and then `batch` gives each batch once.

    Args:
        sizes: the rows of each batch.
        starts: the first token of each row that fits in `length`.
    """

    def __init__(
        self,
        sizes: np.ndarray,
        starts: np.ndarray,
        layout: LabelLayout,
        *,
        length: int,
        padding_token: int,
    ) -> None:
        self._bounds: list[int] = offsets_of(sizes).tolist()
        self._rows_in_batch = ranges(np.zeros_like(sizes), sizes)
        self._starts = starts
        self._layout = layout
        self._length = length
        self._padding_token = padding_token
        self._mask = kernels.Spans.of_ones(layout.visible, length)
        self._fields: dict[str, kernels.Spans | np.ndarray] = {}
        self._masking_tokens: dict[str, int] = {}
        self._labels: dict[str, _DraftLabels] = {}
        self._negatives: tuple[np.ndarray, list[int]] | None = None
        self.users: np.ndarray | None = None
        self.earlier_items: Ragged | None = None
        if layout.masks:
            rows, self._masked_columns = layout.runs.places()
            self._masked_rows = self._rows_in_batch.take(rows)
            self._masked_bounds = np.searchsorted(rows, self._bounds).tolist()

    def add_context(self, name: str, column: np.ndarray) -> None:
        self._fields[name] = column

    def add_sequence(self, name: str, column: Ragged, masking_token: int) -> None:
        visible = self._layout.visible
        self._fields[name] = kernels.Spans.of(column, self._starts, visible, self._padding_token)
        self._masking_tokens[name] = masking_token

    def add_labels(
        self, name: str, column: Ragged, recycler: Recycler, *, as_seen: bool
    ) -> LabelRuns:
        """Return where they lie among all rows. With `as_seen`, they are the model's own inputs."""
        if as_seen:
            runs = whole_rows(np.minimum(self._layout.visible, column.lengths))
            batches = range(len(self._bounds) - 1)
            values = np.concatenate([self._padded(name, number) for number in batches]).ravel()
            starts = runs.rows * self._length
        else:
            runs = self._layout.runs
            runs = runs._replace(counts=runs.counts * (column.lengths.take(runs.rows) > 0))
            values = column.values
            starts = column.offsets[:-1] + self._starts
        labels, locations = kernels.label(values, starts, runs, self._rows_in_batch, recycler)
        bounds = offsets_of(runs.counts)[np.searchsorted(runs.rows, self._bounds)]
        self._labels[name] = _DraftLabels(labels, locations, bounds.tolist())
        return runs

    def add_negatives(self, name: str, negatives: np.ndarray) -> None:
        """For the labels of a field."""
        self._negatives = negatives, self._labels[name].bounds

    def batch(self, number: int) -> SequenceBatch:
        rows = _part(self._bounds, number)
        mask = torch.from_numpy(self._mask.padded(rows, self._length))
        inputs = SequentialModelInputData(mask=mask)
        targets = SequentialModuleLabelData()
        for name, field in self._fields.items():
            if isinstance(field, kernels.Spans):
                inputs.transformed_sequences[name] = torch.from_numpy(self._padded(name, number))
            else:
                inputs.transformed_sequences[name] = as_output(field[rows])
        for name, labels in self._labels.items():
            of_batch = _part(labels.bounds, number)
            targets.labels[name] = torch.from_numpy(labels.values[of_batch])
            targets.label_location[name] = torch.from_numpy(labels.locations[of_batch])
            targets.attention_mask[name] = mask
        if self.users is not None:
            inputs.user_id_list = as_output(self.users[rows])
        if self.earlier_items is not None:
            earlier = self.earlier_items[rows]
            longest = int(earlier.lengths.max(initial=0))
            inputs.earlier_items = as_output(earlier.padded(longest, self._padding_token))
        if self._negatives is not None:
            negatives, bounds = self._negatives
            targets.negatives = torch.from_numpy(negatives[_part(bounds, number)])
        return inputs, targets

    def _padded(self, name: str, number: int) -> np.ndarray:
        spans = self._fields[name]
        assert isinstance(spans, kernels.Spans)
        dense = spans.padded(_part(self._bounds, number), self._length)
        if self._layout.masks:
            masked = _part(self._masked_bounds, number)
            rows = self._masked_rows[masked]
            columns = self._masked_columns[masked]
            dense[rows, columns] = self._masking_tokens[name]
        return dense


def _part(bounds: list[int], number: int) -> slice:
    return slice(bounds[number], bounds[number + 1])
