"""A bucket's stored histories, and the additions that later events make to their chunks."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from raydata.core.arrays import offsets_of
from raydata.core.store.additions import IS_NEW, ROW, GrownChunk
from raydata.core.store.chunks import (
    Chunk,
    SplitWriter,
    Written,
    decode_schema,
    encode_schema,
    files_of_chunk,
    merge_schemas,
)
from raydata.core.store.shards import Shards
from raydata.formats.columns import array_of, lengths_of
from raydata.kinds.sequences.content import stored_ids
from raydata.kinds.sequences.events import Grouping, sort_key
from raydata.records.vocabulary import join_ids


class _StoredUsers:
    """Those of one split, in their stored order. None of their events is read."""

    def __init__(self, shards: Shards, written: Written, item_field: str) -> None:
        chunks = [GrownChunk.open(shards, files_of_chunk(chunk)) for chunk in written["chunks"]]
        self.ids = join_ids(stored_ids(chunk.singles()) for chunk in chunks)
        self.tokens = np.concatenate([chunk.lengths(item_field) for chunk in chunks])
        self.offsets = offsets_of(np.array([chunk.rows for chunk in chunks]))

    def find(self, users: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """The row that each user has or would take, and whether the user has it."""
        keys = sort_key(join_ids([self.ids, users]))
        stored, wanted = np.split(keys, [len(self.ids)])
        # Negative integers change their order once there is text among the ids.
        order = np.argsort(stored) if (stored[1:] < stored[:-1]).any() else None
        rows = np.searchsorted(stored, wanted, sorter=order)
        if order is not None:
            rows = np.append(order, len(order))[rows]
        return rows, stored.take(rows, mode="clip") == wanted


class GrowingBucket:
    """Stands in for a `SplitWriter`, and takes at most one table for each split."""

    def __init__(
        self, shards: Shards, splits: Mapping[str, Written], grouping: Grouping, width: int
    ) -> None:
        self._shards = shards
        self._grouping = grouping
        self._width = width
        self._splits = {split: written for split, written in splits.items() if written["chunks"]}
        self._users = {
            split: _StoredUsers(shards, written, grouping.item)
            for split, written in self._splits.items()
        }
        #: For a split that has no chunk in this bucket yet.
        self._writer = SplitWriter(shards, None)
        self._new_tokens: list[np.ndarray] = []
        #: How many histories are new, and how many have grown.
        self.added = 0
        self.changed = 0

    def lengths_of(self, users: pa.Array) -> np.ndarray:
        """The items that each of these users has stored."""
        tokens = np.zeros(len(users), np.int64)
        for stored in self._users.values():
            rows, is_stored = stored.find(users)
            tokens[is_stored] = stored.tokens[rows[is_stored]]
        return tokens // self._width

    def lengths(self) -> np.ndarray:
        """The items of every history, with those that were added."""
        tokens = [stored.tokens for stored in self._users.values()]
        return np.concatenate([np.zeros(0, np.int64), *tokens, *self._new_tokens]) // self._width

    def add(self, tables: Mapping[str, pa.Table]) -> None:
        for split, table in tables.items():
            tokens = lengths_of(array_of(table, self._grouping.item))
            is_stored = np.zeros(len(table), bool)
            if split in self._users:
                stored = self._users[split]
                rows, is_stored = stored.find(stored_ids(table))
                stored.tokens[rows[is_stored]] += tokens[is_stored]
                self._add_to_chunks(split, table, rows, ~is_stored)
            else:
                self._writer.add({split: table})
            self._new_tokens.append(tokens[~is_stored])
            self.changed += int(is_stored.sum())
            self.added += int((~is_stored).sum())

    def _add_to_chunks(
        self, split: str, table: pa.Table, rows: np.ndarray, is_new: np.ndarray
    ) -> None:
        """A new user goes before the row in `rows`, where a whole ingest would put it."""
        written = self._splits[split]
        offsets = self._users[split].offsets
        order = np.argsort(2 * rows + ~is_new, kind="stable")
        rows = rows[order]
        is_new = is_new[order]
        bounds = [*np.searchsorted(rows, offsets[:-1]).tolist(), len(rows)]
        chunks = []
        for number, chunk in enumerate(written["chunks"]):
            part = slice(bounds[number], bounds[number + 1])
            if part.start == part.stop:
                chunks.append(chunk)
                continue
            places = rows[part] - offsets[number] + offsets_of(is_new[part])[:-1]
            addition = table.take(order[part]).append_column(ROW, pa.array(places))
            addition = addition.append_column(IS_NEW, pa.array(is_new[part]))
            chunks.append(
                Chunk(
                    file=chunk["file"],
                    rows=chunk["rows"] + int(is_new[part].sum()),
                    additions=[*chunk.get("additions", []), self._shards.put_table(addition)],
                    sorted_by=self._grouping.time,
                )
            )
        schema = merge_schemas([decode_schema(written["schema"]), table.schema])
        self._splits[split] = Written(chunks=chunks, schema=encode_schema(schema))

    def finish(self) -> dict[str, Written]:
        return self._writer.finish() | self._splits
