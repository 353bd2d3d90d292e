"""Batches of histories: cut, trim, pad and label, with no Python work for a row."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from raydata.core.arrays import Ragged, distinct, offsets_of, pack, ranges
from raydata.core.config.functions import load_function
from raydata.core.errors import ConfigError, InputError, RunError
from raydata.core.loader import tensors
from raydata.core.loader.rows import Columns, RowSource
from raydata.core.order.hashing import mix
from raydata.core.order.positions import BatchSlice, EpochSpec, Stream, positions_of
from raydata.core.presence import Presence, read_gone
from raydata.core.source import Deferred, as_sample_id
from raydata.core.store.chunks import Written, decode_schema
from raydata.formats.columns import array_of, hash_ids
from raydata.kinds.sequences.batches import (
    SequenceBatch,
    SequentialModelInputData,
    SequentialModuleLabelData,
    items_in_a_row,
    lay_out,
    random_runs,
)
from raydata.kinds.sequences.content import (
    HELD_OUT,
    ROW_IDS,
    filled,
    left_out_of,
    stored_ids,
    tensor_types,
)
from raydata.kinds.sequences.counting import HistoryLayout, count_held_out, count_windows

if TYPE_CHECKING:
    from raydata.kinds.sequences.drafts import SequenceDraft
    from raydata.kinds.sequences.store import SequenceStore

#: Each sample's own random bits.
BITS = "__bits__"
#: All of a user's items in the split, of which a sample may show only some.
HISTORY = "__history__"
#: How many windows of its history come after this one.
WINDOW = "__window__"
_COUNTED_CHUNKS = 384
#: A draft takes the GIL from the consumer some hundred times, whatever its size.
_DRAFT_BYTES = 24 << 20
#: What a sample's random bits are drawn for.
_CUT, _MASK = range(2)


class SequenceSource(RowSource):
    """A sample is a history, or in training perhaps a window or a random run of one."""

    #: A second thread would mostly wait for the GIL.
    max_threads = 1

    def __init__(self, store: "SequenceStore", spec: EpochSpec) -> None:
        config = store.config
        content = store.content
        is_training = spec.split == "train" and not config.for_scoring
        self._cuts = config.subsequences_per_row if is_training else 0
        sliding = is_training and not config.label_last_only
        self._stride = (config.window_stride or 0) if sliding else 0
        windows = self._chunk_samples(store, spec.split)
        self._has_windows = windows is not None
        super().__init__(store, spec, content["splits"][spec.split], max(self._cuts, 1), windows)
        self._window_offsets = functools.lru_cache(_COUNTED_CHUNKS)(self._count_windows)
        self._config = config
        self._features = store.item_features
        self._stats = content["fields"]
        self._width = content["width"]
        self._items = store.item_field
        self._user = content["user_field"]
        self._masking = store.masking_token
        self._labels = store.label_plan(spec.split)
        if config.num_negatives and self._items not in self._labels:
            raise ConfigError("`num_negatives` is for each label. Set `labels: next_item`.")
        self._functions = {
            name: load_function(labels.function)
            for name, labels in self._labels.items()
            if labels.type == "function"
        }
        self.assembles_with_user_code = bool(self._functions)
        #: The labels that hide or shift tokens, which all parallel fields follow.
        self._scheme = next((labels for labels in self._labels.values() if labels.reshapes), None)
        self._next_k = self._scheme.next_k if self._scheme and self._scheme.type == "next_k" else 0
        if content.get("guards_labels") and spec.split != "train" and not config.for_scoring:
            self._require_held_out_labels(content["splits"][spec.split])
        masking = [self._masking] if self._scheme or self._functions else []
        self.types = tensor_types(config, self._stats, config.padding_token, *masking)
        self._stored = HistoryLayout.of(config, content, spec.split)
        self._max_items = items_in_a_row(config, content)
        if not config.keep_user_id:
            self._schema = pa.schema(field for field in self._schema if field.name not in ROW_IDS)
        #: Whether a batch takes so little work after its draft that the consumer can do it.
        self._defers = not (self._functions or "item_features" in content)
        if self._defers and all(labels.reshapes for labels in self._labels.values()):
            # Each stored item becomes a token, a label, its place and its negatives.
            self.fit_groups(self._row_bytes * (8 + 2 * config.num_negatives), _DRAFT_BYTES)
        else:
            self.fit_groups(8 * config.sequence_length * (len(self._stats) + 1))

    def early_batches(self, slices: Sequence[BatchSlice]) -> Iterator[SequenceBatch | Deferred]:
        if len(slices) == 1 or self._functions or self.spec.leaves_out:
            return self.batches(slices)
        columns = self.read(slices[0].epoch, positions_of(slices, self.spec.global_batch_size))
        draft = self._draft(columns, [slots.size for slots in slices])
        if self._defers:
            return (Deferred(draft.batch, number) for number in range(len(slices)))
        return (self._finish(draft, number) for number in range(len(slices)))

    def _require_held_out_labels(self, written: Written) -> None:
        """Where a history goes on from `train`, `next_k` must not reach back into that part."""
        goes_on = self._config.split or HELD_OUT in decode_schema(written["schema"]).names
        if goes_on and self._next_k > self._width:
            raise ConfigError(
                f"In {self.spec.split}, next_k={self._next_k} would ask for items that are in "
                "train. Load `data.with_options(for_scoring=True)`, which has a row for each "
                "held-out event."
            )

    def _chunk_samples(self, store: "SequenceStore", split: str) -> list[int] | None:
        """The windows in each chunk, if a history may have several."""
        return store.content["windows"] if self._stride else None

    def _samples_in(self, rows: pa.Table) -> np.ndarray:
        """The windows of each history."""
        return count_windows(rows, self._stored, self._stride)

    def _count_windows(self, chunk: int) -> np.ndarray:
        (rows,) = self._reader.tables([chunk])
        return offsets_of(self._samples_in(rows))

    def take(self, chunks: np.ndarray, samples: np.ndarray) -> pa.Table:
        if not self._has_windows:
            return super().take(chunks, samples)
        rows, later = self._locate_windows(chunks, samples)
        return self._reader.take(chunks, rows, self._schema).append_column(WINDOW, pa.array(later))

    def _locate_windows(
        self, chunks: np.ndarray, samples: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's row in its chunk, and how many windows of that row come after it."""
        rows, later = np.empty((2, len(samples)), np.int64)
        for chunk in np.unique(chunks).tolist():
            offsets = self._window_offsets(chunk)
            in_chunk = chunks == chunk
            rows[in_chunk] = np.searchsorted(offsets, samples[in_chunk], "right") - 1
            later[in_chunk] = offsets[rows[in_chunk] + 1] - 1 - samples[in_chunk]
        return rows, later

    def sample_ids(self, indices: np.ndarray) -> np.ndarray:
        """All windows and runs of a user's history have one id."""
        return as_sample_id(hash_ids(self.sample_columns(indices)[self._user]))

    def sample_columns(self, indices: np.ndarray) -> dict[str, pa.Array]:
        chunks, samples = self._order.find(indices)
        rows = samples // self._samples_per_row
        windows = {}
        if self._has_windows:
            rows, later = self._locate_windows(chunks, samples)
            windows["later_samples"] = pa.array(later)
        return {self._user: stored_ids(self._reader.take(chunks, rows)), **windows}

    def columns(self, rows: pa.Table, epoch: int, positions: np.ndarray) -> Columns:
        fields = {name: self._ragged(rows, name) for name in self._stats}
        items = fields[self._items].lengths // self._width - self._stored.left_out
        start, stop = self._spans(rows, items, epoch, positions)
        columns: Columns = {}
        for name, field in fields.items():
            if self._stats[name].get("context"):
                columns[name] = self._context(name, field)
            else:
                columns[name] = field.cut(start * self._width, stop * self._width)
        if self._config.keep_user_id:
            columns[self._user] = stored_ids(rows).to_numpy(zero_copy_only=False)
        if self._config.num_negatives:
            columns[HISTORY] = fields[self._items].cut(np.zeros_like(items), items)
        bits = self.spec.bits(Stream.SAMPLE, epoch, positions, _MASK)
        return columns | {HELD_OUT: self._held_out(rows), BITS: bits}

    def _spans(
        self, rows: pa.Table, items: np.ndarray, epoch: int, positions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where each sample starts and stops among the `items` that its history has."""
        shortest = self._next_k // self._width + 1
        if self._stride:
            ends = items - self._stride * array_of(rows, WINDOW).to_numpy()
            return np.zeros_like(items), np.maximum(ends, shortest)
        if self._cuts:
            bits = self.spec.bits(Stream.SAMPLE, epoch, positions, _CUT)
            return random_runs(items, max(self._config.min_subsequence_items, shortest), bits)
        return np.zeros_like(items), items

    def _held_out(self, rows: pa.Table) -> np.ndarray:
        """How many of each sample's last items are labels, or 0 if any may be."""
        if self._config.label_last_only:
            return np.ones(rows.num_rows, np.int64)
        if self._stride:  # the items before these are the labels of earlier windows
            is_next_item = self._scheme and self._scheme.type == "next_item"
            return np.full(rows.num_rows, self._stride if is_next_item else 0)
        if HELD_OUT in rows.column_names:
            return np.asarray(array_of(rows, HELD_OUT).fill_null(0).to_numpy())
        evaluating = self._config.split == "leave_one_out" and self.spec.split != "train"
        return np.full(rows.num_rows, int(evaluating))

    def _ragged(self, rows: pa.Table, name: str) -> Ragged:
        missing = np.nan if self._stats[name]["float"] else self._config.padding_token
        return filled(array_of(rows, name), self.types[name], missing)

    def _context(self, name: str, field: Ragged) -> np.ndarray:
        stats = self._stats[name]
        missing = np.nan if stats["float"] else self._config.padding_token
        dense = field.padded(max(stats["max_length"], 1), missing)
        return dense if stats["max_length"] > 1 else dense[:, 0]

    def assemble(self, columns: Columns, batch_slice: BatchSlice) -> SequenceBatch:
        return self._finish(self._draft(columns), 0)

    def _draft(self, columns: Columns, sizes: Sequence[int] = ()) -> "SequenceDraft":
        """Of batches with so many rows, or else of one batch."""
        from raydata.kinds.sequences.drafts import SequenceDraft  # it needs torch and the compiler

        config = self._config
        held_out = columns.pop(HELD_OUT, None)
        bits = columns.pop(BITS, None)
        items = columns.get(self._items)
        history = columns.pop(HISTORY, items)
        if not (
            isinstance(held_out, np.ndarray)
            and isinstance(bits, np.ndarray)
            and isinstance(items, Ragged)
        ):
            raise RunError("`transform` dropped keys of the sample. Return all that it gets.")
        full = items.lengths
        starts = np.maximum(full - self._max_items * self._width, 0)
        draft = SequenceDraft(
            np.array(sizes or [len(items)]),
            starts,
            lay_out(self._scheme, full - starts, self._width, held_out, bits),
            length=config.sequence_length,
            padding_token=config.padding_token,
        )
        draft.users = columns.pop(self._user, None)  # type: ignore[assignment]
        if config.keep_earlier_items:
            draft.earlier_items = items.cut(np.zeros_like(starts), starts)
        for name, column in columns.items():
            if not isinstance(column, Ragged):
                draft.add_context(name, column)
                continue
            if column is not items and ((column.lengths != full) & (column.lengths > 0)).any():
                raise RunError(
                    f"`transform` left {name!r} and {self._items!r} unequally long. Cut both."
                )
            # Every field is masked, or a parallel one would give the answer away.
            hides = name in self._labels or self._stats.get(name, {}).get("id")
            draft.add_sequence(name, column, self._masking if hides else config.padding_token)
            if name not in self._labels or name in self._functions:
                continue
            as_seen = not self._labels[name].reshapes
            runs = draft.add_labels(name, column, self._recycler, as_seen=as_seen)
            if name == self._items and config.num_negatives:
                assert isinstance(history, Ragged)
                rows = runs.rows.repeat(runs.counts)
                draft.add_negatives(name, self._negatives(history, rows, bits))
        return draft

    def _finish(self, draft: "SequenceDraft", number: int) -> SequenceBatch:
        inputs, targets = draft.batch(number)
        for name in list(inputs.transformed_sequences):
            if name in self._functions:
                self._label_by_function(name, inputs, targets)
            elif name in targets.labels:  # the function for the items may have changed the mask
                assert inputs.mask is not None
                targets.attention_mask[name] = inputs.mask
        # Features are joined to what the model sees, so a hidden item has none.
        features = self._features(inputs.transformed_sequences[self._items])
        inputs.transformed_sequences |= tensors.to_torch(features)
        return inputs, targets

    @functools.cached_property
    def _presence(self) -> Presence:
        """Of the items, counted from the lowest."""
        stats = self._stats[self._items]
        gone = read_gone(self.store.shards, self.store.content.get("gone_items"))
        return Presence(stats["max"] - stats["min"] + 1, gone - stats["min"])

    def _negatives(self, history: Ragged, rows: np.ndarray, bits: np.ndarray) -> np.ndarray:
        """For the labels in these rows, items that are neither gone nor in `history`."""
        from raydata.core import negatives  # other batches do without the compiler

        low = self._stats[self._items]["min"]
        high = self._stats[self._items]["max"]
        reserved = [self._config.padding_token, self._masking]
        everyone = np.arange(len(history))
        owners = np.append(everyone.repeat(history.lengths), everyone.repeat(len(reserved)))
        taken = np.append(history.values.astype(np.int64), np.tile(reserved, len(history))) - low
        inside = (taken >= 0) & (taken <= high - low)
        keys = distinct(pack(owners[inside], taken[inside]))
        places_in_row = np.arange(len(rows)) - np.searchsorted(rows, rows)
        seeds = mix(bits[rows], Stream.NEGATIVES, places_in_row)
        count = self._config.num_negatives
        items = self._presence
        keys = items.ranked_keys(keys)
        ranks = negatives.sample(keys, negatives.UNIFORM, items.size, rows.copy(), seeds, count)
        drawn = items.numbers(ranks)
        if (drawn < 0).any():
            raise InputError(
                "A history has every item, and so no negative. Remove `num_negatives`."
            )
        return np.asarray((drawn + low).astype(self.types[self._items]))

    def _label_by_function(
        self, name: str, inputs: SequentialModelInputData, targets: SequentialModuleLabelData
    ) -> None:
        sequence = inputs.transformed_sequences[name]
        padding = self._config.padding_token
        output = self._functions[name](
            sequence=sequence, padding_token=padding, masking_token=self._masking
        )
        if not (hasattr(output, "sequence") and hasattr(output, "labels")):
            raise RunError(
                f"The label function returned {output!r:.60}. Return a LabelFunctionOutput."
            )
        inputs.transformed_sequences[name] = output.sequence
        targets.labels[name] = output.labels
        if output.label_location is not None:
            targets.label_location[name] = output.label_location
        if name == self._items and output.sequence.shape == sequence.shape:
            inputs.mask = (output.sequence != padding).long()
        assert inputs.mask is not None
        attention_mask = output.attention_mask
        targets.attention_mask[name] = inputs.mask if attention_mask is None else attention_mask


class EventSource(SequenceSource):
    """Batches that ask for one event in each row, as a model is scored and served.

    A sample is a history up to one held-out event, or up to its last if none is held out.
    """

    store: "SequenceStore"

    def __init__(self, store: "SequenceStore", spec: EpochSpec) -> None:
        super().__init__(store, spec)
        # Each event copies its history, so the size of a stored row says little of a group's.
        self.group_samples = 1
        next_k = self._next_k
        #: The items that `next_k` asks for after the event.
        self._blanks = next_k // self._width - 1 if next_k and not next_k % self._width else 0
        #: The fewest items, with the event, that the labels can be made from.
        self._shortest = max(2, next_k // self._width + 1 - self._blanks)
        if self._functions:
            left_out = left_out_of(self._config, "train")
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

    def assemble(self, columns: Columns, batch_slice: BatchSlice) -> SequenceBatch:
        columns = self._without_unknown(columns)
        items = columns[self._items]
        assert isinstance(items, Ragged)
        # A model needs something before the event, and gets masking tokens where there is nothing.
        before = np.maximum(self._shortest * self._width - items.lengths, 0)
        for name in self._stats:
            column = columns[name]
            if isinstance(column, Ragged):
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
            column = columns[name]
            if isinstance(column, Ragged):
                kept[name] = column.where(keep[np.repeat(column.lengths > 0, items.lengths)])
        return kept

    def _require_events(self, items: Ragged, targets: SequentialModuleLabelData) -> None:
        location = targets.label_location.get(self._items)
        if location is None:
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
