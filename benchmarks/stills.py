"""Stills a second: raydata through Ray, beside a DataLoader on torchvision's `decode_jpeg`."""

import itertools
import shutil
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import raydata
from benchmarks import harness
from benchmarks.harness import CORES, Result, Rows, Session, fresh

BATCH = 64
CROP = [224, 224]
RESIZE = 256
SECONDS = 4
WARM_UP = 8
PEER = "DataLoader, decode_jpeg"
_CLASSES = 8


class Corpus(NamedTuple):
    footage: str
    #: Widths and heights. Each photo is up to a tenth smaller than one of them.
    sizes: list[tuple[int, int]]
    files: int


CORPORA = {
    "small": Corpus("abseiling_k400.mp4", [(500, 375), (500, 375), (500, 333), (375, 500)], 1024),
    "large": Corpus("bigbuckbunny.mp4", [(1280, 960), (1280, 720), (1024, 1024)], 512),
}


class Workload(NamedTuple):
    corpus: str
    random_crops: bool


WORKLOADS = {
    "Stills of ImageNet's size": Workload("small", random_crops=False),
    "Stills of ImageNet's size, random crops": Workload("small", random_crops=True),
    "Stills of a megapixel": Workload("large", random_crops=False),
}


def corpus(name: str) -> Path:
    """Frames of real footage in folders by class. Grain gives them the bytes of photos."""
    folder = harness.WORK / f"stills-{name}"
    footage, sizes, files = CORPORA[name]
    if len(list(folder.glob("*/*.jpg"))) == files:
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    with av.open(str(harness.public_data() / "video" / footage)) as container:
        frames = [
            frame.to_image() for frame in itertools.islice(container.decode(video=0), 0, 128, 8)
        ]
    rng = np.random.default_rng(0)
    grain = rng.normal(0, 6, (1280, 1280, 1)).astype(np.int16)
    for number in range(files):
        width, height = (np.array(sizes[number % len(sizes)]) * rng.uniform(0.9, 1, 2)).astype(int)
        pixels = np.asarray(frames[number % len(frames)].resize((width, height)))
        photo = (pixels + grain[:height, :width]).clip(0, 255).astype(np.uint8)
        path = folder / f"class{number % _CLASSES}" / f"{number:04}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo).save(path, quality=92)
    return folder


class Photos(Dataset[tuple[torch.Tensor, int]]):
    """torchvision's own recipe: uint8 with channels last throughout, which has SIMD resizing."""

    def __init__(self, workload: Workload) -> None:
        from torchvision.transforms import v2

        self._paths = sorted(map(str, corpus(workload.corpus).glob("*/*.jpg")))
        self._transform = v2.Compose(
            [v2.RandomResizedCrop(CROP), v2.RandomHorizontalFlip()]
            if workload.random_crops
            else [v2.Resize(RESIZE), v2.CenterCrop(CROP)]
        )

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        from torchvision import io

        data = io.read_file(self._paths[index % len(self._paths)])
        image = io.decode_jpeg(data, io.ImageReadMode.RGB, apply_exif_orientation=True)
        return self._transform(image).permute(1, 2, 0), index % _CLASSES


def prepare() -> None:
    """The peer must give raydata's pixels, but for the difference between scalers."""
    for name in CORPORA:
        config = {"kind": "video", "index_paths": corpus(name), "images": True}
        data = harness.prepare_store(config | {"size": CROP, "resize": RESIZE}, f"stills-{name}")
        with raydata.Loader(data, 8, shuffle=False, num_actors=0) as loader:
            batch = next(iter(loader))
        peer_data = Photos(Workload(name, random_crops=False))
        theirs = torch.stack([peer_data[number][0] for number in range(8)])
        gap = (theirs.float() - batch["video"][:, 0]).abs().mean()
        assert gap < 3, f"the peer's pixels differ by {gap:.1f} levels"


def open_store(workload: Workload) -> Any:
    data = raydata.open(harness.store_path(f"stills-{workload.corpus}"))
    if workload.random_crops:
        return data.with_options(resize=None, augment={"random_resized_crop": True, "flip": 0.5})
    return data


def through_ray() -> Result:
    harness.start_ray()
    results = {}
    for name, workload in WORKLOADS.items():
        with raydata.Loader(open_store(workload), BATCH) as loader:
            batches = itertools.chain.from_iterable(itertools.repeat(loader))
            counts = (len(batch["video"]) for batch in batches)
            results[name] = harness.steady_rate(counts, 3 * WARM_UP, SECONDS, CORES)
    return results


def peer() -> Result:
    results = {}
    for name, workload in WORKLOADS.items():
        loader = DataLoader(Photos(workload), BATCH, shuffle=True, num_workers=CORES)
        counts = (len(images) for images, _ in loader)
        results[name] = harness.steady_rate(counts, WARM_UP, SECONDS, CORES)
    return results


def run(session: Session) -> Rows:
    peers = {PEER: partial(fresh, peer)} if session.peers else {}
    results = session.alternate(session.ours(through_ray) | peers, {})
    rows: Rows = []
    for name in WORKLOADS:
        of_workload = {tool: [run[name] for run in runs] for tool, runs in results.items()}
        rows += harness.rows_of(f"{name}, images/s", of_workload, digits=0)
    return rows
