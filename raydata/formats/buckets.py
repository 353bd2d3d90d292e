"""The shuffle under a group-by: writers sort rows into buckets, and readers take one each."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.ragged import offsets_of
from raydata.core.store.chunks import conform, merge_schemas
from raydata.core.store.shards import Shard, Shards

_FILE_BYTES = 64 << 20
_BUCKET = "__bucket__"

#: A shard, and the rows of it that belong to one bucket.
Span = tuple[Shard, int, int]


class BucketWriter:
    """Writes few files whatever the number of buckets: each is sorted by bucket, with offsets."""

    def __init__(self, shards: Shards, buckets: int) -> None:
        self._shards, self._buckets = shards, buckets
        self._pending: list[pa.Table] = []
        self._files: list[dict[str, Any]] = []

    def add(self, table: pa.Table, buckets: np.ndarray) -> None:
        self._pending.append(table.append_column(_BUCKET, pa.array(buckets, pa.int32())))
        if sum(part.nbytes for part in self._pending) >= _FILE_BYTES:
            self._write()

    def _write(self) -> None:
        table, self._pending = join_tables(self._pending), []
        buckets = table[_BUCKET].to_numpy()
        table = table.drop_columns(_BUCKET).take(np.argsort(buckets, kind="stable"))
        offsets = offsets_of(np.bincount(buckets, minlength=self._buckets))
        self._files.append({"file": self._shards.put_table(table), "offsets": offsets.tolist()})

    def finish(self) -> list[dict[str, Any]]:
        if self._pending:
            self._write()
        return self._files


def spans_by_bucket(files: Iterable[dict[str, Any]]) -> dict[int, list[Span]]:
    """The buckets that have rows. Within one, rows keep the order in which they were written."""
    spans: dict[int, list[Span]] = {}
    for file in files:
        for bucket, (start, stop) in enumerate(
            zip(file["offsets"], file["offsets"][1:], strict=False)
        ):
            if stop > start:
                spans.setdefault(bucket, []).append((file["file"], start, stop))
    return dict(sorted(spans.items()))


def read_bucket(shards: Shards, spans: Sequence[Span]) -> pa.Table:
    return join_tables([shards.table(file)[start:stop] for file, start, stop in spans])


def join_tables(tables: Sequence[pa.Table]) -> pa.Table:
    schema = merge_schemas(table.schema for table in tables)
    return pa.concat_tables(conform(table, schema) for table in tables).combine_chunks()


def bucket_count(size: int, bucket_bytes: int) -> int:
    """A power of two, so that it seldom changes as the data grows."""
    return 1 << (size // bucket_bytes).bit_length()
