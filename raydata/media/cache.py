"""The clip cache: each recording decoded once at the clips' size, kept in pieces, and read back."""

import bisect
import dataclasses
import math
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.cluster.isolation import Sandbox, Transient
from raydata.core.errors import BadSample, ConfigError, MissingFile
from raydata.core.io import storage
from raydata.core.order.hashing import digest
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.ranges import SparseReader, StoredArray, put_for_ranges, slices_of
from raydata.core.store.receipts import receipt_name
from raydata.core.store.shards import Shard, Shards, encode_arrays, shards_in
from raydata.media.crops import WHOLE, Crop, Fit, place, scaled_size
from raydata.media.index import FrameIndex
from raydata.media.recordings import Recording
from raydata.media.sources import Decoding, FrameSource, Indexed

if TYPE_CHECKING:
    from raydata.media.compact import PieceDecoder

MIN_PSNR = 38.0
_PIECE_BYTES = 64 << 20
#: For `compact` it is an estimate. Busy footage takes about 0.15.
_BYTES_PER_PIXEL = {"raw": 3, "compact": 0.25}
_VERSION = 2
_WHOLE = "whole"
#: The mode that `compact` is stored under. The mode "compact" itself has only H.264.
_MPEG2 = "compact-mpeg2"
#: What cached pixels depend on, as JSON: the mode, height, width and decoder, then a `Fit` unless
#: it is "cover", and then perhaps `_WHOLE`.
CacheShape = list[Any]


class Wanted(NamedTuple):
    recording: Recording
    indexed: Indexed
    shape: CacheShape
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


def shape_of(
    mode: str, size: tuple[int, int], decoder: str, whole: bool, fit: Fit = "cover"
) -> CacheShape:
    """What cached pixels depend on, besides the file. `whole` frames are scaled and not cut."""
    shape: CacheShape = [mode, *size, decoder]
    if fit != "cover":
        shape.append(fit)
    return [*shape, _WHOLE] if whole else shape


def at_size(shape: CacheShape, size: tuple[int, int]) -> CacheShape:
    """The same shape for frames of another size, such as a bucket's."""
    return [shape[0], *size, *shape[3:]]


def _fit_of(shape: CacheShape) -> Fit:
    return next((fit for fit in shape[4:] if fit != _WHOLE), "cover")


def to_store(shape: CacheShape, earlier: Iterable[CacheShape]) -> CacheShape:
    """The shape with its codec. A store keeps the one that it has, and with it its pixels."""
    if shape[0] != "compact" or any(stored[0] == "compact" for stored in earlier):
        return shape
    return [_MPEG2, *shape[1:]]


def with_codec(fingerprint: str, mode: str, stored: Iterable[CacheShape]) -> str:
    """A loader's state does not go on with the pixels of another codec."""
    if mode == "compact" and any(shape[0] == _MPEG2 for shape in stored):
        return digest(fingerprint, _MPEG2)
    return fingerprint


def keeps_whole_frames(shape: CacheShape) -> bool:
    return shape[-1] == _WHOLE


def serves(shape: CacheShape, wanted: CacheShape) -> bool:
    if shape[:1] == [_MPEG2]:
        shape = ["compact", *shape[1:]]
    return shape in (wanted, [*wanted, _WHOLE])


def stored_size(shape: CacheShape, shown_size: Sequence[int]) -> tuple[int, int]:
    size = shape[1], shape[2]
    if keeps_whole_frames(shape):
        return scaled_size((shown_size[0], shown_size[1]), size, _fit_of(shape))
    return size


def build(
    videos: list[Wanted], config: Options, run: Ingestion
) -> tuple[list[list[Piece]], dict[str, Any]]:
    """The pieces of each, and the cache's part of the report."""
    tasks: dict[str, Task] = {}
    finished: dict[str, Cached] = {}
    recordings: dict[str, Recording] = {}
    names = []
    written = 0
    pixels = 0
    for video in videos:
        summary = video.indexed.summary
        ranges = joined(video.ranges)
        assert summary is not None
        first_key = video.indexed.first_key or video.recording.key
        key = [first_key, video.shape, config.decoding.stream_index]
        if ranges != [(0, summary["frames"])]:
            key.append(ranges)
        name = receipt_name("cache", _VERSION, key)
        names.append(name)
        if name in recordings:  # a copy of another
            continue
        recordings[name] = video.recording
        earlier: Cached | None = run.result("cache", key, version=_VERSION)
        if earlier:
            written += _bytes(earlier)
        if earlier and not earlier["retry"]:
            finished[name] = earlier
            run.reuse(name)
            continue
        frames = sum(stop - start for start, stop in ranges)
        tasks[name] = Task(key, video._replace(ranges=ranges), frames, redo=True)
        pixels += frames * math.prod(stored_size(video.shape, summary["shown_size"]))
    check_room(config, written, int(pixels * _BYTES_PER_PIXEL[config.cache]), run.uri)

    def count(result: Cached) -> None:
        nonlocal written
        written += _bytes(result)
        check_room(config, written, 0, run.uri)

    results = run.map(
        "cache",
        _CacheBuilder(config.decoding),
        list(tasks.values()),
        version=_VERSION,
        unit="frames",
        on_result=count,
    )
    finished.update(zip(tasks, results, strict=True))
    outcomes = [(recording, finished[name]) for name, recording in recordings.items()]
    return [finished[name]["segments"] for name in names], _report(outcomes, config, run)


def joined(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return merged


def _report(
    outcomes: list[tuple[Recording, Cached]], config: Options, run: Ingestion
) -> dict[str, Any]:
    receipts = storage.join(run.uri, "receipts")
    folders = [name for name in storage.list_names(receipts) if name.startswith("cache")]
    kept = sum(len(storage.list_names(storage.join(receipts, folder))) for folder in folders)
    others = kept - len(outcomes)
    if others > 0:
        run.warn(
            f"{others:,} cached videos are of other files, options or versions; --prune frees them"
        )
    failed = [
        f"{recording.file.uri}: {cached['reason']}"
        for recording, cached in outcomes
        if cached["reason"]
    ]
    if failed:
        run.warn(
            f"{len(failed):,} videos are not cached, and will be decoded as they are; {failed[0]}"
        )
    psnr = min((cached["psnr"] for _, cached in outcomes if cached["psnr"]), default=None)
    if psnr:
        run.warn(f"`cache: compact` is lossy: its worst frame has a PSNR of {psnr:.1f} dB")
    if config.crops_at_random and not config.cache_size:
        run.warn(
            "random crops are enlarged from frames that are cached at the clips' size, so they "
            "are softer than without a cache; set `cache_size` to say how much detail to keep"
        )
    size = sum(shards_in([cached for _, cached in outcomes]).values())
    return {"mode": config.cache, "bytes": size, "min_psnr": psnr, "uncached": len(failed)}


def _bytes(result: Cached) -> int:
    return sum(piece["file"]["bytes"] for piece in result["segments"])


def check_room(config: Options, written: int, expected: int, uri: str) -> None:
    smaller = f"a smaller `{'cache_size' if config.cache_size else 'size'}`"
    if config.cache == "raw":
        smaller = f"`cache: compact` or {smaller}"
    if written + expected > config.cache_max_bytes:
        raise ConfigError(
            f"`cache: {config.cache}` would take {(written + expected) / 1e6:,.1f} MB, past "
            f"cache_max_bytes={config.cache_max_bytes:,}. Raise that, or use {smaller}."
        )
    if not expected or not storage.is_local(uri):
        return
    free = shutil.disk_usage(uri).free
    if expected > free:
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


class _CacheBuilder:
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
        crop = WHOLE if keeps_whole_frames(shape) else Crop(fit=_fit_of(shape))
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

                arrays, psnr = compact.encode(pixels, MIN_PSNR, only_h264=shape[0] != _MPEG2)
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


class _WantedPiece(NamedTuple):
    arrays: Mapping[str, StoredArray]
    #: The slots of the clips that each of its wanted frames fills.
    slots: dict[int, list[int]]


class Arena:
    """Memory that is used again after `release`, since the kernel would zero new pages."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._used = 0

    def frames(self, count: int, size: tuple[int, int]) -> np.ndarray:
        start = self._used
        self._used += count * math.prod(size) * 3
        if self._used > len(self._memory):
            self._memory = np.empty(2 * self._used, np.uint8)  # earlier frames keep the old one
        return self._memory[start : self._used].reshape(count, *size, 3)

    def release(self) -> None:
        self._used = 0


class CacheReader:
    """Cuts clips out of the cache."""

    def __init__(self, shards: Shards, config: Options) -> None:
        self._raw = config.cache == "raw"
        self._at_clip_size = config.cache_size is None
        self._decoder: PieceDecoder | None = None
        self._reader = SparseReader(shards)

    def fill(
        self,
        out: np.ndarray,
        cell: list[dict[str, Any]],
        size: tuple[int, int],
        frames: np.ndarray,
        crops: Sequence[Crop],
        shown_size: tuple[int, int] | None = None,
    ) -> float:
        """As `decode_clip` would, from frames of `size`. Returns the seconds of reading.

        `shown_size` is that of the video's own frames.
        """
        started = time.perf_counter()
        if self._at_clip_size and size == out.shape[1:3]:  # they were fitted before they were kept
            crops = [crop._replace(fit="cover") for crop in crops]
        original_size = None if crops[0].fit == "cover" else shown_size
        pieces = self._pieces(cell, frames)
        if self._raw:
            raw_frames = _raw_frames(pieces, size)
            reading = time.perf_counter() - started
            self._place_raw(out, raw_frames, crops, original_size)
            return reading
        from raydata.media import compact
        from raydata.media.ffmpeg import Clips, Picture

        packets = [compact.packets_for(piece.arrays, piece.slots) for piece in pieces]
        reading = time.perf_counter() - started
        clips = Clips(out, crops, original_size)
        self._decoder = self._decoder or compact.PieceDecoder()
        for piece, piece_packets in zip(pieces, packets, strict=True):
            for number, frame in self._decoder.decode(piece_packets):
                clips.put(Picture(frame), piece.slots[number])
        return reading

    def _place_raw(
        self,
        out: np.ndarray,
        frames: list[tuple[np.ndarray, list[int]]],
        crops: Sequence[Crop],
        original_size: tuple[int, int] | None,
    ) -> None:
        if self._at_clip_size and all(crop.box is None for crop in crops):
            length = len(out) // len(crops)
            for pixels, slots in frames:
                for slot in slots:
                    place(out[slot], pixels, crops[slot // length])
            return
        from raydata.media.ffmpeg import Clips, Picture, as_frame

        clips = Clips(out, crops, original_size)
        for pixels, slots in frames:
            clips.put(Picture(as_frame(pixels)), slots)

    def _pieces(self, cell: list[dict[str, Any]], frames: np.ndarray) -> list[_WantedPiece]:
        """The pieces that hold these frames."""
        starts = [piece["start"] for piece in cell]
        owners = np.searchsorted(starts, frames, "right") - 1
        wanted: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for slot, (owner, frame) in enumerate(zip(owners.tolist(), frames.tolist(), strict=True)):
            wanted[owner][frame - starts[owner]].append(slot)
        pieces = []
        for owner, slots in wanted.items():
            shard = Shard(shard=cell[owner]["shard"], bytes=cell[owner]["bytes"])
            pieces.append(_WantedPiece(self._reader.arrays(shard), slots))
        return pieces


def _raw_frames(
    pieces: list[_WantedPiece], size: tuple[int, int]
) -> list[tuple[np.ndarray, list[int]]]:
    """Each frame's pixels, and its slots."""
    frame_bytes = math.prod(size) * 3
    frames = []
    for piece in pieces:
        spans = [(number * frame_bytes, (number + 1) * frame_bytes) for number in piece.slots]
        parts = slices_of(piece.arrays["bytes"], spans)
        for pixels, slots in zip(parts, piece.slots.values(), strict=True):
            frames.append((pixels.reshape(*size, 3), slots))
    return frames
