"""A catalog's rows as a view has them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.store.shards import Shard, Shards
from raydata.records.curation.stored import LABEL, StoredView, are_members, read_table, rows_of
from raydata.records.roster import SAMPLE_ID, lasting_numbers


class ViewRows:
    """The rows of a split's catalog that are in the view, or all of them if there is none.

    Args:
        sizes: the rows of each split's catalog, by which a release's samples are numbered.
    """

    def __init__(
        self, shards: Shards, content: Mapping[str, Any], split: str, sizes: Mapping[str, int]
    ) -> None:
        self._shards = shards
        self._catalog: Shard = content["catalogs"][split]
        self._split = split
        self._view: StoredView | None = content.get("view")
        self._sizes = self._view["sizes"] if self._view else sizes

    def __len__(self) -> int:
        return len(self.whole) if self.flags is None else int(np.count_nonzero(self.flags))

    @functools.cached_property
    def whole(self) -> pa.Table:
        """The mapped catalog, with the view's labels and also with the rows that it leaves out."""
        table = self._shards.table(self._catalog)
        if self._view is None:
            return table
        sample_ids = lasting_numbers(table, self._split, self._sizes)
        if SAMPLE_ID not in table.column_names:
            table = table.append_column(SAMPLE_ID, pa.array(sample_ids))
        stored = self._view["labels"]["values"] if "labels" in self._view else None
        if stored:
            labels = rows_of(read_table(self._shards, stored), sample_ids)[LABEL]
            if pa.types.is_integer(labels.type):
                labels = labels.fill_null(-1)
            table = table.set_column(table.column_names.index(LABEL), LABEL, labels)
        return table

    @functools.cached_property
    def whole_ids(self) -> np.ndarray:
        return lasting_numbers(self.whole, self._split, self._sizes)

    @functools.cached_property
    def flags(self) -> np.ndarray | None:
        """Whether each row of `whole` is in the view. None if all are."""
        members = self._view and self._view.get("members")
        flags = are_members(members, self.whole_ids) if members else None
        return None if flags is None or flags.all() else flags

    @functools.cached_property
    def places(self) -> np.ndarray:
        """The row of `whole` for each row of the view."""
        return np.arange(len(self.whole)) if self.flags is None else np.flatnonzero(self.flags)

    @functools.cached_property
    def sample_ids(self) -> np.ndarray:
        return self.whole_ids if self.flags is None else self.whole_ids[self.flags]

    @functools.cached_property
    def table(self) -> pa.Table:
        """A copy if rows are left out, so a loader on a large store should not ask for it."""
        return self.select(self.whole)

    def select(self, values: Any) -> Any:
        """The view's rows of an Arrow table or column that has a row for each of `whole`."""
        return values if self.flags is None else values.filter(pa.array(self.flags))

    def column(self, name: str) -> pa.ChunkedArray:
        return self.select(self.whole[name])

    def take(self, numbers: Sequence[int] | np.ndarray) -> pa.Table:
        rows = np.asarray(numbers, np.int64)
        return self.whole.take(rows if self.flags is None else self.places[rows])

    def row(self, number: int) -> dict[str, Any]:
        place = number if self.flags is None else self.places[number]
        row: dict[str, Any] = self.whole.slice(place, 1).to_pylist()[0]
        return row
