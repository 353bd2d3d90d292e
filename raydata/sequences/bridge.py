"""Histories of one store, under the ids of the store that a model was trained on."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.loader.row_source import Columns
from raydata.core.order.positions import BatchSlice, positions_of
from raydata.core.ragged import Ragged, offsets_of, ranges
from raydata.core.store.chunks import ChunkReader
from raydata.formats.columns import ids_as_text
from raydata.formats.ids import as_ids, number_ids
from raydata.objectives.base import Incomparable
from raydata.objectives.jobs import in_order
from raydata.sequences.histories import HELD_OUT
from raydata.sequences.numbering import mapped_values, shift_of
from raydata.sequences.source import BITS
from raydata.sequences.store import SequenceStore


def _ids_of(data: SequenceStore, field: str, values: pa.Array) -> np.ndarray:
    """The token of each value, or its row in the field's catalog; or -1 if it has none."""
    present = values.is_valid().to_numpy(zero_copy_only=False)
    ids, given = np.full(len(values), -1), as_ids(values.drop_null())
    if field in data.semantic_fields:
        ids[present] = number_ids(given, data.catalog(field).ids)
    elif field in data.content["id_maps"]:
        ids[present] = number_ids(given, mapped_values(data.shards, data.content, field))
    else:
        text, stats = ids_as_text(given), data.content["fields"][field]
        whole = pc.if_else(pc.match_substring_regex(text, r"^\d{1,18}$"), text, None)
        own = whole.cast(pa.int64()).fill_null(-1).to_numpy()
        tokens = own + shift_of(data.config, data.content, field)
        known = (own >= 0) & (tokens >= stats["min"]) & (tokens <= stats["max"])
        ids[present] = np.where(known, tokens, -1)
    return ids


class Bridge:
    """Reads the histories of one store, and makes the batches of another from them."""

    def __init__(self, data: SequenceStore, theirs: Any, split: str, batch_size: int) -> None:
        self._arguments = data, theirs, split, batch_size
        self.data = data.with_options(
            keep_user_id=True,
            label_last_only=True,
            subsequences_per_row=0,
            field_type_map={},
            num_negatives=0,
        )
        self._theirs = theirs.with_options(subsequences_per_row=0, keep_earlier_items=True)
        if missing := sorted(theirs.content["fields"].keys() - data.content["fields"].keys()):
            raise Incomparable(f"the model takes the field {missing[0]!r}, which the data lacks")
        self._reader = self.data.source(in_order(split, batch_size))
        self._maker = self._theirs.source(in_order("train", batch_size))

    def __reduce__(self) -> tuple[Any, ...]:
        return Bridge, self._arguments

    def read(self, batch_slice: BatchSlice) -> Columns:
        return self._reader.read(
            0, positions_of([batch_slice], self._reader.spec.global_batch_size)
        )

    def count_unknown(self, split: str) -> tuple[int, int]:
        """The events whose item the other store lacks, and the histories that have no others."""
        field, events, histories = self._theirs.item_field, 0, 0
        for rows in ChunkReader(self.data.shards, self.data.content["splits"][split]).tables():
            items = self._by_item(field, Ragged.from_arrow(rows[field]))
            assert isinstance(items, Ragged)
            events += int((items.values < 0).sum())
            histories += int((items.where(items.values >= 0).lengths == 0).sum())
        return events, histories

    def batch(self, given: Columns, batch_slice: BatchSlice, blanks: int = 0) -> Any:
        """With `blanks`, each history gets so many more items, which are the ones asked for."""
        theirs = self._theirs
        columns: dict[str, Any] = {key: given[key] for key in (HELD_OUT, BITS)}
        if blanks:
            columns[HELD_OUT] = np.full(batch_slice.size, blanks)
        if theirs.config.keep_user_id:
            columns[theirs.content["user_field"]] = given[self.data.content["user_field"]]
        for name in theirs.content["fields"]:
            columns[name] = self._by_item(name, given[name])
        for name, column in columns.items():
            if blanks and isinstance(column, Ragged):
                columns[name] = _extended(column, blanks)
        self._hide_unknown(columns)
        for name in theirs.content["fields"]:
            columns[name] = self._as_tokens(name, columns[name])
        return self._maker.assemble(columns, batch_slice)

    def _by_item(self, name: str, column: Ragged | np.ndarray) -> Ragged | np.ndarray:
        """With one value for each item. Ids are those that `_ids_of` gives for the other store."""
        ours, theirs, width = self.data, self._theirs, self.data.item_width
        if isinstance(column, Ragged):
            flat = column.values if name in ours.semantic_fields else column.values[::width]
        else:
            flat = column.reshape(-1)
        numbered = name in theirs.content["id_maps"] or name in theirs.semantic_fields
        if numbered or theirs.content["fields"][name].get("id"):
            flat = _ids_of(theirs, name, ours.values_of(name, flat))
        if isinstance(column, Ragged):
            return Ragged(flat, column.offsets // width)
        return flat.reshape(column.shape)

    def _as_tokens(self, name: str, column: Ragged | np.ndarray) -> Ragged | np.ndarray:
        theirs, width = self._theirs, self._theirs.item_width
        flat = column.values if isinstance(column, Ragged) else column
        unknown = theirs.masking_token if name == theirs.item_field else theirs.config.padding_token
        if name in theirs.semantic_fields:
            flat = np.where(flat[:, None] < 0, unknown, theirs.catalog(name).tokens[flat]).reshape(
                -1
            )
        else:
            if name in theirs.content["id_maps"] or theirs.content["fields"][name].get("id"):
                flat = np.where(flat < 0, unknown, flat)
            flat = flat.repeat(width) if isinstance(column, Ragged) else flat
        flat = flat.astype(self._maker.types[name])
        return Ragged(flat, column.offsets * width) if isinstance(column, Ragged) else flat

    def _hide_unknown(self, columns: dict[str, Any]) -> None:
        """Items that the model never saw leave the history. One that is asked for is a miss."""
        field = self._theirs.item_field
        items = columns[field]
        unknown, lengths = items.values < 0, items.lengths
        held_out = np.repeat(columns[HELD_OUT], lengths)
        from_end = np.repeat(items.offsets[1:], lengths) - np.arange(len(unknown))
        keep = ~unknown | (held_out == 0) | (from_end <= held_out)
        # A label needs something before it.
        bare = items.where(keep).lengths <= columns[HELD_OUT]
        keep[items.offsets[:-1][bare]] = True
        for name, column in columns.items():
            if isinstance(column, Ragged):
                columns[name] = column.where(keep[np.repeat(column.lengths > 0, lengths)])


def _extended(rows: Ragged, count: int) -> Ragged:
    """With `count` of -1, which is no id, after each row."""
    offsets = offsets_of(rows.lengths + count * (rows.lengths > 0))
    values = np.full(offsets[-1], -1).astype(rows.values.dtype)
    values[ranges(offsets[:-1], rows.lengths)] = rows.values
    return Ragged(values, offsets)
