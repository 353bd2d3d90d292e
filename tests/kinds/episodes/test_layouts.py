"""The layouts that robot tools write are read whole, and what is dropped is never opened."""

import base64
import json

import h5py
import imagecodecs
import numpy as np
import pyarrow as pa
import pytest
import zarr
from pyarrow import parquet
from robot_cases import (
    STEPS,
    actions_of,
    encoded,
    frames_of,
    from_init,
    rejected,
    stored,
    tensor,
    whole,
    write_demos,
    write_steps,
)
from robots import FRONT, LENGTHS, WRIST, rows_of, write_lerobot

import raydata
from raydata.models import BehaviourCloning

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")

ACTIONS = np.concatenate([actions_of(episode) for episode in range(3)])
FRAMES = np.concatenate([frames_of(episode) for episode in range(3)])


def near(frames, true):
    return np.abs(np.asarray(frames, int) - true).max() <= 4


def padded(files, dtype=np.uint8):
    rows = np.zeros((len(files), max(map(len, files)) + 300), dtype)
    for row, file in zip(rows, files, strict=True):
        row[: len(file)] = np.frombuffer(file, np.uint8)
    return rows


@pytest.mark.slow
def test_image_files_in_hdf5_are_cameras_however_they_are_packed(tmp_path):
    def add_cameras(group, episode):
        files = [encoded(frame) for frame in frames_of(episode)]
        cameras = group.create_group("obs")
        cameras["padded"] = padded(files)
        cameras["floats"] = padded(files, np.float32)
        cameras["columns"] = padded(files)[..., None]
        cameras["strings"] = np.array(files)
        cameras["opaque"] = padded(files).view(f"V{padded(files).shape[1]}").ravel()
        cameras["base64"] = [base64.b64encode(file).decode() for file in files]
        cameras["joined"] = np.frombuffer(b"".join(files), np.uint8)
        cameras["png"] = np.array([encoded(frame, "PNG") for frame in frames_of(episode)])
        ragged = cameras.create_dataset("ragged", (STEPS,), h5py.vlen_dtype(np.uint8))
        sparse = cameras.create_dataset("sparse", (STEPS, 4000), np.uint8, chunks=(1, 1000))
        for step, file in enumerate(files):
            ragged[step] = np.frombuffer(file, np.uint8)
            sparse[step, : len(file)] = np.frombuffer(file, np.uint8)
            cameras[f"series/{step + 8}"] = np.frombuffer(file, np.uint8)
        depths = [np.full((8, 8), 1000 * step + episode, np.uint16) for step in range(STEPS)]
        group["depth"] = np.array([encoded(depth, "PNG") for depth in depths])

    data = stored(write_demos(tmp_path / "a.hdf5", add_cameras), tmp_path / "store")
    batch = whole(data)
    assert len(data.cameras) == 11
    assert [camera for camera in data.cameras if not near(batch[camera], FRAMES)] == []
    assert batch["depth"][:5, 0, 0, 0].tolist() == [0, 1000, 2000, 3000, 1]


def test_isaac_labs_arrays_of_one_row_hold_for_every_step(tmp_path):
    def add_states(group, episode):
        group["initial_state/articulation/robot/root_pose"] = np.full((1, 7), episode, np.float32)
        group["states/articulation/robot/root_pose"] = np.ones((STEPS, 7), np.float32)
        group["obs/joint_pos"] = actions_of(episode)
        group["instruction"] = f"stack {episode}"
        group["goal"] = h5py.SoftLink("obs/joint_pos")
        group.parent.attrs["env_args"] = json.dumps({"sim_args": {"dt": 0.01, "decimation": 5}})

    data = stored(write_demos(tmp_path / "a.hdf5", add_states), tmp_path / "store")
    batch = whole(data)
    poses = batch["initial_state/articulation/robot/root_pose"]
    assert poses.shape == (12, 7) and poses[:, 0].tolist() == batch["episode_index"].tolist()
    assert np.array_equal(batch["actions"], ACTIONS) and np.array_equal(batch["goal"], ACTIONS)
    assert batch["instruction"][3:5] == ["stack 0", "stack 1"] and data.fps == 20
    assert BehaviourCloning(data).inputs == ["obs/joint_pos"]


def write_aloha(path, episode, compress):
    """Compressed, its RGB frames go to OpenCV, which encodes them as if they were BGR."""
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs["compress"] = compress
        file["action"] = actions_of(episode)
        file["observations/qpos"] = -actions_of(episode)
        if compress:
            files = [encoded(frame[..., ::-1]) for frame in frames_of(episode)]
            file["observations/images/top"] = padded(files)
            file["compress_len"] = np.array([[*map(len, files)]], np.float32)
        else:
            file["observations/images/top"] = frames_of(episode)


@pytest.mark.slow
def test_alohas_files_are_episodes_in_their_own_colours(tmp_path):
    for episode, number in enumerate((2, 9, 10)):
        write_aloha(tmp_path / f"raw/episode_{number}.hdf5", episode, compress=episode > 0)
    _, data = from_init(tmp_path / "raw", tmp_path)
    batch = whole(data.with_options(normalize="none", offsets={}))
    assert batch["episode_index"][::STEPS].tolist() == [2, 9, 10]
    assert np.array_equal(batch["action"], ACTIONS) and "compress_len" not in batch
    assert near(batch["observations/images/top"], FRAMES)

    (tmp_path / "raw/episode_11.hdf5").write_bytes(b"\x89HDF\r\n")
    data = stored(tmp_path / "raw", tmp_path / "store", bgr_keys=[], max_bad_fraction=0.3)
    assert list(rejected(data)) == ["episode_11.hdf5"]
    assert near(whole(data)["observations/images/top"][STEPS:], FRAMES[STEPS:, ..., ::-1])


@pytest.mark.slow
def test_maniskills_observations_are_in_step_with_its_actions(tmp_path):
    with h5py.File(tmp_path / "trajectory.h5", "w") as file:
        for episode in range(3):
            group = file.create_group(f"traj_{episode}", track_order=True)
            group["obs/sensor_data/base_camera/rgb"] = frames_of(episode, STEPS + 1)
            group["env_states/actors/cube"] = actions_of(episode, STEPS + 1)
            group["actions"] = actions_of(episode)
            group["terminated"] = np.zeros(STEPS, bool)
    (tmp_path / "trajectory.json").write_text('{"env_info": {"env_id": "PickCube-v1"}}')
    for options in ({}, {"drop_keys": "actions"}):
        batch = whole(stored(tmp_path / "trajectory.h5", tmp_path / "store", **options))
        assert np.array_equal(batch["env_states/actors/cube"], ACTIONS)
        assert np.array_equal(batch["obs/sensor_data/base_camera/rgb"], FRAMES)
        assert set(batch["task"]) == {"PickCube-v1"}


def test_umis_jpeg_xl_is_decoded_and_a_dropped_array_needs_no_codec(tmp_path):
    group = zarr.open_group(path := tmp_path / "a.zarr", mode="w", zarr_format=2)
    group["meta/episode_ends"] = np.array([4, 8, 12])
    group["meta/operator"] = np.array([7, 8, 9])
    group["data/action"] = ACTIONS
    group.create_array("data/camera0_rgb", data=FRAMES, chunks=(1, 16, 16, 3), compressors=None)
    folder = path / "data/camera0_rgb"
    for step, frame in enumerate(FRAMES):
        (folder / f"{step}.0.0.0").write_bytes(imagecodecs.jpegxl_encode(frame, lossless=True))
    metadata = json.loads((folder / ".zarray").read_text())
    codec = {"id": "imagecodecs_jpegxl", "level": 99, "lossless": False, "numthreads": 1}
    (folder / ".zarray").write_text(json.dumps(metadata | {"compressor": codec}))
    batch = whole(stored(path, tmp_path / "store"))
    assert np.array_equal(batch["camera0_rgb"], FRAMES)
    assert batch["meta/operator"][3:5].tolist() == [7, 8]

    (folder / ".zarray").write_text(json.dumps(metadata | {"compressor": {"id": "unheard of"}}))
    with pytest.raises(raydata.InputError, match=r"'camera0_rgb' .*unheard of.*`drop_keys`"):
        stored(path, tmp_path / "store")
    assert stored(path, tmp_path / "store", drop_keys="camera*").splits == {"train": 12}


@pytest.mark.slow
def test_keys_are_chosen_by_groups_and_globs_and_dropped_ones_stay_shut(tmp_path):
    def add_keys(group, episode):
        for key in ("obs/pos", "obs/left_depth", "obs/right_depth", "obscure", "next_obs/pos"):
            group[key] = actions_of(episode) + key.startswith("next")
        group["debug/link"] = h5py.ExternalLink("gone.hdf5", "x")
        group["intrinsics"] = np.eye(3)
        if episode == 1:
            group["only_here"] = np.zeros(STEPS)

    path = write_demos(tmp_path / "a.hdf5", add_keys)
    with pytest.raises(raydata.InputError, match=r"'debug/link' is a link.*`drop_keys`"):
        stored(path, tmp_path / "store")
    dropped = ["debug", "intrinsics", "only_here", "*_depth"]
    data = stored(path, tmp_path / "store", drop_keys=dropped, normalize="min_max")
    assert set(data.features) == {"actions", "obs/pos", "obscure", "next_obs/pos", "task"}
    batch = whole(data)
    assert batch["next_obs/pos"][0, 0] == batch["obs/pos"][1, 0]
    data = stored(path, tmp_path / "store", keys="obs", drop_keys="obs/left*")
    assert set(data.features) == {"obs/pos", "obs/right_depth", "task"}
    with pytest.raises(raydata.ConfigError, match=r"`drop_keys` cannot have 'wrist\*'"):
        stored(path, tmp_path / "store", drop_keys="wrist*")

    config, data = from_init(write_demos(path, add_keys, episodes=[0, 2]), tmp_path)
    assert config["drop_keys"] == ["debug/link", "intrinsics", "next_obs"]
    assert data.splits == {"train": 8}


@pytest.fixture
def lerobot(tmp_path):
    return lambda version: write_lerobot(tmp_path / "raw", version)


def edit_features(root, **features):
    info = json.loads((root / "meta/info.json").read_text())
    info["features"] |= features
    (root / "meta/info.json").write_text(json.dumps(info))


@pytest.mark.slow
def test_gr00ts_lerobot_has_no_frame_index_and_lists_a_camera_that_it_lacks(lerobot, tmp_path):
    root = lerobot("v2.1")
    files = sorted(root.glob("data/*/*.parquet"))
    for episode, path in enumerate(files):
        steps = LENGTHS[episode]
        depths = [np.full((8, 8), 300 * step, np.uint16) for step in range(steps)]
        columns = {
            "annotation.human.validity": [1] * steps,
            "clock": 1.7e9 + np.arange(steps) / 10,
            "depth": [{"bytes": encoded(depth, "PNG"), "path": ""} for depth in depths],
        }
        rows = rows_of(episode).drop_columns("frame_index")
        for name, values in columns.items():
            rows = rows.append_column(name, pa.array(values))
        parquet.write_table(rows, path)
    edit_features(
        root,
        egoview={"dtype": "video", "shape": [8, 8, 3]},
        clock={"dtype": "float32", "shape": [1]},
        depth={"dtype": "image", "shape": [8, 8, 1]},
    )
    config, data = from_init(root, tmp_path)
    assert config["drop_keys"] == ["egoview"] and data.cameras == [FRONT, WRIST]
    batch = whole(stored(root, tmp_path / "store", drop_keys=["observation.images", "egoview"]))
    steps = batch["frame_index"].numpy()
    assert len(steps) == sum(LENGTHS) and batch["annotation.human.validity"].all()
    assert np.array_equal(batch["clock"], 1.7e9 + steps / 10)
    assert np.array_equal(batch["depth"][:, 0, 0, 0], 300 * steps)

    parquet.write_table(parquet.read_table(files[1])[::-1], files[1])
    data = stored(root, tmp_path / "store", keys="action", max_bad_fraction=0.5)
    assert "not in the order of their `timestamp`" in rejected(data)["episode 1"]


def test_lerobots_rows_are_found_despite_a_stale_file_index(lerobot, tmp_path):
    root = lerobot("v3.0")
    true = whole(stored(root, tmp_path / "true", keys="action"))
    path = root / "meta/episodes/chunk-000/file-000.parquet"
    rows = parquet.read_table(path).to_pydict()
    parquet.write_table(pa.table(rows | {"data/file_index": [0, 0, 0, 7]}), path)
    batch = whole(stored(root, tmp_path / "store", keys="action"))
    assert np.array_equal(batch["action"], true["action"])
    assert stored(root, tmp_path / "store", keys="action", episodes=2).splits == {"train": 9}


def test_rlds_follows_its_template_and_reads_depth_exactly(tmp_path):
    def image(dtype, channels):
        return {"image": {"dtype": dtype, "shape": {"dimensions": ["8", "8", str(channels)]}}}

    metres = np.random.default_rng(0).random((STEPS, 8, 8, 1), np.float32)
    millimetres = (metres * 5000).astype(np.uint16)
    features = {
        "action": tensor("float32", 2),
        "metres": image("float32", 1),
        "millimetres": image("uint16", 1),
        "points": tensor("float32", -1, 3),
    }
    steps = {
        "action": actions_of(0).ravel().tolist(),
        "metres": [encoded(depth.view(np.uint8), "PNG") for depth in metres],
        "millimetres": [encoded(depth[..., 0], "PNG") for depth in millimetres],
    }
    template = "{SPLIT}/{DATASET}.{FILEFORMAT}-{SHARD_INDEX}"
    name = "train/toy.tfrecord-00000"
    root = write_steps(tmp_path / "raw", features, [steps], name, filepathTemplate=template)
    with pytest.raises(raydata.InputError, match=r"'points' is no image.*`drop_keys`"):
        stored(root, tmp_path / "store")
    config, data = from_init(root, tmp_path)
    batch = whole(data.with_options(normalize="none"))
    assert np.array_equal(batch["metres"], metres) and config["drop_keys"] == ["points"]
    assert np.array_equal(batch["millimetres"], millimetres)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "episodes"), [("lerobot_g1", 2), ("pusht.zarr", 8), ("rlds_bridge", 25)]
)
def test_public_datasets_load_from_the_config_that_init_writes(name, episodes, public, tmp_path):
    _, data = from_init(public / "robot" / name, tmp_path)
    assert data.report["counts"]["episodes"] == episodes
    assert (data.report["warnings"], data.report["rejected"]) == ([], [])
    with raydata.Loader(data, 2, num_actors=0) as loader:
        assert next(iter(loader))["action"].shape[:2] == (2, 8)


@pytest.mark.parametrize("flag", ["terminals", "timeouts"])
def test_episodes_that_lie_end_to_end_are_not_taken_for_one(tmp_path, flag):
    def ingest(ends, **options):
        with h5py.File(tmp_path / "hopper.hdf5", "w") as file:
            file["actions"] = np.ones((12, 2))
            file[flag] = np.isin(np.arange(12), ends)
        config = {"kind": "episodes", "path": tmp_path / "hopper.hdf5"}
        return raydata.ingest(config | options, tmp_path / "store", num_actors=0, progress=False)

    with pytest.raises(raydata.InputError, match=f"3 episodes end to end, by its '{flag}'"):
        ingest([3, 7, 11])
    with pytest.raises(raydata.InputError, match="3 episodes end to end"):
        from_init(tmp_path / "hopper.hdf5", tmp_path)
    assert ingest([3, 7, 11], drop_keys=[flag]).splits == {"train": 12}
    assert ingest([10, 11]).splits == {"train": 12}
