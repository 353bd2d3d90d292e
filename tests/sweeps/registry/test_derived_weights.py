"""A model on derived columns never gets values from other weights than it was trained with."""

import shutil

import numpy as np
import pytest
import torch
from helpers import ingest
from sweep_cases import family, sweep

import raydata
from raydata.cli.demo.data import encode

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spare_decoder", "no_report_page")]

ENCODER = """
import os
from pathlib import Path


class Colours:
    def __init__(self):
        self.sign = int(Path(os.environ["WEIGHTS"], "sign.txt").read_text())

    def __call__(self, batch):
        return self.sign * (batch["video"].float().flatten(1, -2).mean(1) / 255 - 0.5)


def doubled(batch):
    return 2 * batch["colours"]


def mirrored(batch):
    return -Colours()(batch)


def quality(batch):
    return [int(Path(os.environ["WEIGHTS"], "quality.txt").read_text())] * len(batch["video"])
"""


class Head(torch.nn.Module):
    def __init__(self, data):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def forward(self, batch):
        return self.layer(batch["latent"])


def test_changed_weights_are_refused_and_moved_or_unread_ones_are_not(tmp_path, monkeypatch):
    videos = tmp_path / "videos"
    for label, channel in (("red", 0), ("blue", 2)):
        (videos / label).mkdir(parents=True)
        for number in range(12):
            frames = np.full((1, 16, 16, 3), 5 * number, np.uint8)
            frames[..., channel] = 230
            (videos / label / f"{number}.mp4").write_bytes(encode(frames))
    encoder = tmp_path / "encoder.py"
    encoder.write_text(ENCODER)
    weights = tmp_path / "weights"
    weights.mkdir()
    (weights / "sign.txt").write_text("1")
    (weights / "quality.txt").write_text("1")
    monkeypatch.setenv("WEIGHTS", str(weights))
    derive = {"quality": "quality", "colours": "Colours", "latent": "doubled"}
    derive = {name: f"{encoder}:{function}" for name, function in derive.items()}
    config = {"kind": "video", "index_paths": videos, "size": [8, 8], "clip_len": 1}
    config |= {"val_ratio": 0.25, "test_ratio": 0.3, "derive": derive, "keys": ["latent", "label"]}
    space = {"m": family(__name__, "Head", lr=0.3)}
    sweep(config, tmp_path / "out", space, epochs=6, global_batch_size=4, min_gate_samples=1)
    model = raydata.load_model("m@1", tmp_path / "out")

    def accuracy_of_predictions():
        rows = model.predict(videos).to_pylist()
        return np.mean([f"/{row['prediction']}/" in row["path"] for row in rows])

    def accuracy_on_a_store(**functions):
        store = ingest(config | {"derive": derive | functions}, tmp_path / "store")
        return raydata.evaluate(model, store, metrics="accuracy", num_actors=0)["accuracy"]

    assert accuracy_on_a_store(colours=f"{encoder}:mirrored") == 1
    (weights / "sign.txt").write_text("-1")
    moved = shutil.copytree(weights, tmp_path / "moved")
    for folder in (weights, moved):
        monkeypatch.setenv("WEIGHTS", str(folder))
        for score in (accuracy_of_predictions, accuracy_on_a_store):
            with pytest.raises(raydata.InputError, match=rf"{folder}/sign\.txt.*'colours'"):
                score()

    (weights / "sign.txt").write_text("1")
    (moved / "sign.txt").write_text("1")
    (moved / "quality.txt").write_text("2")
    assert accuracy_of_predictions() == accuracy_on_a_store() == 1
