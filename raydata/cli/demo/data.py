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
_SOUND_RATE = 8000
_CAMERA = "observation.images.top"
_WRIST = "observation.images.wrist"
_STATE = "observation.state"
_ROBOTS = """\
# One policy for two robots, co-trained with videos that have no actions.
name: robots
data:
  kind: mix
  sources:
    arm:
      <<: &robot
        kind: episodes
        rate: 25
        pad_to: {state: 4, action: 4}
        normalize: mean_std
        cache: raw
      path: arm
      embodiment: arm
      relative: {action: {to: state, except: [2]}}
      offsets: {top: [0], wrist: [0], state: [0], action: &chunk [0, 1, 2, 3]}
      shape_meta:
        obs:
          top: &camera {type: rgb, shape: [32, 32, 3]}
          wrist: *camera
          state: &state {type: low_dim, shape: [4]}
        action: &action {shape: [4]}
    pusher:
      <<: *robot
      path: episodes
      embodiment: pusher
      deltas: [action]
      offsets: {top: [0], state: [0], action: *chunk}
      shape_meta: &shapes {obs: {top: *camera, state: *state}, action: *action}
    web: {kind: video, index_paths: videos, label_type: none, shape_meta: *shapes}
  weights: {arm: 2, pusher: 2, web: 1}
  optional: [wrist, state]
  val_ratio: 0.2
  test_ratio: 0.2
model_search_space:
  cloning:
    model_package: raydata.models
    model_class: BehaviourCloning
    search_grid: {lr: 0.003}
epochs: 3
global_batch_size: 32
num_workers: 0
"""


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
                storage.write_bytes(uri, encode(frames, hertz=220 + 20 * number))


def _rolling_ball(direction: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    middle = np.array([_HEIGHT, _WIDTH]) / 2 + rng.uniform(-8, 8, 2)
    path = middle + np.outer(np.arange(_FRAMES) - _FRAMES / 2, direction * rng.uniform(0.8, 1.2))
    rows, columns = np.ogrid[:_HEIGHT, :_WIDTH]
    inside = np.hypot(rows - path[:, :1, None], columns - path[:, 1:, None]) < 9
    ground = rng.integers(0, 70, (_HEIGHT, _WIDTH, 3))
    return np.where(inside[..., None], rng.integers(140, 256, 3), ground).astype(np.uint8)


def encode(frames: np.ndarray, fps: int = _FPS, hertz: int | None = None) -> bytes:
    """An MP4 file. With `hertz` it has a tone of that pitch."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=fps, options={"preset": "veryfast"})
        stream.height, stream.width = frames.shape[1:3]
        if hertz:
            track = container.add_stream("aac", rate=_SOUND_RATE, layout="mono")
            times = np.arange(len(frames) * _SOUND_RATE // fps, dtype=np.float32) / _SOUND_RATE
            tone = 0.2 * np.sin(2 * np.pi * hertz * times)
            sound = av.AudioFrame.from_ndarray(tone[None], "fltp", "mono")
            sound.sample_rate = _SOUND_RATE
            sound.pts = 0
            container.mux([*track.encode(sound), *track.encode(None)])
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()


def write_episodes(folder: str, count: int = 24) -> str:
    """A LeRobot dataset, in which a ball is steered to the middle of the picture."""
    rng = np.random.default_rng(0)
    episodes = []
    for _ in range(count):
        places = rng.uniform(-18, 18, 2) * 0.93 ** np.arange(_STEPS)[:, None]
        episodes.append({_CAMERA: _ball_at(places), _STATE: places, "action": -0.07 * places})
    return _write_lerobot(folder, episodes, _FPS, "Centre the ball.")


def write_arm(folder: str, count: int = 12) -> str:
    """Another robot for that job: twice as fast, with a gripper, a wrist camera and targets."""
    rng = np.random.default_rng(1)
    episodes = []
    for _ in range(count):
        places = rng.uniform(-18, 18, 2) * 0.965 ** np.arange(2 * _STEPS + 1)[:, None]
        is_open = np.hypot(*places.T) > 6
        states = np.column_stack([places, is_open])
        cameras = {_CAMERA: _ball_at(places[:-1]), _WRIST: _ball_at(-places[:-1])}
        episodes.append(cameras | {_STATE: states[:-1], "action": states[1:]})
    return _write_lerobot(folder, episodes, 2 * _FPS, "Carry the ball to the middle.")


def _ball_at(places: np.ndarray) -> np.ndarray:
    rows, columns = np.ogrid[:_SIDE, :_SIDE]
    centres = places + _SIDE / 2
    ball = np.hypot(rows - centres[:, :1, None], columns - centres[:, 1:, None]) < 5
    return np.where(ball[..., None], [240, 90, 40], 30).astype(np.uint8)


def _write_lerobot(folder: str, episodes: list[dict[str, np.ndarray]], fps: int, task: str) -> str:
    """Of each episode, the frames are cameras, and all else is vectors."""

    def write(name: str, content: bytes) -> None:
        _write_once(storage.join(folder, name), content)

    features = {
        key: {"dtype": "video" if values.ndim == 4 else "float32", "shape": values.shape[1:]}
        for key, values in episodes[0].items()
    }
    cameras = [key for key in features if features[key]["dtype"] == "video"]
    video_path = "videos/{episode_index}.mp4"
    if len(cameras) > 1:
        video_path = "videos/{video_key}/{episode_index}.mp4"
    lines = []
    for number, episode in enumerate(episodes):
        for key in cameras:
            write(video_path.format(video_key=key, episode_index=number), encode(episode[key], fps))
        length = len(episode["action"])
        steps = {
            **{key: values.tolist() for key, values in episode.items() if key not in cameras},
            "episode_index": [number] * length,
            "frame_index": range(length),
            "task_index": [0] * length,
        }
        file = io.BytesIO()
        parquet.write_table(pa.table(steps), file)
        write(f"data/{number}.parquet", file.getvalue())
        lines.append(json.dumps({"episode_index": number, "length": length}))
    info = {
        "codebase_version": "v2.1",
        "fps": fps,
        "chunks_size": 1000,
        "data_path": "data/{episode_index}.parquet",
        "video_path": video_path,
        "features": features,
    }
    write("meta/episodes.jsonl", "\n".join(lines).encode())
    write("meta/tasks.jsonl", json.dumps({"task_index": 0, "task": task}).encode())
    write("meta/info.json", json.dumps(info).encode())
    return folder


def write_samples(folder: str) -> dict[str, dict[str, Any]]:
    """All the sample files. Returns a config for each kind that reads files."""
    videos = storage.join(folder, "videos")
    write_videos(videos)
    _write_shop(folder)
    write_arm(storage.join(folder, "arm"))
    _write_once(storage.join(folder, "robots.yaml"), _ROBOTS.encode())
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
