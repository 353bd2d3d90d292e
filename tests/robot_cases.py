"""Small robot datasets whose values say where they are, and ways to read them back."""

import io
import json

import h5py
import numpy as np
import yaml
from helpers import epoch, ingest
from PIL import Image
from tfrecord_files import write_records

from raydata.cli.first_config import write_config

STEPS = 4


def actions_of(episode, steps=STEPS):
    """The first dimension is `10 * episode + step`."""
    return np.stack([10.0 * episode + np.arange(steps), np.ones(steps)], 1).astype(np.float32)


def frames_of(episode, steps=STEPS):
    """Red at 5 times the action, with no blue."""
    frames = np.zeros((steps, 16, 16, 3), np.uint8)
    frames[..., 0] = 5 * actions_of(episode, steps)[:, :1, None]
    frames[..., 1] = 60
    return frames


def encoded(picture, encoding="JPEG", **options):
    file = io.BytesIO()
    Image.fromarray(picture).save(file, encoding, **options)
    return file.getvalue()


def write_demos(path, more=lambda group, episode: None, episodes=range(3), **masks):
    """In robomimic's layout, with a demo for each of `episodes`. `more` adds to each."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for number, episode in enumerate(episodes):
            group = file.create_group(f"data/demo_{number}")
            group.attrs["num_samples"] = STEPS
            group["actions"] = actions_of(episode)
            more(group, episode)
        for name, numbers in masks.items():
            file[f"mask/{name}"] = np.array([f"demo_{number}" for number in numbers], "S")
    return path


def tensor(dtype, *dimensions):
    return {"tensor": {"dtype": dtype, "shape": {"dimensions": [*map(str, dimensions)]}}}


def write_steps(root, features, episodes, name="toy-train.tfrecord-00000-of-00001", **split):
    """RLDS with one shard. `features` and each of `episodes` are by the keys of a step."""
    rows = [{f"steps/{key}": values for key, values in steps.items()} for steps in episodes]
    write_records(root / name, rows)
    steps = {"sequence": {"feature": {"featuresDict": {"features": features}}}}
    schema = {"featuresDict": {"features": {"steps": steps}}}
    (root / "features.json").write_text(json.dumps(schema))
    splits = [{"name": "train", "shardLengths": [str(len(rows))], **split}]
    (root / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": splits}))
    return root


def stored(path, out, **options):
    return ingest({"kind": "episodes", "path": path, **options}, out)


def whole(data, split="train"):
    return epoch(data, data.splits[split], split=split, shuffle=False)[0]


def rejected(data):
    return {item["source"]: item["reason"] for item in data.report["rejected"]}


def from_init(path, folder):
    """The config that `raydata init` writes, and its store."""
    write_config(str(path), str(folder / "raydata.yaml"))
    config = yaml.safe_load((folder / "raydata.yaml").read_text())
    return config, ingest(folder / "raydata.yaml", folder / "first-store")
