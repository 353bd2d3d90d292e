"""Lists the usable videos of each split, with the place of their frames."""

import importlib.util
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import ConfigError
from raydata.core.findings import Findings
from raydata.core.order.hashing import digest
from raydata.core.order.positions import SPLITS
from raydata.core.store.array_columns import is_cells
from raydata.core.store.base import Built
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard, Shards
from raydata.kinds.video import assignment, memory
from raydata.kinds.video.caching import cache_frames, index_sound
from raydata.kinds.video.catalog import (
    Shortest,
    VideoContent,
    as_duration,
    catalog_schema,
    content_hash,
)
from raydata.kinds.video.clips import fills
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.entries import Entry
from raydata.kinds.video.inputs import VideoInputs, gather
from raydata.kinds.video.labels import (
    KnownClasses,
    VideoLabels,
    continues,
    kept_columns,
    read_labels,
)
from raydata.kinds.video.locating import Recordings
from raydata.kinds.video.splitting import Footage, divide, keep_apart
from raydata.kinds.video.usable import Measures, UsableVideo, Vetting
from raydata.media import cache
from raydata.media.sources import codec_of
from raydata.records.budget import InputOutcome, check_ingest
from raydata.records.curation.building import CONDITIONS_LEFT
from raydata.records.roster import SAMPLE_ID, Enrolment, RollCall, Roster, SplitRule, Traits
from raydata.records.splits import NO_SPLIT
from raydata.records.value_checks import warn_of_idle_options


def _known_classes(remembered: KnownClasses, run: Ingestion) -> KnownClasses:
    """In a mix, a source also knows the classes that the others have gained."""
    shared = run.shared_numbering.get("label")
    has_numbers = remembered.num_classes and not remembered.names
    if has_numbers or not continues(shared, remembered.names):
        return remembered
    return remembered._replace(names=shared, num_classes=len(shared))


def build(config: VideoConfig, run: Ingestion) -> Built[VideoContent]:
    needed = ("decord", "torchvision") if config.decoder == "decord" else ()
    if not all(map(importlib.util.find_spec, needed)):
        raise ConfigError("`decoder: decord` needs raydata's `decord` extra; or use `pyav`.")
    with run.progress.stage("list"):
        inputs = gather(config, run)
        entries = inputs.entries
        remembered = memory.recall(entries, run)
        labels = read_labels(entries, config, run, _known_classes(remembered.classes, run))
        kept = kept_columns(entries, config, run)
        tensors = {key: kept.pop(key) for key in list(kept) if is_cells(kept[key].type)}
        # What tells of a change in a tensor is its hash.
        described = kept | {key: pc.struct_field(cells, "hash") for key, cells in tensors.items()}
        kept_rows = pa.table(described).to_pylist() if described else [{}] * len(entries)
        recordings = Recordings(entries, inputs.surveys, config, run)
        _check_stills(recordings, config, run)
    run.will_read(list(recordings.sources))
    indexed = recordings.index()
    vetting = Vetting(recordings, indexed, config, run)
    usable = vetting.usable(entries)
    for uri, fault in inputs.faults.items():
        run.reject(uri, fault)
    traits = [_traits(entries[video.number], video, labels, kept_rows) for video in usable]
    enrolment = _enrol(entries, usable, traits, remembered.roster, config, run)
    _check_budget(inputs, labels, {video.number for video in usable}, config, run)
    numbered = zip(usable, enrolment.numbers.tolist(), strict=True)
    sample_ids = {video.number: sample_id for video, sample_id in numbered if sample_id >= 0}
    overlapping = len(usable) - len(sample_ids)
    usable = [video for video in usable if video.number in sample_ids]

    measures = Measures.of(usable)
    previous = run.previous(config.kind)
    shape = cache.to_store(config.cache_shape, [previous["content"]["cache"]] if previous else [])
    cached = cache_frames(usable, measures, shape, config, run)
    sounds = index_sound(usable, cached, config, run)
    catalogs = _Catalogs(labels, kept)
    for place, video in enumerate(usable):
        cells = cached.cells[place] | {"sound": sounds.cells[place] if sounds else None}
        number = video.number
        catalogs.add(entries[number], video, kept_rows[number], sample_ids[number], cells)
    _warn_of_labels(usable, labels, config, run)
    config.splits.warn_of_empty(catalogs.rows, "videos", run.warn)
    _warn_of_options(usable, labels, config, run)

    content = VideoContent(
        index=catalogs.index_shards,
        catalogs=catalogs.write(run.shards, config.label_type),
        cache=shape,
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
    if tensors:
        rows = pa.table(tensors).take(list(sample_ids))
        ids = pa.array(sample_ids.values(), pa.int64())
        content["arrays"] = run.shards.put_table(rows.append_column(SAMPLE_ID, ids))
    if recordings.copies:
        content["copies"] = list(recordings.copies.values())
    counts = _counts(usable, measures, inputs.filtered_out, overlapping, config)
    if cached.report:
        counts["cache_bytes"] = cached.report["bytes"]
    if sounds:
        content["sound"] = sounds.content
        counts |= sounds.counts
    details: dict[str, Any] = {
        "classes": labels.classes,
        "codecs": Counter(video.summary["codec"] for video in usable),
        "detected": inputs.detected,
        "cache": cached.report,
        CONDITIONS_LEFT: inputs.conditions_left,
    }
    if config.buckets:
        details["buckets"] = assignment.summarise(config, *measures, run.warn)
    for key in config.overridden_by_buckets:
        run.warn(f"`{key}` has no effect, since every bucket has its own")
    return Built(
        content=content,
        content_id=digest(catalogs.identity),
        splits={split: len(catalogs.rows.get(split, ())) for split in SPLITS},
        rows=len(usable),
        sources=[*inputs.index_files, *inputs.caption_files, *recordings.sources],
        counts=counts,
        details=details,
        memory=memory.VideoMemory(enrolment.roster, labels.known).write(run.shards),
        changes=enrolment.changes,
    )


def _counts(
    usable: list[UsableVideo],
    measures: Measures,
    filtered_out: int,
    overlapping: int,
    config: VideoConfig,
) -> dict[str, int | float]:
    """For the report, which leaves out those that are 0."""
    filled = [fills(clips, measures.frames, measures.seconds) for clips in config.per_bucket]
    counts = {
        "frames": int(measures.frames.sum()),
        "files": len({video.recording for video in usable}) if config.time_columns else 0,
        "stills": sum(video.indexed.still is not None for video in usable),
        "rows_filtered_out": filtered_out,
        "shorter_than_a_clip": int((~np.any(filled, axis=0)).sum()),
        "overlaps_dropped": overlapping,
    }
    return {name: count for name, count in counts.items() if count}


def _check_stills(recordings: Recordings, config: VideoConfig, findings: Findings) -> None:
    """Stills and videos make clips of one length, unless buckets keep them apart."""
    if not config.images:
        return
    stills = recordings.stills
    if not stills:
        findings.warn("`images` has no effect, since the inputs have no stills")
    if any(clips.clip_len == 1 for clips in config.per_bucket):
        video = next((uri for uri, item in recordings.usable.items() if item not in stills), None)
        has_length = "clip_len" in config.given() or any(item.clip_len for item in config.buckets)
        if video and not has_length:
            raise ConfigError(
                f"With `images`, a clip is one frame by default, and {video} is a video. Give "
                "`buckets` with a `clip_len` of 1 and a longer one. Or set `clip_len`: to 1 for "
                "one frame of each video, or to more for repeated stills."
            )
    elif stills and "on_short" not in config.given():
        findings.warn(
            f"{len(stills):,} stills are repeated to fill a clip; give `clip_len: 1`, or a bucket "
            "with that length, to get each once"
        )


def _traits(
    entry: Entry, video: UsableVideo, labels: VideoLabels, kept_rows: list[dict[str, Any]]
) -> Traits:
    return memory.traits_of(
        entry.name,
        video.indexed.content_key,
        segment=entry.segment and tuple(entry.segment),
        frames=(video.first, video.frames) if entry.segment else None,
        label=labels.values[video.number],
        kept=kept_rows[video.number],
        group=entry.group or 0,
    )


def _enrol(
    entries: list[Entry],
    usable: list[UsableVideo],
    traits: list[Traits],
    roster: Roster,
    config: VideoConfig,
    run: Ingestion,
) -> Enrolment:
    """Settles each entry's split, and numbers the usable videos that `on_overlap` leaves."""
    roll_call = RollCall(roster, traits, SplitRule.of(config.given()))
    members = [entries[video.number] for video in usable]
    if config.splits.has_ratios:
        numbers = {video.number for video in usable}
        others = [entry for number, entry in enumerate(entries) if number not in numbers]
        divide(members, others, roll_call)
    footage = [
        Footage(entry, video.indexed.content_key, video.first, video.first + video.frames)
        for entry, video in zip(members, usable, strict=True)
    ]
    codes = np.array([SPLITS.index(entry.split) for entry in members], np.int8)
    codes[sorted(keep_apart(footage, config, run))] = NO_SPLIT
    return roll_call.enrol(codes, "videos")


def _check_budget(
    inputs: VideoInputs, labels: VideoLabels, usable: set[int], config: VideoConfig, run: Ingestion
) -> None:
    outcomes = [
        InputOutcome(entry.split, number in usable, labels.classes_of(number))
        for number, entry in enumerate(inputs.entries)
    ]
    outcomes += [InputOutcome(split, False) for split in inputs.lost_samples.elements()]
    check_ingest(run, outcomes, config.max_bad_fraction)


class _Catalogs:
    """Collects the rows of each split's catalog."""

    def __init__(self, labels: VideoLabels, kept: dict[str, pa.Array]) -> None:
        self._labels = labels
        self._kept_types = {key: column.type for key, column in kept.items()}
        self._shard_numbers: dict[str, int] = {}
        #: The shards of frame indexes, which a row names by their places here.
        self.index_shards: list[Shard] = []
        #: For each split that has videos.
        self.rows: dict[str, list[dict[str, object]]] = {}
        #: All that the samples depend on, for the `content_id`.
        self.identity: list[tuple[object, ...]] = []

    def add(
        self,
        entry: Entry,
        video: UsableVideo,
        kept: dict[str, Any],
        sample_id: int,
        cells: dict[str, object],
    ) -> None:
        """`cells` are the columns that say where its cached frames and its sound lie."""
        label = self._labels.values[video.number]
        recording = video.recording
        row: dict[str, object] = {
            "path": entry.uri,
            "label": label,
            "shard": self._number_of(video.indexed.shard),
            "row": video.indexed.row,
            "frames": video.frames,
            "first": video.first,
            "tar": recording.file.uri if recording.member and not recording.shard else None,
            "copy": recording.shard,
            "shown_size": video.summary["shown_size"],
            "kept": kept if self._kept_types else None,
            SAMPLE_ID: sample_id,
            "still": video.indexed.still,
            "duration": as_duration(video.seconds),
            "rate": video.rate,
            "codec": codec_of(video.summary["codec"]),
            "content_hash": content_hash(
                video.indexed.picture_key, video.first, video.frames, video.summary["frames"]
            ),
        }
        self.rows.setdefault(entry.split, []).append(row | cells)
        extras = (video.first, video.frames, repr(kept)) if entry.segment or kept else ()
        self.identity.append((entry.name, entry.split, label, video.summary["checksum"], *extras))

    def _number_of(self, shard: Shard) -> int:
        if shard["shard"] not in self._shard_numbers:
            self._shard_numbers[shard["shard"]] = len(self.index_shards)
            self.index_shards.append(shard)
        return self._shard_numbers[shard["shard"]]

    def write(self, shards: Shards, label_type: str) -> dict[str, Shard]:
        has_stills = any(row["still"] for rows in self.rows.values() for row in rows)
        has_sound = any(row["sound"] for rows in self.rows.values() for row in rows)
        schema = catalog_schema(label_type, self._kept_types, has_stills, has_sound)
        return {
            split: shards.put_table(pa.Table.from_pylist(self.rows[split], schema))
            for split in SPLITS
            if split in self.rows
        }


def _shortest(usable: list[UsableVideo]) -> Shortest:
    """A still counts as lasting no time, so that `fps` is not refused for it."""
    lengths = [0 if video.indexed.still else video.seconds for video in usable]
    seconds = [length for length in lengths if length is not None]
    return {
        "frames": min(video.frames for video in usable),
        "seconds": min(seconds) if len(seconds) == len(usable) else None,
    }


def _warn_of_labels(
    usable: list[UsableVideo], labels: VideoLabels, config: VideoConfig, findings: Findings
) -> None:
    unlabelled = sum(labels.values[video.number] == labels.missing for video in usable)
    if labels.labelled and unlabelled:
        placeholder = "NaN" if config.label_type == "number" else -1
        findings.warn(f"{unlabelled:,} videos have no label, and get {placeholder}")


def _warn_of_options(
    usable: list[UsableVideo], labels: VideoLabels, config: VideoConfig, findings: Findings
) -> None:
    idle: dict[str, str] = {}
    if config.by_time:
        option = "frame_times" if config.frame_times else "fps"
        idle |= dict.fromkeys(("frame_skip", "frame_spacing"), f"`{option}` spaces the frames")
    if config.frame_spacing == "segments":
        idle["frame_skip"] = "`frame_spacing: segments` spaces the frames"
    if all(video.summary["seconds"] is not None or video.indexed.still for video in usable):
        idle["source_fps"] = "every video has timestamps of its own"
    if not config.time_columns:
        idle["time_unit"] = "no `start_column`, `end_column` or `duration_column` is set"
    if config.label_type != "multi":
        idle["label_separator"] = "`label_type` is not `multi`"
    if not labels.labelled and config.label_type != "none":
        idle["label_type"] = "no video has a label"
    if config.cache == "none":
        idle["cache_size"] = "no `cache` is set"
    warn_of_idle_options(findings.warn, config, idle)
