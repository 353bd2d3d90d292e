"""What a store knows about one video: enough to decode any frame without opening its container."""

from dataclasses import Field, dataclass, fields
from typing import Any

import numpy as np
import pyarrow as pa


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

    packet_offsets: np.ndarray
    packet_sizes: np.ndarray
    packet_checksums: np.ndarray
    #: The packet that yields each frame.
    frame_packets: np.ndarray
    #: The packets that decoding can start from, the first frame that each gives, and its timestamp.
    key_packets: np.ndarray
    key_frames: np.ndarray
    key_times: np.ndarray

    @classmethod
    def from_row(cls, row: pa.StructScalar) -> "FrameIndex":
        values: dict[str, Any] = {
            name: value.values.to_numpy() if isinstance(value, pa.ListScalar) else value.as_py()
            for name, value in row.items()
        }
        return cls(**values)


_SCALARS: dict[Any, pa.DataType] = {
    int: pa.int32(),
    float: pa.float64(),
    bool: pa.bool_(),
    str: pa.string(),
    bytes: pa.binary(),
}
_ELEMENTS = {"packet_offsets": pa.int64(), "key_times": pa.int64(), "packet_checksums": pa.uint32()}


def _arrow_type(field: Field[Any]) -> pa.DataType:
    if field.type is np.ndarray:
        return pa.list_(_ELEMENTS.get(field.name, pa.int32()))
    return _SCALARS[field.type]


INDEX_TYPE = pa.struct((field.name, _arrow_type(field)) for field in fields(FrameIndex))
