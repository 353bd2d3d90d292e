"""A few frames of a few videos, for the report."""

import contextlib

import numpy as np

from raydata.core.cluster.isolation import Sandbox
from raydata.core.errors import BadSample, StorageError
from raydata.core.io import storage
from raydata.core.store.base import Store
from raydata.core.store.report import Pictures, jpeg_strip
from raydata.kinds.video.catalog import Catalog, Video
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.content import VideoContent

_VIDEOS = 12
_FRAMES = 4
_HEIGHT = 72


def contact_sheet(store: Store[VideoConfig, VideoContent]) -> Pictures:
    config = store.config
    split = next(iter(store.splits))
    catalog = Catalog(store, split)
    (height, width) = config.frame_size
    size = _HEIGHT, 2 * int(np.clip(_HEIGHT * width // height // 2, 8, _HEIGHT * 2))
    seconds = min(config.decode_timeout_seconds, 5)
    items = []
    # The store is whole by now, so an outage costs only the rest of the pictures.
    with contextlib.closing(Sandbox()) as sandbox, contextlib.suppress(StorageError):
        for number in np.unique(np.linspace(0, store.splits[split] - 1, _VIDEOS).astype(int)):
            video = catalog.video(number)
            frames = catalog.frames(video, 0, None)
            frames = frames[np.linspace(0, len(frames) - 1, _FRAMES).astype(int)]
            with contextlib.suppress(BadSample):  # a loader will say what is wrong with it
                clip, _ = catalog.source(video).decode(sandbox, "pyav", seconds, frames, size)
                items.append((_caption(video, store.content), jpeg_strip(clip)))
    return Pictures("Clips", items, "Four frames of an evaluation clip, cropped at the centre.")


def _caption(video: Video, content: VideoContent) -> str:
    name = storage.name(video.path)
    classes = dict(enumerate(content["classes"]))
    if not content["labelled"] or video.label is None:
        return name
    labels = video.label if isinstance(video.label, list) else [video.label]
    return f"{name} ({', '.join(classes.get(label, f'{label:g}') for label in labels)})"
