"""LeRobot's own converter and loader. These run in its environment, which has no raydata."""

import itertools
import json
import shutil
import time
from pathlib import Path
from typing import Any

import torch  # first, so that its C++ library is loaded and not the system's older one

CAMERA = "observation.images.cam_high"
#: The episodes whose files the public sample has.
PRESENT = (1, 2)


def convert(sample: str, out: str, count: int) -> None:
    """A 3.0 dataset of `count` episodes, which are those of the 2.1 sample in turn."""
    import pyarrow as pa
    from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset
    from pyarrow import parquet

    source = Path(sample)
    root = Path(out)
    for folder in ("meta", "data/chunk-000", f"videos/chunk-000/{CAMERA}"):
        (root / folder).mkdir(parents=True)
    origins = list(itertools.islice(itertools.cycle(PRESENT), count))
    steps = 0
    for number, origin in enumerate(origins):
        old = f"episode_{origin:06}"
        new = f"episode_{number:06}"
        table = parquet.read_table(source / f"data/chunk-000/{old}.parquet")
        places = {"episode_index": [number] * len(table), "index": range(steps, steps + len(table))}
        for name, values in places.items():
            table = table.set_column(table.column_names.index(name), name, pa.array(values))
        parquet.write_table(table, root / f"data/chunk-000/{new}.parquet")
        videos = f"videos/chunk-000/{CAMERA}"
        shutil.copyfile(source / videos / f"{old}.mp4", root / videos / f"{new}.mp4")
        steps += len(table)
    for name in ("episodes.jsonl", "episodes_stats.jsonl"):
        rows = [*map(json.loads, (source / "meta" / name).read_text().splitlines())]
        lines = (
            json.dumps(rows[origin] | {"episode_index": n}) for n, origin in enumerate(origins)
        )
        (root / "meta" / name).write_text("\n".join(lines) + "\n")
    shutil.copyfile(source / "meta/tasks.jsonl", root / "meta/tasks.jsonl")
    info = json.loads((source / "meta/info.json").read_text())
    info |= {"total_episodes": count, "total_videos": count, "total_frames": steps}
    (root / "meta/info.json").write_text(json.dumps(info | {"splits": {"train": f"0:{count}"}}))
    convert_dataset("local/sample", root=root, push_to_hub=False)


def _dataset(root: str, deltas: dict[str, list[float]], **options: Any) -> Any:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return LeRobotDataset(
        "local/sample", root, delta_timestamps=deltas, return_uint8=True, **options
    )


def save_samples(root: str, deltas: dict[str, list[float]], indices: list[int], out: str) -> None:
    import numpy as np

    dataset = _dataset(root, deltas)
    batch = torch.utils.data.default_collate([dataset[index] for index in indices])
    np.savez(out, **{key: np.asarray(values) for key, values in batch.items()})


def rate(
    root: str,
    deltas: dict[str, list[float]],
    batch: int,
    backend: str,
    workers: int,
    seconds: float,
) -> dict[str, float]:
    """Samples a second, with frames covering and cropped to 224x224 as uint8."""
    from torch.utils.data import DataLoader, RandomSampler
    from torchvision.transforms import v2

    crop = v2.Compose([v2.Resize(224), v2.CenterCrop(224)])
    dataset = _dataset(root, deltas, image_transforms=crop, video_backend=backend)
    sampler = RandomSampler(dataset, num_samples=10**6)
    batches = iter(DataLoader(dataset, batch, sampler=sampler, num_workers=workers))
    for _ in range(2 * workers):
        next(batches)
    start = time.perf_counter()
    samples = 0
    while time.perf_counter() - start < seconds:  # in whole rounds, as workers deliver in turn
        samples += sum(len(next(batches)["action"]) for _ in range(workers))
    return {"rate": samples / (time.perf_counter() - start)}
