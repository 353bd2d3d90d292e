"""Lists the usable videos of each split, with the place of their frames."""

import functools
import importlib.util
from collections import Counter
from typing import Any, NamedTuple

import pyarrow as pa

from raydata.core.errors import BadSample, ConfigError
from raydata.core.order.hashing import digest
from raydata.core.order.positions import SPLITS
from raydata.core.store.base import Built
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard
from raydata.kinds.video import segments
from raydata.kinds.video.clips import shortfall
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.content import Shortest, VideoContent, catalog_schema
from raydata.kinds.video.entries import Entry
from raydata.kinds.video.inputs import gather
from raydata.kinds.video.kept import kept_columns
from raydata.kinds.video.labels import Labels, read_labels
from raydata.kinds.video.recordings import Recordings
from raydata.media import cache
from raydata.media.indexing import Indexed, Summary, index_all
from raydata.media.sources import FrameSource, Recording
from raydata.records.value_checks import warn_of_idle_options


class _Usable(NamedTuple):
    #: Its entry's place among all.
    number: int
    recording: Recording
    indexed: Indexed
    summary: Summary
    first: int
    frames: int
    seconds: float | None


def build(config: VideoConfig, run: Ingestion) -> Built[VideoContent]:
    needed = ("decord", "torchvision") if config.decoder == "decord" else ()
    if not all(map(importlib.util.find_spec, needed)):
        raise ConfigError("`decoder: decord` needs raydata's `decord` extra; or use `pyav`.")
    with run.progress.stage("list"):
        inputs = gather(config, run)
        entries = inputs.entries
        labels = read_labels(entries, config, run.warn)
        kept = kept_columns(entries, config, run.warn)
        recordings = Recordings(entries, inputs.surveys, config, run)
    run.will_read(list(recordings.sources))
    indexed = index_all(list(dict.fromkeys(recordings.found.values())), config.decoding, run)
    vetting = _Vetting(recordings, indexed, config, run)
    usable = vetting.usable(entries)
    faults = {tar.uri: found["fault"] for tar, found in inputs.surveys.items() if found["fault"]}
    for uri, fault in faults.items():
        run.reject(uri, fault)
    run.check_budget(len(entries) + len(faults), config.max_bad_fraction)

    pieces: dict[Recording, list[cache.Piece]] = {}
    cached = None
    if config.cache != "none":
        wanted = _frames_to_cache(usable, config.cache_shape)
        built, cached = cache.build(wanted, config, run)
        pieces = {own.recording: found for own, found in zip(wanted, built, strict=True)}
    values = {key: column.to_pylist() for key, column in kept.items()}
    shards: dict[str, tuple[int, Shard]] = {}
    catalogs: dict[str, list[dict[str, Any]]] = {split: [] for split in SPLITS}
    identity = []
    for video in usable:
        entry = entries[video.number]
        label = labels.values[video.number]
        shard = video.indexed.shard
        own = {key: column[video.number] for key, column in values.items()}
        row = {
            "path": entry.uri,
            "label": label,
            "shard": shards.setdefault(shard["shard"], (len(shards), shard))[0],
            "row": video.indexed.row,
            "frames": video.frames,
            "cache": cache.as_cell(pieces.get(video.recording, []), video.first, video.frames),
            "first": video.first,
            "tar": video.recording.file.uri if video.recording.member else None,
            "shown_size": video.summary["shown_size"],
            "kept": own or None,
        }
        catalogs[entry.split].append(row)
        extras = (video.first, video.frames, repr(own)) if entry.segment or own else ()
        identity.append((entry.name, entry.split, label, video.summary["checksum"], *extras))
    _warn(usable, labels, catalogs, config, run)
    schema = catalog_schema(config.label_type, {key: column.type for key, column in kept.items()})
    counts: dict[str, int | float] = {"frames": sum(video.frames for video in usable)}
    if config.time_columns:
        counts["files"] = len({video.recording for video in usable})
    if cached:
        counts["cache_bytes"] = cached["bytes"]
    content: VideoContent = {
        "index": [shard for _, shard in shards.values()],
        "catalogs": {
            split: run.shards.put_table(pa.Table.from_pylist(rows, schema))
            for split, rows in catalogs.items()
            if rows
        },
        "cache": config.cache_shape,
        "labelled": labels.labelled,
        "classes": labels.classes,
        "num_classes": labels.num_classes,
        "shortest": _shortest(usable),
        "timing": digest([(video.summary["timing"], video.seconds) for video in usable]),
    }
    if vetting.unreadable:
        content["unreadable"] = run.shards.put_json(
            [(entries[at].split, entries[at].uri, labels.values[at]) for at in vetting.unreadable]
        )
    return Built(
        content=content,
        content_id=digest(identity),
        splits={split: len(rows) for split, rows in catalogs.items()},
        rows=len(usable),
        sources=[*inputs.index_files, *recordings.sources],
        counts=counts,
        details={
            "classes": labels.classes,
            "codecs": Counter(video.summary["codec"] for video in usable),
            "detected": inputs.detected,
            "cache": cached,
        },
    )


class _TooShort(BadSample):
    """A sound video that the options leave out."""


class _Vetting:
    """Finds each entry's frames, or rejects it."""

    def __init__(
        self,
        recordings: Recordings,
        indexed: dict[Recording, Indexed],
        config: VideoConfig,
        run: Ingestion,
    ) -> None:
        self._recordings = recordings
        self._indexed = indexed
        self._config = config
        self._run = run
        self._whole = functools.lru_cache(64)(self._read_index)
        self._clipped: list[Entry] = []
        #: The places of the entries that are rejected, and not just for being short.
        self.unreadable: list[int] = []

    def usable(self, entries: list[Entry]) -> list[_Usable]:
        found = []
        for number, entry in enumerate(entries):
            try:
                found.append(self._vet(number, entry))
            except BadSample as error:
                if not isinstance(error, _TooShort):
                    self.unreadable.append(number)
                self._run.reject(
                    entry.uri, f"{error} ({entry.place})" if entry.place else str(error)
                )
        if self._clipped:
            self._run.warn(
                f"{len(self._clipped):,} segments reach a little past their video and were cut to "
                f"it, such as {self._clipped[0].place}"
            )
        return found

    def _vet(self, number: int, entry: Entry) -> _Usable:
        config = self._config
        if problem := entry.problem or self._recordings.problems.get(entry.uri):
            raise BadSample(problem)
        recording = self._recordings.found[entry.uri]
        indexed = self._indexed[recording]
        if (summary := indexed.summary) is None:
            raise BadSample(indexed.reason)
        first = 0
        frames = summary["frames"]
        seconds = summary["seconds"]
        clipped = False
        if entry.segment:
            in_frames = config.time_unit == "frames"
            part, clipped = segments.cut(self._whole(recording), entry.segment, in_frames)
            first = part.first
            frames = part.count
            seconds = part.seconds
        elif seconds is None and config.source_fps:
            seconds = frames / config.source_fps
        if config.fps and seconds is None:
            raise BadSample(segments.NO_TIMES)
        if config.on_short == "reject" and (lack := shortfall(config, frames, seconds)):
            raise _TooShort(f"too short: {lack}; set on_short to loop or pad to keep it")
        if clipped:
            self._clipped.append(entry)
        return _Usable(number, recording, indexed, summary, first, frames, seconds)

    def _read_index(self, recording: Recording) -> FrameSource:
        index = self._indexed[recording].read(self._run.shards)
        return FrameSource.whole(recording.file.uri, index).with_rate(self._config.source_fps)


def _frames_to_cache(usable: list[_Usable], shape: list[Any]) -> list[cache.Wanted]:
    wanted: dict[Recording, cache.Wanted] = {}
    for video in usable:
        own = wanted.setdefault(
            video.recording, cache.Wanted(video.recording, video.indexed, shape, [])
        )
        own.ranges.append((video.first, video.first + video.frames))
    return list(wanted.values())


def _shortest(usable: list[_Usable]) -> Shortest:
    seconds = [video.seconds for video in usable if video.seconds is not None]
    return {
        "frames": min(video.frames for video in usable),
        "seconds": min(seconds) if len(seconds) == len(usable) else None,
    }


def _warn(
    usable: list[_Usable],
    labels: Labels,
    catalogs: dict[str, list[dict[str, Any]]],
    config: VideoConfig,
    run: Ingestion,
) -> None:
    unlabelled = sum(labels.values[video.number] == labels.missing for video in usable)
    if labels.labelled and unlabelled:
        given = "NaN" if config.label_type == "number" else -1
        run.warn(f"{unlabelled:,} videos have no label, and get {given}")
    for split, ratio in (("val", config.val_ratio), ("test", config.test_ratio)):
        if ratio and not catalogs[split]:
            run.warn(f"no video fell into {split}; raise {split}_ratio or add videos")
    idle: dict[str, str] = {}
    if config.fps:
        idle |= dict.fromkeys(("frame_skip", "frame_spacing"), "`fps` spaces the frames")
    if config.frame_spacing == "segments":
        idle["frame_skip"] = "`frame_spacing: segments` spaces the frames"
    if all(video.summary["seconds"] is not None for video in usable):
        idle["source_fps"] = "every video has timestamps of its own"
    if not config.time_columns:
        idle["time_unit"] = "no `start_column`, `end_column` or `duration_column` is set"
    if config.label_type != "multi":
        idle["label_separator"] = "`label_type` is not `multi`"
    if not labels.labelled:
        idle["label_type"] = "no video has a label"
    if config.cache == "none":
        idle["cache_size"] = "no `cache` is set"
    warn_of_idle_options(run.warn, config, idle)
