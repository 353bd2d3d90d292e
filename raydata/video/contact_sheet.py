"""A few frames of a few videos, for the report."""

import contextlib
from fractions import Fraction
from typing import Any

import numpy as np

from raydata.core.cluster.isolation import Sandbox
from raydata.core.errors import BadSample, StorageError
from raydata.core.io import storage
from raydata.core.store.base import Store
from raydata.core.store.figures import Pictures
from raydata.media.index import FrameIndex
from raydata.video.clips import clip_frames, clip_start
from raydata.video.config import VideoConfig
from raydata.video.content import VideoContent

_VIDEOS, _FRAMES, _HEIGHT = 12, 4, 72


def contact_sheet(store: Store[VideoConfig, VideoContent]) -> Pictures:
    config, content = store.config, store.content
    catalog = store.shards.table(next(iter(content["catalogs"].values())))
    rows = np.unique(np.linspace(0, len(catalog) - 1, _VIDEOS).astype(int))
    height, width = config.frame_size
    size = _HEIGHT, 2 * int(np.clip(_HEIGHT * width // height // 2, 8, _HEIGHT * 2))
    seconds, classes = min(config.decode_timeout_seconds, 5), dict(enumerate(content["classes"]))
    items = []
    # The store is whole by now, so an outage costs only the rest of the pictures.
    with contextlib.closing(Sandbox()) as sandbox, contextlib.suppress(StorageError):
        for row in catalog.take(rows).to_pylist():
            indexes = store.shards.table(content["index"][row["shard"]])["index"]
            index = FrameIndex.from_row(indexes[row["row"]])
            frames = clip_frames(config, row["frames"], clip_start(config, row["frames"], 0, None))
            frames = frames[np.linspace(0, len(frames) - 1, _FRAMES).astype(int)]
            caption = storage.name(row["path"])
            if content["labelled"]:
                caption += f" ({classes.get(row['label'], row['label'])})"
            with contextlib.suppress(BadSample):  # a loader will say what is wrong with it
                jpeg = sandbox.call(f"{__name__}:strip", seconds, row["path"], index, frames, size)
                items.append((caption, jpeg))
    return Pictures("Clips", items, "Four frames of an evaluation clip, cropped as in a batch.")


def strip(uri: str, index: FrameIndex, frames: np.ndarray, size: tuple[int, int]) -> bytes:
    import av

    from raydata.media.decode import decode_clip

    clip, _ = decode_clip(uri, index, frames, size)
    frame = av.VideoFrame.from_ndarray(np.hstack(list(clip)), "rgb24")
    codec: Any = av.CodecContext.create("mjpeg", "w")
    codec.width, codec.height, codec.pix_fmt = frame.width, frame.height, "yuvj420p"
    codec.time_base, codec.qmin, codec.qmax = Fraction(1), 4, 4
    return b"".join(map(bytes, [*codec.encode(frame), *codec.encode(None)]))
