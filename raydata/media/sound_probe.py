"""Builds the index of a video's sound, by decoding all of it once. It runs in a sandbox.

Timestamps alone cannot place sound: Matroska rounds them to milliseconds, and recorders jitter. So
samples are counted, and the timestamps say only where the count starts, and where it has a gap.
"""

import itertools
import math
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import av
import numpy as np
from av.codec.context import Flags2
from av.container import InputContainer

from raydata.core.errors import BadSample
from raydata.core.io.storage import Reader
from raydata.media.ffmpeg import as_packet, open_container, open_video, packets_of
from raydata.media.index import FrameIndex
from raydata.media.probe import PacketFinder
from raydata.media.sound_decode import mixed, new_decoder
from raydata.media.sound_index import SampleSpan, SoundCodec, SoundIndex

#: The codecs that need only their packets and their extradata, with the seconds of earlier sound
#: that a decoder needs. MP3 keeps bits in earlier packets, and Opus predicts from them.
_PREROLL_SECONDS = {"aac": 0.04, "mp3": 0.35, "opus": 0.32, "vorbis": 0.1, "flac": 0, "alac": 0}
_PREROLL_SECONDS |= dict.fromkeys(("mp2", "ac3", "eac3", "dts"), 0.1)
_PLAIN_CODECS = ("pcm_s", "pcm_u", "pcm_f", "pcm_alaw", "pcm_mulaw")
#: HE-AAC's high frequencies start only at a header, which comes about twice a second.
_HE_AAC_PREROLL_SECONDS = 1
#: Any other sound is decoded at ingest, and kept in this form.
_DECODED = SoundCodec("pcm_s16le", b"", "stereo")
#: A Matroska block may list the sizes of many packets in front of them.
_HEADER_BYTES = 1024
#: How far the count of samples may stray from the timestamps, unless they jitter by more.
_DRIFT_SECONDS = 0.0015
_SMOOTHED_PACKETS = 31
#: A longer step back in time means that two recordings were joined.
_RESTART_SECONDS = 0.25
#: Anything beyond these is damage.
_MAX_RATE = 768_000
_MAX_SECONDS = 10**7


class ProbedSound(NamedTuple):
    #: None if the file has none.
    sound: SoundIndex | None
    #: The packets end to end, if they cannot be read in place.
    copy: bytes = b""
    #: Why some or all of the sound is left out.
    problem: str | None = None


class _SoundPacket(NamedTuple):
    offset: int
    size: int
    checksum: int
    #: Its timestamp, or NaN.
    seconds: float
    #: Of the samples that it gives. The rate is 0 if it cannot be decoded.
    rate: int
    length: int
    #: How many of them are not to be played, at its start and at its end.
    lead: int
    trail: int

    @property
    def is_played(self) -> bool:
        return self.rate > 0 and self.lead + self.trail < self.length


class _SoundStretch(NamedTuple):
    packets: range
    #: The first sample of its first packet, and the samples that are played.
    start: int
    played: SampleSpan


class _NotInPlace(Exception):
    """A packet is cut into parts in the file, as in a transport stream."""


class _NeedsContainer(Exception):
    """A decoder needs more from the container than its first extradata."""


def probe_sound(uri: str, frames: FrameIndex, track: int | None) -> ProbedSound:
    """The sound of the video that has these frames, on their clock."""
    with open_video(uri, frames.member_offset, frames.member_size) as reader:
        copies = False
        decodes = False
        while True:
            with open_container(reader) as container:
                stream = _choose_track(container, track)
                if stream is None:
                    return ProbedSound(None)
                try:
                    scan = _SoundScan(reader, stream, copies=copies, decodes=decodes)
                    scan.read(container, frames.stream)
                    return _index_of(scan, frames)
                except _NotInPlace:
                    copies = True
                except _NeedsContainer:
                    copies = True
                    decodes = True


def _choose_track(container: InputContainer, track: int | None) -> av.AudioStream | None:
    streams = container.streams.audio
    if (track or 0) >= len(streams):
        return None
    if track is None:
        best = container.streams.best("audio")
        track = streams.index(best) if best in streams else 0
    if streams[track].codec_context is None:
        raise BadSample("unsupported: FFmpeg has no decoder for its sound")
    return streams[track]


class _SoundScan:
    """One pass over a file. It `copies` the packets, or `decodes` them and keeps the samples."""

    def __init__(self, reader: Reader, stream: av.AudioStream, copies: bool, decodes: bool) -> None:
        context = stream.codec_context
        name = context.codec.canonical_name
        self.preroll_seconds = _PREROLL_SECONDS.get(name, 0)
        if "HE-AAC" in (context.profile or ""):
            self.preroll_seconds = _HE_AAC_PREROLL_SECONDS
        if decodes:
            self.codec = _DECODED
            self.preroll_seconds = 0
            self._decoder = context
            context.flags2 |= Flags2.skip_manual
        elif context.channels and (name in _PREROLL_SECONDS or name.startswith(_PLAIN_CODECS)):
            self.codec = SoundCodec(context.name, context.extradata or b"", context.layout.name)
            self._decoder = new_decoder(self.codec, context.sample_rate)
        else:
            raise _NeedsContainer
        self.packets: list[_SoundPacket] = []
        self.copy = bytearray() if copies else None
        #: When each packet of the video is shown, or else decoded, and when it is decoded.
        self.shown_seconds: list[float] = []
        self.decoded_seconds: list[float] = []
        self._stream = stream
        self._decodes = decodes
        self._finder = PacketFinder(reader)
        self._tick = float(stream.time_base or math.nan)
        #: The samples that are still to be skipped, which may be those of several packets.
        self._to_skip = 0

    def read(self, container: InputContainer, video_stream: int) -> None:
        video = container.streams[video_stream]
        tick = float(video.time_base or math.nan)
        # AVI shows each frame at its place in the file. FFmpeg's guess adds the decoder's delay.
        is_avi = container.format.name == "avi"
        for packet in packets_of(container, video, self._stream):
            if packet.stream_index == video_stream:
                shown = _first_known(None if is_avi else packet.pts, packet.dts)
                self.shown_seconds.append(shown * tick)
                self.decoded_seconds.append(_first_known(packet.dts, packet.pts) * tick)
            else:
                self._add(packet)

    def _add(self, packet: av.Packet) -> None:
        data = bytes(packet)
        if packet.has_sidedata("new_extradata") and not self._decodes:
            raise _NeedsContainer
        try:
            frames = self._decoder.decode(packet if self._decodes else as_packet(data))
        except av.FFmpegError:
            frames = []
            rate = 0
        else:
            rate = frames[0].sample_rate if frames else self._decoder.sample_rate
        if self._decodes:
            # A packet without bytes would end a decoder's stream.
            data = _as_pcm(frames) or bytes(4)
        length = sum(frame.samples for frame in frames)
        trail = 0
        if packet.has_sidedata("skip_samples"):
            lead, trail = struct.unpack_from("<II", bytes(packet.get_sidedata("skip_samples")))
            self._to_skip = lead or self._to_skip
        lead = length if packet.is_discard else min(self._to_skip, length)
        self._to_skip = max(self._to_skip - length, 0)
        scanned = _SoundPacket(
            offset=self._keep(data, packet.pos),
            size=len(data),
            checksum=zlib.crc32(data),
            seconds=_first_known(packet.pts, packet.dts) * self._tick,
            rate=rate if rate <= _MAX_RATE else 0,
            length=length,
            lead=lead,
            trail=trail,
        )
        self.packets.append(scanned)

    def _keep(self, data: bytes, position: int | None) -> int:
        """Where these bytes lie from now on: in the copy, or else in the file."""
        if self.copy is not None:
            self.copy += data
            return len(self.copy) - len(data)
        offset = None
        if position is not None:
            offset = self._finder.find(data, position, _HEADER_BYTES)
        if offset is None and self.packets:  # the packets of one block have one position
            last = self.packets[-1]
            offset = self._finder.find(data, last.offset + last.size)
        if offset is None:
            raise _NotInPlace
        return offset


def _first_known(*ticks: int | None) -> float:
    return next((value for value in ticks if value is not None), math.nan)


def _as_pcm(frames: list[av.AudioFrame]) -> bytes:
    scaled = np.rint(mixed(frames, 2).T * 32_768)
    return np.clip(scaled, -32_768, 32_767).astype("<i2").tobytes()


def _index_of(scan: _SoundScan, frames: FrameIndex) -> ProbedSound:
    packets = scan.packets
    problem = None
    if failed := sum(not packet.rate for packet in packets):
        problem = f"damaged: {failed:,} of its {len(packets):,} packets of sound cannot be decoded"
    played = [number for number, packet in enumerate(packets) if packet.is_played]
    if not played:
        return ProbedSound(None, problem=problem)
    restarts = _restarts(np.array([packets[number].seconds for number in played]))
    takes = np.split(np.array(played), restarts)
    shifts = _clock_shifts(scan, frames)
    if len(takes) not in (1, len(shifts)):
        problem = "damaged: the timestamps of its sound start again where its frames' do not"
        takes = takes[:1]
    stretches: list[_SoundStretch] = []
    for take, shift in zip(takes, shifts, strict=False):
        for unbroken in _unbroken(packets, take.tolist()):
            stretches += _stretches(packets, unbroken, shift)
    stretches = list(_without_overlaps(stretches))
    lengths = np.array([packet.length for packet in packets], np.int64)
    starts = np.zeros(len(packets), np.int64)
    for stretch in stretches:
        part = slice(stretch.packets.start, stretch.packets.stop)
        starts[part] = stretch.start + np.cumsum(lengths[part]) - lengths[part]
    packet_seconds = np.median([packets[number].length / packets[number].rate for number in played])
    index = SoundIndex(
        decoder=scan.codec.name,
        extradata=scan.codec.extradata,
        layout=scan.codec.layout,
        preroll=math.ceil(scan.preroll_seconds / packet_seconds),
        is_copied=scan.copy is not None,
        packet_offsets=np.array([packet.offset for packet in packets], np.int64),
        packet_sizes=np.array([packet.size for packet in packets], np.int32),
        packet_checksums=np.array([packet.checksum for packet in packets], np.uint32),
        packet_starts=starts,
        first_packets=np.array([stretch.packets.start for stretch in stretches], np.int64),
        stop_packets=np.array([stretch.packets.stop for stretch in stretches], np.int64),
        first_samples=np.array([stretch.played.first for stretch in stretches], np.int64),
        stop_samples=np.array([stretch.played.stop for stretch in stretches], np.int64),
        rates=np.array([stretch.played.rate for stretch in stretches], np.int64),
    )
    return ProbedSound(index, bytes(scan.copy or b""), problem)


def _restarts(seconds: np.ndarray) -> np.ndarray:
    """The places at which timestamps start again."""
    known = np.flatnonzero(np.isfinite(seconds))
    return np.asarray(known[1:][np.diff(seconds[known]) < -_RESTART_SECONDS])


def _clock_shifts(scan: _SoundScan, frames: FrameIndex) -> list[float]:
    """For each of the joined recordings: what turns a timestamp into a time among the frames'."""
    in_file = np.sort(frames.frame_packets)
    if in_file[-1] >= len(scan.shown_seconds):
        raise BadSample("damaged: it has fewer frames when it is read with its sound")
    restarts = _restarts(np.array(scan.decoded_seconds)[in_file])
    shifts = frames.frame_times - np.array(scan.shown_seconds)[frames.frame_packets]
    return [float(next(filter(math.isfinite, take), 0)) for take in np.split(shifts, restarts)]


def _unbroken(packets: list[_SoundPacket], played: list[int]) -> Iterator[range]:
    """Runs of packets whose samples follow each other, as far as the packets themselves tell."""
    first = played[0]
    for before, number in itertools.pairwise(played):
        follows = number == before + 1 and packets[number].rate == packets[before].rate
        if not follows or packets[before].trail or packets[number].lead:
            yield range(first, before + 1)
            first = number
    yield range(first, played[-1] + 1)


def _stretches(
    packets: list[_SoundPacket], unbroken: range, shift: float
) -> Iterator[_SoundStretch]:
    """A new stretch starts where the timestamps leave the count of samples for good."""
    members = packets[unbroken.start : unbroken.stop]
    rate = members[0].rate
    counted = np.cumsum([0, *(packet.length for packet in members)])
    origins = np.array([packet.seconds for packet in members]) + shift - counted[:-1] / rate
    timed = np.flatnonzero(np.abs(origins) < _MAX_SECONDS)
    if not len(timed):
        return
    smooth = _running_median(origins[timed])
    tolerance = max(_DRIFT_SECONDS, 2 * float(np.quantile(np.abs(origins[timed] - smooth), 0.9)))
    origin = float(smooth[0])
    origins_from = {0: origin}
    for place, local_origin in zip(timed.tolist(), smooth.tolist(), strict=True):
        if abs(local_origin - origin) > tolerance:
            origin = local_origin
            origins_from[place] = origin
    for first, stop in itertools.pairwise([*origins_from, len(members)]):
        zero = round(origins_from[first] * rate)
        start = zero + int(counted[first])
        end = zero + int(counted[stop]) - members[stop - 1].trail
        yield _SoundStretch(
            unbroken[first:stop], start, SampleSpan(start + members[first].lead, end, rate)
        )


def _running_median(values: np.ndarray) -> np.ndarray:
    """It takes out jitter, and leaves a step where it is."""
    padded = np.pad(values, _SMOOTHED_PACKETS // 2, "edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, _SMOOTHED_PACKETS)
    return np.asarray(np.median(windows, axis=1))


def _without_overlaps(stretches: list[_SoundStretch]) -> Iterator[_SoundStretch]:
    last: SampleSpan | None = None
    for stretch in stretches:
        played = stretch.played
        if last is not None:
            played = played._replace(first=max(played.first, last.at_rate(played.rate).stop))
        if played.length > 0:
            last = played
            yield stretch._replace(played=played)
