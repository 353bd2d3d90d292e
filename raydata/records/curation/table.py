"""The table of a store's samples, whose columns are read only when they are asked for."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import ConfigError, suggest
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLITS
from raydata.core.store.array_columns import in_one_piece, shown
from raydata.formats.columns import standardise
from raydata.formats.files import DataFile
from raydata.formats.options import is_position, match_column
from raydata.records.batch_columns import decoded, is_number
from raydata.records.curation.rows import ViewRows
from raydata.records.curation.stored import column_tables, read_table, rows_of
from raydata.records.filters import RowFilter
from raydata.records.roster import SAMPLE_ID

if TYPE_CHECKING:
    from raydata.records.curation.store import CuratedStore

SPLIT = "split"
CONTENT_HASH = "content_hash"
DUPLICATE = "duplicate"
#: A condition is tested on so many rows at a time, since their text is copied.
_ROWS_AT_ONCE = 1 << 18


class LazyColumns:
    """Stands in for a table whose columns are costly, and are seldom all needed."""

    def __init__(self, makers: Mapping[str, Callable[[], Any]]) -> None:
        self._makers = makers
        self.column_names = list(makers)

    def __getitem__(self, name: str) -> pa.Array | pa.ChunkedArray:
        values = self._makers[name]()
        return pa.array(values, from_pandas=True) if isinstance(values, np.ndarray) else values


class SampleTable:
    """A row for each video or episode of a view, split after split."""

    def __init__(self, store: "CuratedStore[Any, Any]") -> None:
        self._store = store
        self._tables = column_tables(store.shards, store.content)
        #: Of the columns that were joined or derived.
        self.added_names = list(self._tables)
        catalogs = store.content["catalogs"]
        self.splits = [split for split in SPLITS if split in catalogs]
        sizes = {}
        if "view" not in store.content:
            sizes = {split: len(store.shards.table(catalogs[split])) for split in self.splits}
        self.rows = {
            split: ViewRows(store.shards, store.content, split, sizes) for split in self.splits
        }
        self._facts: dict[str, pa.Table | LazyColumns] = {}

    def facts(self, split: str) -> pa.Table | LazyColumns:
        """What the kind knows of each row of a catalog, also of those that the view leaves out."""
        if split not in self._facts:
            self._facts[split] = self._store.unfiltered().sample_facts(split)
        return self._facts[split]

    @functools.cached_property
    def names(self) -> list[str]:
        facts = self.facts(self.splits[0]).column_names
        return list(dict.fromkeys([SAMPLE_ID, SPLIT, *facts, DUPLICATE, *self.added_names]))

    def find(self, wanted: str, option: str, others: Iterable[str] = ()) -> str:
        """The column that an option means, among these and some that are still to come."""
        names = list(dict.fromkeys([*self.names, *others]))
        name = wanted if wanted in names else match_column(wanted, names)
        if name is None or (is_position(wanted) and name != wanted):
            raise ConfigError(
                f"`{option}` names {wanted!r}, and the {self._store.unit} have no such column; "
                f"{suggest(wanted, names)}"
            )
        return name

    def added(self, split: str, name: str) -> pa.Array:
        """A joined or derived column as it is stored, with cells for arrays."""
        rows = self.rows[split]
        stored = self._tables[name]
        if stored is None:
            return pa.nulls(len(rows))
        table = read_table(self._store.shards, stored).select([SAMPLE_ID, name])
        return in_one_piece(rows_of(table, rows.sample_ids)[name])

    def column(self, split: str, name: str) -> pa.Array:
        rows = self.rows[split]
        if name in self._tables:
            return shown(self.added(split, name))
        if name == SAMPLE_ID:
            return pa.array(rows.sample_ids)
        if name == SPLIT:
            return pa.DictionaryArray.from_arrays(np.zeros(len(rows), np.int8), [split])
        if name == DUPLICATE:
            return pa.array(self._duplicates[split])
        return in_one_piece(rows.select(self.facts(split)[name]))

    def over_splits(self, name: str) -> pa.Array:
        return pa.concat_arrays([decoded(self.column(split, name)) for split in self.splits])

    def by_split(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Cuts what has a value for each row."""
        ends = np.cumsum([len(rows) for rows in self.rows.values()])
        return dict(zip(self.splits, np.split(values, ends[:-1]), strict=True))

    @functools.cached_property
    def _duplicates(self) -> dict[str, np.ndarray]:
        """Of equal samples, the one that is no duplicate is in the last split, and the oldest."""
        hashes = [_as_numbers(self.column(split, CONTENT_HASH)) for split in self.splits]
        ordered = np.sort(np.concatenate(hashes))
        repeated = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
        seen = np.zeros(0, np.uint64)
        duplicates = {}
        for split, of_split in reversed(list(zip(self.splits, hashes, strict=True))):
            flags = pc.is_in(of_split, pa.array(repeated)).to_numpy(zero_copy_only=False)
            rows = np.flatnonzero(flags)
            rows = rows[np.argsort(self.rows[split].sample_ids[rows])]
            distinct, firsts = np.unique(of_split[rows], return_index=True)
            flags[rows[firsts[~np.isin(distinct, seen)]]] = False
            seen = np.union1d(seen, distinct)
            duplicates[split] = flags
        return duplicates

    def passes(self, condition: str) -> dict[str, np.ndarray]:
        """For each split, whether each of its rows meets a condition."""
        row_filter = RowFilter([condition])
        names = {wanted: self.find(wanted, "filter") for wanted in row_filter.columns}
        data = DataFile(File(self._store.uri, 0, 0), "arrow")
        flags = {}
        for split in self.splits:
            table = pa.table({name: self.column(split, name) for name in set(names.values())})
            blocks = (
                standardise(table.slice(start, _ROWS_AT_ONCE), data.uri)
                for start in range(0, len(table), _ROWS_AT_ONCE)
            )
            results = [row_filter.passes(block, data, names.__getitem__) for block in blocks]
            flags[split] = pa.concat_arrays(results).to_numpy(zero_copy_only=False)
        return flags

    def describe(self, split: str, row: int) -> str:
        """The name by which the user knows a sample."""
        return str(self.column(split, self._store.name_column)[row].as_py())

    def weights(self, split: str, wanted: str) -> np.ndarray:
        name = self.find(wanted, "weight_column")
        column = self.column(split, name)
        if not is_number(column.type):
            raise ConfigError(
                f"`weight_column` names {name!r}, which holds no numbers. Name a column that does."
            )
        weights = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        unusable = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
        if len(unusable):
            row = int(unusable[0])
            raise ConfigError(
                f"`weight_column`: {len(unusable):,} {self._store.unit} of {split} have no finite "
                f"{name!r} of 0 or more, such as {self.describe(split, row)} with "
                f"{column[row].as_py()}. Fix them, or leave them out with a filter."
            )
        if not weights.any():
            raise ConfigError(f"`weight_column`: {name!r} is 0 all through {split}. Raise some.")
        return np.asarray(weights)


def _as_numbers(hashes: pa.Array) -> np.ndarray:
    """The first 64 bits of hashes in hexadecimal."""
    numbers = np.empty(len(hashes), np.uint64)
    for start in range(0, len(hashes), _ROWS_AT_ONCE):
        block = decoded(hashes.slice(start, _ROWS_AT_ONCE)).cast(pa.binary())
        digits = pc.binary_slice(block, 0, 16).buffers()[2].to_pybytes()[: 16 * len(block)]
        numbers[start : start + len(block)] = np.frombuffer(bytes.fromhex(digits.decode()), ">u8")
    return numbers
