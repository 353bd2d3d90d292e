"""Indexes videos in actors, and lists the usable ones for each split."""

import importlib.util
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.cluster.isolation import Sandbox, Transient
from raydata.core.errors import BadSample, ConfigError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.hashing import digest
from raydata.core.order.splits import SPLITS
from raydata.core.store.base import Built
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards, shards_in
from raydata.media.index import INDEX_TYPE, FrameIndex
from raydata.video import cache
from raydata.video.config import DECODERS, VideoConfig
from raydata.video.content import CATALOG, VideoContent
from raydata.video.inputs import Entry, gather
from raydata.video.labels import UNLABELLED, number_labels

_FILES_PER_SHARD = 128
_BYTES_PER_SHARD = 512 << 20
_INDEXED_BYTES_PER_SECOND = 500_000
_INDEX_VERSION = 2
_PROBE = "raydata.media.probe:probe"


class _Indexed(NamedTuple):
    receipt: str | None
    shard: Shard
    row: int
    facts: dict[str, Any]


def build(config: VideoConfig, run: Ingestion) -> Built[VideoContent]:
    needed = ("decord", "torchvision") if config.decoder == "decord" else ()
    if not all(map(importlib.util.find_spec, needed)):
        raise ConfigError("`decoder: decord` needs raydata's `decord` extra; or use `pyav`.")
    with run.progress.stage("list"):
        inputs = gather(config, run)
        labels, classes = number_labels(inputs.entries, config.classes, run.warn)
        _stat(inputs.entries)
    entries = inputs.entries
    files = {e.file: None for e in entries if e.file and not _size_problem(e.file, config)}
    run.will_read(list(files))
    indexed = _index(list(files), config, run)

    shards: dict[str, tuple[int, Shard]] = {}
    catalogs: dict[str, list[dict[str, Any]]] = {split: [] for split in SPLITS}
    identity, usable = [], []
    for entry, label in zip(entries, labels, strict=True):
        found = indexed[entry.file] if entry.file in files else None
        if problem := _problem(entry, found, config):
            run.reject(entry.uri, problem)
            continue
        assert found is not None
        number, _ = shards.setdefault(found.shard["shard"], (len(shards), found.shard))
        row = {"path": entry.uri, "label": label, "shard": number, "row": found.row}
        catalogs[entry.split].append(row | {"frames": found.facts["frames"], "file": entry.file})
        identity.append((entry.name, entry.split, label, found.facts["checksum"]))
        usable.append(found.facts)
    run.check_budget(len(entries), config.max_bad_fraction)
    cached = _add_cache([row for rows in catalogs.values() for row in rows], indexed, config, run)

    kept = [row["label"] for rows in catalogs.values() for row in rows]
    labelled = any(label != UNLABELLED for label in labels)
    if labelled and (count := kept.count(UNLABELLED)):
        run.warn(f"{count:,} videos have no label, and get {UNLABELLED}")
    for split, ratio in (("val", config.val_ratio), ("test", config.test_ratio)):
        if ratio and not catalogs[split]:
            run.warn(f"no video fell into {split}; raise {split}_ratio or add videos")
    counts = {"frames": sum(facts["frames"] for facts in usable)}
    if cached:
        counts["cache_bytes"] = cached["bytes"]
    return Built(
        content={
            "index": [shard for _, shard in shards.values()],
            "catalogs": {
                split: run.shards.put_table(pa.Table.from_pylist(rows, CATALOG))
                for split, rows in catalogs.items()
                if rows
            },
            "cache": cache.shape_of(config),
            "labelled": labelled,
            "classes": classes,
            "num_classes": max(len(classes), max(labels) + 1),
        },
        content_id=digest(identity),
        splits={split: len(rows) for split, rows in catalogs.items()},
        rows=len(usable),
        sources=[*inputs.index_files, *files],
        counts=counts,
        details={
            "classes": classes,
            "codecs": Counter(facts["codec"] for facts in usable),
            "detected": inputs.detected,
            "cache": cached,
        },
    )


def _add_cache(
    rows: list[dict[str, Any]], indexed: dict[File, _Indexed], config: VideoConfig, run: Ingestion
) -> dict[str, Any] | None:
    if config.cache == "none":
        return None
    found = {row["file"]: indexed[row["file"]] for row in rows}
    videos = [cache.Video(f, one.shard, one.row, one.facts["frames"]) for f, one in found.items()]
    results = cache.build(videos, config, run)
    for row in rows:
        row["cache"] = cache.as_cell(results[row["file"]])
    failed = [f"{file.uri}: {one['reason']}" for file, one in results.items() if one["reason"]]
    if failed:
        run.warn(
            f"{len(failed):,} videos are not cached, and will be decoded as they are; {failed[0]}"
        )
    psnr = min((one["psnr"] for one in results.values() if one["psnr"]), default=None)
    if psnr:
        run.warn(f"`cache: compact` is lossy: its worst frame has a PSNR of {psnr:.1f} dB")
    size = sum(shards_in(list(results.values())).values())
    return {"mode": config.cache, "bytes": size, "min_psnr": psnr, "uncached": len(failed)}


def _stat(entries: list[Entry]) -> None:
    def stat(entry: Entry) -> None:
        try:
            entry.file = entry.file or storage.stat(entry.uri)
        except PermissionError:
            entry.file = None

    remote = [entry for entry in entries if not storage.is_local(entry.uri)]
    with ThreadPoolExecutor(32) as threads:
        list(threads.map(stat, remote))
    for entry in entries:
        if storage.is_local(entry.uri):
            stat(entry)


def _size_problem(file: File, config: VideoConfig) -> str | None:
    if file.size == 0:
        return "empty: it has 0 bytes"
    if file.size < config.min_file_bytes:
        return f"too small: {file.size:,} bytes, below min_file_bytes={config.min_file_bytes}"
    if file.size > config.max_file_bytes:
        return f"too large: {file.size:,} bytes, above max_file_bytes={config.max_file_bytes}"
    return None


def _problem(entry: Entry, found: _Indexed | None, config: VideoConfig) -> str | None:
    if entry.file is None:
        return "missing: there is no such file, or no access; check the index, or set video_root"
    if found is None:
        return _size_problem(entry.file, config)
    if reason := found.facts["reason"]:
        return str(reason)
    if config.on_short == "reject" and found.facts["frames"] < config.clip_span:
        return (
            f"too short: {found.facts['frames']} frames, and a clip spans {config.clip_span}; "
            "set on_short to loop or pad to keep it"
        )
    return None


def _index(files: list[File], config: VideoConfig, run: Ingestion) -> dict[File, _Indexed]:
    """Each file's row, from any earlier shard that has it, or else from a new one."""
    group = f"index-{digest(config.stream_index, config.decoder)[:8]}"
    known: dict[File, _Indexed] = {}

    def learn(receipt: str | None, result: dict[str, Any]) -> None:
        for row, facts in enumerate(result["videos"]):
            if receipt is None or not facts["retry"]:
                known[File(*facts["file"])] = _Indexed(receipt, result["shard"], row, facts)

    for receipt, result in run.receipts(group, version=_INDEX_VERSION).items():
        learn(receipt, result)
    for file in files:
        if file in known and (earlier := known[file].receipt):
            run.reuse(earlier)
    batches = _batches([file for file in files if file not in known])
    tasks = [Task(key=batch, input=batch, weight=len(batch)) for batch in batches]
    work = _Indexer(config)
    results = run.map(
        "index", work, tasks, version=_INDEX_VERSION, unit="videos", group=group, reusable=False
    )
    for result in results:
        learn(None, result)
    return known


def _batches(files: list[File]) -> list[list[File]]:
    limit = max(1, min(_FILES_PER_SHARD, len(files) // 16))
    batches: list[list[File]] = []
    size = 0
    for file in files:
        if not batches or len(batches[-1]) == limit or size + file.size > _BYTES_PER_SHARD:
            batches.append([])
            size = 0
        batches[-1].append(file)
        size += file.size
    return batches


class _Indexer:
    """Runs in an actor."""

    def __init__(self, config: VideoConfig) -> None:
        self._config, self._sandbox = config, Sandbox()

    def __call__(self, shards: Shards, files: list[File]) -> dict[str, Any]:
        self._sandbox.release()
        rows: list[dict[str, Any] | None] = []
        videos = []
        for file in files:
            facts: dict[str, Any] = {"file": file, "reason": None, "retry": False}
            try:
                index = self._probe(file)
            except BadSample as error:
                facts |= {"reason": str(error), "retry": isinstance(error, Transient)}
                rows.append(None)
            else:
                checksum = zlib.crc32(
                    index.packet_checksums.tobytes() + index.frame_packets.tobytes()
                )
                frames = len(index.frame_packets)
                facts |= {"frames": frames, "codec": index.decoder, "checksum": checksum}
                rows.append(vars(index))
            videos.append(facts)
        table = pa.table({"index": pa.array(rows, INDEX_TYPE)})
        return {"shard": shards.put_table(table), "videos": videos}

    def _probe(self, file: File) -> FrameIndex:
        config, call = self._config, self._sandbox.call
        seconds = config.decode_timeout_seconds + file.size // _INDEXED_BYTES_PER_SECOND
        pyav = config.decoder == "pyav"
        index: FrameIndex = call(_PROBE, seconds, file.uri, config.stream_index, pyav)
        if not pyav:
            call(DECODERS["decord"], seconds, file.uri, index, np.zeros(1, np.int64), (8, 8))
        return index
