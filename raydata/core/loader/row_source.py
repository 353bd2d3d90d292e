"""Batches of rows: cut next to the consumer, or in actors if there is a transform."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.io import storage
from raydata.core.loader import generators, tensors
from raydata.core.order.positions import BatchSlice, EpochSpec, LaneShuffle, Stream, positions_of
from raydata.core.ragged import Ragged
from raydata.core.source import BatchSource, LoadStats, Sample, SampleSource
from raydata.core.store.base import MANIFEST, AnyStore
from raydata.core.store.chunks import ChunkReader, Written

#: Values with one entry for each sample. Text is held in arrays of objects.
Columns = dict[str, np.ndarray | Ragged]

_GROUP_BYTES = 16 << 20


class RowSource(BatchSource, SampleSource):
    block_samples = 1024

    def __init__(
        self,
        store: AnyStore,
        spec: EpochSpec,
        written: Written,
        samples_per_row: int = 1,
        chunk_samples: Sequence[int] | None = None,
    ) -> None:
        """If rows differ in their number of samples, give `chunk_samples` and override `take`."""
        self.store = store
        self._reader = ChunkReader(store.shards, written)
        self._samples_per_row = samples_per_row
        rows = int(self._reader.rows.sum())
        samples = np.array(chunk_samples or self._reader.rows * samples_per_row, np.int64)
        super().__init__(spec, int(samples.sum()))
        self._order = LaneShuffle(samples, spec)
        row_bytes = sum(chunk["file"]["bytes"] for chunk in written["chunks"]) // rows + 1
        self.group_samples = min(8192, _GROUP_BYTES // row_bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.store).source, (self.store, self.spec)

    def shared_paths(self) -> list[str]:
        return [storage.join(self.store.uri, MANIFEST)]

    @abstractmethod
    def columns(self, rows: pa.Table, epoch: int, positions: np.ndarray) -> Columns:
        """The samples that stored rows become. Called for many batches at once."""

    @abstractmethod
    def assemble(self, columns: Columns, slots: BatchSlice, /) -> Any:
        """One batch of tensors. It must not hold views of `columns`, which others use too."""

    def take(self, chunks: np.ndarray, samples: np.ndarray) -> pa.Table:
        """The stored row of each sample, which is numbered within its chunk."""
        return self._reader.take(chunks, samples // self._samples_per_row)

    def read(self, epoch: int, positions: np.ndarray) -> Columns:
        if self.followed:
            chunks, samples = self._order.find(self.followed.indices(epoch, positions))
        else:
            chunks, samples = self._order.locate(epoch, positions)
        start = time.perf_counter()
        rows = self.take(chunks, samples)
        self.stats.seconds["read"] += time.perf_counter() - start
        return self.columns(rows, epoch, positions)

    def batches(self, slices: Sequence[BatchSlice]) -> Iterator[Any]:
        columns = self.read(slices[0].epoch, positions_of(slices, self.spec.global_batch_size))
        start = 0
        for slots in slices:
            own = slice(start, start + slots.size)
            start = own.stop
            yield self._batch({name: column[own] for name, column in columns.items()}, slots)

    def samples(self, slots: BatchSlice, stats: LoadStats) -> Iterator[tuple[int, Sample]]:
        positions = positions_of([slots], self.spec.global_batch_size)
        start = time.perf_counter()
        columns = self.read(slots.epoch, positions)
        reading = self.take_stats().seconds["read"]
        stats.seconds["read"] += reading
        stats.seconds["decode"] += time.perf_counter() - start - reading
        for row, position in enumerate(positions.tolist()):
            yield position, {name: column[row] for name, column in columns.items()}

    def blank(self) -> Sample:
        return next(self.samples(BatchSlice(0, 0, 0, 1), LoadStats()))[1]

    def finish(self, samples: list[Sample], keep: int, slots: BatchSlice) -> Any:
        template = self.read(0, np.zeros(0, np.int64))
        columns: Columns = {}
        for name in samples[0]:
            values = [sample[name] for sample in samples]
            if isinstance(like := template.get(name), Ragged):
                columns[name] = Ragged.from_rows(values[:keep], like.values.dtype)
            else:
                stacked = tensors.stack(values, keep, f"sample[{name!r}]")
                columns[name] = np.array(stacked, object) if isinstance(stacked, list) else stacked
        return self._batch(columns, slots)

    def _batch(self, columns: Columns, slots: BatchSlice) -> Any:
        if not self.assembles_with_user_code:
            return self.assemble(columns, slots)
        epoch = self.spec.random_epoch(slots.epoch)
        key = (self.spec.seed, Stream.SAMPLE, epoch, slots.step, slots.start)
        with generators.preserved():
            return generators.call_seeded(key, lambda: self.assemble(dict(columns), slots))


def as_output(column: np.ndarray) -> Any:
    """A tensor of its own for numbers, and a list for text."""
    return column.tolist() if column.dtype == object else tensors.to_torch(np.array(column))
