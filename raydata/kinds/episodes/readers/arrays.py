"""What an array of unknown meaning holds: image files, pictures, text or numbers."""

import base64
import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from raydata.core.errors import BadSample
from raydata.kinds.episodes.readers import checks

_JPEG = b"\xff\xd8\xff"
_PNG = b"\x89PNG\r\n\x1a\n"
_IN_BASE64 = (b"/9j/", b"iVBORw0KGgo")
#: No image file is shorter.
_SMALLEST_FILE = 64
#: Between the end of one file, with any padding, and the start of the next.
_JOINT = re.compile(rb"(?:(?<=\xff\xd9)|(?<=IEND\xaeB`\x82))\0*(?=\xff\xd8\xff|\x89PNG)")


def is_image_file(row: Any) -> bool:
    """Whether one row of an array is a JPEG or a PNG, in any of the ways of storing bytes."""
    if isinstance(row, np.ndarray):
        if row.size not in row.shape[:1] or row.dtype.kind not in "iuf":
            return False
        row = row[:_SMALLEST_FILE]
    content = _bytes_of(row)
    return len(content) >= _SMALLEST_FILE and content.startswith((_JPEG, _PNG, *_IN_BASE64))


def image_files(values: np.ndarray) -> list[bytes] | None:
    """The files that the rows are, without their padding, or that lie end to end in one row."""
    if values.ndim == 1 and is_image_file(values):
        return _JOINT.split(_bytes_of(values).rstrip(b"\0"))
    if not len(values) or not is_image_file(values[0]):
        return None
    files = (_bytes_of(row).rstrip(b"\0") for row in values)
    return [base64.b64decode(file) if file.startswith(_IN_BASE64) else file for file in files]


def _bytes_of(row: Any) -> bytes:
    if isinstance(row, np.ndarray):
        with np.errstate(invalid="ignore"):
            return row.astype(np.uint8).tobytes()
    if isinstance(row, np.void):
        return row.tobytes()
    if isinstance(row, str):
        return row.encode(errors="replace")
    return bytes(row) if isinstance(row, bytes) else b""


def shows_colours(key: str, file: bytes) -> bool:
    """Other PNGs hold depths, masks or opacity, which decoding into RGB would change."""
    from PIL import Image

    if not file.startswith(_PNG):
        return True
    with checks.as_damage(repr(key)), Image.open(io.BytesIO(file), formats=["PNG"]) as image:
        return image.mode == "RGB"


def decode_exactly(key: str, files: Sequence[bytes]) -> np.ndarray:
    """The numbers in image files, as `[steps, height, width, channels]`."""
    from PIL import Image

    if not len(files):
        return np.zeros(0)
    with checks.as_damage(repr(key)):
        images = [Image.open(io.BytesIO(file), formats=["PNG", "JPEG", "TIFF"]) for file in files]
        pixels = sum(image.width * image.height for image in images)
        checks.check_expansion(repr(key), pixels, sum(map(len, files)))
        values = np.stack([np.atleast_3d(np.asarray(image)) for image in images])
        if images[0].format == "PNG" and images[0].mode == "I":  # 16 bits, before Pillow 10.3
            return values.astype(np.uint16)
        return values.astype(values.dtype.newbyteorder("="), copy=False)


def as_column(key: str, values: np.ndarray) -> np.ndarray | list[str]:
    """Numbers in this machine's byte order, or one text for each step."""
    if values.dtype.kind == "O" and values.size and not isinstance(values.flat[0], bytes | str):
        if len({np.shape(row) for row in values}) > 1:
            raise unsupported(key, "has rows of several lengths")
        values = np.stack(list(values))
    if values.dtype.kind in "SUOT":
        if values.size != len(values):
            raise unsupported(key, "has several texts for a step")
        try:
            return [_as_text(value) for value in values.ravel()]
        except UnicodeDecodeError as error:
            raise unsupported(key, "holds bytes that are no text, JPEG or PNG") from error
    if values.dtype.kind not in "biuf" or values.dtype.itemsize > 8:
        raise unsupported(key, f"is of {values.dtype}")
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def unsupported(key: str, reason: str) -> BadSample:
    return BadSample(f"unsupported: {key!r} {reason}; list it in `drop_keys`")


def _as_text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def as_frames(values: np.ndarray) -> np.ndarray | None:
    """Floats count only if they are whole numbers up to 255, which lose nothing as bytes."""
    if values.ndim != 4 or 3 not in (values.shape[1], values.shape[3]):
        return None
    frames = values if values.shape[3] == 3 else values.transpose(0, 2, 3, 1)
    if min(frames.shape[1:3]) < 8:
        return None
    with np.errstate(invalid="ignore"):
        as_bytes = frames.astype(np.uint8, copy=False)
    return as_bytes if frames.dtype == np.uint8 or np.array_equal(as_bytes, frames) else None
