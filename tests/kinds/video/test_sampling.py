"""Clips by time and by segments, crops and flips, and several clips from one read."""

import numpy as np
import pytest
import torch
from footage import H264, HEIGHT, WIDTH, decode_all, ffmpeg, numbers_in, write_video
from helpers import cli, epoch, ingest, plain
from PIL import Image

import raydata
from raydata.media.config import Augment
from raydata.media.crops import Box, Crop
from raydata.media.decode import decode_clip
from raydata.media.probe import probe

pytestmark = pytest.mark.usefixtures("spare_decoder")

SIZE = (HEIGHT, WIDTH)
LUMA = [0.299, 0.587, 0.114]
AUGMENT = {"random_resized_crop": True, "flip": 0.5}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampling")
    for number in range(3):
        write_video(folder / f"{number}.mp4", 100, seed=number)
    return {"kind": "video", "index_paths": folder, "size": SIZE, "clip_len": 4}


@pytest.fixture(scope="module")
def data(config, tmp_path_factory):
    return ingest(config, tmp_path_factory.mktemp("store"))


@pytest.mark.parametrize(
    ("options", "frames"),
    [
        ({"fps": 5}, [[40, 45, 50, 55]]),
        ({"fps": 50}, [[49, 49, 50, 50]]),
        ({"fps": 10, "clips_per_video": 2}, [[0, 2, 5, 7], [90, 92, 95, 97]]),
        ({"fps": 0.625, "on_short": "loop"}, [[0, 40, 80, 20]]),
        ({"fps": 0.625, "on_short": "pad"}, [[0, 40, 80, 99]]),
        ({"frame_spacing": "segments"}, [[12, 37, 62, 87]]),
        ({"frame_spacing": "segments", "clips_per_video": 2}, [[6, 31, 56, 81], [18, 43, 68, 93]]),
    ],
)
def test_evaluation_clips(data, options, frames):
    batch = epoch(data.with_options(**options), len(frames), shuffle=False)[0]
    assert numbers_in(batch["video"]).tolist() == batch["frame_indices"].tolist() == frames


def test_training_takes_any_frame_of_each_segment(data):
    options = {"frame_spacing": "segments", "clip_len": 20, "clips_per_video": 20, "size": [8, 8]}
    (batch,) = epoch(data.with_options(**options), 60)
    assert (batch["frame_indices"] // 5 == torch.arange(20)).all()
    assert len(batch["frame_indices"].unique()) == 100


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_at_a_variable_rate_a_clip_shows_what_ffmpegs_fps_filter_does(name, tmp_path):
    uneven = f"{H264} -vf select=lt(n\\,30)+not(mod(n\\,9)) -fps_mode vfr"
    path = write_video(tmp_path / name, 100, uneven)
    config = {"kind": "video", "index_paths": path, "size": SIZE, "clip_len": 24, "fps": 7}
    data = ingest(config | {"clips_per_video": 2}, tmp_path / "store")
    true = numbers_in(decode_all(path, SIZE, "fps=7:round=up"))[:24]
    assert numbers_in(epoch(data, 1, shuffle=False)[0]["video"][0]).tolist() == true.tolist()
    with pytest.raises(raydata.ConfigError, match="as short as"):
        data.with_options(fps=2, on_short="reject")


def test_half_of_an_ntsc_rate_is_every_other_frame_from_any_start(tmp_path):
    path = write_video(tmp_path / "a.mkv", 60, f"{H264} -vf setpts=N*1001/30000/TB -r 30000/1001")
    config = {"kind": "video", "index_paths": path, "size": [8, 8], "clip_len": 8, "fps": 14.985}
    (batch,) = epoch(ingest(config | {"clips_per_video": 200}, tmp_path / "store"), 200)
    assert batch["frame_indices"].diff().unique().tolist() == [2]
    assert len(batch["frame_indices"][:, 0].unique()) > 38


@pytest.mark.parametrize("size", [(256, 340), (720, 200)])
def test_boxes_are_distributed_as_torchvisions(size):
    from torchvision.transforms import RandomResizedCrop

    torch.manual_seed(0)
    augment = Augment(random_resized_crop=True)
    picture = torch.empty(3, *size)
    theirs = [
        RandomResizedCrop.get_params(picture, augment.scale, augment.ratio) for _ in range(2000)
    ]
    ours = [augment.draw(size, bits).box for bits in range(2000)]
    deciles = np.linspace(0.1, 0.9, 9)
    mine, true = (
        np.quantile(boxes, deciles, axis=0) for boxes in (ours, np.divide(theirs, size * 2))
    )
    assert np.abs(mine - true).max() < 0.035


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
@pytest.mark.parametrize("flip", [False, True])
def test_a_box_is_what_ffmpeg_crops_and_scales(rotation, flip, config, tmp_path):
    path = tmp_path / "turned.mp4"
    ffmpeg(
        "-display_rotation",
        str(rotation),
        "-i",
        config["index_paths"] / "0.mp4",
        "-c",
        "copy",
        path,
    )
    index = probe(str(path), None)
    (height, width) = index.shown_size
    frames = np.array([3, 40])
    crop = Crop(Box(20 / height, 8 / width, 40 / height, 48 / width), flip=flip)
    ours, _ = decode_clip(str(path), index, frames, (56, 56), [crop])
    filters = "crop=48:40:8:20,scale=56:56:flags=bilinear" + (",hflip" if flip else "")
    gaps = ours.astype(int) - decode_all(path, (56, 56), filters)[frames]
    assert np.abs(gaps @ LUMA).mean() < 1  # the program spreads colours otherwise


def test_one_draw_holds_for_a_clip_and_only_training_is_augmented(tmp_path):
    still = f"{H264} -qp 0 -vf trim=end_frame=1,loop=29:1"
    path = write_video(tmp_path / "a.mp4", 30, still)
    config = {"kind": "video", "index_paths": path, "size": [32, 32], "clip_len": 4}
    data = ingest(config | {"clips_per_video": 40, "min_file_bytes": 0}, tmp_path / "store")
    augmented = data.with_options(augment=AUGMENT)
    (batch,) = epoch(augmented, 40)
    (usual,) = epoch(data, 40)
    assert (batch["video"] == batch["video"][:, :1]).all()
    assert len(batch["video"].unique(dim=0)) == 40
    assert torch.equal(batch["frame_indices"], usual["frame_indices"])
    assert plain(epoch(augmented, 40, shuffle=False)) == plain(epoch(data, 40, shuffle=False))
    (flipped,) = epoch(data.with_options(augment={"flip": 0.5}), 40)
    mirrored = (flipped["video"] == usual["video"].flip(3)).flatten(1).all(1)
    assert 10 < mirrored.sum() < 30
    assert torch.equal(flipped["video"][~mirrored], usual["video"][~mirrored])


def test_three_crops_are_the_left_the_centre_and_the_right(data):
    square = data.with_options(size=[64, 64], crops_per_clip=3, clips_per_video=2)
    batch = epoch(square, 6, shuffle=False)[0]
    whole = epoch(data.with_options(clips_per_video=2), 2, shuffle=False)[0]["video"]
    true = [clip[:, :, left : left + 64] for clip in whole for left in (0, 16, 32)]
    assert torch.equal(batch["video"], torch.stack(true))
    assert batch["clip_index"].tolist() == [0, 0, 0, 1, 1, 1]
    assert batch["crop_index"].tolist() == [0, 1, 2] * 2
    assert len(epoch(square, 6)) == 1


def test_a_transform_can_get_uncropped_frames(data):
    def right_edge(sample, rng):
        return sample | {
            "shape": np.array(sample["video"].shape),
            "video": sample["video"][:, :, -8:],
        }

    (batch,) = epoch(data.with_options(size=[64, 16], crop=False), 3, transform=right_edge)
    assert batch["shape"].tolist() == [[4, HEIGHT, WIDTH, 3]] * 3
    assert torch.equal(batch["video"], epoch(data, 3)[0]["video"][:, :, :, -8:])


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["raw", "compact"])
def test_both_caches_keep_the_whole_frame_for_crops(cache, config, tmp_path):
    options = {"size": [32, 32], "augment": AUGMENT, "crops_per_clip": 3, "cache": cache}
    soft = ingest(config | options, tmp_path)
    assert any("`cache_size`" in warning for warning in soft.report["warnings"])
    sharp = ingest(config | options | {"cache_size": [64, 64]}, tmp_path)
    cases = [(sharp, True, 4), (sharp, False, 4), (soft, True, 14), (soft, False, 3)]
    cases += [(soft.with_options(augment=None, crops_per_clip=1, crop=False), True, 3)]
    for cached, shuffle, limit in cases:
        ours = epoch(cached, 3, shuffle=shuffle)[0]
        true = epoch(cached.with_options(cache="none"), 3, shuffle=shuffle)[0]
        assert plain(ours | {"video": 0}) == plain(true | {"video": 0})
        gap = np.abs((ours["video"].double() - true["video"]).numpy() @ LUMA).mean()
        assert gap == 0 if (cache, limit) == ("raw", 3) else gap < limit
    with pytest.raises(raydata.ConfigError, match="cache for this size, crop"):
        ingest(config | {"cache": cache}, tmp_path).with_options(augment=AUGMENT)


def test_clips_of_one_read_are_random_and_are_those_decoded_alone(data):
    together = data.with_options(clips_per_read=4, clips_per_video=7, augment=AUGMENT)
    batches = epoch(together, 8)
    paths = [path for batch in batches for path in batch["path"]]
    assert all(len(set(paths[at : at + 4])) == 1 for at in range(0, 24, 4))
    assert [paths.count(path) for path in set(paths)] == [8] * 3
    assert len(batches[0]["frame_indices"][:4].unique(dim=0)) > 2
    alone = torch.cat([batch["video"] for batch in epoch(together, 1)])
    assert torch.equal(torch.cat([batch["video"] for batch in batches]), alone)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fps": 5, "frame_spacing": "segments"}, "either `fps`"),
        ({"crop": False, "augment": AUGMENT}, "`crop: false` cannot go with"),
        ({"augment": {"flip": True}}, "write 0.5"),
        ({"augment": {"scale": [0.5, 1]}}, "needs `random_resized_crop"),
        ({"cache": "raw", "cache_size": [8, 8]}, "smaller than"),
        ({"keep_columns": ["label"]}, "my_label: label"),
        ({"path_template": "{id!r}.mp4"}, "only pad"),
        ({"path_template": "{id.mp4"}, "path_template"),
    ],
)
def test_options_that_cannot_hold_are_refused(config, options, message):
    with pytest.raises(raydata.ConfigError, match=message):
        raydata.VideoConfig(**config | options)


@pytest.mark.slow
def test_preview_draws_the_pixels_that_the_model_gets(config, data, tmp_path):
    text = f"kind: video\nindex_paths: {config['index_paths']}\nsize: [64, 96]\nclip_len: 4\n"
    (tmp_path / "a.yaml").write_text(text + "augment: {random_resized_crop: true}")
    (tmp_path / "mine.py").write_text(
        "def first(s, rng):\n    return s | {'video': ~s['video'].transpose(3, 0, 1, 2)}"
    )
    done = cli("preview", "a.yaml", "--num-actors=0", "--transform=mine.py:first", cwd=tmp_path)
    assert "video: uint8 [3, 3, 4, 64, 96]" in done.stdout, done.stderr
    (batch,) = epoch(data.with_options(augment={"random_resized_crop": True}), 3)
    picture = np.asarray(Image.open(tmp_path / "preview.png"))
    assert np.array_equal(picture[-HEIGHT:, :WIDTH], ~batch["video"][2, 0].numpy())
