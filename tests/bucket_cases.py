"""Videos of several shapes and lengths, each in a folder that says which bucket it belongs in."""

import shutil
from pathlib import Path

from footage import H264, ffmpeg, write_video

import raydata

BUCKETS = [
    {"size": [16, 32], "clip_len": 8},
    {"size": [16, 32], "clip_len": 2},
    {"size": [32, 16], "clip_len": 8},
    {"size": [32, 16], "clip_len": 2},
    {"size": [24, 24], "clip_len": 8},
]
#: In the order of the buckets.
COUNTS = {"wide": 11, "wide-short": 6, "turned": 7, "tall-short": 2, "square": 5}
FOLDERS = list(COUNTS)


def write_footage(folder):
    originals = folder / "originals"
    wide = write_video(originals / "wide.mp4", 30)
    write_video(originals / "wide-short.mp4", 6)
    ffmpeg("-display_rotation", "90", "-i", wide, "-c", "copy", originals / "turned.mp4")
    write_video(originals / "tall-short.mp4", 6, f"{H264} -vf scale=48:80,setsar=1")
    write_video(originals / "square.mp4", 30, f"{H264} -vf scale=64:64,setsar=1")
    for name, count in COUNTS.items():
        for number in range(count):
            add_video(folder, name, number)
    return folder / "videos"


def add_video(folder, name, number):
    path = folder / "videos" / name / f"{number:02}.mp4"
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(folder / "originals" / f"{name}.mp4", path)
    return path


def config_of(videos, **options):
    plain = {"kind": "video", "index_paths": videos, "buckets": BUCKETS, "frame_skip": 1}
    return plain | options


def with_batch_sizes(data, sizes):
    buckets = [bucket | {"batch_size": size} for bucket, size in zip(BUCKETS, sizes, strict=True)]
    return data.with_options(buckets=buckets)


def home_of(path):
    return FOLDERS.index(Path(path).parent.name)


def loader_of(data, size=2, **options):
    return raydata.Loader(data, size, **{"num_actors": 0} | options)


def listed(loader, epoch=0, first_step=0):
    """The rows of `samples` for each step."""
    steps = range(first_step, loader.steps_in(epoch))
    return [loader.samples(epoch, step).to_pylist() for step in steps]
