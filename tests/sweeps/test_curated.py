"""Sweeps and their models work on buckets, on views, and on derived columns alone."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import epoch, ingest
from sweep_cases import family, served, sweep

import raydata
from raydata.cli.demo.data import encode, write_episodes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spare_decoder", "no_report_page")]

ENCODER = """
def encode(batch):
    colours = batch[{key!r}].float().flatten(1, -2).mean(1) / 255
    return ({sign} * (colours - 0.5))[:, None].half()
"""
SPLITS = {"val_ratio": 0.25, "test_ratio": 0.3}
TRAINING = {"epochs": 6, "global_batch_size": 4, "min_gate_samples": 1}


class Colours(torch.nn.Module):
    """It reads latents if the batch has them, and otherwise the pixels."""

    def __init__(self, data):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def forward(self, batch):
        if "latent" in batch:
            assert "video" not in batch and batch["latent"].dtype == torch.float16
            return self.layer(batch["latent"][:, 0].float())
        return self.layer(batch["video"].float().flatten(1, -2).mean(1) / 255 - 0.5)


class Steering(torch.nn.Module):
    def __init__(self, data):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def forward(self, batch):
        return self.layer(batch["latent"][:, 0].float())


COLOURS = {"m": family(__name__, "Colours", lr=0.3)}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Red and blue ones, each wide or tall."""
    folder = tmp_path_factory.mktemp("videos")
    for label, channel in (("red", 0), ("blue", 2)):
        (folder / label).mkdir()
        for number in range(12):
            frames = np.full((2, 16, 32, 3) if number % 2 else (2, 32, 16, 3), 5 * number, np.uint8)
            frames[..., channel] = 230
            (folder / label / f"{number}.mp4").write_bytes(encode(frames))
    return {"kind": "video", "index_paths": folder, "size": [8, 8], "clip_len": 2, **SPLITS}


def assert_knows_colours(table):
    assert table.num_rows == 24
    assert all(f"/{row['prediction']}/" in row["path"] for row in table.to_pylist())


def test_a_sweep_on_buckets_scores_every_video_and_predicts_in_the_order_of_files(videos, tmp_path):
    data = videos | {"buckets": [{"size": [8, 16], "batch_size": 3}, {"size": [16, 8]}]}
    report = sweep(data, tmp_path, COLOURS, refit=True, gradient_accumulation_steps=2, **TRAINING)
    assert report["metrics"]["test"]["accuracy"] == 1
    assert report["scored"]["test"] == report["splits"]["test"]
    table = raydata.load_model("m@staging", tmp_path).predict(videos["index_paths"])
    assert_knows_colours(table)
    paths = table["path"].to_pylist()[:3]
    model = served(tmp_path, model_config={"roots": [str(videos["index_paths"])]})
    answer = model.predict(pd.DataFrame({"path": paths}))
    pd.testing.assert_frame_equal(answer, table[:3].to_pandas(), check_like=True, rtol=1e-5)
    with pytest.raises(raydata.ConfigError, match="bucket 0, 3, does not split over num_workers=2"):
        sweep(data, tmp_path, COLOURS, num_workers=2, **TRAINING)


def test_a_model_on_latents_keeps_its_own_function_to_predict_and_to_be_compared(videos, tmp_path):
    encoder = tmp_path / "encoder.py"
    out = tmp_path / "out"
    data = videos | {"derive": {"latent": f"{encoder}:encode"}, "keys": ["latent", "label"]}
    encoder.write_text(ENCODER.format(key="video", sign=1))
    assert sweep(data, out, COLOURS, **TRAINING)["metrics"]["test"]["accuracy"] == 1

    mirrored = tmp_path / "mirrored.py"
    mirrored.write_text(ENCODER.format(key="video", sign=-1))
    encoder.unlink()
    report = sweep(data | {"derive": {"latent": f"{mirrored}:encode"}}, out, COLOURS, **TRAINING)
    assert report["decision"]["holder_test"]["accuracy"] == 1
    model = raydata.load_model("m@1", out)
    assert_knows_colours(model.predict(videos["index_paths"]))
    assert raydata.evaluate(model, videos["index_paths"], metrics="accuracy") == {"accuracy": 1}


def test_a_view_from_python_is_swept_as_it_is(videos, tmp_path):
    data = ingest(videos, tmp_path / "store")
    wide = data.where("width == 32").with_options(size=[4, 4])
    report = sweep(wide, tmp_path / "out", COLOURS, refit=True, **TRAINING)
    assert report["splits"] == wide.splits and report["refit"] == {"samples": 12}
    model = raydata.load_model("m@staging", tmp_path / "out")
    assert model.data.config.size == (4, 4)
    assert_knows_colours(model.predict(videos["index_paths"]))
    with pytest.raises(raydata.ConfigError, match=r"does not ingest\. Remove `test_size`"):
        sweep(wide, tmp_path / "out", COLOURS, test_size=0.5)

    def latents(sign):
        names = {}
        exec(ENCODER.format(key="video", sign=sign), names)
        view = data.derive("latent", names["encode"], num_actors=0, progress=False)
        return view.with_options(keys=["latent", "label"])

    sweep(latents(1), tmp_path / "out", COLOURS, name="latents", **TRAINING)
    model = raydata.load_model("latents@1", tmp_path / "out")
    assert raydata.evaluate(model, latents(1), metrics="accuracy") == {"accuracy": 1}
    with pytest.raises(raydata.InputError, match="'latent' from another function"):
        raydata.evaluate(model, latents(-1))
    with pytest.raises(raydata.InputError, match="derived in Python, so new files lack it"):
        model.predict(videos["index_paths"])


def test_a_policy_on_the_latents_of_filtered_episodes_predicts_files_and_observations(tmp_path):
    (tmp_path / "encoder.py").write_text(ENCODER.format(key="observation.images.top", sign=1))
    path = write_episodes(str(tmp_path / "robot"), 10)
    data = {
        "kind": "episodes",
        "path": path,
        "size": [8, 8],
        "normalize": "mean_std",
        "filter": "episode_index != 3",
        "derive": {"latent": f"{tmp_path}/encoder.py:encode"},
        "keys": ["latent", "action"],
        **SPLITS,
    }
    space = {"m": family(__name__, "Steering")}
    report = sweep(data, tmp_path / "out", space, epochs=1, refit=True)
    (tmp_path / "encoder.py").unlink()
    store = raydata.open(report["store"])
    (batch,) = epoch(store, 999, split="test")
    model = raydata.load_model("m@staging", tmp_path / "out")
    wanted = store.unnormalize("action", model(batch))[0]
    predicted = model.predict(path).to_pandas().set_index(["episode_index", "frame_index"])
    assert 3 in predicted.index
    first = predicted["prediction"][int(batch["episode_index"][0]), 0]
    np.testing.assert_allclose(first, wanted, rtol=1e-4)
    np.testing.assert_allclose(model.act({"latent": batch["latent"][0]}), wanted, rtol=1e-4)
    with pytest.raises(raydata.InputError, match="reads 'latent'"):
        model.act({"observation.state": [0, 0]})
