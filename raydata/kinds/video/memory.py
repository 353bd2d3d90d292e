"""What a video store remembers: its videos, and the numbers of its classes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from raydata.core.config.base import to_list
from raydata.core.io import secrets, storage
from raydata.core.io.inputs import before_wildcards
from raydata.core.order.hashing import hash_text
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard, Shards, cached
from raydata.core.store.versions import Manifest
from raydata.kinds.video.catalog import Video, VideoContent
from raydata.kinds.video.config import TIME_OPTIONS
from raydata.kinds.video.entries import Entry
from raydata.kinds.video.labels import KnownClasses
from raydata.kinds.video.splitting import group_of
from raydata.media.sources import content_keys
from raydata.records.roster import Roster, StoredRoster, Traits, released_shards

_PATH_OPTIONS = ("video_root", "index_paths", "val_index_paths", "test_index_paths")


class StoredVideoMemory(TypedDict):
    roster: StoredRoster
    #: The fields of `KnownClasses`, as JSON.
    classes: Shard


class VideoMemory(NamedTuple):
    roster: Roster
    classes: KnownClasses

    def write(self, shards: Shards) -> StoredVideoMemory:
        classes = shards.put_json(self.classes._asdict())
        return StoredVideoMemory(roster=self.roster.write(shards), classes=classes)


def recall(entries: Sequence[Entry], run: Ingestion) -> VideoMemory:
    """Today's `entries` help to name the videos of a release, which stored only their paths."""
    manifest = run.previous("video")
    if manifest is None:
        return VideoMemory(Roster(), KnownClasses())
    if stored := manifest.get("memory"):
        classes = KnownClasses(**run.shards.json(stored["classes"]))
        return VideoMemory(Roster.read(run.shards, stored["roster"]), classes)
    content: VideoContent = manifest["content"]
    column = manifest["config"].get("label_column")
    with released_shards(run.uri):
        roster = _released_roster(manifest, entries, run.shards)
    return VideoMemory(roster, KnownClasses(content["classes"], content["num_classes"], column))


def traits_of(
    name: str,
    content_key: str,
    *,
    segment: object,
    frames: tuple[int, int] | None,
    label: object,
    kept: dict[str, Any] | None,
    group: int,
) -> Traits:
    """A `segment` is as its index has it, and `frames` are its first frame and their count."""
    source = hash_text(name)
    if isinstance(label, float):  # as a catalog holds it
        label = float(np.float32(label))
    return Traits(
        source=source,
        name=hash_text(f"{name}\0{segment}") if segment else source,
        content=int(content_key[:16], 16),
        part=(frames[0] << 32) + frames[1] if frames else 0,
        details=hash_text(repr((label, kept or None))),
        group=group,
    )


def _released_roster(manifest: Manifest, entries: Sequence[Entry], shards: Shards) -> Roster:
    config = manifest["config"]
    content: VideoContent = manifest["content"]
    keys_in = cached(lambda shard: content_keys(shards, shard), 1024)
    names = {entry.uri: entry.name for entry in entries}
    roots = _roots(config, entries)
    has_segments = any(map(config.get, TIME_OPTIONS))

    def traits(video: Video) -> Traits:
        path = secrets.conceal(video.path)
        name = names.get(path) or _below(roots, path)
        return traits_of(
            name,
            keys_in(content["index"][video.shard])[video.row],
            segment=(video.first, video.frames) if has_segments else None,
            frames=(video.first, video.frames) if has_segments else None,
            label=video.label,
            kept=video.kept,
            group=group_of(name, config.get("group_pattern")) or 0,
        )

    by_split = {
        split: [traits(Video(**row)) for row in shards.table(catalog).to_pylist()]
        for split, catalog in content["catalogs"].items()
    }
    return Roster.of_release(manifest, by_split)


def _roots(config: dict[str, Any], entries: Sequence[Entry]) -> list[str]:
    """The folders that names may have started from, the likeliest first."""
    roots = [
        entry.uri.removesuffix(f"/{entry.name}")
        for entry in entries
        if entry.uri.endswith(f"/{entry.name}")
    ]
    paths = [path for option in _PATH_OPTIONS for path in to_list(config.get(option))]
    starts = [before_wildcards(secrets.conceal(path)) for path in paths]
    return list(dict.fromkeys([*roots, *starts, *map(storage.parent, starts)]))


def _below(roots: Sequence[str], path: str) -> str:
    names = (storage.relative(path, root) for root in roots)
    return next((name for name in names if not name.startswith("../") and name != path), path)
