"""Histories of one store, under the ids of the store that a model was trained on."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.loader.row_source import Columns
from raydata.core.order.positions import BatchSlice, positions_of
from raydata.core.ragged import Ragged
from raydata.formats.columns import ids_as_text
from raydata.formats.ids import number_ids
from raydata.objectives.base import Incomparable
from raydata.objectives.jobs import in_order
from raydata.sequences.histories import HELD_OUT
from raydata.sequences.source import BITS
from raydata.sequences.store import SequenceStore


def _shift(data: SequenceStore, field: str) -> int:
    if field in data.content["id_maps"]:
        return int(data.content["id_maps"][field]["first_id"])
    shifts, renames = data.config.num_placeholder_tokens_map, data.config.feature_map
    for name, shift in shifts.items():
        if field in (name, renames.get(name)):
            return shift
    return 0


def _id_map(data: SequenceStore, field: str) -> pa.Array:
    return data.shards.table(data.content["id_maps"][field]["file"])["value"].chunk(0)


def values_of(data: SequenceStore, field: str, ids: np.ndarray) -> pa.Array:
    """What ids stand for in the user's files."""
    shift = _shift(data, field)
    numbers = pa.array(ids.astype(np.int64) - shift, mask=ids < shift)
    if field not in data.content["id_maps"]:
        return numbers
    return _id_map(data, field).take(numbers)


def _ids_of(data: SequenceStore, field: str, values: pa.Array) -> np.ndarray:
    """The reverse, with -1 for a value that has no id."""
    if field in data.content["id_maps"]:
        places = number_ids(values, _id_map(data, field))
    else:
        text = ids_as_text(values)
        whole = pc.if_else(pc.match_substring_regex(text, r"^\d{1,18}$"), text, None)
        places = whole.cast(pa.int64()).fill_null(-1).to_numpy()
    ids, stats = places.astype(np.int64) + _shift(data, field), data.content["fields"][field]
    return np.where((places >= 0) & (ids >= stats["min"]) & (ids <= stats["max"]), ids, -1)


class Bridge:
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
        return Bridge, self._arguments

    def read(self, batch_slice: BatchSlice) -> Columns:
        return self._reader.read(
            0, positions_of([batch_slice], self._reader.spec.global_batch_size)
        )

    def batch(self, given: Columns, batch_slice: BatchSlice) -> Any:
        theirs, items = self._theirs, self._theirs.item_field
        columns: dict[str, Any] = {key: given[key] for key in (HELD_OUT, BITS)}
        if theirs.config.keep_user_id:
            columns[theirs.content["user_field"]] = given[self.data.content["user_field"]]
        for name, stats in theirs.content["fields"].items():
            column = given[name]
            flat = column.values if isinstance(column, Ragged) else column.reshape(-1)
            holds_ids = stats.get("id") and theirs.content["width"] == 1
            if holds_ids or name in theirs.content["id_maps"]:
                flat = _ids_of(theirs, name, values_of(self.data, name, flat))
                if name != items:
                    flat = np.where(flat < 0, theirs.config.padding_token, flat)
            flat = flat.astype(np.int64 if name == items else self._maker.types[name])
            if isinstance(column, Ragged):
                columns[name] = Ragged(flat, column.offsets)
            else:
                columns[name] = flat.reshape(column.shape)
        self._hide_unknown(columns)
        return self._maker.assemble(columns, batch_slice)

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
        values = np.where(unknown, self._theirs.masking_token, items.values)
        columns[field] = Ragged(values.astype(self._maker.types[field]), items.offsets)
        for name, column in columns.items():
            if isinstance(column, Ragged):
                columns[name] = column.where(keep[np.repeat(column.lengths > 0, lengths)])
