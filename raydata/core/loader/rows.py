"""Stored rows as batches, and a store's samples as the rows of a dataset or a table."""

import functools
import itertools
import time
import warnings
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from raydata.core.arrays import Ragged, offsets_of
from raydata.core.cluster.nodes import cluster_cpus
from raydata.core.io import storage
from raydata.core.loader import generators, tensors
from raydata.core.order.positions import BatchSlice, EpochSpec, LaneShuffle, Stream, positions_of
from raydata.core.source import BatchSource, LoadStats, Sample, SampleSource
from raydata.core.store.base import AnyStore
from raydata.core.store.chunks import ChunkReader, Written
from raydata.core.store.versions import MANIFEST

if TYPE_CHECKING:
    import ray.data


#: Values with one entry for each sample. Text is held in arrays of objects.
Columns = dict[str, np.ndarray | Ragged]

#: What a thread makes at once. More would no longer stay in the CPU's cache.
_GROUP_BYTES = 8 << 20
#: A sample's position, chunk and row take room too.
_LEAST_ROW_BYTES = 128


class RowSource(BatchSource, SampleSource):
    block_samples = 1024
    max_threads = 2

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
        #: The stored columns that `columns` needs.
        self._schema = self._reader.schema
        self._recycler = tensors.Recycler()
        self._samples_per_row = samples_per_row
        rows = int(self._reader.rows.sum())
        samples = np.array(chunk_samples or self._reader.rows * samples_per_row, np.int64)
        super().__init__(spec, int(samples.sum()))
        self._order = LaneShuffle(samples, spec)
        self._row_bytes = sum(chunk["file"]["bytes"] for chunk in written["chunks"]) // rows + 1
        self.fit_groups(0)

    def fit_groups(self, sample_bytes: int, group_bytes: int = _GROUP_BYTES) -> None:
        """Set `group_samples`, for samples that take about so much room in a batch."""
        self.group_samples = group_bytes // max(self._row_bytes, sample_bytes, _LEAST_ROW_BYTES)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.store).source, (self.store, self.spec)

    def share_files(self, other: Self) -> None:
        self._reader.mapped.opened = other._reader.mapped.opened

    def shared_paths(self) -> list[str]:
        return [storage.join(self.store.uri, MANIFEST)]

    @abstractmethod
    def columns(self, rows: pa.Table, epoch: int, positions: np.ndarray) -> Columns:
        """The samples that stored rows become. Called for many batches at once."""

    @abstractmethod
    def assemble(self, columns: Columns, slots: BatchSlice, /) -> Any:
        """One batch of tensors. It may keep the arrays in `columns`, which no other batch has."""

    def take(self, chunks: np.ndarray, samples: np.ndarray) -> pa.Table:
        """The stored row of each sample, which is numbered within its chunk."""
        rows = samples // self._samples_per_row if self._samples_per_row > 1 else samples
        return self._reader.take(chunks, rows, self._schema)

    def gather(
        self, chunks: np.ndarray, samples: np.ndarray, epoch: int, positions: np.ndarray
    ) -> Columns:
        """The samples at some positions, which are numbered within their chunks."""
        start = time.perf_counter()
        rows = self.take(chunks, samples)
        self.stats.seconds["read"] += time.perf_counter() - start
        return self.columns(rows, epoch, positions)

    def shuffled_indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        return self._order.number(*self._order.locate(epoch, positions))

    def read(self, epoch: int, positions: np.ndarray) -> Columns:
        if self.followed or self.spec.excluded is not None:
            chunks, samples = self._order.find(self.admitted(epoch, positions))
        else:
            chunks, samples = self._order.locate(epoch, positions)
        return self.gather(chunks, samples, epoch, positions)

    def batches(self, slices: Sequence[BatchSlice]) -> Iterator[Any]:
        if self.spec.leaves_out:
            for slots in slices:
                positions = self.present_in(slots, self.stats)
                yield self._batch(self.read(slots.epoch, positions), slots)
            return
        columns = self.read(slices[0].epoch, positions_of(slices, self.spec.global_batch_size))
        start = 0
        for slots in slices:
            rows = slice(start, start + slots.size)
            start = rows.stop
            yield self._batch({name: column[rows] for name, column in columns.items()}, slots)

    def samples(self, slots: BatchSlice, stats: LoadStats) -> Iterator[tuple[int, Sample]]:
        return next(self.samples_in_block([slots], [stats]))

    def samples_in_block(
        self, slices: Sequence[BatchSlice], stats: Sequence[LoadStats]
    ) -> Iterator[Iterator[tuple[int, Sample]]]:
        """One read serves all the slices of an epoch."""
        pairs = zip(slices, stats, strict=True)
        for epoch, of_epoch in itertools.groupby(pairs, key=lambda pair: pair[0].epoch):
            run = list(of_epoch)
            positions = [self.present_in(slots, counts) for slots, counts in run]
            start = time.perf_counter()
            columns = self.read(epoch, np.concatenate(positions))
            reading = self.take_stats().seconds["read"]
            seconds = run[0][1].seconds
            seconds["read"] += reading
            seconds["decode"] += time.perf_counter() - start - reading
            first_row = 0
            for of_slice in positions:
                yield _samples_at(columns, of_slice.tolist(), first_row)
                first_row += len(of_slice)

    def blank(self) -> Sample:
        return {name: column[0] for name, column in self.read(0, np.zeros(1, np.int64)).items()}

    @functools.cached_property
    def _template(self) -> Columns:
        return self.read(0, np.zeros(0, np.int64))

    def finish(self, samples: list[Sample], keep: int, slots: BatchSlice) -> Any:
        return self.finish_packed([self.pack(samples, keep)], keep, slots)

    def pack(self, samples: list[Sample], keep: int) -> dict[str, Any]:
        """A few arrays travel in place of some for each row."""
        tensors.require_same_keys(samples, "sample")
        packed: dict[str, Any] = {}
        for name in samples[0]:
            values = [sample[name] for sample in samples]
            like = self._template.get(name)
            if isinstance(like, Ragged):
                packed[name] = Ragged.from_rows(values[:keep], like.values.dtype)
            else:
                packed[name] = tensors.stack(values, keep, f"sample[{name!r}]")
        return packed

    def finish_packed(self, parts: list[dict[str, Any]], keep: int, slots: BatchSlice) -> Any:
        tensors.require_same_keys(parts, "sample")
        columns: Columns = {}
        for name in parts[0]:
            pieces = [part[name] for part in parts]
            if isinstance(pieces[0], Ragged):
                values = np.concatenate([piece.values for piece in pieces])
                lengths = np.concatenate([piece.lengths for piece in pieces])
                columns[name] = Ragged(values, offsets_of(lengths))
            else:
                joined = tensors.join(pieces, f"sample[{name!r}]")
                columns[name] = np.array(joined, object) if isinstance(joined, list) else joined
        return self._batch(columns, slots)

    def _batch(self, columns: Columns, slots: BatchSlice) -> Any:
        if not self.assembles_with_user_code:
            return self.assemble(columns, slots)
        epoch = self.spec.random_epoch(slots.epoch)
        key = (self.spec.seed, Stream.SAMPLE, epoch, slots.step, slots.start)
        with generators.preserved():
            return generators.call_seeded(key, lambda: self.assemble(dict(columns), slots))


def _samples_at(
    columns: Columns, positions: list[int], first_row: int
) -> Iterator[tuple[int, Sample]]:
    for row, position in enumerate(positions, first_row):
        yield position, {name: column[row] for name, column in columns.items()}


def as_output(column: np.ndarray) -> Any:
    """A tensor for numbers, which may share the column's memory, and a list for text."""
    if column.dtype.kind == "O":
        return column.tolist()
    import torch

    is_usable = column.flags.writeable and column.flags.c_contiguous
    return torch.from_numpy(column if is_usable else column.copy())


class LeftOut:
    """The inputs that failed in one task of a Ray Dataset, which has no loader to count them."""

    def __init__(self) -> None:
        self._inputs: set[str] = set()

    def add(self, source: SampleSource, stats: LoadStats) -> None:
        for failure in stats.skipped:
            self._inputs.add(failure["source"])
            source.check_budget(len(self._inputs), failure)
            warnings.warn("Left out {source}: {reason}".format(**failure), stacklevel=1)


def samples_as_dataset(store: AnyStore, split: str) -> "ray.data.Dataset":
    """As an unshuffled loader gives them. The members of `obs` are `obs.NAME`."""
    import ray.data

    source = _in_order(store, split)
    blocks = min(source.steps, max(cluster_cpus(), min(source.steps // 32, 2048)))
    indices = ray.data.range(source.steps, override_num_blocks=blocks)
    return indices.map_batches(functools.partial(_rows, source), batch_size=None)


def first_samples(store: AnyStore, split: str, count: int) -> pa.Table:
    """With a type and a shape in place of each array of several dimensions."""

    def cell(column: Any) -> Any:
        if isinstance(column, Mapping):
            return {key: cell(member) for key, member in column.items()}
        if not isinstance(column, np.ndarray):
            return column[0] if isinstance(column[0], str | bytes | list | None) else str(column[0])
        return (
            column[0].tolist() if column.ndim <= 2 else f"{column.dtype} {list(column.shape[1:])}"
        )

    source = _in_order(store, split)
    rows = _rows(source, {"id": np.arange(min(count, source.steps))})
    return pa.Table.from_pylist([cell(row) for row in itertools.islice(rows, count)])


def _in_order(store: AnyStore, split: str) -> SampleSource:
    spec = EpochSpec(split=split, seed=0, global_batch_size=1, shuffle=False, drop_last=False)
    source = store.source(spec)
    assert isinstance(source, SampleSource)
    return source


def as_row(item: Any) -> dict[str, Any]:
    """The members of a tuple are `item_0`, `item_1` and so on, unless it names them."""
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, tuple):
        names = getattr(item, "_fields", [f"item_{number}" for number in range(len(item))])
        return dict(zip(names, item, strict=True))
    return {"item": item}


def _rows(source: SampleSource, block: dict[str, np.ndarray]) -> Iterator[Any]:
    left_out = LeftOut()
    for step in block["id"].tolist():
        source.release()
        stats = LoadStats()
        slots = BatchSlice(0, step, 0, source.count(0, step))
        with generators.preserved():
            samples = [sample for _, sample in source.samples(slots, stats)]
        for sample in map(tensors.without_torch, samples):
            sample = as_row(sample)
            views = sample.pop("obs") if isinstance(sample.get("obs"), Mapping) else {}
            views = {f"obs.{key}": value for key, value in views.items()}
            # Arrow has no bfloat16, the one type that is still a tensor here.
            row = tensors.map_leaves(tensors.to_numpy, views | sample, tensors.is_tensor)
            yield tensors.stack([row])
        left_out.add(source, stats)
