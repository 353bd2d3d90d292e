"""Which format a file is in, and how to read any piece of it as Arrow tables."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.io.storage import File, Reader
from raydata.formats.columns import array_of, standardise
from raydata.formats.delimited import read_rows
from raydata.formats.dialect import UNIT_SEPARATOR, Dialect, sniff
from raydata.formats.histories import read_histories
from raydata.formats.json_lines import read_json_lines
from raydata.formats.options import SPACES, TextOptions, match_column
from raydata.formats.streams import detect_compression, estimate_size, read_blocks
from raydata.formats.text import TextFile
from raydata.formats.values import convert

Format = Literal["tfrecord", "parquet", "jsonl", "delimited", "histories"]

# Each piece of a compressed file has to decompress, and discard, all that comes before it.
_MAX_COMPRESSED_PIECES = 4
_PARQUET_BATCH_BYTES = 8 << 20


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What a data kind knows about the files that it is about to read."""

    options: TextOptions
    format: Format | None = None
    #: The columns to read, if not all; and those to leave out.
    only: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    #: Columns of ids, which are read as text whatever they look like.
    ids: tuple[str, ...] = ()
    #: Other names that a header is likely to hold.
    hints: tuple[str, ...] = ()
    #: The names of the user and the items, if `user item item ...` text is expected.
    history_fields: tuple[str, str] | None = None

    def keep(self, names: Sequence[str]) -> list[str]:
        only = {match_column(name, names) for name in self.only} if self.only else set(names)
        only -= {match_column(name, names) for name in self.without}
        return [name for name in names if name in only]

    def declared(self, names: Sequence[str]) -> dict[str, Any]:
        types = dict.fromkeys(self.ids, "text") | self.options.types
        return {c: kind for name, kind in types.items() if (c := match_column(name, names))}


@dataclass(frozen=True)
class DataFile:
    file: File
    format: Format
    compression: str | None = None
    text: TextFile | None = None
    dialect: Dialect | None = None
    #: For delimited text, how each wanted column is read.
    readings: Mapping[str, str] = field(default_factory=dict)

    @property
    def uri(self) -> str:
        return self.file.uri

    def describe(self) -> dict[str, Any]:
        found = {"format": self.format, "compression": self.compression}
        return found | (self.dialect.describe() | {"types": self.readings} if self.dialect else {})

    def place(self, column: str, value: Any) -> str:
        """The file, and in text also the line where `column` first has `value`."""
        if self.dialect and column in self.dialect.fields:
            return self.dialect.place(column, "" if value is None else str(value))
        return f"{self.uri}, column {column!r}"


@dataclass(frozen=True)
class FileRange:
    """Uncompressed bytes [start, stop) of a file; of a Parquet file, those row groups."""

    data: DataFile
    start: int
    stop: int | None
    #: Its share of the file's size.
    weight: int

    @property
    def key(self) -> Any:
        return [self.data.file, self.start, self.stop, self.data.format, dict(self.data.readings)]


def detect(file: File, wants: ReadOptions) -> DataFile:
    """Recognise a file by its content."""
    with Reader(file.uri) as reader:
        raw = reader.read(4096)
    # A record's length may look like the start of gzip or zlib, but its high bytes are zero.
    framed = len(raw) >= 12 and raw[4:8] == bytes(4) and _has_record_header(raw)
    compression = None if framed else detect_compression(raw)
    head = next(read_blocks(file.uri, compression, block_bytes=4096), b"") if compression else raw
    kind = wants.format
    if kind is None and raw.startswith(b"PAR1"):
        kind = "parquet"
    elif kind is None and (head[5:8] == bytes(3) or not head):
        kind = "tfrecord"
    if kind in ("parquet", "tfrecord"):
        return DataFile(file, kind, compression)
    text = TextFile.open(file.uri, wants.options.encoding)
    opening = next((line.strip() for _, line in text.lines() if line.strip()), "")
    if kind == "jsonl" or (kind is None and opening.startswith("{")):
        return DataFile(file, "jsonl", compression, text)
    if kind is None and opening.startswith("[") and opening[1:].lstrip()[:1] in ("", "{"):
        raise InputError(f"{file.uri} is one JSON array. Write one object on each line.")
    if kind == "histories" or (kind is None and _holds_histories(text, wants)):
        if wants.history_fields is None:
            raise InputError(f"{file.uri}: `format: histories` is for the `sequences` kind.")
        return DataFile(file, "histories", compression, text)
    dialect = sniff(
        file.uri, wants.options, (*wants.only, *wants.without, *wants.ids, *wants.hints)
    )
    return DataFile(file, "delimited", compression, text, dialect)


def _has_record_header(raw: bytes) -> bool:
    if detect_compression(raw) is None:
        return True
    import numpy as np

    from raydata.formats.tfrecord_kernels import find_header

    return bool(find_header(np.frombuffer(bytearray(raw[:12]), np.uint8), 0) == 0)


def _holds_histories(text: TextFile, wants: ReadOptions) -> bool:
    if wants.history_fields is None or wants.options.columns:
        return False
    try:
        dialect = sniff(text.uri, wants.options, wants.history_fields)
    except InputError:
        return True
    return dialect.header is None or dialect.delimiter in (SPACES, UNIT_SEPARATOR)


def cut(data: DataFile, piece_bytes: int) -> list[FileRange]:
    """Pieces of about `piece_bytes` of the file."""
    size = data.file.size
    count = max(1, round(size / piece_bytes))
    if data.text and (not data.text.splittable or (data.dialect and data.dialect.multiline)):
        count = 1
    extent = size
    if count > 1 and data.format == "parquet":
        with Reader(data.uri) as reader:
            extent = _open_parquet(reader).num_row_groups
        count = max(1, min(count, extent))
    elif count > 1 and data.compression:
        extent, count = (
            estimate_size(data.uri, data.compression),
            min(count, _MAX_COMPRESSED_PIECES),
        )
    starts = [extent * number // count for number in range(count)]
    if count > 1 and data.dialect:  # the first piece must hold all that lies above the data
        lines = zip(range(data.dialect.lines_before_data), data.dialect.file.lines(), strict=False)
        above = sum(len(line.encode()) + 5 for _, (_, line) in lines)
        starts = [start for start in starts if start == 0 or start > above]
    stops: list[int | None] = [*starts[1:], None]
    return [FileRange(data, *ends, size // len(starts)) for ends in zip(starts, stops, strict=True)]


def read_piece(piece: FileRange, wants: ReadOptions, notes: dict[str, Any]) -> Iterator[pa.Table]:
    """Tables of the wanted columns. `notes` gets what the caller checks across pieces."""
    data, bounds = piece.data, (piece.start, piece.stop)
    if data.format == "tfrecord":
        from raydata.formats.tfrecord import TFRecordReader

        records = TFRecordReader(
            data.uri, data.compression, *bounds, lambda n: bool(wants.keep([n]))
        )
        yield from records
        notes["joints"] = [records.first, records.end]
        return
    if data.format == "parquet":
        tables = _read_parquet(piece, wants)
    elif data.dialect is not None:
        tables = _read_typed(piece, data.dialect, wants)
    else:
        assert data.text is not None
        if data.format == "histories" and wants.history_fields:
            tables = read_histories(data.text, *wants.history_fields, *bounds)
        else:
            tables = read_json_lines(data.text, *bounds)
    for table in tables:
        table = standardise(table, data.uri)
        yield table if data.dialect else table.select(wants.keep(table.column_names))


def _read_typed(piece: FileRange, dialect: Dialect, wants: ReadOptions) -> Iterator[pa.Table]:
    if not piece.data.readings:  # a table without columns would pass for one without rows
        raise InputError(
            f"{piece.data.uri} has the columns {', '.join(dialect.columns)}, and none of "
            f"{', '.join(wants.only)}. Name the columns alike in every file, or leave this one out."
        )
    declared = wants.declared(dialect.columns)
    for table in read_rows(dialect, piece.start, piece.stop, Counter()):
        yield pa.table(
            {
                name: convert(array_of(table, name), reading, wants.options, name in declared)
                for name, reading in piece.data.readings.items()
            }
        )


def _open_parquet(reader: Reader) -> Any:
    from pyarrow import parquet

    try:
        return parquet.ParquetFile(
            reader, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
    except (pa.ArrowException, OSError) as error:
        raise _damaged_parquet(reader.uri, error) from None


def _damaged_parquet(uri: str, error: Exception) -> InputError:
    return InputError(f"{uri} is truncated or damaged ({error}). Copy or write the file again.")


def _read_parquet(piece: FileRange, wants: ReadOptions) -> Iterator[pa.Table]:
    with Reader(piece.data.uri) as reader:
        file = _open_parquet(reader)
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        nested = {name.partition(".")[0] for name in wants.only}
        columns = [name for name in names if name in nested or name in wants.keep(names)]
        try:
            for group in range(file.num_row_groups)[piece.start : piece.stop]:
                facts = file.metadata.row_group(group)
                rows = facts.num_rows * _PARQUET_BATCH_BYTES // max(facts.total_byte_size, 1)
                size = min(max(rows, 1), 1 << 16)
                for batch in file.iter_batches(size, [group], columns, use_threads=False):
                    yield pa.Table.from_batches([batch])
        except (pa.ArrowException, OSError) as error:
            raise _damaged_parquet(reader.uri, error) from None


def whole(data: DataFile) -> DataFile:
    """The same file, marked so that it is never cut."""
    assert data.dialect is not None
    return dataclasses.replace(data, dialect=dataclasses.replace(data.dialect, multiline=True))
