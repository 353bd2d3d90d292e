"""Batches of histories: cut, trim, pad and label, with no Python work for a row."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raydata.core.arrays import Ragged, distinct, offsets_of, pack, ranges
from raydata.core.config.functions import load_function
from raydata.core.errors import ConfigError, InputError, RunError, suggest
from raydata.core.loader import tensors
from raydata.core.loader.rows import Columns, RowSource, as_output
from raydata.core.order.hashing import mix
from raydata.core.order.positions import BatchSlice, EpochSpec, Stream
from raydata.formats.columns import array_of
from raydata.kinds.sequences.batches import SequentialModelInputData, SequentialModuleLabelData
from raydata.kinds.sequences.config import MAIN_FIELD, Labels, SequencesConfig
from raydata.kinds.sequences.content import SequenceContent
from raydata.kinds.sequences.histories import HELD_OUT
from raydata.kinds.sequences.ids import stored_ids
from raydata.kinds.sequences.ingest import LEFT_OUT
from raydata.kinds.sequences.item_source import filled
from raydata.kinds.sequences.labels import Layout, lay_out, random_runs
from raydata.kinds.sequences.stats import tensor_types
from raydata.kinds.sequences.windows import WINDOW, count_windows

if TYPE_CHECKING:
    from raydata.kinds.sequences.store import SequenceStore

BITS = "__bits__"
#: All of a user's items in the split, of which a sample may show only some.
HISTORY = "__history__"
_COUNTED_CHUNKS = 384
_CUT, _MASK = range(2)


def label_plan(store: "SequenceStore", split: str) -> dict[str, Labels]:
    return labels_by_field(store.config, store.content, split)


def labels_by_field(
    config: SequencesConfig, content: SequenceContent, split: str
) -> dict[str, Labels]:
    """The labels by field, once it is clear that they can be made."""
    items = content["item_field"]
    stats = content["fields"]
    width = content["width"]
    plan = {}
    for name, labels in config.labels.items():
        name = items if name == MAIN_FIELD else name
        name = name if name in stats else config.feature_map.get(name, name)
        if name not in stats or stats[name].get("context"):
            sequences = [field for field, found in stats.items() if not found.get("context")]
            raise ConfigError(
                f"`labels` names {name!r}, which is no sequence; {suggest(name, sequences)}"
            )
        plan[name] = labels
    if config.sequence_length < width:
        raise ConfigError(
            f"sequence_length={config.sequence_length} holds no item of {width} tokens; raise it."
        )
    left_out = LEFT_OUT[split] if config.split == "leave_one_out" else 0
    shortest = stats[items]["min_length"] - left_out * width
    room = config.sequence_length // width * width
    _check_training(config, content, plan.get(items))
    for labels in plan.values():
        if labels.type == "next_k" and labels.next_k >= min(shortest, room):
            raise ConfigError(
                f"next_k={labels.next_k} needs longer rows, and the shortest in {split} has "
                f"{min(shortest, config.sequence_length)} tokens. Lower next_k, or raise "
                f"`min_sequence_length` to {labels.next_k // width + 1 + left_out} and "
                "`sequence_length` above next_k."
            )
    return plan


def items_in_a_row(config: SequencesConfig, content: SequenceContent) -> int:
    """The last item of a next-item row is only a label, and takes no room."""
    is_next_item = any(labels.type == "next_item" for labels in config.labels.values())
    return config.sequence_length // content["width"] + is_next_item


def _check_training(
    config: SequencesConfig, content: SequenceContent, labels: Labels | None
) -> None:
    room = config.sequence_length // content["width"]
    if config.window_stride and config.window_stride > room:
        raise ConfigError(
            f"window_stride={config.window_stride} would pass over items, as a row has room for "
            f"{room}. Lower it, or raise `sequence_length`."
        )
    if not config.num_negatives:
        return
    if labels and labels.type == "function":
        raise ConfigError("`num_negatives` needs built-in `labels`. Remove one of them.")
    stats = content["fields"][content["item_field"]]
    if stats["max"] - stats["min"] >= 2**31:
        raise ConfigError(
            "`num_negatives` draws from the range of the items' ids, and yours are too sparse. "
            "Number them from 1, as `events` does."
        )


class SequenceSource(RowSource):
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
        self._labels = label_plan(store, spec.split)
        if config.num_negatives and self._items not in self._labels:
            raise ConfigError("`num_negatives` is for each label. Set `labels: next_item`.")
        self._functions = {
            name: load_function(labels.function)
            for name, labels in self._labels.items()
            if labels.type == "function"
        }
        self.assembles_with_user_code = bool(self._functions)
        self._scheme = next((labels for labels in self._labels.values() if labels.reshapes), None)
        masking = [self._masking] if self._scheme or self._functions else []
        self.types = tensor_types(config, self._stats, config.padding_token, *masking)
        self._left_out = LEFT_OUT[spec.split] if config.split == "leave_one_out" else 0
        self._max_items = items_in_a_row(config, content)

    def _chunk_samples(self, store: "SequenceStore", split: str) -> list[int] | None:
        """The windows in each chunk, if a history may have several."""
        return store.content["windows"] if self._stride else None

    def _samples_in(self, rows: pa.Table) -> np.ndarray:
        """The windows of each history."""
        return count_windows(rows, self._items, self._width, self._left_out, self._stride)

    def _count_windows(self, chunk: int) -> np.ndarray:
        (rows,) = self._reader.tables([chunk])
        return offsets_of(self._samples_in(rows))

    def take(self, chunks: np.ndarray, samples: np.ndarray) -> pa.Table:
        if not self._has_windows:
            return super().take(chunks, samples)
        rows, later = np.empty((2, len(samples)), np.int64)
        for chunk in np.unique(chunks).tolist():
            offsets = self._window_offsets(chunk)
            own = chunks == chunk
            rows[own] = np.searchsorted(offsets, samples[own], "right") - 1
            later[own] = offsets[rows[own] + 1] - 1 - samples[own]
        return self._reader.take(chunks, rows).append_column(WINDOW, pa.array(later))

    def columns(self, rows: pa.Table, epoch: int, positions: np.ndarray) -> Columns:
        fields = {name: self._ragged(rows, name) for name in self._stats}
        items = fields[self._items].lengths // self._width - self._left_out
        start, stop = self._spans(rows, items, epoch, positions)
        columns: Columns = {
            name: self._context(name, field)
            if self._stats[name].get("context")
            else field.cut(start * self._width, stop * self._width)
            for name, field in fields.items()
        }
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
        asked = self._scheme.next_k if self._scheme and self._scheme.type == "next_k" else 0
        shortest = asked // self._width + 1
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

    def assemble(self, columns: Columns, batch_slice: BatchSlice) -> Any:
        import torch

        config = self._config
        length = self._config.sequence_length
        held_out, bits, users = (columns.pop(name, None) for name in (HELD_OUT, BITS, self._user))
        items = columns.get(self._items)
        history = columns.pop(HISTORY, items)
        if not (
            isinstance(held_out, np.ndarray)
            and isinstance(bits, np.ndarray)
            and isinstance(items, Ragged)
        ):
            raise RunError("`transform` dropped keys of the sample. Return all that it gets.")
        full = items.lengths
        start = np.maximum(full - self._max_items * self._width, 0)
        layout = lay_out(self._scheme, full - start, self._width, held_out, bits)
        mask = torch.from_numpy(Ragged.mask_of(layout.visible, length))
        inputs = SequentialModelInputData(None if users is None else as_output(users), mask=mask)  # type: ignore[arg-type]
        targets = SequentialModuleLabelData()
        for name, column in columns.items():
            if not isinstance(column, Ragged):
                inputs.transformed_sequences[name] = as_output(column)
                continue
            if column is not items and ((column.lengths != full) & (column.lengths > 0)).any():
                raise RunError(
                    f"`transform` left {name!r} and {self._items!r} unequally long. Cut both."
                )
            dense = column.cut(start, start + layout.visible).padded(length, config.padding_token)
            if layout.masks:  # in every field, or a parallel one would give the answer away
                hides = name in self._labels or self._stats.get(name, {}).get("id")
                dense[layout.rows, layout.columns] = (
                    self._masking if hides else config.padding_token
                )
            inputs.transformed_sequences[name] = torch.from_numpy(dense)
            if name in self._labels:
                self._label(name, column, start, layout, inputs, targets)
        self._add_extras(
            items.cut(np.zeros_like(start), start) if config.keep_earlier_items else None, inputs
        )
        if config.num_negatives:
            assert isinstance(history, Ragged)
            rows = targets.label_location[self._items][:, 0].numpy()
            targets.negatives = torch.from_numpy(self._negatives(history, rows, bits))
        return inputs, targets

    def _add_extras(self, earlier: Ragged | None, inputs: SequentialModelInputData) -> None:
        """Features are joined to what the model sees, so a hidden item has none."""
        if earlier is not None:
            longest = int(earlier.lengths.max(initial=0))
            inputs.earlier_items = as_output(earlier.padded(longest, self._config.padding_token))
        features = self._features(inputs.transformed_sequences[self._items])
        inputs.transformed_sequences |= tensors.to_torch(features)

    def _negatives(self, history: Ragged, rows: np.ndarray, bits: np.ndarray) -> np.ndarray:
        """For the labels in these rows, ids from the items' range that are not in `history`."""
        from raydata.core import negatives  # other batches do without the compiler

        low = self._stats[self._items]["min"]
        high = self._stats[self._items]["max"]
        reserved = [self._config.padding_token, self._masking]
        everyone = np.arange(len(history))
        owners = np.append(everyone.repeat(history.lengths), everyone.repeat(len(reserved)))
        taken = np.append(history.values.astype(np.int64), np.tile(reserved, len(history))) - low
        inside = (taken >= 0) & (taken <= high - low)
        keys = distinct(pack(owners[inside], taken[inside]))
        seeds = mix(
            bits[rows], Stream.NEGATIVES, np.arange(len(rows)) - np.searchsorted(rows, rows)
        )
        count = self._config.num_negatives
        drawn = negatives.sample(keys, negatives.UNIFORM, high - low + 1, rows.copy(), seeds, count)
        if (drawn < 0).any():
            raise InputError(
                "A history has every item, and so no negative. Remove `num_negatives`."
            )
        return np.asarray((drawn + low).astype(self.types[self._items]))

    def _label(
        self,
        name: str,
        column: Ragged,
        start: np.ndarray,
        layout: Layout,
        inputs: SequentialModelInputData,
        targets: SequentialModuleLabelData,
    ) -> None:
        import torch

        sequence = inputs.transformed_sequences[name]
        padding = self._config.padding_token
        assert inputs.mask is not None
        targets.attention_mask[name] = inputs.mask
        if name in self._functions:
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
            given = output.attention_mask
            targets.attention_mask[name] = inputs.mask if given is None else given
            return
        if self._labels[name].reshapes:
            has_field = column.lengths[layout.rows] > 0
            rows = layout.rows[has_field]
            places = layout.columns[has_field]
            values = column.values[(column.offsets[:-1] + start)[rows] + layout.answers[has_field]]
        else:
            seen = np.minimum(layout.visible, column.lengths)
            rows = np.repeat(np.arange(len(seen)), seen)
            places = ranges(np.zeros_like(seen), seen)
            values = sequence.numpy()[rows, places]
        targets.labels[name] = torch.from_numpy(values)
        targets.label_location[name] = torch.from_numpy(np.stack([rows, places], axis=1))
