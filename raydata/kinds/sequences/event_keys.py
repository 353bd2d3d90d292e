"""Hashes by which a split's events are known again in another store, whatever its numbering."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import Ragged
from raydata.core.order.hashing import mix
from raydata.core.store.chunks import ChunkReader
from raydata.formats.columns import hash_ids, ids_as_text
from raydata.kinds.sequences.bridge import ids_in
from raydata.kinds.sequences.content import LEFT_OUT, stored_ids
from raydata.kinds.sequences.counting import count_held_out
from raydata.kinds.sequences.store import SequenceStore


class _Events(NamedTuple):
    #: The hash of each one's user.
    users: np.ndarray
    tokens: np.ndarray


def _events(data: SequenceStore, split: str, only_scored: bool) -> Iterator[_Events]:
    """A split's events, in their stored order."""
    width = data.item_width
    kind = data.config.split
    left_out = LEFT_OUT[split] if kind == "leave_one_out" else 0
    for rows in ChunkReader(data.shards, data.content["splits"][split]).tables():
        histories = Ragged.from_arrow(rows[data.item_field])
        stops = histories.lengths // width - left_out
        is_whole = split == "train" or kind is None
        if kind == "time" and not is_whole:
            counts = count_held_out(rows, data.content, split)
            if not only_scored:  # `train` lacks a history that was too short at its end
                counts = np.where(stops - counts < data.config.min_sequence_length, stops, counts)
        else:
            counts = stops if is_whole and not only_scored else np.ones_like(stops)
        tokens = histories.cut((stops - counts) * width, stops * width).values
        yield _Events(hash_ids(stored_ids(rows)).repeat(counts), tokens)


def users_of_scored(data: SequenceStore, split: str) -> np.ndarray:
    return np.concatenate([events.users for events in _events(data, split, only_scored=True)])


def keys_of_events(
    data: SequenceStore, split: str, earlier: SequenceStore
) -> tuple[np.ndarray, np.ndarray]:
    """Hashes of the events, and of their users. Of `test`, only those that are scored.

    An event is its user and its item. Items that `earlier` cannot tell apart are one.
    """
    keys = []
    users = []
    for events in _events(data, split, only_scored=split == "test"):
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
