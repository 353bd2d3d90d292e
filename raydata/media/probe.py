"""Builds a video's frame index. It runs in a sandbox, since FFmpeg may crash or hang."""

import contextlib
import itertools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import av
import numpy as np

from raydata.core.errors import BadSample
from raydata.core.io.storage import Reader
from raydata.media.containers import (
    MAX_FRAME_PIXELS,
    declared_size,
    open_container,
    open_video,
    packets_of,
)
from raydata.media.index import FrameIndex

# These need nothing from the container but their packets and their extradata.
_SELF_CONTAINED = {"h264", "hevc", "vp8", "vp9", "av1", "mpeg4"}
# In these containers, packets of those codecs hold one frame each, with its true timestamp.
# MPEG-4 part 2 is the exception: it has packets of two frames, and of none.
_TIMED_CONTAINERS = {"mov", "matroska"}
_FRAMES_TO_CONFIRM = 8


class _Packet(NamedTuple):
    offset: int
    size: int
    checksum: int
    pts: int | None
    time: int
    key: bool
    shown: bool
    direct: bool


def probe(uri: str, stream_index: int | None) -> FrameIndex:
    with open_video(uri) as reader:
        if (promised := declared_size(reader)) > reader.size:
            raise BadSample(f"truncated: it has {reader.size:,} of its {promised:,} bytes")
        with open_container(reader) as container, _demuxer_errors() as errors:
            stream = _choose_stream(container, stream_index)
            codec, family = stream.codec_context, container.format.name.split(",")[0]
            name = codec.codec.canonical_name
            packets = list(_scan(container, stream, reader))
            if family == "matroska" and (lost := [e for e in errors if "matroska" in e[1]]):
                # It skips to the next cluster, which would renumber every later frame.
                raise BadSample(f"damaged: {lost[0][2].strip()}")
            timed = family in _TIMED_CONTAINERS and name in _SELF_CONTAINED - {"mpeg4"}
            order = _order_by_time(packets) if timed else None
            facts = _stream_facts(stream)
        first, decoded = _decode(reader, facts["stream"], packets, order)
        regular = order is not None and decoded == order[: len(decoded)].tolist()
        if order is not None and not regular:
            first, decoded = _decode(reader, facts["stream"], packets, None)
        if first is None:
            raise BadSample("damaged: no frame can be decoded")
        order = order if order is not None and regular else np.array(decoded)
        direct = name in _SELF_CONTAINED and all(packet.direct for packet in packets)
        lag = int((order - np.sort(order)).max())
        facts["reorder_depth"] = min(max(facts["reorder_depth"], lag), 16)
        return FrameIndex(
            **facts,
            **_frame_facts(first),
            **_keyframes(packets, order),
            direct=direct,
            regular=regular,
            packet_offsets=np.array([packet.offset for packet in packets], np.int64),
            packet_sizes=np.array([packet.size for packet in packets], np.int32),
            packet_checksums=np.array([packet.checksum for packet in packets], np.uint32),
            frame_packets=order.astype(np.int32),
        )


@contextlib.contextmanager
def _demuxer_errors() -> Iterator[list[tuple[int, str, str]]]:
    level = av.logging.get_level()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as messages:
            yield messages
    finally:
        av.logging.set_level(level)


def _choose_stream(container: Any, stream_index: int | None) -> Any:
    cover = av.stream.Disposition.attached_pic
    videos = {s.index: s for s in container.streams.video if not s.disposition & cover}
    if not videos:
        raise BadSample(f"no video: it has {'only audio' if container.streams.audio else 'none'}")
    if stream_index is None:
        best = container.streams.best("video")
        stream_index = best.index if best is not None and best.index in videos else min(videos)
    if stream_index not in videos:
        raise BadSample(f"no video: stream_index={stream_index} is not among {sorted(videos)}")
    codec = videos[stream_index].codec_context
    if codec is None:
        raise BadSample("unsupported: FFmpeg has no decoder for its codec")
    if codec.width * codec.height > MAX_FRAME_PIXELS:
        raise BadSample(f"too large: {codec.width}x{codec.height} frames, past 8192x8192")
    return videos[stream_index]


def _scan(container: Any, stream: Any, reader: Reader) -> Iterator[_Packet]:
    vp8 = stream.codec_context.codec.canonical_name == "vp8"
    window, window_start, direct = b"", 0, True
    for packet in packets_of(container, stream):
        data, position, found = bytes(packet), -1 if packet.pos is None else packet.pos, -1
        if direct := direct and position >= 0 and not packet.has_sidedata("new_extradata"):
            # The demuxer's position may be that of a small header in front of the packet.
            end = min(position + len(data) + 32, reader.size)
            if position < window_start or end > window_start + len(window):
                window, window_start = reader.read_at(position, len(data) + (1 << 20)), position
            found = window.find(data, position - window_start, end - window_start)
        direct = found >= 0
        yield _Packet(
            offset=window_start + found if direct else position,
            size=len(data),
            checksum=zlib.crc32(data),
            pts=packet.pts,
            time=(packet.pts if packet.dts is None else packet.dts) or 0,
            key=packet.is_keyframe,
            # An edit list cuts frames that must still be decoded, and VP8 has hidden ones.
            shown=not packet.is_discard and not (vp8 and not data[0] & 0x10),
            direct=direct,
        )


def _order_by_time(packets: list[_Packet]) -> np.ndarray | None:
    shown = [number for number, packet in enumerate(packets) if packet.shown]
    times = [packets[number].pts for number in shown]
    if not shown or None in times or len(set(times)) < len(times):
        return None
    order = np.array(shown)[np.argsort(np.array(times))]
    # No decoder reorders this far: the timestamps were reset, or are wrong.
    return order if np.abs(order - np.array(shown)).max() <= 64 else None


def _decode(
    reader: Reader, stream_index: int, packets: list[_Packet], expected: np.ndarray | None
) -> tuple[av.VideoFrame | None, list[int]]:
    """The first frame, and the packet of each frame: of all, or of a few to confirm `expected`."""

    def frames(container: Any) -> Iterator[av.VideoFrame]:
        stream = container.streams[stream_index]
        stream.codec_context.thread_count = 1
        for number, packet in enumerate(packets_of(container, stream)):
            packet.pts = packet.dts = number
            # Damage costs only the clips that reach it, so it is not judged here.
            with contextlib.suppress(av.InvalidDataError, av.error.PermissionError):
                yield from stream.codec_context.decode(packet)
        yield from stream.codec_context.decode(None)

    first, numbers = None, []
    with open_container(reader) as container:
        shown = (f for f in frames(container) if f.pts is not None and packets[f.pts].shown)
        for frame in itertools.islice(shown, None if expected is None else _FRAMES_TO_CONFIRM):
            first = first or frame
            numbers.append(frame.pts)
    return first, numbers  # type: ignore[return-value]


def _stream_facts(stream: Any) -> dict[str, Any]:
    codec = stream.codec_context
    try:
        tag = codec.codec_tag
    except UnicodeError:
        tag = ""
    return {
        "stream": stream.index,
        "decoder": codec.name,
        "codec_tag": tag if tag.isprintable() else "",
        "extradata": codec.extradata or b"",
        "reorder_depth": codec.reorder_depth,
        "pixel_aspect": float(stream.sample_aspect_ratio or 1),
        "fps": float(stream.average_rate or stream.guessed_rate or 0),
    }


def _frame_facts(frame: av.VideoFrame) -> dict[str, Any]:
    # The display matrix sends the pixel at (x, y) to (a x + c y, b x + d y).
    a, b, c, d = 1, 0, 0, 1
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    transpose = abs(b) > abs(a)
    return {
        "width": frame.width,
        "height": frame.height,
        "colorspace": int(frame.colorspace),
        "color_range": int(frame.color_range),
        "transpose": transpose,
        "flip_rows": (b if transpose else d) < 0,
        "flip_columns": (c if transpose else a) < 0,
    }


def _keyframes(packets: list[_Packet], order: np.ndarray) -> dict[str, Any]:
    frame_of = {number: frame for frame, number in enumerate(order.tolist())}
    keys = [(0, 0)]
    for number, packet in enumerate(packets):
        # In an open GOP, the frames shown before a keyframe still need the keyframe before it.
        frame = frame_of.get(number, 0 if number < order.min() else None)
        if packet.key and frame is not None and number and frame >= keys[-1][1]:
            keys.append((number, frame))
    return {
        "key_packets": np.array([number for number, _ in keys], np.int32),
        "key_frames": np.array([frame for _, frame in keys], np.int32),
        "key_times": np.array([packets[number].time for number, _ in keys], np.int64),
    }
