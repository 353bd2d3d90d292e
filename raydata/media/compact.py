"""The format of `cache: compact`: bare packets, one for each frame, that are quick to start from.

Every eighth frame of a piece is a keyframe. In MPEG-2 so is the last, and any other is made from
the two keyframes around it, so no frame costs more than three packets. In H.264, which is for the
pieces that MPEG-2 cannot keep well enough, a frame is made from the one before it.

That suits both long clips and pairs of frames. At the same worst PSNR, MPEG-2 decodes in under half
of H.264's time, in about as many bytes. Keyframes alone are a little quicker for pairs, in two to
three times the bytes, and MPEG-4 part 2 is no quicker. The codec changes pixels, so it is part of a
loader's fingerprint.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from fractions import Fraction
from typing import Literal, NamedTuple

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import Interpolation, VideoReformatter

from raydata.core.arrays import offsets_of
from raydata.core.errors import StoreError
from raydata.core.store.ranges import StoredArray, slices_of
from raydata.media.ffmpeg import as_frame, as_packet, create_codec, to_rgb

KEY_INTERVAL = 8
_Codec = Literal["mpeg2video", "h264"]
#: The name of the array that holds a piece's packets tells their codec.
_ARRAYS: dict[_Codec, str] = {"mpeg2video": "mpeg2", "h264": "data"}
_MPEG2_MAX_SIDE = 16_383
#: MPEG-2 leaves its rounding to the processor, unless it is told this.
_EXACT = {"flags": "+bitexact", "idct": "simple"}
_LOSSLESS_PSNR = 99.0


class _Quality(NamedTuple):
    codec: _Codec
    pixel_format: str
    #: 0 is lossless.
    quantiser: int


#: Tried in turn until every frame is good enough.
_LADDER = (
    *(_Quality("mpeg2video", "yuv420p", quantiser) for quantiser in (8, 6, 5, 4, 3, 2)),
    _Quality("h264", "yuv420p", quantiser=18),
    _Quality("h264", "yuv420p", quantiser=13),
    _Quality("h264", "yuv444p", quantiser=12),
    _Quality("h264", "rgb24", quantiser=0),
)


def encode(
    pixels: np.ndarray, min_psnr: float, only_h264: bool = False
) -> tuple[dict[str, np.ndarray], float]:
    """The packets of `[frames, height, width, 3]`, and the PSNR of their worst frame."""
    height, width = pixels.shape[1:3]
    *lossy, lossless = _LADDER
    if height % 2 or width % 2:
        lossy = [rung for rung in lossy if rung.pixel_format != "yuv420p"]
    if only_h264 or max(height, width) > _MPEG2_MAX_SIDE:
        lossy = [rung for rung in lossy if rung.codec == "h264"]
    is_long = len(pixels) > 4 * KEY_INTERVAL
    # A few frames show most failures at little cost: the first, or those that failed last.
    hardest = pixels[: KEY_INTERVAL + 1]
    for rung in lossy:
        trial = hardest if rung.codec == "mpeg2video" else pixels[: 2 * KEY_INTERVAL]
        if is_long and min(_psnrs(_encode(trial, rung), trial)) < min_psnr:
            continue
        arrays = _encode(pixels, rung)
        psnrs = _psnrs(arrays, pixels)
        if min(psnrs) >= min_psnr:
            return arrays, min(psnrs)
        key = _key_before(int(np.argmin(psnrs)))
        hardest = pixels[key : key + KEY_INTERVAL + 1]
    arrays = _encode(pixels, lossless)
    return arrays, min(_psnrs(arrays, pixels))


def _encode(pixels: np.ndarray, quality: _Quality) -> dict[str, np.ndarray]:
    encoder = _mpeg2_encoder(quality) if quality.codec == "mpeg2video" else _h264_encoder(quality)
    encoder.height, encoder.width = pixels.shape[1:3]
    encoder.pix_fmt = quality.pixel_format
    encoder.time_base = Fraction(1, 25)
    encoder.thread_count = 1
    packets = []
    convert = VideoReformatter()
    for number, picture in enumerate(pixels):
        if quality.codec == "mpeg2video":
            frame = _for_mpeg2(picture, convert)
            if number % KEY_INTERVAL == 0 or number == len(pixels) - 1:
                frame.pict_type = PictureType.I
        else:
            frame = convert.reformat(as_frame(picture), format=quality.pixel_format, threads=1)
        frame.pts = number
        packets += encoder.encode(frame)
    packets += encoder.encode(None)
    data = [bytes(packet) for packet in sorted(packets, key=lambda packet: packet.pts or 0)]
    return {
        _ARRAYS[quality.codec]: np.frombuffer(b"".join(data), np.uint8),
        "offsets": offsets_of(np.array([*map(len, data)])),
    }


def _mpeg2_encoder(quality: _Quality) -> av.VideoCodecContext:
    encoder = create_codec("mpeg2video", "w")
    encoder.gop_size = KEY_INTERVAL
    encoder.max_b_frames = KEY_INTERVAL - 1
    encoder.qmin = quality.quantiser
    encoder.qmax = quality.quantiser
    encoder.options = _EXACT | {
        "non_linear_quant": "1",  # its steps are half as large
        "intra_vlc": "1",
        "sc_threshold": str(10**9),  # no keyframes at cuts
        "strict": "unofficial",  # allows a side that is a multiple of 4,096
    }
    return encoder


def _h264_encoder(quality: _Quality) -> av.VideoCodecContext:
    encoder = create_codec("libx264rgb" if quality.pixel_format == "rgb24" else "libx264", "w")
    encoder.options = {
        "preset": "superfast",
        "tune": "fastdecode",
        "qp": str(quality.quantiser),
        "x264-params": f"keyint={KEY_INTERVAL}:scenecut=0:bframes=0:ref=1:psy=0:ipratio=1",
    }
    return encoder


def _for_mpeg2(picture: np.ndarray, convert: VideoReformatter) -> av.VideoFrame:
    """One level brighter, since FFmpeg's quick way back to RGB rounds down by about that much."""
    frame = convert.reformat(
        as_frame(picture), format="yuv420p", interpolation=Interpolation.AREA, threads=1
    )
    luma = np.frombuffer(memoryview(frame.planes[0]), np.uint8)
    luma += 1  # it is at most 235
    return frame


def _psnrs(arrays: dict[str, np.ndarray], pixels: np.ndarray) -> list[float]:
    """Of each frame, as a loader will get it."""
    psnrs = {}
    for number, frame in PieceDecoder().decode(packets_for(arrays, range(len(pixels)))):
        true = pixels[number]
        errors = np.subtract(to_rgb(frame, true.shape[:2]), true, dtype=np.int16).reshape(-1)
        mean_square = float(np.einsum("i,i", errors, errors, dtype=np.int64)) / len(errors)
        psnrs[number] = 10 * math.log10(255**2 / mean_square) if mean_square else _LOSSLESS_PSNR
    return [psnrs[number] for number in range(len(pixels))]


class PiecePackets(NamedTuple):
    codec: _Codec
    #: By the numbers of their frames, in the order of decoding.
    data: dict[int, np.ndarray]
    wanted: Collection[int]


def packets_for(arrays: Mapping[str, StoredArray], wanted: Collection[int]) -> PiecePackets:
    """The packets that these frames of a piece are decoded from."""
    codec = next(codec for codec, name in _ARRAYS.items() if name in arrays)
    last = len(arrays["offsets"]) - 2
    needed: list[int] = []
    for number in sorted(wanted):
        key = _key_before(number)
        if codec == "h264":
            needed += range(key, number + 1)
        elif number in (key, last):
            needed.append(number)
        else:
            needed += key, min(key + KEY_INTERVAL, last), number
    numbers = list(dict.fromkeys(needed))
    first = numbers[0]
    (offsets,) = slices_of(arrays["offsets"], [(first, max(numbers) + 2)])
    bounds = offsets.tolist()
    spans = [(bounds[number - first], bounds[number - first + 1]) for number in numbers]
    data = dict(zip(numbers, slices_of(arrays[_ARRAYS[codec]], spans), strict=True))
    return PiecePackets(codec, data, wanted)


def _key_before(number: int) -> int:
    return number - number % KEY_INTERVAL


class PieceDecoder:
    """It may serve one piece after another, since every keyframe carries its own parameters."""

    def __init__(self) -> None:
        self._decoders: dict[_Codec, av.VideoCodecContext] = {}

    def decode(self, packets: PiecePackets) -> Iterator[tuple[int, av.VideoFrame]]:
        """The wanted frames, each with its number, in the order of decoding."""
        if packets.codec not in self._decoders:
            self._decoders[packets.codec] = _new_decoder(packets.codec)
        decoder = self._decoders[packets.codec]
        try:
            for number, data in packets.data.items():
                (frame,) = decoder.decode(as_packet(data))
                if number in packets.wanted:
                    yield number, frame
        except (av.FFmpegError, ValueError) as error:
            raise StoreError(
                "A shard of the clip cache is damaged. Run `raydata verify`."
            ) from error


def _new_decoder(codec: _Codec) -> av.VideoCodecContext:
    decoder = create_codec(codec, "r")
    decoder.thread_count = 1
    # With `low_delay`, each packet gives its own frame at once.
    decoder.options = _EXACT | {"flags": "+bitexact+low_delay"}
    return decoder
