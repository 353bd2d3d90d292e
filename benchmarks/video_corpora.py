"""The video corpora, and the clips that are timed on them."""

import json
import os
import shutil
import subprocess
import tarfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import av
import imageio_ffmpeg
import numpy as np

from benchmarks import harness
from benchmarks.harness import Result

SIZE = (180, 320)
CLIP_LEN = 16
SKIP = 2
BATCH = 8
FILES = 96
#: The standard training recipe: random resized crops to this size, and so many clips from a read.
CROP_SIZE = (224, 224)
PER_READ = 4
#: The batches that raydata gives before the clock starts.
WARM_UP = 6


class Corpus(NamedTuple):
    footage: list[str]
    height: int
    #: Whether up to 10 s are encoded again at x264's defaults, or the file is as published.
    encoded: bool
    #: How many batches are timed.
    batches: int


_MIXED = ["abseiling_k400.mp4", "v_GGSY1Qvo990.mp4", "flipping_a_pancake.mkv", "nasa_13013.mp4"]
CORPORA = {
    "Kinetics": Corpus(["abseiling_k400.mp4"], 256, encoded=False, batches=24),
    "Bunny": Corpus(["bigbuckbunny.mp4"], 720, encoded=False, batches=12),
    "256p": Corpus(_MIXED, 256, encoded=True, batches=24),
    "720p": Corpus(["bigbuckbunny.mp4"], 720, encoded=True, batches=9),
}


class Workload(NamedTuple):
    corpus: str
    random_crops: bool = False


WORKLOADS = {name: Workload(name) for name in CORPORA} | {
    f"{name}, random crops": Workload(name, random_crops=True) for name in ("Kinetics", "Bunny")
}

#: A file, and the frames to take from it.
Clip = tuple[str, list[int]]


def corpus(name: str) -> Path:
    """A few pieces of real footage, linked under many names."""
    folder = harness.WORK / f"video-{name}"
    footage, height, encoded, _ = CORPORA[name]
    if (folder / f"{FILES - 1:03}.mp4").exists():
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for number, file in enumerate(footage):
        source = harness.public_data() / "video" / file
        path = folder / f"{number:03}.mp4"
        if encoded:
            options = f"-t 10 -an -sn -vf scale=-2:{height},setsar=1 -c:v libx264".split()
            ffmpeg = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-y"]
            subprocess.run([*ffmpeg, "-i", source, *options, path], check=True)
        else:
            shutil.copyfile(source, path)
    for number in range(len(footage), FILES):
        os.link(folder / f"{number % len(footage):03}.mp4", folder / f"{number:03}.mp4")
    return folder


def tars(name: str) -> Path:
    """The same videos, 24 to a tar."""
    folder = harness.WORK / f"video-{name}-tars"
    files = sorted(corpus(name).iterdir())
    folder.mkdir(exist_ok=True)
    for start in range(0, FILES, 24):
        if not (path := folder / f"{start:03}.tar").exists():
            with tarfile.open(path, "w", dereference=True) as archive:
                for file in files[start : start + 24]:
                    archive.add(file, file.name)
    return folder


def clips_path(name: str) -> Path:
    """The clips of raydata's last run. The peers are timed on the same, as their costs differ."""
    return harness.WORK / f"clips-{name}.json"


def random_clips(name: str, count: int) -> list[Clip]:
    clips = []
    rng = np.random.default_rng(0)
    span = CLIP_LEN * SKIP
    for path in sorted(corpus(WORKLOADS[name].corpus).iterdir())[:count]:
        with av.open(path) as container:
            start = rng.integers(container.streams.video[0].frames - span + 1)
        frames = np.minimum(np.linspace(start, start + span, CLIP_LEN), start + span - 1)
        clips.append((str(path), frames.astype(int).tolist()))
    return clips


def time_batches(batches: Any, warm_up: int, count: int) -> Result:
    start = time.perf_counter()
    next(batches)
    first = time.perf_counter() - start
    for _ in range(warm_up - 1):
        next(batches)
    start = time.perf_counter()
    clips = sum(len(next(batches)) for _ in range(count))
    return {"rate": clips / (time.perf_counter() - start), "first": first}


def timed_batches(name: str, per_read: int = 1) -> int:
    """Batches that come sooner are timed in greater numbers."""
    return CORPORA[WORKLOADS[name].corpus].batches * (2 if per_read > 1 else 1)


def timed_clips(name: str, warm_up: int) -> list[Clip]:
    """The clips on which raydata was timed, after the last `warm_up` batches before them."""
    return json.loads(clips_path(name).read_text())[max(WARM_UP - warm_up, 0) * BATCH :]
