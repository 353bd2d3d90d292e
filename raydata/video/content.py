"""What a video store holds."""

from typing import Any, TypedDict

import pyarrow as pa

from raydata.core.store.shards import Shard

#: A video's cached segments: the frame at which each starts, and its shard.
_SEGMENTS = pa.list_(
    pa.struct([("start", pa.int32()), ("shard", pa.string()), ("bytes", pa.int64())])
)

#: A row for each video of a split. `shard` and `row` say where its `FrameIndex` lies.
CATALOG = pa.schema(
    [
        ("path", pa.string()),
        ("label", pa.int64()),
        ("shard", pa.int32()),
        ("row", pa.int32()),
        ("frames", pa.int32()),
        ("cache", _SEGMENTS),  # null if it is not cached
    ]
)


class VideoContent(TypedDict):
    #: Tables with one column, `index`, that has a `FrameIndex` for each video.
    index: list[Shard]
    #: A `CATALOG` for each split that has videos.
    catalogs: dict[str, Shard]
    #: What the cached pixels depend on: the mode, the height, the width and the decoder.
    cache: list[Any]
    labelled: bool
    #: Empty if the labels were given as numbers.
    classes: list[str]
    num_classes: int
