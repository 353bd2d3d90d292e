"""Views are sources like any other, and models train on their derived columns."""

from collections import Counter

import numpy as np
import pytest
import torch
from helpers import epoch, ingest, plain
from sweep_cases import family, sweep

import raydata
from raydata.cli.demo.data import write_episodes, write_videos
from raydata.kinds.mixing.view import MixObjective
from raydata.kinds.video.view import VideoObjective
from raydata.models import BehaviourCloning, ColumnProbe
from raydata.tasks.supervised import count_classes

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")


def movement(batch):
    """How far the bright pixels move, down and to the right."""
    bright = torch.as_tensor(batch["video"]).amax(dim=-1) > 120
    places = torch.stack(torch.meshgrid(*map(torch.arange, bright.shape[2:]), indexing="ij"))
    centres = (bright[:, :, None] * places).sum(dim=(3, 4)) / bright.sum(dim=(2, 3))[..., None]
    return (centres[:, -1] - centres[:, 0]).half()


def brightest(batch):
    return torch.as_tensor(batch["observation.images.top"]).float().amax(dim=(1, 2))


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("curated")
    write_videos(str(folder / "videos"), per_class=4)
    return {
        "kind": "video",
        "index_paths": str(folder / "videos"),
        "size": [18, 24],
        "clip_len": 2,
        "frame_skip": 8,
    }


@pytest.fixture(scope="module")
def videos(config, tmp_path_factory):
    data = ingest(config, tmp_path_factory.mktemp("store"))
    paths = data.samples()["path"].to_pylist()
    weights = [3.0 if "/left/" in path else 1.0 for path in paths]
    scored = data.join({"path": paths, "weight": weights}, on="path")
    return scored.derive("movement", movement, num_actors=0)


def test_a_stored_mix_of_views_keeps_their_members_weights_and_columns(videos, tmp_path):
    latents = videos.with_options(keys=["movement", "label", "path"])
    sources = {
        "across": latents.where("label in ['left', 'right']").with_options(weight_column="weight"),
        "up": latents.where("label == 'up'"),
    }
    options = {"weights": {"across": 1, "up": 1}, "epoch_samples": 64}
    data = raydata.open(ingest({"kind": "mix", "sources": sources, **options}, tmp_path).uri)
    assert not list(data.problems())
    batches = epoch(data, 8)
    assert plain(batches) == plain(epoch(raydata.mix(sources, **options), 8))
    assert batches[0].keys() == {"movement", "label", "path", "source"}
    labels = Counter(videos.classes[label] for batch in batches for label in batch["label"])
    assert labels == {"left": 24, "right": 8, "up": 32}


def test_classes_are_not_balanced_twice(videos):
    weighted = videos.with_options(weight_column="weight")
    assert count_classes(VideoObjective(weighted)).tolist() == [4, 4, 4, 4]
    assert count_classes(VideoObjective(weighted), as_drawn=True).tolist() == [4, 12, 4, 4]
    with pytest.raises(raydata.ConfigError, match="`by_class` and `weight_column`"):
        raydata.mix({"videos": weighted}, by_class=True)


def test_samples_without_an_optional_label_are_not_in_the_loss(videos):
    sources = {
        "labelled": videos.with_options(keys=["movement", "label"]),
        "bare": videos.with_options(keys=["movement"]),
    }
    data = raydata.mix(sources, optional=["label"])
    batch = epoch(data, 8)[0]
    scores = ColumnProbe(data.lead)(batch)
    rows = torch.tensor([source == "labelled" for source in batch["source"]])
    expected = torch.nn.functional.cross_entropy(
        scores[rows], batch["label"][rows], reduction="none"
    )
    assert len(expected) == 4
    torch.testing.assert_close(MixObjective(data).loss(scores, batch), expected)


def test_the_policy_reads_a_derived_column_in_place_of_a_camera(tmp_path):
    data = ingest(
        {"kind": "episodes", "path": write_episodes(str(tmp_path / "robot"), 2)}, tmp_path / "store"
    )
    data = data.derive("colour", brightest, num_actors=0).with_options(keys=["colour", "action"])
    model = BehaviourCloning(data, width=8)
    batch = epoch(data, 4)[0]
    assert model.inputs == ["colour"]
    assert not np.allclose(
        model(batch).detach(), model(batch | {"colour": 0 * batch["colour"]}).detach()
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_sweep_learns_from_a_derived_column_alone(config, is_mixed, tmp_path):
    derived = {
        "derive": {"movement": {"function": f"{__file__}:movement"}},
        "keys": ["movement", "label"],
    }
    space = {"probe": family("raydata.models", "ColumnProbe", lr=0.1)}
    data = config | derived | {"val_ratio": 0.2, "test_ratio": 0.2}
    if is_mixed:
        data = {"kind": "mix", "sources": {"clips": data}, "by_class": True}
    sweep(data, tmp_path, space, epochs=10, global_batch_size=4)
    model = raydata.load_model("m@staging", tmp_path)
    answer = model.predict(config["index_paths"] + "/left")
    assert answer["prediction"].to_pylist() == ["left"] * 4
