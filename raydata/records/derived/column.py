"""`derive`: a function's values for all samples, of which only the missing ones are computed.

Results lie in receipts, in a folder for the function and the options that shape its batches. There
each is found by a key that covers the content of its video or episode, and every column that the
function read. So a new name, split, label or filter costs nothing unless the function looked at it.
A result is used only while the files that the function read are unchanged.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.arrays import offsets_of
from raydata.core.cluster import batch_map, nodes
from raydata.core.config.fingerprints import identity
from raydata.core.config.functions import load_function, name_of
from raydata.core.errors import ConfigError, RunError
from raydata.core.findings import Rejection
from raydata.core.io import storage
from raydata.core.io.inputs import MARKER
from raydata.core.loader import tensors
from raydata.core.order.hashing import digest, hash_text, mix
from raydata.core.order.positions import EpochSpec
from raydata.core.source import SampleSource
from raydata.core.store.array_columns import in_one_piece
from raydata.core.store.ingestion import Ingestion
from raydata.records.batch_columns import row_hashes
from raydata.records.derived import measures
from raydata.records.derived.config import MEASURES, Derive
from raydata.records.derived.derivation import Derivation
from raydata.records.derived.file_states import FileChecker, FileState, state_of
from raydata.records.derived.file_watch import FileWatch
from raydata.records.derived.function_batches import PRESENCE
from raydata.records.derived.results import DerivedResults
from raydata.records.derived.tasks import DeriveTask, TaskDecoder, TaskOutcome, TaskWorker, row_keys

if TYPE_CHECKING:
    from raydata.records.curation.store import CuratedStore

    _Curated = CuratedStore[Any, Any]

#: Raise it when the same function, options and sample come to give another result.
_VERSION = 3
#: They leave an evaluation sample as it is. A sample's own bucket is part of its key.
_IDLE_OPTIONS = {"augment", "clips_per_read", "weight_column", "buckets"}
#: Values are for evenly spaced clips, cropped at the centre, wherever their video is in its split.
_PASS_OPTIONS = {
    "keys": None,
    "clip_sampling": "auto",
    "crops_per_clip": 1,
    "keep_video_index": False,
}
#: The columns of `samples()` that say which frames a sample has.
_FACTS = ("content_hash", "frames", "height", "width", "duration", "rate")
_MAX_TASK_SAMPLES = 1024
_MAX_TASK_BYTES = 256 << 20
_TASKS_PER_ACTOR = 16
_FAILURES_SHOWN = 5


class DerivedColumn(NamedTuple):
    #: The value of each video or episode. It is null if that cannot be read.
    by_split: dict[str, pa.Array]
    derivation: Derivation


class _Identity(NamedTuple):
    #: Of a function's code and values, but not of any file's bytes.
    digest: str
    named_files: tuple[str, ...]


#: A run in this process may change what its function uses, as by loading a model into a global.
#: For the identity after such a run, this has the one before it.
_first_identities: dict[_Identity, _Identity] = {}
#: By a function's identity, the files that it has read in this process, and so may not read again.
_files_read: dict[_Identity, dict[str, FileState]] = {}


class _Part(NamedTuple):
    """The rows of a split that are in one bucket, and one task that has them all."""

    whole: DeriveTask
    sample_bytes: int


class _InputHashes:
    """What a key of a batch holds for each row, apart from what the row's content settles."""

    def __init__(self, store: "_Curated") -> None:
        self._store = store
        self._columns: dict[tuple[str, str], pa.Array | pa.ChunkedArray | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store,)

    def _column(self, split: str, key: str) -> pa.Array | pa.ChunkedArray | None:
        if (split, key) not in self._columns:
            self._columns[split, key] = self._read_column(split, key)
        return self._columns[split, key]

    def _read_column(self, split: str, key: str) -> pa.Array | pa.ChunkedArray | None:
        store = self._store
        added = store.added_columns(split)
        if key in added.column_names:
            return added[key]
        if key in store.column_names:
            return store.samples(split, columns=[key])[key]
        return store.content_of_key(split, key)

    def __call__(self, split: str, key: str, rows: np.ndarray) -> np.ndarray:
        if key.startswith(PRESENCE):
            names = sorted(self._store.column_names)
            answer = names if key == PRESENCE else key.removeprefix(PRESENCE) in names
            return np.full(len(rows), hash_text(digest(answer)), np.uint64)
        column = self._column(split, key)
        if column is not None:
            classes = digest(self._store.numbering().get(key))
            return mix(row_hashes(column.take(rows)), np.uint64(hash_text(classes)))
        return np.full(len(rows), hash_text(digest(self.statistics_behind([key]))), np.uint64)

    def statistics_behind(self, keys: Sequence[str]) -> list[Any]:
        """Those by which these keys of a batch may have been scaled."""
        split = next(iter(self._store.splits))
        keys = [key for key in keys if not key.startswith(PRESENCE)]
        scalable = [key for key in keys if self._column(split, key) is None]
        fitted = self._store.fitted() if scalable else None
        return [fitted.get(key, fitted) for key in scalable] if fitted else []


class _Recipe(NamedTuple):
    function: Callable[..., Any]
    function_identity: _Identity
    #: The checksum of each, by its path.
    named_files: dict[str, str]
    is_measure: bool
    #: With the options for the function's batches.
    store: "_Curated"
    #: A hash of the function, and of all options that shape its results.
    identity: str


def _identity(function: Callable[..., Any], warn: Callable[[str], None]) -> _Identity:
    paths = set()

    def describe_file(path: str) -> str:
        paths.add(path)
        return path

    function_digest = identity(function, warn, describe_file)
    current = _Identity(function_digest, named_files=tuple(sorted(paths)))
    return _first_identities.get(current, current)


def _recipe(store: "_Curated", name: str, derive: Derive, warn: Callable[[str], None]) -> _Recipe:
    function, measure = _function_of(name, derive)
    options = {key: value for key, value in _PASS_OPTIONS.items() if key in store.batch_options}
    options |= measures.options_for(measure, store) if measure else {}
    options |= derive.options
    try:
        store = store.with_options(**options)
    except ConfigError:  # if the cache lacks such frames, the sources have them
        store = store.with_options(**{"cache": "none"} | options)
    function_identity = _identity(function, warn)
    checksums = {path: state_of(path)["checksum"] for path in function_identity.named_files}
    shaping = digest(_VERSION, function_identity, checksums, derive.reduce, _shaping(store))
    return _Recipe(
        function=function,
        function_identity=function_identity,
        named_files=checksums,
        is_measure=bool(measure),
        store=store,
        identity=shaping,
    )


def derive_column(
    run: Ingestion, store: "_Curated", name: str, derive: Derive, fitted: Any = None
) -> DerivedColumn:
    """The function's batches are scaled by `fitted`, or else by the store's own statistics."""
    recipe = _recipe(store, name, derive, run.warn)
    store = recipe.store.with_fitted(fitted)
    parts = [part for split in store.splits for part in _parts_of(store, split)]
    results = DerivedResults(run, name, recipe.identity)
    hashes = _InputHashes(store)

    def find(task: DeriveTask) -> np.ndarray:
        def keys_for(reads: Sequence[str]) -> np.ndarray:
            inputs = {key: hashes(task.spec.split, key, task.rows) for key in reads}
            return row_keys(task.contents, inputs)

        return results.find(keys_for, len(task.rows))

    todo = [part._replace(whole=_with_rows(part.whole, find(part.whole) < 0)) for part in parts]
    todo = [part for part in todo if len(part.whole.rows)]
    missing = sum(len(part.whole.rows) for part in todo)
    failures: list[Rejection] = []
    if todo:
        if results.changed_files:
            run.progress.say(f"{name}: {_some(results.changed_files)} changed since an earlier run")
        with _files_known(recipe, name, is_here=run.num_actors == 0) as files:
            worker = TaskWorker(
                name=name,
                function=recipe.function,
                is_measure=recipe.is_measure,
                reduce=derive.reduce,
                has_single_samples=getattr(store.config, "clips_per_video", None) == 1,
                shards=run.shards,
                folder=results.folder,
                columns=frozenset(store.column_names),
                input_hashes=hashes,
                watch=FileWatch(run.shards, files),
            )
            failures = _compute(run, store, derive, worker, todo, results)
        results.merge_small_pieces()
    columns = {}
    for split in store.splits:
        of_split = [part.whole for part in parts if part.whole.spec.split == split]
        places = np.empty(sum(len(task.rows) for task in of_split), np.int64)
        for task in of_split:
            places[task.rows] = find(task)
        columns[split] = results.values(places)
    _report(run, store, name, columns, missing, failures)
    keys_read = results.keys_read()
    statistics = hashes.statistics_behind(keys_read)
    derivation = Derivation(
        recipe=digest(recipe.identity, statistics),
        fitted=store.fitted() if statistics else None,
        inputs=sorted(set(keys_read).intersection(store.column_names)),
        named_files=recipe.named_files,
        read_files=results.first_files(),
    )
    return DerivedColumn(columns, derivation)


@contextlib.contextmanager
def _files_known(recipe: _Recipe, name: str, is_here: bool) -> Iterator[dict[str, FileState]]:
    """Around a run: the files that the function has read before. An actor starts with none."""
    if not is_here:
        yield {}
        return
    files = _files_read.setdefault(recipe.function_identity, {})
    try:
        yield files
    finally:
        after = _identity(recipe.function, warn=lambda _: None)
        _first_identities[after] = recipe.function_identity
    if outdated := FileChecker().changed(files.values()):
        raise RunError(
            f"{_some(outdated)} changed after {name_of(recipe.function)} read it in this "
            f"process, and was not read again, so {name!r} may be from the old content. "
            "Start a new process, or load it in the constructor of a class."
        )


def _some(paths: Collection[str]) -> str:
    return min(paths) + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")


def _function_of(name: str, derive: Derive) -> tuple[Callable[..., Any], str | None]:
    """The function, and its name if it is a built-in measure."""
    if derive.function is not None:
        return load_function(derive.function), None
    measure = derive.measure or name
    if measure not in MEASURES:
        raise ConfigError(
            f"{name!r} needs a function, since it is no built-in measure "
            f"({' or '.join(MEASURES)}). Pass one, or name it as file.py:name."
        )
    return getattr(measures, measure), measure


def _shaping(store: "_Curated") -> list[Any]:
    """All that evaluation samples depend on, besides their own video or episode."""
    config = store.config
    keys = set(store.batch_options - _IDLE_OPTIONS)
    if store.bucket_shapes:
        keys -= {"size", "clip_len"}
    options = config.model_dump(mode="json", include=keys, exclude_defaults=True)
    return [options, store.content["cache"] if config.cache != "none" else None]


def _parts_of(store: "_Curated", split: str) -> Iterator[_Part]:
    spec = EpochSpec(split=split, seed=0, global_batch_size=1, shuffle=False, drop_last=False)
    known = store.column_names
    facts = store.samples(split, columns=["sample_id", *(key for key in _FACTS if key in known)])
    contents = mix(*(row_hashes(facts[key]) for key in _FACTS if key in known))
    ids = in_one_piece(facts["sample_id"]).to_numpy()
    by_id = np.argsort(ids)
    shapes = store.bucket_shapes
    for bucket in range(len(shapes) or 1):
        part_spec = dataclasses.replace(spec, buckets=(bucket,)) if shapes else spec
        source = store.source(part_spec)
        if not source.total:
            continue
        inventory = source.inventory()
        assert inventory is not None and isinstance(source, SampleSource)
        rows = by_id[ids.searchsorted(inventory.ids, sorter=by_id)]
        counts = np.array(inventory.sizes, np.int64)
        shape = digest([shapes[bucket].size, shapes[bucket].clip_len] if shapes else None)
        whole = DeriveTask(
            spec=part_spec,
            starts=offsets_of(counts)[:-1],
            counts=counts,
            contents=mix(contents[rows], counts, np.uint64(hash_text(shape))),
            rows=rows,
        )
        yield _Part(whole, _sample_bytes(source))


def _sample_bytes(source: SampleSource) -> int:
    sizes: list[int] = []
    tensors.map_leaves(
        lambda array: sizes.append(array.nbytes),
        source.blank(),
        lambda item: hasattr(item, "nbytes"),
    )
    return sum(sizes) + 1


def _with_rows(task: DeriveTask, chosen: np.ndarray | slice) -> DeriveTask:
    return DeriveTask(
        spec=task.spec,
        starts=task.starts[chosen],
        counts=task.counts[chosen],
        contents=task.contents[chosen],
        rows=task.rows[chosen],
    )


def _cut_tasks(todo: Sequence[_Part], batch_size: int, actors: int) -> list[DeriveTask]:
    """Small enough that a killed run loses little, and that all actors end at about one time."""
    total = sum(int(part.whole.counts.sum()) for part in todo)
    share = min(total // (actors * _TASKS_PER_ACTOR), _MAX_TASK_SAMPLES)
    tasks = []
    for whole, sample_bytes in todo:
        samples = max(min(share, _MAX_TASK_BYTES // sample_bytes) // batch_size, 1) * batch_size
        samples = min(samples, math.ceil(total / actors))
        numbers = offsets_of(whole.counts)[:-1] // samples
        edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]
        tasks += [_with_rows(whole, slice(*span)) for span in itertools.pairwise(edges)]
    return tasks


def _outcomes(
    run: Ingestion, store: "_Curated", derive: Derive, worker: TaskWorker, todo: Sequence[_Part]
) -> Generator[TaskOutcome, None, None]:
    decoder = TaskDecoder(store, derive.batch_size)
    if run.num_actors == 0:
        for task in _cut_tasks(todo, derive.batch_size, actors=1):
            yield worker(decoder(task))
        return
    actors = batch_map.count_actors(run.num_actors, derive.num_gpus)
    media = store.source(todo[0].whole.spec).shared_paths()
    nodes.require_shared([storage.join(run.uri, MARKER), *media])
    tasks = _cut_tasks(todo, derive.batch_size, actors)
    with run.scratch() as scratch:
        yield from batch_map.map_on_actors(
            decoder, worker, tasks, actors=actors, num_gpus=derive.num_gpus, scratch=scratch
        )


def _compute(
    run: Ingestion,
    store: "_Curated",
    derive: Derive,
    worker: TaskWorker,
    todo: Sequence[_Part],
    results: DerivedResults,
) -> list[Rejection]:
    """Returns the rows that could not be read."""
    failures: list[Rejection] = []
    total = sum(int(part.whole.counts.sum()) for part in todo)
    outcomes = _outcomes(run, store, derive, worker, todo)
    stage = run.progress.stage(f"derive {worker.name}", total, "samples")
    with stage as advance, contextlib.closing(outcomes):
        for outcome in outcomes:
            results.add(outcome.receipt, outcome.piece, name_of(worker.function))
            run.tasks["done"] += 1
            failures += outcome.rejected
            advance(outcome.samples)
    return failures


def _report(
    run: Ingestion,
    store: "_Curated",
    name: str,
    columns: dict[str, pa.Array],
    missing: int,
    failures: list[Rejection],
) -> None:
    rows = sum(map(len, columns.values()))
    limit = store.config.max_bad_fraction
    failures = sorted(failures, key=lambda failure: failure["source"])
    shown = [f"{failure['source']}: {failure['reason']}" for failure in failures[:_FAILURES_SHOWN]]
    problem = f"{len(failures):,} of {rows:,} {store.unit} could not be read to derive {name!r}"
    if len(failures) / rows > limit or len(failures) == rows:
        raise RunError(
            f"{problem}, past max_bad_fraction={limit}. Fix them, or raise the limit; the other "
            "results are kept.\n  " + "\n  ".join(shown)
        )
    if failures:
        run.warn(f"{problem}, and have no value in it: {'; '.join(shown)}")
    run.progress.say(
        f"{name}: derived for {missing - len(failures):,} {store.unit}, and reused for "
        f"{rows - missing:,}"
    )
