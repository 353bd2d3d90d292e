"""Clips a second with buckets, beside the same videos loaded at one fixed shape after another.

Both decode the same clips to the same shapes, so what differs is the cost of having buckets.
"""

import os
import subprocess
import time
from pathlib import Path
from typing import Any, NamedTuple

import imageio_ffmpeg
import torch

import raydata
from benchmarks import harness, video_corpora
from benchmarks.harness import Result, Rows, Session, fresh

FIXED = "raydata, one fixed shape at a time"
#: Of each shape. It is a multiple of every batch size, so that no tail is dropped.
_FILES = 48
_EPOCHS = 4


class Shape(NamedTuple):
    #: FFmpeg's options, which make such videos from the 256p corpus.
    options: str
    bucket: dict[str, Any]


SHAPES = {
    "wide": Shape("-vf scale=456:256,setsar=1", {"size": [180, 320], "batch_size": 8}),
    "tall": Shape("-vf scale=256:456,setsar=1", {"size": [320, 180], "batch_size": 8}),
    "square": Shape("-vf scale=256:256,setsar=1", {"size": [240, 240], "batch_size": 6}),
    "short": Shape(
        "-vf scale=456:256,setsar=1 -frames:v 24",
        {"size": [180, 320], "clip_len": 4, "batch_size": 24},
    ),
}


def corpus(name: str) -> Path:
    folder = harness.WORK / "video-buckets" / name
    folder.mkdir(parents=True, exist_ok=True)
    originals = sorted(video_corpora.corpus("256p").iterdir())
    originals = originals[: len(video_corpora.CORPORA["256p"].footage)]
    for number in range(_FILES):
        path = folder / f"{number:03}.mp4"
        if path.exists():
            continue
        if number < len(originals):
            ffmpeg = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-i", str(originals[number])]
            subprocess.run([*ffmpeg, *SHAPES[name].options.split(), path], check=True)
        else:
            os.link(folder / f"{number % len(originals):03}.mp4", path)
    return folder


def prepare() -> None:
    """Each bucket must have the videos of its folder, and the pixels of the fixed shape."""
    config = {"kind": "video", "label_type": "none", "clip_sampling": "even"}
    buckets = [shape.bucket for shape in SHAPES.values()]
    folders = [corpus(name) for name in SHAPES]
    data = harness.prepare_store(config | {"index_paths": folders, "buckets": buckets}, "buckets")
    assert [bucket["videos"] for bucket in data.report["buckets"]] == [_FILES] * len(SHAPES)
    step = 0
    for name, folder, bucket in zip(SHAPES, folders, buckets, strict=True):
        shape = {key: value for key, value in bucket.items() if key != "batch_size"}
        fixed = harness.prepare_store(config | shape | {"index_paths": folder}, f"buckets-{name}")
        size = bucket["batch_size"]
        ours = _evaluation_batch(data, size, step)
        assert torch.equal(ours, _evaluation_batch(fixed, size, 0)), f"{name} has other frames"
        step += _FILES // size


def _evaluation_batch(data: Any, batch_size: int, step: int) -> Any:
    with raydata.Loader(data, batch_size, shuffle=False, num_actors=0) as loader:
        loader.seek(0, step)
        return next(iter(loader))["video"]


def _seconds(store: str, batch_size: int, epochs: int) -> float:
    """Of whole epochs, after one that starts the actors."""
    with raydata.Loader(raydata.open(harness.store_path(store)), batch_size) as loader:
        for _ in loader:
            pass
        start = time.perf_counter()
        clips = sum(len(batch["video"]) for _ in range(epochs) for batch in loader)
        assert clips == epochs * loader.num_samples
        return time.perf_counter() - start


def bucketed(epochs: int) -> Result:
    harness.start_ray()
    return {"rate": epochs * _FILES * len(SHAPES) / _seconds("buckets", 1, epochs)}


def fixed_shapes(epochs: int) -> Result:
    harness.start_ray()
    seconds = sum(
        _seconds(f"buckets-{name}", shape.bucket["batch_size"], epochs)
        for name, shape in SHAPES.items()
    )
    return {"rate": epochs * _FILES * len(SHAPES) / seconds}


def run(session: Session) -> Rows:
    contenders = session.ours(bucketed, _EPOCHS) | {FIXED: lambda: fresh(fixed_shapes, _EPOCHS)}
    return harness.rows_of("Four buckets, 256p, clips/s", session.alternate(contenders, {}))
