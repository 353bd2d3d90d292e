"""Which frames make a segment, and which a clip. Without random bits, clips are evenly spaced."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raydata.core.errors import BadSample
from raydata.core.order.hashing import mix, unit
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.entries import VideoSegment
from raydata.media.sources import TIME_TOLERANCE, FrameSource

#: How far before its video an annotation may start.
_SLACK_SECONDS = 0.5
_SLACK_FRAMES = 1
NO_TIMES = "no times: its frames have no timestamps; set `source_fps`"


class ClipCounts(NamedTuple):
    """The samples that a video gives in a pass."""

    per_video: int
    #: So many of them stay side by side in a shuffle.
    per_read: int
    #: Of each clip.
    crops: int

    @classmethod
    def of(cls, config: VideoConfig, training: bool) -> "ClipCounts":
        crops = 1 if training else config.crops_per_clip
        per_read = config.clips_per_read if training else 1
        clips = math.ceil(config.clips_per_video / per_read) * per_read
        if config.images and config.clip_len == 1 and not config.buckets:
            per_read = 1  # a still has only one clip, which must not fill a batch
        return cls(per_video=clips * crops, per_read=per_read, crops=crops)


def cut_segment(
    whole: FrameSource, segment: VideoSegment, in_frames: bool
) -> tuple[FrameSource, bool]:
    """The frames that begin within the segment, and whether it reached past the video."""
    start, end = segment
    if math.isnan(start) or (end is not None and math.isnan(end)):
        raise BadSample("no segment: its start or its end is empty")
    if in_frames:
        length = float(whole.count)
        slack = float(_SLACK_FRAMES)
        unit = "frames"
    elif whole.seconds is None:
        raise BadSample(NO_TIMES)
    else:
        length = whole.end_time
        slack = _SLACK_SECONDS
        unit = "s"
    span = f"the segment from {start:.10g} to {'the end' if end is None else f'{end:.10g}'}"
    if end is not None and end <= start:
        raise BadSample(f"no segment: {span} does not end after it starts")
    end = length if end is None else end
    if start < -slack or start >= length:
        raise BadSample(f"outside: {span} is not within the video's {round(length, 3):.10g} {unit}")
    if in_frames:
        first = max(int(start), 0)
        stop = int(min(end, whole.count))
    else:
        first = whole.frames_before(start)
        stop = whole.frames_before(end)
    if stop <= first:
        raise BadSample(f"too short: no frame begins within {span}")
    clipped = start < 0 or end > length + 2 * TIME_TOLERANCE
    return replace(whole, first=first, count=stop - first), clipped


def _seconds_spanned(config: VideoConfig) -> float:
    """From a clip's first frame to its last, if they are chosen by time."""
    if config.frame_times:
        return config.frame_times[-1] - config.frame_times[0]
    assert config.fps is not None
    return (config.clip_len - 1) / config.fps


def fills(config: VideoConfig, frames: Any, seconds: Any) -> Any:
    """Whether a video, or each of an array's, is long enough for a clip. A still's time is NaN."""
    if config.by_time and config.clip_len > 1:
        return seconds > _seconds_spanned(config) + 2 * TIME_TOLERANCE
    return frames >= (config.clip_span if config.clip_len > 1 else 1)


def shortfall(config: VideoConfig, frames: int, seconds: float | None) -> str | None:
    """How a video falls short of one clip, or of the shortest bucket's, if it does."""
    if config.buckets:
        lengths = [bucket.clip_len or config.clip_len for bucket in config.buckets]
        config = config.in_bucket(lengths.index(min(lengths)))
    if fills(config, frames, seconds or 0):
        return None
    if config.by_time:
        return f"{seconds or 0:.3g} s, and a clip spans more than {_seconds_spanned(config):.3g} s"
    return f"{frames} frames, and a clip spans {config.clip_span}"


def frames_by_count(
    config: VideoConfig, count: int, clip_index: int, random_bits: int | None
) -> np.ndarray:
    """Numbers within a video of `count` frames."""
    if config.frame_spacing == "segments":
        indices = _one_of_each_part(config, count, clip_index, random_bits)
    else:
        start = _start(config, count, clip_index, random_bits)
        if config.frame_spacing == "stride":
            indices = start + np.arange(config.clip_len) * config.frame_skip
        else:
            # 4 frames with a skip of 2, from 10: 10, 12.67, 15.33, 18 -> 10, 12, 15, 17
            stop = start + config.clip_span
            spread = np.linspace(start, stop, config.clip_len)
            indices = np.minimum(spread, stop - 1).astype(np.int64)
    return indices % count if config.on_short == "loop" else np.minimum(indices, count - 1)


def _start(config: VideoConfig, count: int, clip_index: int, random_bits: int | None) -> int:
    last = max(count - config.clip_span, 0)
    if random_bits is not None:
        return random_bits % (last + 1)
    if config.clips_per_video == 1:
        return last // 2
    return clip_index * last // (config.clips_per_video - 1)


def _one_of_each_part(
    config: VideoConfig, count: int, clip_index: int, random_bits: int | None
) -> np.ndarray:
    bounds = np.arange(config.clip_len + 1) * max(count, config.clip_len) // config.clip_len
    if random_bits is None:
        within = np.full(config.clip_len, (clip_index + 0.5) / config.clips_per_video)
    else:
        within = unit(mix(np.uint64(random_bits), np.arange(config.clip_len)))
    return bounds[:-1] + (within * np.diff(bounds)).astype(np.int64)


def first_tick(
    config: VideoConfig, source: FrameSource, clip_index: int, random_bits: int | None
) -> float:
    """When a clip that goes by time starts, in seconds after its video's first frame."""
    assert source.seconds is not None
    if random_bits is not None:
        along = float(unit(np.array(random_bits, np.uint64)))
    else:
        along = 0.5 if config.clips_per_video == 1 else clip_index / (config.clips_per_video - 1)
    if config.frame_times:
        tick = source.seconds / source.count
        length = _seconds_spanned(config) + tick
    else:
        assert config.fps is not None
        tick = 1 / config.fps
        length = config.clip_len * tick
    times = source.times
    start = along * max(source.seconds - length, 0)
    # From a frame's own time, a tick of two frames never lands on either side of a rounded one.
    frame_start = float(times[source.frames_at(times[:1] + start)[0] - source.first] - times[0])
    return frame_start if start - frame_start < tick else start


def frames_by_time(
    config: VideoConfig, source: FrameSource, clip_index: int, random_bits: int | None
) -> np.ndarray:
    """The frames that are on the screen at each of the clip's times, by number in the file."""
    if config.frame_times:
        ticks = np.subtract(config.frame_times, config.frame_times[0])
    else:
        assert config.fps is not None
        ticks = np.arange(config.clip_len) * (1 / config.fps)
    offsets = first_tick(config, source, clip_index, random_bits) + ticks
    if config.on_short == "loop" and source.seconds:
        offsets = (offsets + TIME_TOLERANCE) % source.seconds - TIME_TOLERANCE
    return source.frames_at(source.times[0] + offsets)
