"""A small store of each kind, for the tests that every kind must pass."""

import dataclasses
from collections.abc import Callable

from footage import write_video
from helpers import plain


@dataclasses.dataclass
class Kind:
    #: Writes source files into a folder and returns the config.
    config: Callable
    #: A batch as a list of comparable samples. The first member of each says which sample it is.
    samples: Callable


def video_config(folder):
    for number in range(10):
        write_video(folder / f"class{number % 2}" / f"{number:02}.mp4", 30 + number, seed=number)
    options = {"size": [32, 48], "clip_len": 4, "clips_per_video": 2}
    return {"kind": "video", "index_paths": [folder], **options}


def video_samples(batch):
    return [
        plain([(path, int(batch["clip_index"][i])), batch["video"][i], batch["label"][i]])
        for i, path in enumerate(batch["path"])
    ]


KINDS = {"video": Kind(video_config, video_samples)}
