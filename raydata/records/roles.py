"""Which column of a table plays which role: the one an option names, or one of a usual name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from raydata.core.errors import InputError
from raydata.core.findings import Findings
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.formats.files import DataFile, columns_of, detect
from raydata.formats.options import ReadOptions, TextOptions, find_column, match_column
from raydata.records.filters import RowFilter
from raydata.records.value_checks import listed

#: What headers call the ends of an edge, and its type.
USUAL_NAMES = {
    "source": (
        *("source", "src", "from", "head", "subject", "source_id", "from_id", "node1"),
        *("head_id", "src_id"),
    ),
    "target": (
        *("target", "dst", "to", "tail", "object", "target_id", "to_id", "node2"),
        *("tail_id", "dst_id"),
    ),
    "relation": (
        *("relation", "rel", "predicate", "relation_type", "edge_type"),
        *("Polypharmacy Side Effect", "relation_id"),
    ),
}
_ID_ROLES = ("source", "target", "relation", "id", "split")


@dataclass(frozen=True, kw_only=True)
class Roles:
    """What a config says about a table's columns."""

    #: The column of each role, or None to find it.
    columns: Mapping[str, str | None]
    text: TextOptions = field(default_factory=TextOptions)
    #: Columns that are read besides, or an empty tuple for all.
    features: tuple[str, ...] | None = None
    #: Columns that are known to be unused.
    drop: tuple[str, ...] = ()
    #: The config's word for a role, where it has another: "head" for `head_column`.
    words: Mapping[str, str] = field(default_factory=dict)
    #: How to settle an unused column. None means that the table may have none.
    unused_remedy: str | None = "list them in `drop_columns`"
    #: The conditions of the option `filter`. Their columns are read too.
    filter: tuple[str, ...] = ()

    @property
    def hints(self) -> tuple[str, ...]:
        """Names that a header is likely to hold."""
        named = [name for name in self.columns.values() if name]
        usual = [name for role in self.columns for name in usual_names(role)]
        compared = RowFilter(self.filter).columns
        return (*named, *(self.features or ()), *self.drop, *usual, *compared)

    @property
    def key(self) -> dict[str, Any]:
        """JSON for a task's key."""
        key = vars(self) | {"text": self.text.model_dump(mode="json")}
        if not self.filter:  # so that stores keep the receipts that they have
            del key["filter"]
        return key

    def word(self, role: str) -> str:
        return self.words.get(role, role)


@dataclass(frozen=True)
class RoleColumns:
    """Which column plays which role in a table's files."""

    first: DataFile
    options: ReadOptions
    columns: dict[str, str]
    features: list[str]
    #: The roles whose column was chosen for its place alone.
    by_position: list[str]


def first_file(files: Sequence[File], roles: Roles) -> DataFile:
    """The file whose columns stand for those of all."""
    data = detect(files[0], ReadOptions(options=roles.text, hints=roles.hints))
    if data.format == "tfrecord":
        raise InputError(f"{data.uri} is not text, JSON Lines or Parquet. Save it as one of them.")
    return data


def usable_columns(data: DataFile, roles: Roles) -> list[str]:
    """The columns that may be given a role unasked."""
    names = columns_of(data)
    if not names:
        raise InputError(f"{data.uri} has no rows. Check the path.")
    dropped = {find_column(name, names, data.uri, "drop_columns") for name in roles.drop}
    return [name for name in names if name not in dropped and name not in data.index_columns]


def usual_names(role: str) -> Sequence[str]:
    return USUAL_NAMES.get(role, (role,))


def first_match(candidates: Sequence[str], names: Sequence[str]) -> str | None:
    """The column of the first of the `candidates` that there is a column for."""
    matches = (match_column(candidate, names) for candidate in candidates)
    return next(filter(None, matches), None)


def usual_column(role: str, names: Sequence[str]) -> str | None:
    return first_match(usual_names(role), names)


def choose_columns(data: DataFile, roles: Roles) -> RoleColumns:
    """A column for each role: the one asked for, else one of a usual name, else the next free."""
    names = columns_of(data)
    usable = usable_columns(data, roles)
    chosen = {
        role: find_column(name, names, data.uri, f"{roles.word(role)}_column")
        for role, name in roles.columns.items()
        if name
    }
    for role in roles.columns:
        free = [name for name in usable if name not in chosen.values()]
        usual = usual_column(role, free)
        if usual:
            chosen.setdefault(role, usual)
    wanted = usable if roles.features == () else roles.features or ()
    features = [find_column(name, names, data.uri, "feature_columns") for name in wanted]
    if chosen.get("y") in features:
        raise InputError(
            f"{data.uri}: {chosen['y']!r} is the label, and as a feature would give it away. "
            "Remove it from `feature_columns`."
        )
    by_position = [role for role in roles.columns if role not in chosen]
    taken = {*chosen.values(), *features}
    free = [name for name in usable if name not in taken]
    # pandas' index is a row number, unless nothing else is left, or the rows are those of nodes.
    if len(free) < len(by_position) or ("id" in by_position and roles.unused_remedy):
        dropped = {match_column(name, names) for name in roles.drop}
        free = [name for name in names if name not in taken and name not in dropped]
    if len(free) < len(by_position):
        lacking = roles.word(by_position[len(free)])
        needed = map(roles.word, roles.columns)
        raise InputError(
            f"{data.uri} has {len(names)} column(s), and none is left for the {lacking}. Give "
            f"{', '.join(needed)} on each line, or set `delimiter` or `skip_rows` under `text`."
        )
    chosen |= dict(zip(by_position, free, strict=False))
    compared = [
        find_column(name, names, data.uri, "filter") for name in RowFilter(roles.filter).columns
    ]
    options = ReadOptions(
        options=roles.text,
        only=(*chosen.values(), *features, *compared),
        ids=tuple(name for role, name in chosen.items() if role in _ID_ROLES),
        labels=tuple(name for role, name in chosen.items() if role == "y"),
        hints=roles.hints,
    )
    return RoleColumns(
        first=data, options=options, columns=chosen, features=features, by_position=by_position
    )


def review_columns(findings: Findings, table: RoleColumns, roles: Roles, unread: list[str]) -> None:
    """Give the summary what was guessed, and what is left unused."""
    uri = table.first.uri
    names = columns_of(table.first)
    dropped = {match_column(name, names) or name for name in roles.drop}
    if unused := [name for name in unread if name not in dropped]:
        if roles.unused_remedy is None:
            raise InputError(
                f"{uri} has {len(names)} columns in place of one. To match rows by id, make it "
                "the `path` of `nodes`, and name its columns there."
            )
        findings.warn(f"{uri}: these columns are not used: {listed(unused)}; {roles.unused_remedy}")
    if len(names) > 1 and not all(roles.columns.values()):
        pairs = (f"{roles.word(role)} = {table.columns[role]!r}" for role in roles.columns)
        findings.show_guess(f"{storage.name(uri)}: {', '.join(pairs)}")
    for name in table.first.index_columns:
        if name not in dropped and name not in table.options.only:
            _tell_of_index(findings, table, roles, name)


def _tell_of_index(findings: Findings, table: RoleColumns, roles: Roles, name: str) -> None:
    """Row numbers start at 0 or 1. Other values may be the ids that a role is looking for."""
    dialect = table.first.dialect
    assert dialect is not None
    cells = dict(zip(dialect.fields, dialect.first_row, strict=False))
    if table.by_position and roles.unused_remedy and cells.get(name, "0") not in ("0", "1"):
        option = f"{roles.word(table.by_position[0])}_column"
        raise InputError(
            f"{table.first.uri}: {name!r} has no name of its own, and could hold row numbers or "
            f"ids. Name it in `drop_columns`, or in `{option}`."
        )
    findings.show_guess(
        f"{storage.name(table.first.uri)}: {name!r} has no name of its own, and was left out as a "
        "row number"
    )
