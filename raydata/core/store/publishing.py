"""An ingest from start to end: build a version, number it, and publish its manifest last."""

import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import pyarrow as pa

from raydata.core.cluster import runtime
from raydata.core.config.base import Config
from raydata.core.errors import (
    DamagedShard,
    InputError,
    RaydataError,
    StorageError,
)
from raydata.core.findings import Findings, Progress
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.store import versions
from raydata.core.store.base import AnyStore, Built
from raydata.core.store.ingestion import Ingestion, memory_shards, unreadable_file
from raydata.core.store.pruning import prune_store
from raydata.core.store.receipts import save_id_copies
from raydata.core.store.report import REPORT, REPORT_FORMAT, summarise
from raydata.core.store.shards import Shards, write_json
from raydata.core.store.versions import Manifest

_SOURCES = pa.schema([("uri", pa.string()), ("size", pa.int64()), ("mtime_ns", pa.int64())])

S = TypeVar("S", bound=AnyStore)
#: Follows each `report.json`: the store's URI, the report, and the store unless the run failed.
Publish = Callable[[str, dict[str, Any], AnyStore | None], None]


def _build(kind: type[AnyStore], config: Config, run: Ingestion) -> Built[Any]:
    try:
        built = kind.build_version(config, run)
    except (FileNotFoundError, PermissionError) as error:
        raise unreadable_file(error) from error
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
        prune_store(run, store)
    return store


def run_nested(
    outer: Ingestion,
    kind: type[S],
    config: Config,
    uri: str,
    name: str,
    publish: Publish,
    shared_numbering: dict[str, Any],
) -> S:
    """Another store's ingest, whose warnings and rejections `outer` gives under `name`."""
    with outer.progress.timed(name):
        progress = Progress(outer.progress.visible)
        start = functools.partial(outer.for_other_store, uri, progress, shared_numbering)
        store, run = _ingest(kind, config, start, publish)
    outer.nested_runs.append((run, store))
    report = store.report
    findings = Findings(
        warnings=report["warnings"], guesses=report["guesses"], rejected=report["rejected"]
    )
    outer.include(findings, prefix=f"{name}: ")
    for outcome, count in report["tasks"].items():
        outer.tasks[outcome] += count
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
        save_id_copies(run.shards, memory_shards(manifest))
        if _was_overtaken(run, manifest):
            raise _Overtaken
        versions.publish_version(uri, manifest, last)
        store = kind(uri, manifest, config)
        published = store.report
        write_report(published, store)
        last_version = versions.version_of(last) if last else None
        run.progress.say(summarise(uri, published, last_version))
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
