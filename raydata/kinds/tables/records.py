"""A table's rows as a model takes them, stored one after another so that a row is one copy."""

import functools
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from raydata.core.loader.tensors import Recycler
from raydata.core.store.chunks import (
    Chunk,
    ChunkReader,
    ChunkWriter,
    Written,
    encode_schema,
    join_splits,
)
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shards
from raydata.formats.columns import array_of
from raydata.kinds.tables.encoding import Encoding, groups_of_chunks
from raydata.kinds.tables.preprocessing import Preprocessing

_RECORD = "record"


class TableRecords:
    """A record has a row's features, its ids and its target.

    A shuffle depends on how many rows each chunk has, and so do saved states. Without ids, each
    chunk of raw rows becomes one of records, and a one-hot category is stored as its code so that
    this is no larger. With ids, records fill chunks of their own.
    """

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self._has_ids = bool(encoding.ids.steps)
        steps = encoding.preprocessing.steps
        pieces: list[list[int]] = []
        for step in steps:
            width = len(Preprocessing([step]).feature_names)
            is_code = step.get("encoding") == "one_hot" and not self._has_ids
            if pieces and not is_code and not pieces[-1][1]:
                pieces[-1][0] += width
            else:
                pieces.append([width, is_code])
        #: Runs of the features, as `gather.unpack_records` takes them.
        self._pieces = np.array(pieces, np.int64).reshape(-1, 2)
        self._width = int(self._pieces[:, 0].sum())
        self._stored = encoding.preprocessing if self._has_ids else encoding.preprocessing.coded()
        small = all(step["count"] <= 2**31 for step in encoding.ids.steps)
        self.dtype = np.dtype(
            [
                ("features", "<f4", (len(self._stored.feature_names),)),
                ("ids", "<i4" if small else "<i8", (len(encoding.ids.steps),)),
                ("target", "<i8" if encoding.target["classes"] else "<f4"),
            ]
        )

    def targets(self, stored: pa.Table) -> np.ndarray:
        """Of a chunk of records."""
        values = array_of(stored, _RECORD).buffers()[1]
        return np.frombuffer(values, self.dtype, len(stored))["target"].copy()

    def gather(
        self, reader: ChunkReader, chunks: np.ndarray, rows: np.ndarray, recycler: Recycler
    ) -> dict[str, np.ndarray]:
        """These records as the arrays of a batch."""
        from raydata.core.store import gather  # an ingest does without the compiler

        features = recycler.empty((len(rows), self._width), np.float32)
        ids = recycler.empty((len(rows), len(self._encoding.ids.steps)), np.int64)
        target = recycler.empty((len(rows),), self.dtype["target"])
        outputs = (features, ids, target[:, None].view(np.uint8))
        mapped = reader.mapped
        for part in mapped.map(chunks):
            fits = gather.unpack_records(
                mapped.buffers[1], part.slots, rows, self.dtype.itemsize, self._pieces, *outputs
            )
            mapped.require(fits)
        return {"features": features, **({"ids": ids} if self._has_ids else {}), "target": target}

    def _encode(self, tables: list[pa.Table], ids: np.ndarray) -> Iterator[pa.Table]:
        start = 0
        for rows in tables:
            records = np.empty(len(rows), self.dtype)
            records["features"] = self._stored(rows)
            records["target"] = self._encoding.targets(rows)
            records["ids"] = ids[start : start + len(rows)]
            start += len(rows)
            buffers = [None, pa.py_buffer(records.view(np.uint8))]
            column = pa.Array.from_buffers(pa.binary(records.itemsize), len(rows), buffers)
            yield pa.table({_RECORD: column})

    def _write(self, chunk_rows: int | None, shards: Shards, raw: Written) -> list[object]:
        reader = ChunkReader(shards, raw)
        if not self._has_ids:
            no_ids = np.zeros((reader.rows.max(), 0), np.int64)
            parts = (part for rows in reader.tables() for part in self._encode([rows], no_ids))
            chunks = [Chunk(file=shards.put_table(part), rows=len(part)) for part in parts]
            schema = pa.schema({_RECORD: pa.binary(self.dtype.itemsize)})
            return [Written(chunks=chunks, schema=encode_schema(schema)), []]
        tables = list(reader.tables())
        writer = ChunkWriter(shards, chunk_rows)
        ids = self._encoding.ids(pa.concat_tables(tables))
        for part in self._encode(tables, ids):
            writer.add(part)
        return [writer.finish(), (ids == 0).sum(0).tolist()]

    def store(
        self, splits: dict[str, Written], chunk_rows: int | None, run: Ingestion
    ) -> tuple[dict[str, Written], Counter[str]]:
        """The records of each split, and how many of its ids became 0."""
        encoding = self._encoding
        groups = [(split, group) for split in splits for group in groups_of_chunks(splits[split])]
        key = [
            encoding.preprocessing.steps,
            encoding.ids.steps,
            encoding.target_column,
            encoding.target,
            chunk_rows,
        ]
        tasks = [Task([key, group], group) for _, group in groups]
        work = functools.partial(self._write, chunk_rows)
        results = run.map("encode", work, tasks, version=1, runner="tasks")
        counts = Counter[str]()
        parts = []
        for (split, _), (written, zeros) in zip(groups, results, strict=True):
            parts.append({split: written})
            counts[f"missing_or_unknown_ids_in_{split}"] += sum(zeros)
        return join_splits(parts), counts
