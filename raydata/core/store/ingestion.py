"""What an ingest works with: workers, and receipts by which it does only what is missing."""

import contextlib
import functools
import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from raydata.core.cluster import handover, nodes, runtime
from raydata.core.cluster.pool import ActorPool, Pool, TaskPool
from raydata.core.errors import (
    MissingFile,
    RunError,
    StorageError,
)
from raydata.core.findings import Findings, Progress
from raydata.core.io import storage
from raydata.core.io.inputs import MARKER
from raydata.core.io.storage import File
from raydata.core.store import versions
from raydata.core.store.base import AnyStore, changed_sources
from raydata.core.store.folder import claim
from raydata.core.store.receipts import (
    Receipt,
    Receipts,
    receipt_folder,
    receipt_name,
    restore_id_copies,
    write_receipt,
)
from raydata.core.store.shards import Shard, Shards, shards_in
from raydata.core.store.versions import Manifest

T = TypeVar("T")
Runner = Literal["actors", "tasks", "here"]


@dataclass(frozen=True)
class Task:
    """Work whose JSON result is kept as a receipt, and reused while `key` is the same."""

    #: JSON that covers the task's inputs and every option that shapes its result.
    key: Any
    #: What the stage's function gets.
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
    def num_actors(self) -> int | None:
        """None stands for as many as the cluster has CPUs."""
        return self._num_actors

    @property
    def is_on_this_machine(self) -> bool:
        """Whether its work stays here, in this process or on a Ray that raydata starts."""
        return self._num_actors == 0 or runtime.is_left_to_raydata()

    def will_read(self, files: Sequence[File]) -> None:
        """Name the source files before reading them, so that raydata checks that nodes see them."""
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
    """What `Store.build` gets as `run`. It runs tasks, and keeps their results in the store."""

    def __init__(
        self, uri: str, num_actors: int | None, progress: Progress, *, fresh: bool = False
    ) -> None:
        super().__init__(num_actors, progress)
        self.uri = uri
        self.tasks = {"done": 0, "reused": 0}
        self.claimed = False
        #: Whether it forgets the ids and splits of the versions before it.
        self.fresh = fresh
        #: For a source of a mix: the `Store.numbering` that its new classes are to continue.
        self.shared_numbering: dict[str, Any] = {}
        #: Closed once the manifest is published, or the ingest has failed. For a kind's locks.
        self.until_published = contextlib.ExitStack()
        #: For each source file of a task: whether any such task had to run.
        self.was_read: dict[str, bool] = {}
        self._receipts = Receipts(uri)
        #: The keys of the receipts that this ingest wrote, by their names.
        self._new_keys: dict[str, Any] = {}
        #: The ingests of the stores within this one, with what they published.
        self.nested_runs: list[tuple[Ingestion, AnyStore]] = []

    @functools.cached_property
    def shards(self) -> Shards:
        """Where the ingest writes. The folder is claimed only on first use.

        So bad input that is found earlier leaves nothing behind.
        """
        claim(self.uri)
        self.claimed = True
        self._unchecked.append(storage.join(self.uri, MARKER))
        return Shards(self.uri)

    @functools.cached_property
    def last(self) -> Manifest | None:
        """The latest version in the folder, as this ingest first saw it."""
        return versions.last_ingested(self.uri, fresh=self.fresh)

    def previous(self, kind: str) -> Manifest | None:
        """Return the last version's manifest, whose ids and splits this ingest must keep.

        It is None for a first ingest, under `--fresh`, and if the store was of another `kind`.
        """
        if self.fresh or self.last is None or self.last["kind"] != kind:
            return None
        restore_id_copies(Shards(self.uri), memory_shards(self.last))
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

    def keep_receipts(self, folder: str, user: str) -> None:
        """Make `--prune` leave a folder of receipts, until `user` names another."""
        self._receipts.keep(folder, user)

    def forget(self, receipt: str) -> None:
        self._receipts.delete(receipt)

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
        """Run `work(shards, task.input)` for each task, and return the results in order.

        A result is JSON. It is kept as a receipt, and a task that has one does not run again. Raise
        `version` whenever `work` comes to give another result for the same key, so that existing
        stores do the stage again.

        `runner` is `"actors"`, `"tasks"` or `"here"`. Ray Data actors take seconds to start, and
        suit long stages. Ray tasks suit short ones.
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

    def for_other_store(
        self, uri: str, progress: Progress, shared_numbering: dict[str, Any]
    ) -> "Ingestion":
        """An ingest with the same settings."""
        run = Ingestion(uri, self._num_actors, progress, fresh=self.fresh)
        run.shared_numbering = shared_numbering
        return run

    def delete_unused(self, needed: Iterable[str]) -> int:
        """All receipts and shards but this ingest's and the `needed`. Returns the bytes freed."""
        return self._receipts.prune(needed)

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


def memory_shards(manifest: Manifest) -> list[Shard]:
    sizes = shards_in(manifest.get("memory"))
    return [Shard(shard=name, bytes=size) for name, size in sizes.items()]


def _with_receipt(
    work: Callable[[Shards, Any], Any], shards: Shards, ticket: tuple[str, Any]
) -> Any:
    name, task_input = ticket
    try:
        result = work(shards, task_input)
    except (FileNotFoundError, PermissionError, MissingFile) as error:
        raise unreadable_file(error) from error
    write_receipt(shards.root, name, Receipt(result=result, warnings=[], guesses=[]))
    return result


def unreadable_file(error: Exception) -> StorageError:
    return StorageError(
        f"A file cannot be opened ({error}). Check the path and its permissions on every node, "
        "and run again; finished work is kept."
    )
