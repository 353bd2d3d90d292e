"""What a table's store keeps from one ingest to the next."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

import numpy as np

from raydata.core.order.hashing import digest
from raydata.core.store.chunks import Written, decode_schema
from raydata.core.store.shards import Shard, Shards
from raydata.formats.options import match_column
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.encoding import TableContent
from raydata.kinds.tables.matching import (
    HashedRows,
    TaskRows,
)
from raydata.kinds.tables.numbering import TableNumbers
from raydata.kinds.tables.sample_ids import KeptIds
from raydata.kinds.tables.splitting import TimeCuts

#: What the config still asks for: the same splits, other sizes or another seed, or another rule.
Agreement = Literal["same", "resized", "other"]


class TaskMemory(TypedDict):
    #: Names its rows, with the splits that a new store would give them.
    name: str
    #: As in `TaskRows`, with the splits that they have.
    marks: Shard
    #: How many of each split's chunks are its own.
    chunks: dict[str, int]


class GoneRows(TypedDict):
    """Rows of earlier versions, which keep their splits if they come back."""

    count: int
    #: The arrays `codes`, `units`, `labels` and `sample_ids` of `HashedRows`.
    marks: Shard
    #: The array `hashes` of each column.
    columns: dict[str, Shard]


class TableMemory(TypedDict):
    tasks: list[TaskMemory]
    gone: list[GoneRows]
    cuts: TimeCuts
    numbers: TableNumbers
    sample_ids: KeptIds


@dataclass(frozen=True, kw_only=True)
class EarlierTable:
    """The store's last version."""

    config: TableConfig
    content: TableContent
    #: A release left none.
    memory: TableMemory | None

    @property
    def sample_ids(self) -> KeptIds:
        return self.memory["sample_ids"] if self.memory else {}

    def agreement(self, config: TableConfig, columns: Collection[str]) -> Agreement:
        """An option that names a column is unchanged if that column only has a new name."""
        before = self.config

        def is_same(earlier: Sequence[str | None], now: Sequence[str | None]) -> bool:
            left = [name for name in earlier if name and name not in now]
            still_there = any(match_column(name, list(columns)) for name in left)
            return not still_there and sum(map(bool, earlier)) == sum(map(bool, now))

        is_same_rule = (
            before.split == config.split
            and is_same([before.split_key], [config.split_key])
            and is_same([before.time_column], [config.time_column])
            and is_same(before.split_on, config.split_on)
        )
        if not is_same_rule:
            return "other"
        if config.split == "time":
            is_kept = dataclasses.replace(before.splits, seed=config.split_seed) == config.splits
            return "same" if is_kept else "other"
        return "same" if before.splits == config.splits else "resized"

    def tasks(self) -> list[TaskRows]:
        splits = self.content["splits"]
        if self.memory is None:
            return [TaskRows(splits=splits, marks=None)]
        starts = Counter[str]()
        tasks = []
        for task in self.memory["tasks"]:
            written = {}
            for split, count in task["chunks"].items():
                chunks = splits[split]["chunks"][starts[split] : starts[split] + count]
                written[split] = Written(chunks=chunks, schema=splits[split]["schema"])
            starts.update(task["chunks"])
            tasks.append(TaskRows(splits=written, marks=task["marks"]))
        return tasks


def task_name(task: TaskRows) -> str:
    chunks = {split: rows["chunks"] for split, rows in task["splits"].items() if rows["chunks"]}
    return digest(chunks, task["marks"])


def remember_task(as_new: TaskRows, kept: TaskRows) -> TaskMemory:
    assert kept["marks"] is not None
    chunks = {
        split: len(rows["chunks"]) for split, rows in kept["splits"].items() if rows["chunks"]
    }
    return TaskMemory(name=task_name(as_new), marks=kept["marks"], chunks=chunks)


def stored_columns(
    splits: Mapping[str, Written], target: str, unused: Collection[str]
) -> list[str]:
    names = decode_schema(next(iter(splits.values()))["schema"]).names
    return [name for name in names if name != target and name not in unused]


def read_gone(shards: Shards, gone: GoneRows) -> HashedRows:
    def hashes(file: Shard) -> np.ndarray:
        return shards.arrays(file)["hashes"]

    marks = shards.arrays(gone["marks"])
    columns = {name: functools.partial(hashes, file) for name, file in gone["columns"].items()}
    return HashedRows(
        codes=marks["codes"],
        units=marks["units"],
        labels=marks["labels"],
        columns=columns,
        sample_ids=lambda: marks["sample_ids"],
    )


def put_gone(shards: Shards, parts: Sequence[HashedRows]) -> GoneRows:
    """All parts have the same columns."""
    marks = shards.put_arrays(
        codes=np.concatenate([rows.codes for rows in parts]),
        units=np.concatenate([rows.units for rows in parts]),
        labels=np.concatenate([rows.labels for rows in parts]),
        sample_ids=np.concatenate([rows.sample_ids() for rows in parts]),
    )
    columns = {
        name: shards.put_arrays(hashes=np.concatenate([rows.columns[name]() for rows in parts]))
        for name in parts[0].columns
    }
    return GoneRows(count=sum(map(len, parts)), marks=marks, columns=columns)
