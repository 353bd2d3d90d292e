"""What a store knows about one video: enough to decode any frame without opening its container."""

import io
import zlib
from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import BadSample
from raydata.core.order.hashing import checksum
from raydata.media.crops import shown_size

#: FFmpeg's decoder for each of Pillow's formats.
_IMAGE_DECODERS = {"JPEG": "mjpeg", "PNG": "png", "PPM": "ppm"}
#: A colour matrix and a range of values, by FFmpeg's numbers.
UNSPECIFIED_MATRIX = 2
_FULL_RANGE = 2


@dataclass(frozen=True, kw_only=True)
class FrameIndex:
    """Packets are numbered in the order of decoding, and frames in the order of display."""

    stream: int
    decoder: str
    codec_tag: str
    extradata: bytes
    reorder_depth: int
    colorspace: int
    color_range: int
    width: int
    height: int
    #: Pixel width over pixel height.
    pixel_aspect: float
    #: The same as the bitstream has it at the start; the container may overrule that. 0 if unknown.
    coded_aspect: float = 0.0
    #: The `Orientation` of frames for which the bitstream gives none.
    transpose: bool
    flip_rows: bool
    flip_columns: bool
    fps: float
    #: Whether packets lie whole at their offsets. If not, an offset is only the demuxer's position.
    direct: bool
    #: Whether each packet holds the one frame that its timestamp says, so that some can be skipped.
    regular: bool
    #: Where the video starts in its file, and its bytes. Both are 0 unless it is a tar's member.
    member_offset: int = 0
    member_size: int = 0
    #: For a folder of images, their names, as in `img_%05d.jpg`. A packet's offset is its number.
    image_names: str = ""

    packet_offsets: np.ndarray
    packet_sizes: np.ndarray
    packet_checksums: np.ndarray
    #: The packet that yields each frame.
    frame_packets: np.ndarray
    #: The packets that decoding can start from, the first frame that each gives, and its timestamp.
    key_packets: np.ndarray
    key_frames: np.ndarray
    key_times: np.ndarray
    #: The second at which each frame is shown. Empty for images, and in a store of version 1.
    frame_times: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @classmethod
    def from_row(cls, row: pa.StructScalar) -> "FrameIndex":
        return cls(**values_of(row))

    @classmethod
    def of_images(
        cls,
        *,
        decoder: str,
        width: int,
        height: int,
        offsets: np.ndarray,
        sizes: np.ndarray,
        checksums: np.ndarray,
    ) -> "FrameIndex":
        """Each packet is an image file, and so a keyframe."""
        every = np.arange(len(sizes), dtype=np.int32)
        return cls(
            stream=0,
            decoder=decoder,
            codec_tag="",
            extradata=b"",
            reorder_depth=0,
            colorspace=UNSPECIFIED_MATRIX,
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
            packet_offsets=offsets.astype(np.int64),
            packet_sizes=sizes.astype(np.int32),
            packet_checksums=checksums.astype(np.uint32),
            frame_packets=every,
            key_packets=every,
            key_frames=every,
            key_times=every.astype(np.int64),
        )

    @property
    def shown_size(self) -> tuple[int, int]:
        """The height and width of the first frame, upright and with square pixels."""
        return shown_size((self.height, self.width), self.pixel_aspect, self.transpose)

    @property
    def content_key(self) -> str:
        """The same for recordings that have the same packets."""
        return content_key_of(self.packet_checksums, self.packet_sizes)

    @property
    def holds_images(self) -> bool:
        """Whether its packets are image files, in a folder or end to end."""
        return bool(self.image_names) or (self.direct and self.decoder in _IMAGE_DECODERS.values())

    def place_of(self, packet: int) -> str:
        """Words for where a packet lies, which hold for a part of the index too."""
        if self.image_names:
            return self.image_names % self.packet_offsets[packet]
        return f"byte {self.packet_offsets[packet]:,}" if self.direct else f"packet {packet}"

    def around(self, frames: np.ndarray) -> tuple["FrameIndex", np.ndarray]:
        """The part that decoding these frames needs, and their numbers in it.

        The index of a long video takes megabytes, which each clip would carry to the decoder.
        """
        untimed = replace(self, frame_times=np.zeros(0))
        if not self.direct:  # its packets are found by their numbers in the whole file
            return untimed, frames
        # One keyframe earlier, for a second attempt.
        key = max(int(np.searchsorted(self.key_frames, frames.min(), "right")) - 2, 0)
        keys = slice(key, np.searchsorted(self.key_frames, frames.max(), "right") + 1)
        first_packet = int(self.key_packets[key])
        first_frame = int(self.key_frames[key])
        packets = slice(first_packet, self.frame_packets[frames].max() + 1)
        part = replace(
            untimed,
            packet_offsets=self.packet_offsets[packets],
            packet_sizes=self.packet_sizes[packets],
            packet_checksums=self.packet_checksums[packets],
            frame_packets=self.frame_packets[first_frame : frames.max() + 1] - first_packet,
            key_packets=self.key_packets[keys] - first_packet,
            key_frames=self.key_frames[keys] - first_frame,
            key_times=self.key_times[keys],
        )
        return part, frames - first_frame


def values_of(row: pa.StructScalar) -> dict[str, Any]:
    """Its lists come as views. `to_numpy` would import pandas, which slows a first batch."""
    return {
        name: np.from_dlpack(value.values) if isinstance(value, pa.ListScalar) else value.as_py()
        for name, value in row.items()
    }


def content_key_of(packet_checksums: np.ndarray, packet_sizes: np.ndarray) -> str:
    return checksum(packet_checksums.tobytes() + packet_sizes.tobytes())


_SCALARS: dict[object, pa.DataType] = {
    int: pa.int32(),
    float: pa.float64(),
    bool: pa.bool_(),
    str: pa.string(),
    bytes: pa.binary(),
}
#: The fields whose numbers are not int32.
_NUMBERS = {
    **dict.fromkeys(("member_offset", "member_size", "packet_offsets", "key_times"), pa.int64()),
    "packet_checksums": pa.uint32(),
    "frame_times": pa.float64(),
}


def _arrow_type(member: Field[object]) -> pa.DataType:
    if member.type is np.ndarray:
        return pa.list_(_NUMBERS.get(member.name, pa.int32()))
    return _NUMBERS.get(member.name, _SCALARS[member.type])


INDEX_TYPE = pa.struct((member.name, _arrow_type(member)) for member in fields(FrameIndex))


def pack(pictures: np.ndarray | Sequence[bytes]) -> tuple[bytes, FrameIndex]:
    """Pictures that lie in no video file, end to end in one file, and that file's index.

    They are image files, which stay as they are, or uint8 `[count, height, width, 3]`.
    """
    from PIL import Image

    if isinstance(pictures, np.ndarray):
        header = f"P6\n{pictures.shape[2]} {pictures.shape[1]}\n255\n".encode()
        pictures = [header + picture.tobytes() for picture in pictures]
    try:
        with Image.open(io.BytesIO(pictures[0]), formats=list(_IMAGE_DECODERS)) as first:
            decoder = _IMAGE_DECODERS[first.format or ""]
            width, height = first.size
    except (OSError, KeyError, Image.DecompressionBombError) as error:
        raise BadSample("damaged: its first image is no JPEG or PNG") from error
    for number, picture in enumerate(pictures):
        if picture[:2] != pictures[0][:2]:
            raise BadSample(f"damaged: its image {number} is not in the format of its first")
    sizes = np.array([*map(len, pictures)])
    index = FrameIndex.of_images(
        decoder=decoder,
        width=width,
        height=height,
        offsets=np.cumsum(sizes) - sizes,
        sizes=sizes,
        checksums=np.array([*map(zlib.crc32, pictures)]),
    )
    return b"".join(pictures), index
