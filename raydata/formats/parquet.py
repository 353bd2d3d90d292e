"""Parquet files by row groups, and Arrow files by record batches, in tables of bounded size."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.io.storage import Reader
from raydata.formats.columns import standardise
from raydata.formats.options import ReadOptions

if TYPE_CHECKING:
    from pyarrow import parquet

MAX_ROW_BYTES = 256 << 20
#: Runs and dictionaries pack far more tightly than compression does.
MAX_EXPANSION = 10_000
_BATCH_BYTES = 8 << 20
_MAX_BATCH_BYTES = 128 << 20
#: Arrow's file format, which is Feather 2; Feather 1; and Arrow's stream format.
ARROW_SIGNATURES = (b"ARROW1\0", b"FEA1", b"\xff\xff\xff\xff")
_PANDAS_INDEX = "__index_level_"


@contextlib.contextmanager
def _open(uri: str, **options: object) -> Iterator["parquet.ParquetFile"]:
    from pyarrow import parquet

    with Reader(uri) as reader:
        try:
            yield parquet.ParquetFile(
                reader,
                buffer_size=1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",  # nanoseconds end in the year 2262
                **options,
            )
        except (pa.ArrowException, OSError) as error:
            raise _damaged(uri, error) from error


def _damaged(uri: str, error: Exception) -> InputError:
    return InputError(f"{uri} is truncated or damaged ({error}). Copy or write the file again.")


def count_row_groups(uri: str) -> int:
    with _open(uri) as file:
        return int(file.num_row_groups)


def parquet_columns(uri: str) -> list[str]:
    with _open(uri) as file:
        return _columns(file.schema_arrow, uri)


def _columns(schema: pa.Schema, uri: str) -> list[str]:
    fields = [field for field in schema if not field.name.startswith(_PANDAS_INDEX)]
    empty = pa.table([pa.nulls(0, field.type) for field in fields], schema=pa.schema(fields))
    maps = [field.name for field in fields if pa.types.is_map(field.type)]
    return [*standardise(empty, uri).column_names, *maps]


def read_parquet(
    uri: str, size: int, request: ReadOptions, start: int, stop: int | None
) -> Iterator[pa.Table]:
    """The row groups [start, stop) of a file of `size` bytes."""
    budget = max(MAX_ROW_BYTES, MAX_EXPANSION * size)
    produced = 0
    with _open(uri) as file:
        names = _needed(file.schema_arrow, request)
        for group in range(file.num_row_groups)[start:stop]:
            rows = _batch_rows(uri, file, group, set(names), budget)
            for batch in file.iter_batches(rows, [group], names, use_threads=False):
                produced += batch.get_total_buffer_size()
                if produced > budget:
                    raise _expands(uri)
                yield _as_table(batch, request)


def _needed(schema: pa.Schema, request: ReadOptions) -> list[str]:
    named = {*request.only, *request.ids, *request.unused}
    return [
        name
        for name in filter(request.may_need, schema.names)
        if name in named or not name.startswith(_PANDAS_INDEX)
    ]


def _as_table(batch: pa.RecordBatch, request: ReadOptions) -> pa.Table:
    """A map that is named whole, as in `drop_columns`, becomes text."""
    table = pa.Table.from_batches([batch])
    named = {*request.only, *request.ids, *request.unused}
    for at, field in enumerate(batch.schema):
        if field.name in named and pa.types.is_map(field.type):
            text = pa.array([str(value) for value in table[at].to_pylist()], pa.string())
            table = table.set_column(at, field.name, text)
    return table


def _batch_rows(
    uri: str, file: "parquet.ParquetFile", group: int, names: set[str], budget: int
) -> int:
    facts = file.metadata.row_group(group)
    rows = max(facts.num_rows, 1)
    certain = 0
    possible = 0
    for number in range(facts.num_columns):
        chunk = facts.column(number)
        path = chunk.path_in_schema
        if path in names or path.partition(".")[0] in names:
            least = max(chunk.total_uncompressed_size, 4 * chunk.num_values)
            certain += least
            longest = _longest_value(uri, file, group, number, chunk)
            possible += max(least, chunk.num_values * longest)
    if certain > min(budget, MAX_ROW_BYTES * rows) or possible > budget * rows:
        raise _expands(uri)
    usual = rows * _BATCH_BYTES // max(facts.total_byte_size, 1)
    safe = rows * _MAX_BATCH_BYTES // max(possible, 1)
    return max(min(usual, safe, 1 << 16), 1)


def _longest_value(
    uri: str,
    file: "parquet.ParquetFile",
    group: int,
    number: int,
    chunk: "parquet.ColumnChunkMetaData",
) -> int:
    """At most how many bytes a value has that takes no room of its own in the file."""
    leaf = file.schema.column(number)
    if leaf.physical_type != "BYTE_ARRAY":
        return int(leaf.length or 0)
    if not chunk.has_dictionary_page:
        return 0
    if chunk.num_values * chunk.total_uncompressed_size < _MAX_BATCH_BYTES // 16:
        return int(chunk.total_uncompressed_size)
    with _open(uri, metadata=file.metadata, read_dictionary=[number]) as encoded:
        for batch in encoded.reader.iter_batches(1024, [group], [number], use_threads=False):
            values = batch.column(0)
            while pa.types.is_nested(values.type):
                values = values.field(0) if pa.types.is_struct(values.type) else values.values
            if not pa.types.is_dictionary(values.type):
                return 0
            if len(values.dictionary):
                return int(pc.max(pc.binary_length(values.dictionary)).as_py())
    return 0


def _expands(uri: str) -> InputError:
    return InputError(
        f"{uri} expands more than {MAX_EXPANSION:,} times, or has rows of more than "
        f"{MAX_ROW_BYTES >> 20} MiB. If it really is data, write smaller rows, without "
        "dictionaries or compression."
    )


class _ArrowFile(NamedTuple):
    schema: pa.Schema
    #: How many parts a reader can start at. A stream has one.
    parts: int
    read_part: Callable[[int], Iterable[pa.RecordBatch]]


@contextlib.contextmanager
def _open_arrow(uri: str) -> Iterator[_ArrowFile]:
    with Reader(uri) as reader:
        try:
            magic = reader.read_at(0, 4)
            if magic == b"ARRO":
                file = pa.ipc.open_file(reader)
                yield _ArrowFile(
                    file.schema, file.num_record_batches, lambda at: [file.get_batch(at)]
                )
            elif magic == b"FEA1":
                from pyarrow import feather

                table = feather.read_table(pa.BufferReader(reader.read()))
                yield _ArrowFile(table.schema, 1, lambda _: table.to_batches())
            else:
                stream = pa.ipc.open_stream(reader)
                yield _ArrowFile(stream.schema, 1, lambda _: stream)
        except (pa.ArrowException, OSError) as error:
            raise _damaged(uri, error) from error


def count_arrow_parts(uri: str) -> int:
    with _open_arrow(uri) as file:
        return file.parts


def arrow_columns(uri: str) -> list[str]:
    with _open_arrow(uri) as file:
        return _columns(file.schema, uri)


def read_arrow(
    uri: str, size: int, request: ReadOptions, start: int, stop: int | None
) -> Iterator[pa.Table]:
    """The parts [start, stop) of a file of `size` bytes."""
    budget = max(MAX_ROW_BYTES, MAX_EXPANSION * size)
    produced = 0
    with _open_arrow(uri) as file:
        names = set(_needed(file.schema, request))
        places = [at for at, name in enumerate(file.schema.names) if name in names]
        for part in range(file.parts)[start:stop]:
            for whole_batch in file.read_part(part):
                batch = whole_batch.select(places)
                batch.validate(full=True)  # Arrow trusts a file's offsets
                batch_bytes = batch.get_total_buffer_size()
                produced += batch_bytes
                if produced > budget:
                    raise _expands(uri)
                rows = min(batch.num_rows * _BATCH_BYTES // max(batch_bytes, 1), 1 << 16) or 1
                for first in range(0, batch.num_rows, rows):
                    yield _as_table(batch.slice(first, rows), request)
