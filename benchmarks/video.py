"""Clips a second: raydata through Ray, beside decord and torchcodec in a DataLoader."""

import itertools
import math
import os
import shutil
import statistics
import subprocess
import time
from functools import partial
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np
import torch

import raydata
from benchmarks import harness
from benchmarks.harness import Result, fresh

SIZE, CLIP_LEN, SKIP, BATCH, FILES = (180, 320), 16, 2, 8, 96
SECONDS = {"256p": 10, "720p": 16}
FOOTAGE = {
    "256p": ["abseiling_k400.mp4", "v_GGSY1Qvo990.mp4", "flipping_a_pancake.mkv", "nasa_13013.mp4"],
    "720p": ["bigbuckbunny.mp4"],
}


def corpus(name: str) -> Path:
    """Up to 10 s of each piece of real footage, at x264's defaults, linked under many names."""
    folder = harness.WORK / f"video-{name}"
    if not (folder / f"{FILES - 1:03}.mp4").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(FILES):
            path, sources = folder / f"{number:03}.mp4", FOOTAGE[name]
            if number >= len(sources):
                os.link(folder / f"{number % len(sources):03}.mp4", path)
                continue
            source = harness.public_data() / "video" / sources[number]
            options = f"-t 10 -an -sn -vf scale=-2:{name[:-1]},setsar=1 -c:v libx264".split()
            ffmpeg = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-y"]
            subprocess.run([*ffmpeg, "-i", source, *options, path], check=True)
    return folder


def store(name: str, cache: str = "none", num_actors: int | None = 0) -> Any:
    config = {"kind": "video", "index_paths": corpus(name), "size": SIZE, "cache": cache}
    out = harness.WORK / f"store-{name}-{cache}"
    if (out / "manifest.json").exists():
        return raydata.open(out)
    return raydata.ingest(config, out, num_actors=num_actors, progress=False)


def build_cache(name: str, cache: str) -> Result:
    """Its time, its size for each distinct video, and its pixels against a decode."""
    shutil.rmtree(harness.WORK / f"store-{name}-{cache}", ignore_errors=True)
    harness.start_ray()
    data = store(name, cache, None)
    ours, true = (
        next(iter(raydata.Loader(own, BATCH, num_actors=0)))["video"].float()
        for own in (data, data.with_options(cache="none"))
    )
    psnr = float(10 * torch.log10(255**2 / (ours - true).square().mean()))
    assert psnr >= (math.inf if cache == "raw" else 38), "the cache has other frames"
    each = data.report["cache"]["bytes"] / len(FOOTAGE[name])
    return {"seconds": data.report["seconds"]["cache"], "mb": each / 1e6, "psnr": psnr}


def cover(height: int, width: int) -> list[int]:
    scale = max(SIZE[0] / height, SIZE[1] / width)
    return [math.ceil(height * scale), math.ceil(width * scale)]


class Peer(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, name: str, library: str, threads: int, seek_mode: str) -> None:
        import av

        self.paths = sorted(map(str, corpus(name).iterdir()))
        self.library, self.threads, self.seek_mode = library, threads, seek_mode
        # Given to torchcodec for free: its resize must be chosen before it opens a file.
        self.covers = []
        for path in self.paths[: len(FOOTAGE[name])]:
            with av.open(path) as container:
                codec = container.streams.video[0].codec_context
                self.covers.append(cover(codec.height, codec.width))

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> torch.Tensor:
        def frames(count: int) -> list[int]:
            start = np.random.default_rng(index).integers(count - CLIP_LEN * SKIP + 1)
            stop = start + CLIP_LEN * SKIP
            return np.minimum(np.linspace(start, stop, CLIP_LEN), stop - 1).astype(int).tolist()

        return self.clip(index % FILES, frames)

    def clip(self, number: int, frames: Any) -> torch.Tensor:
        from torchvision.transforms.functional import center_crop, resize

        path, size = self.paths[number], self.covers[number % len(self.covers)]
        if self.library == "decord":
            import decord

            reader = decord.VideoReader(path, num_threads=self.threads)
            pixels = torch.from_numpy(reader.get_batch(frames(len(reader))).asnumpy())
            clip = resize(pixels.permute(0, 3, 1, 2), size)
        else:
            from torchcodec.decoders import VideoDecoder
            from torchcodec.transforms import Resize

            decoder = VideoDecoder(
                path,
                num_ffmpeg_threads=self.threads,
                seek_mode=self.seek_mode,
                transforms=[Resize(size)],
            )
            clip = decoder.get_frames_at(frames(len(decoder))).data
        return center_crop(clip, list(SIZE)).permute(0, 2, 3, 1)


def peer(name: str, library: str, workers: int, threads: int, seek: str, seconds: float) -> Result:
    dataset = Peer(name, library, threads, seek)
    loader = torch.utils.data.DataLoader(dataset, BATCH, num_workers=workers)
    result = harness.steady_rate((len(batch) for batch in loader), workers, seconds, workers)
    with raydata.Loader(store(name), 1, shuffle=False, num_actors=0) as ours:
        batch = next(iter(ours))
    theirs = dataset.clip(0, lambda _: batch["frame_indices"][0].tolist())
    result["difference"] = float((theirs.float() - batch["video"][0]).abs().mean())
    assert result["difference"] < 3, "the peer decodes other frames"
    return result


def through_ray(name: str, seconds: float, cache: str = "none") -> Result:
    data, ray_seconds = store(name, cache), 0 if cache == "raw" else harness.start_ray()
    with raydata.Loader(data, BATCH) as loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        counts = (len(batch["video"]) for batch in batches)
        # At a cache's rate, the first use of the object store's pages would be most of the run.
        warm_up = 6 if cache == "none" else 48
        return harness.steady_rate(counts, warm_up, seconds, 2) | {"ray": ray_seconds}


class Bare(torch.utils.data.Dataset[int]):
    """raydata's decode function alone: nothing is sent anywhere."""

    def __init__(self, name: str) -> None:
        from raydata.media.probe import probe

        self.paths = sorted(map(str, corpus(name).iterdir()))[: len(FOOTAGE[name])]
        self.indexes = [probe(path, None) for path in self.paths]
        self.config = store(name).config

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> int:
        from raydata.media.decode import decode_clip
        from raydata.video.clips import clip_frames, clip_start

        path, video = (items[index % len(items)] for items in (self.paths, self.indexes))
        count, bits = len(video.frame_packets), int(np.random.default_rng(index).integers(2**62))
        frames = clip_frames(self.config, count, clip_start(self.config, count, 0, bits))
        return len(decode_clip(path, video, frames, SIZE)[0])


def bare(name: str, seconds: float) -> Result:
    cores = os.cpu_count() or 1
    loader = torch.utils.data.DataLoader(Bare(name), BATCH, num_workers=cores)
    return harness.steady_rate((len(batch) for batch in loader), cores, seconds, cores)


def several_clips(name: str) -> Result:
    """Clips a second in one process, for 8 evaluation clips of each video: together, and alone."""
    data, rates = store(name).with_options(clips_per_video=8), {}
    for label, size in (("together", 8), ("alone", 1)):
        with raydata.Loader(data, size, shuffle=False, num_actors=0) as loader:
            counts = (len(batch["video"]) for batch in loader)
            rates[label] = harness.steady_rate(counts, 1, 2, 32 // size)["rate"]
    return rates


def long_run(clips: int) -> Result:
    """Waits at and between the starts of epochs, and memory along the way."""
    data = store("256p")
    harness.start_ray()
    waits: dict[bool, list[float]] = {True: [], False: []}
    memory = {}
    with raydata.Loader(data, BATCH) as loader:
        last = time.perf_counter()
        while loader.stats["samples"] < clips:
            for step, _ in enumerate(loader):
                waits[step == 0].append(time.perf_counter() - last)
                if (done := int(loader.stats["samples"])) % 1000 == 0:
                    memory[done] = round(harness.memory_now())
                last = time.perf_counter()
    at_start, within = statistics.mean(waits[True][1:]), statistics.mean(waits[False])
    return {"epoch_start_wait": at_start, "other_wait": within, "memory_mb": memory}


def best_settings(name: str, library: str) -> tuple[int, int, str]:
    cores = os.cpu_count() or 1
    seek = "approximate" if library == "torchcodec" else ""
    choices = [(cores, 1, seek), (cores + 1, 1, seek), (cores, 0, seek), (1, 0, seek)]
    choices += [(cores, 1, "exact")] * (library == "torchcodec")
    return max(choices, key=lambda c: fresh(peer, name, library, *c, SECONDS[name] / 2)["rate"])


def main() -> list[list[str]]:
    rows, caches = [], []
    for name, seconds in SECONDS.items():
        store(name)
        contenders = {"raydata": partial(fresh, through_ray, name, seconds)}
        for library in ("decord", "torchcodec"):
            settings = best_settings(name, library)
            label = "{} (workers {}, threads {}) {}".format(library, *settings).strip()
            contenders[label] = partial(fresh, peer, name, library, *settings, seconds)
        contenders["bare decode"] = partial(fresh, bare, name, seconds)
        built = {cache: fresh(build_cache, name, cache) for cache in ("compact", "raw")}
        results = harness.alternate(
            contenders | {c: partial(fresh, through_ray, name, 5, c) for c in built}
        )
        cold, decord = (harness.median(runs, "rate") for runs in list(results.values())[:2])
        for cache, facts in built.items():
            rate = harness.median(runs := results.pop(cache), "rate")
            paid = math.ceil(facts["seconds"] / (FILES / cold - FILES / rate))
            figures = (f"{facts[key]:.1f}" for key in ("seconds", "mb", "psnr"))
            caches.append(
                [
                    name,
                    cache,
                    harness.spread(runs, "rate", 0),
                    f"{rate / decord:.1f}x",
                    *figures,
                    str(paid),
                ]
            )
        rows += harness.rows_of(f"Video {name}, clips/s", results)
    header = [
        "Corpus",
        "Cache",
        "Clips/s",
        "Against decord",
        "Build, s",
        "MB for a video",
        "PSNR, dB",
    ]
    harness.print_table([*header, "Paid by epoch"], caches)
    print({name: fresh(several_clips, name) for name in SECONDS})
    print(fresh(long_run, 5000))
    return rows
