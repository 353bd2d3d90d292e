"""What a store of episodes holds: a catalog of each split's episodes."""

import functools
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import offsets_of
from raydata.core.io import storage
from raydata.core.store.ranges import SparseReader
from raydata.core.store.shards import Shard, Shards, cached
from raydata.kinds.episodes.chain import Part
from raydata.kinds.episodes.keys import TASK_INDEX
from raydata.media import cache
from raydata.media.index import FrameIndex
from raydata.media.sources import FrameSource
from raydata.records.curation.rows import ViewRows
from raydata.records.curation.stored import StoredView
from raydata.records.roster import SAMPLE_ID

_SHARD = pa.struct([("shard", pa.string()), ("bytes", pa.int64())])
_CAMERA = pa.struct(
    [
        ("uri", pa.string()),  # of a video; null if its images are `packed` into the store
        ("packed", _SHARD),
        ("index", _SHARD),  # with `row`, where its `FrameIndex` lies
        ("row", pa.int32()),
        ("first", pa.int32()),
        ("shown_size", pa.list_(pa.int32(), 2)),
        ("cache", cache.CELL),
        ("is_bgr", pa.bool_()),
    ]
)
#: Columns for `samples()`, which the catalog of a release lacks.
FACTS = [("content_hash", pa.string()), ("task", pa.string()), ("codec", pa.string())]
#: A row for each episode of a split.
CATALOG = pa.schema(
    [
        ("number", pa.int64()),
        ("name", pa.string()),
        ("steps", pa.int64()),
        ("arrays", _SHARD),  # its columns, from the row `start` on. Text is a place in `texts`.
        ("start", pa.int64()),
        ("texts", _SHARD),
        ("cameras", pa.list_(_CAMERA)),  # in the order of the features
        ("final_steps", pa.int64()),  # how many of the last have no value for the `padded` keys
        (SAMPLE_ID, pa.int64()),
        *FACTS,
    ]
)
#: Under `skip_idle` a catalog also has the first step and the end of each run that starts samples.
SPANS = pa.field("spans", pa.list_(pa.list_(pa.int64(), 2)))


class Feature(TypedDict):
    form: Literal["numbers", "text", "camera"]
    dtype: str
    #: Of one step. A camera's is the commonest height and width, then 3.
    shape: list[int]
    is_depth: NotRequired[bool]


class Statistics(TypedDict):
    """Of the finite values in `train`. Each has the shape of one step, or of a relative chunk."""

    mean: Any
    std: Any
    min: Any
    max: Any
    q01: Any
    q99: Any
    #: Whether float32 would round any value. The first releases did not say, and their statistics
    #: scale as they did then: with no bound on `quantile`, and with no centre.
    exceeds_float32: NotRequired[bool]
    #: How many values each number describes, unless there is one for each step.
    count: NotRequired[Any]


class EpisodeContent(TypedDict):
    catalogs: dict[str, Shard]
    episodes: dict[str, int]
    features: dict[str, Feature]
    #: What the dataset calls the dimensions of some keys.
    names: dict[str, Any]
    fps: float | None
    #: For each key of floats, or of integers that float32 cannot hold.
    statistics: dict[str, Statistics]
    #: For each cached camera, what its pixels depend on.
    cache: dict[str, list[Any]]
    #: For each split that has any, the names of the episodes that could not be read.
    unreadable: NotRequired[dict[str, list[str]]]
    #: The keys that are padding on an episode's `final_steps`, if any episode has such.
    padded: NotRequired[list[str]]
    #: Since version 2: pairs of a stored `task_index` and the lasting one, where they differ.
    renumbered_tasks: NotRequired[list[tuple[int, int]]]
    #: Statistics of what the chain makes of some keys, by `KeyStatistics.recipe`.
    fits: NotRequired[dict[str, Statistics]]
    #: Further names that `rename` may use, from the dataset's `modality.json`.
    aliases: NotRequired[dict[str, str]]
    #: The commonest decoder of each camera, by which live frames are scaled as its frames are.
    decoders: NotRequired[dict[str, str]]
    view: NotRequired[StoredView]


class Camera(NamedTuple):
    uri: str | None
    packed: Shard | None
    index_shard: Shard
    row: int
    first: int
    shown_size: tuple[int, int]
    cache: list[dict[str, Any]] | None
    #: Whether its frames decode with red and blue swapped.
    is_bgr: bool = False

    def in_rgb(self, frames: np.ndarray) -> np.ndarray:
        return frames.take([2, 1, 0], axis=-1) if self.is_bgr else frames


class StoredEpisode(NamedTuple):
    """A row of a catalog."""

    number: int
    name: str
    steps: int
    arrays: Shard
    start: int
    texts: Shard
    cameras: dict[str, Camera]
    final_steps: int = 0
    sample_id: int | None = None


def _spans_of(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """The row of each run of steps that start samples, and its first step and its end."""
    if SPANS.name not in table.column_names:
        steps = table["steps"].to_numpy()
        return np.arange(len(steps)), np.stack([np.zeros_like(steps), steps], axis=1)
    spans = table[SPANS.name].combine_chunks()
    return pc.list_parent_indices(spans).to_numpy(), spans.flatten().flatten().to_numpy().reshape(
        -1, 2
    )


def sizes_of(table: pa.Table) -> np.ndarray:
    """The number of samples of each episode in a catalog."""
    rows, spans = _spans_of(table)
    return np.bincount(rows, spans[:, 1] - spans[:, 0], len(table)).astype(np.int64)


class _StartRuns(NamedTuple):
    """Runs of steps that start samples."""

    rows: np.ndarray
    first_steps: np.ndarray
    first_samples: np.ndarray


def array_names(features: dict[str, Feature]) -> dict[str, str]:
    """What each key's array is called in a shard: a number, since a key may be any text."""
    keys = sorted(key for key, feature in features.items() if feature["form"] != "camera")
    return {key: str(number) for number, key in enumerate(keys)}


class EpisodeCatalog:
    """The episodes of a stored split. What is kept in memory is bounded."""

    def __init__(self, shards: Shards, content: EpisodeContent, split: str) -> None:
        self._shards = shards
        self._content = content
        self._rows = ViewRows(shards, content, split, content["episodes"])
        features = content["features"]
        self._cameras = [key for key, feature in features.items() if feature["form"] == "camera"]
        self._episodes: dict[int, StoredEpisode] = {}
        self._array_names = array_names(features)
        self._renumbered_tasks = dict(content.get("renumbered_tasks", ()))
        self._reader = SparseReader(shards)
        # These shards are small, and one row of an index would take eight ranges. So they are
        # read whole, and many are kept.
        self._limit = 4096 if storage.is_local(shards.root) else 1024
        self._texts = cached(shards.json, self._limit)
        self._indexes = cached(lambda shard: shards.table(shard)["index"], self._limit)
        self._parsed: dict[tuple[str, int], FrameIndex] = {}

    @property
    def table(self) -> pa.Table:
        return self._rows.table

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """Each episode's samples, which under `skip_idle` are fewer than its steps."""
        return sizes_of(self.table)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The number of each episode's first sample."""
        return offsets_of(self.sizes)

    @functools.cached_property
    def _runs(self) -> _StartRuns:
        rows, spans = _spans_of(self.table)
        return _StartRuns(rows, spans[:, 0], offsets_of(spans[:, 1] - spans[:, 0]))

    @property
    def episode_ids(self) -> np.ndarray:
        """Each episode's number in the store. Unlike the dataset's, it lasts over versions."""
        return self._rows.sample_ids

    def put_outline(self) -> Shard:
        """A catalog that has only the episodes' numbers in the store, and their lengths."""
        columns = {SAMPLE_ID: self.episode_ids, "steps": self.table["steps"]}
        if SPANS.name in self.table.column_names:
            columns[SPANS.name] = self.table[SPANS.name]
        return self._shards.put_table(pa.table(columns))

    def locate(self, index: int) -> tuple[StoredEpisode, int]:
        """A sample's episode, and its step."""
        rows, steps = self.places(np.array([index]))
        return self.episode(int(rows[0])), int(steps[0])

    def places(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows of some samples' episodes, and their steps."""
        runs = self._runs
        numbers = runs.first_samples.searchsorted(indices, "right") - 1
        steps = runs.first_steps[numbers] + indices - runs.first_samples[numbers]
        return runs.rows[numbers], steps

    def episode(self, row: int) -> StoredEpisode:
        if row not in self._episodes:
            if len(self._episodes) >= 4096:
                self._episodes.clear()
            (fields,) = self.table.slice(row, 1).to_pylist()
            fields = {name: fields[name] for name in StoredEpisode._fields if name in fields}
            cameras = (Camera(*camera.values()) for camera in fields["cameras"])
            fields["cameras"] = dict(zip(self._cameras, cameras, strict=True))
            self._episodes[row] = StoredEpisode(**fields)
        return self._episodes[row]

    def is_on_node(self, episode: StoredEpisode) -> bool:
        """Whether `values` takes no request."""
        return self._reader.is_on_node(episode.arrays)

    def is_padded(self, parts: Iterable[Part]) -> bool:
        """Whether some of them have no value on an episode's `final_steps`."""
        return any(part.key in self._content.get("padded", ()) for part in parts)

    def values(self, episode: StoredEpisode, key: str, steps: np.ndarray) -> np.ndarray:
        """The values of a dataset's key. Texts come as an array of objects."""
        return self.rows_of_shard(episode, key, episode.start + steps)

    def rows_of_shard(self, episode: StoredEpisode, key: str, rows: np.ndarray) -> np.ndarray:
        """`values` for any of the episodes that share their files with this one."""
        values = self._reader.arrays(episode.arrays)[self._array_names[key]][rows]
        if self._content["features"][key]["form"] == "text":
            texts = self._texts(episode.texts)
            return np.array([texts[place] for place in values.tolist()], object)
        if key != TASK_INDEX or not self._renumbered_tasks:
            return values
        lasting = [self._renumbered_tasks.get(task, task) for task in values.ravel().tolist()]
        return np.array(lasting, values.dtype).reshape(values.shape)

    def source(self, episode: StoredEpisode, camera: Camera) -> FrameSource:
        index = self._frame_index(camera)
        if camera.packed is None:
            return FrameSource(str(camera.uri), index, camera.first, episode.steps)
        uri = self._shards.uri(camera.packed["shard"])
        return FrameSource(uri, index, camera.first, episode.steps, self._shards)

    def _frame_index(self, camera: Camera) -> FrameIndex:
        """Every sample of an episode needs it, so it is parsed once."""
        key = camera.index_shard["shard"], camera.row
        if key not in self._parsed:
            if len(self._parsed) >= self._limit:
                del self._parsed[next(iter(self._parsed))]
            self._parsed[key] = FrameIndex.from_row(self._indexes(camera.index_shard)[camera.row])
        return self._parsed[key]
