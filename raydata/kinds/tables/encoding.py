"""Raw rows as what a model takes."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.order.hashing import below
from raydata.core.store.chunks import ChunkReader, Written
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards
from raydata.formats.columns import (
    TEXT,
    array_of,
    hash_ids,
    ids_as_text,
    in_standard_type,
    narrow_ids,
)
from raydata.formats.options import match_column
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.preprocessing import Preprocessing, Step, numbers_of
from raydata.records.numbering import put_ids, read_ids
from raydata.records.table import require_exact_ids
from raydata.records.vocabulary import (
    Vocabulary,
    as_ids,
    distinct_ids,
    is_declared,
    is_no_id,
    require_ids,
)

#: A task looks up this many rows at once, since each lookup first hashes the whole vocabulary.
_TASK_ROWS = 1 << 20


class IdStep(TypedDict):
    column: str
    #: The rows that its embedding needs. The first is for ids that are missing or unknown.
    count: int
    #: A column `id`, whose rows are numbered from 1. Without it, ids are hashed.
    vocabulary: Shard | None


class Target(TypedDict):
    task: str
    #: Integers, sorted, or text in the order of its numbers. Regression has none.
    classes: list[Any]
    #: The class of each stored target that is spelled otherwise.
    spellings: NotRequired[dict[str, str]]


class Notation(TypedDict):
    """How the training files wrote their numbers and dates. New rows are read in the same way."""

    #: The options under `text` that their values proved.
    options: dict[str, Any]
    #: The sign, such as %, of each column that has one.
    units: dict[str, str]


class TableContent(TypedDict):
    """What a table's manifest holds. Loader states depend on a hash of it."""

    #: The raw rows.
    splits: dict[str, Written]
    preprocessing: list[Step]
    #: Held in memory only: that of an earlier version, with which a run goes on.
    of_run: NotRequired[list[Step]]
    target: Target
    notation: NotRequired[Notation]
    ids: NotRequired[list[IdStep]]
    #: The same rows as `TableRecords`. Up to format version 1, only a table with ids has them.
    encoded: NotRequired[dict[str, Written]]


def tidy_ids(column: pa.Array, where: str) -> pa.Array:
    """Integers or text."""
    if not pa.types.is_floating(column.type):
        return column
    require_exact_ids(column.to_numpy(zero_copy_only=False), where)
    return as_ids(column) if column.null_count < len(column) else pa.nulls(len(column))


def groups_of_chunks(written: Written) -> list[Written]:
    """A split's chunks, in a group for each task."""
    groups = [Written(chunks=[], schema=written["schema"])]
    rows = 0
    for chunk in written["chunks"]:
        if rows >= _TASK_ROWS:
            groups.append(Written(chunks=[], schema=written["schema"]))
            rows = 0
        groups[-1]["chunks"].append(chunk)
        rows += chunk["rows"]
    return groups


def _distinct(names: list[str], shards: Shards, written: Written) -> dict[str, Shard]:
    rows = pa.concat_tables(ChunkReader(shards, written).tables())
    values = {name: as_ids(pc.unique(rows[name]).drop_null()) for name in names}
    return {name: shards.put_table(pa.table({"id": ids})) for name, ids in values.items()}


def check_ids(distinct: pa.Array, name: str, config: TableConfig) -> None:
    require_ids(distinct, name, config.text, lambda _: f"{config.path}, column {name!r}")


def fit_ids(
    config: TableConfig, train: Written, earlier: Mapping[str, Shard], run: Ingestion
) -> list[IdStep]:
    """The `earlier` vocabularies keep their numbers."""
    listed = [name for name, how in config.id_columns.items() if how == "vocabulary"]
    tasks = [Task([listed, group], group) for group in groups_of_chunks(train)] if listed else []
    work = functools.partial(_distinct, listed)
    results = run.map("collect ids", work, tasks, version=1, group="vocabulary", runner="tasks")
    steps = []
    for name, how in config.id_columns.items():
        if how != "vocabulary":
            steps.append(IdStep(column=name, count=how + 1, vocabulary=None))
            continue
        parts = (array_of(run.shards.table(result[name]), "id") for result in results)
        ids = distinct_ids(parts)
        if not is_declared(name, config.text):  # so NULL is unknown, and gets the number 0
            ids = ids.filter(pc.invert(is_no_id(ids, config.text)))
        check_ids(ids, name, config)
        fitted = Vocabulary.fit([narrow_ids(ids)])
        if not len(fitted):
            raise InputError(f"{name!r} is empty in train. Remove it from `id_columns`.")
        if name in earlier:
            fitted = read_ids(run.shards, earlier[name]).extend(fitted)
        file = put_ids(run.shards, fitted)
        steps.append(IdStep(column=name, count=len(fitted) + 1, vocabulary=file))
    return steps


@dataclass(frozen=True)
class IdEncoding:
    shards: Shards
    steps: Sequence[IdStep]

    def vocabulary(self, step: IdStep) -> Vocabulary:
        assert step["vocabulary"] is not None
        return Vocabulary(array_of(self.shards.table(step["vocabulary"]), "id"))

    def columns_in(self, names: Sequence[str]) -> Iterable[str]:
        for step in self.steps:
            if (name := match_column(step["column"], names)) is None:
                raise InputError(f"The rows lack the column {step['column']!r}. Add it.")
            yield name

    def __call__(self, table: pa.Table) -> np.ndarray:
        """int64 `[rows, columns]`, with 0 for an id that is missing or unknown."""
        numbers = np.zeros((table.num_rows, len(self.steps)), np.int64)
        for at, name in enumerate(self.columns_in(table.column_names)):
            step = self.steps[at]
            column = tidy_ids(in_standard_type(array_of(table, name)), repr(name))
            present = column.is_valid().to_numpy(zero_copy_only=False)
            ids = as_ids(column.drop_null())
            if step["vocabulary"] is None:
                numbers[present, at] = 1 + below(hash_ids(ids), step["count"] - 1)
            else:
                numbers[present, at] = 1 + self.vocabulary(step).numbers(ids)
        return numbers


@dataclass(frozen=True)
class Encoding:
    preprocessing: Preprocessing
    ids: IdEncoding
    target_column: str
    target: Target

    def inputs(self, rows: pa.Table) -> dict[str, np.ndarray]:
        ids = {"ids": self.ids(rows)} if self.ids.steps else {}
        return {"features": self.preprocessing(rows), **ids}

    def targets(self, rows: pa.Table) -> np.ndarray:
        column = array_of(rows, self.target_column)
        classes = self.target["classes"]
        if self.target["task"] == "regression":
            return numbers_of(column)[:, 0].astype(np.float32)
        if isinstance(classes[0], str):
            others = self.target.get("spellings", {})
            column = pc.index_in(ids_as_text(column), pa.array([*classes, *others], TEXT))
            if others:
                numbers = [*range(len(classes)), *map(classes.index, others.values())]
                column = pa.array(numbers).take(column)
        return np.asarray(column.cast(pa.int64()).to_numpy())
