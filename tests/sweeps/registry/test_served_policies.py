"""A registered model of episodes acts on a live observation as it does on a stored step."""

import base64
import shutil

import numpy as np
import pandas as pd
import pytest
from robot_cases import encoded, write_demos
from serving_cases import serving
from sweep_cases import family, served, sweep

import raydata

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spare_decoder")]

STEPS = 4
EPISODES = range(12)
#: The arm has two cameras and three joints, and the cart has one camera and two wheels.
SHAPES = {
    "arm": {"obs/top": (16, 24, 3), "obs/wrist": (8, 8, 3), "obs/joints": (3,), "actions": (3,)},
    "cart": {"obs/front": (12, 12, 3), "obs/wheels": (2,), "actions": (2,)},
}
RENAMES = {
    "arm": {"obs/top": "camera", "obs/wrist": "wrist", "obs/joints": "state", "actions": "action"},
    "cart": {"obs/front": "camera", "obs/wheels": "state", "actions": "action"},
}


def step_of(robot, episode, step):
    rng = np.random.default_rng([len(robot), episode, step])
    return {
        key: rng.integers(0, 256, shape, np.uint8) if shape[1:] else rng.normal(50, 9, shape)
        for key, shape in SHAPES[robot].items()
    }


def observed(robot, step):
    return {key: value for key, value in step_of(robot, 0, step).items() if key != "actions"}


def as_json(observation):
    return {
        key: base64.b64encode(encoded(value, "PNG")).decode() if value.ndim > 1 else value.tolist()
        for key, value in observation.items()
    }


def robot_config(robot, folder):
    def fill(group, episode):
        del group["actions"]
        for key in SHAPES[robot]:
            group[key] = np.stack([step_of(robot, episode, step)[key] for step in range(STEPS)])

    return {
        "kind": "episodes",
        "path": write_demos(folder / f"{robot}.hdf5", fill, EPISODES),
        "rename": RENAMES[robot],
        "offsets": {"state": [-1, 0], "action": [0, 1]},
        "relative": {"action": {"to": "state"}},
        "normalize": "mean_std",
        "pad_to": {"state": 4, "action": 4},
        "size": [8, 8],
        "cache": "raw",
        "val_ratio": 0.3,
        "test_ratio": 0.3,
    }


def trained(data, folder):
    space = {"m": family("raydata.models", "BehaviourCloning", width=8)}
    sweep(data, folder / "out", space, epochs=1, global_batch_size=8)
    return raydata.load_model("m@staging", folder / "out")


def test_a_model_acts_on_an_observation_as_on_the_stored_step_and_needs_no_store(tmp_path):
    config = robot_config("arm", tmp_path)
    for_files = trained(config, tmp_path).predict(config["path"]).to_pandas()
    wanted = for_files.set_index(["episode_index", "frame_index"])["prediction"]
    shutil.rmtree(tmp_path / "out/store")
    model = raydata.load_model("m@staging", tmp_path / "out")
    assert model.files["processor.json"] == model.processor().encode()
    steps = [observed("arm", step) for step in range(3)]
    for step in range(3):
        actions = model.act(steps[: step + 1])
        assert actions.shape == (2, 3) and abs(actions.mean() - 50) < 25
        np.testing.assert_allclose(actions, np.stack(wanted[0, step]), rtol=1e-5)

    row = steps[2] | {"history": steps[:2]}
    assert model.predict(row)["prediction"].to_pylist() == [actions.tolist()]
    in_mlflow = served(tmp_path / "out")
    assert in_mlflow.predict(pd.DataFrame([row]))["prediction"][0] == actions.tolist()
    sent = as_json(steps[2]) | {"history": [as_json(steps[1])]}
    with serving(in_mlflow) as client:
        for body in ({"inputs": sent}, {"instances": [sent]}, [sent]):
            assert client.answer(body) == [{"prediction": actions.tolist()}]
        assert "Set `history`" in client.refusal([as_json(steps[2])])
        flawed = sent | {"obs/joints": [1, None, 3]}
        assert "Row 2: The observation: 'obs/joints' has NaN" in client.refusal([sent, flawed])
        del sent["obs/wrist"]
        assert "lacks 'obs/wrist'" in client.refusal([sent])


def test_a_model_of_a_mix_acts_for_each_robot_in_its_own_width(tmp_path):
    sources = {robot: robot_config(robot, tmp_path) for robot in SHAPES}
    model = trained({"kind": "mix", "sources": sources, "optional": ["wrist"]}, tmp_path)
    data = raydata.open(tmp_path / "out/store")
    with raydata.Loader(data, 999, shuffle=False, num_actors=0) as loader:
        (batch,) = loader
    outputs = model(batch)
    rows = []
    wanted = []
    for robot in SHAPES:
        place = batch["source"].index(robot) + 1
        steps = [step_of(robot, int(batch["episode_index"][place]), step) for step in (0, 1)]
        inputs = data.processor(robot)(steps)
        assert inputs["wrist_present"] == (robot == "arm") and inputs["source"] == robot
        for key, value in inputs.items():
            assert np.array_equal(value, batch[key][place]), key
        wanted.append(data.processor(robot).actions(outputs[place], steps))
        assert wanted[-1].shape == (2, *SHAPES[robot]["actions"])
        rows.append(as_json(steps[1]) | {"history": [as_json(steps[0])], "source": robot})
    shutil.rmtree(tmp_path / "out/store")
    with serving(served(tmp_path / "out")) as client:
        for answer, actions in zip(client.answer(rows), wanted, strict=True):
            np.testing.assert_allclose(answer["prediction"], actions, rtol=1e-5)
        assert "did you mean 'cart'" in client.refusal([rows[1] | {"source": "kart"}])
        del rows[0]["source"]
        assert "Set `source` to one of: arm, cart" in client.refusal(rows[:1])
