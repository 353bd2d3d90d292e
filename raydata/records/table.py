"""The one way to read a table: files of any format, as filtered blocks of Arrow rows.

    table = RoleTable.with_roles(run, files, Roles(columns={"source": None, "target": None}))
    for block in table.blocks():
        sources = block.ids(block.roles["source"])

`blocks` reads in this process, `parts` gives pieces that tasks read on their own, and `map` runs a
function on each piece and keeps its result as a receipt.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLITS
from raydata.core.store.chunks import encode_schema
from raydata.core.store.ingestion import Ingestion, Scan
from raydata.core.store.shards import Shards
from raydata.formats.columns import array_of, as_scalars, as_text
from raydata.formats.delimited import BLANK, COMMENTS, HEADERS, TOTALS, Oddities
from raydata.formats.files import DataFile, RangeFacts, columns_of, read_here, read_range
from raydata.formats.options import ReadOptions, TextOptions, find_column, is_position, match_column
from raydata.formats.totals import are_totals, possible_totals, without_row
from raydata.records.file_checks import check_joints, common_types, require_same_columns
from raydata.records.filters import RowFilter
from raydata.records.layouts import FileLayouts, Ranges, show_oddities
from raydata.records.listing import files_of, require_apart
from raydata.records.roles import (
    USUAL_NAMES,
    Roles,
    choose_columns,
    first_file,
    first_match,
    review_columns,
    usable_columns,
    usual_names,
)
from raydata.records.vocabulary import Vocabulary, as_ids, inexact_id, join_ids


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


@dataclass(frozen=True, kw_only=True)
class TablePart:
    """What one task reads. It can be pickled, and gives the same rows at each read."""

    #: The key of its files, such as their split. None if the files were given as a list.
    group: Any
    ranges: Ranges
    options: ReadOptions
    row_filter: RowFilter
    roles: Mapping[str, str]
    features: Sequence[str]

    def blocks(self) -> "Blocks":
        return Blocks(self)


class Blocks:
    """The rows of a part that pass the filter, in blocks that are never empty. Read it once."""

    def __init__(self, part: TablePart) -> None:
        self.part = part
        #: `rows_read` and `rows_filtered_out` so far.
        self.counts = Counter[str]()
        #: For each range, what reading it has shown so far.
        self.facts = [RangeFacts(schemas=[]) for _ in part.ranges]

    def __iter__(self) -> Iterator[Block]:
        part = self.part
        for file_range, facts in zip(part.ranges, self.facts, strict=True):
            schema = None
            for table in read_range(file_range, part.options, facts):
                if table.schema != schema:
                    schema = table.schema
                    encoded = encode_schema(schema)
                    if encoded not in facts["schemas"]:
                        facts["schemas"].append(encoded)
                table = _without_totals(table, file_range.data, part.options, facts)
                if not table.num_rows:
                    continue
                passed = part.row_filter(table, file_range.data)
                self.counts["rows_read"] += table.num_rows
                self.counts["rows_filtered_out"] += table.num_rows - passed.num_rows
                if passed.num_rows:
                    yield Block(file_range.data, passed, part.roles, part.features)


def _without_totals(
    table: pa.Table, data: DataFile, options: ReadOptions, facts: RangeFacts
) -> pa.Table:
    """For formats with types. Delimited text lost its totals before its types were settled."""
    if options.is_request or data.format not in ("parquet", "arrow", "json", "jsonl"):
        return table
    in_file = table.select([name for name in table.column_names if name not in data.partitions])
    for row, cells in possible_totals(in_file).items():
        if are_totals(cells, read_here(data, options), options.options, data.place):
            oddities = Oddities()
            oddities.add(TOTALS)
            facts["oddities"] = vars(oddities)
            return without_row(table, row)
    return table


class RoleTable:
    """Files of records, whose columns have the same types in all of them.

    Making one recognises the files, settles the types of their text, and gives the summary what
    was guessed. Use `with_roles` to have the columns found, where a config need not name them.

    Args:
        files: a list, or a list for each group, such as a split. No part spans two groups.
        options: which columns are read, and which of them as text.
        filter: conditions that a row must meet. `options` must include their columns.
        receipts: whether settling the types leaves receipts, and so claims the store's folder.
        apart: no two files share any work, so a new file leaves all of the others unopened.
        follows_files: work on a file still holds once that has moved, or with `apart` grown. No
            result of `map` may then name a file.
        leave_out: how this kind's config leaves out a column that some files lack.
    """

    def __init__(
        self,
        run: Scan,
        files: Sequence[File] | Mapping[Any, Sequence[File]],
        options: ReadOptions,
        *,
        filter: Sequence[str] = (),
        task_bytes: int | None = None,
        receipts: bool = False,
        apart: bool = False,
        follows_files: bool = False,
        leave_out: str = "list it in `drop_columns`",
    ) -> None:
        groups: Mapping[Any, Sequence[File]] = (
            files if isinstance(files, Mapping) else {None: files}
        )
        self._groups = groups
        require_apart({split: self._groups[split] for split in SPLITS if split in groups})
        self._run = run
        self._leave_out = leave_out
        self.files = list(dict.fromkeys(itertools.chain(*groups.values())))
        run.will_read(self.files)
        self._layouts = FileLayouts(
            run,
            self.files,
            options,
            task_bytes=task_bytes,
            receipts=receipts,
            apart=apart,
            follows_files=follows_files,
        )
        self.options = options
        self.row_filter = RowFilter(filter)
        #: The column of each role.
        self.roles: dict[str, str] = {}
        self.features: list[str] = []
        #: The roles whose column was chosen for its place alone.
        self.by_position: list[str] = []
        #: Each column's type in the files, once `map` has run.
        self.types: dict[str, pa.DataType] = {}

    @classmethod
    def with_roles(
        cls, run: Scan, files: Sequence[File], roles: Roles, task_bytes: int | None = None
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
    def data(self) -> Mapping[File, DataFile]:
        """How each file is read."""
        return self._layouts.data

    @property
    def units(self) -> Mapping[str, str]:
        """The currency or percent sign of each column of text whose numbers have one."""
        return self._layouts.units

    @property
    def proven(self) -> Mapping[str, object]:
        """The options under `text` that the values settled: `decimal` and `day_first`."""
        return self._layouts.proven

    @property
    def first(self) -> DataFile:
        """The file whose columns stand for those of all."""
        return self.data[self.files[0]]

    def describe(self) -> dict[str, Any]:
        """What was detected, for the report. Files that are alike have one entry."""
        alike: dict[str, dict[str, Any]] = {}
        for data in self.data.values():
            facts = data.describe()
            entry = alike.setdefault(repr(facts), {"first_file": data.uri, "files": 0, **facts})
            entry["files"] += 1
        counts = Counter[str]()
        for oddities in self._layouts.oddities.values():
            counts.update(oddities.counts)
        passed_over = {
            "blank and comment rows": counts[BLANK] + counts[COMMENTS],
            "repeated headers": counts[HEADERS],
            "rows of totals": counts[TOTALS],
        }
        detected = {"formats": list(alike.values()), "passed_over": dict(+Counter(passed_over))}
        return detected | {"columns": self.roles} if self.roles or self.features else detected

    def unread_columns(self) -> list[str]:
        """Columns that were not asked for. Of formats without a header, one file is looked at."""
        if not (self.options.only or self.options.without):
            return []
        samples = {
            (data.format, data.dialect and data.dialect.columns): data
            for data in self.data.values()
        }
        unread: list[str] = []
        for data in samples.values():
            names = columns_of(data)
            known = {*self.options.keep(names), *data.index_columns}
            unread += [name for name in names if name not in known]
        return list(dict.fromkeys(unread))

    def parts(self) -> list[TablePart]:
        """All rows, in order, in pieces of about `task_bytes`."""
        return [
            TablePart(
                group=group,
                ranges=ranges,
                options=self.options,
                row_filter=self.row_filter,
                roles=self.roles,
                features=self.features,
            )
            for group, files in self._groups.items()
            for ranges in self._layouts.balance([self.data[file] for file in files])
        ]

    def blocks(self) -> Iterator[Block]:
        """All rows, in order, read in this process."""
        for part in self.parts():
            yield from part.blocks()

    def map(
        self,
        stage: str,
        function: Callable[[Shards, Any, Blocks], Any],
        key: object,
        *,
        version: int = 1,
        group: str | None = None,
        reusable: bool = True,
    ) -> list[tuple[Any, Any]]:
        """`function(shards, group, blocks)` for each part, with the part's group.

        `key` covers all that shapes the result, the filter included. Afterwards `types` is known.
        """
        assert isinstance(self._run, Ingestion), "only an ingest keeps receipts"
        work = functools.partial(_read_part, function)
        parts = self.parts()
        tasks = [
            self._layouts.task(part.ranges, key=key, group=part.group, input=part) for part in parts
        ]
        results: list[_PartResult] = self._run.map(
            stage, work, tasks, version=version, unit="bytes", group=group, reusable=reusable
        )
        self._check(parts, results)
        if self._layouts.origins:
            self._layouts.origins.save()
        return [(part.group, result["value"]) for part, result in zip(parts, results, strict=True)]

    def _check(self, parts: list[TablePart], results: list["_PartResult"]) -> None:
        """What no task can tell by itself."""
        ranges = [file_range for part in parts for file_range in part.ranges]
        all_facts = [facts for result in results for facts in result["findings"]]
        read = list(zip(ranges, all_facts, strict=True))
        oddities = defaultdict[str, Oddities](Oddities)
        for file_range, facts in read:
            if "oddities" in facts:
                oddities[file_range.data.uri].update(**facts["oddities"])
        show_oddities(self._run, oddities)
        check_joints(read)
        self.types = common_types(read)
        require_same_columns(read, self._groups, self.options, self._leave_out, self._run)
        self.row_filter.require_columns(self.types)


class _PartResult(TypedDict):
    value: Any
    findings: list[RangeFacts]


def _read_part(
    function: Callable[[Shards, Any, Blocks], Any], shards: Shards, part: TablePart
) -> _PartResult:
    blocks = part.blocks()
    return _PartResult(value=function(shards, part.group, blocks), findings=blocks.facts)


class IdFiles:
    """Files of ids for a trained model, read in this process.

    Args:
        names: for each role, what its column may be called besides its usual names.
    """

    def __init__(self, pattern: str, names: Mapping[str, Sequence[str]], run: Scan) -> None:
        self.pattern = pattern
        self._run = run
        self._files = files_of(pattern, run)
        known = tuple(name for aliases in names.values() for name in aliases)
        self._roles = Roles(columns=dict.fromkeys([*USUAL_NAMES, "id"]), features=known)
        try:
            self._first = first_file(self._files, self._roles)
        except InputError:  # a first row that has none of the usual names is one of ids
            self._roles = replace(self._roles, text=TextOptions(header=False))
            self._first = first_file(self._files, self._roles)
        self.columns = usable_columns(self._first, self._roles)
        #: The roles that a column is named for.
        self.named: dict[str, str] = {}
        for role, aliases in names.items():
            name = first_match([*aliases, *usual_names(role)], self.columns)
            if name:
                self.named[role] = name

    def read(self, roles: Sequence[str]) -> dict[str, pa.Array]:
        """A column for each role: the one that is named for it, or else the next."""
        wanted = {role: self.named.get(role) for role in roles}
        table = choose_columns(self._first, Roles(columns=wanted, text=self._roles.text))
        for role in table.by_position:
            name = table.columns[role]
            if name in self.named.values():
                raise InputError(
                    f"{self.pattern}: by its name, {name!r} does not hold the {role}, and no other "
                    f"column does. Give a column named {role}."
                )
        options = replace(table.options, hints=self._roles.hints, is_request=True)
        blocks = list(RoleTable(self._run, self._files, options).blocks())
        if not blocks:
            raise InputError(f"{self.pattern} has no rows. Check the path.")
        return {
            role: join_ids(block.ids(table.columns[role]) for block in blocks) for role in roles
        }

    def numbers(
        self,
        ids: pa.Array,
        known: pa.Array,
        owner: str,
        node_type: str,
        remedy: str = "sweep on data that has it",
    ) -> np.ndarray:
        """The place of each id among the nodes of a type that `owner` has."""
        numbers = Vocabulary(known).numbers(ids).astype(np.int64)
        lost = np.flatnonzero(numbers < 0)
        if len(lost):
            raise InputError(
                f"{self.pattern}, row {lost[0] + 1}: {owner} has no {node_type} "
                f"{ids[lost[0]].as_py()!r}. Remove it, or {remedy}."
            )
        return numbers
