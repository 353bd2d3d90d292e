"""Decodes, mixes and resamples a span of sound. It runs in a sandbox.

Every excerpt gets a fresh decoder. AAC's noise substitution keeps its state even over a flush, so
a decoder that was used before would make a clip depend on the clips before it.
"""

import contextlib
import functools
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import av
import numpy as np
from av.codec.context import Flags2

from raydata.core.cluster.isolation import Transient
from raydata.core.errors import BadSample
from raydata.core.io.storage import Reader
from raydata.media.ffmpeg import CHANGED, open_video, read_packets
from raydata.media.sound_index import Excerpt, SampleSpan, SoundCodec

_LAYOUTS = {1: "mono", 2: "stereo"}


def decode_sound(
    uri: str,
    member: tuple[int, int],
    codec: SoundCodec,
    excerpts: Sequence[Excerpt],
    samples: SampleSpan,
    channels: int,
) -> tuple[np.ndarray, float]:
    """The samples as float32 `[channels, length]`, and the seconds spent reading the file.

    `member` is the offset and the size of a video within a tar, or else zeros.
    """
    sound = np.zeros((channels, samples.length), np.float32)
    with open_video(uri, *member) as reader:
        for rate in dict.fromkeys(excerpt.wanted.rate for excerpt in excerpts):
            needed = _needed_for(samples, rate)
            source = np.zeros((channels, needed.length), np.float32)
            for excerpt in excerpts:
                if excerpt.wanted.rate == rate:
                    decoded = mixed(_frames(reader, codec, excerpt), channels)
                    held = SampleSpan(excerpt.start, excerpt.start + decoded.shape[1], rate)
                    shared = excerpt.wanted.within(held).within(needed)
                    source[:, shared.place_in(needed)] = decoded[:, shared.place_in(held)]
            resampled = _resample(source, rate, samples.rate)
            sound += resampled[:, samples.place_in(needed.at_rate(samples.rate))]
        return sound, reader.seconds


def _needed_for(samples: SampleSpan, rate: int) -> SampleSpan:
    """They start at an instant that has a sample at both rates, so that no clip is shifted."""
    needed = samples.with_margin().at_rate(rate)
    period = rate // math.gcd(rate, samples.rate)
    return needed._replace(first=needed.first // period * period)


def new_decoder(codec: SoundCodec, rate: int) -> av.AudioCodecContext:
    decoder = cast(av.AudioCodecContext, av.CodecContext.create(codec.name, "r"))
    decoder.extradata = codec.extradata or None
    decoder.layout = codec.layout
    decoder.sample_rate = rate
    decoder.thread_count = 1
    # Opus and Vorbis would drop their first samples, in the middle of a file too.
    decoder.flags2 |= Flags2.skip_manual
    return decoder


def _frames(reader: Reader, codec: SoundCodec, excerpt: Excerpt) -> Iterator[av.AudioFrame]:
    decoder = new_decoder(codec, excerpt.wanted.rate)
    packets = read_packets(reader, excerpt.offsets, excerpt.sizes)
    for number, checksum in enumerate(excerpt.checksums.tolist()):
        packet = next(packets, None)
        if packet is None or zlib.crc32(packet) != checksum:
            raise Transient(CHANGED)
        if number < excerpt.preroll:
            with contextlib.suppress(av.FFmpegError):  # it may refer to still earlier packets
                decoder.decode(packet)
            continue
        try:
            yield from decoder.decode(packet)
        except av.FFmpegError as error:
            second = excerpt.wanted.first / excerpt.wanted.rate
            raise BadSample(
                f"damaged: its sound cannot be decoded from {second:.2f} s on ({error.strerror})"
            ) from error


def mixed(frames: Iterable[av.AudioFrame], channels: int) -> np.ndarray:
    """The frames end to end, as float32 `[channels, length]`."""
    queues = [av.AudioFifo()]
    for frame in frames:
        frame.pts = None
        try:
            queues[-1].write(frame)
        except ValueError:  # broadcasts change between stereo and surround sound
            queues.append(av.AudioFifo())
            queues[-1].write(frame)
    parts = [np.zeros((channels, 0), np.float32)]
    for queue in queues:
        if joined := queue.read():
            # Not by a product of matrices, whose rounding depends on the processor.
            weights = _weights(joined.layout.name, channels)
            parts.append((weights[:, :, None] * _as_floats(joined)).sum(axis=1))
    return np.concatenate(parts, axis=1)


def _as_floats(frame: av.AudioFrame) -> np.ndarray:
    """`[channels, length]`, with a full scale of 1."""
    values = frame.to_ndarray()
    if not frame.format.is_planar:
        values = values.reshape(frame.samples, -1).T
    floats = values.astype(np.float32, copy=False)
    if values.dtype.kind == "f":
        return floats
    floats /= 2 ** (8 * values.itemsize - 1)
    return floats - 1 if values.dtype.kind == "u" else floats


@functools.cache
def _weights(layout: str, channels: int) -> np.ndarray:
    """FFmpeg's share of each channel in each mixed one, scaled so that the shares add up to 1."""
    count = av.AudioLayout(layout).nb_channels
    mixer = av.AudioResampler("fltp", _LAYOUTS[channels], threads=1)
    impulses = av.AudioFrame.from_ndarray(np.eye(count, dtype=np.float32), "fltp", layout)
    impulses.sample_rate = 48_000
    try:
        weights = mixer.resample(impulses)[0].to_ndarray()
    except av.FFmpegError:  # the channels have no places that it knows
        weights = np.ones((channels, count), np.float32)
    return np.asarray(weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-6))


def _resample(source: np.ndarray, from_rate: int, to_rate: int) -> np.ndarray:
    if from_rate == to_rate:
        return source
    frame = av.AudioFrame.from_ndarray(source, "fltp", _LAYOUTS[len(source)])
    frame.sample_rate = from_rate
    resampler = av.AudioResampler(rate=to_rate, threads=1)
    frames = [*resampler.resample(frame), *resampler.resample(None)]
    return np.concatenate([frame.to_ndarray() for frame in frames], axis=1)
