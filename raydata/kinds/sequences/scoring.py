"""Batches that ask for one event in each row, as a model is scored and served."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raydata.core.arrays import Ragged, offsets_of, ranges
from raydata.core.errors import RunError
from raydata.core.loader.rows import Columns
from raydata.core.order.positions import BatchSlice, EpochSpec
from raydata.formats.columns import array_of
from raydata.kinds.sequences.ingest import LEFT_OUT
from raydata.kinds.sequences.source import SequenceSource
from raydata.kinds.sequences.windows import WINDOW, count_held_out

if TYPE_CHECKING:
    from raydata.kinds.sequences.store import SequenceStore


class EventSource(SequenceSource):
    """A sample is a history up to one held-out event, or up to its last if none is held out."""

    store: "SequenceStore"

    def __init__(self, store: "SequenceStore", spec: EpochSpec) -> None:
        super().__init__(store, spec)
        # Each event copies its history, so the size of a stored row says little of a group's.
        self.group_samples = 1
        next_k = self._scheme.next_k if self._scheme and self._scheme.type == "next_k" else 0
        #: The items that `next_k` asks for after the event.
        self._blanks = next_k // self._width - 1 if next_k and not next_k % self._width else 0
        #: The fewest items, with the event, that the labels can be made from.
        self._shortest = max(2, next_k // self._width + 1 - self._blanks)
        if self._functions:
            left_out = LEFT_OUT["train"] if self._config.split == "leave_one_out" else 0
            in_training = self._stats[self._items]["min_length"] // self._width - left_out
            self._shortest = max(self._shortest, in_training)

    def _chunk_samples(self, store: "SequenceStore", split: str) -> list[int] | None:
        return store.held_out_events(split)

    def _samples_in(self, rows: pa.Table) -> np.ndarray:
        return count_held_out(rows, self.store.content, self.spec.split)

    def _spans(
        self, rows: pa.Table, items: np.ndarray, epoch: int, positions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        later = array_of(rows, WINDOW).to_numpy() if WINDOW in rows.column_names else 0
        return np.zeros_like(items), items - later

    def _held_out(self, rows: pa.Table) -> np.ndarray:
        return np.ones(rows.num_rows, np.int64)

    def assemble(self, columns: Columns, batch_slice: BatchSlice) -> Any:
        columns = self._without_unknown(columns)
        items = columns[self._items]
        assert isinstance(items, Ragged)
        # A model needs something before the event, and gets masking tokens where there is nothing.
        before = np.maximum(self._shortest * self._width - items.lengths, 0)
        for name in self._stats:
            if isinstance(column := columns[name], Ragged):
                filler = self._masking if name == self._items else self._config.padding_token
                columns[name] = widened(column, before, self._blanks * self._width, filler)
        inputs, targets = super().assemble(columns, batch_slice)
        if self._items in self._functions and self._config.split:
            self._require_events(items, targets)
        return inputs, targets

    def _without_unknown(self, columns: Columns) -> Columns:
        """Items that the model has not learnt leave the history. The event itself stays."""
        items = columns[self._items]
        assert isinstance(items, Ragged)
        keep = self.store.knows(items.values[:: self._width])
        keep[items.offsets[1:] // self._width - 1] = True
        keep = keep.repeat(self._width)
        kept = dict(columns)
        for name in self._stats:
            if isinstance(column := columns[name], Ragged):
                kept[name] = column.where(keep[np.repeat(column.lengths > 0, items.lengths)])
        return kept

    def _require_events(self, items: Ragged, targets: Any) -> None:
        if (location := targets.label_location.get(self._items)) is None:
            return
        rows = np.asarray(location[:, 0])
        is_last = np.diff(rows, append=-1) != 0
        asked = np.asarray(targets.labels[self._items])[is_last]
        if not np.array_equal(asked, items.values[items.offsets[1:] - 1]):
            raise RunError(
                "Under `split` only a row's last item is held out, and the label function did not "
                "ask for it. Make that each row's last label, or use `labels: random_mask`."
            )


def widened(rows: Ragged, before: np.ndarray | int, after: int, filler: int) -> Ragged:
    """With so many of `filler` around each row. An empty row, which lacks the field, stays so."""
    lengths = rows.lengths
    offsets = offsets_of((before + lengths + after) * (lengths > 0))
    values = np.full(offsets[-1], filler).astype(rows.values.dtype)
    values[ranges(offsets[:-1] + before, lengths)] = rows.values
    return Ragged(values, offsets)
