"""Which format a file is in, and how to read any range of it as Arrow tables."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.io import storage
from raydata.core.io.storage import File, Reader
from raydata.formats.arrays import MATRIX_BANNER, MATRIX_COLUMNS, read_matrix
from raydata.formats.columns import array_of, standardise
from raydata.formats.delimited import Oddities, read_histories, read_rows
from raydata.formats.dialect import MAX_LINES_SAMPLED, UNIT_SEPARATOR, Dialect, sniff
from raydata.formats.graph_text import (
    TRIPLE_COLUMNS,
    edge_columns,
    graph_format,
    read_edges,
    read_triples,
)
from raydata.formats.json_files import (
    holds_rows,
    json_columns,
    only_object,
    read_json_array,
    read_json_lines,
)
from raydata.formats.options import SPACES, Format, ReadOptions
from raydata.formats.parquet import (
    ARROW_SIGNATURES,
    arrow_columns,
    count_arrow_parts,
    count_row_groups,
    parquet_columns,
    read_arrow,
    read_parquet,
)
from raydata.formats.streams import detect_compression, estimate_size, read_blocks
from raydata.formats.text import TextFile
from raydata.formats.typed_columns import apply_options
from raydata.formats.values import convert
from raydata.formats.workbooks import is_workbook

# Each range of a compressed file has to decompress, and discard, all that comes before it.
_MAX_COMPRESSED_RANGES = 4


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

    @property
    def partitions(self) -> Mapping[str, object]:
        """The columns that the file's folders give, each with its one value."""
        return getattr(self.file, "partitions", {})

    @property
    def has_schema(self) -> bool:
        """Whether all of its rows have the same columns."""
        return self.dialect is not None or self.format in ("parquet", "arrow")

    @property
    def index_columns(self) -> tuple[str, ...]:
        """Columns of row numbers, which are data only if the user names them."""
        return self.dialect.index_columns if self.dialect else ()

    def describe(self) -> dict[str, Any]:
        facts = {"format": self.format, "compression": self.compression}
        return facts | (self.dialect.describe() | {"types": self.readings} if self.dialect else {})

    def place(self, column: str, value: object) -> str:
        """The file, and in text also the line where `column` first has `value`."""
        if self.dialect and column in self.dialect.fields:
            return self.dialect.place(column, "" if value is None else str(value))
        return f"{self.uri}, column {column!r}"


@dataclass(frozen=True)
class FileRange:
    """Uncompressed bytes [start, stop) of a file; of Parquet or Arrow, those groups of rows."""

    data: DataFile
    start: int
    stop: int | None
    #: Its part of the file's size.
    weight: int
    #: The file in which these bytes were first read, if it has moved or grown since.
    origin: File | None = None

    @property
    def key(self) -> list[object]:
        data = self.data
        partitions = {name: repr(value) for name, value in data.partitions.items()}
        totals = data.dialect and data.dialect.totals
        how = [data.format, data.text and data.text.encoding, data.readings, partitions, totals]
        return [self.origin or data.file, self.start, self.stop, *how]


class RangeFacts(TypedDict, total=False):
    """What reading a range shows, to be checked across ranges. It is JSON, for a task's result."""

    #: The encoded schemas of its tables.
    schemas: list[str]
    #: Of TFRecord, where the first record begins and the last one ends.
    joints: list[int | None]
    #: Of all but delimited text, the members of an `Oddities`.
    oddities: dict[str, Any]


def detect(file: File, request: ReadOptions) -> DataFile:
    """Recognise a file by its content."""
    compression, head = _start_of(file)
    kind = request.format or _binary_format(file, head)
    if kind in ("parquet", "arrow") and compression:
        raise InputError(f"{file.uri} is {kind.title()} inside {compression}. Unpack it.")
    if kind in ("parquet", "arrow", "tfrecord"):
        return DataFile(file, kind, compression)
    text = TextFile.open(file.uri, request.options.encoding, request.options.sheet)
    kind = kind or _text_format(text, request)
    if kind == "histories" and request.history_fields is None:
        raise InputError(f"{file.uri}: `format: histories` is for the `sequences` kind.")
    if kind != "delimited":
        return DataFile(file, kind, compression, text)
    hints = (*request.only, *request.without, *request.ids, *request.unused, *request.hints)
    return DataFile(file, kind, compression, text, sniff(text, request.options, hints))


def detect_records(file: File, request: ReadOptions) -> DataFile | None:
    """The same for a file of records with named fields. Other text is not looked into."""
    _, head = _start_of(file)
    if not head:
        return None
    if _binary_format(file, head) is None:
        text = TextFile.open(file.uri, request.options.encoding, request.options.sheet)
        kind = _text_format(text, request, unpack=False)
        if kind not in ("json", "jsonl"):
            return None
        request = dataclasses.replace(request, format=kind)
    return detect(file, request)


def _start_of(file: File) -> tuple[str | None, bytes]:
    """Its compression, and the first bytes of its content."""
    with Reader(file.uri) as reader:
        raw = reader.read(4096)
        if is_workbook(reader):
            return None, raw[:4]
    # A record's length may look like the start of compressed data, but its high bytes are zero.
    compression = detect_compression(raw)
    if not compression or (raw[4:8] == bytes(4) and _has_record_header(raw)):
        return None, raw
    return compression, next(read_blocks(file.uri, compression, block_bytes=4096), b"")


def _binary_format(file: File, head: bytes) -> Format | None:
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith(ARROW_SIGNATURES) and (head[:4] != b"FEA1" or b"\0" in head):
        return "arrow"
    if not head:
        return "tfrecord"
    if head[5:8] != bytes(3):
        return None
    # An `Example` starts with one of two tags. A file with a damaged start is known by its name.
    likely = head[12:13] in (b"\x0a", b"\x12") and head[4] == 0 and any(head[9:12])
    if likely or "tfrec" in storage.name(file.uri) or _has_record_header(head):
        return "tfrecord"
    return None


def _text_format(text: TextFile, request: ReadOptions, unpack: bool = True) -> Format:
    """If `unpack`, a lone JSON object may hold the rows."""
    lines = (line.strip() for _, line in itertools.islice(text.lines(), MAX_LINES_SAMPLED))
    first = list(itertools.islice(filter(None, lines), 20))
    opening = "".join(line[:100] for line in first[:2])
    uncommented = next((line for line in first if not line.startswith(("#", "//"))), "")
    if opening.startswith("{") or uncommented.startswith('{"'):
        is_indented = first[0] == "{"
        content = only_object(text) if unpack and (is_indented or len(first) == 1) else None
        return "json" if content and (is_indented or holds_rows(content)) else "jsonl"
    if re.match(r"\[\s*(\{|\]$|$)", opening):
        return "json"
    if opening.lower().startswith(MATRIX_BANNER) and request.options.skip_rows is None:
        return "matrix_market"
    of_edges = graph_format(text.uri, first)
    if of_edges:
        return of_edges
    return "histories" if _holds_histories(text, request) else "delimited"


def _has_record_header(raw: bytes) -> bool:
    import numpy as np

    from raydata.formats.tfrecord_kernels import find_header

    return bool(find_header(np.frombuffer(bytearray(raw[:12]), np.uint8), 0) == 0)


def _holds_histories(text: TextFile, request: ReadOptions) -> bool:
    if request.history_fields is None or request.options.columns:
        return False
    try:
        dialect = sniff(text, request.options, request.history_fields, probe=True)
    except InputError:
        return True
    return dialect.header is None or dialect.delimiter in (SPACES, UNIT_SEPARATOR)


def columns_of(data: DataFile) -> list[str]:
    """All of a file's columns. Of JSON and TFRecord, those that its first rows have."""
    names: list[str] = []
    if data.dialect:
        names = list(data.dialect.columns)
    elif data.format == "parquet":
        names = parquet_columns(data.uri)
    elif data.format == "arrow":
        names = arrow_columns(data.uri)
    elif data.format == "matrix_market":
        names = list(MATRIX_COLUMNS)
    elif data.format == "ntriples":
        names = list(TRIPLE_COLUMNS)
    elif data.text and data.format == "networkx":
        names = edge_columns(data.text)
    elif data.format == "tfrecord":
        from raydata.formats.tfrecord import read_names

        names = read_names(data.uri, data.compression)
    elif data.text and data.format != "histories":
        names = json_columns(data.text, is_array=data.format == "json")
    return list(dict.fromkeys([*names, *data.partitions]))


def cut(data: DataFile, range_bytes: int) -> list[FileRange]:
    """Ranges of about `range_bytes` of the file."""
    size = data.file.size
    count = max(1, round(size / range_bytes))
    if data.format in ("json", "matrix_market") or (data.dialect and data.dialect.multiline):
        count = 1
    if data.text and not data.text.splittable:
        count = 1
    extent = size
    if count > 1 and data.format in ("parquet", "arrow"):
        extent = (count_row_groups if data.format == "parquet" else count_arrow_parts)(data.uri)
        count = max(1, min(count, extent))
    elif count > 1 and data.compression:
        extent = estimate_size(data.uri, data.compression) or 0
        count = min(count, _MAX_COMPRESSED_RANGES) if extent else 1
    starts = [extent * number // count for number in range(count)]
    if count > 1 and data.dialect:  # the first range must hold all that lies above the data
        lines = zip(range(data.dialect.lines_before_data), data.dialect.file.lines(), strict=False)
        above = sum(len(line.encode()) + 5 for _, (_, line) in lines)
        starts = [start for start in starts if start == 0 or start > above]
    stops: list[int | None] = [*starts[1:], None]
    return [FileRange(data, *ends, size // len(starts)) for ends in zip(starts, stops, strict=True)]


def read_range(part: FileRange, request: ReadOptions, facts: RangeFacts) -> Iterator[pa.Table]:
    """Tables of the columns asked for. `facts` gets what the caller checks across ranges."""
    data = part.data
    for table in _read_tables(part, request, facts):
        if data.format != "tfrecord":
            table = standardise(table, data.uri, keeps_tensors=request.keeps_tensors)
        if not data.dialect and data.format != "histories":
            table = apply_options(table, request, data.uri)
        in_file = table.column_names
        folders = [name for name in data.partitions if name not in in_file]
        for name in folders:
            value = data.partitions[name]
            value = pa.scalar(value, pa.large_string() if isinstance(value, str) else None)
            table = table.append_column(name, pa.repeat(value, table.num_rows))
        if data.dialect or data.format == "tfrecord":  # their own columns are chosen already
            yield table.select([*in_file, *request.keep(folders)]) if folders else table
        else:
            yield table.select(request.keep(table.column_names))


def read_here(data: DataFile, request: ReadOptions) -> Iterator[pa.Table]:
    """A whole file, in this process."""
    return read_range(FileRange(data, 0, None, data.file.size), request, {})


def _read_tables(part: FileRange, request: ReadOptions, facts: RangeFacts) -> Iterator[pa.Table]:
    data = part.data
    start = part.start
    stop = part.stop
    if data.format == "tfrecord":
        from raydata.formats.tfrecord import TFRecordReader

        records = TFRecordReader(
            data.uri, data.compression, start, stop, lambda name: bool(request.keep([name]))
        )
        yield from records
        facts["joints"] = [records.first, records.end]
    elif data.format == "arrow":
        yield from read_arrow(data.uri, data.file.size, request, start, stop)
    elif data.text is None:
        yield from read_parquet(data.uri, data.file.size, request, start, stop)
    elif data.dialect:
        yield from _read_typed(part, data.dialect, request)
    elif data.format == "histories":
        oddities = Oddities()
        yield from read_histories(data.text, request, start, stop, oddities)
        facts["oddities"] = vars(oddities)
    elif data.format == "matrix_market":
        yield read_matrix(data.text)
    elif data.format == "ntriples":
        yield from read_triples(data.text, start, stop)
    elif data.format == "networkx":
        yield from read_edges(data.text, request, start, stop)
    elif data.format == "json":
        yield from read_json_array(data.text, request)
    else:
        yield from read_json_lines(data.text, request, start, stop)


def _read_typed(part: FileRange, dialect: Dialect, request: ReadOptions) -> Iterator[pa.Table]:
    if not part.data.readings:  # a table without columns would pass for one without rows
        raise InputError(
            f"{part.data.uri} has the columns {', '.join(dialect.columns)}, and none of "
            f"{', '.join(request.only)}. Name the columns alike in every file, or leave this one "
            "out."
        )
    declared = request.declared(dialect.columns)
    for table in read_rows(dialect, part.start, part.stop):
        yield pa.table(
            {
                name: convert(array_of(table, name), reading, request.options, name in declared)
                for name, reading in part.data.readings.items()
            }
        )


def whole(data: DataFile) -> DataFile:
    """The same file, marked so that it is never cut."""
    assert data.dialect is not None
    return dataclasses.replace(data, dialect=dataclasses.replace(data.dialect, multiline=True))
