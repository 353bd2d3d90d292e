"""Row stores: tables cut into chunks of a few megabytes, and rows gathered back from them."""

import base64
import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.order.splits import SPLITS
from raydata.core.store.shards import Shard, Shards

if TYPE_CHECKING:
    import ray.data

CHUNK_BYTES = 4 << 20
#: More than a rank's lanes touch at one time.
_MAPPED_CHUNKS = 384


class Chunk(TypedDict):
    file: Shard
    rows: int


class ChunkWriter:
    """Takes tables of any size, and holds at most about one chunk of them."""

    def __init__(self, shards: Shards, max_rows: int | None = None) -> None:
        self._shards, self._max_rows = shards, max_rows
        self._pending: list[pa.Table] = []
        self._chunks: list[Chunk] = []
        self._schema = pa.schema([])

    def add(self, table: pa.Table) -> None:
        self._schema = merge_schemas([self._schema, table.schema])
        if not table.num_rows:
            return
        self._pending.append(table)
        rows = sum(part.num_rows for part in self._pending)
        size = sum(part.nbytes for part in self._pending)
        limit = min(max(rows * CHUNK_BYTES // max(size, 1), 1), self._max_rows or 1 << 20)
        if rows >= limit:
            self._write(limit, rows - rows % limit)

    def _write(self, limit: int, rows: int) -> None:
        table = pa.concat_tables(conform(part, self._schema) for part in self._pending)
        for start in range(0, rows, limit):
            part = table.slice(start, limit)
            self._chunks.append(Chunk(file=self._shards.put_table(part), rows=part.num_rows))
        self._pending = [table.slice(rows)] if rows < table.num_rows else []

    def finish(self) -> dict[str, Any]:
        if rows := sum(part.num_rows for part in self._pending):
            self._write(rows, rows)
        return {"chunks": self._chunks, "schema": encode_schema(self._schema)}


def join_written(parts: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """What several writers finished with, as if one had written it all."""
    parts = list(parts)
    schema = merge_schemas(map(decode_schema, dict.fromkeys(part["schema"] for part in parts)))
    chunks = [chunk for part in parts for chunk in part["chunks"]]
    return {"chunks": chunks, "schema": encode_schema(schema)}


def join_splits(parts: Iterable[dict[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """The same for each split that has rows. All get one schema."""
    parts = list(parts)
    schema = join_written(written for part in parts for written in part.values())["schema"]
    joined = {s: join_written(part[s] for part in parts if s in part) for s in SPLITS}
    return {s: written | {"schema": schema} for s, written in joined.items() if written["chunks"]}


def count_rows(written: dict[str, Any]) -> int:
    return sum(chunk["rows"] for chunk in written["chunks"])


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.remove_metadata().serialize()).decode()


def decode_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def merge_types(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """The narrowest type that holds the values of both, if there is one."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if pa.types.is_large_list(first) and pa.types.is_large_list(second):
        values = merge_types(first.value_type, second.value_type)
        return None if values is None else pa.large_list(values)
    if all(map(pa.types.is_integer, (first, second))):
        return pa.int64()
    if all(pa.types.is_integer(t) or pa.types.is_floating(t) for t in (first, second)):
        return pa.float64()
    return None


def merge_schemas(schemas: Iterable[pa.Schema]) -> pa.Schema:
    types: dict[str, pa.DataType] = {}
    for schema in schemas:
        for field in schema:
            if (merged := merge_types(types.get(field.name, field.type), field.type)) is None:
                raise InputError(
                    f"{field.name!r} is {types[field.name]} in some rows and {field.type} in "
                    "others. Write it in one way, or leave it out."
                )
            types[field.name] = merged
    return pa.schema(types.items())


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """`table` with the columns of `schema`. Those that it never saw are null."""
    if table.schema == schema:
        return table
    columns = [
        table[field.name].cast(field.type, safe=False)
        if field.name in table.column_names
        else pa.nulls(table.num_rows, field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)


class ChunkReader:
    def __init__(self, shards: Shards, written: dict[str, Any]) -> None:
        self._shards, self._chunks = shards, written["chunks"]
        self.schema = decode_schema(written["schema"])
        self.rows = np.array([chunk["rows"] for chunk in self._chunks], np.int64)
        self._mapped = functools.lru_cache(_MAPPED_CHUNKS)(self._map)

    def _map(self, number: int) -> pa.Table:
        return self._shards.table(self._chunks[number]["file"])

    def take(self, chunks: np.ndarray, rows: np.ndarray) -> pa.Table:
        """The rows in the order asked for, with one gather for each chunk."""
        if not len(rows):
            return self.schema.empty_table()
        order = np.argsort(chunks, kind="stable")
        numbers, starts = np.unique(chunks[order], return_index=True)
        sorted_rows, bounds = pa.array(rows[order]), [*starts.tolist(), len(rows)]
        parts = [
            conform(self._mapped(number).take(sorted_rows[start:stop]), self.schema)
            for number, start, stop in zip(numbers.tolist(), bounds, bounds[1:], strict=False)
        ]
        table = pa.concat_tables(parts).combine_chunks()
        return table.take(np.argsort(order)) if len(parts) > 1 else table

    def tables(self, numbers: Sequence[int] | None = None) -> Iterable[pa.Table]:
        for number in range(len(self._chunks)) if numbers is None else numbers:
            yield conform(self._map(number), self.schema)


def to_dataset(shards: Shards, written: dict[str, Any], finish: Any = None) -> "ray.data.Dataset":
    """The chunks as a dataset, each passed through `finish`."""
    import ray.data

    def read(block: dict[str, np.ndarray]) -> Iterable[pa.Table]:
        tables = ChunkReader(shards, written).tables(block["id"].tolist())
        yield from map(finish, tables) if finish else tables

    count = len(written["chunks"])
    return ray.data.range(count, override_num_blocks=min(count, 1024)).map_batches(read)
