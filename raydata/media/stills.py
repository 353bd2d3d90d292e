"""Still images: which files they are, and what a store knows of each.

A still is a recording of one frame, whose only packet is its file. So it has a `FrameIndex` as a
video does, and the caches and the crops serve both.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.cluster.isolation import Crashed, Sandbox, TimedOut
from raydata.core.errors import BadSample
from raydata.media.crops import Crop
from raydata.media.index import FrameIndex
from raydata.media.recordings import Member, Recording

STILL_SUFFIX = r"\.(?i:jpe?g|jfif|png|webp|bmp|tiff?|avif|hei[cf])"
#: The `decoder` of a JPEG of the commonest sort, and that of any other still.
PLAIN_JPEG = "jpeg"
PILLOW = "pillow"
#: So many of a file's first bytes tell whether it is a still.
SIGNATURE_BYTES = 12

_NAME = re.compile(rf"{STILL_SUFFIX}(\?\w[\w-]*=.*)?$")
_SIGNATURE = re.compile(
    rb"(?s)\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|....ftypavif"
)


def has_still_suffix(path: str) -> bool:
    return _NAME.search(path) is not None


def begins_as_still(content: bytes) -> bool:
    return _SIGNATURE.match(content) is not None


def is_still(index: FrameIndex) -> bool:
    return index.decoder in (PLAIN_JPEG, PILLOW)


def content_key(index: FrameIndex) -> str:
    """Among millions of stills, some would share the CRC-32 that an index has of each packet."""
    return index.extradata.hex() if is_still(index) else index.content_key


class Still(NamedTuple):
    """All that decoding needs. A catalog holds it, so that a loader reads no shard of indexes."""

    #: Where it lies in its file, which may be a tar.
    offset: int
    size: int
    checksum: int
    decoder: str
    #: As it is stored, before it is turned.
    height: int
    width: int
    transpose: bool
    flip_rows: bool
    flip_columns: bool

    @classmethod
    def of(cls, index: FrameIndex) -> "Still":
        return cls(
            offset=index.member_offset,
            size=int(index.packet_sizes[0]),
            checksum=int(index.packet_checksums[0]),
            decoder=index.decoder,
            height=index.height,
            width=index.width,
            transpose=index.transpose,
            flip_rows=index.flip_rows,
            flip_columns=index.flip_columns,
        )


STILL_TYPE = pa.struct(
    [
        ("offset", pa.int64()),
        ("size", pa.int32()),
        ("checksum", pa.uint32()),
        ("decoder", pa.string()),
        ("height", pa.int32()),
        ("width", pa.int32()),
        ("transpose", pa.bool_()),
        ("flip_rows", pa.bool_()),
        ("flip_columns", pa.bool_()),
    ]
)


class ProbedStill(NamedTuple):
    still: Still
    #: Such as "jpeg" or "png".
    format: str
    #: The checksum of all of its bytes.
    content_key: str

    def frame_index(self, is_member: bool) -> FrameIndex:
        still = self.still
        upright = FrameIndex.of_images(
            decoder=still.decoder,
            width=still.width,
            height=still.height,
            offsets=np.zeros(1),
            sizes=np.array([still.size]),
            checksums=np.array([still.checksum]),
        )
        return dataclasses.replace(
            upright,
            codec_tag=self.format,
            extradata=bytes.fromhex(self.content_key),
            transpose=still.transpose,
            flip_rows=still.flip_rows,
            flip_columns=still.flip_columns,
            member_offset=still.offset,
            member_size=still.size if is_member else 0,
        )


def probe_stills(
    sandbox: Sandbox, seconds: float, recordings: Sequence[Recording]
) -> list[FrameIndex | BadSample]:
    """Each one's index, or why it has none, from one call unless a file ends that call."""
    spans = [recording.member or Member(0, recording.size) for recording in recordings]
    uris = [recording.file.uri for recording in recordings]
    try:
        results = sandbox.call("raydata.media.still_probe:probe_stills", seconds, spans, *uris)
    except (Crashed, TimedOut) as error:
        if len(recordings) == 1:
            return [error]
        return [probe_stills(sandbox, seconds, [recording])[0] for recording in recordings]
    return [
        BadSample(result) if isinstance(result, str) else result.frame_index(bool(recording.member))
        for recording, result in zip(recordings, results, strict=True)
    ]


def decode_stills(
    sandbox: Sandbox,
    seconds: float,
    uris: Sequence[str],
    stills: Sequence[Still],
    size: tuple[int, int],
    crops: Sequence[Crop],
) -> tuple[np.ndarray, float]:
    """uint8 `[stills, height, width, 3]` from one call, and the seconds spent reading."""
    function = "raydata.media.still_decode:decode_stills"
    pixels, reading = sandbox.call(function, seconds, stills, size, crops, *uris)
    return pixels, reading
