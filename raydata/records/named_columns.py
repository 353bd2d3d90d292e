"""Files whose columns play roles, such as an edge's two ends, found by name or by position."""

from collections.abc import Iterator, Sequence

from raydata.core.io.storage import File
from raydata.core.store.ingestion import Ingestion
from raydata.formats.files import read_range
from raydata.formats.options import ReadOptions
from raydata.records.listing import files_of
from raydata.records.reading import Reading, Work
from raydata.records.roles import (
    RoleColumns,
    Roles,
    choose_columns,
    first_file,
    review_columns,
    usable_columns,
    usual_column,
)
from raydata.records.table import Block

__all__ = ["Roles", "files_of", "first_file", "usable_columns", "usual_column"]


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
