"""Frames to take clips from: a file, a byte offset, a first frame and a count of frames.

That covers a whole video, a segment of a long one, a member of a tar, and a folder of images.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from raydata.core.cluster.isolation import Crashed, Sandbox, TimedOut, Transient
from raydata.core.errors import DamagedShard, MissingFile, StorageError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.store.shards import Shards
from raydata.media.crops import CENTRE, Crop
from raydata.media.folders import Series
from raydata.media.index import FrameIndex
from raydata.media.tars import Member

DECODERS = {
    "pyav": "raydata.media.decode:decode_clip",
    "decord": "raydata.media.decord_decode:decode_clip",
}
#: Matroska keeps times in milliseconds, so a frame's may be this far from the true one.
TIME_TOLERANCE = 0.000501


class Decoding(NamedTuple):
    """How a kind's files are decoded."""

    #: The deadline for a clip.
    timeout_seconds: float
    decoder: str = "pyav"
    stream_index: int | None = None


class Recording(NamedTuple):
    """What has one `FrameIndex`, however many sources lie in it."""

    file: File
    #: Where it lies, if the file is a tar.
    member: Member | None = None
    #: Its images, if the file stands for a folder.
    series: Series | None = None

    @property
    def size(self) -> int:
        return self.member.size if self.member else self.file.size

    @property
    def key(self) -> tuple[Any, ...]:
        """Changes with its content. As JSON it is a flat list."""
        return (*self.file, *(self.member or ()))

    def probe(
        self, sandbox: Sandbox, seconds: float, stream_index: int | None, check_colours: bool
    ) -> FrameIndex:
        uri = self.file.uri
        index: FrameIndex
        if self.series:
            index = sandbox.call("raydata.media.images:probe_images", seconds, uri, *self.series)
        else:
            arguments = uri, stream_index, check_colours, *(self.member or ())
            index = sandbox.call("raydata.media.probe:probe", seconds, *arguments)
        return index


@dataclass(frozen=True)
class FrameSource:
    """`count` frames from `first` on. Frames are numbered from the start of the recording."""

    uri: str
    #: It has the byte offset.
    index: FrameIndex
    first: int
    count: int
    #: The store, if the file is one of its shards and no input.
    shards: Shards | None = None

    @classmethod
    def whole(cls, uri: str, index: FrameIndex) -> "FrameSource":
        return cls(uri, index, 0, len(index.frame_packets))

    def with_rate(self, fps: float | None) -> "FrameSource":
        """Gives times to a recording that has none of its own."""
        if len(self.index.frame_times) or fps is None:
            return self
        times = np.arange(len(self.index.frame_packets)) / fps
        return replace(self, index=replace(self.index, frame_times=times, fps=fps))

    @property
    def times(self) -> np.ndarray:
        """The second at which each of its frames is shown. Empty if that is not known."""
        return self.index.frame_times[self.first : self.first + self.count]

    @property
    def end_time(self) -> float:
        """When its last frame ends. The recording's last lasts as long as the one before it."""
        times = self.index.frame_times
        stop = self.first + self.count
        if stop < len(times):
            return float(times[stop])
        return float(2 * times[-1] - times[-2] if len(times) > 1 else times[-1])

    @property
    def seconds(self) -> float | None:
        """How long it is shown, if that is known."""
        return self.end_time - float(self.times[0]) if len(self.times) else None

    def frames_before(self, seconds: float) -> int:
        """How many frames of the recording begin before that time."""
        return int(np.searchsorted(self.index.frame_times, seconds - TIME_TOLERANCE))

    def frames_at(self, seconds: np.ndarray) -> np.ndarray:
        """The frames that are on the screen at these times, or else its first or its last."""
        shown = np.searchsorted(self.times, seconds + 2 * TIME_TOLERANCE) - 1
        return self.first + np.clip(shown, 0, self.count - 1)

    def decode(
        self,
        sandbox: Sandbox,
        decoder: str,
        seconds: float,
        frames: np.ndarray,
        size: tuple[int, int],
        crops: Sequence[Crop] = (CENTRE,),
    ) -> tuple[np.ndarray, float]:
        """What `decode_clip` gives, within a deadline of `seconds`."""
        index, renumbered = self.index.around(frames)
        if decoder == "pyav":  # decord finds the frames in the whole file by itself
            frames = renumbered
        call = functools.partial(
            sandbox.call, DECODERS[decoder], seconds, self.uri, index, frames, size, crops
        )
        pixels, reading = call() if self.shards is None else self._from_shard(call, self.shards)
        return pixels, reading

    def _from_shard(self, decode: Callable[[], Any], shards: Shards) -> Any:
        """A shard that is gone, or whose packets fail their checksums, is the store's fault.

        Only a picture that was bad before it was stored costs a sample.
        """
        for _ in range(2):  # a packet may have been damaged on the way
            try:
                return decode()
            except (Crashed, TimedOut):
                raise
            except (Transient, MissingFile) as error:
                if problem := shards.problem(storage.name(self.uri)):
                    raise DamagedShard(problem) from error
        raise StorageError(f"{self.uri} is whole, and was misread twice. Check the storage.")
