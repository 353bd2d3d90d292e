"""Decodes a video of one channel into the very numbers that it stores. It runs in a sandbox."""

import re

import numpy as np

from raydata.core.errors import BadSample
from raydata.media.decode import decode_into
from raydata.media.ffmpeg import Picture
from raydata.media.index import FrameIndex

_GREY = re.compile(r"gray(?:(?P<bits>9|1[0246]|f32)(?P<order>le|be))?")


class _GreyFrames:
    """Takes the plane as it is, since FFmpeg's scaler would stretch it to another range."""

    def __init__(self, count: int, size: tuple[int, int]) -> None:
        self._shape = count, *size, 1
        self.values = np.zeros(0)

    def put(self, picture: Picture, slots: list[int]) -> None:
        frame = picture.frame
        stored = _stored_type(frame.format.name)
        native = stored.newbyteorder("=")
        if not self.values.size:
            self.values = np.empty(self._shape, native)
        if (frame.height, frame.width) != self._shape[1:3] or native != self.values.dtype:
            raise BadSample("unsupported: its size or its type changes from one frame to another")
        plane = frame.planes[0]
        content = memoryview(plane)
        rows = np.frombuffer(content, stored).reshape(-1, plane.line_size // stored.itemsize)
        self.values[slots] = rows[: frame.height, : frame.width, None]


def _stored_type(pixel_format: str) -> np.dtype:
    match = _GREY.fullmatch(pixel_format)
    if match is None:
        raise BadSample(f"unsupported: it is {pixel_format}, and only grey formats are exact")
    if match["bits"] is None:
        return np.dtype(np.uint8)
    order = "<" if match["order"] == "le" else ">"
    return np.dtype(order + ("f4" if match["bits"] == "f32" else "u2"))


def decode_grey(uri: str, index: FrameIndex, frames: np.ndarray) -> np.ndarray:
    """The frames as `[T, height, width, 1]`."""
    grey = _GreyFrames(len(frames), (index.height, index.width))
    decode_into(grey, uri, index, frames)
    return grey.values
