"""The episodes of a stored split. What is kept in memory is bounded."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.io import storage
from raydata.core.ragged import offsets_of
from raydata.core.store.shards import Shard, Shards
from raydata.episodes.content import EpisodeContent
from raydata.episodes.reading import stored_columns
from raydata.media.index import FrameIndex
from raydata.media.sources import FrameSource


class Camera(NamedTuple):
    uri: str | None
    packed: Shard | None
    index_shard: Shard
    row: int
    first: int
    shown_size: tuple[int, int]
    cache: list[dict[str, Any]] | None


class Stored(NamedTuple):
    """A row of a catalog."""

    number: int
    name: str
    steps: int
    arrays: Shard
    start: int
    texts: Shard
    cameras: dict[str, Camera]


class Catalog:
    def __init__(self, shards: Shards, content: EpisodeContent, split: str) -> None:
        self._shards, self._content, self._split = shards, content, split
        features = content["features"]
        self._cameras = [key for key, own in features.items() if own["form"] == "camera"]
        self._episodes: dict[int, Stored] = {}
        # A mapped file keeps its space on the disk even when the node's cache has let it go.
        remember = functools.lru_cache(4096 if storage.is_local(shards.root) else 32)
        self._columns = remember(lambda *shard: stored_columns(shards, _shard(*shard), features))
        self._texts = remember(lambda *shard: shards.json(_shard(*shard)))
        indexes = remember(lambda *shard: shards.table(_shard(*shard))["index"])
        self._index = remember(lambda row, *shard: FrameIndex.from_row(indexes(*shard)[row]))

    @functools.cached_property
    def table(self) -> pa.Table:
        return self._shards.table(self._content["catalogs"][self._split])

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The number of each episode's first sample."""
        return offsets_of(self.table["steps"].to_numpy())

    def locate(self, index: int) -> tuple[Stored, int]:
        """A sample's episode, and its step."""
        row = int(self.starts.searchsorted(index, "right")) - 1
        return self.episode(row), index - int(self.starts[row])

    def episode(self, row: int) -> Stored:
        if row not in self._episodes:
            if len(self._episodes) >= 4096:
                self._episodes.clear()
            (found,) = self.table.slice(row, 1).to_pylist()
            cameras = (Camera(*own.values()) for own in found["cameras"])
            found["cameras"] = dict(zip(self._cameras, cameras, strict=True))
            self._episodes[row] = Stored(**found)
        return self._episodes[row]

    def columns(self, episode: Stored) -> dict[str, np.ndarray]:
        """Those of its shard, in which it starts at `episode.start`."""
        columns: dict[str, np.ndarray] = self._columns(*episode.arrays.values())
        return columns

    def texts(self, episode: Stored) -> list[str]:
        texts: list[str] = self._texts(*episode.texts.values())
        return texts

    def source(self, episode: Stored, camera: Camera) -> FrameSource:
        uri = self._shards.uri(camera.packed["shard"]) if camera.packed else camera.uri
        index = self._index(camera.row, *camera.index_shard.values())
        return FrameSource(str(uri), index, camera.first, episode.steps)


def _shard(name: str, size: int) -> Shard:
    return Shard(shard=name, bytes=size)
