"""Frames to take clips from, and the indexing that finds them, once for each recording, in actors.

A source is a file, a byte offset, a first frame and a count of frames. That covers a whole video, a
segment of a long one, a member of a tar, a folder of images and a still.
"""

import functools
import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.cluster.isolation import Crashed, Sandbox, TimedOut, Transient
from raydata.core.errors import BadSample, DamagedShard, MissingFile, StorageError
from raydata.core.io import storage
from raydata.core.order.hashing import digest
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards, cached
from raydata.media import stills
from raydata.media.crops import CENTRE, Crop
from raydata.media.index import INDEX_TYPE, FrameIndex, content_key_of
from raydata.media.recordings import Recording

DECODERS = {
    "pyav": "raydata.media.decode:decode_clip",
    "decord": "raydata.media.decord_decode:decode_clip",
}
_STILL_DECODER = "raydata.media.still_decode:decode_clip"
#: Matroska keeps times in milliseconds, so a frame's may be this far from the true one.
TIME_TOLERANCE = 0.000501
_FILES_PER_SHARD = 128
_STILLS_PER_SHARD = 2048
_BYTES_PER_SHARD = 512 << 20
_INDEXED_BYTES_PER_SECOND = 500_000
_INDEX_VERSION = 4
_CHECKSUMS_VERSION = 1
_PACKET_FIELDS = ("packet_checksums", "packet_sizes")
#: A recording's `key`.
_Key = tuple[str | int | float, ...]


class Decoding(NamedTuple):
    """How a kind's files are decoded."""

    #: The deadline for a clip.
    timeout_seconds: float
    decoder: str = "pyav"
    stream_index: int | None = None


@dataclass(frozen=True)
class FrameSource:
    """`count` frames from `first` on. Frames are numbered from the start of the recording."""

    uri: str
    #: It has the byte offset.
    index: FrameIndex
    first: int
    count: int
    #: The store, if the file is one of its shards and no input.
    shards: Shards | None = None

    @classmethod
    def whole(cls, uri: str, index: FrameIndex) -> "FrameSource":
        return cls(uri, index, 0, len(index.frame_packets))

    def with_rate(self, fps: float | None) -> "FrameSource":
        """Gives times to a recording that has none of its own."""
        if len(self.index.frame_times) or fps is None:
            return self
        times = np.arange(len(self.index.frame_packets)) / fps
        return replace(self, index=replace(self.index, frame_times=times, fps=fps))

    @property
    def times(self) -> np.ndarray:
        """The second at which each of its frames is shown. Empty if that is not known."""
        return self.index.frame_times[self.first : self.first + self.count]

    @property
    def end_time(self) -> float:
        """When its last frame ends. The recording's last lasts as long as the one before it."""
        times = self.index.frame_times
        stop = self.first + self.count
        if stop < len(times):
            return float(times[stop])
        return float(2 * times[-1] - times[-2] if len(times) > 1 else times[-1])

    @property
    def seconds(self) -> float | None:
        """How long it is shown, if that is known."""
        return self.end_time - float(self.times[0]) if len(self.times) else None

    def frames_before(self, seconds: float) -> int:
        """How many frames of the recording begin before that time."""
        return int(np.searchsorted(self.index.frame_times, seconds - TIME_TOLERANCE))

    def frames_at(self, seconds: np.ndarray) -> np.ndarray:
        """The frames that are on the screen at these times, or else its first or its last."""
        shown = np.searchsorted(self.times, seconds + 2 * TIME_TOLERANCE) - 1
        return self.first + np.clip(shown, 0, self.count - 1)

    def decode(
        self,
        sandbox: Sandbox,
        decoder: str,
        seconds: float,
        frames: np.ndarray,
        size: tuple[int, int],
        crops: Sequence[Crop] = (CENTRE,),
    ) -> tuple[np.ndarray, float]:
        """What `decode_clip` gives, within a deadline of `seconds`."""
        index, renumbered = self.index.around(frames)
        if decoder == "pyav":  # decord finds the frames in the whole file by itself
            frames = renumbered
        function = _STILL_DECODER if stills.is_still(index) else DECODERS[decoder]
        call = functools.partial(
            sandbox.call, function, seconds, self.uri, index, frames, size, crops
        )
        pixels, reading = call() if self.shards is None else self._from_shard(call, self.shards)
        return pixels, reading

    def _from_shard(
        self, decode: Callable[[], tuple[np.ndarray, float]], shards: Shards
    ) -> tuple[np.ndarray, float]:
        """A shard that is gone, or whose packets fail their checksums, is the store's fault.

        Only a picture that was bad before it was stored costs a sample.
        """
        for _ in range(2):  # a packet may have been damaged on the way
            try:
                return decode()
            except (Crashed, TimedOut):
                raise
            except (Transient, MissingFile) as error:
                if problem := shards.problem(storage.name(self.uri)):
                    raise DamagedShard(problem) from error
        raise StorageError(f"{self.uri} is whole, and was misread twice. Check the storage.")


class RecordingSummary(TypedDict):
    """What an ingest needs to know of most recordings, without reading their indexes again."""

    frames: int
    #: None if its frames have no times.
    seconds: float | None
    shown_size: tuple[int, int]
    codec: str
    #: Of its packets and their order, and of its frames' times.
    checksum: int
    timing: int


class _Outcome(TypedDict):
    #: The recording's `key`.
    file: Sequence[str | int | float]
    reason: str | None
    retry: bool
    summary: NotRequired[RecordingSummary]
    #: The index's `content_key`, and the recording's size, checksum and stamp. Releases kept none.
    content_key: NotRequired[str]
    size: NotRequired[int]
    file_checksum: NotRequired[str]
    stamp: NotRequired[str]
    #: That of its `Indexed`, where that is not its own `key`.
    first_key: NotRequired[Sequence[str | int | float]]
    #: The index's `fps` and its `picture_key`, which releases did not keep either.
    rate: NotRequired[float]
    picture_key: NotRequired[str]
    #: The fields of a `Still`.
    still: NotRequired[Sequence[Any]]


class _IndexReceipt(TypedDict):
    """A shard of indexes, and an outcome for each of its rows."""

    shard: Shard
    videos: list[_Outcome]


class Indexed(NamedTuple):
    receipt: str | None
    shard: Shard
    row: int
    #: Why it has no index and no summary.
    reason: str | None
    summary: RecordingSummary | None
    #: Empty for what is no source file, or has no index.
    content_key: str = ""
    #: The `key` that its bytes were first known by, and that its cache is kept under.
    first_key: _Key = ()
    #: The frames in a second that its stream states, or 0.
    rate: float = 0
    picture_key: str = ""
    still: stills.Still | None = None

    def read(self, shards: Shards) -> FrameIndex:
        return FrameIndex.from_row(shards.table(self.shard)["index"][self.row])


class _IndexTicket(NamedTuple):
    recording: Recording
    stamp: str
    #: Its `checksum` if that was needed already, and an indexed recording that has the same.
    checksum: str | None = None
    twin: Indexed | None = None


class _KnownIndexes:
    """The rows of the store's shards of indexes."""

    def __init__(self, run: Ingestion) -> None:
        self._indexes = cached(lambda shard: run.shards.table(shard)["index"], 1)
        self.by_key: dict[_Key, Indexed] = {}
        self.by_checksum: dict[str, Indexed] = {}
        #: Of those that have a checksum.
        self.sizes: set[int] = set()
        self._by_stamp: dict[tuple[_Key, str], Indexed] = {}
        #: How many stamped files have had each size and time.
        self._lookalikes = Counter[_Key]()

    def find(self, recording: Recording) -> Indexed | None:
        """Files of one size and time may have swapped their names, which only a stamp shows."""
        key = recording.key
        stamp = recording.stamp() if self._lookalikes[key[1:]] > 1 else ""
        return self._by_stamp.get((key, stamp)) if stamp else self.by_key.get(key)

    def learn(self, receipt: str | None, result: _IndexReceipt) -> None:
        shard = result["shard"]
        for row, outcome in enumerate(result["videos"]):
            if receipt and outcome["retry"]:
                continue
            key = tuple(outcome["file"])
            summary = outcome.get("summary")
            if summary and "picture_key" not in outcome:
                _note_index(outcome, FrameIndex.from_row(self._indexes(shard)[row]))
            self.by_key[key] = Indexed(
                receipt=receipt,
                shard=shard,
                row=row,
                reason=outcome["reason"],
                summary=summary,
                content_key=outcome.get("content_key", ""),
                first_key=tuple(outcome.get("first_key", key)),
                rate=outcome.get("rate", 0),
                picture_key=outcome.get("picture_key", ""),
                still=stills.Still(*outcome["still"]) if "still" in outcome else None,
            )
            if "file_checksum" in outcome:
                self.by_checksum.setdefault(outcome["file_checksum"], self.by_key[key])
                self.sizes.add(outcome["size"])
            if stamp := outcome.get("stamp"):
                self._by_stamp[key, stamp] = self.by_key[key]
                self._lookalikes[key[1:]] += 1


def content_keys(shards: Shards, shard: Shard) -> list[str]:
    """The `content_key` of each row of a shard of indexes. Empty for a row without one."""
    return [
        content_key_of(*(row[name].values.to_numpy() for name in _PACKET_FIELDS))
        if row.is_valid
        else ""
        for row in shards.table(shard)["index"]
    ]


def picture_key(index: FrameIndex) -> str:
    """The same for recordings that have the same packets, and turn and colour them alike."""
    if stills.is_still(index):
        return stills.content_key(index)
    turns = index.transpose, index.flip_rows, index.flip_columns
    return digest(index.content_key, index.shown_size, turns, index.colorspace, index.color_range)


def _note_index(outcome: _Outcome, index: FrameIndex) -> None:
    outcome["content_key"] = stills.content_key(index)
    outcome["picture_key"] = picture_key(index)
    outcome["rate"] = index.fps
    if stills.is_still(index):
        outcome["still"] = stills.Still.of(index)


def index_all(
    recordings: list[Recording], decoding: Decoding, run: Ingestion, *, are_stills: bool = False
) -> dict[Recording, Indexed]:
    """Each one's row, from any earlier shard that has it, or else from a new one.

    A file that was moved or copied is known by all of its bytes, and takes over their index.
    """
    group = (
        "stills" if are_stills else f"index-{digest(decoding.stream_index, decoding.decoder)[:8]}"
    )
    known = _KnownIndexes(run)
    for receipt, result in run.receipts(group, version=_INDEX_VERSION).items():
        known.learn(receipt, result)
    earlier = {recording: known.find(recording) for recording in recordings}
    for indexed in earlier.values():
        if indexed and indexed.receipt:
            run.reuse(indexed.receipt)
    unknown = {recording: recording.stamp() for recording in recordings if not earlier[recording]}
    candidates = {item: stamp for item, stamp in unknown.items() if item.size in known.sizes}
    checksums = _checksums(candidates, are_stills, run)
    twins = {
        recording: known.by_checksum.get(checksum) for recording, checksum in checksums.items()
    }
    stages = {
        "relocate": [recording for recording in unknown if twins.get(recording)],
        "index": [recording for recording in unknown if not twins.get(recording)],
    }

    def task(batch: list[Recording]) -> Task:
        tickets = [
            _IndexTicket(item, unknown[item], checksums.get(item), twins.get(item))
            for item in batch
        ]
        return Task([recording.key for recording in batch], tickets, len(batch))

    for stage, members in stages.items():
        results = run.map(
            stage,
            _Indexer(decoding, are_stills),
            list(map(task, _batches(members, are_stills))),
            version=_INDEX_VERSION,
            unit="stills" if are_stills else "videos",
            group=group,
            reusable=False,
        )
        for result in results:
            known.learn(None, result)
    return {item: indexed or known.by_key[item.key] for item, indexed in earlier.items()}


def _checksums(
    stamps: dict[Recording, str], are_stills: bool, run: Ingestion
) -> dict[Recording, str]:
    recordings = list(stamps)
    tasks = [
        Task([(recording.key, stamps[recording]) for recording in batch], batch, len(batch))
        for batch in _batches(recordings, are_stills)
    ]
    unit = "stills" if are_stills else "videos"
    results = run.map("recognise", _read_checksums, tasks, version=_CHECKSUMS_VERSION, unit=unit)
    return dict(zip(recordings, itertools.chain.from_iterable(results), strict=True))


def _read_checksums(_: Shards, recordings: list[Recording]) -> list[str]:
    return [recording.checksum() for recording in recordings]


def _batches(recordings: list[Recording], are_stills: bool) -> list[list[Recording]]:
    most = _STILLS_PER_SHARD if are_stills else _FILES_PER_SHARD
    limit = max(1, min(most, len(recordings) // 16))
    batches: list[list[Recording]] = []
    size = 0
    for recording in recordings:
        if not batches or len(batches[-1]) == limit or size + recording.size > _BYTES_PER_SHARD:
            batches.append([])
            size = 0
        batches[-1].append(recording)
        size += recording.size
    return batches


class _Indexer:
    """Runs in an actor."""

    def __init__(self, decoding: Decoding, are_stills: bool) -> None:
        self._decoding = decoding
        self._are_stills = are_stills
        self._sandbox = Sandbox()

    def __call__(self, shards: Shards, tickets: list[_IndexTicket]) -> _IndexReceipt:
        self._sandbox.release()
        rows: list[dict[str, Any] | None] = []
        videos = []
        indexes_in = cached(lambda shard: shards.table(shard)["index"], 16)
        probed = self._probe_all([ticket.recording for ticket in tickets if not ticket.twin])
        for recording, stamp, checksum, twin in tickets:
            outcome = _Outcome(file=recording.key, reason=None, retry=False, stamp=stamp)
            if checksum:  # other bytes may have had this key, and been cached under it
                outcome["first_key"] = (*recording.key, checksum)
            index: FrameIndex | BadSample
            if twin:
                index = recording.adopt(FrameIndex.from_row(indexes_in(twin.shard)[twin.row]))
                outcome["first_key"] = twin.first_key
            else:
                index = next(probed)
            if isinstance(index, BadSample):
                outcome["reason"] = str(index)
                outcome["retry"] = isinstance(index, Transient)
                rows.append(None)
            else:
                outcome["summary"] = summarise(FrameSource.whole(recording.file.uri, index))
                outcome["size"] = recording.size
                _note_index(outcome, index)
                if self._are_stills:
                    checksum = outcome["content_key"]
                outcome["file_checksum"] = checksum or recording.checksum(index)
                rows.append(vars(index))
            videos.append(outcome)
        table = pa.table({"index": pa.array(rows, INDEX_TYPE)})
        return {"shard": shards.put_table(table), "videos": videos}

    def _probe_all(self, recordings: list[Recording]) -> Iterator[FrameIndex | BadSample]:
        if not self._are_stills:
            yield from map(self._probe, recordings)
            return
        size = sum(recording.size for recording in recordings)
        yield from stills.probe_stills(self._sandbox, self._seconds_for(size), recordings)

    def _probe(self, recording: Recording) -> FrameIndex | BadSample:
        _, decoder, stream_index = self._decoding
        pyav = decoder == "pyav"
        seconds = self._seconds_for(recording.size)
        try:
            index = recording.probe(self._sandbox, seconds, stream_index, check_colours=pyav)
            if not pyav:
                source = FrameSource.whole(recording.file.uri, index)
                source.decode(self._sandbox, decoder, seconds, np.zeros(1, np.int64), (8, 8))
        except MissingFile:
            raise
        except BadSample as error:
            return error
        return index

    def _seconds_for(self, size: int) -> float:
        return self._decoding.timeout_seconds + size // _INDEXED_BYTES_PER_SECOND


def codec_of(decoder: str) -> str:
    """A summary names FFmpeg's decoder, which for AV1 is not named after its codec."""
    return "av1" if decoder in ("libdav1d", "libaom-av1") else decoder


def summarise(source: FrameSource) -> RecordingSummary:
    index: FrameIndex = source.index
    return {
        "frames": source.count,
        "seconds": source.seconds,
        "shown_size": index.shown_size,
        "codec": index.codec_tag if stills.is_still(index) else index.decoder,
        "checksum": zlib.crc32(index.packet_checksums.tobytes() + index.frame_packets.tobytes()),
        "timing": zlib.crc32(index.frame_times.tobytes()),
    }
