"""Tiny videos for the tests of views, with a table of what is true of them."""

import functools

import numpy as np
import pandas as pd
from helpers import ingest

import raydata
from raydata.cli.demo.data import encode

CLASSES = ("ant", "bee", "cat")


@functools.cache
def _encoded(number):
    rng = np.random.default_rng(number)
    return encode(rng.integers(0, 256, (4 + number % 5, 16, 32 if number % 2 else 16, 3), np.uint8))


def write_videos(folder, numbers):
    """In class folders. The table has a relative `path` for each, and a `score` of its number."""
    rows = []
    for number in numbers:
        label = CLASSES[number % 3]
        path = folder / label / f"{number:02}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.write_bytes(_encoded(number))
        rows.append({"path": f"{label}/{path.name}", "score": number})
    return pd.DataFrame(rows)


def config_of(folder, **options):
    return {"kind": "video", "index_paths": folder, "size": [8, 8], "clip_len": 1} | options


def store_of(tmp_path, numbers, *, prune=False, **options):
    scores = write_videos(tmp_path / "videos", numbers)
    config = config_of(tmp_path / "videos", **options)
    return ingest(config, tmp_path / "store", prune=prune), scores


def numbers_in(table):
    """Of the videos in a batch, or in a table of samples."""
    return [int(str(path)[-6:-4]) for path in table["path"]]


def loader_of(data, batch_size=2, **options):
    return raydata.Loader(data, batch_size, **{"num_actors": 0, "drop_last": False} | options)


def named(loader, epoch=0, steps=None):
    """The videos of some steps, by default of a whole epoch. Nothing is decoded."""
    steps = range(len(loader)) if steps is None else steps
    return [number for step in steps for number in numbers_in(loader.samples(epoch, step))]
