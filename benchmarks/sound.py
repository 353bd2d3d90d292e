"""What sound adds to the time of a 256p clip."""

import os
import shutil
import subprocess
from pathlib import Path

import imageio_ffmpeg
import numpy as np

import raydata
from benchmarks import harness, video_corpora
from benchmarks.harness import Result, Rows, Session
from benchmarks.video_corpora import BATCH, CORPORA, FILES, SIZE, WARM_UP

RATE = 16_000
AUDIO = {"rate": RATE, "channels": 1}
_BATCHES = 24
_NAMES = ("Kinetics", "256p")


def _ffmpeg(*arguments: str | Path) -> bytes:
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-y", *arguments]
    return subprocess.run(command, check=True, capture_output=True).stdout


def corpus(name: str) -> Path:
    """The video benchmark's files. Those that it made without sound get Kinetics' stereo AAC."""
    videos = video_corpora.corpus(name)
    folder = harness.WORK / f"sound-{name}"
    if not CORPORA[name].encoded:
        return videos
    if (folder / f"{FILES - 1:03}.mp4").exists():
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    distinct = len(CORPORA[name].footage)
    sound = video_corpora.corpus("Kinetics") / "000.mp4"
    for number in range(FILES):
        path = folder / f"{number:03}.mp4"
        if number < distinct:
            streams = ["-map", "0:v", "-map", "1:a", "-c", "copy"]
            _ffmpeg("-i", videos / path.name, "-i", sound, *streams, path)
        else:
            os.link(folder / f"{number % distinct:03}.mp4", path)
    return folder


def prepare() -> None:
    """The sound must be FFmpeg's, but for the noise that AAC draws anew."""
    for name in _NAMES:
        config = {"kind": "video", "index_paths": corpus(name), "size": SIZE, "audio": AUDIO}
        data = harness.prepare_store(config, f"sound-{name}")
        with raydata.Loader(data, 1, shuffle=False, num_actors=0) as loader:
            batch = next(iter(loader))
        ours = batch["audio"][0, 0][batch["audio_mask"][0]].numpy()
        mixed = f"aresample=async=1:first_pts=0,aresample={RATE}:ochl=mono:rematrix_maxval=1"
        played = _ffmpeg("-i", batch["path"][0], "-af", mixed, "-f", "f32le", "-")
        first = round(float(batch["timestamps"][0, 0]) * RATE)
        true = np.frombuffer(played, "<f4")[first : first + len(ours)]
        assert np.square(ours - true).sum() < 0.01 * np.square(true).sum(), "the sound is another"


def through_ray(name: str) -> Result:
    """Clips a second, for the same clips with and without sound. The two take turns."""
    data = raydata.open(harness.store_path(f"sound-{name}"))
    stores = {"with sound": data, "without": data.with_options(audio=None)}
    harness.start_ray()
    rates: dict[str, list[float]] = {label: [] for label in stores}
    for label in [*stores, *reversed(stores)]:
        with raydata.Loader(stores[label], BATCH) as loader:
            videos = (batch["video"] for _ in range(_BATCHES) for batch in loader)
            rates[label].append(video_corpora.time_batches(videos, WARM_UP, _BATCHES)["rate"])
    result = {label: float(np.mean(values)) for label, values in rates.items()}
    return result | {"added": 100 * (result["without"] / result["with sound"] - 1)}


def run(session: Session) -> Rows:
    rows = []
    for name in _NAMES:
        for tree, runs in session.alternate(session.ours(through_ray, name), {}).items():
            figures = [harness.spread(runs, key) for key in ("without", "with sound", "added")]
            rows.append([name, tree, *figures])
    header = ["Corpus", "Tool", "Clips/s without sound", "Clips/s with sound", "Time added, %"]
    harness.print_table(header, rows)
    return []
