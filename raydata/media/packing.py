"""Pictures that lie in no video file, end to end in one file with a `FrameIndex`."""

import io
import zlib
from collections.abc import Sequence

import numpy as np

from raydata.core.arrays import offsets_of
from raydata.core.errors import BadSample
from raydata.media.index import FrameIndex

_DECODERS = {"JPEG": "mjpeg", "PNG": "png", "PPM": "ppm"}
_UNSPECIFIED = 2
_FULL_RANGE = 2


def pack(pictures: np.ndarray | Sequence[bytes]) -> tuple[bytes, FrameIndex]:
    """From image files, which stay as they are, or from uint8 `[count, height, width, 3]`."""
    from PIL import Image

    if isinstance(pictures, np.ndarray):
        header = f"P6\n{pictures.shape[2]} {pictures.shape[1]}\n255\n".encode()
        pictures = [header + picture.tobytes() for picture in pictures]
    try:
        with Image.open(io.BytesIO(pictures[0]), formats=list(_DECODERS)) as first:
            decoder = _DECODERS[first.format or ""]
            (width, height) = first.size
    except (OSError, KeyError, Image.DecompressionBombError) as error:
        raise BadSample("damaged: its first image is no JPEG or PNG") from error
    for number, picture in enumerate(pictures):
        if picture[:2] != pictures[0][:2]:
            raise BadSample(f"damaged: its image {number} is not in the format of its first")
    sizes = np.array([*map(len, pictures)])
    every = np.arange(len(pictures), dtype=np.int32)
    return b"".join(pictures), FrameIndex(
        stream=0,
        decoder=decoder,
        codec_tag="",
        extradata=b"",
        reorder_depth=0,
        colorspace=_UNSPECIFIED,
        color_range=_FULL_RANGE,
        width=width,
        height=height,
        pixel_aspect=1,
        transpose=False,
        flip_rows=False,
        flip_columns=False,
        fps=0,
        direct=True,
        regular=False,
        packet_offsets=offsets_of(sizes)[:-1].astype(np.int64),
        packet_sizes=sizes.astype(np.int32),
        packet_checksums=np.array([*map(zlib.crc32, pictures)], np.uint32),
        frame_packets=every,
        key_packets=every,
        key_frames=every,
        key_times=every.astype(np.int64),
    )
