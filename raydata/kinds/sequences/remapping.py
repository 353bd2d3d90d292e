"""Events of one store as another store knows them, whatever the numbering of each.

A model is given them under its own ids, and hashes of the users' ids tell which it has seen.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import Ragged, offsets_of, ranges
from raydata.core.loader.rows import Columns
from raydata.core.order.hashing import mix
from raydata.core.order.positions import BatchSlice
from raydata.core.store.chunks import ChunkReader
from raydata.formats.columns import hash_ids, ids_as_text
from raydata.kinds.sequences.content import (
    HELD_OUT,
    left_out_of,
    mapped_values,
    match_of,
    shift_of,
    stored_ids,
)
from raydata.kinds.sequences.counting import count_held_out
from raydata.kinds.sequences.recommending import SequenceBatch
from raydata.kinds.sequences.source import BITS, widened
from raydata.kinds.sequences.store import SequenceStore
from raydata.records.vocabulary import Vocabulary, as_ids, plain_ids
from raydata.tasks.jobs import in_order
from raydata.tasks.objective import Incomparable, Renumbering


def is_numbered(data: SequenceStore, field: str) -> bool:
    """Whether a field's tokens are ids, which another store may give to other values."""
    is_mapped = field in data.content["id_maps"] or field in data.semantic_fields
    return is_mapped or data.content["fields"][field].get("id", False)


def ids_in(data: SequenceStore, field: str, values: pa.Array) -> np.ndarray:
    """The token of each value, or its row in the field's catalog; or -1 if it has none."""
    if values.null_count == len(values):
        return np.full(len(values), -1)
    if field in data.semantic_fields:
        return Vocabulary(data.catalog(field).ids).numbers(values).astype(np.int64)
    if field in data.content["id_maps"]:
        entries = mapped_values(data.shards, data.content, field)
        match = match_of(field, data.content.get("categories", ()))
        return Vocabulary(entries, match=match).numbers(values).astype(np.int64)
    # The field has no map: its ids are its tokens, after the reserved ones.
    text = plain_ids(ids_as_text(as_ids(values)))
    digits = pc.if_else(pc.match_substring_regex(text, r"^\d{1,18}$"), text, None)
    numbers = digits.cast(pa.int64()).fill_null(-1).to_numpy()
    tokens = numbers + shift_of(data.config, data.content, field)
    stats = data.content["fields"][field]
    is_known = (numbers >= 0) & (tokens >= stats["min"]) & (tokens <= stats["max"])
    return np.where(is_known, tokens, -1)


def renumbered_tokens(data: SequenceStore, earlier: SequenceStore) -> list[Renumbering]:
    """For the items and each other field that has a map. Digits stand for no item by themselves."""
    renumberings = []
    for field in dict.fromkeys([data.item_field, *data.content["id_maps"]]):
        is_items = field == data.item_field
        theirs = earlier.item_field if is_items else field
        is_semantic = field in data.semantic_fields or theirs in earlier.semantic_fields
        if is_semantic or not (is_items or field in earlier.content["id_maps"]):
            continue
        count = _count_tokens(data, field)
        places = ids_in(earlier, theirs, data.values_of(field, np.arange(count)))
        reserved = {data.config.padding_token: earlier.config.padding_token}
        if is_items:
            reserved[data.masking_token] = earlier.masking_token
        for token, earlier_token in reserved.items():
            if 0 <= token < count:
                places[token] = max(earlier_token, -1)
        renumbering = Renumbering(
            name=f"the ids of {field!r}",
            role="ids",
            places=places,
            earlier_count=_count_tokens(earlier, theirs),
        )
        renumberings.append(renumbering)
    return renumberings


def _count_tokens(data: SequenceStore, field: str) -> int:
    if field == data.item_field:
        return data.vocab_size
    return len(mapped_values(data.shards, data.content, field))


class IdRemapper:
    """Reads the events of one store, and makes the batches of another from them.

    Args:
        unusable: fields of the other store that no model will read, and that are left empty.
    """

    def __init__(
        self,
        data: SequenceStore,
        theirs: SequenceStore,
        split: str,
        batch_size: int,
        unusable: Collection[str] = (),
    ) -> None:
        self._arguments = (data, theirs, split, batch_size, unusable)
        ours = data.content["fields"]
        self._fields = theirs.content["fields"]
        self._unusable = unusable
        missing = sorted(self._fields.keys() - ours.keys() - set(unusable))
        if missing:
            raise Incomparable(f"the model takes the field {missing[0]!r}, which the data lacks")
        floats = [name for name in ours if ours[name]["float"] or self._wants_floats(name)]
        self.data = _with_floats(data, floats).with_options(
            keep_user_id=True,
            for_scoring=True,
            field_type_map=dict.fromkeys(floats, "float64"),
            num_negatives=0,
        )
        self._theirs = theirs.with_options(for_scoring=True, keep_earlier_items=True)
        self._reader = self.data.source(in_order(split, batch_size))
        self._maker = self._theirs.source(in_order("train", batch_size))

    def __reduce__(self) -> tuple[object, ...]:
        return IdRemapper, self._arguments

    def _wants_floats(self, name: str) -> bool:
        return name in self._fields and self._fields[name]["float"]

    def read(self, positions: np.ndarray) -> Columns:
        return self._reader.read(0, positions)

    def batch(
        self, histories: Columns, batch_slice: BatchSlice, ask_next: bool = False
    ) -> SequenceBatch:
        """Each row asks for its history's last item, or with `ask_next` for the one to come."""
        theirs = self._theirs
        columns: Columns = {key: histories[key] for key in (HELD_OUT, BITS)}
        if theirs.config.keep_user_id:
            columns[theirs.content["user_field"]] = histories[self.data.content["user_field"]]
        for name, stats in self._fields.items():
            column = histories.get(name)
            is_parallel = not stats.get("context")
            lacks_list = ask_next and is_parallel and not isinstance(column, Ragged)
            if name in self._unusable or lacks_list:
                columns[name] = Ragged.from_rows([[]] * batch_slice.size, self._maker.types[name])
                continue
            column = self._by_item(name, histories[name])
            if ask_next and isinstance(column, Ragged):
                is_items = name == theirs.item_field
                column = _with_blank(column) if is_items else widened(column, 0, 1, -1)
            columns[name] = self._as_tokens(name, column)
        return self._maker.assemble(columns, batch_slice)

    def _by_item(self, name: str, column: Ragged | np.ndarray) -> Ragged | np.ndarray:
        """With one value for each item. Ids are those that `ids_in` gives for the other store."""
        ours = self.data
        theirs = self._theirs
        width = self.data.item_width
        if isinstance(column, Ragged):
            flat = column.values if name in ours.semantic_fields else column.values[::width]
        else:
            flat = column.reshape(-1)
        if is_numbered(theirs, name):
            flat = ids_in(theirs, name, ours.values_of(name, flat))
        if isinstance(column, Ragged):
            return Ragged(flat, column.offsets // width)
        return flat.reshape(column.shape)

    def _as_tokens(self, name: str, column: Ragged | np.ndarray) -> Ragged | np.ndarray:
        theirs = self._theirs
        width = self._theirs.item_width
        flat = column.values if isinstance(column, Ragged) else column
        unknown = theirs.masking_token if name == theirs.item_field else theirs.config.padding_token
        if name in theirs.semantic_fields:
            digits = theirs.catalog(name).tokens[flat]
            flat = np.where(flat[:, None] < 0, unknown, digits).reshape(-1)
        else:
            if is_numbered(theirs, name):
                flat = np.where(flat < 0, unknown, flat)
            elif not self._wants_floats(name):  # missing integers are the padding token
                flat = np.nan_to_num(flat, nan=unknown)
            flat = flat.repeat(width) if isinstance(column, Ragged) else flat
        flat = flat.astype(self._maker.types[name])
        return Ragged(flat, column.offsets * width) if isinstance(column, Ragged) else flat


def _with_floats(data: SequenceStore, names: Collection[str]) -> SequenceStore:
    """The store, with NaN for the missing values of these fields even if the rest are integers."""
    fields = dict(data.content["fields"])
    for name in names:
        fields[name] = fields[name] | {"float": True}
    manifest = data.manifest | {"content": data.content | {"fields": fields}}
    return type(data)(data.uri, manifest, data.config, data.shards)


def _with_blank(items: Ragged) -> Ragged:
    """With -1, which is no id, after each row, also after an empty one."""
    offsets = offsets_of(items.lengths + 1)
    values = np.full(offsets[-1], -1)
    values[ranges(offsets[:-1], items.lengths)] = items.values
    return Ragged(values, offsets)


class _Events(NamedTuple):
    #: The hash of each one's user.
    users: np.ndarray
    tokens: np.ndarray


def _events(data: SequenceStore, split: str, only_scored: bool) -> Iterator[_Events]:
    """A split's events, in their stored order."""
    width = data.item_width
    rule = data.config.split
    left_out = left_out_of(data.config, split)
    for rows in ChunkReader(data.shards, data.content["splits"][split]).tables():
        histories = Ragged.from_arrow(rows[data.item_field])
        stops = histories.lengths // width - left_out
        is_whole = split == "train" or rule is None
        if rule == "time" and not is_whole:
            counts = count_held_out(rows, data.content, split)
            if not only_scored:  # `train` lacks a history that was too short at its end
                counts = np.where(stops - counts < data.config.fewest_items(width), stops, counts)
        else:
            counts = stops if is_whole and not only_scored else np.ones_like(stops)
        tokens = histories.cut((stops - counts) * width, stops * width).values
        yield _Events(hash_ids(stored_ids(rows)).repeat(counts), tokens)


def users_of_scored(data: SequenceStore, split: str) -> np.ndarray:
    return np.concatenate([events.users for events in _events(data, split, only_scored=True)])


def keys_of_events(
    data: SequenceStore, split: str, earlier: SequenceStore, *, only_scored: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Hashes of a split's events, or of those that are scored, and of their users.

    An event is its user and its item. Items that `earlier` cannot tell apart are one.
    """
    keys = []
    users = []
    for events in _events(data, split, only_scored):
        items = data.values_of(data.item_field, events.tokens)
        if earlier.item_field in earlier.semantic_fields:
            items = _first_with_same_digits(items, earlier)
        keys.append(mix(events.users, hash_ids(items)))
        users.append(events.users)
    return np.concatenate(keys), np.concatenate(users)


def _first_with_same_digits(items: pa.Array, data: SequenceStore) -> pa.Array:
    catalog = data.catalog(data.item_field)
    places = ids_in(data, data.item_field, items)
    firsts = ids_as_text(catalog.ids_of(catalog.tokens[places]))
    return pc.if_else(places >= 0, firsts, ids_as_text(items))
