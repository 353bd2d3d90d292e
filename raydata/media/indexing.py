"""Builds each recording's frame index, once, in actors."""

import zlib
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.cluster.isolation import Sandbox, Transient
from raydata.core.errors import BadSample, MissingFile
from raydata.core.order.hashing import digest
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards
from raydata.media.index import INDEX_TYPE, FrameIndex
from raydata.media.sources import Decoding, FrameSource, Recording

_FILES_PER_SHARD = 128
_BYTES_PER_SHARD = 512 << 20
_INDEXED_BYTES_PER_SECOND = 500_000
_VERSION = 3


class Summary(TypedDict):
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
    file: Any
    reason: str | None
    retry: bool
    summary: NotRequired[Summary]


class Indexed(NamedTuple):
    receipt: str | None
    shard: Shard
    row: int
    #: Why it has no index and no summary.
    reason: str | None
    summary: Summary | None

    def read(self, shards: Shards) -> FrameIndex:
        return FrameIndex.from_row(shards.table(self.shard)["index"][self.row])


def index_all(
    recordings: list[Recording], decoding: Decoding, run: Ingestion
) -> dict[Recording, Indexed]:
    """Each one's row, from any earlier shard that has it, or else from a new one."""
    group = f"index-{digest(decoding.stream_index, decoding.decoder)[:8]}"
    known: dict[tuple[Any, ...], Indexed] = {}

    def learn(receipt: str | None, result: dict[str, Any]) -> None:
        for row, outcome in enumerate(result["videos"]):
            if receipt is None or not outcome["retry"]:
                facts = outcome["reason"], outcome.get("summary")
                known[tuple(outcome["file"])] = Indexed(receipt, result["shard"], row, *facts)

    for receipt, result in run.receipts(group, version=_VERSION).items():
        learn(receipt, result)
    for recording in recordings:
        if recording.key in known and (earlier := known[recording.key].receipt):
            run.reuse(earlier)
    batches = _batches([recording for recording in recordings if recording.key not in known])
    tasks = [Task([one.key for one in batch], batch, len(batch)) for batch in batches]
    results = run.map(
        "index",
        _Indexer(decoding),
        tasks,
        version=_VERSION,
        unit="videos",
        group=group,
        reusable=False,
    )
    for result in results:
        learn(None, result)
    return {recording: known[recording.key] for recording in recordings}


def _batches(recordings: list[Recording]) -> list[list[Recording]]:
    limit = max(1, min(_FILES_PER_SHARD, len(recordings) // 16))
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

    def __init__(self, decoding: Decoding) -> None:
        self._decoding = decoding
        self._sandbox = Sandbox()

    def __call__(self, shards: Shards, recordings: list[Recording]) -> dict[str, Any]:
        self._sandbox.release()
        rows: list[dict[str, Any] | None] = []
        videos = []
        for recording in recordings:
            outcome = _Outcome(file=recording.key, reason=None, retry=False)
            try:
                source = self._probe(recording)
            except MissingFile:
                raise
            except BadSample as error:
                outcome["reason"] = str(error)
                outcome["retry"] = isinstance(error, Transient)
                rows.append(None)
            else:
                outcome["summary"] = summarise(source)
                rows.append(vars(source.index))
            videos.append(outcome)
        table = pa.table({"index": pa.array(rows, INDEX_TYPE)})
        return {"shard": shards.put_table(table), "videos": videos}

    def _probe(self, recording: Recording) -> FrameSource:
        decoding = self._decoding
        pyav = self._decoding.decoder == "pyav"
        seconds = decoding.timeout_seconds + recording.size // _INDEXED_BYTES_PER_SECOND
        index = recording.probe(self._sandbox, seconds, decoding.stream_index, check_colours=pyav)
        source = FrameSource.whole(recording.file.uri, index)
        if not pyav:
            source.decode(self._sandbox, decoding.decoder, seconds, np.zeros(1, np.int64), (8, 8))
        return source


def summarise(source: FrameSource) -> Summary:
    index: FrameIndex = source.index
    return {
        "frames": source.count,
        "seconds": source.seconds,
        "shown_size": index.shown_size,
        "codec": index.decoder,
        "checksum": zlib.crc32(index.packet_checksums.tobytes() + index.frame_packets.tobytes()),
        "timing": zlib.crc32(index.frame_times.tobytes()),
    }
