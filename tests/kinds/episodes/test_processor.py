"""The processor gives a live step what the loader gives a stored one, and undoes it for actions."""

import json
import shutil
import subprocess
import sys
from collections import deque

import av
import numpy as np
import pytest
import torch
import zarr
from pyarrow import parquet
from robot_cases import encoded, stored, whole, write_demos
from tfrecord_files import parse, unframed

import raydata
from raydata.core.order.positions import BatchSlice
from raydata.core.source import LoadStats
from raydata.tasks.jobs import in_order

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")

G1_CAMERA = "observation.images.cam_high"
STEPS = 6
PLACES = {"episode_index", "frame_index"}


def sample_at(data, index):
    source = data.source(in_order("train", 1))
    _, sample = next(source.samples(BatchSlice(0, index, 0, 1), LoadStats()))
    return {key: value[0] for key, value in flat(source.finish([sample], 1, None)).items()}


def flat(sample):
    return {key: value for key, value in (sample | sample.get("obs", {})).items() if key != "obs"}


def assert_as_loaded(inputs, sample, cameras=()):
    inputs = flat(inputs)
    assert set(sample) - set(inputs) <= {*PLACES, "task", "action", "action_is_pad"}
    for key, value in inputs.items():
        if isinstance(value, str):
            assert value == sample[key]
            continue
        loaded = sample[key].numpy()
        assert (value.dtype, value.shape) == (loaded.dtype, loaded.shape), key
        if key in cameras:
            assert np.abs(value.astype(int) - loaded).mean() < 1, key
        else:
            assert np.array_equal(value, loaded), key


def g1(robots):
    """A config, and the first steps of its first episode as other libraries read them."""
    root = robots / "lerobot_g1"
    steps = parquet.read_table(root / "data/chunk-000/episode_000001.parquet")[:20].to_pylist()
    with av.open(root / f"videos/chunk-000/{G1_CAMERA}/episode_000001.mp4") as video:
        for step, frame in zip(steps, video.decode(video=0), strict=False):
            step[G1_CAMERA] = frame.to_ndarray(format="rgb24")
    options = {
        "episodes": [1],
        "rename": {G1_CAMERA: "camera", "observation.state": "state"},
        "relative": {"action": {"to": "state", "except": list(range(14, 26))}},
        "normalize": "quantile",
    }
    return root, options, steps


def bridge(robots):
    root = robots / "rlds_bridge"
    (file,) = root.glob("*/*.tfrecord-*")
    record = parse(next(iter(unframed(file.read_bytes()))))
    steps = [
        {
            "observation": {
                "image_0": picture,
                "state": record["steps/observation/state"][7 * step : 7 * step + 7],
            },
            "action": record["steps/action"][7 * step : 7 * step + 7],
        }
        for step, picture in enumerate(record["steps/observation/image_0"])
    ]
    options = {
        "episodes": [0],
        "rename": {"observation/image_0": "camera", "observation/state": "state"},
        "keys": ["camera", "state", "action"],
        "deltas": {"action": {"except": [6]}},
        "normalize": "mean_std",
    }
    return root, options, steps


def push_t(robots):
    root = robots / "pusht.zarr"
    arrays = {
        key: zarr.open(root, mode="r")[f"data/{key}"][:20] for key in ("img", "state", "action")
    }
    steps = [{key: values[step] for key, values in arrays.items()} for step in range(20)]
    options = {
        "episodes": [0],
        "rename": {"img": "camera", "state[0:2]": "state"},
        "keys": ["camera", "state", "action"],
        "relative": {"action": {"to": "state"}},
        "normalize": "min_max",
    }
    return root, options, steps


@pytest.mark.slow
@pytest.mark.parametrize("robot", [g1, bridge, push_t])
def test_a_raw_step_gives_the_loaders_sample_and_its_actions_come_back(robot, public, tmp_path):
    root, options, steps = robot(public / "robot")
    options |= {"offsets": {"action": [0, 1, 2, 3]}, "pad_to": {"state": 32, "action": 32}}
    recorded = stored(root, tmp_path / "store", **options)
    for sizing in ({}, {"size": [224, 224]}, {"size": [48, 56], "fit": "letterbox"}):
        data = recorded.with_options(**sizing)
        data.processor().save(tmp_path / "processor.json")
        assert (tmp_path / "processor.json").stat().st_size < 20_000
        processor = raydata.load_processor(tmp_path / "processor.json")
        for step in (0, 5):
            sample = sample_at(data, step)
            inputs = processor(steps[step])
            assert {"camera", "state", "state_dim_mask", "action_dim_mask"} <= inputs.keys()
            assert_as_loaded(inputs, sample, ["camera"])
            raw = np.array([later["action"] for later in steps[step : step + 4]], np.float32)
            actions = processor.actions(sample["action"], steps[step])
            assert actions.dtype == raw.dtype and actions.shape == raw.shape
            np.testing.assert_allclose(actions, raw, rtol=1e-6, atol=1e-6)


def step_of(episode, step):
    rng = np.random.default_rng([episode, step])
    return {
        "obs/top": rng.integers(0, 256, (16, 24, 3), np.uint8),
        "obs/joints": rng.normal(size=3),
        "obs/grip": np.float32(rng.random()),
        "obs/contacts": rng.integers(0, 5, 2),
        "rewards": np.float32(step),
        "actions": rng.normal(size=3).astype(np.float32),
        "base_action": rng.integers(0, 2, 1),
    }


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    def fill(group, episode):
        del group["actions"]
        group.attrs["num_samples"] = STEPS
        for key in step_of(0, 0):
            group[key] = np.stack([step_of(episode, step)[key] for step in range(STEPS)])

    folder = tmp_path_factory.mktemp("demos")
    path = write_demos(folder / "demos.hdf5", fill, episodes=range(2))
    return stored(path, folder / "store", fps=10)


@pytest.fixture(scope="module")
def arm(demos):
    rename = {"obs/joints + obs/grip": "state", "obs/top": "top", "actions": "action"}
    return demos.with_options(
        rename=rename,
        offsets={"action": [0, 1]},
        relative={"action": {"to": "state[0:3]"}},
        normalize="mean_std",
        size=[8, 8],
    )


def without_outcomes(sample):
    return {key: value for key, value in sample.items() if key != "base_action"}


@pytest.mark.parametrize("rate", [10, 5])
def test_a_history_gives_the_loaders_offsets_from_the_first_step_on(arm, rate):
    offsets = {"top": [-1, 0], "state": [-2, 0], "obs/contacts": [-1, 0], "action": [0, 1]}
    data = arm.with_options(offsets=offsets, rate=rate)
    processor = data.processor()
    assert (processor.history, processor.rate, processor.action_offsets) == (3, rate, [0, 1])
    latest = deque(maxlen=processor.history)
    for step in range(0, STEPS, 10 // rate):
        latest.append(step_of(0, step))
        assert_as_loaded(processor(latest), without_outcomes(sample_at(data, step)))
    with pytest.raises(raydata.InputError, match=r"reach 2 steps back.*list of the latest 3"):
        processor(latest[-1])
    del latest[0]["obs/grip"]
    with pytest.raises(raydata.InputError, match="at offset -2 lacks 'obs/grip'"):
        processor(latest)


def test_with_shape_meta_the_future_repeats_the_present_as_at_an_episodes_end(demos):
    obs = {"top": {"type": "rgb", "shape": [8, 8, 3]}, "grip": {"type": "low_dim", "shape": [1]}}
    meta = {"obs": obs, "action": {"shape": [3]}}
    data = demos.with_options(shape_meta=meta, clip_len=3, normalize="min_max")
    processor = data.processor()
    assert processor.keys == ["obs/top", "obs/grip"]
    assert_as_loaded(processor(step_of(0, STEPS - 1)), sample_at(data, STEPS - 1))
    with pytest.raises(raydata.InputError, match="no place for earlier ones"):
        processor([step_of(0, 0), step_of(0, 1)])


def test_frames_from_a_larger_cache_are_scaled_twice_alike(demos, tmp_path):
    options = {"size": [8, 8], "cache": "raw", "cache_size": [12, 12]}
    data = stored(demos.config.path, tmp_path, **options)
    assert np.array_equal(data.processor()(step_of(0, 2))["obs/top"], sample_at(data, 2)["obs/top"])


def test_actions_go_back_into_the_keys_the_order_and_the_types_of_the_robot(demos):
    rename = {"base_action + actions[2] + actions[0:2]": "action"}
    data = demos.with_options(rename=rename, normalize="mean_std", pad_to={"action": 6})
    actions = data.processor().actions(whole(data)["action"] + 1e-7)
    for key, values in actions.items():
        raw = np.stack([step_of(*divmod(index, STEPS))[key] for index in range(2 * STEPS)])
        assert values.dtype == raw.dtype
        np.testing.assert_allclose(values, raw, atol=1e-5)
    assert actions.keys() == {"actions", "base_action"}


def test_lists_tensors_and_image_files_give_what_arrays_give(arm):
    processor = arm.processor()
    step = step_of(0, 1)
    assert set(processor.keys) == {"obs/top", "obs/joints", "obs/grip", "obs/contacts"}
    sample = without_outcomes(sample_at(arm, 1))
    assert_as_loaded(processor({key: value.tolist() for key, value in step.items()}), sample)
    assert_as_loaded(processor({key: torch.tensor(value) for key, value in step.items()}), sample)
    assert_as_loaded(processor(step | {"obs/top": encoded(step["obs/top"], "PNG")}), sample)


def test_normalize_on_a_camera_gives_the_frames_of_a_batch(arm):
    frames = np.stack([step_of(0, step)["obs/top"] for step in range(STEPS)])
    loaded = whole(arm)["top"][:STEPS]
    assert np.array_equal(arm.normalize("top", frames[0]), loaded[0])
    assert torch.equal(arm.normalize("top", torch.from_numpy(frames)), loaded)
    with pytest.raises(raydata.InputError, match=r"shape \[8, 24, 3\].*has \[16, 24, 3\]"):
        arm.normalize("top", frames[:, :8])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs/joints": None}, "lacks 'obs/joints'"),
        ({"obs/joints": np.zeros(4)}, r"'obs/joints' has the shape \[4\].*has \[3\]"),
        ({"obs/joints": [0, np.nan, 0]}, r"'obs/joints' has NaN at \[1\]"),
        ({"obs/joints": [0, 0, None]}, r"'obs/joints' has NaN at \[2\]"),
        ({"obs/grip": 1e300}, "'obs/grip' has an infinite value"),
        ({"obs/joints": [0, [1, 2], 3]}, "'obs/joints' is no array of numbers"),
        ({"obs/joints": "1 2 3"}, "no array of numbers"),
        ({"obs/contacts": [1, 1.5]}, "has 1.5, and the dataset has int64"),
        ({"obs/top": np.zeros((3, 16, 24), np.uint8)}, "channels to the last axis"),
        ({"obs/top": np.zeros((32, 48, 3), np.uint8)}, r"shape \[32, 48, 3\]"),
        ({"obs/top": np.full((16, 24, 3), 0.5)}, "whole numbers from 0 to 255"),
        ({"obs/top": np.full((16, 24, 3), np.nan)}, "'obs/top' has NaN"),
        ({"obs/top": encoded(np.zeros((8, 8, 3), np.uint8))}, r"picture of the shape \[8, 8\]"),
        ({"obs/top": b"no picture"}, "no readable PNG, JPEG or TIFF"),
    ],
)
def test_an_unfit_observation_is_refused_by_its_key(arm, changes, message):
    with pytest.raises(raydata.InputError, match=message):
        arm.processor()(step_of(0, 0) | changes)


def test_an_unfit_output_is_refused(arm):
    processor = arm.processor()
    with pytest.raises(
        raydata.InputError, match=r"shape \[3\], and a sample's actions have \[2, 3"
    ):
        processor.actions(np.zeros(3), step_of(0, 0))
    with pytest.raises(raydata.InputError, match="output has NaN"):
        processor.actions(np.full((2, 3), np.nan), step_of(0, 0))
    with pytest.raises(raydata.InputError, match="relative to 'obs/joints'"):
        processor.actions(np.zeros((2, 3)))


def test_a_file_that_is_no_processor_is_refused_by_name(arm, tmp_path):
    path = tmp_path / "processor.json"
    with pytest.raises(raydata.InputError, match=r"processor\.json"):
        raydata.load_processor(path)
    arm.processor().save(path)
    content = path.read_text()
    later = json.dumps(json.loads(content) | {"format_version": 99})
    for text, message in ((content[:-9], "damaged"), ("[]", "not a processor"), (later, "Upgrade")):
        path.write_text(text)
        with pytest.raises(raydata.InputError, match=rf"processor\.json.*{message}"):
            raydata.load_processor(path)


ON_THE_ROBOT = """
import sys
import numpy as np
import raydata

processor = raydata.load_processor("processor.json")
step = dict(np.load("step.npz"))
np.savez("result.npz", **processor(step), action=processor.actions(np.ones((2, 3)), step))
assert not {"ray", "torch", "numba", "pandas"} & sys.modules.keys()
"""


def test_a_saved_processor_needs_neither_ray_nor_torch_nor_the_store(arm, tmp_path):
    shutil.copytree(arm.uri, tmp_path / "store")
    options = {
        key: getattr(arm.config, key) for key in arm.config.given() if key in arm.batch_options
    }
    processor = raydata.open(tmp_path / "store").with_options(**options).processor()
    processor.save(tmp_path / "processor.json")
    shutil.rmtree(tmp_path / "store")
    step = step_of(0, 3)
    np.savez(tmp_path / "step.npz", **step)
    subprocess.run([sys.executable, "-c", ON_THE_ROBOT], cwd=tmp_path, check=True)
    result = dict(np.load(tmp_path / "result.npz"))
    assert np.array_equal(result.pop("action"), processor.actions(np.ones((2, 3)), step))
    assert_as_loaded(result, without_outcomes(sample_at(arm, 3)))
