"""Columns of ids as numbers for embeddings: by a vocabulary, or by a hash."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.order.hashing import below
from raydata.core.store.chunks import ChunkReader, Written
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards
from raydata.formats.columns import array_of, hash_ids
from raydata.formats.options import match_column
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.content import IdStep
from raydata.records.table import require_exact_ids
from raydata.records.vocabulary import as_ids, distinct_ids, merge_spellings, number_ids

#: A task looks up this many rows at once, since each lookup first hashes the whole vocabulary.
_TASK_ROWS = 1 << 20


def tidy_ids(column: pa.Array, where: str) -> pa.Array:
    """Integers or text."""
    if not pa.types.is_floating(column.type):
        return column
    require_exact_ids(column.to_numpy(zero_copy_only=False), where)
    return as_ids(column) if column.null_count < len(column) else pa.nulls(len(column))


def groups_of_chunks(written: Written) -> list[Written]:
    groups = [Written(chunks=[], schema=written["schema"])]
    rows = 0
    for chunk in written["chunks"]:
        if rows >= _TASK_ROWS:
            groups = [*groups, Written(chunks=[], schema=written["schema"])]
            rows = 0
        groups[-1]["chunks"].append(chunk)
        rows += chunk["rows"]
    return groups


def _distinct(names: list[str], shards: Shards, written: Written) -> dict[str, Shard]:
    rows = pa.concat_tables(ChunkReader(shards, written).tables())
    values = {name: as_ids(pc.unique(rows[name]).drop_null()) for name in names}
    return {name: shards.put_table(pa.table({"id": ids})) for name, ids in values.items()}


def fit_ids(config: TableConfig, train: Written, run: Ingestion) -> list[IdStep]:
    listed = [name for name, how in config.id_columns.items() if how == "vocabulary"]
    tasks = [Task([listed, group], group) for group in groups_of_chunks(train)] if listed else []
    work = functools.partial(_distinct, listed)
    found = run.map("collect ids", work, tasks, version=1, group="vocabulary", runner="tasks")
    steps = []
    for name, how in config.id_columns.items():
        if how != "vocabulary":
            steps.append(IdStep(column=name, count=how + 1, vocabulary=None))
            continue
        parts = (array_of(run.shards.table(own[name]), "id") for own in found)
        ids = merge_spellings(distinct_ids(parts))
        if not len(ids):
            raise InputError(f"{name!r} is empty in train. Remove it from `id_columns`.")
        file = run.shards.put_table(pa.table({"id": ids}))
        steps.append(IdStep(column=name, count=len(ids) + 1, vocabulary=file))
    return steps


@dataclass(frozen=True)
class IdEncoding:
    shards: Shards
    steps: Sequence[IdStep]

    def vocabulary(self, step: IdStep) -> pa.Array:
        assert step["vocabulary"] is not None
        return array_of(self.shards.table(step["vocabulary"]), "id")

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
            column = tidy_ids(array_of(table, name), repr(name))
            present = column.is_valid().to_numpy(zero_copy_only=False)
            ids = as_ids(column.drop_null())
            if step["vocabulary"] is None:
                numbers[present, at] = 1 + below(hash_ids(ids), step["count"] - 1)
            else:
                numbers[present, at] = 1 + number_ids(ids, self.vocabulary(step))
        return numbers
