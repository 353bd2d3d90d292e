"""Steps, offsets, statistics and bad episodes, on generated LeRobot datasets."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from footage import HEIGHT, WIDTH, damage, numbers_in
from helpers import cli, epoch, ingest, plain
from pyarrow import parquet
from robots import (
    FRONT,
    LENGTHS,
    TASKS,
    WRIST,
    numbers_of,
    rows_of,
    state_of,
    write_frames,
    write_lerobot,
)

import raydata
from raydata.kinds.episodes import statistics

pytestmark = pytest.mark.usefixtures("spare_decoder")

STEPS = sum(LENGTHS)
OFFSETS = {"offsets": {FRONT: [-2, 0], "action": [0, 1, 5]}, "delta_timestamps": {WRIST: [0.3]}}


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    return {v: write_lerobot(tmp_path_factory.mktemp("robot") / v, v) for v in ("v2.1", "v3.0")}


def config_of(root, **options):
    return {"kind": "episodes", "path": root, **options}


def copy_of(root, tmp_path):
    return shutil.copytree(root, tmp_path / "raw")


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_each_key_has_its_own_offsets_clamped_to_the_episode(version, roots, tmp_path):
    data = ingest(config_of(roots[version], **OFFSETS), tmp_path)
    assert (data.report["warnings"], data.report["rejected"]) == ([], [])
    (batch,) = epoch(data, STEPS)
    episodes = batch["episode_index"].numpy()[:, None]
    steps = batch["frame_index"].numpy()[:, None]
    assert sorted(40 * episodes.ravel() + steps.ravel()) == numbers_of(0, 1, 2, 3)

    def at(*offsets):
        clamped = np.clip(steps + offsets, 0, np.take(LENGTHS, episodes) - 1)
        return clamped, (clamped != steps + offsets).tolist()

    for key, offsets, scale in ((FRONT, (-2, 0), 1), (WRIST, (3,), 2)):
        clamped, is_pad = at(*offsets)
        assert batch[key].shape == (STEPS, len(offsets), scale * HEIGHT, scale * WIDTH, 3)
        assert np.array_equal(
            numbers_in(batch[key][:, :, ::scale, ::scale]), 40 * episodes + clamped
        )
        assert batch[f"{key}_is_pad"].tolist() == is_pad
    clamped, is_pad = at(0, 1, 5)
    assert np.array_equal(batch["action"], -state_of(episodes, clamped)[..., :2].astype(np.float32))
    assert batch["action_is_pad"].tolist() == is_pad
    assert np.allclose(batch["observation.state"], state_of(episodes, steps)[:, 0])
    assert batch["task"] == [TASKS[episode % 2] for episode in episodes.ravel()]
    assert batch["timestamp"].shape == (STEPS,) and "observation.state_is_pad" not in batch


@pytest.mark.parametrize("scaling", ["mean_std", "min_max", "quantile"])
def test_statistics_are_of_train_alone_survive_a_constant_and_can_be_undone(
    scaling, roots, tmp_path
):
    options = {"val_ratio": 0.5, "normalize": scaling, "keys": ["observation.state", "timestamp"]}
    ingest(config_of(roots["v3.0"], **options), tmp_path)
    data = raydata.open(tmp_path)
    key = "observation.state"
    train, val = (epoch(data, STEPS, split=s, shuffle=False)[0] for s in ("train", "val"))
    assert not set(train["episode_index"].tolist()) & set(val["episode_index"].tolist())
    true = state_of(train["episode_index"].numpy(), train["frame_index"].numpy())
    if scaling == "mean_std":
        offset = true.mean(0)
        scale = true.std(0)
    else:
        low, high = np.quantile(true, [0, 1] if scaling == "min_max" else [0.01, 0.99], axis=0)
        offset = (low + high) / 2
        scale = (high - low) / 2
    for batch in (train, val):
        true = state_of(batch["episode_index"].numpy(), batch["frame_index"].numpy())
        assert np.allclose(batch[key][:, :2], (true - offset)[:, :2] / scale[:2], atol=1e-4)
        assert batch[key][:, 2].abs().max() < 1e-6 and batch[key].dtype == torch.float32
        assert np.allclose(data.unnormalize(key, batch[key]), true, atol=1e-3)
        assert np.allclose(data.normalize(key, true), batch[key], atol=1e-4)
    assert np.allclose(train["timestamp"], train["frame_index"] * 0.113)


def test_statistics_are_numpys_however_the_steps_are_cut():
    rng = np.random.default_rng(0)
    values = rng.normal(1e6, 0.5, (500, 2, 3))
    values[rng.random(values.shape) < 0.05] = np.nan
    parts = np.split(values, np.sort(rng.choice(np.arange(1, 500), 20, replace=False)))
    fitted = statistics.fit(({"x": part} for part in parts), {"x": [2, 3]}, 500)
    for name, oracle in (("mean", np.nanmean), ("std", np.nanstd), ("max", np.nanmax)):
        assert np.allclose(fitted["x"][name], oracle(values, axis=0), rtol=1e-8)


def reasons(data):
    return {item["source"]: item["reason"] for item in data.report["rejected"]}


def test_bad_episodes_are_rejected_by_name(roots, tmp_path):
    root = copy_of(roots["v2.1"], tmp_path)
    (root / f"videos/chunk-000/{WRIST}/episode_000000.mp4").unlink()
    write_frames(root / f"videos/chunk-000/{FRONT}/episode_000001.mp4", range(19), FRONT)
    parquet.write_table(rows_of(2).slice(1), root / "data/chunk-000/episode_000002.parquet")
    with pytest.raises(raydata.RunError, match="3 of 4 inputs"):
        ingest(config_of(root), tmp_path / "store")
    data = ingest(config_of(root, max_bad_fraction=1), tmp_path / "store")
    told = reasons(data)
    assert told["episode 0"].startswith("missing: there is no video")
    assert told["episode 1"].startswith("too short: it has 20 steps, and 19 frames")
    assert told["episode 2"] == "disagrees: it has 8 rows, and the metadata says 9"
    assert data.splits == {"train": 15} and raydata.verify(data.uri) == []
    assert (
        reasons(ingest(config_of(root, episodes=[0, 3], drop_keys=WRIST), tmp_path / "store")) == {}
    )


def test_in_a_joined_file_a_lost_frame_costs_only_its_episode(roots, tmp_path):
    root = copy_of(roots["v3.0"], tmp_path)
    numbers = numbers_of(1, 2, 3)
    numbers.remove(88)
    gap = "-vf setpts=N+gte(N\\,28) -fps_mode vfr"
    write_frames(root / f"videos/{WRIST}/chunk-000/file-001.mp4", numbers, WRIST, gap)
    data = ingest(config_of(root, size=[HEIGHT, WIDTH], max_bad_fraction=0.5), tmp_path / "store")
    assert list(reasons(data)) == ["episode 2"]
    (batch,) = epoch(data, STEPS, shuffle=False)
    assert numbers_in(batch[WRIST]).tolist() == numbers_of(0, 1, 3)


@pytest.mark.slow
def test_damaged_frames_are_replaced_alike_on_every_run(roots, tmp_path):
    root = copy_of(roots["v2.1"], tmp_path)
    data = ingest(config_of(root), tmp_path / "store")
    runs = []
    damage(root / f"videos/chunk-000/{WRIST}/episode_000001.mp4")
    for _ in range(2):
        with raydata.Loader(data, STEPS, num_actors=0) as loader:
            runs.append(plain(list(loader)))
    assert runs[0] == runs[1] and {item["source"] for item in loader.skipped} == {"episode 1"}


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["raw", "compact"])
def test_the_caches_and_augmentation_of_video_serve_episodes(cache, roots, tmp_path):
    config = config_of(roots["v3.0"], size={WRIST: [HEIGHT, WIDTH]}, cache=cache, **OFFSETS)
    data = ingest(config, tmp_path)
    (ours,) = epoch(data, STEPS)
    (true,) = epoch(data.with_options(cache="none"), STEPS)
    assert all(
        np.array_equal(numbers_in(ours[key]), numbers_in(true[key])) for key in (FRONT, WRIST)
    )
    assert (plain(ours) == plain(true)) == (cache == "raw")
    augment = {"augment": {"random_resized_crop": True, "scale": [0.5, 0.9]}}
    with pytest.raises(raydata.ConfigError, match=f"no {cache} cache"):
        data.with_options(**augment)
    data = ingest(config | augment, tmp_path, prune=True)
    (ours,) = epoch(data, STEPS)
    (cold,) = epoch(data.with_options(cache="none"), STEPS)
    gaps = [(ours[FRONT].float() - other[FRONT]).abs().mean() for other in (cold, true)]
    assert gaps[0] < 5 and gaps[1] > 20 and raydata.verify(tmp_path) == []


def test_shape_meta_gives_clips_of_observations_and_true_actions(roots, tmp_path):
    view = {"type": "rgb", "shape": [HEIGHT, WIDTH, 3]}
    obs = {"wrist": view, "joints": {"type": "low_dim", "shape": [3]}}
    config = config_of(roots["v3.0"], shape_meta={"obs": obs, "action": {"shape": [2]}}, clip_len=3)
    with pytest.raises(raydata.ConfigError, match=r"obs_keys: \{joints: KEY"):
        ingest(config, tmp_path)
    data = ingest(config | {"obs_keys": {"joints": "observation.state"}, "frame_skip": 2}, tmp_path)
    batch = epoch(data, 10, shuffle=False)[0]
    assert numbers_in(batch["obs"]["wrist"][[0, 9]]).tolist() == [[0, 2, 4], [9, 11, 11]]
    assert torch.equal(batch["action"], -batch["obs"]["joints"][..., :2])
    assert batch["action_mask"].all() and batch["action_is_pad"][9].tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offsets": {"acton": [0]}}, "did you mean 'action'"),
        ({"delta_timestamps": {"action": [0.15]}}, "between two steps"),
        ({"size": {"action": [8, 8]}}, "`size` cannot have 'action'"),
        ({"normalize": {FRONT: "mean_std"}}, "`normalize` cannot have"),
        ({"episodes": []}, "is empty"),
        ({"episodes": [7]}, "from 0 to 3"),
        ({"keys": ["actions"]}, "did you mean 'action'"),
        ({"clip_len": 4}, "goes with `shape_meta`"),
    ],
)
def test_options_that_do_not_fit_the_dataset_are_refused(options, message, roots, tmp_path):
    with pytest.raises(raydata.ConfigError, match=message):
        ingest(config_of(roots["v3.0"], drop_keys=WRIST, **options), tmp_path)


def test_episodes_outside_the_splits_or_listed_twice_are_refused(roots, tmp_path):
    root = copy_of(roots["v2.1"], tmp_path)
    info = json.loads((root / "meta/info.json").read_text())
    splits = {"train": "0:2", "val": "2:3", "holdout": "3:4"}
    (root / "meta/info.json").write_text(json.dumps(info | {"splits": splits}))
    with pytest.raises(raydata.InputError, match=r"held out: episode 3\. Set `unplaced`"):
        ingest(config_of(root, keys="action"), tmp_path / "store")
    data = ingest(config_of(root, keys="action", unplaced="test"), tmp_path / "store")
    assert data.splits == {"train": 32, "val": 9, "test": 15}
    with (root / "meta/episodes.jsonl").open("a") as file:
        file.write('{"episode_index": 1, "length": 20}')
    with pytest.raises(raydata.InputError, match="episode 1 twice"):
        ingest(config_of(root), tmp_path / "store")


def test_a_template_in_the_metadata_is_only_text(roots, tmp_path):
    root = copy_of(roots["v2.1"], tmp_path)
    info = json.loads((root / "meta/info.json").read_text())
    (root / "meta/info.json").write_text(
        json.dumps(info | {"data_path": "{episode_index.__class__}"})
    )
    with pytest.raises(raydata.InputError, match=r"meta lacks .episode_index\.__class__"):
        ingest(config_of(root), tmp_path / "store")


@pytest.mark.slow
def test_init_ingest_preview_and_the_report(roots, tmp_path):
    root = copy_of(roots["v2.1"], tmp_path)
    os.unlink(root / "data/chunk-001/episode_000003.parquet")
    assert "kind: episodes" in (told := cli("init", "raw", cwd=tmp_path).stdout)
    assert "episodes: [0, 1, 2]" in told
    done = cli("preview", "raydata.yaml", "--num-actors=0", cwd=tmp_path)
    assert f"{WRIST}: uint8 [8, 128, 192, 3]" in done.stdout, done.stderr
    page = (tmp_path / "stores/raydata/report.html").read_text()
    assert page.count("data:image/jpeg") == 6 and TASKS[1] in page
