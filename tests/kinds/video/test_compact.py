"""The packets of `cache: compact`."""

import av
import numpy as np
import pytest

from raydata.media import compact
from raydata.media.ffmpeg import as_packet, to_rgb


def moving(count, size=(48, 64), seed=0):
    """Smooth waves, of which no two frames are alike."""
    rows, columns = np.indices(size)
    phases = np.random.default_rng(seed).random(count).cumsum()[:, None, None]
    grey = 128 + 80 * np.sin(rows / 5 + phases) * np.cos(columns / 7 - phases)
    return (grey[..., None] + [10, 0, -20]).astype(np.uint8)


def frames_of(decoder, arrays, wanted):
    decoded = decoder.decode(compact.packets_for(arrays, wanted))
    return {number: to_rgb(frame, (frame.height, frame.width)) for number, frame in decoded}


def worst_psnr(ours, true):
    errors = np.square(np.asarray(ours, float) - true).mean(axis=(1, 2, 3))
    return 10 * np.log10(255**2 / max(errors.max(), 1e-9))


def test_a_frame_is_the_same_whatever_was_decoded_before_it():
    pieces = []
    for seed, count in enumerate([1, 2, 8, 9, 10, 17, 21, 43]):
        pixels = moving(count, [(48, 64), (30, 50)][seed % 2], seed)
        for only_h264 in (False, True):
            arrays, psnr = compact.encode(pixels, 38, only_h264)
            assert ("mpeg2" in arrays) != only_h264
            whole = frames_of(compact.PieceDecoder(), arrays, range(count))
            assert worst_psnr([whole[at] for at in range(count)], pixels) == pytest.approx(psnr)
            assert psnr >= 38
            pieces.append((arrays, whole))
    rng = np.random.default_rng(0)
    decoder = compact.PieceDecoder()
    for place in rng.integers(len(pieces), size=400):
        arrays, whole = pieces[place]
        wanted = set(rng.integers(len(whole), size=rng.integers(1, 6)).tolist())
        frames = frames_of(decoder, arrays, wanted)
        assert frames.keys() == wanted
        assert all(np.array_equal(frames[number], whole[number]) for number in wanted)


def test_a_plain_decoder_plays_the_same_frames_and_each_takes_at_most_three_packets():
    arrays, _ = compact.encode(moving(21), 38)
    packets = compact.packets_for(arrays, range(21))
    plain = av.CodecContext.create("mpeg2video", "r")
    plain.options = {"flags": "+bitexact", "idct": "simple"}
    played = [frame for data in packets.data.values() for frame in plain.decode(as_packet(data))]
    played += plain.decode(None)
    ours = frames_of(compact.PieceDecoder(), arrays, range(21))
    assert len(played) == 21
    for number, frame in enumerate(played):
        assert np.array_equal(frame.to_ndarray(format="rgb24"), ours[number])
        assert len(compact.packets_for(arrays, [number]).data) <= 3


def test_one_late_frame_of_noise_is_kept_as_well_as_the_rest():
    pixels = moving(40)
    pixels[35] = np.random.default_rng(0).integers(256, size=pixels.shape[1:])
    arrays, _ = compact.encode(pixels, 38)
    frames = frames_of(compact.PieceDecoder(), arrays, range(40))
    assert worst_psnr([frames[number] for number in range(40)], pixels) >= 38


def test_frames_come_back_neither_darker_nor_brighter():
    pixels = moving(9)
    frames = frames_of(compact.PieceDecoder(), compact.encode(pixels, 38)[0], range(9))
    assert np.mean(list(frames.values())) == pytest.approx(pixels.mean(), abs=0.6)
