"""One ingest: claim the folder, do the work that is missing, and publish the manifest last."""

import contextlib
import functools
import json
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import pyarrow as pa

from raydata.core.cluster import handover, nodes, runtime
from raydata.core.cluster.pool import ActorPool, Pool, TaskPool
from raydata.core.config.base import Config
from raydata.core.errors import (
    DamagedShard,
    InputError,
    MissingFile,
    RaydataError,
    RunError,
    StorageError,
)
from raydata.core.findings import Findings, Progress
from raydata.core.io import storage
from raydata.core.io.inputs import MARKER
from raydata.core.io.storage import File
from raydata.core.store import versions
from raydata.core.store.base import AnyStore, Built, changed_sources
from raydata.core.store.folder import claim, prune_frames
from raydata.core.store.receipts import (
    Receipt,
    Receipts,
    receipt_folder,
    receipt_name,
    restore_id_copies,
    save_id_copies,
    write_receipt,
)
from raydata.core.store.report import REPORT, REPORT_FORMAT, describe_pruning, summarise
from raydata.core.store.shards import Shard, Shards, shards_in, write_json
from raydata.core.store.versions import Manifest

_SOURCES = pa.schema([("uri", pa.string()), ("size", pa.int64()), ("mtime_ns", pa.int64())])

T = TypeVar("T")
S = TypeVar("S", bound=AnyStore)
#: Follows each `report.json`: the store's URI, the report, and the store unless the run failed.
Publish = Callable[[str, dict[str, Any], AnyStore | None], None]
Runner = Literal["actors", "tasks", "here"]


@dataclass(frozen=True)
class Task:
    """Work whose JSON result is kept as a receipt, and reused while `key` is the same."""

    #: JSON that covers the task's inputs and every option that shapes its result.
    key: Any
    input: Any
    #: The task's part of the progress bar.
    weight: int = 1
    #: Run it even if it has a receipt.
    redo: bool = False
    #: The source files that it reads, for the summary.
    files: Sequence[str] = ()


class Scan(Findings):
    """A pass over source files that keeps nothing: its findings, its progress and its workers.

    By default it works in this process, and shows nothing.
    """

    def __init__(self, num_actors: int | None = 0, progress: Progress | None = None) -> None:
        super().__init__()
        self.progress = progress or Progress(visible=False)
        self._num_actors = num_actors
        self._sources: list[File] = []
        #: Paths that every node must see, and that no node was asked about yet.
        self._unchecked: list[str] = []

    @property
    def is_on_this_machine(self) -> bool:
        """Whether its work stays here, in this process or on a Ray that raydata starts."""
        return self._num_actors == 0 or runtime.is_left_to_raydata()

    def will_read(self, files: Sequence[File]) -> None:
        """Before the next work leaves this process, every node must see a sample of these."""
        self._sources += files
        self._unchecked += [file.uri for file in files[:: len(files) // 16 + 1]]

    def each(
        self, work: Callable[[Any], T], tickets: Iterable[Any], *, here: bool = False
    ) -> Iterator[T]:
        """`work(ticket)` in Ray tasks, in order. Nothing is recorded, so any result will do.

        With `here` it runs in this process, which suits data that is small or already in memory.
        """
        if here:
            return map(work, tickets)
        return self._pool(work, "tasks").map(tickets)

    def _pool(self, work: Callable[[Any], Any], runner: Runner) -> handover.OrderedMap:
        if runner == "here" or self._num_actors == 0:
            return TaskPool(work, workers=0, ahead=0)
        on_ray = functools.partial(self._pool_on_ray, runner)
        return handover.without_waiting(work, on_ray, runner=runner)

    def _pool_on_ray(self, runner: Runner, work: Callable[[Any], Any]) -> Pool:
        cpus = nodes.cluster_cpus()
        workers = self._num_actors or cpus
        if self._unchecked:
            nodes.require_shared(self._unchecked)
            self._unchecked = []
        if runner == "tasks":
            return TaskPool(work, workers=workers, ahead=64 * workers)
        # Only a reservation makes an autoscaler add nodes.
        grow = workers > cpus and nodes.can_grow() and nodes.has_a_free_cpu()
        return ActorPool(work, actors=workers, ahead=64 * workers, cpus_per_actor=int(grow))


class Ingestion(Scan):
    """What a kind's `build` works with: a scan that keeps its results in the store at `uri`."""

    def __init__(
        self, uri: str, num_actors: int | None, progress: Progress, *, fresh: bool = False
    ) -> None:
        super().__init__(num_actors, progress)
        self.uri = uri
        self.tasks = {"done": 0, "reused": 0}
        self.claimed = False
        #: Whether it forgets the ids and splits of the versions before it.
        self.fresh = fresh
        #: Closed once the manifest is published, or the ingest has failed. For a kind's locks.
        self.until_published = contextlib.ExitStack()
        #: For each source file of a task: whether any such task had to run.
        self.was_read: dict[str, bool] = {}
        self._receipts = Receipts(uri)
        #: The keys of the receipts that this ingest wrote, by their names.
        self._new_keys: dict[str, Any] = {}
        #: The ingests of the stores within this one, with what they published.
        self._nested: list[tuple[Ingestion, AnyStore]] = []

    @functools.cached_property
    def shards(self) -> Shards:
        """Claims the folder on first use, so that bad input found earlier leaves nothing behind."""
        claim(self.uri)
        self.claimed = True
        self._unchecked.append(storage.join(self.uri, MARKER))
        return Shards(self.uri)

    @functools.cached_property
    def last(self) -> Manifest | None:
        """The latest version in the folder, as this ingest first saw it."""
        return versions.last_ingested(self.uri, fresh=self.fresh)

    def previous(self, kind: str) -> Manifest | None:
        """The version whose ids and splits this ingest must keep. Its `memory` is whole."""
        if self.fresh or self.last is None or self.last["kind"] != kind:
            return None
        restore_id_copies(Shards(self.uri), _memory_shards(self.last))
        return self.last

    def receipts(self, group: str, *, version: int) -> dict[str, Any]:
        """The results of a group's finished tasks whose shards are all whole."""
        names = self._receipts.names(receipt_folder(group, version))
        receipts = {name: self._receipts.find(name) for name in names}
        return {name: receipt["result"] for name, receipt in receipts.items() if receipt}

    def reuse(self, receipt: str) -> None:
        if receipt not in self._receipts.used:
            self.tasks["reused"] += 1
            self._receipts.used.add(receipt)

    def result(self, group: str, key: Any, *, version: int) -> Any:
        """What a finished task with this key returned, or None."""
        receipt = self._receipts.find(receipt_name(group, version, key))
        return receipt["result"] if receipt else None

    def remember(self, group: str, key: Any, compute: Callable[[], Any], *, version: int) -> Any:
        """`compute()` in this process, unless it has a receipt. For steps made of many tasks.

        Its warnings and guesses are given again whenever the receipt is reused.
        """
        name = receipt_name(group, version, key)
        if receipt := self._receipts.find(name):
            self.reuse(name)
            self._repeat(receipt)
            return receipt["result"]
        earlier_warnings = self.warnings
        earlier_guesses = self.guesses
        self.warnings = []
        self.guesses = []
        receipt = Receipt(result=None, warnings=self.warnings, guesses=self.guesses)
        try:
            receipt["result"] = compute()
        finally:
            self.warnings = earlier_warnings
            self.guesses = earlier_guesses
            self._repeat(receipt)
        write_receipt(self.shards.root, name, receipt)
        self._receipts.note_written(name, receipt["result"])
        self._new_keys[name] = key
        return receipt["result"]

    def _repeat(self, receipt: Receipt) -> None:
        self.include(Findings(warnings=receipt["warnings"], guesses=receipt["guesses"]))

    @contextlib.contextmanager
    def scratch(self) -> Iterator[str]:
        """A folder that every worker sees, for what one stage hands to the next."""
        folder = storage.join(self.shards.root, "scratch", uuid.uuid4().hex)
        try:
            yield folder
        finally:
            with contextlib.suppress(StorageError):  # `--prune` clears what is left
                storage.delete_folder(folder)

    def map(
        self,
        stage: str,
        work: Callable[[Shards, Any], Any],
        tasks: Sequence[Task],
        *,
        version: int,
        unit: str = "tasks",
        group: str | None = None,
        reusable: bool = True,
        runner: Runner = "actors",
        on_result: Callable[[Any], None] = lambda _: None,
    ) -> list[Any]:
        """`work(shards, task.input)` for each task without a receipt.

        Raise `version` whenever `work` comes to give another result for the same key, so that
        existing stores do the stage again.

        Ray Data actors take seconds to start, and suit long stages. Ray tasks suit short ones.
        """
        names = [receipt_name(group or stage, version, task.key) for task in tasks]
        results: list[Any] = [None] * len(tasks)
        todo = []
        for index, (name, task) in enumerate(zip(names, tasks, strict=True)):
            receipt = self._receipts.find(name) if reusable and not task.redo else None
            if receipt:
                results[index] = receipt["result"]
            else:
                todo.append(index)
                self._new_keys[name] = task.key
        self._receipts.used.update(names)
        self.was_read = {uri: False for task in tasks for uri in task.files} | self.was_read
        self.was_read |= {uri: True for index in todo for uri in tasks[index].files}
        self.tasks["reused"] += len(tasks) - len(todo)
        if not todo:
            return results
        pool = self._pool(functools.partial(_with_receipt, work, self.shards), runner)
        finished = pool.map([(names[index], tasks[index].input) for index in todo])
        total = sum(tasks[index].weight for index in todo)
        with self.progress.stage(stage, total, unit) as advance, contextlib.closing(finished):
            for index, result in zip(todo, finished, strict=True):
                results[index] = result
                self._receipts.note_written(names[index], result)
                self.tasks["done"] += 1
                advance(tasks[index].weight)
                on_result(result)
        return results

    def nested(self, kind: type[S], config: Config, uri: str, name: str, publish: Publish) -> S:
        """Another store's ingest, whose warnings and rejections this one gives under `name`."""
        with self.progress.timed(name):
            progress = Progress(self.progress.visible)
            start = functools.partial(Ingestion, uri, self._num_actors, progress, fresh=self.fresh)
            store, run = _ingest(kind, config, start, publish)
        self._nested.append((run, store))
        report = store.report
        findings = Findings(
            warnings=report["warnings"], guesses=report["guesses"], rejected=report["rejected"]
        )
        self.include(findings, prefix=f"{name}: ")
        for outcome, count in report["tasks"].items():
            self.tasks[outcome] += count
        return store

    def require_unchanged(self, sources: Sequence[File] = ()) -> None:
        """Stop if one of these, or a file named to `will_read`, changed during the ingest."""
        changed = changed_sources([*self._sources, *sources])
        if not changed:
            return
        # They may hold parts of both versions, and would be reused if the first came back.
        quoted = [json.dumps(uri) for uri in changed]
        for name, key in self._new_keys.items():
            text = json.dumps(key)
            if any(uri in text for uri in quoted):
                self._receipts.delete(name)
        raise RunError(
            f"{len(changed):,} source(s) changed while the ingest ran, such as "
            f"{next(iter(changed))}. Run it again once nothing writes to them."
        )

    def prune(self, store: AnyStore) -> None:
        """Delete what neither this ingest nor a pinned version uses, and say so."""
        kept = versions.prune_versions(self.uri, store.manifest)
        sources = [
            uri
            for version in kept.manifests
            for uri in self.shards.table(version["sources"])["uri"].to_pylist()
        ]
        needed = kept.shards
        for version in kept.manifests:
            if version["kind"] == store.kind:
                needed.update(type(store)(self.uri, version).listed_shards())
        freed = self._receipts.prune(needed) + prune_frames(self.uri, sources)
        self.progress.say(describe_pruning(kept, freed))
        for run, published in self._nested:  # only now have the pins of deleted versions ended
            run.prune(published)


def _memory_shards(manifest: Manifest) -> list[Shard]:
    sizes = shards_in(manifest.get("memory"))
    return [Shard(shard=name, bytes=size) for name, size in sizes.items()]


def _with_receipt(
    work: Callable[[Shards, Any], Any], shards: Shards, ticket: tuple[str, Any]
) -> Any:
    name, task_input = ticket
    try:
        result = work(shards, task_input)
    except (FileNotFoundError, PermissionError, MissingFile) as error:
        raise _unreadable(error) from error
    write_receipt(shards.root, name, Receipt(result=result, warnings=[], guesses=[]))
    return result


def _unreadable(error: Exception) -> StorageError:
    return StorageError(
        f"A file cannot be opened ({error}). Check the path and its permissions on every node, "
        "and run again; finished work is kept."
    )


def _build(kind: type[AnyStore], config: Config, run: Ingestion) -> Built[Any]:
    try:
        built = kind.build(config, run)
    except (FileNotFoundError, PermissionError) as error:
        raise _unreadable(error) from error
    except InputError:
        run.require_unchanged()  # a file that is being written looks like a damaged one
        raise
    run.require_unchanged(built.sources)
    return built


class _Overtaken(Exception):
    """Another ingest published a version that this one did not go on from."""


def run_ingest(
    kind: type[S],
    config: Config,
    uri: str,
    *,
    num_actors: int | None,
    prune: bool = False,
    fresh: bool = False,
    visible: bool = False,
    publish: Publish | None = None,
) -> S:
    def start() -> Ingestion:
        return Ingestion(uri, num_actors, Progress(visible), fresh=fresh)

    store, run = _ingest(kind, config, start, publish)
    if prune:
        run.prune(store)
    return store


def _ingest(
    kind: type[S], config: Config, start: Callable[[], Ingestion], publish: Publish | None
) -> tuple[S, Ingestion]:
    """Starts over from its receipts if it is overtaken, or meets a damaged shard.

    A remote store's shards are reused unread. A damaged one is marked, and then made again.
    """
    met: set[str] = set()
    while True:
        run = start()
        runtime.require_lasting(run.uri, "--out")
        try:
            return _ingest_once(kind, config, run, publish), run
        except _Overtaken:
            continue
        except DamagedShard as error:
            if str(error) in met:  # it is another store's, or cannot be marked
                raise
            met.add(str(error))


def _ingest_once(kind: type[S], config: Config, run: Ingestion, publish: Publish | None) -> S:
    uri = run.uri
    started = time.monotonic()
    last = run.last
    if last and last["kind"] == config.kind:  # type: ignore[attr-defined]
        kind.require_readable(uri, last)

    def report(**fields: Any) -> dict[str, Any]:
        return {
            **REPORT_FORMAT.header,
            "kind": config.kind,  # type: ignore[attr-defined]
            **fields,
            "rejected": run.rejected,
            "warnings": run.warnings,
            "guesses": run.guesses,
            "tasks": run.tasks,
            "files": {
                "read": sum(run.was_read.values()),
                "reused": [*run.was_read.values()].count(False),
            },
            "seconds": run.progress.seconds | {"total": round(time.monotonic() - started, 3)},
        }

    def write_report(fields: dict[str, Any], store: S | None) -> None:
        write_json(storage.join(uri, REPORT), fields)
        if publish:
            publish(uri, fields, store)

    with run.until_published:
        try:
            built = _build(kind, config, run)
        except RaydataError as error:
            if run.claimed and not isinstance(error, StorageError):
                write_report(report(status="failed", error=str(error), rows=0), None)
            raise
        splits = {split: rows for split, rows in built.splits.items() if rows}
        done = report(
            status="done", rows=built.rows, splits=splits, counts=built.counts, **built.details
        )
        manifest = _manifest(run.shards, kind.format_version, config, built, done)
        manifest = _numbered(kind(uri, manifest, config), run, built)
        save_id_copies(run.shards, _memory_shards(manifest))
        if _was_overtaken(run, manifest):
            raise _Overtaken
        versions.publish_version(uri, manifest, last)
        store = kind(uri, manifest, config)
        write_report(store.report, store)
        run.progress.say(summarise(uri, store.report, last and versions.version_of(last)))
    return store


def _was_overtaken(run: Ingestion, manifest: Manifest) -> bool:
    """Whether another ingest has published meanwhile, and not the very same version."""
    latest = versions.last_ingested(run.uri, fresh=run.fresh)
    if latest is None or latest == run.last:
        return False
    return any(latest.get(key) != manifest.get(key) for key in ("version", "content_id", "config"))


def _numbered(store: AnyStore, run: Ingestion, built: Built[Any]) -> Manifest:
    """A new store's manifest, as the next version, or as the last one if nothing has changed."""
    manifest = store.manifest
    last = run.last
    forgets = run.fresh and last and last.get("memory") != manifest.get("memory")
    if last and not forgets and _gives_the_same_batches(store, last):
        return versions.as_same_version(manifest, last)
    fresh = run.fresh or last is None or last["kind"] != store.kind
    return versions.as_next_version(run.uri, manifest, last, built.changes, fresh=fresh)


def _gives_the_same_batches(store: AnyStore, last: Manifest) -> bool:
    if (last["kind"], last["content_id"]) != (store.kind, store.manifest["content_id"]):
        return False
    before = type(store)(store.uri, last).config
    options = set(store.batch_options)
    now = store.config.model_dump(mode="json", include=options)
    return before.model_dump(mode="json", include=options) == now


def _manifest(
    shards: Shards, version: int, config: Config, built: Built[Any], report: dict[str, Any]
) -> Manifest:
    sources = pa.Table.from_pylist([File(*file)._asdict() for file in built.sources], _SOURCES)
    return {
        "format_version": version,
        "kind": report["kind"],
        "config": config.model_dump(mode="json", exclude_unset=True),
        "changed_defaults": list(config.earlier_defaults),
        "splits": report["splits"],
        "content_id": built.content_id,
        "content": built.content,
        "sources": shards.put_table(sources),
        "report": shards.put_json(report),
        "memory": built.memory,
    }
