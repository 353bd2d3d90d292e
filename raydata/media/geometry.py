"""Cover-resize and centre crop."""

import math

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from raydata.media.index import FrameIndex


def cover_size(source: tuple[int, int], target: tuple[int, int]) -> tuple[int, int]:
    """The least (height, width) with the source's proportions that covers the target."""
    scale = max(target[0] / source[0], target[1] / source[1])
    return math.ceil(source[0] * scale), math.ceil(source[1] * scale)


class Fitter:
    """Scales a frame and converts its colours in one step, then turns and crops it as a view."""

    def __init__(self, index: FrameIndex, size: tuple[int, int]) -> None:
        self._index, self._size = index, size
        # Ratios such as 2048:2043 are only the rounding of an earlier resize.
        aspect = 1 if abs(index.pixel_aspect - 1) < 0.01 else index.pixel_aspect
        shown = (index.height, max(1, round(index.width * aspect)))
        height, width = cover_size(shown[::-1] if index.transpose else shown, size)
        # Rounded as torchvision rounds.
        self._top, self._left = round((height - size[0]) / 2), round((width - size[1]) / 2)
        self._scaled = (width, height) if index.transpose else (height, width)

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        height, width = self._scaled
        pixels = _reformatter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
        if self._index.transpose:
            pixels = pixels.swapaxes(0, 1)
        pixels = pixels[:: -1 if self._index.flip_rows else 1]
        pixels = pixels[:, :: -1 if self._index.flip_columns else 1]
        return pixels[self._top :, self._left :][: self._size[0], : self._size[1]]


# One for the process, which keeps its filter tables while the sizes stay the same.
_reformatter = VideoReformatter()
