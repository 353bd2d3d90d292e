"""Probes and decodes still images, many in one call. It runs in a sandbox.

URIs come as arguments of their own, since the sandbox passes on the secrets of only those.
"""

import contextlib
import io
import math
import time
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import av
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from raydata.core.cluster.isolation import Transient, empty_result, waiting_for_storage
from raydata.core.errors import BadSample, MissingFile
from raydata.core.io import storage
from raydata.core.order.hashing import checksum
from raydata.core.threads import map_in_threads
from raydata.media.crops import Crop, shown_size
from raydata.media.ffmpeg import (
    MAX_FRAME_PIXELS,
    Clips,
    Orientation,
    Picture,
    as_frame,
    as_packet,
    create_codec,
)
from raydata.media.index import FrameIndex
from raydata.media.stills import PILLOW, PLAIN_JPEG, ProbedStill, Still

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
#: How a whole file of each format ends. Pillow checks a WebP's length when it opens it.
_ENDINGS = {"jpeg": b"\xff\xd9", "png": b"IEND\xaeB`\x82", "webp": b""}
#: By the value of EXIF's tag.
_ORIENTATIONS = {
    2: Orientation(flip_columns=True),
    3: Orientation(flip_rows=True, flip_columns=True),
    4: Orientation(flip_rows=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, flip_columns=True),
    7: Orientation(transpose=True, flip_rows=True, flip_columns=True),
    8: Orientation(transpose=True, flip_rows=True),
}
#: A JPEG can be decoded at a half, a quarter or an eighth of its size.
_MOST_HALVINGS = 3
_READ_TOGETHER = 16


class _FilePart(NamedTuple):
    uri: str
    offset: int
    size: int


class _Files:
    """Reads the bytes of stills, and those in remote storage side by side."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def read(self, parts: Sequence[_FilePart]) -> Iterator[bytes]:
        for start in range(0, len(parts), _READ_TOGETHER):
            group = parts[start : start + _READ_TOGETHER]
            threads = 1 if all(storage.is_local(part.uri) for part in group) else len(group)
            started = time.perf_counter()
            with waiting_for_storage():
                contents = map_in_threads(_read, group, threads, "raydata-stills")
            self.seconds += time.perf_counter() - started
            yield from contents


def _read(part: _FilePart) -> bytes:
    try:
        with storage.Reader(part.uri) as reader:
            return reader.read_at(part.offset, part.size)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise MissingFile(f"missing: there is no file {part.uri}") from error


@contextlib.contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    """Turns whatever Pillow raises for a bad file into BadSample."""
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with warnings.catch_warnings(action="ignore"):  # of damaged metadata, and of size
            image = Image.open(io.BytesIO(content), formats=formats)
            if image.width * image.height > MAX_FRAME_PIXELS:
                raise BadSample(f"too large: {image.width}x{image.height} pixels, past 8192x8192")
            yield image
    except (BadSample, MemoryError):
        raise
    except UnidentifiedImageError as error:
        if content[4:11] in (b"ftyphei", b"ftypmif"):
            raise BadSample("unsupported: it is a HEIC image; convert it to JPEG") from error
        raise BadSample(f"damaged: it is none of {', '.join(formats)}") from error
    except Image.DecompressionBombError as error:
        raise BadSample("too large: it has more than 8192x8192 pixels") from error
    except Exception as error:
        raise BadSample(f"damaged: the image cannot be decoded ({error})") from error


def probe_stills(spans: Sequence[tuple[int, int]], *uris: str) -> list[ProbedStill | str]:
    """What each still is, or why it is unusable. `spans` are their offsets and sizes."""
    parts = [_FilePart(uri, *span) for uri, span in zip(uris, spans, strict=True)]
    results: list[ProbedStill | str] = []
    for part, content in zip(parts, _Files().read(parts), strict=True):
        try:
            results.append(_probe(content, part.offset))
        except BadSample as error:
            results.append(str(error))
    return results


def _probe(content: bytes, offset: int) -> ProbedStill:
    """The header is enough for a file that ends as it should. Any other is decoded."""
    with _opened(content) as image:
        format_name = "jpeg" if image.format == "MPO" else str(image.format).lower()
        if image.mode == "F" or (image.mode == "I" and format_name != "png"):
            raise BadSample(
                "unsupported: its values have 32 bits or a sign, and no fixed white; save it "
                "with 8 or 16 bits"
            )
        is_whole = format_name in _ENDINGS and content.endswith(_ENDINGS[format_name])
        if not is_whole:
            image.load()  # this also turns a TIFF, and takes its tag away
        still = Still(
            offset=offset,
            size=len(content),
            checksum=zlib.crc32(content),
            decoder=PLAIN_JPEG if format_name == "jpeg" and _is_plain(image) else PILLOW,
            height=image.height,
            width=image.width,
            **_orientation(image, content)._asdict(),
        )
    return ProbedStill(still, format_name, checksum(content))


def _is_plain(jpeg: Image.Image) -> bool:
    """Whether it holds grey or YCbCr beyond doubt, which all decoders make the same colours of."""
    return jpeg.mode in ("L", "RGB") and "adobe" not in jpeg.info


def _orientation(image: Image.Image, content: bytes) -> Orientation:
    """Damaged metadata turns nothing, as in a viewer."""
    # Pillow decodes a PNG to look for a chunk of EXIF after its pixels.
    may_lie_later = image.format == "PNG" and b"eXIf" in content
    with contextlib.suppress(Exception):
        exif = image.getexif() if may_lie_later else Image.Image.getexif(image)
        return _ORIENTATIONS[exif[ExifTags.Base.Orientation]]
    return Orientation()


def decode_stills(
    stills: Sequence[Still], size: tuple[int, int], crops: Sequence[Crop], *uris: str
) -> tuple[np.ndarray, float]:
    """uint8 `[stills, height, width, 3]`, and the seconds spent reading. Each has its own crop."""
    pixels = empty_result((len(stills), *size, 3))
    files = _Files()
    parts = [
        _FilePart(uri, still.offset, still.size) for uri, still in zip(uris, stills, strict=True)
    ]
    for slot, content in enumerate(files.read(parts)):
        _fill(pixels[slot : slot + 1], content, stills[slot], crops[slot])
    return pixels, files.seconds


def decode_clip(
    uri: str, index: FrameIndex, frames: np.ndarray, size: tuple[int, int], crops: Sequence[Crop]
) -> tuple[np.ndarray, float]:
    """As for a video: one still in every frame of some clips."""
    still = Still.of(index)
    pixels = empty_result((len(frames), *size, 3))
    files = _Files()
    (content,) = files.read([_FilePart(uri, still.offset, still.size)])
    # Crops that differ may be decoded at other sizes, and none may depend on its neighbours.
    for clip, crop in zip(np.split(pixels, len(crops)), crops, strict=True):
        _fill(clip, content, still, crop)
    return pixels, files.seconds


def _fill(out: np.ndarray, content: bytes, still: Still, crop: Crop) -> None:
    if zlib.crc32(content) != still.checksum:
        raise Transient("changed: the file is not what was ingested; run the ingest again")
    shown = shown_size((still.height, still.width), 1, still.transpose)
    frame = None
    if still.decoder == PLAIN_JPEG:
        frame = _decode_plain_jpeg(content, _halvings(shown, out.shape[1:3], crop))
    if frame is None:
        with _opened(content) as image:
            frame = as_frame(_as_rgb(image))
    orientation = Orientation(still.transpose, still.flip_rows, still.flip_columns)
    Clips(out, [crop], shown).put(Picture(frame, 1, orientation), list(range(len(out))))


def _halvings(shown: tuple[int, int], size: tuple[int, int], crop: Crop) -> int:
    """How often a JPEG's size can be halved before the crop would have to enlarge it."""
    height, width = crop.scaled_size(shown, size)
    shares = (crop.box.height, crop.box.width) if crop.box else (1, 1)
    spare = min(shown[0] * shares[0] / height, shown[1] * shares[1] / width)
    return min(int(math.log2(max(spare, 1))), _MOST_HALVINGS)


def _decode_plain_jpeg(content: bytes, halvings: int) -> av.VideoFrame | None:
    """Its planes, which are then scaled and made RGB in one step. None leaves it to Pillow."""
    codec = create_codec("mjpeg", "r")
    codec.thread_count = 1
    codec.options = {"err_detect": "explode", "lowres": str(halvings)}
    with contextlib.suppress(av.FFmpegError):
        return next(iter(codec.decode(as_packet(content))), None)
    return None


def _as_rgb(image: Image.Image) -> np.ndarray:
    """What is transparent is shown on white. Under it, a file may hold any colour."""
    if image.mode.startswith("I"):  # Pillow would clip grey of 16 bits at 255
        values = np.asarray(image)
        grey = (values >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))
