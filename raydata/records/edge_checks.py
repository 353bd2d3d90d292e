"""Edge lists that can be read, but probably not as their writers meant."""

import re
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.store.ingestion import Ingestion
from raydata.formats.arrays import read_shape
from raydata.formats.options import match_column
from raydata.records.roles import RoleColumns
from raydata.records.vocabulary import number_ids, shortened_id, stray_id

#: The distinct ids of `source`, `target` and perhaps `relation`.
Ids = Mapping[str, pa.Array]

_USERS = re.compile(r"(?i)user|customer|reviewer|^u(id)?$")
_ITEMS = re.compile(r"(?i)item|movie|product|book|artist|song|track|business|asin|^i(id)?$")


def _first_line(table: RoleColumns) -> str:
    lines = table.first.text.lines() if table.first.text else ()
    return next((line.strip() for _, line in lines if line.strip()), "")


def require_one_numbering(table: RoleColumns, remedy: str) -> None:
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


def name_users_and_items(*names: str) -> bool:
    """Whether of two columns one is named like users, and the other like items."""
    sides = {(bool(_USERS.search(name)), bool(_ITEMS.search(name))) for name in names}
    return sides == {(True, False), (False, True)}


def warn_of_merged_sides(run: Ingestion, table: RoleColumns, ids: Ids, remedy: str) -> None:
    """For edges without types: warn if users and items, by their columns' names, have one id."""
    names = table.columns["source"], table.columns["target"]
    if name_users_and_items(*names) and (number_ids(ids["source"], ids["target"]) >= 0).any():
        run.warn(
            f"{table.first.uri}: an id that is both in {names[0]!r} and in {names[1]!r} is one "
            f"node; if they are different things, give them types: {remedy}"
        )


def warn_of_size_line(run: Ingestion, table: RoleColumns, ids: Ids, rows: int) -> None:
    """Warn if the first edge is the highest node and the number of edges that follow."""
    dialect = table.first.dialect
    sources = ids["source"]
    if not dialect or dialect.header or dialect.options.skip_rows is not None:
        return
    if rows > 3 and sources.type == pa.int64():
        line = _first_line(table)
        if re.split(r"[\s,;]+", line) == [str(pc.max(sources).as_py()), str(rows - 1)]:
            run.warn(
                f"{table.first.uri}: the first line, {line!r}, was read as an edge, but may count "
                "the nodes and the edges; set `skip_rows` under `text` to 1 or to 0"
            )


def warn_of_stray_ids(run: Ingestion, table: RoleColumns, ids: Ids) -> None:
    """Warn of `n/a`, `#REF!`, a row of units or `1.23457E+15` among numbered nodes."""
    if not (dialect := table.first.dialect):
        return
    declared = {match_column(name, dialect.columns) for name in dialect.options.types}
    for role in ("source", "target"):
        name = table.columns[role]
        if name in declared:
            continue
        if (shortened := shortened_id(ids[role])) is not None:
            run.warn(
                f"{table.first.uri}: a spreadsheet seems to have rounded ids in {name!r}, such as "
                f"{shortened!r}, which joins different nodes; export the column as text, or set "
                f"`types: {{{name}: text}}` under `text` if it is an id"
            )
        elif (stray := stray_id(ids[role])) is not None:
            run.warn(
                f"{table.first.uri}: most ids in {name!r} are numbers, and {stray!r} became a node "
                f"too; fix those rows, or set `types: {{{name}: text}}` under `text` if it is an id"
            )


def check_triple_order(run: Ingestion, table: RoleColumns, ids: Ids) -> None:
    """Unnamed columns may be head, tail and relation. Then the "tails" are few."""
    if "relation" not in table.by_position:
        return
    relations = len(ids["relation"])
    tails = len(ids["target"])
    if relations <= tails:
        return
    problem = (
        f"{table.first.uri} has {relations:,} relations in {table.columns['relation']!r} and only "
        f"{tails:,} tails in {table.columns['target']!r}"
    )
    remedy = "`relation_column: 2` if the order is head, tail, relation, and to 1 if it is not"
    if _first_line(table).isdecimal():
        raise InputError(f"{problem}, and starts with a count, as OpenKE's files do. Set {remedy}.")
    if tails > 1:
        run.warn(f"{problem}; set {remedy}")
