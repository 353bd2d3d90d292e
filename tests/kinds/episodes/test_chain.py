"""Rename, rate, relative, normalise and pad, against loops over the recorded values."""

import json
import pickle
import re
import shutil

import h5py
import numpy as np
import pytest
import torch
from helpers import epoch, plain
from PIL import Image
from robot_cases import rejected, stored, tensor, whole, write_steps

import raydata
from raydata.kinds.episodes.chain import Chain
from raydata.kinds.episodes.pooling import with_pooled_statistics
from raydata.kinds.episodes.view import CloningObjective

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")

LENGTHS = (23, 5, 31, 17)
VAL = 3
TRAIN = range(VAL)
CHUNK = [0, 1, 2, 3]
RENAME = {"obs/joints + obs/gripper": "state", "actions": "action", "obs/camera": "top"}
RELATIVE = {"action": {"to": "state", "except": [3]}}
EVERYTHING = {
    "rename": RENAME,
    "rate": 10,
    "offsets": {"action": CHUNK, "base_action": [-1, 0, 1], "top": [-1, 0]},
    "relative": RELATIVE,
    "deltas": {"base_action": {"except": [2]}},
    "normalize": "quantile",
    "pad_to": {"action": 8, "state": 6},
    "size": [8, 8],
    "fit": "letterbox",
}


def recorded(episode):
    """The joints are far from 0, and the actions near them. Step `t` has `8 * t` of red."""
    steps = LENGTHS[episode]
    random = np.random.default_rng(episode)
    joints = np.add(10 * episode, [5, -20, 40]) + random.normal(0, 0.1, (steps, 3)).cumsum(axis=0)
    gripper = random.integers(0, 2, steps)
    targets = joints + random.normal(0, 0.05, joints.shape)
    values = {
        "obs/joints": joints,
        "obs/gripper": gripper,
        "actions": np.column_stack([targets, 1 - gripper]),
        "base_action": np.column_stack([random.normal(1, 0.3, (steps, 2)), gripper]),
    }
    values = {key: column.astype(np.float32) for key, column in values.items()}
    values["obs/camera"] = np.full((steps, 16, 32, 3), 200, np.uint8)
    values["obs/camera"][..., 0] = 8 * np.arange(steps)[:, None, None]
    return values


def write_episodes(path, episodes, val=()):
    with h5py.File(path, "w") as file:
        for number, values in enumerate(episodes):
            for key, column in values.items():
                file[f"data/demo_{number}/{key}"] = column
        if val:
            train = [number for number in range(len(episodes)) if number not in val]
            for name, numbers in {"train": train, "valid": val}.items():
                file[f"mask/{name}"] = np.array([f"demo_{number}" for number in numbers], "S")
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    path = write_episodes(folder / "arm.hdf5", list(map(recorded, range(4))), val=[VAL])
    return stored(path, folder / "store", fps=30)


def ingested(data, tmp_path, **options):
    """Under other options, without reading the file again where they allow it."""
    shutil.copytree(data.uri, tmp_path / "store", dirs_exist_ok=True)
    return stored(data.config.path, tmp_path / "store", fps=30, **options)


def relative_chunks(episodes, stride):
    """For each step its chunk of relative actions, and which of them lie past the end."""
    chunks = []
    is_pad = []
    for episode in episodes:
        values = recorded(episode)
        last = LENGTHS[episode] - 1
        for step in range(last + 1):
            steps = [step + stride * offset for offset in CHUNK]
            chunk = np.array([values["actions"][min(at, last)] for at in steps], np.float64)
            chunk[:, :3] -= values["obs/joints"][step]
            chunks.append(chunk)
            is_pad.append([at > last for at in steps])
    return np.array(chunks), np.array(is_pad)


def summed_moves(episode, step, stride):
    moves = recorded(episode)["base_action"].astype(np.float64)
    inside = [at for at in range(step, step + stride) if 0 <= at < len(moves)]
    return [*moves[inside, :2].sum(axis=0), moves[np.clip(step, 0, len(moves) - 1), 2]]


def column(key, episodes=TRAIN):
    return np.concatenate([recorded(episode)[key] for episode in episodes])


def test_rename_joins_and_slices_vectors_and_other_options_use_its_names(data, tmp_path):
    rename = {
        "obs/gripper + obs/joints[1:]": "state",
        "actions[-1] + actions[:2]": "action",
        "actions[2]": "unused",
        "obs/camera": "top",
    }
    options = {"keys": ["state", "action", "top"], "size": {"top": [4, 4]}}
    renamed = ingested(data, tmp_path, rename=rename, normalize={"state": "min_max"}, **options)
    batch = whole(raydata.open(renamed.uri))
    assert set(batch) == {"state", "action", "top", "task", "episode_index", "frame_index"}
    assert np.array_equal(batch["action"], column("actions")[:, [3, 0, 1]])
    state = np.column_stack([column("obs/gripper"), column("obs/joints")[:, 1:]])
    assert np.allclose(batch["state"], 2 * (state - state.min(0)) / np.ptp(state, 0) - 1, atol=1e-6)
    assert batch["top"].shape[1:] == (4, 4, 3) and renamed.cameras == ["top"]
    assert (
        renamed.features["state"]["shape"] == [3]
        and "base_action" not in renamed.content["features"]
    )


def test_a_new_name_replaces_the_key_that_had_it_and_the_summary_says_so(data, tmp_path):
    renamed = ingested(data, tmp_path, rename={"base_action": "actions"})
    assert np.array_equal(whole(renamed)["actions"], column("base_action"))
    assert "the dataset's own keys that `rename` replaces: actions" in renamed.report["guesses"]


@pytest.mark.parametrize("stride", [1, 3])
def test_relative_actions_have_statistics_for_each_offset_from_train_alone(stride, data, tmp_path):
    options = {"rename": RENAME, "relative": RELATIVE, "offsets": {"action": CHUNK}}
    options |= {"rate": 30 / stride, "normalize": "mean_std"}
    relative = ingested(data, tmp_path, **options)
    chunks, is_pad = relative_chunks(TRAIN, stride)
    real = [chunks[~is_pad[:, offset], offset] for offset in CHUNK]
    oracles = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}
    oracles["q01"] = lambda values, axis: np.quantile(values, 0.01, axis)
    oracles["q99"] = lambda values, axis: np.quantile(values, 0.99, axis)
    expected = {name: [f(values, axis=0) for values in real] for name, f in oracles.items()}
    for name, values in expected.items():
        assert np.allclose(relative.statistics["action"][name], values, atol=1e-7), name

    for split, episodes in {"train": TRAIN, "val": [VAL]}.items():
        chunks, is_pad = relative_chunks(episodes, stride)
        batch = whole(relative, split)
        assert np.allclose(
            batch["action"], (chunks - expected["mean"]) / expected["std"], atol=1e-5
        )
        assert np.array_equal(batch["action_is_pad"], is_pad)
        assert plain(whole(data.with_options(**options), split)) == plain(batch)


def test_other_offsets_get_statistics_of_their_own_which_travel_with_the_store(data):
    options = {"rename": RENAME, "relative": RELATIVE, "normalize": "mean_std"}
    near = data.with_options(offsets={"action": [0, 1]}, **options)
    far = pickle.loads(pickle.dumps(near.with_options(offsets={"action": [3, 1]})))
    without_shards = type(far)("/nowhere", far.manifest, far.config)
    chunks, is_pad = relative_chunks(TRAIN, 1)
    spreads = [chunks[~is_pad[:, offset], offset].std(axis=0) for offset in (3, 1)]
    assert np.allclose(without_shards.chain.action.scaler.scale, spreads)
    assert far.fingerprint != near.fingerprint


@pytest.mark.parametrize("to", ["state", "state[0:3]", "state[0] + state[1:3]"])
def test_the_state_may_have_every_dimension_or_only_the_relative_ones(to, data):
    relative = {"action": {"to": to, "except": -1}}
    batch = whole(data.with_options(rename=RENAME, relative=relative))
    assert np.allclose(batch["action"], relative_chunks(TRAIN, 1)[0][:, 0], atol=1e-7)
    assert batch["action"].dtype == torch.float32


@pytest.mark.parametrize("stride", [1, 2, 5])
def test_deltas_are_summed_under_a_rate_and_are_zero_outside_the_episode(stride, data):
    offsets = [-1, 0, 1, 2]
    options = {"rate": 30 / stride, "deltas": {"base_action": {"except": [2]}}}
    summed = data.with_options(offsets={"base_action": offsets}, **options)
    expected = np.array(
        [
            [summed_moves(episode, step + stride * offset, stride) for offset in offsets]
            for episode in TRAIN
            for step in range(LENGTHS[episode])
        ]
    )
    assert np.allclose(whole(summed)["base_action"], expected, atol=1e-6)
    assert np.allclose(summed.statistics["base_action"]["std"], expected[:, 1].std(axis=0))
    scaled = summed.with_options(normalize="mean_std")
    assert np.allclose(
        scaled.unnormalize("base_action", whole(scaled)["base_action"]), expected, atol=1e-5
    )


def test_a_rate_spaces_frames_and_times_and_keeps_every_start(data):
    slower = data.with_options(rate=10, delta_timestamps={"obs/camera": [-0.1, 0, 0.2]})
    batch = whole(slower)
    assert (batch["obs/camera"][4, :, 0, 0, 0] // 8).tolist() == [1, 4, 10]
    assert batch["obs/camera_is_pad"][2].tolist() == [True, False, False]
    assert slower.splits == data.splits and np.array_equal(
        batch["base_action"], column("base_action")
    )


def test_padding_is_zero_after_normalising_and_a_dimension_can_keep_its_unit(data):
    normalize = {"actions": {"mode": "mean_std", "except": [3]}}
    padded = data.with_options(normalize=normalize, pad_to={"actions": 6, "obs/gripper": 2})
    batch = whole(padded)
    actions = column("actions").astype(np.float64)
    scaled = (actions - actions.mean(axis=0)) / actions.std(axis=0)
    assert np.allclose(batch["actions"][:, :3], scaled[:, :3], atol=1e-6)
    assert np.array_equal(batch["actions"][:, 3], actions[:, 3])
    assert not batch["actions"][:, 4:].any() and not batch["obs/gripper"][:, 1].any()
    assert batch["actions_dim_mask"].tolist() == [[True] * 4 + [False] * 2] * len(actions)
    assert np.allclose(padded.unnormalize("actions", batch["actions"]), actions, atol=1e-4)


def test_offsets_beside_shape_meta_give_one_frame_and_a_chunk(data):
    obs = {"top": {"type": "rgb", "shape": [8, 8, 3]}, "joints": {"type": "low_dim", "shape": [5]}}
    nested = data.with_options(
        shape_meta={"obs": obs, "action": {"shape": [8]}},
        obs_keys={"top": "obs/camera"},
        offsets={"top": [0], "action": CHUNK},
        clip_len=2,
        relative={"action": {"to": "joints", "except": [3]}},
        pad_to={"action": 8, "joints": 5},
    )
    batch = whole(nested)
    assert batch["obs"]["top"].shape[1:] == (1, 8, 8, 3)
    without_frames = whole(nested.with_options(keys="joints"))
    assert plain(without_frames) == plain(batch | {"obs": {"joints": batch["obs"]["joints"]}})
    assert np.array_equal(batch["obs"]["joints"][0, :, :3], recorded(0)["obs/joints"][:2])
    assert np.allclose(batch["action"][..., :4], relative_chunks(TRAIN, 1)[0], atol=1e-7)
    assert batch["joints_dim_mask"][0].sum() == 3 and batch["action_dim_mask"][0].sum() == 4


@pytest.mark.parametrize("cache", ["none", "raw"])
def test_letterbox_shows_the_whole_frame_between_black_bars(cache, data, tmp_path):
    frames = whole(ingested(data, tmp_path, size=[16, 16], fit="letterbox", cache=cache))
    expected = np.zeros((16, 16, 3), int)
    expected[4:12] = Image.fromarray(recorded(0)["obs/camera"][9]).resize((16, 8))
    assert np.abs(frames["obs/camera"][9].numpy() - expected).max() <= 1


def test_the_chain_as_json_turns_a_batch_back_into_the_recorded_actions(data):
    rename = RENAME | {"actions[2:] + actions[:2]": "action"}
    del rename["actions"]
    relative = {"action": {"to": "state[2:] + state[:2]", "except": [1]}}
    chained = data.with_options(**EVERYTHING | {"rename": rename, "relative": relative})
    action = Chain.from_json(json.loads(json.dumps(chained.chain.to_json()))).action
    output = whole(chained, "val")["action"].numpy()
    values = recorded(VAL)
    restored = action.split(action.inverse(output, values))["actions"]
    steps = np.minimum(np.arange(LENGTHS[VAL])[:, None] + 3 * np.array(CHUNK), LENGTHS[VAL] - 1)
    assert np.allclose(restored, values["actions"][steps], atol=1e-5)
    chunks = action.join({"actions": values["actions"][steps]})
    assert np.array_equal(action.forward(chunks, values), output)


def test_replay_is_exact_on_other_world_sizes_and_after_a_resume(data, tmp_path):
    idle = {"keys": "state", "min_steps": 2, "threshold": 0.2}
    chained = ingested(data, tmp_path, skip_idle=idle, cache="raw", **EVERYTHING)
    assert chained.splits["train"] < data.splits["train"]
    expected = epoch(chained, 12, seed=3)
    by_sample = epoch(chained, 12, seed=3, transform=lambda sample, rng: sample)
    assert plain(by_sample) == plain(expected)
    for world_size in (2, 3):
        ranks = [
            epoch(chained, 12, seed=3, rank=r, world_size=world_size) for r in range(world_size)
        ]
        for batch, parts in zip(expected, zip(*ranks, strict=True), strict=True):
            for key in batch.keys() - {"task"}:
                assert torch.equal(batch[key], torch.cat([part[key] for part in parts])), key
    with raydata.Loader(chained, 12, seed=3, num_actors=0, rank=1, world_size=4) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with raydata.Loader(raydata.open(chained.uri), 12, seed=3, num_actors=0) as loader:
        loader.load_state_dict(state)
        assert plain(list(loader)) == plain(expected[1:])
    other = raydata.Loader(chained.with_options(rate=15), 12, seed=3, num_actors=0)
    with other, pytest.raises(raydata.StateError, match="`rate` was 10"):
        other.load_state_dict(state)


def test_openpi_s_statistics_apply_to_every_offset_and_need_their_file_once(data, tmp_path):
    entry = {"mean": [0.1, 0, 0, 0.5, 0, 0], "std": [0.5, 0.25, 1, 2, 0, 0], "q01": None}
    file = tmp_path / "norm_stats.json"
    file.write_text(json.dumps({"norm_stats": {"actions": entry}}))
    options = {"rename": RENAME, "relative": RELATIVE, "offsets": {"action": CHUNK}}
    options["statistics_after"] = {"relative": "action"}
    uri = ingested(data, tmp_path, statistics=file, normalize="mean_std", **options).uri
    file.unlink()
    batch = whole(raydata.open(uri))
    expected = (relative_chunks(TRAIN, 1)[0] - entry["mean"][:4]) / entry["std"][:4]
    assert np.allclose(batch["action"], expected, atol=1e-5)
    assert np.allclose(batch["state"].mean(dim=0), 0, atol=1e-5)


def test_lerobot_s_statistics_follow_rename_and_never_scale_relative_actions(data, tmp_path):
    entries = {"obs/camera": {"mean": [[[0.5]]] * 3}, "index": {"min": [0], "count": [9]}}
    for key in ("obs/joints", "obs/gripper", "actions", "base_action"):
        values = column(key).reshape(len(column(key)), -1)
        entries[key] = {"min": (values.min(0) - 0.1).tolist(), "max": values.max(0).tolist()}
    file = tmp_path / "stats.json"
    file.write_text(json.dumps(entries))
    options = {"rename": RENAME, "statistics": file, "normalize": "min_max"}
    state = np.column_stack([column("obs/joints"), column("obs/gripper")])
    expected = 2 * (state - state.min(0) + 0.1) / (np.ptp(state, 0) + 0.1) - 1
    assert np.allclose(whole(data.with_options(**options))["state"], expected, atol=1e-5)
    for change in ({"relative": RELATIVE}, {"deltas": "base_action", "rate": 10}):
        with pytest.raises(raydata.ConfigError, match="as those of a dataset usually are"):
            ingested(data, tmp_path, **options | change)
        with pytest.raises(raydata.ConfigError, match="as those of a dataset usually are"):
            data.with_options(**options).with_options(**change)


def test_statistics_of_relative_values_are_known_by_their_rows_or_by_a_statement(data):
    options = {"rename": RENAME, "relative": RELATIVE, "offsets": {"action": CHUNK}}
    relative = data.with_options(normalize="mean_std", **options)
    chunks, is_pad = relative_chunks(TRAIN, 1)
    entry = statistics_of(chunks[~is_pad])
    for unstated in (entry, {name: [values] for name, values in entry.items()}):
        with pytest.raises(raydata.ConfigError, match=re.escape("{relative: [action]}")):
            relative.with_options(statistics={"action": unstated})
    stated = relative.with_options(
        statistics={"action": entry}, statistics_after={"relative": "action"}
    )
    assert np.allclose(whole(stated)["action"], (chunks - entry["mean"]) / entry["std"], atol=1e-4)
    with pytest.raises(raydata.ConfigError, match="the key is not in `relative`"):
        stated.with_options(relative={})
    rows = statistics_of(chunks)
    by_offset = relative.with_options(statistics={"action": rows})
    assert np.allclose(whole(by_offset)["action"], (chunks - rows["mean"]) / rows["std"], atol=1e-4)
    with pytest.raises(raydata.ConfigError, match="Set `rate: 10`"):
        by_offset.with_options(statistics_after={"rate": 10})


def test_statistics_of_sums_hold_only_at_their_stated_rate(data):
    sums = np.array([summed_moves(n, step, 3) for n in TRAIN for step in range(LENGTHS[n])])
    entry = statistics_of(sums)
    single = data.with_options(
        deltas={"base_action": {"except": 2}},
        normalize="mean_std",
        statistics={"base_action": entry},
    )
    with pytest.raises(raydata.ConfigError, match=re.escape("`statistics_after: {rate: 10}`")):
        single.with_options(rate=10)
    summed = single.with_options(rate=10, statistics_after={"rate": 10})
    expected = (sums - entry["mean"]) / entry["std"]
    assert np.allclose(whole(summed)["base_action"], expected, atol=1e-5)
    for rate in (15, None):
        with pytest.raises(raydata.ConfigError, match="Set `rate: 10`"):
            summed.with_options(rate=rate)


def test_statistics_of_a_key_that_is_reordered_under_its_own_name_are_not_guessed(data):
    join = "actions[2:] + actions[:2]"
    raw = column("actions").astype(np.float64)
    reordered = raw[:, [2, 3, 0, 1]]
    expected = (reordered - reordered.mean(axis=0)) / reordered.std(axis=0)
    of_dataset = data.with_options(statistics={"actions": statistics_of(raw)}, normalize=True)
    with pytest.raises(raydata.ConfigError, match="may describe the dataset's key"):
        of_dataset.with_options(rename={join: "actions"})
    with pytest.raises(raydata.ConfigError, match="may describe the dataset's key"):
        of_dataset.with_options(rename={"actions[:3] + obs/gripper": "actions"})
    batch = whole(of_dataset.with_options(rename={join: "action"}))
    assert np.allclose(batch["action"], expected, atol=1e-5)
    for key in ("actions", "action"):
        stated = of_dataset.with_options(
            rename={join: key},
            statistics={"actions": statistics_of(reordered)},
            statistics_after={"rename": key},
        )
        assert np.allclose(whole(stated)[key], expected, atol=1e-5)


def test_a_batch_of_observations_is_not_taken_for_one_history(data):
    relative = data.with_options(rename=RENAME, relative=RELATIVE, offsets={"action": CHUNK})
    processor = relative.processor()
    outputs = whole(relative)["action"][:2]
    values = recorded(0)
    observations = [{"obs/joints": joints} for joints in values["obs/joints"][:2]]
    with pytest.raises(raydata.InputError, match="2 outputs and 2 observations"):
        processor.actions(outputs, observations)
    assert np.allclose(processor.actions(outputs[1], observations), values["actions"][1:5])


def test_one_embodiment_has_the_statistics_of_all_its_steps(data, tmp_path):
    options = {"rename": RENAME, "relative": RELATIVE, "offsets": {"action": CHUNK}}
    options["normalize"] = "mean_std"
    path = write_episodes(tmp_path / "more.hdf5", [recorded(VAL)])
    stores = {
        "a": data.with_options(**options),
        "b": stored(path, tmp_path / "b", fps=30, **options),
    }
    chunks, is_pad = relative_chunks(range(4), 1)
    spreads = [chunks[~is_pad[:, offset], offset].std(axis=0) for offset in CHUNK]
    for pooled in with_pooled_statistics(stores).values():
        assert np.allclose(pooled.statistics["action"]["std"], spreads)
        assert np.allclose(
            pooled.statistics["base_action"]["mean"], column("base_action", range(4)).mean(0)
        )
    given = {"base_action": {"mean": [1, 1, 0], "std": [2, 2, 1]}}
    shared = with_pooled_statistics(stores | {"a": stores["a"].with_options(statistics=given)})
    assert shared["b"].scaler("base_action").scale.tolist() == [2, 2, 1]
    with pytest.raises(raydata.ConfigError, match="'action', whose steps in a second differ"):
        with_pooled_statistics(stores | {"b": stores["b"].with_options(rate=15)})


def test_skip_idle_leaves_out_long_rests_and_keeps_chunks_contiguous(tmp_path):
    rest, pause, creep = [0] * 9, [0] * 6, [4e-4] * 12
    moves = np.array([*rest, 1, 1, *pause, 1, *creep, 1, *rest, 1])
    episodes = [
        {"actions": moves.cumsum(), "base_action": moves},
        {"actions": rest, "base_action": rest},
    ]
    episodes = [{key: np.c_[values] + 0.0 for key, values in e.items()} for e in episodes]
    path = write_episodes(tmp_path / "a.hdf5", episodes)
    moving = [*range(9, 31), 40]
    for options in (
        {"skip_idle": {"keys": "base_action"}, "deltas": "base_action"},
        {"skip_idle": True},
    ):
        data = stored(path, tmp_path / "store", offsets={"actions": [0, 1, 2]}, **options)
        batch = whole(data)
        assert batch["frame_index"].tolist() == [*moving, 0] and data.splits == {"train": 24}
    assert np.array_equal(batch["actions"][21, :, 0], moves.cumsum()[30:33])
    assert np.allclose(data.statistics["actions"]["mean"], moves.cumsum()[moving].sum() / 24)
    assert "1 episodes never move, such as a.hdf5/demo_1" in data.report["warnings"][0]
    with raydata.Loader(data, 24, shuffle=False, num_actors=0) as loader:
        assert loader.samples(0, 0)["frame_index"].to_pylist() == [*moving, 0]
    with pytest.raises(raydata.ConfigError, match="without a new ingest"):
        data.with_options(skip_idle=False)


def test_a_nan_in_the_state_costs_its_episode_once_actions_count_from_it(tmp_path):
    episodes = [{key: recorded(n)[key] for key in ("actions", "obs/joints")} for n in TRAIN]
    episodes[1]["obs/joints"][2, 0] = np.nan
    path = write_episodes(tmp_path / "a.hdf5", episodes)
    assert not rejected(stored(path, tmp_path / "store"))
    options = {"rename": {"obs/joints": "state"}, "max_bad_fraction": 0.5}
    data = stored(path, tmp_path / "store", relative={"actions": RELATIVE["action"]}, **options)
    assert list(rejected(data)) == ["a.hdf5/demo_1"]


def test_the_last_step_of_rlds_adds_nothing_to_a_sum_under_another_name(tmp_path):
    features = {"action": tensor("float32", 1), "is_last": tensor("bool")}
    steps = {"action": [1.0, 2.0, 4.0, -999.0], "is_last": [0, 0, 0, 1]}
    options = {"rename": {"action": "move"}, "deltas": ["move"], "fps": 2, "rate": 1}
    data = stored(write_steps(tmp_path / "raw", features, [steps]), tmp_path / "store", **options)
    batch = whole(data)
    assert batch["move"][:, 0].tolist() == [3, 6, 4, 0]
    assert batch["move_is_pad"].tolist() == [0, 0, 0, 1] and data.statistics["move"]["min"] == 3


def test_keys_narrow_a_batch_without_a_new_ingest(data):
    narrow = data.with_options(**EVERYTHING).with_options(keys="action")
    assert {*whole(narrow)} - {"task", "episode_index", "frame_index"} == {
        "action",
        "action_is_pad",
        "action_dim_mask",
    }
    assert data.with_options(keys="base_action").fingerprint != data.fingerprint


_SCALED = {"normalize": {"actions": "mean_std"}}
_ONES = {"mean": [1] * 4, "std": [1] * 4}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {"action": "a"}}, "did you mean 'actions'"),
        ({"rename": {"actions[2:9]": "a"}}, "Take some of actions[0:4]"),
        ({"rename": {"obs/camera + base_action": "a"}}, "needs a number or a vector"),
        ({"rename": {"base_action": "frame_index"}}, "choose another name"),
        ({"rename": RENAME, "offsets": {"actions": [0]}}, "did you mean 'action'"),
        ({"keys": "base_actio"}, "did you mean 'base_action'"),
        ({"rename": {"actions": "a", "obs/joints": "a"}}, '`"actions + obs/joints": a`'),
        ({"deltas": "obs/joints", "rate": 10}, "which a robot has not seen yet"),
        (
            {"rename": {"base_action + obs/gripper": "a"}, "deltas": "a", "rate": 10},
            "'a', which is observed",
        ),
        ({"rate": 20}, "Use 30 or 15"),
        ({"rate": 60}, "Use 30."),
        ({"relative": {"actions": {"to": "obs/joints"}}}, "has 4 dimensions, 4 of them relative"),
        (
            {"relative": {"base_action": {"to": "obs/joints", "except": 3}}},
            "no dimension 3. Use 0 to 2",
        ),
        (
            {"relative": {"base_action": {"to": "obs/joints"}}, "deltas": "base_action"},
            "`deltas` already",
        ),
        (
            {"relative": {"obs/joints": {"to": "base_action"}}, "deltas": "base_action"},
            "no position",
        ),
        ({"pad_to": {"actions": 3}}, "and it has 4. Raise it"),
        ({"statistics": {"actions": _ONES}}, "Set `normalize` too"),
        ({"statistics": {"act": _ONES}, **_SCALED}, "nothing for 'actions'"),
        ({"statistics": {"actions": {"mean": [0] * 4}}, **_SCALED}, "has no std"),
        (
            {"statistics": {"obs/gripper": {"mean": 0}}, "rename": RENAME, "normalize": True},
            "only some of what 'state' is made of",
        ),
        ({"statistics": {"actions": {"mean": [1] * 5, "std": [1] * 5}}, **_SCALED}, "needs [4]"),
        ({"statistics": {"actions": _ONES | {"std": [-1] * 4}}}, "is negative"),
        ({"statistics": {"actions": {"mean": ["x"]}}}, "no array of numbers"),
        ({"statistics_after": {"relative": "act"}}, "`statistics_after.relative` cannot have"),
        ({"statistics_after": {"rename": "actions"}, **_SCALED}, "no entry of that name"),
        ({"statistics": "absent.json"}, "absent.json cannot be read"),
    ],
)
def test_a_chain_that_does_not_fit_the_dataset_is_refused(options, message, data):
    with pytest.raises(raydata.ConfigError, match=re.escape(message)):
        data.with_options(**options)


def test_a_view_fits_the_chain_on_the_episodes_that_are_left(data, tmp_path):
    options = {"rename": RENAME, "relative": RELATIVE, "offsets": {"action": CHUNK}}
    options["normalize"] = "mean_std"
    chunks, is_pad = relative_chunks([0, 2], 1)
    means = [chunks[~is_pad[:, offset], offset].mean(axis=0) for offset in CHUNK]
    views = [
        data.with_options(**options).where("frames > 5"),
        data.where("frames > 5").with_options(**options),
        raydata.open(ingested(data, tmp_path, filter="frames > 5", **options).uri),
    ]
    for view in views:
        assert view.splits == {"train": 54, "val": 17}
        assert np.allclose(view.statistics["action"]["mean"], means, atol=1e-7)
        assert np.allclose(
            view.statistics["base_action"]["mean"], column("base_action", [0, 2]).mean(axis=0)
        )
        assert plain(whole(view)) == plain(whole(views[0]))


def red_of_frames(batch):
    return batch["obs/camera"][:, 0, 0, :1].numpy()


def test_derived_values_follow_their_steps_under_skip_idle_and_need_no_frames(data, tmp_path):
    options = {"skip_idle": {"keys": "obs/gripper", "min_steps": 2}, "keys": ["actions", "red"]}
    derived = ingested(data, tmp_path, derive={"red": red_of_frames}, **options)
    batch = whole(derived)
    assert "obs/camera" not in batch and len(batch["red"]) < data.splits["train"]
    assert batch["red"][:, 0].tolist() == (8 * batch["frame_index"]).tolist()
    assert derived.samples()["frames"].to_pylist() == list(LENGTHS)


def test_a_run_keeps_its_relative_statistics_when_episodes_arrive(tmp_path):
    options = {
        "relative": {"actions": {"to": "obs/joints", "except": 3}},
        "keys": ["actions", "obs/j*"],
    }
    options |= {"offsets": {"actions": CHUNK}, "normalize": "mean_std"}
    (tmp_path / "raw").mkdir()
    write_episodes(tmp_path / "raw/a.hdf5", [recorded(0)])
    first = stored(tmp_path / "raw", tmp_path / "store", **options)
    with raydata.Loader(first, 1, shuffle=False, num_actors=0) as loader:
        next(iter(loader))
        state = loader.state_dict()
    write_episodes(tmp_path / "raw/b.hdf5", [recorded(2)])
    second = stored(tmp_path / "raw", tmp_path / "store", **options)
    expected = whole(first)["actions"][1:]
    assert not torch.equal(whole(second)["actions"][1:23], expected)
    with raydata.Loader(second, 1, shuffle=False, num_actors=0) as loader:
        loader.load_state_dict(state, on_change="continue")
        old = [batch["actions"] for batch in loader if batch["episode_index"] == 0]
    assert torch.equal(torch.cat(old), expected)


def statistics_of(values):
    low, high = np.quantile(values, [0.01, 0.99], axis=0)
    entry = {"mean": values.mean(0), "std": values.std(0), "q01": low, "q99": high}
    return entry | {"min": values.min(0), "max": values.max(0)}


def test_statistics_are_asked_about_only_once_they_scale_relative_values(tmp_path):
    values = {key: recorded(0)[key] for key in ("actions", "obs/joints")}
    path = write_episodes(tmp_path / "a.hdf5", [values | {"grip": np.arange(LENGTHS[0]) % 2}])
    entries = {"action": values["actions"], "obs/joints": values["obs/joints"]}
    data = stored(path, tmp_path / "store").with_options(
        rename={"actions[0:3] + grip": "action"},
        relative={"action": {"to": "obs/joints", "except": 3}},
        statistics={key: statistics_of(entry) for key, entry in entries.items()},
        normalize={"obs/joints": "mean_std"},
    )
    with pytest.raises(raydata.ConfigError, match="as those of a dataset usually are"):
        data.with_options(normalize="mean_std")


def test_the_action_of_a_batch_is_not_taken_for_the_dataset_s_key_of_that_name(data):
    options = {"rename": {"base_action": "action"}, "action_key": "actions", "normalize": True}
    flat = data.with_options(**options)
    spread = column("actions").std(axis=0)
    assert np.allclose(CloningObjective(flat).task.scale, spread)
    obs = {"camera": {"type": "rgb", "shape": [8, 8, 3]}}
    nested = flat.with_options(shape_meta={"obs": obs, "action": {"shape": [4]}}, clip_len=1)
    restored = nested.unnormalize("action", whole(nested)["action"][:, 0])
    assert np.allclose(restored, column("actions"), atol=1e-5)
    for option in ({"deltas": "action"}, {"relative": {"obs/joints": {"to": "action[0:3]"}}}):
        with pytest.raises(raydata.ConfigError, match="also what `shape_meta` calls 'actions'"):
            nested.with_options(**option)
    assert nested.with_options(deltas="actions").chain.action.delta_dims == (0, 1, 2, 3)


def test_a_given_deviation_of_zero_only_centres(data):
    entry = {"mean": [1, 2, 3, 4], "std": [2, 0, 2, 2]}
    batch = whole(data.with_options(statistics={"actions": entry}, **_SCALED))
    assert np.allclose(batch["actions"][:, 1], column("actions")[:, 1] - 2)


def test_a_suggestion_ends_its_message(data):
    with pytest.raises(raydata.ConfigError, match=r"did you mean 'actions'\?$"):
        data.with_options(statistics={"act": _ONES}, **_SCALED)


def test_velocities_keep_their_speed_under_a_rate_and_repeat_past_the_end(data):
    options = {"action_key": "base_action", "deltas": {"base_action": {"except": [1, 2]}}}
    slower = data.with_options(rate=10, offsets={"base_action": [0, 1]}, **options)
    actions = slower.processor().actions(whole(slower)["base_action"])
    velocities = recorded(0)["base_action"][:, 1]
    assert np.array_equal(actions[[0, 21], :, 1], velocities[[[0, 3], [21, 22]]])


def test_summed_actions_are_observed_only_at_earlier_steps(data):
    obs = {"before": {"type": "low_dim", "shape": [4]}}
    obs["camera"] = {"type": "rgb", "shape": [8, 8, 3]}
    options = {
        "shape_meta": {"obs": obs, "action": {"shape": [4]}},
        "deltas": "actions",
        "rate": 10,
    }
    nested = data.with_options(obs_keys={"before": "actions"}, offsets={"before": [-1]}, **options)
    assert np.allclose(whole(nested)["obs"]["before"][3], recorded(0)["actions"][:3].sum(axis=0))
    with pytest.raises(raydata.ConfigError, match="would add later steps"):
        nested.with_options(offsets={"before": [-1, 0]})


def test_an_observed_key_can_be_summed_only_as_the_action(data):
    summed = data.with_options(deltas="obs/joints", rate=10, action_key="obs/joints")
    assert np.allclose(whole(summed)["obs/joints"][0], recorded(0)["obs/joints"][:3].sum(axis=0))
    assert "obs/joints" not in summed.processor().keys


@pytest.mark.parametrize(
    ("join", "slices"),
    [
        ("actions[2:4] + actions[0:1]", {"actions[0:1]": [0], "actions[2:4]": [2, 3]}),
        ("actions[2] + actions[1]", {"actions[1:3]": [1, 2]}),
    ],
)
def test_actions_that_would_stand_in_other_places_come_back_by_their_slices(join, slices, data):
    partial = data.with_options(rename={join: "action"})
    output = whole(partial)["action"]
    actions = partial.processor().actions(output)
    assert actions.keys() == slices.keys()
    for name, dims in slices.items():
        assert np.array_equal(actions[name], column("actions")[:, dims])
    assert np.array_equal(partial.processor().prediction(output, {}), output)
    leading = data.with_options(rename={"actions[1] + actions[0]": "action"})
    restored = leading.processor().actions(whole(leading)["action"])
    assert np.array_equal(restored, column("actions")[:, :2])


@pytest.mark.parametrize("normalize", ["mean_std", "none"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("obs/joints + obs/gripper", "obs/gripper + obs/joints"),
        ("obs/joints + obs/gripper", "obs/gripper + base_action"),
        ("obs/joints[0] + obs/joints[1:]", "obs/joints[1:] + obs/joints[0]"),
    ],
)
def test_one_embodiment_has_its_parts_in_one_order(first, second, normalize, data):
    stores = {
        join: data.with_options(rename={join: "state"}, normalize=normalize)
        for join in (first, second)
    }
    with pytest.raises(raydata.ConfigError, match="'state' has its dimensions in another order"):
        with_pooled_statistics(stores)


def test_one_embodiment_has_its_named_dimensions_in_one_order_which_slices_can_give(data):
    def named(names, join="obs/joints"):
        content = data.content | {"names": {"obs/joints": list(names)}}
        store = type(data)(data.uri, data.manifest | {"content": content}, data.config, data.shards)
        return store.with_options(rename={join: "state"}, normalize="mean_std")

    with pytest.raises(raydata.ConfigError, match=re.escape("x + y + z and z + x + y")):
        with_pooled_statistics({"a": named("xyz"), "b": named("zxy")})
    joints = column("obs/joints")
    mean = np.concatenate([joints, joints[:, [1, 2, 0]]]).mean(axis=0)
    for first, second in (("xyz", "zxy"), ("", "")):
        aligned = {"a": named(first), "b": named(second, "obs/joints[1:] + obs/joints[0]")}
        assert np.allclose(with_pooled_statistics(aligned)["a"].statistics["state"]["mean"], mean)
