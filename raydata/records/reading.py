"""Many files of records as balanced tasks, with column types that are the same in all of them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raydata.core.io.storage import File
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shards
from raydata.formats.files import DataFile, FileRange
from raydata.formats.options import ReadOptions
from raydata.records.table import RoleTable

#: The tables of one task, each with the file that it came from.
Tables = Iterator[tuple[DataFile, pa.Table]]


@dataclass(frozen=True)
class Work:
    """One task's ranges, which are all of one group: a split, say."""

    group: Any
    ranges: tuple[FileRange, ...]


class Reading(RoleTable):
    def __init__(
        self,
        run: Ingestion,
        groups: dict[Any, list[File]],
        request: ReadOptions,
        task_bytes: int | None = None,
        receipts: bool = True,
        apart: bool = False,
    ) -> None:
        super().__init__(
            run, groups, request, task_bytes=task_bytes, receipts=receipts, apart=apart
        )
        self.request = request

    def plan(self) -> list[Work]:
        return [Work(part.group, part.ranges) for part in self.parts()]

    def map(self, stage: str, function: Any, key: Any, **how: Any) -> Any:
        return RoleTable.map(self, stage, functools.partial(_on_tables, function), key, **how)


def _on_tables(function: Any, shards: Shards, group: Any, blocks: Any) -> Any:
    return function(shards, group, ((block.data, block.table) for block in blocks))
