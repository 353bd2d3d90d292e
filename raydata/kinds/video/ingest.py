"""Lists the usable videos of each split, with the place of their frames."""

import functools
import importlib.util
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from raydata.core.errors import BadSample, ConfigError
from raydata.core.findings import Findings
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.hashing import digest
from raydata.core.order.positions import SPLITS
from raydata.core.store.base import Built
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard, Shards
from raydata.core.threads import map_in_threads
from raydata.kinds.video.catalog import Shortest, VideoContent, catalog_schema
from raydata.kinds.video.clips import NO_TIMES, cut_segment, shortfall
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.entries import Entry
from raydata.kinds.video.inputs import gather
from raydata.kinds.video.labels import VideoLabels, kept_columns, read_labels
from raydata.kinds.video.tars import TarSurvey, survey_tars
from raydata.media import cache
from raydata.media.recordings import (
    Member,
    Recording,
    as_one_file,
    images_in,
    series_of,
    split_member,
)
from raydata.media.sources import FrameSource, Indexed, RecordingSummary, index_all
from raydata.records.budget import InputOutcome, check_ingest
from raydata.records.value_checks import warn_of_idle_options

_MISSING = "missing: there is no such file; check the index, or set video_root"


class _UsableVideo(NamedTuple):
    #: Its entry's place among all.
    number: int
    recording: Recording
    indexed: Indexed
    summary: RecordingSummary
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
    indexed = index_all(list(dict.fromkeys(recordings.usable.values())), config.decoding, run)
    vetting = _Vetting(recordings, indexed, config, run)
    usable = vetting.usable(entries)
    for uri, fault in inputs.faults.items():
        run.reject(uri, fault)
    kept_numbers = {video.number for video in usable}
    outcomes = [
        InputOutcome(entry.split, number in kept_numbers, labels.classes_of(number))
        for number, entry in enumerate(entries)
    ]
    outcomes += [InputOutcome(split, False) for split in inputs.lost_samples.elements()]
    check_ingest(run, outcomes, config.max_bad_fraction)

    pieces: dict[Recording, list[cache.Piece]] = {}
    cache_report = None
    if config.cache != "none":
        wanted = _frames_to_cache(usable, config.cache_shape)
        built, cache_report = cache.build(list(wanted.values()), config, run)
        pieces = dict(zip(wanted, built, strict=True))
    catalogs = _Catalogs(labels, kept, pieces)
    for video in usable:
        catalogs.add(entries[video.number], video)
    _warn_of_labels(usable, labels, config, run)
    config.splits.warn_of_empty(catalogs.rows, "videos", run.warn)
    _warn_of_options(usable, labels, config, run)

    content = VideoContent(
        index=catalogs.index_shards,
        catalogs=catalogs.write(run.shards, config.label_type),
        cache=config.cache_shape,
        labelled=labels.labelled,
        classes=labels.classes,
        num_classes=labels.num_classes,
        shortest=_shortest(usable),
        timing=digest([(video.summary["timing"], video.seconds) for video in usable]),
    )
    if vetting.unreadable:
        content["unreadable"] = run.shards.put_json(
            [(entries[at].split, entries[at].uri, labels.values[at]) for at in vetting.unreadable]
        )
    counts: dict[str, int | float] = {"frames": sum(video.frames for video in usable)}
    if config.time_columns:
        counts["files"] = len({video.recording for video in usable})
    if inputs.filtered_out:
        counts["rows_filtered_out"] = inputs.filtered_out
    if cache_report:
        counts["cache_bytes"] = cache_report["bytes"]
    return Built(
        content=content,
        content_id=digest(catalogs.identity),
        splits={split: len(catalogs.rows.get(split, ())) for split in SPLITS},
        rows=len(usable),
        sources=[*inputs.index_files, *recordings.sources],
        counts=counts,
        details={
            "classes": labels.classes,
            "codecs": Counter(video.summary["codec"] for video in usable),
            "detected": inputs.detected,
            "cache": cache_report,
        },
    )


class _Catalogs:
    """Collects the rows of each split's catalog."""

    def __init__(
        self,
        labels: VideoLabels,
        kept: dict[str, pa.Array],
        pieces: dict[Recording, list[cache.Piece]],
    ) -> None:
        self._labels = labels
        self._kept_types = {key: column.type for key, column in kept.items()}
        self._kept = {key: column.to_pylist() for key, column in kept.items()}
        self._pieces = pieces
        self._shard_numbers: dict[str, int] = {}
        #: The shards of frame indexes, which a row names by their places here.
        self.index_shards: list[Shard] = []
        #: For each split that has videos.
        self.rows: dict[str, list[dict[str, object]]] = {}
        #: All that the samples depend on, for the `content_id`.
        self.identity: list[tuple[object, ...]] = []

    def add(self, entry: Entry, video: _UsableVideo) -> None:
        label = self._labels.values[video.number]
        kept = {key: column[video.number] for key, column in self._kept.items()}
        pieces = self._pieces.get(video.recording, [])
        row: dict[str, object] = {
            "path": entry.uri,
            "label": label,
            "shard": self._number_of(video.indexed.shard),
            "row": video.indexed.row,
            "frames": video.frames,
            "cache": cache.as_cell(pieces, video.first, video.frames),
            "first": video.first,
            "tar": video.recording.file.uri if video.recording.member else None,
            "shown_size": video.summary["shown_size"],
            "kept": kept or None,
        }
        self.rows.setdefault(entry.split, []).append(row)
        extras = (video.first, video.frames, repr(kept)) if entry.segment or kept else ()
        self.identity.append((entry.name, entry.split, label, video.summary["checksum"], *extras))

    def _number_of(self, shard: Shard) -> int:
        if shard["shard"] not in self._shard_numbers:
            self._shard_numbers[shard["shard"]] = len(self.index_shards)
            self.index_shards.append(shard)
        return self._shard_numbers[shard["shard"]]

    def write(self, shards: Shards, label_type: str) -> dict[str, Shard]:
        schema = catalog_schema(label_type, self._kept_types)
        return {
            split: shards.put_table(pa.Table.from_pylist(self.rows[split], schema))
            for split in SPLITS
            if split in self.rows
        }


class _TooShort(BadSample):
    """A sound video that the options leave out."""


class _Vetting:
    """Finds each entry's frames, or rejects it."""

    def __init__(
        self,
        recordings: "Recordings",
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

    def usable(self, entries: list[Entry]) -> list[_UsableVideo]:
        videos = []
        for number, entry in enumerate(entries):
            try:
                videos.append(self._vet(number, entry))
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
        return videos

    def _vet(self, number: int, entry: Entry) -> _UsableVideo:
        config = self._config
        if problem := entry.problem or self._recordings.problems.get(entry.uri):
            raise BadSample(problem)
        recording = self._recordings.usable[entry.uri]
        indexed = self._indexed[recording]
        summary = indexed.summary
        if summary is None:
            raise BadSample(indexed.reason)
        first = 0
        frames = summary["frames"]
        seconds = summary["seconds"]
        clipped = False
        if entry.segment:
            in_frames = config.time_unit == "frames"
            part, clipped = cut_segment(self._whole(recording), entry.segment, in_frames)
            first = part.first
            frames = part.count
            seconds = part.seconds
        elif seconds is None and config.source_fps:
            seconds = frames / config.source_fps
        if config.fps and seconds is None:
            raise BadSample(NO_TIMES)
        lack = shortfall(config, frames, seconds)
        if lack and config.on_short == "reject":
            raise _TooShort(f"too short: {lack}; set on_short to loop or pad to keep it")
        if clipped:
            self._clipped.append(entry)
        return _UsableVideo(
            number=number,
            recording=recording,
            indexed=indexed,
            summary=summary,
            first=first,
            frames=frames,
            seconds=seconds,
        )

    def _read_index(self, recording: Recording) -> FrameSource:
        index = self._indexed[recording].read(self._run.shards)
        return FrameSource.whole(recording.file.uri, index).with_rate(self._config.source_fps)


def _frames_to_cache(usable: list[_UsableVideo], shape: list[Any]) -> dict[Recording, cache.Wanted]:
    wanted: dict[Recording, cache.Wanted] = {}
    for video in usable:
        if video.recording not in wanted:
            wanted[video.recording] = cache.Wanted(video.recording, video.indexed, shape, [])
        wanted[video.recording].ranges.append((video.first, video.first + video.frames))
    return wanted


def _shortest(usable: list[_UsableVideo]) -> Shortest:
    seconds = [video.seconds for video in usable if video.seconds is not None]
    return {
        "frames": min(video.frames for video in usable),
        "seconds": min(seconds) if len(seconds) == len(usable) else None,
    }


def _warn_of_labels(
    usable: list[_UsableVideo], labels: VideoLabels, config: VideoConfig, findings: Findings
) -> None:
    unlabelled = sum(labels.values[video.number] == labels.missing for video in usable)
    if labels.labelled and unlabelled:
        placeholder = "NaN" if config.label_type == "number" else -1
        findings.warn(f"{unlabelled:,} videos have no label, and get {placeholder}")


def _warn_of_options(
    usable: list[_UsableVideo], labels: VideoLabels, config: VideoConfig, findings: Findings
) -> None:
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
    warn_of_idle_options(findings.warn, config, idle)


class Recordings:
    """Finds what each entry names: a file, a member of a tar, or a folder of images."""

    def __init__(
        self,
        entries: Sequence[Entry],
        surveys: dict[File, TarSurvey],
        config: VideoConfig,
        run: Ingestion,
    ) -> None:
        """`surveys` are those of the tars that have been looked into already."""
        self._config = config
        #: By the entries' URIs: the usable recordings, and why the others are not.
        self.usable: dict[str, Recording] = {}
        self.problems: dict[str, str] = {}
        #: The files to watch for changes. Of a folder, only its first image and its last.
        self.sources: dict[File, None] = {}
        self._tars: dict[str, File | None] = {file.uri: file for file in surveys}
        self._in_tars: dict[str, tuple[File, str]] = {}

        distinct = {entry.uri: entry for entry in entries if not entry.problem}
        remote = [entry for uri, entry in distinct.items() if not storage.is_local(uri)]
        answers = map_in_threads(self._look, remote, 32, "raydata-videos")
        looks = {entry.uri: answer for entry, answer in zip(remote, answers, strict=True)}
        for uri, entry in distinct.items():
            self._add(uri, looks[uri] if uri in looks else self._look(entry))
        tars = dict.fromkeys(tar for tar, _ in self._in_tars.values())
        surveys = surveys | survey_tars([tar for tar in tars if tar not in surveys], config, run)
        self._add_members(surveys)

    def _look(self, entry: Entry) -> File | list[File] | tuple[File, str]:
        """A file, the images of a folder, or a tar and a name in it. No images if it is none."""
        if known := entry.file or entry.images:
            return known
        if in_tar := split_member(entry.uri):
            tar_uri, name = in_tar
            if tar_uri not in self._tars:
                self._tars[tar_uri] = storage.stat(tar_uri)
            if tar := self._tars[tar_uri]:
                return tar, name
        return storage.stat(entry.uri) or images_in(entry.uri)

    def _add(self, uri: str, look: File | list[File] | tuple[File, str]) -> None:
        if isinstance(look, File):
            self._accept(uri, Recording(look), [look])
        elif isinstance(look, tuple):
            self._in_tars[uri] = look
        elif not look:
            self.problems[uri] = _MISSING
        else:
            try:
                recording = Recording(as_one_file(uri, look), series=series_of(look))
            except BadSample as error:
                self.problems[uri] = str(error)
            else:
                self._accept(uri, recording, [look[0], look[-1]])

    def _add_members(self, surveys: dict[File, TarSurvey]) -> None:
        members = {
            tar: {name: Member(offset, size) for name, offset, size in survey["members"]}
            for tar, survey in surveys.items()
        }
        self.sources |= dict.fromkeys(surveys)
        for uri, (tar, name) in self._in_tars.items():
            if member := members[tar].get(name):
                self._accept(uri, Recording(tar, member), [])
            else:
                fault = surveys[tar]["fault"]
                self.problems[uri] = f"missing: {storage.name(tar.uri)} has no member {name}"
                if fault:
                    self.problems[uri] += f", and is {fault}"

    def _accept(self, uri: str, recording: Recording, sources: list[File]) -> None:
        if problem := self._size_problem(recording):
            self.problems[uri] = problem
        else:
            self.usable[uri] = recording
            self.sources |= dict.fromkeys(sources)

    def _size_problem(self, recording: Recording) -> str | None:
        config = self._config
        size = recording.size
        if size == 0:
            return "empty: it has 0 bytes"
        if size < config.min_file_bytes:
            return f"too small: {size:,} bytes, below min_file_bytes={config.min_file_bytes}"
        if config.max_file_bytes and size > config.max_file_bytes:
            return f"too large: {size:,} bytes, above max_file_bytes={config.max_file_bytes}"
        return None
