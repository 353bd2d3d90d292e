"""What a video store holds: a catalog of each split's videos."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.cluster.isolation import Sandbox
from raydata.core.io import secrets
from raydata.core.order.hashing import digest
from raydata.core.store.array_columns import in_one_piece
from raydata.core.store.base import Store
from raydata.core.store.shards import Shard, cached
from raydata.kinds.video.clips import frames_by_count, frames_by_time
from raydata.kinds.video.config import VideoConfig
from raydata.media import cache, soundtracks, stills
from raydata.media.crops import Crop
from raydata.media.index import FrameIndex
from raydata.media.sources import FrameSource, codec_of, picture_key
from raydata.records.curation.rows import ViewRows
from raydata.records.curation.stored import StoredView
from raydata.records.roster import SAMPLE_ID

_LABELS = {
    "class": pa.int64(),
    "multi": pa.list_(pa.int32()),
    "number": pa.float32(),
    "none": pa.null(),
}
_SIZE = pa.list_(pa.int32(), 2)
#: The columns that are there for `samples()`, and that no loader reads. Releases have none.
_FACTS = pa.schema(
    [
        ("duration", pa.float64()),
        ("rate", pa.float64()),
        ("codec", pa.dictionary(pa.int16(), pa.string())),
        ("content_hash", pa.string()),
    ]
)
_HASH_DIGITS = 16


def catalog_schema(
    label_type: str, kept: dict[str, pa.DataType], has_stills: bool = False, has_sound: bool = False
) -> pa.Schema:
    """A row for each video of a split. Version 1 has only the first six columns."""
    return pa.schema(
        [
            ("path", pa.string()),
            ("label", _LABELS[label_type]),
            ("shard", pa.int32()),  # with `row`, where its recording's `FrameIndex` lies
            ("row", pa.int32()),
            ("frames", pa.int32()),
            ("cache", cache.CELL),  # null if it is not cached
            ("first", pa.int32()),
            ("tar", pa.string()),  # null unless `path` lies in one
            ("shown_size", _SIZE),
            ("copy", pa.string()),  # the shard with its bytes, unless it is read in place
            ("kept", pa.struct(kept.items()) if kept else pa.null()),
            (SAMPLE_ID, pa.int64()),
            ("still", stills.STILL_TYPE if has_stills else pa.null()),
            ("cached_at", _SIZE),  # with buckets, the size that its cache was made for
            ("sound", soundtracks.CELL if has_sound else pa.null()),
            *_FACTS,
        ]
    )


def content_hash(key: str, first: int, frames: int, recording_frames: int) -> str:
    """Equal for the same frames of any two recordings that have the same `picture_key`."""
    if frames < recording_frames:
        key = digest(key, first, frames)
    return key[:_HASH_DIGITS]


def as_duration(seconds: float | None) -> float | None:
    """In whole microseconds, so that 250 frames at 25 a second pass `duration <= 10`."""
    return seconds and round(seconds, 6)


class Shortest(TypedDict):
    frames: int
    #: None if some video's frames have no times.
    seconds: float | None


class VideoContent(TypedDict):
    #: Tables with one column, `index`, that has a `FrameIndex` for each recording.
    index: list[Shard]
    #: A catalog for each split that has videos.
    catalogs: dict[str, Shard]
    #: What the cached pixels depend on: the mode, the height, the width, the decoder, and then
    #: "whole" if frames only cover that size and are not cropped to it.
    cache: list[Any]
    labelled: bool
    #: Empty if the labels were given as numbers.
    classes: list[str]
    num_classes: int
    #: These are since version 2. `timing` changes with any frame's time.
    shortest: NotRequired[Shortest]
    timing: NotRequired[str]
    #: If some videos could not be read: JSON that lists each one's split, path and label.
    unreadable: NotRequired[Shard]
    #: Since version 3: the shards with the videos of compressed tars, and of columns of bytes.
    copies: NotRequired[list[Shard]]
    #: If the ingest had `audio`.
    sound: NotRequired[soundtracks.SoundContent]
    #: The kept columns of tensors: a table of their cells, by `sample_id`.
    arrays: NotRequired[Shard]
    view: NotRequired[StoredView]


class Video(NamedTuple):
    """A row of a catalog. The defaults stand for the columns that earlier versions lack."""

    path: str
    label: Any
    shard: int
    row: int
    frames: int
    cache: list[dict[str, Any]] | None
    first: int = 0
    tar: str | None = None
    shown_size: tuple[int, int] | None = None
    copy: str | None = None
    kept: dict[str, Any] | None = None
    sample_id: int | None = None
    still: stills.Still | None = None
    cached_at: list[int] | None = None
    sound: soundtracks.SoundCell | None = None


class VideoCatalog:
    """The videos of a stored split."""

    def __init__(self, store: Store[VideoConfig, VideoContent], split: str) -> None:
        self._store = store
        self.rows = ViewRows(store.shards, store.content, split, store.splits)
        # This must not refer to `self`: a cycle would keep its owner's decoder alive too long.
        self._indexes = cached(lambda shard: store.shards.table(shard)["index"], 1024)

    @property
    def table(self) -> pa.Table:
        """A copy if the store is a view that leaves videos out."""
        return self.rows.table

    @property
    def sample_ids(self) -> np.ndarray:
        """Each video's number in the store, which lasts over versions."""
        return self.rows.sample_ids

    @functools.cached_property
    def _for_loading(self) -> pa.Table:
        whole = self.rows.whole
        return whole.select([name for name in whole.column_names if name in Video._fields])

    def video(self, number: int) -> Video:
        return self.videos([number])[0]

    def videos(self, numbers: Sequence[int] | np.ndarray) -> list[Video]:
        places = np.array(numbers, np.int64)
        if self.rows.flags is not None:
            places = self.rows.places[places]
        # `pa.array` would import pandas, which takes as long as a first batch.
        indices = pa.Array.from_buffers(pa.int64(), len(places), [None, pa.py_buffer(places)])
        return list(map(self._as_video, self._for_loading.take(indices).to_pylist()))

    def _as_video(self, row: dict[str, Any]) -> Video:
        row["path"] = secrets.conceal(row["path"])  # an older store may hold a secret
        if row.get("still"):
            row["still"] = stills.Still(**row["still"])
        return Video(**row)

    @functools.cached_property
    def shown_sizes(self) -> np.ndarray:
        """`[videos, 2]`: each one's height and width, upright and with square pixels."""
        sizes = in_one_piece(self._column("shown_size"))
        return np.from_dlpack(sizes.flatten()).reshape(-1, 2)

    @functools.cached_property
    def lengths(self) -> tuple[np.ndarray, np.ndarray]:
        """Each video's frames, and its seconds or NaN."""
        return self._column("frames").to_numpy(), self._column("duration").to_numpy()

    @functools.cached_property
    def facts(self) -> pa.Table:
        """What the ingest learnt of each video. Frames without times have no duration or rate."""
        heights, widths = self.shown_sizes.T
        columns = {name: self._column(name) for name in ("frames", *_FACTS.names)}
        return pa.table({"height": heights, "width": widths, **columns})

    def _column(self, name: str) -> pa.ChunkedArray:
        is_stored = name in self.rows.whole.column_names
        return self.rows.column(name) if is_stored else self._from_indexes[name]

    @functools.cached_property
    def _from_indexes(self) -> pa.Table:
        """The columns that the catalog of a release may lack."""
        rows = []
        for video in self.videos(np.arange(len(self.rows))):
            source = self.source(video)
            index = source.index
            if not len(index.frame_times):  # version 1 kept only the rate
                source = source.with_rate(index.fps or None)
            recording_frames = len(index.frame_packets)
            row = {
                "shown_size": index.shown_size,
                "duration": as_duration(source.seconds),
                "rate": index.fps or None,
                "codec": codec_of(index.decoder),
                "content_hash": content_hash(
                    picture_key(index), video.first, video.frames, recording_frames
                ),
            }
            rows.append(row)
        return pa.Table.from_pylist(rows, _FACTS.append(pa.field("shown_size", _SIZE)))

    def index(self, shard: int, row: int) -> FrameIndex:
        return FrameIndex.from_row(self._indexes(self._store.content["index"][shard])[row])

    def source(self, video: Video) -> FrameSource:
        index = self.index(video.shard, video.row)
        shards = self._store.shards if video.copy else None
        source = FrameSource(self.file_of(video), index, video.first, video.frames, shards)
        return source.with_rate(self._store.config.source_fps)

    def file_of(self, video: Video) -> str:
        return self._store.shards.uri(video.copy) if video.copy else video.tar or video.path

    def decode_stills(
        self,
        sandbox: Sandbox,
        videos: Sequence[Video],
        size: tuple[int, int],
        crops: Sequence[Crop],
    ) -> tuple[np.ndarray, float]:
        """A frame for each still, and the seconds of reading. Any that fails raises BadSample."""
        seconds = self._store.config.decode_timeout_seconds
        uris = list(map(self.file_of, videos))
        files = [video.still for video in videos if video.still]
        return stills.decode_stills(sandbox, seconds, uris, files, size, crops)

    def frames(
        self,
        video: Video,
        clip_index: int,
        random_bits: int | None,
        config: VideoConfig | None = None,
    ) -> np.ndarray:
        """A clip's frames, by their numbers in the file. `config` may be that of a bucket."""
        config = config or self._store.config
        if video.still:
            return np.zeros(config.clip_len, np.int64)
        if config.by_time:
            return frames_by_time(config, self.source(video), clip_index, random_bits)
        return video.first + frames_by_count(config, video.frames, clip_index, random_bits)

    def shown_size(self, video: Video) -> tuple[int, int]:
        height, width = video.shown_size or self.source(video).index.shown_size
        return height, width

    def identify(self, numbers: list[int]) -> dict[str, pa.Array]:
        """Columns by which the user knows these videos."""
        rows = self.rows.take(numbers).combine_chunks()
        columns = {"path": rows["path"]}
        if self._store.config.time_columns:
            columns["first_frame"] = rows["first"]
            columns["last_frame"] = pc.subtract(pc.add(rows["first"], rows["frames"]), 1)
        if pa.types.is_struct(rows["kept"].type):
            names = [field.name for field in rows["kept"].type]
            columns |= dict(zip(names, rows["kept"].flatten(), strict=True))
        return columns

    def describe(self, video: Video) -> str:
        if not self._store.config.time_columns:
            return video.path
        return f"{video.path}, frames {video.first} to {video.first + video.frames - 1}"
