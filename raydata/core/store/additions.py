"""Chunks of lists that have grown, without being written again.

An *addition* is a small table of values for some of a chunk's rows, and of new rows. A reader
merges a chunk with its additions when it opens it.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from raydata.core.arrays import offsets_of, order_by
from raydata.core.store.shards import Shard, Shards

#: In an addition: each row's place in the chunk from then on, and whether the chunk lacked it.
ROW = "__row__"
IS_NEW = "__is_new__"


class GrownChunk(NamedTuple):
    """In each row, all lists are equally long. Any other column has its value from the first."""

    #: The chunk as it was first written, and then its additions.
    parts: list[pa.Table]
    #: For each part, where its rows are in the end.
    places: list[np.ndarray]
    rows: int

    @classmethod
    def open(cls, shards: Shards, files: Sequence[Shard]) -> Self:
        parts = [shards.table(file) for file in files]
        rows = len(parts[0]) + sum(part[IS_NEW].chunk(0).true_count for part in parts[1:])
        places = []
        final = np.arange(rows)
        for part in reversed(parts[1:]):
            in_its_day = part[ROW].to_numpy()
            places.append(final[in_its_day])
            final = np.delete(final, in_its_day[part[IS_NEW].to_numpy()])
        return cls(parts, [final, *reversed(places)], rows)

    def lengths(self, name: str) -> np.ndarray:
        lengths = np.zeros(self.rows, np.int64)
        for part, places in zip(self.parts, self.places, strict=True):
            lengths[places] += np.diff(part[name].chunk(0).offsets.to_numpy())
        return lengths

    def singles(self) -> pa.Table:
        """The columns that are no lists."""
        tables = [
            part.select([name for name in part.column_names if not _is_list(part, name)])
            for part in self.parts
        ]
        if len(tables) == 1:
            return tables[0]
        first = np.empty(self.rows, np.int64)
        places = np.concatenate(self.places)
        first[places[::-1]] = np.arange(len(places))[::-1]
        return _concat(tables).drop_columns([ROW, IS_NEW]).take(first)

    def merged(self, sorted_by: str | None, names: Collection[str] | None = None) -> pa.Table:
        """Each list in the order of the list `sorted_by`. Of ties, the later addition is last."""
        base = self.parts[0]
        lists = [name for name in base.column_names if _is_list(base, name)]
        offsets = offsets_of(self.lengths(lists[0]))
        order = self._order(lists[0], sorted_by)
        table = self.singles()
        for name in lists:
            if names is None or name in names:
                values = self._values(name, self.parts).take(order)
                table = table.append_column(name, pa.LargeListArray.from_arrays(offsets, values))
        return table

    @staticmethod
    def _values(name: str, parts: Sequence[pa.Table]) -> pa.Array:
        tables = [pa.table({name: part[name].chunk(0).flatten()}) for part in parts]
        values = _concat(tables)[name]
        return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()

    def _order(self, name: str, sorted_by: str | None) -> np.ndarray:
        """Where each merged value is among those of all parts. Only the added ones are sorted."""
        lengths = [np.diff(part[name].chunk(0).offsets.to_numpy()) for part in self.parts]
        rows = np.concatenate(list(map(np.repeat, self.places[1:], lengths[1:])))
        base_lengths = np.zeros(self.rows, np.int64)
        base_lengths[self.places[0]] = lengths[0]
        offsets = offsets_of(base_lengths)
        if sorted_by is None:
            added = order_by(rows)
            before = offsets[rows[added] + 1]
        else:
            keys = self._values(sorted_by, self.parts[1:]).to_numpy()
            added = order_by(rows, keys)
            rows = rows[added]
            base_keys = self._values(sorted_by, self.parts[:1]).to_numpy()
            before = _search(base_keys, offsets[rows], offsets[rows + 1], keys[added])
        return np.insert(np.arange(offsets[-1], dtype=np.int32), before, offsets[-1] + added)


def _search(values: np.ndarray, low: np.ndarray, high: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """For each key, the first place in its sorted run [low, high) that has a greater value."""
    todo = np.flatnonzero(low < high)
    todo = todo[values[high[todo] - 1] > keys[todo]]  # most belong at the end
    while len(todo):
        middle = (low[todo] + high[todo]) // 2
        is_greater = values[middle] > keys[todo]
        high[todo[is_greater]] = middle[is_greater]
        low[todo[~is_greater]] = middle[~is_greater] + 1
        todo = todo[low[todo] < high[todo]]
    return high


def _is_list(table: pa.Table, name: str) -> bool:
    return bool(pa.types.is_large_list(table.schema.field(name).type))


def _concat(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")
