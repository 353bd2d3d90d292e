"""LeRobot's videos of depth, which hold codes of 12 bits or else the values themselves."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from raydata.core.cluster.isolation import Sandbox
from raydata.core.errors import BadSample
from raydata.core.io.storage import File
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.readers import checks
from raydata.kinds.episodes.readers.base import VideoSpan
from raydata.media.index import FrameIndex
from raydata.media.recordings import Recording

_HIGHEST_CODE = 4095
_CODES_FORMAT = "gray12le"
_FRAMES_AT_ONCE = 256
_INDEXED_BYTES_PER_SECOND = 500_000


class DepthCodes(NamedTuple):
    """How codes stand for depths. Lengths are in metres, and the defaults are LeRobot's."""

    nearest: float
    farthest: float
    shift: float
    is_logarithmic: bool
    #: The unit that it was recorded in: `m` as float32, or `mm` as uint16.
    unit: str

    @classmethod
    def declared_in(cls, facts: Mapping[str, Any]) -> Self | None:
        """From the `info` of a feature that is marked as depth. None if it stores plain values."""

        def fact(name: str, default: object) -> Any:
            value = facts.get(name)
            return default if value is None else value

        if facts["video.pix_fmt"] != _CODES_FORMAT and "video.depth_max" not in facts:
            return None
        codes = cls(
            nearest=checks.finite_number(fact("video.depth_min", 0.01), "video.depth_min"),
            farthest=checks.finite_number(fact("video.depth_max", 10.0), "video.depth_max"),
            shift=checks.finite_number(fact("video.shift", 3.5), "video.shift"),
            is_logarithmic=bool(fact("video.use_log", True)),
            unit=fact("depth_unit", "mm"),
        )
        if codes.unit not in ("m", "mm"):
            raise ValueError(f"`depth_unit` is {codes.unit!r:.60}, and should be m or mm")
        lacks_logarithm = codes.is_logarithmic and codes.nearest + codes.shift <= 0
        if lacks_logarithm or codes.farthest <= codes.nearest:
            raise ValueError("`video.depth_min`, `video.depth_max` and `video.shift` give no range")
        return codes

    def depths(self, codes: np.ndarray) -> np.ndarray:
        if codes.dtype != np.uint16 or codes.max() > _HIGHEST_CODE:
            raise BadSample("disagrees: the metadata declares codes of 12 bits, and it has others")
        if self.is_logarithmic:
            ends = math.log(self.nearest + self.shift), math.log(self.farthest + self.shift)
            metres = np.exp(np.linspace(*ends, _HIGHEST_CODE + 1)) - self.shift
        else:
            metres = np.linspace(self.nearest, self.farthest, _HIGHEST_CODE + 1)
        if self.unit == "m":
            return metres.astype(np.float32)[codes]
        millimetres = np.rint(1000 * metres).clip(0, np.iinfo(np.uint16).max)
        return millimetres.astype(np.uint16)[codes]


class DepthVideo(NamedTuple):
    """An episode's part of one. It is JSON, by which the ingest notices a change."""

    span: VideoSpan
    #: None if it is missing.
    file: File | None
    codes: DepthCodes | None


class DepthDecoder:
    """For episodes in their order, so that a video which they share is indexed once."""

    def __init__(self, config: EpisodesConfig) -> None:
        self._config = config
        self._sandbox = Sandbox()
        #: For each key, its latest video and that video's index.
        self._indexed: dict[str, tuple[File, FrameIndex]] = {}

    def read(self, key: str, video: DepthVideo, steps: int) -> np.ndarray:
        """As `[steps, height, width, 1]`."""
        span = video.span
        if video.file is None:
            raise span.missing()
        index = self._index_of(key, video.file)
        frames = span.frames(
            steps, len(index.frame_packets), lambda: index.frame_times, self._config
        )
        checks.check_expansion(repr(key), steps * index.height * index.width, video.file.size)
        wanted = np.arange(frames.start, frames.start + steps)
        blocks = []
        for start in range(0, steps, _FRAMES_AT_ONCE):
            try:
                blocks.append(self._decode(video, index, wanted[start : start + _FRAMES_AT_ONCE]))
            except BadSample as error:
                raise type(error)(f"{error} ({span.uri})") from error
        return np.concatenate(blocks) if blocks else np.zeros(0)

    def _decode(self, video: DepthVideo, index: FrameIndex, frames: np.ndarray) -> np.ndarray:
        seconds = self._config.decode_timeout_seconds + len(frames)
        self._sandbox.release()
        values: np.ndarray = self._sandbox.call(
            "raydata.media.grey:decode_grey", seconds, video.span.uri, *index.around(frames)
        )
        return video.codes.depths(values) if video.codes else values.copy()

    def _index_of(self, key: str, file: File) -> FrameIndex:
        if key not in self._indexed or self._indexed[key][0] != file:
            seconds = self._config.decode_timeout_seconds + file.size // _INDEXED_BYTES_PER_SECOND
            try:
                index = Recording(file).probe(self._sandbox, seconds, None, check_colours=False)
            except BadSample as error:
                raise type(error)(f"{error} ({file.uri})") from error
            # Out of the sandbox's memory, which the next call overwrites.
            self._indexed[key] = file, copy.deepcopy(index)
        return self._indexed[key][1]
