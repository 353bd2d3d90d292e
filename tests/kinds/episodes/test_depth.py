"""Depth keeps its values, its type and its unit, and GR00T's names find the right dimensions."""

import json
import os
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from footage import ffmpeg
from robot_cases import STEPS, encoded, stored, tensor, whole, write_demos, write_steps
from robots import FRONT, LENGTHS, WRIST, numbers_of, state_of, write_lerobot

import raydata

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")

ROOT = Path(__file__).parents[3]
DEPTH = "observation.images.range"
MILLIMETRES = np.random.default_rng(0).integers(0, 65536, (STEPS, 8, 10, 1), np.uint16)
METRES = np.where(MILLIMETRES < 2000, np.nan, MILLIMETRES / 1000).astype(np.float32)


def in_hdf5(folder):
    def add(group, episode):
        group["obs/depth_mm"] = MILLIMETRES
        group["obs/depth_m"] = METRES

    return write_demos(folder / "demos.hdf5", add, episodes=[0]), "obs/"


def in_zarr(folder):
    group = zarr.open_group(folder / "demos.zarr", mode="w")
    group["meta/episode_ends"] = np.array([STEPS])
    group["data/action"] = state_of(0, np.arange(STEPS))
    group["data/depth_mm"] = MILLIMETRES
    group["data/depth_m"] = METRES
    return folder / "demos.zarr", ""


def in_rlds(folder):
    image = {"image": {"dtype": "uint16", "shape": {"dimensions": ["8", "10", "1"]}}}
    features = {"action": tensor("float32", 1), "depth_m": tensor("float32", 8, 10, 1)}
    steps = {
        "action": [float(step) for step in range(STEPS)],
        "depth_m": METRES.ravel().tolist(),
        "depth_mm": [encoded(depth[..., 0], "PNG") for depth in MILLIMETRES],
    }
    (folder / "rlds").mkdir()
    return write_steps(folder / "rlds", features | {"depth_mm": image}, [steps]), ""


@pytest.mark.parametrize("write", [in_hdf5, in_zarr, in_rlds])
def test_depth_is_exact_in_batches_and_live_though_all_else_is_normalised(write, tmp_path):
    path, group = write(tmp_path)
    data = stored(path, tmp_path / "store", normalize="mean_std")
    batch = whole(data)
    processor = data.processor()
    step = {f"{group}depth_mm": MILLIMETRES[1, ..., 0], f"{group}depth_m": METRES[1]}
    for key, true in zip(step, (MILLIMETRES, METRES), strict=True):
        assert key not in data.statistics
        np.testing.assert_array_equal(batch[key].numpy(), true, strict=True)
        np.testing.assert_array_equal(processor(step)[key], true[1], strict=True)
    with pytest.raises(raydata.InputError, match="dataset's type and unit"):
        processor(step | {f"{group}depth_mm": np.nan_to_num(METRES[1])})
    with pytest.raises(raydata.InputError, match="as millimetres are"):
        processor(step | {f"{group}depth_m": MILLIMETRES[1]})


def test_depth_is_normalised_if_it_is_named(tmp_path):
    with h5py.File(in_hdf5(tmp_path)[0], "a") as file:
        file["data/demo_0/obs/depth_m"][:] = MILLIMETRES / 1000
    data = stored(tmp_path / "demos.hdf5", tmp_path / "store", normalize={"obs/depth_m": "min_max"})
    assert whole(data)["obs/depth_m"].abs().max() == pytest.approx(1)


def test_a_shared_video_of_sixteen_bits_gives_each_episode_its_own_values(tmp_path):
    root = write_lerobot(tmp_path / "raw", "v3.0")
    numbers = np.array(numbers_of(0, 1, 2, 3), np.uint16)
    values = 400 * numbers[:, None, None] + np.arange(80, dtype=np.uint16).reshape(8, 10)
    video = root / f"videos/{FRONT}/chunk-000/file-000.mp4"
    video.unlink()
    raw = "-f rawvideo -pix_fmt gray16le -s 10x8 -r 10 -i - -c:v ffv1 -f matroska"
    ffmpeg(*raw.split(), video, feed=values.astype("<u2").tobytes())
    info = json.loads((root / "meta/info.json").read_text())
    facts = {"video.is_depth_map": True, "video.pix_fmt": "gray16le"}
    info["features"][FRONT] = {"dtype": "video", "shape": [8, 10, 1], "info": facts}
    (root / "meta/info.json").write_text(json.dumps(info))
    data = stored(root, tmp_path / "store", drop_keys=WRIST)
    np.testing.assert_array_equal(whole(data)[FRONT].numpy(), values[..., None], strict=True)
    assert data.features[FRONT]["is_depth"]
    video.unlink()
    with pytest.raises(raydata.InputError, match=r"has no videos here.*`drop_keys`"):
        stored(root, tmp_path / "store", drop_keys=WRIST)


RECORD = """
import sys
import numpy as np
from lerobot.datasets import LeRobotDataset

root, key = sys.argv[1:]
depth = {"dtype": "video", "shape": (64, 64, 1), "names": None, "info": {"is_depth_map": True}}
features = {"action": {"dtype": "float32", "shape": (2,), "names": None}}
features |= {f"{key}_mm": depth, f"{key}_m": dict(depth, info={"is_depth_map": True})}
dataset = LeRobotDataset.create("a/b", 10, root=root, features=features)
rng = np.random.default_rng(0)
for steps in (3, 4):
    for _ in range(steps):
        values = rng.integers(200, 9000, (64, 64, 1), np.uint16)
        frame = {f"{key}_mm": values, f"{key}_m": (values / 1000).astype(np.float32)}
        dataset.add_frame(frame | {"action": rng.random(2, np.float32), "task": "look"})
    dataset.save_episode()
dataset.finalize()
for unit in ("mm", "m"):
    loaded = LeRobotDataset("a/b", root=root, depth_output_unit=unit)
    np.save(f"{root}/{unit}.npy", [sample[f"{key}_{unit}"][0].numpy() for sample in loaded])
"""


@pytest.mark.slow
def test_lerobots_coded_depth_equals_its_own_reading_in_the_recorded_unit(tmp_path):
    python = Path(os.environ.get("RAYDATA_LEROBOT", ROOT / ".venv-lerobot/bin/python"))
    if not python.exists():
        pytest.skip("`make lerobot` has not been run")
    environment = os.environ | {"PYTHONPATH": "", "HF_HOME": str(tmp_path / "hub")}
    command = [python, "-c", RECORD, tmp_path / "raw", DEPTH]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    batch = whole(stored(tmp_path / "raw", tmp_path / "store", normalize="mean_std"))
    millimetres = batch[f"{DEPTH}_mm"].numpy()[..., 0]
    metres = batch[f"{DEPTH}_m"].numpy()[..., 0]
    assert (millimetres.dtype, metres.dtype) == (np.uint16, np.float32)
    # LeRobot computes in float32, and so rounds a few of the codes the other way.
    errors = np.abs(millimetres - np.load(tmp_path / "raw/mm.npy"))
    assert errors.max() <= 1 and errors.mean() < 0.005
    np.testing.assert_allclose(metres, np.load(tmp_path / "raw/m.npy"), atol=1e-5)


MODALITY = {
    "state": {"arm": {"start": 0, "end": 2}, "hand": {"start": 2, "end": 3}},
    "action": {
        "arm": {"start": 1, "end": 2},
        "clock": {"start": 0, "end": 1, "original_key": "timestamp"},
    },
    "video": {"ego_view": {"original_key": FRONT}},
    "annotation": {"human.task_description": {"original_key": "task_index"}},
}


def test_the_names_of_modality_json_are_keys_for_rename(tmp_path):
    root = write_lerobot(tmp_path / "raw", "v2.1")
    (root / "meta/modality.json").write_text(json.dumps(MODALITY))
    rename = {
        "state.hand + state.arm": "state",
        "action.arm + action.clock": "action",
        "video.ego_view": "camera",
    }
    data = stored(root, tmp_path / "store", rename=rename, keys=["state", "action", "camera"])
    batch = whole(raydata.open(data.uri))
    steps = np.arange(LENGTHS[0])
    states = state_of(0, steps).astype(np.float32)
    assert np.array_equal(batch["state"][steps], states[:, [2, 0, 1]])
    assert np.array_equal(batch["action"][steps].T, np.float32([-states[:, 1], steps * 0.113]))
    assert data.cameras == ["camera"] and data.processor().keys[0] == FRONT
    rename = {"state.hand": "state", "action.arm": "action", "video.ego_view": "camera"}
    assert np.array_equal(whole(data.with_options(rename=rename))["state"][steps], states[:, 2:])

    (root / "meta/modality.json").write_text(json.dumps({"state": {"arm": {"start": 0}}}))
    data = stored(root, tmp_path / "other", keys="action")
    assert "modality.json lacks 'end'" in data.report["warnings"][0]
