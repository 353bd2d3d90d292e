"""The sound of a clip: which span it is, how long `audio` is, and when the frames are shown."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata.core.cluster.isolation import Sandbox
from raydata.core.config.base import require_sample_fits
from raydata.core.errors import ConfigError
from raydata.core.source import LoadStats, Sample
from raydata.core.store.base import Store
from raydata.core.store.ranges import SparseReader
from raydata.kinds.video.catalog import Video, VideoCatalog, VideoContent
from raydata.kinds.video.clips import first_tick
from raydata.kinds.video.config import VideoConfig
from raydata.media.sound_index import SampleSpan
from raydata.media.soundtracks import (
    SoundContent,
    SoundIndexes,
    Soundtrack,
    VideoPart,
    cache_form,
    longest_seconds,
)
from raydata.media.sources import FrameSource

#: `audio` that is so many times as long as the usual clip gets a warning.
_MOSTLY_PADDING = 3


class _ClipSpan(NamedTuple):
    #: The second in the file at which the clip starts, and how long it is played.
    start: float
    seconds: float


def audio_length(content: SoundContent, config: VideoConfig) -> int:
    """The samples in each clip's `audio`. The config is that of one bucket, or has none."""
    assert config.audio is not None and not isinstance(config.audio.seconds, tuple)
    if config.audio.seconds:
        seconds = config.audio.seconds
    elif config.fps:
        seconds = config.clip_len / config.fps
    else:
        seconds = longest_seconds(content, _frames_spanned(config))
        if config.frame_spacing == "segments":
            seconds = max(seconds, content["longest"])
    return max(round(seconds * config.audio.rate), 1)


def _frames_spanned(config: VideoConfig) -> int:
    return config.clip_span if config.clip_len > 1 else 1


def require_stored(content: VideoContent, config: VideoConfig) -> None:
    if config.audio is None:
        return
    if "sound" not in content:
        raise ConfigError("The store has no index of sound. Ingest again, with `audio` set.")
    if content["sound"]["track"] != config.audio.track:
        raise ConfigError(
            f"The store's sound is of `track: {content['sound']['track']}`, and not of "
            f"{config.audio.track}. Ingest again to change it."
        )


def is_cached(content: VideoContent, config: VideoConfig) -> bool:
    if config.audio is None or config.cache == "none":
        return True
    wanted = cache_form(config.cache, config.audio)
    return "sound" in content and content["sound"]["cache"] == wanted


def conventions(content: VideoContent, configs: Sequence[VideoConfig]) -> dict[str, Any]:
    """`configs` are those of all buckets."""
    if configs[0].audio is None:
        return {}
    lengths = [str(audio_length(content["sound"], config)) for config in configs]
    return {
        "the samples in a second of `audio`": configs[0].audio.rate,
        "the samples of `audio`, which `fps` or `audio.seconds` sets,": ", ".join(lengths),
    }


def same_length(content: VideoContent, config: VideoConfig) -> dict[str, Any]:
    """Options that give the `audio` of other videos the length that it has in this store."""
    if config.audio is None:
        return {}
    rate = config.audio.rate
    seconds = [audio_length(content["sound"], clips) / rate for clips in config.per_bucket]
    return {"audio": config.audio.given() | {"seconds": seconds if config.buckets else seconds[0]}}


def warn_of_padding(
    content: SoundContent,
    parts: Sequence[VideoPart],
    config: VideoConfig,
    warn: Callable[[str], None],
) -> None:
    """One slow or long video makes every clip's `audio` long."""
    config = max(config.per_bucket, key=lambda bucket: bucket.clip_len)
    audio = config.audio
    timed = [(part.seconds, part.frames) for part in parts if part.seconds]
    if audio is None or audio.seconds or config.fps or not timed:
        return
    if config.frame_spacing == "segments":
        usual = statistics.median(seconds for seconds, _ in timed)
    else:
        usual = statistics.median(seconds / frames for seconds, frames in timed)
        usual *= _frames_spanned(config)
    longest = audio_length(content, config) / audio.rate
    if longest > _MOSTLY_PADDING * usual:
        warn(
            f"`audio` has room for the longest clip, of {longest:.3g} s, and the usual one lasts "
            f"{usual:.3g} s; set `fps` to give all one length, or `audio.seconds` to cut long ones"
        )


class ClipSounds:
    """Gives clips their `audio`, `audio_mask` and `timestamps`."""

    def __init__(
        self, store: Store[VideoConfig, VideoContent], catalog: VideoCatalog, sandbox: Sandbox
    ) -> None:
        self._content = store.content["sound"]
        self._catalog = catalog
        self._sandbox = sandbox
        self._indexes = SoundIndexes(store.shards)
        self._cache = SparseReader(store.shards)
        for config in store.config.per_bucket:
            assert config.audio is not None
            sample_bytes = 4 * config.audio.channels * audio_length(self._content, config)
            require_sample_fits(sample_bytes, "`audio.seconds`, by default the longest clip")

    def blank(self, config: VideoConfig) -> Sample:
        assert config.audio is not None
        length = audio_length(self._content, config)
        return {
            "audio": np.zeros((config.audio.channels, length), np.float32),
            "audio_mask": np.zeros(length, bool),
            "timestamps": np.zeros(config.clip_len),
        }

    def load(
        self,
        config: VideoConfig,
        video: Video,
        frames: np.ndarray,
        clip_index: int,
        random_bits: int | None,
        stats: LoadStats,
    ) -> Sample:
        """`frames` are those that `clip_index` and `random_bits` chose."""
        sample = self.blank(config)
        if video.still:
            return sample
        started = time.perf_counter()
        source = self._catalog.source(video)
        if source.seconds is None:
            sample["timestamps"][:] = math.nan
            return sample
        span = _span_of(config, source, frames, clip_index, random_bits)
        # Under `fps`, a clip may start while a frame is on the screen already.
        sample["timestamps"] = np.maximum(source.index.frame_times[frames], span.start)
        reading = 0.0
        if video.sound:
            reading = self._fill(sample, config, self._indexes.open(video.sound, source), span)
        stats.seconds["read"] += reading
        stats.seconds["decode"] += time.perf_counter() - started - reading
        return sample

    def _fill(
        self, sample: Sample, config: VideoConfig, track: Soundtrack, span: _ClipSpan
    ) -> float:
        """Returns the seconds of reading."""
        assert config.audio is not None
        rate = config.audio.rate
        channels = config.audio.channels
        length = min(round(span.seconds * rate), len(sample["audio_mask"]))
        first = round(span.start * rate)
        samples = SampleSpan(first, min(first + length, round(track.frames.end_time * rate)), rate)
        if config.cache != "none" and track.cell["cache"]:
            started = time.perf_counter()
            sound = track.from_cache(self._cache, config.cache, samples, channels)
            reading = time.perf_counter() - started
        else:
            seconds = config.decode_timeout_seconds
            sound, reading = track.decode(self._sandbox, seconds, samples, channels)
        heard = track.index.heard(samples)
        for start in _laps(config, track.frames, span):
            place = slice(min(round(start * rate), length), length)
            count = min(samples.length, place.stop - place.start)
            np.multiply(sound[:, :count], heard[:count], out=sample["audio"][:, place][:, :count])
            sample["audio_mask"][place][:count] = heard[:count]
        return reading


def _span_of(
    config: VideoConfig,
    source: FrameSource,
    frames: np.ndarray,
    clip_index: int,
    random_bits: int | None,
) -> _ClipSpan:
    """It reaches past the end of a short video, as if that were looped."""
    assert source.seconds is not None
    times = source.times
    if config.fps:
        start = float(times[0]) + first_tick(config, source, clip_index, random_bits)
        return _ClipSpan(start, config.clip_len / config.fps)
    first = int(frames[0]) - source.first
    count = max(int(frames[-1] - frames[0]) + 1, _frames_spanned(config))
    laps, stop = divmod(first + count, source.count)
    return _ClipSpan(float(times[first]), laps * source.seconds + times[stop] - times[first])


def _laps(config: VideoConfig, source: FrameSource, span: _ClipSpan) -> list[float]:
    """The seconds of the clip at which its sound starts, and starts again with its frames."""
    if config.on_short != "loop" or not source.seconds:
        return [0]
    return [lap * source.seconds for lap in range(math.ceil(span.seconds / source.seconds))]
