"""`derive` against Ray Data with torchcodec: a small model embeds the middle clip of each video.

Both start on a running Ray, and end when all embeddings are in files. raydata's ingest is not
timed, and the peer is given each video's number of frames and its size for free.
"""

import functools
import os
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness, video_corpora
from benchmarks.harness import Result, Rows, Session
from benchmarks.video_corpora import CLIP_LEN, SIZE, SKIP

VIDEOS = int(os.environ.get("RAYDATA_BENCH_VIDEOS", 384))
BATCH = 8
#: How torchcodec resizes. Approximate seeking is the quicker for one clip of a file.
RECIPES = ["own scaler", "v2 resize"]


def corpus() -> Path:
    folder = harness.WORK / f"video-derive-{VIDEOS}"
    folder.mkdir(parents=True, exist_ok=True)
    first = video_corpora.corpus("Kinetics") / "000.mp4"
    for number in range(VIDEOS):
        if not (path := folder / f"{number:04}.mp4").exists():
            os.link(first, path)
    return folder


def _model_class() -> type:
    """Made in a function, so that it goes to Ray's workers by value."""

    class Embed:
        def __init__(self) -> None:
            import torch

            torch.manual_seed(0)
            self.model = torch.nn.Conv2d(3, 64, 16, stride=16)

        def __call__(self, batch: Any) -> Any:
            frames = batch["video"][:, ::4].flatten(0, 1).permute(0, 3, 1, 2) / 255
            return self.model(frames).mean(dim=(2, 3)).reshape(-1, CLIP_LEN // 4, 64).half()

    return Embed


def _store() -> Any:
    config = {"kind": "video", "index_paths": corpus(), "label_type": "none"}
    config |= {"size": SIZE, "clip_len": CLIP_LEN, "frame_skip": SKIP}
    return harness.prepare_store(config, f"derive-{VIDEOS}")


def prepare() -> None:
    _store()


def ours() -> Result:
    import raydata

    data = _store()
    shutil.rmtree(Path(data.uri) / "receipts/derive", ignore_errors=True)
    harness.start_ray()
    import ray.data  # noqa: F401

    start = time.perf_counter()
    data = data.derive("embedding", _model_class(), batch_size=BATCH, progress=False)
    seconds = time.perf_counter() - start
    view = data.with_options(keys=["embedding", "frame_indices"])
    (batch,) = raydata.Loader(view, VIDEOS, shuffle=False)
    np.savez(harness.WORK / "derived.npz", **{key: value.numpy() for key, value in batch.items()})
    return {"rate": VIDEOS / seconds}


def by_hand(recipe: str) -> Result:
    import pyarrow.parquet as pq

    from benchmarks.video_peers import know

    expected = np.load(harness.WORK / "derived.npz")
    frames = expected["frame_indices"][0].tolist()
    paths = sorted(map(str, corpus().iterdir()))
    cover = know(paths[0]).cover
    size = list(SIZE)
    model_class = _model_class()

    class DecodeAndEmbed:
        """One stage, so that no frame passes through the object store."""

        def __init__(self) -> None:
            self.model = model_class()

        def decode(self, path: str) -> Any:
            from torchcodec.decoders import VideoDecoder
            from torchcodec.transforms import Resize

            transforms = [Resize(cover)] if recipe == "own scaler" else None
            options = {"num_ffmpeg_threads": 1, "seek_mode": "approximate"}
            clip = VideoDecoder(path, transforms=transforms, **options).get_frames_at(frames).data
            if not transforms:
                from torchvision.transforms.v2 import functional

                clip = functional.resize(clip, cover)
            top, left = ((side - wanted) // 2 for side, wanted in zip(cover, size, strict=True))
            return clip[..., top : top + size[0], left : left + size[1]].permute(0, 2, 3, 1)

        def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
            import torch

            with torch.inference_mode():
                clips = torch.stack([self.decode(path) for path in batch["item"]])
                embeddings = self.model({"video": clips}).flatten(1).numpy()
            return {"path": batch["item"], "embedding": embeddings}

    harness.start_ray()
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False
    with harness.scratch_folder() as folder:
        start = time.perf_counter()
        dataset = ray.data.from_items(paths, override_num_blocks=max(VIDEOS // (2 * BATCH), 1))
        pool = ray.data.ActorPoolStrategy(size=harness.CORES)
        # Actors that reserved every CPU would leave none to write with.
        embedded = dataset.map_batches(DecodeAndEmbed, batch_size=BATCH, compute=pool, num_cpus=0)
        blocks = embedded.iter_batches(batch_size=None, batch_format="pyarrow")
        for number, block in enumerate(blocks):
            pq.write_table(block, folder / f"{number}.parquet")
        seconds = time.perf_counter() - start
        table = pq.read_table(folder)
    embeddings = table["embedding"].combine_chunks().storage.flatten().to_numpy()
    difference = embeddings.reshape(expected["embedding"].shape) - expected["embedding"]
    assert np.abs(difference).max() < 0.02, "the peer's embeddings are not raydata's"
    return {"rate": VIDEOS / seconds}


def run(session: Session) -> Rows:
    contenders = session.ours(ours)
    if session.peers:

        def trial(recipes: list[str]) -> list[float]:
            harness.fresh(ours)  # for the frames and the embeddings to expect
            return [harness.fresh(by_hand, recipe)["rate"] for recipe in recipes]

        recipe = session.best("derive, torchcodec", RECIPES, trial)
        peer = functools.partial(harness.fresh, by_hand, recipe)
        contenders[f"Ray Data with torchcodec, {recipe}"] = peer
    return harness.rows_of("derive, clips/s", session.alternate(contenders, {}))
