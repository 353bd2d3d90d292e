"""The episodes of a stored split. What is kept in memory is bounded."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.arrays import offsets_of
from raydata.core.io import storage
from raydata.core.store.ranges import SparseReader
from raydata.core.store.shards import Shard, Shards
from raydata.kinds.episodes.content import EpisodeContent, Feature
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


def array_names(features: dict[str, Feature]) -> dict[str, str]:
    """What each key's array is called in a shard: a number, since a key may be any text."""
    keys = sorted(key for key, feature in features.items() if feature["form"] != "camera")
    return {key: str(number) for number, key in enumerate(keys)}


class Catalog:
    def __init__(self, shards: Shards, content: EpisodeContent, split: str) -> None:
        self._shards = shards
        self._content = content
        self._split = split
        features = content["features"]
        self._cameras = [key for key, own in features.items() if own["form"] == "camera"]
        self._episodes: dict[int, Stored] = {}
        self._array_names = array_names(features)
        self._reader = SparseReader(shards)
        # These shards are small, and one row of an index would take eight ranges. So they are
        # read whole, and many are kept.
        remember = functools.lru_cache(4096 if storage.is_local(shards.root) else 1024)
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

    def is_on_node(self, episode: Stored) -> bool:
        """Whether `values` takes no request."""
        return self._reader.is_on_node(episode.arrays)

    def values(self, episode: Stored, key: str, steps: np.ndarray) -> np.ndarray:
        """Text is a place in `texts`."""
        column = self._reader.arrays(episode.arrays)[self._array_names[key]]
        return column[episode.start + steps]

    def texts(self, episode: Stored) -> list[str]:
        texts: list[str] = self._texts(*episode.texts.values())
        return texts

    def source(self, episode: Stored, camera: Camera) -> FrameSource:
        index = self._index(camera.row, *camera.index_shard.values())
        if camera.packed is None:
            return FrameSource(str(camera.uri), index, camera.first, episode.steps)
        uri = self._shards.uri(camera.packed["shard"])
        return FrameSource(uri, index, camera.first, episode.steps, self._shards)


def _shard(name: str, size: int) -> Shard:
    return Shard(shard=name, bytes=size)
