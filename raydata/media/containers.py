"""Opening video files, and the checks that FFmpeg does not make."""

import contextlib
from collections.abc import Iterator
from typing import Any

import av

from raydata.core.errors import BadSample
from raydata.core.io.storage import Reader

MAX_FRAME_PIXELS = 8192 * 8192


@contextlib.contextmanager
def open_video(uri: str) -> Iterator[Reader]:
    """Turns what is wrong with the file into BadSample. Storage that keeps failing is not."""
    try:
        with Reader(uri) as reader:
            yield reader
    except av.FFmpegError as error:
        raise BadSample(f"damaged: FFmpeg cannot read it ({error.strerror})") from None
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise BadSample("missing: there is no such file") from None
    except PermissionError:
        raise BadSample("unreadable: permission denied") from None


def open_container(reader: Reader) -> Any:
    reader.seek(0)
    # No protocols: a playlist dressed up as a video must not make FFmpeg open what it names.
    options = {"protocol_whitelist": "none", "max_pixels": str(MAX_FRAME_PIXELS)}
    return av.open(reader, "r", options=options, metadata_errors="ignore", buffer_size=1 << 18)


def packets_of(container: Any, stream: Any) -> Iterator[av.Packet]:
    return (packet for packet in container.demux(stream) if packet.size)


def declared_size(reader: Reader) -> int:
    """The least size that the container's header promises. FFmpeg plays a cut-off file as far
    as it goes, without a word."""
    head = reader.read_at(0, 256)
    if head[:4] == b"RIFF":
        size = int.from_bytes(head[4:8], "little")
        return 0 if size == 0xFFFFFFFF else size  # some writers count the 8 header bytes too
    if head[:4] == b"\x1a\x45\xdf\xa3":
        return _matroska_size(head)
    return _mp4_size(reader) if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free") else 0


def _matroska_size(head: bytes) -> int:
    at = head.find(b"\x18\x53\x80\x67") + 4  # the Segment element, then its variable-length size
    if at < 4 or at + 8 > len(head) or not head[at]:
        return 0
    length = 9 - head[at].bit_length()
    unknown = (1 << 7 * length) - 1
    size = int.from_bytes(head[at : at + length]) & unknown
    return 0 if size == unknown else at + length + size


def _mp4_size(reader: Reader) -> int:
    offset = 0
    while len(box := reader.read_at(offset, 16)) >= 8:
        size = int.from_bytes(box[:4])
        size = int.from_bytes(box[8:]) if size == 1 else size
        if size < 8:
            break
        offset += size
        if offset > reader.size and box[4:8] in (b"mdat", b"moov", b"moof"):
            return offset
    return 0
