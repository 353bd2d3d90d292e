"""The shuffle through files: writers sort rows into bins, and each reader takes a run of bins.

A writer's file holds all of its bins in order, so there are few files whatever the number of bins.
It is a row of small Arrow record batches, of which a reader fetches its own in one ranged read.
"""

import bisect
import itertools
import uuid
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.arrays import numpy_view, sort_into_bins
from raydata.core.io import storage
from raydata.core.store.chunks import conform, decode_schema, encode_schema, merge_schemas
from raydata.core.store.ranges import RangeReader, put_for_ranges
from raydata.core.store.shards import Shard, Shards

_FILE_BYTES = 64 << 20
#: A reader fetches at most this much that is not its own, at each end of a span.
_BATCH_BYTES = 128 << 10
#: The suffix of a file that lasts for one ingest, and has no checksum.
_SCRATCH = "scratch"


class Spill(TypedDict):
    """A writer's file. All of it is JSON, so a receipt can hold it."""

    file: Shard
    schema: str
    #: The row at which each bin starts, and then the number of rows.
    bin_rows: list[int]
    #: The same for the record batches, in rows and in bytes.
    batch_rows: list[int]
    batch_bytes: list[int]


class SpillSpan(NamedTuple):
    """`rows` rows of a spill, after the first `skip` in the batches at bytes [start, stop)."""

    file: Shard
    schema: str
    start: int
    stop: int
    skip: int
    rows: int


class BinRun(NamedTuple):
    """Bins [first, stop), and where their rows lie."""

    first: int
    stop: int
    spans: list[SpillSpan]


def spill(scratch: Shards, table: pa.Table, bin_rows: np.ndarray) -> Spill:
    """Write rows that are in order of their bins to a scratch folder.

    No receipt names the file, so it is not named by its checksum, which would take several times
    as long as writing it.
    """
    name = f"{uuid.uuid4().hex}.{_SCRATCH}"
    batches = _batches(table)

    def fill(stream: pa.NativeFile) -> None:
        for batch in batches:
            stream.write(batch.serialize())

    storage.write_stream(scratch.uri(name), fill)
    return _describe(name, table, batches, bin_rows)


def _batches(table: pa.Table) -> list[pa.RecordBatch]:
    return list(table.to_batches(max(1, _BATCH_BYTES * table.num_rows // max(table.nbytes, 1))))


def _describe(
    name: str, table: pa.Table, batches: list[pa.RecordBatch], bin_rows: np.ndarray
) -> Spill:
    batch_bytes = [0, *itertools.accumulate(map(pa.ipc.get_record_batch_size, batches))]
    return Spill(
        file=Shard(shard=name, bytes=batch_bytes[-1]),
        schema=encode_schema(table.schema),
        bin_rows=bin_rows.tolist(),
        batch_rows=[0, *itertools.accumulate(map(len, batches))],
        batch_bytes=batch_bytes,
    )


class SpillWriter:
    """Takes rows in any order, with a bin for each. Within a bin they keep that order.

    Its files are shards, so a later ingest can reuse them.
    """

    def __init__(self, shards: Shards, bins: int) -> None:
        self._shards = shards
        self._bin_count = bins
        self._tables: list[pa.Table] = []
        self._bins: list[np.ndarray] = []
        self._bytes = 0
        self._spills: list[Spill] = []

    def add(self, table: pa.Table, bins: np.ndarray) -> None:
        self._tables.append(table)
        self._bins.append(bins)
        self._bytes += table.nbytes
        if self._bytes >= _FILE_BYTES:
            self._write()

    def _write(self) -> None:
        order, bin_rows = sort_into_bins(
            np.concatenate(self._bins, dtype=np.int32), self._bin_count
        )
        table = _join(self._tables).take(order)
        self._tables = []
        self._bins = []
        self._bytes = 0
        batches = _batches(table)
        data = b"".join(batch.serialize() for batch in batches)
        file = put_for_ranges(self._shards, data, "spill")
        self._spills.append(_describe(file["shard"], table, batches, bin_rows))

    def finish(self) -> list[Spill]:
        if self._tables:
            self._write()
        return self._spills


def bin_count(size: int, bin_bytes: int) -> int:
    """A power of two, so that it seldom changes as the data grows."""
    return 1 << (size // bin_bytes).bit_length()


def spans_by_bin(spills: Sequence[Spill]) -> list[list[SpillSpan]]:
    """The spans of each bin that has rows."""
    bins = len(spills[0]["bin_rows"]) - 1 if spills else 0
    by_bin = (spans_of(spills, number, number + 1) for number in range(bins))
    return [spans for spans in by_bin if spans]


def spans_of(spills: Sequence[Spill], first: int, stop: int) -> list[SpillSpan]:
    """Where the rows of bins [first, stop) lie."""
    spans = (_span(spilled, first, stop) for spilled in spills)
    return [span for span in spans if span.rows]


def runs_of_bins(spills: Sequence[Spill], rows: int, first: int, stop: int) -> list[BinRun]:
    """Bins [first, stop) as runs of about `rows` rows. A bin is never divided."""
    totals = np.sum([spilled["bin_rows"][first : stop + 1] for spilled in spills], axis=0)
    count = max(1, -(-int(totals[-1] - totals[0]) // rows))
    cuts = first + np.searchsorted(totals, np.linspace(totals[0], totals[-1], count + 1)[1:-1])
    bounds = [first, *sorted(set(cuts.tolist()) - {first, stop}), stop]
    return [
        BinRun(low, high, [_span(spilled, low, high) for spilled in spills])
        for low, high in itertools.pairwise(bounds)
    ]


def _span(spilled: Spill, first_bin: int, stop_bin: int) -> SpillSpan:
    start = spilled["bin_rows"][first_bin]
    stop = spilled["bin_rows"][stop_bin]
    first_batch = bisect.bisect_right(spilled["batch_rows"], start) - 1
    stop_batch = bisect.bisect_left(spilled["batch_rows"], stop)
    return SpillSpan(
        file=spilled["file"],
        schema=spilled["schema"],
        start=spilled["batch_bytes"][first_batch],
        stop=spilled["batch_bytes"][stop_batch],
        skip=start - spilled["batch_rows"][first_batch],
        rows=stop - start,
    )


def _read(shards: Shards, spans: Sequence[SpillSpan]) -> Iterator[pa.Table]:
    for span in spans:
        schema = decode_schema(span.schema)
        batches = []
        if span.rows:
            messages = pa.ipc.MessageReader.open_stream(_bytes_of(shards, span))
            batches = [pa.ipc.read_record_batch(message, schema) for message in messages]
        yield pa.Table.from_batches(batches, schema).slice(span.skip, span.rows)


def _bytes_of(shards: Shards, span: SpillSpan) -> bytes:
    """A local shard of an earlier ingest was checked with its receipt, and a remote one was not."""
    name = span.file["shard"]
    if storage.is_local(shards.root) or name.endswith(_SCRATCH):
        with storage.Reader(shards.uri(name)) as reader:
            return reader.read_at(span.start, span.stop - span.start)
    return RangeReader(shards).read(span.file, [(span.start, span.stop)])[0]


def gather(shards: Shards, spans: Sequence[SpillSpan]) -> pa.Table:
    """The spans' rows in order, under a schema that holds all of theirs."""
    return _join(list(_read(shards, spans)))


def gather_arrays(shards: Shards, spans: Sequence[SpillSpan]) -> dict[str, np.ndarray]:
    """The same for numbers, in half of the memory, as arrays that may be sorted in place."""
    total = sum(span.rows for span in spans)
    filled = 0
    schema = decode_schema(spans[0].schema)
    arrays = {field.name: np.empty(total, field.type.to_pandas_dtype()) for field in schema}
    for table in _read(shards, spans):
        for batch in table.to_batches():
            for array, column in zip(arrays.values(), batch.columns, strict=True):
                array[filled : filled + len(batch)] = numpy_view(column)
            filled += len(batch)
    return arrays


def _join(tables: Sequence[pa.Table]) -> pa.Table:
    schema = merge_schemas(table.schema for table in tables)
    return pa.concat_tables(conform(table, schema) for table in tables).combine_chunks()
