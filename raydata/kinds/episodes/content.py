"""What a store of episodes holds."""

from typing import Any, Literal, NotRequired, TypedDict

import pyarrow as pa

from raydata.core.store.shards import Shard
from raydata.media import cache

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
    ]
)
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
    ]
)


class Feature(TypedDict):
    form: Literal["numbers", "text", "camera"]
    dtype: str
    #: Of one step. A camera's is the commonest height and width, then 3.
    shape: list[int]


class Statistics(TypedDict):
    """Of the finite values in `train`. Each has the shape of one step."""

    mean: Any
    std: Any
    min: Any
    max: Any
    q01: Any
    q99: Any


class EpisodeContent(TypedDict):
    catalogs: dict[str, Shard]
    episodes: dict[str, int]
    features: dict[str, Feature]
    #: What the dataset calls the dimensions of some keys.
    names: dict[str, Any]
    fps: float | None
    #: For each key of floats.
    statistics: dict[str, Statistics]
    #: For each cached camera, what its pixels depend on.
    cache: dict[str, list[Any]]
    #: For each split that has any, the names of the episodes that could not be read.
    unreadable: NotRequired[dict[str, list[str]]]
