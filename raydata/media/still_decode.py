"""Decodes stills, and of each as little as its crop needs. It runs in a sandbox."""

import contextlib
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from raydata.core.cluster.isolation import Transient, empty_result
from raydata.media import resampling
from raydata.media.crops import Crop, corner, place, shown_size
from raydata.media.ffmpeg import as_packet, create_codec
from raydata.media.index import FrameIndex
from raydata.media.resampling import Axis, Plane
from raydata.media.still_probe import FilePart, StillFiles, opened
from raydata.media.stills import PLAIN_JPEG, Still

#: A JPEG can be decoded at a half, a quarter or an eighth of its size.
_MOST_HALVINGS = 3
#: For each of FFmpeg's formats, the rows and the columns that share a colour.
_COLOUR_SHRINK = {"yuvj420p": (2, 2), "yuvj422p": (1, 2), "yuvj440p": (2, 1), "yuvj444p": (1, 1)}
#: The markers of a JPEG's frame header, if its rows are coded from the top down in one pass.
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_START_OF_SCAN = 0xDA

resampling.compile_now()


class _Window(NamedTuple):
    """The part of a still that a crop shows, along the axes of the still as it is stored."""

    rows: Axis
    columns: Axis


class _Decoded(NamedTuple):
    planes: list[Plane]
    is_ycbcr: bool


def decode_stills(
    stills: Sequence[Still], size: tuple[int, int], crops: Sequence[Crop], *uris: str
) -> tuple[np.ndarray, float]:
    """uint8 `[stills, height, width, 3]`, and the seconds spent reading. Each has its own crop."""
    pixels = empty_result((len(stills), *size, 3))
    files = StillFiles()
    parts = [
        FilePart(uri, still.offset, still.size) for uri, still in zip(uris, stills, strict=True)
    ]
    for slot, content in enumerate(files.read(parts)):
        _fill(pixels[slot], content, stills[slot], crops[slot])
    return pixels, files.seconds


def decode_clip(
    uri: str, index: FrameIndex, frames: np.ndarray, size: tuple[int, int], crops: Sequence[Crop]
) -> tuple[np.ndarray, float]:
    """As for a video: one still in every frame of some clips."""
    still = Still.of(index)
    pixels = empty_result((len(frames), *size, 3))
    files = StillFiles()
    (content,) = files.read([FilePart(uri, still.offset, still.size)])
    # Crops that differ may be decoded at other sizes, and none may depend on its neighbours.
    for clip, crop in zip(np.split(pixels, len(crops)), crops, strict=True):
        _fill(clip[0], content, still, crop)
        clip[1:] = clip[0]
    return pixels, files.seconds


def _fill(out: np.ndarray, content: bytes, still: Still, crop: Crop) -> None:
    if zlib.crc32(content) != still.checksum:
        raise Transient("changed: the file is not what was ingested; run the ingest again")
    window = _window(still, out.shape[:2], crop)
    decoded = _decode(content, still, window)
    planes = [resampling.scale(plane, *window) for plane in decoded.planes]
    if still.transpose:
        planes = [np.ascontiguousarray(plane.T) for plane in planes]
    height, width = planes[0].shape
    has_bars = (height, width) != out.shape[:2]
    picture = np.empty((height, width, 3), np.uint8) if has_bars else out
    if decoded.is_ycbcr:
        resampling.ycbcr_to_rgb(*(plane.reshape(-1) for plane in planes), picture.reshape(-1))
    else:
        for channel in range(3):
            picture[..., channel] = planes[channel % len(planes)]
    if has_bars:
        place(out, picture, Crop())


def _window(still: Still, size: tuple[int, int], crop: Crop) -> _Window:
    shown = shown_size((still.height, still.width), 1, still.transpose)
    scaled = crop.scaled_size(shown, size)
    top, left, height, width = crop.box.in_pixels(shown) if crop.box else (0, 0, *shown)
    first_row, first_column = (max(first, 0) for first in corner(scaled, size, crop.along))
    rows = Axis(top, height / scaled[0], range(scaled[0])[first_row:][: size[0]])
    columns = Axis(left, width / scaled[1], range(scaled[1])[first_column:][: size[1]])
    if crop.flip:
        columns = columns._replace(pixels=columns.pixels[::-1])
    if still.flip_rows:
        rows = _from_other_end(rows, shown[0])
    if still.flip_columns:
        columns = _from_other_end(columns, shown[1])
    return _Window(columns, rows) if still.transpose else _Window(rows, columns)


def _from_other_end(axis: Axis, length: int) -> Axis:
    pixels = axis.pixels
    backwards = range(-1 - pixels.start, -1 - pixels.stop, -pixels.step)
    return Axis(length - axis.origin, axis.step, backwards)


def _decode(content: bytes, still: Still, window: _Window) -> _Decoded:
    """FFmpeg is the quicker for a JPEG at its full size, as it gives the planes as they are."""
    spare = max(min(window.rows.step, window.columns.step), 1)
    shrink = 1 << min(int(math.log2(spare)), _MOST_HALVINGS)
    if still.decoder == PLAIN_JPEG:
        # Colours come from up to two rows further on, which are of twice the height.
        content = _first_rows(content, window.rows.reach + 4 * shrink)
        if shrink == 1 and (planes := _planes_of_jpeg(content)):
            return _Decoded(planes, is_ycbcr=True)
    with opened(content) as image:
        width = image.width
        drafted = image.draft(None, (max(width // shrink, 1), max(image.height // shrink, 1)))
        shrink = round(width / drafted[1][2]) if drafted else 1
        bands = _visible(image).split()
    planes = [Plane(np.asarray(band), band.width, (shrink, shrink)) for band in bands]
    return _Decoded(planes, is_ycbcr=False)


def _first_rows(jpeg: bytes, count: int) -> bytes:
    """With no more rows than these in its header, so that a decoder stops after them."""
    at = 2
    while at + 9 < len(jpeg) and jpeg[at] == 0xFF and jpeg[at + 1] not in (0xFF, _START_OF_SCAN):
        if jpeg[at + 1] in _SEQUENTIAL_FRAMES:
            height = min(int.from_bytes(jpeg[at + 5 : at + 7]), count)
            view = memoryview(jpeg)
            return b"".join([view[: at + 5], height.to_bytes(2), view[at + 7 :]])
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4])
    return jpeg


def _planes_of_jpeg(content: bytes) -> list[Plane] | None:
    """None leaves it to Pillow, which also has the last word on whether it is damaged."""
    codec = create_codec("mjpeg", "r")
    codec.thread_count = 1
    codec.options = {"err_detect": "explode", "flags": "+bitexact"}
    frames = []
    with contextlib.suppress(av.FFmpegError):
        frames = codec.decode(as_packet(content))
    shrink = _COLOUR_SHRINK.get(frames[0].format.name) if frames else None
    if shrink is None:
        return None
    planes = []
    for number, plane in enumerate(frames[0].planes):
        values = np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)
        planes.append(Plane(values, plane.width, shrink if number else (1, 1)))
    return planes


def _visible(image: Image.Image) -> Image.Image:
    """In grey or RGB. What is transparent is shown on white, since any colour may lie under it."""
    if image.mode.startswith("I"):  # Pillow would clip grey of 16 bits at 255
        values = np.asarray(image)
        grey = (values >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
