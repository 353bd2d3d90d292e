"""The video corpora, and decord and torchcodec in a DataLoader."""

import json
import math
import os
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any, NamedTuple

import av
import imageio_ffmpeg
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks import harness
from benchmarks.harness import Result

SIZE, CLIP_LEN, SKIP, BATCH, FILES = (180, 320), 16, 2, 8, 96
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
    "720p": Corpus(["bigbuckbunny.mp4"], 720, encoded=True, batches=12),
}
#: How each library may resize, and for torchcodec how it seeks.
RECIPES = {
    "decord": ["own scaler", "v2 resize"],
    "torchcodec": [
        f"{resize}, {seek}"
        for resize in ("own scaler", "v2 resize")
        for seek in ("exact", "approximate")
    ],
}

#: A file, and the frames to take from it.
Clip = tuple[str, list[int]]


def corpus(name: str) -> Path:
    """A few pieces of real footage, linked under many names."""
    folder, (footage, height, encoded, _) = harness.WORK / f"video-{name}", CORPORA[name]
    if (folder / f"{FILES - 1:03}.mp4").exists():
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for number, file in enumerate(footage):
        source, path = harness.public_data() / "video" / file, folder / f"{number:03}.mp4"
        if encoded:
            options = f"-t 10 -an -sn -vf scale=-2:{height},setsar=1 -c:v libx264".split()
            ffmpeg = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-y"]
            subprocess.run([*ffmpeg, "-i", source, *options, path], check=True)
        else:
            shutil.copyfile(source, path)
    for number in range(len(footage), FILES):
        os.link(folder / f"{number % len(footage):03}.mp4", folder / f"{number:03}.mp4")
    return folder


def clips_path(name: str) -> Path:
    """The clips of raydata's last run. The peers are timed on the same, as their costs differ."""
    return harness.WORK / f"clips-{name}.json"


def random_clips(name: str, count: int) -> list[Clip]:
    clips, rng, span = [], np.random.default_rng(0), CLIP_LEN * SKIP
    for path in sorted(corpus(name).iterdir())[:count]:
        with av.open(path) as container:
            start = rng.integers(container.streams.video[0].frames - span + 1)
        frames = np.minimum(np.linspace(start, start + span, CLIP_LEN), start + span - 1)
        clips.append((str(path), frames.astype(int).tolist()))
    return clips


class Peer(Dataset[torch.Tensor]):
    """It goes round its clips for ever, so that its workers are busy until the clock stops."""

    def __init__(self, clips: list[Clip], library: str, recipe: str, threads: int = 1) -> None:
        self._clips, self._recipe, self._threads = clips, recipe, threads
        self._decode = self._decord if library == "decord" else self._torchcodec
        # Given for free: a library's own scaler needs the size before it opens a file.
        self._covers = {}
        for path in {path for path, _ in clips}:
            with av.open(path) as container:
                codec = container.streams.video[0].codec_context
                scale = max(SIZE[0] / codec.height, SIZE[1] / codec.width)
                self._covers[path] = [
                    math.ceil(codec.height * scale),
                    math.ceil(codec.width * scale),
                ]

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> torch.Tensor:
        from torchvision.transforms import functional
        from torchvision.transforms.v2 import functional as v2

        path, frames = self._clips[index % len(self._clips)]
        cover = self._covers[path]
        clip = self._decode(path, frames, cover if "own scaler" in self._recipe else None)
        if "v2 resize" in self._recipe:
            clip = v2.resize(clip, cover)  # on uint8 with channels last, which has SIMD kernels
        elif "v1 resize" in self._recipe:
            clip = functional.resize(clip, cover)  # by way of float32
        return v2.center_crop(clip, list(SIZE)).permute(0, 2, 3, 1)

    def _decord(self, path: str, frames: list[int], size: list[int] | None) -> torch.Tensor:
        import decord

        decord.bridge.set_bridge("torch")  # no copy
        height, width = size or (-1, -1)
        reader = decord.VideoReader(path, width=width, height=height, num_threads=self._threads)
        return reader.get_batch(frames).permute(0, 3, 1, 2)

    def _torchcodec(self, path: str, frames: list[int], size: list[int] | None) -> torch.Tensor:
        from torchcodec.decoders import VideoDecoder
        from torchcodec.transforms import Resize

        decoder = VideoDecoder(
            path,
            num_ffmpeg_threads=self._threads,
            seek_mode=self._recipe.split()[-1],
            transforms=[Resize(size)] if size else None,
        )
        return decoder.get_frames_at(frames).data


def time_batches(batches: Any, warm_up: int, count: int) -> Result:
    start = time.perf_counter()
    next(batches)
    first = time.perf_counter() - start
    for _ in range(warm_up - 1):
        next(batches)
    start = time.perf_counter()
    clips = sum(len(next(batches)) for _ in range(count))
    return {"rate": clips / (time.perf_counter() - start), "first": first}


def timed_clips(name: str, warm_up: int) -> list[Clip]:
    """The clips on which raydata was timed, after the last `warm_up` batches before them."""
    return json.loads(clips_path(name).read_text())[max(WARM_UP - warm_up, 0) * BATCH :]


def peer(library: str, settings: dict[str, list[Any]]) -> Result:
    """For each corpus in `settings`, with its recipe, workers and threads."""
    results = {}
    for name, (recipe, workers, threads) in settings.items():
        dataset = Peer(timed_clips(name, workers), library, recipe, threads)
        # Workers deliver in turn, so only whole rounds give a true rate.
        count = math.ceil(CORPORA[name].batches / workers) * workers
        results[name] = time_batches(
            iter(DataLoader(dataset, BATCH, num_workers=workers)), workers, count
        )
    return results


def recipe_trials(name: str, library: str, recipes: list[str]) -> list[float]:
    """Clips for a second of CPU on one thread, which other load disturbs little."""
    torch.set_num_threads(1)
    clips = random_clips(name, 8)
    datasets = [Peer(clips, library, recipe) for recipe in recipes]
    seconds = np.zeros(len(recipes))
    for dataset in datasets:
        dataset[0]
    for index in range(len(clips)):
        for number, dataset in enumerate(datasets):
            start = time.process_time()
            dataset[index]
            seconds[number] += time.process_time() - start
    return (len(clips) / seconds).tolist()


def worker_trials(name: str, library: str, recipe: str, candidates: list[list[int]]) -> list[float]:
    """Every batch is the same few clips, so that short trials can be compared."""
    clips, rates = random_clips(name, 2), []
    for workers, threads in candidates:
        loader = DataLoader(Peer(clips, library, recipe, threads), len(clips), num_workers=workers)
        count = math.ceil(CORPORA[name].batches / workers) * workers
        rates.append(time_batches(iter(loader), workers, count)["rate"])
    return rates
