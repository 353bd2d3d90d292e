"""Small generated data of each kind."""

import functools
import io
import json
from collections.abc import Iterable
from typing import Any

import av
import numpy as np
import pyarrow as pa
from pyarrow import parquet

from raydata.core.io import storage

DIRECTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}
_HEIGHT = 72
_WIDTH = 96
_FRAMES = 40
_SIDE = 48
_STEPS = 20
_FPS = 25
_CAMERA = "observation.images.top"


def _write_once(uri: str, content: bytes) -> str:
    """A file that is there keeps its time, so that the next ingest has nothing to do."""
    if storage.stat(uri) is None:
        storage.write_bytes(uri, content)
    return uri


def write_videos(folder: str, per_class: int = 12) -> None:
    """A ball that rolls in one of four directions, in a folder for each."""
    rng = np.random.default_rng(0)
    for name, direction in DIRECTIONS.items():
        for number in range(per_class):
            frames = _rolling_ball(np.array(direction), rng)
            uri = storage.join(folder, name, f"{number:02}.mp4")
            if storage.stat(uri) is None:
                storage.write_bytes(uri, encode(frames))


def _rolling_ball(direction: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    middle = np.array([_HEIGHT, _WIDTH]) / 2 + rng.uniform(-8, 8, 2)
    path = middle + np.outer(np.arange(_FRAMES) - _FRAMES / 2, direction * rng.uniform(0.8, 1.2))
    rows, columns = np.ogrid[:_HEIGHT, :_WIDTH]
    inside = np.hypot(rows - path[:, :1, None], columns - path[:, 1:, None]) < 9
    ground = rng.integers(0, 70, (_HEIGHT, _WIDTH, 3))
    return np.where(inside[..., None], rng.integers(140, 256, 3), ground).astype(np.uint8)


def encode(frames: np.ndarray) -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=25, options={"preset": "veryfast"})
        stream.height, stream.width = frames.shape[1:3]
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()


def write_episodes(folder: str, count: int = 24) -> str:
    """A LeRobot dataset, in which a ball is steered to the middle of the picture."""

    def write(name: str, content: bytes) -> None:
        _write_once(storage.join(folder, name), content)

    rng = np.random.default_rng(0)
    rows, columns = np.ogrid[:_SIDE, :_SIDE]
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
        file = io.BytesIO()
        parquet.write_table(pa.table(steps), file)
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


def write_samples(folder: str) -> dict[str, dict[str, Any]]:
    """All the sample files. Returns a config for each kind that reads files."""
    videos = storage.join(folder, "videos")
    write_videos(videos)
    _write_shop(folder)
    return {
        "video": {"index_paths": videos, "size": [36, 48], "clip_len": 8},
        **write_files(folder),
        "episodes": {"path": write_episodes(storage.join(folder, "episodes"))},
    }


def _write_lines(folder: str, name: str, lines: Iterable[str]) -> str:
    text = "".join(f"{line}\n" for line in lines)
    return _write_once(storage.join(folder, name), text.encode())


def _write_shop(folder: str) -> None:
    """A log of what users viewed, and orders of which few are fraud."""
    rng = np.random.default_rng(0)
    events = ["user,item,time"]
    for user in range(200):
        count = rng.integers(5, 30)
        items = (rng.integers(100) + rng.integers(1, 3, count).cumsum()) % 100
        seconds = np.sort(rng.choice(30 * 86400, count, replace=False))
        times = np.datetime64("2026-01-01T00:00:00") + seconds
        events += [f"u{user},item{item},{time}" for item, time in zip(items, times, strict=True)]
    _write_lines(folder, "events.csv", events)

    orders = ["order_id,day,shop,country,amount,fraud"]
    for number in range(4000):
        day = np.datetime64("2026-01-01") + number * 30 // 4000
        shop = rng.integers(40)
        country = rng.choice(["DE", "FR", "JP", "US"])
        amount = rng.lognormal(3.5, 0.8)
        is_fraud = rng.random() < (0.9 if shop < 8 and amount > 60 else 0.005)
        orders.append(f"A{number:04},{day},shop{shop},{country},{amount:.2f},{int(is_fraud)}")
    _write_lines(folder, "orders.csv", orders)


def write_files(folder: str) -> dict[str, dict[str, Any]]:
    """Files for the kinds that read records. Returns a config for each kind."""
    rng = np.random.default_rng(0)
    write = functools.partial(_write_lines, folder)
    walks = [rng.integers(200) + rng.integers(1, 4, n).cumsum() for n in rng.integers(5, 40, 500)]
    histories = (f"{user} {' '.join(map(str, 1 + walk % 200))}" for user, walk in enumerate(walks))
    vectors = rng.normal(size=(200, 4)).round(3).tolist()
    items = (json.dumps({"id": n + 1, "embedding": vector}) for n, vector in enumerate(vectors))
    nodes = rng.integers(400, size=3000)
    others = np.where(
        rng.random(3000) < 0.9, nodes // 100 * 100 + rng.integers(100, size=3000), nodes[::-1]
    )
    triples = (f"n{n}\tplus{step}\tn{(n + step) % 100}" for n in range(100) for step in (1, 2, 5))
    points = rng.uniform(-1, 1, (1500, 2)).round(3)
    rows = (f"{x},{y},{'inside' if x * x + y * y < 0.6 else 'outside'}" for x, y in points)
    edges = (f"{source} {target}" for source, target in zip(nodes, others, strict=True))
    topics = np.arange(400) // 100
    features = (np.eye(4)[topics] + rng.normal(0, 0.6, (400, 4))).round(2)
    node_rows = (
        f"{node},{','.join(map(str, features[node]))},topic{topics[node]}" for node in range(400)
    )
    write("nodes.csv", ["id,f1,f2,f3,f4,topic", *node_rows])
    return {
        "sequences": {"data_folder": write("histories.txt", histories), "user_id_field": "user"},
        "items": {"data_folder": write("items.jsonl", items), "item_id_field": "id"},
        "graph": {"edges": write("edges.txt", edges), "num_parts": 4},
        "relations": {"triples": write("triples.tsv", triples), "ratios": [0.8, 0.1, 0.1]},
        "table": {"path": write("points.csv", ["x,y,place", *rows]), "target": "place"},
    }
