"""The clip cache: each recording decoded once at the clips' size, and kept in pieces."""

import bisect
import dataclasses
import math
import shutil
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.cluster.isolation import Sandbox, Transient
from raydata.core.errors import BadSample, ConfigError, MissingFile
from raydata.core.io import storage
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.ranges import put_for_ranges
from raydata.core.store.shards import Shard, Shards, encode_arrays, shards_in
from raydata.media.crops import CENTRE, WHOLE, cover_size
from raydata.media.index import FrameIndex
from raydata.media.indexing import Indexed
from raydata.media.sources import Decoding, FrameSource, Recording

MIN_PSNR = 38.0
_PIECE_BYTES = 64 << 20
#: For `compact` it is an estimate. Busy footage takes about 0.15.
_BYTES_PER_PIXEL = {"raw": 3, "compact": 0.25}
_VERSION = 2
_WHOLE = "whole"


class Wanted(NamedTuple):
    recording: Recording
    indexed: Indexed
    shape: list[Any]
    #: The frames that samples use, as starts and stops.
    ranges: list[tuple[int, int]]


class Options(Protocol):
    """The keys of a kind's config."""

    @property
    def cache(self) -> str: ...
    @property
    def cache_size(self) -> tuple[int, int] | None: ...
    @property
    def cache_max_bytes(self) -> int: ...
    @property
    def crops_at_random(self) -> bool: ...
    @property
    def decoding(self) -> Decoding: ...


class Piece(TypedDict):
    start: int
    file: Shard


class Cached(TypedDict):
    """One recording's receipt: its pieces and their worst PSNR, or why it stays uncached."""

    segments: list[Piece]
    psnr: float | None
    reason: str | None
    retry: bool


def shape_of(mode: str, size: tuple[int, int], decoder: str, whole: bool) -> list[Any]:
    """What cached pixels depend on, besides the file. `whole` frames only cover the size."""
    return [mode, *size, decoder, _WHOLE] if whole else [mode, *size, decoder]


def keeps_whole_frames(shape: list[Any]) -> bool:
    return shape[-1] == _WHOLE


def serves(shape: list[Any], wanted: list[Any]) -> bool:
    return shape in (wanted, [*wanted, _WHOLE])


def stored_size(shape: list[Any], shown_size: Sequence[int]) -> tuple[int, int]:
    size = shape[1], shape[2]
    return cover_size((shown_size[0], shown_size[1]), size) if keeps_whole_frames(shape) else size


def build(
    videos: list[Wanted], config: Options, run: Ingestion
) -> tuple[list[list[Piece]], dict[str, Any]]:
    """The pieces of each, and the cache's part of the report."""
    tasks = []
    written = 0
    pixels = 0
    for video in videos:
        summary = video.indexed.summary
        ranges = _joined(video.ranges)
        assert summary is not None
        key = [video.recording.key, video.shape, config.decoding.stream_index]
        if ranges != [(0, summary["frames"])]:
            key.append(ranges)
        earlier: Cached | None = run.result("cache", key, version=_VERSION)
        frames = sum(stop - start for start, stop in ranges)
        redo = not earlier or earlier["retry"]
        tasks.append(Task(key, video._replace(ranges=ranges), frames, redo))
        if earlier:
            written += _bytes(earlier)
        if redo:
            pixels += frames * math.prod(stored_size(video.shape, summary["shown_size"]))
    _check_room(config, written, int(pixels * _BYTES_PER_PIXEL[config.cache]), run.uri)

    def count(result: Cached) -> None:
        nonlocal written
        written += _bytes(result)
        _check_room(config, written, 0, run.uri)

    results = run.map(
        "cache", _Builder(config.decoding), tasks, version=_VERSION, unit="frames", on_result=count
    )
    found = [(video.recording, result) for video, result in zip(videos, results, strict=True)]
    return [result["segments"] for result in results], _report(found, config, run)


def _joined(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], stop)
        else:
            joined.append((start, stop))
    return joined


def _report(
    found: list[tuple[Recording, Cached]], config: Options, run: Ingestion
) -> dict[str, Any]:
    receipts = storage.join(run.uri, "receipts")
    folders = [name for name in storage.list_names(receipts) if name.startswith("cache")]
    others = sum(len(storage.list_names(storage.join(receipts, f))) for f in folders) - len(found)
    if others > 0:
        run.warn(
            f"{others:,} cached videos are of other files, options or versions; --prune frees them"
        )
    failed = [f"{one.file.uri}: {own['reason']}" for one, own in found if own["reason"]]
    if failed:
        run.warn(
            f"{len(failed):,} videos are not cached, and will be decoded as they are; {failed[0]}"
        )
    psnr = min((own["psnr"] for _, own in found if own["psnr"]), default=None)
    if psnr:
        run.warn(f"`cache: compact` is lossy: its worst frame has a PSNR of {psnr:.1f} dB")
    if config.crops_at_random and not config.cache_size:
        run.warn(
            "random crops are enlarged from frames that are cached at the clips' size, so they "
            "are softer than without a cache; set `cache_size` to say how much detail to keep"
        )
    size = sum(shards_in([own for _, own in found]).values())
    return {"mode": config.cache, "bytes": size, "min_psnr": psnr, "uncached": len(failed)}


def _bytes(result: Cached) -> int:
    return sum(piece["file"]["bytes"] for piece in result["segments"])


def _check_room(config: Options, written: int, expected: int, uri: str) -> None:
    smaller = f"a smaller `{'cache_size' if config.cache_size else 'size'}`"
    if config.cache == "raw":
        smaller = f"`cache: compact` or {smaller}"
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


def _runs(index: FrameIndex, ranges: list[tuple[int, int]], limit: int) -> Iterator[np.ndarray]:
    """Runs of at most `limit` frames. They end at keyframes if they can, to decode none twice."""
    for start, end in ranges:
        while start < end:
            stop = min(start + limit, end)
            key = int(index.key_frames[np.searchsorted(index.key_frames, stop, "right") - 1])
            if stop < end and key > start + limit // 4:
                stop = key
            yield np.arange(start, stop)
            start = stop


class _Builder:
    """Runs in an actor. The frames come from the loader's own decoder, so they are the same."""

    def __init__(self, decoding: Decoding) -> None:
        self._decoding = decoding
        self._sandbox = Sandbox()

    def __call__(self, shards: Shards, video: Wanted) -> Cached:
        decoding = self._decoding
        shape = video.shape
        index = video.indexed.read(shards)
        source = FrameSource.whole(video.recording.file.uri, index)
        if shards.holds(source.uri):
            source = dataclasses.replace(source, shards=shards)
        size = stored_size(shape, index.shown_size)
        crop = WHOLE if keeps_whole_frames(shape) else CENTRE
        pieces: list[Piece] = []
        psnrs = []
        for frames in _runs(index, video.ranges, max(1, _PIECE_BYTES // (3 * math.prod(size)))):
            self._sandbox.release()
            seconds = decoding.timeout_seconds * (1 + len(frames) // 64)
            try:
                pixels, _ = source.decode(
                    self._sandbox, decoding.decoder, seconds, frames, size, [crop]
                )
            except MissingFile:
                raise
            except BadSample as error:
                retry = isinstance(error, Transient)
                return {"segments": [], "psnr": None, "reason": str(error), "retry": retry}
            if shape[0] == "raw":
                written = put_for_ranges(shards, pixels.reshape(-1).data, "rgb")
            else:
                from raydata.media import compact

                arrays, psnr = compact.encode(pixels, MIN_PSNR)
                written = put_for_ranges(shards, encode_arrays(**arrays), "arrow")
                psnrs.append(psnr)
            pieces.append({"start": int(frames[0]), "file": written})
        worst = min(psnrs, default=None)
        return {"segments": pieces, "psnr": worst, "reason": None, "retry": False}


#: A catalog's cell for some frames: the frame at which each of their pieces starts, and its shard.
CELL = pa.list_(pa.struct([("start", pa.int32()), ("shard", pa.string()), ("bytes", pa.int64())]))


def as_cell(pieces: list[Piece], first: int, count: int) -> list[dict[str, Any]] | None:
    """The pieces that hold these frames, as a catalog lists them."""
    start = max(bisect.bisect_right(pieces, first, key=lambda piece: piece["start"]) - 1, 0)
    stop = bisect.bisect_left(pieces, first + count, key=lambda piece: piece["start"])
    return [{"start": piece["start"], **piece["file"]} for piece in pieces[start:stop]] or None
