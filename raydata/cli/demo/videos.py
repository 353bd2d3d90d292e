"""Small videos of a ball rolling in one of four directions."""

import io

import av
import numpy as np

from raydata.core.io import storage

DIRECTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}
_HEIGHT = 72
_WIDTH = 96
_FRAMES = 40


def write_videos(folder: str, per_class: int = 12) -> None:
    rng = np.random.default_rng(0)
    for name, direction in DIRECTIONS.items():
        for number in range(per_class):
            frames = _rolling_ball(np.array(direction), rng)
            if storage.stat(uri := storage.join(folder, name, f"{number:02}.mp4")) is None:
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
