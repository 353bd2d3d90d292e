"""Tables of edges and nodes that would be misread: their sides, their order and their splits."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.io.storage import File
from raydata.formats.arrays import MATRIX_COLUMNS, read_shape
from raydata.formats.columns import TEXT
from raydata.formats.delimited import read_rows
from raydata.formats.files import columns_of, read_here
from raydata.formats.options import ReadOptions, bare_name, match_column
from raydata.records.filters import RowFilter
from raydata.records.names import names_a_time
from raydata.records.roles import Roles, first_file, usable_columns
from raydata.records.splits import (
    MOST_SPLIT_VALUES,
    choose_split_column,
    holds_split_names,
    named_splits,
)
from raydata.records.table import RoleTable
from raydata.records.value_checks import listed
from raydata.records.vocabulary import Vocabulary

#: The distinct ids of `source`, `target` and perhaps `relation`.
Ids = Mapping[str, pa.Array]

_LIST_NODES = "list the ids in the `path` of `nodes`"
_USERS = re.compile(r"(?i)user|customer|reviewer|^u(id)?$")
_ITEMS = re.compile(
    r"(?i)item|movie|product|(?<!face)book|artist|song|track|business|asin|^i(id)?$"
)
#: Without case and gaps: a column that numbers the rows, and one that may tell true from false.
_ROW_IDS = re.compile(r"(edge|row|link|rel|relationship|event|transaction)?(id|index)")
_TRUTH = re.compile(r"label|y|class|exists?|(is|has)?(link|edge|true|positive)|column\d+")
#: So many nodes are cheap to number, whether or not they have edges.
_FEW_NODES = 10_000_000


def _first_line(table: RoleTable) -> str:
    lines = table.first.text.lines() if table.first.text else ()
    return next((line.strip() for _, line in lines if line.strip()), "")


def require_one_numbering(table: RoleTable, remedy: str) -> None:
    """For edges within one type of node: refuse a file that numbers its two sides apart."""
    data = table.first
    if data.text and data.format == "matrix_market":
        rows, columns = read_shape(data.text)
        sign = f"its matrix is {rows:,} by {columns:,}" if rows != columns else None
    else:
        sign = "its first line says `bip`" if re.match(r"%\s*bip\b", _first_line(table)) else None
    if sign:
        raise InputError(
            f"{data.uri} is bipartite ({sign}), so source 1 and target 1 are different nodes. "
            f"Give the two sides different types: {remedy}."
        )


def require_no_matrix(table: RoleTable) -> None:
    """For nodes whose ids must run from 0: refuse Matrix Market, which starts at 1."""
    if table.first.format == "matrix_market":
        raise InputError(
            f"{table.first.uri} numbers its nodes from 1, and `count` or an array of nodes "
            f"numbers them from 0. Instead, {_LIST_NODES}."
        )


def matrix_nodes(table: RoleTable, end: str) -> list[pa.Array]:
    """The ids of each matrix's rows or columns, since those without edges are nodes too."""
    ids = []
    for data in table.data.values():
        if data.text and data.format == "matrix_market" and table.roles[end] in MATRIX_COLUMNS[:2]:
            count = read_shape(data.text)[MATRIX_COLUMNS.index(table.roles[end])]
            if count > max(_FEW_NODES, 100 * data.file.size):
                raise InputError(
                    f"{data.uri} declares {count:,} nodes, far more than its edges can name. Fix "
                    f"its size, or {_LIST_NODES}."
                )
            ids.append(pa.array(np.arange(1, count + 1)))
    return ids


def name_users_and_items(*names: str) -> bool:
    """Whether of two columns one is named like users, and the other like items."""
    sides = {(bool(_USERS.search(name)), bool(_ITEMS.search(name))) for name in names}
    return sides == {(True, False), (False, True)}


def _overlap(ids: pa.Array, others: pa.Array) -> bool:
    return bool((Vocabulary(others).numbers(ids) >= 0).any())


def require_one_sort(table: RoleTable, ids: Ids, remedy: str, has_negatives: bool) -> None:
    """For edges without types: refuse users and items that would be taken for one another."""
    names = table.roles["source"], table.roles["target"]
    # TGN and its successors save `u`, `i` and `ts`, with one numbering for both sides.
    is_tgn = {*names, "ts"} == {"u", "i", "ts"} <= set(columns_of(table.first))
    if is_tgn or not name_users_and_items(*names):
        return
    if _overlap(ids["source"], ids["target"]):
        problem = "an id that is in both would be one node"
    elif has_negatives:
        problem = "negatives would be drawn from both"
    else:
        return
    raise InputError(
        f"{table.first.uri}: {names[0]!r} and {names[1]!r} seem to hold different things, and "
        f"{problem}. Give the two sides their types, which may be the same: {remedy}."
    )


def require_no_size_line(table: RoleTable, ids: Ids, rows: int) -> None:
    """Refuse a first edge that is the highest node and the number of edges that follow."""
    dialect = table.first.dialect
    sources = ids["source"]
    if not dialect or dialect.header or dialect.options.skip_rows is not None:
        return
    if rows > 3 and sources.type == pa.int64():
        line = _first_line(table)
        if re.split(r"[\s,;]+", line) == [str(pc.max(sources).as_py()), str(rows - 1)]:
            raise InputError(
                f"{table.first.uri}, line 1: {line!r} may be an edge, or may count the nodes and "
                "the edges. Under `text`, set `skip_rows: 1` if it counts them, or `skip_rows: 0`."
            )


def require_plain_ends(table: RoleTable, roles: Roles, rows: int) -> None:
    """Refuse ends that were chosen for their place alone, where other columns are as likely."""
    guessed = [end for end in ("source", "target") if end in table.by_position]
    unused = _unused_columns(table, roles.drop)
    if not guessed or not unused:
        return
    options = " and ".join(f"`{roles.word(end)}_column`" for end in guessed)
    names = [table.roles[end] for end in guessed]
    dialect = table.first.dialect
    columns = columns_of(table.first)
    is_square = rows == len(columns) and rows > 4
    if dialect and not dialect.header and is_square:
        raise InputError(
            f"{table.first.uri} has {rows:,} rows and as many columns, as an adjacency matrix has. "
            f"Save one with scipy.io.mmwrite, as a sparse matrix. If rows are edges, set {options}."
        )
    names_no_node = any(names_a_time(name) or _ROW_IDS.fullmatch(bare_name(name)) for name in names)
    # Where the relation has a name and stands first, the order is not head, relation and tail.
    is_reordered = table.roles.get("relation") == columns[0]
    if names_no_node or (is_reordered and "relation" not in table.by_position):
        raise InputError(
            f"{table.first.uri}: by place alone, edges would end in {listed(names)}, and "
            f"{listed(unused)} would be left out. Set {options}."
        )


def _unused_columns(table: RoleTable, dropped: Sequence[str]) -> list[str]:
    known = {match_column(name, columns_of(table.first)) for name in dropped}
    return [name for name in table.unread_columns() if name not in known]


def may_say_truth(name: str) -> bool:
    return bool(_TRUTH.fullmatch(bare_name(name)))


def require_true_edges(table: RoleTable, roles: Roles) -> None:
    """For link prediction: refuse an unused column of 1 and 0 or -1, which may mark non-edges."""
    for name in filter(may_say_truth, _unused_columns(table, roles.drop)):
        if _has_two_flags(table, name):
            raise InputError(
                f"{table.first.uri}: {name!r} may tell true edges from false ones, which would be "
                f"taken for true. Remove the false rows, as `filter: {name} == 1` does where all "
                "files have that column. If all rows are edges, list it in `drop_columns`."
            )


def _has_two_flags(table: RoleTable, name: str) -> bool:
    """Reading ends at the first value that is no flag."""
    seen = set[object]()
    options = ReadOptions(options=table.options.options, only=(name,), unused=(name,))
    for data in table.data.values():
        if name not in columns_of(data):
            continue
        for rows in read_rows(data.dialect, 0, None) if data.dialect else read_here(data, options):
            if pa.types.is_nested(rows[name].type):
                return False
            distinct = pc.unique(rows[name].drop_null())[:4].to_pylist()
            seen.update(str(value).strip().removesuffix(".0") for value in distinct)
            if not seen <= {"1", "0", "-1"}:
                return False
    return len(seen) == 2 and "1" in seen


def may_end_in_relation(heads: pa.Array, middle: pa.Array, last: pa.Array) -> bool:
    """From the distinct values of three columns: whether they may be head, tail and relation.

    The last column then has fewer values than the middle one. So has a small world with many
    relations, but there the last column shares ids with the first, and the middle one does not.
    """
    if len(middle) <= len(last):
        return False
    return _overlap(middle, heads) or not _overlap(last, heads)


def require_triple_order(table: RoleTable, ids: Ids) -> None:
    if "relation" not in table.by_position:
        return
    if may_end_in_relation(ids["source"], ids["relation"], ids["target"]):
        raise InputError(
            f"{table.first.uri} has {len(ids['relation']):,} relations in "
            f"{table.roles['relation']!r} and only {len(ids['target']):,} tails in "
            f"{table.roles['target']!r}. Set `relation_column: 2` if the order is head, tail, "
            "relation, as in OpenKE's files, and `relation_column: 1` if it is not."
        )


def with_split_column(files: Sequence[File], roles: Roles, *, of_folders: bool) -> Roles:
    """The roles, with `split` for a column that has no role and plainly names splits.

    `of_folders` says whether a column that `key=value` folders give may be that one.
    """
    if "split" in roles.columns:
        return roles
    data = first_file(files, roles)
    names = columns_of(data)
    named = [*filter(None, roles.columns.values()), *(roles.features or ())]
    named += [*RowFilter(roles.filter).columns, *(() if of_folders else data.partitions)]
    taken = {match_column(name, names) for name in named}
    free = [name for name in usable_columns(data, roles) if name not in taken]
    unnamed_roles = list(roles.columns.values()).count(None)
    if len(free) <= unnamed_roles or data.format == "matrix_market":
        return roles
    values = _few_values(files, roles, free)
    name = choose_split_column(values, data.uri, "list it in `drop_columns`")
    return replace(roles, columns={**roles.columns, "split": name}) if name else roles


def _few_values(files: Sequence[File], roles: Roles, names: list[str]) -> dict[str, set[object]]:
    """Distinct values of some columns. Reading goes on only while one has just a split's name."""
    values: dict[str, set[object]] = {name: set() for name in names}
    options = ReadOptions(options=roles.text, only=tuple(names), unused=tuple(names))
    for file in files:
        data = first_file([file], roles)
        for name in values.keys() & data.partitions.keys():
            values[name].add(data.partitions[name])
        for table in read_rows(data.dialect, 0, None) if data.dialect else read_here(data, options):
            for name in values.keys() & set(table.column_names):
                if table[name].type in (TEXT, pa.string()):
                    distinct = pc.unique(table[name].drop_null())
                    values[name].update(distinct[: MOST_SPLIT_VALUES + 1].to_pylist())
            undecided = [
                named_splits(seen)
                for name, seen in values.items()
                if not holds_split_names(name, seen)
            ]
            if not any(len(splits) == 1 and None not in splits for splits in undecided):
                return values
    return values


def require_no_unused_times(table: RoleTable, dropped: Sequence[str]) -> None:
    """For edges that a hash splits: a log would then be trained on the future of its test edges."""
    for name in _unused_columns(table, dropped):
        if names_a_time(name):
            raise InputError(
                f"{table.first.uri}: {name!r} seems to hold the edges' times, and no option names "
                f"it. Set `time_column: {name}` to hold out the latest edges, or list it in "
                "`drop_columns` to hold out edges of any time."
            )
