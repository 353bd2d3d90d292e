"""Edge lists that can be read, but probably not as their writers meant."""

import re
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.findings import Findings
from raydata.formats.arrays import read_shape
from raydata.formats.options import match_column
from raydata.records.table import RoleTable
from raydata.records.vocabulary import Vocabulary, distinct_ids, shortened_id, stray_id

#: The distinct ids of `source`, `target` and perhaps `relation`.
Ids = Mapping[str, pa.Array]

_LIST_NODES = "list the ids in the `path` of `nodes`"
_USERS = re.compile(r"(?i)user|customer|reviewer|^u(id)?$")
_ITEMS = re.compile(r"(?i)item|movie|product|book|artist|song|track|business|asin|^i(id)?$")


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


def warn_of_unlinked_nodes(findings: Findings, table: RoleTable, ids: Ids) -> None:
    """For nodes that only their edges name: warn if a matrix has rows or columns without any."""
    data = table.first
    if data.text is None or data.format != "matrix_market":
        return
    size = max(read_shape(data.text))
    if len(distinct_ids([ids["source"], ids["target"]])) < size:
        findings.warn(
            f"{data.uri} has nodes up to {size:,}, and those without edges were left out; to keep "
            f"them, {_LIST_NODES}"
        )


def name_users_and_items(*names: str) -> bool:
    """Whether of two columns one is named like users, and the other like items."""
    sides = {(bool(_USERS.search(name)), bool(_ITEMS.search(name))) for name in names}
    return sides == {(True, False), (False, True)}


def warn_of_merged_sides(findings: Findings, table: RoleTable, ids: Ids, remedy: str) -> None:
    """For edges without types: warn if users and items, by their columns' names, have one id."""
    names = table.roles["source"], table.roles["target"]
    if not name_users_and_items(*names):
        return
    if (Vocabulary(ids["target"]).numbers(ids["source"]) >= 0).any():
        findings.warn(
            f"{table.first.uri}: an id that is both in {names[0]!r} and in {names[1]!r} is one "
            f"node; if they are different things, give them types: {remedy}"
        )


def warn_of_size_line(findings: Findings, table: RoleTable, ids: Ids, rows: int) -> None:
    """Warn if the first edge is the highest node and the number of edges that follow."""
    dialect = table.first.dialect
    sources = ids["source"]
    if not dialect or dialect.header or dialect.options.skip_rows is not None:
        return
    if rows > 3 and sources.type == pa.int64():
        line = _first_line(table)
        if re.split(r"[\s,;]+", line) == [str(pc.max(sources).as_py()), str(rows - 1)]:
            findings.warn(
                f"{table.first.uri}: the first line, {line!r}, was read as an edge, but may count "
                "the nodes and the edges; set `skip_rows` under `text` to 1 or to 0"
            )


def warn_of_stray_ids(findings: Findings, table: RoleTable, ids: Ids) -> None:
    """Warn of `n/a`, `#REF!`, a row of units or `1.23457E+15` among numbered nodes."""
    dialect = table.first.dialect
    if not dialect:
        return
    declared = {match_column(name, dialect.columns) for name in dialect.options.types}
    for role in ("source", "target"):
        name = table.roles[role]
        if name in declared:
            continue
        if (shortened := shortened_id(ids[role])) is not None:
            findings.warn(
                f"{table.first.uri}: a spreadsheet seems to have rounded ids in {name!r}, such as "
                f"{shortened!r}, which joins different nodes; export the column as text, or set "
                f"`types: {{{name}: text}}` under `text` if it is an id"
            )
        elif (stray := stray_id(ids[role])) is not None:
            findings.warn(
                f"{table.first.uri}: most ids in {name!r} are numbers, and {stray!r} became a node "
                f"too; fix those rows, or set `types: {{{name}: text}}` under `text` if it is an id"
            )


def check_triple_order(findings: Findings, table: RoleTable, ids: Ids) -> None:
    """Unnamed columns may be head, tail and relation. Then the "tails" are few."""
    if "relation" not in table.by_position:
        return
    relations = len(ids["relation"])
    tails = len(ids["target"])
    if relations <= tails:
        return
    problem = (
        f"{table.first.uri} has {relations:,} relations in {table.roles['relation']!r} and only "
        f"{tails:,} tails in {table.roles['target']!r}"
    )
    remedy = "`relation_column: 2` if the order is head, tail, relation, and to 1 if it is not"
    if _first_line(table).isdecimal():
        raise InputError(f"{problem}, and starts with a count, as OpenKE's files do. Set {remedy}.")
    if tails > 1:
        findings.warn(f"{problem}; set {remedy}")
