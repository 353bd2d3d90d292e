"""The one way to read a table: files of any format, as filtered blocks of Arrow rows.

    table = RoleTable.with_roles(run, files, Roles(columns={"source": None, "target": None}))
    for block in table.blocks():
        sources = block.ids(block.roles["source"])

`blocks` reads in this process, `parts` gives pieces that tasks read on their own, and `map` runs a
function on each piece and keeps its result as a receipt.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.io.storage import File
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shards
from raydata.formats.columns import array_of, as_scalars, as_text
from raydata.formats.files import DataFile, FileRange, read_range
from raydata.formats.options import ReadOptions, find_column, is_position, match_column
from raydata.formats.reading import Reading, Tables
from raydata.records.filters import RowFilter
from raydata.records.roles import Roles, choose_columns, first_file, review_columns
from raydata.records.vocabulary import as_ids, inexact_id


@dataclass(frozen=True)
class Block:
    """Rows of a file."""

    data: DataFile
    table: pa.Table
    #: The column of each role, and the columns of features, if the table was given `Roles`.
    roles: Mapping[str, str] = field(default_factory=dict)
    features: Sequence[str] = ()

    def match(self, wanted: str) -> str | None:
        """The column that a config means. A position counts only the columns within the file."""
        names = self.table.column_names
        if is_position(wanted):
            names = [name for name in names if name not in self.data.partitions]
        return match_column(wanted, names)

    def find(self, wanted: str, option: str = "its rows") -> str:
        """The same for a column that must exist, as `option` names it."""
        names = self.table.column_names
        return self.match(wanted) or find_column(wanted, names, self.data.uri, option)

    def column(self, name: str) -> pa.Array:
        """A column's values, with bytes as text."""
        name = self.find(name)
        return as_text(array_of(self.table, name), name, self.data.uri)

    def scalars(self, name: str) -> pa.Array:
        """The same for a column that has at most one value in each row."""
        name = self.find(name)
        values = as_scalars(array_of(self.table, name), name, self.data.uri)
        return as_text(values, name, self.data.uri)

    def complete(self, name: str, what: str) -> pa.Array:
        column = self.column(name)
        if column.null_count:
            place = self.data.place(name, None)
            raise InputError(f"{place}: {what} is missing. Fill it in, or remove the row.")
        return column

    def ids(self, name: str) -> pa.Array:
        column = as_scalars(self.complete(name, "an id"), name, self.data.uri)
        if pa.types.is_floating(column.type):
            require_exact_ids(column.to_numpy(), self.data.place(name, None))
        return as_ids(column)


def require_exact_ids(ids: np.ndarray, place: str) -> None:
    if (value := inexact_id(ids)) is not None:
        raise InputError(
            f"{place}: the id {value!r} is too large for a {ids.dtype}, so ids may have been "
            "rounded into one. Save them as integers or as text."
        )


@dataclass(frozen=True)
class _Selection:
    """What is made of the rows of any range of a table's files."""

    options: ReadOptions
    row_filter: RowFilter
    roles: Mapping[str, str]
    features: Sequence[str]


class Blocks:
    """The rows that pass the filter, in blocks that are never empty. It can be read once."""

    def __init__(self, tables: Iterable[tuple[DataFile, pa.Table]], selection: _Selection) -> None:
        self._tables = tables
        self._selection = selection
        #: `rows_read` and `rows_filtered_out` so far.
        self.counts = Counter[str]()

    def __iter__(self) -> Iterator[Block]:
        selection = self._selection
        for data, table in self._tables:
            if not table.num_rows:
                continue
            passed = selection.row_filter(table, data)
            self.counts["rows_read"] += table.num_rows
            self.counts["rows_filtered_out"] += table.num_rows - passed.num_rows
            if passed.num_rows:
                yield Block(data, passed, selection.roles, selection.features)


@dataclass(frozen=True)
class TablePart:
    """What one task reads. It can be pickled, and gives the same rows at each read."""

    #: The key of its files, such as their split. None if the files were given as a list.
    group: Any
    ranges: tuple[FileRange, ...]
    selection: _Selection

    def blocks(self) -> Blocks:
        tables = (
            (file_range.data, table)
            for file_range in self.ranges
            for table in read_range(file_range, self.selection.options, {})
        )
        return Blocks(tables, self.selection)


class RoleTable(Reading):
    """Files of records, whose columns have the same types in all of them.

    Making one recognises the files, settles the types of their text, and gives the summary what
    was guessed. Use `with_roles` to have the columns found, where a config need not name them.

    Args:
        files: a list, or a list for each group, such as a split. No part spans two groups.
        options: which columns are read, and which of them as text.
        filter: conditions that a row must meet. `options` must include their columns.
        receipts: whether settling the types leaves receipts, and so claims the store's folder.
        apart: no two files share any work, so a new file leaves all of the others unopened.
    """

    def __init__(
        self,
        run: Ingestion,
        files: Sequence[File] | Mapping[Any, Sequence[File]],
        options: ReadOptions,
        *,
        filter: Sequence[str] = (),
        task_bytes: int | None = None,
        receipts: bool = False,
        apart: bool = False,
    ) -> None:
        groups = files if isinstance(files, Mapping) else {None: files}
        lists = {group: list(members) for group, members in groups.items()}
        super().__init__(run, lists, options, task_bytes, receipts, apart)
        self.options = options
        self.row_filter = RowFilter(filter)
        #: The column of each role.
        self.roles: dict[str, str] = {}
        self.features: list[str] = []
        #: The roles whose column was chosen for its place alone.
        self.by_position: list[str] = []

    @classmethod
    def with_roles(
        cls, run: Ingestion, files: Sequence[File], roles: Roles, task_bytes: int | None = None
    ) -> Self:
        """Give each role a column of the first file, and warn of columns that are left unused."""
        chosen = choose_columns(first_file(files, roles), roles)
        table = cls(run, files, chosen.options, filter=roles.filter, task_bytes=task_bytes)
        table.roles = chosen.columns
        table.features = chosen.features
        table.by_position = chosen.by_position
        review_columns(run, chosen, roles, table.unread_columns())
        return table

    @property
    def first(self) -> DataFile:
        """The file whose columns stand for those of all."""
        return self.data[self.files[0]]

    def describe(self) -> dict[str, Any]:
        return super().describe() | ({"columns": self.roles} if self.roles or self.features else {})

    def _selection(self) -> _Selection:
        return _Selection(self.options, self.row_filter, self.roles, self.features)

    def parts(self) -> list[TablePart]:
        """All rows, in order."""
        selection = self._selection()
        return [TablePart(work.group, work.ranges, selection) for work in self.plan()]

    def blocks(self) -> Iterator[Block]:
        """All rows, in order, read in this process."""
        for part in self.parts():
            yield from part.blocks()

    def map(  # type: ignore[override]
        self,
        stage: str,
        function: Callable[[Shards, Any, Blocks], Any],
        key: Any,
        *,
        version: int = 1,
        group: str | None = None,
        reusable: bool = True,
    ) -> list[tuple[Any, Any]]:
        """`function(shards, group, blocks)` for each part, with the part's group.

        `key` covers all that shapes the result, the filter included. Afterwards `types` is known.
        """
        work = functools.partial(_on_blocks, function, self._selection())
        results = super().map(stage, work, key, version=version, group=group, reusable=reusable)
        self.row_filter.require_columns(self.types)
        return results


def _on_blocks(
    function: Callable[[Shards, Any, Blocks], Any],
    selection: _Selection,
    shards: Shards,
    group: Any,
    tables: Tables,
) -> Any:
    return function(shards, group, Blocks(tables, selection))
