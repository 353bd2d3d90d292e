"""Decodes the frames of one clip, and as little else as it can. It runs in a sandbox."""

import contextlib
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import av
import numpy as np
from av.container import InputContainer

from raydata.core.cluster.isolation import Transient, empty_result
from raydata.core.errors import BadSample
from raydata.core.io.storage import Reader
from raydata.media.crops import CENTRE, Crop
from raydata.media.ffmpeg import (
    CHANGED,
    LASTING_SIDE_DATA,
    MAX_FRAME_PIXELS,
    Clips,
    ImageFolder,
    Orientation,
    Picture,
    create_codec,
    open_container,
    open_video,
    orientation_of,
    packets_of,
    read_packets,
    video_stream,
)
from raydata.media.index import FrameIndex


class PictureSink(Protocol):
    def put(self, picture: Picture, slots: list[int]) -> None:
        """Take the picture for these places among the wanted frames. It may come again."""


class _PacketRun(NamedTuple):
    """Packets to decode in one go, from a keyframe on."""

    key: int
    stop: int


class _Incomplete(BadSample):
    """The decoder failed, which a more careful attempt may mend."""


def decode_clip(
    uri: str,
    index: FrameIndex,
    frames: np.ndarray,
    size: tuple[int, int],
    crops: Sequence[Crop] = (CENTRE,),
) -> tuple[np.ndarray, float]:
    """The frames as uint8 `[T, height, width, 3]`, and the seconds spent reading the file.

    With several crops, `frames` are as many clips of one length, end to end. One pass serves all.
    """
    clips = Clips(empty_result((len(frames), *size, 3)), crops)
    return clips.pixels, decode_into(clips, uri, index, frames)


def decode_into(sink: PictureSink, uri: str, index: FrameIndex, frames: np.ndarray) -> float:
    """Give these frames to the sink, and return the seconds spent reading the file."""
    if index.image_names:
        folder = ImageFolder(uri, index.image_names)
        _fill(sink, folder, index, frames, careful=False)
        return folder.seconds
    with open_video(uri, index.member_offset, index.member_size) as reader:
        try:
            _fill(sink, reader, index, frames, careful=False)
        except _Incomplete:
            # Some "keyframes" are only recovery points, and some "unreferenced" frames are not.
            _fill(sink, reader, index, frames, careful=True)
        return reader.seconds


def plan_runs(index: FrameIndex, frames: np.ndarray, keys_back: int = 0) -> list[_PacketRun]:
    """The runs that yield `frames`. Whole groups of pictures between them are jumped over."""
    keys = np.maximum(np.searchsorted(index.key_frames, frames, "right") - 1 - keys_back, 0)
    runs: list[_PacketRun] = []
    for key, packet in sorted(
        zip(keys.tolist(), index.frame_packets[frames].tolist(), strict=True)
    ):
        if runs and index.key_packets[key] <= runs[-1].stop:
            runs[-1] = _PacketRun(runs[-1].key, max(runs[-1].stop, packet + 1))
        else:
            runs.append(_PacketRun(key, packet + 1))
    return runs


def _fill(
    sink: PictureSink,
    reader: Reader | ImageFolder,
    index: FrameIndex,
    frames: np.ndarray,
    careful: bool,
) -> None:
    slots: dict[int, list[int]] = {}
    for slot, packet in enumerate(index.frame_packets[frames].tolist()):
        slots.setdefault(packet, []).append(slot)
    wanted = set(slots)
    skipping = index.regular and not careful and index.decoder in ("h264", "hevc")
    for run in plan_runs(index, frames, keys_back=int(careful)):
        key_packet = int(index.key_packets[run.key])
        past_key = False
        for picture in _decode_run(reader, index, run, wanted, skipping):
            frame = picture.frame
            # Frames shown before the keyframe lack their references, and nothing needs them.
            past_key = past_key or frame.pts == key_packet or frame.pts in wanted
            if frame.is_corrupt and past_key:
                where = index.place_of(frame.pts or 0)
                raise _Incomplete(f"damaged: the decoder found errors at {where}")
            if frame.pts in slots:
                sink.put(picture, slots.pop(frame.pts))
    if slots:
        raise _Incomplete(f"damaged: the frame at {index.place_of(min(slots))} cannot be decoded")


def _decode_run(
    reader: Reader | ImageFolder,
    index: FrameIndex,
    run: _PacketRun,
    wanted: set[int],
    skipping: bool,
) -> Iterator[Picture]:
    """Pictures whose frame's `pts` is the number of its packet."""
    start = int(index.key_packets[run.key])
    with contextlib.ExitStack() as stack:
        if isinstance(reader, ImageFolder):
            numbers = index.packet_offsets[start : run.stop]
            codec = _new_decoder(index)
            packets = reader.packets(numbers)
        elif index.direct:
            codec = _new_decoder(index)
            offsets = index.packet_offsets[start : run.stop]
            packets = read_packets(reader, offsets, index.packet_sizes[start : run.stop])
        else:
            container = stack.enter_context(open_container(reader))
            codec = video_stream(container, index.stream).codec_context
            packets = _demux_packets(container, index, run.key)
        decoder = _PictureDecoder(codec, index, run, wanted)
        checksums = index.packet_checksums[start : run.stop].tolist()
        number = start
        try:
            for number, checksum in enumerate(checksums, start):
                packet = next(packets, None)
                if packet is None or zlib.crc32(packet) != checksum:
                    raise Transient(CHANGED)
                if skipping:
                    codec.skip_frame = "DEFAULT" if number in wanted else "NONREF"
                yield from decoder.decode(packet, number)
            yield from decoder.flush()
        except av.FFmpegError as error:
            where = index.place_of(number)
            raise _Incomplete(f"damaged: decoding fails at {where} ({error.strerror})") from error


class _PictureDecoder:
    """Follows the changes of pixel shape and orientation that a bitstream announces.

    It works them out only for the frames of the `wanted` packets.
    """

    def __init__(
        self, codec: av.VideoCodecContext, index: FrameIndex, run: _PacketRun, wanted: set[int]
    ) -> None:
        codec.thread_count = 1
        codec.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        if index.decoder == "hevc" or index.holds_images:  # by default these report no damage
            codec.options["err_detect"] = "explode"
        self._codec = codec
        self._index = index
        self._wanted = wanted
        last_key = np.searchsorted(index.key_packets, run.stop)
        self._key_packets = set(index.key_packets[run.key : last_key].tolist())
        self._aspects: dict[int | None, float] = {}
        self._default = Orientation(index.transpose, index.flip_rows, index.flip_columns)
        self._since_key = self._default

    def decode(self, packet: av.Packet, number: int) -> Iterator[Picture]:
        packet.pts = number
        packet.dts = number
        if self._index.holds_images:
            packet.is_keyframe = True  # or a PNG would be added to the picture before it
        frames = self._codec.decode(packet)
        if number in self._wanted:
            # The codec has this packet's aspect now, while the frames may be of earlier packets.
            aspect = float(self._codec.sample_aspect_ratio or 1)
            if self._index.coded_aspect not in (0, aspect):
                self._aspects[number] = aspect
        return map(self._picture, frames)

    def flush(self) -> Iterator[Picture]:
        return map(self._picture, self._codec.decode(None))

    def _picture(self, frame: av.VideoFrame) -> Picture:
        if frame.pts not in self._wanted and frame.pts not in self._key_packets:
            return Picture(frame)
        announced = orientation_of(frame)
        if frame.pts in self._key_packets:
            self._since_key = announced or self._default
        aspect = self._aspects.get(frame.pts, self._index.pixel_aspect)
        return Picture(frame, aspect, announced or self._since_key)


def _new_decoder(index: FrameIndex) -> av.VideoCodecContext:
    """Opening the container would read its header and decode a frame, for every clip."""
    codec = create_codec(index.decoder, "r")
    codec.extradata = index.extradata or None
    codec.width = index.width
    codec.height = index.height
    codec.colorspace = index.colorspace
    codec.color_range = index.color_range
    codec.reorder_depth = index.reorder_depth
    if index.codec_tag:
        codec.codec_tag = index.codec_tag
    return codec


def _demux_packets(container: InputContainer, index: FrameIndex, key: int) -> Iterator[av.Packet]:
    """Packets from a keyframe on. Seeks are approximate, so the keyframe is known by its bytes."""
    stream = container.streams[index.stream]
    number = int(index.key_packets[key])
    position = int(index.packet_offsets[number])
    checksum = int(index.packet_checksums[number])
    if key == 0 or position < 0:
        return _skip(packets_of(container, stream), number)
    for earlier in (key - 1, 0):
        container.seek(int(index.key_times[earlier]), stream=stream)
        packets = packets_of(container, stream)
        for packet in packets:
            if packet.pos is not None and packet.pos > position:
                break
            near = packet.pos is not None and position - packet.pos <= 32
            if near and zlib.crc32(packet) == checksum:
                return itertools.chain([packet], packets)
    raise _Incomplete(f"damaged: the keyframe at packet {number} cannot be found")


def _skip(packets: Iterator[av.Packet], count: int) -> Iterator[av.Packet]:
    """All but the first `count`, whose new parameters or palette pass to the one that follows."""
    lasting = {}
    for number, packet in enumerate(packets):
        for kind in filter(packet.has_sidedata, LASTING_SIDE_DATA):
            lasting[kind] = packet.get_sidedata(kind)
        if number == count:
            for side_data in lasting.values():
                packet.set_sidedata(side_data)
            yield packet
            break
    yield from packets
