"""The clip cache: each video decoded once at the target size, and kept in segments."""

import functools
import shutil
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.cluster.isolation import Crashed, Sandbox, TimedOut
from raydata.core.errors import BadSample, ConfigError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards
from raydata.media.index import FrameIndex
from raydata.video.config import DECODERS, VideoConfig

MIN_PSNR = 38.0
_SEGMENT_BYTES = 64 << 20
#: Bytes that `compact` is expected to need for a pixel of a frame. Busy footage takes about 0.15.
_COMPACT_BYTES_PER_PIXEL = 0.25
#: A video's segments: the frame at which each starts, and its shard. None if it is not cached.
SEGMENTS = pa.list_(
    pa.struct([("start", pa.int32()), ("shard", pa.string()), ("bytes", pa.int64())])
)

#: A video's file, where its index lies, and its number of frames.
Video = tuple[File, Shard, int, int]


def shape_of(config: VideoConfig) -> list[Any]:
    """What the cached pixels depend on, besides the file."""
    return [config.cache, *config.frame_size, config.decoder]


def build(videos: list[Video], config: VideoConfig, run: Ingestion) -> dict[File, dict[str, Any]]:
    """For each file its `segments` and its `psnr`, or the `reason` why it stays uncached."""
    pixels, compact = int(np.prod(config.frame_size)), config.cache == "compact"
    keys = [[video[0], shape_of(config), config.stream_index] for video in videos]
    # A timeout or a crash may have been the machine's fault, so it is tried again.
    done = [
        one if (one := run.result("cache", key, version=1)) and not one["retry"] else None
        for key in keys
    ]
    tasks = [
        Task(key, video, video[3], redo=not one)
        for key, video, one in zip(keys, videos, done, strict=True)
    ]
    written = sum(segment["file"]["bytes"] for one in done if one for segment in one["segments"])
    frames = sum(task.weight for task in tasks if task.redo)
    _check_room(
        config,
        written,
        int(frames * pixels * (_COMPACT_BYTES_PER_PIXEL if compact else 3)),
        run.uri,
    )

    def count(result: dict[str, Any]) -> None:
        nonlocal written
        written += sum(segment["file"]["bytes"] for segment in result["segments"])
        _check_room(config, written, 0, run.uri)

    results = run.map("cache", _Builder(config), tasks, version=1, unit="frames", on_result=count)
    if (
        others := len(storage.list_names(storage.join(run.uri, "receipts", "cache"))) - len(tasks)
    ) > 0:
        run.warnings.append(
            f"{others:,} cached videos are of other files or options; --prune frees them"
        )
    return {video[0]: result for video, result in zip(videos, results, strict=True)}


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
        stop = key if stop < count and key > start + limit // 4 else stop
        yield np.arange(start, start := stop)


class _Builder:
    """Runs in an actor. The frames come from the loader's own decoder, so they are the same."""

    def __init__(self, config: VideoConfig) -> None:
        self._config, self._sandbox = config, Sandbox()

    def __call__(self, shards: Shards, video: Video) -> dict[str, Any]:
        (file, shard, row, _), config = video, self._config
        index, size = FrameIndex.from_row(shards.table(shard)["index"][row]), config.frame_size
        segments, worst = [], None
        for frames in _segments(index, max(1, _SEGMENT_BYTES // (3 * size[0] * size[1]))):
            self._sandbox.release()
            seconds = config.decode_timeout_seconds * (1 + len(frames) // 64)
            try:
                pixels, _ = self._sandbox.call(
                    DECODERS[config.decoder], seconds, file.uri, index, frames, size
                )
            except BadSample as error:
                retry = isinstance(error, Crashed | TimedOut)
                return {"segments": [], "psnr": None, "reason": str(error), "retry": retry}
            if config.cache == "raw":
                written = shards.put_bytes(pixels.reshape(-1).data, "rgb")
            else:
                from raydata.media import compact

                arrays, psnr = compact.encode(pixels, MIN_PSNR)
                written, worst = shards.put_arrays(**arrays), min(psnr, worst or psnr)
            segments.append({"start": int(frames[0]), "file": written})
        return {"segments": segments, "psnr": worst, "reason": None, "retry": False}


def as_cell(result: dict[str, Any]) -> list[dict[str, Any]] | None:
    return [{"start": s["start"], **s["file"]} for s in result["segments"]] or None


class CacheReader:
    def __init__(self, shards: Shards, config: VideoConfig) -> None:
        self._shards, self._raw, self._size = shards, config.cache == "raw", config.frame_size
        # A mapped file keeps its space on the disk even when the node's cache has let it go.
        self._open = functools.lru_cache(1024 if storage.is_local(shards.root) else 8)(self._map)

    def _map(self, name: str, size: int) -> Any:
        shard = Shard(shard=name, bytes=size)
        if not self._raw:
            return self._shards.arrays(shard)
        return np.frombuffer(self._shards.buffer(shard), np.uint8).reshape(-1, *self._size, 3)

    def open(
        self, segments: list[dict[str, Any]], frames: np.ndarray
    ) -> list[tuple[Any, np.ndarray, np.ndarray]]:
        """For each segment that a clip needs: its content, the clip's slots, and its own frames."""
        owners = np.searchsorted([segment["start"] for segment in segments], frames, "right") - 1
        found = []
        for owner in np.unique(owners).tolist():
            segment, slots = segments[owner], np.flatnonzero(owners == owner)
            found.append(
                (
                    self._open(segment["shard"], segment["bytes"]),
                    slots,
                    frames[slots] - segment["start"],
                )
            )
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
