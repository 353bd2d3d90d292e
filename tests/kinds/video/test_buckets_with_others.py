"""Buckets beside stills, views, derived columns and weights."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from bucket_cases import (
    BUCKETS,
    COUNTS,
    add_video,
    config_of,
    home_of,
    listed,
    loader_of,
    write_footage,
)
from footage import H264, numbers_in, write_video
from helpers import epoch, ingest, plain
from PIL import Image
from sweep_cases import family, sweep

import raydata
from raydata.core.cluster.isolation import sharing_child

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module", autouse=True)
def one_decoder():
    with sharing_child():
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buckets")
    return ingest(config_of(write_footage(folder)), folder / "store")


def pooled(batch):
    return batch["video"][:, ::2, ::4, ::4].to(torch.float16)


def weighted(data, weights):
    paths = data.samples()["path"].to_pylist()
    table = {"path": paths, "weight": [weights[home_of(path)] for path in paths]}
    return data.join(table).with_options(weight_column="weight")


def write_stills_and_videos(tmp_path):
    for number in range(4):
        write_video(tmp_path / f"raw/{number}.mp4", 12, seed=number)
        size = (60, 40) if number % 2 else (40, 60)
        Image.new("RGB", size, (50 * number, 0, 0)).save(tmp_path / f"raw/still{number}.png")


def test_videos_never_become_stills_unasked(tmp_path):
    write_stills_and_videos(tmp_path)
    config = config_of(tmp_path / "raw", buckets=[{"size": [16, 24]}], images=True, fps=10)
    with pytest.raises(raydata.ConfigError, match="one frame by default"):
        ingest(config, tmp_path / "store")
    buckets = [{"size": [16, 24], "clip_len": 4}, {"size": [16, 24], "batch_size": 4}]
    data = ingest(config | {"buckets": buckets}, tmp_path / "store")
    with pytest.raises(raydata.ConfigError, match=r"Bucket 0 .* too few for its batch of 8"):
        loader_of(data, 8)
    batches = epoch(data.with_options(clips_per_read=4), 4)
    assert max(len(set(batch["path"])) for batch in batches if batch["bucket"][0] == 1) > 1


def test_stills_and_videos_come_in_buckets_of_their_own(tmp_path):
    write_stills_and_videos(tmp_path)
    buckets = [{"size": [16, 24], "clip_len": 4}, {"size": [16, 24]}, {"size": [24, 16]}]
    config = config_of(tmp_path / "raw", buckets=buckets, images=True, fps=10)
    batches = epoch(ingest(config, tmp_path / "store"), 2)
    shapes = Counter((batch["path"][0][-3:], *batch["video"].shape[1:4]) for batch in batches)
    assert shapes == {("mp4", 4, 16, 24): 2, ("png", 1, 16, 24): 1, ("png", 1, 24, 16): 1}
    for batch in batches:
        for path, clip in zip(batch["path"], batch["video"], strict=True):
            assert path.endswith("mp4") or (clip[..., 0] == 50 * int(path[-5])).all()


def test_a_view_has_the_buckets_of_its_own_samples(data):
    view = data.where("width == 96")
    batches = epoch(view, 4, shuffle=False)
    assert Counter(bucket for batch in batches for bucket in batch["bucket"].tolist()) == {
        0: COUNTS["wide"],
        1: COUNTS["wide-short"],
    }
    assert all(home_of(batch["path"][-1]) == batch["bucket"][0] for batch in batches)


def test_latents_come_in_the_shape_of_their_bucket(data):
    latents = data.derive("latent", pooled, num_actors=0, progress=False)
    only = latents.with_options(keys=["latent", "path"])
    by_path = {}
    for batch in epoch(data, 4, shuffle=False):
        by_path |= zip(batch["path"], pooled(batch), strict=True)
    batches = epoch(only, 2)
    assert [batch["path"] for batch in batches] == [batch["path"] for batch in epoch(data, 2)]
    for batch in batches:
        assert batch.keys() == {"latent", "path", "bucket"}
        assert torch.equal(batch["latent"], torch.stack([by_path[path] for path in batch["path"]]))
    assert plain(epoch(only, 2, num_actors=2)) == plain(batches)
    with pytest.raises(raydata.ConfigError, match=r"Bucket 3 .* 2 samples.*'latent' has arrays"):
        loader_of(only, 4)


def test_a_bucket_has_its_share_of_the_weight(data):
    loader = loader_of(weighted(data, [1, 0, 3, 15, 0]), 1)
    rows = [row for number in range(2) for rows in listed(loader, number) for row in rows]
    assert all(home_of(row["path"]) == row["bucket"] for row in rows)
    counts = np.bincount([row["bucket"] for row in rows], minlength=len(BUCKETS))
    assert np.allclose(counts, [11, 0, 21, 30, 0], atol=1)
    assert counts[1] == counts[4] == 0


def test_a_weighted_bucket_is_not_rounded_down_in_every_epoch(data):
    loader = loader_of(weighted(data, [1, 0, 3, 15, 0]), 4)
    turns = [loader.source.turn_at(number, step) for number in range(900) for step in range(6)]
    counts = np.bincount([turn.bucket for turn in turns], minlength=len(BUCKETS))
    # Rounded down, the buckets' 6, 10 and 15 samples would always be 1, 2 and 3 steps.
    assert np.allclose(counts / counts.sum(), np.array([6, 0, 10, 15, 0]) / 31, atol=0.008)
    assert [len(batch["video"]) for _ in range(4) for batch in loader] == [4] * 24


def test_a_loader_says_which_buckets_join(data):
    with pytest.warns(UserWarning, match=r"Bucket \d .* too few .* so they come in bucket \d"):
        loader_of(data, 12)


@pytest.mark.parametrize("options", [{"weight_column": "brightness"}, {"keys": ["brightness"]}])
def test_a_run_on_derived_columns_goes_on_after_its_version_was_pruned(tmp_path, options):
    config = config_of(write_footage(tmp_path), derive={"brightness": "brightness"}, **options)
    with loader_of(ingest(config, tmp_path / "store")) as loader:
        loader.seek(0, 5)
        state = loader.state_dict()
    for number in range(50, 54):
        add_video(tmp_path, "square", number)
    with loader_of(ingest(config, tmp_path / "store", prune=True)) as loader:
        loader.load_state_dict(state, on_change="continue")
        assert loader.place == (0, 5)
        assert len(list(loader)) == loader.steps_in(0) - 5 >= 10


def test_frame_times_give_the_frames_that_are_shown_then(tmp_path):
    write_video(tmp_path / "raw/a.mp4", 40)
    config = {"kind": "video", "index_paths": tmp_path / "raw", "size": [64, 96]}
    data = ingest(config, tmp_path / "store")
    data = data.with_options(frame_times=[-1, -0.2, 0], clips_per_video=40)
    (batch,) = epoch(data, 40)
    numbers = numbers_in(batch["video"])
    assert (numbers - numbers[:, :1] == [0, 20, 25]).all()
    assert numbers.min() <= 1 and numbers.max() >= 37


@pytest.mark.slow
def test_a_sweep_trains_on_buckets_and_predicts_in_the_order_of_its_input(tmp_path):
    paths = []
    for seed, split in enumerate(["train", "train", "val", "test"]):
        for name, size in {"tall": "48:80", "wide": "80:48"}.items():
            path = tmp_path / f"raw/{split}/{name}/{seed}.mp4"
            paths.append(str(write_video(path, 12, f"{H264} -vf scale={size},setsar=1", seed)))
    buckets = [BUCKETS[0] | {"batch_size": 4}, BUCKETS[2] | {"batch_size": 2}]
    config = config_of(tmp_path / "raw", buckets=buckets, clips_per_video=2)
    models = {"one": family("raydata.models", "ClipClassifier", lr=0.01)}
    sweep(config, tmp_path / "out", models, epochs=1, num_workers=0, min_gate_samples=1)
    model = raydata.load_model("m@staging", tmp_path / "out")

    def predicted(some):
        index = pa.table({"path": some})
        pq.write_table(index, tmp_path / "index.parquet")
        raydata.predict(model, tmp_path / "index.parquet", tmp_path / "p.parquet", num_actors=0)
        return pq.read_table(tmp_path / "p.parquet").to_pylist()

    rows = predicted(paths)
    assert [row["path"] for row in rows] == paths
    assert [rows[0], rows[-1]] == predicted(paths[:1]) + predicted(paths[-1:])
