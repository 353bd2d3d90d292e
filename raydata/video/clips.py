"""Which frames make a clip."""

import numpy as np

from raydata.video.config import VideoConfig


def clip_start(config: VideoConfig, frames: int, clip_index: int, random_bits: int | None) -> int:
    """Anywhere if there are random bits. Else evenly spaced, and a single clip in the middle."""
    last = max(frames - config.clip_span, 0)
    if random_bits is not None:
        return random_bits % (last + 1)
    if config.clips_per_video == 1:
        return last // 2
    return clip_index * last // (config.clips_per_video - 1)


def clip_frames(config: VideoConfig, frames: int, start: int) -> np.ndarray:
    if config.frame_spacing == "stride":
        indices = start + np.arange(config.clip_len) * config.frame_skip
    else:
        # 4 frames with a skip of 2, from 10: 10, 12.67, 15.33, 18 -> 10, 12, 15, 17
        stop = start + config.clip_span
        indices = np.minimum(np.linspace(start, stop, config.clip_len), stop - 1).astype(np.int64)
    return indices % frames if config.on_short == "loop" else np.minimum(indices, frames - 1)
