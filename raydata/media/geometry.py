"""From a decoded frame to upright RGB of the size that a crop needs."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import VideoReformatter

from raydata.core.errors import BadSample
from raydata.media.crops import Box, Crop, cover_size, place, shown_size

# Colour matrices, by their numbers in H.273.
_UNSPECIFIED = 2
_RESERVED = 3
_UNCONVERTIBLE = {
    8: "YCgCo",
    10: "BT.2020 constant luminance",
    11: "SMPTE 2085",
    12: "chroma-derived",
    13: "chroma-derived constant luminance",
    14: "ICtCp",
}


class _PerThread(threading.local):
    def __init__(self) -> None:
        #: It keeps its filter tables while the sizes stay the same.
        self.reformatter = VideoReformatter()


_thread = _PerThread()


class Orientation(NamedTuple):
    """How to make a frame upright: transpose it, then mirror it top to bottom, left to right."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False


class Picture(NamedTuple):
    """A decoded frame, and how it is to be shown. All of it may change in mid-stream."""

    frame: av.VideoFrame
    #: Pixel width over pixel height.
    pixel_aspect: float = 1
    orientation: Orientation = Orientation()


def as_frame(pixels: np.ndarray) -> av.VideoFrame:
    """A frame that points at RGB pixels."""
    return av.VideoFrame.from_numpy_buffer(pixels, "rgb24")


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


class Clips:
    """Fills `pixels`, which are clips of one length end to end, each with a crop of its own."""

    def __init__(self, pixels: np.ndarray, crops: Sequence[Crop]) -> None:
        self.pixels = pixels
        self._crops = crops
        self._length = len(pixels) // len(crops)
        self._scalers = {crop.box: _Scaler(crop.box, pixels.shape[1:3]) for crop in crops}

    def put(self, picture: Picture, slots: list[int]) -> None:
        """The picture is scaled once for all of the slots that want the same box."""
        scaled: dict[Box | None, np.ndarray] = {}
        for slot in slots:
            crop = self._crops[slot // self._length]
            if crop.box not in scaled:
                scaled[crop.box] = self._scalers[crop.box].scale(picture)
            place(self.pixels[slot], scaled[crop.box], crop)


class _Scaler:
    def __init__(self, box: Box | None, size: tuple[int, int]) -> None:
        self._box = box
        self._size = size
        # A box has a size of its own, for which the scaler builds its filter tables.
        self._reformatter = _thread.reformatter if box is None else VideoReformatter()
        self._graph: tuple[Any, av.filter.Graph] | None = None

    def scale(self, picture: Picture) -> np.ndarray:
        """Scales and converts the colours in one step. Turning is only a view of the result.

        Without a box it gives the whole picture, at the least size that covers the clip's.
        """
        frame, aspect, orientation = picture
        if self._box is None:
            shown = shown_size((frame.height, frame.width), aspect, orientation.transpose)
            height, width = cover_size(shown, self._size)
        else:
            frame = self._within(frame, _as_stored(self._box, orientation))
            height, width = self._size
        if orientation.transpose:
            pixels = to_rgb(frame, (width, height), self._reformatter).swapaxes(0, 1)
        else:
            pixels = to_rgb(frame, (height, width), self._reformatter)
        if orientation.flip_rows:
            pixels = pixels[::-1]
        if orientation.flip_columns:
            pixels = pixels[:, ::-1]
        return pixels

    def _within(self, frame: av.VideoFrame, box: Box) -> av.VideoFrame:
        """A frame that points into this one. No pixel is copied."""
        top, left, height, width = box.in_pixels((frame.height, frame.width))
        if (height, width) == (frame.height, frame.width):
            return frame
        source = {
            "video_size": f"{frame.width}x{frame.height}",
            "pix_fmt": frame.format.name,
            "colorspace": str(frame.colorspace),
            "range": str(frame.color_range),
        }
        cut = f"{width}:{height}:{left}:{top}:exact=1"
        if self._graph is None or self._graph[0] != (source, cut):
            graph = av.filter.Graph()
            graph.threads = 1
            start = graph.add("buffer", None, time_base="1/1", **source)
            graph.link_nodes(start, graph.add("crop", cut), graph.add("buffersink")).configure()
            self._graph = (source, cut), graph
        self._graph[1].vpush(frame)
        return self._graph[1].vpull()


def _as_stored(box: Box, orientation: Orientation) -> Box:
    """Where a box of the upright picture lies in the frame."""
    top, left, height, width = box
    if orientation.flip_rows:
        top = 1 - top - height
    if orientation.flip_columns:
        left = 1 - left - width
    return Box(left, top, width, height) if orientation.transpose else Box(top, left, height, width)


def to_rgb(
    frame: av.VideoFrame, size: tuple[int, int], reformatter: VideoReformatter | None = None
) -> np.ndarray:
    reformatter = reformatter or _thread.reformatter
    if frame.colorspace == _RESERVED:  # it names no matrix, and some encoders write it
        frame.colorspace = _UNSPECIFIED
    try:
        return reformatter.reformat(frame, size[1], size[0], "rgb24", threads=1).to_ndarray()
    except av.FFmpegError as error:
        matrix = _UNCONVERTIBLE.get(frame.colorspace, f"number {frame.colorspace}")
        raise BadSample(
            f"unsupported: FFmpeg's scaler cannot make RGB of {frame.format.name} with the colour "
            f"matrix {matrix}; convert it with `ffmpeg -vf zscale=matrix=709`, or if that tag is "
            "wrong, with `-vf setparams=colorspace=bt709`"
        ) from error
