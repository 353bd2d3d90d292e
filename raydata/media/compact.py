"""The format of `cache: compact`: bare H.264 packets that are quick to start from anywhere."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from raydata.core.arrays import offsets_of
from raydata.core.errors import StoreError
from raydata.core.store.ranges import StoredArray, slices_of
from raydata.media.ffmpeg import (
    as_frame,
    as_packet,
    create_codec,
    to_rgb,
)

KEY_INTERVAL = 8


class _Quality(NamedTuple):
    encoder: str
    pixel_format: str
    #: 0 is lossless.
    quantiser: int


#: Tried in turn until every frame is good enough.
_LADDER = (
    _Quality("libx264", "yuv420p", quantiser=18),
    _Quality("libx264", "yuv420p", quantiser=13),
    _Quality("libx264", "yuv444p", quantiser=12),
    _Quality("libx264rgb", "rgb24", quantiser=0),
)
_LOSSLESS_PSNR = 99.0


def encode(pixels: np.ndarray, min_psnr: float) -> tuple[dict[str, np.ndarray], float]:
    """The packets of `[frames, height, width, 3]`, and the PSNR of their worst frame."""
    odd = pixels.shape[1] % 2 or pixels.shape[2] % 2
    *lossy, lossless = (rung for rung in _LADDER if not (odd and rung.pixel_format == "yuv420p"))
    # Two groups of pictures show most failures, at little cost.
    head = pixels[: 2 * KEY_INTERVAL]
    long = len(pixels) > 4 * KEY_INTERVAL
    for rung in lossy:
        if long and _worst_psnr(_encode(head, rung), head) < min_psnr:
            continue
        arrays = _encode(pixels, rung)
        psnr = _worst_psnr(arrays, pixels)
        if psnr >= min_psnr:
            return arrays, psnr
    arrays = _encode(pixels, lossless)
    return arrays, _worst_psnr(arrays, pixels)


def _encode(pixels: np.ndarray, quality: _Quality) -> dict[str, np.ndarray]:
    codec = create_codec(quality.encoder, "w")
    codec.height, codec.width = pixels.shape[1:3]
    codec.pix_fmt = quality.pixel_format
    codec.time_base = Fraction(1, 25)
    codec.thread_count = 1
    structure = f"keyint={KEY_INTERVAL}:scenecut=0:bframes=0:ref=1:psy=0:ipratio=1"
    codec.options = {
        "preset": "superfast",
        "tune": "fastdecode",
        "qp": str(quality.quantiser),
        "x264-params": structure,
    }
    packets = []
    convert = VideoReformatter()
    for number, picture in enumerate(pixels):
        frame = convert.reformat(as_frame(picture), format=quality.pixel_format, threads=1)
        frame.pts = number
        packets += codec.encode(frame)
    data = [bytes(packet) for packet in (*packets, *codec.encode(None))]
    return {
        "data": np.frombuffer(b"".join(data), np.uint8),
        "offsets": offsets_of(np.array([*map(len, data)])),
    }


def _worst_psnr(arrays: dict[str, np.ndarray], pixels: np.ndarray) -> float:
    worst = 0.0
    every = range(len(pixels))
    frames = decode(new_decoder(), packets_for(arrays, every), every)
    for (_, frame), true in zip(frames, pixels, strict=True):
        ours = to_rgb(frame, true.shape[:2])
        errors = np.subtract(ours, true, dtype=np.int16).reshape(-1)
        worst = max(worst, float(np.einsum("i,i", errors, errors, dtype=np.int64)) / len(errors))
    return 10 * math.log10(255**2 / worst) if worst else _LOSSLESS_PSNR


def new_decoder() -> av.VideoCodecContext:
    """It may serve one piece after another, since every keyframe carries its own parameters."""
    codec = create_codec("h264", "r")
    codec.thread_count = 1
    codec.options = {"flags": "low_delay"}
    return codec


def packets_for(arrays: Mapping[str, StoredArray], wanted: Iterable[int]) -> dict[int, np.ndarray]:
    """The packets that these frames are decoded from, by their numbers, which rise."""
    runs = (range(target - target % KEY_INTERVAL, target + 1) for target in wanted)
    numbers = sorted(set[int]().union(*runs))
    (offsets,) = slices_of(arrays["offsets"], [(0, numbers[-1] + 2)])
    bounds = offsets.tolist()
    spans = [(bounds[number], bounds[number + 1]) for number in numbers]
    return dict(zip(numbers, slices_of(arrays["data"], spans), strict=True))


def decode(
    codec: av.VideoCodecContext, packets: dict[int, np.ndarray], wanted: Container[int]
) -> Iterator[tuple[int, av.VideoFrame]]:
    """The wanted frames, each with its number."""
    try:
        for number, data in packets.items():
            (frame,) = codec.decode(as_packet(data))
            if number in wanted:
                yield number, frame
    except (av.FFmpegError, ValueError) as error:
        raise StoreError("A shard of the clip cache is damaged. Run `raydata verify`.") from error
