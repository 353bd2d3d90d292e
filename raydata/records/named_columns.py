"""Files whose columns play roles, such as an edge's two ends, found by name or by position."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.io.storage import File
from raydata.core.store.ingestion import Ingestion
from raydata.formats.files import read_range
from raydata.formats.options import ReadOptions, TextOptions, match_column
from raydata.records.listing import files_of
from raydata.records.reading import Reading, Work
from raydata.records.roles import (
    USUAL_NAMES,
    RoleColumns,
    Roles,
    choose_columns,
    first_file,
    review_columns,
    usable_columns,
    usual_column,
)
from raydata.records.table import Block
from raydata.records.vocabulary import join_ids, number_ids

__all__ = ["IdFiles", "Roles", "files_of", "first_file", "usable_columns", "usual_column"]


def plan_table(run: Ingestion, files: Sequence[File], roles: Roles) -> tuple[RoleColumns, Reading]:
    """Give each role a column. The summary gets what was guessed, and what is left unused."""
    table = choose_columns(first_file(files, roles), roles)
    reading = plan_reading(run, list(files), table.options)
    review_columns(run, table, roles, reading.unread_columns())
    return table, reading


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
        table = choose_columns(self._first, Roles(columns=wanted, text=self._roles.text))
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
