"""Which part of a picture a clip shows. This is arithmetic, and needs no FFmpeg."""

import math
from typing import Literal, NamedTuple

import numpy as np

_ATTEMPTS = 10
#: How many uniform numbers `random_box` takes.
BOX_DRAWS = 2 * _ATTEMPTS + 2
#: How a picture is scaled for a frame: to cover it, to lie within it, or to a short side in pixels.
Fit = Literal["cover", "letterbox"] | int


class Box(NamedTuple):
    """In fractions of the upright picture, so that it holds at any resolution."""

    top: float
    left: float
    height: float
    width: float

    def in_pixels(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Top, left, height and width. Edges lie between pairs of pixels, which share a colour."""
        top, height = _even_span(self.top, self.height, size[0])
        left, width = _even_span(self.left, self.width, size[1])
        return top, left, height, width


class Crop(NamedTuple):
    #: What is stretched to the clip's size. With none, the picture is scaled as `fit` says.
    box: Box | None = None
    #: Where the clip then lies: from 0 at the picture's top or left, to 1 at its other end.
    along: float = 0.5
    #: Whether it is mirrored left to right.
    flip: bool = False
    fit: Fit = "cover"

    def scaled_size(self, shown: tuple[int, int], size: tuple[int, int]) -> tuple[int, int]:
        """What its part of a picture is scaled to. A box leaves a letterbox's bars as they are."""
        if self.box is None or self.fit == "letterbox":
            return scaled_size(shown, size, self.fit)
        return size


CENTRE = Crop()
WHOLE = Crop(Box(0, 0, 1, 1))


def _even_span(start: float, length: float, pixels: int) -> tuple[int, int]:
    count = pixels if length >= 1 else min(max(2 * round(length * pixels / 2), 2), pixels)
    return min(2 * round(start * pixels / 2), (pixels - count) // 2 * 2), count


def shown_size(stored: tuple[int, int], pixel_aspect: float, transpose: bool) -> tuple[int, int]:
    """The height and width of a frame that is upright and has square pixels."""
    height, width = stored
    if abs(pixel_aspect - 1) >= 0.01:  # ratios such as 2048:2043 are an earlier resize's rounding
        width = max(1, round(width * pixel_aspect))
    return (width, height) if transpose else (height, width)


def cover_size(source: tuple[int, int], target: tuple[int, int]) -> tuple[int, int]:
    """The least (height, width) with the source's proportions that covers the target."""
    scale = max(target[0] / source[0], target[1] / source[1])
    return math.ceil(source[0] * scale), math.ceil(source[1] * scale)


def scaled_size(shown: tuple[int, int], size: tuple[int, int], fit: Fit) -> tuple[int, int]:
    """The size of a whole picture, before it is cut to a frame of `size` or gets bars.

    Sides are rounded down, as torchvision's `Resize` and openpi's `resize_with_pad` round them.
    """
    height, width = shown
    if fit == "letterbox":
        rows = min(height * size[1] // width, size[0])
        columns = min(width * size[0] // height, size[1])
        return max(rows, 1), max(columns, 1)
    if isinstance(fit, int):
        rows = fit * height // min(shown)
        columns = fit * width // min(shown)
        if rows >= size[0] and columns >= size[1]:
            return rows, columns
    return cover_size(shown, size)


def corner(scaled: tuple[int, int], size: tuple[int, int], along: float = 0.5) -> tuple[int, int]:
    """The top and the left of a frame within a scaled picture. A bar makes one negative."""
    spare_rows = scaled[0] - size[0]
    spare_columns = scaled[1] - size[1]
    down, across = (along, 0.5) if spare_rows > spare_columns else (0.5, along)
    return _margin(spare_rows, down), _margin(spare_columns, across)


def _margin(spare: int, share: float) -> int:
    if spare < 0:
        return -(-spare // 2)
    return round(spare * share)  # as torchvision rounds


def random_box(
    size: tuple[int, int], scale: tuple[float, float], ratio: tuple[float, float], draws: np.ndarray
) -> Box:
    """The crop of Inception, from numbers in [0, 1).

    Its share of the area is uniform within `scale`, and its width over its height log-uniform
    within `ratio`. If none of ten fits the picture, it is the largest centred one that does.
    """
    shape = size[1] / size[0]
    areas = scale[0] + draws[:_ATTEMPTS] * (scale[1] - scale[0])
    ratios = ratio[0] * (ratio[1] / ratio[0]) ** draws[_ATTEMPTS : 2 * _ATTEMPTS]
    heights = np.sqrt(areas * shape / ratios)
    widths = np.sqrt(areas * ratios / shape)
    for height, width in zip(heights.tolist(), widths.tolist(), strict=True):
        if height <= 1 and width <= 1:
            down, across = draws[-2:].tolist()
            return Box(down * (1 - height), across * (1 - width), height, width)
    height = min(shape / ratio[0], 1)
    width = min(ratio[1] / shape, 1)
    return Box((1 - height) / 2, (1 - width) / 2, height, width)


def place(out: np.ndarray, pixels: np.ndarray, crop: Crop) -> None:
    """Copy a crop's part of `pixels`, which are scaled already, into the frame `out`."""
    top, left = corner(pixels.shape[:2], out.shape[:2], crop.along)
    part = pixels[max(top, 0) :, max(left, 0) :][: out.shape[0], : out.shape[1]]
    if part.shape != out.shape:
        out[:] = 0
        out = out[max(-top, 0) :, max(-left, 0) :][: part.shape[0], : part.shape[1]]
    if crop.flip:
        part = part[:, ::-1]
    if part.strides[1] == 3:
        out[:] = part
        return
    for channel in range(3):  # several times as fast as NumPy's copy of three bytes at a time
        out[..., channel] = part[..., channel]
