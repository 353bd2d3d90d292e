"""The clip cache: each video decoded once at the target size, and kept in segments."""

import functools
import math
import shutil
from collections.abc import Iterator
from typing import Any, NamedTuple, TypedDict

import numpy as np

from raydata.core.cluster.isolation import Sandbox, Transient
from raydata.core.errors import BadSample, ConfigError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards
from raydata.media.index import FrameIndex
from raydata.video.config import DECODERS, VideoConfig

MIN_PSNR = 38.0
_SEGMENT_BYTES = 64 << 20
#: For `compact` it is an estimate. Busy footage takes about 0.15.
_BYTES_PER_PIXEL = {"raw": 3, "compact": 0.25}
_VERSION = 2


class Video(NamedTuple):
    file: File
    #: Where its index lies.
    shard: Shard
    row: int
    frames: int


class Segment(TypedDict):
    start: int
    file: Shard


class Cached(TypedDict):
    """One video's receipt: its segments and their worst PSNR, or why it stays uncached."""

    segments: list[Segment]
    psnr: float | None
    reason: str | None
    retry: bool


def shape_of(config: VideoConfig) -> list[Any]:
    """What the cached pixels depend on, besides the file."""
    return [config.cache, *config.frame_size, config.decoder]


def build(videos: list[Video], config: VideoConfig, run: Ingestion) -> dict[File, Cached]:
    tasks, written = [], 0
    for video in videos:
        key = [video.file, shape_of(config), config.stream_index]
        earlier: Cached | None = run.result("cache", key, version=_VERSION)
        tasks.append(Task(key, video, video.frames, redo=earlier is None or earlier["retry"]))
        if earlier:
            written += _bytes(earlier)
    pixels = sum(task.weight for task in tasks if task.redo) * math.prod(config.frame_size)
    _check_room(config, written, int(pixels * _BYTES_PER_PIXEL[config.cache]), run.uri)

    def count(result: Cached) -> None:
        nonlocal written
        written += _bytes(result)
        _check_room(config, written, 0, run.uri)

    results = run.map(
        "cache", _Builder(config), tasks, version=_VERSION, unit="frames", on_result=count
    )
    receipts = storage.join(run.uri, "receipts")
    folders = [name for name in storage.list_names(receipts) if name.startswith("cache")]
    others = sum(len(storage.list_names(storage.join(receipts, f))) for f in folders) - len(tasks)
    if others > 0:
        run.warn(
            f"{others:,} cached videos are of other files, options or versions; --prune frees them"
        )
    return {video.file: result for video, result in zip(videos, results, strict=True)}


def _bytes(result: Cached) -> int:
    return sum(segment["file"]["bytes"] for segment in result["segments"])


def _check_room(config: VideoConfig, written: int, expected: int, uri: str) -> None:
    smaller = (
        "`cache: compact` or a smaller `size`" if config.cache == "raw" else "a smaller `size`"
    )
    if written + expected > config.cache_max_bytes:
        raise ConfigError(
            f"`cache: {config.cache}` would take {(written + expected) / 1e6:,.1f} MB, past "
            f"cache_max_bytes={config.cache_max_bytes:,}. Raise that, or use {smaller}."
        )
    if expected and storage.is_local(uri) and expected > (free := shutil.disk_usage(uri).free):
        raise ConfigError(
            f"`cache: {config.cache}` needs {expected / 1e6:,.0f} MB more, and the disk of {uri} "
            f"has {free / 1e6:,.0f} MB free. Choose another folder, or use {smaller}."
        )


def _segments(index: FrameIndex, limit: int) -> Iterator[np.ndarray]:
    """Runs of at most `limit` frames. They end at keyframes if they can, to decode none twice."""
    start, count = 0, len(index.frame_packets)
    while start < count:
        stop = min(start + limit, count)
        key = int(index.key_frames[np.searchsorted(index.key_frames, stop, "right") - 1])
        if stop < count and key > start + limit // 4:
            stop = key
        yield np.arange(start, stop)
        start = stop


class _Builder:
    """Runs in an actor. The frames come from the loader's own decoder, so they are the same."""

    def __init__(self, config: VideoConfig) -> None:
        self._config, self._sandbox = config, Sandbox()

    def __call__(self, shards: Shards, video: Video) -> Cached:
        config, size = self._config, self._config.frame_size
        index = FrameIndex.from_row(shards.table(video.shard)["index"][video.row])
        segments: list[Segment] = []
        psnrs = []
        for frames in _segments(index, max(1, _SEGMENT_BYTES // (3 * size[0] * size[1]))):
            self._sandbox.release()
            seconds = config.decode_timeout_seconds * (1 + len(frames) // 64)
            try:
                pixels, _ = self._sandbox.call(
                    DECODERS[config.decoder], seconds, video.file.uri, index, frames, size
                )
            except BadSample as error:
                retry = isinstance(error, Transient)
                return {"segments": [], "psnr": None, "reason": str(error), "retry": retry}
            if config.cache == "raw":
                written = shards.put_bytes(pixels.reshape(-1).data, "rgb")
            else:
                from raydata.media import compact

                arrays, psnr = compact.encode(pixels, MIN_PSNR)
                written = shards.put_arrays(**arrays)
                psnrs.append(psnr)
            segments.append({"start": int(frames[0]), "file": written})
        worst = min(psnrs, default=None)
        return {"segments": segments, "psnr": worst, "reason": None, "retry": False}


def as_cell(result: Cached) -> list[dict[str, Any]] | None:
    return [{"start": s["start"], **s["file"]} for s in result["segments"]] or None


def _map_segment(
    shards: Shards, raw_size: tuple[int, int] | None, name: str, size_bytes: int
) -> Any:
    shard = Shard(shard=name, bytes=size_bytes)
    if raw_size is None:
        return shards.arrays(shard)
    return np.frombuffer(shards.buffer(shard), np.uint8).reshape(-1, *raw_size, 3)


class CacheReader:
    def __init__(self, shards: Shards, config: VideoConfig) -> None:
        self._raw = config.cache == "raw"
        # A mapped file keeps its space on the disk even when the node's cache has let it go.
        remember = functools.lru_cache(1024 if storage.is_local(shards.root) else 8)
        raw_size = config.frame_size if self._raw else None
        self._open = remember(functools.partial(_map_segment, shards, raw_size))

    def open(
        self, segments: list[dict[str, Any]], frames: np.ndarray
    ) -> list[tuple[Any, np.ndarray, np.ndarray]]:
        """For each segment that a clip needs: its content, the clip's slots, and its own frames."""
        owners = np.searchsorted([segment["start"] for segment in segments], frames, "right") - 1
        found = []
        for owner in np.unique(owners).tolist():
            segment, slots = segments[owner], np.flatnonzero(owners == owner)
            content = self._open(segment["shard"], segment["bytes"])
            found.append((content, slots, frames[slots] - segment["start"]))
        return found

    def fill(self, clip: np.ndarray, opened: list[tuple[Any, np.ndarray, np.ndarray]]) -> None:
        for content, slots, frames in opened:
            if self._raw:
                pixels = (content[frame] for frame in frames.tolist())
            else:
                from raydata.media import compact

                pixels = compact.decode(content, frames)
            for slot, frame in zip(slots.tolist(), pixels, strict=True):
                clip[slot] = frame
