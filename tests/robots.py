"""Frame-numbered LeRobot datasets. Step `t` of episode `e` shows the number `40 * e + t`."""

import io
import itertools
import json

import numpy as np
import pyarrow as pa
from footage import H264, HEIGHT, WIDTH, ffmpeg, numbered_frames
from helpers import write_jsonl
from PIL import Image
from pyarrow import parquet
from tfrecord_files import write_records

LENGTHS = (12, 20, 9, 15)
#: The second has twice the size of the first.
FRONT = "observation.images.front"
WRIST = "observation.images.wrist"
TASKS = ("stack", "pour é")


def state_of(episode, step):
    """Its last dimension is constant."""
    return np.stack(np.broadcast_arrays(100.0 * episode + step, np.sin(step), 0.1), -1)


def write_frames(path, numbers, camera, options=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    raw = f"-f rawvideo -pix_fmt rgb24 -s {WIDTH}x{HEIGHT} -r 10 -i - {H264} {options}".split()
    size = ["-s", f"{2 * WIDTH}x{2 * HEIGHT}"] if camera == WRIST else []
    ffmpeg(*raw, *size, path, feed=numbered_frames(200)[list(numbers)].tobytes())


def rows_of(episode):
    steps = np.arange(LENGTHS[episode])
    states = state_of(episode, steps).astype(np.float32)
    return pa.table(
        {
            "observation.state": pa.FixedSizeListArray.from_arrays(states.ravel(), 3),
            "action": pa.array((-states[:, :2]).tolist(), pa.list_(pa.float32())),
            "timestamp": (steps * 0.113).astype(np.float32),  # it drifts
            "frame_index": steps,
            "episode_index": [episode] * len(steps),
            "task_index": [episode % 2] * len(steps),
        }
    )


def numbers_of(*episodes):
    return [40 * episode + step for episode in episodes for step in range(LENGTHS[episode])]


def write_lerobot(root, version):
    (root / "meta").mkdir(parents=True)
    shapes = {"observation.state": [3], "action": [2], "timestamp": [1]}
    features = {key: {"dtype": "float32", "shape": shape} for key, shape in shapes.items()}
    features[FRONT] = {"dtype": "video", "shape": [HEIGHT, WIDTH, 3]}
    features[WRIST] = {"dtype": "video", "shape": [3, 2 * HEIGHT, 2 * WIDTH]}
    info = {"codebase_version": version, "fps": 10, "chunks_size": 3, "features": features}
    info |= _separate(root) if version == "v2.1" else _joined(root)
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def _separate(root):
    for episode in range(len(LENGTHS)):
        name = f"chunk-{episode // 3:03}/{{}}episode_{episode:06}"
        (path := root / f"data/{name.format('')}.parquet").parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(rows_of(episode), path)
        for camera in (FRONT, WRIST):
            write_frames(
                root / f"videos/{name.format(camera + '/')}.mp4", numbers_of(episode), camera
            )
    write_jsonl(
        root / "meta/tasks.jsonl", [{"task_index": n, "task": t} for n, t in enumerate(TASKS)]
    )
    rows = [{"episode_index": episode, "length": length} for episode, length in enumerate(LENGTHS)]
    write_jsonl(root / "meta/episodes.jsonl", rows)
    return {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/"
        "episode_{episode_index:06d}.mp4",
    }


def _joined(root):
    """Each camera joins other episodes, and the metadata's times drift by more than a frame."""
    rows = [{"episode_index": episode, "length": length} for episode, length in enumerate(LENGTHS)]
    files = {
        "data": [(0, 1), (2, 3)],
        f"videos/{FRONT}": [(0, 1, 2, 3)],
        f"videos/{WRIST}": [(0,), (1, 2, 3)],
    }
    for prefix, groups in files.items():
        for number, group in enumerate(groups):
            path = root / f"{prefix}/chunk-000/file-{number:03}"
            path.parent.mkdir(parents=True, exist_ok=True)
            if prefix == "data":
                parquet.write_table(pa.concat_tables(map(rows_of, group)), f"{path}.parquet")
            else:
                write_frames(path.with_suffix(".mp4"), numbers_of(*group), prefix[7:])
            firsts = itertools.accumulate((LENGTHS[episode] for episode in group), initial=0)
            for episode, first in zip(group, firsts, strict=False):
                seconds = first / 10 * (1.05 if prefix.endswith(FRONT) else 1)
                video_place = {"chunk_index": 0, "file_index": number, "from_timestamp": seconds}
                rows[episode] |= {f"{prefix}/{name}": value for name, value in video_place.items()}
    (root / "meta/episodes/chunk-000").mkdir(parents=True)
    parquet.write_table(
        pa.Table.from_pylist(rows), root / "meta/episodes/chunk-000/file-000.parquet"
    )
    tasks = pa.table({"task_index": [0, 1], "__index_level_0__": TASKS})
    parquet.write_table(tasks, root / "meta/tasks.parquet")
    return {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }


def write_hdf5(path, demos=3, task="Lift"):
    import h5py

    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["env_args"] = json.dumps({"env_name": task, "env_kwargs": {"control_freq": 20}})
        for demo in range(demos):
            steps = np.arange(5 + demo % 3)
            frames = numbered_frames(200)[(10 * demo + steps) % 200]
            group = data.create_group(f"demo_{demo}")
            group.attrs["num_samples"] = len(steps)
            group["actions"] = state_of(demo, steps)
            group["dones"] = steps == steps[-1]
            group.create_dataset("obs/agentview_image", data=frames, compression="gzip")
            group["obs/eef_pos"] = group["next_obs/eef_pos"] = -state_of(demo, steps)
        file["mask/valid"] = np.array([b"demo_1"])
    return path


def write_zarr(path, zarr_format=2):
    import zarr

    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    group["meta/episode_ends"] = np.array([3, 8])
    group.create_array("data/action", data=state_of(0, np.arange(8)), chunks=(4, 3))
    shards = {"shards": (8, 8, 8, 3)} if zarr_format == 3 else {}
    frames = numbered_frames(8)[:, :8, :8]
    group.create_array("data/img", data=frames, chunks=(4, 8, 8, 3), **shards)
    return path


def write_rlds(root):
    def tensor(dtype, *dimensions):
        return {"tensor": {"dtype": dtype, "shape": {"dimensions": [*map(str, dimensions)]}}}

    def features(**members):
        return {"featuresDict": {"features": members}}

    picture = io.BytesIO()
    Image.fromarray(numbered_frames(1)[0, :8, :8]).save(picture, "PNG")
    image = {"image": {"dtype": "uint8", "shape": {"dimensions": ["8", "8", "3"]}}}
    step = features(action=tensor("float32", 3), image=image, instruction={"text": {}})
    schema = features(steps={"sequence": {"feature": step}}, number=tensor("int64"))
    for shard in range(2):
        rows = [
            {
                "steps/action": state_of(episode, np.arange(3)).ravel().tolist(),
                "steps/image": [picture.getvalue()] * 3,
                "steps/instruction": [TASKS[shard]] * 3,
                "number": episode,
            }
            for episode in (2 * shard, 2 * shard + 1)
        ]
        write_records(root / f"toy-train.tfrecord-{shard:05}-of-00002", rows)
    info = {"name": "toy", "splits": [{"name": "train", "shardLengths": ["2", "2"]}]}
    (root / "features.json").write_text(json.dumps(schema))
    (root / "dataset_info.json").write_text(json.dumps(info))
    return root
