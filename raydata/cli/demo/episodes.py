"""A small LeRobot dataset, in which a ball is steered to the middle of the picture."""

import io
import json

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from raydata.cli.demo.videos import encode
from raydata.core.io import storage

_SIDE = 48
_STEPS = 20
_FPS = 25
_CAMERA = "observation.images.top"


def write_episodes(folder: str, count: int = 24) -> str:
    def write(name: str, content: bytes) -> None:
        if storage.stat(uri := storage.join(folder, name)) is None:
            storage.write_bytes(uri, content)

    rng = np.random.default_rng(0)
    (rows, columns) = np.ogrid[:_SIDE, :_SIDE]
    for number in range(count):
        places = rng.uniform(-18, 18, 2) * 0.93 ** np.arange(_STEPS)[:, None]
        centres = places + _SIDE / 2
        ball = np.hypot(rows - centres[:, :1, None], columns - centres[:, 1:, None]) < 5
        write(
            f"videos/{number}.mp4",
            encode(np.where(ball[..., None], [240, 90, 40], 30).astype(np.uint8)),
        )
        steps = {
            "observation.state": places.tolist(),
            "action": (-0.07 * places).tolist(),
            "episode_index": [number] * _STEPS,
            "frame_index": range(_STEPS),
            "task_index": [0] * _STEPS,
        }
        parquet.write_table(pa.table(steps), file := io.BytesIO())
        write(f"data/{number}.parquet", file.getvalue())
    vector = {"dtype": "float32", "shape": [2]}
    features = {_CAMERA: {"dtype": "video", "shape": [_SIDE, _SIDE, 3]}}
    info = {
        "codebase_version": "v2.1",
        "fps": _FPS,
        "chunks_size": 1000,
        "data_path": "data/{episode_index}.parquet",
        "video_path": "videos/{episode_index}.mp4",
        "features": features | {"observation.state": vector, "action": vector},
    }
    lines = (json.dumps({"episode_index": number, "length": _STEPS}) for number in range(count))
    write("meta/episodes.jsonl", "\n".join(lines).encode())
    write("meta/tasks.jsonl", b'{"task_index": 0, "task": "Centre the ball."}')
    write("meta/info.json", json.dumps(info).encode())
    return folder
