"""The sound of a store's videos: indexing and caching it in actors, and reading it back.

Sound has an index of its own, so a store that has no `audio` pays nothing for it, and one that
gains `audio` keeps the index of its frames.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.cluster.isolation import Sandbox, Transient
from raydata.core.errors import BadSample, DamagedShard, MissingFile
from raydata.core.io import storage
from raydata.core.order.hashing import digest
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.ranges import SparseReader, put_for_ranges, slices_of
from raydata.core.store.shards import Shard, Shards, cached
from raydata.media import cache
from raydata.media.config import Audio
from raydata.media.recordings import Recording
from raydata.media.sound_index import SOUND_INDEX_TYPE, SampleSpan, SoundIndex
from raydata.media.sources import FrameSource, Indexed

if TYPE_CHECKING:
    from raydata.media.sound_probe import ProbedSound

_INDEX_VERSION = 1
_CACHE_VERSION = 1
_INDEXED_BYTES_PER_SECOND = 500_000
#: A deadline grows by a second for so many seconds of sound.
_DECODED_SECONDS_PER_SECOND = 10
_PIECE_SECONDS = 60
_CACHED_TYPES: dict[str, np.dtype] = {"raw": np.dtype("<f4"), "compact": np.dtype("<f2")}
#: `SoundContent.frames_last` is exact up to so many frames.
_TIMED_FRAMES = 128

#: A catalog's column of `SoundCell`s. A video without sound has a null.
CELL = pa.struct(
    {
        "shard": pa.string(),
        "bytes": pa.int64(),
        "row": pa.int32(),
        "checksum": pa.uint32(),
        "copy": pa.string(),
        "cache": cache.CELL,
    }
)


class SoundCell(TypedDict):
    #: Where its `SoundIndex` lies, and that index's `checksum`.
    shard: str
    bytes: int
    row: int
    checksum: int
    #: The shard with its packets, unless they are read in place.
    copy: str | None
    #: The pieces of its cache, each of which starts when its frame `start` does.
    cache: list[dict[str, Any]] | None


class SoundContent(TypedDict):
    """What a store's manifest says of its sound."""

    track: int | None
    #: The cache's mode, rate and channels. It is empty without a cache.
    cache: list[str | int]
    #: Changes with any video's sound.
    checksum: str
    #: The most seconds that 1, 2, 3 and more frames in a row last in any video.
    frames_last: list[float]
    #: The seconds of the longest video or segment.
    longest: float


class SoundOptions(cache.Options, Protocol):
    @property
    def audio(self) -> Audio | None: ...


class VideoPart(NamedTuple):
    """The frames of a recording that make one video of the store."""

    recording: Recording
    indexed: Indexed
    first: int
    frames: int
    seconds: float | None


class Soundtracks(NamedTuple):
    #: One for each `VideoPart`.
    cells: list[SoundCell | None]
    content: SoundContent
    #: For the report.
    counts: dict[str, int | float]


class _SoundOutcome(TypedDict):
    #: None if it has no sound.
    checksum: int | None
    problem: str | None
    retry: bool


class _SoundReceipt(TypedDict):
    """A shard of indexes, and an outcome for each of its rows."""

    shard: Shard
    copy: Shard | None
    videos: list[_SoundOutcome]
    frames_last: list[float]


def cache_form(mode: str, audio: Audio) -> list[str | int]:
    """What cached sound depends on, besides the file and the track."""
    return [] if mode == "none" else [mode, audio.rate, audio.channels]


def longest_seconds(content: SoundContent, frames: int) -> float:
    """The most that so many frames in a row last, in any of a store's videos."""
    laps, rest = divmod(frames, len(content["frames_last"]))
    return laps * content["frames_last"][-1] + (content["frames_last"][rest - 1] if rest else 0)


def shards_in(catalog: pa.Table) -> Iterator[str]:
    """The names of the shards that a catalog's cells refer to."""
    if "sound" not in catalog.column_names or not pa.types.is_struct(catalog["sound"].type):
        return
    cells = catalog["sound"].combine_chunks().drop_null()
    pieces = cells.field("cache").flatten()
    for names in (cells.field("shard"), cells.field("copy"), pieces.field("shard")):
        yield from names.drop_null().unique().to_pylist()


def build(
    parts: Sequence[VideoPart], config: SoundOptions, run: Ingestion, cache_bytes: int
) -> Soundtracks:
    """`cache_bytes` are those that the frames' cache takes already."""
    assert config.audio is not None
    timed = [part for part in parts if part.indexed.summary and part.indexed.summary["seconds"]]
    cells, frames_last = _index_all(timed, config, run)
    # That leaves out the videos which have their times from `source_fps`.
    slowest = max(((part.seconds or 0) / part.frames for part in parts), default=0)
    frames_last = np.maximum(frames_last, slowest * np.arange(1, _TIMED_FRAMES + 1))
    counts: dict[str, int | float] = {}
    pieces: dict[Recording, list[cache.Piece]] = {}
    if config.cache != "none":
        sounding = [part for part in timed if part.recording in cells]
        pieces = _cache_all(sounding, cells, config, run, cache_bytes)
        sizes = {piece["file"]["shard"]: piece["file"]["bytes"] for piece in _all_of(pieces)}
        counts["cache_bytes"] = cache_bytes + sum(sizes.values())

    def cell_of(part: VideoPart) -> SoundCell | None:
        if part.recording not in cells:
            return None
        cell = cells[part.recording].copy()
        cell["cache"] = cache.as_cell(pieces.get(part.recording, []), part.first, part.frames)
        return cell

    part_cells = list(map(cell_of, parts))
    counts["without_sound"] = part_cells.count(None)
    if not cells:
        run.warn("no video has sound, so `audio_mask` is false throughout")
    content = SoundContent(
        track=config.audio.track,
        cache=cache_form(config.cache, config.audio),
        checksum=digest([cell and cell["checksum"] for cell in part_cells]),
        frames_last=frames_last.round(9).tolist(),
        longest=max((part.seconds or 0 for part in parts), default=0),
    )
    return Soundtracks(part_cells, content, counts)


def _all_of(pieces: dict[Recording, list[cache.Piece]]) -> Iterator[cache.Piece]:
    return itertools.chain.from_iterable(pieces.values())


def _key_of(part: VideoPart) -> Sequence[str | int | float]:
    return part.indexed.first_key or part.recording.key


def _index_all(
    parts: list[VideoPart], config: SoundOptions, run: Ingestion
) -> tuple[dict[Recording, SoundCell], np.ndarray]:
    """A task has the recordings of one shard of frame indexes, so new files make new tasks."""
    assert config.audio is not None
    by_shard: dict[str, list[VideoPart]] = defaultdict(list)
    for part in {part.recording: part for part in parts}.values():
        by_shard[part.indexed.shard["shard"]].append(part)
    tasks = []
    for batch in by_shard.values():
        batch.sort(key=lambda part: part.indexed.row)
        key = [list(map(_key_of, batch)), config.decoding.stream_index, config.audio.track]
        earlier: _SoundReceipt | None = run.result("sound", key, version=_INDEX_VERSION)
        retry = bool(earlier and any(outcome["retry"] for outcome in earlier["videos"]))
        tasks.append(Task(key, batch, len(batch), redo=retry))
    indexer = _SoundIndexer(config.audio.track, config.decoding.timeout_seconds)
    receipts: list[_SoundReceipt] = run.map(
        "sound", indexer, tasks, version=_INDEX_VERSION, unit="videos"
    )
    cells = {}
    problems = []
    frames_last = np.zeros(_TIMED_FRAMES)
    for task, receipt in zip(tasks, receipts, strict=True):
        frames_last = np.maximum(frames_last, receipt["frames_last"])
        for row, (part, outcome) in enumerate(zip(task.input, receipt["videos"], strict=True)):
            if outcome["problem"]:
                problems.append(f"{part.recording.file.uri}: {outcome['problem']}")
            if outcome["checksum"] is not None:
                cells[part.recording] = SoundCell(
                    shard=receipt["shard"]["shard"],
                    bytes=receipt["shard"]["bytes"],
                    row=row,
                    checksum=outcome["checksum"],
                    copy=receipt["copy"]["shard"] if receipt["copy"] else None,
                    cache=None,
                )
    if problems:
        run.warn(
            f"{len(problems):,} videos have sound that cannot be read, wholly or in part, and "
            f"`audio_mask` is false there; {problems[0]}"
        )
    return cells, frames_last


class _SoundIndexer:
    """Runs in an actor."""

    def __init__(self, track: int | None, timeout_seconds: float) -> None:
        self._track = track
        self._timeout_seconds = timeout_seconds
        self._sandbox = Sandbox()

    def __call__(self, shards: Shards, parts: list[VideoPart]) -> _SoundReceipt:
        self._sandbox.release()
        rows: list[dict[str, Any] | None] = []
        videos = []
        copy = bytearray()
        frames_last = np.zeros(_TIMED_FRAMES)
        for part in parts:
            source = FrameSource.whole(part.recording.file.uri, part.indexed.read(shards))
            probed, outcome = self._probe(source, part.recording.size)
            frames_last = np.maximum(frames_last, _frames_last(source))
            videos.append(outcome)
            if probed is None or probed.sound is None:
                rows.append(None)
                continue
            offsets = probed.sound.packet_offsets + (len(copy) if probed.sound.is_copied else 0)
            rows.append(vars(replace(probed.sound, packet_offsets=offsets)))
            copy += probed.copy
        return _SoundReceipt(
            shard=shards.put_table(pa.table({"sound": pa.array(rows, SOUND_INDEX_TYPE)})),
            copy=shards.put_bytes(memoryview(copy), "sound") if copy else None,
            videos=videos,
            frames_last=frames_last.tolist(),
        )

    def _probe(self, source: FrameSource, size: int) -> tuple["ProbedSound | None", _SoundOutcome]:
        seconds = self._timeout_seconds + size // _INDEXED_BYTES_PER_SECOND
        seconds += (source.seconds or 0) // _DECODED_SECONDS_PER_SECOND
        function = "raydata.media.sound_probe:probe_sound"
        try:
            probed = self._sandbox.call(function, seconds, source.uri, source.index, self._track)
        except MissingFile:
            raise
        except BadSample as error:
            retry = isinstance(error, Transient)
            return None, _SoundOutcome(checksum=None, problem=str(error), retry=retry)
        checksum = probed.sound.checksum if probed.sound else None
        return probed, _SoundOutcome(checksum=checksum, problem=probed.problem, retry=False)


def _frames_last(source: FrameSource) -> np.ndarray:
    """The most seconds that 1, 2, 3 and more frames in a row last, if the video is looped."""
    durations = np.diff(source.times, append=source.end_time)
    looped = np.resize(durations, len(durations) + _TIMED_FRAMES)
    starts = np.cumsum(looped) - looped
    counts = range(1, _TIMED_FRAMES + 1)
    return np.array([(starts[count:] - starts[:-count]).max() for count in counts])


@dataclass(frozen=True)
class Soundtrack:
    """The sound of one recording."""

    #: The recording's frames, of which only the file and the times are used.
    frames: FrameSource
    index: SoundIndex
    cell: SoundCell
    shards: Shards

    def decode(
        self, sandbox: Sandbox, timeout_seconds: float, samples: SampleSpan, channels: int
    ) -> tuple[np.ndarray, float]:
        """What `decode_sound` gives."""
        excerpts = self.index.excerpts(samples)
        if not excerpts:
            return np.zeros((channels, samples.length), np.float32), 0
        uri = self.frames.uri
        member = self.frames.index.member_offset, self.frames.index.member_size
        if self.index.is_copied:
            assert self.cell["copy"] is not None
            uri = self.shards.uri(self.cell["copy"])
            member = 0, 0
        seconds = timeout_seconds + samples.length / samples.rate // _DECODED_SECONDS_PER_SECOND
        arguments = uri, member, self.index.codec, excerpts, samples, channels
        try:
            sound, reading = sandbox.call(
                "raydata.media.sound_decode:decode_sound", seconds, *arguments
            )
        except (Transient, MissingFile) as error:
            problem = self.shards.holds(uri) and self.shards.problem(storage.name(uri))
            if problem:
                raise DamagedShard(problem) from error
            raise
        return sound, reading

    def from_cache(
        self, reader: SparseReader, mode: str, samples: SampleSpan, channels: int
    ) -> np.ndarray:
        dtype = _CACHED_TYPES[mode]
        sample_bytes = channels * dtype.itemsize
        sound = np.zeros((channels, samples.length), np.float32)
        for piece in self.cell["cache"] or ():
            first = round(self.frames.index.frame_times[piece["start"]] * samples.rate)
            held = SampleSpan(first, first + piece["bytes"] // sample_bytes, samples.rate)
            shared = samples.within(held)
            if shared.length:
                place = shared.place_in(held)
                stored = reader.arrays(Shard(shard=piece["shard"], bytes=piece["bytes"]))["bytes"]
                span = place.start * sample_bytes, place.stop * sample_bytes
                (data,) = slices_of(stored, [span])
                sound[:, shared.place_in(samples)] = data.view(dtype).reshape(-1, channels).T
        return sound


class SoundIndexes:
    """Opens the soundtracks of a store's cells."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._columns = cached(lambda shard: shards.table(shard)["sound"], 1024)

    def open(self, cell: SoundCell, frames: FrameSource) -> Soundtrack:
        column = self._columns(Shard(shard=cell["shard"], bytes=cell["bytes"]))
        return Soundtrack(frames, SoundIndex.from_row(column[cell["row"]]), cell, self._shards)


class _WantedSound(NamedTuple):
    part: VideoPart
    cell: SoundCell
    #: The frames whose sound is wanted, as starts and stops.
    ranges: list[tuple[int, int]]


def _cache_all(
    parts: list[VideoPart],
    cells: dict[Recording, SoundCell],
    config: SoundOptions,
    run: Ingestion,
    written: int,
) -> dict[Recording, list[cache.Piece]]:
    audio = config.audio
    assert audio is not None
    by_recording: dict[Recording, list[VideoPart]] = defaultdict(list)
    for part in parts:
        by_recording[part.recording].append(part)
    tasks = []
    expected = 0.0
    for recording, members in by_recording.items():
        part = members[0]
        ranges = cache.joined([(member.first, member.first + member.frames) for member in members])
        source = _key_of(part), config.decoding.stream_index, cells[recording]["checksum"]
        key = [*source, cache_form(config.cache, audio), ranges]
        frames = sum(stop - start for start, stop in ranges)
        earlier = run.result("sound-cache", key, version=_CACHE_VERSION)
        if earlier:
            written += sum(piece["file"]["bytes"] for piece in earlier)
        else:
            expected += frames * (part.seconds or 0) / part.frames
        wanted = _WantedSound(part, cells[recording], ranges)
        tasks.append(Task(key, wanted, frames, redo=not earlier))
    second_bytes = audio.rate * audio.channels * _CACHED_TYPES[config.cache].itemsize
    cache.check_room(config, written, int(expected * second_bytes), run.uri)
    builder = _SoundCacheBuilder(audio, config.cache, config.decoding.timeout_seconds)
    results = run.map("sound-cache", builder, tasks, version=_CACHE_VERSION, unit="frames")
    if failed := results.count([]):
        run.warn(f"the sound of {failed:,} videos is not cached, and will be decoded as it is")
    return dict(zip(by_recording, results, strict=True))


class _SoundCacheBuilder:
    """Runs in an actor. It gives no pieces for sound that fails, as a loader will then report."""

    def __init__(self, audio: Audio, mode: str, timeout_seconds: float) -> None:
        self._audio = audio
        self._dtype = _CACHED_TYPES[mode]
        self._timeout_seconds = timeout_seconds
        self._sandbox = Sandbox()

    def __call__(self, shards: Shards, wanted: _WantedSound) -> list[cache.Piece]:
        rate = self._audio.rate
        whole = FrameSource.whole(wanted.part.recording.file.uri, wanted.part.indexed.read(shards))
        track = SoundIndexes(shards).open(wanted.cell, whole)
        decode = functools.partial(track.decode, self._sandbox, self._timeout_seconds)
        pieces = []
        for part in _in_pieces(whole, wanted.ranges):
            self._sandbox.release()
            samples = SampleSpan(round(part.times[0] * rate), round(part.end_time * rate), rate)
            try:
                sound, _ = decode(samples, self._audio.channels)
            except MissingFile:
                raise
            except BadSample:
                return []
            data = np.ascontiguousarray(sound.T, self._dtype).tobytes()
            pieces.append(cache.Piece(start=part.first, file=put_for_ranges(shards, data, "pcm")))
        return pieces


def _in_pieces(whole: FrameSource, ranges: list[tuple[int, int]]) -> Iterator[FrameSource]:
    for start, end in ranges:
        while start < end:
            stop = min(whole.frames_before(whole.times[start] + _PIECE_SECONDS), end)
            yield replace(whole, first=start, count=stop - start)
            start = stop
