"""`preview` draws sound, depth and latents, and with `profile` follows a run's buckets."""

import json

import numpy as np
import pytest
import torch
from helpers import epoch, plain
from PIL import Image

import raydata
from raydata.cli import drawing
from raydata.cli.commands import preview, profile

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")


def drawn(batch, folder):
    notes = drawing.draw(batch, [], str(folder / "preview.png"), "PNG")
    return notes, np.asarray(Image.open(folder / "preview.png"))


def test_a_click_is_drawn_at_its_time_and_missing_sound_is_grey(tmp_path):
    audio = torch.zeros(1, 2, 8960)
    audio[0, 1, 2000:2002] = torch.tensor([0.5, -0.5])
    mask = torch.arange(8960)[None] < 6000
    notes, picture = drawn({"audio": audio, "audio_mask": mask}, tmp_path)
    top_row = picture[-48, :896]
    assert np.flatnonzero(top_row[:, 0] < 100).tolist() == [200]
    assert np.flatnonzero(top_row[:, 0] == 200).tolist() == list(range(600, 896))
    assert "peak is 0.5" in notes[0]


@pytest.mark.parametrize("shape", [(1, 8, 9), (1, 1, 8, 9), (1, 8, 9, 1), (1, 3, 8, 9)])
def test_depth_is_grey_between_its_readings(shape, tmp_path):
    depth = np.tile(np.array([0, 500, 1500] * 3, np.uint16), np.prod(shape) // 9).reshape(shape)
    notes, picture = drawn({"observation.depth": depth}, tmp_path)
    assert picture[-1, :3].tolist() == [[128, 0, 0], [0, 0, 0], [255, 255, 255]]
    assert "black at 500 to white at 1500; red where there is no reading" in notes[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_latents_are_drawn_and_named_by_their_own_type(dtype, tmp_path):
    latent = torch.zeros(1, 4, 2, 8, 8, dtype=dtype)
    latent[0, 0, 0] = latent[0, 2, 1] = 1
    notes, picture = drawn({"latent": latent}, tmp_path)
    assert (picture[-1, 0].tolist(), picture[-1, 100].tolist()) == ([255, 0, 0], [0, 0, 255])
    assert notes[0].startswith(f"latent: {str(dtype)[6:]} [1, 4, 2, 8, 8]")


@pytest.fixture
def config(tmp_path):
    (tmp_path / "raw").mkdir()
    for number in range(14):
        size = (32, 16) if number < 11 else (16, 32)
        Image.new("RGB", size, (number, 0, 0)).save(tmp_path / f"raw/{number}.png")
    buckets = [{"size": [16, 32]}, {"size": [32, 16], "batch_size": 3}, {"size": [16, 16]}]
    options = {"kind": "video", "index_paths": "raw", "images": True, "buckets": buckets}
    (tmp_path / "a.yaml").write_text(json.dumps(options))
    return str(tmp_path / "a.yaml")


def test_a_preview_finds_a_runs_step_of_a_bucket(config, tmp_path, monkeypatch, capsys):
    shown = []
    monkeypatch.setattr(drawing, "draw", lambda batch, *_: shown.append(batch) or [])
    options = {"store": str(tmp_path / "store"), "global_batch_size": 2, "num_actors": 0}
    preview(config, bucket=1, **options)
    batches = epoch(raydata.open(tmp_path / "store"), 2)
    step = [int(batch["bucket"][0]) for batch in batches].index(1)
    assert plain(shown) == plain([batches[step]])
    assert f"Step {step} has bucket 1" in capsys.readouterr().out
    with pytest.raises(raydata.ConfigError, match=r"No video is in a bucket 2.*\[0, 1\]"):
        preview(config, bucket=2, **options)
    preview(config, **options | {"global_batch_size": 64})
    assert len(shown) == 2


def test_a_profile_gives_each_buckets_steps(config, tmp_path, capsys):
    profile(config, out=str(tmp_path / "store"), global_batch_size=2, seconds=0.1, num_actors=0)
    said = capsys.readouterr().out
    assert "5 of 6 steps, with batches of 2" in said
    assert "1 of 6 steps, with batches of 3" in said
    assert "samples/s" in said
