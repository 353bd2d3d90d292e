"""Decodes the frames of one clip, and as little else as it can. It runs in a sandbox."""

import contextlib
import itertools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import av
import numpy as np

from raydata.core.errors import BadSample
from raydata.core.io.storage import Reader
from raydata.media.containers import MAX_FRAME_PIXELS, open_container, open_video, packets_of
from raydata.media.geometry import Fitter
from raydata.media.index import FrameIndex

_READ_BYTES = 16 << 20
_CHANGED = "changed: the file is not what was ingested; run the ingest again"


class _Run(NamedTuple):
    """Packets to decode in one go, from a keyframe on."""

    key: int
    stop: int


class _Incomplete(BadSample):
    """The decoder failed, which a more careful attempt may mend."""


def decode_clip(
    uri: str, index: FrameIndex, frames: np.ndarray, size: tuple[int, int]
) -> tuple[np.ndarray, float]:
    """The frames as uint8 `[T, height, width, 3]`, and the seconds spent reading the file."""
    clip = np.empty((len(frames), *size, 3), np.uint8)
    with open_video(uri) as reader:
        try:
            _fill(clip, reader, index, frames, careful=False)
        except _Incomplete:
            # Some "keyframes" are only recovery points, and some "unreferenced" frames are not.
            _fill(clip, reader, index, frames, careful=True)
        return clip, reader.seconds


def plan_runs(index: FrameIndex, frames: np.ndarray, keys_back: int = 0) -> list[_Run]:
    """The runs that yield `frames`. Whole groups of pictures between them are jumped over."""
    keys = np.maximum(np.searchsorted(index.key_frames, frames, "right") - 1 - keys_back, 0)
    runs: list[_Run] = []
    for key, packet in sorted(
        zip(keys.tolist(), index.frame_packets[frames].tolist(), strict=True)
    ):
        if runs and index.key_packets[key] <= runs[-1].stop:
            runs[-1] = _Run(runs[-1].key, max(runs[-1].stop, packet + 1))
        else:
            runs.append(_Run(key, packet + 1))
    return runs


def _fill(
    clip: np.ndarray, reader: Reader, index: FrameIndex, frames: np.ndarray, careful: bool
) -> None:
    slots: dict[int, list[int]] = {}
    for slot, packet in enumerate(index.frame_packets[frames].tolist()):
        slots.setdefault(packet, []).append(slot)
    wanted, fit = set(slots), Fitter(index, clip.shape[1:3])
    skipping = index.regular and not careful and index.decoder in ("h264", "hevc")
    for run in plan_runs(index, frames, keys_back=int(careful)):
        key_packet, past_key = int(index.key_packets[run.key]), False
        for frame in _decode_run(reader, index, run, wanted if skipping else None):
            # Frames shown before the keyframe lack their references, and nothing needs them.
            past_key = past_key or frame.pts == key_packet or frame.pts in wanted
            if frame.is_corrupt and past_key:
                raise _Incomplete(f"damaged: the decoder found errors at packet {frame.pts}")
            for slot in slots.pop(frame.pts, ()):  # type: ignore[arg-type]
                clip[slot] = fit(frame)
    if slots:
        raise _Incomplete(f"damaged: frame {frames[min(slots.values())[0]]} cannot be decoded")


def _decode_run(
    reader: Reader, index: FrameIndex, run: _Run, only: set[int] | None
) -> Iterator[av.VideoFrame]:
    """Frames whose `pts` is the number of their packet."""
    start = int(index.key_packets[run.key])
    with contextlib.ExitStack() as stack:
        if index.direct:
            codec, packets = _new_decoder(index), _read_packets(reader, index, start, run.stop)
        else:
            container = stack.enter_context(open_container(reader))
            codec = container.streams[index.stream].codec_context
            packets = _demux_packets(container, index, run.key)
        codec.thread_count = 1
        codec.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        if index.decoder == "hevc":  # it conceals nothing, and by default reports nothing either
            codec.options["err_detect"] = "explode"
        checksums = index.packet_checksums[start : run.stop].tolist()
        number = start
        try:
            for number, checksum in enumerate(checksums, start):
                packet = next(packets, None)
                if packet is None or zlib.crc32(packet) != checksum:
                    raise BadSample(_CHANGED)
                packet.pts = packet.dts = number
                if only is not None:
                    codec.skip_frame = "DEFAULT" if number in only else "NONREF"
                yield from codec.decode(packet)
            yield from codec.decode(None)
        except av.FFmpegError as error:
            raise _Incomplete(f"damaged: packet {number} fails ({error.strerror})") from None


def _new_decoder(index: FrameIndex) -> Any:
    """Opening the container would read its header and decode a frame, for every clip."""
    codec: Any = av.CodecContext.create(index.decoder, "r")
    codec.extradata = index.extradata or None
    codec.width, codec.height = index.width, index.height
    codec.colorspace, codec.color_range = index.colorspace, index.color_range
    codec.reorder_depth = index.reorder_depth
    if index.codec_tag:
        codec.codec_tag = index.codec_tag
    return codec


def _read_packets(reader: Reader, index: FrameIndex, start: int, stop: int) -> Iterator[av.Packet]:
    offsets, sizes = index.packet_offsets[start:stop], index.packet_sizes[start:stop]
    end, data, data_start = int((offsets + sizes).max()), memoryview(b""), 0
    for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
        if offset < data_start or offset + size > data_start + len(data):
            count = max(size, min(end - offset, _READ_BYTES))
            data, data_start = memoryview(reader.read_at(offset, count)), offset
        if len(content := data[offset - data_start :][:size]) < size:
            return
        packet = av.Packet(size)  # a copy, with the zero padding that decoders read into
        packet.update(content)  # type: ignore[arg-type]
        yield packet


def _demux_packets(container: Any, index: FrameIndex, key: int) -> Iterator[av.Packet]:
    """Packets from a keyframe on. Seeks are approximate, so the keyframe is known by its bytes."""
    stream, number = container.streams[index.stream], int(index.key_packets[key])
    position, checksum = int(index.packet_offsets[number]), int(index.packet_checksums[number])
    if key == 0 or position < 0:
        return itertools.islice(packets_of(container, stream), number, None)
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
