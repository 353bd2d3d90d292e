"""Reads the files of stills and their headers, many in one call. It runs in a sandbox.

URIs come as arguments of their own, since the sandbox passes on the secrets of only those.
"""

import contextlib
import io
import time
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from PIL import ExifTags, Image, UnidentifiedImageError

from raydata.core.cluster.isolation import waiting_for_storage
from raydata.core.errors import BadSample, MissingFile
from raydata.core.io import storage
from raydata.core.order.hashing import checksum
from raydata.core.threads import map_in_threads
from raydata.media.ffmpeg import MAX_FRAME_PIXELS, Orientation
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
_READ_TOGETHER = 16


class FilePart(NamedTuple):
    uri: str
    offset: int
    size: int


class StillFiles:
    """Reads the bytes of stills, and those in remote storage side by side."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def read(self, parts: Sequence[FilePart]) -> Iterator[bytes]:
        for start in range(0, len(parts), _READ_TOGETHER):
            group = parts[start : start + _READ_TOGETHER]
            threads = 1 if all(storage.is_local(part.uri) for part in group) else len(group)
            started = time.perf_counter()
            with waiting_for_storage():
                contents = map_in_threads(_read, group, threads, "raydata-stills")
            self.seconds += time.perf_counter() - started
            yield from contents


def _read(part: FilePart) -> bytes:
    try:
        with storage.Reader(part.uri) as reader:
            return reader.read_at(part.offset, part.size)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise MissingFile(f"missing: there is no file {part.uri}") from error


@contextlib.contextmanager
def opened(content: bytes) -> Iterator[Image.Image]:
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
    parts = [FilePart(uri, *span) for uri, span in zip(uris, spans, strict=True)]
    results: list[ProbedStill | str] = []
    for part, content in zip(parts, StillFiles().read(parts), strict=True):
        try:
            results.append(_probe(content, part.offset))
        except BadSample as error:
            results.append(str(error))
    return results


def _probe(content: bytes, offset: int) -> ProbedStill:
    """The header is enough for a file that ends as it should. Any other is decoded."""
    with opened(content) as image:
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
    """Whether it holds YCbCr, which all decoders make the same colours of, in one pass."""
    is_ycbcr = jpeg.mode == "RGB" and jpeg.info.get("adobe_transform", 1) == 1
    return is_ycbcr and not jpeg.info.get("progressive")


def _orientation(image: Image.Image, content: bytes) -> Orientation:
    """Damaged metadata turns nothing, as in a viewer."""
    # Pillow decodes a PNG to look for a chunk of EXIF after its pixels.
    may_lie_later = image.format == "PNG" and b"eXIf" in content
    with contextlib.suppress(Exception):
        exif = image.getexif() if may_lie_later else Image.Image.getexif(image)
        return _ORIENTATIONS[exif[ExifTags.Base.Orientation]]
    return Orientation()
