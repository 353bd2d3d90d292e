"""No step trains on a value that was never recorded, and scaling loses and inflates nothing."""

import json

import h5py
import numpy as np
import pytest
import torch
import zarr
from robot_cases import STEPS, actions_of, rejected, stored, tensor, whole, write_demos, write_steps
from robots import FRONT, LENGTHS, write_frames, write_lerobot

import raydata
from raydata.kinds.episodes.statistics import scaler_of
from raydata.kinds.episodes.view import CloningObjective
from raydata.models import BehaviourCloning

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")


def rlds_with_last_steps(root, is_last=(0, 0, 0, 1)):
    features = {"action": tensor("float32", 2), "state": tensor("float32", 2)}
    features |= {"reward": tensor("float32"), "is_last": tensor("bool")}
    episodes = [
        {
            "action": [*actions_of(episode)[:-1].ravel().tolist(), float("nan"), -999.0],
            "state": actions_of(episode).ravel().tolist(),
            "reward": [1.0, 1.0, 1.0, -999.0],
            "is_last": list(is_last),
        }
        for episode in range(2)
    ]
    return write_steps(root, features, episodes)


def test_what_follows_the_last_observation_of_rlds_is_padding(tmp_path):
    data = stored(rlds_with_last_steps(tmp_path / "raw"), tmp_path / "store", drop_keys="is_last")
    batch = whole(data)
    assert batch["state"][:, 0].tolist() == [0, 1, 2, 3, 10, 11, 12, 13]
    assert batch["action"][:, 0].tolist() == [0, 1, 2, 2, 10, 11, 12, 12]
    assert batch["action_is_pad"].tolist() == batch["reward_is_pad"].tolist() == [0, 0, 0, 1] * 2
    assert data.statistics["action"]["mean"].tolist() == [6, 1]
    assert data.statistics["reward"]["min"] == 1 and data.statistics["state"]["max"][0] == 13
    assert len(CloningObjective(data).loss(torch.zeros(8, 2), batch)) == 6
    chunks = whole(data.with_options(offsets={"action": [0, 1], "state": [0, 1]}))
    assert chunks["action_is_pad"][:4].tolist() == [[0, 0], [0, 0], [0, 1], [1, 1]]
    assert chunks["state_is_pad"][2].tolist() == [0, 0] and data.report["warnings"] == []

    features = {"action": tensor("float32", 2), "state": tensor("float32", 2)}
    steps = dict.fromkeys(features, actions_of(3).ravel().tolist())
    other = stored(write_steps(tmp_path / "other", features, [steps]), tmp_path / "other-store")
    mixed = whole(raydata.mix({"a": data, "b": other}, drop_keys="rew*"))
    assert mixed["action_is_pad"].tolist() == [0, 0, 0, 1] * 2 + [0] * 4


def test_an_is_last_before_the_end_is_rejected_unless_its_values_are_kept(tmp_path):
    root = rlds_with_last_steps(tmp_path / "raw", is_last=(0, 1, 0, 1))
    with pytest.raises(raydata.RunError, match=r"marks step 1 of 4.*`last_step: keep`"):
        stored(root, tmp_path / "store", keys="reward")
    batch = whole(stored(root, tmp_path / "store", keys="reward", last_step="keep"))
    assert batch["reward"][3] == -999 and "reward_is_pad" not in batch


def test_unwritten_arrays_and_actions_that_are_no_numbers_cost_their_episode(tmp_path):
    def add_states(group, episode):
        chunked = group.create_dataset("obs/chunked", (STEPS, 2), np.float32, chunks=(2, 2))
        chunked[: 2 if episode == 1 else STEPS] = 1
        flat = group.create_dataset("obs/flat", (STEPS,), np.float32)
        if episode != 2:
            flat[:] = np.nan if episode == 4 else 0
        if episode == 3:
            group["actions"][2, 1] = np.nan

    path = write_demos(tmp_path / "a.hdf5", add_states, range(5), valid=[4])
    with pytest.raises(raydata.RunError, match="3 of 4 inputs of the train split"):
        stored(path, tmp_path / "store")
    data = stored(path, tmp_path / "store", max_bad_fraction=0.75)
    assert [reason.partition(";")[0] for reason in rejected(data).values()] == [
        "incomplete: 1 of the 2 chunks of 'obs/chunked' were never written",
        "incomplete: 'obs/flat' was never written",
        "not finite: 'actions' is NaN or infinite at step 2",
    ]
    (warning,) = data.report["warnings"]
    assert warning.startswith("'obs/flat' has NaN or infinite values, as in a.hdf5/demo_4")
    data = stored(path, tmp_path / "store", max_bad_fraction=0.75, unwritten="fill")
    assert list(rejected(data)) == ["a.hdf5/demo_3"]


@pytest.mark.parametrize("writer", ["zarr 2", "zarr 3 in format 2", "zarr 3"])
def test_a_lost_chunk_costs_its_episodes_where_the_writer_stores_all(writer, tmp_path):
    path = tmp_path / "a.zarr"
    group = zarr.open_group(path, mode="w", zarr_format=3 if writer == "zarr 3" else 2)
    group["meta/episode_ends"] = np.array([3, 6, 9])
    group.create_array("data/action", data=actions_of(1, 9), chunks=(2, 1))
    folder = path / "data/action"
    if writer == "zarr 2":
        metadata = json.loads((folder / ".zarray").read_text())
        del metadata["dimension_separator"]
        (folder / ".zarray").write_text(json.dumps(metadata))
        (folder / ".zattrs").unlink()
    assert stored(path, tmp_path / "store").report["warnings"] == []
    (folder / ("c/2/1" if writer == "zarr 3" else "2.1")).unlink()

    def lost(**options):
        data = stored(path, tmp_path / "store", max_bad_fraction=0.5, **options)
        return list(rejected(data)), len(data.report["warnings"])

    assert lost() == ((["episode 1"], 0) if writer == "zarr 2" else ([], 1))
    assert lost(unwritten="reject") == (["episode 1"], 0) and lost(unwritten="fill") == ([], 0)


def test_an_array_of_a_zarr_at_another_rate_is_refused(tmp_path):
    group = zarr.open_group(path := tmp_path / "a.zarr", mode="w", zarr_format=2)
    group["meta/episode_ends"] = np.array([4])
    group["data/action"] = actions_of(1)
    group["data/force"] = actions_of(1, 8)
    with pytest.raises(raydata.InputError, match="'force' has 8 rows for the 4 steps"):
        stored(path, tmp_path / "store")
    assert stored(path, tmp_path / "store", drop_keys="force").splits == {"train": 4}


def test_a_video_with_far_more_frames_than_steps_costs_its_episode(tmp_path):
    root = write_lerobot(tmp_path / "raw", "v2.1")
    folder = root / f"videos/chunk-000/{FRONT}"
    for episode, frames in ((0, 2 * LENGTHS[0]), (1, LENGTHS[1] + 1)):
        (folder / f"episode_{episode:06}.mp4").unlink()
        write_frames(folder / f"episode_{episode:06}.mp4", range(frames), FRONT)
    data = stored(root, tmp_path / "store", keys=FRONT, max_bad_fraction=0.5)
    assert list(rejected(data)) == ["episode 0"]
    assert rejected(data)["episode 0"].startswith("too long: it has 12 steps, and 24 frames")
    assert stored(root, tmp_path / "store", keys=FRONT, max_extra_frames=12).splits["train"] == 56


def write_episode(path, **arrays):
    with h5py.File(path, "w") as file:
        for key, values in arrays.items():
            file[key] = values
    return path


def test_quantile_is_bounded_for_a_dimension_that_is_rarely_used(tmp_path):
    actions = np.random.default_rng(0).normal(0, [1, 1e-8, 0], (400, 3)).astype(np.float32)
    actions[7, 1:] = 0.5, 900
    path = write_episode(tmp_path / "a.hdf5", action=actions)
    data = stored(path, tmp_path / "store", normalize="quantile")
    scaled = whole(data)["action"]
    assert np.allclose(scaled[7, 1:], 10) and scaled.abs().max() < 10.001
    assert np.allclose(np.quantile(scaled[:, 0], [0.01, 0.99]), [-1, 1], atol=1e-4)
    assert np.allclose(data.unnormalize("action", scaled), actions, atol=1e-5)
    released = {name: values.tolist() for name, values in data.statistics["action"].items()}
    assert scaler_of(released, "quantile").apply(actions).max() > 1e7


def test_values_that_float32_would_blur_keep_their_changes(tmp_path):
    steps = np.arange(20)
    place = np.stack([5_400_000 + steps / 100, steps / 100], 1)
    clock = 1_700_000_000_000 + steps
    others = {"action": actions_of(0, 20), "top": np.zeros((20, 8, 8, 3), np.uint8)}
    path = write_episode(tmp_path / "a.hdf5", state=place, clock=clock, **others)
    data = stored(path, tmp_path / "store")
    batch = whole(data)
    assert np.array_equal(batch["state"], place) and np.array_equal(batch["clock"], clock)
    model = BehaviourCloning(data)
    batch["state"][:, 1] = 0
    assert len(model(batch).unique(dim=0)) == 20

    scaled = data.with_options(normalize="mean_std")
    values = whole(scaled)["state"]
    assert np.allclose(values[:, 0], (steps - steps.mean()) / steps.std(), atol=1e-5)
    assert np.allclose(scaled.unnormalize("state", values), place, rtol=0, atol=1e-6)

    obs = {"state": {"type": "low_dim", "shape": [2]}, "clock": {"type": "low_dim", "shape": [1]}}
    obs["top"] = {"type": "rgb", "shape": [8, 8, 3]}
    clips = data.with_options(shape_meta={"obs": obs, "action": {"shape": [2]}}, clip_len=1)
    seen = whole(clips)["obs"]
    assert np.allclose(np.diff(seen["state"][:, 0], axis=0), 0.01, atol=1e-6)
    assert np.allclose(seen["state"][:, 0, 1], place[:, 1])
    assert np.array_equal(clips.unnormalize("clock", seen["clock"]).ravel(), clock)
    assert np.allclose(clips.normalize("state", torch.from_numpy(place)), seen["state"][:, 0])


def test_frames_are_not_mirrored_against_their_actions(tmp_path):
    frames = np.zeros((STEPS, 8, 8, 3), np.uint8)
    path = write_episode(tmp_path / "a.hdf5", action=actions_of(0), image=frames)
    flip = {"augment": {"flip": 0.5}}
    with pytest.raises(raydata.ConfigError, match="would mirror the frames and not 'action'"):
        stored(path, tmp_path / "store", **flip)
    with pytest.raises(raydata.ConfigError, match="would mirror"):
        stored(path, tmp_path / "store").with_options(**flip)
    assert stored(path, tmp_path / "store", keys="image", **flip).splits == {"train": STEPS}


def test_files_at_two_rates_are_refused_until_one_is_chosen(tmp_path):
    for rate in (20, 50):
        with h5py.File(write_demos(tmp_path / f"raw/{rate}.hdf5"), "a") as file:
            file["data"].attrs["env_args"] = json.dumps({"env_kwargs": {"control_freq": rate}})
    with pytest.raises(raydata.InputError, match=r"20 steps in a second, and .* has 50"):
        stored(tmp_path / "raw", tmp_path / "store")
    assert stored(tmp_path / "raw", tmp_path / "store", fps=20).fps == 20
