"""From a decoded frame to upright RGB that covers a size, cropped at the centre."""

import math
from typing import NamedTuple

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import VideoReformatter

from raydata.core.errors import BadSample

# Colour matrices, by their numbers in H.273.
_UNSPECIFIED, _RESERVED = 2, 3
_UNCONVERTIBLE = {
    8: "YCgCo",
    10: "BT.2020 constant luminance",
    11: "SMPTE 2085",
    12: "chroma-derived",
    13: "chroma-derived constant luminance",
    14: "ICtCp",
}

# One for the process, which keeps its filter tables while the sizes stay the same.
_reformatter = VideoReformatter()


class Orientation(NamedTuple):
    """How to make a frame upright: transpose it, then mirror it top to bottom, left to right."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False


class Picture(NamedTuple):
    """A decoded frame, and how it is to be shown. All of it may change in mid-stream."""

    frame: av.VideoFrame
    #: Pixel width over pixel height.
    pixel_aspect: float
    orientation: Orientation


def orientation_of(frame: av.VideoFrame) -> Orientation | None:
    # `frame.side_data` would tie the frame into a cycle, and keep its pixels until a collection.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return None
    # The display matrix sends the pixel at (x, y) to (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        return Orientation(transpose=True, flip_rows=b < 0, flip_columns=c < 0)
    return Orientation(transpose=False, flip_rows=d < 0, flip_columns=a < 0)


def cover_size(source: tuple[int, int], target: tuple[int, int]) -> tuple[int, int]:
    """The least (height, width) with the source's proportions that covers the target."""
    scale = max(target[0] / source[0], target[1] / source[1])
    return math.ceil(source[0] * scale), math.ceil(source[1] * scale)


def fit(picture: Picture, size: tuple[int, int]) -> np.ndarray:
    """Scales a frame and converts its colours in one step, then turns and crops it as a view."""
    frame, aspect, orientation = picture
    if abs(aspect - 1) < 0.01:  # ratios such as 2048:2043 are only an earlier resize's rounding
        aspect = 1
    shown_width = max(1, round(frame.width * aspect))
    if orientation.transpose:
        height, width = cover_size((shown_width, frame.height), size)
        pixels = to_rgb(frame, (width, height)).swapaxes(0, 1)
    else:
        height, width = cover_size((frame.height, shown_width), size)
        pixels = to_rgb(frame, (height, width))
    if orientation.flip_rows:
        pixels = pixels[::-1]
    if orientation.flip_columns:
        pixels = pixels[:, ::-1]
    # Rounded as torchvision rounds.
    top, left = round((height - size[0]) / 2), round((width - size[1]) / 2)
    return pixels[top : top + size[0], left : left + size[1]]


def to_rgb(frame: av.VideoFrame, size: tuple[int, int]) -> np.ndarray:
    if frame.colorspace == _RESERVED:  # it names no matrix, and some encoders write it
        frame.colorspace = _UNSPECIFIED
    try:
        return _reformatter.reformat(frame, size[1], size[0], "rgb24", threads=1).to_ndarray()
    except av.FFmpegError as error:
        matrix = _UNCONVERTIBLE.get(frame.colorspace, f"number {frame.colorspace}")
        raise BadSample(
            f"unsupported: FFmpeg's scaler cannot make RGB of {frame.format.name} with the colour "
            f"matrix {matrix}; convert it with `ffmpeg -vf zscale=matrix=709`, or if that tag is "
            "wrong, with `-vf setparams=colorspace=bt709`"
        ) from error
