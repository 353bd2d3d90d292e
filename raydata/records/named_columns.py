"""Files whose columns play roles, such as an edge's two ends, found by name or by position."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import array_of, as_scalars, as_text
from raydata.formats.files import DataFile, columns_of, detect, read_range
from raydata.formats.listing import list_data
from raydata.formats.options import ReadOptions, TextOptions, find_column, match_column
from raydata.formats.reading import Reading, Work
from raydata.formats.split_files import SplitNaming
from raydata.records.ids import as_ids, inexact_id, join_ids, number_ids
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

    @property
    def hints(self) -> tuple[str, ...]:
        """Names that a header is likely to hold."""
        usual = (name for role in self.columns for name in USUAL_NAMES.get(role, (role,)))
        return (*filter(None, self.columns.values()), *(self.features or ()), *self.drop, *usual)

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


def files_of(pattern: str, run: Ingestion) -> list[File]:
    """The files of one table, whatever splits their names suggest."""
    naming = SplitNaming(file_names=False, remedy="choose the files with a glob")
    return [file for files in list_data(pattern, run, naming=naming).values() for file in files]


def first_file(files: Sequence[File], roles: Roles) -> DataFile:
    """The file whose columns stand for those of all."""
    data = detect(files[0], ReadOptions(options=roles.text, hints=roles.hints))
    if data.format == "tfrecord":
        raise InputError(f"{data.uri} is not text, JSON Lines or Parquet. Save it as one of them.")
    return data


def usable_columns(data: DataFile, roles: Roles) -> list[str]:
    """The columns that may be given a role unasked."""
    if not (names := columns_of(data)):
        raise InputError(f"{data.uri} has no rows. Check the path.")
    dropped = {find_column(name, names, data.uri, "drop_columns") for name in roles.drop}
    return [name for name in names if name not in dropped and name not in data.index_columns]


def usual_column(role: str, names: Sequence[str]) -> str | None:
    usual = (match_column(name, names) for name in USUAL_NAMES.get(role, (role,)))
    return next(filter(None, usual), None)


def _choose(data: DataFile, roles: Roles) -> RoleColumns:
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
        if role not in chosen and (name := usual_column(role, free)):
            chosen[role] = name
    by_position = [role for role in roles.columns if role not in chosen]
    free = [name for name in usable if name not in chosen.values()]
    # pandas' index is a row number, unless nothing else is left, or the rows are those of nodes.
    if len(free) < len(by_position) or ("id" in by_position and roles.unused_remedy):
        dropped = {match_column(name, names) for name in roles.drop}
        free = [name for name in names if name not in chosen.values() and name not in dropped]
    if len(free) < len(by_position):
        lacking = roles.word(by_position[len(free)])
        needed = map(roles.word, roles.columns)
        raise InputError(
            f"{data.uri} has {len(names)} column(s), and none is left for the {lacking}. Give "
            f"{', '.join(needed)} on each line, or set `delimiter` or `skip_rows` under `text`."
        )
    chosen |= dict(zip(by_position, free, strict=False))
    wanted = usable if roles.features == () else roles.features or ()
    features = [find_column(name, names, data.uri, "feature_columns") for name in wanted]
    options = ReadOptions(
        options=roles.text,
        only=(*chosen.values(), *features),
        ids=tuple(name for role, name in chosen.items() if role in _ID_ROLES),
        hints=roles.hints,
    )
    return RoleColumns(data, options, chosen, features, by_position)


def plan_table(run: Ingestion, files: Sequence[File], roles: Roles) -> tuple[RoleColumns, Reading]:
    """Give each role a column. The summary gets what was guessed, and what is left unused."""
    table = _choose(first_file(files, roles), roles)
    uri = table.first.uri
    names = columns_of(table.first)
    reading = plan_reading(run, list(files), table.options)
    unread = reading.unread_columns()
    dropped = {match_column(name, names) or name for name in roles.drop}
    if unused := [name for name in unread if name not in dropped]:
        if roles.unused_remedy is None:
            raise InputError(
                f"{uri} has {len(names)} columns in place of one. To match rows by id, make it "
                "the `path` of `nodes`, and name its columns there."
            )
        run.warn(f"{uri}: these columns are not used: {listed(unused)}; {roles.unused_remedy}")
    if len(names) > 1 and not all(roles.columns.values()):
        found = (f"{roles.word(role)} = {table.columns[role]!r}" for role in roles.columns)
        run.show_guess(f"{storage.name(uri)}: {', '.join(found)}")
    for name in table.first.index_columns:
        if name not in dropped and name not in table.options.only:
            _tell_of_index(run, table, roles, name)
    return table, reading


def _tell_of_index(run: Ingestion, table: RoleColumns, roles: Roles, name: str) -> None:
    fact = f"{name!r} has no name of its own, and was left out as a row number"
    if table.by_position and roles.unused_remedy:
        option = f"{roles.word(table.by_position[0])}_column"
        run.warn(f"{table.first.uri}: {fact}; name it in `drop_columns`, or in `{option}`")
    else:
        run.show_guess(f"{storage.name(table.first.uri)}: {fact}")


@dataclass(frozen=True)
class Block:
    """Rows of a file."""

    data: DataFile
    table: pa.Table

    def column(self, name: str) -> pa.Array:
        name = find_column(name, self.table.column_names, self.data.uri, "its rows")
        return as_text(array_of(self.table, name), name, self.data.uri)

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


def read_work(options: ReadOptions, work: Work) -> Iterator[Block]:
    for file_range in work.ranges:
        for table in read_range(file_range, options, {}):
            if table.num_rows:
                yield Block(file_range.data, table)


def plan_reading(
    run: Ingestion, files: list[File], options: ReadOptions, task_bytes: int | None = None
) -> Reading:
    return Reading(run, {None: files}, options, task_bytes, receipts=False)


class IdFiles:
    """Files of ids for a trained model, read in this process.

    Args:
        names: for each role, what its column may be called besides its usual names.
    """

    def __init__(self, pattern: str, names: Mapping[str, Sequence[str]], run: Ingestion) -> None:
        self.pattern = pattern
        self._run = run
        self._files = files_of(pattern, run)
        known = tuple(name for own in names.values() for name in own)
        self._roles = Roles(columns=dict.fromkeys([*USUAL_NAMES, "id"]), features=known)
        try:
            self._first = first_file(self._files, self._roles)
        except InputError:  # a first row that has none of the usual names is one of ids
            self._roles = replace(self._roles, text=TextOptions(header=False))
            self._first = first_file(self._files, self._roles)
        self.columns = usable_columns(self._first, self._roles)
        found = {
            role: next(filter(None, (match_column(name, self.columns) for name in own)), None)
            for role, own in names.items()
        }
        #: The roles that a column is named for.
        self.named = {
            role: name
            for role in names
            if (name := found[role] or usual_column(role, self.columns))
        }

    def read(self, roles: Sequence[str]) -> dict[str, pa.Array]:
        """A column for each role: the one that is named for it, or else the next."""
        wanted = {role: self.named.get(role) for role in roles}
        table = _choose(self._first, Roles(columns=wanted, text=self._roles.text))
        for role in table.by_position:
            if (name := table.columns[role]) in self.named.values():
                raise InputError(
                    f"{self.pattern}: by its name, {name!r} does not hold the {role}, and no other "
                    f"column does. Give a column named {role}."
                )
        options = replace(table.options, hints=self._roles.hints)
        plan = plan_reading(self._run, self._files, options).plan()
        blocks = [block for work in plan for block in read_work(options, work)]
        if not blocks:
            raise InputError(f"{self.pattern} has no rows. Check the path.")
        return {
            role: join_ids(block.ids(table.columns[role]) for block in blocks) for role in roles
        }

    def numbers(self, ids: pa.Array, known: pa.Array, owner: str, node_type: str) -> np.ndarray:
        """The place of each id among the nodes of a type that `owner` has."""
        numbers = number_ids(ids, known).astype(np.int64)
        if len(lost := np.flatnonzero(numbers < 0)):
            raise InputError(
                f"{self.pattern}, row {lost[0] + 1}: {owner} has no {node_type} "
                f"{ids[lost[0]].as_py()!r}. Remove it, or sweep on data that has it."
            )
        return numbers
