"""One task of `derive`: decode some videos or episodes, call the function, and leave a receipt."""

import contextlib
import copy
import functools
import inspect
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.config.functions import name_of
from raydata.core.errors import RaydataError, RunError
from raydata.core.findings import Rejection
from raydata.core.loader import generators, tensors
from raydata.core.order.hashing import digest, hash_text, mix
from raydata.core.order.positions import BatchSlice, EpochSpec
from raydata.core.source import LoadStats, Sample, SampleSource
from raydata.core.store.array_columns import TEXT, ArrayWriter, TypedArray, blocks_of, is_cells
from raydata.core.store.base import AnyStore
from raydata.core.store.receipts import Receipt, write_receipt
from raydata.core.store.shards import Shard, Shards
from raydata.records.derived.file_states import FILE_STATE
from raydata.records.derived.file_watch import FileWatch
from raydata.records.derived.function_batches import (
    FunctionBatch,
    SampleValue,
    row_arrays,
    sample_values,
)

_REDUCTIONS: dict[str, Callable[..., Any]] = {"mean": np.mean, "min": np.min, "max": np.max}


class DeriveTask(NamedTuple):
    """Some rows of one split and bucket. A row is a video or an episode."""

    spec: EpochSpec
    #: Each row's first sample in the pass, and its number of samples.
    starts: np.ndarray
    counts: np.ndarray
    #: For each row a hash of its content and its shape.
    contents: np.ndarray
    #: The same rows by their numbers in the split.
    rows: np.ndarray


class DecodedBatch(NamedTuple):
    arrays: dict[str, Any]
    #: The row of each sample, as a place in the task.
    owners: list[int]


class FailedRow(NamedTuple):
    owner: int
    rejection: Rejection


#: A task's own description comes first.
Decoded = DeriveTask | DecodedBatch | FailedRow


class DerivedPiece(TypedDict):
    """The result in a receipt."""

    #: The keys of the batch that the function read, apart from frames.
    reads: list[str]
    #: Tables of the files that count for all rows.
    files: list[Shard]
    #: A table with each row's `key`, its `value`, and the `files` that count for it alone.
    results: Shard
    #: The shards that its cells point into.
    blocks: list[Shard]


class TaskOutcome(NamedTuple):
    samples: int
    receipt: str
    piece: DerivedPiece
    rejected: list[Rejection]


@dataclass
class TaskDecoder:
    """Turns a task into batches. Only samples of one shape share a batch."""

    store: AnyStore
    batch_size: int
    _source: SampleSource | None = None

    def _source_for(self, spec: EpochSpec) -> SampleSource:
        if self._source is None or self._source.spec != spec:
            source: Any = self.store.source(spec)
            source.columns.allows_gaps = True  # the function may not need what is missing
            self._source = source
        return self._source

    def __call__(self, task: DeriveTask) -> Iterator[Decoded]:
        yield task
        source = self._source_for(task.spec)
        waiting = defaultdict[Any, list[tuple[int, Sample]]](list)
        for runs in _cut(task, self.batch_size):
            source.release()
            held = {form: len(samples) for form, samples in waiting.items()}
            for owner, slots in runs:
                stats = LoadStats()
                samples = [sample for _, sample in source.samples(slots, stats)]
                # A row has a value for all of its samples, or for none.
                if len(samples) < slots.size:
                    failure = stats.skipped[0]
                    rejection = Rejection(source=failure["source"], reason=failure["reason"])
                    yield FailedRow(owner, rejection)
                    continue
                for sample in samples:
                    form = _form_of(sample)
                    waiting[form].append((owner, sample))
                    if len(waiting[form]) == self.batch_size:
                        held.pop(form, None)
                        yield _stacked(waiting.pop(form))
            for form, pairs in waiting.items():  # the source will use their memory again
                first = held.get(form, 0)
                pairs[first:] = copy.deepcopy(pairs[first:])
        yield from map(_stacked, waiting.values())


def _cut(task: DeriveTask, size: int) -> Iterator[list[tuple[int, BatchSlice]]]:
    """Lists of `size` samples, as runs within one row each."""
    runs = []
    room = size
    for owner, (start, count) in enumerate(
        zip(task.starts.tolist(), task.counts.tolist(), strict=True)
    ):
        stop = start + count
        while start < stop:
            taken = min(room, stop - start)
            runs.append((owner, BatchSlice(epoch=0, step=0, start=start, stop=start + taken)))
            start += taken
            room -= taken
            if not room:
                yield runs
                runs = []
                room = size
    if runs:
        yield runs


def _form_of(value: Any) -> Any:
    if isinstance(value, dict):
        return tuple(map(_form_of, value.values()))
    return tuple(value.shape) if hasattr(value, "shape") else None


def _stacked(pairs: list[tuple[int, Sample]]) -> DecodedBatch:
    arrays = tensors.stack([sample for _, sample in pairs])
    return DecodedBatch(arrays, [owner for owner, _ in pairs])


def row_keys(contents: np.ndarray, inputs: dict[str, np.ndarray]) -> np.ndarray:
    """What results are reused by: a row's content, and the hashes of all else that was read."""
    keys = mix(contents)
    for name in sorted(inputs):
        keys = mix(keys, np.uint64(hash_text(name)), inputs[name])
    return keys


def write_piece(
    shards: Shards, folder: str, reads: list[str], files: list[Shard], results: pa.Table
) -> tuple[str, DerivedPiece]:
    """Returns the receipt's name too."""
    table = shards.put_table(results)
    values = results["value"]
    blocks = blocks_of(values)[0] if is_cells(values.type) else []
    piece = DerivedPiece(
        reads=reads, files=files, results=table, blocks=[block.file for block in blocks]
    )
    name = f"{folder}/{digest(piece)}.json"
    write_receipt(shards.root, name, Receipt(result=piece, warnings=[], guesses=[]))
    return name, piece


@dataclass(kw_only=True)
class TaskWorker:
    """Calls the function on a task's batches, and stores what it returns."""

    name: str
    function: Callable[..., Any]
    #: Whether it is built in, and so does without torch.
    is_measure: bool
    reduce: str
    #: Whether each row is one sample, so that numbers and texts need no cells.
    has_single_samples: bool
    shards: Shards
    #: Where its receipts go.
    folder: str
    columns: frozenset[str]
    #: Gives the hashes of a batch's key, for some rows of a split.
    input_hashes: Callable[[str, str, np.ndarray], np.ndarray]
    watch: FileWatch
    _callable: Callable[[Any], Any] | None = field(default=None, init=False)
    #: The buckets in which the length of its results was seen to follow the batch's size.
    _checked_buckets: set[tuple[int, ...]] = field(default_factory=set, init=False)

    def __call__(self, decoded: Iterable[Decoded]) -> TaskOutcome:
        parts = iter(decoded)
        task = next(parts)
        assert isinstance(task, DeriveTask)
        values: list[list[SampleValue]] = [[] for _ in task.rows]
        failed: dict[int, Rejection] = {}
        reads: set[str] = set()
        videos: dict[int, str] = {}
        for part in parts:
            if isinstance(part, FailedRow):
                failed.setdefault(part.owner, part.rejection)
                continue
            assert isinstance(part, DecodedBatch)
            batch = FunctionBatch(part.arrays, len(part.owners), self.columns)
            paths = [path for path in part.arrays.get("path", ()) if isinstance(path, str)]
            if len(paths) == batch.size:
                videos.update(zip(part.owners, paths, strict=True))
            else:
                paths = []
            seed = int(task.contents[part.owners[0]])
            results = self._checked_call(batch, paths, seed, task.spec.buckets)
            for owner, value in zip(part.owners, results, strict=True):
                values[owner].append(value)
            reads |= batch.keys_read
        done = np.array([owner for owner in range(len(values)) if owner not in failed], np.int64)
        with self._checking_results():
            column = self._column([row_arrays(values[owner]) for owner in done])
        inputs = {key: self.input_hashes(task.spec.split, key, task.rows[done]) for key in reads}
        keys = row_keys(task.contents[done], inputs)
        files = [self.watch.files_of(videos.get(owner, "")) for owner in done.tolist()]
        table = pa.table(
            {"key": keys, "value": column, "files": pa.array(files, pa.list_(FILE_STATE))}
        )
        shared_files = self.watch.shared_tables()
        receipt, piece = write_piece(self.shards, self.folder, sorted(reads), shared_files, table)
        return TaskOutcome(int(task.counts.sum()), receipt, piece, list(failed.values()))

    def _checked_call(
        self, batch: FunctionBatch, videos: list[str], seed: int, buckets: tuple[int, ...]
    ) -> list[SampleValue]:
        """A list of outputs, or an axis of frames, may be as long as one batch, but not as two."""
        if self.is_measure or batch.size == 1 or buckets in self._checked_buckets:
            return self._call(batch, videos, seed)
        smaller = batch.smaller()  # before the function changes the batch
        values = self._call(batch, videos, seed)
        try:
            self._call(smaller, None, seed)
        except RunError as error:
            raise RunError(
                f"{error}\nThat was in an extra call with {smaller.size} of the {batch.size} "
                "samples of the first batch, which checks that the result follows the batch's size."
            ) from error
        self._checked_buckets.add(buckets)
        return values

    def _call(self, batch: FunctionBatch, videos: list[str] | None, seed: int) -> list[SampleValue]:
        """Without `videos`, the files that the function reads are not watched."""
        if not self.is_measure:
            import torch  # noqa: F401  # before the seeding, which would else call twice
        no_grad = getattr(sys.modules.get("torch"), "no_grad", contextlib.nullcontext)
        is_watched = videos is not None and not self.is_measure
        watching: Any = self.watch.watching if is_watched else contextlib.nullcontext
        try:
            with generators.turn, generators.preserved():
                if self._callable is None:
                    with watching():
                        self._callable = generators.call_seeded([0], _instance, self.function)
                with no_grad(), watching(videos):
                    result = generators.call_seeded([seed], self._callable, batch)
        except RaydataError:
            raise
        except Exception as error:
            raise RunError(
                f"While {self.name!r} was derived, {name_of(self.function)} failed. Finished work "
                f"is kept.\n{traceback.format_exc(limit=-4)}"
            ) from error
        with self._checking_results():
            return sample_values(result, batch.size)

    @contextlib.contextmanager
    def _checking_results(self) -> Iterator[None]:
        try:
            yield
        except TypeError as error:
            raise RunError(
                f"{name_of(self.function)} cannot make the column {self.name!r}: {error}. Return "
                "one number, text or array for each sample, all of one type."
            ) from error

    def _column(self, rows: Sequence[TypedArray | None]) -> pa.Array:
        present = [row for row in rows if row is not None]
        if not present:
            return pa.nulls(len(rows))
        forms = {"text" if row.dtype == TEXT else _form_in_words(row) for row in present}
        if len(forms) > 1:
            raise TypeError(f"it returned both {' and '.join(sorted(forms))}")
        summaries = None
        if forms != {"arrays"}:
            summaries = _as_arrow([None if row is None else self._summary(row) for row in rows])
            if self.has_single_samples:
                return summaries
        dtypes = sorted({row.dtype for row in present})
        if len(dtypes) > 1:
            raise TypeError(f"it returned both {' and '.join(dtypes)}")
        writer = ArrayWriter(self.shards)
        for row in rows:
            writer.add(row)
        return writer.finish(summaries)

    def _summary(self, row: TypedArray) -> Any:
        if row.dtype == TEXT:
            return row.values[0].tobytes().rstrip(b"\0").decode()
        numbers = row.as_numbers()
        if self.has_single_samples:
            return numbers[0]
        return _REDUCTIONS[self.reduce](numbers.astype(np.float64))


def _form_in_words(row: TypedArray) -> str:
    return "arrays" if row.values.ndim > 1 or row.values.dtype.kind == "c" else "numbers"


def _as_arrow(summaries: list[Any]) -> pa.Array:
    present = [summary for summary in summaries if summary is not None]
    if isinstance(present[0], str):
        return pa.array(summaries, pa.large_string())
    is_null = np.array([summary is None for summary in summaries])
    numbers = np.zeros(len(summaries), np.array(present).dtype)
    numbers[~is_null] = present
    return pa.array(numbers, mask=is_null)


def _instance(function: Callable[..., Any]) -> Callable[[Any], Any]:
    """A class is made here, once, with the arguments that its config gives."""
    inner = function.func if isinstance(function, functools.partial) else function
    if inspect.isclass(inner):
        return function()
    with contextlib.suppress(TypeError):  # not every object can be copied
        return copy.copy(function)  # what it loads stays out of the user's object, as on an actor
    return function
