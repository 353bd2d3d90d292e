"""The videos of a stored split."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.io import secrets
from raydata.core.store.base import Store
from raydata.kinds.video.clips import frames_by_count, frames_by_time
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.content import VideoContent
from raydata.media.index import FrameIndex
from raydata.media.sources import FrameSource


class Video(NamedTuple):
    """A row of a catalog. The defaults stand for the columns that version 1 lacks."""

    path: str
    label: Any
    shard: int
    row: int
    frames: int
    cache: list[dict[str, Any]] | None
    first: int = 0
    tar: str | None = None
    shown_size: tuple[int, int] | None = None
    kept: dict[str, Any] | None = None


def _read_index_shard(store: Store[VideoConfig, VideoContent], number: int) -> pa.ChunkedArray:
    return store.shards.table(store.content["index"][number])["index"]


class Catalog:
    def __init__(self, store: Store[VideoConfig, VideoContent], split: str) -> None:
        self._store = store
        self._split = split
        # Not a method: a cycle would keep its owner's decoder alive after that is dropped.
        self._index_shard = functools.lru_cache(1024)(functools.partial(_read_index_shard, store))

    @functools.cached_property
    def table(self) -> pa.Table:
        return self._store.shards.table(self._store.content["catalogs"][self._split])

    def video(self, number: int) -> Video:
        (row,) = self.table.slice(number, 1).to_pylist()
        row["path"] = secrets.conceal(row["path"])  # an older store may hold a secret
        return Video(**row)

    def index(self, shard: int, row: int) -> FrameIndex:
        return FrameIndex.from_row(self._index_shard(shard)[row])

    def source(self, video: Video) -> FrameSource:
        index = self.index(video.shard, video.row)
        source = FrameSource(video.tar or video.path, index, video.first, video.frames)
        return source.with_rate(self._store.config.source_fps)

    def frames(self, video: Video, clip_index: int, random_bits: int | None) -> np.ndarray:
        """A clip's frames, by their numbers in the file."""
        config = self._store.config
        if config.fps:
            return frames_by_time(config, self.source(video), clip_index, random_bits)
        return video.first + frames_by_count(config, video.frames, clip_index, random_bits)

    def shown_size(self, video: Video) -> tuple[int, int]:
        height, width = video.shown_size or self.source(video).index.shown_size
        return height, width

    def identify(self, numbers: list[int]) -> dict[str, pa.Array]:
        """Columns by which the user knows these videos."""
        rows = self.table.take(pa.array(numbers, pa.int64())).combine_chunks()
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
