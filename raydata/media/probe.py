"""Builds a video's frame index. It runs in a sandbox, since FFmpeg may crash or hang."""

import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

import av
import numpy as np
from av.container import InputContainer

from raydata.core.errors import BadSample
from raydata.core.io import storage
from raydata.core.io.storage import Reader
from raydata.media.crops import shown_size
from raydata.media.ffmpeg import (
    LASTING_SIDE_DATA,
    MAX_FRAME_PIXELS,
    ImageFolder,
    Orientation,
    create_codec,
    declared_size,
    open_container,
    open_video,
    orientation_of,
    packets_of,
    to_rgb,
    video_stream,
)
from raydata.media.index import FrameIndex

# These need nothing from the container but their packets and their extradata.
_SELF_CONTAINED = {"h264", "hevc", "vp8", "vp9", "av1", "mpeg4"}
# In these containers, packets of those codecs hold one frame each, with its true timestamp.
# MPEG-4 part 2 is the exception: it has packets of two frames, and of none.
_TIMED_CONTAINERS = {"mov", "matroska"}
_FRAMES_TO_CONFIRM = 8
#: FFmpeg's AVFMT_NOTIMESTAMPS.
_NO_TIMESTAMPS = 0x80
_SIGNATURE_BYTES = 2


class _Packet(NamedTuple):
    offset: int
    size: int
    checksum: int
    pts: int | None
    dts: int | None
    key: bool
    shown: bool
    direct: bool


class _StreamFacts(TypedDict):
    """The fields of a `FrameIndex` that a stream's header gives."""

    stream: int
    decoder: str
    codec_tag: str
    extradata: bytes
    reorder_depth: int
    pixel_aspect: float
    coded_aspect: float
    fps: float


class _Keyframes(TypedDict):
    key_packets: np.ndarray
    key_frames: np.ndarray
    key_times: np.ndarray


def probe(
    uri: str, stream_index: int | None, check_colours: bool = True, offset: int = 0, size: int = 0
) -> FrameIndex:
    """The index of a file, or of the `size` bytes at `offset` in it.

    With `check_colours`, a video whose frames cannot be made RGB is a BadSample too.
    """
    with open_video(uri, offset, size) as reader:
        promised = declared_size(reader)
        if promised > reader.size:
            raise BadSample(f"truncated: it has {reader.size:,} of its {promised:,} bytes")
        with open_container(reader) as container, _demuxer_errors() as errors:
            stream = _choose_stream(container, stream_index)
            family = container.format.name.split(",")[0]
            codec = stream.codec_context.codec.canonical_name
            packets = list(_scan(container, stream, reader))
            lost = [message for _, origin, message in errors if "matroska" in origin]
            if family == "matroska" and lost:
                # It skips to the next cluster, which would renumber every later frame.
                raise BadSample(f"damaged: {lost[0].strip()}")
            if family.endswith("_pipe") and len(packets) == 1:
                raise BadSample(f"no video: it is one {family.removesuffix('_pipe').upper()} image")
            facts = _stream_facts(stream)
            tick = 0.0 if _is_raw(stream) else float(stream.time_base or 0)
            zero = (container.start_time or 0) / av.time_base
        timed = family in _TIMED_CONTAINERS and codec in _SELF_CONTAINED - {"mpeg4"}
        first, order, regular = _frame_order(reader, facts["stream"], packets, timed)
        if check_colours:
            to_rgb(first, (16, 16))
        lag = int((order - np.sort(order)).max())
        facts["reorder_depth"] = min(max(facts["reorder_depth"], lag), 16)
        return FrameIndex(
            **facts,
            **_keyframes(packets, order),
            **_container_orientation(reader, facts, first)._asdict(),
            width=first.width,
            height=first.height,
            colorspace=int(first.colorspace),
            color_range=int(first.color_range),
            direct=codec in _SELF_CONTAINED and all(packet.direct for packet in packets),
            regular=regular,
            packet_offsets=np.array([packet.offset for packet in packets], np.int64),
            packet_sizes=np.array([packet.size for packet in packets], np.int32),
            packet_checksums=np.array([packet.checksum for packet in packets], np.uint32),
            frame_packets=order.astype(np.int32),
            frame_times=_frame_times(packets, order, tick, zero, facts["fps"]),
            member_offset=offset,
            member_size=size,
        )


def probe_images(uri: str, names: str, numbers: range) -> FrameIndex:
    """The index of the images `names % number` in the folder `uri`."""
    folder = ImageFolder(uri, names)
    first_name = names % numbers[0]
    sizes = []
    checksums = []
    signature = folder.read(numbers[0])[:_SIGNATURE_BYTES]
    for number in numbers:
        data = folder.read(number)
        if not data:
            raise BadSample(f"empty: {names % number} has 0 bytes")
        if not data.startswith(signature):
            raise BadSample(f"damaged: {names % number} is not in the format of {first_name}")
        sizes.append(len(data))
        checksums.append(zlib.crc32(data))
    with (
        open_video(storage.join(uri, first_name)) as reader,
        open_container(reader) as container,
    ):
        first = next(container.decode(video=0), None) if container.streams.video else None
        if first is None:
            raise BadSample(f"damaged: {first_name} cannot be decoded")
        to_rgb(first, (16, 16))
        decoder = container.streams.video[0].codec_context.name
    index = FrameIndex.of_images(
        decoder=decoder,
        width=first.width,
        height=first.height,
        offsets=np.array(numbers),
        sizes=np.array(sizes),
        checksums=np.array(checksums),
    )
    return dataclasses.replace(
        index,
        image_names=names,
        colorspace=int(first.colorspace),
        color_range=int(first.color_range),
        **(orientation_of(first) or Orientation())._asdict(),
    )


def glance(uri: str, offset: int = 0, size: int = 0) -> tuple[tuple[int, int], float | None, float]:
    """The size at which a video is shown, its frame rate and its seconds, from its start alone.

    The last two are 0 if they are not known, and the rate is None for an image.
    """
    with open_video(uri, offset, size) as reader, open_container(reader) as opened:
        stream = _choose_stream(opened, None)
        facts = _stream_facts(stream)
        frame = next(opened.decode(stream), None)
        if frame is None:
            raise BadSample("damaged: no frame can be decoded")
        turned = (orientation_of(frame) or Orientation()).transpose
        rate = None if opened.format.name.endswith("_pipe") else facts["fps"]
        shown = shown_size((frame.height, frame.width), facts["pixel_aspect"], turned)
        return shown, rate, (opened.duration or 0) / av.time_base


def _frame_times(
    packets: list[_Packet], order: np.ndarray, tick: float, zero: float, fps: float
) -> np.ndarray:
    """Seconds from the start of the file, as a player counts them."""
    shown = np.array([packets[number].pts for number in order], np.float64) * tick
    if tick and np.isfinite(shown).all() and (np.diff(shown) > 0).all():
        return shown - zero
    # AVI has times only for decoding. They still show where frames were dropped.
    decoded = np.array([packets[number].dts for number in np.sort(order)], np.float64) * tick
    if tick and np.isfinite(decoded).all() and (np.diff(decoded) > 0).all():
        return decoded - decoded[0]
    return np.arange(len(order)) / fps if fps else np.zeros(0)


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


def _choose_stream(container: InputContainer, stream_index: int | None) -> av.VideoStream:
    cover = av.stream.Disposition.attached_pic
    videos = {
        stream.index: stream for stream in container.streams.video if not stream.disposition & cover
    }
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


class PacketFinder:
    """Finds where packets lie in a file, which it reads from its start to its end."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._window = b""
        self._start = 0

    def find(self, data: bytes, position: int, header_bytes: int = 32) -> int | None:
        """The demuxer's `position` may be that of a small header in front of the packet."""
        end = min(position + len(data) + header_bytes, self._reader.size)
        if position < self._start or end > self._start + len(self._window):
            self._window = self._reader.read_at(position, len(data) + (1 << 20))
            self._start = position
        in_window = self._window.find(data, position - self._start, end - self._start)
        return self._start + in_window if in_window >= 0 else None


def _scan(container: InputContainer, stream: av.VideoStream, reader: Reader) -> Iterator[_Packet]:
    vp8 = stream.codec_context.codec.canonical_name == "vp8"
    finder = PacketFinder(reader)
    direct = True
    seekable = True
    for packet in packets_of(container, stream):
        data = bytes(packet)
        # A seek would jump over what this packet tells the decoder about the later ones.
        seekable = seekable and not any(map(packet.has_sidedata, LASTING_SIDE_DATA))
        position = packet.pos if seekable and packet.pos is not None else -1
        offset = finder.find(data, position) if direct and position >= 0 else None
        direct = offset is not None
        yield _Packet(
            offset=position if offset is None else offset,
            size=len(data),
            checksum=zlib.crc32(data),
            pts=packet.pts,
            dts=packet.pts if packet.dts is None else packet.dts,
            key=packet.is_keyframe,
            # An edit list cuts frames that must still be decoded, and VP8 has hidden ones.
            shown=not packet.is_discard and not (vp8 and not data[0] & 0x10),
            direct=direct,
        )


def _frame_order(
    reader: Reader, stream_index: int, packets: list[_Packet], timed: bool
) -> tuple[av.VideoFrame, np.ndarray, bool]:
    """The first frame, the packet of each frame, and whether the timestamps gave that order."""
    order = _order_by_time(packets) if timed else None
    if order is not None:
        first, decoded = _decode(reader, stream_index, packets, _FRAMES_TO_CONFIRM)
        if decoded == order[: len(decoded)].tolist():
            return first, order, True
    first, decoded = _decode(reader, stream_index, packets, None)
    return first, np.array(decoded), False


def _order_by_time(packets: list[_Packet]) -> np.ndarray | None:
    shown = [number for number, packet in enumerate(packets) if packet.shown]
    times = [packets[number].pts for number in shown]
    if not shown or None in times or len(set(times)) < len(times):
        return None
    order = np.array(shown)[np.argsort(np.array(times))]
    # No decoder reorders this far: the timestamps were reset, or are wrong.
    return order if np.abs(order - np.array(shown)).max() <= 64 else None


def _decode(
    reader: Reader, stream_index: int, packets: list[_Packet], limit: int | None
) -> tuple[av.VideoFrame, list[int]]:
    """The first frame, and the packets of the first `limit` frames or of all."""

    def frames(container: InputContainer) -> Iterator[av.VideoFrame]:
        stream = video_stream(container, stream_index)
        stream.codec_context.thread_count = 1
        for number, packet in enumerate(packets_of(container, stream)):
            packet.pts = packet.dts = number
            # Damage costs only the clips that reach it, so it is not judged here.
            with contextlib.suppress(av.InvalidDataError, av.error.PermissionError):
                yield from stream.codec_context.decode(packet)
        yield from stream.codec_context.decode(None)

    first = None
    numbers = []
    with open_container(reader) as container:
        shown = (
            frame
            for frame in frames(container)
            if frame.pts is not None and packets[frame.pts].shown
        )
        for frame in itertools.islice(shown, limit):
            first = first or frame
            numbers.append(frame.pts)
    if first is None:
        raise BadSample("damaged: no frame can be decoded")
    return first, numbers  # type: ignore[return-value]


def _is_raw(stream: av.VideoStream) -> bool:
    """Without a container there are no timestamps, and FFmpeg makes up 25 for each second."""
    return bool(stream.container.format.flags & _NO_TIMESTAMPS)


def _stream_facts(stream: av.VideoStream) -> _StreamFacts:
    codec = stream.codec_context
    rate = codec.framerate if _is_raw(stream) else stream.average_rate or stream.guessed_rate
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
        "coded_aspect": float(codec.sample_aspect_ratio or 1),
        "fps": float(rate or 0),
    }


def _container_orientation(
    reader: Reader, facts: _StreamFacts, first: av.VideoFrame
) -> Orientation:
    """H.264 may turn its own frames, and that holds only until the next keyframe."""
    orientation = orientation_of(first)
    if orientation is None or facts["decoder"] != "h264":
        return orientation or Orientation()
    bare = create_codec("h264", "r")
    bare.extradata = facts["extradata"] or None
    bare.thread_count = 1
    with open_container(reader) as container, contextlib.suppress(av.InvalidDataError):
        packet = next(packets_of(container, container.streams[facts["stream"]]))
        if any(map(orientation_of, [*bare.decode(packet), *bare.decode(None)])):
            return Orientation()
    return orientation


def _keyframes(packets: list[_Packet], order: np.ndarray) -> _Keyframes:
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
        "key_times": np.array([packets[number].dts or 0 for number, _ in keys], np.int64),
    }
