"""Scales a part of a picture's planes with Pillow's bilinear filter, in compiled loops.

FFmpeg's scaler builds its tables anew for each size, and scales what a crop then cuts off. A video
spreads that over its frames, but for a still it costs half as much as the decoding.
"""

import math
from typing import NamedTuple

import numpy as np

from raydata.core.jit import kernel

#: A value of 8 bits times a weight of 13 takes 21, so one uint64 holds the sums of three rows.
_WEIGHT_BITS = 13
_LANE_BITS = 21
_LANES = 3
_HALF = 1 << (_WEIGHT_BITS - 1)
_HALVES = sum(_HALF << (_LANE_BITS * lane) for lane in range(_LANES))


class Axis(NamedTuple):
    """Pixel `n` of the scaled picture covers the source from `origin + n * step`, for one step."""

    origin: float
    step: float
    #: The pixels that are wanted. They go backwards in a mirror image.
    pixels: range

    def shrunk(self, factor: int) -> "Axis":
        """The same in a plane that has so many times fewer pixels."""
        return Axis(self.origin / factor, self.step / factor, self.pixels)

    @property
    def reach(self) -> int:
        """No pixel of the source from this one on is read."""
        last = max(self.pixels[0], self.pixels[-1])
        return math.ceil(self.origin + (last + 0.5) * self.step + max(self.step, 1)) + 1


class Plane(NamedTuple):
    #: uint8 `[height, stride]`. Columns from `width` on are padding.
    values: np.ndarray
    width: int
    #: How many of the picture's rows, and of its columns, share one of its values.
    shrink: tuple[int, int] = (1, 1)


def scale(plane: Plane, rows: Axis, columns: Axis) -> np.ndarray:
    rows = rows.shrunk(plane.shrink[0])
    columns = columns.shrunk(plane.shrink[1])
    values = plane.values.view()
    values.flags.writeable = False  # one form of array needs only one compilation
    out = np.empty((len(rows.pixels), len(columns.pixels)), np.uint8)
    _scale(values, plane.width, _as_numbers(rows), _as_numbers(columns), out)
    return out


def _as_numbers(axis: Axis) -> tuple[float, float, int, int]:
    return float(axis.origin), float(axis.step), axis.pixels.start, axis.pixels.step


@kernel
def _taps(
    axis: tuple[float, float, int, int], count: int, limit: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each wanted pixel, the first of the source that it is made of, and their weights."""
    origin, step, first, direction = axis
    support = max(step, 1.0)
    width = min(math.ceil(2 * support), limit)
    starts = np.empty(count, np.uint32)
    weights = np.empty((count, width), np.uint32)
    totals = np.empty(width)
    for pixel in range(count):
        centre = origin + (first + direction * pixel + 0.5) * step
        start = min(max(math.floor(centre - support + 0.5), 0), limit - width)
        starts[pixel] = start
        total = 0.0
        for tap in range(width):
            total += max(support - abs(start + tap + 0.5 - centre), 0.0)
            totals[tap] = total
        # Rounding the running totals makes the weights add up to exactly one.
        unit = (1 << _WEIGHT_BITS) / total
        spent = 0
        for tap in range(width):
            due = int(totals[tap] * unit + 0.5)
            weights[pixel, tap] = due - spent
            spent = due
    return starts, weights


@kernel
def _scale(
    source: np.ndarray,
    width: int,
    rows: tuple[float, float, int, int],
    columns: tuple[float, float, int, int],
    out: np.ndarray,
) -> None:
    tops, row_weights = _taps(rows, out.shape[0], len(source))
    lefts, column_weights = _taps(columns, out.shape[1], width)
    left = min(lefts[0], lefts[-1])
    span = max(lefts[0], lefts[-1]) + column_weights.shape[1] - left
    for column in range(len(lefts)):
        lefts[column] -= left
    sums = np.empty((_LANES, span), np.uint32)
    packed = np.empty(span, np.uint64)
    scaled = np.empty(out.shape[1], np.uint64)
    for first_row in range(0, len(out), _LANES):
        for lane in range(_LANES):
            row = min(first_row + lane, len(out) - 1)
            _down(source, tops[row], row_weights[row], left, sums[lane])
        for column in range(span):
            low = np.uint64(sums[0, column] >> _WEIGHT_BITS)
            middle = np.uint64(sums[1, column] >> _WEIGHT_BITS) << np.uint64(_LANE_BITS)
            high = np.uint64(sums[2, column] >> _WEIGHT_BITS) << np.uint64(2 * _LANE_BITS)
            packed[column] = low | middle | high
        _across(packed, lefts, column_weights, scaled)
        for lane in range(min(_LANES, len(out) - first_row)):
            shift = np.uint64(_LANE_BITS * lane + _WEIGHT_BITS)
            for column in range(len(scaled)):
                out[first_row + lane, column] = np.uint8(scaled[column] >> shift)


@kernel
def _down(source: np.ndarray, top: int, weights: np.ndarray, left: int, sums: np.ndarray) -> None:
    for column in range(len(sums)):
        sums[column] = _HALF
    for tap in range(len(weights)):
        weight = weights[tap]
        row = source[top + tap, left:]
        for column in range(len(sums)):
            sums[column] += weight * row[column]


@kernel
def _across(packed: np.ndarray, lefts: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Two taps at a time, since a loop over so few for each pixel would cost more than they do."""
    width = weights.shape[1]
    for column in range(len(out)):
        first = packed[lefts[column]] * weights[column, 0] if width % 2 else np.uint64(0)
        out[column] = np.uint64(_HALVES) + first
    for tap in range(width % 2, width, 2):
        near = packed[tap:]
        far = packed[tap + 1 :]
        near_weights = weights[:, tap]
        far_weights = weights[:, tap + 1]
        for column in range(len(out)):
            left = lefts[column]
            out[column] += near[left] * near_weights[column] + far[left] * far_weights[column]


@kernel
def ycbcr_to_rgb(luma: np.ndarray, blue: np.ndarray, red: np.ndarray, out: np.ndarray) -> None:
    """As JPEG defines them. All arrays are flat, and `out` has three values for each pixel."""
    for pixel in range(len(luma)):
        grey = np.float32(luma[pixel]) + np.float32(0.5)
        to_blue = np.float32(blue[pixel]) - np.float32(128)
        to_red = np.float32(red[pixel]) - np.float32(128)
        to_green = np.float32(0.344136) * to_blue + np.float32(0.714136) * to_red
        out[3 * pixel] = min(max(np.int32(grey + np.float32(1.402) * to_red), 0), 255)
        out[3 * pixel + 1] = min(max(np.int32(grey - to_green), 0), 255)
        out[3 * pixel + 2] = min(max(np.int32(grey + np.float32(1.772) * to_blue), 0), 255)


def compile_now() -> None:
    """So that no call with a deadline has to."""
    axis = Axis(0, 1, range(1))
    pixel = scale(Plane(np.zeros((1, 1), np.uint8), 1), axis, axis).reshape(-1)
    ycbcr_to_rgb(pixel, pixel, pixel, np.empty(3, np.uint8))
