"""The built-in functions for `derive`. Both look at grey values from 0 to 1, in every camera."""

from typing import Any

import numpy as np

from raydata.core.errors import ConfigError
from raydata.core.store.base import AnyStore
from raydata.records.derived.function_batches import FunctionBatch

#: The weights of BT.601, which add up to 256.
_LUMA = (77, 150, 29)
_WHITE = 255 * sum(_LUMA)


def _videos(batch: FunctionBatch, measure: str) -> list[np.ndarray]:
    """Each camera's `[samples, frames, height, width, 3]`."""
    videos = [pixels if pixels.ndim == 5 else pixels[:, None] for pixels in batch.pixels()]
    if not videos:
        raise ConfigError(f"`{measure}` needs frames, and the batches have none. Add a camera.")
    return videos


def _grey(frames: np.ndarray) -> np.ndarray:
    grey = np.zeros(frames.shape[:-1], np.uint16)
    for channel, weight in enumerate(_LUMA):
        grey += np.multiply(frames[..., channel], weight, dtype=np.uint16)
    return grey


def brightness(batch: FunctionBatch) -> np.ndarray:
    """The mean grey value. Black is 0, and white is 1."""
    means = [[_grey(clip).mean() for clip in video] for video in _videos(batch, "brightness")]
    return np.asarray(np.mean(means, axis=0) / _WHITE, np.float32)


def motion(batch: FunctionBatch) -> list[np.float32 | None]:
    """The mean absolute change of a pixel's grey value from one frame of a clip to the next.

    Frames that only pad a clip do not count, and a single frame has no value.
    """
    videos = _videos(batch, "motion")
    numbers = batch.arrays.get("frame_indices")
    values: list[np.float32 | None] = []
    for sample in range(batch.size):
        changes = np.concatenate([_changes(video[sample]) for video in videos])
        if numbers is not None:
            changes = changes[np.tile(np.diff(numbers[sample]) > 0, len(videos))]
        values.append(np.float32(changes.mean() / _WHITE) if len(changes) else None)
    return values


def _changes(clip: np.ndarray) -> np.ndarray:
    grey = _grey(clip)
    change = np.maximum(grey[1:], grey[:-1]) - np.minimum(grey[1:], grey[:-1])
    return np.asarray(change.mean(axis=(1, 2)))


def options_for(measure: str, store: AnyStore) -> dict[str, Any]:
    """A step of an episode has one frame by default, and motion needs the next one too."""
    config = store.config
    if measure != "motion" or "offsets" not in store.batch_options or config.shape_meta:
        return {}
    cameras = store.cameras  # type: ignore[attr-defined]
    timed = {key: times for key, times in config.delta_timestamps.items() if key not in cameras}
    return {"offsets": config.offsets | dict.fromkeys(cameras, (0, 1)), "delta_timestamps": timed}
