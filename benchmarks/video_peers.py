"""decord and torchcodec in a DataLoader, and SPDL in its own pipeline of threads."""

import itertools
import math
import random
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks import video_corpora
from benchmarks.harness import Result
from benchmarks.video_corpora import BATCH, CROP_SIZE, SIZE, WORKLOADS, Clip, time_batches

#: How each library may resize; how torchcodec seeks; and how SPDL picks frames.
RECIPES = {
    "decord": ["own scaler", "v2 resize"],
    "torchcodec": [
        f"{resize}, {seek}"
        for resize in ("own scaler", "v2 resize")
        for seek in ("exact", "approximate")
    ],
    "SPDL": ["own scaler, select", "own scaler, sample_decode_video"],
}


class _Known(NamedTuple):
    """Given to the peers for free, where they need it before they open a file."""

    size: tuple[int, int]
    cover: list[int]
    times: list[float]


def know(path: str) -> _Known:
    with av.open(path) as container:
        stream = container.streams.video[0]
        size = stream.codec_context.height, stream.codec_context.width
        times = sorted(float(p.pts * p.time_base) for p in container.demux(stream) if p.size)
    scale = max(SIZE[0] / size[0], SIZE[1] / size[1])
    return _Known(size, [math.ceil(side * scale) for side in size], times)


def _random_box(size: tuple[int, int]) -> tuple[int, int, int, int]:
    from torchvision.transforms import RandomResizedCrop

    return RandomResizedCrop.get_params(torch.empty(0, *size), (0.08, 1), (3 / 4, 4 / 3))


class Peer(Dataset[torch.Tensor]):
    """It goes round its clips for ever, so that its workers are busy until the clock stops.

    An item is `per_read` clips of one video, which are decoded in one call.
    """

    def __init__(
        self,
        clips: list[Clip],
        library: str,
        recipe: str,
        threads: int = 1,
        random_crops: bool = False,
        per_read: int = 1,
    ) -> None:
        self._clips = clips
        self._library = library
        self._recipe = recipe
        self._threads = threads
        self._random_crops = random_crops
        self.per_read = per_read
        self._known = {path: know(path) for path in {path for path, _ in clips}}

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> torch.Tensor:
        start = index * self.per_read % len(self._clips)
        paths, clips = zip(*self._clips[start : start + self.per_read], strict=True)
        # decord's scaler cannot crop first, and one pass through another's has one crop.
        own_scaler = "own scaler" in self._recipe and self.per_read == 1
        own_scaler &= not (self._random_crops and self._library == "decord")
        frames = sorted({frame for clip in clips for frame in clip})
        decode = getattr(self, f"_{self._library.lower()}")
        pixels = decode(paths[0], frames, own_scaler)
        if self.per_read == 1:
            return self._finish(pixels, paths[0], own_scaler)
        picked = (pixels.permute(0, 2, 3, 1)[np.searchsorted(frames, clip)] for clip in clips)
        return torch.stack([self._finish(p.permute(0, 3, 1, 2), paths[0], False) for p in picked])

    def _finish(self, clip: torch.Tensor, path: str, scaled: bool) -> torch.Tensor:
        from torchvision.transforms import functional
        from torchvision.transforms.v2 import functional as v2

        if scaled and self._library == "SPDL":
            return clip.permute(0, 2, 3, 1)
        if self._random_crops:
            if not scaled:
                clip = v2.resized_crop(clip, *_random_box(self._known[path].size), list(CROP_SIZE))
            clip = clip.permute(0, 2, 3, 1)
            return clip.flip(2) if random.random() < 0.5 else clip
        if "v1 resize" in self._recipe:
            clip = functional.resize(clip, self._known[path].cover)  # by way of float32
        elif not scaled:
            clip = v2.resize(clip, self._known[path].cover)  # SIMD, on uint8 with channels last
        return v2.center_crop(clip, list(SIZE)).permute(0, 2, 3, 1)

    def _decord(self, path: str, frames: list[int], scale: bool) -> torch.Tensor:
        import decord

        decord.bridge.set_bridge("torch")  # no copy
        height, width = self._known[path].cover if scale else (-1, -1)
        reader = decord.VideoReader(path, width=width, height=height, num_threads=self._threads)
        return reader.get_batch(frames).permute(0, 3, 1, 2)

    def _torchcodec(self, path: str, frames: list[int], scale: bool) -> torch.Tensor:
        from torchcodec.decoders import VideoDecoder
        from torchcodec.transforms import RandomCrop, Resize

        known = self._known[path]
        transforms = None
        if scale and self._random_crops:
            transforms = [RandomCrop(_random_box(known.size)[2:]), Resize(CROP_SIZE)]
        elif scale:
            transforms = [Resize(known.cover)]
        decoder = VideoDecoder(
            path,
            num_ffmpeg_threads=self._threads,
            seek_mode=self._recipe.split()[-1],
            transforms=transforms,
        )
        return decoder.get_frames_at(frames).data

    def _spdl(self, path: str, frames: list[int], scale: bool) -> torch.Tensor:
        import spdl.io

        filters = [*(self._spdl_scaling(path) if scale else ()), "format=rgb24"]
        config = spdl.io.decode_config(decoder_options={"threads": str(self._threads)})
        if "select" in self._recipe:
            times = [self._known[path].times[frame] for frame in frames]
            packets = spdl.io.demux_video(path, timestamp=(times[0], times[-1] + 0.001))
            wanted = "+".join(f"lt(abs(t-{second}),0.001)" for second in times)
            decoded = spdl.io.decode_packets(
                packets, ",".join([f"select='{wanted}'", *filters]), config
            )
        else:
            decoded = spdl.io.sample_decode_video(
                spdl.io.demux_video(path),
                frames,
                decode_config=config,
                filter_desc=",".join(filters),
            )
        pixels = spdl.io.to_torch(spdl.io.convert_frames(decoded))
        assert len(pixels) == len(frames), "SPDL gave other frames"
        return pixels.permute(0, 3, 1, 2)

    def _spdl_scaling(self, path: str) -> list[str]:
        known = self._known[path]
        if not self._random_crops:
            height, width = known.cover
            return [f"scale={width}:{height}:flags=bilinear", "format=rgb24", _crop_filter(SIZE)]
        top, left, *size = _random_box(known.size)
        flip = ["hflip"] if random.random() < 0.5 else []
        height, width = CROP_SIZE
        return [
            f"{_crop_filter(size)}:{left}:{top}",
            *flip,
            f"scale={width}:{height}:flags=bilinear",
        ]

    def batches(self, size: int, workers: int) -> Iterator[torch.Tensor]:
        items = max(size // self.per_read, 1)
        if self._library == "SPDL":
            loader = _in_threads(self, items, workers)
        else:
            loader = iter(DataLoader(self, items, num_workers=workers))
        return (batch.flatten(0, 1) if self.per_read > 1 else batch for batch in loader)


def _crop_filter(size: Any) -> str:
    return f"crop={size[1]}:{size[0]}"


def _in_threads(dataset: Peer, size: int, workers: int) -> Iterator[torch.Tensor]:
    from spdl.pipeline import PipelineBuilder

    torch.set_num_threads(1)
    pipeline = (
        PipelineBuilder()
        .add_source(itertools.count())
        .pipe(dataset.__getitem__, concurrency=workers)
        .aggregate(size)
        .pipe(torch.stack)
        .add_sink(2)
        .build(num_threads=workers + 1)
    )
    with pipeline.auto_stop():
        yield from pipeline


def peer(library: str, settings: dict[str, list[Any]], per_read: int = 1) -> Result:
    """For each workload in `settings`, with its recipe, workers and threads."""
    results = {}
    for name, (recipe, workers, threads) in settings.items():
        clips = video_corpora.timed_clips(name, workers)
        random_crops = WORKLOADS[name].random_crops
        batches = Peer(clips, library, recipe, threads, random_crops, per_read).batches(
            BATCH, workers
        )
        # Workers deliver in turn, so only whole rounds give a true rate.
        count = math.ceil(video_corpora.timed_batches(name, per_read) / workers) * workers
        results[name] = time_batches(batches, workers, count)
        del batches  # which stops its workers
    return results


def recipe_trials(name: str, library: str, recipes: list[str]) -> list[float]:
    """Clips for a second of CPU on one thread, which other load disturbs little."""
    torch.set_num_threads(1)
    clips = video_corpora.random_clips(name, 8)
    datasets = [Peer(clips, library, recipe, 1, WORKLOADS[name].random_crops) for recipe in recipes]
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
    clips = video_corpora.random_clips(name, 2)
    rates = []
    for workers, threads in candidates:
        batches = Peer(clips, library, recipe, threads).batches(len(clips), workers)
        count = math.ceil(video_corpora.timed_batches(name) / workers) * workers
        rates.append(time_batches(batches, workers, count)["rate"])
        del batches
    return rates
