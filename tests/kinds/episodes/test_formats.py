"""Each format's samples equal what its own library reads."""

import io
import json
import os
import shutil
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pytest
import torch
import zarr
from footage import numbered_frames
from helpers import epoch, ingest
from PIL import Image
from pyarrow import parquet
from robots import FRONT, LENGTHS, WRIST, rows_of, write_hdf5, write_lerobot
from tfrecord_files import parse, unframed

import raydata
from raydata.core.order.positions import BatchSlice
from raydata.core.source import LoadStats
from raydata.tasks.jobs import in_order

pytestmark = pytest.mark.usefixtures("spare_decoder")

ROOT = Path(__file__).parents[3]
LUMA = [0.299, 0.587, 0.114]


def whole(data, split="train"):
    return epoch(data, data.splits[split], split=split, shuffle=False)[0]


def stored(path, out, **options):
    return ingest({"kind": "episodes", "path": path, **options}, out)


def samples_at(data, indices):
    source = data.source(in_order("train", 1))
    samples = [next(source.samples(BatchSlice(0, i, 0, 1), LoadStats()))[1] for i in indices]
    return source.finish(samples, len(samples), None)


@pytest.mark.slow
def test_samples_equal_lerobots_for_its_sample_and_for_its_own_conversion(public, tmp_path):
    python = Path(os.environ.get("RAYDATA_LEROBOT", ROOT / ".venv-lerobot/bin/python"))
    if not python.exists():
        pytest.skip("`make lerobot` has not been run")
    camera = "observation.images.cam_high"
    sample = public / "robot/lerobot_g1"
    deltas = {
        camera: [-0.1, 0],
        "action": [n / 30 for n in range(50)],
        "observation.state": [-1 / 30],
    }
    indices = [0, 1, 200, 360, 392, 393, 394, 600, 735]
    program = (
        "import json, sys; from benchmarks.lerobot_peer import *; a = json.loads(sys.argv[1]); "
        "convert(a[0], a[1], 2); save_samples(*a[1:])"
    )
    arguments = [str(sample), str(tmp_path / "v3"), deltas, indices, str(tmp_path / "theirs.npz")]
    environment = os.environ | {"PYTHONPATH": "", "HF_HOME": str(tmp_path / "hub")}
    command = [python, "-c", program, json.dumps(arguments)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    theirs = dict(np.load(tmp_path / "theirs.npz"))
    theirs[camera] = np.moveaxis(theirs[camera], 2, -1)
    converted = stored(tmp_path / "v3", tmp_path / "a", delta_timestamps=deltas)
    original = stored(sample, tmp_path / "b", delta_timestamps=deltas, episodes=[1, 2])
    for data, renumbered in ((converted, ()), (original, ("episode_index", "index"))):
        ours = samples_at(data, indices)
        assert ours.keys() == theirs.keys() and data.splits == {"train": 736}
        for key in ours.keys() - {*renumbered}:
            assert np.array_equal(ours[key], theirs[key]), key


def test_hdf5_equals_h5pys_reading(tmp_path):
    path = write_hdf5(tmp_path / "lift.hdf5", demos=12)
    data = stored(path, tmp_path / "store", delta_timestamps={"actions": [0.05]})
    batch = whole(data)
    val = whole(data, "val")
    assert set(val["episode_index"].tolist()) == {1} and set(batch["task"]) == {"Lift"}
    with h5py.File(path) as file:
        demos = [file[f"data/demo_{number}"] for number in range(12) if number != 1]
        for key in ("obs/agentview_image", "obs/eef_pos", "next_obs/eef_pos", "dones"):
            true = torch.from_numpy(np.concatenate([demo[key] for demo in demos]))
            assert torch.equal(batch[key], true) and batch[key].dtype == true.dtype
        assert np.array_equal(batch["actions"][:4, 0], demos[0]["actions"][1:])


def test_several_hdf5_files_and_an_episode_that_disagrees(tmp_path):
    (tmp_path / "raw").mkdir()
    write_hdf5(tmp_path / "raw/a.hdf5")
    with h5py.File(write_hdf5(tmp_path / "raw/b.hdf5"), "a") as file:
        file["data"].attrs["problem_info"] = json.dumps({"language_instruction": "open it"})
        file["data"].attrs["macros_image_convention"] = "opengl"
        del file["data/demo_0/dones"], file["data/demo_2/actions"]
        file["data/demo_0/dones"] = [True]
        file["data/demo_2/actions"] = np.zeros((7, 4))
    data = stored(tmp_path / "raw", tmp_path / "store", max_bad_fraction=1)
    short, wide = data.report["rejected"]
    assert short["source"] == "b.hdf5/demo_0"
    assert short["reason"].startswith("disagrees: 'dones' has 1 step, and it has 5")
    assert "its 'actions' is float64 [4]" in wide["reason"]
    assert set(whole(data, "val")["task"]) == {"Lift", "open it"}
    assert "upside down" in data.report["warnings"][0]
    os.truncate(tmp_path / "raw/b.hdf5", 3000)
    with pytest.raises(raydata.InputError, match=r"b\.hdf5 is damaged"):
        stored(tmp_path / "raw", tmp_path / "store")


@pytest.mark.slow
@pytest.mark.parametrize("zipped", [False, True])
def test_push_t_equals_zarrs_reading(zipped, public, tmp_path):
    path = public / "robot/pusht.zarr"
    source = shutil.make_archive(tmp_path / "pusht.zarr", "zip", path) if zipped else path
    data = stored(source, tmp_path / "store")
    group = zarr.open_group(path, mode="r")
    batch = whole(data)
    for key, array in group["data"].arrays():
        assert np.array_equal(batch[key], array[:]), key
    assert data.cameras == ["img"] and batch["img"].dtype == torch.uint8
    ends = group["meta/episode_ends"][:]
    assert np.bincount(batch["episode_index"]).tolist() == np.diff(ends, prepend=0).tolist()
    with pytest.raises(raydata.ConfigError, match="Set `fps`"):
        data.with_options(delta_timestamps={"action": [0.1]})


def test_a_zarr_of_pickles_is_not_opened(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    group["meta/episode_ends"] = np.array([2])
    group["data/action"] = np.zeros(2)
    metadata = json.loads((path := tmp_path / "a.zarr/data/action/.zarray").read_text())
    path.write_text(json.dumps(metadata | {"compressor": {"id": "pickle"}}))
    with pytest.raises(raydata.InputError, match=r"cannot be read .*pickle"):
        stored(tmp_path / "a.zarr", tmp_path / "store")


@pytest.mark.slow
def test_rlds_equals_protobufs_reading(public, tmp_path):
    with pytest.raises(raydata.RunError, match=r"(?s)25 of 25 inputs of the val.*-val\.tfrecord"):
        stored(public / "robot/rlds_bridge", tmp_path, last_step="keep")
    data = stored(public / "robot/rlds_bridge", tmp_path, last_step="keep", episodes=[*range(25)])
    (shard,) = (public / "robot/rlds_bridge").glob("*/*train.tfrecord*")
    records = [parse(record) for record in unframed(shard.read_bytes())]
    batch = whole(data)

    def true(key):
        return [value for record in records for value in record[f"steps/{key}"]]

    for key in ("action", "observation/state", "reward", "is_last", "language_embedding"):
        assert batch[key].flatten().tolist() == true(key)
    assert batch["action"].shape[1:] == (7,) and batch["is_last"].dtype == torch.bool
    assert batch["task"] == [text.decode() for text in true("language_instruction")]
    for key in data.cameras:
        pictures = np.stack([Image.open(io.BytesIO(jpeg)) for jpeg in true(key)])
        assert np.abs((batch[key].numpy().astype(int) - pictures) @ LUMA).mean() < 1
    ids = batch["episode_metadata/episode_id"][batch["frame_index"] == 0].tolist()
    assert ids == [record["episode_metadata/episode_id"][0] for record in records]
    assert len(data.cameras) == 4


def test_lerobots_images_in_parquet_and_a_moved_store(tmp_path):
    root = write_lerobot(tmp_path / "raw", "v2.1")
    frames = numbered_frames(LENGTHS[0])
    files = [io.BytesIO() for _ in frames]
    for frame, file in zip(frames, files, strict=True):
        Image.fromarray(frame).save(file, "PNG")
    column = pa.array([{"bytes": file.getvalue(), "path": "a.png"} for file in files])
    parquet.write_table(
        rows_of(0).append_column(FRONT, column), root / "data/chunk-000/episode_000000.parquet"
    )
    info = json.loads((root / "meta/info.json").read_text())
    info["features"][FRONT]["dtype"] = "image"
    info["features"][WRIST]["info"] = {"video.is_depth_map": True}
    (root / "meta/info.json").write_text(json.dumps(info))
    with pytest.raises(raydata.InputError, match=f"'{WRIST}' is a video of depth.*`drop_keys`"):
        stored(root, tmp_path / "a", episodes=0)
    stored(root, tmp_path / "a", episodes=0, drop_keys=WRIST)
    (tmp_path / "a").rename(tmp_path / "b")
    pairs = whole(raydata.open(tmp_path / "b").with_options(offsets={FRONT: [-1, 0]}))[FRONT]
    assert np.array_equal(pairs[:, 1], frames) and np.array_equal(pairs[1:, 0], frames[:-1])
