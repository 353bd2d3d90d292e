"""What a video store holds."""

from typing import Any, NotRequired, TypedDict

import pyarrow as pa

from raydata.core.store.shards import Shard
from raydata.media import cache

_LABELS = {"class": pa.int64(), "multi": pa.list_(pa.int32()), "number": pa.float32()}


def catalog_schema(label_type: str, kept: dict[str, pa.DataType]) -> pa.Schema:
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
            ("shown_size", pa.list_(pa.int32(), 2)),
            ("kept", pa.struct(kept.items()) if kept else pa.null()),
        ]
    )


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
