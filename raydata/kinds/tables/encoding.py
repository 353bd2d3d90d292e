"""Raw rows as what a model takes. A table with ids also stores that, since lookups are slow."""

import functools
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.store.chunks import ChunkReader, ChunkWriter, Written, join_splits
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shards
from raydata.formats.columns import TEXT, array_of, ids_as_text
from raydata.kinds.tables.content import Target
from raydata.kinds.tables.ids import IdEncoding, groups_of_chunks
from raydata.kinds.tables.preprocessing import Preprocessing
from raydata.kinds.tables.statistics import numbers_of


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
            column = pc.index_in(ids_as_text(column), pa.array(classes, TEXT))
        return np.asarray(column.cast(pa.int64()).to_numpy())

    @functools.cached_property
    def record(self) -> np.dtype[np.void]:
        """A stored row is one such record, so that gathering it is one copy."""
        small = max(step["count"] for step in self.ids.steps) <= 2**31
        return np.dtype(
            [
                ("features", "<f4", (len(self.preprocessing.feature_names),)),
                ("ids", "<i4" if small else "<i8", (len(self.ids.steps),)),
                ("target", "<i8" if self.target["classes"] else "<f4"),
            ]
        )

    def unpack(self, stored: pa.Table) -> dict[str, np.ndarray]:
        column = array_of(stored, "record")
        start = column.offset * self.record.itemsize
        records = np.frombuffer(column.buffers()[1] or b"", self.record, len(column), start)
        return {
            "features": np.ascontiguousarray(records["features"]),
            "ids": records["ids"].astype(np.int64),
            "target": np.ascontiguousarray(records["target"]),
        }

    def _write(self, chunk_rows: int | None, shards: Shards, raw: Written) -> list[object]:
        tables = list(ChunkReader(shards, raw).tables())
        writer = ChunkWriter(shards, chunk_rows)
        ids = self.ids(pa.concat_tables(tables))
        start = 0
        for rows in tables:
            records = np.empty(len(rows), self.record)
            records["features"] = self.preprocessing(rows)
            records["target"] = self.targets(rows)
            records["ids"] = ids[start : start + len(rows)]
            start += len(rows)
            buffers = [None, pa.py_buffer(records.view(np.uint8))]
            column = pa.Array.from_buffers(pa.binary(records.itemsize), len(rows), buffers)
            writer.add(pa.table({"record": column}))
        return [writer.finish(), (ids == 0).sum(0).tolist()]

    def store(
        self, splits: dict[str, Written], chunk_rows: int | None, run: Ingestion
    ) -> tuple[dict[str, Written], Counter[str]]:
        """The records of each split, and how many of its ids became 0."""
        groups = [(split, own) for split in splits for own in groups_of_chunks(splits[split])]
        key = [
            self.preprocessing.steps,
            self.ids.steps,
            self.target_column,
            self.target,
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
