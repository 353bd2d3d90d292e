"""Which videos a score rests on: those that a model has not seen, and those that are unreadable."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from raydata.core.order.hashing import checksum, hash_text
from raydata.kinds.video.catalog import VideoCatalog
from raydata.kinds.video.store import VideoStore
from raydata.media.index import FrameIndex
from raydata.tasks.base import SampleKeys


def video_keys(data: VideoStore, split: str) -> SampleKeys:
    """A video is known again if it was renamed, or encoded anew. Its segments share its keys."""
    catalog = VideoCatalog(data, split)
    paths = catalog.table["path"].to_pylist()
    names = [hash_text("/".join(path.split("/")[-2:])) for path in paths]
    places = list(zip(*(catalog.table[key].to_pylist() for key in ("shard", "row")), strict=True))
    contents = {place: _content_key(catalog.index(*place)) for place in set(places)}
    return {
        "name": np.array(names, np.uint64),
        "content": np.array([contents[place] for place in places], np.uint64),
    }


def _content_key(index: FrameIndex) -> int:
    return hash_text(checksum(index.packet_checksums.tobytes()))


def only(data: VideoStore, split: str, flags: np.ndarray | None) -> VideoStore:
    """The store, with just the flagged videos in this split."""
    if flags is None:
        return data
    catalog = data.shards.put_table(VideoCatalog(data, split).table.filter(flags))
    return data.with_split(
        split, int(flags.sum()), catalogs=data.content["catalogs"] | {split: catalog}
    )


class Unreadable(NamedTuple):
    source: str
    label: Any
    failed_clips: int


def unreadable_videos(
    data: VideoStore, split: str, skipped: list[dict[str, Any]], clips: int
) -> list[Unreadable]:
    """The labelled ones that failed at ingest or in a pass, of which each has so many `clips`."""
    videos = []
    if "unreadable" in data.content:
        for video_split, path, label in data.shards.json(data.content["unreadable"]):
            if video_split == split:
                videos.append(Unreadable(path, label, clips))
    failures = Counter(failure["source"] for failure in skipped)
    catalog = VideoCatalog(data, split)
    for number in range(data.splits[split] if failures else 0):
        video = catalog.video(number)
        source = catalog.describe(video)
        failed_clips = min(failures[source], clips)
        failures[source] -= failed_clips
        if failed_clips:
            videos.append(Unreadable(source, video.label, failed_clips))
    return [video for video in videos if _is_label(video.label, data.config.label_type)]


def _is_label(label: Any, label_type: str) -> bool:
    if label is None:
        return False
    if label_type == "number":
        return not math.isnan(label)
    return label_type == "multi" or label >= 0
