"""One ingest: claim the folder, do the work that is missing, and publish the manifest last."""

import contextlib
import functools
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import pyarrow as pa

from raydata.core.cluster import nodes, runtime
from raydata.core.cluster.pool import ActorPool
from raydata.core.cluster.tasks import map_tasks
from raydata.core.config.base import Config
from raydata.core.errors import InputError, RaydataError, RunError, StorageError, StoreError
from raydata.core.io import storage
from raydata.core.io.listing import MARKER
from raydata.core.io.storage import File
from raydata.core.order.hashing import digest
from raydata.core.progress import Progress, printable
from raydata.core.store.base import MANIFEST, Built, Manifest, Store
from raydata.core.store.shards import Shards, read_json, shards_in, write_json
from raydata.core.versions import Format

REPORT = "report.json"
MARKER_FORMAT = Format("folder marker", 1)
REPORT_FORMAT = Format("report", 1)
_SOURCES = pa.schema([("uri", pa.string()), ("size", pa.int64()), ("mtime_ns", pa.int64())])

S = TypeVar("S", bound=Store[Any, Any])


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


def claim(uri: str, purpose: str = "store") -> None:
    """Mark `uri` as raydata's, unless it holds something else."""
    marker = storage.join(uri, MARKER)
    if storage.stat(uri) is not None:
        raise StoreError(f"{uri} is a file. Choose a new or empty folder for the output.")
    # Listed first: whoever else is filling the folder wrote the marker before anything else.
    others = [name for name in storage.list_names(uri) if not name.startswith(MARKER)]
    if storage.stat(marker) is not None:
        owner = read_json(marker)
        MARKER_FORMAT.check(marker, owner)
        if (found := owner.get("purpose")) != purpose:
            raise StoreError(f"{uri} holds a {found}, not a {purpose}. Choose another folder.")
    elif others:
        raise StoreError(
            f"{uri} holds files that raydata did not write, such as {others[0]}. "
            "Choose a new or empty folder for the output."
        )
    else:
        write_json(marker, {**MARKER_FORMAT.header, "purpose": purpose})


class Ingestion:
    """What a kind's `build` works with."""

    def __init__(self, uri: str, num_actors: int | None, progress: Progress) -> None:
        self.uri, self.progress = uri, progress
        self.rejected: list[dict[str, str]] = []
        self.warnings: list[str] = []
        self.guesses: list[str] = []
        self.tasks = {"done": 0, "reused": 0}
        self.claimed = False
        self._num_actors = num_actors
        self._unchecked: list[str] = []
        self._receipts_used: set[str] = set()

    @functools.cached_property
    def shards(self) -> Shards:
        """Claims the folder on first use, so that bad input found earlier leaves nothing behind."""
        claim(self.uri)
        self.claimed = True
        self._unchecked.append(storage.join(self.uri, MARKER))
        return Shards(self.uri)

    @functools.cached_property
    def workers(self) -> int:
        """How many actors or tasks run at once. Zero means in this process."""
        if self._num_actors == 0:
            return 0
        cpus = nodes.cluster_cpus()
        return self._num_actors or cpus

    def will_read(self, files: Sequence[File]) -> None:
        """Before the next work leaves this process, every node must see a sample of these."""
        self._unchecked += [file.uri for file in files[:: len(files) // 16 + 1]]

    def _check_shared(self) -> None:
        if self._unchecked:
            nodes.require_shared(self._unchecked)
            self._unchecked = []

    @functools.cached_property
    def _on_disk(self) -> dict[str, int]:
        files = storage.list_files(storage.join(self.uri, "shards"))
        return {storage.name(file.uri): file.size for file in files}

    def warn(self, message: str) -> None:
        """Name something that was given and not used as given, with the option that settles it."""
        if message not in self.warnings:
            self.warnings.append(message)

    def show_guess(self, message: str) -> None:
        """Say in the summary what was worked out, where the config did not say."""
        if message not in self.guesses:
            self.guesses.append(message)

    def reject(self, source: str, reason: str) -> None:
        self.rejected.append({"source": source, "reason": reason})

    def check_budget(self, inputs: int, max_bad_fraction: float) -> None:
        """Stop if no input is usable, or too many are not."""
        bad = len(self.rejected)
        if bad < inputs and bad <= max_bad_fraction * inputs:
            return
        shown = "".join(f"\n  {item['source']}: {item['reason']}" for item in self.rejected[:5])
        headline = (
            f"None of the {inputs:,} inputs is usable. Fix them or the config."
            if bad >= inputs
            else f"{bad:,} of {inputs:,} inputs are unusable, past max_bad_fraction="
            f"{max_bad_fraction}. Fix them, or raise the limit."
        )
        assert self.shards  # the report needs the folder
        raise RunError(f"{headline}{shown}\nAll are listed in {storage.join(self.uri, REPORT)}.")

    def receipts(self, group: str, *, version: int) -> dict[str, Any]:
        """The results of a group's finished tasks whose shards are all still there."""
        folder = _receipt_folder(group, version)
        files = storage.list_files(storage.join(self.uri, "receipts", folder))
        names = (f"{folder}/{storage.name(file.uri)}" for file in files)
        found = {name: self._receipt(name) for name in names if storage.PARTIAL_PREFIX not in name}
        return {name: result for name, result in found.items() if result is not None}

    def _receipt(self, name: str) -> Any:
        try:
            result = read_json(storage.join(self.uri, "receipts", name))
        except (FileNotFoundError, NotADirectoryError, StoreError):
            return None
        return result if shards_in(result).items() <= self._on_disk.items() else None

    def reuse(self, receipt: str) -> None:
        self.tasks["reused"] += receipt not in self._receipts_used
        self._receipts_used.add(receipt)

    def result(self, group: str, key: Any, *, version: int) -> Any:
        """What a finished task with this key returned, or None."""
        return self._receipt(_receipt_name(group, version, key))

    def remember(self, group: str, key: Any, compute: Callable[[], Any], *, version: int) -> Any:
        """`compute()` in this process, unless it has a receipt. For steps made of many tasks."""
        name = _receipt_name(group, version, key)
        if (result := self._receipt(name)) is not None:
            self.reuse(name)
            return result
        result = compute()
        write_json(storage.join(self.shards.root, "receipts", name), result)
        self._receipts_used.add(name)
        self._on_disk.update(shards_in(result))
        return result

    def each(self, work: Callable[[Any], Any], tickets: Iterable[Any]) -> Iterator[Any]:
        """`work(ticket)` in Ray tasks, in order. Nothing is recorded, so any result will do."""
        if not self.workers:
            return map(work, tickets)
        self._check_shared()
        return map_tasks(work, tickets, self.workers)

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
        runner: Literal["actors", "tasks", "here"] = "actors",
        on_result: Callable[[Any], None] = lambda _: None,
    ) -> list[Any]:
        """`work(shards, task.input)` for each task without a receipt.

        Raise `version` whenever `work` comes to give another result for the same key, so that
        existing stores do the stage again.

        Ray Data actors take seconds to start, and suit long stages. Ray tasks suit short ones.
        """
        names = [_receipt_name(group or stage, version, task.key) for task in tasks]
        results = [
            self._receipt(name) if reusable and not task.redo else None
            for name, task in zip(names, tasks, strict=True)
        ]
        todo = [index for index, result in enumerate(results) if result is None]
        self._receipts_used.update(names)
        self.tasks["reused"] += len(tasks) - len(todo)
        if not todo:
            return results
        workers = 0 if runner == "here" else self.workers
        recorded = functools.partial(_with_receipt, work, self.shards)
        tickets = [(names[index], tasks[index].input) for index in todo]
        if workers:
            self._check_shared()
        if runner == "tasks" and workers:
            finished = map_tasks(recorded, tickets, workers)
        else:
            # Only a reservation makes an autoscaler add nodes.
            grow = bool(workers and nodes.autoscaler_limits()) and workers > nodes.cluster_cpus()
            pool = ActorPool(recorded, actors=workers, ahead=64 * workers, cpus_per_actor=int(grow))
            finished = pool.map(tickets)
        total = sum(tasks[index].weight for index in todo)
        with self.progress.stage(stage, total, unit) as advance, contextlib.closing(finished):
            for index, result in zip(todo, finished, strict=True):
                results[index] = result
                self._on_disk.update(shards_in(result))
                self.tasks["done"] += 1
                advance(tasks[index].weight)
                on_result(result)
        return results

    def prune(self, manifest: Manifest) -> int:
        """Delete what this ingest did not use. Returns the bytes freed."""
        receipts, shards = (storage.join(self.uri, name) for name in ("receipts", "shards"))
        keep, stale = shards_in(manifest), []
        for file in storage.list_files(receipts):
            if storage.relative(file.uri, receipts) in self._receipts_used:
                keep |= shards_in(read_json(file.uri))
            else:
                stale.append(file)
        stale += [file for file in storage.list_files(shards) if storage.name(file.uri) not in keep]
        for file in stale:
            storage.delete(file.uri)
        storage.delete_folder(storage.join(self.uri, "scratch"))
        return sum(file.size for file in stale)


def _receipt_folder(group: str, version: int) -> str:
    return group if version == 1 else f"{group}.v{version}"


def _receipt_name(group: str, version: int, key: Any) -> str:
    return f"{_receipt_folder(group, version)}/{digest(version, key)}.json"


def _with_receipt(
    work: Callable[[Shards, Any], Any], shards: Shards, ticket: tuple[str, Any]
) -> Any:
    name, task_input = ticket
    try:
        result = work(shards, task_input)
    except (FileNotFoundError, PermissionError) as error:
        raise _unreadable(error) from None
    write_json(storage.join(shards.root, "receipts", name), result)
    return result


def _unreadable(error: OSError) -> InputError:
    return InputError(f"{error}. Check the path and its permissions, on every node.")


def run_ingest(
    kind: type[S],
    config: Config,
    uri: str,
    *,
    num_actors: int | None,
    prune: bool = False,
    visible: bool = False,
    publish: Callable[[str, dict[str, Any], S | None], None] | None = None,
) -> S:
    """`publish(uri, report, store)` follows each `report.json`. A failed run has no store."""
    run, started = Ingestion(uri, num_actors, Progress(visible)), time.monotonic()

    def report(**fields: Any) -> dict[str, Any]:
        return {
            **REPORT_FORMAT.header,
            "kind": config.kind,  # type: ignore[attr-defined]
            **fields,
            "rejected": run.rejected,
            "warnings": run.warnings,
            "guesses": run.guesses,
            "tasks": run.tasks,
            "seconds": run.progress.seconds | {"total": round(time.monotonic() - started, 3)},
        }

    try:
        built = kind.build(config, run)
    except (FileNotFoundError, PermissionError) as error:
        raise _unreadable(error) from None
    except RaydataError as error:
        if run.claimed and not isinstance(error, StorageError):
            failed = report(status="failed", error=str(error), rows=0)
            write_json(storage.join(uri, REPORT), failed)
            if publish:
                publish(uri, failed, None)
        raise
    splits = {split: rows for split, rows in built.splits.items() if rows}
    done = report(
        status="done", rows=built.rows, splits=splits, counts=built.counts, **built.details
    )
    manifest = _manifest(run.shards, kind.format_version, config, built, done)
    write_json(storage.join(uri, MANIFEST), manifest, durable=True)
    write_json(storage.join(uri, REPORT), done)
    store = kind(uri, manifest, config)
    if publish:
        publish(uri, done, store)
    run.progress.say(summarise(uri, done))
    if prune:
        run.progress.say(f"  pruned: {run.prune(manifest) / 1e6:,.1f} MB")
    return store


def _manifest(
    shards: Shards, version: int, config: Config, built: Built[Any], report: dict[str, Any]
) -> Manifest:
    sources = pa.Table.from_pylist([File(*file)._asdict() for file in built.sources], _SOURCES)
    return {
        "format_version": version,
        "kind": report["kind"],
        "config": config.model_dump(mode="json", exclude_unset=True),
        "splits": report["splits"],
        "content_id": built.content_id,
        "content": built.content,
        "sources": shards.put_table(sources),
        "report": shards.put_json(report),
    }


def summarise(uri: str, report: dict[str, Any]) -> str:
    splits = ", ".join(f"{split} {rows:,}" for split, rows in report["splits"].items())
    lines = [
        f"Ingested {report['rows']:,} rows ({splits}) in {report['seconds']['total']:.1f} s: {uri}"
    ]
    if counts := report["counts"]:
        lines.append(", ".join(f"{name.replace('_', ' ')} {n:,}" for name, n in counts.items()))
    if report["tasks"]["reused"]:
        lines.append("tasks: {done:,} done, {reused:,} reused".format(**report["tasks"]))
    if rejected := report["rejected"]:
        lines.append(f"rejected: {len(rejected):,}, all listed in {REPORT}")
        lines += [f"  {item['source']}: {item['reason']}" for item in rejected[:3]]
    lines += [f"read as: {guess}" for guess in report["guesses"]]
    lines += [f"warning: {warning}" for warning in report["warnings"]]
    if log := runtime.log_path():
        lines.append(f"Ray's log: {log}")
    return "\n  ".join(printable(line, lines=False) for line in lines)
