"""Files whose columns play roles, such as an edge's two ends, found by name or by position."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.io.storage import File
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import array_of, as_scalars, as_text
from raydata.formats.files import DataFile, ReadOptions, detect, read_piece
from raydata.formats.ids import as_ids, join_ids
from raydata.formats.options import TextOptions, find_column, match_column
from raydata.formats.reading import Reading, Work, list_data, read_here

#: What headers call the ends of an edge, and its type.
USUAL_NAMES = {
    "source": ("source", "src", "from", "head", "subject", "source_id", "from_id", "node1"),
    "target": ("target", "dst", "to", "tail", "object", "target_id", "to_id", "node2"),
    "relation": (
        "relation",
        "rel",
        "predicate",
        "relation_type",
        "edge_type",
        "Polypharmacy Side Effect",
    ),
}


def files_of(pattern: str, run: Ingestion) -> list[File]:
    return [file for files in list_data(pattern, run).values() for file in files]


def column_names(file: File, options: TextOptions, hints: Sequence[str]) -> list[str]:
    wants = ReadOptions(options=options, hints=tuple(hints))
    data = detect(file, wants)
    if data.format == "tfrecord":
        raise InputError(f"{file.uri} is not text, JSON Lines or Parquet. Save it as one of them.")
    if data.dialect:
        return list(data.dialect.columns)
    if (table := next(iter(read_here(data, wants)), None)) is None:
        raise InputError(f"{file.uri} has no rows. Check the path.")
    return list(table.column_names)


def choose_columns(wanted: Mapping[str, str | None], names: list[str], uri: str) -> dict[str, str]:
    """A column for each role: the one asked for, else one of a usual name, else the next free."""
    chosen = {r: find_column(n, names, uri, f"{r}_column") for r, n in wanted.items() if n}
    for role in (role for role in wanted if role not in chosen):
        usual = (match_column(name, names) for name in USUAL_NAMES.get(role, (role,)))
        if name := next((name for name in usual if name and name not in chosen.values()), None):
            chosen[role] = name
    for role in (role for role in wanted if role not in chosen):
        if (name := next((name for name in names if name not in chosen.values()), None)) is None:
            raise InputError(
                f"{uri} has {len(names)} column(s), and none is left for the {role}. "
                f"Give {', '.join(wanted)} on each line, or set `delimiter` under `text`."
            )
        chosen[role] = name
    return chosen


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
        return as_ids(as_scalars(self.complete(name, "an id"), name, self.data.uri))


def read_work(wants: ReadOptions, work: Work) -> Iterator[Block]:
    for piece in work.pieces:
        for table in read_piece(piece, wants, {}):
            if table.num_rows:
                yield Block(piece.data, table)


def plan_reading(
    run: Ingestion, files: list[File], wants: ReadOptions, task_bytes: int | None = None
) -> Reading:
    return Reading(run, {None: files}, wants, task_bytes, receipts=False)


def read_ids(pattern: str, roles: Sequence[str], run: Ingestion) -> dict[str, pa.Array]:
    """A column of ids for each role, from all of the files, in this process."""
    files, options = files_of(pattern, run), TextOptions()
    hints = tuple(name for role in roles for name in USUAL_NAMES.get(role, (role,)))
    try:
        names = column_names(files[0], options, hints)
    except InputError:  # a first row that has none of the usual names is one of ids
        names = column_names(files[0], options := TextOptions(header=False), hints)
    columns = choose_columns(dict.fromkeys(roles), names, files[0].uri)
    only = tuple(columns.values())
    wants = ReadOptions(options=options, only=only, ids=only, hints=hints)
    plan = plan_reading(run, files, wants).plan()
    blocks = [block for work in plan for block in read_work(wants, work)]
    if not blocks:
        raise InputError(f"{pattern} has no rows. Check the path.")
    return {role: join_ids(block.ids(columns[role]) for block in blocks) for role in roles}
