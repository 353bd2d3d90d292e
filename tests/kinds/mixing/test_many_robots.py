"""Robots of any width, and videos without actions, share a batch, a loss and a policy."""

import itertools
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from footage import HEIGHT, WIDTH, numbers_in, write_video
from helpers import epoch, ingest, plain
from sweep_cases import family, sweep

import raydata
from raydata.core.config.base import read_config
from raydata.kinds.mixing.view import MixObjective
from raydata.models import BehaviourCloning

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")

STEPS = 6
CAMERA = {"type": "rgb", "shape": [HEIGHT, WIDTH, 3]}
STATE = {"type": "low_dim", "shape": [4]}
OFFSETS = {"top": [-2, 0], "wrist": [-1], "state": [0], "action": [0, 1, 2]}


def shape_meta(*cameras):
    return {"obs": {**dict.fromkeys(cameras, CAMERA), "state": STATE}, "action": {"shape": [4]}}


def write_robot(path, width, cameras=(), episodes=3, mean=0.0):
    """Returns the states and the actions, each as `[episodes, steps, width]`."""
    rng = np.random.default_rng([width, int(mean)])
    states, actions = rng.normal(mean, 1 + mean, (2, STEPS, width))
    shifts = np.arange(episodes)[:, None, None]
    states, actions = ((values + shifts).astype(np.float32) for values in (states, actions))
    with h5py.File(path, "w") as file:
        for number in range(episodes):
            group = file.create_group(f"data/demo_{number}")
            group["actions"] = actions[number]
            group["obs/state"] = states[number]
            for camera in cameras:
                group[f"obs/{camera}"] = np.full((STEPS, 8, 12, 3), 50 + number, np.uint8)
    return states, actions


def robot(path, *cameras, **options):
    meta = shape_meta(*cameras)
    return {
        "kind": "episodes",
        "path": str(path),
        "fps": 5,
        "shape_meta": meta,
        "offsets": {key: OFFSETS[key] for key in (*meta["obs"], "action")},
        "pad_to": {"state": 4, "action": 4},
        "normalize": "mean_std",
        **options,
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("robots")
    write_robot(folder / "pusher.hdf5", 2, ["top"], episodes=8)
    write_robot(folder / "arm.hdf5", 3, ["top", "wrist"], episodes=8)
    for number in range(2):
        write_video(folder / f"web/{number}.mp4", seed=number)
    return folder


@pytest.fixture(scope="module")
def config(folder):
    """The first source lacks the wrist camera, and so does the video."""
    web = {"kind": "video", "index_paths": str(folder / "web"), "label_type": "none"}
    return {
        "kind": "mix",
        "sources": {
            "pusher": robot(folder / "pusher.hdf5", "top", embodiment="pusher"),
            "web": web | {"shape_meta": shape_meta("top", "wrist")},
            "arm": robot(folder / "arm.hdf5", "top", "wrist", embodiment="arm"),
        },
        "weights": {"pusher": 1, "web": 1, "arm": 1},
        "optional": ["wrist", "obs.state"],
    }


@pytest.fixture(scope="module")
def data(config, folder):
    return raydata.open(ingest(config, folder / "store").uri)


def rows_of(batch, source):
    return torch.tensor([name == source for name in batch["source"]])


def test_a_source_gives_zeros_and_false_masks_for_what_it_lacks(data):
    batch = epoch(data, 12)[0]
    pusher, web, arm = (rows_of(batch, name) for name in data.sources)
    assert torch.equal(batch["wrist_present"], arm)
    assert torch.equal(batch["state_present"], ~web)
    assert torch.equal(batch["action_mask"], ~web)
    assert batch["obs"]["wrist"].shape == (12, 1, HEIGHT, WIDTH, 3)
    assert torch.equal(batch["obs"]["wrist"].flatten(1).any(dim=1), arm)
    assert not batch["action"][web].any()
    widths = 2 * pusher + 3 * arm
    for mask in ("action_dim_mask", "state_dim_mask"):
        assert torch.equal(batch[mask], torch.arange(4) < widths[:, None])


def test_videos_show_the_times_of_the_robots_cameras(data):
    """The videos have 25 frames a second, and the robots 5 steps."""
    batch = epoch(data, 12)[0]
    frames = numbers_in(batch["obs"]["top"][rows_of(batch, "web")])
    assert np.diff(frames).tolist() == [[10]] * 4

    sources = data.sources | {
        "web": data.sources["web"].with_options(shape_meta=shape_meta("top", "wrist"))
    }
    del sources["pusher"]
    batch = epoch(raydata.mix(sources, {"web": 1, "arm": 0}), 4)[0]
    top, wrist = (numbers_in(batch["obs"][view]) for view in ("top", "wrist"))
    assert (top - wrist).tolist() == [[-5, 5]] * 4
    assert batch["action"].shape == (4, 3, 4)


def test_robots_and_videos_replay_exactly_on_other_world_sizes(data):
    def run(ranks, steps, state=None):
        loaders = [
            raydata.Loader(data, 6, rank=rank, world_size=ranks, num_actors=0)
            for rank in range(ranks)
        ]
        for loader in loaders if state else ():
            loader.load_state_dict(json.loads(json.dumps(state)))
        taken = list(itertools.islice(zip(*loaders, strict=True), steps))
        for loader in loaders:
            loader.close()
        return [joined(step) for step in taken], loaders[0].state_dict()

    def joined(parts):
        if isinstance(parts[0], dict):
            return {key: joined([part[key] for part in parts]) for key in parts[0]}
        return [*itertools.chain(*parts)] if isinstance(parts[0], list) else torch.cat(parts)

    before, state = run(ranks=2, steps=2)
    after, _ = run(ranks=3, steps=2, state=state)
    assert plain(before + after) == plain(run(ranks=1, steps=4)[0])


def test_a_key_that_is_not_optional_or_not_there_is_refused(data):
    robots = {name: data.separate_sources[name] for name in ("pusher", "arm")}
    with pytest.raises(raydata.ConfigError, match=r"arm has .*obs\.wrist.*`optional`"):
        epoch(raydata.mix(robots), 4)
    with pytest.raises(raydata.ConfigError, match=r"'wirst', which no source gives.*wrist"):
        raydata.mix(robots, optional=["wirst"])
    with pytest.raises(raydata.ConfigError, match="Name one of pusher, arm"):
        data.processor()
    with pytest.raises(raydata.ConfigError, match="No source of episodes is called 'web'"):
        data.processor("web")


def test_a_sources_processor_gives_the_mixs_sample(data, tmp_path):
    states, actions = write_robot(tmp_path / "copy.hdf5", 2, episodes=8)
    batch = epoch(data, 4, shuffle=False)[0]
    assert (batch["source"][2], int(batch["frame_index"][2])) == ("pusher", 2)
    data.processor("pusher").save(tmp_path / "processor.json")
    processor = raydata.load_processor(tmp_path / "processor.json")
    frame = np.full((8, 12, 3), 50, np.uint8)
    steps = [{"obs/top": frame, "obs/state": state} for state in states[0, :3]]
    inputs = processor(steps)
    for name in ("state", "wrist"):
        np.testing.assert_array_equal(inputs["obs"][name], batch["obs"][name][2])
    for name in ("wrist_present", "state_present", "state_dim_mask"):
        np.testing.assert_array_equal(inputs[name], batch[name][2])
    restored = processor.actions(batch["action"][2], steps)
    np.testing.assert_allclose(restored, actions[0, 2:5], atol=1e-5)


def test_the_loss_and_the_metrics_count_only_real_actions(data):
    objective = MixObjective(data)
    batch = epoch(data, 24)[0]
    assert batch["action_is_pad"].any()
    output = torch.randn(batch["action"].shape, generator=torch.Generator().manual_seed(0))
    losses = []
    squares = {"pusher": [], "arm": []}
    for row, source in enumerate(batch["source"]):
        if source != "web":
            width = 2 if source == "pusher" else 3
            errors = (output - batch["action"])[row, ~batch["action_is_pad"][row], :width].numpy()
            losses.append((errors**2).mean())
            std = data.sources[source].statistics["actions"]["std"]
            squares[source].append(((errors * std) ** 2).mean())
    np.testing.assert_allclose(objective.loss(output, batch), losses, rtol=1e-5)

    outcomes = objective.outcomes(lambda part: part["output"], batch | {"output": output})
    metrics = objective.evaluate([outcomes]).metrics
    assert metrics["loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    for source, values in squares.items():
        assert metrics[f"{source}_rmse"] == pytest.approx(np.mean(values) ** 0.5, rel=1e-5)
    assert "rmse" not in metrics  # which would add one robot's units to another's


def test_the_reference_policy_reads_only_what_a_sample_has(data):
    torch.manual_seed(0)
    model = BehaviourCloning(data.lead, width=16)
    batch = epoch(data, 12)[0]
    actions = model(batch)
    assert not actions.transpose(1, 2)[~batch["action_dim_mask"]].any()
    noise = torch.randint_like(batch["obs"]["wrist"], 255)
    changed = model(batch | {"obs": batch["obs"] | {"wrist": noise}})
    assert torch.equal((changed != actions).flatten(1).any(dim=1), rows_of(batch, "arm"))


def recording(folder, name, mean, episodes, **options):
    states, actions = write_robot(folder / f"{name}.hdf5", 2, episodes=episodes, mean=mean)
    config = {"kind": "episodes", "path": str(folder / f"{name}.hdf5"), "embodiment": "arm"}
    return config | {"normalize": "mean_std", **options}, states, actions


def test_sources_of_one_embodiment_are_scaled_by_all_of_their_steps(tmp_path):
    relative = {"relative": {"actions": {"to": "obs/state"}}}
    monday, *first = recording(tmp_path, "monday", 0, 2, **relative)
    friday, *second = recording(tmp_path, "friday", 9, 5, **relative)
    sources = {"monday": monday, "friday": friday, "other": friday | {"embodiment": "other"}}
    data = raydata.open(ingest({"kind": "mix", "sources": sources}, tmp_path / "store").uri)
    states, actions = (
        np.concatenate(pair).reshape(-1, 2) for pair in zip(first, second, strict=True)
    )
    (batch,) = epoch(data, data.splits["train"], shuffle=False)
    other = rows_of(batch, "other")
    for key, values in (("obs/state", states), ("actions", actions - states)):
        scaled = (values - values.mean(axis=0)) / values.std(axis=0)
        np.testing.assert_allclose(batch[key][~other], scaled, atol=1e-5)
        np.testing.assert_allclose(batch[key][other].mean(axis=0), 0, atol=1e-5)
    inputs = data.processor("monday")({"obs/state": states[0]})
    np.testing.assert_array_equal(inputs["obs/state"], batch["obs/state"][0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"normalize": "min_max"}, "normalize"),
        ({"relative": {"actions": {"to": "obs/state"}}}, "relative"),
    ],
)
def test_an_embodiment_that_cannot_have_one_scale_is_refused(options, cause, tmp_path):
    sources = {
        "monday": recording(tmp_path, "monday", 0, 2)[0],
        "friday": recording(tmp_path, "friday", 9, 2, **options)[0],
    }
    with pytest.raises(raydata.ConfigError, match=f"one `embodiment`.*{cause}"):
        ingest({"kind": "mix", "sources": sources}, tmp_path / "store")


def test_a_run_keeps_its_shared_statistics_when_sources_grow_and_join(tmp_path):
    sources = {name: recording(tmp_path, name, mean, 2)[0] for name, mean in (("a", 0), ("b", 9))}
    before = ingest({"kind": "mix", "sources": sources}, tmp_path / "store")
    with raydata.Loader(before, 4, num_actors=0) as loader:
        next(iter(loader))
        state = loader.state_dict()
    recording(tmp_path, "b", 9, 5)
    sources["c"] = recording(tmp_path, "c", 30, 2)[0]
    after = ingest({"kind": "mix", "sources": sources}, tmp_path / "store")
    mean = before.sources["a"].statistics["actions"]["mean"]
    assert not np.allclose(after.sources["a"].statistics["actions"]["mean"], mean)
    for _ in range(2):
        with raydata.Loader(after, 4, num_actors=0, on_change="continue") as loader:
            loader.load_state_dict(state)
            next(iter(loader))
            state = json.loads(json.dumps(loader.state_dict()))
        for source in loader.data.sources.values():
            np.testing.assert_array_equal(source.statistics["actions"]["mean"], mean)


@pytest.mark.slow
def test_a_swept_policy_predicts_for_a_source_that_lacks_a_key(config, folder, tmp_path):
    sources = {name: config["sources"][name] for name in ("pusher", "arm")}
    mixed = {
        "kind": "mix",
        "sources": sources,
        "optional": "wrist",
        "val_ratio": 0.3,
        "test_ratio": 0.3,
    }
    space = {"cloning": family("raydata.models", "BehaviourCloning", width=8)}
    report = sweep(mixed, tmp_path, space, epochs=1, global_batch_size=8)
    model = raydata.load_model("m@staging", tmp_path)
    assert model.predict(str(folder / "pusher.hdf5")).num_rows == 8 * STEPS
    scores = raydata.evaluate("m@staging", model.data.uri, tmp_path, split="val")
    assert scores == pytest.approx(report["metrics"]["val"], rel=1e-5)
    assert {"pusher_rmse", "arm_rmse"} <= scores.keys()


@pytest.mark.slow
def test_the_ready_sweep_trains_on_three_public_robots_and_web_video(public, tmp_path):
    (tmp_path / "data").symlink_to(public)
    config = read_config(
        shutil.copy(Path(__file__).parents[3] / "tune/robots.yaml", tmp_path)
    ).values
    space = {"cloning": family("raydata.models", "BehaviourCloning", lr=0.003, width=32)}
    data = config["data"] | {"epoch_samples": 320}
    report = sweep(data, tmp_path / "out", space, epochs=2, global_batch_size=32)
    first, second = (entry["train_loss"] for entry in report["trials"][0]["history"])
    assert second < first
    errors = report["metrics"]["train"]
    assert errors["g1_rmse"] < 0.2  # in radians
    assert errors["bridge_rmse"] < 0.5
    assert 5 < errors["pusht_rmse"] < 100  # in pixels
    stored = raydata.open(report["store"])
    assert (
        report["scored"]["train"] == stored.splits["train"] - stored.sources["web"].splits["train"]
    )
    batch = epoch(stored.with_options(epoch_samples=10), 10)[0]
    widths = dict(zip(batch["source"], batch["action_dim_mask"].sum(dim=1).tolist(), strict=True))
    assert widths == {"g1": 26, "bridge": 7, "pusht": 2, "web": 0}
