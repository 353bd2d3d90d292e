import pickle

import numpy as np
import pytest
import torch
from footage import HEIGHT, WIDTH, damage, numbers_in, write_video
from helpers import epoch, ingest, plain

import raydata
from raydata.core.order.positions import BatchSlice, EpochSpec
from raydata.core.source import LoadStats

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spare_decoder")]

VIEW = {"type": "rgb", "shape": [HEIGHT, WIDTH, 3]}
SHAPE_META = {
    "obs": {"a": VIEW, "b": VIEW, "c": VIEW, "joints": {"type": "low_dim", "shape": [7]}},
    "action": {"shape": [5]},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for number in range(6):
        write_video(folder / "raw" / f"{number}.mp4", 20, seed=number)
    config = {"kind": "video", "index_paths": folder / "raw", "size": [HEIGHT, WIDTH]}
    return ingest(config | {"clip_len": 4}, folder / "store")


@pytest.mark.parametrize(
    ("options", "frames"),
    [
        ({}, [[6, 8, 11, 13]]),
        ({"frame_spacing": "stride"}, [[6, 8, 10, 12]]),
        ({"clips_per_video": 3}, [[0, 2, 5, 7], [6, 8, 11, 13], [12, 14, 17, 19]]),
        ({"frame_skip": 9, "frame_spacing": "stride", "on_short": "loop"}, [[0, 9, 18, 7]]),
        ({"frame_skip": 9, "frame_spacing": "stride", "on_short": "pad"}, [[0, 9, 18, 19]]),
    ],
)
def test_evaluation_clips_are_evenly_spaced(data, options, frames):
    batch = epoch(data.with_options(**options), len(frames), shuffle=False)[0]
    assert numbers_in(batch["video"]).tolist() == batch["frame_indices"].tolist() == frames
    assert batch["clip_index"].tolist() == list(range(len(frames)))
    assert batch.keys() == {"video", "path", "clip_index", "frame_indices"}
    assert batch["video"].dtype == torch.uint8


def test_training_clips_start_anywhere_that_fits(data):
    (batch,) = epoch(data.with_options(clips_per_video=30), 180)
    assert numbers_in(batch["video"]).tolist() == batch["frame_indices"].tolist()
    assert set(batch["frame_indices"][:, 0].tolist()) == set(range(13))


def test_options_that_the_store_was_not_vetted_for_are_refused(data):
    with pytest.raises(raydata.ConfigError, match="20 frames, and a clip spans 40"):
        data.with_options(clip_len=20, on_short="reject")
    with pytest.raises(raydata.ConfigError, match="without a new ingest"):
        data.with_options(val_ratio=0.5)


def views(data, padding):
    data = data.with_options(size=None, shape_meta=SHAPE_META, obs_padding=padding)
    (batch,) = epoch(data.with_options(clips_per_video=4), 24)
    return data, batch, torch.stack([batch["obs"][key] for key in "abc"], dim=1)


def test_a_repeated_view_is_decoded_and_shipped_once(data):
    data, batch, stacked = views(data, "same")
    assert (numbers_in(stacked) == batch["frame_indices"][:, None].numpy()).all()
    assert plain(batch["obs"]["joints"]) == plain(torch.zeros(24, 4, 7))
    assert plain(batch["action"]) == plain(torch.zeros(24, 4, 5))
    assert plain(batch["action_mask"]) == plain(torch.zeros(24, dtype=torch.bool))
    spec = EpochSpec(split="train", seed=0, global_batch_size=2, shuffle=True, drop_last=True)
    block = list(data.source(spec).samples(BatchSlice(0, 0, 0, 2), LoadStats()))
    assert len(pickle.dumps(block, protocol=5)) < 1.1 * 2 * 4 * HEIGHT * WIDTH * 3


def test_a_transform_may_change_one_repeated_view_in_place(data):
    def blank_a(sample, rng):
        sample["obs"]["a"][:] = 0
        return sample

    batch = epoch(data.with_options(size=None, shape_meta=SHAPE_META), 2, transform=blank_a)[0]
    assert not batch["obs"]["a"].any() and batch["obs"]["b"].any()


def test_none_padding_fills_one_random_view(data):
    _, batch, stacked = views(data, "none")
    filled = stacked.flatten(2).bool().any(2)
    assert filled.sum(1).eq(1).all() and filled.any(0).all()
    assert numbers_in(stacked[filled]).tolist() == batch["frame_indices"].tolist()


def test_random_padding_fills_the_other_views_with_other_clips(data):
    _, batch, stacked = views(data, "random")
    assert stacked.flatten(2).any(2).all()
    is_main = (numbers_in(stacked) == batch["frame_indices"][:, None].numpy()).all(2)
    assert is_main.any(1).all() and is_main.mean() < 0.6
    assert np.array_equal(views(data, "random")[2], stacked)


def test_clips_that_are_decoded_together_are_those_decoded_alone(tmp_path):
    write_video(tmp_path / "raw/whole.mp4", 90)
    damage(write_video(tmp_path / "raw/damaged.mp4", 90, seed=1))
    config = {"kind": "video", "index_paths": tmp_path / "raw", "size": [64, 96], "clip_len": 4}
    data = ingest(config | {"clips_per_video": 7, "max_bad_fraction": 1}, tmp_path / "store")
    together, alone = (
        torch.cat([batch["video"] for batch in epoch(data, size, shuffle=False)])
        for size in (14, 1)
    )
    assert 7 < len(alone) < 14
    assert torch.equal(together, alone)
