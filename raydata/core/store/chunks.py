"""Row stores: tables cut into chunks of a few megabytes, and rows gathered back from them."""

import base64
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NotRequired, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.io import node_cache
from raydata.core.order.hashing import digest
from raydata.core.order.positions import SPLITS
from raydata.core.store.additions import GrownChunk
from raydata.core.store.mapped import MappedChunks, OpenChunks
from raydata.core.store.shards import Shard, Shards, encode_table

if TYPE_CHECKING:
    import ray.data

CHUNK_BYTES = 4 << 20


class Chunk(TypedDict):
    file: Shard
    rows: int
    #: What was added to its lists since, and the column whose order those keep.
    additions: NotRequired[list[Shard]]
    sorted_by: NotRequired[str | None]


class Written(TypedDict):
    """A table in a store."""

    chunks: list[Chunk]
    #: From `encode_schema`. A chunk may have fewer columns, and narrower ones.
    schema: str


class ChunkWriter:
    """Takes tables of any size, and holds at most about one chunk of them."""

    def __init__(self, shards: Shards, max_rows: int | None = None) -> None:
        self._shards = shards
        self._max_rows = max_rows or 1 << 20
        self._chunks: list[Chunk] = []
        self._schema = pa.schema([])
        self._pending: list[pa.Table] = []
        self._rows = self._bytes = 0

    def add(self, table: pa.Table) -> None:
        if table.schema != self._schema:
            self._schema = merge_schemas([self._schema, table.schema])
        if not table.num_rows:
            return
        self._hold(table)
        fitting = self._rows * CHUNK_BYTES // max(self._bytes, 1)
        chunk_rows = min(max(fitting, 1), self._max_rows)
        if self._rows >= chunk_rows:
            self._write(chunk_rows)

    def _hold(self, table: pa.Table) -> None:
        self._pending.append(table)
        self._rows += table.num_rows
        self._bytes += table.nbytes

    def _write(self, chunk_rows: int) -> None:
        """Write the full chunks, and hold on to the rest."""
        table = pa.concat_tables(conform(part, self._schema) for part in self._pending)
        self._pending = []
        self._rows = self._bytes = 0
        for start in range(0, table.num_rows, chunk_rows):
            part = table.slice(start, chunk_rows)
            if part.num_rows == chunk_rows:
                self._chunks.append(Chunk(file=self._shards.put_table(part), rows=chunk_rows))
            else:
                self._hold(part)

    def finish(self) -> Written:
        if self._rows:
            self._write(self._rows)
        return Written(chunks=self._chunks, schema=encode_schema(self._schema))


class SplitWriter:
    """A `ChunkWriter` for each split."""

    def __init__(self, shards: Shards, max_rows: int | None) -> None:
        self._writers = defaultdict[str, ChunkWriter](lambda: ChunkWriter(shards, max_rows))

    def add(self, tables: Mapping[str, pa.Table]) -> None:
        for split, table in tables.items():
            self._writers[split].add(table)

    def finish(self) -> dict[str, Written]:
        return {split: writer.finish() for split, writer in self._writers.items()}


def join_splits(parts: Iterable[Mapping[str, Written]]) -> dict[str, Written]:
    """The splits that have rows, as if one writer had written them. All get one schema."""
    chunks: dict[str, list[Chunk]] = {split: [] for split in SPLITS}
    schemas = []
    for part in parts:
        for split, written in part.items():
            chunks[split] += written["chunks"]
            schemas.append(written["schema"])
    schema = encode_schema(merge_schemas(map(decode_schema, dict.fromkeys(schemas))))
    return {split: Written(chunks=files, schema=schema) for split, files in chunks.items() if files}


def count_rows(splits: Mapping[str, Written]) -> dict[str, int]:
    return {
        split: sum(chunk["rows"] for chunk in written["chunks"])
        for split, written in splits.items()
    }


def only_columns(written: Written, names: Collection[str]) -> Written:
    """The same rows, for a reader that needs no other columns."""
    fields = [field for field in decode_schema(written["schema"]) if field.name in names]
    return Written(chunks=written["chunks"], schema=encode_schema(pa.schema(fields)))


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
            merged = merge_types(types.get(field.name, field.type), field.type)
            if merged is None:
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
    present = dict(zip(table.column_names, table.columns, strict=True))
    columns = []
    for field in schema:
        column = present[field.name] if field.name in present else pa.nulls(len(table), field.type)
        # Arrow spoils lists of nulls even by a cast to their own type.
        columns.append(column if column.type == field.type else column.cast(field.type, safe=False))
    return pa.Table.from_arrays(columns, schema=schema)


def files_of_chunk(chunk: Chunk) -> list[Shard]:
    return [chunk["file"], *chunk.get("additions", [])]


def _read_chunk(shards: Shards, chunk: Chunk, names: Collection[str] | None = None) -> pa.Table:
    """With at least the columns that are named."""
    if "additions" not in chunk:
        return shards.table(chunk["file"])
    return GrownChunk.open(shards, files_of_chunk(chunk)).merged(chunk["sorted_by"], names)


def map_chunk(shards: Shards, chunk: Chunk) -> pa.Table:
    """For a reader that holds many. Each node merges a chunk once, and then maps its copy."""
    if "additions" not in chunk:
        return shards.table(chunk["file"])
    data = node_cache.made_once(digest(chunk), lambda: encode_table(_read_chunk(shards, chunk)))
    return pa.ipc.open_file(data).read_all()


class ChunkReader:
    def __init__(self, shards: Shards, written: Written) -> None:
        self._shards = shards
        self._chunks = written["chunks"]
        self.schema = decode_schema(written["schema"])
        self.rows = np.array([chunk["rows"] for chunk in written["chunks"]], np.int64)

    @functools.cached_property
    def mapped(self) -> MappedChunks:
        shards = self._shards
        chunks = self._chunks
        opened = OpenChunks(shards.root, lambda number: map_chunk(shards, chunks[number]))
        return MappedChunks(opened, self.rows, self.schema)

    def take(
        self, chunks: np.ndarray, rows: np.ndarray, schema: pa.Schema | None = None
    ) -> pa.Table:
        """The rows in the order asked for. A `schema` leaves out some of the columns."""
        schema = schema or self.schema
        if not len(rows):
            return schema.empty_table()
        tables = []
        is_in_part = []
        for part in self.mapped.map(chunks):
            tables.append(conform(self.mapped.take(part, rows, schema.names), schema))
            is_in_part.append(part.slots >= 0)
        if len(tables) == 1:
            return tables[0]
        order = np.concatenate([np.flatnonzero(flags) for flags in is_in_part])
        return pa.concat_tables(tables).combine_chunks().take(np.argsort(order))

    def head(self, count: int) -> pa.Table:
        chunks = int(np.searchsorted(np.cumsum(self.rows), count)) + 1
        return pa.concat_tables(self.tables(range(min(chunks, len(self.rows))))).slice(0, count)

    def tables(self, numbers: Sequence[int] | None = None) -> Iterable[pa.Table]:
        if numbers is None:
            numbers = range(len(self._chunks))
        for number in numbers:
            chunk = _read_chunk(self._shards, self._chunks[number], self.schema.names)
            yield conform(chunk, self.schema)


def to_dataset(
    shards: Shards, written: Written, finish: Callable[[pa.Table], pa.Table] | None = None
) -> "ray.data.Dataset":
    """The chunks as a dataset, each passed through `finish`."""
    import ray.data

    def read(block: dict[str, np.ndarray]) -> Iterable[pa.Table]:
        tables = ChunkReader(shards, written).tables(block["id"].tolist())
        yield from map(finish, tables) if finish else tables

    count = len(written["chunks"])
    return ray.data.range(count, override_num_blocks=min(count, 1024)).map_batches(read)
